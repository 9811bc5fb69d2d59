//! One lane at the sink: which operations to prepare, publish and sync next.
//!
//! An operation is prepared once earlier ones have stopped touching its path, published once it and
//! all before it are complete, and acknowledged once that is synced. Each of the three stages works
//! on one batch at a time, and they overlap.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use rangemap::RangeSet;

use crate::wire::control::{Action, Ahead, Offer, Op, TransferId};
use crate::wire::{CHUNK_BYTES, MAX_FILE_BYTES, RelPath, Violation};

const MOST_PER_BATCH: usize = 2048;
/// An honest source leaves far fewer gaps, because its window is bounded.
const MOST_GAPS: usize = 1 << 14;

struct Inbound {
    /// `None` while waiting to be offered again.
    transfer: Option<TransferId>,
    /// The bytes still to come. `None` until the operation is prepared.
    missing: Option<RangeSet<u64>>,
    complete_at: Option<Instant>,
    /// The operation may be prepared once all operations below this number are published.
    after: u64,
    /// A renamed directory is published alone, and nothing overlaps its sync.
    barrier: bool,
    /// The operation is a file that comes unasked. Such a file is prepared as it is published, so `after` holds for that.
    is_eager: bool,
    paths: Vec<RelPath>,
}

/// The unpublished operations on one path. Each figure is one past the number of the last such operation.
#[derive(Default)]
struct Touched {
    itself: u64,
    /// Only the operations that also affect what lies under the path.
    subtree: u64,
}

#[derive(Debug, PartialEq)]
pub enum Offered {
    Accepted {
        replaces: Option<TransferId>,
    },
    /// The earlier attempt is already being published.
    Ignored,
}

#[derive(Default)]
pub struct Inbox {
    window: usize,
    /// How many operations may be published and not yet durable. Each holds a file open.
    most_unsynced: usize,
    /// Every operation that is not yet published.
    slots: VecDeque<Inbound>,
    published: u64,
    durable: u64,
    publishing: usize,
    syncing: Option<u64>,
    barrier_unsynced: bool,
    touched: HashMap<RelPath, Touched>,
    /// Each operation's `after`, and its number.
    unprepared: BTreeSet<(u64, u64)>,
}

fn paths_of(op: &Op) -> Vec<RelPath> {
    match &op.action {
        Action::Nothing => vec![],
        Action::Rename { from: other, .. } | Action::Supersede { by: other, .. } => {
            vec![op.path.clone(), other.clone()]
        }
        _ => vec![op.path.clone()],
    }
}

fn is_barrier(op: &Op) -> bool {
    matches!(op.action, Action::Rename { is_dir: true, .. })
}

impl Inbox {
    pub fn new(window: usize) -> Self {
        Self { window, most_unsynced: window, ..Self::default() }
    }

    pub fn with_most_unsynced(self, most_unsynced: usize) -> Self {
        Self { most_unsynced, ..self }
    }

    fn slot(&mut self, number: u64) -> Option<&mut Inbound> {
        self.slots.get_mut(usize::try_from(number.checked_sub(self.published)?).ok()?)
    }

    fn attempt(&mut self, number: u64, transfer: TransferId) -> Option<&mut Inbound> {
        self.slot(number).filter(|slot| slot.transfer == Some(transfer))
    }

    pub fn offer(&mut self, offer: &Offer, now: Instant) -> Result<Offered, Violation> {
        let Offer { number, transfer, ref op, .. } = *offer;
        let needs = match op.action {
            Action::File(ref file) if file.link.is_some() => Some(0..0),
            Action::File(ref file)
                if file.is_eager
                    && file.size == file.size_now
                    && file.size <= if file.changes_since().is_some() { MAX_FILE_BYTES } else { CHUNK_BYTES } =>
            {
                Some(0..file.size)
            }
            Action::File(ref file)
                if !file.is_eager && file.size <= file.size_now && file.size_now <= MAX_FILE_BYTES =>
            {
                None
            }
            Action::Append { from, size, .. } if from <= size && size <= MAX_FILE_BYTES => Some(from..size),
            Action::Block(block) if block.bytes > 0 && block.range().end <= MAX_FILE_BYTES => op.action.unasked_range(),
            Action::Ahead(Ahead { ref range, size, .. })
                if [range.start, range.end, size, MAX_FILE_BYTES].is_sorted() =>
            {
                Some(range.clone())
            }
            Action::File(_) | Action::Append { .. } | Action::Block(_) | Action::Ahead(_) => {
                return Err(Violation("a file's sizes are impossible"));
            }
            _ => Some(0..0),
        };
        if number < self.published + self.publishing as u64 {
            return Ok(Offered::Ignored);
        }
        if number == self.published + self.slots.len() as u64 {
            self.add(offer)?;
        }
        let slot = self.slot(number).ok_or(Violation("an operation is out of sequence"))?;
        if paths_of(op) != slot.paths || is_barrier(op) != slot.barrier {
            return Err(Violation("an operation is offered again for another path"));
        }
        let replaces = slot.transfer.replace(transfer);
        let after = slot.after;
        slot.is_eager = matches!(&op.action, Action::File(file) if file.is_eager);
        slot.missing = None;
        slot.complete_at = None;
        self.unprepared.remove(&(after, number));
        match needs {
            Some(range) => self.prepared(number, transfer, range, now),
            None => drop(self.unprepared.insert((after, number))),
        }
        Ok(Offered::Accepted { replaces })
    }

    fn add(&mut self, Offer { number, op, .. }: &Offer) -> Result<(), Violation> {
        if number - self.durable >= self.window as u64 {
            return Err(Violation("more operations are outstanding than the window allows"));
        }
        let paths = paths_of(op);
        if paths.iter().any(|path| path.is_root() || path.is_reserved()) {
            return Err(Violation("an operation names the root or a reserved path"));
        }
        let above = op.path.parent().ancestry().filter_map(|dir| self.touched.get(&dir).map(|last| last.subtree));
        // The blocks of one sequence never overlap, so none has to wait for another.
        let same = self.touched.get(&op.path).filter(|_| !matches!(op.action, Action::Block(_)));
        let after = above.chain(same.map(|last| last.itself)).max().unwrap_or(0);
        for path in &paths {
            let last = self.touched.entry(path.clone()).or_default();
            last.itself = number + 1;
            if matches!(op.action, Action::Rename { .. } | Action::Delete) {
                last.subtree = number + 1;
            }
        }

        self.slots.push_back(Inbound {
            transfer: None,
            missing: None,
            complete_at: None,
            after,
            barrier: is_barrier(op),
            is_eager: false,
            paths,
        });
        Ok(())
    }

    pub fn next_to_prepare(&mut self, most: usize) -> Vec<TransferId> {
        // While a renamed directory is being synced, the ledger does not show it yet.
        let free = self.unprepared.iter().take_while(|(after, _)| *after <= self.published && !self.barrier_unsynced);
        let mut batch: Vec<_> = free.take(most).copied().collect();
        batch.sort_by_key(|&(_, number)| number);
        batch.retain(|key| self.unprepared.remove(key));
        batch.into_iter().filter_map(|(_, number)| self.slot(number)?.transfer).collect()
    }

    /// The sink knows which bytes it needs. Saying so again changes nothing.
    pub fn prepared(&mut self, number: u64, transfer: TransferId, needs: Range<u64>, now: Instant) {
        if let Some(slot) = self.attempt(number, transfer).filter(|slot| slot.missing.is_none()) {
            slot.complete_at = slot.complete_at.or(needs.is_empty().then_some(now));
            slot.missing = Some(std::iter::once(needs).filter(|range| !range.is_empty()).collect());
        }
    }

    /// Returns the offset below which the file is now complete.
    pub fn arrived(
        &mut self,
        number: u64,
        transfer: TransferId,
        range: Range<u64>,
        now: Instant,
    ) -> Result<u64, Violation> {
        let Some(slot) = self.attempt(number, transfer) else { return Ok(0) };
        let wanted = |missing: &&mut RangeSet<u64>| {
            missing.len() < MOST_GAPS && missing.get(&range.start).is_some_and(|gap| range.end <= gap.end)
        };
        let missing =
            slot.missing.as_mut().filter(wanted).ok_or(Violation("a frame carries bytes that were not wanted"))?;
        missing.remove(range);
        slot.complete_at = slot.complete_at.or(missing.is_empty().then_some(now));
        Ok(missing.first().map_or(u64::MAX, |gap| gap.start))
    }

    /// The operation has a fault, so there is no point in waiting for its bytes.
    pub fn give_up(&mut self, number: u64, transfer: TransferId, now: Instant) {
        if let Some(slot) = self.attempt(number, transfer) {
            slot.complete_at.get_or_insert(now);
        }
    }

    /// Complete operations in order, each with the time since which it has been waiting.
    pub fn next_to_publish(&mut self) -> Vec<(TransferId, Instant)> {
        let barrier = self.slots.front().is_some_and(|slot| slot.barrier);
        if self.publishing > 0 || self.barrier_unsynced || (barrier && self.durable < self.published) {
            return Vec::new();
        }
        let fits = |slot: &&Inbound| slot.barrier == barrier && (!slot.is_eager || slot.after <= self.published);
        let room = self.most_unsynced.saturating_sub((self.published - self.durable) as usize);
        let run = self.slots.iter().take(if barrier { 1 } else { room.min(MOST_PER_BATCH) }).take_while(fits);
        let batch: Vec<_> = run.map_while(|slot| slot.transfer.zip(slot.complete_at)).collect();
        self.publishing = batch.len();
        batch
    }

    /// The first `count` of the batch are published.
    pub fn published(&mut self, count: usize) {
        self.publishing = 0;
        for slot in self.slots.drain(..count) {
            self.published += 1;
            self.barrier_unsynced |= slot.barrier;
            for path in slot.paths {
                if self.touched.get(&path).is_some_and(|last| last.itself == self.published) {
                    self.touched.remove(&path);
                }
            }
        }
    }

    /// The first unpublished operation must be offered again. Returns its number.
    pub fn await_new_offer(&mut self) -> Option<u64> {
        let slot = self.slots.front_mut()?;
        slot.transfer = None;
        slot.complete_at = None;
        Some(self.published)
    }

    /// Whether to sync everything published so far.
    pub fn begin_sync(&mut self) -> bool {
        let due = self.syncing.is_none() && self.durable < self.published;
        if due {
            self.syncing = Some(self.published);
        }
        due
    }

    /// Returns the number below which all is durable.
    pub fn synced(&mut self) -> u64 {
        self.durable = self.syncing.take().unwrap_or(self.durable);
        self.barrier_unsynced &= self.durable < self.published;
        self.durable
    }
}
