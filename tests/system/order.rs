//! Tests that faults which may pass hold the order, and that crashes and renames lose nothing and leave nothing behind.
//! Runs real daemons, and injects faults into them with strace.

use std::fs::{self, File};
use std::io::Write;

use crate::rig::host::{self, Disk, Trace};
use crate::rig::writer::Writer;
use crate::rig::{MIB, Pair, data, eventually, trees};

/// Demands that `load` holds up `commit` for this cause, until `mend` has run.
#[track_caller]
fn expect_hold(pair: &Pair, cause: &str, mend: impl FnOnce()) {
    pair.master.write("commit", "load is complete");
    eventually("the master names the file", || {
        assert!(pair.replica.read("commit").is_none(), "the commit overtook its load file");
        let errors = pair.master.status()["errors"].clone();
        errors[0]["path"] == "load" && errors[0]["cause"].as_str().unwrap().contains(cause)
    });
    pair.master.pts(&["wait", "commit", "--timeout", "1.5"]).expect(4, &[cause, "load"]);
    assert!(pair.replica.read("commit").is_none());
    mend();
    eventually("the commit arrives", || pair.replica.read("commit").is_some());
    assert!(pair.replica.read("load") == pair.master.read("load"));
    pair.converge();
    assert_eq!(pair.master.status()["errors"].to_string(), "[]");
}

#[test]
fn a_lease_on_the_replica_holds_the_order_but_not_a_heartbeat() {
    let pair = Pair::running("auto", "PRIORITY=beat");
    pair.cost_of(|| pair.master.write("load", "first half"));
    let lease = Writer::read_lease(&pair.replica.path("load"));
    pair.master.append("load", ", second half");
    expect_hold(&pair, "lease", || {
        assert_eq!(pair.master.peer("waiting_on"), "load");
        pair.master.write("beat", "alive");
        eventually("the heartbeat arrives", || pair.replica.read("beat").is_some());
        drop(lease);
    });
}

#[test]
fn a_lease_on_the_master_holds_the_order() {
    let pair = Pair::running("auto", "");
    let mut lease = None;
    pair.master.frozen(|| lease = Some(Writer::creating_under_lease(&pair.master.path("load"))));
    expect_hold(&pair, "lease", || drop(lease));
}

#[test]
#[ignore = "needs root"]
fn passing_errors_at_either_end_hold_the_order() {
    for (is_on_master, calls, error, cause) in [
        (false, "renameat,renameat2", "ETIMEDOUT", "timed out"),
        (true, "pread64", "EIO", "Input/output"),
        (true, "statx", "ESTALE", "Stale file handle"),
    ] {
        let pair = Pair::running("epoll", "");
        let node = if is_on_master { &pair.master } else { &pair.replica };
        let load = node.path("load");
        let inject = format!("inject={calls}:error={error}");
        // strace matches a name as it is given to the call, and a descriptor by its whole path.
        let options = ["-e", &format!("trace={calls}"), "-e", &inject, "-P", "load", "-P", load.to_str().unwrap()];
        let failing = Trace::attach(node.pid(), node.scratch(), &options);
        pair.master.put("load", "rows");
        expect_hold(&pair, cause, || drop(failing));
    }
}

#[test]
fn a_file_renamed_to_a_priority_name_and_deleted_stays_on_the_replica() {
    for is_replica_up in [true, false] {
        let mut pair = Pair::running("auto", "PRIORITY=beat*");
        pair.cost_of(|| pair.master.write("confirmed", "precious"));
        if is_replica_up {
            pair.master.frozen(|| {
                pair.master.rename("confirmed", "beat");
                pair.master.remove("beat");
            });
        } else {
            pair.replica.stop();
            pair.master.rename("confirmed", "beat");
            pair.master.pts(&["wait", "--timeout", "0.2"]).expect(4, &[]);
            pair.master.remove("beat");
            pair.replica.start();
        }
        pair.master.wait();
        assert_eq!(trees::files_under(&pair.replica.data), [pair.replica.path("beat")]);
        assert_eq!(pair.replica.read("beat").unwrap(), b"precious");
    }
}

#[test]
#[ignore = "needs root"]
fn what_was_published_just_before_a_crash_is_still_deleted() {
    let changes: [&dyn Fn(&Pair); 4] = [
        &|pair| {
            for number in 0..40 {
                pair.master.write(format!("top/new/{number}"), "small");
            }
        },
        &|pair| pair.master.append("top/dir/log", " and more"),
        &|pair| pair.master.rename("top/dir/log", "top/dir/log.1"),
        &|pair| pair.master.rename("top/dir", "top/renamed"),
    ];
    let listing = |pair: &Pair| host::sh(&format!("find '{}' -printf '%p %s\\n'", pair.replica.path("top").display()));
    for change in changes {
        let mut pair = Pair::running("auto", "PROPAGATE_DELETES=on");
        pair.cost_of(|| pair.master.write("top/dir/log", "one"));
        let before = listing(&pair);
        // No write to the ledger gets through, so the crash falls between the change and its record.
        let ledger = pair.replica.home.join("state/ledger.redb");
        let options = ["-e", "trace=pwrite64", "-e", "inject=pwrite64:signal=KILL", "-P", ledger.to_str().unwrap()];
        let _killing = Trace::attach(pair.replica.pid(), pair.replica.scratch(), &options);
        pair.master.frozen(|| change(&pair));
        eventually("the subordinate has died", || pair.master.peer("connected") == false);
        pair.replica.kill();
        assert_ne!(listing(&pair), before);
        fs::remove_dir_all(pair.master.path("top")).unwrap();
        pair.replica.start();
        eventually("all of it is deleted", || !pair.replica.path("top").exists());
        assert_eq!(pair.replica.kept().len(), 0);
    }
}

#[test]
#[ignore = "needs root"]
fn the_part_of_an_append_that_filled_the_disk_is_still_deleted() {
    let disk = Disk::new(32);
    let mut pair = Pair::new("auto", "PROPAGATE_DELETES=on");
    pair.replica.move_data_to(&disk.path());
    pair.start();
    pair.cost_of(|| pair.master.write("log", "start"));
    // There is room to stage the append, and to add half of it to the file.
    disk.fill_but(12);
    pair.master.frozen(|| pair.master.append("log", data::noise(1, 8 * MIB)));
    pair.master.await_problem("No space left");
    assert!(pair.replica.read("log").unwrap().len() > MIB);
    pair.master.remove("log");
    eventually("it is deleted", || pair.replica.read("log").is_none());
}

#[test]
fn appends_are_never_taken_for_rewrites() {
    let pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.write("log", "start"));
    let mut log = File::options().append(true).open(pair.master.path("log")).unwrap();
    let cost = pair.cost_of(|| {
        for turn in 0..60_000 {
            log.write_all(&[b'x'; 100]).unwrap();
            if turn % 500 == 0 {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        }
    });
    assert_eq!(pair.master.log("sender.log").matches(" sent ").count(), 1);
    assert_eq!(cost, 6_000_000);
}

#[test]
#[ignore = "needs root"]
fn a_delete_or_a_rename_that_is_refused_is_shown_and_tried_again() {
    let mut pair = Pair::new("auto", "PROPAGATE_DELETES=on");
    for name in ["dir/deleted", "dir/renamed", "dir/inner/file"] {
        pair.master.write(name, name);
    }
    pair.master.become_ordinary_user();
    pair.replica.become_ordinary_user();
    pair.start();
    pair.converge();
    pair.replica.shell("chown root home/data/dir").expect(0, &[]);
    pair.master.remove("dir/deleted");
    pair.master.rename("dir/renamed", "renamed");
    pair.master.rename("dir/inner", "inner");
    pair.master.try_wait().expect(3, &["dir/deleted", "dir/renamed", "Permission denied"]);
    for node in [&pair.master, &pair.replica] {
        node.pts(&["doctor"]).expect(1, &["cannot remove dir/deleted"]);
    }
    pair.replica.shell("chown 65534 home/data/dir").expect(0, &[]);
    eventually("they go unasked", || fs::read_dir(pair.replica.path("dir")).unwrap().count() == 0);
    pair.converge_by_waiting();
    assert_eq!(pair.replica.kept().len(), 0);
    for node in [&pair.master, &pair.replica] {
        assert_eq!(node.status()["errors"].to_string(), "[]");
    }
}
