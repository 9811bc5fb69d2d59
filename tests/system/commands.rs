//! Tests `pts verify`, `pts prune` and the scrub, on real daemons.

use std::fs::{self, File};

use crate::rig::host::{self, Disk};
use crate::rig::{EDIT_BYTES, MIB, Pair, data, eventually};

#[test]
fn verify_lists_differences_and_mends_them_when_asked() {
    let pair = Pair::running("auto", "");
    for (seed, name) in (1..).zip(["dir/rotten", "lost", "fine"]) {
        pair.master.write(name, data::noise(seed, 3 * MIB));
    }
    pair.converge();
    pair.replica.write("extra", "only here");
    pair.master.pts(&["verify"]).expect(0, &["extra: only on the replica", "compared 3 file(s)"]);

    data::flip_quietly(&pair.replica.path("dir/rotten"), MIB);
    pair.replica.remove("lost");
    let listed = pair.master.pts(&["verify"]).expect(3, &["dir/rotten: the contents differ", "lost: it is missing"]);
    assert!(!listed.stdout.contains("fine"));
    pair.master.pts(&["verify", pair.master.path("fine").to_str().unwrap()]).expect(0, &["compared 1 file(s)"]);
    pair.master.pts(&["verify", "/etc"]).expect_one_line(2, &["not under DATA_DIR"]);
    let before = pair.master.sent();
    pair.master.pts(&["verify", "--repair"]).expect(0, &["dir/rotten: repaired", "lost: repaired"]);
    assert!((1..=EDIT_BYTES).contains(&(pair.master.sent() - before - 3 * MIB)));
    assert_eq!(pair.replica.kept().len(), 1);
    pair.replica.remove("extra");
    pair.converge();
}

#[test]
fn prune_deletes_only_what_is_old_closed_and_confirmed() {
    let mut pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    for (name, age) in [("dir/old", 9), ("open", 9), ("damaged", 9), ("young", 1)] {
        pair.master.write(name, name);
        data::set_mtime(&pair.master.path(name), data::days_ago(age));
    }
    pair.converge();
    let _writer = File::options().append(true).open(pair.master.path("open")).unwrap();
    pair.replica.stop();
    pair.master.await_problem("refused");
    pair.master.pts(&["prune", "--older-than", "7d"]).expect(1, &["connection refused"]);
    pair.replica.start();
    pair.converge();

    data::flip_quietly(&pair.replica.path("damaged"), 0);
    let present = |pair: &Pair| ["dir/old", "open", "damaged", "young"].map(|name| pair.master.path(name).exists());
    pair.master.pts(&["prune", "--older-than", "7d", "--dry-run"]).expect(3, &["dir/old: would prune"]);
    assert_eq!(present(&pair), [true; 4]);
    pair.master
        .pts(&["prune", "--older-than", "7d"])
        .expect(3, &["dir/old: pruned", "open: left", "damaged: not pruned"]);
    assert_eq!(present(&pair), [false, true, true, true]);
    pair.master.wait();
    assert_eq!(pair.replica.read("dir/old").unwrap(), b"dir/old");
    assert_eq!(fs::read_dir(&pair.master.data).unwrap().count(), 3, "the emptied directory goes too");
}

#[test]
#[ignore = "needs root"]
fn the_scrub_finds_rot_that_left_no_trace() {
    let disk = Disk::new(32);
    let mut pair = Pair::new("auto", "");
    pair.replica.move_data_to(&disk.path());
    pair.master.write("table", "a needle to find on the raw disk");
    pair.start();
    pair.converge();
    pair.replica.stop();
    disk.unmount();
    host::sh(&format!("LC_ALL=C sed -i 's/a needle to find/a noodle to find/' '{}/../image'", disk.path().display()));
    disk.mount();
    pair.replica.start();
    pair.master.wait();
    assert_eq!(pair.replica.read("table").unwrap(), b"a noodle to find on the raw disk");
    pair.master.set("SCRUB_EVERY=1s");
    eventually("the scrub mends it", || pair.master.stderr().contains("scrub: table: repaired"));
    pair.converge();
    assert_eq!(pair.replica.kept(), [b"a noodle to find on the raw disk"]);
}

#[test]
fn many_waits_and_a_verify_pass_beside_a_busy_log() {
    let pair = Pair::running("auto", "");
    pair.master.write("log", "");
    let stop = std::sync::atomic::AtomicBool::new(false);
    let outcomes = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(std::sync::atomic::Ordering::Relaxed) {
                pair.master.append("log", "a line\n");
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        let run = |command| pair.master.command("pts", &[command]).stdout(std::process::Stdio::null()).spawn().unwrap();
        let running: Vec<_> = ["wait"; 90].into_iter().chain(["verify"; 5]).map(run).collect();
        let outcomes: Vec<_> = running.into_iter().map(|mut command| command.wait().unwrap().code()).collect();
        stop.store(true, std::sync::atomic::Ordering::Relaxed);
        outcomes
    });
    assert_eq!(outcomes, [Some(0); 95]);
    pair.cost_of(|| ());
}
