//! The watcher's state machine: whether events or scans go next, and when a requested scan is complete.
//! This module touches only the disk and the index that it is given.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::apply::apply_events;
use super::chores::{Chore, PeerPositions, Scanned};
use super::disk::{FoundFile, WatchedDisk};
use super::events::{EventQueue, Seen};
use super::faults::Faults;
use super::recorder::{Farewell, Recorder};
use super::scan_queue::{QueuedScan, ScanPurpose, ScanQueue};
use super::upkeep::{FLUSH_EVERY, RescanPause, Upkeep};
use crate::replication::master::decisions::hold::LOOK_EVERY;
use crate::replication::master::decisions::index::{Counters, IndexNode, IndexRun, WriteIndex, journal};
use crate::replication::master::decisions::{Moment, Opened, Rules};
use crate::store;
use crate::wire::RelPath;
use crate::wire::control::Lane;

const PATHS_SCANNED_PER_JOB: usize = 1024;
const ENTRIES_TRIMMED_PER_TURN: usize = 512;

/// The disk and an open transaction, lent to the watcher for one job.
pub struct WatcherPorts<'a> {
    pub disk: &'a mut dyn WatchedDisk,
    pub index: &'a mut dyn WriteIndex,
}

/// Work for one transaction. A turn has at most one job of each kind, in this order, so that
/// the feeders hear of events before a scan goes on.
pub enum WatcherJob {
    /// Scan the path behind which the watcher waits.
    Retry(RelPath),
    ApplyEvents,
    AdvanceScan(QueuedScan),
}

/// The kind of job that the turn considers next.
#[derive(Clone, Copy)]
enum TurnStage {
    Retry,
    Events,
    Scan,
    Over,
}

/// How long the thread may sleep before the next turn, unless a command comes.
pub struct WatcherSleep {
    pub timeout: Duration,
    /// A kernel event ends the sleep too.
    pub wakes_on_events: bool,
}

/// How far the watcher has caught up with what happened before this run.
#[derive(Clone, Copy, PartialEq)]
enum FirstScan {
    Running,
    /// The scan has ended, and is complete once `heard` events have taken effect.
    Ended {
        heard: u64,
    },
    Applied,
    Saved,
}

/// A path that could not be looked at for a reason that may pass. Nothing that happened later is journalled meanwhile.
struct HeldPath {
    path: RelPath,
    next_try: Instant,
}

/// A request waits for the events that came before it, then for its scans, and then for the events
/// that came during those, because a scan leaves a file to its queued events.
struct ScanRequest {
    id: u64,
    tops: Vec<RelPath>,
    /// The journal's last position when the scans were queued. `None` until then.
    last_before: Option<u64>,
    /// How many events must be applied before the request goes on.
    heard: u64,
}

/// The only writer of the index.
///
/// The caller works in turns. Each turn is `handle_wake`, then `handle_job` for every job that `poll_job`
/// gives, then any requests, then `handle_turn_end`, and then the sleep that `poll_sleep` allows.
/// After each transaction, and at the end of the turn, the caller does what `poll_chore` gives.
pub struct Watcher {
    run: IndexRun,
    /// The index's counters after the latest job.
    counters: Counters,
    events: EventQueue,
    scans: ScanQueue,
    faults: Faults,
    upkeep: Upkeep,
    requests: Vec<ScanRequest>,
    last_request: u64,
    first_scan: FirstScan,
    /// When the routine or first scan that ended in this turn had started.
    full_scan_started_at: Option<Instant>,
    held: Option<HeldPath>,
    stage: TurnStage,
    chores: VecDeque<Chore>,
}

impl Watcher {
    pub fn new(run: IndexRun, counters: Counters, rules: Arc<Rules>, now: Moment) -> Self {
        let mut scans = ScanQueue::default();
        scans.push_new(ScanPurpose::Startup, RelPath::ROOT);
        Self {
            run,
            counters,
            events: EventQueue::new(rules, run.start, now),
            scans,
            faults: Faults::default(),
            upkeep: Upkeep::new(now.instant),
            requests: Vec::new(),
            last_request: 0,
            first_scan: FirstScan::Running,
            full_scan_started_at: None,
            held: None,
            stage: TurnStage::Over,
            chores: VecDeque::new(),
        }
    }

    pub fn handle_rules(&mut self, rules: Arc<Rules>) {
        if rules.exclude != self.events.rules.exclude {
            self.scans.push_new(ScanPurpose::Routine, RelPath::ROOT);
        }
        self.events.rules = rules;
    }

    /// Begins a turn by reading the kernel's events.
    pub fn handle_wake(&mut self, disk: &mut dyn WatchedDisk) -> Result<()> {
        self.stage = TurnStage::Retry;
        Ok(self.events.pump(disk)?)
    }

    pub fn poll_job(&mut self, now: Moment) -> Option<WatcherJob> {
        self.events.now = now;
        loop {
            match self.stage {
                TurnStage::Retry => {
                    self.stage = TurnStage::Events;
                    if let Some(held) = self.held.take_if(|held| now.instant >= held.next_try) {
                        return Some(WatcherJob::Retry(held.path));
                    }
                }
                _ if self.held.is_some() => return None,
                TurnStage::Events => {
                    self.stage = TurnStage::Scan;
                    let is_look_due = self.open_files_due_at().is_some_and(|due| due <= now.instant);
                    if (self.events.has_due_event() || is_look_due) && !self.scans.must_precede_events() {
                        return Some(WatcherJob::ApplyEvents);
                    }
                }
                TurnStage::Scan => {
                    self.stage = TurnStage::Over;
                    return self.scans.take_turn().map(WatcherJob::AdvanceScan);
                }
                TurnStage::Over => return None,
            }
        }
    }

    pub fn handle_job(&mut self, job: WatcherJob, ports: WatcherPorts<'_>) -> Result<()> {
        match job {
            WatcherJob::Retry(path) => {
                self.record(ports, |recorder, scans| scans.new_scan(path.clone()).advance(recorder, usize::MAX))?;
                self.faults.has_changed = true;
                if self.faults.may_pass_under(&path) {
                    self.hold_at(path);
                }
            }
            WatcherJob::ApplyEvents => {
                if let Some(unavailable) = self.record(ports, apply_events)? {
                    self.hold_at(unavailable);
                }
            }
            WatcherJob::AdvanceScan(QueuedScan { purpose, mut scan }) => {
                if self.record(ports, |recorder, _| scan.advance(recorder, PATHS_SCANNED_PER_JOB))? {
                    self.note_scan_end(purpose, scan.started_at);
                } else {
                    self.scans.push(purpose, scan);
                }
            }
        }
        Ok(())
    }

    fn record<T>(
        &mut self,
        WatcherPorts { disk, index }: WatcherPorts<'_>,
        work: impl FnOnce(&mut Recorder<'_>, &mut ScanQueue) -> Result<T>,
    ) -> Result<T> {
        let before = index.counters();
        let mut recorder = Recorder {
            disk,
            index,
            events: &mut self.events,
            faults: &mut self.faults,
            chores: &mut self.chores,
            run: self.run,
            is_cold: matches!(self.first_scan, FirstScan::Running | FirstScan::Ended { .. }),
            foreseen: Default::default(),
        };
        let result = work(&mut recorder, &mut self.scans)?;
        self.counters = index.counters();
        if self.counters != before {
            self.chores.push_back(Chore::WakeFeeders);
            self.upkeep.note_unsaved_change(self.events.now.instant);
        }
        Ok(result)
    }

    /// Open files are looked at again only between events, which keeps the order.
    fn open_files_due_at(&self) -> Option<Instant> {
        self.events.open_files.due_at().filter(|_| self.events.is_empty())
    }

    fn hold_at(&mut self, path: RelPath) {
        self.held = Some(HeldPath { path, next_try: self.events.now.instant + LOOK_EVERY });
        self.faults.has_changed = true;
    }

    fn note_scan_end(&mut self, purpose: ScanPurpose, started_at: Option<Instant>) {
        let heard = self.events.heard();
        match purpose {
            ScanPurpose::Startup => {
                self.first_scan = FirstScan::Ended { heard };
                self.full_scan_started_at = started_at;
            }
            ScanPurpose::Routine => self.full_scan_started_at = started_at,
            ScanPurpose::Request(id) => {
                if let Some(request) = self.requests.iter_mut().find(|request| request.id == id) {
                    request.heard = heard;
                }
            }
            ScanPurpose::Events { .. } => {}
        }
    }

    /// Returns the number under which [`Chore::AnswerScan`] will say that the journal has every change
    /// that was made under `tops` before this turn began.
    pub fn handle_scan_request(&mut self, tops: Vec<RelPath>) -> u64 {
        self.last_request += 1;
        self.requests.push(ScanRequest { id: self.last_request, tops, last_before: None, heard: self.events.heard() });
        self.last_request
    }

    /// Finds a node's file wherever it is by now, and has `open` open it there. `node` is as the index has it now.
    pub fn handle_open<F>(
        &mut self,
        node: Option<IndexNode>,
        disk: &mut dyn WatchedDisk,
        open: impl Fn(&RelPath) -> store::Result<FoundFile<F>>,
    ) -> Result<Opened<F>> {
        let node = match node {
            Some(node) if node.ending.is_none() => node,
            Some(node) if node.has_vanished() => return Ok(Opened::Vanished),
            _ => return Ok(Opened::Ended),
        };
        let is_own = |found: &FoundFile<F>| found.stat.inode == node.stat.inode && found.identity == node.identity;
        let seen = self.events.probe(disk, &node.path, |_, place| open(place).map(Some))?;
        let trusts_replacement = !self.events.may_have_missed_end_of(&node);
        Ok(match seen {
            Seen::There { what, replaced } if (replaced && trusts_replacement) || is_own(&what) => {
                Opened::File(what.file, what.stat)
            }
            // After a start or an overflow, only a scan of everything can tell where the file went.
            Seen::There { .. } | Seen::Missing if self.scans.is_catching_up() => {
                Opened::Lost { look_at: RelPath::ROOT }
            }
            Seen::There { .. } | Seen::Missing => Opened::Lost { look_at: node.path },
            Seen::Deleted => Opened::Vanished,
            Seen::Superseded => Opened::Ended,
            Seen::Unreadable(error) => Opened::Unreadable(error),
        })
    }

    /// Calls `unlink` unless the node has changed since it was compared. `unlink` returns whether the file left
    /// its name. If so the node is forgotten at once, so that the delete is never taken for one to replay.
    pub fn handle_prune(
        &mut self,
        node: &IndexNode,
        ports: WatcherPorts<'_>,
        unlink: impl FnOnce() -> bool,
    ) -> Result<()> {
        self.record(ports, |recorder, _| {
            let current = recorder.index.node_at(&node.path)?;
            let is_unchanged = current.is_some_and(|current| current.id == node.id && current.touched == node.touched);
            if is_unchanged && unlink() {
                recorder.remove(&node.path, Farewell::Forgotten)?;
            }
            Ok(())
        })
    }

    /// Answers the requests that are complete, and schedules scans, flushes and trimming.
    pub fn handle_turn_end(&mut self, disk: &dyn WatchedDisk, positions: &[PeerPositions], now: Instant) {
        self.advance_requests(disk, positions);
        if self.is_idle() {
            self.events.open_files.handle_idle();
        }
        if let Some(started_at) = self.full_scan_started_at.take() {
            let pause =
                if disk.reports_every_change() { RescanPause::WITH_EVENTS } else { RescanPause::WITHOUT_EVENTS };
            self.upkeep.note_full_scan(started_at, pause, now);
        }
        if self.upkeep.take_due_rescan(now) && !self.scans.has_full_scan() {
            self.scans.push_new(ScanPurpose::Routine, RelPath::ROOT);
        }
        self.upkeep.note_positions(positions, now);
        if !self.upkeep.is_flush_ahead(now) {
            self.flush(positions);
        }
        if self.upkeep.is_trimming {
            self.chores.push_back(Chore::Trim);
        }
    }

    /// Ends the last turn, in place of `handle_turn_end`.
    pub fn handle_stop(&mut self, disk: &dyn WatchedDisk, positions: &[PeerPositions]) {
        self.advance_requests(disk, positions);
        self.flush(positions);
    }

    /// Whether the first `heard` events, and the scans that they led to under `tops`, have taken effect.
    fn has_applied(&self, heard: u64, tops: &[RelPath]) -> bool {
        self.events.has_applied(heard) && !self.scans.has_scan_from_events(heard, tops)
    }

    fn advance_requests(&mut self, disk: &dyn WatchedDisk, positions: &[PeerPositions]) {
        if let FirstScan::Ended { heard } = self.first_scan
            && self.has_applied(heard, &[RelPath::ROOT])
        {
            self.first_scan = FirstScan::Applied;
            self.chores.push_back(Chore::AnnounceFirstScanApplied);
        }
        for mut request in std::mem::take(&mut self.requests) {
            let purpose = ScanPurpose::Request(request.id);
            match request.last_before {
                None if self.events.has_applied(request.heard) => {
                    request.last_before = Some(self.counters.last);
                    for top in &request.tops {
                        self.scans.push_new(purpose, top.clone());
                    }
                    self.requests.push(request);
                }
                Some(last_before)
                    if !self.scans.has_scan_for(purpose) && self.has_applied(request.heard, &request.tops) =>
                {
                    // A crash after the answer must not make the master forget what it said is safe.
                    self.flush(positions);
                    let has_untimed_writes = disk.has_untimed_writes();
                    let scanned = Scanned { last_before, heads_after: self.counters.heads, has_untimed_writes };
                    self.chores.push_back(Chore::AnswerScan { request: request.id, scanned });
                }
                _ => self.requests.push(request),
            }
        }
    }

    fn flush(&mut self, positions: &[PeerPositions]) {
        if self.upkeep.take_flush(positions) {
            self.chores.push_back(Chore::Flush(positions.to_vec()));
        }
        if self.first_scan == FirstScan::Applied {
            self.first_scan = FirstScan::Saved;
            self.chores.push_back(Chore::AnnounceFirstScanSaved);
        }
    }

    /// Trims a little of the journal. `positions` must be fresh, because a subordinate that connects may go back.
    pub fn handle_trim(&mut self, index: &mut dyn WriteIndex, positions: &[PeerPositions]) -> Result<()> {
        if positions.is_empty() {
            self.upkeep.is_trimming = false;
            return Ok(());
        }
        let passed = Lane::ALL.map(|lane| positions.iter().map(|peer| peer.positions[lane]).min().unwrap_or(0));
        self.upkeep.is_trimming = journal::trim(index, passed, ENTRIES_TRIMMED_PER_TURN)? >= ENTRIES_TRIMMED_PER_TURN;
        Ok(())
    }

    pub fn poll_chore(&mut self) -> Option<Chore> {
        if std::mem::take(&mut self.faults.has_changed) {
            return Some(Chore::ShowFaults(self.faults.list(self.held.as_ref().map(|held| &held.path))));
        }
        self.chores.pop_front()
    }

    pub fn poll_sleep(&self, now: Instant) -> WatcherSleep {
        if self.held.is_some() {
            return WatcherSleep { timeout: LOOK_EVERY, wakes_on_events: false };
        }
        let is_busy = self.upkeep.is_trimming || !self.scans.is_empty();
        let due_at = if is_busy { now } else { self.events.due_at().unwrap_or(self.upkeep.due_at()) };
        let due_at = self.open_files_due_at().map_or(due_at, |look_at| look_at.min(due_at));
        // Nothing wakes the watcher when a subordinate's position moves, and positions are flushed too.
        WatcherSleep { timeout: due_at.saturating_duration_since(now).min(FLUSH_EVERY), wakes_on_events: true }
    }

    /// Whether no event is queued and no scan is under way.
    pub fn is_idle(&self) -> bool {
        self.scans.is_empty() && self.events.is_empty()
    }
}
