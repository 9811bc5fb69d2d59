//! The ports above `PORT`, on which a master's data streams arrive. Listens on each for as long as someone needs it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

use crate::config::ListenAddress;
use crate::daemon::listener::{Listener, OnConnection};
use crate::wire::hello::MAX_STREAMS;

/// A session and a probe may need the same port at once, so they share its listener.
#[derive(Default)]
pub struct SenderPorts(RefCell<HashMap<u16, Weak<Listener>>>);

/// Keeps some sender ports open. Each is listed under the number of its stream.
#[derive(Default)]
pub struct HeldPorts(BTreeMap<u8, Rc<Listener>>);

impl HeldPorts {
    pub fn stream_numbers(&self) -> Vec<u8> {
        self.0.keys().copied().collect()
    }
}

impl SenderPorts {
    /// Opens as many as it can of the `count` ports above `base`.
    pub fn open(&self, base: ListenAddress, count: u8, on_connection: &OnConnection) -> HeldPorts {
        let mut held = HeldPorts::default();
        for number in 1..=count.min(MAX_STREAMS) {
            let Some(port) = base.port.checked_add(number.into()) else { break };
            match self.share_or_open(ListenAddress { port, ..base }, on_connection) {
                Ok(listener) => {
                    held.0.insert(number, listener);
                }
                Err(error) => {
                    tracing::warn!("stream {number} will use port {}: cannot listen on {port}: {error}", base.port);
                }
            }
        }
        held
    }

    fn share_or_open(&self, address: ListenAddress, on_connection: &OnConnection) -> std::io::Result<Rc<Listener>> {
        let mut listeners = self.0.borrow_mut();
        if let Some(listener) = listeners.get(&address.port).and_then(Weak::upgrade) {
            return Ok(listener);
        }
        let listener = Rc::new(Listener::open(address, on_connection.clone())?);
        listeners.insert(address.port, Rc::downgrade(&listener));
        Ok(listener)
    }
}
