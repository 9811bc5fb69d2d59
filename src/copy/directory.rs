//! The rules by which a `TreeTarget` fills a plain directory. A copy only creates and replaces, always by a rename.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::matches::{Matched, Matches};
use crate::files::target::{Applied, Assembly, FileAttempt, Guard, Obstacle, Publisher, StaleJournal, TreeRules};
use crate::files::target::{Destination, Ready};
use crate::store::carry::Carried;
use crate::store::{Doing, Error, FileSystem, Ledger, Result, Tree, Unsynced, Walk, outlast_lease};
use crate::wire::control::{Action, FileOffer, Lane, Op};
use crate::wire::{Attributes, Kind, Meta, RelPath, Stat, Violation};

pub(super) struct Directory {
    /// The ledger of the replica that this directory is in, if it is in one.
    pub protected: Option<Arc<Ledger>>,
    pub trust_mtime: bool,
    /// If not, whatever was there before stays exactly as it is.
    pub overwrites: bool,
    /// What is replaced keeps its owner and group. A replica's files belong to its daemon, and not to their writer.
    pub keeps_owners: bool,
    /// In a pull, the paths that were asked for. The other host may write nothing beside them.
    pub asked_for: Option<HashSet<RelPath>>,
    /// The command was given on this host.
    pub has_the_user: bool,
    /// The directory that holds the matches of all destinations, and those of this one once it is known.
    pub cache: Option<PathBuf>,
    pub matches: Option<Matches>,
}

/// What is at `path`. A file that merely answers to that name is an error.
fn look_at(publisher: &mut Publisher<'_>, path: &RelPath) -> Result<Option<Stat>> {
    let destination = publisher.destination;
    publisher.check_spelling_above(path)?;
    let Some(found) = destination.tree.stat(path)? else { return Ok(None) };
    destination.spelling.clash_at(&destination.tree, path)?.map_or(Ok(Some(found)), |clash| Err(clash.into()))
}

impl Directory {
    pub fn new(trust_mtime: bool, cache: Option<PathBuf>) -> Self {
        Self {
            protected: None,
            trust_mtime,
            overwrites: true,
            keeps_owners: false,
            asked_for: None,
            has_the_user: false,
            cache,
            matches: None,
        }
    }

    /// Whether whatever is in the way is kept. On a replica it may be the last copy of a file that was pruned.
    pub fn keeps_obstacles(&self) -> bool {
        self.protected.is_some()
    }

    fn was_asked_for(&self, path: &RelPath) -> bool {
        self.asked_for.as_ref().is_none_or(|tops| path.ancestry().any(|level| tops.contains(&level)))
    }

    fn unless_kept(&self, otherwise: Obstacle) -> Obstacle {
        if self.keeps_obstacles() { Obstacle::Keep } else { otherwise }
    }

    fn obstacle_for(&self, op: &Op) -> Obstacle {
        self.unless_kept(if op.may_replace && self.overwrites { Obstacle::Overwrite } else { Obstacle::Refuse })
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
        publisher.check_spelling_above(&op.path)?;
        let found = if basis.old.is_some() { look_at(publisher, &op.path)? } else { None };
        let reowned =
            self.with_kept_owner(&offer.attributes, found).map(|attributes| FileOffer { attributes, ..offer.clone() });
        let offer = reowned.as_ref().unwrap_or(offer);
        let may_remember = self.matches.is_some() && offer.is_memorable;
        let mut remember = |stat: Stat| matched.push(Matched::new(&op.path, offer.version, &stat));
        let applied = match assembly {
            _ if basis.is_outdated_by(found) => Applied::Redo,
            assembly if found.is_some() && !self.overwrites => {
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
                if may_remember && incoming.was_old_file_quiet() && !self.trust_mtime {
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
            self.drop_stale_journals(publisher, op, &applied)?;
        }
        Ok(applied)
    }

    fn drop_stale_journals(&self, publisher: &mut Publisher<'_>, op: &Op, database: &Applied) -> Result<()> {
        for StaleJournal { path, found, is_write_ahead_log } in publisher.stale_journals(op)? {
            // A reader makes an empty journal for itself.
            if found.size == 0 {
                continue;
            }
            // A log beside a database that is unchanged can only hold the destination's own commits.
            let is_own = is_write_ahead_log && *database == Applied::Unchanged;
            if !self.overwrites {
                let cause = "it would change how the restored database is read; add --overwrite to remove it";
                return Err(Error::new("leave", &path, io::Error::other(cause)));
            } else if self.keeps_obstacles() {
                publisher.keep_journal(&path, &found)?;
            } else if !is_own {
                publisher.unlink(&path, found.kind)?;
            }
        }
        Ok(())
    }

    fn dir(&self, publisher: &mut Publisher<'_>, path: &RelPath, attributes: &Attributes) -> Result<()> {
        let found = look_at(publisher, path)?;
        if !self.overwrites && found.is_some_and(|found| found.kind == Kind::Dir) {
            return Ok(());
        }
        let (dir, mut inherited) = publisher.make_dir(path, found, self.unless_kept(Obstacle::Refuse))?;
        if found.is_some_and(|found| found.kind == Kind::Dir) {
            let is_empty = || Walk::everything(&publisher.destination.tree, path.clone()).next().is_none();
            inherited = inherited.keeping_setup_of(&dir, is_empty).doing("look at", path)?;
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
        let is_matched = |matches: &Matches| offer.is_memorable && matches.contains(&op.path, offer.version, found);
        Ok((self.trust_mtime && found.meta.mtime == offer.attributes.meta.mtime)
            || self.matches.as_ref().is_some_and(is_matched))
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
        if let Err(error) = self.check_path(&op.path) {
            // A copy may put files into a master's directory, whose attributes stay the master's.
            let is_there = matches!(op.action, Action::Dir(_)) && publisher.destination.tree.dir(&op.path).is_ok();
            return if is_there { Ok(Applied::Done) } else { Err(error) };
        }
        match &op.action {
            Action::File(offer) => {
                return self.file(publisher, matched, incoming, offer, assembly.unwrap_or(Assembly::Redo));
            }
            Action::Dir(attributes) => self.dir(publisher, &op.path, attributes)?,
            Action::Symlink { meta, target } => {
                let found = look_at(publisher, &op.path)?;
                publisher.make_symlink(&op.path, meta, target, found, self.obstacle_for(op))?;
            }
            _ => {}
        }
        Ok(Applied::Done)
    }

    fn merge(earlier: &mut Self::Notes, later: Self::Notes) {
        earlier.extend(later);
    }

    fn sync(&self, destination: &Destination, _: Lane, files: Unsynced, matched: Self::Notes) -> Result<()> {
        destination.staging.tidy();
        files.sync().map_err(Error::generalised)?;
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
