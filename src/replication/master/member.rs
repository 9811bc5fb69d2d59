//! Any node of the master's tree, and the way to ask it something. This module reads the subordinates' state.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;

use super::peer::{PeerHandle, PeerSession};
use super::shared::Master;
use crate::config::Recipient;
use crate::engine::source::Source;
use crate::replication::report::label;
use crate::replication::requests::{Forward, ReplicaService};
use crate::wire::request::{Call, Request};

/// A subordinate, or a node behind one, as it was when it was listed.
#[derive(Clone)]
pub struct Member {
    /// The subordinate, or the first relay on the way.
    pub peer: Arc<PeerHandle>,
    /// The address of each further node on the way, up to the member itself.
    pub route: Vec<String>,
    pub name: Option<String>,
    /// The member has yet to tell its name, or the nodes behind it.
    pub is_unknown: bool,
    pub has_problem: bool,
}

impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.peer, &other.peer) && self.route == other.route
    }
}

impl Member {
    pub fn is_called(&self, typed: &str) -> bool {
        let recipient = self.route.last().map_or(Ok(self.peer.address.clone()), |address| address.parse::<Recipient>());
        recipient.is_ok_and(|recipient| recipient.is_called(self.name.as_deref(), typed))
    }

    /// Whether `other` is reached through this member.
    pub fn is_above(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.peer, &other.peer)
            && other.route.len() > self.route.len()
            && other.route.starts_with(&self.route)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut way = [&[self.peer.address.to_string()], &self.route[..]].concat();
        out.write_str(&label(&way.pop().unwrap_or_default(), &way))
    }
}

impl Master {
    /// Each relay comes before the nodes behind it.
    pub(super) fn members(&self) -> Vec<Member> {
        let mut members = Vec::new();
        for peer in self.peers() {
            let state = peer.state.lock();
            members.push(Member {
                peer: peer.clone(),
                route: Vec::new(),
                name: state.name.clone(),
                is_unknown: state.behind.is_none(),
                has_problem: state.problem.is_some(),
            });
            members.extend(state.behind.iter().flat_map(|behind| &behind.subordinates).map(|node| Member {
                peer: peer.clone(),
                route: node.via.iter().chain([&node.address]).cloned().collect(),
                name: node.name.clone(),
                is_unknown: node.name.is_none(),
                has_problem: node.problem.is_some(),
            }));
        }
        members
    }
}

/// The way to one node's [`ReplicaService`].
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub source: &'a Source,
    pub route: &'a [String],
}

impl<'a> Line<'a> {
    pub fn direct(source: &'a Source) -> Self {
        Self { source, route: &[] }
    }

    /// Sends the request at once. The result waits for the reply.
    pub fn ask<R: Request<Service = ReplicaService> + 'static>(
        self,
        request: &R,
    ) -> Box<dyn FnOnce() -> Result<R::Reply>> {
        if self.route.is_empty() {
            let asked = self.source.ask(request);
            return Box::new(|| Ok(asked.wait()?));
        }
        let asked = self.source.ask(&Forward { route: self.route.into(), call: Call::new(request) });
        Box::new(|| Ok(asked.wait()?.open::<R>()?))
    }
}

/// A member that has reached some positions, and the session with its subordinate at that time.
pub struct Reached {
    pub member: Member,
    pub session: Arc<PeerSession>,
}

impl Reached {
    pub fn line(&self) -> Line<'_> {
        Line { source: &self.session.source, route: &self.member.route }
    }

    /// The relay that serves the member, and the member's address there. `None` for a subordinate.
    pub fn relay(&self) -> Option<(Line<'_>, String)> {
        let (address, route) = self.member.route.split_last()?;
        Some((Line { route, ..self.line() }, address.clone()))
    }
}
