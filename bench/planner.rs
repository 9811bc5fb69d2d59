//! Times the pool's planner on 1,000 workers and a million segments with two copies each.

use std::time::Instant;

use pts::pool::plan::{Move, Segment, Standing, WorkerLoad, plan};

const WORKERS: usize = 1000;
const SEGMENTS: usize = 1_000_000;

fn carry_out(workers: &[WorkerLoad], segments: &mut [Segment], moves: &[Move]) {
    for &Move { segment, to, from, .. } in moves {
        let holders = &mut segments[segment].holders;
        holders.retain(|&holder| Some(holder) != from && workers[holder].standing == Standing::Active);
        holders.extend(to);
    }
}

fn step(name: &str, workers: &[WorkerLoad], segments: &mut [Segment]) {
    let began = Instant::now();
    let moves = plan(workers, segments);
    let seconds = began.elapsed().as_secs_f64();
    carry_out(workers, segments, &moves);
    let mut loads = vec![0.0; workers.len()];
    segments
        .iter()
        .for_each(|segment| segment.holders.iter().for_each(|&holder| loads[holder] += segment.bytes as f64));
    let loads: Vec<f64> = loads
        .into_iter()
        .zip(workers)
        .filter(|(_, worker)| worker.standing == Standing::Active)
        .map(|(load, _)| load)
        .collect();
    let share = loads.iter().sum::<f64>() / loads.len() as f64;
    let worst = loads.iter().map(|load| (load / share - 1.0).abs()).fold(0.0, f64::max);
    println!("| {name} | {seconds:.2} | {} | {:.1}% | {} |", moves.len(), 100.0 * worst, plan(workers, segments).len());
}

fn main() {
    println!("| Change | Seconds | Moves | Furthest from its share | Moves in a second plan |\n|---|---|---|---|---|");
    for zones in [WORKERS, 5] {
        let mut random = fastrand::Rng::with_seed(1);
        let mut workers: Vec<_> = (0..WORKERS)
            .map(|number| WorkerLoad {
                zone: number % zones,
                weight: 1.0,
                standing: Standing::Active,
                free_bytes: u64::MAX,
            })
            .collect();
        let segment = |_| {
            let first = random.usize(..WORKERS / 2);
            let holders = vec![first, (first + 5 * random.usize(..50) + random.usize(1..5)) % (WORKERS / 2)];
            Segment {
                bytes: random.u64(1 << 20..256 << 20),
                holders_wanted: 2,
                holders,
                has_junk: false,
                may_balance: true,
            }
        };
        let mut segments: Vec<_> = (0..SEGMENTS).map(segment).collect();
        step(&format!("500 workers become 1,000, in {zones} zones"), &workers, &mut segments);
        step("Nothing", &workers, &mut segments);
        workers
            .iter_mut()
            .step_by(5)
            .for_each(|worker| worker.standing = if zones == 5 { Standing::Lost } else { Standing::Leaving });
        step(if zones == 5 { "A zone is lost" } else { "200 are drained" }, &workers, &mut segments);
    }
}
