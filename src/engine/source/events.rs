//! What other threads tell a source's coordinator.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::stream_set::OpenStream;
use super::wishes::FrameWishes;
use crate::engine::origin::{Origin, Renewal, Spoil};
use crate::wire::control::{FrameId, Halt, Lane, Op, StreamId, TransferId};
use crate::wire::frame::Header;
use crate::wire::request::{Answer, Call};

/// An operation for a source to offer.
pub struct Submission {
    pub op: Op,
    pub origin: Option<Arc<dyn Origin>>,
    /// Why the operation was `Missed`.
    pub fault: Option<String>,
    /// Later operations must wait if the origin cannot be read for now.
    pub holds_lane: bool,
}

impl Submission {
    /// An operation that carries no bytes.
    pub fn plain(op: Op) -> Self {
        Self { op, origin: None, fault: None, holds_lane: true }
    }

    pub fn with_bytes(op: Op, origin: impl Origin + 'static) -> Self {
        Self { origin: Some(Arc::new(origin)), ..Self::plain(op) }
    }

    pub fn with_fault(self, fault: Option<String>) -> Self {
        Self { fault, ..self }
    }

    pub fn carries_bytes(&self) -> bool {
        self.origin.is_some()
    }
}

/// A request for the sink, and where its answer goes.
pub(super) struct Question {
    pub call: Call,
    pub answer: oneshot::Sender<Result<Answer, String>>,
}

pub(super) enum SourceEvent {
    Submit(Lane, Vec<Submission>),
    Ask(Question),
    /// An encoded note for the sink's owner.
    Tell(Vec<u8>),
    StreamUp(OpenStream),
    StreamDown(StreamId),
    /// The frame waits for the sink, and keeps so many bytes meanwhile.
    Narrowing(FrameId, u64),
    Wish(FrameWishes),
    Taken(FrameId, StreamId),
    Sent(StreamId, Header),
    Dropped(FrameId),
    Spoiled(TransferId, Spoil),
    /// An origin cannot be read for now, and nothing may overtake it.
    Halted(Halt),
    /// The next attempt at a suspended operation, or why there is none.
    Renewed {
        lane: Lane,
        number: u64,
        outcome: Result<Renewal, String>,
    },
}

/// Unbounded in type only: the window and the frame budget bound what can be waiting.
#[derive(Clone)]
pub(super) struct EventSender {
    waking: mpsc::UnboundedSender<SourceEvent>,
    /// Events that are not worth waking the coordinator for. It takes them ahead of the next that is.
    quiet: Arc<Mutex<Vec<SourceEvent>>>,
}

impl EventSender {
    pub fn new(waking: mpsc::UnboundedSender<SourceEvent>) -> Self {
        Self { waking, quiet: Arc::default() }
    }

    /// An event for a session that has ended is dropped, because nothing waits for it.
    pub fn send(&self, event: SourceEvent) {
        let _ = self.waking.send(event);
    }

    pub fn take_quiet(&self) -> Vec<SourceEvent> {
        std::mem::take(&mut self.quiet.lock())
    }

    pub fn is_closed(&self) -> bool {
        self.waking.is_closed()
    }
}

/// A frame's claim to be sent. If the claim is dropped unused, the frame is planned again.
pub(super) struct FrameClaim {
    frame: FrameId,
    events: EventSender,
    is_used: bool,
}

impl FrameClaim {
    pub fn new(frame: FrameId, events: EventSender) -> Self {
        Self { frame, events, is_used: false }
    }

    pub fn events(&self) -> &EventSender {
        &self.events
    }

    pub fn note_narrowing(&self, kept_bytes: u64) {
        self.events.send(SourceEvent::Narrowing(self.frame, kept_bytes));
    }

    pub fn use_on(mut self, stream: StreamId) -> FrameId {
        self.is_used = true;
        self.events.quiet.lock().push(SourceEvent::Taken(self.frame, stream));
        self.frame
    }
}

impl Drop for FrameClaim {
    fn drop(&mut self) {
        if !self.is_used {
            self.events.send(SourceEvent::Dropped(self.frame));
        }
    }
}
