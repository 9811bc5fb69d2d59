//! Pinned threads that each run their own I/O loop, and the unpinned pool for calls that block.

use std::io;
use std::pin::Pin;
use std::sync::LazyLock;

use io_uring::{IoUring, Probe, opcode};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, LocalSet};

use super::{cores, ring};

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

/// Finds out whether a ring can be set up and does all that the workers ask of it.
pub fn probe_ring() -> io::Result<()> {
    let ring = IoUring::new(2)?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    let needed = [opcode::Read::CODE, opcode::Write::CODE, opcode::Send::CODE, opcode::Recv::CODE];
    if !needed.iter().all(|&code| probe.is_supported(code)) || !ring.params().is_feature_fast_poll() {
        return Err(io::Error::other("this kernel's io_uring is older than that of Linux 5.7"));
    }
    // A sandbox may allow setting a ring up and still deny entering it.
    ring.submit().map(drop)
}

/// The operations that pts can do without, and whether this kernel's ring has each.
pub fn optional_opcodes() -> io::Result<[(&'static str, bool); 2]> {
    let mut probe = Probe::new();
    IoUring::new(2)?.submitter().register_probe(&mut probe)?;
    Ok([("READ_FIXED", opcode::ReadFixed::CODE), ("SEND_ZC", opcode::SendZc::CODE)]
        .map(|(name, code)| (name, probe.is_supported(code))))
}

type Task = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>;

/// A thread that runs the tasks it is given. Dropping this cancels them and ends the thread.
pub struct IoThread {
    tasks: mpsc::UnboundedSender<Task>,
}

impl IoThread {
    pub fn start(name: String, core: Option<usize>, backend: Backend) -> io::Result<Self> {
        cores::allowed();
        let (tasks, inbox) = mpsc::unbounded_channel();
        let (report, outcome) = std::sync::mpsc::channel();
        std::thread::Builder::new().name(name.clone()).spawn(move || {
            if let Some(core) = core.filter(|&core| !cores::pin(core)) {
                tracing::warn!("{name} runs unpinned: the kernel refused core {core}");
            }
            if backend == Backend::IoUring {
                match ring::runtime() {
                    Ok(runtime) => return report.send(Ok(())).map_or((), |()| ring::run(&runtime, serve(inbox))),
                    Err(error) => tracing::warn!("{name} uses epoll: it cannot set up a ring: {error}"),
                }
            }
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => report.send(Ok(())).map_or((), |()| LocalSet::new().block_on(&runtime, serve(inbox))),
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        outcome.recv().map_err(io::Error::other)?.map(|()| Self { tasks })
    }

    /// Builds a future on the worker's thread and runs it there.
    pub fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce() -> F + Send + 'static) {
        let _ = self.tasks.send(Box::new(|| Box::pin(task())));
    }

    /// Like `spawn`, but gives the result, and cancels the task if this future is dropped.
    pub async fn run<T, F>(&self, task: impl FnOnce() -> F + Send + 'static) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = io::Result<T>> + 'static,
    {
        let (mut done, result) = oneshot::channel();
        self.spawn(async move || {
            tokio::select! {
                outcome = task() => drop(done.send(outcome)),
                () = done.closed() => {}
            }
        });
        result.await.unwrap_or_else(|_| Err(io::Error::other("its worker thread stopped")))
    }
}

async fn serve(mut inbox: mpsc::UnboundedReceiver<Task>) {
    let mut running = JoinSet::new();
    while let Some(task) = inbox.recv().await {
        running.spawn_local(task());
        while running.try_join_next().is_some() {}
    }
    running.shutdown().await;
}

/// Runs a program's main task. Call it before any other thread exists.
pub fn run_main<T>(work: impl Future<Output = T>) -> io::Result<T> {
    cores::allowed();
    super::sys::reserve_descriptors();
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let outcome = LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    Ok(outcome)
}

static POOL: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread()
        .thread_name("pts-blocking")
        .on_thread_start(cores::unpin)
        .build()
        .expect("a runtime without drivers opens nothing")
});

/// Starts `work` on the unpinned pool at once. It runs to its end even if the future is dropped.
pub fn blocking<T, F>(work: F) -> impl Future<Output = T> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let task = POOL.spawn_blocking(work);
    async { task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())) }
}
