//! What a keeper asks of its disk.

use anyhow::Result;

use crate::pool::format::worker::{MergeRecord, PoolDescription};
use crate::pool::records::{Contents, CopyName, Head, Id};
use crate::pool::requests::{Condition, Wanted};
use crate::pool::world::World;

/// A worker that was down for more drops than this may bring a dropped table back in a recovery.
pub const REMEMBERED_DROPS: usize = 1 << 16;
/// A recovery can tell the rows of so many of a worker's merges from those of their inputs.
pub const REMEMBERED_MERGES: usize = 4096;

/// A change to what a worker remembers.
#[derive(Default)]
pub struct Memo {
    pub heads: Vec<Head>,
    /// Tables whose heads it no longer needs.
    pub forget: Vec<Id>,
    pub tombstones: Vec<Id>,
    pub description: Option<PoolDescription>,
    /// Parts that become unconfirmed, and parts that cease to be.
    pub begun: Vec<Id>,
    pub settled: Vec<Id>,
    pub merge: Option<MergeRecord>,
    pub forgotten_merges: Vec<Id>,
    pub begun_drop: Option<Head>,
    /// By its table.
    pub ended_drop: Option<Id>,
}

/// A worker's disk. Whatever a method changes is synced when it returns.
#[expect(async_fn_in_trait, reason = "no task changes threads")]
pub trait Shelf {
    type World: World;
    /// Verified, synced bytes that have no name yet, and vanish if dropped.
    type Staged;

    async fn gather(
        &self,
        world: &Self::World,
        wanted: &[Wanted],
        bytes_per_second: Option<u64>,
        on_progress: &dyn Fn(u64),
    ) -> Vec<Result<(Self::Staged, Contents)>>;
    async fn shelve(&self, staged: Vec<(Self::Staged, CopyName)>) -> Result<()>;
    /// Without `reread` it only looks for the copy.
    async fn examine(&self, copy: CopyName, reread: bool, on_progress: &dyn Fn(u64)) -> Result<Condition>;
    async fn unlink(&self, copies: Vec<CopyName>) -> Result<()>;
    /// Works on a full disk.
    async fn save_epoch(&self, epoch: u64) -> Result<()>;
    async fn save(&self, memo: &Memo) -> Result<()>;
    fn free_bytes(&self) -> u64;
}
