//! Tests `ptsrecover -equalize` and `pts promote` on three nodes.

use crate::rig::{MIB, Node, Outcome, Pair, Trio, data, eventually, trees};

fn lines(count: usize) -> String {
    (0..count).map(|number| format!("line {number}\n")).collect()
}

fn equalize(node: &Node) -> Outcome {
    node.run("ptsrecover", &["-equalize"])
}

/// `east` is dead, and `north` has missed its last changes. `before` has all that `east` had sent.
fn after_a_disaster(params: &str) -> Trio {
    let mut trio = Trio::running(params);
    let east = &trio.east;
    east.write("db.log", lines(1000));
    east.shell("cd home/data; mkdir -p old/deep; seq 9 | tee rotated rotated.1 old/deep/a rewritten; echo x >>rotated")
        .expect(0, &[]);
    east.write("pruned", "only north keeps this");
    east.wait();
    east.pts(&["prune", "--older-than", "0", "pruned"]).expect(0, &["pruned 1"]);
    east.wait();
    trio.west.remove("pruned");
    trio.north.stop();
    let east = &trio.east;
    east.append("db.log", &lines(2000)[lines(1000).len()..]);
    east.write("wal/02", data::noise(2, 3 * MIB));
    let changes = "mv rotated.1 rotated.2; mv rotated rotated.1; echo y >>rotated.1; echo new >rotated; mv old new";
    east.shell(&format!("cd home/data; {changes}; echo 1 >rewritten; touch -d 2001-01-01 rewritten; ln -s wal link"))
        .expect(0, &[]);
    east.pts(&["wait", "--on", "west"]).expect(0, &[]);
    trio.west.shell("cp -a home/data before").expect(0, &[]);
    trio.north
        .shell(&format!("cp -a home/data/pruned '{}'", trio.west.scratch().join("before").display()))
        .expect(0, &[]);
    trio.east.kill();
    trio.north.start();
    trio
}

#[track_caller]
fn assert_furthest(trio: &Trio) {
    for node in [&trio.west, &trio.north] {
        trees::assert_same_files(&trio.west.scratch().join("before"), &node.data);
        assert_eq!(node.kept().len(), 0);
    }
}

#[test]
fn equalizing_gives_every_survivor_the_furthest_files() {
    let mut trio = after_a_disaster("");
    std::thread::scope(|scope| {
        for node in [&trio.north, &trio.west] {
            scope.spawn(|| equalize(node).expect(0, &["equalized with"]));
        }
    });
    assert_furthest(&trio);
    assert_eq!(trio.north.status()["position"]["position"], trio.west.status()["position"]["position"]);
    equalize(&trio.north).expect(0, &["0 path(s) changed"]);
    trio.west.stop();
    equalize(&trio.north).expect(3, &[&trio.west.address(), "may be further"]);
    // Nobody was promoted, so the master goes on when it returns.
    trio.west.start();
    trio.east.start();
    trio.east.append("db.log", "more");
    trio.east.await_subordinates(2);
    trio.east.pts(&["verify"]).expect(0, &[]);
    equalize(&trio.north).expect_one_line(1, &["the master east", "is up"]);
    equalize(&trio.east).expect_one_line(1, &["this node is the master"]);
}

#[test]
fn promoting_the_node_that_is_behind_loses_nothing() {
    let mut trio = after_a_disaster("EXCLUDE=*.tmp,COMPRESSION_LEVEL=3,KEEP_VERSIONS=none");
    trio.north.set("PRIORITY=stale");
    trio.north.pts(&["promote"]).expect(0, &["west at", "is in AWAITED", "now master north", "term 2"]);
    trio.north.wait();
    assert_furthest(&trio);
    let conf = std::fs::read_to_string(trio.north.home.join("pts.conf")).unwrap();
    assert!(conf.contains("EXCLUDE=*.tmp") && conf.contains("COMPRESSION_LEVEL=3"), "{conf}");
    assert!(!conf.contains("PRIORITY") && !conf.contains("KEEP_VERSIONS"), "{conf}");
    trio.north.pts(&["status", "--check"]).expect(1, &["awaiting", &trio.east.address()]);
    trio.north.pts(&["promote"]).expect_one_line(1, &["master already"]);

    // The old master returns with what it never sent, and nobody acknowledges it.
    trio.north.append("db.log", "after the promotion");
    trio.north.stop();
    trio.east.append("db.log", "never sent");
    trio.east.write("only-east", "never sent");
    trio.east.start();
    trio.east.pts(&["wait", "--quorum", "1", "--timeout", "0.5"]).expect(4, &[]);
    trio.north.start();
    trio.north.await_subordinates(2);
    assert_eq!(trio.east.status()["master"]["name"], "north");
    assert_eq!(trio.east.read("db.log"), trio.north.read("db.log"));
    assert!(trio.east.kept() == [(lines(2000) + "never sent").into_bytes()] && trio.east.read("only-east").is_some());
    trio.north.pts(&["status", "--check"]).expect(0, &[]);
}

#[test]
fn a_promotion_is_refused_while_a_node_that_may_be_ahead_is_away() {
    let mut trio = after_a_disaster("");
    trio.west.stop();
    trio.north.pts(&["promote"]).expect_one_line(1, &[&trio.west.address(), "may be ahead", "--force"]);
    assert_eq!(trio.north.status()["master"]["name"], "east");
    trio.north.pts(&["promote", "--force"]).expect(0, &["now master north"]);
    trio.north.shell("echo >a; pts archive a a").expect_one_line(1, &["AWAITED"]);
    trio.west.start();
    trio.north.await_subordinates(1);
    assert!(trio.west.kept().contains(&lines(2000).into_bytes()) && trio.west.read("wal/02").is_some());
}

#[test]
fn a_planned_switchover_and_its_fail_back_lose_nothing() {
    let mut trio = Trio::running("PROPAGATE_DELETES=on");
    trio.east.write("gone", "x");
    trio.east.wait();
    trio.east.remove("gone");
    trio.east.write("db.log", lines(1000));
    trio.east.write("load", data::noise(1, 20 * MIB));
    trio.west.pts(&["promote"]).expect(0, &["taking over from east", "now master west"]);
    trio.east.shell("echo >a; pts archive a a").expect_one_line(1, &["run this on the master"]);
    trio.west.append("db.log", "on west");
    trio.west.await_subordinates(2);
    // A master that is up has everything, so a subordinate may be away.
    trio.north.stop();
    trio.west.append("db.log", "late");
    trio.east.pts(&["promote"]).expect(0, &["now master east", "term 3", "AWAITED"]);
    trio.north.start();
    trio.east.await_subordinates(2);
    assert!(
        trio.east.read("db.log").unwrap() == (lines(1000) + "on westlate").as_bytes()
            && trio.east.read("gone").is_none()
    );
    for node in [&trio.west, &trio.north] {
        trees::assert_same(&trio.east.data, &node.data);
        assert_eq!(node.kept().len(), 0);
    }
}

#[test]
fn a_large_file_that_looks_equal_is_still_compared_with_the_new_masters() {
    let mut trio = Trio::running("");
    let [sound, rotten] = [1, 2].map(|seed| data::noise(seed, 3 * MIB));
    trio.east.put("sound", &sound);
    trio.east.put("rotten", &rotten);
    trio.east.wait();
    trio.east.kill();
    data::flip_quietly(&trio.west.path("rotten"), MIB);
    trio.west.pts(&["promote"]).expect(0, &[]);
    trio.west.wait();
    trees::assert_same(&trio.west.data, &trio.north.data);
    assert!(trio.north.kept() == [rotten], "either side may be the true one");
    trio.west.write("sound", "rewritten");
    trio.west.wait();
    assert_eq!(trio.north.kept().len(), 1);
}

#[test]
fn of_two_rivals_one_is_acknowledged() {
    let mut trio = Trio::running("");
    trio.east.kill();
    let rivals = [&trio.west, &trio.north];
    std::thread::scope(|scope| rivals.map(|node| drop(scope.spawn(|| node.pts(&["promote"])))));
    let masters = || rivals.iter().filter(|node| node.status()["role"] == "master").count();
    if masters() == 0 {
        trio.west.pts(&["promote"]).expect(0, &[]);
    }
    assert_eq!(masters(), 1);
    rivals.iter().find(|node| node.status()["role"] == "master").unwrap().await_subordinates(1);
}

#[test]
fn a_pair_finds_a_master_that_listens_on_every_address() {
    let mut pair = Pair::new("auto", "");
    let port = 12000 + std::process::id() % 2000;
    pair.master.set(&format!("LISTEN=all,PORT={port}"));
    pair.replica.start();
    pair.replica.pts(&["promote"]).expect_one_line(1, &["no master has connected"]);
    pair.master.start();
    pair.cost_of(|| pair.master.write("a", "1"));
    pair.replica.pts(&["promote"]).expect(0, &["taking over from east"]);
    pair.replica.write("b", "2");
    eventually("the old master is a replica", || pair.master.read("b").is_some());
}
