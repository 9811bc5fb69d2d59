//! The queue of events that are read but not yet applied to the index.
//!
//! The disk is always ahead of the index. Looking ahead in this queue says where a file that the
//! index knows by one name is now, so that a quick rotation is still replayed as renames.
//! Events are numbered from 0 as they are read. This module touches only the [`WatchedDisk`] that it is given.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blind_spell::BlindSpell;
use super::disk::{KernelEventKind, WatchedDisk};
use super::open_files::OpenFiles;
use super::watches::{PathEvent, Watches};
use crate::replication::master::decisions::index::IndexNode;
use crate::replication::master::decisions::{Moment, Rules};
use crate::store::{Error, Result};
use crate::wire::{Kind, RelPath, Stat};

/// Beyond this the kernel's queue fills instead, and a scan makes up for what it drops.
const MOST_QUEUED: usize = 1 << 17;
/// The kernel queues the halves of a rename one after the other, but a read can fall between.
const PAIRING_PATIENCE: Duration = Duration::from_millis(10);
/// How long a busy file may be put off to its next event.
const MOST_DEFERRAL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub enum TreeEvent {
    Changed {
        path: RelPath,
        wrote: bool,
    },
    Created(RelPath),
    /// Something was renamed to here from outside the tree, or from an excluded name.
    Arrived(RelPath),
    Removed(RelPath),
    Moved {
        from: RelPath,
        to: RelPath,
    },
    /// Something happened that only a scan can find.
    Incomplete,
}

impl TreeEvent {
    /// The names that the event adds or takes away.
    pub fn names(&self) -> impl Iterator<Item = &RelPath> {
        let names = match self {
            Self::Created(path) | Self::Arrived(path) | Self::Removed(path) => [Some(path), None],
            Self::Moved { from, to } => [Some(from), Some(to)],
            Self::Changed { .. } | Self::Incomplete => [None, None],
        };
        names.into_iter().flatten()
    }

    fn is_change_to(&self, file: &RelPath) -> bool {
        matches!(self, Self::Changed { path, .. } if path == file)
    }
}

/// Where a file is once all queued events have happened.
#[derive(Clone, Debug, PartialEq)]
pub enum Whereabouts {
    /// `replaced` says that another file will have been renamed over it.
    At {
        path: RelPath,
        replaced: bool,
    },
    Deleted,
    /// The name belongs to a file whose own event is still to come.
    Superseded,
}

/// What [`EventQueue::probe`] found.
pub enum Seen<T> {
    /// `replaced` says that a queued event renames another file over the one that was sought.
    There {
        what: T,
        replaced: bool,
    },
    /// Nothing is there, and no event says why.
    Missing,
    /// A queued event removes the file.
    Deleted,
    /// A queued event gives the name to another file.
    Superseded,
    Unreadable(Error),
}

/// A change that was put off to a later event of the same file.
struct Deferral {
    /// How many events had been taken when the change was first put off.
    taken: u64,
    since: Instant,
    /// The number of the file's last write at that time.
    until: u64,
    /// How the file looked at that time.
    stat: Option<Stat>,
    wrote: bool,
}

/// When to journal a change to a file.
pub enum Timing {
    Now,
    /// At a later event of the same file.
    Later,
    /// Now, but only as far as the file had got when it was first put off. The rest is still ahead of other files.
    AsItWas(Stat),
}

/// The first half of a rename, which is queued as `Removed` until the second comes.
struct HalfRename {
    cookie: u32,
    read_at: Instant,
}

pub struct EventQueue {
    pub watches: Watches,
    pub open_files: OpenFiles,
    pub rules: Arc<Rules>,
    /// The latest time that was handed in, with a job or with a read of events.
    pub now: Moment,
    queue: VecDeque<TreeEvent>,
    /// How many events have been taken, which is also the number of the next.
    taken: u64,
    /// For each path, the numbers of the queued events that add it or take it away.
    naming: HashMap<RelPath, VecDeque<u64>>,
    /// For each path, the number of its last queued write. A close or a chmod does not move a file's place in the order.
    last_write: HashMap<RelPath, u64>,
    deferred: HashMap<RelPath, Deferral>,
    /// By the number of the event.
    half_renames: HashMap<u64, HalfRename>,
    /// The keys of `half_renames`, by cookie.
    unpaired: HashMap<u32, u64>,
    /// How many `Incomplete` events are queued.
    losses_ahead: usize,
    /// How many `Incomplete` events have been taken.
    losses_behind: u64,
    blind_spell: BlindSpell,
}

impl EventQueue {
    /// `position` is the journal's last.
    pub fn new(rules: Arc<Rules>, position: u64, now: Moment) -> Self {
        Self {
            watches: Watches::default(),
            open_files: OpenFiles::default(),
            rules,
            now,
            queue: VecDeque::new(),
            taken: 0,
            naming: HashMap::new(),
            last_write: HashMap::new(),
            deferred: HashMap::new(),
            half_renames: HashMap::new(),
            unpaired: HashMap::new(),
            losses_ahead: 0,
            losses_behind: 0,
            blind_spell: BlindSpell::starting_at(position),
        }
    }

    /// How many events have been read.
    pub fn heard(&self) -> u64 {
        self.taken + self.queue.len() as u64
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether the first `heard` events have all taken effect.
    pub fn has_applied(&self, heard: u64) -> bool {
        self.taken >= heard && self.deferred.values().all(|deferral| deferral.taken > heard)
    }

    pub fn losses_behind(&self) -> u64 {
        self.losses_behind
    }

    /// Call on taking an `Incomplete` event. `position` is the journal's last.
    pub fn note_loss(&mut self, position: u64) {
        self.losses_behind += 1;
        self.blind_spell = BlindSpell::starting_at(position);
    }

    /// Call when a scan of everything ends. `losses_behind` is the count at the scan's start.
    pub fn note_full_scan(&mut self, losses_behind: u64) {
        if losses_behind == self.losses_behind {
            self.blind_spell.note_scan_end(self.heard());
        }
    }

    /// Whether the node's file may have left its name unheard, so that a rename onto that name proves no overwrite.
    pub fn may_have_missed_end_of(&self, node: &IndexNode) -> bool {
        self.losses_ahead > 0 || self.blind_spell.covers(node, self.taken)
    }

    /// Call when a look could not check a node, because a queued event gives its name to another file.
    pub fn note_unchecked(&mut self, node: &IndexNode) {
        if self.blind_spell.covers(node, self.taken) {
            self.blind_spell.prolong(self.heard());
        }
    }

    /// When `take` will have something. `None` if the queue is empty.
    pub fn due_at(&self) -> Option<Instant> {
        match self.half_renames.get(&self.taken) {
            _ if self.queue.is_empty() => None,
            Some(half) => Some(half.read_at + PAIRING_PATIENCE),
            None => Some(self.now.instant),
        }
    }

    pub fn has_due_event(&self) -> bool {
        self.due_at().is_some_and(|due| due <= self.now.instant)
    }

    /// Reads all that the kernel has.
    pub fn pump(&mut self, disk: &mut dyn WatchedDisk) -> io::Result<()> {
        while self.queue.len() < MOST_QUEUED {
            let read = disk.read_events()?;
            self.now = read.at;
            if read.events.is_empty() {
                break;
            }
            // All are translated first, so that a directory whose rename is whole in this read keeps its watches.
            let events: Vec<_> =
                read.events.into_iter().filter_map(|event| self.watches.translate(event, disk)).collect();
            for event in events {
                match event {
                    PathEvent::Incomplete => {
                        self.open_files.handle_lost_events();
                        self.push(TreeEvent::Incomplete);
                    }
                    PathEvent::At { path, kind, what } if self.rules.excludes(&path, kind) => {
                        self.pass_over(disk, what)
                    }
                    PathEvent::At { path, kind, what } => {
                        if kind != Kind::Dir && self.rules.awaits_close_of(&path) {
                            self.open_files.handle_event(&path, what, self.heard(), self.now.instant);
                        }
                        self.add(disk, path, what);
                    }
                }
            }
        }
        Ok(())
    }

    /// Drops an event about an excluded name. A rename to such a name stays queued as a removal.
    fn pass_over(&mut self, disk: &mut dyn WatchedDisk, what: KernelEventKind) {
        match what {
            KernelEventKind::MovedFrom { cookie } => self.abandon_watches(disk, cookie),
            KernelEventKind::MovedTo { cookie } => {
                if let Some(number) = self.unpaired.remove(&cookie) {
                    self.half_renames.remove(&number);
                }
                self.abandon_watches(disk, cookie);
            }
            _ => {}
        }
    }

    fn abandon_watches(&mut self, disk: &mut dyn WatchedDisk, cookie: u32) {
        for watch in self.watches.abandon(cookie) {
            disk.unwatch(watch);
        }
    }

    fn add(&mut self, disk: &dyn WatchedDisk, path: RelPath, what: KernelEventKind) {
        match what {
            KernelEventKind::Modified => {
                self.last_write.insert(path.clone(), self.heard());
                self.push(TreeEvent::Changed { path, wrote: true });
            }
            // Where a write through a mapping leaves no trace, the close is all that is heard of it.
            KernelEventKind::ClosedByWriter => self.push(TreeEvent::Changed { path, wrote: disk.has_untimed_writes() }),
            KernelEventKind::AttributesChanged => self.push(TreeEvent::Changed { path, wrote: false }),
            KernelEventKind::Created => self.push(TreeEvent::Created(path)),
            KernelEventKind::Removed => self.push(TreeEvent::Removed(path)),
            KernelEventKind::MovedFrom { cookie } => {
                self.unpaired.insert(cookie, self.heard());
                self.half_renames.insert(self.heard(), HalfRename { cookie, read_at: self.now.instant });
                self.push(TreeEvent::Removed(path));
            }
            KernelEventKind::MovedTo { cookie } => match self.unpaired.remove(&cookie) {
                Some(number) => self.complete_rename(number, path),
                None => self.push(TreeEvent::Arrived(path)),
            },
            KernelEventKind::WatchEnded | KernelEventKind::EventsLost => {}
        }
    }

    fn complete_rename(&mut self, number: u64, to: RelPath) {
        self.half_renames.remove(&number);
        if let Some(event) = self.queue.get_mut((number - self.taken) as usize)
            && let TreeEvent::Removed(from) = event
        {
            let numbers = self.naming.entry(to.clone()).or_default();
            numbers.insert(numbers.partition_point(|&other| other < number), number);
            *event = TreeEvent::Moved { from: from.clone(), to };
        }
    }

    fn push(&mut self, event: TreeEvent) {
        let number = self.heard();
        for name in event.names() {
            self.naming.entry(name.clone()).or_default().push_back(number);
        }
        if matches!(event, TreeEvent::Incomplete) {
            self.losses_ahead += 1;
        }
        self.queue.push_back(event);
    }

    /// Returns the next event that is due, and its number.
    pub fn take(&mut self, disk: &mut dyn WatchedDisk) -> Option<(u64, TreeEvent)> {
        if !self.has_due_event() {
            return None;
        }
        let mut event = self.queue.pop_front()?;
        if let Some(half) = self.half_renames.remove(&self.taken) {
            self.unpaired.remove(&half.cookie);
            self.abandon_watches(disk, half.cookie);
        }
        self.taken += 1;
        for name in event.names() {
            self.forget_first_naming(name);
        }
        match &mut event {
            TreeEvent::Incomplete => self.losses_ahead -= 1,
            TreeEvent::Changed { path, wrote } => *wrote |= self.take_further_changes(path),
            _ => {}
        }
        Some((self.taken - 1, event))
    }

    fn forget_first_naming(&mut self, name: &RelPath) {
        let Some(numbers) = self.naming.get_mut(name) else { return };
        numbers.pop_front();
        if numbers.is_empty() {
            self.naming.remove(name);
        }
    }

    /// Takes the changes to `path` that come next, because a series needs only one look.
    /// Returns whether any of them, or a change that was put off, was a write.
    fn take_further_changes(&mut self, path: &RelPath) -> bool {
        let mut any_wrote = self.deferred.get(path).is_some_and(|deferral| deferral.wrote);
        while let Some(TreeEvent::Changed { wrote, .. }) = self.queue.pop_front_if(|next| next.is_change_to(path)) {
            any_wrote |= wrote;
            self.taken += 1;
        }
        if self.last_write.get(path).is_some_and(|last| *last < self.taken) {
            self.last_write.remove(path);
        }
        any_wrote
    }

    /// Says when to journal what a look at `path` saw, which is `stat`. A look sees all writes so far,
    /// and they must not be published ahead of changes to other files that came between.
    pub fn time_change(&mut self, path: &RelPath, wrote: bool, stat: Option<Stat>) -> Timing {
        // The changes that came between may be among the lost ones. The scan that follows finds this one too.
        if self.losses_ahead > 0 && stat.is_some() {
            self.end_deferral(path);
            return Timing::Later;
        }
        let Some(&last) = self.last_write.get(path) else { return Timing::Now };
        // After a rename or a delete, the later events of this path may be another file's.
        if path.ancestry().any(|name| self.naming.contains_key(&name)) {
            return Timing::Now;
        }
        let first = Deferral { taken: self.taken, since: self.now.instant, until: last, stat, wrote };
        let deferral = self.deferred.entry(path.clone()).or_insert(first);
        deferral.wrote |= wrote;
        let is_before_its_event = self.taken <= deferral.until;
        if is_before_its_event && deferral.taken < self.taken {
            return Timing::Later;
        }
        let mut between = self.queue.iter().take((last - self.taken) as usize);
        if between.all(|event| event.is_change_to(path)) {
            return Timing::Now;
        }
        if is_before_its_event || self.now.instant < deferral.since + MOST_DEFERRAL {
            return Timing::Later;
        }
        deferral.stat.map_or(Timing::Now, Timing::AsItWas)
    }

    pub fn is_deferred(&self, path: &RelPath) -> bool {
        self.deferred.contains_key(path)
    }

    pub fn end_deferral(&mut self, path: &RelPath) {
        self.deferred.remove(path);
    }

    /// Where the file that the index has at `path` is after all the queued events.
    pub fn whereabouts(&self, path: &RelPath) -> Whereabouts {
        let mut path = path.clone();
        let mut replaced = false;
        let mut next = self.taken;
        while let Some(number) = self.next_naming(&path, next) {
            match self.queue.get((number - self.taken) as usize) {
                Some(TreeEvent::Moved { from, to }) => match path.rebased(from, to) {
                    Some(moved) => path = moved,
                    None => return Whereabouts::Superseded,
                },
                Some(TreeEvent::Arrived(at)) if *at == path => replaced = true,
                Some(TreeEvent::Removed(_)) => return Whereabouts::Deleted,
                _ => return Whereabouts::Superseded,
            }
            next = number + 1;
        }
        Whereabouts::At { path, replaced }
    }

    /// The first event from number `first` on that adds or takes away `path` or a directory above it.
    fn next_naming(&self, path: &RelPath, first: u64) -> Option<u64> {
        if self.naming.is_empty() {
            return None;
        }
        let next_of = |name: RelPath| {
            let numbers = self.naming.get(&name)?;
            numbers.get(numbers.partition_point(|&number| number < first)).copied()
        };
        path.ancestry().filter_map(next_of).min()
    }

    /// Whether no queued event renames, removes or replaces what is at `path`.
    pub fn is_at_rest(&self, path: &RelPath) -> bool {
        self.next_naming(path, self.taken).is_none()
    }

    /// Runs `look` on the file that the index has at `path`, wherever that file is by now.
    pub fn probe<T>(
        &mut self,
        disk: &mut dyn WatchedDisk,
        path: &RelPath,
        look: impl Fn(&dyn WatchedDisk, &RelPath) -> Result<Option<T>>,
    ) -> io::Result<Seen<T>> {
        loop {
            let before = self.whereabouts(path);
            let seen = match before {
                Whereabouts::Deleted => return Ok(Seen::Deleted),
                Whereabouts::Superseded => return Ok(Seen::Superseded),
                Whereabouts::At { ref path, replaced } => match look(disk, path) {
                    Ok(Some(what)) => Seen::There { what, replaced },
                    Err(error) if !error.is_absence() => Seen::Unreadable(error),
                    _ => Seen::Missing,
                },
            };
            // The look counts only if nothing was renamed meanwhile.
            self.pump(disk)?;
            if self.whereabouts(path) == before {
                return Ok(seen);
            }
        }
    }
}
