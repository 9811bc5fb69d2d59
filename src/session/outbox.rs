//! The source's operations, from being offered until they are durable.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use super::plan::{Layout, Piece, Plan};
use crate::telemetry::Moved;
use crate::wire::control::{Action, Lane, Offer, Op, TransferId, Want};
use crate::wire::frame::MAX_EXTENTS;
use crate::wire::{CHUNK_BYTES, RelPath, Violation};

/// Small files and appends are not resumed, so a crash loses those that are not yet durable.
/// Together with the frames in flight, this keeps what is repeated under 128 MiB.
const MOST_VOLATILE_BYTES: u64 = 48 << 20;

struct Slot<F> {
    op: Op,
    file: Option<F>,
    /// `None` between two attempts.
    transfer: Option<TransferId>,
    /// `None` until the sink has said what it wants.
    plan: Option<Plan>,
    /// The volatile bytes of all earlier operations in the lane.
    volatile_before: u64,
    attempts: u32,
    fault: Option<String>,
    moved: Moved,
    started: Option<Instant>,
    unchanged: bool,
    /// The part of the file that the sink is known to hold.
    settled_bytes: u64,
}

struct Queue<F> {
    slots: VecDeque<Slot<F>>,
    /// The number of the first slot.
    first: u64,
    /// The operations that may have a piece to give.
    ready: BTreeSet<u64>,
    volatile_total: u64,
}

impl<F> Queue<F> {
    fn slot(&mut self, number: u64) -> Option<&mut Slot<F>> {
        self.slots.get_mut(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }
}

/// An operation that is durable, or was passed over.
pub struct Finished {
    pub op: Op,
    pub fault: Option<String>,
    pub moved: Moved,
    /// The sink had the same bytes there already.
    pub unchanged: bool,
}

/// An operation whose attempt was given up. It holds up its lane until it is offered again.
pub struct Suspended<F> {
    pub lane: Lane,
    pub number: u64,
    pub op: Op,
    pub file: F,
    pub attempts: u32,
}

pub struct Outbox<F> {
    lanes: [Queue<F>; 2],
    transfers: HashMap<TransferId, (Lane, u64)>,
    last_transfer: TransferId,
    settled_bytes: u64,
}

impl<F> Default for Outbox<F> {
    fn default() -> Self {
        let queue = |_| Queue { slots: VecDeque::new(), first: 0, ready: BTreeSet::new(), volatile_total: 0 };
        Self { lanes: Lane::ALL.map(queue), transfers: HashMap::new(), last_transfer: 0, settled_bytes: 0 }
    }
}

impl<F: Layout> Outbox<F> {
    /// Adds an operation to the end of a lane. `fault` says why it was `Missed`.
    pub fn push(&mut self, lane: Lane, op: Op, file: Option<F>, fault: Option<String>) -> Option<Offer> {
        let queue = &mut self.lanes[lane];
        let (action, volatile_before) = (op.action.clone(), queue.volatile_total);
        queue.volatile_total += match action {
            Action::File(ref offer) if offer.size <= CHUNK_BYTES => offer.size,
            Action::Append { from, size, .. } => size - from,
            _ => 0,
        };
        let (transfer, plan, moved, started) = (None, None, Moved::default(), None);
        let slot = Slot {
            op,
            file: None,
            transfer,
            plan,
            volatile_before,
            attempts: 0,
            fault: None,
            moved,
            started,
            settled_bytes: 0,
            unchanged: false,
        };
        queue.slots.push_back(slot);
        let number = queue.first + queue.slots.len() as u64 - 1;
        self.offer(lane, number, action, file, fault)
    }

    /// Starts a new attempt at a suspended operation, unless it has finished meanwhile.
    pub fn offer(
        &mut self,
        lane: Lane,
        number: u64,
        action: Action,
        file: Option<F>,
        fault: Option<String>,
    ) -> Option<Offer> {
        let queue = &mut self.lanes[lane];
        let slot = queue.slot(number).filter(|slot| slot.transfer.is_none())?;
        self.last_transfer += 1;
        let transfer = self.last_transfer;
        slot.plan = match action {
            Action::Append { from, size, .. } => Some(Plan::unasked(from..size)),
            _ => None,
        };
        (slot.op.action, slot.transfer, slot.fault) = (action, Some(transfer), fault);
        slot.file = file.or(slot.file.take());
        let offer = Offer { lane, number, transfer, op: slot.op.clone() };
        if slot.plan.is_some() {
            queue.ready.insert(number);
        }
        self.transfers.insert(transfer, (lane, number));
        Some(offer)
    }

    fn by_transfer(&mut self, transfer: TransferId) -> Option<&mut Slot<F>> {
        let &(lane, number) = self.transfers.get(&transfer)?;
        self.lanes[lane].slot(number)
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.iter().all(|queue| queue.slots.is_empty())
    }

    /// Whether the sink has yet to say what it wants of the latest file, or to finish saying it of the first.
    pub fn awaits_answer(&self) -> bool {
        let slots = &self.lanes[Lane::Ordered].slots;
        slots.back().is_some_and(|slot| matches!(slot.op.action, Action::File(_)) && slot.plan.is_none())
            || slots.front().and_then(|slot| slot.plan.as_ref()).is_some_and(|plan| plan.remaining() > 0)
    }

    pub fn is_live(&self, transfer: TransferId) -> bool {
        self.transfers.contains_key(&transfer)
    }

    pub fn want(&mut self, want: Want) -> Result<(), Violation> {
        let Some(&(lane, number)) = self.transfers.get(&want.transfer) else { return Ok(()) };
        let Some(slot) = self.lanes[lane].slot(number) else { return Ok(()) };
        match slot.op.action {
            Action::File(ref offer) if want.from <= want.size && (offer.size..=offer.size_now).contains(&want.size) => {
            }
            _ => return Err(Violation("the sink wants bytes that were not offered")),
        }
        if slot.plan.is_none() {
            slot.settled_bytes = want.from;
            self.settled_bytes = self.settled_bytes.wrapping_add(want.from);
        }
        slot.plan.get_or_insert_with(|| Plan::new(want.from..want.size)).learn(want)?;
        self.lanes[lane].ready.insert(number);
        Ok(())
    }

    /// The pieces for one frame, earliest operation first. Empty if there is nothing to send.
    pub fn next_pieces(&mut self, lane: Lane, now: Instant) -> Vec<Piece<F>> {
        let queue = &mut self.lanes[lane];
        let volatile_limit = queue.slots.front().map_or(0, |first| first.volatile_before) + MOST_VOLATILE_BYTES;
        let (mut pieces, mut room) = (Vec::new(), CHUNK_BYTES);
        while let Some(&number) = queue.ready.first().filter(|_| pieces.len() < MAX_EXTENTS) {
            let next = match queue.slot(number) {
                Some(slot) if slot.volatile_before > volatile_limit => break,
                Some(Slot { plan: Some(plan), file: Some(file), transfer: Some(transfer), started, .. }) => {
                    started.get_or_insert(now);
                    plan.peek(file).map(|(range, treatment)| {
                        let wanted = plan.wanted.clone();
                        (Piece { transfer: *transfer, file: file.clone(), range, treatment, wanted }, plan)
                    })
                }
                _ => None,
            };
            let Some((piece, plan)) = next else {
                queue.ready.remove(&number);
                continue;
            };
            let Some(left) = room.checked_sub(piece.read_bytes()) else { break };
            room = left;
            plan.advance(piece.range.end);
            pieces.push(piece);
        }
        pieces
    }

    pub fn count_sent(&mut self, transfer: TransferId, raw_bytes: u64, wire_bytes: u64) {
        if let Some(slot) = self.by_transfer(transfer) {
            slot.moved.raw_bytes += raw_bytes;
            slot.moved.wire_bytes += wire_bytes;
        }
    }

    pub fn count_received(&mut self, piece: &Piece<F>) {
        if let Some(slot) = self.by_transfer(piece.transfer) {
            slot.settled_bytes += piece.range.end - piece.range.start;
            self.settled_bytes = self.settled_bytes.wrapping_add(piece.range.end - piece.range.start);
        }
    }

    /// Bytes of unfinished operations that the sink already holds.
    pub fn settled_bytes(&self) -> u64 {
        self.settled_bytes
    }

    /// The first operation of each lane, if it is on its way, with the bytes it has left to send.
    pub fn in_progress(&self, now: Instant) -> impl Iterator<Item = (&RelPath, Moved, u64)> {
        self.lanes.iter().filter_map(move |queue| {
            let slot = queue.slots.front()?;
            Some((&slot.op.path, Moved { took: now - slot.started?, ..slot.moved }, slot.plan.as_ref()?.remaining()))
        })
    }

    pub fn suspend_transfer(&mut self, transfer: TransferId) -> Option<Suspended<F>> {
        let &(lane, number) = self.transfers.get(&transfer)?;
        self.suspend(lane, number)
    }

    /// Gives up the current attempt. `None` if there is none.
    pub fn suspend(&mut self, lane: Lane, number: u64) -> Option<Suspended<F>> {
        let slot = self.lanes[lane].slot(number)?;
        let file = slot.file.clone()?;
        self.transfers.remove(&slot.transfer.take()?);
        self.settled_bytes = self.settled_bytes.wrapping_sub(slot.settled_bytes);
        (slot.plan, slot.settled_bytes) = (None, 0);
        slot.attempts += 1;
        Some(Suspended { lane, number, op: slot.op.clone(), file, attempts: slot.attempts })
    }

    pub fn failed(&mut self, lane: Lane, number: u64, cause: String) {
        if let Some(slot) = self.lanes[lane].slot(number) {
            slot.fault.get_or_insert(cause);
            slot.plan = None;
        }
    }

    pub fn unchanged(&mut self, lane: Lane, number: u64) {
        self.lanes[lane].slot(number).into_iter().for_each(|slot| slot.unchanged = true);
    }

    pub fn durable(&mut self, lane: Lane, below: u64, now: Instant) -> Result<Vec<Finished>, Violation> {
        let queue = &mut self.lanes[lane];
        let count = below.checked_sub(queue.first).filter(|&count| count <= queue.slots.len() as u64);
        let count = count.ok_or(Violation("the sink acknowledges what was not offered"))?;
        queue.first = below;
        queue.ready = queue.ready.split_off(&below);
        let finish = |slot: Slot<F>| {
            slot.transfer.map(|transfer| self.transfers.remove(&transfer));
            let moved = Moved { took: now - slot.started.unwrap_or(now), ..slot.moved };
            self.settled_bytes = self.settled_bytes.wrapping_sub(slot.settled_bytes);
            Finished { op: slot.op, fault: slot.fault, moved, unchanged: slot.unchanged }
        };
        Ok(queue.slots.drain(..count as usize).map(finish).collect())
    }
}
