//! A source's open streams: asks the kernel how they do, and says which of them may take frames.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use crate::io::tcp::{self, Backlog, TcpCounts, TcpState};
use crate::session::{StreamCount, StreamSample};
use crate::telemetry::PathFigures;
use crate::wire::control::StreamId;
use crate::wire::hello::{MAX_STREAMS, StreamName};

/// A stream that was dropped rests for this long before it is closed. By then it is empty, and a trial is over.
const LINGER: Duration = Duration::from_secs(10);
/// The loss is taken over about this many of the latest packets.
const LOSS_PACKETS: f64 = 20_000.0;

pub(super) struct OpenStream {
    name: StreamName,
    socket: Arc<OwnedFd>,
    /// The socket leads into a tunnel, so the kernel knows nothing of the path.
    is_tunnelled: bool,
    /// As they were at the last sample.
    counts: TcpCounts,
    /// Whether the stream's sender may take frames.
    gate: watch::Sender<bool>,
    /// Dropping this closes the stream.
    _keep_open: oneshot::Sender<()>,
}

impl OpenStream {
    pub fn new(name: StreamName, socket: Arc<OwnedFd>, gate: watch::Sender<bool>, open: oneshot::Sender<()>) -> Self {
        let is_tunnelled = tcp::is_local(&socket);
        Self { name, socket, is_tunnelled, counts: TcpCounts::default(), gate, _keep_open: open }
    }

    fn carries_bulk(&self) -> bool {
        !self.name.is_express() && *self.gate.borrow()
    }
}

/// What the streams for bulk data show at one moment, and what they did since the last sample.
#[derive(Default)]
pub(super) struct LinkState {
    /// The worst of the streams.
    pub backlog: Backlog,
    /// `None` in a tunnel, which has no acknowledgements.
    pub delivered_bytes: Option<u64>,
}

/// What the coordinator knows of the frames at a sample.
pub(super) struct FramePressure {
    pub has_queued_frames: bool,
    /// `BANDWIDTH_LIMIT` holds the senders back.
    pub is_limited: bool,
}

#[derive(Default)]
pub(super) struct StreamSet {
    streams: HashMap<StreamId, OpenStream>,
    /// `None` until a stream of `SENDER_THREADS=AUTO` is open.
    control: Option<StreamCount>,
    /// How many streams the dialling end should keep open, and since when that has been more than the count.
    wanted_open: u8,
    has_surplus_since: Option<Instant>,
    /// The latest figure, with the wait in queues.
    round_trip: Duration,
    backlog: Backlog,
    sent_packets: f64,
    resent_packets: f64,
    /// For how long the streams were sampled since the last `take_path`, and for how much of that buffers were the limit.
    sampled: Duration,
    buffer_limited: Duration,
}

impl StreamSet {
    pub fn insert(&mut self, stream: OpenStream, now: Instant) {
        if let Some(state) = TcpState::of(&stream.socket) {
            self.round_trip = state.round_trip;
            if stream.name.is_auto {
                self.control.get_or_insert_with(|| StreamCount::new(state.least_round_trip, now));
            }
        }
        self.streams.insert(stream.name.id, stream);
        self.set_gates();
    }

    pub fn remove(&mut self, id: StreamId) {
        self.streams.remove(&id);
        self.set_gates();
    }

    /// In a tunnel, another stream would only queue behind the dark one.
    pub fn close_dark(&mut self, id: StreamId) {
        if self.streams.get(&id).is_some_and(|stream| !stream.is_tunnelled) {
            self.remove(id);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// How many streams take bulk data.
    pub fn active_count(&self) -> usize {
        self.streams.values().filter(|stream| stream.carries_bulk()).count()
    }

    pub fn round_trip(&self) -> Duration {
        self.round_trip
    }

    /// As it was at the last sample.
    pub fn backlog(&self) -> Backlog {
        self.backlog
    }

    /// Lets the streams with the lowest numbers work. A tunnel works only while there is no direct stream.
    fn set_gates(&mut self) {
        let mut bulk: Vec<_> = self.streams.values().filter(|stream| !stream.name.is_express()).collect();
        bulk.sort_by_key(|stream| stream.name.number);
        let has_direct = bulk.iter().any(|stream| !stream.is_tunnelled);
        let mut places = self.control.as_ref().map_or(MAX_STREAMS, StreamCount::count);
        for stream in bulk {
            let is_open = if stream.is_tunnelled { !has_direct } else { places > 0 || !stream.name.is_auto };
            places = places.saturating_sub(u8::from(!stream.is_tunnelled));
            stream.gate.send_if_modified(|was_open| std::mem::replace(was_open, is_open) != is_open);
        }
    }

    /// Returns how many streams the dialling end should keep open, whenever that changes.
    pub fn poll_wanted_open(&mut self, now: Instant) -> Option<u8> {
        let count = self.control.as_ref()?.count();
        if count < self.wanted_open && now - *self.has_surplus_since.get_or_insert(now) < LINGER {
            return None;
        }
        self.has_surplus_since = None;
        (std::mem::replace(&mut self.wanted_open, count) != count).then_some(count)
    }

    /// Looks at each stream, and lets `AUTO` add or drop some. `took` is `None` after a pause.
    pub fn sample(&mut self, took: Option<Duration>, pressure: &FramePressure, now: Instant) -> LinkState {
        let mut link = LinkState::default();
        let mut round_trips = Vec::new();
        let mut least_round_trip = Duration::MAX;
        let mut buffer_limited = Duration::ZERO;
        for stream in self.streams.values_mut().filter(|stream| !stream.name.is_express()) {
            let state = if stream.is_tunnelled { None } else { TcpState::of(&stream.socket) };
            let mut backlog = state.as_ref().map_or(Backlog::None, |state| state.backlog);
            // A send buffer that is full of bytes in flight has none unsent, and still holds the frames back.
            let may_be_full = backlog == Backlog::None && (pressure.has_queued_frames || stream.is_tunnelled);
            if may_be_full && !tcp::has_room(&stream.socket) {
                backlog = Backlog::Link;
            }
            link.backlog = link.backlog.max(backlog);
            let Some(state) = state else { continue };
            let counts = state.counts.since(std::mem::replace(&mut stream.counts, state.counts));
            *link.delivered_bytes.get_or_insert(0) += u64::from(counts.acknowledged_bytes);
            self.sent_packets += f64::from(counts.sent_packets);
            self.resent_packets += f64::from(counts.resent_packets);
            least_round_trip = least_round_trip.min(state.least_round_trip);
            if stream.carries_bulk() {
                round_trips.push(state.round_trip);
                buffer_limited += Duration::from_micros(counts.buffer_limited_us.into());
            }
        }
        self.backlog = link.backlog;
        let Some(took) = took.filter(|_| !round_trips.is_empty()) else {
            self.control.as_mut().map(StreamCount::pause);
            return link;
        };
        self.round_trip = round_trips.iter().sum::<Duration>() / round_trips.len() as u32;
        buffer_limited /= round_trips.len() as u32;
        let has_demand = match link.backlog {
            _ if pressure.is_limited => false,
            Backlog::None => pressure.has_queued_frames,
            Backlog::Link => true,
            Backlog::Receiver => false,
        };
        // Frames that wait while no socket is full wait for a sender's core.
        let strain = if link.backlog == Backlog::None { 1.0 } else { buffer_limited.div_duration_f32(took) };
        self.sampled += took;
        self.buffer_limited += if has_demand { buffer_limited } else { Duration::ZERO };
        let delivered_bytes = link.delivered_bytes.unwrap_or(0);
        let round_trip = self.round_trip;
        self.steer(StreamSample { took, delivered_bytes, round_trip, least_round_trip, has_demand, strain }, now);
        link
    }

    fn steer(&mut self, sample: StreamSample, now: Instant) {
        let Some(control) = &mut self.control else { return };
        let old_count = control.count();
        control.observe(sample, now);
        if control.count() != old_count {
            self.has_surplus_since = None;
            self.set_gates();
        }
    }

    /// Call once a second. `None` if no stream is TCP's.
    pub fn take_path(&mut self) -> Option<PathFigures> {
        let sampled = std::mem::take(&mut self.sampled);
        let is_strained = std::mem::take(&mut self.buffer_limited) > sampled / 2;
        let can_add = self.control.as_ref().is_some_and(|control| control.count() < MAX_STREAMS);
        let kept_share = (LOSS_PACKETS / self.sent_packets).min(1.0);
        self.sent_packets *= kept_share;
        self.resent_packets *= kept_share;
        let states = self.streams.values().filter_map(|stream| Some((TcpState::of(&stream.socket)?, &stream.socket)));
        let (quickest, socket) = states.min_by_key(|(state, _)| state.least_round_trip)?;
        let mut path = PathFigures {
            round_trip_ms: quickest.least_round_trip.as_secs_f64() * 1e3,
            loss: self.resent_packets / self.sent_packets.max(1.0),
            congestion_control: tcp::congestion_control(socket)?,
            is_buffer_limited: false,
        };
        // On a short path, a full receive buffer means a slow receiver.
        path.is_buffer_limited = is_strained && !can_add && path.is_long();
        Some(path)
    }
}
