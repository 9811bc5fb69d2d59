//! Runs a control connection: messages both ways at once, until it breaks or falls silent.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Notify;

use super::{Link, Meter};
use crate::wire::{self, MAX_MESSAGE_BYTES};

/// Each end sends something at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// More than an honest peer ever leaves unread.
const MOST_UNSENT_BYTES: usize = 64 << 20;
const SEND_BYTES: usize = 64 << 10;

/// Messages waiting to be sent. Those queued together share a TLS record and a system call.
#[derive(Default)]
pub struct Outgoing {
    bytes: RefCell<Vec<u8>>,
    queued: Notify,
    has_unsent: Cell<bool>,
    emptied: Notify,
}

impl Outgoing {
    pub fn push(&self, message: &impl Serialize) {
        wire::delimit(&wire::encode(message), &mut self.bytes.borrow_mut());
        self.has_unsent.set(true);
        self.queued.notify_one();
    }

    /// Returns when the kernel has every message that was pushed.
    pub async fn flushed(&self) {
        if self.has_unsent.get() {
            self.emptied.notified().await;
        }
    }
}

/// Returns why the connection ended. `receive` is called for each message.
pub async fn converse<T: DeserializeOwned>(
    mut link: Link,
    meter: Arc<Meter>,
    outgoing: &Outgoing,
    mut receive: impl FnMut(T) -> io::Result<()>,
) -> io::Error {
    link.for_control(meter, SILENCE_LIMIT);
    let prelude = link.prelude.take();
    let reading = async {
        if let Some(prelude) = prelude {
            prelude(&link).await?;
        }
        loop {
            receive(link.recv_message(MAX_MESSAGE_BYTES).await?)?;
            if outgoing.bytes.borrow().len() > MOST_UNSENT_BYTES {
                return Err(io::Error::other("the peer does not read what it is sent"));
            }
            tokio::task::consume_budget().await;
        }
    };
    let writing = async {
        loop {
            outgoing.queued.notified().await;
            for piece in outgoing.bytes.take().chunks(SEND_BYTES) {
                link.send(&[piece]).await?;
            }
            if outgoing.bytes.borrow().is_empty() {
                outgoing.has_unsent.set(false);
                outgoing.emptied.notify_waiters();
            }
        }
    };
    let Err::<std::convert::Infallible, _>(error) = tokio::select! {
        biased;
        ended = reading => ended,
        ended = writing => ended,
    };
    error
}
