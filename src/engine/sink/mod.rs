//! The receiving end of a session.

mod assemble;
mod coordinator;
mod destination;
mod incoming;
mod prepare;
mod publish;
mod publish_bytes;
mod publish_names;
mod publisher;
mod receive;
mod sync;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::sync::{Semaphore, mpsc, watch};

pub use coordinator::{Driver, Ended};
pub use destination::{Destination, Policy};
use incoming::Incoming;
pub use receive::RECEIVED_BYTES;

use super::Receivers;
use crate::link::Parked;
use crate::store;
use crate::wire::RelPath;
use crate::wire::control::{Action, FrameId, Lane, Op, StreamId, TransferId, Want};
use crate::wire::request::{Answer, Call};

/// Each holds a chunk buffer. This many keep a 10 Gbit/s link busy while the disk flushes.
const MOST_WRITES_IN_FLIGHT: usize = 32;

/// Answers the source's questions, on the blocking pool.
pub type Answerer = Arc<dyn Fn(Call) -> Result<Answer, String> + Send + Sync>;

enum Event {
    Wanted(Vec<(Arc<Incoming>, Want)>),
    /// The operation has a fault, which is noted in it.
    Faulted(Arc<Incoming>),
    PrepareDone(Lane),
    Written(FrameId, Vec<(Arc<Incoming>, Range<u64>)>),
    Undecodable(FrameId),
    Published(Lane, Box<publish::Published>),
    Synced(Lane, store::Result<()>),
    Answered(u64, Result<Answer, String>),
}

/// What the coordinator, the receivers and the pool have in common.
struct Shared {
    destination: Arc<Destination>,
    /// Unbounded in type only: the window and `writes` bound what can be waiting.
    events: mpsc::UnboundedSender<Event>,
    transfers: Mutex<HashMap<TransferId, Arc<Incoming>>>,
    /// The latest transfer offered. A frame can overtake its offer.
    offered: watch::Sender<TransferId>,
    /// Frames that a receiver has verified and is writing, or has written.
    claimed: Mutex<RangeSet<FrameId>>,
    writes: Arc<Semaphore>,
    streams: Mutex<HashMap<StreamId, Arc<receive::Activity>>>,
    /// Set when a sync fails. Nothing is published after that.
    sync_failed: AtomicBool,
    messages_heard: AtomicU64,
    /// The paths whose latest operation failed, with the cause.
    failing: Mutex<BTreeMap<RelPath, String>>,
    /// For each lane, the latest operation that was offered again because a name was missing.
    last_retried: Mutex<[Option<u64>; 2]>,
}

impl Shared {
    fn note_outcome(&self, op: &Op, failure: Option<&store::Error>) {
        const MOST_LISTED: usize = 1000;
        let mut failing = self.failing.lock();
        match (failure, &op.action) {
            (Some(error), _) if failing.len() < MOST_LISTED => drop(failing.insert(op.path.clone(), error.to_string())),
            (Some(_), _) | (None, Action::Expect | Action::Missed) => {}
            (None, Action::Rename { from, .. }) => failing.retain(|path, _| !path.is_within(from)),
            (None, _) => drop(failing.remove(&op.path)),
        }
    }
}

/// A handle on a session, for attaching its streams.
#[derive(Clone)]
pub struct Sink(Arc<Shared>);

impl Sink {
    pub fn new(destination: Arc<Destination>, window: usize, answerer: Answerer) -> (Self, Driver) {
        let (events, inbox) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            destination,
            events,
            transfers: Mutex::default(),
            offered: watch::Sender::new(0),
            claimed: Mutex::default(),
            writes: Arc::new(Semaphore::new(MOST_WRITES_IN_FLIGHT)),
            streams: Mutex::default(),
            sync_failed: AtomicBool::new(false),
            last_retried: Mutex::default(),
            messages_heard: AtomicU64::new(0),
            failing: Mutex::default(),
        });
        (Self(shared.clone()), Driver { shared, inbox, window, answerer })
    }

    pub fn failing(&self) -> Vec<(RelPath, String)> {
        self.0.failing.lock().clone().into_iter().collect()
    }

    /// Rises for as long as the source is alive.
    pub fn messages_heard(&self) -> u64 {
        self.0.messages_heard.load(Relaxed)
    }

    /// Takes frames from `link` until it fails or the session ends, and returns why.
    pub async fn serve_stream(&self, receivers: &Receivers, number: u8, id: StreamId, link: Parked) -> io::Error {
        let receiving = async {
            let (worker, shared) = (receivers.serving(number)?, self.0.clone());
            let own = worker.clone();
            worker.run(async move || receive::receive_frames(link.resume(Arc::default())?, id, shared, own).await).await
        };
        tokio::select! {
            Err(error) = receiving => error,
            () = self.0.events.closed() => io::Error::other("the session ended"),
        }
    }
}
