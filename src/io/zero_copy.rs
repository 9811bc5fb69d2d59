//! A second, small ring for what tokio-uring cannot do: registered buffers and `SEND_ZC`.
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
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use io_uring::{IoUring, cqueue, opcode, squeue, types::Fd};
use serde::{Deserialize, Serialize};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::oneshot;

use super::buffer::ARENA_SLOTS;
use super::{BUFFER_BYTES, Buffer, cores, ring};

const REGISTER_BUFFERS2: u32 = 15;
const REGISTER_BUFFERS_UPDATE: u32 = 16;
const REGISTER_SPARSE: u32 = 1;
const SEND_ZC_REPORT_USAGE: u16 = 1 << 3;
const COMPLETION_IS_NOTIFICATION: u32 = 1 << 3;

/// The bytes that took each path, since the process started.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Paths<T> {
    /// Read through the page cache.
    pub cached_read_bytes: T,
    /// Read with `O_DIRECT`.
    pub direct_read_bytes: T,
    /// The part of that which went into registered buffers.
    pub registered_read_bytes: T,
    /// Sent with `SEND_ZC`.
    pub send_zc_bytes: T,
    /// The part of that which the kernel copied after all.
    pub send_zc_copied_bytes: T,
    /// Written with `O_DIRECT`.
    pub direct_write_bytes: T,
}

pub static PATHS: std::sync::LazyLock<Paths<AtomicU64>> = std::sync::LazyLock::new(Paths::default);

impl Paths<AtomicU64> {
    pub fn snapshot(&self) -> Paths<u64> {
        Paths {
            cached_read_bytes: self.cached_read_bytes.load(Relaxed),
            direct_read_bytes: self.direct_read_bytes.load(Relaxed),
            registered_read_bytes: self.registered_read_bytes.load(Relaxed),
            send_zc_bytes: self.send_zc_bytes.load(Relaxed),
            send_zc_copied_bytes: self.send_zc_copied_bytes.load(Relaxed),
            direct_write_bytes: self.direct_write_bytes.load(Relaxed),
        }
    }
}

struct Operation {
    result: Option<oneshot::Sender<i32>>,
    /// The descriptor and the memory, which are the kernel's until the last completion.
    _held: Box<dyn Any>,
    /// For a send: its length, and the flag to raise if the kernel copies it.
    send: Option<(u64, Arc<AtomicBool>)>,
}

pub(super) struct SecondRing {
    ring: RefCell<IoUring>,
    operations: RefCell<HashMap<u64, Operation>>,
    last_id: Cell<u64>,
    /// A bit for each arena slot that is registered.
    registered: Cell<u64>,
    may_register: Cell<bool>,
}

thread_local! {
    static SECOND: OnceCell<Option<Rc<SecondRing>>> = const { OnceCell::new() };
}

/// This thread's second ring, if it has or can have one.
pub(super) fn second_ring() -> Option<Rc<SecondRing>> {
    SECOND.with(|second| second.get_or_init(|| ring::active().then(SecondRing::start)?.ok()).clone())
}

/// `struct io_uring_rsrc_register` and `struct io_uring_rsrc_update2` both have this shape.
#[repr(C)]
struct Resources {
    first: u32,
    flags: u32,
    words: [u64; 3],
}

/// # Safety
/// Addresses in `argument` must be valid for the call.
unsafe fn register(ring: RawFd, opcode: u32, argument: &Resources) -> bool {
    // SAFETY: `argument` has the size that is passed, and the caller vouches for what it points to.
    unsafe {
        libc::syscall(libc::SYS_io_uring_register, ring, opcode, std::ptr::from_ref(argument), size_of::<Resources>())
            >= 0
    }
}

impl SecondRing {
    fn start() -> io::Result<Rc<Self>> {
        let ring = IoUring::builder().setup_cqsize(256).build(8)?;
        // SAFETY: all zeros is the empty set.
        let mut anywhere: libc::cpu_set_t = unsafe { std::mem::zeroed() };
        for &core in cores::allowed() {
            // SAFETY: the cores came out of a set of the same size.
            unsafe { libc::CPU_SET(core, &mut anywhere) };
        }
        // The kernel's helpers for this thread, on either ring, would otherwise share its pinned core.
        let _ = ring.submitter().register_iowq_aff(&anywhere);
        let table = Resources { first: ARENA_SLOTS as u32, flags: REGISTER_SPARSE, words: [0; 3] };
        // SAFETY: an empty table has no addresses.
        let may_register = unsafe { register(ring.as_raw_fd(), REGISTER_BUFFERS2, &table) }.into();
        // SAFETY: the task below holds the ring, and so its descriptor, for as long as this.
        let readiness = unsafe { AsyncFd::register_with_interest(ring.as_raw_fd(), Interest::READABLE) }?;
        let this = Rc::new(Self {
            ring: ring.into(),
            operations: RefCell::default(),
            last_id: Cell::new(0),
            registered: Cell::new(0),
            may_register,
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

    /// The buffer's index in this ring's table, registering it on first use.
    pub fn index_of(&self, buffer: &Buffer) -> Option<u16> {
        let slot = buffer.slot()?;
        if self.registered.get() & 1 << slot == 0 && self.may_register.get() {
            let memory = libc::iovec { iov_base: buffer.address().cast(), iov_len: BUFFER_BYTES };
            let one_buffer = u64::from_ne_bytes(*[1u32.to_ne_bytes(), [0; 4]].as_flattened().first_chunk()?);
            let update = Resources { first: slot.into(), flags: 0, words: [&raw const memory as u64, 0, one_buffer] };
            // SAFETY: `memory` outlives the call, and a buffer that has a slot is never unmapped.
            self.may_register
                .set(unsafe { register(self.ring.borrow().as_raw_fd(), REGISTER_BUFFERS_UPDATE, &update) });
            self.registered.update(|bits| bits | u64::from(self.may_register.get()) << slot);
        }
        (self.registered.get() & 1 << slot != 0).then_some(slot)
    }

    /// # Safety
    /// As for [`ring::submit`].
    pub unsafe fn submit<T: 'static>(
        &self,
        entry: squeue::Entry,
        held: T,
        send: Option<(u64, Arc<AtomicBool>)>,
    ) -> impl Future<Output = io::Result<usize>> + use<T> {
        let (id, (sender, result)) = (self.last_id.get() + 1, oneshot::channel());
        self.last_id.set(id);
        let mut ring = self.ring.borrow_mut();
        // SAFETY: the caller's promise, and `held` is kept below until the last completion.
        if unsafe { ring.submission().push(&entry.user_data(id)) }.is_ok() {
            self.operations.borrow_mut().insert(id, Operation { result: Some(sender), _held: Box::new(held), send });
            // A passing shortage in the kernel leaves the entry queued, and nothing else would send it.
            while ring.submit().is_err() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        async {
            let result = result.await.unwrap_or(-libc::EAGAIN);
            usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
        }
    }

    fn reap(&self) {
        let mut operations = self.operations.borrow_mut();
        for completion in self.ring.borrow_mut().completion() {
            let Some(operation) = operations.get_mut(&completion.user_data()) else { continue };
            if completion.flags() & COMPLETION_IS_NOTIFICATION == 0 {
                operation.result.take().map(|sender| sender.send(completion.result()));
            } else if let Some((length, copies)) = operation.send.as_ref().filter(|_| completion.result() < 0) {
                PATHS.send_zc_copied_bytes.fetch_add(*length, Relaxed);
                copies.store(true, Relaxed);
            }
            if !cqueue::more(completion.flags()) {
                operations.remove(&completion.user_data());
            }
        }
    }

    /// Sends from the buffer's own pages. `copies` is raised if the kernel says that it could not.
    pub async fn send(
        &self,
        socket: &Arc<OwnedFd>,
        buffer: &Arc<Buffer>,
        range: std::ops::Range<usize>,
        copies: &Arc<AtomicBool>,
    ) -> io::Result<usize> {
        let bytes = &buffer[range];
        let entry = opcode::SendZc::new(Fd(socket.as_raw_fd()), bytes.as_ptr(), bytes.len() as u32)
            .buf_index(self.index_of(buffer))
            .flags(libc::MSG_NOSIGNAL | libc::MSG_WAITALL)
            .zc_flags(SEND_ZC_REPORT_USAGE);
        // SAFETY: the operation holds the socket, and a share of the buffer, which nobody can write.
        let sent = unsafe {
            self.submit(entry.build(), (socket.clone(), buffer.clone()), Some((bytes.len() as u64, copies.clone())))
        }
        .await?;
        PATHS.send_zc_bytes.fetch_add(sent as u64, Relaxed);
        Ok(sent)
    }
}

impl Drop for SecondRing {
    fn drop(&mut self) {
        self.reap();
        // The kernel may go on using these, so they can never be handed out again.
        std::mem::forget(self.operations.take());
    }
}
