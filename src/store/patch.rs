//! Fills a staged file with the bytes that it shares with an old one, on all cores. Touches the disk.
//!
//! A file takes writes through the page cache from one thread at a time. It takes direct writes to reserved space from
//! many, and those also leave nothing for the sync to write.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use super::staging::Staged;
use super::volume::FileSystem;
use super::{cache, content};
use crate::io::{Buffer, PATHS, parallel, sys};

/// Copies the data in `ranges` of `old` to the same offsets of `staged`, in any order.
pub fn patch(old: &File, staged: &Staged, ranges: impl Iterator<Item = Range<u64>>) -> io::Result<()> {
    // Elsewhere the kernel's own copy is better: a file server, for one, makes it without sending the bytes.
    let is_on_disk = FileSystem::of(&staged.file) == FileSystem::Disk;
    let mut uncopied = Vec::new();
    for data in ranges.flat_map(|range| content::data_ranges(old, range)) {
        let data = data?;
        let pages = cache::inner_pages(&data);
        if !is_on_disk || pages.is_empty() {
            content::copy(old, &staged.file, data)?;
            continue;
        }
        content::copy(old, &staged.file, data.start..pages.start)?;
        content::copy(old, &staged.file, pages.end..data.end)?;
        if sys::clone_range(old, &staged.file, &pages).is_err() {
            staged.reserve(pages.clone())?;
            uncopied.push(pages);
        }
    }
    let pieces = uncopied.into_iter().flat_map(content::on_chunk_grid);
    parallel::map(pieces, |piece| copy_piece(old, staged, piece), |outcomes| outcomes.collect())
}

fn copy_piece(old: &File, staged: &Staged, piece: Range<u64>) -> io::Result<()> {
    let mut buffer = Buffer::take();
    let bytes = content::read(old, piece.clone(), &mut buffer)?;
    match staged.direct_for(piece.start, &(0..bytes.len())).map(|direct| direct.write_all_at(bytes, piece.start)) {
        Some(Ok(())) => {
            PATHS.direct_write_bytes.fetch_add(bytes.len() as u64, Relaxed);
            Ok(())
        }
        Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
        // A file system may open a file with `O_DIRECT` and still refuse the write.
        _ => staged.file.write_all_at(bytes, piece.start),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Owner, Staging, Tree};
    use crate::wire::{CHUNK_BYTES, RelPath};

    #[test]
    fn only_the_ranges_are_copied_whatever_their_alignment() {
        let top = tempfile::tempdir().unwrap();
        let size = 5 * CHUNK_BYTES + 77;
        let bytes: Vec<_> = std::iter::repeat_with(|| fastrand::u8(1..)).take(size as usize).collect();
        let old = tempfile::tempfile_in(top.path()).unwrap();
        old.write_all_at(&bytes, 0).unwrap();
        let staging = Staging::open(&Tree::open(top.path()).unwrap(), Owner::Copy).unwrap();
        let staged = staging.partial(&RelPath::new("file").unwrap(), size).unwrap();

        let ranges = [5..9, 4000..2 * CHUNK_BYTES + 1, 3 * CHUNK_BYTES..size];
        patch(&old, &staged, ranges.iter().cloned()).unwrap();
        let mut expected = vec![0; size as usize];
        for range in ranges.map(|range| range.start as usize..range.end as usize) {
            expected[range.clone()].copy_from_slice(&bytes[range]);
        }
        let mut found = vec![0; size as usize];
        staged.file.read_exact_at(&mut found, 0).unwrap();
        assert!(found == expected);
    }
}
