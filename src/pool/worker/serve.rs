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
use super::spool::Spool;
use super::{Shelf, Worker};
use crate::io::file::{FileSlice, read_at, read_direct};
use crate::io::{BUFFER_BYTES, Buffer, PAGE_BYTES};
use crate::link::{HEARTBEAT, Meter, Parked};
use crate::pool::catalogue::{Lease, requests::RenewLease};
use crate::pool::channel::Channel;
use crate::pool::net::{Envelope, IDLE_LIFE, Piece, Task, Utterance, block_bytes};
use crate::pool::records::{Contents, CopyName, Id, SegmentId};
use crate::pool::requests::Condition;
use crate::pool::world::RENEW_EVERY;
use crate::pool::{Access, Net, World};
use crate::store::cache;
use crate::wire::encode;

struct Server {
    channel: Channel,
    meter: Arc<Meter>,
    net: Net,
    keeper: Arc<Worker<Disk>>,
}

pub(super) async fn serve(link: Parked, access: Access, keeper: Arc<Worker<Disk>>) -> io::Result<Infallible> {
    let meter = Arc::<Meter>::default();
    let channel = Channel::new(link, meter.clone(), 2 * IDLE_LIFE)?;
    let server = Server { channel, meter, net: access.net(), keeper };
    let Server { channel, net, keeper, .. } = &server;
    loop {
        match channel.receive().await? {
            Envelope::Catalogue(request) if access.is_embedded() => {
                server.answer(async |_| net.call_catalogue(request).await).await?
            }
            Envelope::Catalogue(_) => server.refuse(anyhow!("it runs with POOL set to etcd; restart it")).await?,
            Envelope::Worker(id, _) if id != keeper.id => server.refuse(anyhow!("another disk is there now")).await?,
            Envelope::Worker(_, Task::Order(order)) => {
                server
                    .answer(async |on_progress| {
                        keeper
                            .answer(net, &order, &|update| {
                                update.open::<crate::pool::requests::Check>().into_iter().for_each(on_progress)
                            })
                            .await
                    })
                    .await?
            }
            Envelope::Worker(_, Task::Read { copy, bytes_per_second }) => server.read(copy, bytes_per_second).await?,
            Envelope::Worker(_, Task::Store { intent, segment, lease }) => server.store(intent, segment, lease).await?,
        }
    }
}

/// Whole pages are read past the page cache, which may be a database's.
async fn read_block(file: &Arc<File>, direct: Option<&Arc<File>>, offset: u64, length: usize) -> io::Result<Buffer> {
    let (mut block, mut filled) = (Buffer::take(), 0);
    if let Some(direct) = direct.filter(|_| length >= PAGE_BYTES && offset.is_multiple_of(PAGE_BYTES as u64)) {
        let pages = length - length % PAGE_BYTES;
        let outcome;
        (block, outcome) = read_direct(block, FileSlice { file: direct.clone(), offset, range: 0..pages }).await;
        filled = outcome.map_or(0, |()| pages);
    }
    if filled == length {
        return Ok(block);
    }
    let rest = FileSlice { file: file.clone(), offset: offset + filled as u64, range: filled..length };
    let (block, outcomes) = read_at(block, vec![rest]).await;
    outcomes.into_iter().collect::<io::Result<()>>().map(|()| block)
}

impl Server {
    async fn say(&self, answer: &Utterance) -> io::Result<()> {
        self.channel.send(answer).await
    }

    async fn refuse(&self, error: anyhow::Error) -> io::Result<()> {
        self.say(&Utterance::Failed(format!("{error:#}"))).await
    }

    /// Gives signs of life until there is a result.
    async fn answer<T: Serialize>(&self, work: impl AsyncFnOnce(&dyn Fn(u64)) -> Result<T>) -> io::Result<()> {
        let done = Cell::new(0u64);
        let on_progress = |bytes| done.update(|done| done.saturating_add(bytes));
        let mut work = std::pin::pin!(work(&on_progress));
        let outcome = loop {
            match timeout(HEARTBEAT, &mut work).await {
                Ok(outcome) => break outcome,
                Err(_) => self.say(&Utterance::Working(done.take())).await?,
            }
        };
        if done.get() > 0 {
            self.say(&Utterance::Working(done.get())).await?;
        }
        let bytes = match outcome {
            Ok(result) => encode(&result),
            Err(error) => return self.refuse(error).await,
        };
        let mut pieces = bytes.chunks(BUFFER_BYTES);
        let last = pieces.next_back().unwrap_or_default();
        for piece in pieces {
            self.say(&Utterance::More(piece.into())).await?;
        }
        self.say(&Utterance::Last(last.into())).await
    }

    async fn report_damage(&self, copy: CopyName) {
        // If the catalogue is out of reach, the next read or the scrub finds it again.
        let _ = self.keeper.testify(&self.net, &[(copy, Condition::Damaged)]).await;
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
            self.say(&Utterance::Last(Vec::new())).await?;
            self.meter.set_limit(bytes_per_second);
            for offset in (0..size).step_by(step as usize) {
                let length = step.min(size - offset) as usize;
                let block = read_block(&file, direct.as_ref(), offset, length).await?;
                sum.write(&block[..length]);
                self.channel.send_block(&[], &Arc::new(block), length).await?;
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
            !matches!(self.keeper.shelf.examine(copy, true, &drop).await, Ok(Condition::Damaged))
        };
        if !is_sound {
            self.report_damage(copy).await;
        }
        sent
    }

    /// After a failure of the disk the rest is still taken, so that the caller gets to hear the cause.
    async fn receive_segment(&self, spool: &mut Result<Spool>, on_progress: &dyn Fn(u64)) -> io::Result<Contents> {
        loop {
            let mut left = match self.channel.receive().await? {
                Piece::Bytes(count) => count as usize,
                Piece::Pause => continue,
                Piece::End(contents) => return Ok(contents),
            };
            while let length @ 1.. = left.min(BUFFER_BYTES) {
                let block = self.channel.receive_block(length, on_progress).await?;
                if let Ok(open) = spool
                    && let Err(error) = open.push(block, length).await
                {
                    *spool = Err(error);
                }
                left -= length;
            }
        }
    }

    async fn renew_while_bytes_arrive(&self, lease: Lease) -> Infallible {
        loop {
            let received_before = self.channel.received_bytes();
            tokio::time::sleep(2 * RENEW_EVERY).await;
            if self.channel.received_bytes() > received_before {
                // The caller finds out for itself if its lease has run out.
                let _ = self.net.catalogue(&RenewLease(lease)).await;
            }
        }
    }

    async fn store(&self, intent: Id, segment: SegmentId, lease: Lease) -> io::Result<()> {
        let Self { net, keeper, .. } = self;
        let mut spool = keeper.shelf.spool().await;
        self.say(&Utterance::Last(Vec::new())).await?;
        let mut has_all_arrived = false;
        self.answer(async |on_progress| {
            let stated = tokio::select! {
                stated = self.receive_segment(&mut spool, on_progress) => stated?,
                never = self.renew_while_bytes_arrive(lease) => match never {},
            };
            has_all_arrived = true;
            let (staged, contents) = spool?.finish(stated.raw_bytes).await?;
            ensure!(contents == stated, "the segment did not arrive as it was sent");
            keeper.shelf.sync([&staged].into_iter()).await.context("cannot write in POOL_DIR")?;
            keeper.admit(net, intent, vec![(staged, CopyName { segment, intent, contents })], &[], None).await
        })
        .await?;
        // Otherwise the channel is somewhere in the middle of a piece.
        if has_all_arrived { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
    }
}
