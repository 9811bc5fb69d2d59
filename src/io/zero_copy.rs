//! Owns each I/O thread's second, small ring, for what tokio-uring cannot do: registered buffers and `SEND_ZC`.
//! Touches the files and sockets that it is given.
//!
//! Everything here may be refused, by an old kernel or by `RLIMIT_MEMLOCK`. Callers then take the
//! ordinary path.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use io_uring::{IoUring, cqueue, opcode, squeue, types::Fd};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::oneshot;

use super::buffer::{ARENA_SLOTS, BUFFER_BYTES, Buffer};
use super::paths::PATHS;
use super::{cores, ring};

// These five numbers are the kernel's, from `linux/io_uring.h`.
const REGISTER_BUFFERS2: u32 = 15;
const REGISTER_BUFFERS_UPDATE: u32 = 16;
const REGISTER_SPARSE: u32 = 1;
const SEND_ZC_REPORT_USAGE: u16 = 1 << 3;
const COMPLETION_IS_NOTIFICATION: u32 = 1 << 3;

/// What is needed if the kernel reports that it copied the bytes of a `SEND_ZC` after all.
struct CopyWatch {
    bytes: u64,
    kernel_copies: Arc<AtomicBool>,
}

/// A submitted entry that has not had its last completion.
struct Pending {
    result: Option<oneshot::Sender<i32>>,
    /// The descriptor and the memory, which are the kernel's until the last completion.
    _held: Box<dyn Any>,
    copy_watch: Option<CopyWatch>,
}

pub(super) struct SecondRing {
    ring: RefCell<IoUring>,
    pending: RefCell<HashMap<u64, Pending>>,
    last_id: Cell<u64>,
    /// A bit for each arena slot that is registered.
    registered: Cell<u64>,
    /// False once the kernel has refused a registration.
    may_register: Cell<bool>,
}

thread_local! {
    static SECOND: OnceCell<Option<Rc<SecondRing>>> = const { OnceCell::new() };
}

/// This thread's second ring, if it has or can have one.
pub(super) fn second_ring() -> Option<Rc<SecondRing>> {
    let start = || if ring::is_active() { SecondRing::start().ok() } else { None };
    SECOND.with(|second| second.get_or_init(start).clone())
}

/// The kernel's `struct io_uring_rsrc_register`.
#[repr(C)]
#[derive(Default)]
struct BufferRegistry {
    slots: u32,
    flags: u32,
    reserved: u64,
    iovecs_address: u64,
    tags_address: u64,
}

/// The kernel's `struct io_uring_rsrc_update2`.
#[repr(C)]
#[derive(Default)]
struct RegistryUpdate {
    first_slot: u32,
    reserved: u32,
    iovecs_address: u64,
    tags_address: u64,
    slots: u32,
    reserved_too: u32,
}

/// Calls `io_uring_register`, and returns whether it succeeded.
///
/// # Safety
/// `T` must be the structure that `opcode` takes, and the addresses in `argument` must be valid for the call.
unsafe fn register<T>(ring: RawFd, opcode: u32, argument: &T) -> bool {
    let address = std::ptr::from_ref(argument);
    // SAFETY: `argument` has the size that is passed, and the caller vouches for its contents.
    unsafe { libc::syscall(libc::SYS_io_uring_register, ring, opcode, address, size_of::<T>()) >= 0 }
}

/// Lets the kernel's helper threads run on any core. Those of the calling thread, on either of its rings, would
/// otherwise share its pinned core.
fn unpin_kernel_helpers(ring: &IoUring) {
    // SAFETY: all zeros is the empty set.
    let mut anywhere: libc::cpu_set_t = unsafe { std::mem::zeroed() };
    for &core in cores::allowed() {
        // SAFETY: the cores came out of a set of the same size.
        unsafe { libc::CPU_SET(core, &mut anywhere) };
    }
    let _ = ring.submitter().register_iowq_aff(&anywhere);
}

impl SecondRing {
    fn start() -> io::Result<Rc<Self>> {
        let ring = IoUring::builder().setup_cqsize(256).build(8)?;
        unpin_kernel_helpers(&ring);
        let registry =
            BufferRegistry { slots: ARENA_SLOTS as u32, flags: REGISTER_SPARSE, ..BufferRegistry::default() };
        // SAFETY: the structure is the opcode's, and a sparse registry has no addresses.
        let may_register = unsafe { register(ring.as_raw_fd(), REGISTER_BUFFERS2, &registry) };
        // SAFETY: the task below holds the ring, and so its descriptor, for as long as `readiness` lives.
        let readiness = unsafe { AsyncFd::register_with_interest(ring.as_raw_fd(), Interest::READABLE) }?;
        let this = Rc::new(Self {
            ring: ring.into(),
            pending: RefCell::default(),
            last_id: Cell::new(0),
            registered: Cell::new(0),
            may_register: Cell::new(may_register),
        });
        let reaper = this.clone();
        tokio::task::spawn_local(async move {
            while let Ok(mut ready) = readiness.readable().await {
                ready.clear_ready();
                reaper.reap();
            }
        });
        Ok(this)
    }

    fn is_registered(&self, slot: u16) -> bool {
        self.registered.get() & 1 << slot != 0
    }

    /// The buffer's index among this ring's registered buffers. An arena buffer is registered on first use.
    pub fn index_of(&self, buffer: &Buffer) -> Option<u16> {
        let slot = buffer.slot()?;
        if !self.is_registered(slot) && self.may_register.get() {
            let memory = libc::iovec { iov_base: buffer.address().cast(), iov_len: BUFFER_BYTES };
            let iovecs_address = &raw const memory as u64;
            let update =
                RegistryUpdate { first_slot: slot.into(), iovecs_address, slots: 1, ..RegistryUpdate::default() };
            // SAFETY: the structure is the opcode's, `memory` outlives the call, and a buffer that has a slot is never
            // unmapped.
            if unsafe { register(self.ring.borrow().as_raw_fd(), REGISTER_BUFFERS_UPDATE, &update) } {
                self.registered.update(|bits| bits | 1 << slot);
            } else {
                self.may_register.set(false);
            }
        }
        self.is_registered(slot).then_some(slot)
    }

    /// Submits `entry` at once, and keeps `held` until its last completion.
    ///
    /// # Safety
    /// The conditions are those of [`ring::submit`].
    pub unsafe fn submit<T: 'static>(
        &self,
        entry: squeue::Entry,
        held: T,
    ) -> impl Future<Output = io::Result<usize>> + use<T> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.submit_watched(entry, held, None) }
    }

    /// # Safety
    /// The conditions are those of [`ring::submit`].
    unsafe fn submit_watched<T: 'static>(
        &self,
        entry: squeue::Entry,
        held: T,
        copy_watch: Option<CopyWatch>,
    ) -> impl Future<Output = io::Result<usize>> + use<T> {
        let id = self.last_id.get() + 1;
        self.last_id.set(id);
        let (sender, result) = oneshot::channel();
        let mut ring = self.ring.borrow_mut();
        // SAFETY: the caller vouches for `held`, which is kept below until the last completion.
        if unsafe { ring.submission().push(&entry.user_data(id)) }.is_ok() {
            self.pending.borrow_mut().insert(id, Pending { result: Some(sender), _held: Box::new(held), copy_watch });
            // A passing shortage in the kernel leaves the entry queued, and nothing else would send it.
            while ring.submit().is_err() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        async { ring::to_result(result.await.unwrap_or(-libc::EAGAIN)) }
    }

    /// Handles the completions that have arrived. A `SEND_ZC` has two: its result, and then a notification that the
    /// kernel has let go of the buffer.
    fn reap(&self) {
        let mut all_pending = self.pending.borrow_mut();
        for completion in self.ring.borrow_mut().completion() {
            let Some(pending) = all_pending.get_mut(&completion.user_data()) else { continue };
            if completion.flags() & COMPLETION_IS_NOTIFICATION == 0 {
                if let Some(sender) = pending.result.take() {
                    let _ = sender.send(completion.result());
                }
            } else if let Some(watch) = &pending.copy_watch
                // The top bit of a notification says that the kernel copied the bytes.
                && completion.result() < 0
            {
                PATHS.send_zc_copied_bytes.fetch_add(watch.bytes, Relaxed);
                watch.kernel_copies.store(true, Relaxed);
            }
            if !cqueue::more(completion.flags()) {
                all_pending.remove(&completion.user_data());
            }
        }
    }

    /// Sends from the buffer's own pages. `kernel_copies` is set if the kernel later says that it had to copy them.
    pub async fn send(
        &self,
        socket: &Arc<OwnedFd>,
        buffer: &Arc<Buffer>,
        range: std::ops::Range<usize>,
        kernel_copies: &Arc<AtomicBool>,
    ) -> io::Result<usize> {
        let bytes = &buffer[range];
        let entry = opcode::SendZc::new(Fd(socket.as_raw_fd()), bytes.as_ptr(), bytes.len() as u32)
            .buf_index(self.index_of(buffer))
            .flags(libc::MSG_NOSIGNAL | libc::MSG_WAITALL)
            .zc_flags(SEND_ZC_REPORT_USAGE);
        let watch = CopyWatch { bytes: bytes.len() as u64, kernel_copies: kernel_copies.clone() };
        // SAFETY: the submission holds the socket, and a share of the buffer, which nobody can write.
        let sent = unsafe { self.submit_watched(entry.build(), (socket.clone(), buffer.clone()), Some(watch)) }.await?;
        PATHS.send_zc_bytes.fetch_add(sent as u64, Relaxed);
        Ok(sent)
    }
}

impl Drop for SecondRing {
    fn drop(&mut self) {
        self.reap();
        // The kernel may go on using the buffers that are still pending, so they can never be handed out again.
        std::mem::forget(self.pending.take());
    }
}
