//! Answers the offer of a whole file: what is here already, and where the rest will go.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::incoming::{Basis, Incoming};
use super::{Event, Shared};
use crate::io::Buffer;
use crate::store::content::{chunk_end, next_data, read};
use crate::store::{Doing, Result, Staged};
use crate::wire::control::{Action, FileOffer, Span, Want};
use crate::wire::{CHUNK_BYTES, Kind, hash};

/// Few enough that the source starts comparing while the sink is still hashing.
const SPANS_PER_MESSAGE: usize = 32;

/// Answers for small files go in bundles. Each alone would cost both ends a wake-up.
const WANTS_AT_ONCE: usize = 128;

type Wants = Vec<(Arc<Incoming>, Want)>;

fn flush(shared: &Shared, wants: &mut Wants) {
    if !wants.is_empty() {
        let _ = shared.events.send(Event::Wanted(std::mem::take(wants)));
    }
}

pub(super) fn prepare(shared: &Shared, batch: Vec<Arc<Incoming>>) {
    let mut wants = Vec::new();
    // Nothing is staged on a volume that has taken the replica's place.
    let in_place = shared.destination.check_in_place();
    for incoming in batch.into_iter().filter(|incoming| !incoming.abandoned.load(Relaxed)) {
        let Action::File(offer) = &incoming.offer.op.action else { continue };
        if wants.len() >= WANTS_AT_ONCE || offer.size_now > CHUNK_BYTES {
            flush(shared, &mut wants);
        }
        if let Err(error) = in_place.clone().and_then(|()| answer(shared, &incoming, offer, &mut wants)) {
            incoming.fail(error);
            let _ = shared.events.send(Event::Faulted(incoming));
        }
    }
    flush(shared, &mut wants);
}

fn answer(shared: &Shared, incoming: &Arc<Incoming>, offer: &FileOffer, wants: &mut Wants) -> Result<()> {
    let (destination, op) = (&shared.destination, &incoming.offer.op);
    let path = &op.path;
    destination.policy.check_unprotected(path)?;
    let (old_file, old) = match destination.tree.stat(path)? {
        Some(found) if found.kind == Kind::File => {
            destination.open_old(path)?.map_or((None, Some(found)), |(file, stat)| (Some(file), Some(stat)))
        }
        other => (None, other),
    };
    let old_size = old.filter(|_| old_file.is_some()).map_or(0, |old| old.size);
    // An offer that is replayed must not cut off what later appends had added.
    let size = old_size.clamp(offer.size, offer.size_now);
    let _ = incoming.basis.set(Basis { old, size });
    let mut want = |from, spans, last: bool| {
        let want = Want { transfer: incoming.offer.transfer, from, size, spans, last };
        wants.push((incoming.clone(), want));
        if !last {
            flush(shared, wants);
        }
    };

    if let Some(old) = old.filter(|_| old_file.is_some() && old_size == size)
        && destination.holds_already(op, offer, &old)?
    {
        incoming.progress.lock().reused.extend((size > 0).then_some(0..size));
        want(size, Vec::new(), true);
        return Ok(());
    }

    let mut from = 0;
    if size > CHUNK_BYTES {
        let partial = destination.staging.stage(path, |area| area.partial(path, size))?;
        if partial.resumed {
            from = partial.resume_point(if old.is_none() { offer.version } else { 0 }).doing("resume", path)?.min(size);
        }
        let partial = incoming.staged.get_or_init(|| Ok(partial)).as_ref().map_err(Clone::clone)?;
        if !offer.sparse && old_size < size {
            partial
                .reserve(old_size..size)
                .inspect_err(|_| discard_if_new(partial))
                .doing("reserve space for", path)?;
        }
    } else if old.is_none() {
        incoming.stage(destination)?;
    }

    let partial = incoming.staged().filter(|staged| staged.resumed).map(|staged| &*staged.file);
    let mut survey = Survey { old: old_file.as_ref(), old_size: old_size.min(size), partial, size, offset: from };
    let mut spans = Vec::new();
    while let Some((span, in_old)) = survey.next_span().doing("read", path)? {
        if in_old {
            incoming.progress.lock().hashed_in_old.insert(survey.offset - span.length..survey.offset);
        }
        spans.push(span);
        if spans.len() == SPANS_PER_MESSAGE {
            if incoming.abandoned.load(Relaxed) {
                return Ok(());
            }
            want(from, std::mem::take(&mut spans), false);
        }
    }
    want(from, spans, true);
    Ok(())
}

/// A reservation that failed halfway would hold the rest of the disk.
fn discard_if_new(partial: &Staged) {
    if !partial.resumed {
        partial.entry.discard();
    }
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
    /// The next span, and whether it was hashed in the old file. `None` if nothing more is here.
    fn next_span(&mut self) -> io::Result<Option<(Span, bool)>> {
        let start = self.offset;
        let data_in = |file: Option<&File>, size: u64| match file {
            Some(file) if start < size => next_data(file, start).map(|data| if data < size { data } else { u64::MAX }),
            _ => Ok(u64::MAX),
        };
        let (in_old, in_partial) = (data_in(self.old, self.old_size)?, data_in(self.partial, self.size)?);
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
