//! Answers the offer of a whole file: what is here already, and where the rest will go.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::destination::Destination;
use super::state::{Basis, FileAttempt, FileState, OPERATIONS_PER_RUN};
use crate::engine::target::Wants;
use crate::io::{Buffer, parallel};
use crate::store::content::{chunk_end, next_data, read};
use crate::store::{Doing, Lookups, Result, Stager};
use crate::wire::control::{Action, FileOffer, Span, Want};
use crate::wire::{CHUNK_BYTES, Hash, Kind, hash};

/// Few enough that the source starts comparing while the sink is still hashing.
const SPANS_PER_MESSAGE: usize = 32;

/// Small files are answered many at once, and a large one alone with its chunks spread over the cores.
pub(super) fn prepare(destination: &Destination, batch: &[Arc<FileAttempt>], wants: &mut dyn Wants<FileState>) {
    let files: Vec<_> = batch.iter().filter_map(OfferedFile::of).collect();
    // Nothing is staged on a volume that has taken the replica's place.
    if let Err(error) = destination.check_in_place() {
        return files.iter().for_each(|file| wants.fail(file.incoming, error.clone()));
    }
    for alike in files.chunk_by(|one, next| !one.is_large() && !next.is_large()) {
        match alike {
            [file] if file.is_large() => {
                wants.flush();
                let answered = Preparer::new(destination, 1).answer(file, &mut |want| wants.push(file.incoming, want));
                answered.unwrap_or_else(|error| wants.fail(file.incoming, error));
            }
            small => prepare_small(destination, small, wants),
        }
    }
}

fn prepare_small(destination: &Destination, files: &[OfferedFile<'_>], wants: &mut dyn Wants<FileState>) {
    let answer_run = |run: &[OfferedFile<'_>]| {
        let mut preparer = Preparer::new(destination, run.len());
        let answer_one = |file| {
            // A small file has too few spans for a second message.
            let mut only = None;
            preparer.answer(file, &mut |want| only = Some(want)).map(|()| only)
        };
        run.iter().map(answer_one).collect::<Vec<_>>()
    };
    parallel::map(files.chunks(OPERATIONS_PER_RUN), answer_run, |runs| {
        for (file, answer) in files.iter().zip(runs.flatten()) {
            match answer {
                Ok(Some(want)) => wants.push(file.incoming, want),
                Ok(None) => {}
                Err(error) => wants.fail(file.incoming, error),
            }
        }
    });
}

struct OfferedFile<'a> {
    incoming: &'a Arc<FileAttempt>,
    offer: &'a FileOffer,
}

impl<'a> OfferedFile<'a> {
    fn of(incoming: &'a Arc<FileAttempt>) -> Option<Self> {
        let Action::File(offer) = &incoming.offer.op.action else { return None };
        Some(Self { incoming, offer })
    }

    fn is_large(&self) -> bool {
        self.offer.size_now > CHUNK_BYTES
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
pub(super) fn sight_old(
    destination: &Destination,
    lookups: &mut Lookups<'_>,
    incoming: &FileAttempt,
    offer: &FileOffer,
) -> Result<OldSighting> {
    let op = &incoming.offer.op;
    destination.guard.check_path(&op.path)?;
    let mut old = lookups.stat(&op.path)?;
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

/// Answers one thread's run of offers.
struct Preparer<'a> {
    destination: &'a Destination,
    lookups: Lookups<'a>,
    stager: Stager<'a>,
}

impl<'a> Preparer<'a> {
    fn new(destination: &'a Destination, count: usize) -> Self {
        Self { destination, lookups: destination.tree.lookups(), stager: destination.staging.stager(count) }
    }

    fn answer(&mut self, &OfferedFile { incoming, offer }: &OfferedFile<'_>, tell: &mut dyn FnMut(Want)) -> Result<()> {
        if incoming.is_abandoned() {
            return Ok(());
        }
        let OldSighting { basis, file: old_file, size: old_size, is_current } =
            sight_old(self.destination, &mut self.lookups, incoming, offer)?;
        let Basis { old, size } = basis;
        if is_current {
            tell(Want { transfer: incoming.offer.transfer, from: size, size, spans: Vec::new(), last: true });
            return Ok(());
        }

        let mut from = 0;
        if size > CHUNK_BYTES {
            from = stage_partial(self.destination, incoming, offer, basis, old_size)?;
        } else if old.is_none() {
            incoming.stage_with(self.destination, &mut self.stager)?;
        }
        let partial = incoming.staged().filter(|staged| staged.resumed).map(|staged| &*staged.file);
        let survey = Survey { old: old_file.as_ref(), old_size: old_size.min(size), partial, size, offset: from };
        survey.report(incoming, tell).doing("read", &incoming.offer.op.path)
    }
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

/// A span that has yet to be hashed.
struct SurveyedRange<'a> {
    range: Range<u64>,
    /// `None` if neither file has data there.
    file: Option<&'a File>,
    is_in_old: bool,
}

impl SurveyedRange<'_> {
    /// What cannot be read is as good as not there.
    fn hash(&self) -> Option<Hash> {
        read(self.file?, self.range.clone(), &mut Buffer::take()).ok().map(hash)
    }
}

impl<'a> Survey<'a> {
    /// Tells the source what is here, in order and a few spans at a time.
    fn report(mut self, incoming: &FileAttempt, tell: &mut dyn FnMut(Want)) -> io::Result<()> {
        let whole = Want {
            transfer: incoming.offer.transfer,
            from: self.offset,
            size: self.size,
            spans: Vec::new(),
            last: true,
        };
        let hash_one = |surveyed: io::Result<SurveyedRange<'_>>| {
            let surveyed = surveyed?;
            let hash = surveyed.hash();
            if surveyed.is_in_old && hash.is_some() {
                incoming.state.progress.lock().hashed_in_old.insert(surveyed.range.clone());
            }
            io::Result::Ok(Span { length: surveyed.range.end - surveyed.range.start, hash })
        };
        parallel::map(std::iter::from_fn(|| self.next_range().transpose()), hash_one, |hashed| {
            let mut spans = Vec::new();
            for span in hashed {
                spans.push(span?);
                if spans.len() == SPANS_PER_MESSAGE {
                    if incoming.is_abandoned() {
                        return Ok(());
                    }
                    tell(Want { spans: std::mem::take(&mut spans), last: false, ..whole });
                }
            }
            tell(Want { spans, ..whole });
            Ok(())
        })
    }

    /// `None` if nothing more is here.
    fn next_range(&mut self) -> io::Result<Option<SurveyedRange<'a>>> {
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
        let is_in_old = in_old < in_partial;
        let file = if is_in_old { self.old } else { self.partial }.filter(|_| data < end);
        self.offset = if file.is_some() { end } else { (data - data % CHUNK_BYTES).clamp(end, limit) };
        Ok(Some(SurveyedRange { range: start..self.offset, file, is_in_old }))
    }
}
