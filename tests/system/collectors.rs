//! Tests several masters that replicate into directories of one node.

use std::fs;

use crate::rig::proxy::Proxy;
use crate::rig::{MIB, Node, data, eventually, on_both_backends, trees};

on_both_backends!(each_master_fills_its_own_directory_through_kills_and_cuts);

/// A master that shares the collector's set key.
fn master_for(collector: &Node, name: &str, dir: &str) -> Node {
    let mut master = Node::new(name, "auto", Some(collector));
    master.set(&format!("SUBORDINATES={}/{dir}", collector.address()));
    master.start();
    master
}

/// A master with a set key of its own, and the collector's key to `dir`.
fn granted_master(collector: &Node, dir: &str) -> Node {
    let mut master = Node::new(dir, "auto", None);
    let key = master.scratch().join("granted");
    fs::write(&key, collector.pts(&["grant", dir]).expect(0, &[]).stdout).unwrap();
    let params = format!("SUBORDINATES={}/{dir}", collector.address());
    master.run("ptsconfigure", &["-init", "-key", key.to_str().unwrap(), "-param", &params]).expect(0, &[]);
    master.start();
    master
}

fn each_master_fills_its_own_directory_through_kills_and_cuts(backend: &str) {
    let mut collector = Node::serving(backend);
    let link = Proxy::plain(&collector);
    let dirs = ["web1", "eu/web2", "eu/web3"];
    let mut masters = dirs.map(|dir| master_for(&collector, "web", dir));
    masters[0].set(&format!("SUBORDINATES={}/web1", link.address()));
    for round in 0..6 {
        for (seed, master) in (10 * round..).zip(&masters) {
            master.put(&format!("load{round}"), data::noise(seed, 2 * MIB));
            master.append("log", data::noise(seed, 9000));
        }
        link.set_cut(round % 3 == 0);
        match round {
            1 | 4 => collector.crash(),
            2 => masters[1].crash(),
            _ => {}
        }
    }
    for (dir, master) in dirs.iter().zip(&masters) {
        master.wait();
        trees::assert_same_files(&master.data, &collector.path(dir));
        assert!(trees::files_under(&collector.path(dir).join(".nzptskept")).is_empty());
    }
    assert_eq!(collector.status()["directories"].as_array().unwrap().len(), 3);
    assert_eq!(collector.events().iter().filter(|path| path.starts_with("web1/load")).count(), 6);
    collector.pts(&["status", "--check"]).expect(0, &["collects 3 directories"]);
}

#[test]
fn a_directory_follows_one_master_and_overlaps_no_other() {
    let collector = Node::serving("auto");
    let first = master_for(&collector, "first", "eu/web");
    first.put("file", "first's");
    first.wait();
    let second = master_for(&collector, "second", "eu/web");
    second.put("file", "second's");
    second.await_problem("first");
    for (dir, problem) in [("/eu", "overlaps"), ("/eu/web/logs", "overlaps"), ("", "collector")] {
        second.set(&format!("SUBORDINATES={}{dir}", collector.address()));
        second.await_problem(problem);
    }
    assert_eq!(collector.read("eu/web/file").unwrap(), b"first's");

    second.set(&format!("SUBORDINATES={}/eu/web", collector.address()));
    collector.pts(&["follow", "second"]).expect_one_line(2, &["--dir"]);
    collector.pts(&["follow", "second", "--dir", "eu/web"]).expect(0, &[]);
    second.wait();
    assert_eq!(collector.read("eu/web/file").unwrap(), b"second's");
    assert_eq!(trees::files_under(&collector.path("eu/web/.nzptskept")).len(), 1);
}

#[test]
fn a_granted_key_opens_its_directory_and_nothing_else() {
    let collector = Node::serving("auto");
    let [web1, web2] = ["web1", "web2"].map(|dir| granted_master(&collector, dir));
    web2.put("secret", "web2's");
    web2.wait();
    web1.put("file", "web1's");
    web1.wait();
    web1.pts(&["doctor"]).expect(0, &[]);

    web1.set(&format!("SUBORDINATES={}", collector.address()));
    web1.await_problem(&format!("name it as {}/web1", collector.address()));
    web1.pts(&["grant", "web3"]).expect_one_line(1, &["on the collector"]);
    collector.run("ptsconfigure", &["-param", "RELAY_TO=127.0.0.1:9"]).expect_one_line(2, &["collector"]);

    // The key's line is the master's to edit.
    let keys = web1.home.join("set.key");
    fs::write(&keys, fs::read_to_string(&keys).unwrap().replace(":web1:", ":web2:")).unwrap();
    web1.set(&format!("SUBORDINATES={}/web2", collector.address()));
    web1.await_problem("key");
    let out = web1.scratch().join("out");
    web1.pts(&["copy", &collector.url("web2/secret"), out.to_str().unwrap()]).expect(1, &[]);
    assert!(!out.exists());
    trees::assert_same_files(&web2.data, &collector.path("web2"));
}

#[test]
fn a_key_is_revoked_alone_and_for_good() {
    let mut collector = Node::serving("auto");
    let [web1, web2] = ["web1", "web2"].map(|dir| granted_master(&collector, dir));
    web1.put("before", "");
    web1.wait();
    collector.pts(&["revoke", "web1"]).expect(0, &[]);
    collector.pts(&["revoke", "web1"]).expect_one_line(1, &["no key"]);
    for round in ["running", "restarted"] {
        web1.put(round, "");
        web2.put(round, "");
        web2.wait();
        web1.await_problem("key");
        assert!(!collector.path("web1").join(round).exists() && collector.path("web1/before").exists());
        collector.pts(&["status", "--check"]).expect(0, &[]);
        collector.crash();
    }
}

#[test]
fn a_master_in_the_middle_of_a_large_file_holds_up_no_other() {
    let collector = Node::serving("auto");
    let [busy, quiet] = ["busy", "quiet"].map(|dir| master_for(&collector, dir, dir));
    busy.set("BANDWIDTH_LIMIT=1MB/s");
    busy.put("large", data::noise(1, 200 * MIB));
    eventually("the large file is under way", || collector.received() > 0);
    quiet.append("log", "line\n");
    quiet.wait();
    assert!(!collector.path("busy/large").exists());
}

#[test]
fn a_collector_pauses_hooks_prunes_and_restores_by_directory() {
    let collector = Node::serving("auto");
    collector.set(&format!("ON_ARRIVAL={}", collector.script("hook", r#"echo "$1" >>ran"#)));
    let [web1, web2] = ["web1", "web2"].map(|dir| master_for(&collector, dir, dir));
    web1.wait();
    collector.pts(&["pause", "web1"]).expect(0, &[]);
    for master in [&web1, &web2] {
        master.put("load", "rows");
        data::set_mtime(&master.path("load"), data::days_ago(9));
    }
    web2.wait();
    web1.await_problem("paused");
    assert!(!collector.path("web1/load").exists());
    collector.pts(&["resume", "web1"]).expect(0, &[]);
    web1.wait();
    let ran = ["web2/load", "web1/load"].map(|name| collector.path(name).display().to_string());
    eventually("both hooks have run", || collector.lines("ran") == ran);

    let out = collector.scratch().join("out");
    collector.pts(&["restore", "web2/load", out.to_str().unwrap()]).expect(0, &[]);
    assert_eq!(fs::read(out).unwrap(), b"rows");
    web1.pts(&["prune", "--older-than", "7d"]).expect(0, &[]);
    web1.wait();
    collector.pts(&["prune", "--older-than", "7d"]).expect(0, &[]);
    assert!(!collector.path("web1/load").exists() && collector.path("web2/load").exists());
}
