//! The source's operations, from being offered until they are durable.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::time::Instant;

use foldhash::HashMap;

use super::plan::{Layout, Piece, Plan};
use crate::telemetry::TransferFigures;
use crate::wire::control::{Action, Lane, Needless, Offer, Op, TransferId, Want};
use crate::wire::frame::MAX_EXTENTS;
use crate::wire::{CHUNK_BYTES, RelPath, Violation};

/// Says how many pieces another session has put into the frame that it began with this piece.
pub type SharedLength<'a, F> = &'a dyn Fn(&Piece<F>) -> Option<usize>;

struct Outbound<F> {
    op: Op,
    origin: Option<F>,
    holds_lane: bool,
    /// `None` between two attempts.
    transfer: Option<TransferId>,
    /// `None` until the sink has said what it wants.
    plan: Option<Plan>,
    /// The volatile bytes of all earlier operations in the lane.
    volatile_before: u64,
    attempts: u32,
    fault: Option<String>,
    moved: TransferFigures,
    started: Option<Instant>,
    needless: Option<Needless>,
    /// The part of the file that the sink is known to hold.
    settled_bytes: u64,
}

struct OutboundLane<F> {
    slots: VecDeque<Outbound<F>>,
    /// The number of the first slot.
    first: u64,
    /// The operations that may have a piece to give.
    ready: BTreeSet<u64>,
    volatile_total: u64,
}

impl<F> OutboundLane<F> {
    fn slot(&mut self, number: u64) -> Option<&mut Outbound<F>> {
        self.slots.get_mut(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }
}

impl<F: Layout> OutboundLane<F> {
    /// The next piece of the earliest operation that has one, and that operation's number.
    fn peek_piece(&mut self) -> Option<(u64, Piece<F>)> {
        loop {
            let number = *self.ready.first()?;
            if let Some(Outbound { plan: Some(plan), origin: Some(origin), transfer: Some(transfer), .. }) =
                self.slot(number)
                && let Some((range, treatment)) = plan.peek(origin)
            {
                let wanted = plan.wanted.clone();
                let base = plan.base.clone();
                let origin = origin.clone();
                return Some((number, Piece { transfer: *transfer, origin, range, treatment, wanted, base }));
            }
            self.ready.remove(&number);
        }
    }

    fn take_piece(&mut self, number: u64, piece: &Piece<F>, now: Instant) {
        if let Some(Outbound { plan: Some(plan), started, .. }) = self.slot(number) {
            started.get_or_insert(now);
            plan.advance(piece.range.end);
        }
    }

    /// Whether the sink is about to ask for one of the `count` files from `number` on.
    fn awaits_any_of(&self, number: u64, count: usize) -> bool {
        let later = self.slots.iter().skip((number - self.first) as usize);
        let mut paths = HashSet::new();
        let mut files_left = count;
        for slot in later {
            // The sink may answer only after it has published the first file, if an operation involves two names,
            // removes one, or repeats one. Waiting for such an answer would never end.
            let is_plain = matches!(slot.op.action, Action::File(_) | Action::Dir(_)) && paths.insert(&slot.op.path);
            if files_left == 0 || !is_plain {
                break;
            }
            if matches!(slot.op.action, Action::File(_)) {
                if slot.plan.is_none() && slot.transfer.is_some() && slot.fault.is_none() {
                    return true;
                }
                files_left -= 1;
            }
        }
        false
    }
}

/// An operation for the end of a lane.
pub struct Proposed<F> {
    pub op: Op,
    pub origin: Option<F>,
    /// Why the operation was `Missed`.
    pub fault: Option<String>,
    /// Later operations must wait if the origin cannot be read for now.
    pub holds_lane: bool,
}

/// The first operation of a lane, while its bytes are on their way.
pub struct Underway<'a> {
    pub path: &'a RelPath,
    pub moved: TransferFigures,
    pub left_bytes: u64,
}

/// An operation that is durable, or was passed over.
pub struct Finished {
    pub op: Op,
    pub fault: Option<String>,
    pub moved: TransferFigures,
    pub needless: Option<Needless>,
}

/// An operation whose attempt was given up, and which holds up its lane until it is offered again.
pub struct Suspended<F> {
    pub lane: Lane,
    pub number: u64,
    pub op: Op,
    pub origin: F,
    pub holds_lane: bool,
    pub attempts: u32,
}

pub struct Outbox<F> {
    lanes: [OutboundLane<F>; 2],
    transfers: HashMap<TransferId, (Lane, u64)>,
    last_transfer: TransferId,
    settled_bytes: u64,
    /// Origins that are no longer needed. Dropping one may close a file, which is left to the caller.
    spent: Vec<F>,
}

impl<F> Default for Outbox<F> {
    fn default() -> Self {
        let queue = |_| OutboundLane { slots: VecDeque::new(), first: 0, ready: BTreeSet::new(), volatile_total: 0 };
        Self {
            lanes: Lane::ALL.map(queue),
            transfers: HashMap::default(),
            last_transfer: 0,
            settled_bytes: 0,
            spent: Vec::new(),
        }
    }
}

impl<F: Layout> Outbox<F> {
    pub fn push(&mut self, lane: Lane, Proposed { op, origin, fault, holds_lane }: Proposed<F>) -> Option<Offer> {
        let queue = &mut self.lanes[lane];
        let action = op.action.clone();
        let slot = Outbound {
            op,
            origin: None,
            holds_lane,
            transfer: None,
            plan: None,
            volatile_before: queue.volatile_total,
            attempts: 0,
            fault: None,
            moved: TransferFigures::default(),
            started: None,
            settled_bytes: 0,
            needless: None,
        };
        queue.volatile_total += match &action {
            Action::File(offer) if offer.size <= CHUNK_BYTES => offer.size,
            Action::Append { from, size, .. } => size - from,
            _ => 0,
        };
        queue.slots.push_back(slot);
        let number = queue.first + queue.slots.len() as u64 - 1;
        self.offer(lane, number, action, origin, fault)
    }

    /// Starts a new attempt at a suspended operation, unless it has finished meanwhile.
    pub fn offer(
        &mut self,
        lane: Lane,
        number: u64,
        action: Action,
        origin: Option<F>,
        fault: Option<String>,
    ) -> Option<Offer> {
        let queue = &mut self.lanes[lane];
        let slot = queue.slot(number).filter(|slot| slot.transfer.is_none())?;
        self.last_transfer += 1;
        let transfer = self.last_transfer;
        slot.plan = action.unasked_range().map(Plan::unasked);
        slot.op.action = action;
        slot.transfer = Some(transfer);
        slot.fault = fault;
        slot.origin = origin.or(slot.origin.take());
        let offer = Offer { lane, number, transfer, op: slot.op.clone() };
        if slot.plan.is_some() {
            queue.ready.insert(number);
        }
        self.transfers.insert(transfer, (lane, number));
        Some(offer)
    }

    fn by_transfer(&mut self, transfer: TransferId) -> Option<&mut Outbound<F>> {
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

    pub fn want(&mut self, want: Want, now: Instant) -> Result<(), Violation> {
        let Some(&(lane, number)) = self.transfers.get(&want.transfer) else { return Ok(()) };
        let Some(slot) = self.lanes[lane].slot(number) else { return Ok(()) };
        let was_offered = match &slot.op.action {
            Action::File(offer) => {
                !offer.is_eager
                    && offer.link.is_none()
                    && want.from <= want.size
                    && (offer.size..=offer.size_now).contains(&want.size)
            }
            Action::Block(block) => block.compare && want.from == 0 && want.size == block.bytes,
            _ => false,
        };
        if !was_offered {
            return Err(Violation("the sink wants bytes that were not offered"));
        }
        if slot.plan.is_none() {
            slot.settled_bytes = want.from;
            self.settled_bytes = self.settled_bytes.wrapping_add(want.from);
        }
        slot.plan.get_or_insert_with(|| Plan::new(want.from..want.size)).learn(want, now)?;
        self.lanes[lane].ready.insert(number);
        Ok(())
    }

    /// The pieces for one frame, earliest operation first. Empty if there is nothing to send.
    ///
    /// Frames begin and end where another session's did, so that the two can share them.
    pub fn next_pieces(
        &mut self,
        lane: Lane,
        window_bytes: u64,
        shared_length: SharedLength<'_, F>,
        now: Instant,
    ) -> Vec<Piece<F>> {
        let queue = &mut self.lanes[lane];
        // Small files and appends are not resumed, so a crash loses those that are not yet durable.
        // Together with the frames in flight, this keeps what is repeated under two windows.
        let volatile_limit = queue.slots.front().map_or(0, |first| first.volatile_before) + window_bytes / 4 * 3;
        let mut pieces = Vec::new();
        let mut most_pieces = MAX_EXTENTS;
        let mut room = CHUNK_BYTES;
        while pieces.len() < most_pieces
            && let Some((number, piece)) = queue.peek_piece()
        {
            let length = if piece.origin.travels_alone() { Some(1) } else { shared_length(&piece) };
            let may_begin = queue.slot(number).is_some_and(|slot| slot.volatile_before <= volatile_limit);
            match length {
                Some(_) if !pieces.is_empty() => break,
                Some(length) if !may_begin || queue.awaits_any_of(number, length) => break,
                Some(length) => most_pieces = length,
                // A shared frame that has begun is finished.
                None if !may_begin && most_pieces == MAX_EXTENTS => break,
                None => {}
            }
            let Some(left) = room.checked_sub(piece.read_bytes()) else { break };
            room = left;
            queue.take_piece(number, &piece, now);
            pieces.push(piece);
        }
        pieces
    }

    /// How many of the lane's operations are unfinished.
    pub fn count(&self, lane: Lane) -> usize {
        self.lanes[lane].slots.len()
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
        } else {
            // The attempt is over, so the piece may be the last that holds its origin.
            self.spent.push(piece.origin.clone());
        }
    }

    /// Call after `count_received` and `durable`, and drop the result where blocking does no harm.
    pub fn take_spent(&mut self) -> Vec<F> {
        std::mem::take(&mut self.spent)
    }

    /// Bytes of unfinished operations that the sink already holds.
    pub fn settled_bytes(&self) -> u64 {
        self.settled_bytes
    }

    pub fn underway(&self, now: Instant) -> impl Iterator<Item = Underway<'_>> {
        self.lanes.iter().filter_map(move |queue| {
            let slot = queue.slots.front()?;
            let moved = TransferFigures { took: now - slot.started?, ..slot.moved };
            Some(Underway { path: &slot.op.path, moved, left_bytes: slot.plan.as_ref()?.remaining() })
        })
    }

    pub fn suspend_transfer(&mut self, transfer: TransferId) -> Option<Suspended<F>> {
        let &(lane, number) = self.transfers.get(&transfer)?;
        self.suspend(lane, number)
    }

    /// Gives up the current attempt. `None` if there is none.
    pub fn suspend(&mut self, lane: Lane, number: u64) -> Option<Suspended<F>> {
        let slot = self.lanes[lane].slot(number)?;
        let origin = slot.origin.clone()?;
        self.transfers.remove(&slot.transfer.take()?);
        self.settled_bytes = self.settled_bytes.wrapping_sub(slot.settled_bytes);
        slot.plan = None;
        slot.settled_bytes = 0;
        slot.attempts += 1;
        Some(Suspended {
            lane,
            number,
            op: slot.op.clone(),
            origin,
            holds_lane: slot.holds_lane,
            attempts: slot.attempts,
        })
    }

    pub fn failed(&mut self, lane: Lane, number: u64, cause: String) {
        if let Some(slot) = self.lanes[lane].slot(number) {
            slot.fault.get_or_insert(cause);
            slot.plan = None;
        }
    }

    pub fn unchanged(&mut self, lane: Lane, number: u64, why: Needless) {
        if let Some(slot) = self.lanes[lane].slot(number) {
            slot.needless = Some(why);
        }
    }

    pub fn durable(&mut self, lane: Lane, below: u64, now: Instant) -> Result<Vec<Finished>, Violation> {
        let queue = &mut self.lanes[lane];
        let count = below.checked_sub(queue.first).filter(|&count| count <= queue.slots.len() as u64);
        let count = count.ok_or(Violation("the sink acknowledges what was not offered"))?;
        queue.first = below;
        queue.ready = queue.ready.split_off(&below);
        let finish = |slot: Outbound<F>| {
            if let Some(transfer) = slot.transfer {
                self.transfers.remove(&transfer);
            }
            let moved = TransferFigures { took: now - slot.started.unwrap_or(now), ..slot.moved };
            self.settled_bytes = self.settled_bytes.wrapping_sub(slot.settled_bytes);
            self.spent.extend(slot.origin);
            Finished { op: slot.op, fault: slot.fault, moved, needless: slot.needless }
        };
        Ok(queue.slots.drain(..count as usize).map(finish).collect())
    }
}
