//! Page-aligned chunk buffers, recycled through one lock-free list.
//!
//! Taking a buffer never waits. Each session's budget bounds how many are out, so a stopped peer
//! cannot starve another.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::{NonNull, null_mut};
use std::sync::LazyLock;

use crossbeam::queue::ArrayQueue;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

pub const BUFFER_BYTES: usize = 1 << 20;
/// The alignment that `O_DIRECT` needs on any common device.
pub const PAGE_BYTES: usize = 4096;
/// Buffers freed beyond this many go back to the kernel.
const SPARE_BUFFERS: usize = 48;

static SPARE: LazyLock<ArrayQueue<Mapping>> = LazyLock::new(|| ArrayQueue::new(SPARE_BUFFERS));

struct Mapping(NonNull<u8>);

// SAFETY: a mapping is plain memory with one owner, like a `Box<[u8]>`.
unsafe impl Send for Mapping {}
// SAFETY: shared references only read it.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new() -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is touched.
        let mapped = unsafe { mmap_anonymous(null_mut(), BUFFER_BYTES, access, MapFlags::PRIVATE) };
        match mapped.ok().and_then(|start| NonNull::new(start.cast())) {
            Some(start) => Self(start),
            None => handle_alloc_error(Layout::new::<[u8; BUFFER_BYTES]>()),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its only owner is going away.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), BUFFER_BYTES) };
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
        let mapping = SPARE.pop().unwrap_or_else(Mapping::new);
        Self { start: mapping.0, mapping: Some(mapping) }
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
        if let Some(mapping) = self.mapping.take() {
            let _ = SPARE.push(mapping);
        }
    }
}
