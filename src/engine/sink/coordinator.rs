//! Connects the sink's state machines to the control connection, the receivers and the pool.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc};

use super::publish::{Published, Stop, publish};
use super::sync::{Unacknowledged, sync};
use super::{Answerer, Event, Incoming, Shared, prepare::prepare};
use crate::engine::PROGRESS_EVERY;
use crate::io::blocking;
use crate::link::{HEARTBEAT, Link, Outgoing, converse};
use crate::session::{Inbox, Offered};
use crate::store::Error;
use crate::store::attributes::{Shortfall, Shortfalls};
use crate::telemetry::Moved;
use crate::telemetry::latency::{Latencies, Stage, record};
use crate::wire::control::MOST_QUESTIONS;
use crate::wire::control::{Action, Halt, Lane, Offer, ToSink, ToSource, TransferId};
use crate::wire::copy::Note;
use crate::wire::{RelPath, Violation};

const PREPARED_AT_ONCE: usize = 512;

/// A large file is synced in steps of this size while it arrives. The drive then empties its cache
/// while the link works, and little is left for the end, or to hash again on a resume.
const CHECKPOINT_BYTES: u64 = 16 << 20;
/// How long a source has to hear why the sink halted.
const FAREWELL: Duration = Duration::from_secs(2);

/// Why a session ended.
pub struct Ended {
    pub cause: io::Error,
    pub halt: Option<Halt>,
}

/// The half of a [`Sink`](super::Sink) that does the work.
pub struct Driver {
    pub(super) shared: Arc<Shared>,
    pub(super) inbox: mpsc::UnboundedReceiver<Event>,
    pub(super) window: usize,
    pub(super) answerer: Answerer,
}

struct LaneState {
    inbox: Inbox,
    preparing: bool,
    /// The batch being published.
    batch: Vec<Arc<Incoming>>,
    unacknowledged: Unacknowledged,
    syncing: bool,
}

struct Coordinator<'a> {
    shared: Arc<Shared>,
    answerer: Answerer,
    outgoing: &'a Outgoing,
    lanes: [LaneState; 2],
    questions: usize,
    /// Nothing new is started.
    closing: bool,
    /// Nothing is acknowledged after a sync or a commit has failed.
    broken: bool,
    halt: Option<Halt>,
    /// Each is told once.
    told_shortfalls: Shortfalls,
    last_progress_line: Instant,
    /// As last told to the source, and whether anything has happened since.
    told: (Latencies, bool),
}

impl Driver {
    /// Runs the session until it fails or `stop` resolves, and returns why it ended. Whatever was
    /// published is synced and recorded first.
    pub async fn run(self, control: Link, stop: impl Future<Output = ()>, on_note: impl Fn(Note)) -> Ended {
        let Self { shared, mut inbox, window, answerer } = self;
        let outgoing = Outgoing::default();
        let lane = |_| LaneState {
            inbox: Inbox::new(window),
            preparing: false,
            batch: Vec::new(),
            unacknowledged: Unacknowledged::default(),
            syncing: false,
        };
        let coordinator = RefCell::new(Coordinator {
            shared,
            answerer,
            outgoing: &outgoing,
            lanes: Lane::ALL.map(lane),
            questions: 0,
            closing: false,
            broken: false,
            halt: None,
            told_shortfalls: Shortfalls::new(),
            last_progress_line: Instant::now(),
            told: (Latencies::now(), false),
        });
        let heard = Notify::new();
        let conversation = converse(control, Arc::default(), &outgoing, |message| {
            heard.notify_one();
            Ok(coordinator.borrow_mut().hear(message, &on_note)?)
        });
        let work = async {
            let (mut events, mut heartbeat) = (Vec::new(), tokio::time::interval(HEARTBEAT));
            while !coordinator.borrow().is_closed() {
                tokio::select! {
                    _ = inbox.recv_many(&mut events, 256) => {}
                    _ = heartbeat.tick() => coordinator.borrow_mut().tick(),
                    () = heard.notified() => {}
                }
                // Every event is handled even after a violation, or the wind-down would wait for it.
                let outcomes: Vec<_> = events.drain(..).map(|event| coordinator.borrow_mut().handle(event)).collect();
                outcomes.into_iter().collect::<Result<(), _>>()?;
                coordinator.borrow_mut().advance();
            }
            if let Some(halt) = &coordinator.borrow().halt {
                outgoing.push(&ToSource::Halted(halt.clone()));
            }
            tokio::time::sleep(FAREWELL).await;
            Ok::<_, Violation>(())
        };
        let error = tokio::select! {
            biased;
            () = stop => io::Error::other("this node ended the session"),
            error = conversation => error,
            ended = work => ended.err().unwrap_or(Violation("the source ignored a halt")).into(),
        };

        let mut coordinator = coordinator.into_inner();
        coordinator.closing = true;
        loop {
            coordinator.advance();
            if coordinator.is_closed() {
                break;
            }
            let _ = inbox.recv().await.map(|event| coordinator.handle(event));
        }
        coordinator.release().await;
        let cause = coordinator.halt.as_ref().map_or(error, |halt| io::Error::other(halt.cause.clone()));
        Ended { cause, halt: coordinator.halt }
    }
}

impl Coordinator<'_> {
    fn is_closed(&self) -> bool {
        self.closing && self.lanes.iter().all(|lane| lane.batch.is_empty() && !lane.syncing)
    }

    fn spawn(&self, work: impl FnOnce(&Shared) -> Event + Send + 'static) {
        let shared = self.shared.clone();
        drop(blocking(move || drop(shared.events.send(work(&shared)))));
    }

    /// Closing and unlinking files can block, so the last reference goes on the pool.
    fn abandon(&self, transfer: TransferId) {
        if let Some(incoming) = self.shared.transfers.lock().remove(&transfer) {
            incoming.abandoned.store(true, Relaxed);
            drop(blocking(move || drop(incoming)));
        }
    }

    fn hear(&mut self, message: ToSink, on_note: &impl Fn(Note)) -> Result<(), Violation> {
        self.shared.messages_heard.fetch_add(1, Relaxed);
        match message {
            _ if self.closing => {}
            ToSink::Offer(offer) => self.accept(offer)?,
            ToSink::Offers { length, packed } => {
                ToSink::unbatch(length, &packed)?.into_iter().try_for_each(|offer| self.accept(offer))?
            }
            ToSink::Ask { .. } if self.questions == MOST_QUESTIONS => {
                return Err(Violation("too many questions are unanswered"));
            }
            ToSink::Ask { id, call: query } => {
                self.questions += 1;
                let answerer = self.answerer.clone();
                self.spawn(move |_| Event::Answered(id, answerer(query)));
            }
            ToSink::Heartbeat => {}
            ToSink::Note(note) => on_note(note),
        }
        Ok(())
    }

    fn accept(&mut self, offer: Offer) -> Result<(), Violation> {
        let transfer = offer.transfer;
        if transfer <= *self.shared.offered.borrow() {
            return Err(Violation("a transfer is out of sequence"));
        }
        if !self.shared.destination.allows(&offer.op.action) {
            return Err(Violation("a copy can only create files"));
        }
        if let Offered::Accepted { replaces } = self.lanes[offer.lane].inbox.offer(&offer, Instant::now())? {
            replaces.into_iter().for_each(|earlier| self.abandon(earlier));
            self.shared.transfers.lock().insert(transfer, Arc::new(Incoming::new(offer)));
        }
        self.shared.offered.send_replace(transfer);
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<(), Violation> {
        let now = Instant::now();
        self.told.1 = true;
        match event {
            Event::Wanted(wants) => {
                for (incoming, want) in wants {
                    let Offer { lane, number, transfer, .. } = incoming.offer;

                    self.lanes[lane].inbox.prepared(number, transfer, want.from..want.size, now);
                    self.outgoing.push(&ToSource::Want(want));
                }
            }
            Event::Faulted(incoming) => {
                self.lanes[incoming.offer.lane].inbox.give_up(incoming.offer.number, incoming.offer.transfer, now)
            }
            Event::PrepareDone(lane) => self.lanes[lane].preparing = false,
            Event::Written(frame, extents) => {
                for (incoming, range) in extents {
                    let Offer { lane, number, transfer, .. } = incoming.offer;
                    if incoming.fault.get().is_some() {
                        self.lanes[lane].inbox.give_up(number, transfer, now);
                    } else {
                        checkpoint(&incoming, self.lanes[lane].inbox.arrived(number, transfer, range, now)?);
                    }
                }
                self.outgoing.push(&ToSource::Received(frame));
            }
            Event::Undecodable(frame) => self.outgoing.push(&ToSource::Undecodable(frame)),
            Event::Published(lane, published) => self.published(lane, *published),
            Event::Synced(lane, result) => {
                self.lanes[lane].syncing = false;
                match result {
                    Ok(()) => self.outgoing.push(&ToSource::Durable { lane, below: self.lanes[lane].inbox.synced() }),
                    Err(error) => {
                        self.closing = true;
                        self.broken = true;
                        self.halt = Some(Halt::new(lane, &error.path, &error));
                    }
                }
            }
            Event::Answered(id, answer) => {
                self.questions -= 1;
                self.outgoing.push(&ToSource::Answer { id, answer });
            }
        }
        Ok(())
    }

    fn published(&mut self, lane: Lane, Published { count, stop, failures, mut unacknowledged }: Published) {
        for number in unacknowledged.adopted.drain(..).filter(|_| self.shared.destination.ledger().is_none()) {
            self.outgoing.push(&ToSource::Unchanged { lane, number });
        }
        self.tell_shortfalls(std::mem::take(&mut unacknowledged.shortfalls));
        let state = &mut self.lanes[lane];
        let mut batch = std::mem::take(&mut state.batch);
        state.unacknowledged.merge(unacknowledged);
        let redo = state.inbox.published(count, matches!(stop, Some(Stop::Redo)));
        for (number, error) in failures {
            self.outgoing.push(&ToSource::Failed { lane, number, cause: error.to_string() });
        }
        if let Some(number) = redo {
            self.outgoing.push(&ToSource::Redo { lane, number });
        }
        if let Some(Stop::Halt(error)) = stop {
            self.halt_at(lane, batch.get(count), &error);
        }
        batch.truncate(count + usize::from(redo.is_some()));
        let mut transfers = self.shared.transfers.lock();
        batch.iter().for_each(|done| drop(transfers.remove(&done.offer.transfer)));
        drop(blocking(move || drop(batch)));
    }

    fn tell_shortfalls(&mut self, shortfalls: BTreeMap<Shortfall, RelPath>) {
        let destination = &self.shared.destination;
        for (shortfall, path) in shortfalls.into_iter().filter(|(shortfall, _)| self.told_shortfalls.insert(*shortfall))
        {
            let notice = format!("{path}: {shortfall}; this is not repeated for other files");
            if destination.has_the_user || destination.ledger().is_some() {
                tracing::warn!("{notice}");
            }
            if !destination.has_the_user {
                self.outgoing.push(&ToSource::Notice(notice));
            }
        }
    }

    fn halt_at(&mut self, lane: Lane, halted: Option<&Arc<Incoming>>, error: &Error) {
        let mut halt = Halt::new(lane, &error.path, error);
        if let Some(halted) = halted.filter(|_| !error.path.is_root()) {
            halt.lineage = halted.offer.op.lineage;
        }
        if let Some(halted) = halted.filter(|_| error.is_out_of_space()) {
            halt.needed_bytes = halted.needed_bytes();
            self.free_space_after(halted);
        }
        self.closing = true;
        self.halt.get_or_insert(halt);
    }

    /// Files later in the order must not hold the space that an earlier one needs.
    fn free_space_after(&self, halted: &Arc<Incoming>) {
        let is_later =
            |other: &&Arc<Incoming>| other.offer.lane == halted.offer.lane && other.offer.number > halted.offer.number;
        let later: Vec<_> = self.shared.transfers.lock().values().filter(is_later).cloned().collect();
        let destination = self.shared.destination.clone();
        // The halted file stays locked meanwhile, and so keeps what it has.
        let halted = halted.clone();
        drop(blocking(move || {
            later.iter().for_each(|later| later.discard());
            destination.staging.reclaim(Duration::ZERO);
            drop(halted);
        }));
    }

    fn lookup(&self, transfers: impl IntoIterator<Item = TransferId>) -> Vec<Arc<Incoming>> {
        let known = self.shared.transfers.lock();
        transfers.into_iter().filter_map(|transfer| known.get(&transfer).cloned()).collect()
    }

    /// Gives each idle stage its next batch.
    fn advance(&mut self) {
        for lane in Lane::ALL {
            if !self.broken && self.lanes[lane].inbox.begin_sync() {
                self.lanes[lane].syncing = true;
                let batch = std::mem::take(&mut self.lanes[lane].unacknowledged);
                self.spawn(move |shared| Event::Synced(lane, sync(shared, lane, batch)));
            }
            if self.closing {
                continue;
            }
            let complete = self.lanes[lane].inbox.next_to_publish();
            if !complete.is_empty() {
                complete.iter().for_each(|(_, since)| record(Stage::PublishQueue, since.elapsed()));
                let batch = self.lookup(complete.into_iter().map(|(transfer, _)| transfer));
                self.lanes[lane].batch.clone_from(&batch);
                self.spawn(move |shared| Event::Published(lane, publish(shared, lane, &batch).into()));
            }
            if !self.lanes[lane].preparing {
                let offers = self.lanes[lane].inbox.next_to_prepare(PREPARED_AT_ONCE);
                if !offers.is_empty() {
                    self.lanes[lane].preparing = true;
                    let batch = self.lookup(offers);
                    self.spawn(move |shared| {
                        prepare(shared, batch);
                        Event::PrepareDone(lane)
                    });
                }
            }
        }
    }

    fn tick(&mut self) {
        let report = self
            .shared
            .streams
            .lock()
            .iter()
            .map(|(&id, stream)| (id, stream.received.fetch_add(stream.busy.load(Relaxed), Relaxed)))
            .collect();
        self.outgoing.push(&ToSource::Heartbeat(report));
        if self.told.1 {
            let (before, _) = std::mem::replace(&mut self.told, (Latencies::now(), false));
            let mut recent = self.told.0.since(&before).summaries();
            recent.retain(|stage, summary| stage.is_the_sinks() && summary.count > 0);
            if !recent.is_empty() {
                self.outgoing.push(&ToSource::Latency(recent));
            }
        }
        if self.last_progress_line.elapsed() < PROGRESS_EVERY {
            return;
        }
        let destination = self.shared.destination.clone();
        let describe = |incoming: &Arc<Incoming>| {
            let (size, progress) = (incoming.basis.get()?.size, incoming.progress.lock());
            let moved = Moved { took: progress.started?.elapsed(), ..progress.moved };
            let is_long = moved.took >= PROGRESS_EVERY && incoming.staged()?.is_resumable();
            is_long.then(|| {
                format!("receiving from={} size={size} {moved} path={}", destination.peer, incoming.offer.op.path)
            })
        };
        let lines: Vec<_> = self.shared.transfers.lock().values().filter_map(describe).collect();
        if !lines.is_empty() {
            self.last_progress_line = Instant::now();
            drop(blocking(move || destination.log.write(lines)));
        }
    }

    /// Lets go of everything unpublished. Partial files stay for the next session.
    async fn release(&mut self) {
        let transfers = std::mem::take(&mut *self.shared.transfers.lock());
        transfers.values().for_each(|incoming| incoming.abandoned.store(true, Relaxed));
        let unsynced = self.lanes.each_mut().map(|lane| std::mem::take(&mut lane.unacknowledged));
        let roll_back = self.shared.sync_failed.load(Relaxed);
        blocking(move || {
            unsynced.iter().filter(|_| roll_back).for_each(Unacknowledged::roll_back);
            drop(transfers);
        })
        .await;
    }
}

fn checkpoint(incoming: &Arc<Incoming>, complete_below: u64) {
    let (Action::File(offer), Some(basis)) = (&incoming.offer.op.action, incoming.basis.get()) else { return };
    let mut progress = incoming.progress.lock();
    if complete_below >= basis.size
        || complete_below.saturating_sub(progress.checkpointed) < CHECKPOINT_BYTES
        || offer.sparse
    {
        return;
    }
    // No other starts until this one is done.
    progress.checkpointed = u64::MAX;
    // Bytes that the old file has are not in the staged one.
    let (incoming, version) =
        (incoming.clone(), Some(offer.version).filter(|&version| version != 0 && basis.old.is_none()));
    drop(blocking(move || match incoming.staged().map(|staged| staged.checkpoint(version, complete_below)) {
        Some(Err(error)) if error.raw_os_error() == Some(libc::EIO) => {
            incoming.fail(Error::new("sync", &incoming.offer.op.path, error));
            incoming.discard();
        }
        _ => incoming.progress.lock().checkpointed = complete_below,
    }));
}
