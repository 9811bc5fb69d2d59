//! Finds every difference between the disk and the index, a few paths at a time, so that live
//! changes do not wait behind it. What it finds is journaled by mtime and then name.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;

use super::events::Whereabouts;
use super::index::Nodes;
use super::prune;
use super::recorder::{Farewell, Looked, Reason, Recorder, Seen};
use crate::store::{Walk, WalkEntry, stat_of};
use crate::wire::{Kind, RelPath, Timestamp};

const KNOWN_PER_STEP: usize = 64;
/// Missing files sort after all others, because one of those may turn out to be where they went.
const LAST: Timestamp = Timestamp { seconds: i64::MAX, nanos: 0 };

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

enum Phase {
    Start,
    /// Looking for names that the index lacks.
    Walking(Walk),
    /// Looking at each node that it has.
    Checking {
        after: Option<RelPath>,
    },
    Renaming,
    Journaling,
}

pub struct Scan {
    id: u64,
    pub top: RelPath,
    pub started: Instant,
    phase: Phase,
    /// About how many paths it has worked on.
    pub spent: usize,
    /// Where each node that was renamed without an event is now.
    moves: HashMap<u64, RelPath>,
}

impl Scan {
    pub fn new(top: RelPath) -> Self {
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            top,
            started: Instant::now(),
            phase: Phase::Start,
            spent: 0,
            moves: HashMap::new(),
        }
    }

    pub fn has_begun(&self) -> bool {
        !matches!(self.phase, Phase::Start)
    }

    /// Works on up to about `budget` paths. Returns true when the scan is complete.
    pub fn advance(&mut self, recorder: &mut Recorder<'_, '_>, budget: usize) -> Result<bool> {
        let limit = self.spent.saturating_add(budget);
        while self.spent < limit {
            self.spent += 1;
            match &mut self.phase {
                Phase::Start => self.start(recorder)?,
                Phase::Walking(walk) => match walk.next() {
                    Some(Ok(found)) => self.visit(recorder, found)?,
                    Some(Err(error)) => recorder.master.note_fault(&error),
                    None => self.phase = Phase::Checking { after: None },
                },
                Phase::Checking { after } => {
                    let after = after.take();
                    self.spent += self.check_known(recorder, after)?;
                }
                Phase::Renaming => match self.moves.keys().next() {
                    Some(&node) => self.rename(recorder, node)?,
                    None => self.phase = Phase::Journaling,
                },
                Phase::Journaling => match recorder.index.pop_found(self.id)? {
                    Some(path) => journal(recorder, &path)?,
                    None => {
                        recorder.master.clear_faults(&self.top, self.started);
                        return Ok(true);
                    }
                },
            }
        }
        Ok(false)
    }

    fn start(&mut self, recorder: &mut Recorder<'_, '_>) -> Result<()> {
        self.started = Instant::now();
        // On NFS this drops the names that are cached for the top, as a look does for any other directory.
        let _ = stat_of(recorder.master.tree.root());
        if let Some(above) = look_above(recorder, &self.top)? {
            self.top = above;
        }
        let mut walk = Walk::new(&recorder.master.tree);
        walk.shows_reserved = true;
        self.phase = Phase::Walking(walk);
        let kind = match recorder.see(&self.top)? {
            Seen::There { what, .. } => what.stat.kind,
            Seen::Unreadable(error) if !recorder.events.is_excluded(&self.top, false) => {
                recorder.master.note_fault(&error);
                Kind::File
            }
            _ => Kind::File,
        };
        self.visit(recorder, WalkEntry { path: self.top.clone(), kind })
    }

    fn visit(&mut self, recorder: &mut Recorder<'_, '_>, WalkEntry { path, kind }: WalkEntry) -> Result<()> {
        if let Some(restored) = prune::restore_if_set_aside(recorder, &path) {
            return self.note(recorder, &restored);
        }
        if recorder.events.is_excluded(&path, kind == Kind::Dir) {
            return Ok(());
        }
        if kind != Kind::Dir {
            return if recorder.index.has_name(&path)? { Ok(()) } else { self.note(recorder, &path) };
        }
        let present =
            path.is_root() || matches!(recorder.look(&path, Reason::default())?, Looked::NewDir | Looked::Present);
        // A directory with a rename in the queue is scanned when that is applied.
        let at_rest = recorder.events.whereabouts(&path) == Whereabouts::At { path: path.clone(), replaced: false };
        if let (true, Ok(dir), Phase::Walking(walk)) =
            (present && at_rest, recorder.master.tree.dir(&path), &mut self.phase)
        {
            // The watch comes first, so that nothing falls between it and the listing.
            recorder.events.watches.add(&dir, &path);
            walk.descend(path);
        }
        Ok(())
    }

    /// Puts a path that differs from the index in line.
    fn note(&mut self, recorder: &mut Recorder<'_, '_>, path: &RelPath) -> Result<()> {
        match recorder.see(path)? {
            Seen::There { what, .. } => {
                if let Some(node) = recorder.moved_here(path, &what)? {
                    self.moves.insert(node.id, path.clone());
                }
                recorder.index.push_found(self.id, what.stat.meta.mtime, path)
            }
            Seen::Missing | Seen::Unreadable(_) => recorder.index.push_found(self.id, LAST, path),
            Seen::Deleted | Seen::Superseded => Ok(()),
        }
    }

    fn check_known(&mut self, recorder: &mut Recorder<'_, '_>, after: Option<RelPath>) -> Result<usize> {
        let nodes = recorder.index.nodes_under(&self.top, after.as_ref(), KNOWN_PER_STEP)?;
        let mut parent = None;
        for node in &nodes {
            if parent.as_ref().is_none_or(|(path, _)| *path != node.path.parent()) {
                parent = Some((node.path.parent(), recorder.master.tree.dir(&node.path.parent()).ok()));
            }
            let now = parent.as_ref().and_then(|(_, dir)| dir.as_ref()?.stat(&node.path).ok()?);
            let is_lost_and_found =
                parent.as_ref().and_then(|(_, dir)| dir.as_ref()).is_some_and(|dir| dir.is_lost_and_found(&node.path));
            if is_lost_and_found || recorder.events.is_excluded(&node.path, node.stat.kind == Kind::Dir) {
                recorder.remove(&node.path, Farewell::Forgotten)?;
            } else if now.is_none_or(|now| !now.matches(&node.stat)) {
                self.note(recorder, &node.path)?;
            }
        }
        self.phase = nodes.last().map_or(Phase::Renaming, |last| Phase::Checking { after: Some(last.path.clone()) });
        Ok(nodes.len())
    }

    /// Replays one rename, after those that made room for it, as in a rotation.
    fn rename(&mut self, recorder: &mut Recorder<'_, '_>, first: u64) -> Result<()> {
        let (mut chain, mut next) = (Vec::new(), Some(first));
        while let Some(to) = next.and_then(|node| self.moves.remove(&node)) {
            next = recorder.index.node_at(&to)?.map(|occupant| occupant.id);
            chain.push(to);
        }
        for to in chain.into_iter().rev() {
            if let Seen::There { what, .. } = recorder.see(&to)?
                && let Some(node) = recorder.moved_here(&to, &what)?
            {
                recorder.rename(node, &to, false)?;
            }
        }
        Ok(())
    }
}

fn journal(recorder: &mut Recorder<'_, '_>, path: &RelPath) -> Result<()> {
    let cold = recorder.master.is_cold();
    match recorder.look(path, Reason { may_defer: true, ..Reason::default() })? {
        // What became of it while the master was down is unknown, so its replicas are left alone.
        Looked::Missing | Looked::Unreadable if cold => recorder.remove(path, Farewell::Forgotten),
        Looked::Missing => {
            // If it was only unmounted, this forgets it, and there is nothing left to delete.
            look_above(recorder, path)?;
            recorder.remove(path, Farewell::Deleted)
        }
        _ => Ok(()),
    }
}

/// Returns the first directory above `path` that is new, or was swapped or unmounted.
fn look_above(recorder: &mut Recorder<'_, '_>, path: &RelPath) -> Result<Option<RelPath>> {
    for above in path.parent().ancestry().collect::<Vec<_>>().into_iter().rev() {
        if recorder.look(&above, Reason::default())? == Looked::NewDir {
            return Ok(Some(above));
        }
    }
    Ok(None)
}
