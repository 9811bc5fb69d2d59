//! Connects the source's state machines to the control connection and the workers.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::diagnosis::{Diagnosis, LOOK_EVERY, Look};
use super::pack::{COMPRESSING, Choice, Spoil};
use super::{Event, FileOrigin, Job, Reply, Source, Submission, Ticket};
use crate::codec::Method;
use crate::engine::PROGRESS_EVERY;
use crate::io::{Backlog, backlog, blocking, is_local};
use crate::link::{HEARTBEAT, Link, Outgoing, converse};
use crate::session::{Auto, Finished, Flights, Outbox, Suspended};
use crate::telemetry::TransferLog;
use crate::wire::control::MOST_QUESTIONS;
use crate::wire::control::{Action, Halt, Lane, Offer, StreamId, ToSink, ToSource};
use crate::wire::one_line;
use crate::wire::request::Call;

/// A file that spoils this many attempts is passed over for now.
const MOST_ATTEMPTS: u32 = 6;
/// The pause before a third attempt. It doubles from there.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const MOST_UNSENT_URGENT_FRAMES: usize = 2;
const SAMPLE_EVERY: Duration = Duration::from_millis(3);

/// Why a session ended.
pub struct Ended {
    pub cause: String,
    pub halt: Option<Halt>,
}

/// The half of a [`Source`] that does the work.
pub struct Driver {
    pub(super) source: Source,
    pub(super) inbox: mpsc::UnboundedReceiver<Event>,
}

struct Stream {
    express: bool,
    socket: Arc<OwnedFd>,
    /// At the last sample.
    acked: u32,
    _keep_open: oneshot::Sender<()>,
}

struct Coordinator<'a> {
    source: Source,
    outgoing: &'a Outgoing,
    on_finished: &'a mut dyn FnMut(Lane, Vec<Finished>),
    outbox: Outbox<Arc<FileOrigin>>,
    flights: Flights<Arc<FileOrigin>>,
    streams: HashMap<StreamId, Stream>,
    questions: HashMap<u64, Reply>,
    unasked: VecDeque<(Call, Reply)>,
    last_question: u64,
    auto: Arc<Mutex<Auto>>,
    last_sample: Instant,
    /// The meter's count at that time.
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

impl Driver {
    /// Runs the session. Operations come back through `on_finished` in the order of their lane.
    pub async fn run(
        self,
        control: Link,
        peer: &str,
        log: &Arc<TransferLog>,
        mut on_finished: impl FnMut(Lane, Vec<Finished>),
    ) -> Ended {
        let Self { source, mut inbox } = self;
        let (outgoing, totals, mut pipelines) = (Outgoing::default(), source.totals.clone(), source.pipelines.clone());
        let coordinator = RefCell::new(Coordinator {
            source,
            outgoing: &outgoing,
            on_finished: &mut on_finished,
            outbox: Outbox::default(),
            flights: Flights::default(),
            streams: HashMap::new(),
            questions: HashMap::new(),
            unasked: VecDeque::new(),
            last_question: 0,
            auto: Arc::default(),
            last_sample: Instant::now(),
            sampled_bytes: 0,
            diagnosis: Diagnosis::new(),
            halt: None,
            last_progress_line: Instant::now(),
        });
        // Planning waits until all that arrived together is handled, so that small files share frames.
        let heard = tokio::sync::Notify::new();
        let conversation = converse(control, totals.wire.clone(), &outgoing, |message| {
            heard.notify_one();
            coordinator.borrow_mut().hear(message)
        });
        let work = async {
            let (mut events, mut heartbeat) = (Vec::new(), tokio::time::interval(HEARTBEAT));
            loop {
                totals.wire.set_limit(pipelines.borrow_and_update().bandwidth_limit);
                let (next_sample, next_look) = (coordinator.borrow().next_sample(), coordinator.borrow().next_look());
                tokio::select! {
                    () = until(next_look) => coordinator.borrow_mut().look(),
                    () = until(next_sample) => coordinator.borrow_mut().sample(),
                    _ = inbox.recv_many(&mut events, 256) => events.drain(..).for_each(|event| coordinator.borrow_mut().handle(event)),
                    _ = heartbeat.tick() => coordinator.borrow_mut().tick(peer, log),
                    Ok(()) = pipelines.changed() => {}
                    () = heard.notified() => {}
                }
                if let Some(halt) = &coordinator.borrow().halt {
                    break io::Error::other(halt.cause.clone());
                }
                coordinator.borrow_mut().plan();
                totals.settled_bytes.store(coordinator.borrow().outbox.settled_bytes(), Relaxed);
            }
        };
        let error = tokio::select! {
            biased;
            error = conversation => error,
            error = work => error,
        };
        totals.streams.store(0, Relaxed);
        totals.bottleneck.lock().take();
        totals.settled_bytes.store(0, Relaxed);
        Ended { cause: error.to_string(), halt: coordinator.into_inner().halt }
    }
}

impl Coordinator<'_> {
    fn announce(&self, offer: Option<Offer>) {
        if let Some(offer) = offer {
            self.outgoing.push(&ToSink::Offer(offer));
        }
    }

    fn hear(&mut self, message: ToSource) -> io::Result<()> {
        match message {
            ToSource::Want(want) => self.outbox.want(want)?,
            ToSource::Received(frame) => self.flights.received(&mut self.outbox, frame),
            ToSource::Redo { lane, number } => {
                let suspended = self.outbox.suspend(lane, number);
                self.retry(suspended, Spoil::Changed);
            }
            ToSource::Failed { lane, number, cause } => self.outbox.failed(lane, number, one_line(&cause)),
            ToSource::Unchanged { lane, number } => self.outbox.unchanged(lane, number),
            ToSource::Durable { lane, below } => {
                let finished = self.outbox.durable(lane, below, Instant::now())?;
                self.source.totals.settled_bytes.store(self.outbox.settled_bytes(), Relaxed);
                (self.on_finished)(lane, finished);
            }
            ToSource::Answer { id, answer } => {
                self.questions.remove(&id).map(|reply| reply.send(answer.map_err(|cause| one_line(&cause))));
            }
            ToSource::Heartbeat(report) => {
                for stream in self.flights.dark_streams(&report, Instant::now()) {
                    // In a tunnel, another stream would only queue behind this one.
                    if self.streams.get(&stream).is_some_and(|stream| !is_local(&stream.socket)) {
                        self.streams.remove(&stream);
                    }
                }
            }
            ToSource::Latency(summaries) => {
                self.diagnosis.hear(&summaries);
                *self.source.totals.sink_latency.lock() = summaries;
            }
            ToSource::Undecodable(frame) => self.flights.undecodable(frame),
            ToSource::Notice(notice) => tracing::warn!("at the destination, {}", one_line(&notice)),
            ToSource::Halted(halt) => {
                let halt = self.halt.insert(Halt { cause: one_line(&halt.cause), ..halt });
                return Err(io::Error::other(halt.cause.clone()));
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Submit(lane, submissions) => {
                let push = |Submission { op, mut file, fault, holds_lane }| {
                    file.iter_mut().for_each(|file| file.is_in_an_order &= holds_lane);
                    self.outbox.push(lane, op, file.map(Arc::new), fault)
                };
                let offers: Vec<_> = submissions.into_iter().filter_map(push).collect();
                ToSink::batch(offers).iter().for_each(|message| self.outgoing.push(message));
            }
            Event::Tell(note) => self.outgoing.push(&ToSink::Note(note)),
            Event::Ask(query, reply) => self.unasked.push_back((query, reply)),
            Event::StreamUp { id, express, socket, keep_open } => {
                self.streams.insert(id, Stream { express, socket, acked: 0, _keep_open: keep_open });
                self.count_streams();
            }
            Event::StreamDown(id) => {
                self.streams.remove(&id);
                self.flights.stream_ended(id);
                self.count_streams();
            }
            Event::Taken(frame, stream) => self.flights.taken(frame, stream),
            Event::Dropped(frame) => self.flights.dropped(frame),
            Event::Sent(stream, header) => {
                self.flights.sent(header.id, stream);
                self.source.totals.raw_bytes.fetch_add(header.raw_bytes() as u64, Relaxed);
                header
                    .shares()
                    .for_each(|(extent, wire)| self.outbox.count_sent(extent.transfer, extent.data_bytes(), wire));
            }
            Event::Spoiled(transfer, spoil) => {
                let suspended = self.outbox.suspend_transfer(transfer);
                self.retry(suspended, spoil);
            }
            Event::Halted(halt) => self.halt = Some(halt),
            Event::Reexamined { lane, number, outcome } => {
                let offer = match outcome {
                    Ok((file, action)) => self.outbox.offer(lane, number, action, file, None),
                    Err(fault) => self.outbox.offer(lane, number, Action::Missed, None, Some(fault)),
                };
                self.announce(offer);
            }
        }
    }

    fn count_streams(&self) {
        self.source.totals.streams.store(self.streams.values().filter(|stream| !stream.express).count(), Relaxed);
    }

    /// Looks at the file again, and offers it in the same place in the order.
    fn retry(&self, suspended: Option<Suspended<Arc<FileOrigin>>>, why: Spoil) {
        let Some(Suspended { lane, number, op, file, mut attempts }) = suspended else { return };
        let events = self.source.events.clone();
        drop(blocking(move || {
            let mut why = why;
            let outcome = loop {
                match why {
                    Spoil::Unreadable { cause, may_pass } => {
                        let cause = format!("cannot read {}: {cause}", op.path);
                        if may_pass && file.is_in_an_order {
                            let halt = Halt { lineage: op.lineage, ..Halt::new(lane, &op.path, cause) };
                            return drop(events.send(Event::Halted(halt)));
                        }
                        break Err(cause);
                    }
                    Spoil::Changed | Spoil::Grew if attempts >= MOST_ATTEMPTS => {
                        break Err(format!("{} changes faster than it can be sent", op.path));
                    }
                    Spoil::Changed | Spoil::Grew if attempts > 1 => {
                        std::thread::sleep(RETRY_PAUSE * (1 << (attempts - 2)))
                    }
                    Spoil::Changed | Spoil::Grew => {}
                }
                match file.again(&op.action) {
                    Ok((fresh, action)) => break Ok((fresh.map(Arc::new), action)),
                    Err(error) => (why, attempts) = (error.into(), attempts + 1),
                }
            };
            let _ = events.send(Event::Reexamined { lane, number, outcome });
        }));
    }

    /// Asks as many questions, and hands out as many frames, as the budgets allow.
    fn plan(&mut self) {
        while self.questions.len() < MOST_QUESTIONS
            && let Some((query, reply)) = self.unasked.pop_front()
        {
            self.last_question += 1;
            self.questions.insert(self.last_question, reply);
            self.outgoing.push(&ToSink::Ask { id: self.last_question, call: query });
        }
        let (pipeline, now) = (self.source.pipelines.borrow().clone(), Instant::now());
        let choice = pipeline.method.map_or_else(|| Choice::Auto(self.auto.clone()), Choice::Fixed);
        if !pipeline.streams.express {
            // PRIORITY was cleared, and its stream closed, with frames still waiting for it.
            while self.source.frames[Lane::Urgent].try_pop().is_some() {}
        }
        for (lane, most_unsent) in
            [(Lane::Urgent, MOST_UNSENT_URGENT_FRAMES), (Lane::Ordered, pipeline.most_unsent_frames())]
        {
            let express = lane == Lane::Urgent && pipeline.streams.express;
            let frames = &self.source.frames[if express { Lane::Urgent } else { Lane::Ordered }];
            let first_stop = if pipeline.has_compressors() && !express { &pipeline.workers.jobs } else { frames };
            while let Some(planned) = self.flights.next(&mut self.outbox, lane, most_unsent, now) {
                let job = Job {
                    ticket: Ticket { frame: planned.id, events: self.source.events.clone(), used: false },
                    pieces: planned.pieces,
                    choice: if planned.is_plain { Choice::Fixed(Method::STORED) } else { choice.clone() },
                    shared: pipeline.shared.clone(),
                    packed: None,
                    onward: Arc::downgrade(frames),
                    queued_at: now,
                };
                if let Err(job) = first_stop.push(job) {
                    let _ = frames.push(job);
                }
            }
        }
    }

    /// When `AUTO` next needs to know what holds the frames back.
    fn next_sample(&self) -> Option<Instant> {
        let wanted =
            self.source.pipelines.borrow().method.is_none() && self.flights.is_busy() && !self.streams.is_empty();
        wanted.then_some(self.last_sample + SAMPLE_EVERY)
    }

    fn sample(&mut self) {
        let now = Instant::now();
        let (mut worst, mut delivered, wire_bytes) = (None, 0.0, self.source.totals.wire.bytes());
        let sent = wire_bytes - std::mem::replace(&mut self.sampled_bytes, wire_bytes);
        for stream in self.streams.values_mut().filter(|stream| !stream.express) {
            let (backlog, acked) = backlog(&stream.socket);
            worst = worst.max(Some(backlog));
            delivered += acked
                .map_or(sent as f32, |acked| acked.wrapping_sub(std::mem::replace(&mut stream.acked, acked)) as f32);
        }
        let link_is_busy = worst == Some(Backlog::Link) || self.source.totals.wire.is_limiting(now);
        let fullness = self.source.frames[Lane::Ordered].waiting() as f32
            / self.source.pipelines.borrow().most_queued_frames() as f32;
        let mut auto = self.auto.lock();

        let gap = now - std::mem::replace(&mut self.last_sample, now);
        if gap > HEARTBEAT {
            return auto.resume();
        }
        auto.observe(
            link_is_busy,
            fullness,
            delivered / gap.as_secs_f32() / self.source.pipelines.borrow().compressing_cores() as f32,
        );
    }

    fn next_look(&self) -> Option<Instant> {
        (!self.outbox.is_empty() && !self.streams.is_empty()).then_some(self.diagnosis.last_look + LOOK_EVERY)
    }

    fn look(&mut self) {
        let (now, (packing, sending)) = (Instant::now(), self.flights.packing_and_sending());
        let look = Look {
            is_limited: self.source.totals.wire.is_limiting(now),
            backlog: self.streams.values().map(|stream| backlog(&stream.socket).0).max().unwrap_or(Backlog::None),
            queued: self.source.frames[Lane::Ordered].waiting(),
            sending,
            packing,
            is_compressing: packing > 0 && COMPRESSING.load(Relaxed) > 0,
            has_unreceived: self.flights.is_busy(),
            awaits_answer: self.outbox.awaits_answer(),
        };
        self.diagnosis.look(&look, now);
    }

    fn tick(&mut self, peer: &str, log: &Arc<TransferLog>) {
        *self.source.totals.bottleneck.lock() = self.diagnosis.verdict();
        self.outgoing.push(&ToSink::Heartbeat);
        *self.source.totals.method.lock() =
            Some(self.source.pipelines.borrow().method.unwrap_or_else(|| self.auto.lock().last_choice()));
        let now = Instant::now();
        if now - self.last_progress_line >= PROGRESS_EVERY {
            let long = self.outbox.in_progress(now).filter(|(_, moved, _)| moved.took >= PROGRESS_EVERY);
            let lines: Vec<_> = long
                .map(|(path, moved, left)| format!("sending to={peer} {moved} left_bytes={left} path={path}"))
                .collect();
            if !lines.is_empty() {
                let log = log.clone();
                drop(blocking(move || log.write(lines)));
                self.last_progress_line = now;
            }
        }
    }
}
