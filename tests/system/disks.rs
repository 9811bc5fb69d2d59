//! Tests power cuts, full disks and failing syncs, on real file systems on loop devices.

use std::fs;

use crate::rig::host::{self, Disk, Trace};
use crate::rig::{MIB, Pair, data, eventually, on_both_backends, trees};

on_both_backends!(
    needs root:
    all_that_wait_covered_survives_a_power_cut,
    a_full_disk_halts_in_order_until_it_is_mended,
    a_failing_sync_is_never_acknowledged
);

fn all_that_wait_covered_survives_a_power_cut(backend: &str) {
    let disk = Disk::new(256);
    let mut pair = Pair::new(backend, "SENDER_THREADS=2,PROPAGATE_DELETES=on");
    pair.replica.move_data_to(&disk.path());
    pair.start();
    let changes: [&dyn Fn(&Pair); 6] = [
        &|pair| pair.master.put("large", data::noise(1, 20 * MIB + 1)),
        &|pair| {
            for number in 0..300 {
                pair.master.write(format!("small/{}/{number}", number % 9), data::noise(number, 3000))
            }
        },
        &|pair| pair.master.append("large", "a tail"),
        &|pair| data::flip_quietly(&pair.master.path("large"), 5 * MIB),
        &|pair| {
            for (from, to) in [("small", "renamed"), ("large", "renamed/large")] {
                pair.master.rename(from, to);
            }
        },
        &|pair| pair.master.remove("renamed/0/0"),
    ];
    for change in changes {
        change(&pair);
        pair.master.wait();
        disk.cut_power();
        pair.replica.kill();
        disk.unmount();
        disk.mount();
        trees::assert_same(&pair.master.data, &pair.replica.data);
        pair.replica.start();
    }
    pair.cost_of(|| ());
}

/// A journal can hide a missing directory sync, so the calls themselves are checked.
#[test]
#[ignore = "needs root"]
fn data_is_synced_before_its_rename_and_the_name_before_the_ledger() {
    let pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.write("dir/first", "x"));
    let trace = Trace::attach(
        pair.replica.pid(),
        pair.replica.scratch(),
        &["-e", "trace=fsync,fdatasync,syncfs,renameat,renameat2"],
    );
    pair.cost_of(|| pair.master.put("dir/file", data::noise(1, 3 * MIB)));
    let trace = trace.finish();
    let mut calls = trace.lines();
    for (call, argument) in [
        ("fsync(", ".nzptstmp/partial"),
        ("renameat", "\"file\""),
        ("fsync(", "data/dir>"),
        ("fdatasync(", "ledger.redb"),
    ] {
        assert!(
            calls.any(|line| line.contains(call) && line.contains(argument)),
            "no {call}{argument} in its place in {trace}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_power_cut_on_the_master_does_not_take_back_what_was_shipped() {
    let disk = Disk::new(64);
    let mut pair = Pair::new("auto", "");
    // The index is on the same disk, so that it may be cut back together with the file.
    host::sh(&format!(
        "cd '{}'; mkdir data state; rmdir '{home}/state'; ln -s \"$PWD/state\" '{home}'",
        disk.path().display(),
        home = pair.master.home.display()
    ));
    pair.master.move_data_to(&disk.path().join("data"));
    pair.master.write("log", "synced,");
    pair.start();
    pair.converge();
    host::sh(&format!("sync -f '{}'", disk.path().display()));
    pair.master.append("log", "shipped but unsynced");
    eventually("it is shipped", || pair.replica.read("log") == pair.master.read("log"));
    disk.cut_power();
    pair.master.kill();
    disk.unmount();
    disk.mount();
    assert_eq!(pair.master.read("log").unwrap(), b"synced,");
    pair.master.start();
    pair.master.append("log", "another history, and a longer one");
    pair.converge();
    assert_eq!(pair.replica.kept(), [b"synced,shipped but unsynced"]);
}

fn a_full_disk_halts_in_order_until_it_is_mended(backend: &str) {
    let disk = Disk::new(64);
    let mut pair = Pair::new(backend, "SENDER_THREADS=2");
    pair.replica.move_data_to(&disk.path());
    pair.start();
    pair.master.wait();
    let changes: [&dyn Fn(&Pair); 2] = [&|pair| pair.master.put("first", data::noise(1, 12 * MIB)), &|pair| {
        pair.master.append("first", data::noise(2, 12 * MIB))
    }];
    for (round, change) in changes.iter().enumerate() {
        let ballast = disk.fill_but(6);
        change(&pair);
        pair.master.write(format!("after-{round}"), "small enough to fit");
        pair.master.await_problem("No space left on device");
        assert_eq!(pair.master.status()["errors"][0]["path"], "first");
        assert!(pair.replica.read(&format!("after-{round}")).is_none());
        fs::remove_file(ballast).unwrap();
        pair.cost_of(|| ());
        assert_eq!(pair.master.status()["errors"].to_string(), "[]");
    }
}

fn a_failing_sync_is_never_acknowledged(backend: &str) {
    let pair = Pair::running(backend, "");
    let changes: [&dyn Fn(); 2] =
        [&|| pair.master.put("file", data::noise(1, 3 * MIB)), &|| pair.master.append("file", "a tail")];
    for change in changes {
        let failing = Trace::attach(
            pair.replica.pid(),
            pair.replica.scratch(),
            &["-e", "trace=fsync,syncfs", "-e", "inject=fsync,syncfs:error=EIO"],
        );
        change();
        pair.master.await_problem("cannot sync file: Input/output error");
        pair.master.pts(&["wait", "--timeout", "0.5"]).expect(4, &["Input/output error"]);
        drop(failing);
        pair.cost_of(|| ());
    }
}
