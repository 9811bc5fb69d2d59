//! Sends and receives on a connected stream socket, through this thread's ring or epoll. Touches the network.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use io_uring::{opcode, types::Fd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use tokio::io::{Interest, unix::AsyncFd};

use super::buffer::Buffer;
use super::ring;
use super::zero_copy::second_ring;

/// For a smaller send, pinning the pages and waiting until the kernel frees them costs more than a copy.
const SMALLEST_ZERO_COPY_BYTES: usize = 64 << 10;

/// Owned bytes that stay where they are when their owner moves.
pub trait Stable: Deref<Target = [u8]> + Unpin + sealed::Sealed + 'static {}
impl<T: Deref<Target = [u8]> + Unpin + sealed::Sealed + 'static> Stable for T {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for Vec<u8> {}
    impl Sealed for super::Buffer {}
    impl Sealed for super::SharedBuffer {}
}

/// A buffer that several sockets may be sending at once.
pub struct SharedBuffer(Arc<Buffer>);

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Shuts the connection down when dropped, which also ends its submissions that are still in the ring.
struct ShutdownGuard(Option<Arc<OwnedFd>>);

impl ShutdownGuard {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        if let Some(fd) = &self.0 {
            let _ = rustix::net::shutdown(fd, Shutdown::Both);
        }
    }
}

pub struct Socket {
    fd: Arc<OwnedFd>,
    /// The registration with epoll, or `None` on a ring.
    readiness: Option<AsyncFd<Arc<OwnedFd>>>,
    shutdown: ShutdownGuard,
    /// Set once `SEND_ZC` was refused, or has copied the bytes after all, as it always does over loopback.
    kernel_copies: Arc<AtomicBool>,
}

impl Socket {
    pub fn new(fd: Arc<OwnedFd>) -> io::Result<Self> {
        // Older kernels pass EAGAIN from a non-blocking socket through the ring.
        rustix::io::ioctl_fionbio(&fd, !ring::is_active())?;
        // SAFETY: the `Arc` keeps this one descriptor open for as long as the registration lives.
        let readiness = if ring::is_active() { None } else { Some(unsafe { AsyncFd::register(fd.clone()) }?) };
        Ok(Self { readiness, shutdown: ShutdownGuard(Some(fd.clone())), fd, kernel_copies: Arc::default() })
    }

    pub fn is_local(&self) -> bool {
        is_local(&self.fd)
    }

    /// Takes the connection off this thread, still open, so that another can adopt it.
    pub fn detach(mut self) -> Arc<OwnedFd> {
        self.shutdown.disarm();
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
                    // SAFETY: the submission holds the socket and the bytes, which are `Stable`.
                    let (sent, (returned, _)) = unsafe { ring::submit(entry.build(), (bytes, self.fd.clone())) }.await;
                    bytes = returned;
                    sent?
                }
            };
        }
        Ok(bytes)
    }

    /// Works like `send`, but without copying the bytes where the kernel can do that.
    pub async fn send_shared(&self, buffer: &Arc<Buffer>, mut range: Range<usize>) -> io::Result<()> {
        while range.len() >= SMALLEST_ZERO_COPY_BYTES
            && !self.kernel_copies.load(Relaxed)
            && let Some(ring) = second_ring()
        {
            match ring.send(&self.fd, buffer, range.clone(), &self.kernel_copies).await {
                Ok(sent @ 1..) => range.start += sent,
                // If the connection is at fault, the plain send says so.
                _ => self.kernel_copies.store(true, Relaxed),
            }
        }
        self.send(SharedBuffer(buffer.clone()), range).await?;
        Ok(())
    }

    /// Receives at least one byte into `bytes[range]`. The end of the stream is an error.
    pub async fn recv<B: Stable + DerefMut>(&self, mut bytes: B, range: Range<usize>) -> io::Result<(B, usize)> {
        let room = &mut bytes[range];
        let received = match &self.readiness {
            Some(readiness) => {
                let recv = |fd: &Arc<OwnedFd>| {
                    let (received, _) = rustix::net::recv(fd, &mut *room, RecvFlags::empty())?;
                    Ok(received)
                };
                readiness.async_io(Interest::READABLE, recv).await?
            }
            None => {
                let entry = opcode::Recv::new(Fd(self.fd.as_raw_fd()), room.as_mut_ptr(), room.len() as u32);
                // SAFETY: the submission holds the socket and is the only owner of the bytes.
                let (received, (returned, _)) = unsafe { ring::submit(entry.build(), (bytes, self.fd.clone())) }.await;
                bytes = returned;
                received?
            }
        };
        if received == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"));
        }
        Ok((bytes, received))
    }
}

/// Whether the socket is one end of a socket pair.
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

/// How a socket's sending goes.
pub struct SendState {
    pub backlog: Backlog,
    /// How many bytes the peer has acknowledged, modulo 2^32. Only TCP knows.
    pub acknowledged_bytes: Option<u32>,
}

/// Asks the kernel what holds the socket's bytes back.
pub fn send_state(socket: &OwnedFd) -> SendState {
    if is_local(socket) {
        let has_room = poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0);
        let backlog = if has_room { Backlog::None } else { Backlog::Link };
        return SendState { backlog, acknowledged_bytes: None };
    }
    let state = TcpState::of(socket);
    let backlog = if state.unsent_bytes == 0 {
        Backlog::None
    } else if state.peer_window_bytes / 2 < state.packet_bytes {
        Backlog::Receiver
    } else {
        Backlog::Link
    };
    SendState { backlog, acknowledged_bytes: Some(state.acknowledged_bytes) }
}

/// The fields of the kernel's `struct tcp_info` that pts uses. libc lacks the newer ones.
struct TcpState {
    /// The most data that one packet carries.
    packet_bytes: u32,
    /// The low half of a 64-bit count.
    acknowledged_bytes: u32,
    unsent_bytes: u32,
    peer_window_bytes: u32,
}

impl TcpState {
    fn of(socket: &OwnedFd) -> Self {
        const PACKET_WORD: usize = 4;
        const ACKNOWLEDGED_WORD: usize = if cfg!(target_endian = "little") { 30 } else { 31 };
        const UNSENT_WORD: usize = 36;
        const PEER_WINDOW_WORD: usize = 57;
        let mut words = [0u32; PEER_WINDOW_WORD + 1];
        // A kernel before 5.4 does not report the window, which then counts as wide open.
        words[PEER_WINDOW_WORD] = u32::MAX;
        let mut length = size_of_val(&words) as libc::socklen_t;
        let address = words.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `length` bytes.
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, address, &mut length) };
        Self {
            packet_bytes: words[PACKET_WORD],
            acknowledged_bytes: words[ACKNOWLEDGED_WORD],
            unsent_bytes: words[UNSENT_WORD],
            peer_window_bytes: words[PEER_WINDOW_WORD],
        }
    }
}
