//! `pts pause NODE` and `pts resume NODE`. This module saves the pause, or asks the node's relay to.

use std::time::Duration;

use anyhow::{Context, Result};

use super::quorum::Quorum;
use super::reach::list_behind;
use crate::replication::master::member::Reached;
use crate::replication::master::peer::PeerHandle;
use crate::replication::master::shared::Master;
use crate::replication::requests::PauseNode;

/// A session ends within a moment of its pause, unless the daemon's own thread hangs.
const SESSION_END_PATIENCE: Duration = Duration::from_secs(5);

impl Master {
    /// Returns the label of the member that `node` names.
    pub fn pause(&self, node: String, is_paused: bool) -> Result<String> {
        let quorum = Quorum { count: None, nodes: vec![node] };
        let member = self.voters(&quorum, &|| false)?.members.pop().context("there is no such subordinate")?;
        let label = member.to_string();
        if member.route.is_empty() {
            return self.pause_peer(&member.peer, is_paused).map(|()| label);
        }
        let session = member.peer.state.lock().session.clone();
        let session =
            session.with_context(|| format!("{label} is behind a relay that is not connected; run this there"))?;
        let reached = Reached { member, session };
        if let Some((relay, address)) = reached.relay() {
            relay.ask(&PauseNode { address, is_paused })()?;
        }
        list_behind(&reached.member.peer, &reached.session).map(|()| label)
    }

    pub(super) fn pause_peer(&self, peer: &PeerHandle, is_paused: bool) -> Result<()> {
        let known = self.peers().into_iter().map(|peer| peer.address.to_string());
        self.pauses.set_one(&peer.address.to_string(), is_paused, known)?;
        self.await_paused_sessions();
        Ok(())
    }

    /// Returns once nothing more goes to the subordinates that are paused.
    pub fn await_paused_sessions(&self) {
        for peer in self.peers().iter().filter(|peer| self.pauses.is_paused(Some(&peer.address.to_string()))) {
            peer.changed.wait_while_for(&mut peer.state.lock(), |state| state.session.is_some(), SESSION_END_PATIENCE);
        }
    }
}
