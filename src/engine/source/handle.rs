//! The handle through which any thread submits operations to a session, and reads its figures.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::oneshot::error::RecvError;
use tokio::sync::{oneshot, watch};

use super::events::{EventSender, Question, SourceEvent, Submission};
use super::job::FrameJob;
use super::pipeline::Pipeline;
use super::send::StreamSender;
use super::stream_set::OpenStream;
use crate::codec::Method;
use crate::config::Recipient;
use crate::io::Queue;
use crate::link::{Meter, Parked};
use crate::telemetry::latency::Summaries;
use crate::telemetry::{Bottleneck, PathFigures};
use crate::wire::control::Lane;
use crate::wire::encode;
use crate::wire::hello::StreamName;
use crate::wire::request::{Answer, Call, Request};

/// Figures for one peer. They outlive its sessions, and sessions that share them share one bandwidth limit.
#[derive(Default)]
pub struct Totals {
    pub wire: Arc<Meter>,
    /// A subordinate and its name, by which it may have a limit of its own.
    pub recipient: Mutex<Option<(Recipient, String)>>,
    /// Bytes sent, before compression.
    pub raw_bytes: AtomicU64,
    /// Bytes of unfinished operations that the sink already holds.
    pub settled_bytes: AtomicU64,
    /// The streams that take bulk data.
    pub streams: AtomicUsize,
    pub path: Mutex<Option<PathFigures>>,
    pub(super) needed_window_bytes: AtomicU64,
    /// How the latest frame was compressed.
    pub method: Mutex<Option<Method>>,
    pub bottleneck: Mutex<Option<Bottleneck>>,
    /// The sink's stages, in its latest second of work.
    pub sink_latency: Mutex<Summaries>,
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("the connection was lost")]
    Disconnected,
    #[error("{0}")]
    Failed(String),
}

/// A request on its way to the sink.
pub struct Asked<R> {
    answer: oneshot::Receiver<Result<Answer, String>>,
    request: PhantomData<fn(R)>,
}

impl<R: Request> Asked<R> {
    pub async fn reply(self) -> Result<R::Reply, AskError> {
        Self::open(self.answer.await)
    }

    pub fn is_answered(&self) -> bool {
        !self.answer.is_empty()
    }

    /// Like `reply`, for threads outside the runtime.
    pub fn wait(self) -> Result<R::Reply, AskError> {
        Self::open(self.answer.blocking_recv())
    }

    fn open(received: Result<Result<Answer, String>, RecvError>) -> Result<R::Reply, AskError> {
        let answer = received.map_err(|_| AskError::Disconnected)?.map_err(AskError::Failed)?;
        answer.open::<R>().map_err(|violation| AskError::Failed(violation.to_string()))
    }
}

/// The sending end of a session. `Source::new` gives it with the driver that does its work.
#[derive(Clone)]
pub struct Source {
    pub(super) events: EventSender,
    /// For each lane, the ring of frames that wait for a sender.
    pub(super) frames: [Arc<Queue<FrameJob>>; 2],
    pub(super) totals: Arc<Totals>,
    pub(super) pipelines: watch::Receiver<Arc<Pipeline>>,
    pub(super) wanted_streams: watch::Sender<Option<u8>>,
}

impl Source {
    /// Adds operations to a lane. The caller keeps within the sink's window.
    pub fn submit(&self, lane: Lane, submissions: Vec<Submission>) {
        self.events.send(SourceEvent::Submit(lane, submissions));
    }

    /// Asks the sink's owner something, outside the order of operations.
    pub fn ask<R: Request>(&self, request: &R) -> Asked<R> {
        Asked { answer: self.send_call(Call::new(request)), request: PhantomData }
    }

    /// Asks on behalf of someone else, who opens the answer. It blocks.
    pub fn pass_on(&self, call: Call) -> Result<Answer, AskError> {
        self.send_call(call).blocking_recv().map_err(|_| AskError::Disconnected)?.map_err(AskError::Failed)
    }

    fn send_call(&self, call: Call) -> oneshot::Receiver<Result<Answer, String>> {
        let (answer, answered) = oneshot::channel();
        self.events.send(SourceEvent::Ask(Question { call, answer }));
        answered
    }

    /// Sends the sink's owner a note, which arrives before any operation that is submitted later.
    pub fn tell(&self, note: &impl Serialize) {
        self.events.send(SourceEvent::Tell(encode(note)));
    }

    pub fn has_ended(&self) -> bool {
        self.events.is_closed()
    }

    pub(in crate::engine) fn wanted_streams(&self) -> watch::Receiver<Option<u8>> {
        self.wanted_streams.subscribe()
    }

    /// How much has to be under way to keep the link at its rate, before compression.
    pub fn needed_window_bytes(&self) -> u64 {
        self.totals.needed_window_bytes.load(Relaxed)
    }

    /// Sends frames over `link` until it fails, and returns why.
    pub(in crate::engine) async fn serve_stream(&self, name: StreamName, link: Parked) -> io::Error {
        let thread = self.pipelines.borrow().sender_for(name.number);
        let (keep_open, closed) = oneshot::channel();
        let (gate, may_send) = watch::channel(name.is_express());
        self.events.send(SourceEvent::StreamUp(OpenStream::new(name, link.socket(), gate, keep_open)));
        let sender = StreamSender {
            stream: name.id,
            frames: self.frames[if name.is_express() { Lane::Urgent } else { Lane::Ordered }].clone(),
            events: self.events.clone(),
            packs_too: self.pipelines.borrow().compressor_jobs().is_none(),
            may_send,
            awaits_reply: link.awaits_reply,
            context: Default::default(),
        };
        let meter = self.totals.wire.clone();
        let sending = thread.run(async move || Ok(sender.run(link.resume(meter)?).await));
        tokio::select! {
            ended = sending => ended.unwrap_or_else(|error| error),
            _ = closed => io::Error::new(io::ErrorKind::TimedOut, "nothing sent on it arrives"),
        }
    }
}
