//! Tests destinations with mounts inside the tree, and file systems that lack or refuse things. Mounts real ones.

use std::collections::BTreeMap;
use std::fs;

use seccompiler::SeccompRule;

use crate::rig::host::{self, Disk, Trace};
use crate::rig::mounts::Mounted;
use crate::rig::{MIB, Node, Pair, data, eventually, trees};

fn own_names_under(top: &std::path::Path) -> String {
    host::sh(&format!("find '{}' -name '.nzpts*' ! -name .nzptstmp", top.display()))
}

#[test]
#[ignore = "needs root"]
fn a_copy_crosses_mounts_without_using_the_space_of_the_top() {
    let node = Node::serving("auto");
    node.write("large/deep/file", data::noise(1, 12 * MIB));
    for name in ["bound/file", "file"] {
        node.write(name, name);
    }
    std::os::unix::fs::symlink("deep", node.path("large/link")).unwrap();
    let copy = node.scratch().join("copy");
    let _top = Mounted::tmpfs("size=2M", &copy);
    let _large = Mounted::tmpfs("size=40M", &copy.join("large"));
    let _bound = Mounted::new(&format!("mount --bind '{}'", copy.join("bound").display()), &copy.join("bound"));
    for _ in 0..2 {
        node.pts(&["copy", &node.url(""), copy.to_str().unwrap()]).expect(0, &[]);
        trees::assert_same(&node.data, &copy);
        assert_eq!(own_names_under(&copy), "");
        data::flip_quietly(&node.path("large/deep/file"), MIB);
    }
}

#[test]
#[ignore = "needs root"]
fn replication_and_prune_cross_mounts() {
    let mut pair = Pair::new("auto", "PROPAGATE_DELETES=on");
    let _on_replica = Mounted::tmpfs("size=40M", &pair.replica.path("loads"));
    let _on_master = Mounted::tmpfs("size=8M", &pair.master.path("logs"));
    pair.start();
    let master = &pair.master;
    pair.cost_of(|| {
        master.write("loads/day/large", data::noise(1, 5 * MIB));
        for name in ["loads/small", "outside", "logs/old"] {
            master.write(name, name);
        }
    });
    assert_eq!(pair.cost_of(|| master.append("loads/small", "more")), 4);
    assert_eq!(pair.cost_of(|| master.rename("outside", "loads/inside")), 0);
    assert_eq!(pair.cost_of(|| master.rename("loads/day", "archived")), 0);
    pair.cost_of(|| master.remove("archived/large"));
    pair.replica.write("loads/in-the-way", "a person's");
    master.write("loads/in-the-way", "the master's");
    pair.converge();
    assert_eq!(pair.replica.kept(), [b"a person's"]);
    master.pts(&["prune", "logs", "--older-than", "0"]).expect(0, &["pruned 1 file"]);
    assert_eq!(own_names_under(&master.data), "");
}

#[test]
fn a_file_that_a_crash_left_half_pruned_is_put_back() {
    let mut pair = Pair::new("auto", "");
    pair.master.write("dir/.nzptsown-prune-log", "perhaps written to");
    pair.start();
    eventually("it arrives", || pair.replica.read("dir/log").is_some());
    assert_eq!(pair.master.read("dir/log").unwrap(), b"perhaps written to");
}

#[test]
#[ignore = "needs root"]
fn files_arrive_where_owners_and_modes_are_refused() {
    for (refusal, notice) in
        [("--chown-deny --chgrp-deny", "its owner cannot be set"), ("--chmod-deny", "its mode cannot")]
    {
        let mut pair = Pair::new("auto", "");
        let beneath = pair.replica.scratch().join("beneath");
        let _mounted = Mounted::bindfs(refusal, &beneath, &pair.replica.data);
        pair.master.write("dir/file", data::noise(1, 2 * MIB));
        pair.master.shell("cd home/data; ln -s dir link; chown -hR 1234:77 *; chmod 640 dir/file").expect(0, &[]);
        pair.start();
        pair.master.wait();
        assert!(pair.replica.read("link/file") == pair.master.read("dir/file"));
        assert_eq!(host::sh(&format!("stat -c %a '{}/dir/file'", beneath.display())), "600\n");
        assert_eq!(pair.master.stderr().matches(notice).count(), 1);
    }
}

#[test]
#[ignore = "needs root"]
fn a_repair_that_does_not_help_is_not_called_one() {
    let mut pair = Pair::new("auto", "");
    let _mounted = Mounted::bindfs("--chmod-ignore", &pair.replica.scratch().join("beneath"), &pair.replica.data);
    pair.start();
    pair.cost_of(|| pair.master.put("file", "x"));
    pair.master.shell("chmod 755 home/data/file").expect(0, &[]);
    let outcome = pair.master.pts(&["verify", "--repair"]).expect(3, &["the permissions differ, even after a repair"]);
    assert!(!outcome.stdout.contains("repaired"));
}

#[test]
#[ignore = "needs root"]
fn a_directory_that_cannot_be_synced_stops_nothing() {
    let pair = Pair::running("auto", "");
    let options = ["-e", "trace=fsync", "-e", "inject=fsync:error=EINVAL", "-P", pair.replica.data.to_str().unwrap()];
    let refusing = Trace::attach(pair.replica.pid(), pair.replica.scratch(), &options);
    pair.master.write("file", "x");
    pair.master.pts(&["wait", "--timeout", "20"]).expect(0, &[]);
    pair.master.pts(&["prune", "--older-than", "0"]).expect(0, &["pruned 1"]);
    assert!(refusing.finish().contains("INJECTED"));
}

#[test]
#[ignore = "needs root"]
fn on_fuse_every_file_of_a_large_batch_is_synced() {
    let mut pair = Pair::new("auto", "");
    let _mounted = Mounted::bindfs("", &pair.replica.scratch().join("beneath"), &pair.replica.data);
    pair.start();
    pair.master.wait();
    let trace = Trace::attach(pair.replica.pid(), pair.replica.scratch(), &["-e", "trace=fsync,syncfs"]);
    pair.master.frozen(|| {
        for number in 0..100 {
            pair.master.write(format!("{number}/file"), "x");
        }
    });
    pair.master.wait();
    let trace = trace.finish();
    assert!(trace.matches(".nzptstmp/temporary").count() >= 100 && !trace.contains("syncfs("), "{trace}");
    assert!((0..100).all(|number| trace.contains(&format!("data/{number}>"))), "{trace}");
}

#[test]
fn a_read_only_directory_takes_a_second_copy() {
    let mut node = Node::new("west", "auto", None);
    node.write("dir/file", "first");
    node.shell("mkdir home/out").expect(0, &[]);
    node.become_ordinary_user();
    node.start();
    let copy = format!("{} pts copy {} home/out/copy", node.launcher.join(" "), node.url("dir/"));
    for change in ["true", "echo second >file; echo new >other; chmod 200 ../../out/copy/file"] {
        node.shell(&format!("cd home/data/dir; chmod 755 .; {change}; chmod 555 .")).expect(0, &[]);
        node.hand_over();
        node.shell(&copy).expect(0, &[]);
        trees::assert_same(&node.path("dir"), &node.home.join("out/copy"));
        node.shell("stat -c %a home/out/copy").expect(0, &["555"]);
        assert_eq!(own_names_under(&node.home.join("out")), "");
    }
}

#[test]
#[ignore = "needs root"]
fn lost_and_found_is_no_failure() {
    let disks = [(); 2].map(|()| Disk::new(16));
    let mut pair = Pair::new("auto", "");
    for (node, disk) in [&mut pair.master, &mut pair.replica].into_iter().zip(&disks) {
        node.move_data_to(&disk.path());
        node.write("file", "x");
        host::sh(&format!("cd '{}'; chown 65534:65534 . file; mkdir -m 700 lost+found", disk.path().display()));
        node.become_ordinary_user();
    }
    pair.start();
    for command in [&["wait"][..], &["verify"], &["prune", "--older-than", "0"]] {
        let outcome = pair.master.pts(command).expect(0, &[]);
        assert!(!outcome.stdout.contains("lost+found"));
    }
}

#[test]
#[ignore = "needs root"]
fn prune_says_so_where_leases_are_always_refused() {
    let mut pair = Pair::new("auto", "");
    let _mounted = Mounted::bindfs("", &pair.master.scratch().join("server"), &pair.master.data);
    pair.master.write("old", "x");
    // This is how NFSv4 answers without a delegation.
    let argument = seccompiler::SeccompCmpArgLen::Dword;
    let is_lease =
        seccompiler::SeccompCondition::new(1, argument, seccompiler::SeccompCmpOp::Eq, libc::F_SETLEASE as u64);
    let calls = BTreeMap::from([(libc::SYS_fcntl, vec![SeccompRule::new(vec![is_lease.unwrap()]).unwrap()])]);
    host::with_calls_failing(calls, libc::EAGAIN, || pair.start());
    pair.master.pts(&["prune", "--older-than", "0"]).expect(3, &["cannot tell whether it is open", "--trust-age"]);
    pair.master.pts(&["prune", "--older-than", "0", "--trust-age"]).expect(0, &["pruned 1 file"]);
}

#[test]
#[ignore = "needs root"]
fn a_copy_reports_two_names_that_the_destination_takes_for_one() {
    let node = Node::serving("auto");
    let names = ["Load.csv", "load.csv", "Dir/file", "dir/file", "Émile", "émile"];
    for name in &names {
        node.write(name, name);
    }
    let copy = node.scratch().join("copy");
    let _mounted = Mounted::exfat(&copy);
    for _ in 0..2 {
        let outcome = node.pts(&["copy", &node.url(""), copy.to_str().unwrap()]).expect(3, &["cannot tell it from"]);
        let arrived = trees::files_under(&copy);
        assert_eq!(arrived.len(), 3, "{outcome:?}");
        for file in arrived {
            assert_eq!(fs::read_to_string(&file).unwrap(), file.strip_prefix(&copy).unwrap().to_str().unwrap());
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_replica_that_ignores_case_vouches_for_one_name_only() {
    let mut pair = Pair::new("auto", "");
    let _mounted = Mounted::exfat(&pair.replica.data);
    pair.start();
    let master = &pair.master;
    master.put("Load.csv", "same");
    master.wait();
    master.put("load.csv", "same");
    for _ in 0..2 {
        master.try_wait().expect(3, &["load.csv", "cannot tell it from Load.csv"]);
    }
    master.pts(&["prune", "load.csv", "--older-than", "0"]).expect(3, &["not pruned"]);

    master.remove("Load.csv");
    master.wait();
    assert_eq!(pair.replica.kept(), [b"same"]);
    master.rename("load.csv", "LOAD.csv");
    master.wait();
    assert_eq!(host::sh(&format!("ls '{}'", pair.replica.data.display())), "LOAD.csv\n");
    assert_eq!(pair.replica.kept().len(), 1);
}

#[test]
#[ignore = "needs root"]
fn a_directory_that_may_be_written_but_not_listed_takes_files() {
    let mut node = Node::new("west", "auto", None);
    for name in ["file", "dir/inner"] {
        node.write(name, name);
    }
    node.become_ordinary_user();
    node.start();
    node.shell("mkdir -m 733 drop").expect(0, &[]);
    for (source, destination) in [("file", "drop/"), ("file", "drop/file"), ("dir", "drop/"), ("dir/", "drop/new")] {
        node.shell(&format!("{} pts copy {} {destination}", node.launcher.join(" "), node.url(source))).expect(0, &[]);
    }
    assert_eq!(
        node.shell("find drop | sort | xargs").stdout,
        "drop drop/dir drop/dir/inner drop/file drop/new drop/new/inner\n"
    );
}
