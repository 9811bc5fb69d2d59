//! Decides which node has the furthest version of each path, and what this node must do to have them all.
//! Touches nothing.
//!
//! Every node comes to the same verdicts. A path that any node has is kept, unless a further node shows that the
//! file was renamed, or that a database has finished with its journal. So a delete that only some had replayed is undone.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::requests::Order;
use crate::config::Patterns;
use crate::store::companions;
use crate::wire::control::{Action, Lane, Op};
use crate::wire::{Era, Kind, RelPath, Standing, Stat, Timestamp};

/// All by which two nodes' entries are told apart. Both nodes took it from the master.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Looks {
    pub kind: Kind,
    pub mtime: Timestamp,
    pub size: u64,
    pub mode: u32,
}

impl From<Stat> for Looks {
    fn from(Stat { kind, size, meta, .. }: Stat) -> Self {
        let (mtime, size) = if kind == Kind::Dir { Default::default() } else { (meta.mtime, size) };
        Self { kind, mtime, size, mode: meta.permissions() }
    }
}

/// What a node's ledger says of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    /// The entry is as the node's position says.
    Current,
    /// The entry missed a change, or was written just before a crash.
    Unsure,
    Torn,
    /// The master no longer has the entry, or never had it.
    Unrecorded,
    /// Something other than replication has written to it.
    Altered,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Holding {
    pub looks: Looks,
    pub condition: Condition,
    /// 0 if there is none.
    pub lineage: u64,
    pub as_of: u64,
    /// The entry is a database's journal.
    pub is_companion: bool,
}

/// One node's entries in the buckets where the nodes differ.
pub struct Inventory {
    pub standing: Standing,
    pub holdings: BTreeMap<RelPath, Holding>,
}

/// The standing of a node that was the master in this term, and has followed no other since.
pub fn masters_standing(term: u64) -> Standing {
    Standing { era: Era { term, index_born: u64::MAX }, ..Standing::default() }
}

/// One node's entry at some path.
#[derive(Clone, Copy)]
struct Version {
    node: usize,
    rank: (Era, u64),
    holding: Holding,
}

impl Version {
    fn recency(&self) -> (Timestamp, u64, u32) {
        let Looks { mtime, size, mode, .. } = self.holding.looks;
        (mtime, size, mode)
    }

    fn is_masters(&self) -> bool {
        self.rank.0.index_born == u64::MAX
    }
}

/// The furthest node's version, unless its position says nothing about this file. Then the mtime decides.
fn furthest_replica(versions: &[Version]) -> Option<Version> {
    let is_intact = |version: &Version| version.holding.condition != Condition::Altered;
    let leader = versions.iter().max_by_key(|version| (is_intact(version), version.rank, version.recency()))?;
    let is_rival = |version: &&Version| match (leader.holding.condition, version.holding.condition) {
        (_, Condition::Altered) => false,
        (Condition::Current, Condition::Unsure | Condition::Torn) => {
            (version.rank.0, version.holding.lineage) == (leader.rank.0, leader.holding.lineage)
        }
        (condition, _) => condition != Condition::Current,
    };
    versions.iter().filter(is_rival).chain([leader]).max_by_key(|version| version.recency()).copied()
}

/// A former master has no ledger, and may have written after it had lost its place. So it wins only by a later mtime.
fn furthest(versions: Vec<Version>) -> Option<Version> {
    let (masters, replicas): (Vec<_>, Vec<_>) = versions.into_iter().partition(Version::is_masters);
    // An append that stopped halfway leaves a later mtime than the whole one has.
    let is_cut_short = |version: &&Version| {
        let Version { rank, holding: Holding { condition, lineage, looks, .. }, .. } = **version;
        let is_longer = |other: &Version| {
            (other.rank.0, other.holding.lineage) == (rank.0, lineage)
                && other.holding.condition != Condition::Altered
                && other.rank >= rank
                && other.holding.looks.size > looks.size
        };
        condition == Condition::Unsure && replicas.iter().any(is_longer)
    };
    let replica =
        furthest_replica(&replicas.iter().filter(|version| !is_cut_short(version)).copied().collect::<Vec<_>>());
    let is_later = |master: &Version| {
        replica.is_none_or(|replica| master.rank > replica.rank && master.recency() > replica.recency())
    };
    masters.into_iter().max_by_key(|master| master.rank).filter(is_later).or(replica)
}

struct Judge<'a> {
    nodes: &'a [Inventory],
    priority: &'a Patterns,
    /// For each node, the path of each lineage.
    places: Vec<HashMap<u64, &'a RelPath>>,
}

impl Judge<'_> {
    fn rank(&self, node: usize, path: &RelPath) -> (Era, u64) {
        let Standing { era, positions, .. } = self.nodes[node].standing;
        (era, positions[if self.priority.matches(path.as_path(), false) { Lane::Urgent } else { Lane::Ordered }])
    }

    fn versions(&self, path: &RelPath) -> impl Iterator<Item = Version> {
        let version = move |(node, inventory): (usize, &Inventory)| {
            Some(Version { node, holding: *inventory.holdings.get(path)?, rank: self.rank(node, path) })
        };
        self.nodes.iter().enumerate().filter_map(version)
    }

    fn further_nodes(&self, path: &RelPath, version: Version) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(move |&node| self.rank(node, path) > version.rank)
    }

    /// Where the furthest node that knows this file has it, if that is another path.
    fn renamed_to(&self, path: &RelPath, version: Version) -> Option<&RelPath> {
        let same_era =
            self.further_nodes(path, version).filter(|&node| self.nodes[node].standing.era == version.rank.0);
        let places = same_era
            .filter_map(|node| Some((self.rank(node, path), *self.places[node].get(&version.holding.lineage)?)));
        places.max().map(|(_, place)| place).filter(|place| *place != path)
    }

    /// Whether a further node has the database without this journal.
    fn is_spent(&self, path: &RelPath, version: Version) -> bool {
        let Some(database) = companions::database_of(path).filter(|_| version.holding.is_companion) else {
            return false;
        };
        // A path that no node lists is the same on all.
        let is_everywhere = self.versions(&database).next().is_none();
        self.further_nodes(path, version).any(|node| {
            let holdings = &self.nodes[node].holdings;
            !holdings.contains_key(path) && (is_everywhere || holdings.contains_key(&database))
        })
    }

    /// The version that every node should have, for each path that should exist.
    fn verdicts(&self) -> BTreeMap<RelPath, Version> {
        let paths: BTreeSet<_> = self.nodes.iter().flat_map(|inventory| inventory.holdings.keys()).collect();
        let mut verdicts = BTreeMap::new();
        for path in paths {
            let is_alive =
                |version: &Version| self.renamed_to(path, *version).is_none() && !self.is_spent(path, *version);
            let Some(winner) = furthest(self.versions(path).filter(is_alive).collect()) else { continue };
            let is_no_dir = |above: RelPath| {
                verdicts.get(&above).is_some_and(|above: &Version| above.holding.looks.kind != Kind::Dir)
            };
            if path.parent().ancestry().any(is_no_dir) {
                continue;
            }
            // A renamed directory stays under its old name too, if something is left in it.
            for above in path.parent().ancestry() {
                if !verdicts.contains_key(&above) {
                    verdicts.extend(furthest(self.versions(&above).collect()).map(|dir| (above, dir)));
                }
            }
            verdicts.insert(path.clone(), winner);
        }
        verdicts
    }
}

/// Orders renames so that each finds its new name free, as far as can be.
fn in_order(mut renames: BTreeMap<RelPath, RelPath>) -> Vec<(RelPath, RelPath)> {
    let mut ordered = Vec::new();
    while let Some(first) = renames.pop_first() {
        let chain: Vec<_> = std::iter::successors(Some(first), |(_, to)| renames.remove_entry(to)).collect();
        ordered.extend(chain.into_iter().rev());
    }
    ordered
}

/// What this node must do, in this order.
#[derive(Debug, Default)]
pub struct Plan {
    pub renames: Vec<Order>,
    /// By the number of the node to fetch from.
    pub fetches: BTreeMap<usize, Vec<Order>>,
    pub removals: Vec<Order>,
}

/// The first of `nodes` is this one.
pub fn plan(nodes: &[Inventory], priority: &Patterns) -> Plan {
    let mut plan = Plan::default();
    let Some(own) = nodes.first() else { return plan };
    let mut places = Vec::new();
    for inventory in nodes {
        let lineages = inventory.holdings.iter().map(|(path, holding)| (holding.lineage, path));
        places.push(lineages.filter(|(lineage, _)| *lineage != 0).collect());
    }
    let judge = Judge { nodes, priority, places };
    let verdicts = judge.verdicts();
    let echo = |path: RelPath, lineage, action| Order::Echo(Op::new(path, lineage, action).into());

    let mut holdings = own.holdings.clone();
    let rename = |(path, &holding): (&RelPath, &Holding)| {
        let to = judge.renamed_to(path, Version { node: 0, rank: judge.rank(0, path), holding })?;
        let is_same_file = verdicts.get(to)?.holding.lineage == holding.lineage && holding.looks.kind != Kind::Dir;
        is_same_file.then(|| (path.clone(), to.clone()))
    };
    for (from, to) in in_order(own.holdings.iter().filter_map(rename).collect()) {
        let holding = own.holdings[&from];
        // In a ring of renames, the first has moved one file out of the way.
        if holdings.get(&from).is_some_and(|now| now.lineage == holding.lineage) {
            holdings.remove(&from);
            holdings.insert(to.clone(), holding);
            plan.renames.push(echo(to, holding.lineage, Action::Rename { from, is_dir: false, replaces: 0 }));
        }
    }

    for (path, &Version { node, rank: (era, _), holding }) in &verdicts {
        if node != 0 && holdings.get(path).is_none_or(|own| own.looks != holding.looks) {
            let (lineage, as_of) = if era == own.standing.era { (holding.lineage, holding.as_of) } else { (0, 0) };
            let fetch =
                Order::Fetch { path: path.clone(), lineage, as_of, is_torn: holding.condition == Condition::Torn };
            plan.fetches.entry(node).or_default().push(fetch);
        }
    }

    for (path, holding) in holdings.into_iter().rev().filter(|(path, _)| !verdicts.contains_key(path)) {
        let action = if holding.is_companion {
            Action::Withdraw { was_watched: true, propagate: false }
        } else {
            Action::Delete
        };
        plan.removals.push(echo(path, holding.lineage, action));
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An entry is a path, a lineage, and a number for both its mtime and its size. Lineage 0 is unrecorded.
    fn node(position: u64, entries: &[(&str, u64, u64)]) -> Inventory {
        let holding = |&(path, lineage, size): &(&str, u64, u64)| {
            let looks = Looks { kind: Kind::File, mtime: Timestamp::from_micros(size), size, mode: 0o644 };
            let condition = if lineage == 0 { Condition::Unrecorded } else { Condition::Current };
            (
                RelPath::new(path).unwrap(),
                Holding { looks, condition, lineage, as_of: 0, is_companion: path.ends_with("-journal") },
            )
        };
        let standing = Standing { era: Era { term: 1, index_born: 1 }, positions: [position, 0], changed_at: None };
        Inventory { standing, holdings: entries.iter().map(holding).collect() }
    }

    fn with(mut inventory: Inventory, condition: Condition) -> Inventory {
        inventory.holdings.values_mut().for_each(|holding| holding.condition = condition);
        inventory
    }

    fn steps(nodes: &[Inventory]) -> Vec<String> {
        let Plan { renames, fetches, removals } = plan(nodes, &Patterns::default());
        let fetches = fetches.into_iter().flat_map(|(node, orders)| orders.into_iter().map(move |order| (node, order)));
        let echoes = |orders: Vec<Order>| orders.into_iter().map(|order| (0, order));
        let in_words = |(node, order)| match order {
            Order::Fetch { path, .. } => format!("{path} from {node}"),
            Order::Echo(op) => match op.action {
                Action::Rename { from, .. } => format!("{from} to {}", op.path),
                _ => format!("no {}", op.path),
            },
        };
        echoes(renames).chain(fetches).chain(echoes(removals)).map(in_words).collect()
    }

    #[test]
    fn the_furthest_node_wins_and_a_file_that_only_another_has_is_kept() {
        let behind = || node(5, &[("log", 1, 90), ("old", 0, 1)]);
        let ahead = || node(9, &[("log", 1, 20), ("new", 7, 1)]);
        assert_eq!(steps(&[behind(), ahead()]), ["log from 1", "new from 1"]);
        assert_eq!(steps(&[ahead(), behind()]), ["old from 1"]);
    }

    #[test]
    fn a_rotation_is_replayed_as_renames() {
        let behind = || node(5, &[("log", 3, 5), ("log.1", 2, 4)]);
        let ahead = || node(9, &[("log", 8, 1), ("log.1", 3, 7), ("log.2", 2, 4)]);
        assert_eq!(steps(&[behind(), ahead()]), ["log.1 to log.2", "log to log.1", "log from 1", "log.1 from 1"]);
        assert_eq!(steps(&[node(9, &[("final", 3, 5)]), node(5, &[("partial", 3, 5)])]), [""; 0]);
        assert_eq!(
            steps(&[node(5, &[("a", 1, 1), ("b", 2, 2)]), node(9, &[("b", 1, 1), ("a", 2, 2)])]),
            ["b to a", "b from 1"]
        );
    }

    #[test]
    fn a_spent_journal_is_not_brought_back() {
        let behind = || node(5, &[("a.db", 1, 5), ("a.db-journal", 4, 5)]);
        assert_eq!(steps(&[behind(), node(9, &[("a.db", 1, 8)])]), ["a.db from 1", "no a.db-journal"]);
        assert_eq!(steps(&[node(9, &[("a.db", 1, 8)]), behind()]), [""; 0]);
        assert_eq!(steps(&[node(9, &[]), behind()]), ["a.db from 1", "a.db-journal from 1"]);
    }

    #[test]
    fn the_mtime_decides_where_a_position_says_nothing() {
        let [short, long] = [[("log", 1, 10)], [("log", 1, 20)]];
        assert_eq!(steps(&[node(9, &short), with(node(5, &long), Condition::Unsure)]), ["log from 1"]);
        assert_eq!(steps(&[with(node(9, &short), Condition::Unsure), node(5, &long)]), ["log from 1"]);
        assert_eq!(steps(&[node(9, &[("log", 0, 10)]), node(5, &[("log", 0, 20)])]), ["log from 1"]);
        assert_eq!(steps(&[with(node(9, &long), Condition::Altered), node(5, &short)]), ["log from 1"]);
    }

    #[test]
    fn an_append_that_stopped_halfway_never_wins() {
        let halfway = |position| {
            let mut inventory = with(node(position, &[("log", 1, 15)]), Condition::Unsure);
            inventory.holdings.values_mut().for_each(|holding| holding.looks.mtime = Timestamp::now());
            inventory
        };
        for (position, condition) in [(5, Condition::Current), (9, Condition::Current), (5, Condition::Unsure)] {
            assert_eq!(steps(&[halfway(position), with(node(9, &[("log", 1, 20)]), condition)]), ["log from 1"]);
        }
    }

    #[test]
    fn a_former_master_wins_only_by_a_later_mtime_and_in_the_latest_term() {
        let master = |term, size| Inventory { standing: masters_standing(term), ..node(0, &[("log", 0, size)]) };
        let replica = || node(9, &[("log", 1, 10)]);
        assert_eq!(steps(&[replica(), master(1, 20), node(5, &[("log", 1, 30)])]), ["log from 1"]);
        assert_eq!(steps(&[replica(), master(1, 5)]), [""; 0]);
        assert_eq!(steps(&[replica(), master(0, 20)]), [""; 0]);
    }
}
