//! Tests `pts copy` to and from a real daemon.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::rig::{EDIT_BYTES, MIB, Node, Outcome, Pair, data, eventually, host, on_both_backends, trees};

on_both_backends!(
    a_tree_goes_there_and_back_and_then_costs_nothing,
    an_interrupted_copy_resumes,
    the_page_cache_is_left_as_it_was
);
on_both_backends!(needs root: only_io_uring_uses_registered_buffers_and_zero_copy_sends);

fn local(node: &Node, path: &str) -> String {
    format!("{}/{path}", node.scratch().display())
}

#[track_caller]
fn copy(node: &Node, arguments: &[&str]) -> Value {
    serde_json::from_str(&node.pts(&[&["copy", "--json"], arguments].concat()).expect(0, &[]).stdout).unwrap()
}

pub fn sample_tree(top: &Path) {
    fs::create_dir_all(top.join("deep/empty")).unwrap();
    fs::write(top.join("lineitem"), data::lineitem(6 * MIB + 3)).unwrap();
    for number in 0..300 {
        fs::write(top.join(format!("deep/{number} $(x)\n")), data::noise(number, number as usize)).unwrap()
    }
    symlink("../nowhere", top.join("link")).unwrap();
    File::create(top.join("sparse")).unwrap().set_len(50 * MIB as u64).unwrap();
    data::set_mtime(top, data::days_ago(3));
}

fn a_tree_goes_there_and_back_and_then_costs_nothing(backend: &str) {
    let node = Node::serving(backend);
    let params = format!("IO_BACKEND={backend}");
    let source = local(&node, "source");
    let back = local(&node, "back");
    sample_tree(&Path::new(&source).join("tree"));
    for (from, to, landed) in
        [(format!("{source}/tree"), node.url(""), node.data.clone()), (node.url("tree"), back.clone(), back.into())]
    {
        let first = copy(&node, &["--param", &params, &from, &to]);
        trees::assert_same(source.as_ref(), &landed);
        assert_eq!([&first["files_sent"], &first["files_unchanged"]], [302, 0]);
        assert!(
            first["raw_bytes"].as_u64() > Some(6 * MIB as u64)
                && first["wire_bytes"].as_u64() < first["raw_bytes"].as_u64()
        );
        assert!(first["seconds"].is_f64() && first["errors"] == serde_json::json!([]));
        let second = copy(&node, &[&from, &to]);
        assert_eq!([&second["files_sent"], &second["files_unchanged"], &second["raw_bytes"]], [0, 302, 0]);

        data::flip_quietly(&landed.join("tree/lineitem"), 2 * MIB);
        assert_eq!(copy(&node, &["--trust-mtime", &from, &to])["files_sent"], 0);
        assert!((1..=EDIT_BYTES as u64).contains(&copy(&node, &[&from, &to])["raw_bytes"].as_u64().unwrap()));
        trees::assert_same(source.as_ref(), &landed);
    }
    assert_eq!(fs::read_dir(node.scratch().join("back")).unwrap().count(), 1);
}

#[test]
fn paths_mean_what_they_do_to_rsync() {
    let node = Node::serving("auto");
    node.write("from/dir/inner", "x");
    node.write("from/file", "x");
    let cases: [(&[&str], &str, &[&str]); 7] = [
        (&["dir"], "new", &["new/dir/inner"]),
        (&["dir/"], "new", &["new/inner"]),
        (&["dir/."], "existing", &["existing/inner"]),
        (&["file"], "new", &["new"]),
        (&["file"], "new/", &["new/file"]),
        (&["file"], "existing", &["existing/file"]),
        (&["file", "dir/"], "new", &["new/file", "new/inner"]),
    ];
    for (number, (sources, destination, expected)) in cases.into_iter().enumerate() {
        for push in [true, false] {
            let case = format!("case-{number}-{push}");
            let top = node.path(&case);
            fs::create_dir_all(top.join("existing")).unwrap();
            let place = |remote: bool, path: String| {
                if remote { node.url(&path) } else { format!("{}/{path}", node.data.display()) }
            };
            let sources = sources.iter().map(|source| place(!push, format!("from/{source}")));
            let arguments: Vec<_> = sources.chain([place(push, format!("{case}/{destination}"))]).collect();
            copy(&node, &arguments.iter().map(String::as_str).collect::<Vec<_>>());
            let mut found = trees::files_under(&top);
            found.sort();
            assert_eq!(found, expected.iter().map(|name| top.join(name)).collect::<Vec<_>>());
        }
    }
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let node = Node::serving("auto");
    let stranger = Node::new("north", "auto", None);
    let file = local(&node, "file");
    let out = local(&node, "out");
    fs::write(&file, "x").unwrap();
    symlink(node.scratch(), node.path("link")).unwrap();
    let wrong_key = stranger.home.join("set.key");
    let cases: [(&[&str], i32, &str); 11] = [
        (&[&node.url("a"), &node.url("b")], 2, "only one side"),
        (&["--param", "PORT=1", &file, &node.url("")], 2, "does not apply to a copy"),
        (&[&out, &node.url("")], 1, "no such file"),
        (&[&file, &file, &node.url("")], 1, "two sources are named file"),
        (&[&node.url("absent"), &out], 1, "no such file"),
        (&[&node.url("../set.key"), &out], 1, "`..` is not allowed"),
        (&[&node.url("link/file"), &out], 1, "no such file"),
        (&[&file, &node.url("link/out")], 3, "Not a directory"),
        (&[&file, &node.url(".nzptskept/x")], 1, "own names"),
        (&["--key", wrong_key.to_str().unwrap(), &file, &node.url("")], 1, "different set keys"),
        (&[&file, &stranger.url("")], 1, "connection refused"),
    ];
    for (arguments, code, words) in cases {
        node.pts(&[&["copy"], arguments].concat()).expect_one_line(code, &[words]);
    }
    node.pts(&["copy", "--home", &out, &file, &node.url("")]).expect_one_line(1, &["--key"]);
    assert!(!Path::new(&out).exists() && trees::files_under(&node.data).is_empty());
}

#[test]
fn a_copy_leaves_the_masters_files_alone_and_a_master_passes_it_on() {
    let pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.write("dir/owned", "the master's"));
    let source = PathBuf::from(local(&pair.master, "dir"));
    fs::create_dir(&source).unwrap();
    for name in ["owned", "free"] {
        fs::write(source.join(name), "copied").unwrap();
    }
    let push_to = |node: &Node| node.pts(&["copy", "--json", source.to_str().unwrap(), &node.url("")]);
    let refused = push_to(&pair.replica).expect(3, &["master owns it"]);
    assert_eq!(serde_json::from_str::<Value>(&refused.stdout).unwrap()["errors"][0]["path"], "dir/owned");
    assert_eq!(
        [pair.replica.read("dir/owned").unwrap(), pair.replica.read("dir/free").unwrap()],
        [&b"the master's"[..], b"copied"]
    );
    pair.cost_of(|| {
        push_to(&pair.master).expect(0, &[]);
    });
    assert_eq!(pair.replica.read("dir/owned").unwrap(), b"copied");

    pair.master.pts(&["prune", "--older-than", "0"]).expect(0, &["pruned 2"]);
    pair.master.wait();
    fs::write(source.join("owned"), "another").unwrap();
    push_to(&pair.replica).expect(0, &[]);
    assert_eq!(pair.replica.kept(), [b"copied"]);
}

#[test]
fn a_missing_source_or_a_name_like_ours_does_not_go_unmentioned() {
    let node = Node::serving("auto");
    fs::create_dir(local(&node, "dir")).unwrap();
    fs::write(local(&node, "dir/.nzpts-notes"), "x").unwrap();
    node.pts(&["copy", &local(&node, "absent"), &local(&node, "dir/"), &node.url("new/place")])
        .expect_one_line(3, &["absent"]);
    assert!(node.read("new/place/.nzpts-notes").is_some());
    node.pts(&["copy", &local(&node, "dir/"), &node.url("")]).expect_one_line(3, &["cannot land at the top"]);
}

fn has_staged(top: &Path, start: &[u8]) -> bool {
    let is_partial = |file: &PathBuf| file.to_str().unwrap().contains("/copy1-") && file.extension().is_none();
    trees::files_under(top).into_iter().filter(is_partial).flat_map(fs::read).any(|partial| partial.starts_with(start))
}

fn an_interrupted_copy_resumes(backend: &str) {
    let node = Node::serving(backend);
    let source = local(&node, "source");
    let bytes = data::noise(1, 60 * MIB);
    fs::write(&source, &bytes).unwrap();
    for (from, to, top) in
        [(source, node.url("file"), node.data.clone()), (node.url("file"), local(&node, "file"), node.scratch().into())]
    {
        fs::write(top.join("file"), "the old one").unwrap();
        let slow = node
            .command("pts", &["copy", "--param", "BANDWIDTH_LIMIT=5MB/s", &from, &to])
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        eventually("some is staged", || has_staged(&top, &bytes[..4 * MIB]));
        kill_process(Pid::from_child(&slow), Signal::INT).unwrap();
        assert!(String::from_utf8_lossy(&slow.wait_with_output().unwrap().stderr).contains("the same command resumes"));
        assert_eq!(fs::read(top.join("file")).unwrap(), b"the old one");
        assert!(copy(&node, &[&from, &to])["raw_bytes"].as_u64() <= Some(56 * MIB as u64));
        assert!(fs::read(top.join("file")).unwrap() == bytes);
    }
}

#[test]
fn a_copy_that_breaks_off_reports_how_far_it_got() {
    let mut node = Node::serving("auto");
    let source = local(&node, "source");
    let bytes = data::noise(1, 60 * MIB);
    fs::write(&source, &bytes).unwrap();
    let mut slow =
        node.command("pts", &["copy", "--json", "--param", "BANDWIDTH_LIMIT=2MB/s", &source, &node.url("file")]);
    let slow = slow.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("some is staged", || has_staged(&node.data, &bytes[..3 * MIB]));
    node.kill();
    let outcome = Outcome::from(slow.wait_with_output().unwrap()).expect(1, &["broke off"]);
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert!(
        report["files_sent"] == 0
            && ["raw_bytes", "wire_bytes"].iter().all(|count| report[count].as_u64() >= Some(MIB as u64)),
        "{report}"
    );
}

fn zero_copy_bytes(node: &Node, path: &str) -> usize {
    node.status()["zero_copy"][path].as_u64().unwrap() as usize
}

/// Replicates a large cold file, a small cold one and a hot one, and checks the page cache after each.
fn replicate_cold_and_hot_files(backend: &str) -> Pair {
    let pair = Pair::running(backend, "ENCRYPTION=off");
    pair.replica.set("ENCRYPTION=off");
    let cached = |name: &str| {
        host::sh(&format!("fincore -nbo RES '{}'", pair.master.path(name).display())).trim().parse::<usize>().unwrap()
    };
    for (name, size, cold) in [("cold", 16 * MIB + 5, true), ("small", 90_000, true), ("hot", 16 * MIB, false)] {
        pair.master.write(".nzpts-new", data::noise(1, size));
        let file = File::open(pair.master.path(".nzpts-new")).unwrap();
        file.sync_all().unwrap();
        if cold {
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
        pair.master.rename(".nzpts-new", name);
        pair.master.wait();
        pair.master.pts(&["verify", name]).expect(0, &[]);
        assert!(if cold { cached(name) < size / 10 } else { cached(name) == size }, "{name}: {}", cached(name));
    }
    pair
}

fn the_page_cache_is_left_as_it_was(backend: &str) {
    let pair = replicate_cold_and_hot_files(backend);
    assert_eq!(zero_copy_bytes(&pair.master, "direct_read_bytes"), 16 * MIB);
    assert_eq!(zero_copy_bytes(&pair.replica, "direct_write_bytes"), 32 * MIB);
}

/// Only root may lock enough memory to register every buffer.
fn only_io_uring_uses_registered_buffers_and_zero_copy_sends(backend: &str) {
    let pair = replicate_cold_and_hot_files(backend);
    let count = |path| zero_copy_bytes(&pair.master, path);
    assert_eq!(count("registered_read_bytes"), if backend == "io_uring" { 16 * MIB } else { 0 });
    // Over loopback the kernel always copies, and says so.
    assert_eq!(count("send_zc_copied_bytes") > 0, backend == "io_uring");
    assert!(count("send_zc_bytes") < 16 * MIB);
}

#[test]
fn auto_compresses_on_a_slow_link_and_leaves_noise_alone() {
    let pair = Pair::running("auto", "COMPRESSION_LEVEL=AUTO,BANDWIDTH_LIMIT=4MB/s");
    let compressions = || pair.master.status()["latency"]["compress"]["count"].as_u64().unwrap();
    pair.cost_of(|| pair.master.put("lineitem", data::lineitem(30 * MIB)));
    assert!(pair.master.peer("wire_bytes").as_u64() < Some(24 * MIB as u64));
    pair.master.set("BANDWIDTH_LIMIT=30MB/s");
    let before = compressions();
    pair.cost_of(|| pair.master.put("noise", data::noise(1, 30 * MIB)));
    assert!(compressions() - before < 9);
}

#[test]
fn a_copy_overwrites_nothing_that_was_not_meant() {
    let node = Node::serving("auto");
    for name in ["a/same", "b/same", "b/other"] {
        node.write(name, name);
    }
    let home = local(&node, "in use");
    let socket = local(&node, "socket");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    host::sh(&format!("mkdir -m 700 '{home}'; touch '{home}/mine'"));
    node.pts(&["copy", &node.url("a/"), &node.url("b/"), &home]).expect_one_line(3, &["an earlier source"]);
    assert_eq!(host::sh(&format!("cd '{home}'; stat -c %a .; cat same other")), "700\na/sameb/other");
    node.pts(&["copy", &node.url("a/same"), &socket]).expect_one_line(1, &["only files"]);
}

#[test]
fn a_daemon_places_what_was_offered_before_its_reply() {
    let pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.write("dir/owned", "the master's"));
    let node = &pair.replica;
    let source = local(node, "source");
    let in_use = node.path("in use").display().to_string();
    host::sh(&format!("mkdir -m 755 '{source}'; mkdir -m 700 '{in_use}'; touch '{source}/file' '{in_use}/mine'"));
    for (to, mode) in [("in use", "700\n"), ("new", "755\n")] {
        assert_eq!(copy(node, &[&format!("{source}/"), &node.url(to)])["files_sent"], 1);
        assert_eq!(host::sh(&format!("cd '{}'; test -f file; stat -c %a .", node.path(to).display())), mode);
    }
    let refused =
        node.pts(&["copy", "--json", &format!("{source}/file"), &node.url("dir/owned")]).expect(3, &["master owns it"]);
    assert_eq!(serde_json::from_str::<Value>(&refused.stdout).unwrap()["errors"][0]["path"], "dir/owned");
}
