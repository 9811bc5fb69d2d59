//! The answering end's list of sessions, through which a new stream finds its own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::{Notify, oneshot, watch};

use super::sink::Sink;
use super::source::Source;
use crate::link::{Caller, GREETING_PATIENCE, Parked};
use crate::wire::control::StreamId;
use crate::wire::hello::{AttachStream, MAX_STREAMS, StreamAttached, StreamName, Token};
use crate::wire::request::Responder;

/// A one-shot session dials its streams together with its control connection, and they may come first.
const EARLY_STREAM_PATIENCE: Duration = Duration::from_secs(1);

/// The number of the stream that goes through a tunnel. No direct stream has it.
pub(super) const TUNNEL_STREAM: u8 = MAX_STREAMS + 1;

/// This end of a session.
#[derive(Clone)]
pub enum End {
    Source(Source),
    Sink(Sink),
}

impl End {
    /// How many streams of `SENDER_THREADS=AUTO` should be open. `None` until the source has said.
    pub(super) fn wanted_streams(&self) -> watch::Receiver<Option<u8>> {
        match self {
            Self::Source(source) => source.wanted_streams(),
            Self::Sink(sink) => sink.wanted_streams(),
        }
    }

    /// Runs one stream, and returns why it ended.
    pub(super) async fn serve_stream(&self, name: StreamName, link: Parked) -> io::Error {
        match self {
            Self::Source(source) => source.serve_stream(name, link).await,
            Self::Sink(sink) => sink.serve_stream(name, link).await,
        }
    }
}

struct AttachedStream {
    id: StreamId,
    /// Dropping this ends the stream, whose close may never arrive.
    _keep_open: oneshot::Sender<()>,
}

struct ListedSession {
    end: End,
    /// The latest stream of each number.
    streams: RefCell<HashMap<u8, AttachedStream>>,
}

impl ListedSession {
    fn takes(&self, hello: &AttachStream) -> bool {
        hello.name.number <= TUNNEL_STREAM
            && self.streams.borrow().get(&hello.name.number).is_none_or(|latest| latest.id < hello.name.id)
    }
}

#[derive(Default)]
pub struct Switchboard {
    sessions: RefCell<HashMap<Token, Rc<ListedSession>>>,
    listed: Notify,
}

/// Takes its session off the list when dropped.
pub struct Registration<'a> {
    switchboard: &'a Switchboard,
    session: Token,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.switchboard.sessions.borrow_mut().remove(&self.session);
    }
}

impl Switchboard {
    pub fn list(&self, session: Token, end: End) -> Registration<'_> {
        self.sessions.borrow_mut().insert(session, Rc::new(ListedSession { end, streams: RefCell::default() }));
        self.listed.notify_waiters();
        Registration { switchboard: self, session }
    }

    async fn find(&self, session: &Token) -> Rc<ListedSession> {
        loop {
            if let Some(found) = self.sessions.borrow().get(session) {
                return found.clone();
            }
            self.listed.notified().await;
        }
    }

    /// Answers a stream's hello and runs the stream. `may_be_clear` is this end's `ENCRYPTION=off`.
    pub async fn connect(
        &self,
        mut caller: Caller,
        hello: AttachStream,
        responder: Responder<AttachStream>,
        may_be_clear: bool,
    ) -> io::Result<()> {
        let session = match tokio::time::timeout(EARLY_STREAM_PATIENCE, self.find(&hello.session)).await {
            Ok(session) if session.takes(&hello) => session,
            _ => {
                caller.refuse(anyhow!("no session here wants that stream")).await;
                return Ok(());
            }
        };
        let clear = hello.clear && may_be_clear;
        let (_keep_open, replaced) = oneshot::channel();
        session.streams.borrow_mut().insert(hello.name.number, AttachedStream { id: hello.name.id, _keep_open });
        let serving = async {
            let mut link = caller.accept(responder, &StreamAttached { clear }).await?;
            if clear {
                tokio::time::timeout(GREETING_PATIENCE, link.go_clear_as_answerer()).await??;
            }
            Err(session.end.serve_stream(hello.name, link.park()).await)
        };
        tokio::select! {
            ended = serving => ended,
            _ = replaced => Ok(()),
        }
    }
}
