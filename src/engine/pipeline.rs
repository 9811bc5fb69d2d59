//! The worker threads, and how the parameters shape them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use super::source::{Job, SharedFrames, compress};
use crate::codec::{Codec, Method};
use crate::config::{Affinity, BackendChoice, CodecChoice, Config, Level};
use crate::io::{self, Backend, IoThread, Queue, cores};

/// More than all sessions together may have waiting for a compressor.
const JOB_SLOTS: usize = 4096;
/// With two, one task's read overlaps the other's compression.
const TASKS_PER_COMPRESSOR: usize = 2;
/// Each holds a chunk buffer.
const MOST_UNSENT_FRAMES: usize = 96;

/// Where workers run, and on which back end.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub backend: Backend,
    /// Empty for no pinning.
    cores: Vec<usize>,
}

impl Placement {
    pub fn new(config: &Config) -> Result<Self> {
        let allowed = cores::allowed();
        let cores = match &config.cpu_affinity {
            Affinity::Auto => allowed.to_vec(),
            Affinity::Off => Vec::new(),
            Affinity::Cores(cores) => cores.clone(),
        };
        if let Some(core) = cores.iter().find(|core| !allowed.contains(core)) {
            bail!("CPU_AFFINITY names core {core}, which this process may not use; choose among {allowed:?}, or auto");
        }
        let backend = match (config.io_backend, (config.io_backend != BackendChoice::Epoll).then(io::probe_ring)) {
            (_, None) => Backend::Epoll,
            (_, Some(Ok(()))) => Backend::IoUring,
            (BackendChoice::Auto, Some(Err(error))) => {
                tracing::info!("using epoll, because io_uring cannot be set up: {error}");
                Backend::Epoll
            }
            (_, Some(Err(error))) => {
                bail!("io_uring cannot be set up: {error}; set IO_BACKEND=auto to fall back to epoll")
            }
        };
        Ok(Self { backend, cores })
    }

    /// Starts a worker on the core whose turn it is.
    pub fn start(&self, name: String, turn: usize) -> std::io::Result<Arc<IoThread>> {
        let core = turn.checked_rem(self.cores.len()).map(|index| self.cores[index]);
        IoThread::start(name, core, self.backend).map(Arc::new)
    }
}

pub(super) struct Workers {
    placement: Placement,
    compressors: Vec<Arc<IoThread>>,
    senders: Vec<Arc<IoThread>>,
    pub jobs: Arc<Queue<Job>>,
}

impl Workers {
    fn start(placement: &Placement, compressors: usize, senders: usize) -> std::io::Result<Self> {
        let jobs = Arc::new(Queue::new(JOB_SLOTS));
        let group = |role: &str, count: usize, first_turn: usize| -> std::io::Result<Vec<_>> {
            (0..count).map(|index| placement.start(format!("pts-{role}-{}", index + 1), first_turn + index)).collect()
        };
        let (senders, compressors) = (group("send", senders, compressors)?, group("comp", compressors, 0)?);
        for compressor in compressors.iter().flat_map(|worker| [worker; TASKS_PER_COMPRESSOR]) {
            let jobs = jobs.clone();
            compressor.spawn(move || compress(jobs));
        }
        Ok(Self { placement: placement.clone(), compressors, senders, jobs })
    }
}

/// The streams that each session should have.
#[derive(Clone, Copy, PartialEq)]
pub struct StreamPlan {
    pub count: u8,
    /// Whether stream n goes to `PORT`+n.
    pub own_ports: bool,
    /// Whether to add stream 0, for the urgent lane.
    pub express: bool,
    pub clear: bool,
}

/// `None` for `AUTO`.
pub fn fixed_method(config: &Config) -> Option<Method> {
    let codec = match config.compression_codec {
        CodecChoice::Deflate => Codec::Deflate,
        CodecChoice::Zstd => Codec::Zstd,
        CodecChoice::Lz4 => Codec::Lz4,
        CodecChoice::Columnar => Codec::Columnar,
    };
    match config.compression_level {
        Level::Fixed(0) => Some(Method::STORED),
        Level::Fixed(level) => Some(Method { codec, level }),
        Level::Auto => None,
    }
}

/// The sending side's threads and settings. A reload makes a new one.
pub struct Pipeline {
    /// `None` for `AUTO`.
    pub(super) method: Option<Method>,
    pub(super) streams: StreamPlan,
    pub(super) bandwidth_limit: Option<u64>,
    pub(super) workers: Arc<Workers>,
    pub(super) shared: Option<Arc<SharedFrames>>,
}

impl Pipeline {
    /// Takes over the threads of `previous` if they are the ones needed.
    pub fn new(config: &Config, placement: &Placement, previous: Option<&Self>) -> Result<Self> {
        let compressors = if config.single_threaded() { 0 } else { config.compression_threads.into() };
        let senders = config.sender_threads.into();
        let fits = |old: &&Self| {
            (&old.workers.placement, old.workers.compressors.len(), old.workers.senders.len())
                == (placement, compressors, senders)
        };
        let workers = match previous.filter(fits) {
            Some(old) => old.workers.clone(),
            None => Arc::new(
                Workers::start(placement, compressors, senders)
                    .context("cannot start the worker threads; use fewer, or raise the limit on open files")?,
            ),
        };
        Ok(Self {
            method: fixed_method(config),
            streams: StreamPlan {
                count: config.sender_threads,
                own_ports: !config.single_threaded(),
                express: !config.priority.is_empty(),
                clear: !config.encryption,
            },
            bandwidth_limit: config.bandwidth_limit,
            workers,
            shared: (config.subordinates.len() > 1).then(Arc::default),
        })
    }

    pub(super) fn has_compressors(&self) -> bool {
        !self.workers.compressors.is_empty()
    }

    /// Enough for every task that can run to have a frame in hand and another ready for it. More
    /// would only push frames out of the cache.
    pub(super) fn most_unsent_frames(&self) -> usize {
        let running = self.workers.compressors.len().min(cores::allowed().len());
        (2 * TASKS_PER_COMPRESSOR * running + 2 * self.workers.senders.len()).min(MOST_UNSENT_FRAMES)
    }

    pub(super) fn compressing_cores(&self) -> usize {
        self.workers.compressors.len().min(cores::allowed().len()).max(1)
    }

    /// The most of those that can be waiting while every sender is busy.
    pub(super) fn most_queued_frames(&self) -> usize {
        self.most_unsent_frames() - self.workers.senders.len()
    }

    /// Sender n serves stream n of every peer, and the first also serves stream 0.
    pub(super) fn sender(&self, stream: u8) -> Arc<IoThread> {
        let senders = &self.workers.senders;
        senders[usize::from(stream.saturating_sub(1)) % senders.len()].clone()
    }
}

/// Receiver threads, each of which exists while some peer has a stream of its number.
pub struct Receivers {
    placement: Placement,
    running: Mutex<HashMap<u8, Weak<IoThread>>>,
}

impl Receivers {
    pub fn new(placement: &Placement) -> Self {
        // From the last core down, so that two ends on one host do not start on the same one.
        let cores = placement.cores.iter().rev().copied().collect();
        Self { placement: Placement { backend: placement.backend, cores }, running: Mutex::default() }
    }

    pub fn serving(&self, stream: u8) -> std::io::Result<Arc<IoThread>> {
        let number = stream.max(1);
        let mut running = self.running.lock();
        if let Some(worker) = running.get(&number).and_then(Weak::upgrade) {
            return Ok(worker);
        }
        let worker = self.placement.start(format!("pts-recv-{number}"), usize::from(number - 1))?;
        running.insert(number, Arc::downgrade(&worker));
        Ok(worker)
    }
}
