//! Tests compression levels, senders, ports, threads and back ends, on real daemons.

use std::collections::BTreeSet;
use std::net::TcpListener;

use rustix::process::Signal;

use crate::rig::host::{self, Trace};
use crate::rig::{BACKENDS, MIB, Node, Pair, data, eventually, on_both_backends};

on_both_backends!(every_level_and_sender_count_delivers_a_load_file, ibms_three_lines_apply_in_mid_file);

fn ratio_in(log: &str, path: &str) -> f64 {
    let line =
        log.lines().rfind(|line| line.contains(" received ") && line.ends_with(&format!("path={path}"))).unwrap();
    assert!(line.contains("MB/s"));
    let (_, rest) = line.split_once("ratio=").unwrap();
    rest.split(' ').next().unwrap().parse().unwrap()
}

fn sweep(pair: &Pair, bytes: usize) {
    let table = data::lineitem(bytes);
    for (level, ratios) in [(0, 1.0..1.01), (1, 2.7..3.3), (9, 3.3..4.0)] {
        for senders in [1, 4, 64] {
            pair.master.set(&format!("COMPRESSION_LEVEL={level},SENDER_THREADS={senders}"));
            eventually("all streams are open", || pair.master.peer("streams") == senders);
            let name = format!("lineitem-{level}-{senders}");
            pair.master.put(&name, &table);
            pair.master.wait();
            assert!(pair.replica.read(&name).unwrap() == table, "{name}");
            assert!(ratios.contains(&ratio_in(&pair.replica.log("receiver.log"), &name)), "{name}");
            // The next file would take its bytes from this one.
            pair.master.remove(&name);
            pair.master.wait();
            pair.replica.remove(&name);
        }
    }
}

fn every_level_and_sender_count_delivers_a_load_file(backend: &str) {
    let pair = Pair::running(backend, "");
    sweep(&pair, 12 * MIB + 17);
    pair.converge();
    let sending = pair.master.status();
    let receiving = pair.replica.status();
    assert_eq!([&sending["io_backend"], &receiving["io_backend"]], [backend; 2]);
    assert_eq!([&sending["role"], &receiving["role"]], ["master", "subordinate"]);
    for (status, stages) in [
        (sending, ["read", "compress", "queue", "send", "end_to_end"]),
        (receiving, ["decompress", "write_queue", "write", "publish_queue", "sync"]),
    ] {
        for stage in &stages {
            assert!(status["latency"][stage]["count"].as_u64() > Some(0), "{stage}");
        }
    }
}

/// With so little to lock, some kernels refuse even the first ring, so this cannot demand io_uring.
#[test]
fn an_ordinary_user_needs_no_locked_memory_by_default() {
    an_ordinary_user_needs_no_locked_memory("auto");
}

#[test]
fn an_ordinary_user_needs_no_locked_memory_on_epoll() {
    an_ordinary_user_needs_no_locked_memory("epoll");
}

fn an_ordinary_user_needs_no_locked_memory(backend: &str) {
    let mut pair = Pair::new(backend, "");
    pair.master.become_ordinary_user();
    pair.replica.become_ordinary_user();
    pair.start();
    sweep(&pair, 5 * MIB);
}

#[test]
fn every_codec_delivers() {
    let pair = Pair::running("auto", "COMPRESSION_LEVEL=2");
    let table = data::lineitem(3 * MIB);
    for codec in ["deflate", "zstd", "lz4", "columnar"] {
        pair.master.set(&format!("COMPRESSION_CODEC={codec}"));
        // Beside an earlier copy, the table would take its bytes from that.
        std::fs::create_dir(pair.master.path(codec)).unwrap();
        let name = format!("{codec}/table");
        pair.master.put(&name, &table);
        pair.master.put(&format!("{codec}/noise"), data::noise(1, 2 * MIB));
        pair.converge();
        assert!((1.8..8.0).contains(&ratio_in(&pair.replica.log("receiver.log"), &name)));
    }
}

/// The offsets from `PORT` of the ports that have a connection.
fn ports_in_use(node: &Node) -> BTreeSet<u16> {
    let sockets = host::sh(&format!("ss -Htn state established src {}", node.ip));
    let local_port =
        |line: &str| line.split_whitespace().nth(2)?.rsplit(':').next()?.parse::<u16>().ok()?.checked_sub(node.port);
    sockets.lines().filter_map(local_port).collect()
}

fn ibms_three_lines_apply_in_mid_file(backend: &str) {
    let Pair { master, replica } = &Pair::running(backend, "BANDWIDTH_LIMIT=1MB/s");
    let table = data::lineitem(96 * MIB);
    master.put("lineitem", &table);
    for (line, compressors, senders, ports) in [
        ("COMPRESSION_LEVEL=9,SENDER_THREADS=1", 4, 1, 0..=1),
        ("COMPRESSION_LEVEL=9,SENDER_THREADS=4", 4, 4, 0..=4),
        ("COMPRESSION_LEVEL=0,SENDER_THREADS=1,COMPRESSOR_THREADS=0", 0, 1, 0..=0),
    ] {
        master.run("ptsconfigure", &["-param", line]).expect(0, &[]);
        master.signal(Signal::HUP);
        eventually(line, || {
            let threads = [
                master.threads("pts-comp-").len(),
                master.threads("pts-send-").len(),
                replica.threads("pts-recv-").len(),
            ];
            threads == [compressors, senders, senders] && ports_in_use(replica) == ports.clone().collect()
        });
        let before = master.sent();
        eventually("data flows", || master.sent() > before);
        assert!(replica.read("lineitem").is_none());
    }
    eventually("the long file has a line", || replica.log("receiver.log").contains(" receiving "));
    master.set("BANDWIDTH_LIMIT=");
    master.wait();
    assert!(replica.read("lineitem").unwrap() == table);
    assert!(master.sent() < table.len() + 12 * MIB);

    assert!(ratio_in(&replica.log("receiver.log"), "lineitem") > 1.0);
}

#[test]
fn workers_are_pinned_in_turn_unless_that_is_off() {
    let pair = Pair::running("auto", "COMPRESSION_LEVEL=1,COMPRESSION_THREADS=2");
    let cores = |task: &std::path::PathBuf| {
        let status = std::fs::read_to_string(task.join("status")).unwrap_or_default();
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:\t")).map(String::from)
    };
    let pins = || pair.master.threads("pts-comp-").iter().map(cores).collect::<BTreeSet<_>>();
    eventually("each has a core", || {
        pins() == pts::io::cores::allowed().iter().take(2).map(|core| Some(core.to_string())).collect()
    });
    pair.master.set("CPU_AFFINITY=off");
    eventually("they may run anywhere", || pins() == [cores(&format!("/proc/{}", pair.master.pid()).into())].into());
}

#[test]
fn a_stream_whose_port_is_taken_uses_the_main_one() {
    let mut pair = Pair::new("auto", "SENDER_THREADS=3");
    let _squatter = TcpListener::bind((pair.replica.ip, pair.replica.port + 2)).unwrap();
    pair.start();
    eventually("all streams are open", || pair.master.peer("streams") == 3);
    assert_eq!(ports_in_use(&pair.replica), [0, 1, 3].into());
    assert!(pair.master.stderr().contains(&format!(
        "stream 2 to {} uses port {}",
        pair.replica.address(),
        pair.replica.port
    )));
    pair.master.put("file", data::noise(1, 8 * MIB));
    pair.converge();
}

#[test]
fn epoll_takes_over_when_rings_are_denied() {
    let mut pair = Pair::new("auto", "COMPRESSION_LEVEL=1,SENDER_THREADS=4");
    host::without_io_uring(|| pair.start());
    pair.master.put("lineitem", data::lineitem(8 * MIB));
    pair.converge();
    for node in [&pair.master, &pair.replica] {
        assert_eq!(node.status()["io_backend"], "epoll");
        assert!(node.stderr().contains("io_uring cannot be set up: Operation not permitted"));
    }
    let insistent = Node::new("north", "io_uring", None);
    host::without_io_uring(|| insistent.run("ptsd", &[]).expect_one_line(1, &["IO_BACKEND=auto"]));
}

#[test]
#[ignore = "needs root and io_uring"]
fn file_data_bypasses_plain_system_calls_only_on_io_uring() {
    let size = 32 * MIB;
    for backend in BACKENDS {
        let pair = Pair::running(backend, "SENDER_THREADS=2");
        let calls = "trace=read,readv,pread64,preadv,preadv2,write,writev,pwrite64,pwritev,pwritev2,sendto,sendmsg,recvfrom,recvmsg,sendfile,splice,copy_file_range";
        let traces =
            [&pair.master, &pair.replica].map(|node| Trace::attach(node.pid(), node.scratch(), &["-e", calls]));
        pair.master.put("file", data::noise(1, size));
        pair.converge();
        for trace in traces {
            let moved: usize =
                trace.finish().lines().filter_map(|line| line.rsplit_once(" = ")?.1.parse::<usize>().ok()).sum();
            assert!(if backend == "io_uring" { moved < MIB } else { moved > 2 * size }, "{backend}: {moved}");
        }
    }
}
