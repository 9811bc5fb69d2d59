//! Reads part of a copy: a range, the tallies of its rows, or some columns. Reads the disk, and only the frames it needs.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

use crate::codec::{ChosenColumns, ChosenPiece};
use crate::io::{BUFFER_BYTES, Buffer};
use crate::pool::format::segment::{FrameHeader, IndexEntry, Lead, MOST_HEADER_BYTES, MOST_INDEX_BYTES, StoredContent};
use crate::pool::format::unseal;
use crate::pool::frames::{CopyFault, decode_chosen, decode_frame, index_bytes, payload_sum, read_frame, read_lead};
use crate::pool::projector::{Projector, check_chosen};
use crate::pool::records::Contents;
use crate::pool::rows::{RowScanner, RowTally};
use crate::pool::transfer::messages::{Extract, MOST_EXTRACTED_BYTES, Projected};
use crate::store::content;
use crate::wire::encode;

/// Smaller frames are decoded and joined, or a window of blocks would hold little data.
const LEAST_PASSED_FRAME_BYTES: u64 = 128 << 10;

/// One block of an extract.
pub(super) enum Extracted {
    Bytes(Vec<u8>),
    Hole(u64),
    /// As it is stored.
    Frame(FrameHeader, Buffer),
}

/// Where a frame is in its copy's file, and in its segment's data.
struct FramePlace {
    stored: Range<u64>,
    raw: Range<u64>,
    /// `None` if the segment has no index.
    entry: Option<IndexEntry>,
}

/// `None` unless the segment ends with an index of all its frames.
fn read_index(file: &File, contents: Contents) -> Option<Vec<IndexEntry>> {
    let mut length = [0; 4];
    let end = contents.stored_bytes.checked_sub(4)?;
    file.read_exact_at(&mut length, end).ok()?;
    let length = Some(u32::from_le_bytes(length)).filter(|length| *length < MOST_INDEX_BYTES)?;
    let mut sealed = vec![0; length as usize];
    file.read_exact_at(&mut sealed, end.checked_sub(length.into())?).ok()?;
    let entries: Vec<IndexEntry> = unseal(&sealed).ok()?;
    let raw_bytes = entries.iter().try_fold(0u64, |sum, entry| sum.checked_add(entry.raw_bytes))?;
    let stored_bytes =
        entries.iter().map(|entry| u64::from(entry.stored_bytes)).sum::<u64>() + index_bytes(&entries).len() as u64;
    (raw_bytes == contents.raw_bytes && stored_bytes == contents.stored_bytes).then_some(entries)
}

/// The frames that begin before `raw_end`, from the index or else from one header after another.
fn find_frames(file: &File, contents: Contents, raw_end: u64) -> Result<Vec<FramePlace>> {
    let mut entries = read_index(file, contents).map(Vec::into_iter);
    let mut frames = Vec::new();
    let mut stored_at = 0;
    let mut raw_at = 0;
    while raw_at < raw_end {
        let entry = entries.as_mut().and_then(Iterator::next);
        let (raw_bytes, stored_bytes) = match entry {
            Some(entry) => (entry.raw_bytes, u64::from(entry.stored_bytes)),
            None => {
                let mut room = [0; 4 + MOST_HEADER_BYTES];
                let length = file.read_at(&mut room, stored_at)?;
                let mut rest = &room[..length];
                let (raw_bytes, following_bytes) = match read_lead(&mut rest)? {
                    Lead::Frame(header) => (header.raw_bytes, header.payload_bytes),
                    Lead::Index(bytes) => (0, bytes),
                };
                (raw_bytes, (length - rest.len()) as u64 + u64::from(following_bytes))
            }
        };
        let place = FramePlace {
            stored: stored_at..stored_at + stored_bytes,
            raw: raw_at..raw_at.saturating_add(raw_bytes),
            entry,
        };
        ensure!(place.raw.end <= contents.raw_bytes && stored_bytes <= 2 * BUFFER_BYTES as u64, CopyFault::Damaged);
        stored_at = place.stored.end;
        raw_at = place.raw.end;
        frames.extend((raw_bytes > 0).then_some(place));
    }
    Ok(frames)
}

impl FramePlace {
    fn read(&self, file: &File) -> Result<(FrameHeader, Buffer)> {
        let mut stored = vec![0; (self.stored.end - self.stored.start) as usize];
        content::read_into(file, self.stored.start, &mut stored)?;
        let mut payload = Buffer::take();
        let header = read_frame(&mut &stored[..], &mut payload)?;
        let header =
            header.filter(|header| header.raw_bytes == self.raw.end - self.raw.start).ok_or(CopyFault::Damaged)?;
        let is_as_indexed =
            |entry: IndexEntry| entry.payload_sum == payload_sum(&payload[..header.payload_bytes as usize]);
        ensure!(self.entry.is_none_or(is_as_indexed), CopyFault::Damaged);
        Ok((header, payload))
    }

    /// The part of the frame that lies in a range of the segment, counted from the frame's start.
    fn share_of(&self, range: &Range<u64>) -> Range<u64> {
        range.start.saturating_sub(self.raw.start)..range.end.min(self.raw.end) - self.raw.start
    }
}

fn decode_share(header: &FrameHeader, payload: &[u8], share: Range<u64>) -> Result<Vec<u8>> {
    if header.content == StoredContent::Hole {
        return Ok(vec![0; (share.end - share.start) as usize]);
    }
    let mut raw = Buffer::take();
    ensure!(decode_frame(header, payload, &mut raw), CopyFault::Damaged);
    Ok(raw[share.start as usize..share.end as usize].into())
}

fn frames_in(file: &File, contents: Contents, range: &Range<u64>) -> Result<Vec<FramePlace>> {
    let is_possible =
        !range.is_empty() && range.end <= contents.raw_bytes && range.end - range.start <= MOST_EXTRACTED_BYTES;
    ensure!(is_possible, "that range cannot be sent");
    let mut frames = find_frames(file, contents, range.end)?;
    frames.retain(|frame| frame.raw.end > range.start);
    Ok(frames)
}

fn extract_range(file: &File, contents: Contents, range: &Range<u64>) -> Result<Vec<Extracted>> {
    let mut blocks = Vec::new();
    for frame in frames_in(file, contents, range)? {
        let (header, payload) = frame.read(file)?;
        let share = frame.share_of(range);
        let length = share.end - share.start;
        match blocks.last_mut() {
            _ if header.content == StoredContent::Hole => blocks.push(Extracted::Hole(length)),
            _ if length == header.raw_bytes && length >= LEAST_PASSED_FRAME_BYTES => {
                blocks.push(Extracted::Frame(header, payload))
            }
            Some(Extracted::Bytes(joined)) if joined.len() + length as usize <= BUFFER_BYTES => {
                joined.extend(decode_share(&header, &payload, share)?);
            }
            _ => blocks.push(Extracted::Bytes(decode_share(&header, &payload, share)?)),
        }
    }
    Ok(blocks)
}

fn tallies(file: &File, contents: Contents) -> Result<Vec<(u64, RowTally)>> {
    let tally = |frame: FramePlace| {
        let raw_bytes = frame.raw.end - frame.raw.start;
        if let Some(entry) = frame.entry {
            return Ok((raw_bytes, entry.tally));
        }
        let (header, payload) = frame.read(file)?;
        let counted_bytes = if header.content == StoredContent::Hole { 1 } else { raw_bytes };
        Ok((raw_bytes, RowTally::of(&decode_share(&header, &payload, 0..counted_bytes)?)))
    };
    find_frames(file, contents, contents.raw_bytes)?.into_iter().map(tally).collect()
}

fn project(
    file: &File,
    contents: Contents,
    range: &Range<u64>,
    scanner: RowScanner,
    chosen: ChosenColumns,
) -> Result<Projected> {
    check_chosen(&chosen)?;
    let mut projector = Projector::new(chosen, scanner);
    let mut projected = Projected::default();
    let mut is_in_head = true;
    for frame in frames_in(file, contents, range)? {
        let (header, payload) = frame.read(file)?;
        let share = frame.share_of(range);
        let payload = &payload[..header.payload_bytes as usize];
        // No checksum confirms some columns alone, but the index has vouched for the payload.
        let entry = frame.entry.filter(|_| share == (0..header.raw_bytes));
        let has_returns = entry.and_then(|entry| entry.tally.has_returns_under(projector.chosen.delimiter));
        let pieces =
            has_returns.and_then(|has_returns| decode_chosen(&header, payload, &projector.chosen, has_returns));
        let pieces = match pieces.filter(|pieces| projector.is_in_step_with(pieces)) {
            Some(pieces) => pieces,
            None => vec![ChosenPiece { rows: Vec::new(), odd: decode_share(&header, payload, share)? }],
        };
        for ChosenPiece { rows, odd } in pieces {
            projected.rows.extend(rows);
            let (ended_rows, head_bytes) = projector.scanner.pass(&odd, is_in_head.into());
            is_in_head &= ended_rows == 0;
            projected.head.extend(&odd[..head_bytes]);
            projector.push(&odd[head_bytes..], &mut projected.rows)?;
        }
    }
    Ok(Projected { tail: projector.unfinished, ..projected })
}

pub(super) fn extract(file: &File, contents: Contents, wanted: Extract) -> Result<Vec<Extracted>> {
    let encoded = match wanted {
        Extract::Range(range) => return extract_range(file, contents, &range),
        Extract::Tallies => encode(&tallies(file, contents)?),
        Extract::Columns { range, scanner, chosen } => encode(&project(file, contents, &range, scanner, chosen)?),
    };
    Ok(encoded.chunks(BUFFER_BYTES).map(|block| Extracted::Bytes(block.into())).collect())
}
