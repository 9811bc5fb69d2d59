//! Cuts the wanted part of one origin into pieces, along the chunk grid and around holes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use crate::delta::Base;
use crate::wire::control::{Span, TransferId, Want};
use crate::wire::{CHUNK_BYTES, Hash, MAX_FILE_BYTES, Violation};

/// An origin, as far as planning needs to know it.
pub trait Layout: Clone {
    /// The first stretch of data that ends after `offset`.
    fn data_after(&self, offset: u64) -> Option<Range<u64>>;

    /// What lies between the stretches of data.
    fn gaps(&self) -> Treatment {
        Treatment::Hole
    }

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
    /// The sink is known to have these bytes.
    Keep,
}

#[derive(Clone)]
pub struct Piece<F> {
    pub transfer: TransferId,
    pub origin: F,
    pub range: Range<u64>,
    pub treatment: Treatment,
    /// What the pieces of this transfer cover together.
    pub wanted: Range<u64>,
    /// The file at the sink from which the piece may take bytes.
    pub base: Option<Arc<Base>>,
}

impl<F> Piece<F> {
    pub fn read_bytes(&self) -> u64 {
        if matches!(self.treatment, Treatment::Hole | Treatment::Keep) { 0 } else { self.range.end - self.range.start }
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
    pub base: Option<Arc<Base>>,
}

impl Plan {
    pub fn new(range: Range<u64>) -> Self {
        Self { described: range.start, wanted: range.clone(), rest: range, spans: VecDeque::new(), base: None }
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

    pub fn learn(&mut self, want: Want, now: Instant) -> Result<(), Violation> {
        if want.base_bytes > MAX_FILE_BYTES {
            return Err(Violation("the sink describes an impossible file"));
        }
        if want.base_bytes > 0 {
            let base = self.base.get_or_insert_with(|| Arc::new(Base::new(want.transfer, want.base_bytes, now)));
            base.learn(&want.landmarks, want.last);
        }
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
            (None, _) => (start..end, origin.gaps()),
            (Some(_), Some(hash)) => (start..end, Treatment::Compare(hash)),
            (Some(data), None) if data.start > start => (start..data.start, origin.gaps()),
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
