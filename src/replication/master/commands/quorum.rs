//! Which subordinates a command asks, and how many of them must agree. This module touches nothing.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::replication::master::member::Member;
use crate::wire::printable;

/// The default is every subordinate, and every node behind a relay.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Quorum {
    /// `None` for all that are asked.
    pub count: Option<usize>,
    /// The names or addresses of those to ask. Empty for all.
    pub nodes: Vec<String>,
}

/// A quorum, among the members of the moment.
pub struct Voters {
    pub members: Vec<Member>,
    pub needed: usize,
}

/// A subordinate that has not connected since the master started may yet turn out to be what is missing.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct UnknownYet {
    cause: String,
    /// A first attempt to connect is still under way.
    pub is_dialling: bool,
}

fn is_any_dialling(members: &[Member]) -> bool {
    members.iter().any(|member| member.is_unknown && !member.has_problem)
}

fn check_name(members: &[Member], node: &str) -> Result<()> {
    let name = printable(node);
    match members.iter().filter(|member| member.is_called(node)).count() {
        0 => {}
        1 => return Ok(()),
        _ => bail!("several subordinates are known as {name}; name one by its address and port"),
    }
    if members.iter().any(|member| member.is_unknown) {
        let cause = format!("no subordinate is known as {name} yet; name one that is not connected by its address");
        bail!(UnknownYet { cause, is_dialling: is_any_dialling(members) });
    }
    let known = |member: &Member| format!("{} at {member}", member.name.as_deref().unwrap_or(""));
    bail!(
        "{name} is not among the subordinates, which are {}",
        members.iter().map(known).collect::<Vec<_>>().join(", ")
    )
}

impl Quorum {
    pub(super) fn among(&self, mut members: Vec<Member>) -> Result<Voters> {
        ensure!(
            !members.is_empty(),
            "this master has no subordinate until a node in AWAITED returns, or you set SUBORDINATES"
        );
        self.nodes.iter().try_for_each(|node| check_name(&members, node))?;
        members.retain(|member| self.nodes.is_empty() || self.nodes.iter().any(|node| member.is_called(node)));
        let needed = self.count.unwrap_or(members.len()).max(1);
        if needed > members.len() {
            let cause = format!("a quorum of {needed} cannot be had from {} subordinate(s)", members.len());
            // One of them may be a relay.
            ensure!(self.nodes.is_empty() && is_any_dialling(&members), cause);
            bail!(UnknownYet { cause, is_dialling: true });
        }
        Ok(Voters { members, needed })
    }
}
