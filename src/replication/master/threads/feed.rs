//! A `pts-feed` thread, which runs one [`Feeder`] and submits its operations to the session.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam::channel::{Receiver, bounded, select, unbounded};

use super::ahead::{AheadSender, AheadTurn};
use crate::engine::origin::Origin;
use crate::engine::source::{AskError, Submission};
use crate::replication::master::clock;
use crate::replication::master::decisions::feeder::{DueOperation, Feeder, IndexView, Trickle};
use crate::replication::master::decisions::hold::Clearance;
use crate::replication::master::files::MasterFiles;
use crate::replication::master::peer::{ErrandReply, FeederHandle, FeederInput, PeerHandle, PeerSession};
use crate::replication::master::shared::Master;
use crate::session::Finished;
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::{Action, Lane};

/// The thread's end of a [`FeederHandle`].
pub struct FeederInbox {
    inputs: Receiver<FeederInput>,
    wakes: Receiver<()>,
}

pub fn channel() -> (FeederHandle, FeederInbox) {
    let (input_sender, inputs) = unbounded();
    let (wake_sender, wakes) = bounded(1);
    (FeederHandle { inputs: input_sender, wakes: wake_sender }, FeederInbox { inputs, wakes })
}

pub struct FeedThread {
    pub peer: Arc<PeerHandle>,
    pub session: Arc<PeerSession>,
    pub lane: Lane,
    pub feeder: Feeder<ErrandReply>,
    pub inbox: FeederInbox,
    pub ahead: AheadSender,
    pub trickle: Trickle,
}

impl FeedThread {
    /// Returns when the session ends.
    pub fn run(mut self, master: &Master) -> Result<()> {
        loop {
            let rest = self.trickle.poll_rest(Instant::now());
            let has_more = rest.is_none() && self.is_cleared(master)? && self.submit_batch(master)?;
            let timeout = if has_more {
                Duration::ZERO
            } else {
                rest.or_else(|| self.feeder.poll_timeout(&self.peer.state.lock().delivery)).unwrap_or(Duration::MAX)
            };
            let mut next = select! {
                recv(self.inbox.inputs) -> input => Some(input.unwrap_or(FeederInput::Stop)),
                recv(self.inbox.wakes) -> _ => None,
                default(timeout) => None,
            };
            while let Some(input) = next.take().or_else(|| self.inbox.inputs.try_recv().ok()) {
                match input {
                    FeederInput::Finished(finished) => self.finish(master, &finished),
                    FeederInput::Errand(errand) => self.feeder.handle_errand(errand),
                    FeederInput::Stop => return Ok(()),
                }
            }
        }
    }

    /// Returns whether the lane may offer anything now, which may take a question to the subordinate.
    fn is_cleared(&mut self, master: &Master) -> Result<bool> {
        let clearance = self.feeder.poll_clearance(&mut self.peer.state.lock().delivery, Instant::now());
        let request = match clearance {
            Clearance::Go => return Ok(true),
            Clearance::Wait => return Ok(false),
            Clearance::AskFirst(inquiry) => inquiry.into_request(&master.index.read()?)?,
        };
        match self.session.source.ask(&request).wait() {
            Ok(()) => {
                self.feeder.handle_fault_over();
                Ok(true)
            }
            Err(AskError::Failed(_)) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns whether there may be more to submit at once.
    fn submit_batch(&mut self, master: &Master) -> Result<bool> {
        // Both are read before the index, so that neither is ahead of it.
        let is_cold = master.is_cold();
        let positions = self.peer.positions();
        let index = master.index.read()?;
        let view = IndexView { index: &index, run: master.index.run, is_cold, positions };
        let peer = &*self.peer;
        let mut batch = self.feeder.poll_batch(view, &mut MasterFiles { master, peer, rules: master.rules() })?;
        if self.lane == Lane::Ordered {
            let window_bytes = self.session.source.needed_window_bytes();
            let feeder = &mut self.feeder;
            self.ahead.top_up(AheadTurn { master, peer, index: &index, feeder, batch: &mut batch, window_bytes });
        }
        if self.feeder.changes_hold(&batch) {
            self.peer.update_delivery(|delivery| self.feeder.handle_batch(&batch, delivery, Instant::now()));
        }
        self.send_replies();
        let has_more = batch.is_full();
        if !batch.operations.is_empty() {
            if self.lane == Lane::Ordered {
                self.trickle.handle_offers(batch.operations.iter().map(|due| &due.op), Instant::now());
            }
            self.session.protect_top(&master.tree)?;
            self.session.source.submit(self.lane, batch.operations.into_iter().map(submission_of).collect());
        }
        Ok(has_more)
    }

    fn finish(&mut self, master: &Master, finished: &[Finished]) {
        // The log comes first, so that it is complete when `pts wait` returns.
        master.log.write(finished.iter().filter_map(|done| self.log_line(done)));
        for done in finished {
            if matches!(done.op.action, Action::Delete | Action::Forget | Action::Withdraw { .. }) {
                self.peer.pages.forget(done.op.lineage);
            }
        }
        self.ahead.handle_finished(&self.peer, finished);
        let now = clock::now();
        let seen_times = self.peer.update_delivery(|delivery| self.feeder.handle_finished(finished, delivery, now));
        // The other lane may be waiting for this one's position.
        self.peer.wake_feeders();
        self.send_replies();
        for seen_at in seen_times {
            record(Stage::EndToEnd, now.age_of(seen_at));
        }
    }

    fn log_line(&self, done: &Finished) -> Option<String> {
        let verb = match done.op.action {
            _ if done.fault.is_some() => return None,
            Action::File(_) => "sent",
            Action::Append { from, size, .. } if from < size => "appended",
            _ => return None,
        };
        Some(format!("{verb} to={} {} path={}", self.peer.address, done.moved, done.op.path))
    }

    fn send_replies(&mut self) {
        while let Some((reply, outcome)) = self.feeder.poll_reply() {
            let _ = reply.send(outcome);
        }
    }
}

fn submission_of(DueOperation { op, bytes, fault, holds_lane }: DueOperation<Arc<dyn Origin>>) -> Submission {
    Submission { op, origin: bytes, fault, holds_lane }
}
