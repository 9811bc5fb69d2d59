//! The rules by which a `TreeTarget` fills a plain directory. An operation only creates or replaces, always by a rename.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::alteration::Alterer;
use super::asked::AskedFor;
use super::backups::Backups;
use super::link_dests::LinkDests;
use super::matches::{Matched, Matches};
use super::messages::Note;
use super::options::{Existing, Options};
use super::originals::Originals;
use super::purge::Purge;
use super::removal::has_identity;
use crate::files::target::{Applied, Assembly, FileAttempt, Guard, Obstacle, Publisher, StaleJournal, TreeRules};
use crate::files::target::{Destination, LinkDestFile, Ready};
use crate::store::carry::Carried;
use crate::store::{Doing, Error, FileSystem, Ledger, Result, Tree, Unsynced, Walk, outlast_lease};
use crate::wire::control::{Action, FileOffer, Lane, Op, Sibling};
use crate::wire::{Attributes, Kind, Meta, RelPath, Stat, Violation};

/// A file with several names at the source, as this copy has left it.
pub(super) struct Landed {
    offered: Meta,
    stat: Stat,
}

#[derive(Default)]
pub(super) struct Directory {
    pub options: Options,
    /// The ledger of the replica that this directory is in, if it is in one.
    pub protected: Option<Arc<Ledger>>,
    /// Whatever was there before stays exactly as it is, and a difference is a failure.
    pub refuses_overwrites: bool,
    /// What is replaced keeps its owner and group. A replica's files belong to its daemon, and not to their writer.
    pub keeps_owners: bool,
    /// Set in a pull.
    pub asked_for: Option<AskedFor>,
    /// The command was given on this host.
    pub has_the_user: bool,
    /// The directory that holds the matches of all destinations.
    pub cache: Option<PathBuf>,
    pub originals: Option<Arc<Originals>>,
    // `settle` fills in the other fields.
    /// The directory in which the top of the copy lands.
    pub top: RelPath,
    pub alterer: Alterer,
    pub matches: Option<Matches>,
    pub link_dests: LinkDests,
    pub backups: Option<Backups>,
    pub purge: Option<Purge>,
    /// What the user hears at the end.
    pub warnings: Vec<Note>,
    /// The only files that a later name may link to.
    pub landed: Mutex<HashMap<RelPath, Landed>>,
}

/// What is at `path`. A file that merely answers to that name is an error.
pub(super) fn look_at(publisher: &mut Publisher<'_>, path: &RelPath) -> Result<Option<Stat>> {
    let destination = publisher.destination;
    publisher.check_spelling_above(path)?;
    let Some(found) = destination.tree.stat(path)? else { return Ok(None) };
    destination.spelling.clash_at(&destination.tree, path)?.map_or(Ok(Some(found)), |clash| Err(clash.into()))
}

impl Directory {
    /// A path from the top of the copy.
    pub fn name_of(&self, path: &RelPath) -> RelPath {
        path.rebased(&self.top, &RelPath::ROOT).unwrap_or_else(|| path.clone())
    }

    pub fn is_matched(&self, name: &RelPath, version: u64, found: &Stat) -> bool {
        self.matches.as_ref().is_some_and(|matches| matches.contains(name, version, found))
    }

    /// Whether `-u` or `--ignore-existing` leaves what was `found` in place of this.
    pub fn leaves(&self, action: &Action, found: Option<&Stat>) -> bool {
        match (self.options.existing, action, found) {
            (Existing::Stays, Action::File(_) | Action::Symlink { .. }, Some(_)) => true,
            (Existing::StaysIfNewer, Action::File(offer), Some(found)) => {
                found.kind == Kind::File && found.meta.mtime > offer.attributes.meta.mtime
            }
            _ => false,
        }
    }

    /// Like `check_path`, but a directory on the way to what was asked for passes too.
    pub fn check_op(&self, op: &Op) -> Result<()> {
        let is_on_the_way = |asked: &AskedFor| matches!(op.action, Action::Dir(_)) && asked.leads_through(&op.path);
        if self.asked_for.as_ref().is_some_and(is_on_the_way) { Ok(()) } else { self.check_path(&op.path) }
    }

    /// Fails if the source would remove the very file that is its copy.
    fn check_distinct(&self, op: &Op, found: Option<&Stat>) -> Result<()> {
        if self.options.removes_sources && found.is_some_and(|found| has_identity(found, op.lineage)) {
            return Err(Error::new("move", &op.path, io::Error::other("the source and the destination are one file")));
        }
        Ok(())
    }

    /// Does what `--delete` and `--backup-dir` ask for before something of `kind` takes a path. Returns what is left there.
    fn clear_way(
        &self,
        publisher: &mut Publisher<'_>,
        path: &RelPath,
        kind: Kind,
        found: Option<Stat>,
    ) -> Result<Option<Stat>> {
        let Some(old) = found else { return Ok(None) };
        let is_conflict = (old.kind == Kind::Dir) != (kind == Kind::Dir);
        match (&self.purge, &self.backups) {
            (Some(purge), _) if is_conflict && self.options.existing != Existing::Stays => {
                purge.displace(publisher, path, old.kind).map(|()| None)
            }
            (_, Some(backups)) if !is_conflict && matches!(old.kind, Kind::File | Kind::Symlink) => {
                let is_there = backups.save(&mut publisher.editor, &publisher.destination.tree, path, path)?;
                Ok(found.filter(|_| is_there))
            }
            _ => Ok(found),
        }
    }

    /// Whether whatever is in the way is kept. On a replica it may be the last copy of a file that was pruned.
    pub fn keeps_obstacles(&self) -> bool {
        self.protected.is_some()
    }

    pub fn was_asked_for(&self, path: &RelPath) -> bool {
        self.asked_for.as_ref().is_none_or(|asked| asked.covers(path))
    }

    pub fn unless_kept(&self, otherwise: Obstacle) -> Obstacle {
        if self.keeps_obstacles() { Obstacle::Keep } else { otherwise }
    }

    fn obstacle_for(&self, op: &Op) -> Obstacle {
        self.unless_kept(if op.may_replace && !self.refuses_overwrites {
            Obstacle::Overwrite
        } else {
            Obstacle::Refuse
        })
    }

    /// `None` if the offered attributes stand as they are.
    fn with_kept_owner(&self, offered: &Attributes, found: Option<Stat>) -> Option<Attributes> {
        let Meta { uid, gid, .. } = found.filter(|_| self.keeps_owners)?.meta;
        Some(Attributes { meta: Meta { uid, gid, ..offered.meta }, ..offered.clone() })
    }

    fn file(
        &self,
        publisher: &mut Publisher<'_>,
        matched: &mut Vec<Matched>,
        incoming: &FileAttempt,
        offer: &FileOffer,
        assembly: Assembly,
    ) -> Result<Applied> {
        let op = &incoming.offer.op;
        let Some(basis) = incoming.basis() else { return Ok(Applied::Redo) };
        if matches!(assembly, Assembly::Declined) {
            return Ok(Applied::Declined);
        }
        publisher.check_spelling_above(&op.path)?;
        let found = if basis.old.is_some() { look_at(publisher, &op.path)? } else { None };
        self.check_distinct(op, found.as_ref())?;
        let offered = offer.attributes.meta;
        let reowned =
            self.with_kept_owner(&offer.attributes, found).map(|attributes| FileOffer { attributes, ..offer.clone() });
        let offer = reowned.as_ref().unwrap_or(offer);
        let may_remember = self.matches.is_some() && offer.is_memorable;
        let mut remember = |stat: Stat| matched.push(Matched::new(&self.name_of(&op.path), offer.version, &stat));
        let applied = match assembly {
            _ if basis.is_outdated_by(found) => Applied::Redo,
            assembly if found.is_some() && self.refuses_overwrites => {
                incoming.discard();
                let cause = io::Error::other("a different file is there; add --overwrite to replace it");
                let is_same = matches!(assembly, Assembly::Adopt(_));
                return if is_same { Ok(Applied::Unchanged) } else { Err(Error::new("restore", &op.path, cause)) };
            }
            Assembly::Adopt(file) if found.is_some() => {
                incoming.discard();
                // The file's name may be no more durable than its bytes.
                publisher.editor.parent(&op.path)?;
                let stat = publisher.finish_in_place(&op.path, file, &offer.attributes)?;
                // With `trust_mtime`, the bytes may not have been compared.
                if may_remember && incoming.was_old_file_quiet() && !self.options.trust_mtime {
                    remember(stat);
                }
                Applied::Unchanged
            }
            Assembly::Share(entry) if publisher.editor.publish(&entry, &op.path, false)? => {
                incoming.discard();
                let (file, stat) = publisher.destination.tree.open_file(&op.path)?;
                publisher.editor.will_sync(&op.path, Arc::new(file));
                if may_remember && incoming.was_old_file_quiet() && !self.options.trust_mtime {
                    remember(stat);
                }
                Applied::Unchanged
            }
            Assembly::Replace(replacement) => {
                let loses_nothing = replacement.old_is_prefix && found == basis.old;
                let obstacle = if loses_nothing { Obstacle::Overwrite } else { self.obstacle_for(op) };
                if reowned.is_some() {
                    publisher.finish_in_place(
                        &op.path,
                        incoming.stage(publisher.destination)?.file.clone(),
                        &offer.attributes,
                    )?;
                }
                let found = self.clear_way(publisher, &op.path, Kind::File, found)?;
                let carried = publisher.replace(incoming, offer, replacement, found, obstacle)?;
                if may_remember && carried == Carried::Renamed && incoming.is_staged_on(FileSystem::has_faithful_ctime)
                {
                    publisher.stat_replaced(incoming, carried)?.map(remember);
                }
                if carried == Carried::Blocked { Applied::Redo } else { Applied::Done }
            }
            _ => Applied::Redo,
        };
        if applied != Applied::Redo {
            if offer.is_linked
                && let Some(stat) = publisher.destination.tree.stat(&op.path)?
            {
                self.landed.lock().insert(op.path.clone(), Landed { offered, stat });
            }
            self.drop_stale_journals(publisher, op, &applied)?;
        }
        Ok(applied)
    }

    fn link(&self, publisher: &mut Publisher<'_>, op: &Op, offer: &FileOffer, sibling: &Sibling) -> Result<Applied> {
        self.originals.iter().for_each(|originals| drop(originals.take(&op.path, 0)));
        let found = look_at(publisher, &op.path)?;
        if self.leaves(&op.action, found.as_ref()) {
            return Ok(Applied::Declined);
        }
        self.check_distinct(op, found.as_ref())?;
        let now = publisher.destination.tree.stat(&sibling.path)?;
        let is_that_version = |Landed { offered, stat }: &Landed| {
            *offered == offer.attributes.meta
                && stat.size == offer.size
                && now.is_some_and(|now| now.has_contents_of(stat))
        };
        if !self.landed.lock().get(&sibling.path).is_some_and(is_that_version) {
            return Ok(Applied::Redo);
        }
        let applied = if found == now {
            Applied::Unchanged
        } else if found.is_some() && self.refuses_overwrites {
            return Ok(Applied::Redo);
        } else {
            let earlier = found.is_none().then(|| self.in_link_dest(op, offer)).flatten();
            let is_shared = earlier.zip(now).is_some_and(|(earlier, now)| earlier.stat.has_contents_of(&now));
            let found = self.clear_way(publisher, &op.path, Kind::File, found)?;
            if !publisher.link(&sibling.path, &op.path, found, self.obstacle_for(op))? {
                return Ok(Applied::Redo);
            }
            if is_shared { Applied::Unchanged } else { Applied::Done }
        };
        self.drop_stale_journals(publisher, op, &applied).map(|()| applied)
    }

    fn symlink(&self, publisher: &mut Publisher<'_>, op: &Op, meta: &Meta, target: &[u8]) -> Result<Applied> {
        let mut found = look_at(publisher, &op.path)?;
        if self.leaves(&op.action, found.as_ref()) {
            return Ok(Applied::Declined);
        }
        self.check_distinct(op, found.as_ref())?;
        let is_link = found.is_some_and(|found| found.kind == Kind::Symlink);
        if !is_link || publisher.destination.tree.read_link(&op.path)? != target {
            found = self.clear_way(publisher, &op.path, Kind::Symlink, found)?;
        }
        publisher.make_symlink(&op.path, meta, target, found, self.obstacle_for(op)).map(|()| Applied::Done)
    }

    pub fn drop_stale_journals(&self, publisher: &mut Publisher<'_>, op: &Op, database: &Applied) -> Result<()> {
        for StaleJournal { path, found, is_write_ahead_log } in publisher.stale_journals(op)? {
            // A reader makes an empty journal for itself.
            if found.size == 0 {
                continue;
            }
            // A log beside a database that is unchanged can only hold the destination's own commits.
            let is_own = is_write_ahead_log && *database == Applied::Unchanged;
            if self.refuses_overwrites {
                let cause = "it would change how the restored database is read; add --overwrite to remove it";
                return Err(Error::new("leave", &path, io::Error::other(cause)));
            } else if self.keeps_obstacles() {
                publisher.keep_journal(&path, &found)?;
            } else if !is_own && self.clear_way(publisher, &path, Kind::File, Some(found))?.is_some() {
                publisher.unlink(&path, found.kind)?;
            }
        }
        Ok(())
    }

    fn dir(&self, publisher: &mut Publisher<'_>, path: &RelPath, attributes: &Attributes) -> Result<()> {
        let found = look_at(publisher, path)?;
        if self.refuses_overwrites && found.is_some_and(|found| found.kind == Kind::Dir) {
            return Ok(());
        }
        let found = self.clear_way(publisher, path, Kind::Dir, found)?;
        let (dir, mut inherited) = publisher.make_dir(path, found, self.unless_kept(Obstacle::Refuse))?;
        if found.is_some_and(|found| found.kind == Kind::Dir) {
            let is_empty = || Walk::everything(&publisher.destination.tree, path.clone()).next().is_none();
            inherited = inherited.keeping_setup_of(&dir, is_empty).doing("look at", path)?;
        }
        if self.alterer.asks_for_setgid(&attributes.meta) {
            crate::store::attributes::make_setgid(&dir).doing("set the attributes of", path)?;
        }
        publisher
            .set_dir(path, self.with_kept_owner(attributes, found).as_ref().unwrap_or(attributes), &inherited)
            .map(drop)
    }
}

impl Guard for Directory {
    fn check_path(&self, path: &RelPath) -> Result<()> {
        if let Some(ledger) = &self.protected {
            let record = ledger.get(path).map_err(io::Error::other).doing("read the ledger for", path);
            if record.map_err(Error::generalised)?.is_some() {
                let cause = io::Error::other("this node's master owns it; copy it to the master instead");
                return Err(Error::new("replace", path, cause));
            }
        }
        if !self.was_asked_for(path) {
            return Err(Error::new(
                "write",
                path,
                io::Error::other("the other host sends it, and it was not asked for"),
            ));
        }
        Ok(())
    }

    /// Marks give a file's bytes away to a host that asks for enough of them. So in a pull the other host may compare
    /// only with what it may overwrite, and with files whose names differ only in their digits.
    fn may_compare(&self, path: &RelPath, twin: &RelPath) -> bool {
        let without_digits =
            |path: &RelPath| path.name().iter().filter(|byte| !byte.is_ascii_digit()).copied().collect::<Vec<_>>();
        self.was_asked_for(twin) || (twin.parent() == path.parent() && without_digits(twin) == without_digits(path))
    }

    fn seeks_moved_files(&self) -> bool {
        true
    }

    /// A copy has no later chance, so it waits for a file lease to be given up.
    fn open_old(&self, tree: &Tree, path: &RelPath) -> Result<(File, Stat)> {
        outlast_lease(|| tree.open_file(path))
    }

    fn holds_already(&self, op: &Op, offer: &FileOffer, found: &Stat) -> Result<bool> {
        Ok((self.options.trust_mtime && found.meta.mtime == offer.attributes.meta.mtime)
            || (offer.is_memorable && self.is_matched(&self.name_of(&op.path), offer.version, found)))
    }

    fn declines(&self, op: &Op, _: &FileOffer, found: Option<&Stat>) -> Result<bool> {
        Ok(self.leaves(&op.action, found))
    }

    fn in_link_dest(&self, op: &Op, offer: &FileOffer) -> Option<LinkDestFile> {
        self.link_dests.list.first()?;
        self.link_dests.find(&self.name_of(&op.path), offer, self.options.trust_mtime)
    }

    fn take_original(&self, op: &Op, offer: &FileOffer) -> Option<(Arc<File>, Stat)> {
        self.originals.as_ref()?.take(&op.path, offer.version)
    }

    fn count_copied(&self, bytes: u64) {
        if let Some(originals) = &self.originals {
            originals.copied_bytes.fetch_add(bytes, Relaxed);
        }
    }
}

impl TreeRules for Directory {
    type Notes = Vec<Matched>;
    type BatchGuard<'a> = ();

    /// No attributes will come for such a directory, so the umask decides.
    const IMPLIED_DIR_MODE: u32 = 0o777;

    fn check(&self, action: &Action) -> std::result::Result<(), Violation> {
        match action {
            Action::File(_) | Action::Dir(_) | Action::Symlink { .. } | Action::Missed | Action::Nothing => Ok(()),
            _ => Err(Violation("a copy can only create files")),
        }
    }

    /// A copy promises no order, and goes on if it can.
    fn halts_on(&self, error: &Error) -> bool {
        error.is_general()
    }

    fn begin_batch(&self, _: Lane, _: &[Ready<'_>], _: &mut Self::Notes) -> Result<Option<()>> {
        Ok(Some(()))
    }

    fn apply(
        &self,
        publisher: &mut Publisher<'_>,
        matched: &mut Self::Notes,
        incoming: &FileAttempt,
        assembly: Option<Assembly>,
    ) -> Result<Applied> {
        let op = &incoming.offer.op;
        if let Err(error) = self.check_op(op) {
            // A copy may put files into a master's directory, whose attributes stay the master's.
            let is_there = matches!(op.action, Action::Dir(_)) && publisher.destination.tree.dir(&op.path).is_ok();
            return if is_there { Ok(Applied::Done) } else { Err(error) };
        }
        match &op.action {
            Action::File(offer @ FileOffer { link: Some(sibling), .. }) => self.link(publisher, op, offer, sibling),
            Action::File(offer) => self.file(publisher, matched, incoming, offer, assembly.unwrap_or(Assembly::Redo)),
            Action::Dir(attributes) => self.dir(publisher, &op.path, attributes).map(|()| Applied::Done),
            Action::Symlink { meta, target } => self.symlink(publisher, op, meta, target),
            _ => Ok(Applied::Done),
        }
    }

    fn merge(earlier: &mut Self::Notes, later: Self::Notes) {
        earlier.extend(later);
    }

    fn sync(&self, destination: &Destination, _: Lane, files: Unsynced, matched: Self::Notes) -> Result<()> {
        destination.staging.tidy();
        self.backups.as_ref().map_or(Ok(()), Backups::sync).and_then(|()| files.sync()).map_err(Error::generalised)?;
        if let Some(matches) = &self.matches {
            matches.add(matched);
        }
        Ok(())
    }

    fn warn(&self, notice: &str) -> bool {
        if self.has_the_user {
            tracing::warn!("{notice}");
        }
        !self.has_the_user
    }
}
