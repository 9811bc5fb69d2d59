//! Takes a segment's bytes onto the disk, from a client or from other workers. No codec runs.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use futures_util::StreamExt;
use twox_hash::XxHash3_128;

use super::Shelf;
use super::disk::Disk;
use crate::io::file::{FileSlice, write_at};
use crate::io::{BUFFER_BYTES, Buffer, PAGE_BYTES};
use crate::pool::Net;
use crate::pool::net::block_bytes;
use crate::pool::records::{Contents, CopyName};
use crate::pool::requests::{Contact, Wanted};

use crate::store::{Staged, cache};

/// Enough to cover the round trip and the disk's latency.
const FETCHES_AT_ONCE: usize = 3;

pub(super) struct Spool {
    disk: Disk,
    staged: Staged,
    /// The same file, past the page cache.
    direct: Option<Arc<File>>,
    buffer: Option<Buffer>,
    filled: usize,
    written: u64,
    sum: XxHash3_128,
}

impl Spool {
    pub fn new(disk: Disk, staged: Staged) -> Self {
        let direct = cache::reopen_direct_for_writing(&staged.file).map(Arc::new);
        Self { disk, staged, direct, buffer: None, filled: 0, written: 0, sum: XxHash3_128::new() }
    }

    async fn flush(&mut self) -> Result<()> {
        let Some(mut buffer) = self.buffer.take() else { return Ok(()) };
        ensure!(self.disk.free_bytes() >= self.filled as u64, "its POOL_DIR is full");
        let padded = self.filled.next_multiple_of(PAGE_BYTES);
        buffer[self.filled..padded].fill(0);
        loop {
            let mut outcomes;
            let file = self.direct.as_ref().unwrap_or(&self.staged.file).clone();
            (buffer, outcomes) =
                write_at(buffer, vec![FileSlice { file, offset: self.written, range: 0..padded }]).await;
            match outcomes.pop() {
                Some(Err(error))
                    if error.kind() == std::io::ErrorKind::InvalidInput && self.direct.take().is_some() => {}
                Some(Err(error)) => return Err(anyhow!("cannot write in POOL_DIR: {error}")),
                _ => break,
            }
        }
        self.written += std::mem::take(&mut self.filled) as u64;
        Ok(())
    }

    /// Takes the first `length` bytes of `block`.
    pub async fn push(&mut self, block: Buffer, length: usize) -> Result<()> {
        self.sum.write(&block[..length]);
        if self.buffer.is_none() {
            (self.buffer, self.filled) = (Some(block), length);
            return if length == BUFFER_BYTES { self.flush().await } else { Ok(()) };
        }
        let mut bytes = &block[..length];
        while let Some(some) =
            bytes.split_off(..bytes.len().min(BUFFER_BYTES - self.filled)).filter(|some| !some.is_empty())
        {
            self.buffer.get_or_insert_with(Buffer::take)[self.filled..][..some.len()].copy_from_slice(some);
            self.filled += some.len();
            if self.filled == BUFFER_BYTES {
                self.flush().await?;
            }
        }
        Ok(())
    }

    /// The result is not synced yet.
    pub async fn finish(mut self, raw_bytes: u64) -> Result<(Staged, Contents)> {
        self.flush().await?;
        let Self { staged, written, sum, .. } = self;
        let contents = Contents { raw_bytes, stored_bytes: written, hash: sum.finish_128().to_le_bytes() };
        crate::io::blocking(move || Ok(staged.file.set_len(written).map(|()| (staged, contents))?)).await
    }
}

/// The outer error is this worker's, and the inner one the source's.
async fn fetch(
    net: &Net,
    (source, copy): &(Contact, CopyName),
    limit: Option<u64>,
    spool: &mut Spool,
    on_progress: &dyn Fn(u64),
) -> Result<Result<()>> {
    let (mut left, mut sum) = (copy.contents.stored_bytes, XxHash3_128::new());
    let channel = match net.read(source, *copy, limit).await {
        Ok(channel) => channel,
        Err(error) => return Ok(Err(error)),
    };
    while left > 0 {
        let length = left.min(block_bytes(limit)) as usize;
        let block = match channel.receive_block(length, on_progress).await {
            Ok(block) => block,
            Err(error) => return Ok(Err(anyhow!("{source}: {error}"))),
        };
        sum.write(&block[..length]);
        spool.push(block, length).await?;
        left -= length as u64;
    }
    net.keep(&source.address, channel);
    Ok(if sum.finish_128().to_le_bytes() == copy.contents.hash {
        Ok(())
    } else {
        Err(anyhow!("{source}: its copy is damaged"))
    })
}

async fn assemble(
    disk: &Disk,
    net: &Net,
    wanted: &Wanted,
    limit: Option<u64>,
    on_progress: &dyn Fn(u64),
) -> Result<(Staged, Contents)> {
    let (mut inputs, mut fault): (Vec<_>, _) =
        (wanted.inputs.iter().map(|sources| net.by_promise(sources)).collect(), anyhow!("no worker has a copy"));
    'again: loop {
        let (mut spool, mut raw_bytes) = (disk.spool().await?, 0u64);
        for sources in &mut inputs {
            let Some(source) = sources.first() else { return Err(fault) };
            raw_bytes = raw_bytes.saturating_add(source.1.contents.raw_bytes);
            if let Err(error) = fetch(net, source, limit, &mut spool, on_progress).await? {
                (fault, _) = (error, sources.remove(0));
                continue 'again;
            }
        }
        return spool.finish(raw_bytes).await;
    }
}

pub(super) async fn gather(
    disk: &Disk,
    net: &Net,
    wanted: &[Wanted],
    limit: Option<u64>,
    on_progress: &dyn Fn(u64),
) -> Vec<Result<(Staged, Contents)>> {
    let assemblies = futures_util::stream::iter(wanted).map(|wanted| assemble(disk, net, wanted, limit, on_progress));
    let gathered: Vec<_> = assemblies.buffered(if limit.is_some() { 1 } else { FETCHES_AT_ONCE }).collect().await;
    match disk.sync(gathered.iter().flatten().map(|(staged, _)| staged)).await {
        Ok(()) => gathered,
        Err(error) => wanted.iter().map(|_| Err(anyhow!("{error:#}"))).collect(),
    }
}
