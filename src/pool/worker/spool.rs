//! Writes and reads a copy's file from front to back, past the page cache, which may be a database's.
//!
//! Everything here blocks.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use twox_hash::XxHash3_128;

use crate::io::{BUFFER_BYTES, Buffer, PAGE_BYTES};
use crate::pool::records::Contents;
use crate::store::{Staged, Tree, cache};

/// Left free, so that a worker that is full can still witness commits and drops.
const MOST_RESERVED_BYTES: u64 = 64 << 20;

/// The room for copies under `POOL_DIR`.
pub(super) fn free_bytes(pool_dir: &Tree) -> u64 {
    let Ok(disk) = pool_dir.capacity() else { return 0 };
    let reserved_bytes = MOST_RESERVED_BYTES.min(disk.size_bytes / 20);
    disk.free_bytes.saturating_sub(reserved_bytes)
}

/// A copy that is being written.
pub(super) struct Spool {
    pool_dir: Tree,
    staged: Staged,
    /// The same file, opened with `O_DIRECT`.
    direct: Option<File>,
    /// The buffer's first `filled` bytes are not written yet.
    buffer: Option<Buffer>,
    filled: usize,
    written_bytes: u64,
    sum: XxHash3_128,
}

impl Spool {
    pub fn new(pool_dir: Tree, staged: Staged) -> Self {
        let direct = cache::reopen_direct_for_writing(&staged.file);
        Self { pool_dir, staged, direct, buffer: None, filled: 0, written_bytes: 0, sum: XxHash3_128::new() }
    }

    /// Writes whole, aligned pages at the file's end.
    fn write_pages(&mut self, pages: &[u8]) -> Result<()> {
        ensure!(free_bytes(&self.pool_dir) >= pages.len() as u64, "its POOL_DIR is full");
        let mut outcome = self.direct.as_ref().unwrap_or(&self.staged.file).write_all_at(pages, self.written_bytes);
        // A file system may open a file with `O_DIRECT` and still refuse the write.
        if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
            self.direct = None;
            outcome = self.staged.file.write_all_at(pages, self.written_bytes);
        }
        outcome.context("cannot write in POOL_DIR")
    }

    fn flush(&mut self) -> Result<()> {
        let Some(mut buffer) = self.buffer.take() else { return Ok(()) };
        let padded = self.filled.next_multiple_of(PAGE_BYTES);
        buffer[self.filled..padded].fill(0);
        self.write_pages(&buffer[..padded])?;
        self.written_bytes += std::mem::take(&mut self.filled) as u64;
        Ok(())
    }

    pub fn push(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.sum.write(bytes);
        // A whole chunk buffer is aligned already, and needs no copy.
        if self.filled == 0 && bytes.len() == BUFFER_BYTES && bytes.as_ptr().addr().is_multiple_of(PAGE_BYTES) {
            self.write_pages(bytes)?;
            self.written_bytes += bytes.len() as u64;
            return Ok(());
        }
        while !bytes.is_empty() {
            let (some, rest) = bytes.split_at(bytes.len().min(BUFFER_BYTES - self.filled));
            self.buffer.get_or_insert_with(Buffer::take)[self.filled..][..some.len()].copy_from_slice(some);
            self.filled += some.len();
            if self.filled == BUFFER_BYTES {
                self.flush()?;
            }
            bytes = rest;
        }
        Ok(())
    }

    /// The file is not synced yet.
    pub fn finish(mut self, raw_bytes: u64) -> Result<SpooledCopy> {
        self.flush()?;
        self.staged.file.set_len(self.written_bytes).context("cannot write in POOL_DIR")?;
        let hash = self.sum.finish_128().to_le_bytes();
        Ok(SpooledCopy {
            staged: self.staged,
            contents: Contents { raw_bytes, stored_bytes: self.written_bytes, hash },
        })
    }
}

pub(super) struct SpooledCopy {
    pub staged: Staged,
    pub contents: Contents,
}

/// Reads a file a chunk at a time.
pub(super) struct CopyReader {
    file: std::sync::Arc<File>,
    direct: Option<File>,
    buffer: Buffer,
    unread: std::ops::Range<usize>,
    /// Where the next chunk starts.
    offset: u64,
}

impl CopyReader {
    pub fn new(file: std::sync::Arc<File>) -> Self {
        Self { direct: cache::reopen_direct(&file), file, buffer: Buffer::take(), unread: 0..0, offset: 0 }
    }

    /// How much has been handed out.
    pub fn position(&self) -> u64 {
        self.offset - self.unread.len() as u64
    }

    fn read_chunk(&mut self) -> io::Result<usize> {
        if let Some(Ok(length)) = self.direct.as_ref().map(|direct| direct.read_at(&mut self.buffer, self.offset)) {
            return Ok(length);
        }
        let length = self.file.read_at(&mut self.buffer, self.offset)?;
        if length > 0 {
            cache::evict(&self.file, &(self.offset..self.offset + length as u64));
        }
        Ok(length)
    }
}

impl io::BufRead for CopyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            self.unread = 0..self.read_chunk()?;
            self.offset += self.unread.len() as u64;
        }
        Ok(&self.buffer[self.unread.clone()])
    }

    fn consume(&mut self, length: usize) {
        self.unread.start += length;
    }
}

impl Read for CopyReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let length = io::BufRead::fill_buf(self)?.read(bytes)?;
        self.unread.start += length;
        Ok(length)
    }
}
