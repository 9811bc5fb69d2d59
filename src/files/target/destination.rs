//! The directory in which a session's files land, and what may be trusted or touched there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::sync::Arc;

use super::ahead::SharedPartials;
use super::twins::Twins;
use crate::history::History;
use crate::store::attributes::Inheritance;
use crate::store::{Doing, Error, Result, Spelling, Staged, StagingAreas, Tree};
use crate::telemetry::TransferLog;
use crate::wire::control::{FileOffer, Op};
use crate::wire::{RelPath, Stat};

/// A file in a link-dest.
pub struct LinkDestFile {
    pub file: File,
    pub stat: Stat,
    /// The file is known to have the offered bytes, without being read.
    pub is_current: bool,
}

/// The rules that apply before anything is published.
pub trait Guard: Send + Sync {
    /// Fails if nothing may be written now.
    fn check_volumes(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if this session may not write at `path`.
    fn check_path(&self, _path: &RelPath) -> Result<()> {
        Ok(())
    }

    /// Opens the file that is at `path`, to compare with.
    fn open_old(&self, tree: &Tree, path: &RelPath) -> Result<(File, Stat)> {
        tree.open_file(path)
    }

    /// Whether a file of the right size is known to be the offered one without reading it.
    fn holds_already(&self, op: &Op, offer: &FileOffer, found: &Stat) -> Result<bool>;

    /// Whether the file is not wanted, given what was `found` at its path.
    fn declines(&self, op: &Op, offer: &FileOffer, found: Option<&Stat>) -> Result<bool>;

    /// Whether a file that has other names must be replaced to be changed, so that those stay as they are.
    fn spares_other_names(&self, _path: &RelPath) -> Result<bool> {
        Ok(true)
    }

    /// For a path that is free: the same path in a link-dest, to link to if it is equal.
    fn in_link_dest(&self, _op: &Op, _offer: &FileOffer) -> Option<LinkDestFile> {
        None
    }

    /// The offered file itself, if it is on this host and was quiet when it looked like this.
    fn take_original(&self, _op: &Op, _offer: &FileOffer) -> Option<(Arc<File>, Stat)> {
        None
    }

    /// Hears that the kernel has copied or cloned an original of this size.
    fn count_copied(&self, _bytes: u64) {}

    /// Whether the source may learn the marks of `twin` while it sends the file at `path`.
    fn may_compare(&self, _path: &RelPath, _twin: &RelPath) -> bool {
        true
    }

    /// Whether a file that the source has moved arrives as a new one, so that its twin may be anywhere.
    fn seeks_moved_files(&self) -> bool {
        false
    }

    /// Whether the operation may write into the file that was `found`. With a label, the file must have those bytes.
    fn may_change(&self, _op: &Op, _found: &Stat, _label: Option<u64>) -> Result<bool> {
        Ok(false)
    }

    /// Hears that a large file is about to be staged.
    fn will_stage(&self, _tree: &Tree, _path: &RelPath, _bytes: u64) {}

    /// Hears of the partial file in which a large file is put together. `version` is 0 if it is not known.
    fn note_partial(&self, _path: &RelPath, _partial: &Staged, _size: u64, _version: u64) {}

    /// Hears that this partial file has so many of the first bytes. It must not block.
    fn note_partial_ready(&self, _path: &RelPath, _ready_bytes: u64) {}

    /// Whether a file that has only grown gets its new tail in place, so that its readers keep following it.
    fn extends_in_place(&self) -> bool {
        false
    }

    /// Changes what a directory hands down to a new entry.
    fn adjust_inheritance(&self, _tree: &Tree, _inherited: &mut Inheritance) -> Result<()> {
        Ok(())
    }
}

pub struct Destination {
    pub tree: Tree,
    pub staging: StagingAreas,
    pub spelling: Spelling,
    pub twins: Twins,
    pub ahead: SharedPartials,
    pub guard: Arc<dyn Guard>,
    /// One that was given no time to keep does nothing.
    pub history: Arc<History>,
    pub log: Arc<TransferLog>,
    /// The source's name, for the log.
    pub peer: String,
}

impl Destination {
    /// The file that is at `path`. `None` if we may not read it.
    pub(super) fn open_old(&self, path: &RelPath) -> Result<Option<(File, Stat)>> {
        match self.guard.open_old(&self.tree, path) {
            Err(error) if error.is_denial() => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Fails once the directory was wiped, replaced or unmounted.
    pub fn check_in_place(&self) -> Result<()> {
        self.guard.check_volumes()?;
        if self.tree.is_in_place() && self.staging.is_in_place() {
            return Ok(());
        }
        let cause = io::Error::other("the directory was wiped or replaced");
        Err(Error::new("write in", &RelPath::ROOT, cause).generalised())
    }

    /// A directory that is still to be made hands down what the nearest one above it does.
    pub fn handed_down_to(&self, path: &RelPath) -> Result<Inheritance> {
        let (nearest, dir) = self.tree.nearest_dir_above(path)?;
        let mut inherited = Inheritance::of(&dir).doing("look at", &nearest)?;
        self.guard.adjust_inheritance(&self.tree, &mut inherited)?;
        Ok(inherited)
    }
}

/// What each file's directory hands down, remembered for one batch.
pub(super) struct InheritanceCache<'a> {
    destination: &'a Destination,
    known: HashMap<RelPath, Inheritance>,
}

impl<'a> InheritanceCache<'a> {
    pub fn new(destination: &'a Destination) -> Self {
        Self { destination, known: HashMap::new() }
    }

    pub fn of(&mut self, path: &RelPath) -> Result<&Inheritance> {
        Ok(match self.known.entry(path.parent()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(self.destination.handed_down_to(path)?),
        })
    }

    /// Call when a directory may have changed.
    pub fn forget(&mut self) {
        self.known.clear();
    }
}
