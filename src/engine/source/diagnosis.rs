//! Names the bottleneck, by looking many times a second at where a session's frames stand.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::io::tcp::Backlog;
use crate::telemetry::Bottleneck;
use crate::telemetry::latency::{Stage, Summaries};

pub(super) const LOOK_EVERY: Duration = Duration::from_millis(23);
/// With fewer looks than this in a second, the session was mostly idle.
const FEWEST_LOOKS: u32 = 10;

pub(super) struct Observation {
    pub is_limited: bool,
    /// The worst of the streams.
    pub backlog: Backlog,
    /// Frames that wait for a sender.
    pub queued: usize,
    /// Frames that a sender has.
    pub sending: usize,
    /// Frames that are being read or compressed.
    pub packing: usize,
    pub is_compressing: bool,
    pub has_unreceived: bool,
    pub awaits_answer: bool,
}

pub(super) struct Diagnosis {
    pub last_look: Instant,
    votes: BTreeMap<Bottleneck, u32>,
    sink_waits_for_disk: bool,
}

impl Diagnosis {
    pub fn new() -> Self {
        Self { last_look: Instant::now(), votes: BTreeMap::new(), sink_waits_for_disk: false }
    }

    pub fn hear(&mut self, sink: &Summaries) {
        // Frames wait for their turn only once all the writes that may be in flight are.
        let waited = sink.get(&Stage::WriteQueue).map_or(0, |summary| summary.total_us);
        self.sink_waits_for_disk =
            waited > sink.get(&Stage::Decompress).map_or(0, |summary| summary.total_us).max(100_000);
    }

    /// The stage furthest down the pipeline that has work waiting is the one holding back the rest.
    pub fn vote(&mut self, observation: &Observation, now: Instant) {
        let sink = if self.sink_waits_for_disk { Bottleneck::Write } else { Bottleneck::Receive };
        let culprit = match observation.backlog {
            _ if observation.is_limited => Bottleneck::Limit,
            Backlog::Receiver => sink,
            Backlog::Link => Bottleneck::Network,
            Backlog::None if observation.queued > 0 && observation.sending > 0 => Bottleneck::Send,
            Backlog::None if observation.is_compressing => Bottleneck::Compress,
            Backlog::None if observation.packing > 0 => Bottleneck::Read,
            Backlog::None if observation.has_unreceived && self.sink_waits_for_disk => sink,
            Backlog::None if observation.awaits_answer => Bottleneck::Prepare,
            Backlog::None if observation.has_unreceived => Bottleneck::Network,
            Backlog::None => Bottleneck::Sync,
        };
        *self.votes.entry(culprit).or_default() += 1;
        self.last_look = now;
    }

    /// Call once a second.
    pub fn take_bottleneck(&mut self) -> Option<Bottleneck> {
        let votes = std::mem::take(&mut self.votes);
        let was_busy = votes.values().sum::<u32>() >= FEWEST_LOOKS;
        votes.into_iter().max_by_key(|(_, count)| *count).map(|(culprit, _)| culprit).filter(|_| was_busy)
    }
}
