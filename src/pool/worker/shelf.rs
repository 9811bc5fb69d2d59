//! [`Shelf`] is all that a worker's logic can do to its disk. The daemon implements it with files, and
//! the simulation in memory.

use anyhow::Result;

use crate::pool::format::worker::{MergeRecord, PoolDescription};
use crate::pool::records::{Contents, CopyName, Head, Id};
use crate::pool::requests::{CheckDepth, Condition, Wanted};
use crate::pool::world::World;

/// A worker keeps at least so many tombstones. One that was down for more drops may bring a dropped table back in a
/// recovery.
pub const REMEMBERED_DROPS: usize = 1 << 16;
/// A worker keeps so many merge records. Without its record, a recovery cannot tell that a merged part
/// repeats its inputs.
pub const REMEMBERED_MERGES: usize = 4096;

/// A change to what a worker remembers.
#[derive(Default)]
pub struct Memo {
    /// Heads to keep, each in place of its table's earlier one.
    pub heads: Vec<Head>,
    /// Tables whose heads the worker no longer needs.
    pub forgotten_tables: Vec<Id>,
    pub tombstones: Vec<Id>,
    pub description: Option<PoolDescription>,
    /// Parts that become unconfirmed, because the worker takes its first copy of them before their commit.
    pub unconfirmed_parts: Vec<Id>,
    /// Parts that cease to be unconfirmed, because they were committed or their copies were unlinked.
    pub settled_parts: Vec<Id>,
    pub merge: Option<MergeRecord>,
    /// Merged parts whose records are too old to keep.
    pub forgotten_merges: Vec<Id>,
    /// The head of a table that the worker is to drop while etcd is out of space.
    pub begun_drop: Option<Head>,
    /// A table whose drop has got its receipt, or was called off.
    pub ended_drop: Option<Id>,
}

/// A worker's disk. Whatever a method changes is synced when it returns.
#[expect(async_fn_in_trait, reason = "no task changes threads")]
pub trait Shelf {
    type World: World;
    /// Verified, synced bytes that have no name yet, and vanish if dropped.
    type Staged;

    /// Fetches each wanted segment from other workers, and stages it.
    async fn gather(
        &self,
        world: &Self::World,
        wanted: &[Wanted],
        bytes_per_second: Option<u64>,
        on_progress: &dyn Fn(u64),
    ) -> Vec<Result<(Self::Staged, Contents)>>;

    /// Makes staged bytes into copies, under these names.
    async fn shelve(&self, staged: Vec<(Self::Staged, CopyName)>) -> Result<()>;

    async fn examine(&self, copy: CopyName, depth: CheckDepth, on_progress: &dyn Fn(u64)) -> Result<Condition>;

    async fn unlink(&self, copies: Vec<CopyName>) -> Result<()>;

    /// Saving the epoch must work on a full disk, because unlinking waits for it.
    async fn save_epoch(&self, epoch: u64) -> Result<()>;

    async fn save(&self, memo: &Memo) -> Result<()>;

    fn free_bytes(&self) -> u64;
}
