//! Compares a path with what the index says of it, and journals the difference.
//!
//! This is where a lineage begins and ends. It continues only across changes that the master was
//! running to see, because a subordinate will overwrite bytes for it.

use anyhow::Result;
use rustix::fs::OFlags;

use super::events::{Events, Turn, Whereabouts};
use super::index::{Change, Fate, Gone, MOST_TAIL_BYTES, Node, Nodes, Writer};
use super::{Master, Rules};
use crate::store::attributes::read_dir_xattrs;
use crate::store::{self, Dir, Doing, companions, writers};
use crate::wire::control::Lane;
use crate::wire::{Kind, Meta, RelPath, Stat, Xattrs};

/// Growth beyond this, and beyond the old size, is sent as a whole file: that skips holes in one
/// step, and writes each byte once.
const LARGE_GROWTH_BYTES: u64 = 4 * MOST_TAIL_BYTES;
const PAGE: usize = 1024;

pub struct Sight {
    pub stat: Stat,
    pub identity: Option<u64>,
    link_target: Vec<u8>,
    xattrs: Xattrs,
}

impl Sight {
    fn of(dir: &Dir, path: &RelPath) -> store::Result<Option<Self>> {
        let Some(stat) = dir.stat(path)?.filter(|_| !dir.is_lost_and_found(path)) else { return Ok(None) };
        let link_target = if stat.kind == Kind::Symlink { dir.read_link(path)? } else { Vec::new() };
        // The roots of two file systems can have the same inode number and handle.
        let mount = if stat.kind == Kind::Dir { dir.mounted_at(path) } else { None };
        let identity = mount.map_or_else(|| dir.identity(path), Some);
        let xattrs = match stat.kind {
            Kind::Dir => read_dir_xattrs(&dir.child(path)?).doing("read the attributes of", path)?,
            _ => Xattrs::new(),
        };
        Ok(Some(Self { stat, identity, link_target, xattrs }))
    }

    pub fn is_of(&self, node: &Node) -> bool {
        (self.stat.kind, self.stat.inode, self.identity) == (node.stat.kind, node.stat.inode, node.identity)
    }
}

pub enum Seen<T> {
    There {
        what: T,
        replaced: bool,
    },
    /// Nothing is there, and no event says why.
    Missing,
    /// A queued event will deal with it.
    Deleted,
    Superseded,
    Unreadable(store::Error),
}

/// Why a path is being looked at.
#[derive(Clone, Copy, Default)]
pub struct Reason {
    /// The position of an event that reported a write.
    pub wrote: Option<u64>,
    /// An event said that another file was renamed over it.
    pub replaced: bool,
    /// It may wait for a later event of the same file.
    pub may_defer: bool,
}

#[derive(Debug, PartialEq)]
pub enum Looked {
    /// A directory that is new at this path, so that its entries are unknown.
    NewDir,
    Present,
    Missing,
    Deleted,
    Unreadable,
    Skipped,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Farewell {
    /// It was deleted while we watched.
    Deleted,
    /// Its replicas stay whatever `PROPAGATE_DELETES` says.
    Forgotten,
}

pub struct Recorder<'a, 'w> {
    pub master: &'a Master,
    pub rules: &'a Rules,
    pub index: &'a mut Writer<'w>,
    pub events: &'a mut Events,
}

/// Runs `probe` on the file that the index has at `path`, wherever it is by now.
pub fn probe<T>(
    master: &Master,
    events: &mut Events,
    path: &RelPath,
    probe: impl Fn(&Dir, &RelPath) -> store::Result<Option<T>>,
) -> Result<Seen<T>> {
    loop {
        let before = events.whereabouts(path);
        let (place, replaced) = match &before {
            Whereabouts::At { path, replaced } => (path, *replaced),
            Whereabouts::Deleted => return Ok(Seen::Deleted),
            Whereabouts::Superseded => return Ok(Seen::Superseded),
        };
        let found = master.tree.dir(&place.parent()).and_then(|dir| probe(&dir, place));
        // It counts only if nothing was renamed while we looked.
        events.pump()?;
        if events.whereabouts(path) == before {
            return Ok(match found {
                Ok(Some(what)) => Seen::There { what, replaced },
                Err(error) if !error.is_absence() => Seen::Unreadable(error),
                _ => Seen::Missing,
            });
        }
    }
}

impl Recorder<'_, '_> {
    pub fn see(&mut self, path: &RelPath) -> Result<Seen<Sight>> {
        probe(self.master, self.events, path, Sight::of)
    }

    fn lane_for(&self, path: &RelPath, kind: Kind) -> Lane {
        if kind != Kind::Dir && self.rules.priority.matches(path.as_path(), false) {
            Lane::Urgent
        } else {
            Lane::Ordered
        }
    }

    pub fn look(&mut self, path: &RelPath, reason: Reason) -> Result<Looked> {
        let mut seen = self.see(path)?;
        let stat = if let Seen::There { what, .. } = &mut seen { Some(&mut what.stat) } else { None };
        let is_dir = stat.as_ref().is_some_and(|stat| stat.kind == Kind::Dir);
        if reason.may_defer && !is_dir {
            match (self.events.turn_of(path, reason.wrote.is_some(), stat.as_deref().copied()), stat) {
                (Turn::Later, _) => return Ok(Looked::Skipped),
                (Turn::AsItWas(then), Some(now)) if then.inode == now.inode && then.size < now.size => *now = then,
                _ => {}
            }
        }
        self.events.end_deferral(path);
        let (mut sight, replaced) = match seen {
            Seen::There { what, replaced } => (what, replaced || reason.replaced),
            Seen::Missing => return Ok(Looked::Missing),
            Seen::Deleted => return Ok(Looked::Deleted),
            Seen::Superseded => return Ok(Looked::Skipped),
            Seen::Unreadable(error) => {
                self.master.note_fault(&error);
                return Ok(Looked::Unreadable);
            }
        };
        if sight.stat.kind == Kind::Special || self.events.is_excluded(path, is_dir) {
            if sight.stat.kind == Kind::Special {
                self.master.note_special(path);
            }
            self.remove(path, Farewell::Forgotten)?;
            return Ok(Looked::Skipped);
        }
        if let Some(node) = self.index.node_at(path)? {
            self.await_append(&node, &mut sight)?;
            let continues = sight.is_of(&node) || (replaced && !is_dir && node.stat.kind != Kind::Dir);
            if continues && self.update(node, &sight, reason.wrote)? {
                return Ok(Looked::Present);
            }
            self.remove(path, Farewell::Forgotten)?;
        }
        if let Some(moved) = self.moved_here(path, &sight)? {
            self.rename(moved, path, false)?;
            self.look(path, Reason::default())?;
        } else {
            self.create(path, sight)?;
        }
        Ok(if is_dir { Looked::NewDir } else { Looked::Present })
    }

    /// Lets a write end that has changed the mtime and not the size, to see whether it is an append.
    fn await_append(&mut self, node: &Node, sight: &mut Sight) -> Result<()> {
        let old = &node.stat;
        let new = &sight.stat;
        if new.kind != Kind::File || !sight.is_of(node) || new.size != old.size || new.meta.mtime == old.meta.mtime {
            return Ok(());
        }
        let look = |dir: &Dir, path: &RelPath| {
            writers::stat_after_write(&dir.open(path, OFlags::RDONLY)?.0).map(Some).doing("look at", path)
        };
        if let Seen::There { what, .. } = probe(self.master, self.events, &node.path, look)?
            && what.inode == new.inode
        {
            sight.stat = what;
        }
        Ok(())
    }

    /// The node that this file was, if it has left its old path without an event that says so.
    pub fn moved_here(&mut self, path: &RelPath, sight: &Sight) -> Result<Option<Node>> {
        let known = sight.identity.map(|identity| self.index.node_with_identity(identity)).transpose()?.flatten();
        let Some(node) =
            known.filter(|node| sight.is_of(node) && !path.is_within(&node.path) && !node.path.is_within(path))
        else {
            return Ok(None);
        };
        Ok(match self.see(&node.path)? {
            Seen::Missing | Seen::Deleted => Some(node),
            Seen::There { what, .. } if !what.is_of(&node) => Some(node),
            _ => None,
        })
    }

    fn create(&mut self, path: &RelPath, Sight { stat, identity, link_target, xattrs }: Sight) -> Result<()> {
        let (id, heard) = (self.index.counters.last + 1, self.events.heard());
        let mut node = Node {
            id,
            path: path.clone(),
            stat,
            identity,
            link_target,
            xattrs,
            latest: None,
            touched: [0; 2],
            rewritten: 0,
            seen: id,
            heard,
            gone: None,
        };
        let size = node.data_bytes();
        self.index.journal(&mut node, self.lane_for(path, stat.kind), Change::Whole { size })?;
        self.index.link(&node)?;
        self.index.save(&node)
    }

    /// Returns false if the change ends the node's lineage.
    fn update(&mut self, mut node: Node, sight: &Sight, wrote: Option<u64>) -> Result<bool> {
        let (old, new) = (node.stat, sight.stat);
        let seen_in_this_run = node.seen > self.master.index.run_start;
        // One long write stamps the file when it starts, and is reported when it ends.
        let written_since =
            new.kind == Kind::File && wrote.is_some_and(|position| !seen_in_this_run || position >= node.heard);
        if old.matches(&new) && node.xattrs == sight.xattrs && !written_since {
            return Ok(true);
        }
        if new.kind != Kind::Dir && !seen_in_this_run && self.master.is_cold() && !old.matches(&new) {
            return Ok(false);
        }
        let lane = self.lane_for(&node.path, new.kind);
        let same_file = sight.is_of(&node) && new.kind == Kind::File;
        let growth = new.size.checked_sub(old.size).filter(|&growth| growth > 0 || new.meta.mtime == old.meta.mtime);
        match growth {
            _ if new.kind == Kind::Dir => {
                let position = self.index.journal(&mut node, lane, Change::Touch)?;
                if (Meta { mtime: old.meta.mtime, ..new.meta }) != old.meta || node.xattrs != sight.xattrs {
                    self.index.guard_dir(&node.path, position)?;
                }
            }
            Some(growth) if same_file && growth <= LARGE_GROWTH_BYTES.max(old.size).min(1024 * MOST_TAIL_BYTES) => {
                for step in 0..growth.div_ceil(MOST_TAIL_BYTES).max(1) {
                    let from = old.size + step * MOST_TAIL_BYTES;
                    self.index.journal(
                        &mut node,
                        lane,
                        Change::Tail { from, size: new.size.min(from + MOST_TAIL_BYTES) },
                    )?;
                }
            }
            _ => drop(self.index.journal(
                &mut node,
                lane,
                Change::Whole { size: if new.kind == Kind::File { new.size } else { 0 } },
            )?),
        }
        if node.identity != sight.identity {
            self.index.unlink(&node)?;
            node.identity = sight.identity;
            self.index.link(&node)?;
        }
        (node.stat, node.seen, node.heard) = (new, self.index.counters.last, self.events.heard());
        node.link_target.clone_from(&sight.link_target);
        node.xattrs.clone_from(&sight.xattrs);
        self.index.save(&node).map(|()| true)
    }

    /// Ends the node at `path` and all under it, deepest first.
    pub fn remove(&mut self, path: &RelPath, farewell: Farewell) -> Result<()> {
        let mut dirs = Vec::new();
        let mut after = None;
        while let nodes = self.index.nodes_under(path, after.as_ref(), PAGE)?
            && let Some(last) = nodes.last()
        {
            after = Some(last.path.clone());
            for node in nodes {
                if node.stat.kind == Kind::Dir { dirs.push(node) } else { self.end(node, farewell)? }
            }
        }
        dirs.into_iter().rev().try_for_each(|node| self.end(node, farewell))
    }

    fn end(&mut self, node: Node, farewell: Farewell) -> Result<()> {
        self.index.unlink(&node)?;
        self.bury(node, farewell)
    }

    fn bury(&mut self, node: Node, farewell: Farewell) -> Result<()> {
        let fate = self.fate_of(&node, farewell)?;
        self.journal_end(node, fate, farewell == Farewell::Deleted)
    }

    fn fate_of(&mut self, node: &Node, farewell: Farewell) -> Result<Fate> {
        let is_deleted = farewell == Farewell::Deleted;
        let propagate = is_deleted && self.rules.propagate_deletes;
        if let Some(database) = companions::database_of(&node.path).filter(|_| node.stat.kind == Kind::File)
            && let Seen::There { what: database, .. } = self.see(&database)?
            && (is_deleted || !self.is_still_replicated(&node.path)?)
        {
            let was_watched = is_deleted && companions::was_spent(&node.path, &node.stat, &database.stat);
            return Ok(Fate::Companion { was_watched, propagate });
        }
        Ok(if propagate { Fate::Goes } else { Fate::Stays })
    }

    /// Whether a file at this path is about to start a new lineage.
    fn is_still_replicated(&mut self, path: &RelPath) -> Result<bool> {
        Ok(matches!(self.see(path)?, Seen::There { .. }) && !self.events.is_excluded(path, false))
    }

    fn journal_end(&mut self, mut node: Node, fate: Fate, vanished: bool) -> Result<()> {
        let lane = node.lane();
        let at = self.index.journal(&mut node, lane, Change::Delete(fate))?;
        node.gone = Some(Gone { at, vanished });
        self.index.save(&node)
    }

    /// `overwrote` says that we saw the rename replace what was at `to`.
    pub fn rename(&mut self, mut node: Node, to: &RelPath, overwrote: bool) -> Result<()> {
        let (from, lane, is_dir) = (node.path.clone(), node.lane(), node.stat.kind == Kind::Dir);
        if lane == Lane::Ordered && self.lane_for(to, node.stat.kind) == Lane::Urgent {
            return self.supersede(node, to, overwrote);
        }
        let victim = self.index.node_at(to)?.filter(|victim| overwrote && !is_dir && victim.stat.kind != Kind::Dir);
        match &victim {
            Some(victim) => self.index.unlink(victim)?,
            None => self.remove(to, Farewell::Forgotten)?,
        }
        self.index.unlink(&node)?;
        node.path = to.clone();
        let replaces = victim.as_ref().map_or(0, |victim| victim.id);
        self.index.journal(&mut node, lane, Change::Rename { from: from.clone(), is_dir, replaces })?;
        victim.map(|victim| self.bury(victim, Farewell::Forgotten)).transpose()?;
        self.settle_moved(node)?;
        while is_dir
            && let nodes = self.index.nodes_under(&from, None, PAGE)?
            && !nodes.is_empty()
        {
            for mut below in nodes {
                self.index.unlink(&below)?;
                match below.path.rebased(&from, to) {
                    Some(path) => {
                        below.path = path;
                        self.settle_moved(below)?;
                    }
                    None => self.bury(below, Farewell::Forgotten)?,
                }
            }
        }
        Ok(())
    }

    /// For a rename to a `PRIORITY` name, which cannot wait for the old name to arrive. The file is sent
    /// anew, and the old name goes only after that, because it may hold the replica's only copy.
    fn supersede(&mut self, node: Node, to: &RelPath, overwrote: bool) -> Result<()> {
        self.index.unlink(&node)?;
        let looked = self.look(to, Reason { replaced: overwrote, ..Reason::default() })?;
        let successor = self.index.node_at(to)?.filter(|_| looked == Looked::Present).map(|new| new.id);
        let propagate = self.rules.propagate_deletes;
        let fate = match looked {
            Looked::Deleted if propagate => Fate::Goes,
            _ => Fate::Superseded { to: to.clone(), successor, propagate },
        };
        self.journal_end(node, fate, looked == Looked::Deleted)
    }

    /// Each moved node gets an entry under its new path. That outlives the rename in the journal,
    /// and mends a replica on which the rename did nothing.
    fn settle_moved(&mut self, mut node: Node) -> Result<()> {
        let lane = node.lane();
        let size = node.data_bytes();
        self.index.journal(&mut node, lane, Change::Moved { size })?;
        self.index.link(&node)?;
        self.index.save(&node)
    }
}
