//! A connection between two members of a pool. No limit here is on how long something takes, only on
//! how long no byte moves, so a transfer over a slow link is never given up.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

use crate::io::{Buffer, backlog};
use crate::link::{HEARTBEAT, Link, Meter, Parked};
use crate::wire::MAX_MESSAGE_BYTES;

#[derive(PartialEq)]
struct Traffic {
    received_bytes: u64,
    /// What was sent may lie in the socket for long after the send has returned.
    acknowledged_bytes: Option<u32>,
}

/// One task may send while another receives. After an error it must be dropped.
pub struct Channel {
    link: Link,
    socket: Arc<OwnedFd>,
    received_bytes: Arc<AtomicU64>,
    /// How long nothing may move in either direction.
    pub patience: Duration,
}

impl Channel {
    pub fn new(parked: Parked, meter: Arc<Meter>, patience: Duration) -> io::Result<Self> {
        let socket = parked.socket();
        let received_bytes = Arc::<AtomicU64>::default();
        let mut link = parked.resume(meter)?;
        link.count_received_in(received_bytes.clone());
        Ok(Self { link, socket, received_bytes, patience })
    }

    pub fn received_bytes(&self) -> u64 {
        self.received_bytes.load(Relaxed)
    }

    /// `on_beat` is called for each second that `work` takes.
    async fn unless_stalled<T>(
        &self,
        work: impl Future<Output = io::Result<T>>,
        mut on_beat: impl FnMut(),
    ) -> io::Result<T> {
        let mut work = std::pin::pin!(work);
        let mut last_traffic = None;
        let mut silence = Duration::ZERO;
        while silence < self.patience {
            if let Ok(outcome) = tokio::time::timeout(HEARTBEAT, &mut work).await {
                return outcome;
            }
            on_beat();
            let traffic =
                Some(Traffic { received_bytes: self.received_bytes(), acknowledged_bytes: backlog(&self.socket).1 });
            silence = if traffic == last_traffic { silence + HEARTBEAT } else { HEARTBEAT };
            last_traffic = traffic;
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("the peer has been silent for {} s", silence.as_secs())))
    }

    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.unless_stalled(self.link.send_message(message), || {}).await
    }

    /// Sends `lead`, and then the first `length` bytes of `block`.
    pub async fn send_block(&self, lead: &[u8], block: &Arc<Buffer>, length: usize) -> io::Result<()> {
        self.unless_stalled(self.link.send_frame(lead, block, length), || {}).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.unless_stalled(self.link.recv_message(MAX_MESSAGE_BYTES), || {}).await
    }

    /// `on_progress` hears of the bytes as they arrive, `length` in all.
    pub async fn receive_block(&self, length: usize, on_progress: &dyn Fn(u64)) -> io::Result<Buffer> {
        let received_before = self.received_bytes();
        let mut reported_bytes = 0;
        let report = || {
            let arrived_bytes = (self.received_bytes() - received_before).min(length as u64);
            on_progress(arrived_bytes - reported_bytes);
            reported_bytes = arrived_bytes;
        };
        let block = self.unless_stalled(self.link.recv_payload(length), report).await?;
        on_progress(length as u64 - reported_bytes);
        Ok(block)
    }
}

pub fn is_timeout(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
}
