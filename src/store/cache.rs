//! Helps to read a file without changing what is in the page cache, which belongs to the database that the host also
//! runs. Touches the cache, and reopens files.

use std::fs::{File, OpenOptions};
use std::io::IoSliceMut;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use crate::io::{BUFFER_BYTES, PAGE_BYTES, sys};

/// The unit in which the kernel caches files. It is 64 KiB on RHEL 8 for Arm and POWER.
pub fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// The range, widened to the pages that it touches.
fn whole_pages(range: &Range<u64>, page_bytes: u64) -> Range<u64> {
    range.start - range.start % page_bytes..range.end.next_multiple_of(page_bytes)
}

/// The range, narrowed to the pages that it covers whole. It may come out empty.
pub fn inner_pages(range: &Range<u64>) -> Range<u64> {
    range.start.next_multiple_of(page_bytes())..range.end - range.end % page_bytes()
}

fn is_under_a_quarter(cached_pages: u64, range: &Range<u64>, page_bytes: u64) -> bool {
    let pages = whole_pages(range, page_bytes);
    4 * cached_pages * page_bytes < pages.end - pages.start
}

/// Turns readahead off, because pages read ahead would make the next range look as if someone wanted it cached.
pub fn stop_readahead(file: &File) {
    let _ = fadvise(file, 0, None, Advice::Random);
}

/// Whether less than a quarter of the range is cached.
pub fn is_cold(file: &File, range: &Range<u64>) -> bool {
    let length = range.end - range.start;
    if length == 0 {
        return false;
    }
    if let Ok(cached_pages) = sys::cached_pages(file, range.start, length) {
        return is_under_a_quarter(cached_pages, range, page_bytes());
    }
    // Without `cachestat`, one byte stands for the range. Asking for it may start a read of its page.
    stop_readahead(file);
    let middle = range.start + length / 2;
    preadv2(file, &mut [IoSliceMut::new(&mut [0])], middle, ReadWriteFlags::NOWAIT) == Err(Errno::AGAIN)
}

/// Drops the pages that a read of this range brought in.
pub fn evict(file: &File, range: &Range<u64>) {
    // The kernel keeps a page that the advice covers only in part.
    let pages = whole_pages(range, page_bytes());
    let _ = fadvise(file, pages.start, NonZeroU64::new(pages.end - pages.start), Advice::DontNeed);
}

/// Opens the same file for reading with `O_DIRECT`. Returns `None` where the file system cannot.
pub fn reopen_direct(file: &File) -> Option<File> {
    reopen(file, File::options().read(true).custom_flags(libc::O_DIRECT))
}

pub fn reopen_direct_for_writing(file: &File) -> Option<File> {
    reopen(file, File::options().write(true).custom_flags(libc::O_DIRECT))
}

/// Writes a whole, aligned chunk past the page cache, and returns whether that worked. A real fault comes up again
/// in an ordinary write.
pub fn write_direct(file: &File, bytes: &[u8], offset: u64) -> bool {
    let is_aligned = offset.is_multiple_of(page_bytes()) && bytes.as_ptr().addr().is_multiple_of(PAGE_BYTES);
    bytes.len() == BUFFER_BYTES
        && is_aligned
        && reopen_direct_for_writing(file).is_some_and(|direct| direct.write_all_at(bytes, offset).is_ok())
}

/// Opens the same file for reading, without its lock and its right to write.
pub fn reopen_for_reading(file: &File) -> Option<File> {
    reopen(file, File::options().read(true))
}

fn reopen(file: &File, options: &mut OpenOptions) -> Option<File> {
    options.open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];

    #[test]
    fn a_cached_chunk_is_hot_whatever_the_size_of_a_page() {
        let chunk = 1 << 20..2 << 20;
        for page_bytes in PAGE_SIZES {
            let pages = (1 << 20) / page_bytes;
            assert!(!is_under_a_quarter(pages, &chunk, page_bytes));
            assert!(!is_under_a_quarter(pages / 4, &chunk, page_bytes));
            assert!(is_under_a_quarter(pages / 4 - 1, &chunk, page_bytes));
            assert!(!is_under_a_quarter(1, &(0..page_bytes - 1), page_bytes));
        }
    }

    #[test]
    fn an_eviction_covers_every_page_that_was_read() {
        for page_bytes in PAGE_SIZES {
            let read = 2 * page_bytes - 1..2 * page_bytes + 1;
            assert_eq!(whole_pages(&read, page_bytes), page_bytes..3 * page_bytes);
        }
    }
}
