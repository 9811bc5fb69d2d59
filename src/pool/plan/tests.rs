//! Carries plans out on paper, for pools drawn from seeds, and checks where the copies end up.

use std::collections::BTreeSet;

use super::*;

fn worker(zone: usize, weight: f64) -> WorkerLoad {
    WorkerLoad { zone, weight, standing: Standing::Active, free_bytes: u64::MAX }
}

/// Returns the bytes that each worker holds.
fn loads(workers: &[WorkerLoad], segments: &[SegmentLoad]) -> Vec<f64> {
    let mut loads = vec![0.0; workers.len()];
    for segment in segments {
        for &holder in &segment.holders {
            loads[holder] += segment.bytes as f64;
        }
    }
    loads
}

/// Returns the bytes that each worker would hold if the active ones shared `total_bytes` by weight.
fn fair_shares(workers: &[WorkerLoad], total_bytes: f64) -> Vec<f64> {
    let weight = |worker: &WorkerLoad| if worker.standing == Standing::Active { worker.weight } else { 0.0 };
    let total_weight: f64 = workers.iter().map(weight).sum();
    workers.iter().map(|worker| total_bytes * weight(worker) / total_weight).collect()
}

/// Returns the zone of each of `holders` that is active.
fn active_zones(workers: &[WorkerLoad], holders: impl Iterator<Item = usize>) -> Vec<usize> {
    let active = holders.filter(|&holder| workers[holder].standing == Standing::Active);
    active.map(|holder| workers[holder].zone).collect()
}

fn count_distinct(zones: &[usize]) -> usize {
    BTreeSet::from_iter(zones).len()
}

/// Carries the plan out by the rule that the real moves follow, and returns the bytes copied.
fn carry_out(workers: &[WorkerLoad], segments: &mut [SegmentLoad]) -> f64 {
    let mut copied_bytes = 0;
    for Move { segment, to, from, .. } in plan(workers, segments) {
        let segment = &mut segments[segment];
        if let Some(to) = to {
            assert!(workers[to].standing == Standing::Active && !segment.holders.contains(&to));
            copied_bytes += segment.bytes;
            segment.holders.push(to);
        }
        let mut kept = segment.holders.clone();
        kept.retain(|&holder| Some(holder) != from && workers[holder].standing.keeps_copies());
        let confirmed = kept.iter().filter(|&&holder| workers[holder].standing == Standing::Active).count();
        if confirmed >= segment.holders_wanted {
            segment.holders = kept;
            segment.has_useless_copies = false;
        }
    }
    copied_bytes as f64
}

#[test]
fn growing_and_shrinking_moves_little_and_ends_even() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut workers: Vec<_> = (0..3).map(|zone| worker(zone, 1.0)).collect();
        let segment = |index: usize| SegmentLoad {
            bytes: random.u64(900..1100),
            holders_wanted: 2,
            holders: vec![index % 3, (index + 1) % 3],
            has_useless_copies: false,
            may_balance: true,
        };
        let mut segments: Vec<_> = (0..256).map(segment).collect();
        workers.extend([worker(3, 1.0), worker(4, 1.0), worker(5, 1.0 + (seed % 2) as f64)]);
        for leaving in [0..0, 3..6] {
            for worker in &mut workers[leaving] {
                worker.standing = Standing::Leaving;
            }
            let before = loads(&workers, &segments);
            let shares = fair_shares(&workers, before.iter().sum());
            let least: f64 = shares.iter().zip(&before).map(|(share, load)| (share - load).max(0.0)).sum();
            assert!(carry_out(&workers, &mut segments) <= 1.1 * least, "seed {seed}");
            let after = loads(&workers, &segments);
            assert!(after.iter().zip(&shares).all(|(load, share)| (load - share).abs() <= 0.05 * share), "seed {seed}");
            assert_eq!(plan(&workers, &segments), []);
        }
    }
}

fn random_workers(random: &mut fastrand::Rng) -> Vec<WorkerLoad> {
    let count = random.usize(1..10);
    let zones = random.usize(1..10);
    let standings = [Standing::Active, Standing::Active, Standing::Active, Standing::Leaving, Standing::Lost];
    let random_worker = |_| WorkerLoad {
        standing: standings[random.usize(..5)],
        ..worker(random.usize(..zones), random.u8(1..4).into())
    };
    (0..count).map(random_worker).collect()
}

fn random_segment(random: &mut fastrand::Rng, worker_count: usize) -> SegmentLoad {
    let holders: BTreeSet<_> = (0..random.usize(1..5)).map(|_| random.usize(..worker_count)).collect();
    SegmentLoad {
        bytes: random.u64(..1000),
        holders_wanted: random.usize(1..4),
        holders: holders.into_iter().collect(),
        has_useless_copies: random.u8(..9) == 0,
        may_balance: random.u8(..4) > 0,
    }
}

#[test]
fn any_pool_gets_its_copies_across_zones_and_a_second_plan_is_empty() {
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let workers = random_workers(&mut random);
        let mut segments: Vec<_> = (0..40).map(|_| random_segment(&mut random, workers.len())).collect();
        for planned in plan(&workers, &segments) {
            assert!(planned.reason != MoveReason::Balance || segments[planned.segment].may_balance);
        }
        carry_out(&workers, &mut segments);
        assert_eq!(plan(&workers, &segments), [], "seed {seed}");

        let pool_zones = active_zones(&workers, 0..workers.len());
        for segment in &segments {
            if segment.holders.iter().all(|&holder| workers[holder].standing == Standing::Lost) {
                continue;
            }
            let zones = active_zones(&workers, segment.holders.iter().copied());
            let copies = zones.len();
            assert_eq!(copies, segment.holders_wanted.min(pool_zones.len()), "seed {seed}");
            let most_zones = copies.min(count_distinct(&pool_zones));
            assert!(!segment.may_balance || count_distinct(&zones) == most_zones, "seed {seed}");
        }
    }
}

#[test]
fn a_worker_that_is_away_or_full_is_left_alone() {
    let workers = [
        worker(0, 1.0),
        WorkerLoad { standing: Standing::Away, ..worker(1, 1.0) },
        WorkerLoad { free_bytes: 5, ..worker(2, 1.0) },
    ];
    let segment = |holders: &[usize]| SegmentLoad {
        bytes: 10,
        holders_wanted: holders.len(),
        holders: holders.into(),
        has_useless_copies: false,
        may_balance: true,
    };
    assert_eq!(plan(&workers, &[segment(&[0, 1]), segment(&[0]), segment(&[0]), segment(&[0])]), []);
}
