//! Times the pool's planner on 1,000 workers and a million segments with two copies each.

use std::time::Instant;

use pts::pool::plan::{Move, SegmentLoad, Standing, WorkerLoad, plan};

const WORKERS: usize = 1000;
const SEGMENTS: usize = 1_000_000;

fn carry_out(workers: &[WorkerLoad], segments: &mut [SegmentLoad], moves: &[Move]) {
    for &Move { segment, to, from, .. } in moves {
        let holders = &mut segments[segment].holders;
        holders.retain(|&holder| Some(holder) != from && workers[holder].standing == Standing::Active);
        holders.extend(to);
    }
}

/// Returns by what fraction the most uneven active worker misses its share.
fn worst_deviation(workers: &[WorkerLoad], segments: &[SegmentLoad]) -> f64 {
    let mut held_bytes = vec![0.0; workers.len()];
    for segment in segments {
        for &holder in &segment.holders {
            held_bytes[holder] += segment.bytes as f64;
        }
    }
    let active = (0..workers.len()).filter(|&worker| workers[worker].standing == Standing::Active);
    let loads: Vec<f64> = active.map(|worker| held_bytes[worker]).collect();
    let share = loads.iter().sum::<f64>() / loads.len() as f64;
    loads.iter().map(|load| (load / share - 1.0).abs()).fold(0.0, f64::max)
}

/// Plans, carries the plan out, and prints a row of the table.
fn measure(change: &str, workers: &[WorkerLoad], segments: &mut [SegmentLoad]) {
    let began = Instant::now();
    let moves = plan(workers, segments);
    let seconds = began.elapsed().as_secs_f64();
    carry_out(workers, segments, &moves);
    let worst_percent = 100.0 * worst_deviation(workers, segments);
    let later_moves = plan(workers, segments).len();
    println!("| {change} | {seconds:.2} | {} | {worst_percent:.1}% | {later_moves} |", moves.len());
}

/// Returns a segment on the first half of the workers. With five zones, its two holders are in different ones.
fn random_segment(random: &mut fastrand::Rng) -> SegmentLoad {
    let first = random.usize(..WORKERS / 2);
    let second = (first + 5 * random.usize(..50) + random.usize(1..5)) % (WORKERS / 2);
    SegmentLoad {
        bytes: random.u64(1 << 20..256 << 20),
        holders_wanted: 2,
        holders: vec![first, second],
        has_useless_copies: false,
        may_balance: true,
    }
}

/// Doubles a pool, plans it again unchanged, and then gives every fifth worker the standing `departure`.
fn grow_and_shrink(zones: usize, departure: Standing, departure_label: &str) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut workers: Vec<_> = (0..WORKERS)
        .map(|number| WorkerLoad {
            zone: number % zones,
            weight: 1.0,
            standing: Standing::Active,
            free_bytes: u64::MAX,
        })
        .collect();
    let mut segments: Vec<_> = (0..SEGMENTS).map(|_| random_segment(&mut random)).collect();
    measure(&format!("500 workers become 1,000, in {zones} zones"), &workers, &mut segments);
    measure("Nothing", &workers, &mut segments);
    for worker in workers.iter_mut().step_by(5) {
        worker.standing = departure;
    }
    measure(departure_label, &workers, &mut segments);
}

fn main() {
    println!("| Change | Seconds | Moves | Furthest from its share | Moves in a second plan |\n|---|---|---|---|---|");
    grow_and_shrink(WORKERS, Standing::Leaving, "200 are drained");
    grow_and_shrink(5, Standing::Lost, "A zone is lost");
}
