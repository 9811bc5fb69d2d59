//! Gets segments from their holders: one session with each, and the next holder for whatever fails.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::SetOnce;

use super::assigned::AssignedWriter;
use super::messages::{
    COPIES_AT_ONCE, CopyForm, CopySent, Extract, MOST_EXTRACT_BYTES, SendCopies, SendFault, WantedCopy, sequence_name,
};
use super::stall::{TRANSFER_SILENCE_LIMIT, until_stuck};
use crate::config::Senders;
use crate::engine::blocks::{BlockWriter, Blocks, MOST_OUTSTANDING_BLOCKS};
use crate::engine::sink::Sink;
use crate::engine::source::Ended;
use crate::engine::{End, Receivers, StreamPlan, hold_streams};
use crate::pool::frames::CopyFault;
use crate::pool::net::{DIAL_PATIENCE, Net, stuck};
use crate::pool::requests::{CheckDepth, Contact, Sources};
use crate::pool::world::World;
use crate::wire::one_line;

const MOST_SESSIONS: usize = 16;
/// All sessions of a pull together have at most about so many blocks outstanding, which bounds its memory.
/// On a short link they use a quarter of that.
const OUTSTANDING_BLOCKS: usize = 384;
/// The window of a session that starts while others have all the blocks.
const LEAST_WINDOW: usize = 8;

/// Takes the sequences of a pull. A sequence starts again from 0 if its holder fails.
pub trait SegmentWriter: BlockWriter {
    const FORM: CopyForm;

    /// Whether the writer may have some of the sequence's blocks already.
    fn has_earlier_bytes(&self, _sequence: usize) -> bool {
        false
    }

    /// What the sequence is to have of its segment, if not all.
    fn extract(&self, _sequence: usize) -> Option<Extract> {
        None
    }

    /// Whether a sequence that is complete is also right.
    fn is_intact(&self, _sequence: usize) -> bool {
        true
    }
}

pub struct Puller<'a> {
    pub net: &'a Net,
    pub receivers: &'a Arc<Receivers>,
    pub stream_count: Senders,
    /// For all holders together, which are then read one after another.
    pub bytes_per_second: Option<u64>,
    /// This worker's name, if the pull is for a move.
    pub mover: Option<&'a str>,
    /// Hears of bytes as they arrive.
    pub on_progress: &'a dyn Fn(u64),
}

/// What one session is to fetch.
struct Assignment {
    holder: Contact,
    copies: Vec<WantedCopy>,
}

/// The sequences that are not in yet.
struct MissingSequences {
    untried: BTreeMap<usize, Sources>,
    faults: BTreeMap<usize, Vec<anyhow::Error>>,
    assignments: VecDeque<Assignment>,
}

impl MissingSequences {
    /// Gives the sequence to its best untried holder, if it has one.
    fn assign(&mut self, net: &Net, sequence: usize, writer: &impl SegmentWriter) {
        let Some(sources) = self.untried.get_mut(&sequence).filter(|sources| !sources.is_empty()) else { return };
        net.prefer_reachable(sources);
        let (holder, copy) = sources.remove(0);
        let wanted = WantedCopy {
            sequence,
            copy,
            compare: writer.has_earlier_bytes(sequence),
            extract: writer.extract(sequence),
        };
        match self.assignments.iter_mut().rfind(|assignment| assignment.holder.id == holder.id) {
            Some(assignment) if assignment.copies.len() < COPIES_AT_ONCE => assignment.copies.push(wanted),
            _ => self.assignments.push_back(Assignment { holder, copies: vec![wanted] }),
        }
    }
}

impl Puller<'_> {
    /// Writes each sequence from one of its sources. Returns the sequences that none gave, with each holder's fault.
    ///
    /// An error is the writer's own.
    pub async fn pull<W: SegmentWriter>(
        &self,
        writer: &Arc<W>,
        wanted: BTreeMap<usize, Sources>,
    ) -> Result<BTreeMap<usize, Vec<anyhow::Error>>> {
        let sequences: Vec<_> = wanted.keys().copied().collect();
        let faults = sequences.iter().map(|sequence| (*sequence, Vec::new())).collect();
        let mut missing = MissingSequences { untried: wanted, faults, assignments: VecDeque::new() };
        for sequence in sequences {
            missing.assign(self.net, sequence, &**writer);
        }
        let most_sessions = if self.bytes_per_second.is_some() { 1 } else { MOST_SESSIONS };
        let mut sessions = FuturesUnordered::new();
        let mut granted_blocks = 0;
        loop {
            let starting_count = missing.assignments.len().min(most_sessions - sessions.len());
            let share = OUTSTANDING_BLOCKS.saturating_sub(granted_blocks) / starting_count.max(1);
            let window = share.clamp(LEAST_WINDOW, MOST_OUTSTANDING_BLOCKS);
            for assignment in missing.assignments.drain(..starting_count) {
                granted_blocks += window;
                sessions.push(self.run_assignment(writer, assignment, window).map(move |outcomes| (window, outcomes)));
            }
            let Some((freed_blocks, outcomes)) = sessions.next().await else { return Ok(missing.faults) };
            granted_blocks -= freed_blocks;
            for (sequence, outcome) in outcomes? {
                match outcome {
                    Ok(()) => _ = missing.faults.remove(&sequence),
                    Err(fault) => {
                        missing.faults.entry(sequence).or_default().push(fault);
                        missing.assign(self.net, sequence, &**writer);
                    }
                }
            }
        }
    }

    /// Returns what became of each sequence.
    async fn run_assignment<W: SegmentWriter>(
        &self,
        writer: &Arc<W>,
        assignment: Assignment,
        window: usize,
    ) -> Result<Vec<(usize, Result<()>)>> {
        let holder = &assignment.holder;
        let size_of =
            |wanted: &WantedCopy| (wanted.sequence, wanted.sequence_bytes(W::FORM).unwrap_or(MOST_EXTRACT_BYTES));
        let assigned = Arc::new(AssignedWriter::new(writer.clone(), assignment.copies.iter().map(size_of)));
        let target = Arc::new(Blocks::new(assigned.clone()));
        let reports = RefCell::default();
        let lost = match self.run_session(&target, &assignment, window, &reports).await {
            Ok(Ended { cause, .. }) if assigned.has_writer_failed() => return Err(anyhow!(cause)),
            Ok(Ended { cause, .. }) => io::Error::other(cause),
            Err(error) => error,
        };
        let mut reports = reports.into_inner();
        if reports.len() < assignment.copies.len() {
            self.net.note_out_of_reach(&holder.address);
        }
        let mut outcomes = Vec::new();
        for wanted @ &WantedCopy { sequence, copy, .. } in &assignment.copies {
            let is_complete = |sent_bytes| {
                target.written_bytes(&sequence_name(sequence))
                    == Some(wanted.sequence_bytes(W::FORM).unwrap_or(sent_bytes))
            };
            let outcome = match reports.remove(&sequence) {
                None => Err(io::Error::new(lost.kind(), lost.to_string()).into()),
                Some(Err(SendFault::Miscoded)) => Err(CopyFault::Miscoded.into()),
                Some(Err(SendFault::Other(cause))) => Err(anyhow!(one_line(&cause))),
                Some(Ok(sent_bytes)) if is_complete(sent_bytes) && writer.is_intact(sequence) => Ok(()),
                Some(Ok(_)) => {
                    // The holder rereads its copy and has it replaced. If this fails, a scrub finds the damage again.
                    let _ = self.net.check(holder, &[copy], Vec::new(), CheckDepth::Reread).await;
                    Err(CopyFault::Damaged.into())
                }
            };
            outcomes.push((sequence, outcome.map_err(|fault: anyhow::Error| fault.context(holder.to_string()))));
        }
        Ok(outcomes)
    }

    /// Runs until the holder has reported on every copy, or fails.
    async fn run_session<W: SegmentWriter>(
        &self,
        target: &Arc<Blocks<AssignedWriter<W>>>,
        assignment: &Assignment,
        window: usize,
        reports: &RefCell<HashMap<usize, Result<u64, SendFault>>>,
    ) -> io::Result<Ended> {
        let dialer = self.net.dialer(&assignment.holder.address)?;
        let hello = SendCopies {
            worker: assignment.holder.id,
            session: crate::config::random().map_err(io::Error::other)?,
            form: W::FORM,
            copies: assignment.copies.clone(),
            window,
            bytes_per_second: self.bytes_per_second,
            mover: self.mover.map(Into::into),
        };
        let (sink, driver) = Sink::new(target.clone(), window, self.receivers.clone());
        let all_reported = SetOnce::new();
        let on_note = |CopySent { sequence, outcome }| {
            let mut reports = reports.borrow_mut();
            reports.insert(sequence, outcome);
            if reports.len() >= assignment.copies.len() {
                let _ = all_reported.set(());
            }
        };
        let told_bytes = Cell::new(0);
        let tell_progress = |bytes| {
            told_bytes.update(|told| told + bytes);
            (self.on_progress)(bytes);
        };
        let receiving = async {
            let (control, ()) = dialer.call(dialer.address.port, &hello, DIAL_PATIENCE).await?;
            self.net.note_reached(&assignment.holder.address);
            let control = control.with_patience(TRANSFER_SILENCE_LIMIT);
            let is_stuck = Cell::new(false);
            let stop = async {
                tokio::select! {
                    _ = all_reported.wait() => {}
                    () = until_stuck(&sink, || true, async |bytes| tell_progress(bytes)) => is_stuck.set(true),
                }
            };
            let ended = driver.run(control, stop, async |call| Err(call.unknown().into()), on_note).await;
            // Even 0 bytes tell whoever waits for this pull that it has moved on.
            tell_progress(sink.received_bytes() - told_bytes.get());
            Ok(if is_stuck.get() { Ended { cause: stuck(), ..ended } } else { ended })
        };
        let end = Rc::new(SetOnce::new_with(Some(End::Sink(sink.clone()))));
        tokio::select! {
            biased;
            ended = receiving => ended,
            never = hold_streams(dialer.clone(), hello.session, StreamPlan::on_one_port(self.stream_count), end) => match never {},
        }
    }
}
