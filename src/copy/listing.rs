//! Walks the sources of a copy, and says what should become of each path at the destination.

use std::collections::HashSet;
use std::sync::Arc;

use super::messages::{Landing, Note};
use super::places::SourceItem;
use super::sieve::{Sieve, WalkedEntry};
use crate::config::Patterns;
use crate::engine::source::{Source, Submission};
use crate::engine::{LEAST_WINDOW, window_for};
use crate::files::{Coverage, FileOrigin};
use crate::io::parallel;
use crate::store::attributes::{has_default_acl, read_dir_xattrs};
use crate::store::{self, Doing, Tree, Walk, WalkEntry, companions, outlast_lease, stat_of};
use crate::wire::control::{Action, FileOffer, Op};
use crate::wire::{Attributes, Hash, Kind, OWN_NAME_PREFIX, RelPath, fingerprint, hash};

/// A walk of so many entries may be offered before the sink has answered. Its top need not be an operation.
const SHORT_WALK_ENTRIES: usize = LEAST_WINDOW + 1;
/// The most files that are opened side by side, ahead of their offers.
const MOST_OPENED_AT_ONCE: usize = 256;

fn is_wanted(item: &SourceItem, exclude: &Patterns, WalkEntry { path, kind }: &WalkEntry) -> bool {
    let base = if item.contents { &item.top } else { &item.top.parent() };
    let is_excluded = |below: RelPath| exclude.matches(below.as_path(), *kind == Kind::Dir);
    let is_ours = path.as_bytes().starts_with(b".nzptstmp") || path.name().starts_with(OWN_NAME_PREFIX.as_bytes());
    !is_ours && !path.rebased(base, &RelPath::ROOT).is_some_and(is_excluded)
}

/// The item and all under it that is not excluded, each directory before its entries.
pub(super) fn entries<'a>(
    item: &'a SourceItem,
    exclude: &'a Patterns,
) -> impl Iterator<Item = store::Result<WalkEntry>> + 'a {
    let mut walk = Walk::new(&item.tree);
    let mut top = Some(WalkEntry { path: item.top.clone(), kind: item.kind });
    walk.shows_reserved = !item.in_data_dir;
    let wanted = move |found: &WalkEntry| is_wanted(item, exclude, found);
    std::iter::from_fn(move || {
        let found =
            top.take().filter(&wanted).map(Ok).or_else(|| walk.find(|found| found.as_ref().map_or(true, &wanted)))?;
        if let Ok(WalkEntry { path, kind: Kind::Dir }) = &found {
            walk.descend(path.clone());
        }
        Some(found)
    })
}

/// What the walk has for the sink.
pub(super) enum Listed {
    Op(Box<Submission>),
    Note(Note),
    /// A file that the sink remembers as equal.
    Matched,
}

/// An entry of the walk, and where it lands. `to` is `None` if that path would be too long.
struct Placed<'a> {
    item: &'a SourceItem,
    found: store::Result<WalkEntry>,
    to: Option<RelPath>,
}

fn path_of(found: &store::Result<WalkEntry>) -> &RelPath {
    found.as_ref().map_or_else(|error| &error.path, |found| &found.path)
}

impl<'a> WalkedEntry<'a> for Placed<'a> {
    fn candidate(&self) -> Option<(&'a Tree, &RelPath, RelPath)> {
        let found = self.found.as_ref().ok().filter(|found| found.kind == Kind::File)?;
        Some((&self.item.tree, &found.path, self.to.clone()?))
    }
}

/// One walk over all the sources.
struct Lister<'a> {
    items: &'a [SourceItem],
    exclude: &'a Patterns,
    landing: &'a Landing,
    /// The paths at the destination that a source has claimed. Kept only if there are several sources.
    taken: Option<HashSet<Hash>>,
    /// The directories of the present source that have a default ACL.
    with_default_acl: HashSet<RelPath>,
}

pub(super) fn refusal(path: RelPath, cause: String) -> Listed {
    Listed::Op(Box::new(Submission::plain(Op::new(path, 0, Action::Nothing)).with_fault(Some(cause))))
}

impl Lister<'_> {
    /// Whether the copy includes the file at `path` in `tree`.
    fn covers(&self, tree: &Tree, path: &RelPath) -> bool {
        let found = WalkEntry { path: path.clone(), kind: Kind::File };
        let inode_of = |tree: &Tree| stat_of(tree.root()).ok().map(|top| top.inode);
        let contains_it = |item: &&SourceItem| path.is_within(&item.top) && inode_of(&item.tree) == inode_of(tree);
        self.items.iter().filter(contains_it).any(|item| is_wanted(item, self.exclude, &found))
    }

    fn describe_file(&self, item: &SourceItem, path: &RelPath, to: RelPath) -> store::Result<Submission> {
        let (file, stat) = outlast_lease(|| item.tree.open_file(path))?;
        let is_sent = |companion: &RelPath| self.covers(&item.tree, companion);
        let absent_companions = companions::absent_journals(&item.tree, path, &file, &stat, is_sent);
        let is_database = companions::is_database(&file, &stat);
        let (file, offer) =
            FileOrigin::whole(Arc::new(file), stat, Coverage::Everything, true, false).doing("read", path)?;
        // A database is offered each time, so that the journals beside it are looked at.
        let offer = FileOffer { is_memorable: offer.is_memorable && !is_database, ..offer };
        let op = Op { absent_companions, ..Op::new(to, 0, Action::File(offer)) };
        Ok(Submission { holds_lane: false, ..Submission::with_bytes(op, file) })
    }

    /// Describes, side by side, those of the entries that are files to be offered.
    fn describe_files(&self, entries: &[(Placed<'_>, bool)]) -> Vec<Option<store::Result<Submission>>> {
        let describe = |(placed, is_matched): &(Placed<'_>, bool)| {
            let (_, path, to) = placed.candidate().filter(|_| !is_matched)?;
            Some(self.describe_file(placed.item, path, to))
        };
        parallel::map_runs(entries, |run| run.iter().map(describe).collect())
    }

    fn describe(
        &mut self,
        item: &SourceItem,
        WalkEntry { path, kind }: &WalkEntry,
        to: RelPath,
        described: Option<store::Result<Submission>>,
    ) -> store::Result<Submission> {
        let under_default_acl = !self.with_default_acl.is_empty() && self.with_default_acl.contains(&path.parent());
        if *kind == Kind::File {
            let mut submission = described.unwrap_or_else(|| self.describe_file(item, path, to))?;
            if let Action::File(offer) = &mut submission.op.action {
                offer.attributes.under_default_acl = under_default_acl;
            }
            return Ok(submission);
        }
        let meta = item.tree.stat(path)?.ok_or(rustix::io::Errno::NOENT).doing("look at", path)?.meta;
        let action = if *kind == Kind::Dir {
            let xattrs = read_dir_xattrs(&item.tree.dir(path)?).doing("read the attributes of", path)?;
            if has_default_acl(&xattrs) {
                self.with_default_acl.insert(path.clone());
            }
            Action::Dir(Attributes { meta, xattrs, under_default_acl })
        } else {
            Action::Symlink { meta, target: item.tree.read_link(path)? }
        };
        Ok(Submission::plain(Op::new(to, 0, action)))
    }

    /// `None` if there is nothing to send.
    fn list_one(
        &mut self,
        (Placed { item, found, to }, is_matched): (Placed<'_>, bool),
        described: Option<store::Result<Submission>>,
    ) -> Option<Listed> {
        let from = path_of(&found).clone();
        if from == item.top {
            self.with_default_acl.clear();
        }
        let Some(to) = to else {
            return Some(refusal(from.clone(), format!("{from} would get a path of over 4095 bytes")));
        };
        if is_matched && self.taken.as_mut().is_none_or(|taken| taken.insert(hash(to.as_bytes()))) {
            return Some(Listed::Matched);
        }
        if found.as_ref().is_ok_and(|found| found.kind == Kind::Special) {
            tracing::warn!("skipping {from}: FIFOs, sockets and devices are not copied");
            return None;
        }
        let submission = match found.and_then(|found| self.describe(item, &found, to.clone(), described)) {
            Ok(submission) => submission,
            Err(error) => return Some(refusal(to, error.to_string())),
        };
        let is_first = self.taken.as_mut().is_none_or(|taken| taken.insert(hash(to.as_bytes())));
        match submission.op.action {
            // Directories of one name are merged, with the attributes of the first.
            Action::Dir(_) if !is_first => None,
            Action::Dir(attributes) if to.is_root() => {
                let source = fingerprint(&item.tree.stat(&from).ok().flatten().map(|stat| stat.inode));
                Some(Listed::Note(Note::Top { attributes, source }))
            }
            Action::Dir(_) if to == self.landing.path && !self.landing.takes_attributes => None,
            _ if !is_first => {
                Some(refusal(to.clone(), format!("an earlier source has a {to} too, which is the one that is copied")))
            }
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
    exclude: &'a Patterns,
    landing: &Landing,
    sieve_with: impl FnOnce() -> Option<&'a Source>,
    mut take: impl FnMut(Listed) -> bool,
) {
    let taken = (items.len() > 1).then(HashSet::new);
    let mut lister = Lister { items, exclude, landing, taken, with_default_acl: HashSet::new() };
    let mut walk = items.iter().flat_map(|item| {
        let name = if item.contents || !landing.is_dir { b"" } else { item.top.name() };
        let top = landing.path.join(name).ok();
        entries(item, exclude).map(move |found| {
            let to = top.as_ref().and_then(|top| path_of(&found).rebased(&item.top, top));
            Placed { item, found, to }
        })
    });
    let first: Vec<_> = walk.by_ref().take(SHORT_WALK_ENTRIES + 1).collect();
    let source = (first.len() > SHORT_WALK_ENTRIES).then(sieve_with).flatten();
    let walk = first.into_iter().chain(walk);
    let mut sieved: Box<dyn Iterator<Item = _>> = match source {
        Some(source) => Box::new(Sieve::new(walk, source)),
        None => Box::new(walk.map(|placed| (placed, false))),
    };
    let batch_entries = (window_for(2) / 2).min(MOST_OPENED_AT_ONCE);
    loop {
        let batch: Vec<_> = sieved.by_ref().take(batch_entries).collect();
        let is_last = batch.len() < batch_entries;
        let is_any_offered = batch.iter().any(|(_, is_matched)| !is_matched);
        let mut described = if is_any_offered { lister.describe_files(&batch) } else { Vec::new() }.into_iter();
        let mut listed = batch.into_iter().filter_map(|entry| lister.list_one(entry, described.next().flatten()));
        if !listed.all(&mut take) || is_last {
            return;
        }
    }
}
