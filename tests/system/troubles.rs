//! Tests that whatever keeps a file from arriving shows in the status, the doctor and the metrics. Runs real daemons.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use crate::rig::host::Disk;
use crate::rig::mounts::Mounted;
use crate::rig::{MIB, Node, Pair, data, eventually, host};
use crate::watching::metrics;

#[test]
#[ignore = "needs root"]
fn a_full_subordinate_is_shown_at_both_ends_and_sent_nothing_more() {
    let disk = Disk::new(32);
    let mut pair = Pair::new("auto", "");
    pair.replica.move_data_to(&disk.path());
    pair.replica.set(&format!("METRICS_LISTEN={}:22500", pair.replica.ip));
    pair.start();
    pair.cost_of(|| pair.master.write("log", "start"));
    let ballast = disk.fill_but(0);
    pair.master.frozen(|| pair.master.append("log", data::noise(1, 8 * MIB)));
    pair.master.await_problem("No space left");
    pair.master.pts(&["wait", "--timeout", "4"]).expect(4, &["halted", "No space left", "8.4 MB", "waiting on log"]);
    assert!(pair.master.sent() <= 8 * MIB + 5, "{}", pair.master.sent());
    assert_eq!(pair.master.peer("connected"), true);
    pair.replica.pts(&["status"]).expect(0, &["No space left"]);
    assert!(metrics(&pair.replica).contains("pts_failing_files 1"));
    for node in [&pair.master, &pair.replica] {
        node.pts(&["doctor"]).expect(1, &["No space left"]);
    }
    std::fs::remove_file(ballast).unwrap();
    pair.converge();
    for node in [&pair.master, &pair.replica] {
        assert_eq!(node.status()["errors"].to_string(), "[]");
    }
}

#[test]
fn lag_counts_a_file_that_was_passed_over() {
    let pair = Pair::running("auto", "BANDWIDTH_LIMIT=2MB/s");
    pair.master.put("table", data::noise(1, 40 * MIB));
    let table = File::options().write(true).open(pair.master.path("table")).unwrap();
    let mut turn = 0u64;
    let began = Instant::now();
    // No version lasts long enough to be sent, so the replica is as far behind as the test is old.
    while began.elapsed() < Duration::from_secs(4) {
        turn += 1;
        table.write_all_at(&turn.to_le_bytes(), 0).unwrap();
        std::thread::sleep(Duration::from_millis(2));
    }
    assert!(pair.replica.read("table").is_none());
    assert!(pair.master.peer("seconds_behind").as_f64() > Some(2.0), "{}", pair.master.status());
    assert!(pair.master.peer("bytes_behind").as_u64() > Some(MIB as u64));
    pair.master.set("BANDWIDTH_LIMIT=");
    pair.converge();
    assert_eq!(pair.master.peer("seconds_behind"), 0.0);
    assert_eq!(pair.master.peer("bytes_behind"), 0);
}

#[test]
fn a_subordinate_shows_that_its_key_is_wrong() {
    let mut replica = Node::new("west", "auto", None);
    let mut master = Node::new("east", "auto", None);
    master.set(&format!("SUBORDINATES={}", replica.address()));
    replica.start();
    master.start();
    eventually("it says so", || replica.pts(&["status"]).stdout.contains("different set keys"));
    replica.pts(&["doctor"]).expect(1, &["different set keys"]);
}

#[test]
#[ignore = "needs root"]
fn wait_names_a_full_home() {
    let mut pair = Pair::new("auto", "");
    let state = pair.master.home.join("state");
    let _mounted = Mounted::tmpfs("size=8M", &state);
    pair.start();
    pair.master.wait();
    host::sh(&format!("cat /dev/zero >'{}/ballast' || true", state.display()));
    for number in 0..3000 {
        pair.master.write(format!("{number:0200}"), "");
    }
    pair.master.try_wait().expect(1, &["index.redb", "No space left"]);
    pair.master.pts(&["doctor"]).expect(1, &[]);
    std::fs::remove_file(state.join("ballast")).unwrap();
    eventually("it recovers", || pair.master.try_wait().code == 0);
}

#[test]
fn the_doctor_fails_on_a_failing_file_and_on_a_daemon_that_has_stopped() {
    let mut pair = Pair::new("auto", "");
    pair.master.write("locked", "x");
    pair.master.shell("chmod 0 home/data/locked").expect(0, &[]);
    pair.master.become_ordinary_user();
    pair.start();
    pair.master.try_wait().expect(3, &["locked"]);
    pair.master.pts(&["doctor"]).expect(1, &["FAIL", "cannot open locked"]);
    pair.master.remove("locked");
    pair.master.wait();
    pair.master.pts(&["doctor"]).expect(0, &[]);
    pair.master.stop();
    pair.master.pts(&["doctor"]).expect(1, &["FAIL  ptsd: not running"]);
    pair.replica.pts(&["doctor"]).expect(1, &["east is not connected"]);
}

#[test]
fn the_doctor_fails_on_a_node_that_is_listed_twice() {
    let mut pair = Pair::new("auto", "");
    let other_address = format!("[::ffff:{}]:{}", pair.replica.ip, pair.replica.port);
    pair.master.set(&format!("SUBORDINATES={},{other_address}", pair.replica.address()));
    pair.replica.start();
    pair.master.pts(&["doctor"]).expect(1, &["list it only once"]);
}
