//! The ways to put a file, a directory or a link in its place. The rules choose among them for each operation.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::Arc;

use super::assemble::Replacement;
use super::batch::LogEntry;
use super::destination::{Destination, InheritanceCache};
use super::state::FileAttempt;
use crate::history::{Displaced, Mover};
use crate::store::attributes::{self, Inheritance, Shortfall, Shortfalls};
use crate::store::carry::{Carried, Place};
use crate::store::{Doing, Editor, Error, Result, companions, stat_of};
use crate::wire::control::{AbsentCompanion, FileOffer, Op};
use crate::wire::{Attributes, Kind, Meta, RelPath, Stat};

/// What became of an operation that did not fail.
#[derive(PartialEq)]
pub enum Applied {
    Done,
    /// The file had the right bytes already.
    Unchanged,
    /// The file is not wanted.
    Declined,
    /// The path is not as the operation assumed, so the operation must be offered again.
    Redo,
}

/// What to do with something that is in the way.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    Overwrite,
    /// Move it to `.nzptskept`.
    Keep,
    /// Fail the operation.
    Refuse,
}

/// A journal beside a database that came without it.
pub struct StaleJournal {
    pub path: RelPath,
    pub found: Stat,
    pub is_write_ahead_log: bool,
}

/// Publishes one batch, and collects what that leaves to be synced and told.
pub struct Publisher<'a> {
    pub destination: &'a Destination,
    pub editor: Editor<'a>,
    inheritance: InheritanceCache<'a>,
    /// The directories whose spelling was checked.
    well_spelt: HashSet<RelPath>,
    /// What could not be set, each with the first path that it befell.
    pub(super) shortfalls: BTreeMap<Shortfall, RelPath>,
    pub(super) log_entries: Vec<LogEntry>,
}

/// Fails if a name could not be given, because something took it in the last moment.
pub fn require_moved(has_moved: bool, path: &RelPath) -> Result<()> {
    if has_moved { Ok(()) } else { Err(Error::new("rename into place", path, rustix::io::Errno::EXIST)) }
}

impl<'a> Publisher<'a> {
    pub fn new(destination: &'a Destination, implied_dir_mode: u32) -> Self {
        Self {
            destination,
            editor: Editor::new(&destination.tree, implied_dir_mode),
            inheritance: InheritanceCache::new(destination),
            well_spelt: HashSet::new(),
            shortfalls: BTreeMap::new(),
            log_entries: Vec::new(),
        }
    }

    fn note_shortfalls(&mut self, path: &RelPath, shortfalls: Shortfalls) {
        for shortfall in shortfalls {
            self.shortfalls.entry(shortfall).or_insert_with(|| path.clone());
        }
    }

    /// Call after an operation that may have changed a directory, or failed to make one.
    pub(super) fn forget_dirs(&mut self) {
        self.inheritance.forget();
        self.well_spelt.clear();
    }

    /// Fails if a directory above `path` is stored under another spelling.
    pub fn check_spelling_above(&mut self, path: &RelPath) -> Result<()> {
        let parent = path.parent();
        if !self.well_spelt.contains(&parent) {
            self.destination.spelling.check(&self.destination.tree, &parent)?;
            self.well_spelt.insert(parent);
        }
        Ok(())
    }

    /// Moves an entry to `.nzptskept`.
    pub fn keep(&mut self, path: &RelPath, found: &Stat, why: &str) -> Result<()> {
        let place = self.editor.keep(path, found.kind)?;
        let Destination { history, tree, .. } = self.destination;
        history.note_move(tree, [path, &place], Mover { stat: (*found).into(), is_vouched: false }, None, || {
            Result::Ok(())
        })?;
        self.destination.spelling.forget(path);
        tracing::warn!("{path} {why}, and is kept as {place}");
        self.log_entries.push(LogEntry::kept(place, found.size));
        Ok(())
    }

    /// Returns false for a directory that is not empty.
    pub fn unlink(&mut self, path: &RelPath, kind: Kind) -> Result<bool> {
        self.destination.spelling.forget(path);
        let Destination { history, tree, .. } = self.destination;
        let dir = if kind == Kind::Dir { tree.stat(path)? } else { None };
        let is_removed = self.editor.remove(path, kind)?;
        if let Some(found) = dir.filter(|_| is_removed) {
            history.note_displaced(tree, &Displaced { path, found, is_vouched: true, is_torn: false, successor: None });
        }
        Ok(is_removed)
    }

    /// Clears the way at `path`. An empty directory is always removed, and any other is never overwritten.
    ///
    /// Returns whether something is left there to be overwritten.
    pub fn make_way(&mut self, path: &RelPath, found: Option<Stat>, obstacle: Obstacle) -> Result<bool> {
        let Some(found) = found else { return Ok(false) };
        let is_dir = found.kind == Kind::Dir;
        if is_dir && self.unlink(path, Kind::Dir)? {
            return Ok(false);
        }
        let cause = match obstacle {
            Obstacle::Keep => return self.keep(path, &found, "was in the way").map(|()| false),
            _ if is_dir => "a directory is in the way; remove it first",
            Obstacle::Overwrite => return Ok(true),
            Obstacle::Refuse => "a file or a link is in the way; remove it first",
        };
        Err(Error::new("create", path, io::Error::other(cause)))
    }

    /// Gives a file that stays where it is its attributes.
    pub fn finish_in_place(&mut self, path: &RelPath, file: Arc<File>, attributes: &Attributes) -> Result<Stat> {
        let inherited = self.inheritance.of(path)?;
        let shortfalls = attributes::apply(&file, attributes, inherited).doing("set the attributes of", path)?;
        self.note_shortfalls(path, shortfalls);
        self.editor.will_sync(path, file.clone());
        stat_of(&file).doing("look at", path)
    }

    /// Moves the staged file to its path. The result is `Blocked` if something has taken that path meanwhile.
    pub fn replace(
        &mut self,
        incoming: &FileAttempt,
        offer: &FileOffer,
        replacement: Replacement,
        found: Option<Stat>,
        obstacle: Obstacle,
    ) -> Result<Carried> {
        let path = &incoming.offer.op.path;
        let overwrite = self.make_way(path, found, obstacle)?;
        let staged = incoming.stage(self.destination)?;
        self.editor.parent(path)?;
        let mut shortfalls = replacement.shortfalls;
        // The file's directory may have been made, or changed, earlier in this batch.
        let inherited = self.inheritance.of(path)?;
        if *inherited != replacement.inherited {
            shortfalls =
                attributes::apply(&staged.file, &offer.attributes, inherited).doing("set the attributes of", path)?;
            self.editor.will_sync(path, staged.file.clone());
        }
        self.note_shortfalls(path, shortfalls);
        self.editor.publish_as(&staged.entry, path, overwrite)
    }

    /// Gives a sibling's file the name `path` too. Returns false if it cannot have that name, and must be sent.
    pub fn link(&mut self, sibling: &RelPath, path: &RelPath, found: Option<Stat>, obstacle: Obstacle) -> Result<bool> {
        let tree = &self.destination.tree;
        let from = Place { dir: &tree.dir(&sibling.parent())?, name: sibling.name() };
        let overwrite = self.make_way(path, found, obstacle)?;
        let is_linked = matches!(self.editor.link(from, path, overwrite), Ok(true));
        // Without a journal, the count of names is durable only with the file.
        if is_linked && let Ok((file, _)) = tree.open_file(path) {
            self.editor.will_sync(path, Arc::new(file));
        }
        Ok(is_linked)
    }

    /// How a file looks after `replace`. `None` if it is not in its place.
    pub fn stat_replaced(&self, incoming: &FileAttempt, carried: Carried) -> Result<Option<Stat>> {
        let path = &incoming.offer.op.path;
        match carried {
            Carried::Renamed => stat_of(&incoming.stage(self.destination)?.file).map(Some).doing("look at", path),
            Carried::Copied => self.destination.tree.stat(path),
            Carried::Blocked => Ok(None),
        }
    }

    /// Makes a directory, unless one is there. Returns what its parent hands down to it.
    pub fn make_dir(
        &mut self,
        path: &RelPath,
        found: Option<Stat>,
        obstacle: Obstacle,
    ) -> Result<(crate::store::Dir, Inheritance)> {
        self.make_way(path, found.filter(|found| found.kind != Kind::Dir), obstacle)?;
        let dir = self.editor.make_dir(path)?;
        Ok((dir, self.inheritance.of(path)?.clone()))
    }

    pub fn set_dir(&mut self, path: &RelPath, attributes: &Attributes, inherited: &Inheritance) -> Result<Stat> {
        let (shortfalls, stat) = self.editor.set_dir(path, attributes, inherited)?;
        self.note_shortfalls(path, shortfalls);
        Ok(stat)
    }

    pub fn make_symlink(
        &mut self,
        path: &RelPath,
        meta: &Meta,
        target: &[u8],
        found: Option<Stat>,
        obstacle: Obstacle,
    ) -> Result<()> {
        let is_there =
            found.is_some_and(|found| found.kind == Kind::Symlink) && self.destination.tree.read_link(path)? == target;
        if !is_there {
            let overwrite = self.make_way(path, found, obstacle)?;
            require_moved(self.editor.symlink(path, target, overwrite)?, path)?;
        }
        self.editor.set_link_meta(path, meta)
    }

    /// The journals that lie beside a database which came without them. They may be taken away only once the
    /// database is in place, because the old database needs them.
    pub fn stale_journals(&self, op: &Op) -> Result<Vec<StaleJournal>> {
        let mut stale = Vec::new();
        for AbsentCompanion { suffix, unsent } in &op.absent_companions {
            if let Some(path) = companions::with_suffix(&op.path, suffix)
                && let Some(found) = self.destination.tree.stat(&path)?
                && found.kind == Kind::File
                && Some((found.size, found.meta.mtime)) != *unsent
            {
                stale.push(StaleJournal { path, found, is_write_ahead_log: suffix.ends_with("wal") });
            }
        }
        Ok(stale)
    }

    pub fn keep_journal(&mut self, path: &RelPath, found: &Stat) -> Result<()> {
        self.keep(path, found, "would change how the database beside it is read")
    }
}
