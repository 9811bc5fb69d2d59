//! Tests quorums, `pts archive`, and what `pts prune` leaves of an archive.

use std::os::unix::fs::MetadataExt;

use crate::rig::{MIB, Pair, Trio, data};

#[test]
fn a_quorum_is_enough_for_wait_verify_and_prune() {
    let mut trio = Trio::running("");
    trio.north.stop();
    trio.east.put("log", "only on west");
    let Trio { east, west, north } = &trio;
    east.pts(&["wait", "--timeout", "0.3"]).expect(4, &[&north.address()]);
    east.pts(&["wait", "--on", "north", "--timeout", "0.3"]).expect(4, &[]);
    for enough in [["--quorum", "1"], ["--on", "west"], ["--on", &west.address()], ["--on", &west.ip.to_string()]] {
        east.pts(&[&["wait", "--timeout", "90"], &enough[..]].concat()).expect(0, &[]);
    }
    assert_eq!(west.read("log").unwrap(), b"only on west");
    east.pts(&["wait", "--quorum", "3"]).expect_one_line(1, &["quorum of 3", "2 subordinate"]);
    east.pts(&["wait", "--quorum", "0"]).expect(2, &[]);
    east.pts(&["wait", "--on", "south"]).expect_one_line(1, &["south is not among", "north at"]);
    east.pts(&["verify"]).expect(1, &[&north.address()]);
    east.pts(&["verify", "--quorum", "1"]).expect(0, &["left out", "with 1 subordinate"]);
    east.pts(&["prune", "--older-than", "0"]).expect(1, &[&north.address()]);
    east.pts(&["prune", "--older-than", "0", "--on", "west"]).expect(0, &["pruned 1 file"]);
}

#[test]
fn a_subordinate_that_hangs_or_differs_does_not_count() {
    let trio = Trio::running("");
    let Trio { east, west, north } = &trio;
    east.put("a", data::noise(1, 5000));
    north.frozen(|| drop(east.pts(&["wait", "--quorum", "1", "--timeout", "90"]).expect(0, &[])));
    east.wait();
    data::flip_quietly(&north.path("a"), 7);
    east.pts(&["verify", "--quorum", "1"]).expect(0, &["the contents differ"]);
    east.pts(&["verify", "--on", "north"]).expect(3, &["the contents differ"]);
    data::flip_quietly(&west.path("a"), 7);
    east.pts(&["verify", "--quorum", "1"]).expect(3, &[]);
    east.pts(&["prune", "--older-than", "0", "--quorum", "1"]).expect(3, &["pruned 0 file"]);
}

#[test]
fn an_archived_file_is_never_replaced() {
    let mut trio = Trio::running("EXCLUDE=*.tmp");
    let segment = data::noise(1, 3 * MIB);
    std::fs::write(trio.east.scratch().join("segment"), &segment).unwrap();
    trio.west.stop();
    trio.north.stop();
    trio.east.shell("pts archive segment wal/01 --timeout 0.3").expect(4, &["timed out"]);
    trio.west.start();
    let Trio { east, west, .. } = &trio;
    east.shell("pts archive segment wal/01 && pts archive segment $PTS_HOME/data/wal/01").expect(0, &[]);
    assert!(west.read("wal/01").unwrap() == segment);
    east.shell("pts archive segment wal/02 && : >empty && pts archive empty 'wal/ü 3'").expect(0, &[]);
    assert!(west.read("wal/02").unwrap() == segment && west.read("wal/ü 3").unwrap().is_empty());
    east.shell("pts archive segment wal/01 --quorum 2 --timeout 0.3").expect(4, &[]);
    data::flip_quietly(&east.scratch().join("segment"), 2 * MIB);
    for (line, code, words) in [
        ("segment wal/01", 1, "different contents"),
        ("empty wal/01", 1, "different contents"),
        ("segment wal", 1, "is a directory"),
        ("segment new/", 2, "add the file's name"),
        ("segment wal/01-journal", 1, "named like a journal"),
        ("segment a.tmp", 1, "EXCLUDE"),
        ("segment .nzptskept/a", 1, "own names"),
        ("segment ../a", 2, "not under DATA_DIR"),
        ("missing a", 1, "cannot read"),
        ("home a", 1, "regular file"),
        ("<(echo) a", 1, "regular file"),
    ] {
        east.shell(&format!("pts archive {line}")).expect_one_line(code, &[words]);
    }
    assert!(east.read("wal/01").unwrap() == segment);
    west.shell("echo >a; pts archive a a").expect_one_line(1, &["run this on the master"]);
}

#[test]
fn archiving_again_refills_a_replica_that_lost_the_file() {
    let pair = Pair::running("auto", "");
    pair.master.shell("echo one >a; pts archive a a").expect(0, &[]);
    pair.replica.remove("a");
    pair.master.shell("pts archive a a").expect(0, &[]);
    assert_eq!(pair.replica.read("a").unwrap(), b"one\n");
}

#[test]
#[ignore = "needs root"]
fn a_file_that_a_subordinate_could_not_write_is_not_acknowledged() {
    let mut pair = Pair::new("auto", "");
    pair.replica.become_ordinary_user();
    pair.start();
    pair.master.write("wal/first", "x");
    pair.master.wait();
    pair.replica.shell("chown root home/data/wal").expect(0, &[]);
    pair.master.shell("echo one >a; pts archive a wal/a").expect(3, &["wal/a"]);
}

#[test]
#[ignore = "needs root"]
fn the_group_may_archive_its_private_files_and_do_nothing_else() {
    let mut pair = Pair::new("auto", "ARCHIVE_GROUP=daemon");
    pair.master.become_ordinary_user();
    pair.start();
    let master = &pair.master;
    master
        .shell("echo secret >own; chown 64001 own; chmod 600 own; echo other >others; chmod 600 others")
        .expect(0, &[]);
    let user =
        |groups: &str, line: &str| master.shell(&format!("setpriv --reuid=64001 --regid=64001 {groups} pts {line}"));
    user("--clear-groups", "archive own a").expect_one_line(1, &["ARCHIVE_GROUP"]);
    assert!(master.read("a").is_none());
    user("--groups=daemon", "archive own a").expect(0, &[]);
    assert_eq!(pair.replica.read("a").unwrap(), b"secret\n");
    assert_eq!(pair.replica.path("a").metadata().unwrap().mode() & 0o777, 0o600);
    user("--groups=daemon", "archive others b").expect_one_line(1, &["Permission denied"]);
    for line in ["status", "wait", "prune --older-than 0", "promote"] {
        user("--groups=daemon", line).expect_one_line(1, &["Permission denied"]);
    }
    master.set("ARCHIVE_GROUP=none");
    user("--groups=daemon", "archive own c").expect(1, &["ARCHIVE_GROUP"]);
}

#[test]
fn prune_keeps_timeline_histories_and_leaves_no_empty_directory() {
    let pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    let names =
        ["wal/00000002.history", "wal/000000010000000000000001", "logs/2020/01/a", "logs/b.history", "base/1/data"];
    names.iter().for_each(|name| pair.master.write(name, name));
    pair.master.pts(&["prune", "--older-than", "0", "wal", "logs"]).expect(0, &["pruned 3 file"]);
    pair.master
        .shell("cd home/data; echo $(find * | sort)")
        .expect(0, &["base base/1 base/1/data logs wal wal/00000002.history\n"]);
    pair.master.pts(&["prune", "--older-than", "0"]).expect(0, &["pruned 1 file"]);
    assert!(!pair.master.path("base").exists());
    pair.master.wait();
    assert!(names.iter().all(|name| pair.replica.read(name).unwrap() == name.as_bytes()));
}
