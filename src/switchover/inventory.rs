//! Lists a replica's files for equalizing. Reads the disk and the ledger.
//!
//! Each path falls in one of a fixed number of buckets. Nodes first compare a sum for each bucket, and then list only
//! the buckets that differ.

use std::sync::Arc;

use anyhow::Result;

use super::plan::{Condition, Holding, Looks, masters_standing};
use super::requests::Sums;
use crate::config::Patterns;
use crate::io::parallel;
use crate::store::{self, Ledger, Tree, Trust, Walk, companions};
use crate::wire::{Kind, RelPath, Standing, Stat, fingerprint};

pub const BUCKETS: usize = 4096;
const PATHS_AT_ONCE: usize = 8192;

fn bucket_of(path: &RelPath) -> usize {
    twox_hash::XxHash3_64::oneshot(path.as_bytes()) as usize % BUCKETS
}

/// A node's files, and what it knows of them.
#[derive(Clone)]
pub struct Stock {
    pub tree: Tree,
    pub ledger: Arc<Ledger>,
    /// The term in which the node was the master, if it has had no master since. Its ledger is then out of date.
    pub own_term: Option<u64>,
}

impl Stock {
    pub fn standing(&self) -> Result<Standing> {
        self.own_term.map_or_else(|| self.ledger.standing(), |term| Ok(masters_standing(term)))
    }

    /// Runs `look` on all cores, for each entry whose path is wanted, and hands the results to `take`.
    fn visit<T: Send>(
        &self,
        exclude: &Patterns,
        is_wanted: impl Fn(&RelPath) -> bool,
        look: impl Fn(&RelPath, Stat) -> Result<T> + Sync,
        mut take: impl FnMut(T),
    ) -> Result<()> {
        let mut walk = Walk::new(&self.tree);
        walk.descend(RelPath::ROOT);
        let mut paths = std::iter::from_fn(|| {
            while let Some(found) = walk.next() {
                let Ok(entry) = found else { return found.err().map(Err) };
                if entry.kind == Kind::Special || exclude.matches(entry.path.as_path(), entry.kind == Kind::Dir) {
                    continue;
                }
                if entry.kind == Kind::Dir {
                    walk.descend(entry.path.clone());
                }
                if is_wanted(&entry.path) {
                    return Some(Ok(entry.path));
                }
            }
            None
        });
        while let batch = paths.by_ref().take(PATHS_AT_ONCE).collect::<store::Result<Vec<_>>>()?
            && !batch.is_empty()
        {
            let results = parallel::map_runs(&batch, |run| {
                let mut lookups = self.tree.lookups();
                run.iter().map(|path| lookups.stat(path)?.map(|stat| look(path, stat)).transpose()).collect()
            });
            for result in results {
                result?.into_iter().for_each(&mut take);
            }
        }
        Ok(())
    }

    pub fn sums(&self, exclude: &Patterns) -> Result<Sums> {
        let mut sums = Sums { standing: self.standing()?, buckets: vec![0; BUCKETS] };
        let hash = |path: &RelPath, stat| Ok((bucket_of(path), fingerprint(&(path, Looks::from(stat)))));
        self.visit(
            exclude,
            |_| true,
            hash,
            |(bucket, hash)| sums.buckets[bucket] = sums.buckets[bucket].wrapping_add(hash),
        )?;
        Ok(sums)
    }

    fn holding(&self, path: &RelPath, stat: Stat) -> Result<Holding> {
        let record = if self.own_term.is_some() { None } else { self.ledger.get(path)? };
        let record = record.filter(|record| record.stat.is_some());
        let condition = match record {
            Some(record) if record.is_altered(&stat) => Condition::Altered,
            Some(record) if record.trust == Trust::Torn => Condition::Torn,
            Some(record) if record.lineage != 0 && record.trust.is_current() => Condition::Current,
            Some(record) if record.lineage != 0 => Condition::Unsure,
            _ => Condition::Unrecorded,
        };
        let (lineage, as_of) = record.map_or((0, 0), |record| (record.lineage, record.as_of));
        Ok(Holding {
            looks: stat.into(),
            condition,
            lineage,
            as_of,
            is_companion: companions::is_companion(&self.tree, path),
        })
    }

    /// `is_wanted` has an entry for each bucket.
    pub fn list(&self, exclude: &Patterns, is_wanted: &[bool]) -> Result<Vec<(RelPath, Holding)>> {
        let mut listed = Vec::new();
        let describe = |path: &RelPath, stat| Ok((path.clone(), self.holding(path, stat)?));
        self.visit(
            exclude,
            |path| is_wanted.get(bucket_of(path)) == Some(&true),
            describe,
            |entry| listed.push(entry),
        )?;
        Ok(listed)
    }
}
