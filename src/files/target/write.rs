//! Writes received bytes into staged files, and syncs large ones as they grow.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::destination::Destination;
use super::expand::expand;
use super::state::{FileAttempt, FileState};
use crate::engine::target::{Delivery, ReceivedFrame};
use crate::io::file::{FileSlice, write_at};
use crate::io::{Buffer, PAGE_BYTES, PATHS, blocking, sys};
use crate::store::{Doing, Error, Staged, content};
use crate::wire::control::Action;
use crate::wire::frame::Content;

/// A large file is synced in steps of this size while it arrives. The drive then empties its cache
/// while the link works, and little is left for the end, or to hash again on a resume.
const CHECKPOINT_BYTES: u64 = 16 << 20;

/// The runs of pages in `range` that are not all zeros, when its first byte belongs at `offset`.
fn without_zero_pages(raw: &[u8], range: Range<usize>, offset: u64) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    let mut start = range.start;
    while start < range.end {
        let into_page = (offset as usize + (start - range.start)) % PAGE_BYTES;
        let page = start..(start + PAGE_BYTES - into_page).min(range.end);
        start = page.end;
        match runs.last_mut() {
            _ if content::is_zero(&raw[page.clone()]) => {}
            Some(run) if run.end == page.start => run.end = page.end,
            _ => runs.push(page),
        }
    }
    runs
}

/// Creates missing staged files, and clears old bytes from where a hole may have to be.
async fn make_ready(destination: &Arc<Destination>, deliveries: &[Delivery<FileState>]) {
    let needs_work = |Delivery { extent, incoming, .. }: &&Delivery<FileState>| {
        let has_holes = extent.content == Content::Hole || incoming.is_sparse();
        extent.content != Content::Same && incoming.staged().is_none_or(|staged| staged.resumed && has_holes)
    };
    let unready = deliveries.iter().filter(needs_work);
    let work: Vec<_> = unready.map(|delivery| (delivery.extent.range.clone(), delivery.incoming.clone())).collect();
    if work.is_empty() {
        return;
    }
    let destination = destination.clone();
    blocking(move || {
        let mut stager = destination.staging.stager(work.len());
        for (range, incoming) in work {
            let ready = incoming.stage_with(&destination, &mut stager).and_then(|staged| {
                let cleared = if staged.resumed { staged.clear(range) } else { Ok(()) };
                cleared.inspect_err(|_| incoming.discard()).doing("make a hole in", &incoming.offer.op.path)
            });
            ready.unwrap_or_else(|error| incoming.fail(error));
        }
    })
    .await;
}

struct StagedWrite<'a> {
    incoming: &'a FileAttempt,
    staged: &'a Staged,
    slice: FileSlice,
}

impl StagedWrite<'_> {
    /// Whole pages of a large file bypass the page cache, and so need no write-back.
    fn direct(&self) -> Option<FileSlice> {
        let file = self.staged.direct_for(self.slice.offset, &self.slice.range)?;
        Some(FileSlice { file: file.clone(), ..self.slice.clone() })
    }
}

fn plan_writes<'a>(deliveries: &'a [Delivery<FileState>], raw: &Buffer) -> Vec<StagedWrite<'a>> {
    let mut writes = Vec::new();
    for Delivery { incoming, extent, place } in deliveries {
        if extent.content == Content::Same {
            let mut progress = incoming.state.progress.lock();
            let is_only_changes =
                matches!(&incoming.offer.op.action, Action::File(offer) if offer.changes_since().is_some());
            if is_only_changes || progress.hashed_in_base.contains(&extent.range.start) {
                progress.reused.insert(extent.range.clone());
            }
        }
        let Some(staged) = incoming.staged() else { continue };
        if place.is_empty() || incoming.fault().is_some() {
            continue;
        }
        let runs = if incoming.is_sparse() {
            without_zero_pages(raw, place.clone(), extent.range.start)
        } else {
            vec![place.clone()]
        };
        for run in runs {
            let offset = extent.range.start + (run.start - place.start) as u64;
            writes.push(StagedWrite {
                incoming,
                staged,
                slice: FileSlice { file: staged.file.clone(), offset, range: run },
            });
        }
    }
    writes
}

/// Returns whether the bytes are those of a brief append, which stay in memory.
fn keep_if_brief(Delivery { incoming, extent, place }: &Delivery<FileState>, raw: &Buffer) -> bool {
    let (Action::Append { from, .. }, Some(mut kept)) = (&incoming.offer.op.action, incoming.brief_bytes()) else {
        return false;
    };
    // An extent outside the append ends the session when it is counted.
    let start = extent.range.start.checked_sub(*from).map_or(usize::MAX, |start| start as usize);
    if let Some(room) = kept.get_mut(start..start.saturating_add(place.len())) {
        room.copy_from_slice(&raw[place.clone()]);
    }
    true
}

pub(super) async fn write(destination: &Arc<Destination>, mut frame: ReceivedFrame<FileState>) {
    if frame.deliveries.iter().any(|delivery| matches!(delivery.extent.content, Content::Patch { .. })) {
        frame = blocking(move || expand(frame)).await;
    }
    frame.deliveries.retain(|delivery| !keep_if_brief(delivery, &frame.buffer));
    make_ready(destination, &frame.deliveries).await;
    let writes = plan_writes(&frame.deliveries, &frame.buffer);
    let slices = writes.iter().map(|write| write.direct().unwrap_or_else(|| write.slice.clone()));
    let (mut raw, outcomes) = write_at(frame.buffer, slices.collect()).await;
    for (write, mut outcome) in writes.into_iter().zip(outcomes) {
        let mut was_direct = write.direct().is_some();
        // A file system may open a file with `O_DIRECT` and still refuse the write.
        if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
            let again;
            (raw, again) = write_at(raw, vec![write.slice.clone()]).await;
            outcome = again.into_iter().collect();
            was_direct = false;
        }
        let FileSlice { file, offset, range } = write.slice;
        if was_direct {
            PATHS.direct_write_bytes.fetch_add(range.len() as u64, Relaxed);
        } else if write.staged.is_resumable() {
            blocking(move || sys::start_write_back(&file, offset, range.len() as u64)).await;
        }
        if let Err(error) = outcome.doing("write", &write.incoming.offer.op.path) {
            write.incoming.fail(error);
        }
    }
}

/// Tells the guard how much of a large file lies in its partial one, unless some of it comes from a base.
pub(super) fn tell_ready(destination: &Destination, incoming: &FileAttempt, complete_below: u64) {
    let Some(basis) = incoming.basis().filter(|_| incoming.staged().is_some_and(Staged::is_resumable)) else { return };
    let progress = incoming.state.progress.lock();
    if progress.reused.is_empty() && progress.taken_from_base.is_empty() && !progress.has_misfit {
        drop(progress);
        destination.guard.note_partial_ready(&incoming.offer.op.path, complete_below.min(basis.size));
    }
}

/// Starts a sync of a large file, if enough of it has arrived since the last one.
pub(super) fn checkpoint(incoming: &Arc<FileAttempt>, complete_below: u64) {
    let (Action::File(offer), Some(basis)) = (&incoming.offer.op.action, incoming.basis()) else { return };
    let mut progress = incoming.state.progress.lock();
    if complete_below >= basis.size
        || complete_below.saturating_sub(progress.checkpointed) < CHECKPOINT_BYTES
        || offer.sparse
    {
        return;
    }
    // No other starts until this one is done.
    progress.checkpointed = u64::MAX;
    // Bytes that the base has are not in the staged file.
    let is_all_staged = basis.old.is_none() && incoming.state.base.get().is_none() && !progress.has_misfit;
    let version = (offer.version != 0 && is_all_staged).then_some(offer.version);
    let incoming = incoming.clone();
    drop(blocking(move || match incoming.staged().map(|staged| staged.checkpoint(version, complete_below)) {
        Some(Err(error)) if error.raw_os_error() == Some(libc::EIO) => {
            incoming.fail(Error::new("sync", &incoming.offer.op.path, error));
            incoming.discard();
        }
        _ => incoming.state.progress.lock().checkpointed = complete_below,
    }));
}
