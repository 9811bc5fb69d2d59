//! Connects the sink's state machines to the control connection, the receivers and the target.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, mpsc};

use super::handle::Sink;
use super::shared::{SinkEvent, SinkState, WantBundle};
use super::steward::{Outcomes, Steward};
use crate::delta::outline_bytes;
use crate::engine::limits::PROGRESS_EVERY;
use crate::engine::placement::Receivers;
use crate::engine::target::{Attempt, Incoming, PassedOver, Published, Stop, Target, Wants};
use crate::io::blocking;
use crate::link::{HEARTBEAT, Link, Outgoing, converse};
use crate::session::{Inbox, Offered};
use crate::telemetry::latency::{Latencies, Stage, record};
use crate::wire::control::{
    BRIEF_PER_PLACE, Ended, FrameId, Halt, Lane, MOST_OUTSTANDING, MOST_QUESTIONS, Offer, ToSink, ToSource, TransferId,
};
use crate::wire::delta::{MOST_OUTLINE_BYTES, MOST_WISH_LISTS, MOST_WISHED_BYTES, Wish};
use crate::wire::hello::MAX_STREAMS;
use crate::wire::request::{Answer, Call};
use crate::wire::{RelPath, Violation, decode};

const PREPARED_AT_ONCE: usize = 2048;
const EVENTS_AT_ONCE: usize = 256;
/// On a fast link, the frames of a large file are acknowledged together, because each message wakes both main threads.
const FRAMES_PER_RECEIPT: usize = 8;
const RECEIPT_GAP: Duration = Duration::from_millis(8);
/// How long a source has to hear why the sink halted.
const FAREWELL: Duration = Duration::from_secs(2);

/// The half of a [`Sink`] that does the work.
pub struct SinkDriver<T: Target> {
    state: Arc<SinkState<T>>,
    inbox: mpsc::UnboundedReceiver<SinkEvent<T>>,
    window: usize,
    /// Brief appends may be outstanding beyond the window, because they hold no file until they are published.
    pub takes_brief_appends: bool,
    pub steward: Option<Rc<dyn Steward>>,
}

impl Sink {
    /// `window` is how many operations a lane may have outstanding.
    pub fn new<T: Target>(target: Arc<T>, window: usize, receivers: Arc<Receivers>) -> (Self, SinkDriver<T>) {
        let (events, inbox) = mpsc::unbounded_channel();
        let state = Arc::new(SinkState::new(target, events, receivers.clone()));
        (
            Self { state: state.clone(), receivers },
            SinkDriver { state, inbox, window, takes_brief_appends: false, steward: None },
        )
    }
}

struct SinkLane<T: Target> {
    inbox: Inbox,
    is_preparing: bool,
    /// The batch being published.
    batch: Vec<Attempt<T>>,
    unsynced: T::Unsynced,
    is_syncing: bool,
}

struct SinkCoordinator<'a, T: Target> {
    state: Arc<SinkState<T>>,
    outgoing: &'a Outgoing,
    lanes: [SinkLane<T>; 2],
    /// Requests that have arrived, by id, and are not being answered yet.
    new_questions: Vec<(u64, Call)>,
    unanswered_count: usize,
    unanswered_wish_lists: usize,
    /// Frames that are written, and that the source will hear of with the next.
    untold_frames: Vec<FrameId>,
    told_frames_at: Instant,
    /// Nothing new is started.
    is_closing: bool,
    /// Nothing is acknowledged after a sync has failed.
    has_sync_failed: bool,
    halt: Option<Halt>,
    last_progress_line: Instant,
    /// The latencies as the source last heard them.
    told_latencies: Latencies,
    has_worked_since_told: bool,
    steward: Option<Rc<dyn Steward>>,
    outcomes: Outcomes,
}

impl<T: Target> SinkDriver<T> {
    /// Runs the session until it fails or `stop` resolves, and returns why it ended. Whatever was
    /// published is synced first.
    ///
    /// `answer` serves the source's requests, several at once. `on_note` hears what the source tells.
    pub async fn run<N: DeserializeOwned>(
        self,
        control: Link,
        stop: impl Future<Output = ()>,
        answer: impl AsyncFn(Call) -> anyhow::Result<Answer>,
        on_note: impl Fn(N),
    ) -> Ended {
        let Self { state, mut inbox, window, takes_brief_appends, steward } = self;
        let most_outstanding =
            if takes_brief_appends { (window * BRIEF_PER_PLACE).min(MOST_OUTSTANDING) } else { window };
        let inboxes = Lane::ALL.map(|_| Inbox::new(most_outstanding).with_most_unsynced(window));
        let outgoing = Outgoing::default();
        let coordinator = RefCell::new(SinkCoordinator::new(state, &outgoing, inboxes, steward));
        coordinator.borrow().start(|state| SinkEvent::Surveyed { is_empty: state.target.is_empty() });
        let heard = Notify::new();
        let conversation = converse(control, Arc::default(), &outgoing, |message| {
            heard.notify_one();
            Ok(coordinator.borrow_mut().hear(message, &on_note)?)
        });
        let error = tokio::select! {
            biased;
            () = stop => io::Error::other("this node ended the session"),
            error = conversation => error,
            error = work(&coordinator, &mut inbox, &heard, answer) => error,
        };

        let mut coordinator = coordinator.into_inner();
        coordinator.wind_down(&mut inbox).await;
        let cause = coordinator.halt.as_ref().map_or_else(|| error.to_string(), |halt| halt.cause.clone());
        Ended { cause, halt: coordinator.halt }
    }
}

/// Handles events until the session is complete or the source breaks the protocol. After a halt, the source should hang up.
async fn work<T: Target>(
    coordinator: &RefCell<SinkCoordinator<'_, T>>,
    inbox: &mut mpsc::UnboundedReceiver<SinkEvent<T>>,
    heard: &Notify,
    answer: impl AsyncFn(Call) -> anyhow::Result<Answer>,
) -> io::Error {
    let answer_one =
        async |id, call| ToSource::Answer { id, answer: answer(call).await.map_err(|error| format!("{error:#}")) };
    let mut answering = FuturesUnordered::new();
    let mut events = Vec::new();
    let mut heartbeat = tokio::time::interval(HEARTBEAT);
    while !coordinator.borrow().is_closed() {
        if coordinator.borrow().is_complete() {
            let outgoing = coordinator.borrow().outgoing;
            outgoing.flushed().await;
            return io::Error::other("the session is complete");
        }
        tokio::select! {
            _ = inbox.recv_many(&mut events, EVENTS_AT_ONCE) => {}
            Some(answered) = answering.next() => coordinator.borrow_mut().send_answer(&answered),
            _ = heartbeat.tick() => coordinator.borrow_mut().tick(),
            () = heard.notified() => {}
        }
        let mut coordinator = coordinator.borrow_mut();
        // Every event is handled even after a violation, or the wind-down would wait for it.
        let violations: Vec<_> = events.drain(..).filter_map(|event| coordinator.handle(event).err()).collect();
        if let Some(violation) = violations.into_iter().next() {
            return violation.into();
        }
        answering.extend(coordinator.new_questions.drain(..).map(|(id, call)| answer_one(id, call)));
        coordinator.advance();
    }
    coordinator.borrow().tell_halt();
    tokio::time::sleep(FAREWELL).await;
    Violation("the source ignored a halt").into()
}

impl<'a, T: Target> SinkCoordinator<'a, T> {
    fn new(
        state: Arc<SinkState<T>>,
        outgoing: &'a Outgoing,
        inboxes: [Inbox; 2],
        steward: Option<Rc<dyn Steward>>,
    ) -> Self {
        let lane = |inbox| SinkLane {
            inbox,
            is_preparing: false,
            batch: Vec::new(),
            unsynced: Default::default(),
            is_syncing: false,
        };
        Self {
            state,
            outgoing,
            lanes: inboxes.map(lane),
            new_questions: Vec::new(),
            unanswered_count: 0,
            unanswered_wish_lists: 0,
            untold_frames: Vec::new(),
            told_frames_at: Instant::now(),
            is_closing: false,
            has_sync_failed: false,
            halt: None,
            last_progress_line: Instant::now(),
            told_latencies: Latencies::now(),
            has_worked_since_told: false,
            steward,
            outcomes: Outcomes::default(),
        }
    }

    fn is_complete(&self) -> bool {
        self.steward.as_ref().is_some_and(|steward| steward.is_complete(self.outcomes))
    }

    fn is_closed(&self) -> bool {
        self.is_closing && self.lanes.iter().all(|lane| lane.batch.is_empty() && !lane.is_syncing)
    }

    /// Runs one of the target's steps on a blocking thread, and reports its end.
    fn start(&self, step: impl FnOnce(&SinkState<T>) -> SinkEvent<T> + Send + 'static) {
        let state = self.state.clone();
        drop(blocking(move || state.report(step(&state))));
    }

    fn hear<N: DeserializeOwned>(&mut self, message: ToSink, on_note: impl Fn(N)) -> Result<(), Violation> {
        self.state.messages_heard.fetch_add(1, Relaxed);
        match message {
            _ if self.is_closing => {}
            ToSink::Offer(offer) => self.accept(offer)?,
            ToSink::Offers { length, packed } => {
                for offer in ToSink::unbatch(length, &packed)? {
                    self.accept(offer)?;
                }
            }
            ToSink::Ask { .. } if self.unanswered_count == MOST_QUESTIONS => {
                return Err(Violation("too many questions are unanswered"));
            }
            ToSink::Ask { id, call } => {
                self.unanswered_count += 1;
                self.new_questions.push((id, call));
            }
            ToSink::Wishes { id, wishes } => self.start_outlining(id, wishes)?,
            ToSink::Heartbeat => {}
            ToSink::Streams(count) => _ = self.state.wanted_streams.send_replace(Some(count.clamp(1, MAX_STREAMS))),
            ToSink::Note(note) => on_note(decode(&note)?),
        }
        Ok(())
    }

    fn start_outlining(&mut self, id: u64, wishes: Vec<Wish>) -> Result<(), Violation> {
        let is_modest = wishes.iter().all(Wish::is_sound)
            && wishes.iter().map(Wish::read_bytes).sum::<u64>() <= MOST_WISHED_BYTES
            && wishes.iter().map(outline_bytes).sum::<u64>() <= MOST_OUTLINE_BYTES;
        if !is_modest || self.unanswered_wish_lists == MOST_WISH_LISTS {
            return Err(Violation("the source wishes for too much"));
        }
        self.unanswered_wish_lists += 1;
        self.start(move |state| {
            let outline = |wish: &Wish| {
                let incoming = state.transfers.lock().get(&wish.transfer).cloned();
                incoming.map(|incoming| T::outline(&incoming, wish)).unwrap_or_default()
            };
            SinkEvent::Outlined(id, wishes.iter().map(outline).collect())
        });
        Ok(())
    }

    fn send_answer(&mut self, answer: &ToSource) {
        self.unanswered_count -= 1;
        self.outgoing.push(answer);
    }

    fn accept(&mut self, mut offer: Offer) -> Result<(), Violation> {
        let transfer = offer.transfer;
        if transfer <= *self.state.offered.borrow() {
            return Err(Violation("a transfer is out of sequence"));
        }
        if let Some(steward) = &self.steward {
            steward.place(&mut offer.op);
        }
        self.state.target.check(&offer.op)?;
        if let Offered::Accepted { replaces } = self.lanes[offer.lane].inbox.offer(&offer, Instant::now())? {
            let mut transfers = self.state.transfers.lock();
            if let Some(earlier) = replaces.and_then(|earlier| transfers.remove(&earlier)) {
                earlier.abandon();
                drop_elsewhere(earlier);
            }
            transfers.insert(transfer, Arc::new(Incoming::new(offer, Default::default())));
        }
        self.state.offered.send_replace(transfer);
        Ok(())
    }

    fn handle(&mut self, event: SinkEvent<T>) -> Result<(), Violation> {
        let now = Instant::now();
        self.has_worked_since_told = true;
        match event {
            SinkEvent::Wanted(wants) => {
                for (incoming, want) in wants {
                    let Offer { lane, number, transfer, .. } = incoming.offer;
                    self.lanes[lane].inbox.prepared(number, transfer, want.from..want.size, now);
                    self.outgoing.push(&ToSource::Want(want));
                }
            }
            SinkEvent::Faulted(incoming) => {
                let Offer { lane, number, transfer, .. } = incoming.offer;
                self.lanes[lane].inbox.give_up(number, transfer, now);
            }
            SinkEvent::PrepareDone(lane) => self.lanes[lane].is_preparing = false,
            SinkEvent::Surveyed { is_empty: true } => self.outgoing.push(&ToSource::Fresh(RelPath::ROOT)),
            SinkEvent::Surveyed { is_empty: false } => {}
            SinkEvent::Written(frame, extents) => {
                let mut has_more = true;
                for (incoming, range) in extents {
                    has_more &= self.note_written(&incoming, range, now)?;
                }
                self.untold_frames.push(frame);
                if !has_more
                    || self.untold_frames.len() == FRAMES_PER_RECEIPT
                    || now >= self.told_frames_at + RECEIPT_GAP
                {
                    self.tell_received(now);
                }
            }
            SinkEvent::Undecodable(frame) => self.outgoing.push(&ToSource::Undecodable(frame)),
            SinkEvent::Outlined(id, outlines) => {
                self.unanswered_wish_lists -= 1;
                self.outgoing.push(&ToSource::Outlines { id, outlines });
            }
            SinkEvent::Published(lane, published) => self.note_published(lane, *published),
            SinkEvent::Synced(lane, outcome) => self.note_synced(lane, outcome),
        }
        Ok(())
    }

    fn tell_received(&mut self, now: Instant) {
        self.told_frames_at = now;
        for frame in self.untold_frames.drain(..) {
            self.outgoing.push(&ToSource::Received(frame));
        }
    }

    /// Returns whether more of the operation's bytes are still to come.
    fn note_written(&mut self, incoming: &Attempt<T>, range: Range<u64>, now: Instant) -> Result<bool, Violation> {
        let Offer { lane, number, transfer, .. } = incoming.offer;
        let inbox = &mut self.lanes[lane].inbox;
        if incoming.fault().is_some() {
            inbox.give_up(number, transfer, now);
            return Ok(false);
        }
        let complete_below = inbox.arrived(number, transfer, range, now)?;
        self.state.target.note_complete_below(incoming, complete_below);
        Ok((1..u64::MAX).contains(&complete_below))
    }

    fn note_published(&mut self, lane: Lane, published: Published<T::Unsynced>) {
        let Published { count, stop, failures, unchanged, notices, made_dirs, unsynced } = published;
        self.outcomes.unchanged += unchanged.len() as u64;
        self.outcomes.failed += failures.len() as u64;
        for (number, why) in unchanged {
            self.outgoing.push(&ToSource::Unchanged { lane, number, why });
        }
        for dir in made_dirs {
            self.outgoing.push(&ToSource::Fresh(dir));
        }
        for notice in notices {
            self.outgoing.push(&ToSource::Notice(notice));
        }
        for PassedOver { number, cause } in failures {
            self.outgoing.push(&ToSource::Failed { lane, number, cause });
        }
        T::merge(&mut self.lanes[lane].unsynced, unsynced);
        let mut batch = std::mem::take(&mut self.lanes[lane].batch);
        self.lanes[lane].inbox.published(count);
        let mut done_count = count;
        match stop {
            None => {}
            Some(Stop::Redo) => {
                if let Some(number) = self.lanes[lane].inbox.await_new_offer() {
                    self.outgoing.push(&ToSource::Redo { lane, number });
                    done_count += 1;
                }
            }
            Some(Stop::Halt { halt, lacks_space }) => {
                if lacks_space && let Some(halted) = batch.get(count) {
                    self.make_room_for(halted);
                }
                self.is_closing = true;
                self.halt.get_or_insert(halt);
            }
        }
        batch.truncate(done_count);
        let mut transfers = self.state.transfers.lock();
        for done in &batch {
            transfers.remove(&done.offer.transfer);
        }
        drop_elsewhere(batch);
    }

    fn note_synced(&mut self, lane: Lane, outcome: Result<(), Halt>) {
        self.lanes[lane].is_syncing = false;
        match outcome {
            Ok(()) => {
                let below = self.lanes[lane].inbox.synced();
                if lane == Lane::Ordered {
                    self.outcomes.durable = below;
                }
                self.outgoing.push(&ToSource::Durable { lane, below });
            }
            Err(halt) => {
                self.is_closing = true;
                self.has_sync_failed = true;
                self.halt = Some(halt);
            }
        }
    }

    /// Operations later in the order must not hold the space that an earlier one needs.
    fn make_room_for(&self, halted: &Attempt<T>) {
        let is_later =
            |other: &&Attempt<T>| other.offer.lane == halted.offer.lane && other.offer.number > halted.offer.number;
        let later: Vec<_> = self.state.transfers.lock().values().filter(is_later).cloned().collect();
        let target = self.state.target.clone();
        let halted = halted.clone();
        drop(blocking(move || {
            target.make_room(&later);
            // The halted attempt lived until now, so the target took it to be in use and left its bytes alone.
            drop(halted);
        }));
    }

    fn look_up(&self, transfers: impl IntoIterator<Item = TransferId>) -> Vec<Attempt<T>> {
        let known = self.state.transfers.lock();
        transfers.into_iter().filter_map(|transfer| known.get(&transfer).cloned()).collect()
    }

    /// Gives each idle step its next batch.
    fn advance(&mut self) {
        for lane in Lane::ALL {
            if !self.has_sync_failed {
                self.start_sync(lane);
            }
            if !self.is_closing {
                self.start_publishing(lane);
                self.start_preparing(lane);
            }
        }
    }

    fn start_sync(&mut self, lane: Lane) {
        if self.lanes[lane].inbox.begin_sync() {
            self.lanes[lane].is_syncing = true;
            let unsynced = std::mem::take(&mut self.lanes[lane].unsynced);
            self.start(move |state| SinkEvent::Synced(lane, state.target.sync(lane, unsynced)));
        }
    }

    fn start_publishing(&mut self, lane: Lane) {
        let complete = self.lanes[lane].inbox.next_to_publish();
        if complete.is_empty() {
            return;
        }
        for (_, waiting_since) in &complete {
            record(Stage::PublishQueue, waiting_since.elapsed());
        }
        let batch = self.look_up(complete.into_iter().map(|(transfer, _)| transfer));
        self.lanes[lane].batch.clone_from(&batch);
        self.start(move |state| SinkEvent::Published(lane, state.target.publish(lane, &batch).into()));
    }

    fn start_preparing(&mut self, lane: Lane) {
        if self.lanes[lane].is_preparing {
            return;
        }
        let offers = self.lanes[lane].inbox.next_to_prepare(PREPARED_AT_ONCE);
        if offers.is_empty() {
            return;
        }
        self.lanes[lane].is_preparing = true;
        let batch = self.look_up(offers);
        self.start(move |state| {
            let mut bundle = WantBundle { state, wants: Vec::new() };
            state.target.prepare(&batch, &mut bundle);
            bundle.flush();
            SinkEvent::PrepareDone(lane)
        });
    }

    fn tick(&mut self) {
        self.tell_received(Instant::now());
        let mut delivered = Vec::new();
        for (&id, stream) in self.state.streams.lock().iter() {
            // A stream whose frames wait for the target must not look dark, so its figure keeps changing.
            let busy_frames = stream.busy_frames.load(Relaxed);
            let busy_ticks = stream.busy_ticks.fetch_add(busy_frames, Relaxed);
            delivered.push((id, stream.received_bytes.load(Relaxed) + busy_ticks));
        }
        self.outgoing.push(&ToSource::Heartbeat(delivered));
        if std::mem::take(&mut self.has_worked_since_told) {
            self.tell_latencies();
        }
        if self.last_progress_line.elapsed() >= PROGRESS_EVERY {
            self.log_progress();
        }
    }

    fn tell_latencies(&mut self) {
        let before = std::mem::replace(&mut self.told_latencies, Latencies::now());
        let mut recent = self.told_latencies.since(&before).summaries();
        recent.retain(|stage, summary| stage.is_on_sink() && summary.count > 0);
        if !recent.is_empty() {
            self.outgoing.push(&ToSource::Latency(recent));
        }
    }

    fn log_progress(&mut self) {
        let is_slow = |incoming: &&Attempt<T>| {
            incoming.inflow().started.is_some_and(|started| started.elapsed() >= PROGRESS_EVERY)
        };
        let slow: Vec<_> = self.state.transfers.lock().values().filter(is_slow).cloned().collect();
        if !slow.is_empty() {
            self.last_progress_line = Instant::now();
            let target = self.state.target.clone();
            drop(blocking(move || target.log_progress(&slow)));
        }
    }

    fn tell_halt(&self) {
        if let Some(halt) = &self.halt {
            self.outgoing.push(&ToSource::Halted(halt.clone()));
        }
    }

    /// Waits for the steps that are running, syncs what they published, and lets go of the rest.
    async fn wind_down(&mut self, inbox: &mut mpsc::UnboundedReceiver<SinkEvent<T>>) {
        self.is_closing = true;
        self.advance();
        while !self.is_closed()
            && let Some(event) = inbox.recv().await
        {
            // The session is ending already, so a violation changes nothing.
            let _ = self.handle(event);
            self.advance();
        }
        let transfers = std::mem::take(&mut *self.state.transfers.lock());
        transfers.values().for_each(|incoming| incoming.abandon());
        let unsynced = self.lanes.each_mut().map(|lane| std::mem::take(&mut lane.unsynced));
        let target = self.state.target.clone();
        blocking(move || {
            unsynced.into_iter().for_each(|unsynced| target.abandon(unsynced));
            drop(transfers);
        })
        .await;
    }
}

/// Dropping an attempt may close and unlink files, which must not block the coordinator.
fn drop_elsewhere(attempts: impl Send + 'static) {
    drop(blocking(move || drop(attempts)));
}
