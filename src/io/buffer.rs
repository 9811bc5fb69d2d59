//! Owns the page-aligned buffers that chunks travel in. Touches only memory.
//!
//! The buffer that was given back last is taken first, because a CPU cache may still hold it.
//!
//! Taking a buffer never waits. Each session's budget bounds how many are out, so a stopped peer
//! cannot starve another.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::{NonNull, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

pub const BUFFER_BYTES: usize = 1 << 20;
/// The alignment that `O_DIRECT` needs on any common device. It is the same on every host, and the kernel's own pages
/// may be larger.
pub const PAGE_BYTES: usize = 4096;
/// The first so many buffers form the arena, and are never unmapped, so that rings can register them. A further
/// buffer is unmapped when it comes back and as many are spare already.
pub(super) const ARENA_SLOTS: usize = 64;

static SPARE: Mutex<Vec<Mapping>> = Mutex::new(Vec::new());
static MAPPINGS_MADE: AtomicUsize = AtomicUsize::new(0);

struct Mapping {
    start: NonNull<u8>,
    /// The mapping's place in the arena, if it has one.
    slot: Option<u16>,
}

// SAFETY: a mapping is plain memory with one owner, like a `Box<[u8]>`.
unsafe impl Send for Mapping {}
// SAFETY: shared references only read it.
unsafe impl Sync for Mapping {}

fn map(bytes: usize) -> NonNull<u8> {
    // SAFETY: the kernel picks the address, so no existing memory is touched.
    let mapped = unsafe { mmap_anonymous(null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
    mapped
        .ok()
        .and_then(|start| NonNull::new(start.cast()))
        .unwrap_or_else(|| handle_alloc_error(Layout::new::<[u8; BUFFER_BYTES]>()))
}

static ARENA: LazyLock<Mapping> = LazyLock::new(|| {
    let start = map(ARENA_SLOTS * BUFFER_BYTES);
    // A chunk in one huge page is one request to a disk, and one page for the kernel to pin.
    // SAFETY: the range is that of the mapping, and this advice leaves its contents alone.
    let _ = unsafe { madvise(start.as_ptr().cast(), ARENA_SLOTS * BUFFER_BYTES, Advice::LinuxHugepage) };
    Mapping { start, slot: Some(0) }
});

impl Mapping {
    fn new() -> Self {
        match MAPPINGS_MADE.fetch_add(1, Relaxed) {
            slot @ 0..ARENA_SLOTS => {
                // SAFETY: the slot lies inside the arena, and the counter gives each out once.
                let start = unsafe { ARENA.start.add(slot * BUFFER_BYTES) };
                Self { start, slot: Some(slot as u16) }
            }
            _ => Self { start: map(BUFFER_BYTES), slot: None },
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.slot.is_none() {
            // SAFETY: this is the whole mapping, and its only owner is going away.
            let _ = unsafe { munmap(self.start.as_ptr().cast(), BUFFER_BYTES) };
        }
    }
}

/// [`BUFFER_BYTES`] of memory, holding whatever its last user left there.
pub struct Buffer {
    start: NonNull<u8>,
    /// `None` only while the buffer is being dropped.
    mapping: Option<Mapping>,
}

// SAFETY: `start` points into `mapping`, which is `Send` and moves with it.
unsafe impl Send for Buffer {}
// SAFETY: shared references only read it.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn take() -> Self {
        let spare = SPARE.lock().pop();
        let mapping = spare.unwrap_or_else(Mapping::new);
        Self { start: mapping.start, mapping: Some(mapping) }
    }

    pub(super) fn slot(&self) -> Option<u16> {
        self.mapping.as_ref()?.slot
    }

    /// The address for the kernel, obtained without making a reference to the bytes.
    pub(super) fn address(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is initialised and lives as long as `self`. While the kernel writes
        // to it, the submission owns the buffer and nobody can call this.
        unsafe { std::slice::from_raw_parts(self.address(), BUFFER_BYTES) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other reference.
        unsafe { std::slice::from_raw_parts_mut(self.address(), BUFFER_BYTES) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut spare = SPARE.lock();
        if spare.len() < ARENA_SLOTS || self.slot().is_some() {
            spare.extend(self.mapping.take());
        }
    }
}
