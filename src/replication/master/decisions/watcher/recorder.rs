//! Compares a path with what the index says of it, and journals the difference.
//!
//! A lineage begins and ends here. A lineage continues only across changes that the master was
//! running to see, because a subordinate will overwrite bytes for it.
//! This module touches only the disk and the index that it is given.

use std::collections::VecDeque;

use anyhow::Result;

use super::arrivals::{self, Entrance};
use super::chores::Chore;
use super::disk::{Sight, WatchedDisk};
use super::events::{EventQueue, Seen, Timing, Whereabouts};
use super::faults::Faults;
use crate::replication::master::decisions::Rules;
use crate::replication::master::decisions::index::{
    Change, Ending, Fate, IndexNode, IndexRun, MOST_TAIL_BYTES, WriteIndex, journal,
};
use crate::store::{Error, companions};
use crate::wire::control::{Arrival, Lane};
use crate::wire::{CHUNK_BYTES, Kind, Meta, RelPath, Stat};

/// Growth beyond this, and beyond the old size, is sent as a whole file: that skips holes in one
/// step, and writes each byte once.
const LARGE_GROWTH_BYTES: u64 = 4 * MOST_TAIL_BYTES;
/// Growth beyond this is always sent as a whole file, which bounds the entries that one look makes.
const MOST_GROWTH_BYTES: u64 = 1024 * MOST_TAIL_BYTES;
pub(super) const NODES_PER_READ: usize = 1024;

/// Why a path is being looked at.
#[derive(Clone, Copy)]
pub struct Occasion {
    /// The number of an event that reported a write.
    pub wrote: Option<u64>,
    /// An event said that another file was renamed over the path.
    pub replaced: bool,
    /// The change may wait for a later event of the same file.
    pub may_defer: bool,
    /// A scan found the change, and no event.
    pub is_unheard: bool,
}

impl Occasion {
    pub const PLAIN: Self = Self { wrote: None, replaced: false, may_defer: false, is_unheard: false };
    pub const DEFERRABLE: Self = Self { may_defer: true, ..Self::PLAIN };
    pub const REPLACED: Self = Self { replaced: true, ..Self::PLAIN };
    pub const FOUND: Self = Self { is_unheard: true, ..Self::DEFERRABLE };

    fn entrance(self) -> Entrance {
        match self {
            Self { replaced: true, .. } => Entrance::Renamed,
            Self { is_unheard: true, .. } => Entrance::Unheard,
            _ => Entrance::Written,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Looked {
    /// A directory is new at this path, so its entries are unknown.
    NewDir,
    Present,
    /// Nothing is there, and no event says why.
    Missing,
    /// A queued event removes the file.
    Deleted,
    Unreadable,
    /// The path is not replicated, or a later event deals with it.
    Skipped,
}

/// Why a lineage ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Farewell {
    /// The file was deleted while the master watched.
    Deleted,
    /// The file's replicas stay, whatever `PROPAGATE_DELETES` says.
    Forgotten,
}

/// How the master learnt of a rename.
#[derive(Clone, Copy, PartialEq)]
pub enum RenameEvidence {
    /// An event reported the rename, so it was seen to overwrite what had the new name.
    Event,
    /// The file was recognised under its new name. What became of an earlier file of that name is unknown.
    Identity,
}

/// The parts of the watcher that one transaction works on.
pub struct Recorder<'a> {
    pub disk: &'a mut dyn WatchedDisk,
    pub index: &'a mut dyn WriteIndex,
    pub events: &'a mut EventQueue,
    pub faults: &'a mut Faults,
    pub chores: &'a mut VecDeque<Chore>,
    pub run: IndexRun,
    /// Until the first scan is applied, a change may have happened while the master was down.
    pub is_cold: bool,
    /// What `see_each` saw ahead. Each sight stands in for the first look at its path only.
    pub foreseen: foldhash::HashMap<RelPath, Sight>,
}

/// How many bytes a file gained, if that is best sent as appends. A change of attributes alone gains none.
fn appended_bytes(old: &Stat, new: &Stat) -> Option<u64> {
    let growth = new.size.checked_sub(old.size)?;
    let was_written_in_place = growth == 0 && new.meta.mtime != old.meta.mtime;
    let is_large = growth > old.size.clamp(LARGE_GROWTH_BYTES, MOST_GROWTH_BYTES);
    if was_written_in_place || is_large { None } else { Some(growth) }
}

impl Recorder<'_> {
    pub fn rules(&self) -> &Rules {
        &self.events.rules
    }

    /// Looks at the file that the index has at `path`, wherever it is by now, and journals nothing.
    pub fn see(&mut self, path: &RelPath) -> Result<Seen<Sight>> {
        if let Some(what) = self.foreseen.remove(path)
            && self.events.is_at_rest(path)
        {
            return Ok(Seen::There { what, replaced: false });
        }
        Ok(self.events.probe(self.disk, path, |disk, place| disk.look(place))?)
    }

    /// Calls `work` for each path, having looked at all of them in one go.
    pub fn see_each(
        &mut self,
        paths: &[RelPath],
        mut work: impl FnMut(&mut Self, &RelPath) -> Result<()>,
    ) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let at_rest: Vec<_> = paths.iter().filter(|path| self.events.is_at_rest(path)).collect();
        let sights = at_rest.iter().zip(self.disk.look_at_all(&at_rest));
        self.foreseen.reserve(at_rest.len());
        self.foreseen.extend(sights.filter_map(|(&path, sight)| Some((path.clone(), sight?))));
        // A sight counts only if nothing was renamed meanwhile, which `see` can tell after this read.
        self.events.pump(self.disk)?;
        let outcome = paths.iter().try_for_each(|path| work(self, path));
        self.foreseen.clear();
        outcome
    }

    pub fn note_fault(&mut self, error: Error) {
        if self.faults.note(&error) {
            self.chores.push_back(Chore::LogFault(error));
        }
    }

    pub(super) fn journal(&mut self, node: &mut IndexNode, lane: Lane, change: Change) -> Result<u64> {
        journal::append(self.index, node, lane, change, self.events.now.wall)
    }

    /// Journals how the file at `path` differs from the index. A file that is absent is left to the caller.
    pub fn look(&mut self, path: &RelPath, occasion: Occasion) -> Result<Looked> {
        let was_open = self.events.open_files.release(path);
        let replaced = occasion.replaced || was_open.as_ref().is_some_and(|open| open.replaced);
        // A deferral would forget that the file is open.
        let may_defer = occasion.may_defer && was_open.is_none();
        let wrote = occasion.wrote.or(was_open.as_ref().and_then(|open| open.wrote));
        let looked = self.look_and_journal(path, Occasion { wrote, replaced, may_defer, ..occasion })?;
        let open = self.events.open_files.held(path).map(|open| open.stat);
        let progress = |stat: Stat| (stat.inode, stat.size / CHUNK_BYTES);
        if open.map(progress) != was_open.map(|open| progress(open.stat)) {
            self.chores.push_back(Chore::ShowOpenFile(path.clone(), open));
        }
        Ok(looked)
    }

    /// Call when a file has left `path`.
    pub fn forget_open_file(&mut self, path: &RelPath) {
        if self.events.open_files.release(path).is_some() {
            self.chores.push_back(Chore::ShowOpenFile(path.clone(), None));
        }
    }

    /// Whether the file that is to be journalled at `path` is one of `WHOLE_FILES`, and not finished.
    pub(super) fn is_open(&mut self, path: &RelPath, stat: &Stat) -> bool {
        if stat.kind != Kind::File || !self.rules().awaits_close_of(path) {
            return false;
        }
        let Whereabouts::At { path: place, .. } = self.events.whereabouts(path) else { return false };
        let taken = self.events.taken();
        self.events.open_files.is_before_its_close(path, taken)
            || self.events.open_files.is_open(&place, stat, self.disk.has_writer(&place), self.events.now)
    }

    fn look_and_journal(&mut self, path: &RelPath, occasion: Occasion) -> Result<Looked> {
        let mut seen = self.see(path)?;
        if occasion.may_defer && self.defer(path, occasion, &mut seen) {
            return Ok(Looked::Skipped);
        }
        self.events.end_deferral(path);
        match seen {
            Seen::There { what, replaced } => {
                self.reconcile(path, what, Occasion { replaced: replaced || occasion.replaced, ..occasion })
            }
            Seen::Missing => Ok(Looked::Missing),
            Seen::Deleted => Ok(Looked::Deleted),
            Seen::Superseded => {
                if let Some(node) = self.index.node_at(path)? {
                    self.events.note_unchecked(&node);
                }
                Ok(Looked::Skipped)
            }
            Seen::Unreadable(error) => {
                self.note_fault(error);
                Ok(Looked::Unreadable)
            }
        }
    }

    /// Returns whether the change waits for a later event. If only a part of it does, `seen` is cut back.
    fn defer(&mut self, path: &RelPath, occasion: Occasion, seen: &mut Seen<Sight>) -> bool {
        let stat = match seen {
            Seen::There { what, .. } if what.stat.kind == Kind::Dir => return false,
            Seen::There { what, .. } => Some(&mut what.stat),
            _ => None,
        };
        match self.events.time_change(path, occasion.wrote.is_some(), stat.as_deref().copied()) {
            Timing::Later => true,
            Timing::Now => false,
            Timing::AsItWas(_) if self.rules().is_whole_file(path) => false,
            Timing::AsItWas(then) => {
                if let Some(now) = stat
                    && then.inode == now.inode
                    && then.size < now.size
                {
                    *now = then;
                }
                false
            }
        }
    }

    /// Makes the index agree with `sight`: by continuing the node at `path`, moving one there, or starting one.
    fn reconcile(&mut self, path: &RelPath, mut sight: Sight, occasion: Occasion) -> Result<Looked> {
        let kind = sight.stat.kind;
        if kind == Kind::Special {
            self.chores.push_back(Chore::LogSpecial(path.clone()));
        }
        if kind == Kind::Special || self.rules().excludes(path, kind) {
            self.remove(path, Farewell::Forgotten)?;
            return Ok(Looked::Skipped);
        }
        let known = self.index.node_at(path)?;
        let is_unwritten = |node: &IndexNode| sight.stat.has_contents_of(&node.stat) && occasion.wrote.is_none();
        if !known.as_ref().is_some_and(is_unwritten) && self.is_open(path, &sight.stat) {
            self.events.open_files.hold(path, sight.stat, occasion.replaced, occasion.wrote, self.events.now);
            return Ok(Looked::Skipped);
        }
        if let Some(node) = &known {
            self.await_append(node, &mut sight)?;
            if self.continues_lineage(node, &sight, occasion) {
                self.update(node.clone(), &sight, occasion.wrote)?;
                return Ok(Looked::Present);
            }
            self.remove(path, Farewell::Forgotten)?;
        }
        if let Some(moved) = self.moved_here(path, &sight)? {
            self.rename(moved, path, RenameEvidence::Identity)?;
            self.look(path, Occasion::PLAIN)?;
        } else {
            let arrival = arrivals::of_new(self.rules(), path, &sight, occasion.entrance(), known.as_ref());
            self.create(path, sight, arrival)?;
        }
        Ok(if kind == Kind::Dir { Looked::NewDir } else { Looked::Present })
    }

    fn continues_lineage(&self, node: &IndexNode, sight: &Sight, occasion: Occasion) -> bool {
        if sight.stat.kind == Kind::Dir || node.is_dir() {
            return sight.is_of(node);
        }
        let may_have_changed_unwatched = self.is_cold && !self.run.has_seen(node) && !node.stat.matches(&sight.stat);
        let was_overwritten = occasion.replaced && !self.events.may_have_missed_end_of(node);
        (sight.is_of(node) || was_overwritten) && !may_have_changed_unwatched
    }

    /// Lets a write end that has changed the mtime and not the size, to see whether it is an append.
    fn await_append(&mut self, node: &IndexNode, sight: &mut Sight) -> Result<()> {
        let old = &node.stat;
        let new = &sight.stat;
        if new.kind != Kind::File || !sight.is_of(node) || new.size != old.size || new.meta.mtime == old.meta.mtime {
            return Ok(());
        }
        let seen = self.events.probe(self.disk, &node.path, |disk, place| disk.stat_after_write(place).map(Some))?;
        if let Seen::There { what, .. } = seen
            && what.inode == new.inode
        {
            sight.stat = what;
        }
        Ok(())
    }

    /// The node that the file at `path` was, if it has left its old path without an event that says so.
    pub fn moved_here(&mut self, path: &RelPath, sight: &Sight) -> Result<Option<IndexNode>> {
        let Some(identity) = sight.identity else { return Ok(None) };
        let Some(node) = self.index.node_with_identity(identity)? else { return Ok(None) };
        if !sight.is_of(&node) || path.is_within(&node.path) || node.path.is_within(path) {
            return Ok(None);
        }
        Ok(match self.see(&node.path)? {
            Seen::Missing | Seen::Deleted => Some(node),
            Seen::There { what, .. } if !what.is_of(&node) => Some(node),
            _ => None,
        })
    }

    fn create(&mut self, path: &RelPath, sight: Sight, arrival: Option<Arrival>) -> Result<()> {
        let id = self.index.counters().last + 1;
        let mut node = IndexNode {
            id,
            path: path.clone(),
            stat: sight.stat,
            identity: sight.identity,
            link_target: sight.link_target,
            xattrs: sight.xattrs,
            latest: None,
            touched: [0; 2],
            rewritten: 0,
            replaced: id,
            seen: id,
            heard: self.events.heard(),
            arrival,
            arrived: id,
            ending: None,
        };
        let lane = self.rules().lane_for(path, node.stat.kind);
        let size = node.data_bytes();
        self.journal(&mut node, lane, Change::Whole { size })?;
        self.index.link(&node)?;
        self.index.save_node(&node)
    }

    /// Journals a change within a lineage. `wrote` is the number of an event that reported a write.
    fn update(&mut self, mut node: IndexNode, sight: &Sight, wrote: Option<u64>) -> Result<()> {
        // One long write sets the file's times when it starts, and is reported when it ends.
        let is_after_last_look = |number| !self.run.has_seen(&node) || number >= node.heard;
        let was_written = sight.stat.kind == Kind::File && wrote.is_some_and(is_after_last_look);
        let is_relayed_arrival = sight.arrival != 0 && node.arrival.is_none_or(|known| known.token != sight.arrival);
        if node.stat.matches(&sight.stat) && node.xattrs == sight.xattrs && !was_written && !is_relayed_arrival {
            return Ok(());
        }
        let arrival = arrivals::of_changed(self.rules(), &node, sight, was_written);
        let has_arrived = std::mem::replace(&mut node.arrival, arrival) != arrival;
        if node.is_dir() {
            self.journal_dir_change(&mut node, sight)?;
        } else {
            self.journal_file_change(&mut node, sight, has_arrived)?;
        }
        if has_arrived {
            node.arrived = self.index.counters().last;
        }
        if !sight.is_of(&node) {
            node.replaced = self.index.counters().last;
        }
        if node.identity != sight.identity {
            self.index.unlink(&node)?;
            node.identity = sight.identity;
            self.index.link(&node)?;
        }
        node.stat = sight.stat;
        node.seen = self.index.counters().last;
        node.heard = self.events.heard();
        node.link_target.clone_from(&sight.link_target);
        node.xattrs.clone_from(&sight.xattrs);
        self.index.save_node(&node)
    }

    fn journal_dir_change(&mut self, node: &mut IndexNode, sight: &Sight) -> Result<()> {
        let position = self.journal(node, Lane::Ordered, Change::Touch)?;
        let but_for_mtime = Meta { mtime: node.stat.meta.mtime, ..sight.stat.meta };
        let changes_access = but_for_mtime != node.stat.meta || node.xattrs != sight.xattrs;
        if changes_access {
            self.index.set_barrier(&node.path, Some(position))?;
        }
        Ok(())
    }

    fn journal_file_change(&mut self, node: &mut IndexNode, sight: &Sight, has_arrived: bool) -> Result<()> {
        let new = &sight.stat;
        let lane = self.rules().lane_for(&node.path, new.kind);
        if new.kind == Kind::File
            && sight.is_of(node)
            && !(has_arrived && self.rules().awaits_close_of(&node.path))
            && let Some(growth) = appended_bytes(&node.stat, new)
        {
            for step in 0..growth.div_ceil(MOST_TAIL_BYTES).max(1) {
                let from = node.stat.size + step * MOST_TAIL_BYTES;
                self.journal(node, lane, Change::Tail { from, size: new.size.min(from + MOST_TAIL_BYTES) })?;
            }
        } else {
            let size = if new.kind == Kind::File { new.size } else { 0 };
            self.journal(node, lane, Change::Whole { size })?;
        }
        Ok(())
    }

    /// Ends the node at `path` and all under it, deepest first.
    pub fn remove(&mut self, path: &RelPath, farewell: Farewell) -> Result<()> {
        let mut dirs = Vec::new();
        let mut after = None;
        while let nodes = self.index.nodes_under(path, after.as_ref(), NODES_PER_READ)?
            && let Some(last) = nodes.last()
        {
            after = Some(last.path.clone());
            for node in nodes {
                if node.is_dir() {
                    dirs.push(node);
                } else {
                    self.index.unlink(&node)?;
                    self.end_unlinked(node, farewell)?;
                }
            }
        }
        for dir in dirs.into_iter().rev() {
            self.index.unlink(&dir)?;
            self.end_unlinked(dir, farewell)?;
        }
        Ok(())
    }

    pub(super) fn end_unlinked(&mut self, node: IndexNode, farewell: Farewell) -> Result<()> {
        let fate = self.fate_of(&node, farewell)?;
        self.journal_end(node, fate, farewell)
    }

    fn fate_of(&mut self, node: &IndexNode, farewell: Farewell) -> Result<Fate> {
        let is_deleted = farewell == Farewell::Deleted;
        let propagate = is_deleted && (self.rules().propagate_deletes || self.disk.was_deleted_upstream(&node.path));
        if node.stat.kind == Kind::File
            && let Some(database) = companions::database_of(&node.path)
            && let Seen::There { what: database, .. } = self.see(&database)?
            && (is_deleted || !self.is_still_replicated(&node.path)?)
        {
            let was_watched = is_deleted && self.disk.was_spent(node, &database.stat);
            return Ok(Fate::Companion { was_watched, propagate });
        }
        Ok(if propagate { Fate::Goes } else { Fate::Stays })
    }

    /// Whether a file at this path is about to start a new lineage.
    fn is_still_replicated(&mut self, path: &RelPath) -> Result<bool> {
        Ok(matches!(self.see(path)?, Seen::There { .. }) && !self.rules().excludes(path, Kind::File))
    }

    pub(super) fn journal_end(&mut self, mut node: IndexNode, fate: Fate, farewell: Farewell) -> Result<()> {
        let lane = node.lane();
        let position = self.journal(&mut node, lane, Change::Delete(fate))?;
        node.ending = Some(Ending { position, vanished: farewell == Farewell::Deleted });
        self.index.save_node(&node)
    }
}
