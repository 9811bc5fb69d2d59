//! The files whose bytes may go ahead of their offers: open `WHOLE_FILES` on a master, and partial files on a relay.
//! This module holds a relay's partial files open.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::store::{cache, stat_of};
use crate::wire::{CHUNK_BYTES, RelPath, Stat};

#[derive(Clone)]
pub struct UnfinishedFile {
    pub inode: u64,
    /// The whole chunks that can be read.
    pub ready_bytes: u64,
    /// `None` for a file that is in the tree.
    pub partial: Option<Partial>,
}

#[derive(Clone)]
pub struct Partial {
    pub file: Arc<File>,
    pub size: u64,
    pub version: u64,
}

#[derive(Default)]
pub struct Unfinished {
    files: Mutex<BTreeMap<RelPath, UnfinishedFile>>,
    changes: AtomicU64,
}

fn whole_chunks(bytes: u64) -> u64 {
    bytes - bytes % CHUNK_BYTES
}

impl Unfinished {
    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<RelPath, UnfinishedFile>) -> T) -> T {
        let result = change(&mut self.files.lock());
        self.changes.fetch_add(1, Relaxed);
        result
    }

    /// Rises with each change.
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        self.files.lock().is_empty()
    }

    pub fn large_files(&self) -> Vec<(RelPath, UnfinishedFile)> {
        let is_large = |file: &UnfinishedFile| file.ready_bytes > 0 || file.partial.is_some();
        self.files
            .lock()
            .iter()
            .filter(|(_, file)| is_large(file))
            .map(|(path, file)| (path.clone(), file.clone()))
            .collect()
    }

    /// Whether one of `WHOLE_FILES` is open at `path`.
    pub fn is_open(&self, path: &RelPath) -> bool {
        self.files.lock().get(path).is_some_and(|file| file.partial.is_none())
    }

    pub fn open_paths(&self) -> Vec<RelPath> {
        self.files.lock().iter().filter(|(_, file)| file.partial.is_none()).map(|(path, _)| path.clone()).collect()
    }

    pub fn note_open(&self, path: RelPath, stat: &Stat) {
        let file = UnfinishedFile { inode: stat.inode, ready_bytes: whole_chunks(stat.size), partial: None };
        self.change(|files| files.insert(path, file));
    }

    pub fn note_partial(&self, path: &RelPath, staged: &File, size: u64, version: u64) {
        let Some((file, stat)) = cache::reopen_for_reading(staged).zip(stat_of(staged).ok()) else { return };
        cache::stop_readahead(&file);
        let partial = Some(Partial { file: Arc::new(file), size, version });
        // Nothing is ready yet, because the bytes that the file has may be of another version.
        self.change(|files| files.insert(path.clone(), UnfinishedFile { inode: stat.inode, ready_bytes: 0, partial }));
    }

    /// Returns whether more can be sent now.
    pub fn note_ready(&self, path: &RelPath, bytes: u64) -> bool {
        self.change(|files| {
            let Some(UnfinishedFile { ready_bytes, partial: Some(partial), .. }) = files.get_mut(path) else {
                return false;
            };
            // The offer itself must read something, because only a read shows that the file is still of its version.
            let ready =
                whole_chunks(if partial.version == 0 { bytes } else { bytes.min(partial.size.saturating_sub(1)) });
            ready > std::mem::replace(ready_bytes, ready)
        })
    }

    pub fn forget(&self, path: &RelPath) {
        let _closed_outside_the_lock = self.change(|files| files.remove(path));
    }

    /// Closes the partial files that were removed, which frees their space.
    pub fn forget_removed(&self) {
        for (path, unfinished) in self.large_files() {
            if unfinished.partial.is_some_and(|partial| partial.file.metadata().is_ok_and(|found| found.nlink() == 0)) {
                self.forget(&path);
            }
        }
    }
}
