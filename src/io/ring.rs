//! Owns an I/O thread's tokio-uring runtime, and submits entries that have a single completion. Touches whatever
//! those entries name.

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;
use std::time::Duration;

use io_uring::{cqueue, squeue};
use tokio_uring::{OneshotOutputTransform, UnsubmittedOneshot};

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static IN_FLIGHT: Cell<usize> = const { Cell::new(0) };
}

/// The ring is small, because some kernels charge rings to `RLIMIT_MEMLOCK`. A full ring is simply submitted.
const RING_ENTRIES: u32 = 32;
/// The completion queue has room for every read or write of a few frames of small files.
const COMPLETION_ENTRIES: u32 = 2048;

pub(super) fn runtime() -> io::Result<tokio_uring::Runtime> {
    let mut plain = tokio_uring::uring_builder();
    plain.setup_cqsize(COMPLETION_ENTRIES);
    let mut cooperative = plain.clone();
    cooperative.setup_coop_taskrun();
    // Kernels before 5.19 refuse the cooperative flag. A bare ring finds out, because tokio-uring leaks
    // descriptors when its own attempt fails.
    let options = if cooperative.build(RING_ENTRIES).is_ok() {
        cooperative
    } else {
        plain.build(RING_ENTRIES)?;
        plain
    };
    tokio_uring::Runtime::new(tokio_uring::builder().entries(RING_ENTRIES).uring_builder(&options))
}

/// Runs `work` with this thread's I/O going through the ring.
pub(super) fn run(runtime: &tokio_uring::Runtime, work: impl Future<Output = ()>) {
    ACTIVE.set(true);
    runtime.block_on(async {
        work.await;
        // Dropping the runtime would free buffers that the kernel still uses.
        while IN_FLIGHT.get() > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
}

/// Whether this thread's I/O goes through a ring, rather than epoll.
pub(super) fn is_active() -> bool {
    ACTIVE.get()
}

/// Starts the I/O that other tasks have queued. tokio-uring submits only when its thread parks,
/// so call this before long work on the CPU.
pub async fn submit_queued() {
    if is_active() && IN_FLIGHT.get() > 0 {
        let _ = tokio_uring::no_op().await;
    }
}

/// Turns the result in a completion, which is a count or a negated error number, into Rust's form.
pub(super) fn to_result(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

/// Counts one submission in `IN_FLIGHT` for as long as the ring keeps it.
struct InFlight;

impl InFlight {
    fn begin() -> Self {
        IN_FLIGHT.set(IN_FLIGHT.get() + 1);
        Self
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        IN_FLIGHT.set(IN_FLIGHT.get() - 1);
    }
}

/// Hands what a submission held back to the caller, with the result.
struct GiveBack<T>(PhantomData<T>);

impl<T> OneshotOutputTransform for GiveBack<T> {
    type Output = (io::Result<usize>, T);
    type StoredData = (T, InFlight);

    fn transform_oneshot_output(self, (held, _): (T, InFlight), completion: cqueue::Entry) -> Self::Output {
        (to_result(completion.result()), held)
    }
}

/// Queues `entry` at once. The ring keeps `held` until the completion, even if the future is
/// dropped first.
///
/// # Safety
/// `held` must own the descriptor and all memory that `entry` names, at addresses that survive a
/// move, and nothing else may touch memory that the kernel will write.
pub(super) unsafe fn submit<T: Unpin + 'static>(
    entry: squeue::Entry,
    held: T,
) -> impl Future<Output = (io::Result<usize>, T)> {
    UnsubmittedOneshot::new((held, InFlight::begin()), GiveBack(PhantomData), entry).submit()
}
