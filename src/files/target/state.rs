//! What a tree remembers of one attempt at one operation: the old file, the staged one, and what they share.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use rangemap::RangeSet;

use super::ahead::{self, SharedPartial};
use super::base::BaseFile;
use super::destination::Destination;
use crate::delta::Found;
use crate::engine::target::Incoming;
use crate::history::SharedRanges;
use crate::store::attributes::creation_mode;
use crate::store::{self, FileSystem, Staged, Stager};
use crate::wire::control::Action;
use crate::wire::{Kind, Stat};

/// A batch is shared among threads in runs of this many operations. A run's new files share a tray.
pub(super) const OPERATIONS_PER_RUN: usize = 64;

pub type FileAttempt = Incoming<FileState>;

/// What the sink found when it prepared a whole file.
#[derive(Clone, Copy)]
pub struct Basis {
    /// What is at the path.
    pub old: Option<Stat>,
    /// The size that the file will have.
    pub size: u64,
    /// The file is not wanted, so none of it is staged.
    pub is_declined: bool,
}

impl Basis {
    /// Whether the file that is at the path now is another than the one that was compared.
    pub fn is_outdated_by(&self, found: Option<Stat>) -> bool {
        found.is_some_and(|found| found.kind == Kind::File) && found != self.old
    }
}

#[derive(Default)]
pub(super) struct FileProgress {
    /// Ranges whose offered hash came from the base.
    pub hashed_in_base: RangeSet<u64>,
    /// Ranges that the base already has right, and the staged file lacks.
    pub reused: RangeSet<u64>,
    /// Ranges that patches took from the base, each with how much further on it lies there.
    pub taken_from_base: Found,
    /// The base's pages can be taken over without copying them, so a patch writes only the others.
    pub spares_pages: bool,
    /// A patch did not give the bytes that the source had read.
    pub has_misfit: bool,
    /// The length at the last checkpoint.
    pub checkpointed: u64,
}

#[derive(Default)]
pub struct FileState {
    pub(super) basis: OnceLock<Basis>,
    pub(super) base: OnceLock<BaseFile>,
    pub(super) staged: OnceLock<store::Result<Arc<Staged>>>,
    /// Where bytes that come ahead are staged.
    pub(super) shared: OnceLock<Arc<SharedPartial>>,
    pub(super) progress: Mutex<FileProgress>,
    /// The bytes of a brief append, which has no staged file.
    pub(super) brief: Mutex<Vec<u8>>,
}

impl FileAttempt {
    /// `None` until a whole file is prepared.
    pub fn basis(&self) -> Option<Basis> {
        self.state.basis.get().copied()
    }

    /// Whether the old file, or the link-dest's, cannot have changed unseen since it was compared.
    pub fn was_old_file_quiet(&self) -> bool {
        self.state.base.get().is_some_and(|base| base.is_quiet && (base.is_link_dest || !base.is_twin))
    }

    /// The ranges of the old file that are known to be in the new one.
    pub fn shared_with_old(&self) -> SharedRanges {
        let mut shared = SharedRanges::new();
        if self.state.base.get().is_some_and(|base| !base.is_twin) {
            let progress = self.state.progress.lock();
            for (new, &shift) in progress.taken_from_base.iter() {
                shared.insert(new.start.wrapping_add_signed(shift)..new.end.wrapping_add_signed(shift), -shift);
            }
            shared.extend(progress.reused.iter().map(|range| (range.clone(), 0)));
        }
        shared
    }

    pub fn is_staged_on(&self, is_wanted: fn(FileSystem) -> bool) -> bool {
        self.staged().is_some_and(|staged| is_wanted(FileSystem::of(&staged.file)))
    }

    /// The bytes that have arrived for a brief append. `None` for any other operation.
    pub fn brief_bytes(&self) -> Option<MutexGuard<'_, Vec<u8>>> {
        let action = &self.offer.op.action;
        let range = action.unasked_range().filter(|_| action.is_brief())?;
        let mut bytes = self.state.brief.lock();
        bytes.resize(range.end.saturating_sub(range.start) as usize, 0);
        Some(bytes)
    }

    /// Whether zeros among the bytes are holes.
    pub(super) fn is_sparse(&self) -> bool {
        match &self.offer.op.action {
            Action::File(file) => file.sparse,
            Action::Append { sparse, .. } => *sparse,
            _ => false,
        }
    }

    /// The staged file, which is a temporary one unless a partial one was set before.
    pub fn stage(&self, destination: &Destination) -> store::Result<&Staged> {
        self.stage_with(destination, &mut destination.staging.stager(1))
    }

    /// Works like `stage`, for one of a run of files.
    pub(super) fn stage_with(&self, destination: &Destination, stager: &mut Stager<'_>) -> store::Result<&Staged> {
        let path = &self.offer.op.path;
        let make = || match &self.offer.op.action {
            Action::File(offer) => stager.temporary(path, creation_mode(&offer.attributes)).map(Arc::new),
            Action::Ahead(bytes) => {
                let partial = ahead::join(destination, path, bytes)?;
                Ok(self.state.shared.get_or_init(|| partial).staged.clone())
            }
            // An append is copied to its file, so any mount will do.
            _ => destination.staging.top()?.temporary(path).map(Arc::new),
        };
        self.state.staged.get_or_init(make).as_deref().map_err(Clone::clone)
    }

    /// About the least free space with which another attempt could succeed.
    pub(super) fn needed_bytes(&self) -> u64 {
        match (&self.offer.op.action, self.state.basis.get()) {
            (Action::File(offer), Some(basis)) if !offer.sparse => {
                let partial = self.staged().filter(|staged| staged.is_resumable());
                let held = partial.and_then(|staged| staged.file.metadata().ok()).filter(|found| found.nlink() > 0);
                let held_bytes = held.map_or(0, |found| found.blocks() * 512);
                basis.size.saturating_sub(basis.old.map_or(0, |old| old.size)).saturating_sub(held_bytes)
            }
            // An append is staged, and then copied.
            (Action::Append { from, size, sparse: false, .. }, _) => (size - from).saturating_mul(2),
            _ => 0,
        }
    }

    pub(super) fn staged(&self) -> Option<&Staged> {
        self.state.staged.get()?.as_deref().ok()
    }

    /// Has the staged bytes thrown away, even if they could be resumed.
    pub fn discard(&self) {
        if let Some(staged) = self.staged() {
            staged.entry.discard();
        }
    }
}
