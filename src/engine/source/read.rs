//! Reads a frame's pieces into one buffer, and leaves the page cache as it was.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::engine::origin::{OriginPiece, ReadableFile, Spoil};
use crate::io::file::{FileSlice, read_at, read_direct};
use crate::io::{Buffer, PAGE_BYTES, PATHS, blocking};
use crate::store::cache;

/// A smaller read is not worth opening the file a second time.
const SMALLEST_DIRECT_BYTES: usize = 256 << 10;

pub(super) struct RawPieces {
    pub buffer: Buffer,
    /// For each piece, where its bytes lie in the buffer.
    pub places: Vec<Result<Range<usize>, Spoil>>,
}

/// A piece whose origin is a file.
struct FilePiece<'a> {
    index: usize,
    file: &'a ReadableFile,
    /// The piece's range in the file.
    range: Range<u64>,
    is_cold: bool,
}

fn lay_out(pieces: &[OriginPiece]) -> Vec<Range<usize>> {
    let mut filled = 0;
    let mut place = |piece: &OriginPiece| {
        let start = filled;
        filled += piece.read_bytes() as usize;
        start..filled
    };
    pieces.iter().map(&mut place).collect()
}

fn file_piece(index: usize, piece: &OriginPiece) -> Option<FilePiece<'_>> {
    let (file, base) = piece.origin.file()?;
    let start = base + piece.range.start;
    let range = start..start + piece.read_bytes();
    Some(FilePiece { index, file, is_cold: cache::is_cold(&file.cached, &range), range })
}

/// The way to read a frame past the page cache, if the frame is one cold, aligned piece of a file.
fn direct_slice(in_files: &[FilePiece<'_>], places: &[Range<usize>]) -> Option<FileSlice> {
    let ([piece], [place]) = (in_files, places) else { return None };
    let is_aligned = (piece.range.start | piece.range.end).is_multiple_of(PAGE_BYTES as u64);
    if !(piece.is_cold && is_aligned && place.len() >= SMALLEST_DIRECT_BYTES) {
        return None;
    }
    Some(FileSlice { file: piece.file.direct()?, offset: piece.range.start, range: place.clone() })
}

pub(super) async fn read(pieces: &[OriginPiece]) -> RawPieces {
    let places = lay_out(pieces);
    let in_files: Vec<_> = pieces.iter().enumerate().filter_map(|(index, piece)| file_piece(index, piece)).collect();
    let mut buffer = Buffer::take();
    if let Some(slice) = direct_slice(&in_files, &places) {
        let place = slice.range.clone();
        let (filled, outcome) = read_direct(buffer, slice).await;
        if outcome.is_ok() {
            PATHS.direct_read_bytes.fetch_add(place.len() as u64, Relaxed);
            let checked = pieces[0].origin.check_read(&pieces[0], None);
            return RawPieces { buffer: filled, places: vec![checked.map(|()| place)] };
        }
        buffer = filled;
    }
    let mut raw = RawPieces { buffer, places: places.into_iter().map(Ok).collect() };
    if in_files.len() < pieces.len() {
        raw = read_from_origins(raw, pieces).await;
    }
    if !in_files.is_empty() {
        raw = read_through_cache(raw, &in_files).await;
    }
    for (piece, place) in pieces.iter().zip(&mut raw.places) {
        if let Ok(range) = place
            && let Err(spoil) = piece.origin.check_read(piece, Some(&raw.buffer[range.clone()]))
        {
            *place = Err(spoil);
        }
    }
    // An origin's check may read the pages again, so they are evicted only now.
    for piece in in_files.iter().filter(|piece| piece.is_cold) {
        cache::evict(&piece.file.cached, &piece.range);
    }
    raw
}

/// Reads the pieces that are in no file, on a blocking thread.
async fn read_from_origins(mut raw: RawPieces, pieces: &[OriginPiece]) -> RawPieces {
    let pieces = pieces.to_vec();
    blocking(move || {
        for (piece, place) in pieces.iter().zip(&mut raw.places) {
            if let Ok(range) = place
                && piece.read_bytes() > 0
                && piece.origin.file().is_none()
                && let Err(spoil) = piece.origin.read(piece.range.start, &mut raw.buffer[range.clone()])
            {
                *place = Err(spoil);
            }
        }
        raw
    })
    .await
}

async fn read_through_cache(raw: RawPieces, in_files: &[FilePiece<'_>]) -> RawPieces {
    let RawPieces { buffer, mut places } = raw;
    let slice = |piece: &FilePiece<'_>| FileSlice {
        file: piece.file.cached.clone(),
        offset: piece.range.start,
        range: places[piece.index].clone().unwrap_or_default(),
    };
    let (buffer, outcomes) = read_at(buffer, in_files.iter().map(slice).collect()).await;
    for (piece, outcome) in in_files.iter().zip(outcomes) {
        if let Err(error) = outcome {
            places[piece.index] = Err(error.into());
        }
    }
    let read_bytes = in_files.iter().map(|piece| piece.range.end - piece.range.start).sum();
    PATHS.cached_read_bytes.fetch_add(read_bytes, Relaxed);
    RawPieces { buffer, places }
}
