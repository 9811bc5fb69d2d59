//! The index's records as they are stored, and their migration. See [`stored`] for the rule.
//!
//! Format 2 adds four fields to a node, two kinds of change, and the table of runs in order.

use anyhow::{Result, ensure};
use redb::{ReadableTable, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::schema::NODES;
use crate::replication::master::decisions::index::{Change, Counters, Ending, EntryKey, Fate, IndexNode, JournalEntry};
use crate::store::stored::{self, StatV1, TimeV1};
use crate::wire::Xattrs;
use crate::wire::control::{Arrival, Lane};

pub const FORMAT: u64 = 2;

/// A value that has a stored form.
pub trait StoredForm: Sized {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self>;
}

#[derive(Serialize, Deserialize)]
enum PositionV1 {
    Ordered(u64),
    Urgent(u64),
}

impl From<EntryKey> for PositionV1 {
    fn from(EntryKey { lane, position }: EntryKey) -> Self {
        match lane {
            Lane::Ordered => Self::Ordered(position),
            Lane::Urgent => Self::Urgent(position),
        }
    }
}

impl From<PositionV1> for EntryKey {
    fn from(stored: PositionV1) -> Self {
        match stored {
            PositionV1::Ordered(position) => Self { lane: Lane::Ordered, position },
            PositionV1::Urgent(position) => Self { lane: Lane::Urgent, position },
        }
    }
}

#[derive(Serialize, Deserialize)]
struct EndingV1 {
    position: u64,
    vanished: bool,
}

#[derive(Serialize, Deserialize)]
struct NodeV1 {
    id: u64,
    path: Vec<u8>,
    stat: StatV1,
    identity: Option<u64>,
    link_target: Vec<u8>,
    latest: Option<PositionV1>,
    touched: [u64; 2],
    rewritten: u64,
    seen: u64,
    heard: u64,
    ending: Option<EndingV1>,
}

#[derive(Serialize, Deserialize)]
struct NodeV2 {
    base: NodeV1,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    replaced: u64,
    /// A token, and whether the arrival is presumed.
    arrival: Option<(u64, bool)>,
    arrived: u64,
}

/// The first scan finds the attributes that a directory really has, and journals them.
impl From<NodeV1> for NodeV2 {
    fn from(base: NodeV1) -> Self {
        Self { replaced: base.rewritten, base, xattrs: Vec::new(), arrival: None, arrived: 0 }
    }
}

impl StoredForm for IndexNode {
    fn encode(&self) -> Vec<u8> {
        let base = NodeV1 {
            id: self.id,
            path: self.path.as_bytes().into(),
            stat: self.stat.into(),
            identity: self.identity,
            link_target: self.link_target.clone(),
            latest: self.latest.map(Into::into),
            touched: self.touched,
            rewritten: self.rewritten,
            seen: self.seen,
            heard: self.heard,
            ending: self.ending.map(|Ending { position, vanished }| EndingV1 { position, vanished }),
        };
        stored::encode(&NodeV2 {
            base,
            xattrs: self.xattrs.clone().into_iter().collect(),
            replaced: self.replaced,
            arrival: self.arrival.map(|arrival| (arrival.token, arrival.is_presumed)),
            arrived: self.arrived,
        })
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let NodeV2 { base, xattrs, replaced, arrival, arrived } = stored::decode(bytes)?;
        Ok(Self {
            id: base.id,
            path: base.path.try_into()?,
            stat: base.stat.into(),
            identity: base.identity,
            link_target: base.link_target,
            xattrs: Xattrs::from_iter(xattrs),
            latest: base.latest.map(Into::into),
            touched: base.touched,
            rewritten: base.rewritten,
            replaced,
            seen: base.seen,
            heard: base.heard,
            arrival: arrival.map(|(token, is_presumed)| Arrival { token, is_presumed }),
            arrived,
            ending: base.ending.map(|EndingV1 { position, vanished }| Ending { position, vanished }),
        })
    }
}

/// Format 1 had the variants up to `Delete`, so its entries are read as they are.
#[derive(Serialize, Deserialize)]
enum ChangeV2 {
    Whole { size: u64 },
    Tail { from: u64, size: u64 },
    Moved { size: u64 },
    Touch,
    Rename { from: Vec<u8>, is_dir: bool, replaces: u64 },
    Delete { propagate: bool },
    Withdraw { was_watched: bool, propagate: bool },
    Supersede { to: Vec<u8>, successor: Option<u64>, propagate: bool },
}

impl From<Change> for ChangeV2 {
    fn from(change: Change) -> Self {
        match change {
            Change::Whole { size } => Self::Whole { size },
            Change::Tail { from, size } => Self::Tail { from, size },
            Change::Moved { size } => Self::Moved { size },
            Change::Touch => Self::Touch,
            Change::Rename { from, is_dir, replaces } => {
                Self::Rename { from: from.as_bytes().into(), is_dir, replaces }
            }
            Change::Delete(Fate::Stays) => Self::Delete { propagate: false },
            Change::Delete(Fate::Goes) => Self::Delete { propagate: true },
            Change::Delete(Fate::Companion { was_watched, propagate }) => Self::Withdraw { was_watched, propagate },
            Change::Delete(Fate::Superseded { to, successor, propagate }) => {
                Self::Supersede { to: to.as_bytes().into(), successor, propagate }
            }
        }
    }
}

impl TryFrom<ChangeV2> for Change {
    type Error = anyhow::Error;

    fn try_from(stored: ChangeV2) -> Result<Self> {
        Ok(match stored {
            ChangeV2::Whole { size } => Self::Whole { size },
            ChangeV2::Tail { from, size } => {
                ensure!(from <= size, "a stored append ends before it starts");
                Self::Tail { from, size }
            }
            ChangeV2::Moved { size } => Self::Moved { size },
            ChangeV2::Touch => Self::Touch,
            ChangeV2::Rename { from, is_dir, replaces } => Self::Rename { from: from.try_into()?, is_dir, replaces },
            ChangeV2::Delete { propagate } => Self::Delete(if propagate { Fate::Goes } else { Fate::Stays }),
            ChangeV2::Withdraw { was_watched, propagate } => Self::Delete(Fate::Companion { was_watched, propagate }),
            ChangeV2::Supersede { to, successor, propagate } => {
                Self::Delete(Fate::Superseded { to: to.try_into()?, successor, propagate })
            }
        })
    }
}

#[derive(Serialize, Deserialize)]
struct EntryV2 {
    node: u64,
    path: Vec<u8>,
    change: ChangeV2,
    seen_at: TimeV1,
    since: u64,
    after: u64,
    supersedes: Option<PositionV1>,
}

impl StoredForm for JournalEntry {
    fn encode(&self) -> Vec<u8> {
        stored::encode(&EntryV2 {
            node: self.node,
            path: self.path.as_bytes().into(),
            change: self.change.clone().into(),
            seen_at: self.seen_at.into(),
            since: self.since,
            after: self.after,
            supersedes: self.supersedes.map(Into::into),
        })
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let EntryV2 { node, path, change, seen_at, since, after, supersedes } = stored::decode(bytes)?;
        Ok(Self {
            node,
            path: path.try_into()?,
            change: change.try_into()?,
            seen_at: seen_at.into(),
            since,
            after,
            supersedes: supersedes.map(Into::into),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct CountersV1 {
    run: u64,
    last: u64,
    heads: [u64; 2],
    floors: [u64; 2],
    bytes: u64,
}

impl StoredForm for Counters {
    fn encode(&self) -> Vec<u8> {
        let Self { run, last, heads, floors, bytes } = *self;
        stored::encode(&CountersV1 { run, last, heads, floors, bytes })
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let CountersV1 { run, last, heads, floors, bytes } = stored::decode(bytes)?;
        Ok(Self { run, last, heads, floors, bytes })
    }
}

pub fn migrate(from_format: u64, transaction: &WriteTransaction) -> Result<()> {
    const NODES_AT_ONCE: usize = 4096;
    ensure!(from_format == 1, "no release wrote that format");
    let mut nodes = transaction.open_table(NODES)?;
    let mut next_id = 0;
    loop {
        let page = nodes.range(next_id..)?.take(NODES_AT_ONCE);
        let old: Vec<NodeV1> = page.map(|pair| stored::decode(pair?.1.value())).collect::<Result<_>>()?;
        let Some(last) = old.last() else { return Ok(()) };
        next_id = last.id + 1;
        for node in old {
            nodes.insert(node.id, &*stored::encode(&NodeV2::from(node)))?;
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::replication::master::decisions::index::ReadIndex;
    use crate::replication::master::index::Index;
    use crate::store::{Ledger, stored};
    use crate::wire::RelPath;
    use crate::wire::control::Lane;

    #[test]
    fn the_index_of_format_1_opens_whole() {
        let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/replication/mid-transfer.tar.xz");
        let dir = tempfile::tempdir().unwrap();
        assert!(std::process::Command::new("tar").args(["-xf", sample]).current_dir(&dir).status().unwrap().success());
        let ledger = Ledger::open(&dir.path().join("west/state/ledger.redb")).unwrap();
        let (run, positions) = ledger.position().unwrap();
        // The second time, the index is in the newest format already.
        for _ in 0..2 {
            let index = Index::open(&dir.path().join("east/state/index.redb")).unwrap();
            let snapshot = index.read().unwrap();
            assert_eq!(index.valid_through(run).ok(), snapshot.counters().heads.into_iter().max());
            let nodes = snapshot.nodes_under(&RelPath::ROOT, None, 100).unwrap();
            let names: Vec<_> = nodes.iter().map(|node| format!("{} {}", node.path, node.data_bytes())).collect();
            assert_eq!(names, ["beat 5", "dir 0", "dir/link 0", "dir/log 6", "large 41943040", "new-name 8"]);
            assert_eq!(nodes[0].lane(), Lane::Urgent);
            assert_eq!(nodes[2].link_target, b"log");

            let owed = snapshot.entries_after(Lane::Ordered, positions[Lane::Ordered]).unwrap().map(Result::unwrap);
            let owed: Vec<_> = owed.map(|(_, entry)| format!("{} {:?}", entry.path, entry.change)).collect();
            for change in [
                "large Whole { size: 41943040 }",
                "dir/log Tail { from: 3, size: 6 }",
                "new-name Rename { from: old-name, is_dir: false, replaces: 0 }",
                "dir/doomed Delete(Goes)",
            ] {
                assert!(owed.iter().any(|found| found == change), "{owed:?}");
            }

            // Versions that 0.1.0 worked out still match, so nothing is even compared again.
            let record = ledger.get(&nodes[0].path).unwrap().unwrap();
            assert_eq!(record.version, stored::version_of(&nodes[0].stat));
            let tree = crate::store::Tree::open(&dir.path().join("west/data")).unwrap();
            let staging = crate::store::Staging::open(&tree, crate::store::Owner::Replication).unwrap();
            let partial = staging.partial(&nodes[4].path, nodes[4].stat.size).unwrap();
            assert!(partial.resume_point(stored::version_of(&nodes[4].stat)).unwrap() >= 16 << 20);
        }
    }
}
