//! Tests the stages of a sink that run on several threads: decoding, patching, and staging small files. Runs real daemons.

use std::fs;

use crate::rig::host::{self, Trace};
use crate::rig::{EDIT_BYTES, MIB, Pair, data, eventually, on_both_backends, trees};

on_both_backends!(one_stream_gets_a_decoder_for_each_core_once_frames_are_large);

fn one_stream_gets_a_decoder_for_each_core_once_frames_are_large(backend: &str) {
    let pair = Pair::running(backend, "COMPRESSION_LEVEL=1,SENDER_THREADS=1");
    pair.cost_of(|| pair.master.put("log", data::lineitem(20_000)));
    assert!(pair.replica.threads("pts-decode-").is_empty());
    pair.cost_of(|| pair.master.put("lineitem", data::lineitem(24 * MIB)));
    assert_eq!(pair.replica.threads("pts-recv-").len(), 1);
    assert_eq!(pair.replica.threads("pts-decode-").len(), pts::io::cores::usable());
}

#[test]
fn scattered_changes_to_a_large_file_cost_only_their_blocks() {
    let pair = Pair::running("auto", "");
    let mut bytes = data::noise(1, 70 * MIB + 123);
    pair.cost_of(|| pair.master.put("table", &bytes));
    for chunk in [0, 31, 32, 50] {
        bytes[chunk * MIB + 7] ^= 1;
    }
    let cost = pair.cost_of(|| pair.master.put("table", &bytes));
    assert!((4..=4 * EDIT_BYTES).contains(&cost), "{cost}");
    assert!(pair.replica.read("table").unwrap() == bytes);
}

fn write_small_files(pair: &Pair, count: usize) {
    pair.master.frozen(|| {
        for number in 0..count {
            pair.master.write(format!("{}/{number}", number / 100), data::noise(number as u64, 1 + number % 3000));
        }
    });
}

#[test]
fn a_kill_among_many_small_files_leaves_nothing_staged() {
    let mut pair = Pair::running("auto", "BANDWIDTH_LIMIT=100kB/s");
    let staging = pair.replica.path(".nzptstmp");
    write_small_files(&pair, 1500);
    eventually("a tray has files", || {
        !host::sh(&format!("find '{}' -mindepth 2 || true", staging.display())).is_empty()
    });
    pair.replica.kill();
    pair.master.set("BANDWIDTH_LIMIT=");
    pair.replica.start();
    pair.converge();
    trees::assert_same(&pair.master.data, &pair.replica.data);
    eventually("nothing is staged", || fs::read_dir(&staging).unwrap().count() == 0);
}

/// The text between a line's first angle brackets, which is the path of its first descriptor.
fn first_path(line: &str) -> Option<&str> {
    Some(line.split_once('<')?.1.split_once('>')?.0)
}

#[test]
#[ignore = "needs root"]
fn each_of_many_small_files_is_synced_between_its_last_change_and_its_rename() {
    let pair = Pair::running("auto", "");
    pair.master.wait();
    let calls = ["-e", "trace=utimensat,fsync,syncfs,renameat,renameat2"];
    let trace = Trace::attach(pair.replica.pid(), pair.replica.scratch(), &calls);
    pair.cost_of(|| write_small_files(&pair, 1500));
    let trace = trace.finish();

    let mut unsynced = std::collections::HashSet::new();
    let mut renamed_count = 0;
    for line in trace.lines() {
        let Some(path) = first_path(line) else { continue };
        if line.contains("utimensat(") {
            unsynced.insert(path.to_owned());
        } else if line.contains("syncfs(") {
            unsynced.clear();
        } else if line.contains("fsync(") {
            unsynced.remove(path);
        } else if line.contains("renameat") && path.contains(".nzptstmp") {
            let name = line.split('"').nth(1).unwrap();
            assert!(!unsynced.contains(&format!("{path}/{name}")), "{line}");
            renamed_count += 1;
        }
    }
    assert_eq!(renamed_count, 1500);
}
