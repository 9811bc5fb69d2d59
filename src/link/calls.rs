//! Requests over a link, one at a time: [`ask`] at the calling end, [`respond`] at the other.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::try_join;
use futures_util::{FutureExt, Stream, StreamExt};
use serde::{Deserialize, Serialize};

use super::connection::Link;
use super::conversation::HEARTBEAT;
use crate::wire::request::{Answer, Call, Request, Update};
use crate::wire::{MAX_MESSAGE_BYTES, Violation, one_line};

/// Room for the inventory of a worker with ten million copies.
const MOST_ANSWER_BYTES: usize = 1 << 30;
const PIECE_BYTES: usize = MAX_MESSAGE_BYTES / 2;

/// What comes back for a call. `Last` or `Failed` ends it.
#[derive(Serialize, Deserialize)]
pub(super) enum Response {
    /// Sent each second, so that the caller can tell slow work from a dead peer.
    Working,
    Update(Update),
    /// A piece of an answer that is too long for one message.
    More(Answer),
    Last(Answer),
    Failed(String),
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The connection is unusable, and the request may or may not have been carried out.
    #[error(transparent)]
    Broken(#[from] io::Error),
    /// The peer answered with this cause.
    #[error("{0}")]
    Failed(String),
}

impl From<Violation> for CallError {
    fn from(violation: Violation) -> Self {
        Self::Broken(violation.into())
    }
}

impl CallError {
    /// The kind of the connection's fault, if the connection is what failed.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Broken(error) => Some(error.kind()),
            Self::Failed(_) => None,
        }
    }
}

/// Sends a request and waits for its reply, for as long as the link's patience allows.
pub async fn ask<R: Request>(
    link: &Link,
    request: &R,
    mut on_update: impl FnMut(R::Update),
) -> Result<R::Reply, CallError> {
    let answer = forward(link, &Call::new(request), |update| update.open::<R>().map(&mut on_update)).await?;
    Ok(answer.open::<R>()?)
}

/// Like [`ask`], for a request that is encoded already.
pub async fn forward(
    link: &Link,
    call: &Call,
    on_update: impl FnMut(Update) -> Result<(), Violation>,
) -> Result<Answer, CallError> {
    let sending = async { Ok(link.send_message(call).await?) };
    // Only a receive can time out, so one must be under way while a stopped peer holds up the send.
    let ((), answer) = try_join(sending, await_answer(link, None, on_update)).await?;
    Ok(answer)
}

/// Fails if `work` takes longer than `patience`.
pub(super) async fn within<T>(patience: Option<Duration>, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let Some(patience) = patience else { return work.await };
    let no_answer =
        |_| io::Error::new(io::ErrorKind::TimedOut, "no answer; check the host, the network and any firewall");
    tokio::time::timeout(patience, work).await.map_err(no_answer)?
}

/// `patience` limits the wait for each message, beside the link's own.
pub(super) async fn await_answer(
    link: &Link,
    patience: Option<Duration>,
    mut on_update: impl FnMut(Update) -> Result<(), Violation>,
) -> Result<Answer, CallError> {
    let mut answer = Answer::default();
    loop {
        match within(patience, link.recv_message(MAX_MESSAGE_BYTES)).await? {
            Response::Working => {}
            Response::Update(update) => on_update(update)?,
            Response::More(_) if answer.size_bytes() > MOST_ANSWER_BYTES => {
                return Err(Violation("an answer is longer than the limit").into());
            }
            Response::More(piece) => answer.append(piece),
            Response::Last(piece) => {
                answer.append(piece);
                return Ok(answer);
            }
            Response::Failed(cause) => return Err(CallError::Failed(one_line(&cause))),
        }
    }
}

pub async fn next_call(link: &Link) -> io::Result<Call> {
    link.recv_message(MAX_MESSAGE_BYTES).await
}

/// Answers the latest call with the outcome of `work`, and passes `updates` on meanwhile.
pub async fn respond(
    link: &Link,
    work: impl Future<Output = anyhow::Result<Answer>>,
    updates: impl Stream<Item = Update>,
) -> io::Result<()> {
    let mut work = pin!(work);
    let mut updates = pin!(updates.fuse());
    let outcome = loop {
        tokio::select! {
            biased;
            outcome = &mut work => break outcome,
            Some(update) = updates.next() => link.send_message(&Response::Update(update)).await?,
            () = tokio::time::sleep(HEARTBEAT) => link.send_message(&Response::Working).await?,
        }
    };
    // `unconstrained` keeps tokio's budget from hiding updates that are already queued.
    while let Some(Some(update)) = tokio::task::unconstrained(updates.next()).now_or_never() {
        link.send_message(&Response::Update(update)).await?;
    }
    send_outcome(link, outcome).await
}

/// Answers the latest call at once.
pub async fn send_outcome(link: &Link, outcome: anyhow::Result<Answer>) -> io::Result<()> {
    let answer = match outcome {
        Ok(answer) => answer,
        Err(error) => return link.send_message(&Response::Failed(format!("{error:#}"))).await,
    };
    let mut pieces = answer.pieces(PIECE_BYTES);
    let last = pieces.next_back().unwrap_or_default();
    for piece in pieces {
        link.send_message(&Response::More(piece)).await?;
    }
    link.send_message(&Response::Last(last)).await
}
