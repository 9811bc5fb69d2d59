//! Owns the process's threads: the main one, the I/O threads that each run a loop of their own, and the unpinned
//! `pts-blocking` threads for calls that block. Touches the scheduler, and sets up rings.

use std::io;
use std::pin::Pin;
use std::sync::LazyLock;

use io_uring::{IoUring, Probe, opcode};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, LocalSet};

use super::{cores, ring, sys, zero_copy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    IoUring,
    Epoll,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        }
    }
}

/// Finds out whether a ring can be set up and does all that the I/O threads ask of it.
pub fn probe_ring() -> io::Result<()> {
    let ring = IoUring::new(2)?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    let needed = [opcode::Read::CODE, opcode::Write::CODE, opcode::Send::CODE, opcode::Recv::CODE];
    if !needed.iter().all(|&code| probe.is_supported(code)) || !ring.params().is_feature_fast_poll() {
        return Err(io::Error::other("this kernel's io_uring is older than that of Linux 5.7"));
    }
    // A sandbox may allow setting a ring up and still deny entering it.
    ring.submit()?;
    Ok(())
}

/// The operations that pts can do without, and whether this kernel's ring has each.
pub fn optional_opcodes() -> io::Result<[(&'static str, bool); 2]> {
    let mut probe = Probe::new();
    IoUring::new(2)?.submitter().register_probe(&mut probe)?;
    Ok([("READ_FIXED", opcode::ReadFixed::CODE), ("SEND_ZC", opcode::SendZc::CODE)]
        .map(|(name, code)| (name, probe.is_supported(code))))
}

/// Runs `body` on a new thread, which is pinned to `core` if one is given.
pub fn start_pinned(name: String, core: Option<usize>, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // The allowed cores must be read before the first thread is pinned.
    cores::allowed();
    std::thread::Builder::new().name(name.clone()).spawn(move || {
        match core {
            Some(core) if !cores::pin(core) => tracing::warn!("{name} runs unpinned: the kernel refused core {core}"),
            _ => {}
        }
        body();
    })?;
    Ok(())
}

/// Works like [`blocking`], for a long task that is worth a thread with a name of its own.
pub async fn on_own_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (done, has_ended) = oneshot::channel();
    start_pinned(name.into(), None, move || {
        work();
        let _ = done.send(());
    })?;
    has_ended.await.map_err(io::Error::other)
}

/// A future cannot cross threads, so an I/O thread is sent the means to make it.
type TaskMaker = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>;

/// A thread that runs the tasks it is given. Dropping the handle cancels them and ends the thread.
pub struct IoThread {
    tasks: mpsc::UnboundedSender<TaskMaker>,
}

impl IoThread {
    /// Starts a thread, pinned to `core` if one is given. A thread that cannot set up a ring falls back to epoll.
    pub fn start(name: String, core: Option<usize>, backend: Backend) -> io::Result<Self> {
        let (tasks, inbox) = mpsc::unbounded_channel();
        let (started, outcome) = std::sync::mpsc::channel();
        start_pinned(name.clone(), core, move || run_io_thread(&name, backend, inbox, started))?;
        outcome.recv().map_err(io::Error::other)??;
        Ok(Self { tasks })
    }

    /// Builds a future on the I/O thread, and runs it there.
    pub fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce() -> F + Send + 'static) {
        let _ = self.tasks.send(Box::new(|| Box::pin(task())));
    }

    /// Works like `spawn`, but gives the result, and cancels the task if this future is dropped.
    pub async fn run<T, F>(&self, task: impl FnOnce() -> F + Send + 'static) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = io::Result<T>> + 'static,
    {
        let (mut done, result) = oneshot::channel();
        self.spawn(async move || {
            tokio::select! {
                outcome = task() => {
                    let _ = done.send(outcome);
                }
                () = done.closed() => {}
            }
        });
        result.await.unwrap_or_else(|_| Err(io::Error::other("its I/O thread stopped")))
    }
}

/// The body of an I/O thread. It reports whether it could start, and then serves `inbox` until that closes.
fn run_io_thread(
    name: &str,
    backend: Backend,
    inbox: mpsc::UnboundedReceiver<TaskMaker>,
    started: std::sync::mpsc::Sender<io::Result<()>>,
) {
    if backend == Backend::IoUring {
        match ring::runtime() {
            Ok(runtime) => {
                let _ = started.send(Ok(()));
                return ring::run(&runtime, async {
                    // The second ring is made now, because that also lets the kernel's helpers leave this core.
                    zero_copy::second_ring();
                    serve(inbox).await;
                });
            }
            Err(error) => tracing::warn!("{name} uses epoll: it cannot set up a ring: {error}"),
        }
    }
    match Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let _ = started.send(Ok(()));
            LocalSet::new().block_on(&runtime, serve(inbox));
        }
        Err(error) => {
            let _ = started.send(Err(error));
        }
    }
}

async fn serve(mut inbox: mpsc::UnboundedReceiver<TaskMaker>) {
    let mut running = JoinSet::new();
    while let Some(task) = inbox.recv().await {
        running.spawn_local(task());
        while running.try_join_next().is_some() {}
    }
    running.shutdown().await;
}

/// Runs a program's main task. Call it before any other thread exists.
pub fn run_main<T>(work: impl Future<Output = T>) -> io::Result<T> {
    // The cores are read, and the descriptors reserved, while there is only this thread.
    cores::allowed();
    sys::reserve_descriptors();
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let outcome = LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    Ok(outcome)
}

static BLOCKING_THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread()
        .thread_name("pts-blocking")
        .on_thread_start(cores::unpin)
        .build()
        .expect("a runtime without drivers opens nothing")
});

/// Starts `work` on a blocking thread at once. The work runs to its end even if the future is dropped.
pub fn blocking<T, F>(work: F) -> impl Future<Output = T> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let task = BLOCKING_THREADS.spawn_blocking(work);
    async { task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())) }
}
