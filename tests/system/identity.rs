//! Tests that a subordinate follows only the right master, and writes only to the right disk. Runs real daemons.

use std::fs;

use crate::rig::host::{self, Disk};
use crate::rig::mounts::Mounted;
use crate::rig::{Node, Pair, eventually, trees};

#[test]
fn of_a_master_and_its_clone_one_is_refused_for_good() {
    let mut pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.write("file", "original"));
    let mut clone = Node::new("east", "auto", Some(&pair.master));
    pair.master.frozen(|| {
        host::sh(&format!("cd '{}'; cp -a state data '{}'", pair.master.home.display(), clone.home.display()));
    });
    clone.set(&format!("SUBORDINATES={}", pair.replica.address()));
    clone.write("file", "clone");
    clone.start();
    clone.await_problem("one is a clone of the other");
    clone.pts(&["wait", "--timeout", "0.3"]).expect(4, &["clone"]);
    pair.cost_of(|| pair.master.append("file", ", and more"));

    // Neither restarts nor the original's absence let the clone in.
    pair.master.stop();
    clone.stop();
    pair.replica.stop();
    pair.replica.start();
    clone.start();
    clone.await_problem("one is a clone of the other");
    pair.master.start();
    pair.cost_of(|| pair.master.append("file", ", and more"));

    pair.master.stop();
    pair.replica.pts(&["follow", "east"]).expect(0, &[]);
    clone.wait();
    assert_eq!(pair.replica.read("file").unwrap(), b"clone");
}

#[test]
fn a_mistyped_name_does_not_demote_a_master() {
    let mut pair = Pair::running("auto", "");
    pair.master.pts(&["follow", "wset"]).expect_one_line(2, &["which are west", "--force"]);
    pair.cost_of(|| pair.master.write("file", "still replicated"));
    pair.master.stop();
    pair.master.pts(&["follow", "wset"]).expect_one_line(2, &["which are west"]);
    pair.master.pts(&["follow", "elsewhere", "--force"]).expect(0, &["stepped down"]);
}

#[test]
fn a_stale_master_is_told_to_step_down_itself() {
    let Pair { master: mut east, replica: west } = Pair::running("auto", "");
    east.kill();
    west.set(&format!("SUBORDINATES={}", east.address()));
    east.start();
    east.await_problem("run `pts follow west` on east");
    west.await_problem("run `pts follow west` on it");
    east.pts(&["follow", "west"]).expect(0, &[]);
    west.wait();

    // The same holds after the roles are exchanged again.
    east.set(&format!("SUBORDINATES={}", west.address()));
    west.await_problem("run `pts follow east` on west");
    east.await_problem("run `pts follow east` on it");
}

#[test]
#[ignore = "needs root"]
fn a_subordinate_whose_disk_is_not_mounted_halts() {
    let disk = Disk::new(16);
    let mut pair = Pair::new("auto", "");
    pair.replica.move_data_to(&disk.path());
    pair.start();
    pair.cost_of(|| pair.master.write("file", "x"));
    pair.replica.stop();
    disk.unmount();
    pair.replica.start();
    pair.master.await_problem("is not mounted");
    pair.replica.pts(&["status"]).expect(0, &["pts accept-disk"]);
    pair.master.pts(&["doctor"]).expect(1, &["pts accept-disk"]);
    pair.master
        .pts(&["copy", pair.master.path("file").to_str().unwrap(), &pair.replica.url("other")])
        .expect(1, &["not mounted"]);
    assert_eq!(fs::read_dir(disk.path()).unwrap().count(), 0);

    let swapped = Mounted::tmpfs("size=8M", &disk.path());
    pair.converge();
    pair.replica.stop();
    drop(swapped);
    pair.replica.start();
    pair.master.await_problem("is not mounted");
    pair.replica.pts(&["accept-disk"]).expect(0, &[]);
    pair.converge();
}

#[test]
#[ignore = "needs root"]
fn a_disk_inside_the_replica_that_is_taken_away_halts_it_too() {
    let mut pair = Pair::new("auto", "");
    let inner = Mounted::tmpfs("size=8M", &pair.replica.path("loads"));
    pair.start();
    pair.cost_of(|| pair.master.write("loads/first", "x"));
    drop(inner);
    pair.master.write("loads/second", "x");
    pair.master.await_problem("loads is not mounted");
    assert_eq!(trees::files_under(&pair.replica.data).len(), 0);
    pair.replica.pts(&["accept-disk"]).expect(0, &[]);
    eventually("it is refilled", || pair.replica.read("loads/first").is_some());
}
