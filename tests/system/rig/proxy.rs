//! A proxy on loopback in front of a node, which can watch, damage and cut what passes.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Node, node::fresh_address};

/// Sees each block on its way to the node, with the port's offset from `PORT` and how many bytes
/// the connection carried before. Returning false cuts the connection.
pub type Meddler = dyn Fn(u16, usize, &mut [u8]) -> bool + Send + Sync;

pub struct Proxy {
    ip: Ipv4Addr,
    ports: std::ops::RangeInclusive<u16>,
    closed: Arc<AtomicBool>,
    is_cut: Arc<AtomicBool>,
}

fn relay(mut from: TcpStream, mut to: TcpStream, mut meddle: impl FnMut(&mut [u8]) -> bool + Send + 'static) {
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && meddle(&mut buffer[..length])
            && to.write_all(&buffer[..length]).is_ok()
        {}
        let _ = from.shutdown(Shutdown::Both);
        let _ = to.shutdown(Shutdown::Both);
    });
}

impl Proxy {
    /// Relays `PORT` and the `senders` ports after it.
    pub fn new(node: &Node, senders: u16, meddler: Arc<Meddler>) -> Self {
        let proxy = Self {
            ip: fresh_address(),
            ports: node.port..=node.port + senders,
            closed: Arc::default(),
            is_cut: Arc::default(),
        };
        for (offset, port) in (0..).zip(proxy.ports.clone()) {
            let listener = TcpListener::bind((proxy.ip, port)).unwrap();
            let node_address = (node.ip, port);
            let meddler = meddler.clone();
            let closed = proxy.closed.clone();
            let is_cut = proxy.is_cut.clone();
            std::thread::spawn(move || {
                for near in listener.incoming().flatten().take_while(|_| !closed.load(Relaxed)) {
                    let Ok(far) = TcpStream::connect(node_address) else { continue };
                    let meddler = meddler.clone();
                    let is_cut = is_cut.clone();
                    let mut carried = 0;
                    relay(far.try_clone().unwrap(), near.try_clone().unwrap(), |_| true);
                    relay(near, far, move |block| {
                        carried += block.len();
                        !is_cut.load(Relaxed) && meddler(offset, carried - block.len(), block)
                    });
                }
            });
        }
        proxy
    }

    /// Passes on all that goes to `PORT`, until it is cut.
    pub fn plain(node: &Node) -> Self {
        Self::new(node, 0, Arc::new(|_, _, _| true))
    }

    /// While the link is cut, each connection breaks at its next byte.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, Relaxed);
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.ip, self.ports.start())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.closed.store(true, Relaxed);
        for port in self.ports.clone() {
            let _ = TcpStream::connect((self.ip, port));
        }
    }
}
