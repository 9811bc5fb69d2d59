//! One session: the real [`Feeder`]s and [`CheckSchedule`], with queues in place of the engine and the link.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;

use super::application::Application;
use super::master::{ModelMaster, OfferedWords};
use super::replica::ModelReplica;
use crate::replication::master::decisions::Moment;
use crate::replication::master::decisions::doubts::{CheckSchedule, ROUND_EVERY, Remedy, identify};
use crate::replication::master::decisions::feeder::{DueOperation, Errand, Feeder, IndexView, Repair};
use crate::replication::master::decisions::hold::Clearance;
use crate::replication::master::decisions::index::ReadIndex;
use crate::session::Finished;
use crate::wire::RelPath;
use crate::wire::control::{Action, Halt, Lane, Op};

struct ModelLane {
    feeder: Feeder<()>,
    /// When the feeder runs even if nothing wakes it.
    wakes_at: Option<Instant>,
    /// Operations on their way to the replica.
    offered: VecDeque<DueOperation<OfferedWords>>,
    /// Operations that are durable, of which the master has not heard yet.
    durable: Vec<Finished>,
}

pub struct ModelSession {
    lanes: [ModelLane; 2],
    schedule: CheckSchedule,
    next_round: Instant,
    /// The background checks wait for their repairs before they go on.
    unanswered_repairs: usize,
}

impl ModelSession {
    pub fn open(master: &mut ModelMaster, replica: &mut ModelReplica, window: usize, now: Instant) -> Result<Self> {
        replica.resume(master.run.id, master.valid_through(replica.run));
        let positions = replica.positions;
        master.delivery.positions = positions;
        master.delivery.paid_bytes = master.index.counters().bytes.wrapping_sub(master.index.bytes_after(positions)?);
        master.delivery.handle_session_start();
        master.woken_feeders = [true; 2];
        let lanes = Lane::ALL.map(|lane| ModelLane {
            feeder: Feeder::new(lane, window, positions[lane]),
            wakes_at: None,
            offered: VecDeque::new(),
            durable: Vec::new(),
        });
        Ok(Self { lanes, schedule: CheckSchedule::new(now), next_round: now, unanswered_repairs: 0 })
    }

    pub fn is_idle(&self) -> bool {
        self.unanswered_repairs == 0 && self.lanes.iter().all(|lane| lane.offered.is_empty() && lane.durable.is_empty())
    }

    pub fn has_offer(&self, lane: Lane) -> bool {
        !self.lanes[lane].offered.is_empty()
    }

    /// Gives a feeder a turn if something has woken it, so that a missing wake shows as a stall.
    /// `meanwhile` runs after the feeder has taken its view of the index.
    pub fn run_feeder(
        &mut self,
        lane: Lane,
        master: &mut ModelMaster,
        leased: Option<&RelPath>,
        now: Instant,
        meanwhile: impl FnOnce(&mut ModelMaster) -> Result<()>,
    ) -> Result<()> {
        let ModelLane { feeder, wakes_at, offered, .. } = &mut self.lanes[lane];
        if !std::mem::take(&mut master.woken_feeders[lane]) && wakes_at.is_none_or(|due| now < due) {
            return Ok(());
        }
        let is_cleared = match feeder.poll_clearance(&mut master.delivery, now) {
            Clearance::Go => true,
            Clearance::Wait => false,
            Clearance::AskFirst(inquiry) => {
                let is_over = leased != Some(&inquiry.into_request(&master.index)?.path);
                if is_over {
                    feeder.handle_fault_over();
                }
                is_over
            }
        };
        if is_cleared {
            let index = master.index.clone();
            let positions = master.delivery.positions;
            let view = IndexView { index: &index, run: master.run, is_cold: master.is_cold, positions };
            meanwhile(master)?;
            let batch = feeder.poll_batch(view, master)?;
            feeder.handle_batch(&batch, &mut master.delivery, now);
            master.woken_feeders[lane] |= batch.is_full();
            offered.extend(batch.operations);
        }
        *wakes_at = feeder.poll_timeout(&master.delivery).map(|timeout| now + timeout);
        self.take_replies(lane);
        Ok(())
    }

    fn take_replies(&mut self, lane: Lane) {
        while self.lanes[lane].feeder.poll_reply().is_some() {
            self.unanswered_repairs -= 1;
        }
    }

    /// Has the replica apply a lane's next operation. Returns the halt if that meets the `leased` file.
    pub fn publish(
        &mut self,
        lane: Lane,
        replica: &mut ModelReplica,
        application: &Application,
        leased: Option<&RelPath>,
    ) -> Option<Halt> {
        let DueOperation { mut op, bytes, fault, .. } = self.lanes[lane].offered.pop_front()?;
        if leased == Some(&op.path) {
            return Some(Halt { lineage: op.lineage, ..Halt::new(lane, &op.path, "the replica is leased") });
        }
        match (&op.action, bytes) {
            (Action::File(offer), Some(bytes)) => replica.write_whole(&op, &bytes.words, offer.size as usize),
            (&Action::Append { from, size, .. }, Some(bytes)) => {
                if !replica.append(&op, &bytes.words[..size as usize], from as usize) {
                    offer_again(&mut op, &application.tree.inodes[bytes.inode].words, size as usize, replica);
                }
            }
            _ => replica.apply_to_names(&op),
        }
        if application.tells_story {
            let Op { position, path, lineage, .. } = &op;
            application.tell(format_args!("    {lane:?} {position}: {path} ({lineage}) {}", summary(&op, replica)));
        }
        replica.positions[lane] = replica.positions[lane].max(op.position);
        self.lanes[lane].durable.push(Finished { op, fault, moved: Default::default(), needless: None });
        None
    }

    pub fn acknowledge(&mut self, lane: Lane, master: &mut ModelMaster, now: Moment) {
        let finished = std::mem::take(&mut self.lanes[lane].durable);
        if !finished.is_empty() {
            self.lanes[lane].feeder.handle_finished(&finished, &mut master.delivery, now);
            master.woken_feeders = [true; 2];
            self.take_replies(lane);
        }
    }

    /// Runs a round of the background checks, if one is due.
    pub fn settle_doubts(&mut self, master: &mut ModelMaster, replica: &ModelReplica, now: Moment) -> Result<()> {
        if now.instant < self.next_round || self.unanswered_repairs > 0 {
            return Ok(());
        }
        self.next_round = now.instant + ROUND_EVERY;
        let activity = master.delivery.activity;
        if !self.schedule.poll_round(activity, now.instant) {
            return Ok(());
        }
        let doubts = replica.doubts();
        let is_caught_up = !master.is_cold && master.has_delivered_all();
        self.schedule.handle_round_end((is_caught_up && doubts.is_empty()).then_some(activity));
        for doubt in doubts {
            let subject = identify(&master.index, master.delivery.positions, &doubt)?;
            if let Some(op) = subject.forget {
                self.lanes[Lane::Ordered].feeder.handle_errand(Errand::Tidy { op: op.into(), reply: None });
            }
            if let Some(node) = subject.node
                && self.schedule.poll_remedy(&node, Remedy::Resend, false, now)
            {
                let repair = Repair { node: node.id, path: node.path.clone(), may_replace: true, reply: () };
                self.lanes[node.lane()].feeder.handle_errand(Errand::Repair(repair));
                self.unanswered_repairs += 1;
            }
            master.woken_feeders = [true; 2];
        }
        Ok(())
    }
}

/// Does what the engine does with an append that does not fit: sends the file from its start, as it is by now.
fn offer_again(op: &mut Op, words: &[u32], size: usize, replica: &mut ModelReplica) {
    if words.len() < size {
        op.action = Action::Missed;
        replica.doubt(op);
    } else {
        replica.write_whole(op, words, size);
    }
}

fn summary(op: &Op, replica: &ModelReplica) -> String {
    match &op.action {
        Action::File(_) => format!("File, now {:?}", replica.file(&op.path)),
        Action::Append { .. } => format!("Append, now {:?}", replica.file(&op.path)),
        Action::Dir(_) => "Dir".into(),
        other => format!("{other:?}"),
    }
}
