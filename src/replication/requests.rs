//! What a master asks of a subordinate: to begin a session, and then questions outside the order of
//! operations. `subordinate/answers.rs` answers the questions.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::set::SetRecord;
use crate::wire::control::Lane;
use crate::wire::hello::{Greeter, Node, Token};
use crate::wire::request::request;
use crate::wire::{Attributes, Digest, Era, RelPath, Stat};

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
}
request!(Greeter: Replicate => Welcome);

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

/// Read these ranges now. The reply has an entry for each, which is `None` where there is no such file.
#[derive(Serialize, Deserialize)]
pub struct ReadDigests {
    pub ranges: Vec<(RelPath, Range<u64>)>,
    /// Also make sure that the files are on disk.
    pub sync: bool,
}
request!(ReplicaService: ReadDigests => Vec<Result<Option<Digest>, String>>);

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
