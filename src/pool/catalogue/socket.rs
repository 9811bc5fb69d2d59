//! The TCP connections under the calls to etcd. ureq's own can only limit how long a whole request or
//! answer takes, which a large one on a slow link exceeds. These limit how long no byte moves.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport};
use ureq::{Error, Timeout};

use crate::io::backlog;

/// For each of a member's addresses.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// A little more than etcd gives its own members.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(8);
const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

#[derive(Debug)]
pub(super) struct Dialer;

impl Connector for Dialer {
    type Out = Socket;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Socket>, Error> {
        let mut fault = Error::HostNotFound;
        for address in &details.addrs {
            match TcpStream::connect_timeout(address, CONNECT_PATIENCE) {
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    stream.set_nonblocking(true)?;
                    let buffers =
                        LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
                    return Ok(Some(Socket { fd: stream.into(), buffers }));
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => fault = Error::Timeout(Timeout::Connect),
                Err(error) => fault = error.into(),
            }
        }
        Err(fault)
    }
}

#[derive(Debug)]
pub(super) struct Socket {
    fd: OwnedFd,
    buffers: LazyBuffers,
}

/// Repeats `operation` until it does not have to wait for the socket to be `ready`.
fn when_ready(
    fd: &OwnedFd,
    ready: PollFlags,
    limit: NextTimeout,
    mut operation: impl FnMut() -> rustix::io::Result<usize>,
) -> Result<usize, Error> {
    let began = Instant::now();
    let mut moved_at = began;
    let mut last_acknowledged = None;
    loop {
        match operation() {
            Err(Errno::AGAIN | Errno::INTR) => {}
            outcome => return Ok(outcome.map_err(io::Error::from)?),
        }
        // A long request is still leaving the socket while its answer is awaited.
        let acknowledged = backlog(fd).1;
        if std::mem::replace(&mut last_acknowledged, acknowledged) != acknowledged {
            moved_at = Instant::now();
        }
        if limit.not_zero().is_some_and(|limit| began.elapsed() >= *limit) {
            return Err(Error::Timeout(limit.reason));
        }
        if moved_at.elapsed() >= SILENCE_LIMIT {
            let cause = format!("it has been silent for {} s", SILENCE_LIMIT.as_secs());
            return Err(io::Error::new(io::ErrorKind::TimedOut, cause).into());
        }
        // The operation meets any fault of the socket again.
        let _ = poll(&mut [PollFd::new(fd, ready)], Some(&LOOK_EVERY));
    }
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, limit: NextTimeout) -> Result<(), Error> {
        let mut unsent = &self.buffers.output()[..amount];
        while !unsent.is_empty() {
            let sent = when_ready(&self.fd, PollFlags::OUT, limit, || send(&self.fd, unsent, SendFlags::NOSIGNAL))?;
            unsent = &unsent[sent..];
        }
        Ok(())
    }

    fn await_input(&mut self, limit: NextTimeout) -> Result<bool, Error> {
        let room = self.buffers.input_append_buf();
        let receive = || recv(&self.fd, &mut *room, RecvFlags::empty()).map(|(length, _)| length);
        let length = when_ready(&self.fd, PollFlags::IN, limit, receive)?;
        self.buffers.input_appended(length);
        Ok(length > 0)
    }

    /// An idle connection with anything to read was closed, or is out of step.
    fn is_open(&mut self) -> bool {
        recv(&self.fd, &mut [0u8; 1], RecvFlags::PEEK).is_err_and(|error| error == Errno::AGAIN)
    }
}
