//! The TCP connection under gRPC, and the limit on how long no byte moves on it. Touches the network and the clock.
//!
//! gRPC's own deadline limits how long a whole request takes, which a large one on a slow link would exceed. Its pings
//! cannot serve either, because they queue behind the data, and etcd hangs up on a client that sends many.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::Shutdown;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use crate::io::tcp::TcpState;

/// The time that each of a member's addresses gets.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// The limit is a little more than etcd gives its own members.
const SILENCE_LIMIT: Duration = Duration::from_secs(8);
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A ping and its echo come to less than this, and one packet of data to more. etcd can be set to ping often, and
/// that must not keep a request waiting for ever.
const PING_BYTES: u32 = 128;

/// Tries each of the host's addresses in turn.
pub async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let lookup = timeout(SILENCE_LIMIT, lookup_host((host, port))).await;
    let addresses = lookup.map_err(|_| io::Error::new(ErrorKind::TimedOut, "the lookup of its name timed out"))??;
    let mut failure = io::Error::new(ErrorKind::NotFound, "its name has no address");
    for address in addresses {
        match timeout(CONNECT_PATIENCE, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => failure = error.kind().into(),
            Ok(Err(error)) => failure = error,
            Err(_) => failure = io::Error::new(ErrorKind::TimedOut, "connecting timed out"),
        }
    }
    Err(failure)
}

/// Watches the traffic of a socket that TLS and HTTP/2 own. Dropping the watchdog ends the connection.
pub struct Watchdog {
    socket: OwnedFd,
    /// The count wraps around.
    received_bytes: Arc<AtomicU32>,
}

impl Watchdog {
    /// Also returns the stream to use in place of `stream`.
    pub fn attach(stream: TcpStream) -> io::Result<(Self, impl AsyncRead + AsyncWrite + Send + Unpin)> {
        let watchdog = Self { socket: stream.as_fd().try_clone_to_owned()?, received_bytes: Arc::default() };
        let received_bytes = watchdog.received_bytes.clone();
        let counted = InspectReader::new(stream, move |bytes: &[u8]| {
            received_bytes.fetch_add(bytes.len() as u32, Relaxed);
        });
        Ok((watchdog, counted))
    }

    /// Sent bytes count once they are acknowledged, because a long request is still leaving the socket while its
    /// response is awaited. The count wraps around.
    fn moved_bytes(&self) -> u32 {
        let acknowledged_bytes = TcpState::of(&self.socket).map(|state| state.counts.acknowledged_bytes);
        self.received_bytes.load(Relaxed).wrapping_add(acknowledged_bytes.unwrap_or(0))
    }

    /// Waits for `work` for as long as bytes move in either direction.
    pub async fn unless_silent<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut work = std::pin::pin!(work);
        let mut moved_before = self.moved_bytes();
        let mut silence = Duration::ZERO;
        while silence < SILENCE_LIMIT {
            if let Ok(outcome) = timeout(LOOK_EVERY, &mut work).await {
                return Ok(outcome);
            }
            let moved_now = self.moved_bytes();
            if moved_now.wrapping_sub(moved_before) > PING_BYTES {
                silence = Duration::ZERO;
            } else {
                silence += LOOK_EVERY;
            }
            moved_before = moved_now;
        }
        Err(io::Error::new(ErrorKind::TimedOut, format!("it has been silent for {} s", SILENCE_LIMIT.as_secs())))
    }
}

impl Drop for Watchdog {
    /// HTTP/2's tasks would otherwise go on sending a request that was given up.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }
}
