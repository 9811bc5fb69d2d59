//! Tests that replication survives kills, restarts, wipes and lost state. Runs real daemons.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::rig::{MIB, Node, Pair, data, eventually, host, on_both_backends, trees};

on_both_backends!(random_kills_never_show_a_half_file, a_large_file_resumes_after_a_kill_at_either_end);

fn random_kills_never_show_a_half_file(backend: &str) {
    let mut pair = Pair::running(backend, "COMPRESSION_LEVEL=1,SENDER_THREADS=3,BANDWIDTH_LIMIT=80MB/s");
    let mut random = fastrand::Rng::with_seed(11);
    let replica = pair.replica.data.clone();
    let finished = AtomicBool::new(false);
    let log = data::lineitem(16 * MIB);
    let loads: Vec<_> = (0..16).map(|seed| data::noise(seed, random.usize(0..6 * MIB))).collect();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let deadline = std::time::Instant::now() + 3 * crate::rig::PATIENCE;
            while !finished.load(Relaxed) && std::time::Instant::now() < deadline {
                assert!(log.starts_with(&fs::read(replica.join("log")).unwrap_or_default()));
                for (number, load) in loads.iter().enumerate() {
                    assert!(fs::read(replica.join(format!("load-{number}"))).ok().is_none_or(|seen| seen == *load));
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        for (number, (load, tail)) in loads.iter().zip(log.chunks(MIB)).enumerate() {
            pair.master.put(&format!("load-{number}"), load);
            for piece in tail.chunks(100_000) {
                pair.master.append("log", piece);
            }
            std::thread::sleep(Duration::from_millis(random.u64(0..250)));
            let victim = if random.bool() { &mut pair.master } else { &mut pair.replica };
            victim.kill();
            victim.start();
        }
        pair.converge();
        finished.store(true, Relaxed);
        reader.join().unwrap();
    });
    assert_eq!(pair.replica.kept().len(), 0);
    eventually("staging is reclaimed", || trees::files_under(&pair.replica.path(".nzptstmp")).is_empty());
}

fn a_large_file_resumes_after_a_kill_at_either_end(backend: &str) {
    let mut pair = Pair::running(backend, "SENDER_THREADS=2,BANDWIDTH_LIMIT=150MB/s");
    let block = data::noise(1, 7 * MIB + 1);
    let size = 60 * (7 * MIB + 1);
    for _ in 0..60 {
        pair.master.append(".nzpts-large", &block);
    }
    pair.master.rename(".nzpts-large", "large");
    eventually("a third is sent", || pair.master.sent() > size / 3);
    pair.replica.kill();
    pair.replica.start();
    eventually("most is sent", || pair.master.sent() > size * 3 / 4);
    pair.master.set("BANDWIDTH_LIMIT=100kB/s");
    let sent_before = pair.master.sent();
    pair.master.kill();
    pair.master.set("BANDWIDTH_LIMIT=");
    pair.master.start();
    pair.converge();
    assert!(sent_before + pair.master.sent() < size + 128 * MIB);
}

#[test]
fn an_abandoned_partial_file_is_reclaimed() {
    let mut pair = Pair::running("auto", "BANDWIDTH_LIMIT=2MB/s");
    pair.master.put("large", data::noise(1, 60 * MIB));
    eventually("it is on its way", || pair.master.sent() > MIB);
    pair.master.kill();
    pair.master.remove("large");
    assert_eq!(trees::files_under(&pair.replica.path(".nzptstmp")).len(), 1);
    pair.master.start();
    eventually("staging is reclaimed", || trees::files_under(&pair.replica.path(".nzptstmp")).is_empty());
}

#[test]
fn lost_or_damaged_state_costs_a_check_and_no_data() {
    let mut pair = Pair::running("auto", "");
    for number in 0..200 {
        pair.master.write(format!("{}/{number}", number % 5), data::noise(number, 30_000));
    }
    pair.master.put("large", data::noise(1, 9 * MIB));
    pair.converge();
    let damage = "true|rm FILE|truncate -s 5000 FILE|head -c 400000 /dev/zero | tr '\\0' x | dd of=FILE bs=4096 seek=1 conv=notrunc";
    for script in damage.splitn(4, '|') {
        for file in [pair.master.home.join("state/index.redb"), pair.replica.home.join("state/ledger.redb")] {
            pair.master.stop();
            pair.replica.stop();
            host::sh(&script.replace("FILE", file.to_str().unwrap()));
            pair.start();
            pair.cost_of(|| ());
            assert_eq!(pair.master.sent(), 0, "after {script}");
        }
    }
    pair.cost_of(|| pair.master.write("large", "the master may overwrite again"));
}

#[test]
fn a_wiped_or_swapped_replica_is_refilled() {
    let mut pair = Pair::running("auto", "");
    pair.master.write("dir/log", "one");
    pair.converge();
    pair.master.append("dir/log", "two");
    pair.master.rename("dir", "renamed");
    pair.converge();
    for wipe in ["rm -r data/*", "rm -r data; mkdir data", "mv data old; mkdir data"] {
        host::sh(&format!("cd '{}'; {wipe}", pair.replica.home.display()));
        pair.converge_by_waiting();
        assert_eq!(pair.replica.kept().len(), 0);
    }
    pair.replica.stop();
    pair.replica.remove("renamed/log");
    pair.replica.start();
    eventually("it is noticed unasked", || pair.replica.read("renamed/log").is_some());

    let mut successor = Node::new("west", "auto", Some(&pair.master));
    successor.ip = pair.replica.ip;
    pair.replica = successor;
    pair.replica.set(&format!("LISTEN={}", pair.replica.ip));
    pair.replica.start();
    pair.cost_of(|| ());
}
