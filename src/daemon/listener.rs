//! Listening TCP sockets, and how a reload moves one. Accepts connections, and hands each on.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, spawn_local};

use crate::config::ListenAddress;
use crate::link;

/// An accept fails when the process is out of descriptors, and an immediate retry would only spin.
pub const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Starts a task for one connection, and returns at once.
pub type OnConnection = Rc<dyn Fn(TcpStream, SocketAddr)>;

/// Dropping a listener closes its socket, and leaves the connections that it accepted open.
pub struct Listener {
    address: ListenAddress,
    accepting: JoinHandle<()>,
}

impl Listener {
    pub fn open(address: ListenAddress, on_connection: OnConnection) -> io::Result<Self> {
        let socket = link::listen(address.ip, address.port)?;
        let accepting = spawn_local(async move {
            loop {
                match socket.accept().await {
                    Ok((stream, caller)) => on_connection(stream, caller),
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY_PAUSE).await,
                }
                // A flood of callers must not keep the thread's other tasks from running.
                tokio::task::yield_now().await;
            }
        });
        Ok(Self { address, accepting })
    }

    /// Unlike a drop, this returns only once the port is free.
    async fn close(mut self) {
        self.accepting.abort();
        let _ = (&mut self.accepting).await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

/// A listener whose address is set by parameters.
pub struct MovableListener {
    on_connection: OnConnection,
    ip_param: &'static str,
    port_param: &'static str,
    current: Option<Listener>,
}

impl MovableListener {
    /// A refusal names one of the two parameters in its cure.
    pub fn new(on_connection: OnConnection, ip_param: &'static str, port_param: &'static str) -> Self {
        Self { on_connection, ip_param, port_param, current: None }
    }

    pub fn close(&mut self) {
        self.current = None;
    }

    /// `None` closes the listener. If the new address is refused, the listener stays where it was.
    pub async fn move_to(&mut self, new: Option<ListenAddress>) -> Result<()> {
        let old = self.current.as_ref().map(|listener| listener.address);
        if new == old {
            return Ok(());
        }
        let Some(new) = new else {
            self.close();
            return Ok(());
        };
        // The same port on a wider or narrower address would collide with our own socket.
        if let Some(colliding) = self.current.take_if(|listener| listener.address.port == new.port) {
            colliding.close().await;
        }
        match Listener::open(new, self.on_connection.clone()) {
            Ok(listener) => {
                self.current = Some(listener);
                Ok(())
            }
            Err(error) => {
                if self.current.is_none()
                    && let Some(old) = old
                {
                    self.current = Listener::open(old, self.on_connection.clone()).ok();
                }
                Err(self.explain(new, &error))
            }
        }
    }

    fn explain(&self, ListenAddress { ip, port }: ListenAddress, error: &io::Error) -> anyhow::Error {
        let Self { ip_param, port_param, .. } = self;
        let choose_another = format!("choose another with `ptsconfigure -param {port_param}=...`");
        if error.kind() == ErrorKind::AddrInUse {
            anyhow!("port {port} is already in use; stop what uses it, or {choose_another}")
        } else if error.kind() == ErrorKind::AddrNotAvailable
            && let Some(ip) = ip
        {
            let cure = format!("correct it, or clear it with `ptsconfigure -param {ip_param}=`");
            anyhow!("{ip_param}={ip} is not an address of this host; {cure}")
        } else {
            anyhow!("cannot listen on port {port}: {error}; {choose_another}")
        }
    }
}
