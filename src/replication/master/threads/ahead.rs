//! Sends the bytes of unfinished files ahead of their offers, whenever the ordered lane has room. Opens those files.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use crate::engine::origin::Origin;
use crate::files::AheadOrigin;
use crate::replication::master::decisions::feeder::{FeedBatch, Feeder};
use crate::replication::master::decisions::index::ReadIndex;
use crate::replication::master::peer::{ErrandReply, PeerHandle};
use crate::replication::master::shared::Master;
use crate::replication::master::unfinished::UnfinishedFile;
use crate::session::Finished;
use crate::store::content;
use crate::wire::control::{Action, Ahead, Lane, Op};
use crate::wire::{CHUNK_BYTES, Kind, RelPath, fingerprint};

/// Each operation costs the subordinate a sync. So with a few under way, the next waits until it can be this large.
const STEP_BYTES: u64 = 8 << 20;
const MOST_SMALL_STEPS: usize = 2;
const LEAST_WINDOW_BYTES: u64 = 32 << 20;

/// What `AheadSender::top_up` works with.
pub struct AheadTurn<'a> {
    pub master: &'a Master,
    pub peer: &'a PeerHandle,
    pub index: &'a dyn ReadIndex,
    pub feeder: &'a mut Feeder<ErrandReply>,
    pub batch: &'a mut FeedBatch<Arc<dyn Origin>>,
    /// How much must be under way to fill the link.
    pub window_bytes: u64,
}

#[derive(Default)]
pub struct AheadSender {
    /// The count of changes to the unfinished files, when nothing of them was left to offer.
    done_at: Option<u64>,
    /// How far each file has been offered in this session.
    offered: HashMap<u64, u64>,
    outstanding: VecDeque<(u64, Range<u64>)>,
}

fn open(master: &Master, path: &RelPath, unfinished: &UnfinishedFile) -> Option<Arc<File>> {
    if let Some(partial) = &unfinished.partial {
        return Some(partial.file.clone());
    }
    let (file, stat) = master.tree.open_file(path).ok()?;
    (stat.inode == unfinished.inode).then(|| file.into())
}

/// A file that is appended to needs only its new bytes.
fn first_offset(index: &dyn ReadIndex, path: &RelPath, unfinished: &UnfinishedFile) -> u64 {
    let known = index.node_at(path).ok().flatten().filter(|node| node.stat.inode == unfinished.inode);
    known
        .map(|node| node.stat.size - node.stat.size % CHUNK_BYTES)
        .filter(|size| *size <= unfinished.ready_bytes)
        .unwrap_or(0)
}

impl AheadSender {
    pub fn top_up(&mut self, mut turn: AheadTurn<'_>) {
        let changes = turn.master.unfinished.changes();
        if self.done_at == Some(changes) {
            return;
        }
        let rules = turn.master.rules();
        let mut files = turn.master.unfinished.large_files();
        // An urgent file's offer could not wait for bytes in the ordered lane.
        files.retain(|(path, _)| rules.lane_for(path, Kind::File) == Lane::Ordered);
        let ids: Vec<_> = files.iter().map(|(path, unfinished)| fingerprint(&(path, unfinished.inode))).collect();
        self.offered.retain(|id, _| ids.contains(id));
        turn.peer.ahead_bytes.lock().retain(|id, _| ids.contains(id));
        let mut is_done = true;
        for ((path, unfinished), id) in files.iter().zip(ids) {
            is_done &= self.offer(&mut turn, id, path, unfinished);
        }
        self.done_at = is_done.then_some(changes);
    }

    /// Returns whether all that is ready has been offered.
    fn offer(&mut self, turn: &mut AheadTurn<'_>, id: u64, path: &RelPath, unfinished: &UnfinishedFile) -> bool {
        let received = || turn.peer.ahead_bytes.lock().get(&id).copied();
        let offered =
            self.offered.entry(id).or_insert_with(|| received().unwrap_or(first_offset(turn.index, path, unfinished)));
        if unfinished.partial.is_none() && unfinished.ready_bytes < *offered {
            // The writer has begun again.
            *offered = 0;
        }
        while *offered < unfinished.ready_bytes {
            let mut range = *offered..unfinished.ready_bytes.min(*offered + STEP_BYTES);
            let under_way: u64 = self.outstanding.iter().map(|(_, range)| range.end - range.start).sum();
            if under_way >= turn.window_bytes.max(LEAST_WINDOW_BYTES)
                || (range.end - range.start < STEP_BYTES && self.outstanding.len() >= MOST_SMALL_STEPS)
                || !turn.feeder.may_send_ahead(turn.batch, path)
            {
                return false;
            }
            let Some(file) = open(turn.master, path, unfinished) else { return true };
            // A writer may set the size first, and fill the file later.
            match content::data_ranges(&file, range.clone()).next() {
                Some(Ok(data)) if data.start == range.start => range.end = data.end - data.end % CHUNK_BYTES,
                _ => return false,
            }
            if range.is_empty() {
                return false;
            }
            let (size, version) =
                unfinished.partial.as_ref().map_or((range.end, 0), |partial| (partial.size, partial.version));
            let op = Op::new(path.clone(), 0, Action::Ahead(Ahead { range: range.clone(), size, version }));
            turn.feeder.send_ahead(turn.batch, op, Arc::new(AheadOrigin::new(file, version)));
            *offered = range.end;
            self.outstanding.push_back((id, range));
        }
        true
    }

    /// Remembers how far the subordinate has each file, for the next session.
    pub fn handle_finished(&mut self, peer: &PeerHandle, finished: &[Finished]) {
        // One that could not be read has become `Missed`. No other operation has the lineage 0 and that action.
        let is_ahead = |op: &Op| op.lineage == 0 && matches!(op.action, Action::Ahead(_) | Action::Missed);
        let count = finished.iter().filter(|done| is_ahead(&done.op)).count().min(self.outstanding.len());
        if count > 0 {
            peer.ahead_bytes.lock().extend(self.outstanding.drain(..count).map(|(id, range)| (id, range.end)));
        }
    }
}
