//! What a master asks of a subordinate: to begin a session, and then questions outside the order of
//! operations. `subordinate/answers.rs` answers the questions.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::report::TreeStatus;
use super::set::SetRecord;
use crate::config::CollectedDir;
use crate::wire::control::Lane;
use crate::wire::hello::{Greeter, Node, Token};
use crate::wire::request::{Answer, AsJson, Call, request};
use crate::wire::{Attributes, Digest, Era, RelPath, Stat, one_line};

/// The most paths in one question or reply. With the longest paths it still fits a message.
pub const PAGE_ENTRIES: usize = 256;

/// Opens a master's control connection. The master sends [`Resume`] after the reply.
#[derive(Serialize, Deserialize)]
pub struct Replicate {
    pub master: Node,
    /// The address that the master dialled, so that one subordinate listed under two addresses is noticed.
    pub via: String,
    /// The master's latest runs, newest first, by which a clone of the master is noticed.
    pub runs: Vec<u64>,
    /// The directory of a collector.
    pub dir: Option<CollectedDir>,
    /// From a relay: the ids of the nodes above it, by which a loop is noticed.
    pub above: Vec<String>,
}
request!(Greeter: Replicate => Welcome);

/// A master that has paused a subordinate says so every few seconds, and learns its name.
#[derive(Serialize, Deserialize)]
pub struct StillPaused {
    pub master: Node,
    pub dir: Option<CollectedDir>,
}
request!(Greeter: StillPaused => Node);

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub node: Node,
    pub session: Token,
    /// How many operations a lane may have outstanding.
    pub window: u32,
    /// The run of the master that the replica last heard from.
    pub run: u64,
    /// How far each lane is durable on the replica.
    pub positions: [u64; 2],
    pub is_relay: bool,
}

/// Tells the replica how much of what it heard the master still knows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resume {
    pub run: u64,
    pub valid_through: u64,
    pub era: Era,
}

/// What a master tells a subordinate in a session, and needs no answer to.
#[derive(Serialize, Deserialize)]
pub enum MasterNote {
    /// Comes before any operation, and again after each reload.
    Set(SetRecord),
    /// The age of the oldest change that the subordinate lacks. Comes each second while there is one.
    Lag(Duration),
}

/// The service of a subordinate in a session.
pub enum ReplicaService {}

/// Compare the ledger with the disk under this path, and record doubts. The reply is the first page of those.
#[derive(Serialize, Deserialize)]
pub struct Audit(pub RelPath);
request!(ReplicaService: Audit => Vec<Doubt>);

/// The next page of doubts under `top`. A page that is not full is the last.
#[derive(Serialize, Deserialize)]
pub struct ListDoubts {
    pub top: RelPath,
    pub after: Option<RelPath>,
}
request!(ReplicaService: ListDoubts => Vec<Doubt>);

/// These files were reread and found equal. Drop their doubts if they have not changed since.
#[derive(Serialize, Deserialize)]
pub struct ClearDoubts(pub Vec<(RelPath, Stat)>);
request!(ReplicaService: ClearDoubts => ());

/// Read these ranges now. The reply has an entry for each.
#[derive(Serialize, Deserialize)]
pub struct ReadDigests {
    pub ranges: Vec<(RelPath, Range<u64>)>,
    /// Also make sure that the files are on disk.
    pub sync: bool,
}
request!(ReplicaService: ReadDigests => Vec<Digested>);

#[derive(Debug, Serialize, Deserialize)]
pub enum Digested {
    Found(Digest),
    /// The hook has taken the file away. It looked like this.
    Consumed(Stat),
    Missing,
    Unreadable(String),
}

/// The next page of names. The page is empty at the end.
#[derive(Serialize, Deserialize)]
pub struct ListNames {
    pub id: u64,
    /// A path starts a new listing under `id`.
    pub start: Option<RelPath>,
}
request!(ReplicaService: ListNames => Vec<RelPath>);

/// The master has nothing left to send, so partial files that were not touched for `idle` are abandoned.
#[derive(Serialize, Deserialize)]
pub struct Reclaim {
    pub idle: Duration,
}
request!(ReplicaService: Reclaim => ());

/// Fails if the fault that halted a lane at `path` is still there.
#[derive(Serialize, Deserialize)]
pub struct CheckReady {
    pub lane: Lane,
    pub path: RelPath,
    pub needed_bytes: u64,
}
request!(ReplicaService: CheckReady => ());

/// The master's `DATA_DIR` has these attributes. Let nobody into the replica whom they keep out.
#[derive(Serialize, Deserialize)]
pub struct Restrict(pub Attributes);
request!(ReplicaService: Restrict => ());

/// Asks a relay about the nodes behind it.
#[derive(Serialize, Deserialize)]
pub struct ListBehind;
request!(ReplicaService: ListBehind => AsJson<TreeStatus>);

/// Has a relay pass a request on. `route` has the address of each node on the way, and ends with the one that answers.
#[derive(Serialize, Deserialize)]
pub struct Forward {
    pub route: Vec<String>,
    pub call: Call,
}
request!(ReplicaService: Forward => Answer);

/// Has a relay wait until the node at `address` has all that the relay has under `tops`.
///
/// The reply comes within a second, and is `None` if the wait goes on. It does for as long as the same `id` is asked again.
#[derive(Clone, Serialize, Deserialize)]
pub struct AwaitNode {
    pub id: u64,
    pub address: String,
    pub tops: Vec<RelPath>,
    pub patience: Patience,
}
request!(ReplicaService: AwaitNode => Option<Result<Vec<FileFailure>, String>>);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Patience {
    /// Fail if the node is away or held up.
    None,
    /// Wait until it has acknowledged everything.
    UntilDelivered,
    /// Also have it look at its disk, and settle its doubts.
    UntilConfirmed,
}

/// Has a relay send these files again, and the node keep its old bytes. The reply lists those that failed.
#[derive(Serialize, Deserialize)]
pub struct RepairNode {
    pub address: String,
    pub paths: Vec<RelPath>,
}
request!(ReplicaService: RepairNode => Vec<FileFailure>);

/// Has a relay pause or resume the node at `address`.
#[derive(Serialize, Deserialize)]
pub struct PauseNode {
    pub address: String,
    pub is_paused: bool,
}
request!(ReplicaService: PauseNode => ());

#[derive(Clone, Serialize, Deserialize)]
pub struct FileFailure {
    pub path: RelPath,
    pub cause: String,
}

impl FileFailure {
    /// For one that a peer has reported.
    pub fn sanitised(self) -> Self {
        Self { cause: one_line(&self.cause), ..self }
    }
}

/// A file that the subordinate cannot vouch for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub path: RelPath,
    pub lineage: u64,
    /// Present if the file is as it was written, and only needs comparing with the master's.
    pub unchecked: Option<Stat>,
    /// The file should have left this path, and could not be deleted or renamed.
    pub is_doomed: bool,
}
