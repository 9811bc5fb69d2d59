//! Tests that what arrives is one version of a file, however it was written, and that `pts wait` has seen all of it.
//! Runs the real programs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::mounts::Mounted;
use crate::rig::proxy::Proxy;
use crate::rig::writer::Writer;
use crate::rig::{MIB, Node, Outcome, Pair, data, eventually, host};

const SIZE: usize = 24 * MIB;

/// Copies `source` slowly, and runs `change` once its start has arrived. Returns what arrived.
fn copy_while(source: &Path, change: impl FnOnce()) -> Vec<u8> {
    let node = Node::serving("auto");
    let arguments = ["copy", "--param", "BANDWIDTH_LIMIT=20MB/s", source.to_str().unwrap(), &node.url("copy")];
    let copy = node.command("pts", &arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("it is under way", || node.status()["received_raw_bytes"].as_u64() > Some(2 * MIB as u64));
    kill_process(Pid::from_child(&copy), Signal::STOP).unwrap();
    change();
    kill_process(Pid::from_child(&copy), Signal::CONT).unwrap();
    Outcome::from(copy.wait_with_output().unwrap()).expect(0, &[]);
    node.read("copy").unwrap()
}

fn write_at(path: &Path, offset: usize, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

#[test]
fn a_copy_of_a_file_that_changes_is_one_version() {
    let changes: [&dyn Fn(&Path); 3] = [
        &|path| {
            for offset in [MIB, 22 * MIB, SIZE] {
                write_at(path, offset, &[7; 8192]);
            }
        },
        // No byte that was read has changed, and yet the first 24 MiB are no version of the file.
        &|path| {
            for offset in [22 * MIB, SIZE] {
                write_at(path, offset, &[7; 8192]);
            }
        },
        &|path| {
            let mut export = fs::read(path).unwrap();
            for offset in [MIB, 22 * MIB] {
                export[offset] ^= 1;
            }
            fs::write(path, [&export[..], b"one more row"].concat()).unwrap();
        },
    ];
    for (number, change) in changes.iter().enumerate() {
        let source = tempfile::NamedTempFile::new_in("/var/tmp").unwrap();
        let old = data::noise(1, SIZE);
        fs::write(&source, &old).unwrap();
        let arrived = copy_while(source.path(), || change(source.path()));
        assert!(arrived == old || arrived == fs::read(&source).unwrap(), "change {number}");
    }
}

#[test]
fn a_copy_of_a_mapped_file_is_one_version() {
    for dir in ["/var/tmp", "/dev/shm"] {
        let source = tempfile::NamedTempFile::new_in(dir).unwrap();
        let old = data::noise(1, SIZE);
        fs::write(&source, &old).unwrap();
        let mut writer = Writer::mapping(source.path());
        let arrived = copy_while(source.path(), || {
            for offset in [MIB, 22 * MIB] {
                writer.flip(offset);
            }
        });
        assert!(arrived == old || arrived == fs::read(&source).unwrap(), "in {dir}");
    }
}

#[test]
fn a_copy_of_a_log_that_never_rests_is_a_prefix() {
    let node = Node::serving("auto");
    let log = node.scratch().join("log");
    fs::write(&log, data::noise(1, 8 * MIB)).unwrap();
    let is_done = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut file = File::options().append(true).open(&log).unwrap();
            while !is_done.load(Relaxed) {
                std::io::Write::write_all(&mut file, b"a line\n").unwrap();
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let outcome = node.pts(&["copy", "--param", "BANDWIDTH_LIMIT=30MB/s", log.to_str().unwrap(), &node.url("")]);
        is_done.store(true, Relaxed);
        outcome
    });
    outcome.expect(0, &[]);
    let arrived = node.read("log").unwrap();
    assert!(arrived.len() >= 8 * MIB && fs::read(&log).unwrap().starts_with(&arrived));
}

#[test]
fn devices_and_a_pipe_among_files_are_refused_and_replace_nothing() {
    let node = Node::serving("auto");
    node.write("nightly.sql", "good");
    let url = node.url("nightly.sql");
    host::sh(&format!("cd '{}'; mkfifo fifo; echo kept >acc", node.scratch().display()));
    node.shell(&format!("pts copy /dev/null {url}")).expect_one_line(1, &["or the like"]);
    node.shell(&format!("pts copy /proc/version {url}")).expect(3, &["no size"]);
    node.shell(&format!("pts copy fifo acc {}", node.url(""))).expect(3, &["cannot copy fifo"]);
    assert_eq!(node.read("nightly.sql").unwrap(), b"good");
    assert_eq!(node.read("acc").unwrap(), b"kept\n");
}

/// Writes through a mapping to the middle of a file that the replica has, and then waits.
fn wait_sees_writes_through_a_mapping(pair: &Pair) {
    pair.master.put("table", data::noise(1, 3 * MIB));
    pair.converge();
    let mut writer = Writer::mapping(&pair.master.path("table"));
    for offset in [MIB, MIB + 9] {
        // Long enough for the file's times to count as settled.
        std::thread::sleep(Duration::from_millis(50));
        pair.converge_by_waiting();
        writer.flip(offset);
    }
    pair.converge_by_waiting();
    writer.flip(2 * MIB);
    drop(writer);
    pair.converge_by_waiting();
}

#[test]
fn wait_sees_writes_through_a_mapping_on_a_disk() {
    wait_sees_writes_through_a_mapping(&Pair::running("auto", ""));
}

#[test]
fn wait_sees_writes_through_a_mapping_in_memory() {
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut pair = Pair::new("auto", "");
    pair.master.move_data_to(memory.path());
    pair.start();
    wait_sees_writes_through_a_mapping(&pair);
}

#[test]
fn a_write_through_a_mapping_arrives_unasked_once_the_file_is_closed() {
    let pair = Pair::running("auto", "");
    pair.master.put("table", data::noise(1, 3 * MIB));
    let mut writer = Writer::mapping(&pair.master.path("table"));
    std::thread::sleep(Duration::from_millis(50));
    pair.converge_by_waiting();
    writer.flip(MIB);
    drop(writer);
    pair.converge();
}

#[test]
#[ignore = "needs root"]
fn wait_looks_past_a_cache_of_attributes() {
    let mut pair = Pair::new("auto", "");
    let server = pair.master.scratch().join("server");
    let _mounted = Mounted::bindfs("-o attr_timeout=600,entry_timeout=600", &server, &pair.master.data);
    fs::write(server.join("log"), "one").unwrap();
    pair.start();
    pair.master.wait();
    for contents in ["one two", "one two three", "other"] {
        // Long enough for the last version to have been proved settled.
        std::thread::sleep(Duration::from_millis(50));
        pair.master.wait();
        fs::write(server.join("log"), contents).unwrap();
        pair.master.wait();
        assert_eq!(pair.replica.read("log").unwrap(), contents.as_bytes());
    }
}

#[test]
fn a_frame_that_never_decodes_is_sent_plain() {
    const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
    let mut pair = Pair::new("auto", "ENCRYPTION=off,COMPRESSION_LEVEL=1,COMPRESSION_CODEC=zstd");
    pair.replica.set("ENCRYPTION=off");
    let break_zstd = |_, _, block: &mut [u8]| {
        if let Some(at) = block.windows(4).position(|bytes| bytes == ZSTD_MAGIC) {
            block[at] ^= 1;
        }
        true
    };
    let proxy = Proxy::new(&pair.replica, 1, Arc::new(break_zstd));
    pair.master.set(&format!("SUBORDINATES={}", proxy.address()));
    pair.master.write("table", data::lineitem(3 * MIB));
    pair.start();
    pair.converge();
    assert!(pair.replica.stderr().contains("asking for a frame again, without the Zstd codec"));
}
