//! Positioned file reads and writes: through the ring, or on the blocking pool under epoll.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use io_uring::{opcode, types::Fd};

use super::zero_copy::second_ring;
use super::{BUFFER_BYTES, Buffer, PATHS, blocking, ring};

/// A part of a buffer and its place in a file.
#[derive(Clone)]
pub struct FileSlice {
    pub file: Arc<File>,
    pub offset: u64,
    pub range: Range<usize>,
}

impl FileSlice {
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

/// Fills each segment. One that its file is too short for fails with `UnexpectedEof`.
pub async fn read_at(mut buffer: Buffer, segments: Vec<FileSlice>) -> (Buffer, Vec<io::Result<()>>) {
    if !ring::active() {
        return blocking(move || {
            let read = |part: &FileSlice| part.file.read_exact_at(&mut buffer[part.range.clone()], part.offset);
            let results = segments.iter().map(read).collect();
            (buffer, results)
        })
        .await;
    }
    transfer(Direction::Read, buffer, segments).await
}

/// Like `read_at`, for one aligned segment of a file opened with `O_DIRECT`. On io_uring the disk
/// writes straight into a registered buffer.
pub async fn read_direct(mut buffer: Buffer, part: FileSlice) -> (Buffer, io::Result<()>) {
    if let Some(ring) = second_ring()
        && let Some(index) = ring.index_of(&buffer)
    {
        let (address, length) = (buffer[part.range.clone()].as_mut_ptr(), part.range.len());
        let entry =
            opcode::ReadFixed::new(Fd(part.file.as_raw_fd()), address, length as u32, index).offset(part.offset);
        let shared = Rc::new(buffer);
        // SAFETY: the range lies inside the buffer, the operation holds both it and the file, and
        // no reference to the bytes is made until it has given its share back.
        let read = unsafe { ring.submit(entry.build(), (shared.clone(), part.file.clone()), None) }.await;
        buffer = Rc::into_inner(shared).expect("the operation has completed");
        if read.is_ok_and(|bytes| bytes == length) {
            PATHS.registered_read_bytes.fetch_add(length as u64, Relaxed);
            return (buffer, Ok(()));
        }
    }
    let (buffer, results) = read_at(buffer, vec![part]).await;
    (buffer, results.into_iter().collect())
}

/// Writes each segment whole.
pub async fn write_at(buffer: Buffer, segments: Vec<FileSlice>) -> (Buffer, Vec<io::Result<()>>) {
    if !ring::active() {
        return blocking(move || {
            let write = |part: &FileSlice| part.file.write_all_at(&buffer[part.range.clone()], part.offset);
            let results = segments.iter().map(write).collect();
            (buffer, results)
        })
        .await;
    }
    transfer(Direction::Write, buffer, segments).await
}

/// Queues every segment before waiting for any, so that many small files share a system call.
async fn transfer(direction: Direction, buffer: Buffer, segments: Vec<FileSlice>) -> (Buffer, Vec<io::Result<()>>) {
    let buffer = Rc::new(buffer);
    let start = |part: &FileSlice| {
        assert!(part.range.start <= part.range.end && part.range.end <= BUFFER_BYTES);
        let fd = Fd(part.file.as_raw_fd());
        let address = buffer.address().wrapping_add(part.range.start);
        let length = part.range.len() as u32;
        let entry = match direction {
            Direction::Read => opcode::Read::new(fd, address, length).offset(part.offset).build(),
            Direction::Write => opcode::Write::new(fd, address, length).offset(part.offset).build(),
        };
        // SAFETY: the range lies inside the buffer, the operation holds both it and the file, and
        // no reference to the bytes is made until every operation has given its share back.
        unsafe { ring::submit(entry, (buffer.clone(), part.file.clone())) }
    };
    let started: Vec<_> = segments.iter().map(start).collect();
    let mut results = Vec::with_capacity(segments.len());
    for (mut part, mut operation) in segments.into_iter().zip(started) {
        results.push(loop {
            match (operation.await.0, direction) {
                (Ok(bytes), _) if bytes >= part.range.len() => break Ok(()),
                (Ok(0), Direction::Read) => break Err(io::ErrorKind::UnexpectedEof.into()),
                (Ok(0), Direction::Write) => break Err(io::ErrorKind::WriteZero.into()),
                (Ok(bytes), _) => part = part.after(bytes),
                (Err(error), _) if error.kind() == io::ErrorKind::Interrupted => {}
                (Err(error), _) => break Err(error),
            }
            operation = start(&part);
        });
    }
    (Rc::into_inner(buffer).expect("every operation has completed"), results)
}
