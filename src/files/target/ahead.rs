//! Keeps the bytes that come ahead of a file's offer in its partial file. Writes in the staging directory.
//!
//! They are only a shortcut: the offer compares them, unless a checkpoint vouches for them. So a fault here costs no
//! more than those bytes, and never holds up the lane.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::destination::Destination;
use super::state::FileAttempt;
use crate::store::{Doing, Result, Staged};
use crate::wire::RelPath;
use crate::wire::control::Ahead;

/// A partial file that several operations write at once.
pub(super) struct SharedPartial {
    pub staged: Arc<Staged>,
    /// The version of all that these operations write. 0 if that is unknown, or they differ in it.
    version: Mutex<u64>,
}

/// The partial files that one session has open for such bytes. Each is closed with its last operation.
#[derive(Default)]
pub struct SharedPartials(Mutex<HashMap<RelPath, Weak<SharedPartial>>>);

fn open(destination: &Destination, path: &RelPath, ahead: &Ahead) -> Result<SharedPartial> {
    let Ahead { size, version, .. } = *ahead;
    destination.check_in_place()?;
    destination.guard.will_stage(&destination.tree, path, size - ahead.range.start);
    let staged = destination.staging.stage(path, |area| area.partial(path, size))?;
    let ready = staged.resume_point(version).and_then(|_| match ahead.range.start {
        start if start < size => staged.reserve(start..size),
        _ => Ok(()),
    });
    ready.inspect_err(|_| staged.entry.discard()).doing("stage", path)?;
    Ok(SharedPartial { staged: Arc::new(staged), version: version.into() })
}

/// The partial file into which an operation writes.
pub(super) fn join(destination: &Destination, path: &RelPath, ahead: &Ahead) -> Result<Arc<SharedPartial>> {
    let mut partials = destination.ahead.0.lock();
    partials.retain(|_, partial| partial.strong_count() > 0);
    let Some(partial) = partials.get(path).and_then(Weak::upgrade) else {
        let partial = Arc::new(open(destination, path, ahead)?);
        partials.insert(path.clone(), Arc::downgrade(&partial));
        return Ok(partial);
    };
    let mut version = partial.version.lock();
    if *version != ahead.version {
        *version = 0;
        partial.staged.resume_point(0).doing("stage", path)?;
    }
    drop(version);
    Ok(partial)
}

/// Call in the operation's turn, when all earlier bytes are written too.
pub(super) fn conclude(destination: &Destination, incoming: &FileAttempt, Ahead { range, size, .. }: &Ahead) {
    let Some(partial) = incoming.state.shared.get() else { return };
    let SharedPartial { staged, version } = &**partial;
    let held_version = version.lock();
    let vouch = |version| -> std::io::Result<u64> {
        let is_contiguous = version != 0 && staged.resume_point(version)? >= range.start;
        if is_contiguous { staged.checkpoint(Some(version), range.end).map(|()| version) } else { Ok(0) }
    };
    match incoming.fault().is_none().then(|| vouch(*held_version)) {
        Some(Ok(version)) => {
            let path = &incoming.offer.op.path;
            destination.guard.note_partial(path, staged, *size, version);
            destination.guard.note_partial_ready(path, range.end);
        }
        _ => incoming.discard(),
    }
}
