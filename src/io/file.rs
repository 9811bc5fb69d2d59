//! Reads and writes slices of files: through the ring, or on blocking threads under epoll. Touches the disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use io_uring::{opcode, types::Fd};

use super::buffer::{BUFFER_BYTES, Buffer};
use super::paths::PATHS;
use super::ring;
use super::thread::blocking;
use super::zero_copy::second_ring;

/// A range of a buffer and its place in a file.
#[derive(Clone)]
pub struct FileSlice {
    pub file: Arc<File>,
    pub offset: u64,
    pub range: Range<usize>,
}

impl FileSlice {
    /// What is left of the slice once its first `bytes` are done.
    fn after(&self, bytes: usize) -> Self {
        Self {
            file: self.file.clone(),
            offset: self.offset + bytes as u64,
            range: self.range.start + bytes..self.range.end,
        }
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

/// Fills each slice. A slice that reaches past the end of its file fails with `UnexpectedEof`.
pub async fn read_at(mut buffer: Buffer, slices: Vec<FileSlice>) -> (Buffer, Vec<io::Result<()>>) {
    if !ring::is_active() {
        return blocking(move || {
            let read = |slice: &FileSlice| slice.file.read_exact_at(&mut buffer[slice.range.clone()], slice.offset);
            let results = slices.iter().map(read).collect();
            (buffer, results)
        })
        .await;
    }
    transfer(Direction::Read, buffer, slices).await
}

/// Works like `read_at`, for one aligned slice of a file opened with `O_DIRECT`. On io_uring the disk
/// writes straight into a registered buffer.
pub async fn read_direct(mut buffer: Buffer, slice: FileSlice) -> (Buffer, io::Result<()>) {
    if let Some(ring) = second_ring()
        && let Some(index) = ring.index_of(&buffer)
    {
        let address = buffer[slice.range.clone()].as_mut_ptr();
        let length = slice.range.len();
        let entry =
            opcode::ReadFixed::new(Fd(slice.file.as_raw_fd()), address, length as u32, index).offset(slice.offset);
        let shared = Rc::new(buffer);
        // SAFETY: the range lies inside the buffer, the submission holds both it and the file, and
        // no reference to the bytes is made until it has given its share back.
        let read = unsafe { ring.submit(entry.build(), (shared.clone(), slice.file.clone())) }.await;
        buffer = Rc::into_inner(shared).expect("the submission has completed");
        if read.is_ok_and(|bytes| bytes == length) {
            PATHS.registered_read_bytes.fetch_add(length as u64, Relaxed);
            return (buffer, Ok(()));
        }
    }
    // The ordinary path also serves after a short or failed read, and reports the error.
    let (buffer, results) = read_at(buffer, vec![slice]).await;
    (buffer, results.into_iter().collect())
}

/// Writes each slice whole.
pub async fn write_at(buffer: Buffer, slices: Vec<FileSlice>) -> (Buffer, Vec<io::Result<()>>) {
    if !ring::is_active() {
        return blocking(move || {
            let write = |slice: &FileSlice| slice.file.write_all_at(&buffer[slice.range.clone()], slice.offset);
            let results = slices.iter().map(write).collect();
            (buffer, results)
        })
        .await;
    }
    transfer(Direction::Write, buffer, slices).await
}

/// Queues every slice before waiting for any, so that many small files share a system call.
async fn transfer(direction: Direction, buffer: Buffer, slices: Vec<FileSlice>) -> (Buffer, Vec<io::Result<()>>) {
    let buffer = Rc::new(buffer);
    let start = |slice: &FileSlice| {
        assert!(slice.range.start <= slice.range.end && slice.range.end <= BUFFER_BYTES);
        let fd = Fd(slice.file.as_raw_fd());
        let address = buffer.address().wrapping_add(slice.range.start);
        let length = slice.range.len() as u32;
        let entry = match direction {
            Direction::Read => opcode::Read::new(fd, address, length).offset(slice.offset).build(),
            Direction::Write => opcode::Write::new(fd, address, length).offset(slice.offset).build(),
        };
        // SAFETY: the range lies inside the buffer, the submission holds both it and the file, and
        // no reference to the bytes is made until every submission has given its share back.
        unsafe { ring::submit(entry, (buffer.clone(), slice.file.clone())) }
    };
    let started: Vec<_> = slices.iter().map(start).collect();
    let mut results = Vec::with_capacity(slices.len());
    for (mut slice, mut submission) in slices.into_iter().zip(started) {
        results.push(loop {
            let (result, _) = submission.await;
            match (result, direction) {
                (Ok(bytes), _) if bytes >= slice.range.len() => break Ok(()),
                (Ok(0), Direction::Read) => break Err(io::ErrorKind::UnexpectedEof.into()),
                (Ok(0), Direction::Write) => break Err(io::ErrorKind::WriteZero.into()),
                (Ok(bytes), _) => slice = slice.after(bytes),
                (Err(error), _) if error.kind() == io::ErrorKind::Interrupted => {}
                (Err(error), _) => break Err(error),
            }
            submission = start(&slice);
        });
    }
    (Rc::into_inner(buffer).expect("every submission has completed"), results)
}
