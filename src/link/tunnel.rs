//! Carries any number of connections over one pair of pipes, such as ssh's input and output.
//!
//! Each end of a channel is a socket pair, so a link cannot tell a tunnel from the network. The pipes carry
//! *pieces*: a channel's number, a kind, a count, and for data a hash and that many bytes.
//!
//! A channel may have only so many bytes undelivered. That window starts small and doubles each round trip, as TCP's
//! does. So one channel's data never queues for long ahead of another's, and the pipe can always be read.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::timeout;

use super::HEARTBEAT;
use crate::wire::{Hash, Violation, hash};

// The kinds of piece.
const HEARTBEAT_PIECE: u8 = 0;
const OPEN: u8 = 1;
const DATA: u8 = 2;
/// So many of the channel's bytes have been delivered.
const DELIVERED: u8 = 3;
const CLOSE: u8 = 4;

const PIECE_BYTES: usize = 64 << 10;
const MOST_CHANNELS: usize = 16;
/// Room for all that a source sends unasked, with its headers.
const FIRST_WINDOW_BYTES: usize = 2 * PIECE_BYTES;
/// Twice OpenSSH's own window, which is then the limit.
const MOST_WINDOW_BYTES: usize = 4 << 20;
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// Opens connections through a tunnel.
#[derive(Clone)]
pub struct Tunnel(mpsc::UnboundedSender<UnixStream>);

/// The connections that a [`Tunnel`] has opened, for [`carry`].
pub struct TunnelCalls(mpsc::UnboundedReceiver<UnixStream>);

impl TunnelCalls {
    /// The other end of the next connection, for a peer in this very process.
    pub async fn answer_here(&mut self) -> io::Result<OwnedFd> {
        Ok(self.0.recv().await.ok_or(io::ErrorKind::BrokenPipe)?.into_std()?.into())
    }
}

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

fn piece(channel: u32, kind: u8, count: usize) -> Vec<u8> {
    [&channel.to_be_bytes()[..], &[kind], &(count as u32).to_be_bytes()].concat()
}

/// A channel has no TLS, so only the hash shows that another process wrote into the pipe.
fn data_piece(channel: u32, bytes: &[u8]) -> Vec<u8> {
    [&piece(channel, DATA, bytes.len())[..], &hash(bytes), bytes].concat()
}

fn foreign_bytes() -> io::Error {
    Violation("something other than pts writes to the ssh channel").into()
}

/// One connection through the tunnel.
struct Channel {
    number: u32,
    /// Bytes from the peer that the socket has yet to take.
    arrivals: RefCell<Vec<u8>>,
    arrived: Notify,
    /// A permit for each byte that may be sent. Closed once the peer has closed the channel.
    room: Semaphore,
    window_bytes: Cell<usize>,
}

impl Channel {
    fn new(number: u32) -> Self {
        Self {
            number,
            arrivals: RefCell::default(),
            arrived: Notify::new(),
            room: Semaphore::new(FIRST_WINDOW_BYTES),
            window_bytes: Cell::new(FIRST_WINDOW_BYTES),
        }
    }

    fn take_in(&self, bytes: &[u8]) -> io::Result<()> {
        let mut arrivals = self.arrivals.borrow_mut();
        if arrivals.len() + bytes.len() > MOST_WINDOW_BYTES {
            return Err(foreign_bytes());
        }
        arrivals.extend_from_slice(bytes);
        self.arrived.notify_one();
        Ok(())
    }

    fn note_delivered(&self, bytes: usize) -> io::Result<()> {
        if self.room.available_permits().saturating_add(bytes) > self.window_bytes.get() {
            return Err(foreign_bytes());
        }
        let growth = bytes.min(MOST_WINDOW_BYTES - self.window_bytes.get());
        self.window_bytes.update(|window| window + growth);
        self.room.add_permits(bytes + growth);
        Ok(())
    }

    fn note_closed(&self) {
        self.room.close();
        self.arrived.notify_one();
    }

    async fn deliver(&self, mut socket: WriteHalf<'_>, out: &mpsc::Sender<Vec<u8>>) -> io::Result<()> {
        loop {
            let bytes = self.arrivals.take();
            if bytes.is_empty() && self.room.is_closed() {
                return socket.shutdown().await;
            }
            if bytes.is_empty() {
                self.arrived.notified().await;
            }
            for part in bytes.chunks(4 * PIECE_BYTES) {
                socket.write_all(part).await?;
                let _ = out.send(piece(self.number, DELIVERED, part.len())).await;
            }
        }
    }

    async fn forward(&self, mut socket: ReadHalf<'_>, out: &mpsc::Sender<Vec<u8>>) {
        let mut bytes = vec![0; PIECE_BYTES];
        while let Ok(length @ 1..) = socket.read(&mut bytes).await {
            // After the peer's close the socket is still read, so that its link hears the last bytes before any error.
            if let Ok(room) = self.room.acquire_many(length as u32).await {
                room.forget();
                let _ = out.send(data_piece(self.number, &bytes[..length])).await;
            }
        }
        let _ = out.send(piece(self.number, CLOSE, 0)).await;
    }

    async fn relay(self: Rc<Self>, mut socket: UnixStream, out: &mpsc::Sender<Vec<u8>>) {
        let (reader, writer) = socket.split();
        let _ = tokio::join!(self.deliver(writer, out), self.forward(reader, out));
    }
}

/// The open channels of one end.
struct Channels {
    by_number: RefCell<HashMap<u32, Rc<Channel>>>,
    to_relay: mpsc::UnboundedSender<(Rc<Channel>, UnixStream)>,
}

impl Channels {
    fn open(&self, number: u32, socket: UnixStream) {
        let channel = Rc::new(Channel::new(number));
        self.by_number.borrow_mut().insert(number, channel.clone());
        let _ = self.to_relay.send((channel, socket));
    }

    async fn hear_piece(&self, input: &mut (impl AsyncRead + Unpin), answer: &impl Fn(OwnedFd)) -> io::Result<()> {
        let number = input.read_u32().await?;
        let kind = input.read_u8().await?;
        let count = input.read_u32().await? as usize;
        let channel = self.by_number.borrow().get(&number).cloned();
        match (kind, channel) {
            (OPEN, None) if self.by_number.borrow().len() < MOST_CHANNELS => {
                let (ours, theirs) = socket_pair()?;
                self.open(number, ours);
                answer(theirs);
            }
            (DATA, Some(channel)) if count <= PIECE_BYTES => {
                let mut hashed = vec![0; size_of::<Hash>() + count];
                input.read_exact(&mut hashed).await?;
                let (expected, bytes) = hashed.split_at(size_of::<Hash>());
                if expected != hash(bytes) {
                    return Err(foreign_bytes());
                }
                channel.take_in(bytes)?;
            }
            (DELIVERED, Some(channel)) => channel.note_delivered(count)?,
            (CLOSE, Some(channel)) => {
                self.by_number.borrow_mut().remove(&number);
                channel.note_closed();
            }
            (HEARTBEAT_PIECE | DELIVERED, None) => {}
            _ => return Err(foreign_bytes()),
        }
        Ok(())
    }
}

async fn write_pieces(
    mut output: impl AsyncWrite + Unpin,
    mut pieces: mpsc::Receiver<Vec<u8>>,
) -> io::Result<Infallible> {
    loop {
        let next = timeout(HEARTBEAT, pieces.recv()).await.ok().flatten();
        output.write_all(&next.unwrap_or_else(|| piece(0, HEARTBEAT_PIECE, 0))).await?;
        output.flush().await?;
    }
}

/// Runs one end of a tunnel, and returns why it ended. Only one end may make calls, and the other
/// is given each through `answer`.
///
/// Sending begins at once. `input` resolves when the other end has started, however long that takes.
pub async fn carry(
    input: impl Future<Output = io::Result<impl AsyncRead + Unpin>>,
    output: impl AsyncWrite + Unpin,
    mut calls: TunnelCalls,
    answer: impl Fn(OwnedFd),
) -> io::Error {
    let (out, pieces) = mpsc::channel(2);
    let (to_relay, mut opened) = mpsc::unbounded_channel();
    let channels = Channels { by_number: RefCell::default(), to_relay };
    let reading = async {
        let mut input = input.await?;
        loop {
            let silent = |_| io::Error::other(format!("ssh has been silent for {} s", SILENCE_LIMIT.as_secs()));
            timeout(SILENCE_LIMIT, channels.hear_piece(&mut input, &answer)).await.map_err(silent)??;
        }
    };
    let calling = async {
        let mut number = 0;
        while let Some(socket) = calls.0.recv().await {
            number += 1;
            let _ = out.send(piece(number, OPEN, 0)).await;
            channels.open(number, socket);
        }
        std::future::pending().await
    };
    let relaying = async {
        let mut relays = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some((channel, socket)) = opened.recv() => relays.push(channel.relay(socket, &out)),
                Some(()) = relays.next() => {}
            }
        }
    };
    let Err::<Infallible, _>(error) = tokio::select! {
        ended = reading => ended,
        ended = write_pieces(output, pieces) => ended,
        never = calling => never,
        never = relaying => never,
    };
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Why an end that answers stops, when these bytes are all that it hears.
    async fn end_after(heard: &[&[u8]]) -> io::Error {
        carry(async { Ok(io::Cursor::new(heard.concat())) }, tokio::io::sink(), Tunnel::new().1, drop).await
    }

    #[tokio::test]
    async fn bytes_that_the_peer_did_not_send_end_the_tunnel() {
        let open = piece(1, OPEN, 0);
        let honest = data_piece(1, b"a message");
        assert_eq!(end_after(&[&open, &honest]).await.kind(), io::ErrorKind::UnexpectedEof);
        let (head, tail) = honest.split_at(honest.len() - 3);
        let cases: [&[&[u8]]; 3] =
            [&[b"You have mail.\n"], &[&open, head, b"!!!", tail], &[&open, &piece(1, DELIVERED, 1)]];
        for heard in cases {
            assert!(end_after(heard).await.to_string().contains("other than pts"), "{heard:?}");
        }
    }
}
