//! Says what should become of each path of a copy's walk at the destination. Opens the sources' files.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::messages::{Landing, Note};
use super::mirror::Mirror;
use super::originals::Originals;
use super::removal::{Removals, identity_of};
use super::sieve::{Sieve, WalkedEntry};
use super::sources::SourceItem;
use super::walk::{Reached, WalkRules};
use crate::engine::source::{Source, Submission};
use crate::engine::{LEAST_WINDOW, window_for};
use crate::files::{Coverage, FileOrigin};
use crate::io::parallel;
use crate::store::attributes::{has_default_acl, read_dir_xattrs};
use crate::store::{self, Doing, Tree, companions, outlast_lease, stat_of, writers};
use crate::wire::control::{Action, FileOffer, Op, Sibling};
use crate::wire::{Attributes, Hash, Kind, RelPath, fingerprint, hash};

/// A walk of so many entries may be offered before the sink has answered. Its top need not be an operation.
const SHORT_WALK_ENTRIES: usize = LEAST_WINDOW + 1;
/// The most files that are opened side by side, ahead of their offers.
const MOST_OPENED_AT_ONCE: usize = 256;

/// What the walk has for the sink.
pub(super) enum Listed {
    Op(Box<Submission>),
    Note(Note),
    /// A file that the sink remembers as equal.
    Matched,
}

/// How sources are listed, and who else hears of their files.
#[derive(Default)]
pub(super) struct ListingRules {
    pub walk: WalkRules,
    /// The sink needs to know all paths, for `--delete`.
    pub mirrors: bool,
    pub removals: Option<Removals>,
    pub originals: Option<Arc<Originals>>,
}

/// An entry of the walk, and where it lands. `to` is `None` if that path would be too long.
struct Placed<'a> {
    found: Reached<'a>,
    to: Option<RelPath>,
}

impl<'a> WalkedEntry<'a> for Placed<'a> {
    fn candidate(&self) -> Option<(&'a Tree, &RelPath, RelPath)> {
        let Reached { tree, path, kind: Ok(Kind::File), .. } = &self.found else { return None };
        Some((tree, path, self.to.clone()?))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FileId {
    device: u64,
    inode: u64,
}

struct DescribedFile {
    submission: Submission,
    /// Set if the file has several names.
    id: Option<FileId>,
}

/// One walk over all the sources.
struct Lister<'a> {
    items: &'a [SourceItem],
    rules: &'a ListingRules,
    landing: &'a Landing,
    /// The paths at the destination that are claimed, each with a fingerprint of its source. Kept only for several sources.
    taken: Option<HashMap<Hash, u64>>,
    /// The names of the directories that have a default ACL.
    with_default_acl: HashSet<RelPath>,
    /// Where the first name of each file with several lands.
    first_names: HashMap<FileId, RelPath>,
}

pub(super) fn refusal(path: RelPath, cause: String) -> Listed {
    Listed::Op(Box::new(Submission::plain(Op::new(path, 0, Action::Nothing)).with_fault(Some(cause))))
}

/// Whose a path at the destination is.
#[derive(PartialEq)]
enum Claim {
    First,
    /// The same source was named twice.
    Repeated,
    Taken,
}

impl Lister<'_> {
    /// Whether the copy includes the file at `path` in `tree`.
    fn covers(&self, tree: &Tree, path: &RelPath) -> bool {
        let inode_of = |tree: &Tree| stat_of(tree.root()).ok().map(|top| top.inode);
        self.items.iter().any(|item| {
            let is_wanted = |name: RelPath| !self.rules.walk.exclusions.contain(&name, false);
            item.reaches(path)
                && path.rebased(&item.top, &item.name).is_some_and(is_wanted)
                && inode_of(&item.tree) == inode_of(tree)
        })
    }

    fn describe_file(&self, tree: &Tree, path: &RelPath, to: RelPath) -> store::Result<DescribedFile> {
        let (file, stat) = outlast_lease(|| tree.open_file(path))?;
        let found = file.metadata().doing("look at", path)?;
        let id = (found.nlink() > 1).then_some(FileId { device: found.dev(), inode: stat.inode });
        let mut lineage = 0;
        if let Some(removals) = &self.rules.removals {
            // A write in the same tick of the clock as the last one would not show in the stat.
            std::thread::sleep(writers::tick_of(stat.ctime).saturating_sub(stat.ctime.age()));
            lineage = identity_of(&stat, id.is_some());
            removals.expect(&to, tree, path, lineage);
        }
        let absent_companions = companions::absent_journals(tree, path, &file, &stat, |other| self.covers(tree, other));
        let is_database = companions::is_database(&file, &stat);
        let file = Arc::new(file);
        let (origin, offer) =
            FileOrigin::whole(file.clone(), stat, Coverage::Everything, true, false).doing("read", path)?;
        if let Some(originals) = self.rules.originals.as_ref().filter(|_| offer.version != 0) {
            originals.lend(&to, &file, stat);
        }
        // A database is offered each time, so that the journals beside it are looked at. So is a name that others link to.
        let is_memorable = offer.is_memorable && !is_database && id.is_none();
        let offer = FileOffer { is_memorable, is_linked: id.is_some(), ..offer };
        let op = Op { absent_companions, ..Op::new(to, lineage, Action::File(offer)) };
        Ok(DescribedFile { submission: Submission { holds_lane: false, ..Submission::with_bytes(op, origin) }, id })
    }

    /// Describes, side by side, those of the entries that are files to be offered.
    fn describe_files(&self, entries: &[(Placed<'_>, bool)]) -> Vec<Option<store::Result<DescribedFile>>> {
        let describe = |(placed, is_matched): &(Placed<'_>, bool)| {
            let (tree, path, to) = placed.candidate().filter(|_| !is_matched)?;
            Some(self.describe_file(tree, path, to))
        };
        parallel::map_runs(entries, |run| run.iter().map(describe).collect())
    }

    fn describe(
        &mut self,
        Reached { tree, path, name, kind, .. }: &Reached<'_>,
        to: RelPath,
        described: Option<store::Result<DescribedFile>>,
    ) -> store::Result<Submission> {
        let under_default_acl = !self.with_default_acl.is_empty() && self.with_default_acl.contains(&name.parent());
        let kind = kind.clone()?;
        if kind == Kind::File {
            let DescribedFile { mut submission, id } =
                described.unwrap_or_else(|| self.describe_file(tree, path, to.clone()))?;
            if let Action::File(offer) = &mut submission.op.action {
                offer.attributes.under_default_acl = under_default_acl;
                let first = id.map(|id| self.first_names.entry(id).or_insert_with(|| to.clone()));
                offer.link =
                    first.filter(|first| **first != to).map(|first| Sibling { path: first.clone(), lineage: 0 });
            }
            return Ok(submission);
        }
        let stat = tree.stat(path)?.ok_or(rustix::io::Errno::NOENT).doing("look at", path)?;
        if kind == Kind::Symlink {
            let action = Action::Symlink { meta: stat.meta, target: tree.read_link(path)? };
            let lineage = identity_of(&stat, false);
            self.rules.removals.iter().for_each(|removals| removals.expect(&to, tree, path, lineage));
            return Ok(Submission::plain(Op::new(to, lineage, action)));
        }
        let xattrs = read_dir_xattrs(&tree.dir(path)?).doing("read the attributes of", path)?;
        if has_default_acl(&xattrs) {
            self.with_default_acl.insert(name.clone());
        }
        Ok(Submission::plain(Op::new(to, 0, Action::Dir(Attributes { meta: stat.meta, xattrs, under_default_acl }))))
    }

    fn claim(&mut self, found: &Reached<'_>, to: &RelPath) -> Claim {
        let Some(taken) = &mut self.taken else { return Claim::First };
        let source = fingerprint(&(found.tree.location().as_os_str().as_encoded_bytes(), &found.path));
        match taken.entry(hash(to.as_bytes())) {
            Entry::Occupied(earlier) if *earlier.get() == source => Claim::Repeated,
            Entry::Occupied(_) => Claim::Taken,
            Entry::Vacant(free) => {
                free.insert(source);
                Claim::First
            }
        }
    }

    /// `None` if there is nothing to send.
    fn list_one(
        &mut self,
        (Placed { found, to }, is_matched): (Placed<'_>, bool),
        described: Option<store::Result<DescribedFile>>,
    ) -> Option<Listed> {
        let from = &found.name;
        let Some(to) = to else {
            return Some(refusal(from.clone(), format!("{from} would get a path of over 4095 bytes")));
        };
        match (&found.kind, self.claim(&found, &to)) {
            (Err(error), _) => return Some(refusal(to, error.to_string())),
            // Directories of one name are merged, with the attributes of the first.
            (_, Claim::Repeated) | (Ok(Kind::Dir), Claim::Taken) => return None,
            (Ok(Kind::Special), _) => {
                tracing::warn!("skipping {from}: FIFOs, sockets and devices are not copied");
                return None;
            }
            (_, Claim::Taken) => {
                let cause = format!("an earlier source has a {to} too, which is the one that is copied");
                return Some(refusal(to, cause));
            }
            _ if is_matched => return Some(Listed::Matched),
            _ => {}
        }
        let submission = match self.describe(&found, to.clone(), described) {
            Ok(submission) => submission,
            Err(error) => return Some(refusal(to, error.to_string())),
        };
        match submission.op.action {
            Action::Dir(attributes) if to.is_root() => {
                let source = fingerprint(&found.tree.stat(&found.path).ok().flatten().map(|stat| stat.inode));
                Some(Listed::Note(Note::Top { attributes, source }))
            }
            Action::Dir(_) if to == self.landing.path && !self.landing.takes_attributes => None,
            _ if to.is_reserved() => {
                let cause = format!("{from} cannot land at the top, where names that start with .nzpts are pts's own");
                Some(refusal(to, cause))
            }
            _ => Some(Listed::Op(Box::new(submission))),
        }
    }
}

/// Hands `take` all that there is to send, until it returns false.
///
/// If the walk is long, `sieve_with` is asked for a session whose sink has matches. It may block.
pub(super) fn list<'a>(
    items: &'a [SourceItem],
    rules: &'a ListingRules,
    landing: &Landing,
    sieve_with: impl FnOnce() -> Option<&'a Source>,
    mut take: impl FnMut(Listed) -> bool,
) {
    let taken = (items.len() > 1).then(HashMap::new);
    let mut lister =
        Lister { items, rules, landing, taken, with_default_acl: HashSet::new(), first_names: HashMap::new() };
    let mut mirror = rules.mirrors.then(Mirror::new);
    let mut walk = items.iter().flat_map(|item| rules.walk.walk(item)).map(|found| {
        let to = landing.path.join(if landing.is_dir { found.name.as_bytes() } else { b"" }).ok();
        Placed { found, to }
    });
    let first: Vec<_> = walk.by_ref().take(SHORT_WALK_ENTRIES + 1).collect();
    // A file that is to be removed is looked at by both ends.
    let source = (first.len() > SHORT_WALK_ENTRIES && rules.removals.is_none()).then(sieve_with).flatten();
    let walk = first.into_iter().chain(walk);
    let mut sieved: Box<dyn Iterator<Item = _>> = match source {
        Some(source) => Box::new(Sieve::new(walk, source)),
        None => Box::new(walk.map(|placed| (placed, false))),
    };
    let batch_entries = (window_for(2) / 2).min(MOST_OPENED_AT_ONCE);
    loop {
        let batch: Vec<_> = sieved.by_ref().take(batch_entries).collect();
        let is_last = batch.len() < batch_entries;
        let placed = batch.iter().filter_map(|(placed, _)| Some((&placed.found, placed.to.as_ref()?)));
        let notes = mirror.as_mut().map(|mirror| mirror.notes_for(placed, is_last)).unwrap_or_default();
        let is_any_offered = batch.iter().any(|(_, is_matched)| !is_matched);
        let mut described = if is_any_offered { lister.describe_files(&batch) } else { Vec::new() }.into_iter();
        let listed = batch.into_iter().filter_map(|entry| lister.list_one(entry, described.next().flatten()));
        if !notes.into_iter().map(Listed::Note).chain(listed).all(&mut take) || is_last {
            return;
        }
    }
}
