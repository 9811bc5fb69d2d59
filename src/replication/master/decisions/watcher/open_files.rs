//! Says which of `WHOLE_FILES` are kept out of the journal, because a writer has them open. This module touches nothing.
//!
//! A file lease tells best. Where the kernel grants none, the file's latest event tells, and failing that its age.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::disk::KernelEventKind;
use crate::replication::master::decisions::Moment;
use crate::wire::{RelPath, Stat};

/// A new file has its name a moment before its writer has it open.
const OPENING_PATIENCE: Duration = Duration::from_secs(1);
/// A file about which nothing else is known counts as closed once it has rested for this long.
const UNKNOWN_WRITER_PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The kernel reports a close just before the lease would show it. For this long, no later event may overtake that.
const CLOSING_PATIENCE: Duration = Duration::from_millis(100);

/// What a file's latest event says of its writer.
#[derive(Clone, Copy, PartialEq)]
enum WriterSign {
    Writing,
    Closed { at: Instant },
}

/// The numbers of a path's queued closes.
struct QueuedCloses {
    last: u64,
    /// The close to which the file was put off. Later ones must not put it off for ever.
    awaited: Option<u64>,
}

pub struct OpenFile {
    pub stat: Stat,
    /// It was renamed over the file that the index has at its path.
    pub replaced: bool,
    /// The number of the latest event that reported a write.
    pub wrote: Option<u64>,
    next_look: Instant,
}

#[derive(Default)]
pub struct OpenFiles {
    /// By the path that the file has once all queued events have happened.
    signs: HashMap<RelPath, WriterSign>,
    /// The sign of the file that the latest rename took from its name, by the rename's cookie.
    moving: Option<(u32, WriterSign)>,
    has_closed_signs: bool,
    closes: HashMap<RelPath, QueuedCloses>,
    held: HashMap<RelPath, OpenFile>,
    schedule: BTreeSet<(Instant, RelPath)>,
    /// Held files whose close has just been reported.
    closing: Vec<RelPath>,
}

impl OpenFiles {
    /// Call for each event about one of `WHOLE_FILES`, as it is read. `number` is its place in the queue.
    pub fn handle_event(&mut self, path: &RelPath, what: KernelEventKind, number: u64, now: Instant) {
        let closed = WriterSign::Closed { at: now };
        let sign = match what {
            KernelEventKind::Created | KernelEventKind::Modified => WriterSign::Writing,
            KernelEventKind::ClosedByWriter => {
                self.closes.entry(path.clone()).or_insert(QueuedCloses { last: number, awaited: None }).last = number;
                closed
            }
            KernelEventKind::MovedTo { cookie } => {
                self.moving.take_if(|(moved, _)| *moved == cookie).map_or(closed, |(_, sign)| sign)
            }
            KernelEventKind::MovedFrom { cookie } => {
                self.moving = self.signs.remove(path).map(|sign| (cookie, sign));
                return;
            }
            KernelEventKind::Removed => {
                self.signs.remove(path);
                return;
            }
            _ => return,
        };
        self.has_closed_signs |= sign != WriterSign::Writing;
        self.signs.insert(path.clone(), sign);
    }

    /// A close may be among the lost events.
    pub fn handle_lost_events(&mut self) {
        self.signs.clear();
    }

    /// Call when no event is queued and no scan is under way, so that every close has been dealt with.
    pub fn handle_idle(&mut self) {
        if std::mem::take(&mut self.has_closed_signs) {
            self.closes.clear();
            self.signs.retain(|path, sign| *sign == WriterSign::Writing || self.held.contains_key(path));
        }
    }

    /// Whether the file's close is still queued. The file takes that event's place in the order.
    pub fn is_before_its_close(&mut self, path: &RelPath, taken: u64) -> bool {
        let Some(closes) = self.closes.get_mut(path) else { return false };
        if *closes.awaited.get_or_insert(closes.last) >= taken {
            return true;
        }
        closes.awaited = None;
        if closes.last < taken {
            self.closes.remove(path);
        }
        false
    }

    /// Whether the file at `place` may be unfinished. `has_writer` is what a file lease showed.
    pub fn is_open(&mut self, place: &RelPath, stat: &Stat, has_writer: Option<bool>, now: Moment) -> bool {
        let age = now.age_of(stat.ctime);
        let is_open = match (has_writer, self.signs.get(place)) {
            (Some(false), Some(WriterSign::Writing)) => stat.size == 0 && age < OPENING_PATIENCE,
            (Some(has_writer), _) => has_writer,
            (None, Some(sign)) => *sign == WriterSign::Writing,
            (None, None) => age < UNKNOWN_WRITER_PATIENCE,
        };
        if !is_open && has_writer.is_some() {
            self.signs.remove(place);
        }
        is_open
    }

    /// Keeps a file back, and looks at it again ever more rarely, because not every close is reported in time.
    pub fn hold(&mut self, path: &RelPath, stat: Stat, replaced: bool, wrote: Option<u64>, now: Moment) {
        let mut rest = now.age_of(stat.ctime).max(OPENING_PATIENCE / 2);
        let awaits_event = self.closes.get(path).is_some_and(|closes| closes.awaited.is_some());
        if let Some(WriterSign::Closed { at }) = self.signs.get(path).filter(|_| !awaits_event) {
            rest = now.instant.saturating_duration_since(*at);
            self.closing.extend((rest < CLOSING_PATIENCE).then(|| path.clone()));
        }
        let next_look = now.instant + rest.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.schedule.insert((next_look, path.clone()));
        self.held.insert(path.clone(), OpenFile { stat, replaced, wrote, next_look });
    }

    /// Call before each look at a path. The look holds the file again if it is still open.
    pub fn release(&mut self, path: &RelPath) -> Option<OpenFile> {
        if self.held.is_empty() {
            return None;
        }
        let file = self.held.remove(path)?;
        self.schedule.remove(&(file.next_look, path.clone()));
        self.closing.retain(|closing| closing != path);
        Some(file)
    }

    pub fn held(&self, path: &RelPath) -> Option<&OpenFile> {
        self.held.get(path)
    }

    /// The files to look at before the next event is applied.
    pub fn closing(&self) -> Vec<RelPath> {
        self.closing.clone()
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.schedule.first().map(|(at, _)| *at)
    }

    pub fn due(&self, now: Instant) -> Vec<RelPath> {
        self.schedule.iter().take_while(|(at, _)| *at <= now).map(|(_, path)| path.clone()).collect()
    }
}
