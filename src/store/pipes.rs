//! Paths such as `-`, `/dev/stdin` and a FIFO, which stand for a pipe and not for a file. Opens, reads and writes those.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::wire::CHUNK_BYTES;

/// Linux follows no more links than this in one path.
const MOST_LINKS: usize = 40;
/// Ctrl-C ends the pipe's writer too. Within this time our own signal has come, so a cut input is not taken for whole.
const SIGNAL_PATIENCE: Duration = Duration::from_millis(10);

/// The entry of `/proc/PID/fd` that the path is, or leads to through links.
fn descriptor_behind(path: &Path) -> Option<PathBuf> {
    let mut step = std::path::absolute(path).ok()?;
    for _ in 0..MOST_LINKS {
        let dir = step.parent()?;
        if let Some(dir) = dir.canonicalize().ok().filter(|dir| dir.starts_with("/proc") && dir.ends_with("fd")) {
            return Some(dir.join(step.file_name()?));
        }
        step = dir.join(step.read_link().ok()?);
    }
    None
}

pub fn names_a_descriptor(path: &Path) -> bool {
    descriptor_behind(path).is_some()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    In,
    Out,
}

/// Whether a path on the command line names a pipe. A device counts only as an output, as `/dev/null` does.
pub fn names_a_pipe(path: &Path, flow: Flow) -> bool {
    match path.metadata().map(|found| found.file_type()) {
        _ if path.as_os_str() == "-" => true,
        Ok(kind) if kind.is_dir() => false,
        Ok(kind) if kind.is_fifo() || (kind.is_char_device() && flow == Flow::Out) => true,
        _ => names_a_descriptor(path),
    }
}

/// Bytes that can be read or written only once, from front to back. Its methods block.
pub struct Pipe {
    file: File,
    /// A terminal could be read again after its end, so the end is remembered.
    has_ended: bool,
}

impl Pipe {
    /// A descriptor of our own is duplicated and not opened anew, so that a file behind it keeps its offset.
    pub fn open(path: &Path, flow: Flow) -> io::Result<Self> {
        let own = Path::new("/proc/self/fd").canonicalize()?;
        let number = match descriptor_behind(path).filter(|entry| entry.parent() == Some(&own)) {
            _ if path.as_os_str() == "-" => Some(i32::from(flow == Flow::Out)),
            entry => entry.and_then(|entry| entry.file_name()?.to_str()?.parse().ok()),
        };
        let file = match number {
            Some(number) => crate::io::sys::duplicate_inherited(number)?,
            None => File::options().read(flow == Flow::In).append(flow == Flow::Out).open(path)?,
        };
        // A larger pipe wakes its two ends less often. Anything else refuses the call.
        let _ = rustix::pipe::fcntl_setpipe_size(&file, CHUNK_BYTES as usize);
        Ok(Self { file, has_ended: false })
    }

    /// ssh makes the descriptors that it shares with us non-blocking.
    fn when_ready(&self, ready: PollFlags, mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match call() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(&self.file, ready)], None);
                }
                outcome => return outcome,
            }
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// A whole chunk, or less at the end.
    pub fn read_chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; CHUNK_BYTES as usize];
        let mut filled = 0;
        while filled < chunk.len() && !self.has_ended {
            match self.when_ready(PollFlags::IN, || (&self.file).read(&mut chunk[filled..])) {
                Ok(0) => {
                    self.has_ended = true;
                    std::thread::sleep(SIGNAL_PATIENCE);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                length => filled += length?,
            }
        }
        chunk.truncate(filled);
        Ok(chunk)
    }
}

impl Write for &Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, || (&self.file).write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A command's output was closed early, as by `head`. The command then ends in silence, as on SIGPIPE.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct ReaderLeft;

/// Makes an error of a write to a command's output.
pub fn cannot_write_output(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ReaderLeft.into(),
        _ => anyhow::anyhow!("cannot write the output: {error}"),
    }
}
