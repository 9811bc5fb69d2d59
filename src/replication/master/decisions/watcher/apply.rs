//! Says what each event means for the index. This module touches only the [`Recorder`] that it is given.

use std::collections::BTreeSet;

use anyhow::Result;

use super::chores::Chore;
use super::events::TreeEvent;
use super::recorder::{Farewell, Looked, Occasion, Recorder, RenameEvidence};
use super::scan_queue::{PATHS_SCANNED_IN_ORDER, ScanPurpose, ScanQueue};
use crate::store::companions;
use crate::wire::RelPath;

const EVENTS_PER_JOB: usize = 512;

/// What the look at an event's path showed.
struct EventOutcome {
    path: RelPath,
    looked: Looked,
    /// The path may have entries that the index lacks, although it is no new directory.
    may_hide_entries: bool,
}

/// Applies the events that are due. Stops at a path that cannot be looked at for now, and returns that path.
pub fn apply_events(recorder: &mut Recorder<'_>, scans: &mut ScanQueue) -> Result<Option<RelPath>> {
    let mut changed_dirs = BTreeSet::new();
    let mut unavailable = None;
    for _ in 0..EVENTS_PER_JOB {
        for path in recorder.events.open_files.closing() {
            recorder.look(&path, Occasion::PLAIN)?;
        }
        let Some((number, event)) = recorder.events.take(recorder.disk) else { break };
        if matches!(event, TreeEvent::Incomplete) {
            scan_for_lost_events(recorder, scans);
            break;
        }
        changed_dirs.extend(event.names().map(RelPath::parent).filter(|dir| !dir.is_root()));
        let Some(EventOutcome { path, looked, may_hide_entries }) = apply(recorder, number, event)? else { continue };
        if looked == Looked::NewDir || may_hide_entries {
            let mut scan = scans.new_scan(path.clone());
            if !scan.advance(recorder, PATHS_SCANNED_IN_ORDER)? {
                scans.push(ScanPurpose::Events { taken: recorder.events.taken() }, scan);
            }
        }
        if matches!(looked, Looked::NewDir | Looked::Unreadable) && recorder.faults.may_pass_under(&path) {
            unavailable = Some(path);
            break;
        }
    }
    if unavailable.is_none() && recorder.events.is_empty() {
        for path in recorder.events.open_files.due(recorder.events.now.instant) {
            recorder.look(&path, Occasion::PLAIN)?;
        }
    }
    // A new or a removed name changes its directory's mtime, and no event reports that.
    for dir in changed_dirs {
        if recorder.look(&dir, Occasion::PLAIN)? == Looked::NewDir {
            scans.push_new(ScanPurpose::Events { taken: recorder.events.taken() }, dir);
        }
    }
    Ok(unavailable)
}

fn scan_for_lost_events(recorder: &mut Recorder<'_>, scans: &mut ScanQueue) {
    recorder.chores.push_back(Chore::LogLostEvents);
    recorder.events.note_loss(recorder.index.counters().last);
    if !scans.has_unstarted_full_scan() {
        scans.push_new(ScanPurpose::Events { taken: recorder.events.taken() }, RelPath::ROOT);
    }
}

/// Returns `None` for an event that leaves no path to look at.
fn apply(recorder: &mut Recorder<'_>, number: u64, event: TreeEvent) -> Result<Option<EventOutcome>> {
    Ok(Some(match event {
        TreeEvent::Changed { path, wrote } => {
            let looked = recorder.look(&path, Occasion { wrote: wrote.then_some(number), ..Occasion::DEFERRABLE })?;
            // A directory that could not be listed may have been given a better mode.
            EventOutcome { may_hide_entries: recorder.faults.contains(&path), path, looked }
        }
        TreeEvent::Created(path) => {
            let looked = recorder.look(&path, Occasion::DEFERRABLE)?;
            if looked == Looked::Deleted {
                recorder.chores.push_back(Chore::LogVanished(path.clone()));
            }
            EventOutcome { path, looked, may_hide_entries: false }
        }
        TreeEvent::Arrived(path) => look_at_arrival(recorder, path)?,
        TreeEvent::Moved { from, to } => {
            match recorder.index.node_at(&from)? {
                Some(node) if recorder.disk.was_renamed_here(&node) => recorder.remove(&from, Farewell::Forgotten)?,
                Some(node) => recorder.rename(node, &to, RenameEvidence::Event)?,
                None => {}
            }
            recorder.forget_open_file(&from);
            look_at_arrival(recorder, to)?
        }
        TreeEvent::Removed(path) => {
            // A database is whole without its journal only once it has the writes that came before the delete.
            if let Some(database) = companions::database_of(&path)
                && recorder.events.is_deferred(&database)
            {
                recorder.look(&database, Occasion { wrote: Some(number), ..Occasion::PLAIN })?;
            }
            recorder.remove(&path, Farewell::Deleted)?;
            recorder.forget_open_file(&path);
            return Ok(None);
        }
        TreeEvent::Incomplete => return Ok(None),
    }))
}

fn look_at_arrival(recorder: &mut Recorder<'_>, path: RelPath) -> Result<EventOutcome> {
    let looked = recorder.look(&path, Occasion::REPLACED)?;
    // Scans do not enter a directory while its rename is queued.
    let is_dir = recorder.index.node_at(&path)?.is_some_and(|node| node.is_dir());
    Ok(EventOutcome { path, looked, may_hide_entries: is_dir })
}
