//! Lends the open files of a local copy's source to its sink, so that the kernel can copy or clone them. Touches nothing.

use std::collections::HashMap;
use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::store::stored::version_of;
use crate::wire::{RelPath, Stat};

#[derive(Default)]
pub struct Originals {
    /// By the path at which each lands.
    lent: Mutex<HashMap<RelPath, (Weak<File>, Stat)>>,
    /// What the kernel has copied or cloned, which no stream has counted.
    pub(super) copied_bytes: AtomicU64,
}

impl Originals {
    /// Call for a file that was quiet when it looked like `stat`.
    pub(super) fn lend(&self, to: &RelPath, file: &Arc<File>, stat: Stat) {
        self.lent.lock().insert(to.clone(), (Arc::downgrade(file), stat));
    }

    pub(super) fn take(&self, to: &RelPath, version: u64) -> Option<(Arc<File>, Stat)> {
        let (file, stat) = self.lent.lock().remove(to)?;
        Some((file.upgrade().filter(|_| version_of(&stat) == version)?, stat))
    }
}
