//! Each process is killed at each step of a put and of a move.

use std::fs;
use std::process::{Command, Stdio};

use crate::rig::etcd::{Etcd, Gate};
use crate::rig::pool::Pool;
use crate::rig::{MIB, data, eventually};

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Worker(usize),
    Client,
    Etcd,
}

/// It has no data, and stays the planner because a restart takes the post back.
const PLANNER: usize = 0;

fn gated_pool(holders: usize) -> (Pool, Gate) {
    let mut etcd = Etcd::new();
    etcd.start();
    let gate = Gate::new(&etcd);
    let mut pool = Pool::around(etcd, format!("POOL={}", gate.url()));
    pool.add("");
    pool.workers[PLANNER].set("WEIGHT=0");
    eventually("it plans", || pool.status()["planner"] == "w0");
    (0..holders).for_each(|_| pool.add(""));
    (pool, gate)
}

fn pid(pool: &Pool, victim: Victim) -> u32 {
    if let Victim::Worker(number) = victim { pool.workers[number].pid() } else { pool.etcd.pid() }
}

fn revive(pool: &mut Pool, victim: Victim) {
    match victim {
        Victim::Worker(number) => {
            pool.workers[number].kill();
            pool.workers[number].start();
        }
        Victim::Etcd => {
            pool.etcd.kill();
            pool.etcd.start();
        }
        Victim::Client => {}
    }
}

/// A replacement, so that the planner has steps too. The table is the old one or the new one, and
/// the new one if the command said so.
fn during_a_put(victim: Victim) {
    let (mut pool, gate) = gated_pool(3);
    pool.put("lib.t", data::noise(99, MIB), "COPIES=1");
    let killed_at = |step: &usize| {
        let bytes = data::noise(*step as u64, MIB);
        fs::write(pool.file("next"), &bytes).unwrap();
        // The shell waits for its input to close, so that its process id is known before the first step.
        let mut command = Command::new("sh");
        command
            .args(["-c", "read -r _; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_pts")])
            .args(pool.words("table put lib.t @next --replace"));
        let mut put = command
            .env("PTS_HOME", &pool.client.home)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        gate.kill_at(*step, if victim == Victim::Client { put.id() } else { pid(&pool, victim) });
        drop(put.stdin.take());
        eventually("it is over, or has struck", || {
            gate.has_killed()
                || (put.try_wait().unwrap().is_some()
                    && (victim == Victim::Client || gate.has_killed() || pool.run("pool wait --timeout 0.5").code == 0))
        });
        let has_struck = gate.disarm();
        if has_struck {
            revive(&mut pool, victim);
        }
        let was_acknowledged = put.wait().unwrap().success();
        let found = pool.get("lib.t");
        assert!(found == bytes || (!was_acknowledged && has_struck && found == pool.tables["lib.t"]), "step {step}");
        pool.tables.insert("lib.t".into(), found);
        has_struck
    };
    assert!((0..40).take_while(killed_at).count() >= 7);
    pool.converge();
}

/// The table has no spare copy, so any mistake loses it.
fn during_a_move(victim: impl Fn(usize, usize) -> Victim) {
    let (mut pool, gate) = gated_pool(2);
    pool.put("lib.t", data::noise(1, MIB), "COPIES=0");
    let killed_at = |step: &usize| {
        let (source, target) = if pool.segment_files(1).is_empty() { (2, 1) } else { (1, 2) };
        let victim = victim(source, target);
        pool.ok("pool pause");
        pool.workers[target].set("WEIGHT=1");
        pool.workers[source].set("WEIGHT=0");
        gate.kill_at(*step, pid(&pool, victim));
        pool.ok("pool resume");
        eventually("it is over, or has struck", || gate.has_killed() || pool.run("pool wait --timeout 0.5").code == 0);
        let has_struck = gate.disarm();
        if has_struck {
            revive(&mut pool, victim);
        }
        pool.converge();
        assert_eq!([source, target].map(|worker| pool.segment_files(worker).len()), [0, 1], "step {step}");
        has_struck
    };
    assert!((0..40).take_while(killed_at).count() >= 4);
}

#[test]
fn the_client_during_a_put() {
    during_a_put(Victim::Client);
}

#[test]
fn a_target_during_a_put() {
    during_a_put(Victim::Worker(1));
}

#[test]
fn the_planner_during_a_put() {
    during_a_put(Victim::Worker(PLANNER));
}

#[test]
fn etcd_during_a_put() {
    during_a_put(Victim::Etcd);
}

#[test]
fn the_source_during_a_move() {
    during_a_move(|source, _| Victim::Worker(source));
}

#[test]
fn the_target_during_a_move() {
    during_a_move(|_, target| Victim::Worker(target));
}

#[test]
fn the_planner_during_a_move() {
    during_a_move(|_, _| Victim::Worker(PLANNER));
}

#[test]
fn etcd_during_a_move() {
    during_a_move(|_, _| Victim::Etcd);
}

/// The one move that a client waits for is a removal's.
#[test]
fn the_client_during_a_move() {
    let (mut pool, gate) = gated_pool(2);
    pool.put("lib.t", data::noise(1, MIB), "COPIES=0");
    let killed_at = |step: &usize| {
        let source = if pool.segment_files(1).is_empty() { 2 } else { 1 };
        pool.ok("pool pause");
        let mut remove = pool.client.command("pts", &["pool", "remove", &format!("w{source}")]);
        let mut remove = remove.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        eventually("it is being drained", || pool.column("workers", "state").contains(&"draining".into()));
        gate.kill_at(*step, remove.id());
        pool.ok("pool resume");
        let was_killed = !remove.wait().unwrap().success();
        assert!(gate.disarm() || !was_killed, "step {step}");
        pool.converge();
        assert!(pool.column("workers", "state").contains(&"removed".into()), "step {step}");
        pool.kill_and_wipe(&[source]);
        pool.workers[source].start();
        eventually("it has joined again", || pool.column("workers", "state") == ["up"; 3]);
        was_killed
    };
    assert!((0..40).take_while(killed_at).count() >= 4);
}
