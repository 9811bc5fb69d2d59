//! Seeded histories that drive the real watcher and feeders against a tree, an index and a replica in memory.
//!
//! Each round makes changes under one fault, heals it, and then only watches. On the way the replica must
//! keep the order and destroy nothing by surprise, and in the end it must equal the master's tree.
//! `PTS_SEEDS=7..8 cargo test --lib no_history -- --nocapture` tells the story of one seed.
//! A wider range runs more.

mod application;
mod disk;
mod index;
mod master;
mod order;
mod replica;
mod session;
mod tree;
mod world;

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::index::{EntryKey, ReadIndex};
use crate::wire::control::Lane;
use crate::wire::{Kind, RelPath};
use application::{Application, BUSY_LOADS, path};
use order::OrderPromise;
use replica::ModelReplica;
use tree::Obstruction;
use world::ModelWorld;

const SEEDS: Range<u64> = 0..200;
const CHANGES_PER_BURST: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scenario {
    Calm,
    /// The master meets all the changes at once.
    Stalled,
    /// As `Stalled`, but with renames alone, which must send no bytes.
    Renames,
    LostEvents,
    /// Sessions break, with operations and acknowledgements on their way.
    Reconnections,
    MasterCrash,
    /// A directory is renamed, and gets its old name back while the master is down.
    UndoneRename,
    /// The replica starts again from position 0, in a trimmed journal.
    WipedReplica,
    LeaseOnReplica,
    /// A load file cannot be opened, or cannot even be looked at.
    FaultOnMaster,
    /// A scan is asked for, as by `pts wait`, while changes go on.
    ScanRequest,
}

const SCENARIOS: [Scenario; 11] = [
    Scenario::Calm,
    Scenario::Stalled,
    Scenario::Renames,
    Scenario::LostEvents,
    Scenario::Reconnections,
    Scenario::MasterCrash,
    Scenario::UndoneRename,
    Scenario::WipedReplica,
    Scenario::LeaseOnReplica,
    Scenario::FaultOnMaster,
    Scenario::ScanRequest,
];

fn play(world: &mut ModelWorld, scenario: Scenario) -> Result<()> {
    match scenario {
        Scenario::Calm => world.change_live(2 * CHANGES_PER_BURST),
        Scenario::Stalled => {
            world.change_unseen(CHANGES_PER_BURST);
            world.change_live(CHANGES_PER_BURST)
        }
        Scenario::Renames => rename_only(world),
        Scenario::LostEvents => lose_events(world),
        Scenario::Reconnections => break_sessions(world),
        Scenario::MasterCrash => crash_master(world),
        Scenario::UndoneRename => undo_rename_during_crash(world),
        Scenario::WipedReplica => wipe_replica(world),
        Scenario::LeaseOnReplica => lease_on_replica(world),
        Scenario::FaultOnMaster => obstruct_master(world),
        Scenario::ScanRequest => request_scan(world),
    }
}

fn rename_only(world: &mut ModelWorld) -> Result<()> {
    let received_words = world.replica.received_words;
    for _ in 0..CHANGES_PER_BURST {
        world.application().rename_something();
    }
    world.settle()?;
    ensure!(world.replica.received_words == received_words, "renames: a renamed file was sent again");
    Ok(())
}

fn lose_events(world: &mut ModelWorld) -> Result<()> {
    // No change picks a name like a load's, so nothing else happens to this one.
    let doomed = world.application().fresh_path("load");
    world.application().append(&doomed);
    world.settle()?;
    let most_events = world.random.usize(..30);
    world.application().tree.most_events = most_events;
    world.change_unseen(CHANGES_PER_BURST);
    world.application().delete(&doomed);
    world.application().tree.most_events = usize::MAX;
    let later_changes = world.random.u32(..CHANGES_PER_BURST);
    world.change_live(later_changes)?;
    world.settle()?;
    let is_deleted = world.replica.file(&doomed).is_none();
    ensure!(is_deleted == world.application().propagates_deletes, "deletes: {doomed} was not treated as configured");
    Ok(())
}

fn break_sessions(world: &mut ModelWorld) -> Result<()> {
    for _ in 0..4 {
        world.change_live(CHANGES_PER_BURST / 4)?;
        world.session = None;
        world.is_link_cut = true;
        world.change_live(CHANGES_PER_BURST / 4)?;
        world.is_link_cut = false;
    }
    Ok(())
}

fn crash_master(world: &mut ModelWorld) -> Result<()> {
    let earlier_changes = world.random.u32(..CHANGES_PER_BURST);
    world.change_live(earlier_changes)?;
    world.crash_master(|world| world.change_unseen(CHANGES_PER_BURST));
    if world.random.bool() { world.change_live(CHANGES_PER_BURST) } else { Ok(()) }
}

fn undo_rename_during_crash(world: &mut ModelWorld) -> Result<()> {
    let old_name = world.application().fresh_path("dir");
    let new_name = world.application().fresh_path("dir");
    world.application().tree.create(&old_name, Kind::Dir);
    world.application().append(&old_name.join(b"file-0")?);
    world.settle()?;
    world.master.scan_and_wait(RelPath::ROOT)?;
    world.application().tree.rename(&old_name, &new_name);
    world.settle()?;
    world.crash_master(|world| world.application().tree.rename(&new_name, &old_name));
    Ok(())
}

fn wipe_replica(world: &mut ModelWorld) -> Result<()> {
    world.change_live(CHANGES_PER_BURST)?;
    world.session = None;
    world.replica = ModelReplica::default();
    world.order_promise = OrderPromise::LoadsWrittenOnce;
    world.change_live(CHANGES_PER_BURST)
}

/// Makes a load file that the replica has, so that a fault can be put on it.
fn deliver_load(world: &mut ModelWorld) -> Result<RelPath> {
    let load = world.application().fresh_path("load");
    world.application().commit(load.clone());
    world.settle()?;
    Ok(load)
}

fn lease_on_replica(world: &mut ModelWorld) -> Result<()> {
    let load = deliver_load(world)?;
    world.leased = Some(load.clone());
    world.application().commit(load);
    let beat = world.application().fresh_path("beat");
    world.application().append(&beat);
    world.run_until(|world| {
        let has_overtaken = world.master.delivery.halts().next().is_some() && world.replica.file(&beat).is_some();
        (!has_overtaken).then(|| format!("priority: {beat} waits behind a held lane"))
    })?;
    world.change_live(CHANGES_PER_BURST)?;
    world.leased = None;
    Ok(())
}

fn obstruct_master(world: &mut ModelWorld) -> Result<()> {
    let load = deliver_load(world)?;
    let inode = world.application().tree.names[&load];
    let fault = Obstruction { inode, until: world.after(Duration::from_secs(3)), fails_stat: world.random.bool() };
    world.application().tree.obstruction = Some(fault);
    world.application().commit(load);
    world.change_live(CHANGES_PER_BURST)
}

fn request_scan(world: &mut ModelWorld) -> Result<()> {
    world.change_live(CHANGES_PER_BURST)?;
    let load = path(BUSY_LOADS[0]);
    world.application().commit(load.clone());
    let size = world.application().tree.words_at(&load).len() as u64;
    world.application().changes_left = CHANGES_PER_BURST;
    world.master.scan_and_wait(RelPath::ROOT)?;
    let journalled = world.master.index.node_at(&load)?.map_or(0, |node| node.stat.size);
    ensure!(journalled >= size, "wait: a scan was answered when the journal had {journalled} of {size} words");
    world.change_live(1)
}

/// Once everything is delivered, the index shrinks to one node and one entry for each path.
fn check_trimming(world: &mut ModelWorld) -> Result<()> {
    world.run_until(|world| {
        let index = &world.master.index;
        if index.nodes.len() != index.names.len() || !index.barriers.is_empty() {
            return Some("trimming: an ended node or a barrier stays".into());
        }
        for lane in Lane::ALL {
            for (&position, entry) in &index.journal[lane] {
                if index.nodes.get(&entry.node).is_none_or(|node| node.latest != Some(EntryKey { lane, position })) {
                    return Some(format!("trimming: a needless entry for {} stays", entry.path));
                }
            }
        }
        None
    })
}

fn run_round(world: &mut ModelWorld, scenario: Scenario) -> Result<()> {
    world.application().tell(format_args!("== {scenario:?}"));
    play(world, scenario)?;
    world.settle()?;
    let may_leave_extras = match scenario {
        // The master deletes nothing on a guess, as when a name has a new file and it did not see the old one go.
        Scenario::MasterCrash | Scenario::UndoneRename | Scenario::LostEvents => true,
        _ => !world.application().propagates_deletes,
    };
    match world.take_new_extra() {
        Some(extra) if !may_leave_extras => bail!("deletes: {extra} is still there"),
        _ => Ok(()),
    }
}

/// Returns how many operations the replica applied.
fn simulate(seed: u64, tells_story: bool) -> Result<u64> {
    // Only differences from this instant are ever used, so the history depends on the seed alone.
    let origin = Instant::now();
    let mut world = ModelWorld::new(Application::new(seed, origin, tells_story), seed);
    world.settle()?;
    let mut scenarios = SCENARIOS;
    world.random.shuffle(&mut scenarios);
    for scenario in scenarios {
        run_round(&mut world, scenario).with_context(|| format!("{scenario:?}"))?;
    }
    check_trimming(&mut world)?;
    Ok(world.published_operations)
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("PTS_SEEDS") else { return SEEDS };
    let (first, end) = text.split_once("..").expect("PTS_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_history_of_changes_and_faults_breaks_a_promise() {
    let seeds = chosen_seeds();
    let count = seeds.end - seeds.start;
    let mut operations = 0;
    let mut failures = Vec::new();
    for seed in seeds {
        match simulate(seed, count == 1) {
            Ok(applied) => operations += applied,
            Err(error) => failures.push(format!("seed {seed}: {error:#}")),
        }
    }
    assert!(failures.is_empty(), "{} failed: {:#?}", failures.len(), &failures[..failures.len().min(20)]);
    assert!(operations >= 200 * count, "too little happened: {operations} operations");
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..4 {
        assert_eq!(simulate(seed, false).unwrap(), simulate(seed, false).unwrap());
    }
}
