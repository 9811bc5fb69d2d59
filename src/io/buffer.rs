//! Page-aligned chunk buffers, recycled newest first, while a cache may still hold them.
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
/// The first so many buffers form the arena. They are never unmapped, so rings can register them.
/// Any further ones are the kernel's again once spare.
pub(super) const ARENA_SLOTS: usize = 64;

static SPARE: Mutex<Vec<Mapping>> = Mutex::new(Vec::new());
static MAPPINGS_MADE: AtomicUsize = AtomicUsize::new(0);

/// The memory, and its slot in the arena.
struct Mapping(NonNull<u8>, Option<u16>);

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
    Mapping(start, Some(0))
});

impl Mapping {
    fn new() -> Self {
        match MAPPINGS_MADE.fetch_add(1, Relaxed) {
            // SAFETY: the slot lies inside the arena, and the counter gives each out once.
            slot @ 0..ARENA_SLOTS => Self(unsafe { ARENA.0.add(slot * BUFFER_BYTES) }, Some(slot as u16)),
            _ => Self(map(BUFFER_BYTES), None),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.1.is_none() {
            // SAFETY: this is the whole mapping, and its only owner is going away.
            let _ = unsafe { munmap(self.0.as_ptr().cast(), BUFFER_BYTES) };
        }
    }
}

/// [`BUFFER_BYTES`] of memory, holding whatever its last user left there.
pub struct Buffer {
    start: NonNull<u8>,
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
        Self { start: mapping.0, mapping: Some(mapping) }
    }

    pub(super) fn slot(&self) -> Option<u16> {
        self.mapping.as_ref()?.1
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
        // to it, the operation owns the buffer and nobody can call this.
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
