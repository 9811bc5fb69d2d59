//! Runs the pool's real logic through seeded schedules of commands and faults, on a paused clock.
//!
//! Each schedule ends by healing everything, and demands that nothing acknowledged is lost and nothing is left over.
//! The catalogue, the network and the shelves are in memory.

mod audit;
mod catalogue;
mod cluster;
mod commands;
mod scenes;
mod schedule;
mod story;

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use cluster::{SimWorld, contents, run_on_paused_clock};
use parking_lot::Mutex;
use schedule::{ScheduleTotals, simulate};
use story::Story;

use super::catalogue::{MOST_OPS, Txn, keys};
use super::records::{Part, Segment};
use super::world::World;

const DEFAULT_SEEDS: Range<u64> = 0..2000;

/// `PTS_SEEDS=FIRST..END` runs other seeds. A single seed prints its story.
fn chosen_seeds() -> Range<u64> {
    let text = std::env::var("PTS_SEEDS").unwrap_or_default();
    match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => DEFAULT_SEEDS,
    }
}

#[test]
fn no_schedule_of_faults_loses_an_acknowledged_write_or_leaks_a_copy() {
    let seeds = chosen_seeds();
    let seed_count = seeds.end - seeds.start;
    let mut total = ScheduleTotals::default();
    let mut failures = Vec::new();
    let seeds = Mutex::new(seeds);
    let run_some = || {
        let run = |seed| {
            let story = || if seed_count == 1 { Story::printed() } else { Story::default() };
            (seed, run_on_paused_clock(async { simulate(seed, story()).await }))
        };
        std::iter::from_fn(|| seeds.lock().next()).map(run).collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(run_some)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    for (seed, outcome) in outcomes {
        match outcome {
            Ok(totals) => total.add(totals),
            Err(error) => failures.push(format!("seed {seed}: {error:#}")),
        }
    }
    assert!(failures.is_empty(), "{} failed: {:#?}", failures.len(), &failures[..failures.len().min(20)]);
    let totals = [total.acknowledged_rows, total.unlinked_copies, total.moved_bytes];
    assert!(totals.iter().all(|total| *total >= 3 * seed_count), "too little happened: {total:?}");
}

#[tokio::test(start_paused = true)]
async fn a_catalogue_of_many_pages_is_read_whole() {
    let world = SimWorld::of_client(&Rc::default());
    // The parts are of every size, so that pages end both inside a slice and at its edge.
    let part = |segments| Part { id: world.fresh_id(), listing_segments: 0, segments, data_bytes: 0 };
    let parts = [1, 100, 4999, 5000, 5001, 11_000].map(part);
    let ids: BTreeSet<_> = parts.iter().flat_map(Part::segment_ids).collect();
    let segment = Segment { contents: contents(&Vec::new()), holders: Vec::new() };
    for chunk in Vec::from_iter(&ids).chunks(MOST_OPS) {
        let txn = chunk.iter().fold(Txn::default(), |txn, id| txn.put(&keys::segment(**id), &segment));
        world.attempt(txn).await.unwrap();
    }
    let mut seen = Vec::new();
    let scan = world.scan_records(|entry| {
        seen.extend(keys::segment_id(&entry.key));
        Ok(())
    });
    scan.await.unwrap();
    seen.sort_unstable();
    assert!(seen == Vec::from_iter(ids));
}
