//! The port through which bytes leave the engine.
//!
//! A sink takes each operation through four steps of its [`Target`]:
//!
//! | Step | Order | Thread |
//! |---|---|---|
//! | `prepare`: say what is here already | After earlier operations on the same path are published | Blocking |
//! | `write`: take a frame's bytes | Any, several at once | A receiver |
//! | `publish`: make complete operations visible | The lane's | Blocking, one batch at a time |
//! | `sync`: make what is published durable | The lane's | Blocking, while the next batch is published |
//!
//! A target that is sent only blocks, and no files, can implement the smaller `blocks::BlockWriter` instead.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use crate::codec::Codec;
use crate::io::Buffer;
use crate::store;
use crate::telemetry::TransferFigures;
use crate::wire::control::{Action, Halt, Lane, Needless, Offer, Op, Want};
use crate::wire::delta::Wish;
use crate::wire::frame::Extent;
use crate::wire::{RelPath, Violation};

/// Where one session's bytes land.
#[expect(async_fn_in_trait, reason = "no task changes threads")]
pub trait Target: Send + Sync + Sized + 'static {
    /// What the target remembers of one attempt at one operation.
    type State: Default + Send + Sync;
    /// What is published and not yet durable.
    type Unsynced: Default + Send;

    /// The target stores frames as they travelled, so the sink checks their proof and does not decode them.
    const KEEPS_FRAMES: bool = false;

    /// Refuses an operation that this target never takes. That ends the session.
    fn check(&self, op: &Op) -> Result<(), Violation>;

    /// Whether the target holds nothing when the session begins. It may block.
    fn is_empty(&self) -> bool {
        false
    }

    /// Tells `wants` what is missing of each operation, or that the operation has failed.
    fn prepare(&self, batch: &[Attempt<Self>], wants: &mut dyn Wants<Self::State>);

    /// The marks that a sound wish asks for. Only a target whose wants name a base needs this. It may block.
    fn outline(_incoming: &Attempt<Self>, _wish: &Wish) -> Vec<u8> {
        Vec::new()
    }

    /// Takes the bytes of a frame that has passed its hashes. A fault goes to [`Incoming::fail`].
    async fn write(self: &Arc<Self>, frame: ReceivedFrame<Self::State>);

    /// Publishes a batch of complete or failed operations in order, as far as it can.
    fn publish(&self, lane: Lane, batch: &[Attempt<Self>]) -> Published<Self::Unsynced>;

    /// Adds a later batch to what awaits a sync. It must not block.
    fn merge(_earlier: &mut Self::Unsynced, _later: Self::Unsynced) {}

    /// After this the source is told that the operations are durable. An error ends the session.
    fn sync(&self, _lane: Lane, _unsynced: Self::Unsynced) -> Result<(), Halt> {
        Ok(())
    }

    /// Hears that every byte below `offset` is written. It must not block.
    fn note_complete_below(&self, _incoming: &Attempt<Self>, _offset: u64) {}

    /// Gives up the space that `later` operations hold, after one halted for lack of it.
    fn make_room(&self, _later: &[Attempt<Self>]) {}

    /// Hears, now and then, of the operations that have been arriving for a while.
    fn log_progress(&self, _slow: &[Attempt<Self>]) {}

    /// Hears what was published and will never be synced, because the session has ended.
    fn abandon(&self, _unsynced: Self::Unsynced) {}
}

pub type Attempt<T> = Arc<Incoming<<T as Target>::State>>;

/// Carries a target's answers to the source.
pub trait Wants<S> {
    /// Queues one [`Want`]. One that is not the last of its operation is sent at once.
    fn push(&mut self, incoming: &Arc<Incoming<S>>, want: Want);

    /// Sends what is queued. Call it before slow work.
    fn flush(&mut self);

    /// The operation gets no bytes, and is handed to `publish` with this fault.
    fn fail(&mut self, incoming: &Arc<Incoming<S>>, fault: store::Error);
}

/// How much of an operation has arrived, and since when.
#[derive(Clone, Copy, Default)]
pub struct Inflow {
    pub moved: TransferFigures,
    pub started: Option<Instant>,
}

/// One attempt at one operation, as the steps of a sink share it.
pub struct Incoming<S> {
    pub offer: Offer,
    pub state: S,
    pub(super) inflow: Mutex<Inflow>,
    /// The size that the target asked for.
    pub(super) wanted_bytes: OnceLock<u64>,
    fault: OnceLock<store::Error>,
    is_abandoned: AtomicBool,
}

impl<S> Incoming<S> {
    pub(super) fn new(offer: Offer, state: S) -> Self {
        Self {
            offer,
            state,
            inflow: Mutex::default(),
            wanted_bytes: OnceLock::new(),
            fault: OnceLock::new(),
            is_abandoned: false.into(),
        }
    }

    /// The bytes that frames may carry. `None` if there are none, or the target has yet to ask for them.
    pub fn bounds(&self) -> Option<Range<u64>> {
        let action: &Action = &self.offer.op.action;
        action.unasked_range().or_else(|| Some(0..*self.wanted_bytes.get()?))
    }

    pub fn inflow(&self) -> Inflow {
        *self.inflow.lock()
    }

    /// Only the first fault is kept.
    pub fn fail(&self, fault: store::Error) {
        let _ = self.fault.set(fault);
    }

    pub fn fault(&self) -> Option<&store::Error> {
        self.fault.get()
    }

    pub(super) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    /// Whether the attempt was replaced or the session has ended.
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }
}

pub struct ReceivedFrame<S> {
    /// `Stored`, unless the target keeps frames.
    pub codec: Codec,
    pub buffer: Buffer,
    /// The extents whose attempts are still wanted.
    pub deliveries: Vec<Delivery<S>>,
}

pub struct Delivery<S> {
    pub incoming: Arc<Incoming<S>>,
    pub extent: Extent,
    /// Where the extent's bytes lie in the frame's buffer. Empty for a hole, and for bytes that the target has.
    pub place: Range<usize>,
}

/// What stopped a batch short.
pub enum Stop {
    /// The next operation must be offered again.
    Redo,
    /// The next operation met a fault that may pass, and nothing may overtake it.
    Halt { halt: Halt, lacks_space: bool },
}

/// An operation that was passed over.
pub struct PassedOver {
    pub number: u64,
    pub cause: String,
}

#[derive(Default)]
pub struct Published<U> {
    /// How many operations of the batch are done with, failed ones included.
    pub count: usize,
    pub stop: Option<Stop>,
    pub failures: Vec<PassedOver>,
    /// The operations that had nothing to do, by number.
    pub unchanged: Vec<(u64, Needless)>,
    /// Warnings for the source's user.
    pub notices: Vec<String>,
    /// The topmost of the directories that the batch has made.
    pub made_dirs: Vec<RelPath>,
    pub unsynced: U,
}
