//! Tests `pts pause`, and the timetables of `BANDWIDTH_LIMIT`, with real daemons.

use crate::rig::{MIB, Node, Pair, data, eventually, host};

fn with_second_subordinate(pair: &Pair) -> Node {
    let mut north = Node::new("north", "auto", Some(&pair.master));
    north.start();
    pair.master.set(&format!("SUBORDINATES={},{}", pair.replica.address(), north.address()));
    pair.master.wait();
    north
}

#[test]
fn one_subordinate_stays_paused_through_restarts_of_both_ends() {
    let mut pair = Pair::running("auto", "");
    let north = with_second_subordinate(&pair);
    pair.master.pts(&["pause", "south"]).expect(1, &["south"]);
    pair.master.pts(&["pause", "west"]).expect(0, &[]);
    for round in ["running", "restarted"] {
        pair.master.put(round, "");
        north.await_file(round, "");
        assert_eq!(pair.master.peer("paused"), true);
        eventually("the subordinate knows", || pair.replica.status()["master"]["paused"] == true);
        pair.replica.pts(&["status", "--check"]).expect(1, &["has paused this node"]);
        pair.master.pts(&["wait", "--timeout", "1"]).expect(4, &["paused"]);
        assert!(!pair.replica.path(round).exists());
        pair.replica.crash();
        pair.master.crash();
    }
    eventually("the master has learnt the name again", || pair.master.pts(&["resume", "west"]).code == 0);
    pair.converge();
}

#[test]
fn either_end_pauses_in_the_middle_of_a_file_and_goes_on_from_there() {
    for pauses_master in [true, false] {
        let mut pair = Pair::running("auto", "BANDWIDTH_LIMIT=8MB/s");
        pair.master.put("large", data::noise(1, 96 * MIB));
        eventually("the file is under way", || pair.replica.received() > 8 * MIB);
        let node = if pauses_master { &mut pair.master } else { &mut pair.replica };
        node.pts(&["pause"]).expect(0, &[]);
        node.crash();
        assert_eq!(node.status()["paused"], true);
        node.pts(&["status", "--check"]).expect(1, &["paused"]);
        pair.master.set("BANDWIDTH_LIMIT=");
        let before = pair.replica.received();
        pair.master.pts(&["wait", "--timeout", "1"]).expect(4, &["paused"]);
        assert_eq!(pair.replica.received(), before);

        (if pauses_master { &pair.master } else { &pair.replica }).pts(&["resume"]).expect(0, &[]);
        pair.converge();
        assert!(pair.replica.received() - before < 92 * MIB, "the file started over");
    }
}

#[test]
fn a_limit_follows_the_local_clock_and_the_subordinate() {
    let mut pair = Pair::new("auto", "");
    pair.master.launcher = vec!["TZ=XXX-7".into()];
    pair.start();
    let north = with_second_subordinate(&pair);
    let time = |shift: &str| host::sh(&format!("TZ=XXX-7 date -d '{shift}' +%H:%M")).trim().to_owned();
    let timetable = format!("{},20k {},off", time("1 hour ago"), time("1 hour"));
    pair.master.set(&format!("BANDWIDTH_LIMIT={timetable};north=off"));
    let limits = || [0, 1].map(|index| pair.master.status()["subordinates"][index]["bandwidth_limit"].as_u64());
    eventually("the limits apply", || limits() == [Some(20 << 10), None]);

    let load = data::noise(1, 8 * MIB);
    pair.master.put("load", &load);
    north.await_file("load", &load);
    assert!(!pair.replica.path("load").exists());
    pair.master.set("BANDWIDTH_LIMIT=nroth=1MB/s");
    pair.converge();
    pair.master.pts(&["status"]).expect(0, &["BANDWIDTH_LIMIT names nroth"]);
}
