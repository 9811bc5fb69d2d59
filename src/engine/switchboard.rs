//! The answering end's list of sessions, through which a new stream finds its own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::Receivers;
use super::sink::Sink;
use super::source::Source;
use crate::link::{Caller, GREETING_PATIENCE, Parked};
use crate::wire::control::StreamId;
use crate::wire::hello::{AttachStream, MAX_STREAMS, StreamAttached, Token};
use crate::wire::request::Responder;

/// A copy dials its streams together with its control connection, and they may come first.
const EARLY_STREAM_PATIENCE: Duration = Duration::from_secs(1);

/// This end of a session.
#[derive(Clone)]
pub enum End {
    Source(Source),
    Sink(Sink, Rc<Receivers>),
}

impl End {
    /// Runs one stream, and returns why it ended.
    pub async fn serve_stream(&self, number: u8, id: StreamId, link: Parked) -> io::Error {
        match self {
            Self::Source(source) => source.serve_stream(number, id, link).await,
            Self::Sink(sink, receivers) => sink.serve_stream(receivers, number, id, link).await,
        }
    }
}

struct Line {
    end: End,
    /// The latest stream of each number. Dropping its sender ends it, for its close may never arrive.
    streams: RefCell<HashMap<u8, (StreamId, oneshot::Sender<()>)>>,
}

#[derive(Default)]
pub struct Switchboard {
    lines: RefCell<HashMap<Token, Rc<Line>>>,
    listed: Notify,
}

/// Takes its session off the list when dropped.
pub struct Listing<'a>(&'a Switchboard, Token);

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.0.lines.borrow_mut().remove(&self.1);
    }
}

impl Switchboard {
    pub fn list(&self, session: Token, end: End) -> Listing<'_> {
        self.lines.borrow_mut().insert(session, Rc::new(Line { end, streams: RefCell::default() }));
        self.listed.notify_waiters();
        Listing(self, session)
    }

    async fn find(&self, session: &Token) -> Rc<Line> {
        loop {
            if let Some(line) = self.lines.borrow().get(session) {
                return line.clone();
            }
            self.listed.notified().await;
        }
    }

    /// Answers a stream's hello and runs it. `may_be_clear` is this end's `ENCRYPTION=off`.
    pub async fn connect(
        &self,
        mut caller: Caller,
        hello: AttachStream,
        responder: Responder<AttachStream>,
        may_be_clear: bool,
    ) -> io::Result<()> {
        let found = tokio::time::timeout(EARLY_STREAM_PATIENCE, self.find(&hello.session)).await;
        let is_newest = |line: &Rc<Line>| line.streams.borrow().get(&hello.number).is_none_or(|(id, _)| *id < hello.id);
        let Some(line) = found.ok().filter(is_newest).filter(|_| hello.number <= MAX_STREAMS) else {
            caller.refuse(anyhow::anyhow!("no session here wants that stream")).await;
            return Ok(());
        };
        let clear = hello.clear && may_be_clear;
        let (keep_open, replaced) = oneshot::channel();
        line.streams.borrow_mut().insert(hello.number, (hello.id, keep_open));
        let serving = async {
            let mut link = caller.accept(responder, &StreamAttached { clear }).await?;
            if clear {
                tokio::time::timeout(GREETING_PATIENCE, link.go_clear(false)).await??;
            }
            Err(line.end.serve_stream(hello.number, hello.id, link.park()).await)
        };
        tokio::select! { ended = serving => ended, _ = replaced => Ok(()), }
    }
}
