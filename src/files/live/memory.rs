//! What a master remembers of the files that it has sent to one subordinate. Touches only memory.
//!
//! Forgetting a file is always safe. It costs one comparison with the subordinate's copy.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::files::pages::PageTable;
use crate::wire::CHUNK_BYTES;

const MOST_MEMORY_BYTES: usize = 64 << 20;
/// About what an entry takes beside its table.
const ENTRY_BYTES: usize = 256;
/// A file with a writer is read again after this rest, or after so many times as long as reading it took.
pub(super) const POLL_EVERY: Duration = Duration::from_millis(400);
pub(super) const POLL_REST_MULTIPLE: u32 = 20;

/// The latest version of one file that was offered.
#[derive(Clone)]
pub(super) struct SentFile {
    pub inode: u64,
    pub label: u64,
    pub table: Arc<Mutex<PageTable>>,
    pub sent_at: Instant,
    /// When to look for writes that the kernel does not report. `None` if there can be none.
    pub poll_at: Option<Instant>,
    /// A snapshot before this time would leave the file's writer too little of the CPU.
    pub rests_until: Instant,
    pub is_torn: bool,
    /// Neither the file nor its journal has changed for a while, and the subordinate has both.
    pub has_settled: bool,
    /// The file's latest change was a few pages, so the next need not wait for its acknowledgement.
    pub may_overlap: bool,
    /// For how many more appends the file is still taken to be overwritten as well.
    pub suspected_appends: u8,
}

#[derive(Default)]
struct SentFiles {
    by_lineage: HashMap<u64, SentFile>,
    /// At least what the entries take.
    memory_bytes: usize,
}

impl SentFiles {
    /// Keeps the files that were sent last, in three quarters of the room.
    fn make_room(&mut self) {
        let mut files: Vec<_> = self.by_lineage.drain().collect();
        files.sort_unstable_by_key(|(_, file)| std::cmp::Reverse(file.sent_at));
        self.memory_bytes = 0;
        for (lineage, file) in files {
            let bytes = ENTRY_BYTES + file.table.lock().memory_bytes();
            if self.memory_bytes + bytes <= MOST_MEMORY_BYTES / 4 * 3 {
                self.memory_bytes += bytes;
                self.by_lineage.insert(lineage, file);
            }
        }
    }
}

#[derive(Default)]
pub struct PageMemory {
    files: Mutex<SentFiles>,
    /// The changed pages that snapshots hold.
    pub(super) snapshot_bytes: AtomicU64,
}

impl PageMemory {
    pub(super) fn get(&self, lineage: u64) -> Option<SentFile> {
        self.files.lock().by_lineage.get(&lineage).cloned()
    }

    /// `added_bytes` is how much larger its table is than the file's last one.
    pub(super) fn set(&self, lineage: u64, file: SentFile, added_bytes: usize) {
        let mut files = self.files.lock();
        files.memory_bytes += added_bytes + files.by_lineage.insert(lineage, file).map_or(ENTRY_BYTES, |_| 0);
        if files.memory_bytes > MOST_MEMORY_BYTES {
            files.make_room();
        }
    }

    /// Changes a file's entry, unless a later version has been offered meanwhile.
    pub(super) fn update(&self, lineage: u64, label: u64, change: impl FnOnce(&mut SentFile)) {
        self.files.lock().by_lineage.get_mut(&lineage).filter(|file| file.label == label).map(change);
    }

    pub fn forget(&self, lineage: u64) {
        self.files.lock().by_lineage.remove(&lineage);
    }

    pub fn may_overlap(&self, lineage: u64) -> bool {
        self.files.lock().by_lineage.get(&lineage).is_some_and(|file| file.may_overlap)
    }

    /// Whether the file was sent with over twice this size, and a large one at that.
    pub fn was_cut(&self, lineage: u64, size: u64) -> bool {
        self.get(lineage).is_some_and(|file| file.table.lock().size > size.saturating_mul(2).max(CHUNK_BYTES))
    }

    /// Whether the file is read again and again anyway.
    pub fn is_polled(&self, lineage: u64) -> bool {
        self.files.lock().by_lineage.get(&lineage).is_some_and(|file| file.poll_at.is_some())
    }

    pub fn due_for_poll(&self, now: Instant) -> Vec<u64> {
        let files = self.files.lock();
        let due = files.by_lineage.iter().filter(|(_, file)| file.poll_at.is_some_and(|due| due <= now));
        due.map(|(lineage, _)| *lineage).collect()
    }
}
