//! Growing and shrinking.

use std::fs;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use crate::rig::pool::Pool;
use crate::rig::{MIB, Outcome, data, eventually, fresh_address};

/// Puts, appends and gets for as long as `work` takes. None may fail or wait, and no table may lack a copy.
fn under_load(pool: &mut Pool, work: impl FnOnce(&Pool) + Send) {
    let is_done = AtomicBool::new(false);
    let mut log = pool.tables["live.log"].clone();
    let mut latest = Vec::new();
    std::thread::scope(|scope| {
        let working = scope.spawn(|| {
            work(pool);
            is_done.store(true, Relaxed);
        });
        for round in (0..).take_while(|round| *round < 2 || !(is_done.load(Relaxed) || working.is_finished())) {
            latest = data::noise(round, 20_000);
            fs::write(pool.file("piece"), &latest).unwrap();
            for line in ["table append live.log @piece", "table put live.latest @piece --replace"] {
                assert_eq!(pool.ok(line).stderr, "");
            }
            log.extend(&latest);
            assert!(pool.get("live.log") == log && pool.get("big.moving") == pool.tables["big.moving"]);
            assert!(pool.column("tables", "failures_survivable").iter().all(|failures| failures.as_i64() >= Some(1)));
            // So that there are moments with nothing to move.
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
    });
    pool.tables.extend([("live.log".into(), log), ("live.latest".into(), latest)]);
}

#[test]
fn from_three_workers_to_six_and_back_in_the_background_under_load() {
    let mut pool = Pool::new(3);
    pool.ok("pool set SCALEDOWNMODE=BACKGROUND,REBALANCE_LIMIT=4MB/s");
    pool.ok("pool set --library fixed cas.tableRedistUpPolicy=NOREDIST");
    pool.put("big.moving", data::lineitem(48 * MIB), "COPIES=1");
    pool.put("live.log", Vec::new(), "COPIES=1");
    pool.wait();
    let old_files = |pool: &Pool| (0..3).flat_map(|worker| pool.segment_files(worker)).collect::<Vec<_>>();
    let before = old_files(&pool);
    pool.ok("pool pause");
    pool.put("fixed.t", data::lineitem(12 * MIB), "COPIES=1");
    let fixed: Vec<_> = old_files(&pool).into_iter().filter(|file| !before.contains(file)).collect();
    (0..3).for_each(|_| pool.add(""));
    under_load(&mut pool, |pool| {
        pool.ok("pool resume");
        pool.wait();
    });
    assert!(
        pool.loads().iter().all(|load| *load > 2 * MIB as u64)
            && fixed.len() == 6
            && fixed.iter().all(|file| file.exists()),
        "{:?}",
        pool.loads()
    );

    pool.ok("pool remove w3 w4 w5 --dry-run").expect(0, &["to move", "to w0"]);
    assert_eq!(pool.column("workers", "state"), ["up"; 6]);
    under_load(&mut pool, |pool| drop(pool.ok("pool remove w3 w4 w5")));
    assert_eq!(pool.column("workers", "state"), ["up", "up", "up", "removed", "removed", "removed"]);
    pool.converge();
    pool.workers[3].stop();
    pool.workers[3].start();
    eventually("it stays out", || pool.workers[3].status()["pool"]["state"] == "removed");
    pool.kill_and_wipe(&[3, 4, 5]);
    pool.check_tables();
    pool.workers[3].start();
    eventually("a wiped one is new", || {
        pool.column("workers", "state").iter().filter(|state| *state == "up").count() == 4
    });
}

#[test]
fn in_suspend_mode_commands_wait_for_the_move_unless_it_is_paused() {
    let mut pool = Pool::new(3);
    pool.put("big.t", data::lineitem(24 * MIB), "COPIES=1");
    pool.ok("pool set CAS_GLOBAL_TABLE_AUTO_BALANCE=false");
    (0..3).for_each(|_| pool.add(""));
    pool.wait();
    assert_eq!(pool.loads()[3..], [0; 3]);

    for (command, reason) in
        [("pool set GLOBAL_TABLE_AUTO_BALANCE=1", "data moves to w"), ("pool remove w3 w4 w5", "is drained")]
    {
        let spawn = |line: &str| {
            pool.client
                .command("pts", &[])
                .args(pool.words(line))
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        pool.ok("pool pause");
        let moving = spawn(command);
        eventually("there is something to move", || pool.status()["progress"]["bytes_left"] != 0);
        pool.ok("table get big.t @back").expect(0, &["lifted", "paused"]);
        // A frozen planner holds the move up, so that the wait can be seen.
        let planner = &pool.workers[pool.status()["planner"].as_str().unwrap()[1..].parse::<usize>().unwrap()];
        let mut waiting = None;
        planner.frozen(|| {
            pool.ok("pool resume");
            let said = pool.file("said");
            waiting = pool
                .client
                .command("pts", &[])
                .args(pool.words("table get big.t @waited"))
                .stdout(Stdio::null())
                .stderr(fs::File::create(&said).unwrap())
                .spawn()
                .ok();
            eventually("it says why it waits", || fs::read_to_string(&said).unwrap().contains(reason));
            pool.ok("table list").expect(0, &["big.t"]);
        });
        assert!(
            waiting.unwrap().wait().unwrap().success()
                && fs::read(pool.file("waited")).unwrap() == pool.tables["big.t"]
        );
        assert_eq!(pool.status()["progress"]["suspended"], Value::Null);
        Outcome::from(moving.wait_with_output().unwrap()).expect(0, &[]);
    }
    pool.converge();
}

#[test]
fn a_move_that_stalls_lifts_the_suspension_and_names_the_cause() {
    let mut pool = Pool::new(2);
    pool.put("big.t", data::lineitem(24 * MIB), "COPIES=1");
    pool.ok("pool set GLOBAL_TABLE_AUTO_BALANCE=true");
    // It reaches etcd, and nobody reaches it.
    pool.add(&format!("ADVERTISE={}", fresh_address()));
    pool.ok("table get big.t @back")
        .expect(0, &["suspended while data moves to w", "lifted", "stalled", "connection refused"]);
    let progress = &pool.status()["progress"];
    assert!(progress["suspended"].is_null() && progress["stalled"].as_str().unwrap().contains("w2"));

    pool.workers[2].set("ADVERTISE=");
    pool.converge();
    assert!(pool.loads()[2] > 0);
}

#[test]
fn copies_go_to_different_zones_and_shares_follow_weights() {
    let mut pool = Pool::new(0);
    ["ZONE=a", "ZONE=a,WEIGHT=3", "ZONE=b"].iter().for_each(|params| pool.add(params));
    pool.put("lib.t", vec![7; 64 * MIB], "COPIES=1");
    pool.converge();
    assert_eq!([0, 1, 2].map(|worker| pool.segment_files(worker).len()), [4, 12, 16]);
}

#[test]
fn workers_on_one_host_are_one_zone_unless_they_name_another() {
    let mut pool = Pool::new(3);
    pool.put("lib.old", vec![7; 32 * MIB], "COPIES=1");
    assert_eq!(pool.column("tables", "zone_failures_survivable"), [0]);
    pool.ok("table list").expect(0, &["1 failure(s), 0 zone(s)"]);
    pool.add("ZONE=elsewhere");
    pool.put("lib.new", vec![8; 32 * MIB], "COPIES=1");
    pool.converge();
    assert_eq!(pool.column("tables", "zone_failures_survivable"), [1, 1]);
    pool.kill_and_wipe(&[0, 1, 2]);
    pool.check_tables();
}
