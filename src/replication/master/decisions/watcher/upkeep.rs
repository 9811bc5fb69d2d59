//! When the watcher next scans everything, writes the index to disk, and trims the journal.
//! This module touches nothing.

use std::time::{Duration, Instant};

use super::chores::PeerPositions;

pub const FLUSH_EVERY: Duration = Duration::from_secs(2);
const LONGEST_RESCAN_PAUSE: Duration = Duration::from_secs(3600);

/// The pause between two scans of everything.
pub struct RescanPause {
    least: Duration,
    /// The pause is this many times as long as the last scan took, if that is more.
    multiple: u32,
}

impl RescanPause {
    /// No event reports the first write through a mapping, so a small tree is scanned often.
    pub const WITH_EVENTS: Self = Self { least: Duration::from_secs(1), multiple: 300 };
    pub const WITHOUT_EVENTS: Self = Self { least: Duration::from_secs(2), multiple: 10 };
}

pub struct Upkeep {
    next_rescan: Instant,
    /// `None` while the disk has all that the index has.
    next_flush: Option<Instant>,
    flushed_positions: Vec<PeerPositions>,
    /// The journal may have entries that every subordinate has passed.
    pub is_trimming: bool,
}

impl Upkeep {
    pub fn new(now: Instant) -> Self {
        let next_rescan = now + RescanPause::WITH_EVENTS.least;
        Self { next_rescan, next_flush: None, flushed_positions: Vec::new(), is_trimming: false }
    }

    pub fn due_at(&self) -> Instant {
        self.next_flush.map_or(self.next_rescan, |flush| flush.min(self.next_rescan))
    }

    pub fn note_full_scan(&mut self, started_at: Instant, pause: RescanPause, now: Instant) {
        let in_proportion = now.saturating_duration_since(started_at) * pause.multiple;
        self.next_rescan = now + in_proportion.clamp(pause.least, LONGEST_RESCAN_PAUSE);
    }

    /// Returns true once each time that a routine scan falls due.
    pub fn take_due_rescan(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_rescan;
        if is_due {
            self.next_rescan = now + RescanPause::WITH_EVENTS.least;
        }
        is_due
    }

    pub fn note_unsaved_change(&mut self, now: Instant) {
        self.next_flush.get_or_insert(now + FLUSH_EVERY);
    }

    pub fn note_positions(&mut self, positions: &[PeerPositions], now: Instant) {
        if positions != self.flushed_positions {
            self.note_unsaved_change(now);
        }
    }

    /// Whether changes are unsaved, and may stay so for now.
    pub fn is_flush_ahead(&self, now: Instant) -> bool {
        self.next_flush.is_some_and(|due| now < due)
    }

    /// Returns whether anything is unsaved, and takes it as saved from now on.
    pub fn take_flush(&mut self, positions: &[PeerPositions]) -> bool {
        let is_needed = self.next_flush.take().is_some() || positions != self.flushed_positions;
        if is_needed {
            self.flushed_positions = positions.to_vec();
            self.is_trimming = true;
        }
        is_needed
    }
}
