//! A listening socket that a reload can move.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, spawn_local};

use super::Daemon;
use crate::link;

/// An accept fails when the process is out of descriptors, and an immediate retry would only spin.
pub const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// An address, or all of them, and a port.
pub type Place = (Option<IpAddr>, u16);

/// What a listener is for.
pub struct Service {
    /// Starts a task for one connection.
    pub answer: fn(Rc<Daemon>, TcpStream, SocketAddr),
    /// The parameters that set its address and its port.
    pub params: [&'static str; 2],
}

pub struct Listener {
    place: Place,
    accepting: JoinHandle<()>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

impl Service {
    pub(super) fn open(&self, daemon: &Rc<Daemon>, place: Place) -> std::io::Result<Listener> {
        let (listener, daemon, answer) = (link::listen(place.0, place.1)?, daemon.clone(), self.answer);
        let accepting = spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, caller)) => answer(daemon.clone(), stream, caller),
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY_PAUSE).await,
                }
                tokio::task::yield_now().await;
            }
        });
        Ok(Listener { place, accepting })
    }

    /// Moves or closes a listener. If the new place is refused, it stays where it was.
    pub(super) async fn rebind(
        &self,
        current: &mut Option<Listener>,
        daemon: &Rc<Daemon>,
        place: Option<Place>,
    ) -> Result<()> {
        let old = current.as_ref().map(|listener| listener.place);
        let Some((address, port)) = place.filter(|_| old != place) else {
            current.take_if(|_| place.is_none());
            return Ok(());
        };
        // The same port on a wider or narrower address would collide with our own socket.
        if let Some(mut listener) = current.take_if(|listener| listener.place.1 == port) {
            listener.accepting.abort();
            let _ = (&mut listener.accepting).await;
        }
        let Err(error) = self.open(daemon, (address, port)).map(|listener| *current = Some(listener)) else {
            return Ok(());
        };
        if let (None, Some(old)) = (&current, old) {
            *current = self.open(daemon, old).ok();
        }
        let [for_address, for_port] = self.params;
        Err(match (error.kind(), address) {
            (ErrorKind::AddrInUse, _) => anyhow!(
                "port {port} is already in use; stop what uses it, or choose another with `ptsconfigure -param {for_port}=...`"
            ),
            (ErrorKind::AddrNotAvailable, Some(address)) => anyhow!(
                "{for_address}={address} is not an address of this host; correct it, or clear it with `ptsconfigure -param {for_address}=`"
            ),
            _ => anyhow!(
                "cannot listen on port {port}: {error}; choose another with `ptsconfigure -param {for_port}=...`"
            ),
        })
    }
}
