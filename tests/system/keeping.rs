//! Tests that a subordinate gives up bytes only for a change that its master saw. Runs real daemons.

use std::fs;

use crate::rig::{EDIT_BYTES, MIB, Node, Pair, data, eventually, trees};

#[test]
fn files_already_there_are_adopted_extended_or_kept() {
    let mut pair = Pair::new("auto", "");
    let table = data::noise(1, 5 * MIB);
    for (name, ours, theirs) in [
        ("equal", &table[..], &table[..]),
        ("prefix", &table, &table[..4 * MIB + 7]),
        ("other", b"ours", b"theirs"),
        ("longer", b"ab", b"abc"),
    ] {
        pair.master.write(name, ours);
        pair.replica.write(name, theirs);
    }
    pair.master.write("was-dir", "file");
    pair.replica.write("was-dir/inside", "inside");
    pair.master.write("was-file/inside", "file");
    pair.replica.write("was-file", "plain");
    pair.start();
    pair.converge();
    assert_eq!(pair.replica.kept(), [&b"abc"[..], b"inside", b"plain", b"theirs"]);
    assert_eq!(pair.replica.status()["kept_bytes"], 20);
    assert!(pair.replica.log("receiver.log").contains(" kept ") && pair.master.sent() < MIB + 100);
}

#[test]
fn a_name_used_again_does_not_overwrite() {
    let pair = Pair::running("auto", "");
    for name in ["deleted", "pruned"] {
        pair.master.write(name, name);
    }
    pair.converge();
    pair.master.pts(&["prune", "pruned", "--older-than", "0"]).expect(0, &["pruned 1 file"]);
    pair.master.frozen(|| {
        pair.master.remove("deleted");
        for name in ["deleted", "pruned"] {
            pair.master.write(name, "second");
        }
    });
    pair.converge();
    assert_eq!(pair.replica.kept(), [&b"deleted"[..], b"pruned"]);
}

#[test]
fn what_a_person_wrote_on_the_replica_is_kept() {
    let pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    for name in ["appended", "rewritten", "deleted", "untouched"] {
        pair.master.write(name, "first");
    }
    pair.converge();
    for name in ["appended", "rewritten", "deleted", "untouched"] {
        pair.replica.append(name, format!(" {name} by hand"));
    }
    pair.master.append("appended", " and more");
    pair.master.write("rewritten", "2nd");
    pair.master.remove("deleted");
    pair.master.wait();
    assert_eq!(pair.replica.read("deleted").unwrap(), b"first deleted by hand");
    pair.replica.remove("deleted");
    pair.converge();
    assert_eq!(
        pair.replica.kept(),
        [&b"first appended by hand"[..], b"first rewritten by hand", b"first untouched by hand"]
    );
}

#[test]
fn changes_made_while_the_master_was_down_are_found_and_destroy_nothing() {
    let mut pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    let contents = |name: &str| data::noise(name.len() as u64, 4 * MIB);
    let names = ["log", "grew", "log.1", "shrank", "deleted", "dir/file", "quietly-changed"];
    for name in &names {
        pair.master.write(name, contents(name));
    }
    pair.converge();
    pair.master.stop();
    let master = &pair.master;
    data::flip_quietly(&master.path("quietly-changed"), 2 * MIB);
    master.append("grew", "more");
    master.write("shrank", &contents("shrank")[..MIB]);
    master.remove("deleted");
    for (from, to) in [("log.1", "log.2"), ("log", "log.1"), ("dir", "renamed")] {
        master.rename(from, to);
    }
    master.write("log", "fresh");
    pair.master.start();
    pair.master.wait();
    assert!(pair.replica.read("deleted").unwrap() == contents("deleted"));
    pair.replica.remove("deleted");
    pair.converge();
    let mut expected = [contents("shrank"), contents("quietly-changed")];
    expected.sort();
    assert!(pair.replica.kept() == expected);
    assert!((1..=EDIT_BYTES).contains(&(pair.master.sent() - "more".len() - "fresh".len())));
}

#[test]
fn a_data_dir_that_is_swapped_for_an_empty_one_deletes_nothing() {
    let mut pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    pair.master.write("dir/file", "precious");
    pair.converge();
    for (running, away) in [(true, "first"), (false, "second")] {
        if !running {
            pair.master.stop();
        }
        let away = pair.master.scratch().join(away);
        fs::rename(&pair.master.data, &away).unwrap();
        pair.master.write(away.file_name().unwrap(), "in the new directory");
        if !running {
            pair.master.start();
        }
        eventually("the new directory is replicated", || pair.replica.path(away.file_name().unwrap()).exists());
        pair.master.wait();
    }
    assert_eq!(trees::files_under(&pair.replica.data).len(), 3);
}

#[test]
fn a_failover_and_a_failback_keep_the_unshipped_tail() {
    let mut pair = Pair::running("auto", "");
    let mut third = Node::new("north", "auto", Some(&pair.master));
    third.start();
    let Pair { master: east, replica: west } = &mut pair;
    east.set(&format!("SUBORDINATES={},{}", west.address(), third.address()));
    east.write("log", "shipped,");
    east.wait();
    east.pts(&["follow", "east"]).expect_one_line(2, &["this master itself"]);
    east.kill();
    east.append("log", "unshipped,");

    west.set(&format!("SUBORDINATES={},{}", east.address(), third.address()));
    west.append("log", "after failover,");
    third.pts(&["follow", "west"]).expect(0, &["follows west"]);
    east.start();
    let problems = || east.status()["subordinates"].to_string();
    eventually("both refuse the old master", || {
        problems().contains("is a master itself") && problems().contains("follows the master west")
    });
    east.pts(&["follow", "west"]).expect(0, &["stepped down"]);
    assert_eq!(east.status()["role"], "subordinate");
    west.wait();
    assert_eq!(east.read("log").unwrap(), b"shipped,after failover,");

    for node in [&*west, &third] {
        node.pts(&["follow", "east"]).expect(0, &[]);
    }
    east.set(&format!("SUBORDINATES={},{}", west.address(), third.address()));
    east.append("log", "after failback");
    east.wait();
    for node in [&*west, &third] {
        assert_eq!(node.read("log").unwrap(), b"shipped,after failover,after failback");
        assert_eq!(node.kept().len(), 0);
    }
    assert_eq!(east.kept(), [b"shipped,unshipped,"]);
}

#[test]
fn a_subordinate_follows_its_first_master() {
    let pair = Pair::running("auto", "");
    let mut rival = Node::new("rival", "auto", Some(&pair.master));
    rival.set(&format!("SUBORDINATES={}", pair.replica.address()));
    rival.write("file", "rival's");
    rival.start();
    rival.await_problem("run `pts follow rival`");
    pair.master.write("file", "first's");
    pair.converge();
    pair.replica.pts(&["follow", "rival"]).expect(0, &[]);
    rival.wait();
    pair.master.await_problem("follows the master rival");
    assert_eq!((pair.replica.read("file").unwrap(), pair.replica.kept()), (b"rival's".into(), vec![b"first's".into()]));
}

#[test]
#[ignore = "needs root"]
fn a_mount_that_is_covered_or_taken_away_deletes_nothing() {
    let disks = [(); 2].map(|()| crate::rig::host::Disk::new(16));
    let pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    let run = |script: String| {
        crate::rig::host::sh(&format!("cd '{}'; {script}", pair.master.data.display()));
    };
    run(format!("mkdir sub; mount --bind '{}' sub; echo precious > sub/file", disks[0].path().display()));
    pair.master.wait();
    let mut survived = Vec::new();
    for change in
        [format!("mount --bind '{}' sub", disks[1].path().display()), "umount -l sub".into(), "umount -l sub".into()]
    {
        run(change);
        survived.push(pair.master.try_wait().code == 0 && pair.replica.path("sub/file").exists());
    }
    assert_eq!(survived, [true; 3]);
}
