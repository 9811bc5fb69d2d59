use std::collections::BTreeSet;

use super::*;

fn worker(zone: usize, weight: f64) -> WorkerLoad {
    WorkerLoad { zone, weight, standing: Standing::Active, free_bytes: u64::MAX }
}

fn loads(workers: &[WorkerLoad], segments: &[Segment]) -> Vec<f64> {
    let held = |worker| {
        segments.iter().filter(|segment| segment.holders.contains(&worker)).map(|segment| segment.bytes).sum::<u64>()
    };
    (0..workers.len()).map(|worker| held(worker) as f64).collect()
}

/// Carries the plan out by the rule that the real moves follow, and returns the bytes copied.
fn carry_out(workers: &[WorkerLoad], segments: &mut [Segment]) -> f64 {
    let mut copied = 0;
    for Move { segment, to, from, .. } in plan(workers, segments) {
        let segment = &mut segments[segment];
        assert!(to.is_none_or(|to| workers[to].standing == Standing::Active && !segment.holders.contains(&to)));
        copied += to.map_or(0, |_| segment.bytes);
        segment.holders.extend(to);
        let kept: Vec<_> = segment
            .holders
            .iter()
            .copied()
            .filter(|&holder| {
                Some(holder) != from && matches!(workers[holder].standing, Standing::Active | Standing::Away)
            })
            .collect();
        if kept.iter().filter(|&&holder| workers[holder].standing == Standing::Active).count() >= segment.holders_wanted
        {
            (segment.holders, segment.has_junk) = (kept, false);
        }
    }
    copied as f64
}

#[test]
fn growing_and_shrinking_moves_little_and_ends_even() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut workers: Vec<_> = (0..3).map(|zone| worker(zone, 1.0)).collect();
        let segment = |index: usize| Segment {
            bytes: random.u64(900..1100),
            holders_wanted: 2,
            holders: vec![index % 3, (index + 1) % 3],
            has_junk: false,
            may_balance: true,
        };
        let mut segments: Vec<_> = (0..256).map(segment).collect();
        workers.extend([worker(3, 1.0), worker(4, 1.0), worker(5, 1.0 + (seed % 2) as f64)]);
        for leaving in [0..0, 3..6] {
            workers[leaving].iter_mut().for_each(|worker| worker.standing = Standing::Leaving);
            let (before, weight) =
                (
                    loads(&workers, &segments),
                    |worker: &WorkerLoad| if worker.standing == Standing::Active { worker.weight } else { 0.0 },
                );
            let shares: Vec<_> = workers
                .iter()
                .map(|one| before.iter().sum::<f64>() * weight(one) / workers.iter().map(weight).sum::<f64>())
                .collect();
            let least: f64 = shares.iter().zip(&before).map(|(share, load)| (share - load).max(0.0)).sum();
            assert!(carry_out(&workers, &mut segments) <= 1.1 * least, "seed {seed}");
            assert!(
                loads(&workers, &segments)
                    .iter()
                    .zip(&shares)
                    .all(|(load, share)| (load - share).abs() <= 0.05 * share),
                "seed {seed}"
            );
            assert_eq!(plan(&workers, &segments), []);
        }
    }
}

#[test]
fn any_pool_gets_its_copies_across_zones_and_a_second_plan_is_empty() {
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (count, zones) = (random.usize(1..10), random.usize(1..10));
        let standings = [Standing::Active, Standing::Active, Standing::Active, Standing::Leaving, Standing::Lost];
        let workers: Vec<_> = (0..count)
            .map(|_| WorkerLoad {
                standing: standings[random.usize(..5)],
                ..worker(random.usize(..zones), random.u8(1..4).into())
            })
            .collect();
        let segment = |_| {
            let holders: BTreeSet<_> = (0..random.usize(1..5)).map(|_| random.usize(..count)).collect();
            Segment {
                bytes: random.u64(..1000),
                holders_wanted: random.usize(1..4),
                holders: holders.into_iter().collect(),
                has_junk: random.u8(..9) == 0,
                may_balance: random.u8(..4) > 0,
            }
        };
        let before: Vec<_> = (0..40).map(segment).collect();
        assert!(
            plan(&workers, &before)
                .iter()
                .all(|planned| planned.reason != Reason::Balance || before[planned.segment].may_balance)
        );
        let mut after = before.clone();
        carry_out(&workers, &mut after);
        assert_eq!(plan(&workers, &after), [], "seed {seed}");
        let zones_of = |holders: &mut dyn Iterator<Item = usize>| {
            let zones: Vec<_> = holders
                .filter(|&holder| workers[holder].standing == Standing::Active)
                .map(|holder| workers[holder].zone)
                .collect();
            (zones.len(), BTreeSet::from_iter(zones).len())
        };
        let (active, active_zones) = zones_of(&mut (0..count));
        for segment in after
            .iter()
            .filter(|segment| segment.holders.iter().any(|&holder| workers[holder].standing != Standing::Lost))
        {
            let (copies, zones) = zones_of(&mut segment.holders.iter().copied());
            assert_eq!(copies, segment.holders_wanted.min(active), "seed {seed}");
            assert!(!segment.may_balance || zones == copies.min(active_zones), "seed {seed}");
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
    let segment = |holders: &[usize]| Segment {
        bytes: 10,
        holders_wanted: holders.len(),
        holders: holders.into(),
        has_junk: false,
        may_balance: true,
    };
    assert_eq!(plan(&workers, &[segment(&[0, 1]), segment(&[0]), segment(&[0]), segment(&[0])]), []);
}
