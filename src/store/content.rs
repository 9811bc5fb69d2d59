//! Works on a file's bytes: finding holes, hashing, comparing and copying. Touches the disk, for a time that grows
//! with the data and not with the holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, copy_file_range, seek};
use rustix::io::Errno;

use super::cache;
use crate::io::{Buffer, parallel};
use crate::wire::{CHUNK_BYTES, Hash, fingerprint, hash};

/// How much of each end of a file its guard covers.
const GUARD_BYTES: u64 = 64 << 10;

/// The end of the chunk that `offset` lies in.
pub fn chunk_end(offset: u64) -> u64 {
    (offset / CHUNK_BYTES + 1) * CHUNK_BYTES
}

/// Cuts a range where chunks end.
pub fn on_chunk_grid(mut range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let piece = range.start..chunk_end(range.start).min(range.end);
        range.start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// The first offset from `offset` on that is not in a hole, or `u64::MAX`.
pub fn next_data(file: &File, offset: u64) -> io::Result<u64> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(u64::MAX),
        Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(offset),
        other => Ok(other?),
    }
}

/// The parts of `range` that are not holes.
pub fn data_ranges(file: &File, range: Range<u64>) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut offset = range.start;
    let mut next = move || {
        let start = if offset < range.end { next_data(file, offset)? } else { offset };
        if start >= range.end {
            return Ok(None);
        }
        offset = seek(file, SeekFrom::Hole(start)).unwrap_or(range.end).clamp(start + 1, range.end);
        Ok(Some(start..offset))
    };
    std::iter::from_fn(move || next().transpose())
}

/// How many of a file's first `size` bytes are not in holes.
pub fn data_bytes(file: &File, size: u64) -> u64 {
    data_ranges(file, 0..size).map_while(Result::ok).map(|range| range.end - range.start).sum()
}

/// Reads a range of at most one chunk.
pub fn read<'a>(file: &File, range: Range<u64>, buffer: &'a mut Buffer) -> io::Result<&'a [u8]> {
    let bytes = &mut buffer[..(range.end - range.start) as usize];
    read_into(file, range.start, bytes)?;
    Ok(bytes)
}

/// Fills `bytes`, and leaves the page cache as it was.
pub fn read_into(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let range = offset..offset + bytes.len() as u64;
    if !cache::is_cold(file, &range) {
        return file.read_exact_at(bytes, offset);
    }
    cache::stop_readahead(file);
    file.read_exact_at(bytes, offset)?;
    cache::evict(file, &range);
    Ok(())
}

pub fn is_zero(bytes: &[u8]) -> bool {
    // Within a block there is no early exit, so the compiler can use vector instructions.
    bytes.chunks(256).all(|block| block.iter().fold(0, |any, byte| any | byte) == 0)
}

/// A hash of the first and last blocks of a file's first `size` bytes: a cheap sign that a file
/// which grew is still the same one.
pub fn guard(file: &File, size: u64) -> io::Result<Hash> {
    let first_bytes = size.min(GUARD_BYTES);
    let last_bytes = (size - first_bytes).min(GUARD_BYTES);
    let mut bytes = vec![0; (first_bytes + last_bytes) as usize];
    let (first, last) = bytes.split_at_mut(first_bytes as usize);
    read_into(file, 0, first)?;
    read_into(file, size - last_bytes, last)?;
    Ok(hash(&bytes))
}

/// The pieces of `range` on the chunk grid where one of `files` has data.
fn chunks_with_data(files: &[&File], range: Range<u64>) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut offset = range.start;
    let mut next = move || {
        if offset >= range.end {
            return Ok(None);
        }
        let mut data = u64::MAX;
        for file in files {
            data = data.min(next_data(file, offset)?);
        }
        if data >= range.end {
            return Ok(None);
        }
        let piece = offset.max(data - data % CHUNK_BYTES)..chunk_end(data).min(range.end);
        offset = piece.end;
        Ok(Some(piece))
    };
    std::iter::from_fn(move || next().transpose())
}

/// A hash of a range that is the same whether its zeros are written or are holes.
pub fn hash_range(file: &File, range: Range<u64>) -> io::Result<Hash> {
    let mut buffer = Buffer::take();
    let mut sum = twox_hash::XxHash3_128::new();
    for piece in chunks_with_data(&[file], range) {
        let piece = piece?;
        let bytes = read(file, piece.clone(), &mut buffer)?;
        if !is_zero(bytes) {
            sum.write(&piece.start.to_le_bytes());
            sum.write(&hash(bytes));
        }
    }
    Ok(sum.finish_128().to_le_bytes())
}

/// A short hash of a file's first `size` bytes, never 0.
pub fn fingerprint_of(file: &File, size: u64) -> io::Result<u64> {
    hash_range(file, 0..size).map(|hash| fingerprint(&hash))
}

/// Compares two files in each of `ranges`, on all cores.
pub fn equal(one: &File, other: &File, ranges: impl IntoIterator<Item = Range<u64>>) -> io::Result<bool> {
    let files = [one, other];
    let pieces: Vec<_> = ranges.into_iter().map(|range| chunks_with_data(&files, range)).collect();
    parallel::all(pieces.into_iter().flatten(), |piece| {
        let piece = piece?;
        Ok(read(one, piece.clone(), &mut Buffer::take())? == read(other, piece, &mut Buffer::take())?)
    })
}

/// Copies the data in `range` to the same offsets, in ascending order. The kernel clones it where
/// the file system can.
pub fn copy(from: &File, to: &File, range: Range<u64>) -> io::Result<()> {
    for data in data_ranges(from, range) {
        let Range { start: mut offset, end } = data?;
        while offset < end {
            offset += copy_some(from, to, offset..end)?;
        }
    }
    Ok(())
}

/// Copies the start of `range`, through a buffer if the kernel will not do it. Returns how many bytes were copied.
fn copy_some(from: &File, to: &File, range: Range<u64>) -> io::Result<u64> {
    let mut read_offset = range.start;
    let mut write_offset = range.start;
    let length = (range.end - range.start) as usize;
    match copy_file_range(from, Some(&mut read_offset), to, Some(&mut write_offset), length) {
        Ok(0) | Err(Errno::XDEV | Errno::NOSYS | Errno::OPNOTSUPP | Errno::INVAL) => {
            let end = chunk_end(range.start).min(range.end);
            to.write_all_at(read(from, range.start..end, &mut Buffer::take())?, range.start)?;
            Ok(end - range.start)
        }
        copied => Ok(copied? as u64),
    }
}

/// Overwrites the data in `range` with zeros, where a hole cannot be made.
pub fn write_zeros(file: &File, range: Range<u64>) -> io::Result<()> {
    let zeros = vec![0; CHUNK_BYTES as usize];
    for piece in chunks_with_data(&[file], range) {
        let piece = piece?;
        file.write_all_at(&zeros[..(piece.end - piece.start) as usize], piece.start)?;
    }
    Ok(())
}

pub fn is_all_zeros(file: &File, range: Range<u64>) -> io::Result<bool> {
    parallel::all(chunks_with_data(&[file], range), |piece| read(file, piece?, &mut Buffer::take()).map(is_zero))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_and_written_zeros_are_the_same_bytes() {
        let size = 3 * CHUNK_BYTES + 5;
        let [dense, sparse, copied] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        dense.write_all_at(&vec![0; size as usize], 0).unwrap();
        for file in [&dense, &sparse] {
            file.set_len(size).unwrap();
            file.write_all_at(b"x", CHUNK_BYTES + 9000).unwrap();
        }
        copied.set_len(size).unwrap();
        copy(&sparse, &copied, 0..size).unwrap();
        assert_eq!(hash_range(&dense, 7..size).unwrap(), hash_range(&sparse, 7..size).unwrap());
        assert!(equal(&dense, &copied, Some(0..size)).unwrap());
        dense.write_all_at(b"y", size - 1).unwrap();
        assert_ne!(hash_range(&dense, 0..size).unwrap(), hash_range(&sparse, 0..size).unwrap());
        assert!(!equal(&sparse, &dense, Some(0..size)).unwrap());
    }
}
