//! Plugs a tree and its rules into the engine's [`Target`] port, and publishes each batch in order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::assemble::{Assembly, assemble_and_sync};
use super::batch::{LogEntry, Unacknowledged, write_log};
use super::destination::Destination;
use super::publisher::{Applied, Publisher};
use super::state::{FileAttempt, FileState};
use super::{ahead, prepare, write};
use crate::engine::target::{PassedOver, Published, ReceivedFrame, Stop, Target, Wants};
use crate::store::attributes::{Shortfall, Shortfalls};
use crate::store::{Error, Result, Unsynced, Walk};
use crate::telemetry::TransferFigures;
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::{Action, Halt, Lane, Needless, Offer, Op};
use crate::wire::delta::Wish;
use crate::wire::{RelPath, Violation};

/// An operation whose turn has come.
pub struct Ready<'a> {
    pub incoming: &'a FileAttempt,
    /// How a whole file meets what is at its path. `None` for other operations.
    pub assembly: Result<Option<Assembly>>,
}

/// How operations change a tree, and what is recorded of that.
pub trait TreeRules: Send + Sync + 'static {
    /// What the rules note of published operations, until those are durable.
    type Notes: Default + Send;

    /// Held while a batch is published.
    type BatchGuard<'a>;

    /// The mode of a directory that is made only because something is put in it.
    const IMPLIED_DIR_MODE: u32;

    /// Refuses an action that these rules never take.
    fn check(&self, action: &Action) -> std::result::Result<(), Violation>;

    /// Whether later operations must wait behind this fault. If not, the operation is passed over.
    fn halts_on(&self, error: &Error) -> bool;

    /// Called before a batch changes anything. `None` skips the batch.
    fn begin_batch(
        &self,
        lane: Lane,
        batch: &[Ready<'_>],
        notes: &mut Self::Notes,
    ) -> Result<Option<Self::BatchGuard<'_>>>;

    fn apply(
        &self,
        publisher: &mut Publisher<'_>,
        notes: &mut Self::Notes,
        incoming: &FileAttempt,
        assembly: Option<Assembly>,
    ) -> Result<Applied>;

    /// Hears of each operation that is done with, and of its fault if it was passed over.
    fn conclude(
        &self,
        _publisher: &mut Publisher<'_>,
        _notes: &mut Self::Notes,
        _offer: &Offer,
        _fault: Option<&Error>,
    ) -> Result<()> {
        Ok(())
    }

    /// Tells this host's user of something that fell short, or returns true to have the source's user told.
    fn warn(&self, notice: &str) -> bool;

    fn merge(earlier: &mut Self::Notes, later: Self::Notes);

    /// Makes published operations durable.
    fn sync(&self, destination: &Destination, lane: Lane, files: Unsynced, notes: Self::Notes) -> Result<()>;

    /// Hears of published operations that will never be synced.
    fn abandon(&self, _notes: Self::Notes) {}
}

/// One session's destination, under one set of rules.
pub struct TreeTarget<R> {
    destination: Arc<Destination>,
    rules: Arc<R>,
    /// For each lane, the latest operation that was offered again because a name was missing.
    last_retried: Mutex<[Option<u64>; 2]>,
    told_shortfalls: Mutex<Shortfalls>,
}

fn halt_at(incoming: &FileAttempt, error: &Error) -> Stop {
    let mut halt = Halt::new(incoming.offer.lane, &error.path, error);
    if !error.path.is_root() {
        halt.lineage = incoming.offer.op.lineage;
    }
    if error.is_out_of_space() {
        halt.needed_bytes = incoming.needed_bytes();
    }
    Stop::Halt { halt, lacks_space: error.is_out_of_space() }
}

impl<R: TreeRules> TreeTarget<R> {
    pub fn new(destination: Arc<Destination>, rules: Arc<R>) -> Self {
        Self { destination, rules, last_retried: Mutex::default(), told_shortfalls: Mutex::default() }
    }

    /// An error stops the whole batch before its first operation.
    fn publish_batch(&self, lane: Lane, batch: &[Arc<FileAttempt>]) -> Result<Published<Unacknowledged<R::Notes>>> {
        self.destination.check_in_place()?;
        let assemblies = assemble_and_sync(&self.destination, batch)?;
        let ready: Vec<_> =
            batch.iter().zip(assemblies).map(|(incoming, assembly)| Ready { incoming, assembly }).collect();
        let mut published = Published::<Unacknowledged<R::Notes>>::default();
        let Some(_held) = self.rules.begin_batch(lane, &ready, &mut published.unsynced.notes)? else {
            return Ok(published);
        };
        let mut publisher = Publisher::new(&self.destination, R::IMPLIED_DIR_MODE);
        for operation in ready {
            published.stop = self.publish_one(&mut publisher, operation, &mut published).err();
            if published.stop.is_some() {
                break;
            }
            published.count += 1;
        }
        published.notices = self.tell_shortfalls(publisher.shortfalls);
        published.unsynced.log_entries = publisher.log_entries;
        published.made_dirs = std::mem::take(&mut publisher.editor.made_dirs);
        published.unsynced.unsynced = publisher.editor.finish();
        Ok(published)
    }

    fn publish_one(
        &self,
        publisher: &mut Publisher<'_>,
        Ready { incoming, assembly }: Ready<'_>,
        published: &mut Published<Unacknowledged<R::Notes>>,
    ) -> std::result::Result<(), Stop> {
        let notes = &mut published.unsynced.notes;
        let number = incoming.offer.number;
        let op = &incoming.offer.op;
        if let Action::Ahead(bytes) = &op.action {
            ahead::conclude(&self.destination, incoming, bytes);
            return Ok(());
        }
        let carries_bytes = incoming.basis().is_some() || incoming.bounds().is_some();
        let applied = assembly.and_then(|assembly| self.rules.apply(publisher, notes, incoming, assembly));
        if applied.is_err() || !carries_bytes {
            publisher.forget_dirs();
        }
        let fault = match applied {
            Ok(Applied::Redo) => return Err(Stop::Redo),
            Ok(Applied::Declined) => {
                published.unchanged.push((number, Needless::Declined));
                None
            }
            Ok(applied) => {
                publisher.log_entries.extend(LogEntry::of(incoming));
                published.unchanged.extend((applied == Applied::Unchanged).then_some((number, Needless::Same)));
                None
            }
            Err(error) if self.rules.halts_on(&error) => return Err(halt_at(incoming, &error)),
            Err(error) if error.is_missing() && self.earns_second_try(incoming) => return Err(Stop::Redo),
            Err(error) if error.is_missing() && carries_bytes => Some(Error::new(
                "create",
                &op.path,
                std::io::Error::other("the destination's file system does not take that name"),
            )),
            Err(error) => Some(error),
        };
        published.failures.extend(fault.as_ref().map(|fault| PassedOver { number, cause: fault.to_string() }));
        self.rules
            .conclude(publisher, notes, &incoming.offer, fault.as_ref())
            .map_err(|error| halt_at(incoming, &error))
    }

    /// A name that is missing may just have been moved by a reader. A name that is missing twice is one that
    /// the file system will not make.
    fn earns_second_try(&self, incoming: &FileAttempt) -> bool {
        let offer = &incoming.offer;
        let carries_bytes = matches!(offer.op.action, Action::File(_) | Action::Append { .. });
        carries_bytes && self.last_retried.lock()[offer.lane].replace(offer.number) != Some(offer.number)
    }

    /// Warns of each kind of shortfall once. Returns the warnings for the source's user.
    fn tell_shortfalls(&self, shortfalls: BTreeMap<Shortfall, RelPath>) -> Vec<String> {
        let mut told = self.told_shortfalls.lock();
        let untold = shortfalls.into_iter().filter(|(shortfall, _)| told.insert(*shortfall));
        let notices =
            untold.map(|(shortfall, path)| format!("{path}: {shortfall}; this is not repeated for other files"));
        notices.filter(|notice| self.rules.warn(notice)).collect()
    }
}

impl<R: TreeRules> Target for TreeTarget<R> {
    type State = FileState;
    type Unsynced = Unacknowledged<R::Notes>;

    fn check(&self, op: &Op) -> std::result::Result<(), Violation> {
        self.rules.check(&op.action)
    }

    fn is_empty(&self) -> bool {
        let mut walk = Walk::new(&self.destination.tree);
        walk.descend(RelPath::ROOT);
        walk.next().is_none()
    }

    fn prepare(&self, batch: &[Arc<FileAttempt>], wants: &mut dyn Wants<FileState>) {
        prepare::prepare(&self.destination, batch, wants);
    }

    fn outline(incoming: &Arc<FileAttempt>, wish: &Wish) -> Vec<u8> {
        incoming.state.base.get().map(|base| base.outline(wish)).unwrap_or_default()
    }

    async fn write(self: &Arc<Self>, frame: ReceivedFrame<FileState>) {
        write::write(&self.destination, frame).await;
    }

    fn publish(&self, lane: Lane, batch: &[Arc<FileAttempt>]) -> Published<Self::Unsynced> {
        self.publish_batch(lane, batch).unwrap_or_else(|error| Published {
            stop: batch.first().map(|first| halt_at(first, &error.generalised())),
            ..Published::default()
        })
    }

    fn merge(earlier: &mut Self::Unsynced, later: Self::Unsynced) {
        earlier.unsynced.merge(later.unsynced);
        earlier.log_entries.extend(later.log_entries);
        R::merge(&mut earlier.notes, later.notes);
    }

    fn sync(&self, lane: Lane, batch: Self::Unsynced) -> std::result::Result<(), Halt> {
        let started = Instant::now();
        self.rules
            .sync(&self.destination, lane, batch.unsynced, batch.notes)
            .map_err(|error| Halt::new(lane, &error.path, &error))?;
        record(Stage::Sync, started.elapsed());
        write_log(&self.destination, &batch.log_entries);
        Ok(())
    }

    fn note_complete_below(&self, incoming: &Arc<FileAttempt>, offset: u64) {
        write::tell_ready(&self.destination, incoming, offset);
        write::checkpoint(incoming, offset);
    }

    fn make_room(&self, later: &[Arc<FileAttempt>]) {
        later.iter().for_each(|incoming| incoming.discard());
        self.destination.staging.reclaim(Duration::ZERO);
    }

    fn log_progress(&self, slow: &[Arc<FileAttempt>]) {
        let describe = |incoming: &Arc<FileAttempt>| {
            let size = incoming.basis()?.size;
            let inflow = incoming.inflow();
            let moved = TransferFigures { took: inflow.started?.elapsed(), ..inflow.moved };
            let line =
                format!("receiving from={} size={size} {moved} path={}", self.destination.peer, incoming.offer.op.path);
            incoming.staged()?.is_resumable().then_some(line)
        };
        self.destination.log.write(slow.iter().filter_map(describe));
    }

    fn abandon(&self, batch: Self::Unsynced) {
        self.rules.abandon(batch.notes);
    }
}
