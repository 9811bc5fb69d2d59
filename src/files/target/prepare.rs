//! Answers the offer of a whole file: what is here already, and where the rest will go.

use std::fs::File;
use std::io;
use std::sync::Arc;

use super::destination::Destination;
use super::state::{Basis, FileAttempt, FileState};
use crate::engine::target::Wants;
use crate::io::Buffer;
use crate::store::content::{chunk_end, next_data, read};
use crate::store::{Doing, Result};
use crate::wire::control::{Action, FileOffer, Span, Want};
use crate::wire::{CHUNK_BYTES, Kind, hash};

/// Few enough that the source starts comparing while the sink is still hashing.
const SPANS_PER_MESSAGE: usize = 32;

pub(super) fn prepare(destination: &Destination, batch: &[Arc<FileAttempt>], wants: &mut dyn Wants<FileState>) {
    // Nothing is staged on a volume that has taken the replica's place.
    let in_place = destination.check_in_place();
    for incoming in batch.iter().filter(|incoming| !incoming.is_abandoned()) {
        let Action::File(offer) = &incoming.offer.op.action else { continue };
        if offer.size_now > CHUNK_BYTES {
            wants.flush();
        }
        if let Err(error) = in_place.clone().and_then(|()| answer(destination, incoming, offer, wants)) {
            wants.fail(incoming, error);
        }
    }
}

/// What is at the path of an offered file.
pub(super) struct OldSighting {
    pub basis: Basis,
    /// `None` unless a readable file is there.
    file: Option<File>,
    size: u64,
    /// The file is known to be the offered one, without being read.
    is_current: bool,
}

/// Finds the attempt's basis.
pub(super) fn sight_old(destination: &Destination, incoming: &FileAttempt, offer: &FileOffer) -> Result<OldSighting> {
    let op = &incoming.offer.op;
    destination.guard.check_path(&op.path)?;
    let mut old = destination.tree.stat(&op.path)?;
    let mut old_file = None;
    let mut old_size = 0;
    if old.is_some_and(|old| old.kind == Kind::File)
        && let Some((file, stat)) = destination.open_old(&op.path)?
    {
        old = Some(stat);
        old_file = Some(file);
        old_size = stat.size;
    }
    // An offer that is replayed must not cut off what later appends had added.
    let size = old_size.clamp(offer.size, offer.size_now);
    let basis = *incoming.state.basis.get_or_init(|| Basis { old, size });
    let is_current = match old {
        Some(old) if old_file.is_some() && old_size == size => destination.guard.holds_already(op, offer, &old)?,
        _ => false,
    };
    if is_current {
        incoming.state.progress.lock().reused.extend((size > 0).then_some(0..size));
    }
    Ok(OldSighting { basis, file: old_file, size: old_size, is_current })
}

fn answer(
    destination: &Destination,
    incoming: &Arc<FileAttempt>,
    offer: &FileOffer,
    wants: &mut dyn Wants<FileState>,
) -> Result<()> {
    let op = &incoming.offer.op;
    let OldSighting { basis, file: old_file, size: old_size, is_current } = sight_old(destination, incoming, offer)?;
    let Basis { old, size } = basis;
    if is_current {
        wants.push(
            incoming,
            Want { transfer: incoming.offer.transfer, from: size, size, spans: Vec::new(), last: true },
        );
        return Ok(());
    }

    let mut from = 0;
    if size > CHUNK_BYTES {
        from = stage_partial(destination, incoming, offer, basis, old_size)?;
    } else if old.is_none() {
        incoming.stage(destination)?;
    }
    let partial = incoming.staged().filter(|staged| staged.resumed).map(|staged| &*staged.file);
    let survey = Survey { old: old_file.as_ref(), old_size: old_size.min(size), partial, size, offset: from };
    survey.report(incoming, wants).doing("read", &op.path)
}

/// Gives a large file a staged one that outlives the session. Returns how much of it needs no comparing.
fn stage_partial(
    destination: &Destination,
    incoming: &FileAttempt,
    offer: &FileOffer,
    Basis { old, size }: Basis,
    old_size: u64,
) -> Result<u64> {
    let path = &incoming.offer.op.path;
    let partial = destination.staging.stage(path, |area| area.partial(path, size))?;
    let mut from = 0;
    if partial.resumed {
        from = partial.resume_point(if old.is_none() { offer.version } else { 0 }).doing("resume", path)?.min(size);
    }
    let partial = incoming.state.staged.get_or_init(|| Ok(partial)).as_ref().map_err(Clone::clone)?;
    if !offer.sparse && old_size < size {
        let reserved = partial.reserve(old_size..size);
        // A reservation that failed halfway would hold the rest of the disk.
        if reserved.is_err() && !partial.resumed {
            partial.entry.discard();
        }
        reserved.doing("reserve space for", path)?;
    }
    Ok(from)
}

/// Hashes what the sink has of a file, preferring what an earlier transfer staged to the old file.
struct Survey<'a> {
    old: Option<&'a File>,
    old_size: u64,
    partial: Option<&'a File>,
    size: u64,
    offset: u64,
}

impl Survey<'_> {
    /// Tells the source what is here, a few spans at a time.
    fn report(mut self, incoming: &Arc<FileAttempt>, wants: &mut dyn Wants<FileState>) -> io::Result<()> {
        let whole = Want {
            transfer: incoming.offer.transfer,
            from: self.offset,
            size: self.size,
            spans: Vec::new(),
            last: true,
        };
        let mut spans = Vec::new();
        while let Some((span, is_in_old)) = self.next_span()? {
            if is_in_old {
                incoming.state.progress.lock().hashed_in_old.insert(self.offset - span.length..self.offset);
            }
            spans.push(span);
            if spans.len() == SPANS_PER_MESSAGE {
                if incoming.is_abandoned() {
                    return Ok(());
                }
                wants.push(incoming, Want { spans: std::mem::take(&mut spans), last: false, ..whole });
            }
        }
        wants.push(incoming, Want { spans, ..whole });
        Ok(())
    }

    /// The next span, and whether it was hashed in the old file. `None` if nothing more is here.
    fn next_span(&mut self) -> io::Result<Option<(Span, bool)>> {
        let start = self.offset;
        let data_in = |file: Option<&File>, size: u64| match file {
            Some(file) if start < size => next_data(file, start).map(|data| if data < size { data } else { u64::MAX }),
            _ => Ok(u64::MAX),
        };
        let in_old = data_in(self.old, self.old_size)?;
        let in_partial = data_in(self.partial, self.size)?;
        let data = in_old.min(in_partial);
        if data == u64::MAX {
            return Ok(None);
        }
        // A span never crosses the old file's end, so that a file which only grew matches all of it.
        let limit = if start < self.old_size { self.old_size } else { self.size };
        let end = chunk_end(start).min(limit);
        let use_old = in_old < in_partial;
        let (end, hash) = match if use_old { self.old } else { self.partial } {
            // What cannot be read is as good as not there.
            Some(file) if data < end => (end, read(file, start..end, &mut Buffer::take()).ok().map(hash)),
            _ => ((data - data % CHUNK_BYTES).clamp(end, limit), None),
        };
        self.offset = end;
        Ok(Some((Span { length: end - start, hash }, use_old && hash.is_some())))
    }
}
