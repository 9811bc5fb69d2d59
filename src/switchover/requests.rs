//! What the nodes of a set ask each other, and how. `daemon/switchover/` answers. Talks on the network.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::plan::Holding;
use crate::config::Address;
use crate::link::{self, Dialer, GREETING_PATIENCE, Keys};
use crate::replication::set::{MasterParams, SetRecord};
use crate::replication::subordinate::Following;
use crate::wire::control::Op;
use crate::wire::hello::{Greeter, Node, Token};
use crate::wire::request::{Request, request};
use crate::wire::{RelPath, Standing};

/// A node that takes longer to connect counts as unreachable.
const DIAL_PATIENCE: Duration = Duration::from_secs(4);

/// Opens a connection for one request to [`MemberService`].
#[derive(Serialize, Deserialize)]
pub struct Confer;
request!(Greeter: Confer => ());

/// The service of any node of a set.
pub enum MemberService {}

pub async fn ask<R: Request<Service = MemberService>>(
    keys: &Arc<Keys>,
    address: &Address,
    request: &R,
) -> Result<R::Reply> {
    let (link, ()) = Dialer::new(address.clone(), keys.clone()).call(address.port, &Confer, DIAL_PATIENCE).await?;
    Ok(link::ask(&link.with_patience(GREETING_PATIENCE), request, drop).await?)
}

#[derive(Serialize, Deserialize)]
pub struct ReadReport;
request!(MemberService: ReadReport => Report);

/// A node's part in its set.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    /// Its term is the highest that it knows of.
    pub node: Node,
    pub is_master: bool,
    /// The id of the master that it follows.
    pub follows: Option<String>,
    pub set: Option<SetRecord>,
}

impl Report {
    pub fn new(node: Node, is_master: bool, following: &Following, set: Option<SetRecord>) -> Self {
        let term = following.highest_term().max(set.as_ref().map_or(0, |set| set.term));
        Self { node: Node { term, ..node }, is_master, follows: following.master_id().map(Into::into), set }
    }

    /// The term in which the node is the master, or was until it stepped down, if it has had no master since.
    pub fn own_term(&self) -> Option<u64> {
        self.set.as_ref().filter(|set| set.own.is_none()).map(|set| set.term)
    }
}

/// Asks a master to send this subordinate all that it has now.
#[derive(Serialize, Deserialize)]
pub struct HandOver {
    pub heir: Address,
}
request!(MemberService: HandOver => ());

/// Follow this node, and no master of an earlier term. A master steps down. The reply comes once that is durable.
#[derive(Clone, Serialize, Deserialize)]
pub struct Promise {
    pub candidate: Node,
    /// Refuse unless you are still the master. Only one candidate can then take your place.
    pub is_for_master: bool,
}
request!(MemberService: Promise => ());

impl Promise {
    /// Changes `following`, which is that of the node with this report, or says why not.
    pub fn judge(&self, own: &Report, following: &mut Following) -> Result<()> {
        ensure!(own.node.id != self.candidate.id, "it is this node itself, or a clone of it");
        ensure!(own.is_master || !self.is_for_master, "it has just stepped down for another node");
        following.promise(&self.candidate, own.own_term().unwrap_or(0))
    }
}

/// Fetch whatever these nodes have that is further. The reply lists what failed.
#[derive(Serialize, Deserialize)]
pub struct Equalize {
    pub with: Vec<Address>,
    pub params: MasterParams,
}
request!(MemberService: Equalize => Vec<String>);

/// Sum up the replica, without what these parameters exclude.
#[derive(Serialize, Deserialize)]
pub struct ReadSums(pub MasterParams);
request!(MemberService: ReadSums => Sums);

#[derive(Serialize, Deserialize)]
pub struct Sums {
    /// As it was before the files were looked at.
    pub standing: Standing,
    pub buckets: Vec<u64>,
}

/// List what is in these buckets.
#[derive(Serialize, Deserialize)]
pub struct ListBuckets {
    pub params: MasterParams,
    pub is_wanted: Vec<bool>,
}
request!(MemberService: ListBuckets => Vec<(RelPath, Holding)>);

/// Opens a session in which the caller receives. The caller first sends pages of [`Order`], and then an empty one.
#[derive(Serialize, Deserialize)]
pub struct Supply {
    pub session: Token,
    pub window: u32,
}
request!(Greeter: Supply => ());

/// An operation that the caller wants to be offered.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Whatever is at the path, for the caller to record like this.
    Fetch { path: RelPath, lineage: u64, as_of: u64, is_torn: bool },
    /// A rename or a delete, which comes back as it is. A replica changes only through a session.
    Echo(Box<Op>),
}
