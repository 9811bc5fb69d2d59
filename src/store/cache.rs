//! Reading a file without changing what is in the page cache. The host also runs a database.

use std::fs::{File, OpenOptions};
use std::io::IoSliceMut;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use crate::io::{PAGE_BYTES, sys};

const PAGE: u64 = PAGE_BYTES as u64;

/// Pages read ahead would make the next range look as if someone wanted it cached.
pub fn stop_readahead(file: &File) {
    let _ = fadvise(file, 0, None, Advice::Random);
}

/// Whether less than a quarter of the range is cached.
pub fn is_cold(file: &File, range: &Range<u64>) -> bool {
    let length = range.end - range.start;
    if length == 0 {
        return false;
    }
    sys::cached_pages(file, range.start, length).map(|pages| 4 * pages < length.div_ceil(PAGE)).unwrap_or_else(|_| {
        // Without that call, one byte stands for the range. Asking for it may start a read of its page.
        stop_readahead(file);
        let middle = range.start + length / 2;
        preadv2(file, &mut [IoSliceMut::new(&mut [0])], middle, ReadWriteFlags::NOWAIT) == Err(Errno::AGAIN)
    })
}

/// Drops the pages that a read of this range brought in.
pub fn evict(file: &File, range: &Range<u64>) {
    let start = range.start - range.start % PAGE;
    let _ = fadvise(file, start, NonZeroU64::new(range.end.next_multiple_of(PAGE) - start), Advice::DontNeed);
}

/// The same file, read past the cache. `None` where the file system cannot.
pub fn reopen_direct(file: &File) -> Option<File> {
    reopen(file, File::options().read(true))
}

pub fn reopen_direct_for_writing(file: &File) -> Option<File> {
    reopen(file, File::options().write(true))
}

fn reopen(file: &File, options: &mut OpenOptions) -> Option<File> {
    options.custom_flags(libc::O_DIRECT).open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}
