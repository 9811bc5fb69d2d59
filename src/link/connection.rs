//! One connection: bytes in and out, through TLS or in clear.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use rustls::Connection;
use serde::{Serialize, de::DeserializeOwned};

use super::Meter;
use super::tls::{PublicKey, explain};
use crate::io::tcp::TcpState;
use crate::io::{Buffer, Socket, Stable};
use crate::wire::{self, Violation};

/// A caller that has shown no key yet gets no larger buffer than this.
const FIRST_INBOUND_BYTES: usize = 4 << 10;
/// Large enough to spread a system call's cost, small enough to stay in the core's cache.
const BULK_BYTES: usize = 256 << 10;

/// rustls allocates each record. Taken one at a time they reuse the same memory, while many at once make the
/// allocator give pages back to the kernel and fault them in again.
const RECORD_BYTES: usize = 16 << 10;

/// Bytes received and not yet used.
#[derive(Default)]
struct Unread {
    bytes: Vec<u8>,
    unread: Range<usize>,
}

/// Reads what the peer sends before a conversation's first message.
pub(super) type Prelude = Box<dyn for<'a> FnOnce(&'a Link) -> LocalBoxFuture<'a, io::Result<()>>>;

/// One task may send while another receives. Dropping either halfway spoils the link.
pub struct Link {
    socket: Socket,
    tls: Option<RefCell<Box<Connection>>>,
    inbound: RefCell<Unread>,
    outbound: Cell<Vec<u8>>,
    meter: Arc<Meter>,
    paced: bool,
    /// How long one receive may wait.
    patience: Option<Duration>,
    received: Arc<AtomicU64>,
    pub(super) prelude: Option<Prelude>,
}

/// A link on its way to an I/O thread.
pub struct Parked {
    fd: Arc<OwnedFd>,
    tls: Option<RefCell<Box<Connection>>>,
    inbound: Unread,
    /// The reply to the link's hello has yet to be read.
    pub awaits_reply: bool,
}

impl Parked {
    pub fn before_reply(self) -> Self {
        Self { awaits_reply: true, ..self }
    }

    pub fn socket(&self) -> Arc<OwnedFd> {
        self.fd.clone()
    }

    /// Makes the link a data stream on this thread, paced by `meter`.
    pub fn resume(mut self, meter: Arc<Meter>) -> io::Result<Link> {
        if self.tls.is_some() {
            self.inbound.bytes.resize(BULK_BYTES, 0);
        }
        Ok(Link { tls: self.tls, inbound: self.inbound.into(), meter, paced: true, ..Link::clear(self.fd)? })
    }
}

impl Link {
    fn clear(fd: Arc<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            socket: Socket::new(fd)?,
            tls: None,
            inbound: Unread { bytes: vec![0; FIRST_INBOUND_BYTES], unread: 0..0 }.into(),
            outbound: Cell::default(),
            meter: Arc::default(),
            paced: false,
            patience: None,
            received: Arc::default(),
            prelude: None,
        })
    }

    /// A link over a Unix socket, whose peer the kernel or ssh vouches for.
    pub fn local(fd: OwnedFd) -> io::Result<Self> {
        Self::clear(Arc::new(fd))
    }

    pub(super) async fn handshake(fd: OwnedFd, mut tls: Connection) -> io::Result<Self> {
        tls.set_buffer_limit(Some(RECORD_BYTES));
        let link = Self { tls: Some(Box::new(tls).into()), ..Self::clear(Arc::new(fd))? };
        while let Some(tls) = &link.tls {
            link.flush(tls).await?;
            if !tls.borrow().is_handshaking() {
                break;
            }
            if let Err(error) = link.feed(tls).await {
                // The alert tells the peer why.
                let _ = link.flush(tls).await;
                return Err(error);
            }
        }
        Ok(link)
    }

    pub fn peer_key(&self) -> Option<PublicKey> {
        self.tls.as_ref()?.borrow().peer_certificates()?.first().cloned()
    }

    /// Leaves TLS. The dialling end speaks first, so no clear byte is mistaken for a record.
    pub async fn go_clear_as_dialler(&mut self) -> io::Result<()> {
        self.tls = None;
        self.send(&[&[0]]).await
    }

    pub async fn go_clear_as_answerer(&mut self) -> io::Result<()> {
        self.tls = None;
        self.read_exact(&mut [0]).await
    }

    /// Makes the link a control connection: counted by `meter` but never held back, and not left silent.
    pub(super) fn for_control(&mut self, meter: Arc<Meter>, default_patience: Duration) {
        self.inbound.get_mut().bytes.resize(BULK_BYTES / 4, 0);
        self.meter = meter;
        // In a tunnel heartbeats queue behind data.
        if !self.is_tunnelled() {
            self.patience.get_or_insert(default_patience);
        }
    }

    /// Limits how long one receive may wait.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// The least round trip that TCP has seen. `None` in a tunnel.
    pub fn round_trip(&self) -> Option<Duration> {
        Some(TcpState::of(self.socket.fd())?.least_round_trip)
    }

    /// Whether the link goes through a tunnel, which notices a silent peer by itself.
    pub(super) fn is_tunnelled(&self) -> bool {
        self.socket.is_local()
    }

    pub fn socket(&self) -> &OwnedFd {
        self.socket.fd()
    }

    pub fn count_received_in(&mut self, counter: Arc<AtomicU64>) {
        self.received = counter;
    }

    pub fn park(self) -> Parked {
        Parked { fd: self.socket.detach(), tls: self.tls, inbound: self.inbound.into_inner(), awaits_reply: false }
    }

    /// Sends `length` bytes through `send`, in the slices and at the times that the meter allows.
    async fn paced(&self, length: usize, mut send: impl AsyncFnMut(Range<usize>) -> io::Result<()>) -> io::Result<()> {
        let mut sent = 0;
        while sent < length {
            let slice = self.meter.slice_bytes().min(length - sent);
            if let Some(due) = self.meter.book(slice, Instant::now()).filter(|_| self.paced) {
                tokio::time::sleep_until(due.into()).await;
            }
            send(sent..sent + slice).await?;
            self.meter.count(slice);
            sent += slice;
        }
        Ok(())
    }

    /// Sends what `fill` writes.
    async fn send_with(&self, fill: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<()> {
        let mut out = self.outbound.take();
        out.clear();
        fill(&mut out)?;
        let length = out.len();
        self.outbound.set(out);
        self.paced(length, async |range| {
            self.socket.send(self.outbound.take(), range).await.map(|out| self.outbound.set(out))
        })
        .await
    }

    async fn flush(&self, tls: &RefCell<Box<Connection>>) -> io::Result<()> {
        self.send_with(|out| drain(&mut tls.borrow_mut(), out)).await
    }

    pub async fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        self.send_with(|out| match &self.tls {
            Some(tls) => {
                let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
                seal(&mut tls.borrow_mut(), &mut slices, out)
            }
            None => parts.iter().try_for_each(|part| out.write_all(part)),
        })
        .await
    }

    /// Sends `header`, then the first `length` bytes of `payload`.
    pub async fn send_frame(&self, header: &[u8], payload: &Arc<Buffer>, length: usize) -> io::Result<()> {
        if self.tls.is_none() && length > FIRST_INBOUND_BYTES {
            self.send(&[header]).await?;
            return self.paced(length, async |range| self.socket.send_shared(payload, range).await).await;
        }
        let mut pieces = payload[..length].chunks(BULK_BYTES);
        self.send(&[header, pieces.next().unwrap_or_default()]).await?;
        for piece in pieces {
            self.send(&[piece]).await?;
        }
        Ok(())
    }

    pub async fn send_message(&self, message: &impl Serialize) -> io::Result<()> {
        let mut bytes = Vec::new();
        wire::delimit(&wire::encode(message), &mut bytes);
        self.send(&[&bytes]).await
    }

    async fn receive<B: Stable + std::ops::DerefMut>(&self, bytes: B, range: Range<usize>) -> io::Result<(B, usize)> {
        let receiving = self.socket.recv(bytes, range);
        let (bytes, length) = match self.patience {
            None => receiving.await?,
            Some(patience) => tokio::time::timeout(patience, receiving).await.map_err(|_| {
                io::Error::new(
                    io::ErrorKind::TimedOut,
                    format!("the peer has been silent for {} s", patience.as_secs()),
                )
            })??,
        };
        self.received.fetch_add(length as u64, Relaxed);
        Ok((bytes, length))
    }

    async fn fill(&self) -> io::Result<()> {
        if self.inbound.borrow().unread.is_empty() {
            let bytes = self.inbound.take().bytes;
            let room = 0..bytes.len();
            let (bytes, length) = self.receive(bytes, room).await?;
            self.inbound.replace(Unread { bytes, unread: 0..length });
        }
        Ok(())
    }

    /// Hands rustls some more of what has arrived.
    async fn feed(&self, tls: &RefCell<Box<Connection>>) -> io::Result<()> {
        self.fill().await?;
        let mut tls = tls.borrow_mut();
        let mut inbound = self.inbound.borrow_mut();
        inbound.unread.start += tls.read_tls(&mut &inbound.bytes[inbound.unread.clone()])?;
        tls.process_new_packets().map(drop).map_err(explain)
    }

    fn take_unread(&self, out: &mut [u8]) -> usize {
        let mut inbound = self.inbound.borrow_mut();
        let length = inbound.unread.len().min(out.len());
        out[..length].copy_from_slice(&inbound.bytes[inbound.unread.start..][..length]);
        inbound.unread.start += length;
        length
    }

    async fn read_exact(&self, mut out: &mut [u8]) -> io::Result<()> {
        while !out.is_empty() {
            let length = match &self.tls {
                None => self.fill().await.map(|()| self.take_unread(out))?,
                Some(tls) => {
                    let read = tls.borrow_mut().reader().read(out);
                    match read {
                        Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.feed(tls).await.map(|()| 0)?,
                        other => other?,
                    }
                }
            };
            out = &mut out[length..];
        }
        Ok(())
    }

    /// Receives `length` bytes into the start of a chunk buffer.
    pub async fn recv_payload(&self, length: usize) -> io::Result<Buffer> {
        let mut buffer = Buffer::take();
        if self.tls.is_some() {
            return self.read_exact(&mut buffer[..length]).await.map(|()| buffer);
        }
        let mut filled = self.take_unread(&mut buffer[..length]);
        while filled < length {
            let more;
            (buffer, more) = self.receive(buffer, filled..length).await?;
            filled += more;
        }
        Ok(buffer)
    }

    /// Receives bytes that were sent behind their length.
    pub async fn recv_delimited(&self, most: usize) -> io::Result<Vec<u8>> {
        let mut prefix = [0; 4];
        self.read_exact(&mut prefix).await?;
        let length = u32::from_le_bytes(prefix) as usize;
        if length > most {
            return Err(Violation("a message is longer than the limit").into());
        }
        let mut bytes = vec![0; length];
        self.read_exact(&mut bytes).await.map(|()| bytes)
    }

    pub async fn recv_message<T: DeserializeOwned>(&self, most: usize) -> io::Result<T> {
        Ok(wire::decode(&self.recv_delimited(most).await?)?)
    }

    /// For the end of a stream that only sends: returns when the peer hangs up.
    pub async fn closed(&self) -> io::Error {
        self.read_exact(&mut [0]).await.err().unwrap_or_else(|| Violation("data came the wrong way").into())
    }
}

fn seal(tls: &mut Connection, mut slices: &mut [IoSlice<'_>], out: &mut Vec<u8>) -> io::Result<()> {
    while !slices.is_empty() {
        let taken = tls.writer().write_vectored(slices)?;
        IoSlice::advance_slices(&mut slices, taken);
        drain(tls, out)?;
    }
    Ok(())
}

fn drain(tls: &mut Connection, out: &mut Vec<u8>) -> io::Result<()> {
    while tls.wants_write() {
        tls.write_tls(out)?;
    }
    Ok(())
}
