//! Answers the pool's connections, on the daemon's main thread: requests, puts, and copies to send.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};

use super::disk::Disk;
use super::intake::Intake;
use super::shelf::Shelf;
use super::state::Worker;
use super::supply::Supply;
use super::traffic::{Traffic, TransferKind};
use crate::codec::{Codec, Method};
use crate::config::BandwidthLimit;
use crate::config::Config;
use crate::engine::blocks::{BlockTicket, Blocks, Feed, MOST_OUTSTANDING_BLOCKS};
use crate::engine::sink::Sink;
use crate::engine::source::Source;
use crate::engine::{End, Pipeline, Placement, Switchboard, one_shot_config};
use crate::io::blocking;
use crate::link::{Caller, next_call, respond};
use crate::pool::catalogue::requests::RenewLease;
use crate::pool::net::{CallPool, IDLE_LIFE, Net, stuck};
use crate::pool::records::{CopyName, Id};
use crate::pool::requests::{CheckDepth, Condition};
use crate::pool::transfer::messages::{
    AdmitSegments, CopyForm, CopySent, DiscardSegments, Extract, ReadyToStore, SealSegment, SendCopies, SendFault,
    StoreSegments, WantedCopy, sequence_name,
};
use crate::pool::transfer::{TRANSFER_SILENCE_LIMIT, until_stuck};
use crate::pool::world::{RENEW_EVERY, World};
use crate::wire::control::Block;
use crate::wire::printable;
use crate::wire::request::{Answer, Call, Responder, route};

/// With two, one copy's read overlaps the other's.
const COPIES_READ_AT_ONCE: usize = 2;
/// An index is one short read, so many overlap.
const INDEXES_READ_AT_ONCE: usize = 16;
/// For the small frames that a get joins. All others travel as they are stored.
const JOINED_FRAMES_METHOD: Method = Method { codec: Codec::Zstd, level: 1 };

/// What the daemon lends the pool for one connection.
pub struct Reception<'a> {
    pub switchboard: &'a Switchboard,
    /// The caller's address, for the status.
    pub peer: String,
    /// The node's `BANDWIDTH_LIMIT`, which holds for its moves to each other worker.
    pub bandwidth_limit: Option<u64>,
}

pub(super) struct PoolServer {
    pub net: Net,
    pub worker: Arc<Worker<Disk>>,
    pub placement: Placement,
    /// The pipeline's threads start when the first copy is sent.
    pub pipeline: OnceCell<Pipeline>,
    pub traffic: Traffic,
}

impl PoolServer {
    pub async fn serve(&self, caller: &mut Caller, hello: &Call, reception: Reception<'_>) -> Result<()> {
        if let Some((hello, responder)) = hello.open::<CallPool>()? {
            self.answer_requests(caller, hello, responder).await
        } else if let Some((hello, responder)) = hello.open::<StoreSegments>()? {
            self.store_segments(caller, hello, responder, reception.switchboard).await
        } else if let Some((hello, responder)) = hello.open::<SendCopies>()? {
            self.send_copies(caller, hello, responder, reception).await
        } else {
            Err(hello.unknown().into())
        }
    }

    fn check_identity(&self, wanted: Id) -> Result<()> {
        ensure!(wanted == self.worker.id, "another disk is there now");
        Ok(())
    }

    async fn answer_requests(
        &self,
        caller: &mut Caller,
        hello: CallPool,
        responder: Responder<CallPool>,
    ) -> Result<()> {
        match hello {
            CallPool::Worker(id) => self.check_identity(id)?,
            CallPool::Catalogue => ensure!(self.net.access.is_embedded(), "it runs with POOL set to etcd; restart it"),
        }
        let link = caller.accept(responder, &()).await?.with_patience(2 * IDLE_LIFE);
        loop {
            let call = next_call(&link).await?;
            let (sender, mut updates) = mpsc::unbounded_channel();
            let work = async {
                match hello {
                    CallPool::Worker(_) => {
                        self.worker.answer(&self.net, &call, &|update| _ = sender.send(update)).await
                    }
                    CallPool::Catalogue => self.net.call_catalogue(call).await,
                }
            };
            respond(&link, work, stream::poll_fn(|context| updates.poll_recv(context))).await?;
        }
    }

    async fn store_segments(
        &self,
        caller: &mut Caller,
        hello: StoreSegments,
        responder: Responder<StoreSegments>,
        switchboard: &Switchboard,
    ) -> Result<()> {
        self.check_identity(hello.worker)?;
        let intake = Arc::new(self.worker.shelf.open_intake(hello.resume_key).await?);
        let target = Arc::new(Blocks::new(intake.clone()));
        let (sink, driver) = Sink::new(target, MOST_OUTSTANDING_BLOCKS, self.worker.shelf.receivers());
        let _listed = switchboard.list(hello.session, End::Sink(sink.clone()));
        let control = caller.accept(responder, &ReadyToStore { has_earlier_frames: intake.dir.is_resumed }).await?;

        let renewed_at = Cell::new(Instant::now());
        let renew_lease = async |_| {
            if renewed_at.get().elapsed() >= 2 * RENEW_EVERY {
                renewed_at.set(Instant::now());
                // The caller finds out for itself if its lease has run out.
                let _ = self.net.catalogue(&RenewLease(hello.lease)).await;
            }
        };
        let unanswered_count = Cell::new(0);
        let has_just_answered = Cell::new(false);
        // A seal or an admission waits for the disk too.
        let is_waiting = || !has_just_answered.take() && (!sink.is_idle() || unanswered_count.get() > 0);
        let stop = async {
            until_stuck(&sink, is_waiting, renew_lease).await;
            tracing::warn!("pool: ending a put here, because {}", stuck());
        };
        let is_over = Cell::new(false);
        let answer = async |call| {
            unanswered_count.update(|count| count + 1);
            let answer = self.answer_put(&intake, &call, &is_over).await;
            unanswered_count.update(|count| count - 1);
            has_just_answered.set(true);
            answer
        };
        let ended = driver.run(control.with_patience(TRANSFER_SILENCE_LIMIT), stop, answer, |()| {}).await;
        // Only a put that broke off leaves its frames for another run.
        if is_over.get() || ended.halt.is_some() {
            blocking(move || intake.dir.discard()).await;
        }
        Ok(())
    }

    async fn answer_put(&self, intake: &Arc<Intake>, call: &Call, is_over: &Cell<bool>) -> Result<Answer> {
        route!(call, {
            SealSegment { index, data_hash, tallies } => {
                let intake = intake.clone();
                blocking(move || intake.seal(index, data_hash, &tallies)).await?
            },
            AdmitSegments { intent, copies } => {
                ensure!(copies.iter().all(|copy| copy.intent == intent), "a copy is of another write");
                let staged = copies.into_iter().map(|copy| Ok((intake.take_sealed(&copy)?, copy))).collect::<Result<_>>()?;
                self.worker.admit(&self.net, intent, staged, &[], None).await?;
                is_over.set(true);
            },
            DiscardSegments => is_over.set(true),
        })
    }

    fn pipeline_for(&self, hello: &SendCopies, node_limit: Option<u64>) -> Result<Pipeline> {
        let mut pipeline = match self.pipeline.get() {
            Some(pipeline) => pipeline.clone(),
            None => {
                // These compressors mostly read and hash, so half as many as there are cores will do.
                let defaults = one_shot_config();
                let config = Config { compression_threads: (defaults.compression_threads / 2).max(2), ..defaults };
                let started = Pipeline::new(&config, &self.placement, None)?;
                self.pipeline.get_or_init(|| started).clone()
            }
        };
        pipeline.method = Some(if hello.form == CopyForm::Data { JOINED_FRAMES_METHOD } else { Method::STORED });
        // Columns are new text, and may be much of it, so the link decides how to compress them.
        pipeline
            .method
            .take_if(|_| hello.copies.iter().any(|wanted| matches!(wanted.extract, Some(Extract::Columns { .. }))));
        let move_limit = node_limit.filter(|_| hello.mover.is_some());
        pipeline.bandwidth_limit = BandwidthLimit::fixed(hello.bytes_per_second.into_iter().chain(move_limit).min());
        Ok(pipeline)
    }

    async fn send_copies(
        &self,
        caller: &mut Caller,
        hello: SendCopies,
        responder: Responder<SendCopies>,
        reception: Reception<'_>,
    ) -> Result<()> {
        self.check_identity(hello.worker)?;
        let totals = match &hello.mover {
            Some(name) => self.traffic.totals_for(TransferKind::Move, printable(name)),
            None => self.traffic.totals_for(TransferKind::Get, reception.peer),
        };
        let (source, driver) = Source::with_pipeline(self.pipeline_for(&hello, reception.bandwidth_limit)?, totals);
        let _listed = reception.switchboard.list(hello.session, End::Source(source.clone()));
        let control = caller.accept(responder, &()).await?.with_patience(TRANSFER_SILENCE_LIMIT);

        let feed = Feed::new(source, hello.window);
        let readers = Semaphore::new(INDEXES_READ_AT_ONCE);
        let send = async |wanted: &WantedCopy| {
            let outcome = self.send_copy(&feed, &readers, wanted, hello.form).await;
            feed.source.tell(&CopySent { sequence: wanted.sequence, outcome });
        };
        let sending = async {
            stream::iter(&hello.copies).for_each_concurrent(MOST_OUTSTANDING_BLOCKS, send).await;
            // The caller hangs up when it has heard of every copy.
            std::future::pending().await
        };
        let log = Arc::default();
        tokio::select! {
            biased;
            _ = driver.run(control, "", &log, |_, finished| feed.note_finished(finished)) => Ok(()),
            never = sending => never,
        }
    }

    /// Returns once the sink has written all that it wants of the copy, with the size of that, or cannot get it.
    async fn send_copy(
        &self,
        feed: &Feed,
        readers: &Semaphore,
        wanted: &WantedCopy,
        form: CopyForm,
    ) -> Result<u64, SendFault> {
        let sending = async {
            let is_index = matches!(wanted.extract, Some(Extract::Tallies));
            let share = if is_index { 1 } else { INDEXES_READ_AT_ONCE / COPIES_READ_AT_ONCE };
            let turn = readers.acquire_many(share as u32).await?;
            let tickets = self.offer_blocks(feed, wanted, form).await;
            drop(turn);
            let (tickets, sent_bytes) = tickets?;
            for ticket in tickets {
                ticket.written().await?;
            }
            anyhow::Ok(sent_bytes)
        };
        match sending.await {
            Ok(sent_bytes) => Ok(sent_bytes),
            Err(error) => Err(self.diagnose(wanted.copy, error).await),
        }
    }

    async fn offer_blocks(&self, feed: &Feed, wanted: &WantedCopy, form: CopyForm) -> Result<(Vec<BlockTicket>, u64)> {
        let Some(file) = self.worker.shelf.open_copy(wanted.copy).await? else { bail!("its copy is gone") };
        let sequence = sequence_name(wanted.sequence);
        let mut supply = Supply::new(file, wanted.copy.contents, form, wanted.extract.clone());
        let mut tickets = Vec::new();
        let mut offset = 0;
        loop {
            let blocks;
            (blocks, supply) = blocking(move || (supply.next_blocks(), supply)).await;
            let blocks = blocks?;
            let is_last = blocks.is_empty() || wanted.extract.is_some();
            for supplied in blocks {
                let block = Block { offset, bytes: supplied.bytes, compare: wanted.compare };
                offset = block.range().end;
                tickets.push(feed.offer(&sequence, block, supplied.origin).await);
            }
            if is_last {
                return Ok((tickets, offset));
            }
        }
    }

    /// Rereads a copy that could not be sent, and has it replaced if it is damaged.
    async fn diagnose(&self, copy: CopyName, error: anyhow::Error) -> SendFault {
        match self.worker.shelf.examine(copy, CheckDepth::Reread, &drop).await {
            Ok(Condition::Miscoded) => return SendFault::Miscoded,
            // If the catalogue is out of reach, the next read or the scrub finds the damage again.
            Ok(Condition::Damaged) => _ = self.worker.report_conditions(&self.net, &[(copy, Condition::Damaged)]).await,
            Ok(Condition::Sound) | Err(_) => {}
        }
        SendFault::Other(format!("{error:#}"))
    }
}
