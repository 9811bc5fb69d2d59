//! What a published batch leaves to be synced, and then logged.

use std::time::Instant;

use super::destination::Destination;
use super::state::FileAttempt;
use crate::store::Unsynced;
use crate::telemetry::TransferFigures;
use crate::wire::RelPath;
use crate::wire::control::Action;

/// A line for the transfer log, which is written once the file is durable.
pub(super) struct LogEntry {
    verb: &'static str,
    path: RelPath,
    size_bytes: u64,
    moved: TransferFigures,
    started: Instant,
}

impl LogEntry {
    /// `None` for an operation that carried nothing worth a line.
    pub fn of(incoming: &FileAttempt) -> Option<Self> {
        let range = incoming.bounds()?;
        let op = &incoming.offer.op;
        let verb = match op.action {
            Action::File(ref offer) if offer.link.is_some() => "linked",
            Action::File(_) => "received",
            _ if range.is_empty() => return None,
            _ => "appended",
        };
        let inflow = incoming.inflow();
        let started = inflow.started.unwrap_or_else(Instant::now);
        Some(Self { verb, path: op.path.clone(), size_bytes: range.end, moved: inflow.moved, started })
    }

    pub fn kept(place: RelPath, size_bytes: u64) -> Self {
        Self { verb: "kept", path: place, size_bytes, moved: TransferFigures::default(), started: Instant::now() }
    }
}

/// All that is visible and not yet durable in one lane. `N` is what the rules have noted of it.
#[derive(Default)]
pub struct Unacknowledged<N> {
    pub(super) unsynced: Unsynced,
    pub(super) log_entries: Vec<LogEntry>,
    pub(super) notes: N,
}

pub(super) fn write_log(destination: &Destination, log_entries: &[LogEntry]) {
    destination.log.write(log_entries.iter().map(|LogEntry { verb, path, size_bytes, moved, started }| {
        let moved = TransferFigures { took: started.elapsed(), ..*moved };
        format!("{verb} from={} size={size_bytes} {moved} path={path}", destination.peer)
    }));
}
