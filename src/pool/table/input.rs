//! What a put or an append stores: files, or a pipe. Reads those, and cuts them into segments.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use twox_hash::XxHash3_128;

use super::blocks::{HeldBytes, SegmentSpan, TableSection};
use super::local::Local;
use super::seam::Seam;
use crate::io::{blocking, sys};
use crate::pool::format::{Checksum, checksum};
use crate::pool::plan::segment_bytes;
use crate::pool::records::StoredMeta;
use crate::pool::rows::SAMPLE_BYTES;
use crate::store::content::on_chunk_grid;
use crate::store::pipes::{Flow, Pipe, names_a_pipe};
use crate::wire::{CHUNK_BYTES, Meta, Timestamp, printable};

/// 64 TiB of files, or 16 TiB from a pipe.
const MOST_SEGMENTS: u64 = 1 << 18;
/// A pipe's segments stay in memory until a worker has sealed them.
const MOST_PIPED_SEGMENT_BYTES: u64 = 64 << 20;
const MOST_PIPED_BYTES: usize = 256 << 20;
/// A pipe's size is unknown, so its segments are those of a table this many times what it has given.
const PRESUMED_GROWTH: u64 = 8;

pub struct PipeReader {
    pipe: Pipe,
    /// What was read ahead.
    ahead: Vec<u8>,
    sum: XxHash3_128,
}

impl PipeReader {
    fn read_chunk(&mut self) -> Result<Vec<u8>> {
        let chunk = self.pipe.read_chunk().context("cannot read the input")?;
        self.sum.write(&chunk);
        Ok(chunk)
    }

    /// Whole chunks, until there are at least so many bytes or no more.
    fn read(&mut self, least_bytes: u64) -> Result<Vec<u8>> {
        let mut bytes = std::mem::take(&mut self.ahead);
        while (bytes.len() as u64) < least_bytes && !self.pipe.has_ended() {
            bytes.reserve(least_bytes as usize - bytes.len());
            bytes.extend(self.read_chunk()?);
        }
        Ok(bytes)
    }
}

#[derive(Clone)]
pub enum Input {
    Files(Arc<Local>),
    Pipe(Arc<Mutex<PipeReader>>),
    /// All that a pipe gave, which was under a chunk.
    Short(Vec<u8>),
}

/// Even an empty section gets a segment.
pub fn cut_into_spans(
    section: TableSection,
    seam: Seam,
    end: u64,
    step_bytes: u64,
) -> impl Iterator<Item = SegmentSpan> {
    let first = seam.skipped_bytes;
    (first..end.max(first + 1)).step_by(step_bytes as usize).map(move |start| SegmentSpan {
        lead: if start == first { seam.lead } else { b"" },
        section: section.clone(),
        range: start..end.min(start + step_bytes),
    })
}

impl Input {
    pub async fn open(path: &Path) -> Result<Self> {
        let typed = path.to_owned();
        let open = move || {
            if !names_a_pipe(&typed, Flow::In) {
                return Ok(Self::Files(Local::list(&typed)?.into()));
            }
            let pipe = Pipe::open(&typed, Flow::In)?;
            let mut reader = PipeReader { pipe, ahead: Vec::new(), sum: XxHash3_128::new() };
            reader.ahead = reader.read_chunk()?;
            anyhow::Ok(if reader.pipe.has_ended() {
                Self::Short(reader.ahead)
            } else {
                Self::Pipe(Arc::new(reader.into()))
            })
        };
        blocking(open).await.with_context(|| format!("cannot store {}", printable(path.as_os_str().as_encoded_bytes())))
    }

    pub fn files(&self) -> Option<&Arc<Local>> {
        if let Self::Files(local) = self { Some(local) } else { None }
    }

    pub fn can_be_read_again(&self) -> bool {
        !matches!(self, Self::Pipe(_))
    }

    pub fn is_dir(&self) -> bool {
        self.files().is_some_and(|local| local.is_dir())
    }

    /// For the head. A pipe gives what a shell's `>` would.
    pub fn meta(&self) -> StoredMeta {
        let of_pipe = || {
            let uid = rustix::process::geteuid().as_raw();
            let gid = rustix::process::getegid().as_raw();
            Meta { mode: 0o666 & !sys::umask(), uid, gid, mtime: Timestamp::now() }.into()
        };
        self.files().map_or_else(of_pipe, |local| local.meta_without_acl())
    }

    /// The beginning. Call it before `spans`.
    pub async fn sample(&self) -> Result<Vec<u8>> {
        let input = self.clone();
        blocking(move || match input {
            Self::Pipe(reader) => Ok(reader.lock().ahead[..SAMPLE_BYTES as usize].into()),
            Self::Short(bytes) => Ok(bytes[..bytes.len().min(SAMPLE_BYTES as usize)].into()),
            Self::Files(local) => {
                let mut sample = vec![0; local.listing.data_bytes().min(SAMPLE_BYTES) as usize];
                local.read(0, &mut sample).map(|()| sample)
            }
        })
        .await
    }

    /// The checksum of all the bytes, and of a directory's names. What is left of a pipe is used up.
    pub async fn checksum(&self) -> Result<Checksum> {
        let input = self.clone();
        blocking(move || match input {
            Self::Short(bytes) => Ok(checksum(&bytes)),
            Self::Pipe(reader) => {
                let mut reader = reader.lock();
                while !reader.read_chunk()?.is_empty() {}
                Ok(reader.sum.finish_128().to_le_bytes())
            }
            Self::Files(local) => {
                let mut sum = XxHash3_128::new();
                let mut chunk = Vec::new();
                for range in on_chunk_grid(0..local.listing.data_bytes()) {
                    chunk.resize((range.end - range.start) as usize, 0);
                    local.read(range.start, &mut chunk)?;
                    sum.write(&chunk);
                }
                for entry in local.listing.entries.iter().filter(|_| local.is_dir()) {
                    sum.write(entry.path.as_bytes());
                }
                Ok(sum.finish_128().to_le_bytes())
            }
        })
        .await
    }

    /// The segments of the data, for a table that has `table_bytes` already.
    pub fn spans(&self, seam: Seam, table_bytes: u64) -> Result<LocalBoxStream<'static, Result<SegmentSpan>>> {
        let reader = match self {
            Self::Pipe(reader) => reader.clone(),
            Self::Short(bytes) => {
                let spans = cut_into_spans(TableSection::holding(bytes.clone()), seam, bytes.len() as u64, CHUNK_BYTES);
                return Ok(stream::iter(spans.map(Ok)).boxed_local());
            }
            Self::Files(local) => {
                let data_bytes = local.listing.data_bytes();
                let step_bytes = segment_bytes(table_bytes.saturating_add(data_bytes));
                ensure!(
                    data_bytes / step_bytes < MOST_SEGMENTS,
                    "at most 64 TiB can be stored at once; put some, and append the rest"
                );
                let spans = cut_into_spans(TableSection::Files(local.clone()), seam, data_bytes, step_bytes);
                return Ok(stream::iter(spans.map(Ok)).boxed_local());
            }
        };
        let memory = Arc::new(Semaphore::new(MOST_PIPED_BYTES));
        let next = move |(count, read_bytes): (u64, u64)| {
            let reader = reader.clone();
            let memory = memory.clone();
            async move {
                ensure!(count < MOST_SEGMENTS, "at most 16 TiB can be stored from one pipe; append the rest");
                let wanted = segment_bytes(table_bytes.saturating_add(read_bytes * PRESUMED_GROWTH))
                    .min(MOST_PIPED_SEGMENT_BYTES);
                let room = Some(memory.acquire_many_owned(wanted as u32).await?);
                let bytes = blocking(move || reader.lock().read(wanted)).await?;
                if bytes.is_empty() {
                    return Ok(None);
                }
                let Seam { lead, skipped_bytes } = if count == 0 { seam } else { Seam::default() };
                let range = skipped_bytes..bytes.len() as u64;
                let later = (count + 1, read_bytes + range.end);
                Ok(Some((
                    SegmentSpan { lead, range, section: TableSection::Held(HeldBytes { bytes, room }.into()) },
                    later,
                )))
            }
        };
        Ok(stream::try_unfold((0, 0), next).boxed_local())
    }
}
