//! Hashes what the sink has of an offered file, and tells the source. Reads the disk on all cores.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::base::BaseFile;
use super::state::FileAttempt;
use crate::delta::landmarks;
use crate::io::{Buffer, parallel};
use crate::store::content::{chunk_end, next_data, read};
use crate::wire::control::{Span, Want};
use crate::wire::{CHUNK_BYTES, hash};

/// Few enough that the source starts comparing while the sink is still hashing.
const RANGES_PER_MESSAGE: usize = 16;
/// A base that is longer than the new file is surveyed up to this many times the new length.
const MOST_LENGTH_FACTOR: u64 = 4;

/// Prefers what an earlier transfer staged to the base.
pub(super) struct Survey<'a> {
    pub base: Option<&'a BaseFile>,
    pub partial: Option<&'a File>,
    /// The size that the file will have.
    pub size: u64,
    pub offset: u64,
}

/// A range that has yet to be hashed. One beyond the new file's size gives only landmarks.
struct SurveyedRange<'a> {
    range: Range<u64>,
    /// `None` if neither file has data there.
    file: Option<&'a File>,
    is_in_base: bool,
}

impl<'a> Survey<'a> {
    fn base_bytes(&self) -> u64 {
        self.base.map_or(0, |base| base.stat.size)
    }

    /// Tells the source what is here, in order and a few spans at a time.
    pub fn report(mut self, incoming: &FileAttempt, tell: &mut dyn FnMut(Want)) -> io::Result<()> {
        let transfer = incoming.offer.transfer;
        let size = self.size;
        let base_bytes = self.base_bytes();
        let blank = Want { transfer, from: self.offset, size, base_bytes, ..Want::default() };
        let hash_one = |surveyed: io::Result<SurveyedRange<'_>>| {
            let SurveyedRange { range, file, is_in_base } = surveyed?;
            let mut buffer = Buffer::take();
            // What cannot be read is as good as not there.
            let bytes = file.and_then(|file| read(file, range.clone(), &mut buffer).ok());
            let mut marks = Vec::new();
            if let Some(bytes) = bytes.filter(|_| is_in_base) {
                incoming.state.progress.lock().hashed_in_base.insert(range.clone());
                if base_bytes > CHUNK_BYTES {
                    marks = landmarks(bytes, range.start, base_bytes, transfer);
                }
            }
            let span = (range.start < size).then(|| Span { length: range.end - range.start, hash: bytes.map(hash) });
            io::Result::Ok((span, marks))
        };
        parallel::map(std::iter::from_fn(|| self.next_range().transpose()), hash_one, |hashed| {
            let mut want = blank.clone();
            for (index, outcome) in hashed.enumerate() {
                let (span, marks) = outcome?;
                want.spans.extend(span);
                want.landmarks.extend(marks);
                if (index + 1).is_multiple_of(RANGES_PER_MESSAGE) {
                    if incoming.is_abandoned() {
                        return Ok(());
                    }
                    tell(std::mem::replace(&mut want, blank.clone()));
                }
            }
            tell(Want { last: true, ..want });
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
        let base = self.base.map(|base| &*base.file);
        // A small base has no landmarks, so its bytes beyond the new size are of no use yet.
        let factor = if self.base_bytes() > CHUNK_BYTES && self.size > CHUNK_BYTES { MOST_LENGTH_FACTOR } else { 1 };
        let base_end = self.base_bytes().min(self.size.saturating_mul(factor));
        let in_base = data_in(base, base_end)?;
        let in_partial = data_in(self.partial, self.size)?;
        let data = in_base.min(in_partial);
        if data == u64::MAX {
            return Ok(None);
        }
        // A span never crosses the base's end, so that a file which only grew matches all of it.
        let limit = [base_end, self.size].into_iter().filter(|end| start < *end).min().unwrap_or(start);
        let end = chunk_end(start).min(limit);
        let is_in_base = in_base < in_partial;
        let file = if is_in_base { base } else { self.partial }.filter(|_| data < end);
        self.offset = if file.is_some() { end } else { (data - data % CHUNK_BYTES).clamp(end, limit) };
        Ok(Some(SurveyedRange { range: start..self.offset, file, is_in_base }))
    }
}
