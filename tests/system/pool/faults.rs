//! Workers, disks and etcd fail, and nothing that was acknowledged is lost.

use std::fs;
use std::process::Stdio;

use base64::prelude::*;
use pts::pool::format;
use pts::pool::records::Head;
use rustix::process::Signal;

use crate::rig::etcd::Etcd;
use crate::rig::host::{self, Disk};
use crate::rig::pool::Pool;
use crate::rig::{MIB, Outcome, data, eventually, trees};

fn any_so_many_workers_can_be_lost_again_and_again(copies: usize) {
    let mut pool = Pool::new(copies + 2);
    pool.ok(&format!("pool set COPIES={copies},REPAIR_AFTER=2s"));
    pool.put("lib.big", data::lineitem(30 * MIB), "COPIES=");
    (0..3).for_each(|number| {
        pool.put(&format!("lib.small{number}"), data::noise(number, 9000), "TABLE_REDIST_UP_POLICY=NOREDIST")
    });
    for first in [0, 2] {
        let lost: Vec<_> = (first..first + copies).collect();
        pool.kill_and_wipe(&lost);
        pool.check_tables();
        // Once with new disks in their place, and once without.
        let returning = if first == 0 { &lost[..] } else { &lost[1..] };
        returning.iter().for_each(|&worker| pool.workers[worker].start());
        pool.wait();
        assert!(pool.column("tables", "failures_survivable").iter().all(|failures| *failures == copies));
    }
    let rest: Vec<_> = (0..copies + 2).filter(|worker| *worker != 2).collect();
    pool.kill_and_wipe(&rest);
    pool.add("");
    pool.run("table get lib.big @lost").expect_one_line(1, &["lib.big cannot be read"]);
    assert!(
        fs::read_dir(pool.client.scratch()).unwrap().flatten().all(|entry| !["lost", ".nzpts"]
            .iter()
            .any(|start| entry.file_name().to_string_lossy().starts_with(start)))
    );
    pool.run("pool wait").expect(1, &["lib.big", "lib.small2"]);
    pool.ok("pool status").expect(0, &["UNREADABLE"]);
}

#[test]
fn one_worker_can_be_lost_with_one_copy() {
    any_so_many_workers_can_be_lost_again_and_again(1);
}

#[test]
fn two_workers_can_be_lost_with_two_copies() {
    any_so_many_workers_can_be_lost_again_and_again(2);
}

#[test]
fn a_worker_that_is_cut_off_is_repaired_around_and_tidied_when_it_returns() {
    let mut pool = Pool::new(3);
    pool.ok("pool set REPAIR_AFTER=1s");
    pool.put("lib.kept", data::lineitem(20 * MIB), "COPIES=1");
    pool.put("lib.dropped", data::lineitem(12 * MIB), "COPIES=1");
    pool.workers[0].signal(Signal::STOP);
    pool.put("lib.new", data::lineitem(12 * MIB), "COPIES=1");
    pool.ok("table drop lib.dropped");
    pool.tables.remove("lib.dropped");
    pool.wait();
    assert_eq!((&pool.column("workers", "state")[0], pool.loads()[0]), (&"down".into(), 0));
    pool.workers[0].signal(Signal::CONT);
    eventually("it is up", || pool.column("workers", "state")[0] == "up");
    pool.converge();
    assert!(pool.loads()[0] > 0);
}

#[test]
fn a_dead_worker_is_removed_at_once() {
    let mut pool = Pool::new(3);
    pool.put("lib.t", data::lineitem(20 * MIB), "COPIES=1");
    pool.kill_and_wipe(&[1]);
    pool.ok("pool remove w1");
    pool.converge();
}

#[test]
fn rot_is_read_around_found_and_mended() {
    let mut pool = Pool::new(2);
    pool.put("lib.t", data::lineitem(16 * MIB), "COPIES=1");
    let rot = |pool: &Pool, worker: usize| {
        let files = pool.segment_files(worker);
        data::flip_quietly(&files[0], 2);
        data::flip_quietly(&files[1], 100_000);
        fs::write(&files[2], "short").and_then(|()| fs::remove_file(&files[3])).unwrap();
        files
    };
    rot(&pool, 0);
    pool.check_tables();
    pool.run("pool scrub");
    pool.converge();
    let rotten = rot(&pool, 1);
    pool.workers[1].set("SCRUB_EVERY=2s");
    eventually("the scrub has them replaced", || rotten.iter().all(|file| !file.exists()));
    pool.converge();
    pool.ok("pool scrub");

    // Lowering COPIES must not keep the bad copy and retire the good one.
    pool.workers[1].set("SCRUB_EVERY=");
    rot(&pool, 0);
    pool.ok("table alter lib.t --param COPIES=0");
    pool.converge();
    (0..2).flat_map(|worker| pool.segment_files(worker)).for_each(|file| data::flip_quietly(&file, 5000));
    pool.run("table get lib.t @back").expect_one_line(1, &["lib.t cannot be read"]);
    assert!(fs::read(pool.file("back")).unwrap() == pool.tables["lib.t"]);
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_passed_over_and_a_power_cut_loses_nothing() {
    let disk = Disk::new(24);
    let mut pool = Pool::new(1);
    pool.add(&format!("POOL_DIR={}/pool", disk.path().display()));
    std::os::unix::fs::symlink(disk.path().join("pool"), pool.workers[1].home.join("pool")).unwrap();
    pool.put("lib.small", data::noise(1, 5 * MIB), "COPIES=1");
    fs::write(pool.file("large"), data::noise(2, 30 * MIB)).unwrap();
    pool.run("table put lib.large @large").expect_one_line(1, &["w1", "POOL_DIR", "not changed"]);
    pool.converge();

    pool.put("lib.last", data::noise(3, MIB), "COPIES=1");
    disk.cut_power();
    pool.workers[1].kill();
    disk.unmount();
    disk.mount();
    pool.workers[1].start();
    pool.workers[0].stop();
    pool.check_tables();

    pool.workers[0].start();
    pool.add("");
    pool.put("lib.large", data::noise(2, 40 * MIB), "COPIES=1");
    host::sh(&format!("cat /dev/zero >'{}/filler' || true", disk.path().display()));
    pool.ok("table drop lib.large");
    pool.tables.remove("lib.large");
    pool.converge();
}

#[test]
fn etcd_comes_back_from_an_old_snapshot_and_then_empty() {
    let mut pool = Pool::new(3);
    for name in ["appended", "dropped", "replaced"] {
        pool.put(&format!("lib.{name}"), data::lineitem(9 * MIB), "COPIES=1");
    }
    pool.etcd.control("snapshot save old");
    pool.append("lib.appended", b"more");
    pool.put("lib.replaced", b"other".into(), "COPIES=2");
    pool.put("lib.new", data::lineitem(9 * MIB), "COPIES=0,TABLE_REDIST_UP_POLICY=NOREDIST");
    pool.ok("table drop lib.dropped");
    pool.tables.remove("lib.dropped");
    pool.ok("pool set REPAIR_AFTER=5m");
    pool.add("");
    pool.ok("pool remove w0");
    let state = |pool: &Pool| {
        (pool.status()["tables"].clone(), pool.status()["settings"].clone(), pool.column("workers", "state"))
    };
    pool.converge();
    let before = state(&pool);
    for snapshot in [Some("old"), None] {
        pool.etcd.come_back(snapshot);
        assert_eq!(pool.run("table get lib.appended @stale").code, 1);
        eventually("it is frozen", || pool.status()["frozen"].is_string());
        pool.run("table drop lib.appended").expect_one_line(1, &["pts pool recover"]);
        pool.ok("pool recover");
        pool.converge();
        assert_eq!(state(&pool), before);
    }
}

#[test]
fn a_worker_that_dies_during_a_put_is_not_counted_as_a_holder() {
    let mut pool = Pool::new(3);
    let bytes = data::lineitem(36 * MIB);
    fs::write(pool.file("source"), &bytes).unwrap();
    // The put waits for a worker that is stopped, so the other dies in the middle of it.
    pool.workers[2].signal(Signal::STOP);
    let mut put = pool.client.command("pts", &[]);
    let put = put
        .args(pool.words("table put lib.t @source --param COPIES=0"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();

    eventually("one has a segment", || !pool.staged_files(1).is_empty());
    pool.kill_and_wipe(&[1]);
    pool.workers[2].signal(Signal::CONT);
    Outcome::from(put.wait_with_output().unwrap()).expect(0, &["stood in for worker w1"]);
    assert!(pool.get("lib.t") == bytes);
}

#[test]
fn recovery_keeps_segments_whose_table_nobody_remembers() {
    let mut pool = Pool::new(1);
    pool.put("lib.t", data::lineitem(MIB), "COPIES=0");
    pool.workers[0].stop();
    let heads = trees::files_under(&pool.workers[0].home.join("pool/tables"));
    data::flip_quietly(&heads[0], 3);
    pool.etcd.come_back(None);
    pool.workers[0].start();
    pool.ok("pool recover").expect(0, &["1 part(s)", "are kept"]);
    pool.wait();
    pool.workers[0].stop();
    data::flip_quietly(&heads[0], 3);
    pool.workers[0].start();
    pool.ok("pool recover");
    pool.converge();
}

/// The simulation shows when a recovery leaves such a head. This shows what a `get` makes of it.
#[test]
fn a_merged_part_can_skip_the_rows_that_another_table_has() {
    let pool = Pool::new(1);
    pool.ok("pool set COPIES=0");
    for number in 0..8 {
        fs::create_dir(pool.file(&format!("dir{number}"))).unwrap();
        fs::write(pool.file(&format!("dir{number}/{number}")), format!("{number}\n")).unwrap();
        let verb = if number == 0 { "put" } else { "append" };
        pool.ok(&format!("table {verb} lib.dir @dir{number}"));
        pool.ok(&format!("table {verb} lib.file @dir{number}/{number}"));
    }
    eventually("they are merged", || pool.column("tables", "segments") == [2, 1]);
    for table in ["lib.dir", "lib.file"] {
        let key = format!("/pts/default/records/tables/{table}");
        let answer: serde_json::Value =
            serde_json::from_str(&pool.etcd.control(&format!("get -w json {key}"))).unwrap();
        let stored = BASE64_STANDARD.decode(answer["kvs"][0]["value"].as_str().unwrap()).unwrap();
        let mut head: Head = format::decode(&stored).unwrap();
        head.parts[0].data_bytes = 4;
        pool.etcd.put(&key, &format::encode(&head)).unwrap();
    }
    assert_eq!(pool.get("lib.file"), b"6\n7\n");
    pool.ok("table get lib.dir @rest");
    assert_eq!(host::sh(&format!("cd '{}'; grep '' *", pool.file("rest").display())), "6:6\n7:7\n");
}

#[test]
fn a_wiped_disk_does_not_displace_the_one_that_came_after_it() {
    let mut pool = Pool::new(2);
    pool.kill_and_wipe(&[1]);
    pool.workers[1].start();
    eventually("it has joined", || pool.workers[1].status()["pool"]["state"] == "up");
    pool.workers[1].stop();
    pool.workers[1].start();
    eventually("only the new one is left", || pool.column("workers", "state") == ["up", "up"]);
}

#[test]
#[ignore = "needs root"]
fn a_worker_whose_disk_is_not_mounted_stays_out() {
    let disk = Disk::new(32);
    let mut pool = Pool::new(1);
    pool.add(&format!("POOL_DIR={}/pool", disk.path().display()));
    pool.put("lib.t", data::noise(1, 9000), "COPIES=1");
    pool.workers[1].stop();
    disk.unmount();
    pool.workers[1].start();
    pool.workers[1].pts(&["doctor"]).expect(1, &["is not mounted", "POOL_DIR", "pts accept-disk"]);
    assert_eq!(fs::read_dir(disk.path()).unwrap().count(), 0);

    pool.workers[1].pts(&["accept-disk"]).expect(0, &[]);
    eventually("it has joined", || pool.workers[1].status()["pool"]["state"] == "up");
    assert_eq!(pool.workers[1].status()["errors"], serde_json::json!([]));
    pool.check_tables();
}

#[test]
fn the_pool_outlives_the_leader_of_three_etcd_members() {
    let mut members = Vec::from(Etcd::three());
    let mut leader = None;
    eventually("one leads", || {
        leader = members.iter().position(Etcd::is_leader);
        leader.is_some()
    });
    // Every home asks the leader first.
    members.swap(0, leader.unwrap());
    let params = format!("POOL={}", members.iter().map(Etcd::url).collect::<Vec<_>>().join(","));
    let mut pool = Pool::around(members.pop().unwrap(), params);
    (0..2).for_each(|_| pool.add(""));
    pool.put("lib.t", data::lineitem(24 * MIB), "COPIES=1");
    pool.ok("pool set REBALANCE_LIMIT=500kB/s");
    pool.add("");
    eventually("a move is under way", || pool.status()["bytes_moved"] != 0);

    members[0].kill();
    eventually("another leads", || pool.etcd.is_leader() || members[1].is_leader());
    pool.append("lib.t", b"more");
    pool.converge();
    assert!(pool.loads()[2] > 0 && pool.status()["frozen"].is_null());
}
