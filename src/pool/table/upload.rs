//! Stores one part: sends each segment to its holders, then has the holders name their copies.
//!
//! A segment is first *sealed* on its workers, which means synced in their staging areas. When all are sealed, the
//! workers *admit* them, which gives the files their names. A segment that is then short of holders gets stand-ins,
//! and the round repeats. `Holders` remembers which workers have failed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::{join_all, try_join};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

use super::blocks::{SegmentSpan, TableBlock};
use super::holders::Holders;
use crate::engine::blocks::BlockTicket;
use crate::io::blocking;
use crate::pool::commit::Upload;
use crate::pool::format::Checksum;
use crate::pool::format::segment::{MOST_INDEX_ENTRIES, RowTally};
use crate::pool::frames::DataHash;
use crate::pool::records::{Contents, CopyName, Holder, Id, Segment, SegmentId, WorkerCopy};
use crate::pool::requests::{CheckDepth, Condition, Contact, Fetch, Wanted};
use crate::pool::transfer::HolderSession;
use crate::pool::transfer::messages::{AdmitSegments, COPIES_AT_ONCE, SealSegment, sequence_name};
use crate::pool::world::World;
use crate::wire::control::Block;

/// Most of these only wait for a round trip or a sync.
const SEGMENTS_AT_ONCE: usize = 64;
/// Each block may hold a compressed frame until its slowest holder has it, so this bounds a put's memory.
const MOST_UNWRITTEN_BLOCKS: usize = 256;
/// A worker writes different segments at the same time, and each one block by block.
const READERS_PER_WORKER: usize = 2;
const FETCHES_AT_ONCE: usize = 8;

/// A put failed because its own files could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SourceFault(pub String);

/// A segment that a worker has synced, and that has no name there yet.
struct SealedOn {
    session: Rc<HolderSession>,
    contents: Contents,
}

/// Where one segment is. A worker that has sealed the segment becomes a holder by admitting it, or is dropped.
struct SegmentWhereabouts {
    index: usize,
    sealed: Vec<SealedOn>,
    /// What `holders` have.
    contents: Contents,
    holders: Vec<Contact>,
}

/// A block that was offered to each of its holders.
struct OfferedBlock<'a> {
    block: Arc<TableBlock>,
    tickets: Vec<BlockTicket>,
    _place: SemaphorePermit<'a>,
}

/// What one worker is asked in a round of admissions.
struct Admission {
    worker: Contact,
    session: Option<Rc<HolderSession>>,
    new_copies: Vec<CopyName>,
    /// Copies that the worker got in an earlier round, and may have lost since.
    old_copies: Vec<CopyName>,
}

pub struct Uploader<'a> {
    intent: Id,
    /// By index. A pipe's bytes are let go once a worker has sealed them.
    spans: RefCell<Vec<Option<SegmentSpan>>>,
    holders: &'a Holders<'a>,
    unwritten_blocks: Semaphore,
    /// Only so many segments are read at a time, which keeps the reads mostly sequential and every worker busy.
    readers: Semaphore,
    /// Copies that a worker which failed may have made.
    abandoned_copies: RefCell<Vec<WorkerCopy>>,
}

impl<'a> Uploader<'a> {
    pub fn new(intent: Id, holders: &'a Holders<'a>) -> Self {
        let readers = Semaphore::new(
            (READERS_PER_WORKER * holders.placer.borrow().usable_workers()).clamp(1, SEGMENTS_AT_ONCE / 2),
        );
        Self {
            intent,
            spans: RefCell::default(),
            holders,
            unwritten_blocks: Semaphore::new(MOST_UNWRITTEN_BLOCKS),
            readers,
            abandoned_copies: RefCell::default(),
        }
    }

    /// Returns once every segment is durable, under its name, on as many workers as should hold it.
    pub async fn upload(self, spans: impl Stream<Item = Result<SegmentSpan>>) -> Result<Upload> {
        let send = |(index, span): (usize, Result<SegmentSpan>)| {
            self.spans.borrow_mut().push(span.as_ref().ok().cloned());
            let uploader = &self;
            async move {
                span.map_err(|error| SourceFault(format!("{error:#}")))?;
                let sealed = uploader.send_segment(index).await?;
                uploader.spans.borrow_mut()[index].take_if(|span| span.is_from_pipe());
                anyhow::Ok(SegmentWhereabouts { index, sealed, contents: Contents::default(), holders: Vec::new() })
            }
        };
        let sending = spans.enumerate().map(send).buffer_unordered(SEGMENTS_AT_ONCE);
        let mut segments: Vec<_> = sending.try_collect().await?;
        segments.sort_by_key(|segment| segment.index);
        loop {
            self.admit(&mut segments).await;
            let short: Vec<_> =
                segments.iter_mut().filter(|segment| segment.holders.len() < self.holders.wanted_count).collect();
            if short.is_empty() {
                break;
            }
            stream::iter(short)
                .map(Ok)
                .try_for_each_concurrent(FETCHES_AT_ONCE, |segment| self.make_up_for_losses(segment))
                .await?;
        }
        let record = |segment: &SegmentWhereabouts| Segment {
            contents: segment.contents,
            holders: segment.holders.iter().map(|holder| Holder::new(holder.id, self.intent)).collect(),
        };
        // A stand-in whose first fetch failed through another's fault may have got the same copy later.
        let is_in_use = |copy: &WorkerCopy| {
            let segment = &segments[copy.name.segment.index as usize];
            copy.name == self.copy_of(segment) && segment.holders.iter().any(|holder| holder.id == copy.worker)
        };
        let mut abandoned_copies = self.abandoned_copies.take();
        abandoned_copies.retain(|copy| !is_in_use(copy));
        Ok(Upload { segments: segments.iter().map(record).collect(), abandoned_copies })
    }

    fn copy_of(&self, segment: &SegmentWhereabouts) -> CopyName {
        let id = SegmentId { part: self.intent, index: segment.index as u32 };
        CopyName { segment: id, intent: self.intent, contents: segment.contents }
    }

    /// Returns the workers that have sealed the segment, which are at least one.
    async fn send_segment(&self, index: usize) -> Result<Vec<SealedOn>> {
        loop {
            let sessions = self.holders.connect(index).await?;
            let (offered, awaited) = mpsc::unbounded_channel();
            let ((), (data_hash, tallies)) =
                try_join(self.offer_blocks(index, &sessions, offered), self.await_blocks(&sessions, awaited)).await?;
            let seal = async |session: Rc<HolderSession>| {
                let sealed = session.ask(&SealSegment { index, data_hash, tallies: tallies.clone() }).await;
                let contents = sealed.inspect_err(|error| self.holders.note_failure(&session.worker, error)).ok()?;
                Some(SealedOn { session, contents })
            };
            let alive = sessions.into_iter().filter(|session| !self.holders.has_failed(session.worker.id));
            let sealed: Vec<_> = join_all(alive.map(seal)).await.into_iter().flatten().collect();
            if !sealed.is_empty() {
                return Ok(sealed);
            }
        }
    }

    async fn offer_blocks<'s>(
        &'s self,
        index: usize,
        sessions: &[Rc<HolderSession>],
        offered: mpsc::UnboundedSender<OfferedBlock<'s>>,
    ) -> Result<()> {
        let _turn = self.readers.acquire().await?;
        let span = self.spans.borrow()[index].clone();
        let span = span.context("every worker that had a segment has failed, and a pipe cannot be read again")?;
        let name = sequence_name(index);
        let blocks = blocking(move || span.blocks()).await.map_err(|error| SourceFault(format!("{error:#}")))?;
        let mut end = 0;
        for block in blocks {
            let _place = self.unwritten_blocks.acquire().await?;
            let bytes = block.stretch.range.end - block.stretch.range.start;
            let offset = end;
            end += bytes;
            let block = Arc::new(block);
            let mut tickets = Vec::new();
            for session in sessions {
                tickets.push(
                    session
                        .feed
                        .offer(&name, Block { offset, bytes, compare: session.has_earlier_frames }, block.clone())
                        .await,
                );
            }
            offered.send(OfferedBlock { block, tickets, _place }).map_err(|_| anyhow!("the segment was given up"))?;
        }
        Ok(())
    }

    /// Returns the hash of the data that was sent, and the tallies for its index.
    async fn await_blocks(
        &self,
        sessions: &[Rc<HolderSession>],
        mut awaited: mpsc::UnboundedReceiver<OfferedBlock<'_>>,
    ) -> Result<(Checksum, Vec<RowTally>)> {
        let mut tallies = Vec::new();
        let mut data_hash = DataHash::default();
        while let Some(OfferedBlock { block, tickets, _place }) = awaited.recv().await {
            for (session, ticket) in sessions.iter().zip(tickets) {
                let Err(error) = ticket.written().await else { continue };
                if let Some(fault) = block.fault.get() {
                    bail!(SourceFault(fault.clone()));
                }
                self.holders.note_failure(&session.worker, &session.explain(error).await);
            }
            self.holders.written_blocks.update(|count| count + 1);
            data_hash.add_frame(block.stretch.range.end - block.stretch.range.start, block.hash.get().copied());
            tallies.push(block.tally());
        }
        let tallies = (tallies.len() <= MOST_INDEX_ENTRIES).then(|| tallies.into_iter().collect()).flatten();
        Ok((data_hash.finish(), tallies.unwrap_or_default()))
    }

    /// Decides which sealed segments become copies in this round.
    ///
    /// All holders of a segment must have the same bytes. After a resume they may not, because a frame that was
    /// compressed again can differ from the first. The odd ones out are then passed over.
    fn plan_admissions(&self, segments: &mut [SegmentWhereabouts]) -> BTreeMap<Id, Admission> {
        let mut admissions = BTreeMap::new();
        let nothing_for = |worker: &Contact| Admission {
            worker: worker.clone(),
            session: None,
            new_copies: Vec::new(),
            old_copies: Vec::new(),
        };
        for segment in segments {
            segment.sealed.retain(|sealed| !self.holders.has_failed(sealed.session.worker.id));
            // The first copy decides which bytes the segment has.
            if segment.holders.is_empty()
                && let Some(first) = segment.sealed.first()
            {
                segment.contents = first.contents;
            }
            let copy = self.copy_of(segment);
            for holder in &segment.holders {
                admissions.entry(holder.id).or_insert_with(|| nothing_for(holder)).old_copies.push(copy);
            }
            for SealedOn { session, .. } in segment.sealed.extract_if(.., |sealed| sealed.contents == copy.contents) {
                segment.holders.push(session.worker.clone());
                let admission = admissions.entry(session.worker.id).or_insert_with(|| nothing_for(&session.worker));
                admission.new_copies.push(copy);
                admission.session = Some(session);
            }
        }
        admissions
    }

    async fn admit_on(&self, admission: &Admission) -> Result<()> {
        if let Some(session) = &admission.session {
            for copies in admission.new_copies.chunks(COPIES_AT_ONCE) {
                session.ask(&AdmitSegments { intent: self.intent, copies: copies.into() }).await?;
            }
        }
        for copies in admission.old_copies.chunks(COPIES_AT_ONCE) {
            self.confirm(&admission.worker, copies, CheckDepth::Exists).await?;
        }
        Ok(())
    }

    /// Afterwards each segment's holders are workers that have just confirmed their copy.
    async fn admit(&self, segments: &mut [SegmentWhereabouts]) {
        let admit_on = async |admission: &Admission| {
            if let Err(error) = self.admit_on(admission).await {
                self.holders.note_failure(&admission.worker, &error);
            }
        };
        join_all(self.plan_admissions(segments).values().map(admit_on)).await;
        for segment in segments {
            let copy = self.copy_of(segment);
            let failed = segment.holders.extract_if(.., |holder| self.holders.has_failed(holder.id));
            self.abandoned_copies
                .borrow_mut()
                .extend(failed.map(|holder| WorkerCopy { worker: holder.id, name: copy }));
            segment.sealed.retain(|sealed| !self.holders.has_failed(sealed.session.worker.id));
        }
    }

    /// Finds new holders for a segment that has too few.
    async fn make_up_for_losses(&self, segment: &mut SegmentWhereabouts) -> Result<()> {
        if segment.holders.is_empty() {
            if segment.sealed.is_empty() {
                segment.sealed = self.send_segment(segment.index).await?;
            }
            return Ok(());
        }
        // Compressing the segment again might give other bytes, so a stand-in fetches it from the holders.
        let copy = self.copy_of(segment);
        while segment.holders.len() < self.holders.wanted_count {
            let chosen: Vec<_> = segment.holders.iter().map(|holder| holder.id).collect();
            let stand_in = self.holders.choose(segment.index, &chosen)?;
            match self.fetch(&stand_in, copy, &segment.holders).await {
                Ok(()) => segment.holders.push(stand_in),
                Err(error) => {
                    self.abandoned_copies.borrow_mut().push(WorkerCopy { worker: stand_in.id, name: copy });
                    if !self.are_all_sound(&segment.holders, copy).await {
                        // The fault may not be the stand-in's. The next round starts from the holders that are left.
                        return Ok(());
                    }
                    self.holders.note_failure(&stand_in, &error);
                }
            }
        }
        Ok(())
    }

    /// Has each holder reread its copy, and rules out those that cannot.
    async fn are_all_sound(&self, holders: &[Contact], copy: CopyName) -> bool {
        for holder in holders {
            if let Err(error) = self.confirm(holder, &[copy], CheckDepth::Reread).await {
                self.holders.note_failure(holder, &error);
            }
        }
        !holders.iter().any(|holder| self.holders.has_failed(holder.id))
    }

    async fn confirm(&self, holder: &Contact, copies: &[CopyName], depth: CheckDepth) -> Result<()> {
        let conditions = self.holders.net.check(holder, copies, Vec::new(), depth).await?;
        ensure!(conditions.iter().all(|condition| *condition == Condition::Sound), "it has lost a segment");
        Ok(())
    }

    async fn fetch(&self, stand_in: &Contact, copy: CopyName, holders: &[Contact]) -> Result<()> {
        let sources = holders.iter().map(|holder| (holder.clone(), copy)).collect();
        let wanted = vec![Wanted { segment: copy.segment, inputs: vec![sources] }];
        let request = Fetch { intent: self.intent, wanted, tables: Vec::new(), bytes_per_second: None, merge: None };
        match &self.holders.net.ask(stand_in, &request).await?[..] {
            [Ok(contents)] if *contents == copy.contents => Ok(()),
            [Err(cause)] => bail!(crate::wire::one_line(cause)),
            _ => bail!("it made another segment than it was asked for"),
        }
    }
}
