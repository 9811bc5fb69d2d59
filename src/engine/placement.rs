//! Starts the engine's I/O threads, on the cores and the back end that the parameters name.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Result, bail};
use parking_lot::Mutex;

use super::decoders::Decoders;
use crate::config::{Affinity, BackendChoice, Config};
pub(super) use crate::io::cores::usable as usable_cores;
use crate::io::{self, Backend, IoThread, cores};
use crate::wire::hello::StreamName;

/// More threads than this gain nothing below 100 Gbit/s.
const MOST_AUTO_STREAM_THREADS: usize = 16;

/// How many threads share the streams of `SENDER_THREADS=AUTO`, at either end.
pub(super) fn auto_stream_threads() -> u8 {
    usable_cores().div_ceil(2).clamp(2, MOST_AUTO_STREAM_THREADS) as u8
}

/// Where I/O threads run, and on which back end.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub backend: Backend,
    /// Empty for no pinning.
    cores: Vec<usize>,
}

fn choose_backend(choice: BackendChoice) -> Result<Backend> {
    if choice == BackendChoice::Epoll {
        return Ok(Backend::Epoll);
    }
    match io::probe_ring() {
        Ok(()) => Ok(Backend::IoUring),
        Err(error) if choice == BackendChoice::Auto => {
            tracing::info!("using epoll, because io_uring cannot be set up: {error}");
            Ok(Backend::Epoll)
        }
        Err(error) => bail!("io_uring cannot be set up: {error}; set IO_BACKEND=auto to fall back to epoll"),
    }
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
        Ok(Self { backend: choose_backend(config.io_backend)?, cores })
    }

    /// Starts a thread on the core whose turn it is.
    pub(super) fn start(&self, name: String, turn: usize) -> std::io::Result<Arc<IoThread>> {
        IoThread::start(name, self.core_for(turn), self.backend).map(Arc::new)
    }

    fn core_for(&self, turn: usize) -> Option<usize> {
        turn.checked_rem(self.cores.len()).map(|index| self.cores[index])
    }
}

/// Receiver threads, each of which exists while some peer has a stream of its number, and the decoder threads that
/// they share.
pub struct Receivers {
    placement: Placement,
    running: Mutex<HashMap<u8, Weak<IoThread>>>,
    decoders: OnceLock<Decoders>,
}

impl Receivers {
    pub fn new(placement: &Placement) -> Self {
        // Receivers take cores from the last one down, so that two ends on one host do not start on the same core.
        let cores = placement.cores.iter().rev().copied().collect();
        let placement = Placement { backend: placement.backend, cores };
        Self { placement, running: Mutex::default(), decoders: OnceLock::new() }
    }

    /// One for each core that `CPU_AFFINITY` and any quota leave.
    pub(super) fn decoder_count(&self) -> usize {
        match self.placement.cores.len() {
            0 => usable_cores(),
            named => named.min(usable_cores()),
        }
    }

    /// The first call starts the threads.
    pub(super) fn decoders(&self) -> &Decoders {
        let cores = (0..self.decoder_count()).map(|turn| self.placement.core_for(turn));
        self.decoders.get_or_init(|| Decoders::start(cores))
    }

    pub(super) fn thread_for(&self, stream: StreamName) -> std::io::Result<Arc<IoThread>> {
        let mut number = stream.number.max(1);
        if stream.is_auto {
            number = (number - 1) % auto_stream_threads() + 1;
        }
        let mut running = self.running.lock();
        if let Some(thread) = running.get(&number).and_then(Weak::upgrade) {
            return Ok(thread);
        }
        let thread = self.placement.start(format!("pts-recv-{number}"), usize::from(number - 1))?;
        running.insert(number, Arc::downgrade(&thread));
        Ok(thread)
    }
}
