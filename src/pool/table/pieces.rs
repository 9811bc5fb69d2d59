//! Reads pieces of a table's data into memory, from only the segments that hold them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::client::TableClient;
use super::snapshot::{PlacedSegment, TableSnapshot};
use crate::engine::blocks::{BlockData, BlockWriter};
use crate::io::blocking;
use crate::pool::records::SegmentId;
use crate::pool::rows::RowTally;
use crate::pool::transfer::SegmentWriter;
use crate::pool::transfer::messages::{CopyForm, Extract, MOST_EXTRACTED_BYTES, sequence_number};
use crate::wire::control::Block;
use crate::wire::{RelPath, Violation, decode};

/// A long read goes in rounds of so much data, or so many pieces. Two rounds are under way at a time.
const ROUND_BYTES: u64 = 96 << 20;
const ROUND_PIECES: usize = 512;
const ROUNDS_AT_ONCE: usize = 2;

/// What one holder is asked for.
pub struct Piece {
    pub segment: SegmentId,
    pub extract: Extract,
}

/// One sequence for each piece.
struct PieceWriter(Vec<(Extract, Mutex<Vec<u8>>)>);

impl BlockWriter for PieceWriter {
    fn write(&self, sequence: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()> {
        let (_, piece) = self.0.get(sequence_number(sequence)?).context("a worker sends what was not asked for")?;
        let mut piece = piece.lock();
        piece.truncate(block.offset as usize);
        match data {
            BlockData::Bytes { bytes, .. } => piece.extend_from_slice(bytes),
            BlockData::Hole => piece.resize(block.range().end as usize, 0),
            BlockData::Held => bail!(Violation("a block was left out")),
        }
        Ok(())
    }
}

impl SegmentWriter for PieceWriter {
    const FORM: CopyForm = CopyForm::Data;

    fn extract(&self, sequence: usize) -> Option<Extract> {
        Some(self.0[sequence].0.clone())
    }
}

/// A frame's place in the table's data, and its rows. A frame that begins before the table's data has no tally.
pub struct TalliedFrame {
    pub range: Range<u64>,
    pub tally: Option<RowTally>,
}

pub struct TableReader<'a> {
    client: &'a TableClient<'a>,
    snapshot: &'a TableSnapshot,
    segments: Vec<PlacedSegment>,
}

impl PlacedSegment {
    fn end(&self) -> u64 {
        self.start + (self.raw_bytes - self.skipped_bytes)
    }

    /// From an offset in the table's data to one in the segment's.
    fn inner(&self, offset: u64) -> u64 {
        offset - self.start + self.skipped_bytes
    }
}

impl<'a> TableReader<'a> {
    pub fn new(client: &'a TableClient<'a>, snapshot: &'a TableSnapshot) -> Result<Self> {
        Ok(Self { client, snapshot, segments: snapshot.data_segments()? })
    }

    fn segments_in(&self, range: Range<u64>) -> impl Iterator<Item = &PlacedSegment> {
        let later = &self.segments[self.segments.partition_point(|segment| segment.end() <= range.start)..];
        later
            .iter()
            .take_while(move |segment| segment.start < range.end && !range.is_empty())
            .filter(|segment| segment.start < segment.end())
    }

    /// Cuts a range of the table's data into ranges of segments, each of which one extract can cover.
    pub fn cut(&self, range: Range<u64>) -> impl Iterator<Item = (SegmentId, Range<u64>)> {
        self.segments_in(range.clone()).flat_map(move |segment| {
            let end = segment.inner(range.end.min(segment.end()));
            let starts = (segment.inner(range.start.max(segment.start))..end).step_by(MOST_EXTRACTED_BYTES as usize);
            starts.map(move |start| (segment.id, start..end.min(start + MOST_EXTRACTED_BYTES)))
        })
    }

    pub fn pieces_of(&self, range: Range<u64>) -> impl Iterator<Item = Piece> {
        self.cut(range).map(|(segment, range)| Piece { segment, extract: Extract::Range(range) })
    }

    async fn read_round(&self, pieces: Vec<Piece>) -> Result<Vec<Vec<u8>>> {
        let ids: Vec<_> = pieces.iter().map(|piece| piece.segment).collect();
        let writer = Arc::new(PieceWriter(pieces.into_iter().map(|piece| (piece.extract, Mutex::default())).collect()));
        self.snapshot.read(self.client, &ids, &writer).await?;
        Ok(writer.0.iter().map(|(_, piece)| std::mem::take(&mut *piece.lock())).collect())
    }

    /// Hands each piece in turn to `take` on a blocking thread, while later ones are read. Returns `state` at the end.
    pub async fn read<S: Send + 'static>(
        &self,
        mut pieces: impl Iterator<Item = Piece>,
        mut state: S,
        take: impl Fn(&mut S, Vec<u8>) -> Result<()> + Send + 'static,
    ) -> Result<S> {
        let next_round = move || {
            let mut round = Vec::new();
            let mut bytes = 0;
            while bytes < ROUND_BYTES
                && round.len() < ROUND_PIECES
                && let Some(piece) = pieces.next()
            {
                if let Extract::Range(range) | Extract::Columns { range, .. } = &piece.extract {
                    bytes += range.end - range.start;
                }
                round.push(piece);
            }
            (!round.is_empty()).then_some(round)
        };
        let (promise, mut promised) = mpsc::channel::<oneshot::Receiver<Vec<Vec<u8>>>>(ROUNDS_AT_ONCE - 1);
        let taking = blocking(move || {
            while let Some(Ok(round)) = promised.blocking_recv().map(oneshot::Receiver::blocking_recv) {
                round.into_iter().try_for_each(|piece| take(&mut state, piece))?;
            }
            Ok(state)
        });
        let reading = async move {
            // A round begins only when it has its place, so a slow reader holds up no session that has begun.
            let place = async |round| {
                let (deliver, delivered) = oneshot::channel();
                promise.send(delivered).await.ok().map(|()| Ok((round, deliver)))
            };
            let rounds = stream::iter(std::iter::from_fn(next_round)).then(place);
            let rounds =
                rounds.take_while(|placed| std::future::ready(placed.is_some())).filter_map(std::future::ready);
            rounds
                .try_for_each_concurrent(None, async |(round, deliver)| {
                    self.read_round(round).await.map(|read| _ = deliver.send(read))
                })
                .await
        };
        Ok(try_join(reading, taking).await?.1)
    }

    /// Where the segment ends that has this offset of the table's data.
    pub fn segment_end_at(&self, offset: u64) -> u64 {
        self.segments_in(offset..u64::MAX).next().map_or(u64::MAX, PlacedSegment::end)
    }

    /// The bytes of a few short ranges, one after another.
    pub async fn read_small(&self, ranges: &[Range<u64>]) -> Result<Vec<u8>> {
        Ok(self.read_round(ranges.iter().flat_map(|range| self.pieces_of(range.clone())).collect()).await?.concat())
    }

    /// The bytes of `sample`, and the frames that have some of `range`, cut to that range. A cut start has no tally.
    pub async fn survey(&self, sample: Range<u64>, range: Range<u64>) -> Result<(Vec<u8>, Vec<TalliedFrame>)> {
        let segments: Vec<_> = self.segments_in(range.clone()).collect();
        let tallies = segments.iter().map(|segment| Piece { segment: segment.id, extract: Extract::Tallies });
        let mut read = self.read_round(tallies.chain(self.pieces_of(sample)).collect()).await?;
        let sample = read.split_off(segments.len()).concat();
        let mut frames = Vec::new();
        for (segment, tallies) in segments.into_iter().zip(read) {
            let first = segment.inner(range.start.max(segment.start));
            let mut end = 0u64;
            for (raw_bytes, tally) in decode::<Vec<(u64, RowTally)>>(&tallies)? {
                let start = end;
                end = end.saturating_add(raw_bytes);
                let outer = |inner: u64| {
                    (inner.clamp(first, segment.raw_bytes) - segment.skipped_bytes + segment.start).min(range.end)
                };
                let frame = TalliedFrame { range: outer(start)..outer(end), tally: (start >= first).then_some(tally) };
                frames.extend((!frame.range.is_empty()).then_some(frame));
            }
            ensure!(end == segment.raw_bytes, "a worker's tallies do not fit its segment");
        }
        Ok((sample, frames))
    }
}
