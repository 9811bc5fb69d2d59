//! Answers the calls on one connection, on a receiver thread.

use std::cell::Cell;
use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use tokio::time::timeout;

use super::disk::Disk;
use super::{Keeper, Shelf};
use crate::io::file::{Segment, read_at, read_direct};
use crate::io::{BUFFER_BYTES, Buffer, PAGE_BYTES};
use crate::link::{HEARTBEAT, Link, Meter, Parked};
use crate::pool::net::{Answer, Call, IDLE_LIFE, SEND_PATIENCE, Task, block_bytes};
use crate::pool::records::{Contents, CopyName, Id, SegmentId};
use crate::pool::{Access, Net, World};
use crate::store::cache;
use crate::wire::{MAX_MESSAGE_BYTES, encode};

struct Server {
    link: Link,
    meter: Arc<Meter>,
    net: Net,
    keeper: Arc<Keeper<Disk>>,
}

pub(super) async fn serve(link: Parked, access: Access, keeper: Arc<Keeper<Disk>>) -> io::Result<Infallible> {
    let meter = Arc::<Meter>::default();
    let server =
        Server { link: link.resume(meter.clone())?.with_patience(2 * IDLE_LIFE), meter, net: access.net(), keeper };
    let Server { link, net, keeper, .. } = &server;
    loop {
        match link.recv_message(MAX_MESSAGE_BYTES).await? {
            Call::Catalogue(request) if access.is_embedded() => {
                server.answer(async |_| net.catalogue(request).await).await?
            }
            Call::Catalogue(_) => server.refuse(anyhow!("it runs with POOL set to etcd; restart it")).await?,
            Call::Worker(id, _) if id != keeper.id => server.refuse(anyhow!("another disk is there now")).await?,
            Call::Worker(_, Task::Order(order)) => {
                server.answer(async |on_progress| keeper.obey(net, order, on_progress).await).await?
            }
            Call::Worker(_, Task::Read { copy, bytes_per_second }) => server.read(copy, bytes_per_second).await?,
            Call::Worker(_, Task::Store { intent, segment }) => server.store(intent, segment).await?,
        }
    }
}

/// Whole pages are read past the page cache, which may be a database's.
async fn read_block(file: &Arc<File>, direct: Option<&Arc<File>>, offset: u64, length: usize) -> io::Result<Buffer> {
    let (mut block, mut filled) = (Buffer::take(), 0);
    if let Some(direct) = direct.filter(|_| length >= PAGE_BYTES && offset.is_multiple_of(PAGE_BYTES as u64)) {
        let pages = length - length % PAGE_BYTES;
        let outcome;
        (block, outcome) = read_direct(block, Segment { file: direct.clone(), offset, range: 0..pages }).await;
        filled = outcome.map_or(0, |()| pages);
    }
    if filled == length {
        return Ok(block);
    }
    let rest = Segment { file: file.clone(), offset: offset + filled as u64, range: filled..length };
    let (block, outcomes) = read_at(block, vec![rest]).await;
    outcomes.into_iter().collect::<io::Result<()>>().map(|()| block)
}

impl Server {
    async fn say(&self, answer: &Answer) -> io::Result<()> {
        timeout(SEND_PATIENCE, self.link.send_message(answer)).await?
    }

    async fn refuse(&self, error: anyhow::Error) -> io::Result<()> {
        self.say(&Answer::Failed(format!("{error:#}"))).await
    }

    /// Gives signs of life until there is a result.
    async fn answer<T: Serialize>(&self, work: impl AsyncFnOnce(&dyn Fn(u64)) -> Result<T>) -> io::Result<()> {
        let done = Cell::new(0u64);
        let on_progress = |bytes| done.update(|done| done.saturating_add(bytes));
        let mut work = std::pin::pin!(work(&on_progress));
        let outcome = loop {
            match timeout(HEARTBEAT, &mut work).await {
                Ok(outcome) => break outcome,
                Err(_) => self.say(&Answer::Working(done.take())).await?,
            }
        };
        if done.get() > 0 {
            self.say(&Answer::Working(done.get())).await?;
        }
        let bytes = match outcome {
            Ok(result) => encode(&result),
            Err(error) => return self.refuse(error).await,
        };
        let mut pieces = bytes.chunks(BUFFER_BYTES);
        let last = pieces.next_back().unwrap_or_default();
        for piece in pieces {
            self.say(&Answer::More(piece.into())).await?;
        }
        self.say(&Answer::Last(last.into())).await
    }

    async fn report_damage(&self, copy: CopyName) {
        // If the catalogue is out of reach, the next read or the scrub finds it again.
        let _ = self.keeper.testify(&self.net, &[(copy, false)]).await;
    }

    async fn read(&self, copy: CopyName, bytes_per_second: Option<u64>) -> io::Result<()> {
        let file = match self.keeper.shelf.open_copy(copy).await {
            Ok(Some(file)) => Arc::new(file),
            Ok(None) => {
                self.report_damage(copy).await;
                return self.refuse(anyhow!("its copy is gone")).await;
            }
            Err(error) => return self.refuse(error).await,
        };
        let (size, step, mut sum) =
            (copy.contents.stored_bytes, block_bytes(bytes_per_second), twox_hash::XxHash3_128::new());
        let direct = cache::reopen_direct(&file).map(Arc::new);
        let sending = async {
            self.say(&Answer::Last(Vec::new())).await?;
            self.meter.set_limit(bytes_per_second);
            for offset in (0..size).step_by(step as usize) {
                let length = step.min(size - offset) as usize;
                let block = read_block(&file, direct.as_ref(), offset, length).await?;
                sum.write(&block[..length]);
                timeout(SEND_PATIENCE, self.link.send_frame(&[], &Arc::new(block), length)).await??;
            }
            Ok(())
        };
        let sent = sending.await;
        self.meter.set_limit(None);

        cache::evict(&file, &(0..size));
        // A reader that meets a bad frame hangs up.
        let is_sound = if sent.is_ok() {
            sum.finish_128().to_le_bytes() == copy.contents.hash
        } else {
            self.keeper.shelf.is_sound(copy, true).await.unwrap_or(true)
        };
        if !is_sound {
            self.report_damage(copy).await;
        }
        sent
    }

    async fn store(&self, intent: Id, segment: SegmentId) -> io::Result<()> {
        let Self { link, net, keeper, .. } = self;
        // After a failure the rest is still taken, so that the caller gets to hear the cause.
        let mut spool = keeper.shelf.spool().await;
        self.say(&Answer::Last(Vec::new())).await?;
        while let mut left @ 1.. = link.recv_message::<u32>(8).await? as usize {
            while let length @ 1.. = left.min(BUFFER_BYTES) {
                let block = link.recv_payload(length).await?;
                if let Ok(open) = &mut spool
                    && let Err(error) = open.push(block, length).await
                {
                    spool = Err(error);
                }
                left -= length;
            }
        }
        let stated: Contents = link.recv_message(64).await?;
        self.answer(async |_| {
            let (staged, contents) = spool?.finish(stated.raw_bytes).await?;
            ensure!(contents == stated, "the segment did not arrive as it was sent");
            keeper.shelf.sync([&staged].into_iter()).await.context("cannot write in POOL_DIR")?;
            keeper.admit(net, intent, vec![(staged, CopyName { segment, intent, contents })], &[]).await
        })
        .await
    }
}
