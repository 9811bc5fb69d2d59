//! Which subordinates a command asks, and how many of them must agree. This module reads the subordinates' state.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::config::Address;
use crate::replication::master::peer::PeerHandle;
use crate::wire::printable;

/// The default is every subordinate.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Quorum {
    /// `None` for all that are asked.
    pub count: Option<usize>,
    /// The names or addresses of those to ask. Empty for all.
    pub nodes: Vec<String>,
}

/// A quorum, among the subordinates of the moment.
pub struct Voters {
    pub peers: Vec<Arc<PeerHandle>>,
    pub needed: usize,
}

/// A subordinate that has not connected since the master started may yet turn out to have the name.
#[derive(Debug, thiserror::Error)]
#[error("no subordinate is known as {name} yet; name one that is not connected by its address")]
pub struct NameUnknownYet {
    name: String,
    /// A first attempt to connect is still under way.
    pub is_dialling: bool,
}

fn is_called(peer: &PeerHandle, node: &str) -> bool {
    peer.state.lock().name.as_deref() == Some(node)
        || peer.address.host.eq_ignore_ascii_case(node)
        || node.parse::<Address>().as_ref() == Ok(&peer.address)
}

fn check_name(peers: &[Arc<PeerHandle>], node: &str) -> Result<()> {
    let name = printable(node);
    match peers.iter().filter(|peer| is_called(peer, node)).count() {
        0 => {}
        1 => return Ok(()),
        _ => bail!("several subordinates are known as {name}; name one by its address and port"),
    }
    let nameless: Vec<_> = peers.iter().filter(|peer| peer.state.lock().name.is_none()).collect();
    if !nameless.is_empty() {
        bail!(NameUnknownYet { name, is_dialling: nameless.iter().any(|peer| peer.state.lock().problem.is_none()) });
    }
    let known =
        |peer: &Arc<PeerHandle>| format!("{} at {}", peer.state.lock().name.as_deref().unwrap_or(""), peer.address);
    bail!("{name} is not among the subordinates, which are {}", peers.iter().map(known).collect::<Vec<_>>().join(", "))
}

impl Quorum {
    pub(super) fn among(&self, mut peers: Vec<Arc<PeerHandle>>) -> Result<Voters> {
        ensure!(
            !peers.is_empty(),
            "this master has no subordinate until a node in AWAITED returns, or you set SUBORDINATES"
        );
        self.nodes.iter().try_for_each(|node| check_name(&peers, node))?;
        peers.retain(|peer| self.nodes.is_empty() || self.nodes.iter().any(|node| is_called(peer, node)));
        let needed = self.count.unwrap_or(peers.len()).max(1);
        ensure!(needed <= peers.len(), "a quorum of {needed} cannot be had from {} subordinate(s)", peers.len());
        Ok(Voters { peers, needed })
    }
}
