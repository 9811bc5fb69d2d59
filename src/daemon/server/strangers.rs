//! Callers who have not shown a key yet, and the limits on what they can cost. Runs handshakes, and writes to the log.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::link::{self, Caller, GREETING_PATIENCE, Keys};
use crate::wire::request::Call;

/// Beyond this many strangers, the one who has waited longest is cut off. An honest handshake takes two
/// round trips, so a flood of idle ones cannot keep it out.
const MOST_STRANGERS: usize = 256;
/// Strangers must not be able to fill the log.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Strangers {
    /// The unfinished handshakes, in the order of arrival. Dropping a sender cuts that caller off.
    waiting: RefCell<BTreeMap<u64, oneshot::Sender<()>>>,
    arrivals: Cell<u64>,
    last_complaint: Cell<Option<Instant>>,
}

impl Strangers {
    /// Returns the caller and its hello, once the caller has shown one of `keys`.
    pub async fn authenticate(&self, stream: TcpStream, keys: &Keys) -> Result<(Caller, Call)> {
        let arrival = self.arrivals.get();
        self.arrivals.set(arrival + 1);
        let (stay, cut_off) = oneshot::channel();
        self.waiting.borrow_mut().insert(arrival, stay);
        if self.waiting.borrow().len() > MOST_STRANGERS {
            self.waiting.borrow_mut().pop_first();
        }
        let socket = link::tuned(stream);
        let greeted = tokio::select! {
            greeted = async { link::answer(socket?, keys).await } => greeted.map_err(Into::into),
            () = tokio::time::sleep(GREETING_PATIENCE) => Err(anyhow!("its handshake did not end")),
            _ = cut_off => Err(anyhow!("too many handshakes are unfinished")),
        };
        self.waiting.borrow_mut().remove(&arrival);
        greeted
    }

    /// Logs a refusal, unless one was logged a moment ago.
    pub fn complain(&self, caller: IpAddr, why: impl Display) {
        if self.last_complaint.get().is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            self.last_complaint.set(Some(Instant::now()));
            tracing::warn!("refused a call from {caller}: {why}");
        }
    }
}
