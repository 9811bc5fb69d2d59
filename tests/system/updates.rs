//! Tests that an update costs about as much as its change, and that a copy with nothing to do reads nothing.
//! Runs the real programs.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use crate::rig::writer::Writer;
use crate::rig::{MIB, Node, Pair, data, eventually, on_both_backends, trees};

on_both_backends!(a_copy_sends_little_more_than_the_edits);

/// Loopback may count as a link on which fine hashes do not pay.
const SLOW: &str = "BANDWIDTH_LIMIT=100MB/s";

/// Runs a copy that must succeed, and returns its figures.
#[track_caller]
fn copy(node: &Node, from: &str, to: &str) -> Value {
    serde_json::from_str(&node.pts(&["copy", "--json", "--param", SLOW, from, to]).expect(0, &[]).stdout).unwrap()
}

fn push(node: &Node, source: &Path) -> Value {
    let figures = copy(node, &format!("{}/", source.display()), &node.url("copy"));
    trees::assert_same(source, &node.path("copy"));
    figures
}

fn bytes(figure: &Value) -> usize {
    figure.as_u64().unwrap() as usize
}

/// Inserts a few bytes at `count` places.
fn with_insertions(old: &[u8], count: usize) -> Vec<u8> {
    old.chunks(old.len().div_ceil(count)).flat_map(|stretch| [b"a new row\n", stretch]).collect::<Vec<_>>().concat()
}

fn source_in(node: &Node) -> std::path::PathBuf {
    let source = node.scratch().join("source");
    fs::create_dir(&source).unwrap();
    source
}

fn a_copy_sends_little_more_than_the_edits(backend: &str) {
    let node = Node::serving(backend);
    let source = source_in(&node);
    let mut contents = data::noise(1, 12 * MIB + 5);
    let mut small = data::noise(2, 60_000);
    type Edit = fn(&[u8]) -> Vec<u8>;
    let edits: [Edit; 5] = [
        <[u8]>::to_vec,
        |old| with_insertions(old, 7),
        |old| old[old.len() / 3..].to_vec(),
        |old| [&old[old.len() / 2..], &old[..old.len() / 2]].concat(),
        |old| old.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index % 1_000_003 == 77)).collect(),
    ];
    for (number, edit) in edits.into_iter().enumerate() {
        contents = edit(&contents);
        small = edit(&small);
        fs::write(source.join("large"), &contents).unwrap();
        fs::write(source.join("small"), &small).unwrap();
        let sent = bytes(&push(&node, &source)["wire_bytes"]);
        assert!(number == 0 || sent < 60_000, "edit {number} cost {sent}");
    }
}

#[test]
fn the_daemon_follows_shifted_bytes_with_any_threads() {
    for params in ["COMPRESSION_LEVEL=0,SENDER_THREADS=1", "PRIORITY=export", ""] {
        let pair = Pair::running("auto", &format!("{SLOW},{params}"));
        let old = data::noise(1, 9 * MIB);
        pair.cost_of(|| pair.master.put("export", &old));
        let cost = pair.cost_of(|| pair.master.put("export", with_insertions(&old, 5)));
        assert!(cost < 10_000, "{cost} with {params}");
    }
}

#[test]
fn a_new_file_takes_its_bytes_from_a_twin() {
    let node = Node::serving("auto");
    let source = source_in(&node);
    let dump = data::noise(1, 5 * MIB);
    fs::write(source.join("dump-0931"), &dump).unwrap();
    fs::write(source.join("video"), data::noise(2, 3 * MIB)).unwrap();
    push(&node, &source);
    let_the_clock_tick();

    fs::write(source.join("dump-1001"), with_insertions(&dump, 20)).unwrap();
    fs::create_dir(source.join("old")).unwrap();
    fs::rename(source.join("video"), source.join("old/film")).unwrap();
    let sent = copy(&node, &format!("{}/", source.display()), &node.url("copy"));
    assert!(bytes(&sent["wire_bytes"]) < 50_000, "{sent}");
    node.remove("copy/video");
    trees::assert_same(&source, &node.path("copy"));
}

#[test]
fn a_file_that_is_being_written_is_no_twin() {
    let node = Node::serving("auto");
    let table = data::noise(1, 2 * MIB);
    node.write("table", &table);
    let _writer = Writer::mapping(&node.path("table"));
    let backup = node.scratch().join("table.bak");
    fs::write(&backup, &table).unwrap();
    let_the_clock_tick();
    assert_eq!(copy(&node, backup.to_str().unwrap(), &node.url(""))["raw_bytes"], table.len());
}

#[test]
fn appends_to_many_logs_are_gathered_and_all_arrive() {
    let mut pair = Pair::running("auto", "");
    let append_to_all =
        |pair: &Pair| (0..200).for_each(|number| pair.master.append(&format!("{number}.log"), "a line\n"));
    pair.cost_of(|| append_to_all(&pair));
    pair.replica.stop();
    let appends = |pair: &Pair| pair.replica.log("receiver.log").matches(" appended ").count();
    let appends_before = appends(&pair);
    for round in 1..=5 {
        append_to_all(&pair);
        eventually("the master has seen them", || pair.master.peer("bytes_behind") == round * 200 * 7);
    }
    pair.replica.start();
    pair.cost_of(|| ());
    assert!(appends(&pair) - appends_before <= 201);
}

#[test]
fn a_log_that_is_rotated_by_a_copy_is_not_sent_again() {
    let pair = Pair::running("auto", "");
    let log = data::noise(1, 4 * MIB);
    pair.cost_of(|| pair.master.put("log", &log));
    let_the_clock_tick();
    let rotate = || {
        pair.master.write("log.1", &log);
        pair.master.write("log", "");
    };
    assert!(pair.cost_of(|| pair.master.frozen(rotate)) < 10_000);
}

/// Writes a file in steps that the master sees one by one, with changes to another file between them.
fn write_in_steps(pair: &Pair, name: &str, bytes: &[u8]) {
    let mut file = fs::File::create(pair.master.path(name)).unwrap();
    for step in bytes.chunks(MIB) {
        pair.master.append("other", "x");
        let behind = pair.master.peer("bytes_behind").as_u64().unwrap();
        std::io::Write::write_all(&mut file, step).unwrap();
        eventually("the master has seen the step", || {
            pair.master.peer("bytes_behind").as_u64().unwrap() >= behind + step.len() as u64
        });
    }
}

#[test]
fn a_file_that_the_master_saw_being_copied_is_compared_with_its_original() {
    let log = data::noise(1, 6 * MIB);
    for name in ["log.1", "log"] {
        let mut pair = Pair::running("auto", SLOW);
        pair.cost_of(|| pair.master.put("log", &log));
        pair.replica.stop();
        write_in_steps(&pair, name, &with_insertions(&log, 3));
        let sent_before = pair.master.sent();
        pair.replica.start();
        pair.converge();
        assert!(pair.master.sent() - sent_before < 100_000, "{name} was sent again");
    }
}

#[test]
fn appends_to_more_logs_than_may_be_open_are_under_way_at_once() {
    let mut pair = Pair::new("auto", "");
    for node in [&mut pair.master, &mut pair.replica] {
        node.launcher = ["prlimit", "--nofile=1024"].map(String::from).into();
    }
    pair.start();
    let append_to_all = || (0..1200).for_each(|number| pair.master.append(&format!("{number}.log"), "a line\n"));
    pair.cost_of(append_to_all);
    let sent_before = pair.master.sent();
    pair.replica.frozen(|| {
        append_to_all();
        eventually("all are sent unacknowledged", || pair.master.sent() - sent_before >= 1200 * 7);
    });
    pair.cost_of(|| ());
    assert!(!pair.replica.stderr().contains("Too many open files"));
}

#[test]
fn a_pull_compares_only_with_names_that_differ_in_their_digits() {
    let node = Node::serving("auto");
    let dump = data::noise(1, 2 * MIB);
    node.write("dump-2", &dump);
    for (twin, is_used) in [("dump-1", true), ("dump-secret", false)] {
        let landing = node.scratch().join(twin);
        fs::create_dir(&landing).unwrap();
        fs::write(landing.join(twin), &dump).unwrap();
        let_the_clock_tick();
        let figures = copy(&node, &node.url("dump-2"), landing.to_str().unwrap());
        assert_eq!(bytes(&figures["raw_bytes"]) < MIB, is_used);
        assert!(fs::read(landing.join("dump-2")).unwrap() == dump);
    }
}

/// What the daemon has read from files and sockets, by any call but the ring's.
fn read_bytes(node: &Node) -> usize {
    let counts = fs::read_to_string(format!("/proc/{}/io", node.pid())).unwrap();
    counts.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn let_the_clock_tick() {
    std::thread::sleep(Duration::from_millis(50));
}

#[test]
fn a_copy_with_nothing_to_do_reads_nothing_and_still_finds_a_hidden_edit() {
    for (count, size) in [(2, 4 * MIB), (80, 100_000)] {
        let node = Node::serving("auto");
        let source = source_in(&node);
        for number in 0..count {
            fs::write(source.join(number.to_string()), data::noise(number, size)).unwrap();
        }
        // The second copy remembers the files that were too young in the first.
        for _ in 0..2 {
            let_the_clock_tick();
            push(&node, &source);
        }
        let_the_clock_tick();
        let read_before = read_bytes(&node);
        assert_eq!(push(&node, &source)["files_unchanged"], count);
        assert!(read_bytes(&node) - read_before < MIB);

        data::flip_quietly(&source.join("0"), 999);
        data::flip_quietly(&node.path("copy/1"), 999);
        assert_eq!(push(&node, &source)["files_sent"], 2);

        for cached in trees::files_under(&node.home.join("state/copies")) {
            fs::write(cached, data::noise(1, 1001)).unwrap();
        }
        assert_eq!(push(&node, &source)["files_unchanged"], count);
    }
}

#[test]
fn a_file_that_is_mapped_at_either_end_is_never_remembered() {
    let node = Node::serving("auto");
    let source = source_in(&node);
    fs::write(source.join("table"), data::noise(1, 3 * MIB)).unwrap();
    push(&node, &source);
    for mapped in [source.join("table"), node.path("copy/table")] {
        let mut writer = Writer::mapping(&mapped);
        for _ in 0..2 {
            let_the_clock_tick();
            push(&node, &source);
        }
        writer.flip(MIB);
        assert_eq!(push(&node, &source)["files_sent"], 1);
    }
}
