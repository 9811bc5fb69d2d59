//! The sending end of a session.

mod coordinator;
mod diagnosis;
mod file;
mod pack;
mod send;
mod snapshot;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

pub use coordinator::{Driver, Ended};
pub use file::{Coverage, FileOrigin};
pub(super) use pack::{Job, SharedFrames, compress};

use super::Pipeline;
use crate::codec::Method;
use crate::io::Queue;
use crate::link::{Meter, Parked};
use crate::telemetry::Bottleneck;
use crate::telemetry::latency::Summaries;
use crate::wire::control::{Action, FrameId, Halt, Lane, Op, StreamId, TransferId};
use crate::wire::copy::Note;
use crate::wire::frame::Header;
use crate::wire::request::{Answer, Call, Request};

/// More than a session may have waiting for its senders.
const FRAME_SLOTS: usize = 128;

/// Figures for one peer. They outlive its sessions.
#[derive(Default)]
pub struct Totals {
    pub wire: Arc<Meter>,
    /// File bytes sent, before compression.
    pub raw_bytes: AtomicU64,
    /// Bytes of unfinished operations that the sink already holds.
    pub settled_bytes: AtomicU64,
    pub streams: AtomicUsize,
    /// How the latest frame was compressed.
    pub method: Mutex<Option<Method>>,
    pub bottleneck: Mutex<Option<Bottleneck>>,
    /// The sink's stages, in its latest second of work.
    pub sink_latency: Mutex<Summaries>,
}

/// An operation for a source to offer.
pub struct Submission {
    pub op: Op,
    pub file: Option<FileOrigin>,
    /// Why the operation was `Missed`.
    pub fault: Option<String>,
    /// Later operations must wait if the bytes cannot be read for now.
    pub holds_lane: bool,
}

impl Submission {
    /// An operation that carries no bytes.
    pub fn plain(op: Op) -> Self {
        Self { op, file: None, fault: None, holds_lane: true }
    }

    pub fn with_bytes(op: Op, origin: FileOrigin) -> Self {
        Self { file: Some(origin), ..Self::plain(op) }
    }

    pub fn carries_bytes(&self) -> bool {
        self.file.is_some()
    }

    pub fn with_fault(self, fault: Option<String>) -> Self {
        Self { fault, ..self }
    }
}

type Reply = oneshot::Sender<Result<Answer, String>>;

enum Event {
    Submit(Lane, Vec<Submission>),
    Ask(Call, Reply),
    Tell(Note),
    /// Dropping the sender closes the stream.
    StreamUp {
        id: StreamId,
        express: bool,
        socket: Arc<std::os::fd::OwnedFd>,
        keep_open: oneshot::Sender<()>,
    },
    StreamDown(StreamId),
    Taken(FrameId, StreamId),
    Sent(StreamId, Header),
    Dropped(FrameId),
    Spoiled(TransferId, pack::Spoil),
    /// A file cannot be read for now, and nothing may overtake it.
    Halted(Halt),
    Reexamined {
        lane: Lane,
        number: u64,
        outcome: Result<(Option<Arc<FileOrigin>>, Action), String>,
    },
}

/// Unbounded in type only: the window and the frame budget bound what can be waiting.
type Events = mpsc::UnboundedSender<Event>;

/// A frame's claim to be sent. If it is dropped unused, the frame is planned again.
pub(super) struct Ticket {
    frame: FrameId,
    events: Events,
    used: bool,
}

impl Ticket {
    fn take(mut self, stream: StreamId) -> (FrameId, Events) {
        self.used = true;
        let _ = self.events.send(Event::Taken(self.frame, stream));
        (self.frame, self.events.clone())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.used {
            let _ = self.events.send(Event::Dropped(self.frame));
        }
    }
}

/// Reports the end of a stream from the thread that ran it, after all else that it reported.
struct StreamGuard(StreamId, Events);

impl Drop for StreamGuard {
    fn drop(&mut self) {
        let _ = self.1.send(Event::StreamDown(self.0));
    }
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("the connection was lost")]
    Disconnected,
    #[error("{0}")]
    Failed(String),
}

/// A request on its way.
pub struct Asked<R>(oneshot::Receiver<Result<Answer, String>>, std::marker::PhantomData<fn(R)>);

impl<R: Request> Asked<R> {
    /// Blocks, so it is for threads outside the runtime.
    pub fn wait(self) -> Result<R::Reply, AskError> {
        let answer = self.0.blocking_recv().map_err(|_| AskError::Disconnected)?.map_err(AskError::Failed)?;
        answer.open::<R>().map_err(|violation| AskError::Failed(violation.to_string()))
    }
}

/// A handle on a session, for any thread.
#[derive(Clone)]
pub struct Source {
    events: Events,
    frames: [Arc<Queue<Job>>; 2],
    totals: Arc<Totals>,
    pipelines: watch::Receiver<Arc<Pipeline>>,
}

impl Source {
    pub fn new(pipelines: watch::Receiver<Arc<Pipeline>>, totals: Arc<Totals>) -> (Self, Driver) {
        let (events, inbox) = mpsc::unbounded_channel();
        let source = Self { events, frames: Lane::ALL.map(|_| Arc::new(Queue::new(FRAME_SLOTS))), totals, pipelines };
        (source.clone(), Driver { source, inbox })
    }

    /// Adds operations to a lane. The caller keeps within the sink's window.
    pub fn submit(&self, lane: Lane, submissions: Vec<Submission>) {
        let _ = self.events.send(Event::Submit(lane, submissions));
    }

    pub fn ask<R: Request>(&self, request: &R) -> Asked<R> {
        let (reply, answer) = oneshot::channel();
        let _ = self.events.send(Event::Ask(Call::new(request), reply));
        Asked(answer, std::marker::PhantomData)
    }

    pub fn tell(&self, note: Note) {
        let _ = self.events.send(Event::Tell(note));
    }

    pub fn has_ended(&self) -> bool {
        self.events.is_closed()
    }

    /// Sends frames over `link` until it fails, and returns why.
    pub async fn serve_stream(&self, number: u8, id: StreamId, link: Parked) -> io::Error {
        let (worker, reads_too) = {
            let pipeline = self.pipelines.borrow();
            (pipeline.sender(number), !pipeline.has_compressors())
        };
        let (keep_open, closed) = oneshot::channel();
        let express = number == 0;
        let _ = self.events.send(Event::StreamUp { id, express, socket: link.socket(), keep_open });
        let guard = StreamGuard(id, self.events.clone());
        let (frames, meter) =
            (self.frames[if express { Lane::Urgent } else { Lane::Ordered }].clone(), self.totals.wire.clone());
        let sending = worker.run(async move || {
            let _guard = guard;
            Ok(send::send_frames(link.resume(meter)?, id, frames, reads_too).await)
        });
        tokio::select! {
            ended = sending => ended.unwrap_or_else(|error| error),
            _ = closed => io::Error::new(io::ErrorKind::TimedOut, "nothing sent on it arrives"),
        }
    }
}
