//! One attempt at one operation, as the stages of the sink share it.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::Destination;
use crate::store::attributes::creation_mode;
use crate::store::{self, Staged};
use crate::telemetry::Moved;
use crate::wire::Stat;
use crate::wire::control::{Action, Offer};

/// What the sink found when it prepared a whole file.
#[derive(Clone, Copy)]
pub(super) struct Basis {
    /// What is at the path.
    pub old: Option<Stat>,
    /// The size that the file will have.
    pub size: u64,
}

#[derive(Default)]
pub(super) struct Progress {
    /// Ranges whose offered hash came from the old file.
    pub hashed_in_old: RangeSet<u64>,
    /// Ranges that the old file already has right, and the staged one lacks.
    pub reused: RangeSet<u64>,
    pub moved: Moved,
    pub started: Option<Instant>,
    /// The length at the last checkpoint.
    pub checkpointed: u64,
}

pub(super) struct Incoming {
    pub offer: Offer,
    pub basis: OnceLock<Basis>,
    pub staged: OnceLock<store::Result<Staged>>,
    pub fault: OnceLock<store::Error>,
    pub progress: Mutex<Progress>,

    /// Set when the attempt is replaced or the session ends.
    pub abandoned: AtomicBool,
}

impl Incoming {
    pub fn new(offer: Offer) -> Self {
        let (basis, staged, fault) = Default::default();
        Self { offer, basis, staged, fault, progress: Mutex::default(), abandoned: false.into() }
    }

    /// The bytes that frames may carry, and whether zeros among them are holes.
    pub fn bounds(&self) -> Option<(Range<u64>, bool)> {
        match self.offer.op.action {
            Action::File(ref file) => Some((0..self.basis.get()?.size, file.sparse)),
            Action::Append { from, size, sparse, .. } => Some((from..size, sparse)),
            _ => None,
        }
    }

    /// The staged file, which is a temporary one unless a partial one was set before.
    pub fn stage(&self, Destination { staging, .. }: &Destination) -> store::Result<&Staged> {
        let path = &self.offer.op.path;
        let make = || match &self.offer.op.action {
            Action::File(offer) => {
                staging.stage(path, |area| area.temporary_with_mode(path, creation_mode(&offer.attributes)))
            }
            // An append is copied to its file, so any mount will do.
            _ => staging.top()?.temporary(path),
        };
        self.staged.get_or_init(make).as_ref().map_err(Clone::clone)
    }

    /// About the least free space with which another attempt could succeed.
    pub fn needed_bytes(&self) -> u64 {
        match (&self.offer.op.action, self.basis.get()) {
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

    pub fn staged(&self) -> Option<&Staged> {
        self.staged.get()?.as_ref().ok()
    }

    /// Has the staged bytes thrown away, even if they could be resumed.
    pub fn discard(&self) {
        if let Some(staged) = self.staged() {
            staged.entry.discard();
        }
    }

    pub fn fail(&self, error: store::Error) {
        let _ = self.fault.set(error);
    }
}
