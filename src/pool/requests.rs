//! What can be asked of a worker, with the type of each reply. `worker/answers.rs` answers these.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::format::worker::MergeRecord;
use super::records::{Contents, CopyName, Freeze, Head, Id, Roster, SegmentId};
use super::settings::{Settings, TableName};
use super::table_status::TableStatus;
use crate::wire::one_line;
use crate::wire::request::request;

/// The service of a worker.
pub enum WorkerService {}

/// Check that the catalogue has lost nothing that you know. If it has, freeze it and reply with the freeze.
#[derive(Serialize, Deserialize)]
pub struct Vouch;
request!(WorkerService: Vouch => Option<Freeze>);

/// Vouch, and unlink all that is retired.
#[derive(Serialize, Deserialize)]
pub struct Tidy;
request!(WorkerService: Tidy => ());

/// Record this intent's commit on your shelf.
#[derive(Serialize, Deserialize)]
pub struct Witness {
    pub intent: Id,
    pub table: TableName,
}
request!(WorkerService: Witness => ());

/// Get segments from other workers, and record the heads of their tables.
///
/// The reply has an entry for each wanted segment, which is verified and synced if it is `Ok`.
/// Each update is a number of bytes that have arrived.
#[derive(Serialize, Deserialize)]
pub struct Fetch {
    pub intent: Id,
    pub wanted: Vec<Wanted>,
    pub tables: Vec<TableName>,
    pub bytes_per_second: Option<u64>,
    pub merge: Option<MergeRecord>,
}
request!(WorkerService: Fetch => Vec<Result<Contents, String>>, updates u64);

/// Look for copies, tell the catalogue of any that are damaged, and record the heads of their tables.
///
/// The reply has an entry for each copy. Each update is a number of bytes that were read.
#[derive(Serialize, Deserialize)]
pub struct Check {
    pub copies: Vec<CopyName>,
    pub tables: Vec<TableName>,
    pub depth: CheckDepth,
}
request!(WorkerService: Check => Vec<Condition>, updates u64);

#[derive(Serialize, Deserialize)]
pub struct TakeInventory;
request!(WorkerService: TakeInventory => Inventory);

/// For the planner: list the tables, as the catalogue has them after this request has come.
#[derive(Serialize, Deserialize)]
pub struct ListTables;
request!(WorkerService: ListTables => Vec<TableStatus>);

/// Drop this table, although the catalogue has no room for a receipt.
///
/// The reply is false if the table has changed, and was kept.
#[derive(Serialize, Deserialize)]
pub struct DropTable(pub Head);
request!(WorkerService: DropTable => bool);

/// Enough to call a worker, and to name it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    pub id: Id,
    pub name: String,
    pub address: String,
}

impl std::fmt::Display for Contact {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "worker {} at {}", self.name, one_line(&self.address))
    }
}

/// The places where the same bytes can be read, best first.
pub type Sources = Vec<(Contact, CopyName)>;

/// A segment for a worker to assemble: one input is a move, and several are a merge.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub segment: SegmentId,
    pub inputs: Vec<Sources>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CheckDepth {
    /// Only look for each copy.
    Exists,
    /// Also read and decode each copy.
    Reread,
}

/// What a worker found when it looked at a copy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    Sound,
    /// Missing or rotten.
    Damaged,
    /// The copy is as it was written, but does not decode. No other copy does either.
    Miscoded,
}

/// What a worker has on its shelf, from which a catalogue can be rebuilt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub epoch: u64,
    pub roster: Roster,
    pub settings: Settings,
    pub heads: Vec<Head>,
    /// The latest tables and parts to be dropped, oldest first.
    pub tombstones: Vec<Id>,
    /// Parts of which the worker took copies, and then heard of no commit.
    pub unconfirmed: BTreeSet<Id>,
    pub copies: Vec<CopyName>,
    /// The worker's latest merges, oldest first.
    pub merges: Vec<MergeRecord>,
    /// Tables that the worker was told to drop, and for which it has filed no receipt yet.
    pub drops: Vec<Head>,
}
