//! The sending side's threads, and how the parameters shape them.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::job::{FrameJob, compress};
use super::shared_frames::SharedFrames;
use crate::codec::{Codec, Method};
use crate::config::{BandwidthLimit, CodecChoice, Config, Level, Senders};
use crate::engine::placement::{Placement, auto_stream_threads, usable_cores};
use crate::io::{IoThread, Queue, cores};
use crate::wire::hello::MAX_STREAMS;

/// More than all sessions together may have waiting for a compressor.
const JOB_SLOTS: usize = 16_384;
/// With two tasks, one's read overlaps the other's compression.
const TASKS_PER_COMPRESSOR: usize = 2;
/// Each unsent frame holds a chunk buffer. Only a host with 64 compressors gets this far.
pub(super) const MOST_UNSENT_FRAMES: usize = 384;

/// The defaults of a copy and of the pool's transfers: `AUTO`, and threads that fit this machine.
pub fn one_shot_config() -> Config {
    Config {
        compression_level: Level::Auto,
        compression_threads: usable_cores() as u8,
        sender_threads: Senders::Auto,
        ..Config::default()
    }
}

struct SendingThreads {
    placement: Placement,
    compressors: Vec<Arc<IoThread>>,
    senders: Vec<Arc<IoThread>>,
    jobs: Arc<Queue<FrameJob>>,
}

impl SendingThreads {
    fn start(placement: &Placement, compressor_count: usize, sender_count: usize) -> std::io::Result<Self> {
        let group = |role: &str, count: usize, first_turn: usize| -> std::io::Result<Vec<_>> {
            (0..count).map(|index| placement.start(format!("pts-{role}-{}", index + 1), first_turn + index)).collect()
        };
        let senders = group("send", sender_count, compressor_count)?;
        let compressors = group("comp", compressor_count, 0)?;
        let jobs = Arc::new(Queue::new(JOB_SLOTS));
        for compressor in compressors.iter().flat_map(|thread| [thread; TASKS_PER_COMPRESSOR]) {
            let jobs = jobs.clone();
            compressor.spawn(move || compress(jobs));
        }
        Ok(Self { placement: placement.clone(), compressors, senders, jobs })
    }

    fn fit(&self, placement: &Placement, compressor_count: usize, sender_count: usize) -> bool {
        self.placement == *placement && self.compressors.len() == compressor_count && self.senders.len() == sender_count
    }
}

/// The streams that each session should have.
#[derive(Clone, Copy, PartialEq)]
pub struct StreamPlan {
    pub count: Senders,
    /// Whether stream n goes to `PORT`+n.
    pub own_ports: bool,
    /// Whether to add stream 0, for the urgent lane.
    pub express: bool,
    pub clear: bool,
}

impl StreamPlan {
    /// So many encrypted streams, all to `PORT`.
    pub fn on_one_port(count: Senders) -> Self {
        Self { count, own_ports: false, express: false, clear: false }
    }
}

/// `None` for `AUTO`.
fn fixed_method(config: &Config) -> Option<Method> {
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

/// The threads and settings with which sessions send. A reload makes a new one.
#[derive(Clone)]
pub struct Pipeline {
    /// `None` for `AUTO`.
    pub method: Option<Method>,
    pub streams: StreamPlan,
    pub bandwidth_limit: BandwidthLimit,
    pub(super) shared: Arc<SharedFrames>,
    threads: Arc<SendingThreads>,
}

impl Pipeline {
    /// Takes over the threads of `previous` if they are the ones needed.
    pub fn new(config: &Config, placement: &Placement, previous: Option<&Self>) -> Result<Self> {
        let compressor_count = if config.is_single_threaded() { 0 } else { config.compression_threads.into() };
        let sender_count = usize::from(match config.sender_threads {
            Senders::Fixed(count) => count,
            Senders::Auto => auto_stream_threads(),
        });
        let threads = match previous {
            Some(old) if old.threads.fit(placement, compressor_count, sender_count) => old.threads.clone(),
            _ => SendingThreads::start(placement, compressor_count, sender_count)
                .context(
                    "cannot start the threads that compress and send; use fewer, or raise the limit on open files",
                )?
                .into(),
        };
        Ok(Self {
            method: fixed_method(config),
            streams: StreamPlan {
                count: config.sender_threads,
                own_ports: !config.is_single_threaded() && config.sender_threads != Senders::Auto,
                express: !config.priority.is_empty(),
                clear: !config.encryption,
            },
            bandwidth_limit: config.bandwidth_limit.clone(),
            shared: previous.map(|old| old.shared.clone()).unwrap_or_default(),
            threads,
        })
    }

    /// Whether streams that were opened for `other` can stay open.
    pub(in crate::engine) fn has_streams_of(&self, other: &Self) -> bool {
        self.streams == other.streams && Arc::ptr_eq(&self.threads, &other.threads)
    }

    /// The ring to the compressors. `None` in single-threaded mode.
    pub(super) fn compressor_jobs(&self) -> Option<&Arc<Queue<FrameJob>>> {
        (!self.threads.compressors.is_empty()).then_some(&self.threads.jobs)
    }

    fn running_compressors(&self) -> usize {
        self.threads.compressors.len().min(cores::allowed().len())
    }

    pub(super) fn compressing_cores(&self) -> usize {
        self.running_compressors().max(1)
    }

    /// The most frames that can wait for a sender, which is when the compressors have run out of room. More would only
    /// push frames out of the cache. `AUTO` steers by the share of these, and swings if it cannot see the whole queue.
    pub(super) fn most_queued_frames(&self) -> usize {
        (2 * self.packing_tasks() + self.threads.senders.len()).min(MOST_UNSENT_FRAMES - usize::from(MAX_STREAMS))
    }

    fn packing_tasks(&self) -> usize {
        TASKS_PER_COMPRESSOR * self.running_compressors()
    }

    pub(super) fn most_unsent_frames(&self, stream_count: usize) -> usize {
        (self.most_queued_frames() + stream_count.max(self.threads.senders.len())).min(MOST_UNSENT_FRAMES)
    }

    /// Sender n serves stream n of every peer. The first also serves stream 0, and `AUTO`'s further streams go round.
    pub(super) fn sender_for(&self, stream: u8) -> Arc<IoThread> {
        let senders = &self.threads.senders;
        senders[usize::from(stream.saturating_sub(1)) % senders.len()].clone()
    }
}
