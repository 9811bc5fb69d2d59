//! Finds every difference between the disk and the index, a few paths at a time, so that live
//! changes do not wait behind it. What a scan finds is journalled by mtime and then by name.
//! This module touches only the [`Recorder`] that it is given.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use super::disk::{DirWalk, Glance, ListedName, Watching};
use super::events::{Seen, Whereabouts};
use super::recorder::{Farewell, Looked, Occasion, Recorder, RenameEvidence};
use crate::wire::{Kind, RelPath, Timestamp};

/// So many paths are looked at side by side.
const PATHS_PER_STEP: usize = 1024;
/// Missing files sort after all others, because one of those may turn out to be where they went.
const AFTER_ALL_OTHERS: Timestamp = Timestamp { seconds: i64::MAX, nanos: 0 };

/// A scan goes through these in order.
enum ScanPhase {
    Unstarted,
    /// Looking for names that the index lacks.
    Walking(Box<dyn DirWalk>),
    /// Looking at each node that the index has.
    Checking {
        after: Option<RelPath>,
    },
    /// Journalling the renames that were recognised.
    Renaming,
    /// Journalling all other differences.
    Journalling,
}

pub struct Scan {
    /// Keeps this scan's findings apart from those of others.
    id: u64,
    pub top: RelPath,
    pub started_at: Option<Instant>,
    /// About how many paths the scan has worked on.
    pub spent_paths: usize,
    phase: ScanPhase,
    /// How often faults had been met before the scan started.
    earlier_fault_meetings: u64,
    /// How often events had been lost before the scan started.
    earlier_losses: u64,
    /// Where each node that was renamed without an event is now.
    moves: BTreeMap<u64, RelPath>,
    /// Files that the walk has met, and that have yet to be looked up in the index.
    listed: Vec<RelPath>,
}

impl Scan {
    pub fn new(id: u64, top: RelPath) -> Self {
        Self {
            id,
            top,
            started_at: None,
            spent_paths: 0,
            phase: ScanPhase::Unstarted,
            earlier_fault_meetings: 0,
            earlier_losses: 0,
            moves: BTreeMap::new(),
            listed: Vec::new(),
        }
    }

    pub fn has_started(&self) -> bool {
        self.started_at.is_some()
    }

    /// Works on up to about `budget_paths`. Returns true when the scan is complete.
    pub fn advance(&mut self, recorder: &mut Recorder<'_>, budget_paths: usize) -> Result<bool> {
        let limit = self.spent_paths.saturating_add(budget_paths);
        while self.spent_paths < limit {
            self.spent_paths += 1;
            match &mut self.phase {
                ScanPhase::Unstarted => self.start(recorder)?,
                ScanPhase::Walking(walk) => match walk.next_name() {
                    Some(Ok(name)) => self.visit(recorder, name)?,
                    Some(Err(error)) => recorder.note_fault(error),
                    None => {
                        self.note_new_names(recorder)?;
                        self.phase = ScanPhase::Checking { after: None };
                    }
                },
                ScanPhase::Checking { after } => {
                    let after = after.take();
                    self.check_known(recorder, after)?;
                }
                ScanPhase::Renaming => match self.moves.keys().next() {
                    Some(&node) => self.replay_rename(recorder, node)?,
                    None => self.phase = ScanPhase::Journalling,
                },
                ScanPhase::Journalling => {
                    let paths = recorder.index.pop_found(self.id, PATHS_PER_STEP)?;
                    if paths.is_empty() {
                        recorder.faults.clear_unmet(&self.top, self.earlier_fault_meetings);
                        if self.top.is_root() {
                            recorder.events.note_full_scan(self.earlier_losses);
                        }
                        return Ok(true);
                    }
                    self.spent_paths += paths.len();
                    recorder.see_each(&paths, journal_found)?;
                }
            }
        }
        // Events may be applied before the scan goes on, and the paths would then be out of date.
        self.note_new_names(recorder)?;
        Ok(false)
    }

    fn start(&mut self, recorder: &mut Recorder<'_>) -> Result<()> {
        self.started_at = Some(recorder.events.now.instant);
        self.earlier_fault_meetings = recorder.faults.meetings();
        self.earlier_losses = recorder.events.losses_behind();
        self.phase = ScanPhase::Walking(recorder.disk.start_walk());
        if let Some(above) = look_above(recorder, &self.top)? {
            self.top = above;
        }
        let kind = match recorder.see(&self.top)? {
            Seen::There { what, .. } => what.stat.kind,
            Seen::Unreadable(error) if !recorder.rules().excludes(&self.top, Kind::File) => {
                recorder.note_fault(error);
                Kind::File
            }
            _ => Kind::File,
        };
        self.visit(recorder, ListedName { path: self.top.clone(), kind })
    }

    fn visit(&mut self, recorder: &mut Recorder<'_>, ListedName { path, kind }: ListedName) -> Result<()> {
        let path_of = |identity| Some(recorder.index.node_with_identity(identity).ok()??.path);
        if let Some(restored) = recorder.disk.restore_if_set_aside(&path, &path_of) {
            return self.note_difference(recorder, &restored);
        }
        if recorder.rules().excludes(&path, kind) {
            return Ok(());
        }
        if kind == Kind::Dir {
            return self.enter(recorder, path);
        }
        self.listed.push(path);
        if self.listed.len() >= PATHS_PER_STEP {
            self.note_new_names(recorder)?;
        }
        Ok(())
    }

    fn enter(&mut self, recorder: &mut Recorder<'_>, dir: RelPath) -> Result<()> {
        let is_present =
            dir.is_root() || matches!(recorder.look(&dir, Occasion::PLAIN)?, Looked::NewDir | Looked::Present);
        // A directory with a rename in the queue is scanned when that rename is applied.
        let is_at_rest = recorder.events.whereabouts(&dir) == Whereabouts::At { path: dir.clone(), replaced: false };
        if !is_present || !is_at_rest {
            return Ok(());
        }
        // The watch comes first, so that nothing falls between it and the listing.
        match recorder.disk.watch(&dir) {
            Watching::Watched(watch) => recorder.events.watches.attach(dir.clone(), watch),
            Watching::Refused => {}
            Watching::Unreachable => return Ok(()),
        }
        if let ScanPhase::Walking(walk) = &mut self.phase {
            walk.descend(dir);
        }
        Ok(())
    }

    fn note_new_names(&mut self, recorder: &mut Recorder<'_>) -> Result<()> {
        let mut paths = std::mem::take(&mut self.listed);
        let mut are_named = recorder.index.are_named(&paths)?.into_iter();
        paths.retain(|_| are_named.next() == Some(false));
        recorder.see_each(&paths, |recorder, path| self.note_difference(recorder, path))
    }

    /// Puts a path that differs from the index in line to be journalled.
    fn note_difference(&mut self, recorder: &mut Recorder<'_>, path: &RelPath) -> Result<()> {
        match recorder.see(path)? {
            Seen::There { what, .. } => {
                if let Some(node) = recorder.moved_here(path, &what)? {
                    self.moves.insert(node.id, path.clone());
                }
                recorder.index.push_found(self.id, what.stat.meta.mtime, path)
            }
            Seen::Missing | Seen::Unreadable(_) => recorder.index.push_found(self.id, AFTER_ALL_OTHERS, path),
            Seen::Deleted | Seen::Superseded => Ok(()),
        }
    }

    fn check_known(&mut self, recorder: &mut Recorder<'_>, after: Option<RelPath>) -> Result<()> {
        let nodes = recorder.index.nodes_under(&self.top, after.as_ref(), PATHS_PER_STEP)?;
        let mut changed = Vec::new();
        for (node, glance) in nodes.iter().zip(recorder.disk.glance(&nodes)) {
            let is_unchanged = matches!(&glance, Glance::Found(stat) if stat.matches(&node.stat));
            if matches!(glance, Glance::LostAndFound) || recorder.rules().excludes(&node.path, node.stat.kind) {
                recorder.remove(&node.path, Farewell::Forgotten)?;
            } else if !is_unchanged {
                changed.push(node.path.clone());
            }
        }
        recorder.see_each(&changed, |recorder, path| self.note_difference(recorder, path))?;
        self.spent_paths += nodes.len();
        self.phase = match nodes.last() {
            Some(last) => ScanPhase::Checking { after: Some(last.path.clone()) },
            None => ScanPhase::Renaming,
        };
        Ok(())
    }

    /// Replays the rename of one node, after those that made room for it, as in a rotation.
    fn replay_rename(&mut self, recorder: &mut Recorder<'_>, node: u64) -> Result<()> {
        let mut chain = Vec::new();
        let mut next = Some(node);
        while let Some(to) = next.and_then(|node| self.moves.remove(&node)) {
            next = recorder.index.id_at(&to)?;
            chain.push(to);
        }
        for to in chain.into_iter().rev() {
            if let Seen::There { what, .. } = recorder.see(&to)?
                && let Some(node) = recorder.moved_here(&to, &what)?
            {
                recorder.rename(node, &to, RenameEvidence::Identity)?;
            }
        }
        Ok(())
    }
}

fn journal_found(recorder: &mut Recorder<'_>, path: &RelPath) -> Result<()> {
    match recorder.look(path, Occasion::FOUND)? {
        Looked::Missing if recorder.disk.is_awaited(path) => Ok(()),
        // What became of the file while the master was down is unknown, so its replicas are left alone.
        Looked::Missing | Looked::Unreadable if recorder.is_cold => recorder.remove(path, Farewell::Forgotten),
        Looked::Missing => {
            // If the file's volume was only unmounted, this look forgets it, and there is nothing left to delete.
            look_above(recorder, path)?;
            recorder.remove(path, Farewell::Deleted)
        }
        _ => Ok(()),
    }
}

/// Looks at the directories above `path` from the top down, and returns the first that is new, swapped or unmounted.
fn look_above(recorder: &mut Recorder<'_>, path: &RelPath) -> Result<Option<RelPath>> {
    let dirs: Vec<_> = path.parent().ancestry().collect();
    for dir in dirs.into_iter().rev() {
        if recorder.look(&dir, Occasion::PLAIN)? == Looked::NewDir {
            return Ok(Some(dir));
        }
    }
    Ok(None)
}
