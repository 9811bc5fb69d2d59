//! What a sink's coordinator, its receivers and its blocking steps have in common.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::sync::{Semaphore, mpsc, watch};

use crate::engine::placement::Receivers;
use crate::engine::target::{Attempt, Published, Target, Wants};
use crate::store;
use crate::wire::control::{FrameId, Halt, Lane, StreamId, TransferId, Want};

/// Each write holds a chunk buffer. This many keep a 10 Gbit/s link busy while the disk flushes.
const MOST_WRITES_IN_FLIGHT: usize = 32;
/// One frame is being decoded, and the next is ready. Each holds up to two chunk buffers.
const FRAMES_PER_DECODER: usize = 2;
/// Answers for small files go in bundles, because each alone would cost both ends a wake-up.
const WANTS_AT_ONCE: usize = 128;

pub(super) enum SinkEvent<T: Target> {
    Wanted(Vec<(Attempt<T>, Want)>),
    /// The operation has a fault, which is noted in its attempt.
    Faulted(Attempt<T>),
    PrepareDone(Lane),
    /// Whether the target was empty when the session began.
    Surveyed {
        is_empty: bool,
    },
    Written(FrameId, Vec<(Attempt<T>, Range<u64>)>),
    Undecodable(FrameId),
    /// The answer to the list of wishes with this id.
    Outlined(u64, Vec<Vec<u8>>),
    Published(Lane, Box<Published<T::Unsynced>>),
    Synced(Lane, Result<(), Halt>),
}

/// Signs of life from one stream, which the heartbeat reports.
#[derive(Default)]
pub(super) struct StreamActivity {
    pub received_bytes: Arc<AtomicU64>,
    /// Frames that have arrived and wait for the target, which is no fault of the link.
    pub busy_frames: AtomicU64,
    /// The sum of `busy_frames` over all heartbeats.
    pub busy_ticks: AtomicU64,
}

pub(super) struct SinkState<T: Target> {
    pub target: Arc<T>,
    /// Unbounded in type only: the window and `writes` bound what can be waiting.
    pub events: mpsc::UnboundedSender<SinkEvent<T>>,
    pub transfers: Mutex<HashMap<TransferId, Attempt<T>>>,
    /// The latest transfer offered. A frame can overtake its offer.
    pub offered: watch::Sender<TransferId>,
    /// Frames that a receiver has verified and is writing, or has written.
    pub claimed: Mutex<RangeSet<FrameId>>,
    pub writes: Arc<Semaphore>,
    /// A frame holds a permit from when it goes to the decoder threads until its write starts.
    pub decodes: Arc<Semaphore>,
    pub receivers: Arc<Receivers>,
    pub streams: Mutex<HashMap<StreamId, Arc<StreamActivity>>>,
    /// What the streams that have ended received.
    pub closed_stream_bytes: AtomicU64,
    pub messages_heard: AtomicU64,
    pub wanted_streams: watch::Sender<Option<u8>>,
}

impl<T: Target> SinkState<T> {
    pub fn new(target: Arc<T>, events: mpsc::UnboundedSender<SinkEvent<T>>, receivers: Arc<Receivers>) -> Self {
        Self {
            target,
            events,
            transfers: Mutex::default(),
            offered: watch::Sender::new(0),
            claimed: Mutex::default(),
            writes: Arc::new(Semaphore::new(MOST_WRITES_IN_FLIGHT)),
            decodes: Arc::new(Semaphore::new(FRAMES_PER_DECODER * receivers.decoder_count())),
            receivers,
            streams: Mutex::default(),
            closed_stream_bytes: AtomicU64::new(0),
            messages_heard: AtomicU64::new(0),
            wanted_streams: watch::Sender::new(None),
        }
    }

    /// An event for a session that has ended is dropped, because nothing waits for it.
    pub fn report(&self, event: SinkEvent<T>) {
        let _ = self.events.send(event);
    }
}

/// Bundles a target's wants on their way to the coordinator.
pub(super) struct WantBundle<'a, T: Target> {
    pub state: &'a SinkState<T>,
    pub wants: Vec<(Attempt<T>, Want)>,
}

impl<T: Target> Wants<T::State> for WantBundle<'_, T> {
    fn push(&mut self, incoming: &Attempt<T>, want: Want) {
        incoming.wanted_bytes.get_or_init(|| want.size);
        let is_last = want.last;
        self.wants.push((incoming.clone(), want));
        if !is_last || self.wants.len() >= WANTS_AT_ONCE {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if !self.wants.is_empty() {
            self.state.report(SinkEvent::Wanted(std::mem::take(&mut self.wants)));
        }
    }

    fn fail(&mut self, incoming: &Attempt<T>, fault: store::Error) {
        incoming.fail(fault);
        self.state.report(SinkEvent::Faulted(incoming.clone()));
    }
}
