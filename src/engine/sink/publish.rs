//! Makes a batch of complete operations visible, in order: sync the staged data, then rename.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::assemble::{Assembly, assemble};
use super::destination::Heritage;
use super::publish_bytes::Applied;
use super::publisher::Publisher;
use super::sync::Unacknowledged;
use super::{Destination, Incoming, Shared};
use crate::store::{Editor, Error, IntentRecord, Result, Unsynced};
use crate::telemetry::latency::{Stage, record};
use crate::wire::RelPath;
use crate::wire::control::{Action, Lane, Op};

/// What stopped a batch short.
pub(super) enum Stop {
    /// The next operation must be offered again.
    Redo,
    /// The next operation met a fault that may pass, and nothing may overtake it.
    Halt(Error),
}

#[derive(Default)]
pub(super) struct Published {
    pub count: usize,
    pub stop: Option<Stop>,
    /// The operations that were passed over, by number.
    pub failures: Vec<(u64, Error)>,
    pub unacknowledged: Unacknowledged,
}

/// For each operation of a batch: how its file is ready, if it is a whole file.
type Assemblies = Vec<Result<Option<Assembly>>>;

pub(super) fn publish(shared: &Shared, lane: Lane, batch: &[Arc<Incoming>]) -> Published {
    let destination = &*shared.destination;
    let halted = |error: Error| Published { stop: Some(Stop::Halt(error.generalised())), ..Published::default() };
    let assemblies = match destination.check_in_place().and_then(|()| assemble_and_sync(destination, batch)) {
        Ok(assemblies) => assemblies,
        Err(error) => return halted(error),
    };
    let _publishing = destination.ledger().map(|ledger| ledger.publishing.read());
    let mut published = Published::default();
    if shared.sync_failed.load(Relaxed) {
        return published;
    }
    // On a replica a directory is private until its own attributes arrive. In a copy none will.
    let implied_mode = if destination.ledger().is_some() { 0o700 } else { 0o777 };
    let mut publisher = Publisher {
        destination,
        lane,
        editor: Editor::new(&destination.tree, implied_mode),
        heritage: Heritage::new(destination),
        out: &mut published.unacknowledged,
        last_intent: 0,
        well_spelt: HashSet::new(),
    };
    if let Err(error) = publisher.intend(|| new_names(batch, &assemblies)) {
        return halted(error);
    }
    for (incoming, assembly) in batch.iter().zip(assemblies) {
        let op = &incoming.offer.op;
        let applied = assembly.and_then(|assembly| apply(&mut publisher, incoming, assembly));
        if applied.is_err() || incoming.bounds().is_none() {
            publisher.forget_dirs();
        }
        match applied {
            Ok(true) => {
                publisher.out.note_arrival(incoming);
                shared.note_outcome(op, None);
            }
            Ok(false) => published.stop = Some(Stop::Redo),
            Err(error) if destination.halts_on(&error) => published.stop = Some(Stop::Halt(error)),
            Err(error) if error.is_missing() && earns_second_try(shared, incoming) => published.stop = Some(Stop::Redo),
            Err(error) => {
                published.stop = publisher.note_failure(op).err().map(Stop::Halt);
                let error =
                    if error.is_missing() && incoming.bounds().is_some() { illegal_name(&op.path) } else { error };
                shared.note_outcome(op, Some(&error));
                published.failures.push((incoming.offer.number, error));
            }
        }
        if published.stop.is_some() {
            break;
        }
        publisher.out.position = publisher.out.position.max(op.position);
        publisher.out.last_intent = publisher.last_intent;
        published.count += 1;
    }
    destination.ledger().inspect(|ledger| ledger.start_writing_intents());
    let Publisher { editor, .. } = publisher;
    published.unacknowledged.unsynced = editor.finish();
    published
}

/// A name that is missing may just have been moved by a reader. Missing twice, it is one that the
/// file system will not make.
fn earns_second_try(shared: &Shared, incoming: &Incoming) -> bool {
    let offer = &incoming.offer;
    let carries_bytes = matches!(offer.op.action, Action::File(_) | Action::Append { .. });
    carries_bytes && shared.last_retried.lock()[offer.lane].replace(offer.number) != Some(offer.number)
}

fn illegal_name(path: &RelPath) -> Error {
    Error::new("create", path, std::io::Error::other("the destination's file system does not take that name"))
}

/// The files, directories and links that the batch is about to put in place.
fn new_names(batch: &[Arc<Incoming>], assemblies: &Assemblies) -> Vec<IntentRecord> {
    let intent = |(incoming, assembly): (&Arc<Incoming>, &Result<Option<Assembly>>)| {
        let Op { path, lineage, as_of, action, .. } = &incoming.offer.op;
        match (action, assembly) {
            (_, Ok(Some(Assembly::Replace(new)))) => Some(IntentRecord::place(path, *lineage, *as_of, &new.stat)),
            (Action::Dir(_), _) => Some(IntentRecord::make_dir(path, *lineage, *as_of)),
            (Action::Symlink { target, .. }, _) => Some(IntentRecord::make_link(path, *lineage, *as_of, target)),
            _ => None,
        }
    };
    batch.iter().zip(assemblies).filter_map(intent).collect()
}

fn assemble_and_sync(destination: &Destination, batch: &[Arc<Incoming>]) -> Result<Assemblies> {
    let mut unsynced = Unsynced::default();
    let mut heritage = Heritage::new(destination);
    let mut assemble_one = |incoming: &Arc<Incoming>| {
        let assembly = match (incoming.fault.get(), &incoming.offer.op.action, incoming.basis.get()) {
            (Some(fault), ..) => return Err(fault.clone()),
            (None, Action::File(offer), Some(basis)) => assemble(destination, &mut heritage, incoming, offer, *basis)?,
            _ => return Ok(None),
        };
        if let (Assembly::Replace(_), Some(staged)) = (&assembly, incoming.staged()) {
            unsynced.add_file(&incoming.offer.op.path, staged.file.clone());
        }
        Ok(Some(assembly))
    };
    let assemblies = batch.iter().map(&mut assemble_one).collect();
    if !unsynced.is_empty() {
        let started = Instant::now();
        // After a failed sync the page cache shows bytes that the disk lacks, so none may be resumed.
        unsynced.sync().inspect_err(|_| batch.iter().for_each(|incoming| incoming.discard()))?;
        record(Stage::Sync, started.elapsed());
    }
    Ok(assemblies)
}

fn apply(publisher: &mut Publisher<'_>, incoming: &Incoming, assembly: Option<Assembly>) -> Applied {
    let op = &incoming.offer.op;
    let destination = publisher.destination;
    if let Err(error) = destination.policy.check_unprotected(&op.path) {
        // A copy may put files into a master's directory, whose attributes stay the master's.
        let is_there = matches!(op.action, Action::Dir(_)) && destination.tree.dir(&op.path).is_ok();
        return if is_there { Ok(true) } else { Err(error) };
    }
    match (&op.action, assembly) {
        (Action::File(offer), Some(assembly)) => publisher.file(incoming, offer, assembly),
        (Action::File(_), None) => Ok(false),
        (Action::Append { attributes, from, size, guard, .. }, _) => {
            publisher.append(incoming, attributes, *from..*size, *guard)
        }
        _ => publisher.apply_to_names(op).map(|()| true),
    }
}
