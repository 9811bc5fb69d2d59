//! Carries any number of connections over one pair of pipes, such as ssh's input and output.
//!
//! A piece is a channel number, a length and that many bytes. Each end of a channel is a socket
//! pair, so a link cannot tell a tunnel from the network.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;

use super::HEARTBEAT;
use crate::wire::Violation;

/// Stands in place of a length, and opens the channel. A length of 0 closes the channel, and on channel 0 is a heartbeat.
const OPEN: u32 = u32::MAX;
const PIECE_BYTES: usize = 64 << 10;
const MOST_CHANNELS: usize = 128;
/// A frame may wait for an offer that is behind it in the pipe, so the pipe must keep being read.
/// This is more than a source may have unreceived.
const MOST_UNDELIVERED_BYTES: usize = 128 << 20;
/// What keeping a tiny piece really takes.
const SMALLEST_CHARGE: u32 = 128;
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

type ChargedPiece = (Vec<u8>, OwnedSemaphorePermit);

/// Opens connections through a tunnel.
#[derive(Clone)]
pub struct Tunnel(mpsc::UnboundedSender<UnixStream>);

/// The connections that a [`Tunnel`] has opened, for [`carry`].
pub struct TunnelCalls(mpsc::UnboundedReceiver<UnixStream>);

/// One end for the tunnel, and one for a link.
fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = UnixStream::pair()?;
    Ok((ours, theirs.into_std()?.into()))
}

impl Tunnel {
    pub fn new() -> (Self, TunnelCalls) {
        let (tunnel, calls) = mpsc::unbounded_channel();
        (Self(tunnel), TunnelCalls(calls))
    }

    pub(super) fn connect(&self) -> io::Result<OwnedFd> {
        let (ours, theirs) = socket_pair()?;
        self.0.send(ours).map(|()| theirs).map_err(|_| io::Error::other("the ssh connection has ended"))
    }
}

fn piece(channel: u32, length: u32, bytes: &[u8]) -> Vec<u8> {
    [&channel.to_be_bytes(), &length.to_be_bytes(), bytes].concat()
}

async fn relay(
    channel: u32,
    mut socket: UnixStream,
    mut arrivals: mpsc::UnboundedReceiver<ChargedPiece>,
    out: &mpsc::Sender<Vec<u8>>,
) {
    let (mut reader, mut writer) = socket.split();
    let inward = async {
        while let Some((bytes, _room)) = arrivals.recv().await
            && writer.write_all(&bytes).await.is_ok()
        {}
        arrivals.close();
        let _ = writer.shutdown().await;
    };
    let outward = async {
        let mut bytes = vec![0; PIECE_BYTES];
        while let Ok(length @ 1..) = reader.read(&mut bytes).await {
            let _ = out.send(piece(channel, length as u32, &bytes[..length])).await;
        }
        let _ = out.send(piece(channel, 0, &[])).await;
    };
    tokio::join!(inward, outward);
}

/// Runs one end of a tunnel, and returns why it ended. Only one end may make calls, and the other
/// is given each through `answer`.
pub async fn carry(
    mut input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    mut calls: TunnelCalls,
    answer: impl Fn(OwnedFd),
) -> io::Error {
    let (out, mut pieces) = mpsc::channel(2);
    let (opened, mut to_relay) = mpsc::unbounded_channel();
    let channels = RefCell::new(HashMap::new());
    let open = |channel: u32, socket: UnixStream| {
        let (deliveries, arrivals) = mpsc::unbounded_channel::<ChargedPiece>();
        channels.borrow_mut().insert(channel, deliveries);
        let _ = opened.send(relay(channel, socket, arrivals, &out));
    };
    let reading = async {
        let room = Arc::new(Semaphore::new(MOST_UNDELIVERED_BYTES));
        loop {
            let silent = |_| io::Error::other(format!("ssh has been silent for {} s", SILENCE_LIMIT.as_secs()));
            let channel = timeout(SILENCE_LIMIT, input.read_u32()).await.map_err(silent)??;
            match input.read_u32().await? {
                0 => drop(channels.borrow_mut().remove(&channel)),
                OPEN if channels.borrow().len() < MOST_CHANNELS => {
                    let (ours, theirs) = socket_pair()?;
                    open(channel, ours);
                    answer(theirs);
                }
                length if length as usize <= PIECE_BYTES => {
                    let permit =
                        room.clone().acquire_many_owned(length.max(SMALLEST_CHARGE)).await.map_err(io::Error::other)?;
                    let mut bytes = vec![0; length as usize];
                    timeout(SILENCE_LIMIT, input.read_exact(&mut bytes)).await.map_err(silent)??;
                    channels.borrow().get(&channel).map(|deliveries| deliveries.send((bytes, permit)));
                }
                _ => return Err(Violation("something other than pts writes to the ssh channel").into()),
            }
        }
    };
    let writing = async {
        loop {
            let next = timeout(HEARTBEAT, pieces.recv()).await.ok().flatten();
            output.write_all(&next.unwrap_or_else(|| piece(0, 0, &[]))).await?;
            output.flush().await?;
        }
    };
    let calling = async {
        let mut channel = 0;
        while let Some(socket) = calls.0.recv().await {
            channel += 1;
            let _ = out.send(piece(channel, OPEN, &[])).await;
            open(channel, socket);
        }
        std::future::pending().await
    };
    let relaying = async {
        let mut relays = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(relay) = to_relay.recv() => relays.push(relay),
                Some(()) = relays.next() => {}
            }
        }
    };
    let Err::<Infallible, _>(error) = tokio::select! {
        ended = reading => ended,
        ended = writing => ended,
        never = calling => never,
        never = relaying => never,
    };
    error
}
