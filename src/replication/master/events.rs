//! The queue of events that are read but not yet applied to the index.
//!
//! The disk is always ahead of the index. Looking ahead in this queue says where a file that the
//! index knows by one name is now, so that a quick rotation is still replayed as renames.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use super::watches::{Notice, Report, Watches};
use crate::config::Patterns;
use crate::wire::{RelPath, Stat};

/// Beyond this the kernel's queue fills instead, and a scan makes up for what it drops.
const MOST_QUEUED: usize = 1 << 17;
/// The kernel queues the halves of a rename one after the other, but a read can fall between.
const PAIRING_PATIENCE: Duration = Duration::from_millis(10);
/// How long a busy file may be put off to its next event.
const MOST_DEFERRAL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub enum Event {
    Changed {
        path: RelPath,
        wrote: bool,
    },
    Created(RelPath),
    /// Renamed here from outside the tree, or from an excluded name.
    Arrived(RelPath),
    Removed(RelPath),
    Moved {
        from: RelPath,
        to: RelPath,
    },
    Incomplete,
}

impl Event {
    /// The names that it adds or takes away.
    pub fn names(&self) -> impl Iterator<Item = &RelPath> {
        let (first, second) = match self {
            Self::Created(path) | Self::Arrived(path) | Self::Removed(path) => (Some(path), None),
            Self::Moved { from, to } => (Some(from), Some(to)),
            Self::Changed { .. } | Self::Incomplete => (None, None),
        };
        first.into_iter().chain(second)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Whereabouts {
    /// `replaced` if another file will have been renamed over it.
    At {
        path: RelPath,
        replaced: bool,
    },
    Deleted,
    /// The name belongs to a file whose own event is still to come.
    Superseded,
}

struct Deferral {
    position: u64,
    since: Instant,
    /// The file's last event at that time.
    until: u64,
    /// How the file looked at that time.
    stat: Option<Stat>,
    wrote: bool,
}

/// When to journal a change to a file.
pub enum Turn {
    Now,
    /// At a later event of its own.
    Later,
    /// Now, but only as far as it had got when it was first put off. The rest is still ahead of other files.
    AsItWas(Stat),
}

pub struct Events {
    pub watches: Watches,
    pub exclude: Patterns,
    queue: VecDeque<Event>,
    /// How many events have been taken, which is also the position of the next.
    taken: u64,
    /// For each path, the positions of queued events that name it.
    naming: HashMap<RelPath, VecDeque<u64>>,
    last_change: HashMap<RelPath, u64>,
    deferred: HashMap<RelPath, Deferral>,
    /// Positions of `Removed` events that may yet turn out to be renames, with their cookies.
    unpaired: HashMap<u32, u64>,
    awaiting_pair: HashMap<u64, (u32, Instant)>,
    /// How many `Incomplete` events are queued.
    losses_ahead: usize,
}

impl Events {
    pub fn new(exclude: Patterns) -> Self {
        let (queue, naming, last_change, deferred, unpaired, awaiting_pair) = Default::default();
        Self {
            watches: Watches::new(),
            exclude,
            queue,
            taken: 0,
            naming,
            last_change,
            deferred,
            unpaired,
            awaiting_pair,
            losses_ahead: 0,
        }
    }

    pub fn is_excluded(&self, path: &RelPath, is_dir: bool) -> bool {
        path.is_reserved() || self.exclude.matches(path.as_path(), is_dir)
    }

    /// How many events have been read.
    pub fn heard(&self) -> u64 {
        self.taken + self.queue.len() as u64
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// Whether the first `heard` events have all taken effect.
    pub fn has_applied(&self, heard: u64) -> bool {
        self.taken >= heard && self.deferred.values().all(|deferral| deferral.position > heard)
    }

    /// How long until `take` has something. `None` if the queue is empty.
    pub fn due_in(&self) -> Option<Duration> {
        let pairing =
            self.awaiting_pair.get(&self.taken).map(|(_, since)| PAIRING_PATIENCE.saturating_sub(since.elapsed()));
        self.queue.front().map(|_| pairing.unwrap_or_default())
    }

    /// Reads all that the kernel has.
    pub fn pump(&mut self) -> io::Result<()> {
        while self.queue.len() < MOST_QUEUED
            && let Some(reports) = self.watches.read()?
        {
            reports.into_iter().for_each(|report| self.add(report));
        }
        Ok(())
    }

    fn add(&mut self, report: Report) {
        let Report::At { path, is_dir, notice } = report else { return self.push(Event::Incomplete) };
        if self.is_excluded(&path, is_dir) {
            match notice {
                Notice::MovedFrom(cookie) => self.watches.give_up_on(cookie),
                Notice::MovedTo(cookie) => {
                    if let Some(position) = self.unpaired.remove(&cookie) {
                        self.awaiting_pair.remove(&position);
                    }
                    self.watches.give_up_on(cookie);
                }
                _ => {}
            }
            return;
        }
        match notice {
            Notice::Changed { wrote } => self.push(Event::Changed { path, wrote }),
            Notice::Created => self.push(Event::Created(path)),
            Notice::Removed => self.push(Event::Removed(path)),
            Notice::MovedFrom(cookie) => {
                self.unpaired.insert(cookie, self.heard());
                self.awaiting_pair.insert(self.heard(), (cookie, Instant::now()));
                self.push(Event::Removed(path));
            }
            Notice::MovedTo(cookie) => match self.unpaired.remove(&cookie) {
                Some(position) => self.pair(position, path),
                None => self.push(Event::Arrived(path)),
            },
        }
    }

    fn pair(&mut self, position: u64, to: RelPath) {
        self.awaiting_pair.remove(&position);
        if let Some(event) = self.queue.get_mut((position - self.taken) as usize)
            && let Event::Removed(from) = event
        {
            let positions = self.naming.entry(to.clone()).or_default();
            positions.insert(positions.partition_point(|&other| other < position), position);
            *event = Event::Moved { from: from.clone(), to };
        }
    }

    fn push(&mut self, event: Event) {
        let position = self.heard();
        self.losses_ahead += usize::from(matches!(event, Event::Incomplete));
        event.names().for_each(|name| self.naming.entry(name.clone()).or_default().push_back(position));
        if let Event::Changed { path, .. } = &event {
            self.last_change.insert(path.clone(), position);
        }
        self.queue.push_back(event);
    }

    /// The next event and its position.
    pub fn take(&mut self) -> Option<(u64, Event)> {
        self.due_in().filter(Duration::is_zero)?;
        let (mut position, mut event) = (self.taken, self.queue.pop_front()?);
        self.taken += 1;
        self.losses_ahead -= usize::from(matches!(event, Event::Incomplete));
        if let Some((cookie, _)) = self.awaiting_pair.remove(&position) {
            self.unpaired.remove(&cookie);
            self.watches.give_up_on(cookie);
        }
        for name in event.names() {
            if self
                .naming
                .get_mut(name)
                .is_some_and(|positions| positions.pop_front().is_some() && positions.is_empty())
            {
                self.naming.remove(name);
            }
        }
        if let Event::Changed { path, wrote } = &mut event {
            // A run of changes to one file needs one look.
            while let Some(Event::Changed { wrote: too, .. }) =
                self.queue.pop_front_if(|next| matches!(next, Event::Changed { path: other, .. } if other == path))
            {
                (*wrote, position, self.taken) = (*wrote || too, self.taken, self.taken + 1);
            }
            *wrote |= self.deferred.get(path).is_some_and(|deferral| deferral.wrote);
            if self.last_change.get(path) == Some(&position) {
                self.last_change.remove(path);
            }
        }
        Some((position, event))
    }

    /// A look sees all writes so far, and they must not be published ahead of changes to other files that
    /// came between. `stat` is what it saw.
    pub fn turn_of(&mut self, path: &RelPath, wrote: bool, stat: Option<Stat>) -> Turn {
        // Those other changes may be among the lost ones. The scan that follows finds this one too.
        if self.losses_ahead > 0 && stat.is_some() {
            self.end_deferral(path);
            return Turn::Later;
        }
        let renamed = path.ancestry().any(|name| self.naming.contains_key(&name));
        let Some(&last) = self.last_change.get(path).filter(|_| !renamed) else { return Turn::Now };
        let first = Deferral { position: self.taken, since: Instant::now(), until: last, stat, wrote };
        let deferral = self.deferred.entry(path.clone()).or_insert(first);
        deferral.wrote |= wrote;
        if self.taken <= deferral.until && deferral.position < self.taken {
            return Turn::Later;
        }
        let is_own = |event: &Event| matches!(event, Event::Changed { path: other, .. } if other == path);
        if self.queue.iter().take((last - self.taken) as usize).all(is_own) {
            return Turn::Now;
        }
        if self.taken <= deferral.until || deferral.since.elapsed() < MOST_DEFERRAL {
            return Turn::Later;
        }
        deferral.stat.map_or(Turn::Now, Turn::AsItWas)
    }

    pub fn end_deferral(&mut self, path: &RelPath) {
        self.deferred.remove(path);
    }

    /// Where the file that the index has at `path` is after all the queued events.
    pub fn whereabouts(&self, path: &RelPath) -> Whereabouts {
        let (mut path, mut replaced, mut from_position) = (path.clone(), false, self.taken);
        while !self.naming.is_empty() {
            let next_naming = |name: RelPath| {
                let positions = self.naming.get(&name)?;
                positions.get(positions.partition_point(|&position| position < from_position)).copied()
            };
            let Some(position) = path.ancestry().filter_map(next_naming).min() else { break };
            match self.queue.get((position - self.taken) as usize) {
                Some(Event::Moved { from, to }) => match path.rebased(from, to) {
                    Some(moved) => path = moved,
                    None => return Whereabouts::Superseded,
                },
                Some(Event::Arrived(at)) if *at == path => replaced = true,
                Some(Event::Removed(_)) => return Whereabouts::Deleted,
                _ => return Whereabouts::Superseded,
            }
            from_position = position + 1;
        }
        Whereabouts::At { path, replaced }
    }
}
