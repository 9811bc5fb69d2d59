//! Cuts the wanted part of one origin into pieces, along the chunk grid and around holes.

use std::collections::VecDeque;
use std::ops::Range;

use crate::wire::control::{Span, TransferId, Want};
use crate::wire::{CHUNK_BYTES, Hash, Violation};

/// An origin, as far as planning needs to know it.
pub trait Layout: Clone {
    /// The first stretch of data that ends after `offset`.
    fn data_after(&self, offset: u64) -> Option<Range<u64>>;

    /// Whether each piece needs a frame to itself.
    fn travels_alone(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Treatment {
    Send,
    /// Send unless it hashes to this.
    Compare(Hash),
    Hole,
}

#[derive(Clone)]
pub struct Piece<F> {
    pub transfer: TransferId,
    pub origin: F,
    pub range: Range<u64>,
    pub treatment: Treatment,
    /// What the pieces of this transfer cover together.
    pub wanted: Range<u64>,
}

impl<F> Piece<F> {
    pub fn read_bytes(&self) -> u64 {
        if self.treatment == Treatment::Hole { 0 } else { self.range.end - self.range.start }
    }
}

pub(super) struct Plan {
    pub wanted: Range<u64>,
    /// What is left to cut.
    rest: Range<u64>,
    /// What the sink has, from `rest.start` on.
    spans: VecDeque<Span>,
    /// Where those spans end.
    described: u64,
}

impl Plan {
    pub fn new(range: Range<u64>) -> Self {
        Self { described: range.start, wanted: range.clone(), rest: range, spans: VecDeque::new() }
    }

    /// For a range of which the sink has nothing.
    pub fn unasked(range: Range<u64>) -> Self {
        let mut plan = Self::new(range);
        plan.describe_rest();
        plan
    }

    fn describe_rest(&mut self) {
        if self.described < self.rest.end {
            self.spans.push_back(Span { length: self.rest.end - self.described, hash: None });
            self.described = self.rest.end;
        }
    }

    pub fn learn(&mut self, want: Want) -> Result<(), Violation> {
        for span in want.spans {
            let fits =
                span.length <= self.rest.end - self.described && (span.hash.is_none() || span.length <= CHUNK_BYTES);
            if span.length == 0 || !fits {
                return Err(Violation("the sink describes more than the file"));
            }
            self.described += span.length;
            self.spans.push_back(span);
        }
        if want.last {
            self.describe_rest();
        }
        Ok(())
    }

    pub fn remaining(&self) -> u64 {
        self.rest.end - self.rest.start
    }

    pub fn peek(&self, origin: &impl Layout) -> Option<(Range<u64>, Treatment)> {
        let start = self.rest.start;
        let span = self.spans.front()?;
        let end = start + span.length;
        Some(match (origin.data_after(start).filter(|data| data.start < end), span.hash) {
            (None, _) => (start..end, Treatment::Hole),
            (Some(_), Some(hash)) => (start..end, Treatment::Compare(hash)),
            (Some(data), None) if data.start > start => (start..data.start, Treatment::Hole),
            (Some(data), None) => {
                (start..end.min(data.end).min((start / CHUNK_BYTES + 1) * CHUNK_BYTES), Treatment::Send)
            }
        })
    }

    /// Moves past the piece that `peek` gave.
    pub fn advance(&mut self, to: u64) {
        if let Some(span) = self.spans.front_mut() {
            span.length -= to - self.rest.start;
            if span.length == 0 {
                self.spans.pop_front();
            }
        }
        self.rest.start = to;
    }
}
