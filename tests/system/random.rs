//! Makes random changes to files under real daemons, after which the trees must be equal. `PTS_SEEDS=100..200` tries
//! more seeds.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};

use crate::rig::{MIB, Node, Pair, data, on_both_backends};

on_both_backends!(random_operations_leave_equal_trees);

/// Many of these fail, as they would for any program, and then change nothing.
fn mutate(node: &Node, random: &mut fastrand::Rng) -> std::io::Result<()> {
    let mut name = || {
        let dirs: String = (0..random.usize(0..3)).map(|_| ["d/", "e/"][random.usize(..2)]).collect();
        node.path(dirs + ["a", "b", "c", "d", "e", "beat"][random.usize(..6)])
    };
    let path = name();
    let other = name();
    let most = if random.u8(..6) == 0 { 3 * MIB } else { 5000 };
    let bytes = data::noise(random.u64(..), random.usize(..most));
    let open = || File::options().write(true).open(&path);
    match random.u8(..14) {
        0 | 1 => fs::write(&path, bytes),
        2 | 3 => std::io::Write::write_all(&mut File::options().append(true).open(&path)?, &bytes),
        4 => open()?.write_all_at(&bytes, random.u64(..2 * MIB as u64)),
        5 => open()?.set_len(random.u64(..most as u64)),
        6..=8 => fs::rename(&path, other),
        9 => fs::create_dir_all(&path),
        10 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
        11 => fs::write(node.path(".nzpts-new"), bytes).and_then(|()| fs::rename(node.path(".nzpts-new"), &path)),
        12 => fs::set_permissions(&path, Permissions::from_mode(0o700 | random.u32(..0o100))),
        _ => symlink("/nowhere/at/all", &path),
    }
}

fn random_operations_leave_equal_trees(backend: &str) {
    let seeds = std::env::var("PTS_SEEDS").unwrap_or("0..6".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        eprintln!("seed {seed}");
        let priority = if seed % 3 == 2 { "beat" } else { "" };
        let mut pair = Pair::running(
            backend,
            &format!("PROPAGATE_DELETES=on,COMPRESSION_LEVEL=1,SENDER_THREADS=2,PRIORITY={priority}"),
        );
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 0..6 {
            let mut burst = |master: &Node, pause_us: u64| {
                for _ in 0..80 {
                    let _ = mutate(master, &mut random);
                    std::thread::sleep(std::time::Duration::from_micros(random.u64(0..=pause_us)));
                }
            };
            match round % 4 {
                0 => burst(&pair.master, 3000),
                1 => pair.master.frozen(|| burst(&pair.master, 0)),
                2 => burst(&pair.master, 0),
                _ => {
                    pair.replica.stop();
                    burst(&pair.master, 1000);
                    pair.replica.start();
                }
            }
            pair.converge();
        }
    }
}
