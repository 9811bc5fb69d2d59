//! Sends and receives on a connected stream socket, through this thread's ring or epoll. Touches the network.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use io_uring::{opcode, types::Fd};
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use tokio::io::{Interest, unix::AsyncFd};

use super::buffer::Buffer;
use super::ring;
use super::tcp::is_local;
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

    pub fn fd(&self) -> &OwnedFd {
        &self.fd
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
