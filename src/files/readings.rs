//! Proves that the pieces read of a file were all in it at one moment.
//!
//! Each piece's hash is noted as it is read. If the file may have changed meanwhile, all are read
//! once more. Pieces that are equal both times were in the file together, between the two passes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;

use crate::io::{Buffer, parallel};
use crate::store::content;
use crate::wire::{Hash, hash};

/// The pieces that one attempt has read.
#[derive(Clone, Default)]
pub(super) struct Readings {
    /// By start and end. A hole has no hash.
    pieces: BTreeMap<(u64, u64), Option<Hash>>,
    bytes: u64,
}

impl Readings {
    /// Returns false if the piece was read before, with other bytes.
    pub fn add(&mut self, range: &Range<u64>, hash: Option<Hash>) -> bool {
        let first = self.pieces.entry((range.start, range.end)).or_insert_with(|| {
            self.bytes += range.end - range.start;
            hash
        });
        *first == hash
    }

    pub fn covers(&self, wanted: &Range<u64>) -> bool {
        self.bytes >= wanted.end - wanted.start
    }

    /// Whether the file still has these pieces, and those of `earlier` too.
    pub fn is_still_in(&self, file: &File, earlier: Option<&Self>) -> io::Result<bool> {
        let only_earlier = earlier
            .into_iter()
            .flat_map(|earlier| &earlier.pieces)
            .filter(|(range, hash)| self.pieces.get(range) != Some(hash));
        parallel::all(self.pieces.iter().chain(only_earlier), |(&(start, end), expected)| match expected {
            Some(expected) => Ok(hash(content::read(file, start..end, &mut Buffer::take())?) == *expected),
            None => content::is_all_zeros(file, start..end),
        })
    }
}
