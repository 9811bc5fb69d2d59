//! Connects the source's state machines to the control connection and the I/O threads.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::diagnosis::{Diagnosis, LOOK_EVERY, Observation};
use super::encode::{COMPRESSING, MethodChoice};
use super::events::{EventSender, FrameClaim, Question, SourceEvent, Submission};
use super::handle::{Source, Totals};
use super::job::FrameJob;
use super::pipeline::{MOST_UNSENT_FRAMES, Pipeline};
use super::retry::retry;
use super::shared_frames::FrameShare;
use super::stream_set::{FramePressure, StreamSet};
use super::wishes::WishDesk;
use crate::codec::Method;
use crate::engine::limits::PROGRESS_EVERY;
use crate::engine::origin::{Origin, Renewal, Spoil};
use crate::io::tcp::Backlog;
use crate::io::{Queue, blocking};
use crate::link::{HEARTBEAT, Link, Outgoing, converse};
use crate::session::{
    Auto, Eagerness, Finished, Flights, LinkSpeed, MOST_NARROWING_FRAMES, Outbox, Proposed, Suspended,
};
use crate::telemetry::TransferLog;
use crate::wire::control::{Action, Ended, Halt, Lane, MOST_QUESTIONS, StreamId, ToSink, ToSource};
use crate::wire::frame::Header;
use crate::wire::one_line;
use crate::wire::request::Answer;

/// All that a session may have waiting for its senders.
const FRAME_SLOTS: usize = MOST_UNSENT_FRAMES + MOST_UNSENT_URGENT_FRAMES + 2 * MOST_NARROWING_FRAMES;
const MOST_UNSENT_URGENT_FRAMES: usize = 2;
const SAMPLE_EVERY: Duration = Duration::from_millis(3);
const STREAMS_PER_SAMPLE: usize = 8;
/// On a shorter link, asking before a file is sent costs less than sending one that the sink has.
const LEAST_EAGER_ROUND_TRIP: Duration = Duration::from_millis(2);
const EVENTS_AT_ONCE: usize = 256;

/// The half of a [`Source`] that does the work.
pub struct SourceDriver {
    source: Source,
    inbox: mpsc::UnboundedReceiver<SourceEvent>,
    /// No file is sent before the sink has asked for it, however long the link is.
    pub always_asks: bool,
}

impl Source {
    pub fn new(pipelines: watch::Receiver<Arc<Pipeline>>, totals: Arc<Totals>) -> (Self, SourceDriver) {
        let (events, inbox) = mpsc::unbounded_channel();
        let frames = Lane::ALL.map(|_| Arc::new(Queue::new(FRAME_SLOTS)));
        let source = Self {
            events: EventSender::new(events),
            frames,
            totals,
            pipelines,
            wanted_streams: watch::Sender::new(None),
        };
        (source.clone(), SourceDriver { source, inbox, always_asks: false })
    }

    /// Like `new`, for a session that no reload changes.
    pub fn with_pipeline(pipeline: Pipeline, totals: Arc<Totals>) -> (Self, SourceDriver) {
        Self::new(watch::channel(Arc::new(pipeline)).1, totals)
    }
}

struct SourceCoordinator<'a> {
    source: Source,
    outgoing: &'a Outgoing,
    on_finished: &'a mut dyn FnMut(Lane, Vec<Finished>),
    outbox: Outbox<Arc<dyn Origin>>,
    flights: Flights<Arc<dyn Origin>>,
    streams: StreamSet,
    share: FrameShare,
    eagerness: Eagerness,
    wishes: WishDesk,
    link_speed: LinkSpeed,
    /// How many streams this session has added to the totals.
    counted_streams: usize,
    unanswered: HashMap<u64, oneshot::Sender<Result<Answer, String>>>,
    unasked: VecDeque<Question>,
    last_question: u64,
    auto: Arc<Mutex<Auto>>,
    last_sample: Instant,
    /// The meter's count at the last sample.
    sampled_bytes: u64,
    diagnosis: Diagnosis,
    halt: Option<Halt>,
    last_progress_line: Instant,
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => tokio::time::sleep_until(moment.into()).await,
        None => std::future::pending().await,
    }
}

impl SourceDriver {
    /// Runs the session. Operations come back through `on_finished` in the order of their lane.
    pub async fn run(
        self,
        control: Link,
        peer: &str,
        log: &Arc<TransferLog>,
        mut on_finished: impl FnMut(Lane, Vec<Finished>),
    ) -> Ended {
        let Self { source, mut inbox, always_asks } = self;
        let outgoing = Outgoing::default();
        let meter = source.totals.wire.clone();
        let mut pipelines = source.pipelines.clone();
        // A tunnel's round trip is unknown, and ssh is seldom used for a short one.
        let is_link_long = control.round_trip().is_none_or(|time| time >= LEAST_EAGER_ROUND_TRIP);
        let eagerness = Eagerness::new(is_link_long && !always_asks);
        let coordinator = RefCell::new(SourceCoordinator::new(source, eagerness, &outgoing, &mut on_finished));
        coordinator.borrow().apply_limit();
        // Planning waits until all that arrived together is handled, so that small files share frames.
        let heard = Notify::new();
        let conversation = converse(control, meter, &outgoing, |message| {
            heard.notify_one();
            coordinator.borrow_mut().hear(message)
        });
        let work = async {
            let mut events = Vec::new();
            let mut heartbeat = tokio::time::interval(HEARTBEAT);
            loop {
                let next_sample = coordinator.borrow().next_sample();
                let next_look = coordinator.borrow().next_look();
                let next_wishes = coordinator.borrow().wishes.due_at();
                tokio::select! {
                    () = until(next_wishes) => {}
                    () = until(next_look) => coordinator.borrow_mut().look(),
                    () = until(next_sample) => coordinator.borrow_mut().sample(),
                    _ = inbox.recv_many(&mut events, EVENTS_AT_ONCE) => {}
                    _ = heartbeat.tick() => coordinator.borrow_mut().tick(peer, log),
                    Ok(()) = pipelines.changed() => coordinator.borrow().apply_limit(),
                    () = heard.notified() => {}
                }
                let mut coordinator = coordinator.borrow_mut();
                let quiet = coordinator.source.events.take_quiet();
                quiet.into_iter().chain(events.drain(..)).for_each(|event| coordinator.handle(event));
                if let Some(halt) = &coordinator.halt {
                    break io::Error::other(halt.cause.clone());
                }
                coordinator.advance();
            }
        };
        let error = tokio::select! {
            biased;
            error = conversation => error,
            error = work => error,
        };
        Ended { cause: error.to_string(), halt: coordinator.borrow_mut().halt.take() }
    }
}

impl Drop for SourceCoordinator<'_> {
    fn drop(&mut self) {
        let totals = &self.source.totals;
        totals.streams.fetch_sub(self.counted_streams, Relaxed);
        totals.bottleneck.lock().take();
        totals.settled_bytes.store(0, Relaxed);
    }
}

impl<'a> SourceCoordinator<'a> {
    fn new(
        source: Source,
        eagerness: Eagerness,
        outgoing: &'a Outgoing,
        on_finished: &'a mut dyn FnMut(Lane, Vec<Finished>),
    ) -> Self {
        let share = FrameShare::new(source.pipelines.borrow().shared.clone());
        Self {
            source,
            share,
            eagerness,
            wishes: WishDesk::default(),
            link_speed: LinkSpeed::default(),
            outgoing,
            on_finished,
            outbox: Outbox::default(),
            flights: Flights::default(),
            streams: StreamSet::default(),
            counted_streams: 0,
            unanswered: HashMap::new(),
            unasked: VecDeque::new(),
            last_question: 0,
            auto: Arc::default(),
            last_sample: Instant::now(),
            sampled_bytes: 0,
            diagnosis: Diagnosis::new(),
            halt: None,
            last_progress_line: Instant::now(),
        }
    }

    /// The last close of a deleted file frees its blocks, which must not hold up the main thread.
    fn close_spent_origins(&mut self) {
        let spent = self.outbox.take_spent();
        if !spent.is_empty() {
            drop(blocking(move || drop(spent)));
        }
    }

    fn hear(&mut self, message: ToSource) -> io::Result<()> {
        match message {
            ToSource::Want(want) => self.outbox.want(want, Instant::now())?,
            ToSource::Outlines { id, outlines } => self.wishes.hear(id, outlines),
            ToSource::Received(frame) => {
                self.flights.received(&mut self.outbox, frame, self.streams.round_trip(), Instant::now());
                self.source.totals.needed_window_bytes.store(self.flights.window().needed_bytes(), Relaxed);
                self.close_spent_origins();
            }
            ToSource::Redo { lane, number } => {
                let suspended = self.outbox.suspend(lane, number);
                self.start_retry(suspended, Spoil::Changed);
            }
            ToSource::Failed { lane, number, cause } => self.outbox.failed(lane, number, one_line(&cause)),
            ToSource::Unchanged { lane, number, why } => self.outbox.unchanged(lane, number, why),
            ToSource::Durable { lane, below } => {
                let finished = self.outbox.durable(lane, below, Instant::now())?;
                self.source.totals.settled_bytes.store(self.outbox.settled_bytes(), Relaxed);
                self.close_spent_origins();
                (self.on_finished)(lane, finished);
            }
            ToSource::Answer { id, answer } => {
                if let Some(asker) = self.unanswered.remove(&id) {
                    let _ = asker.send(answer.map_err(|cause| one_line(&cause)));
                }
            }
            ToSource::Heartbeat(delivered) => self.close_dark_streams(&delivered),
            ToSource::Latency(summaries) => {
                self.diagnosis.hear(&summaries);
                *self.source.totals.sink_latency.lock() = summaries;
            }
            ToSource::Fresh(dir) => self.eagerness.note_fresh(dir),
            ToSource::Undecodable(frame) => self.flights.undecodable(frame),
            ToSource::Notice(notice) => tracing::warn!("at the destination, {}", one_line(&notice)),
            ToSource::Halted(halt) => {
                let halt = self.halt.insert(Halt { cause: one_line(&halt.cause), ..halt });
                return Err(io::Error::other(halt.cause.clone()));
            }
        }
        Ok(())
    }

    fn close_dark_streams(&mut self, delivered: &[(StreamId, u64)]) {
        for id in self.flights.dark_streams(delivered, Instant::now()) {
            self.streams.close_dark(id);
        }
    }

    fn handle(&mut self, event: SourceEvent) {
        match event {
            SourceEvent::Submit(lane, submissions) => self.offer(lane, submissions),
            SourceEvent::Tell(note) => self.outgoing.push(&ToSink::Note(note)),
            SourceEvent::Ask(question) => self.unasked.push_back(question),
            SourceEvent::StreamUp(stream) => self.streams.insert(stream, Instant::now()),
            SourceEvent::StreamDown(id) => {
                self.streams.remove(id);
                self.flights.stream_ended(id);
            }
            SourceEvent::Narrowing(frame, kept_bytes) => self.flights.narrowing(frame, kept_bytes),
            SourceEvent::Wish(wishes) => self.wishes.push(wishes, Instant::now()),
            SourceEvent::Taken(frame, stream) => self.flights.taken(frame, stream),
            SourceEvent::Dropped(frame) => self.flights.dropped(frame),
            SourceEvent::Sent(stream, header) => self.note_sent(stream, &header),
            SourceEvent::Spoiled(transfer, spoil) => {
                let suspended = self.outbox.suspend_transfer(transfer);
                self.start_retry(suspended, spoil);
            }
            SourceEvent::Halted(halt) => self.halt = Some(halt),
            SourceEvent::Renewed { lane, number, outcome } => {
                let offer = match outcome {
                    Ok(Renewal { action, origin }) => self.outbox.offer(lane, number, action, origin, None),
                    Err(fault) => self.outbox.offer(lane, number, Action::Missed, None, Some(fault)),
                };
                if let Some(offer) = offer {
                    self.outgoing.push(&ToSink::Offer(offer));
                }
            }
        }
    }

    fn offer(&mut self, lane: Lane, mut submissions: Vec<Submission>) {
        self.eagerness.choose(self.outbox.count(lane), submissions.iter_mut().map(|submission| &mut submission.op));
        let push = |Submission { op, origin, fault, holds_lane }| {
            self.outbox.push(lane, Proposed { op, origin, fault, holds_lane })
        };
        let offers = submissions.into_iter().filter_map(push).collect();
        for message in ToSink::batch(offers) {
            self.outgoing.push(&message);
        }
    }

    fn note_sent(&mut self, stream: StreamId, header: &Header) {
        self.flights.sent(header.id, stream, header.raw_bytes() as u64);
        self.source.totals.raw_bytes.fetch_add(header.raw_bytes() as u64, Relaxed);
        for (extent, wire_bytes) in header.shares() {
            self.outbox.count_sent(extent.transfer, extent.data_bytes(), wire_bytes);
        }
    }

    /// Tells the dialling end, and the status, how many streams there should be and are.
    fn count_streams(&mut self) {
        if let Some(count) = self.streams.poll_wanted_open(Instant::now()) {
            self.source.wanted_streams.send_replace(Some(count));
            self.outgoing.push(&ToSink::Streams(count));
        }
        let count = self.streams.active_count();
        self.source.totals.streams.fetch_add(count.wrapping_sub(self.counted_streams), Relaxed);
        self.counted_streams = count;
    }

    /// Has the operation offered again in the same place in the order.
    fn start_retry(&self, suspended: Option<Suspended<Arc<dyn Origin>>>, why: Spoil) {
        if let Some(suspended) = suspended {
            let events = self.source.events.clone();
            drop(blocking(move || events.send(retry(suspended, why))));
        }
    }

    /// Asks as many questions, and hands out as many frames, as the budgets allow.
    fn advance(&mut self) {
        while self.unanswered.len() < MOST_QUESTIONS
            && let Some(Question { call, answer }) = self.unasked.pop_front()
        {
            self.last_question += 1;
            self.unanswered.insert(self.last_question, answer);
            self.outgoing.push(&ToSink::Ask { id: self.last_question, call });
        }
        while let Some(wishes) = self.wishes.poll_message(Instant::now()) {
            self.outgoing.push(&wishes);
        }
        self.count_streams();
        let pipeline = self.source.pipelines.borrow().clone();
        if !pipeline.streams.express {
            // PRIORITY was cleared, and its stream closed, with frames still waiting for that stream.
            while self.source.frames[Lane::Urgent].try_pop().is_some() {}
        }
        self.start_frames(&pipeline, Lane::Urgent, MOST_UNSENT_URGENT_FRAMES);
        self.start_frames(&pipeline, Lane::Ordered, pipeline.most_unsent_frames(self.counted_streams));
        self.source.totals.settled_bytes.store(self.outbox.settled_bytes(), Relaxed);
    }

    fn start_frames(&mut self, pipeline: &Pipeline, lane: Lane, most_unsent: usize) {
        let now = Instant::now();
        let is_express = lane == Lane::Urgent && pipeline.streams.express;
        let to_senders = &self.source.frames[if is_express { Lane::Urgent } else { Lane::Ordered }];
        // An express frame is packed by its sender, so that it never waits behind bulk data.
        let first_stop = if is_express { to_senders } else { pipeline.compressor_jobs().unwrap_or(to_senders) };
        let shared_length = |piece: &_| self.share.frame_length_from(piece);
        while let Some(planned) = self.flights.next(&mut self.outbox, lane, most_unsent, &shared_length, now) {
            let method = if planned.is_plain { Some(Method::STORED) } else { pipeline.method };
            let job = FrameJob {
                claim: FrameClaim::new(planned.id, self.source.events.clone()),
                shared: self.share.cell_for(&planned.pieces, method, now),
                pieces: planned.pieces,
                choice: method.map_or_else(|| MethodChoice::Auto(self.auto.clone()), MethodChoice::Fixed),
                is_plain: planned.is_plain,
                is_link_fast: self.link_speed.is_fast(),
                packed: None,
                onward: Arc::downgrade(to_senders),
                queued_at: now,
            };
            if let Err(job) = first_stop.push(job) {
                let _ = to_senders.push(job);
            }
        }
    }

    /// When the controllers next need to know what holds the frames back. Many streams are asked less often.
    fn next_sample(&self) -> Option<Instant> {
        let gap = SAMPLE_EVERY * self.streams.active_count().div_ceil(STREAMS_PER_SAMPLE).max(1) as u32;
        (self.flights.is_busy() && !self.streams.is_empty()).then_some(self.last_sample + gap)
    }

    /// Tells the controllers whether the link is busy, how many frames wait for it, and what it delivers.
    fn sample(&mut self) {
        let now = Instant::now();
        let meter = &self.source.totals.wire;
        let wire_bytes = meter.bytes();
        let sent_bytes = wire_bytes - std::mem::replace(&mut self.sampled_bytes, wire_bytes);
        let took = Some(now - std::mem::replace(&mut self.last_sample, now)).filter(|took| *took <= HEARTBEAT);
        let queued_frames = self.source.frames[Lane::Ordered].waiting();
        let pressure = FramePressure { has_queued_frames: queued_frames > 0, is_limited: meter.is_limiting(now) };
        let link = self.streams.sample(took, &pressure, now);
        let Some(took) = took else { return self.auto.lock().resume() };

        let pipeline = self.source.pipelines.borrow();
        let link_is_busy = link.backlog == Backlog::Link || pressure.is_limited;
        // Sockets can hold a whole window of frames that shrank well. The compressors then wait, as for a full queue.
        let fullness = if link_is_busy && self.flights.is_window_full() {
            1.0
        } else {
            queued_frames as f32 / pipeline.most_queued_frames() as f32
        };
        let delivered_bytes = link.delivered_bytes.unwrap_or(sent_bytes);
        self.link_speed.observe(took, delivered_bytes, link_is_busy);
        let rate = delivered_bytes as f32 / took.as_secs_f32();
        self.auto.lock().observe(link_is_busy, fullness, rate, pipeline.compressing_cores());
    }

    fn next_look(&self) -> Option<Instant> {
        (!self.outbox.is_empty() && !self.streams.is_empty()).then_some(self.diagnosis.last_look + LOOK_EVERY)
    }

    fn look(&mut self) {
        self.source.events.take_quiet().into_iter().for_each(|event| self.handle(event));
        let now = Instant::now();
        let packing = self.flights.packing_count();
        let observation = Observation {
            is_limited: self.source.totals.wire.is_limiting(now),
            backlog: self.streams.backlog(),
            queued: self.source.frames[Lane::Ordered].waiting(),
            sending: self.flights.unsent_count() - packing,
            packing,
            is_compressing: packing > 0 && COMPRESSING.load(Relaxed) > 0,
            has_unreceived: self.flights.is_busy(),
            awaits_answer: self.outbox.awaits_answer() || self.flights.is_narrowing(),
        };
        self.diagnosis.vote(&observation, now);
    }

    fn apply_limit(&self) {
        let Source { totals, pipelines, .. } = &self.source;
        let limit = &pipelines.borrow().bandwidth_limit;
        totals.wire.set_limit(match &*totals.recipient.lock() {
            Some((recipient, name)) => limit.now_for(recipient, Some(name)),
            None => limit.now(),
        });
    }

    fn tick(&mut self, peer: &str, log: &Arc<TransferLog>) {
        self.apply_limit();
        self.outgoing.push(&ToSink::Heartbeat);
        let method = self.source.pipelines.borrow().method.unwrap_or_else(|| self.auto.lock().last_choice());
        *self.source.totals.method.lock() = Some(method);
        *self.source.totals.path.lock() = self.streams.take_path();
        self.share.expire(Instant::now());
        if self.outbox.is_empty() {
            self.eagerness.forget_fresh();
        }
        *self.source.totals.bottleneck.lock() = self.diagnosis.take_bottleneck();
        if self.last_progress_line.elapsed() >= PROGRESS_EVERY {
            self.log_progress(peer, log);
        }
    }

    fn log_progress(&mut self, peer: &str, log: &Arc<TransferLog>) {
        let now = Instant::now();
        let slow = self.outbox.underway(now).filter(|first| first.moved.took >= PROGRESS_EVERY);
        let lines: Vec<_> = slow
            .map(|first| {
                format!("sending to={peer} {} left_bytes={} path={}", first.moved, first.left_bytes, first.path)
            })
            .collect();
        if !lines.is_empty() {
            let log = log.clone();
            drop(blocking(move || log.write(lines)));
            self.last_progress_line = now;
        }
    }
}
