//! A connected stream socket on this thread's back end.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use io_uring::{opcode, types::Fd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use tokio::io::{Interest, unix::AsyncFd};

use super::zero_copy::second_ring;
use super::{Buffer, ring};

/// Below this, pinning pages and waiting for word that they are free costs more than a copy.
const SMALLEST_ZERO_COPY_BYTES: usize = 64 << 10;

/// Owned bytes that stay where they are when their owner moves.
pub trait Stable: Deref<Target = [u8]> + Unpin + sealed::Sealed + 'static {}
impl<T: Deref<Target = [u8]> + Unpin + sealed::Sealed + 'static> Stable for T {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for Vec<u8> {}
    impl Sealed for super::Buffer {}
    impl Sealed for super::Shared {}
}

/// A buffer that several sockets may be sending at once.
pub struct Shared(Arc<Buffer>);

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Shuts the connection down when dropped, which also ends its operations still in the ring.
struct Connection(Option<Arc<OwnedFd>>);

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(fd) = &self.0 {
            let _ = rustix::net::shutdown(fd, Shutdown::Both);
        }
    }
}

pub struct Socket {
    fd: Arc<OwnedFd>,
    /// Present under epoll.
    readiness: Option<AsyncFd<Arc<OwnedFd>>>,
    connection: Connection,
    /// `SEND_ZC` was refused or only copied, as it always does over loopback.
    copies: Arc<AtomicBool>,
}

impl Socket {
    pub fn new(fd: Arc<OwnedFd>) -> io::Result<Self> {
        // Older kernels pass EAGAIN from a non-blocking socket through the ring.
        rustix::io::ioctl_fionbio(&fd, !ring::active())?;
        // SAFETY: the `Arc` keeps this one descriptor open for as long as the registration lives.
        let readiness = if ring::active() { None } else { Some(unsafe { AsyncFd::register(fd.clone()) }?) };
        Ok(Self { readiness, connection: Connection(Some(fd.clone())), fd, copies: Arc::default() })
    }

    pub fn is_local(&self) -> bool {
        is_local(&self.fd)
    }

    /// Takes the connection off this thread, still open, so that another can adopt it.
    pub fn detach(mut self) -> Arc<OwnedFd> {
        self.connection.0 = None;
        self.fd
    }

    /// Sends all of `bytes[range]`.
    pub async fn send<B: Stable>(&self, mut bytes: B, mut range: Range<usize>) -> io::Result<B> {
        while !range.is_empty() {
            let rest = &bytes[range.clone()];
            range.start += match &self.readiness {
                Some(readiness) => {
                    let send = |fd: &Arc<OwnedFd>| Ok(rustix::net::send(fd, rest, SendFlags::NOSIGNAL)?);
                    readiness.async_io(Interest::WRITABLE, send).await?
                }
                None => {
                    let entry = opcode::Send::new(Fd(self.fd.as_raw_fd()), rest.as_ptr(), rest.len() as u32)
                        .flags(libc::MSG_NOSIGNAL | libc::MSG_WAITALL);
                    // SAFETY: the operation holds the socket and the bytes, which are `Stable`.
                    let (sent, held) = unsafe { ring::submit(entry.build(), (bytes, self.fd.clone())) }.await;
                    bytes = held.0;
                    sent?
                }
            };
        }
        Ok(bytes)
    }

    /// Like `send`, but without copying the bytes where the kernel can do that.
    pub async fn send_shared(&self, buffer: &Arc<Buffer>, mut range: Range<usize>) -> io::Result<()> {
        while range.len() >= SMALLEST_ZERO_COPY_BYTES
            && !self.copies.load(Relaxed)
            && let Some(ring) = second_ring()
        {
            match ring.send(&self.fd, buffer, range.clone(), &self.copies).await {
                Ok(sent @ 1..) => range.start += sent,
                // If the connection is at fault, the plain send says so.
                _ => self.copies.store(true, Relaxed),
            }
        }
        self.send(Shared(buffer.clone()), range).await.map(drop)
    }

    /// Receives at least one byte into `bytes[range]`. The end of the stream is an error.
    pub async fn recv<B: Stable + DerefMut>(&self, mut bytes: B, range: Range<usize>) -> io::Result<(B, usize)> {
        let room = &mut bytes[range];
        let received = match &self.readiness {
            Some(readiness) => {
                let recv = |fd: &Arc<OwnedFd>| Ok(rustix::net::recv(fd, &mut *room, RecvFlags::empty())?.0);
                readiness.async_io(Interest::READABLE, recv).await?
            }
            None => {
                let entry = opcode::Recv::new(Fd(self.fd.as_raw_fd()), room.as_mut_ptr(), room.len() as u32);
                // SAFETY: the operation holds the socket and is the only owner of the bytes.
                let (received, held) = unsafe { ring::submit(entry.build(), (bytes, self.fd.clone())) }.await;
                bytes = held.0;
                received?
            }
        };
        if received == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"));
        }
        Ok((bytes, received))
    }
}

/// Whether it is one end of a socket pair.
pub fn is_local(socket: &OwnedFd) -> bool {
    rustix::net::sockopt::socket_domain(socket) == Ok(rustix::net::AddressFamily::UNIX)
}

/// What holds back the bytes that a socket has been given.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    None,
    Link,
    /// The peer is not reading fast enough.
    Receiver,
}

/// Also returns how many bytes the peer has acknowledged, modulo 2^32, if the socket is TCP's.
pub fn backlog(socket: &OwnedFd) -> (Backlog, Option<u32>) {
    if is_local(socket) {
        let has_room = poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0);
        return (if has_room { Backlog::None } else { Backlog::Link }, None);
    }
    // Words of `struct tcp_info`, whose newer fields libc lacks.
    const SEGMENT_BYTES: usize = 4;
    const ACKED_BYTES: usize = if cfg!(target_endian = "little") { 30 } else { 31 };
    const UNSENT_BYTES: usize = 36;
    const PEER_WINDOW_BYTES: usize = 57;
    let mut info = [0u32; PEER_WINDOW_BYTES + 1];
    // A kernel before 5.4 leaves this as it is.
    info[PEER_WINDOW_BYTES] = u32::MAX;
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut length)
    };
    let backlog = match info[UNSENT_BYTES] {
        0 => Backlog::None,
        _ if info[PEER_WINDOW_BYTES] / 2 < info[SEGMENT_BYTES] => Backlog::Receiver,
        _ => Backlog::Link,
    };
    (backlog, Some(info[ACKED_BYTES]))
}
