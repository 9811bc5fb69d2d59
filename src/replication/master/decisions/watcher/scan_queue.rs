//! The scans that are under way, which take turns. This module touches nothing.

use std::collections::VecDeque;

use super::scan::Scan;
use crate::wire::RelPath;

/// A scan of up to about this many paths keeps its place in the order, ahead of later events. A larger one
/// goes on in the background, so that live changes do not wait for it.
pub const PATHS_SCANNED_IN_ORDER: usize = 30_000;

#[derive(Clone, Copy, PartialEq)]
pub enum ScanPurpose {
    Startup,
    Routine,
    /// Events were lost, or brought a directory that was too large to scan at once. `taken` events had been taken.
    Events {
        taken: u64,
    },
    /// A command or a feeder asked, under this number.
    Request(u64),
}

pub struct QueuedScan {
    pub purpose: ScanPurpose,
    pub scan: Scan,
}

impl QueuedScan {
    /// Whether the scan stands in for events that were never heard.
    fn is_catching_up(&self) -> bool {
        matches!(self.purpose, ScanPurpose::Startup | ScanPurpose::Events { .. })
    }
}

#[derive(Default)]
pub struct ScanQueue {
    queue: VecDeque<QueuedScan>,
    last_id: u64,
}

impl ScanQueue {
    /// Makes a scan without queueing it.
    pub fn new_scan(&mut self, top: RelPath) -> Scan {
        self.last_id += 1;
        Scan::new(self.last_id, top)
    }

    pub fn push(&mut self, purpose: ScanPurpose, scan: Scan) {
        self.queue.push_back(QueuedScan { purpose, scan });
    }

    pub fn push_new(&mut self, purpose: ScanPurpose, top: RelPath) {
        let scan = self.new_scan(top);
        self.push(purpose, scan);
    }

    /// Takes the scan whose turn it is. Returns `None` if there is none, or if it passes its turn.
    pub fn take_turn(&mut self) -> Option<QueuedScan> {
        let next = self.queue.pop_front()?;
        let is_new_full_scan = next.scan.top.is_root() && !next.scan.has_started();
        // A second scan of everything would only halve the speed of the first.
        if is_new_full_scan && next.purpose != ScanPurpose::Startup && self.has_started_full_scan() {
            self.queue.push_back(next);
            return None;
        }
        Some(next)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    fn full_scans(&self) -> impl Iterator<Item = &QueuedScan> {
        self.queue.iter().filter(|queued| queued.scan.top.is_root())
    }

    pub fn has_full_scan(&self) -> bool {
        self.full_scans().next().is_some()
    }

    fn has_started_full_scan(&self) -> bool {
        self.full_scans().any(|queued| queued.scan.has_started())
    }

    pub fn has_unstarted_full_scan(&self) -> bool {
        self.full_scans().any(|queued| !queued.scan.has_started())
    }

    /// Whether a scan of everything is making up for a start or for lost events.
    pub fn is_catching_up(&self) -> bool {
        self.full_scans().any(QueuedScan::is_catching_up)
    }

    /// Whether a scan of everything is still finding changes that came before the queued events.
    pub fn must_precede_events(&self) -> bool {
        let is_any_running = self.has_started_full_scan();
        self.full_scans().any(|queued| {
            let is_waiting = is_any_running && !queued.scan.has_started();
            queued.is_catching_up() && queued.scan.spent_paths < PATHS_SCANNED_IN_ORDER && !is_waiting
        })
    }

    pub fn has_scan_for(&self, purpose: ScanPurpose) -> bool {
        self.queue.iter().any(|queued| queued.purpose == purpose)
    }

    /// Whether one of the first `heard` events led to a scan that is unfinished and overlaps `tops`.
    pub fn has_scan_from_events(&self, heard: u64, tops: &[RelPath]) -> bool {
        self.queue.iter().any(|QueuedScan { purpose, scan }| {
            matches!(*purpose, ScanPurpose::Events { taken } if taken <= heard)
                && tops.iter().any(|top| top.is_within(&scan.top) || scan.top.is_within(top))
        })
    }
}
