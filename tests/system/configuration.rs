//! Tests homes, parameters and keys, and the mistakes that people make with them. Runs the real programs.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::rig::host::{self, Network};
use crate::rig::{Node, Outcome, Pair, eventually};

/// Sets a parameter as an editor would, with no check.
fn edit(node: &Node, name: &str, value: &str) {
    let path = node.home.join("pts.conf");
    let text = fs::read_to_string(&path).unwrap();
    let others: Vec<_> = text.lines().filter(|line| !line.starts_with(&format!("{name}="))).collect();
    fs::write(path, format!("{}\n{name}={value}\n", others.join("\n"))).unwrap();
}

#[test]
fn a_bad_parameter_is_named_and_nothing_is_saved() {
    let node = Node::new("east", "auto", None);
    let before = fs::read(node.home.join("pts.conf")).unwrap();
    for (params, words) in [
        ("SENDER_THREADS=2,COMPRESSION_LEVEL=10", ["COMPRESSION_LEVEL", "0 to 9"]),
        ("SENDER_THREADS=0", ["SENDER_THREADS", "1 to 64"]),
        ("COMPRESSION_THREADS=65", ["COMPRESSION_THREADS", "1 to 64"]),
        ("PORT=1,COMPRESION_LEVEL=1", ["COMPRESION_LEVEL", "did you mean COMPRESSION_LEVEL"]),
        ("ON_RECEIVE=load.sh", ["ON_RECEIVE", "ptsconfigure -list"]),
        ("BANDWIDTH_LIMIT=50", ["BANDWIDTH_LIMIT", "50MB/s"]),
        ("DATA_DIR=a\nb", ["DATA_DIR", "control character"]),
    ] {
        node.run("ptsconfigure", &["-param", params]).expect_one_line(2, &words);
    }
    assert_eq!(fs::read(node.home.join("pts.conf")).unwrap(), before);
}

#[test]
fn a_value_that_would_keep_the_daemon_from_starting_is_not_saved() {
    let node = Node::new("east", "auto", None);
    let before = fs::read(node.home.join("pts.conf")).unwrap();
    let squatter = TcpListener::bind((node.ip, 0)).unwrap();
    let taken = squatter.local_addr().unwrap();
    for (params, code, cause) in [
        ("DATA_DIR=/a,/b", 2, "one directory"),
        ("DATA_DIR=absent", 2, "create or mount"),
        ("DATA_DIR=pts.conf", 2, "Not a directory"),
        ("DATA_DIR=.", 2, "set.key"),
        ("DATA_DIR=state", 2, "never be replicated"),
        ("CPU_AFFINITY=1023", 2, "core 1023"),
        ("LISTEN=192.0.2.77", 2, "not an address of this host"),
        ("METRICS_LISTEN=192.0.2.77:9573", 2, "not an address of this host"),
        (&format!("METRICS_LISTEN={}", node.address()), 2, "METRICS_LISTEN and PORT"),
        (&format!("METRICS_LISTEN={taken}"), 1, "already in use"),
        (&format!("PORT={}", taken.port()), 1, "already in use"),
        ("POOL=embedded,POOL_DIR=data/pool", 2, "lies in DATA_DIR"),
        ("POOL=embedded,POOL_DIR=pts.conf/pool", 2, "Not a directory"),
        ("POOL=https://127.0.0.1:1,ETCD_CA=absent.pem", 2, "cannot read ETCD_CA"),
    ] {
        node.run("ptsconfigure", &["-param", &format!("SENDER_THREADS=2,{params}")])
            .expect_one_line(code, &["nothing was saved", cause]);
    }
    host::without_io_uring(|| {
        node.run("ptsconfigure", &["-param", "IO_BACKEND=io_uring"]).expect_one_line(2, &["io_uring cannot be set up"])
    });
    assert_eq!(fs::read(node.home.join("pts.conf")).unwrap(), before);
}

#[test]
fn a_value_that_only_looks_wrong_is_saved() {
    let mut node = Node::new("east", "auto", None);
    fs::create_dir(node.home.join("a,b")).unwrap();
    node.set("DATA_DIR=a,b");
    node.start();
    // The second port is in use, but by this daemon, which has not yet heard of the first.
    for port in [node.port + 1999, node.port] {
        node.run("ptsconfigure", &["-param", &format!("PORT={port}")]).expect(0, &[]);
    }
    node.stop();
    fs::remove_dir(node.home.join("a,b")).unwrap();
    node.set("SENDER_THREADS=2");
}

#[test]
#[ignore = "needs root"]
fn root_cannot_save_what_the_daemons_user_could_not_use() {
    let mut node = Node::new("east", "auto", None);
    node.become_ordinary_user();
    let private = node.scratch().join("private");
    host::sh(&format!("mkdir -m 750 '{}'", private.display()));
    let data_dir = format!("DATA_DIR={}", private.display());
    for params in [&data_dir, &format!("POOL=embedded,POOL_DIR={}/pool", private.display())] {
        node.run("ptsconfigure", &["-param", params]).expect_one_line(2, &["who runs ptsd", "Permission denied"]);
    }
    // A new namespace keeps the low ports for root, whatever this host does.
    let mut isolated = Command::new("unshare");
    isolated.arg("--net").arg(node.programs.join("ptsconfigure")).env("PTS_HOME", &node.home);
    Outcome::from(isolated.args(["-param", "LISTEN=,PORT=443"]).output().unwrap()).expect_one_line(2, &["privileges"]);

    host::sh(&format!("chgrp --reference '{}' '{}'", node.home.display(), private.display()));
    node.set(&data_dir);
    node.start();
}

#[test]
#[ignore = "needs root"]
fn metrics_are_served_to_other_hosts_only_when_an_address_says_so() {
    let network = Network::new();
    let mut node = Node::new("east", "auto", None);
    node.launcher = network.launcher(0);
    node.start();
    for (value, bound) in [(":22510", "127.0.0.1:22510"), ("22511", "127.0.0.1:22511"), ("all:22512", "*:22512")] {
        node.set(&format!("METRICS_LISTEN={value}"));
        let sockets = host::sh(&format!("ss -N {} -Hltn", network.names[0]));
        assert!(sockets.contains(bound), "{value}: {sockets}");
    }
}

#[test]
fn an_edited_file_keeps_its_comments_and_can_be_listed() {
    let node = Node::new("east", "auto", None);
    fs::write(
        node.home.join("pts.conf"),
        "\u{feff}# for the WAN\r\nsender_threads = '8' # two a core\r\nCOMPRESSION_LEVEL=99\r\n",
    )
    .unwrap();
    node.run("ptsconfigure", &["-list"]).expect_one_line(2, &["line 3", "0 to 9"]);
    let listed = node
        .run("ptsconfigure", &["--param", "SUBORDINATES=a,b,COMPRESSION_LEVEL=,SENDER_THREADS=4", "-list"])
        .expect(0, &[]);
    let row = |name| {
        listed.stdout.lines().find(|line| line.starts_with(name)).unwrap().split_whitespace().collect::<Vec<_>>()
    };
    assert_eq!(row("SENDER_THREADS"), ["SENDER_THREADS", "4", "1", "1-64,", "AUTO"]);
    assert_eq!(row("COMPRESSION_THREADS"), ["COMPRESSION_THREADS", "4", "4", "1-64"]);
    assert_eq!(row("PORT")[1], "52573");
    assert_eq!(
        fs::read_to_string(node.home.join("pts.conf")).unwrap(),
        "# for the WAN\r\nSENDER_THREADS=4 # two a core\r\nSUBORDINATES=a,b\r\n"
    );
}

#[test]
fn init_never_replaces_a_key() {
    let node = Node::new("east", "auto", None);
    let other = Node::new("west", "auto", None);
    let path = node.home.join("set.key");
    let other_path = other.home.join("set.key");
    let key = fs::read(&path).unwrap();
    node.run("ptsconfigure", &["-init"]).expect(0, &["keeps the key"]);
    node.run("ptsconfigure", &["-init", "-key", other_path.to_str().unwrap()]).expect_one_line(1, &["never replaced"]);
    assert_eq!(fs::read(&path).unwrap(), key);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn every_key_in_a_file_is_read_however_its_lines_end() {
    let node = Node::new("east", "auto", None);
    let keys = [(); 2].map(|()| node.pts(&["keygen"]).stdout);
    let edited = node.scratch().join("edited.key");
    for line_end in ["\r", "\r\n"] {
        fs::write(&edited, format!("\u{feff}{} # new\n{}", keys[0].trim(), keys[1]).replace('\n', line_end)).unwrap();
        fs::remove_file(node.home.join("set.key")).unwrap();
        node.run("ptsconfigure", &["-init", "-key", edited.to_str().unwrap()]).expect(0, &[]);
        assert_eq!(fs::read_to_string(node.home.join("set.key")).unwrap(), keys.concat());
    }
}

#[test]
fn the_daemon_says_why_it_cannot_start() {
    let mut node = Node::new("east", "auto", None);
    let squatter = TcpListener::bind((node.ip, node.port)).unwrap();
    node.run("ptsd", &[]).expect_one_line(1, &["already in use", "PORT="]);
    drop(squatter);
    edit(&node, "DATA_DIR", "absent");
    node.run("ptsd", &[]).expect_one_line(1, &["DATA_DIR", "absent", "create or mount"]);
    assert!(!node.home.join("absent").exists());
    edit(&node, "DATA_DIR", ".");
    node.run("ptsd", &[]).expect_one_line(1, &["set.key", "never be replicated"]);
    node.run("ptsd", &["--home", node.scratch().to_str().unwrap()]).expect_one_line(1, &["ptsconfigure -init"]);
    node.pts(&["status"]).expect_one_line(1, &["not running"]);

    node.set("DATA_DIR=");
    node.start();
    node.run("ptsd", &[]).expect_one_line(1, &["already running", &node.pid().to_string()]);
    assert_eq!(fs::read_to_string(node.home.join("run/ptsd.pid")).unwrap().trim(), node.pid().to_string());
    for command in [&["wait"][..], &["verify"], &["prune", "--older-than", "1d"]] {
        node.pts(command).expect_one_line(1, &["no subordinates"]);
    }
    node.stop();
    assert!(!node.home.join("run/ptsd.pid").exists());
}

#[test]
fn a_bad_reload_leaves_the_old_values_in_force() {
    let pair = Pair::running("auto", "SENDER_THREADS=2");
    let path = pair.master.home.join("pts.conf");
    let good = fs::read_to_string(&path).unwrap();
    fs::write(&path, good.replace("SENDER_THREADS=2", "SENDER_THREADS=3\nNONSENSE=1")).unwrap();
    pair.master.signal(Signal::HUP);
    eventually("it is logged", || pair.master.stderr().contains("unknown parameter \"NONSENSE\""));
    fs::write(&path, good).unwrap();
    let _squatter = TcpListener::bind((pair.master.ip, 1999 + pair.master.port)).unwrap();
    edit(&pair.master, "SENDER_THREADS", "3");
    edit(&pair.master, "PORT", &(1999 + pair.master.port).to_string());
    pair.master.run("ptsconfigure", &["-reload"]).expect_one_line(1, &["did not reload", "already in use"]);
    pair.master.write("file", "still going");
    pair.converge();
    assert_eq!(pair.master.threads("pts-send-").len(), 2);
}

#[test]
fn a_wrong_key_is_named_at_both_ends_and_nothing_arrives() {
    let mut master = Node::new("east", "auto", None);
    let mut stranger = Node::new("west", "auto", None);
    master.set(&format!("SUBORDINATES={}", stranger.address()));
    master.write("secret", "text");
    stranger.start();
    master.start();
    master.await_problem("different set keys; copy set.key");
    master.pts(&["wait", "--timeout", "0.2"]).expect_one_line(4, &["different set keys"]);
    eventually("the other end logs it", || stranger.stderr().contains("different set keys"));
    assert_eq!(fs::read_dir(&stranger.data).unwrap().count(), 0);
}

#[test]
fn a_key_is_rotated_one_node_at_a_time_and_the_old_one_stops_working() {
    let pair = Pair::running("auto", "");
    let old = fs::read_to_string(pair.master.home.join("set.key")).unwrap();
    let new = pair.master.pts(&["keygen"]).stdout;
    let install = |node: &Node, keys: &str| {
        fs::write(node.home.join("set.key"), keys).unwrap();
        node.run("ptsconfigure", &["-reload"]).expect(0, &[]);
    };
    for (step, keys) in [old.clone() + &new, new.clone() + &old, new].iter().enumerate() {
        for (senders, node) in [(2, &pair.replica), (3, &pair.master)] {
            install(node, keys);
            // New streams, so that each step has a handshake.
            pair.master.set(&format!("SENDER_THREADS={senders}"));
            pair.master.write(format!("{step}-{senders}"), "x");
            pair.converge();
        }
    }
    assert!(!pair.master.stderr().contains("different set keys"));
    install(&pair.replica, &old);
    pair.master.await_problem("different set keys");
}

#[test]
fn an_address_on_which_another_daemon_has_the_port_is_not_saved() {
    let other = Node::serving("auto");
    let mut node = Node::new("east", "auto", None);
    let listen = format!("LISTEN={}", other.ip);
    node.run("ptsconfigure", &["-param", &listen]).expect(1, &["already in use"]);
    node.start();
    node.run("ptsconfigure", &["-param", &listen]).expect(1, &["already in use"]);
    node.run("ptsconfigure", &["-param", &format!("LISTEN={}", node.ip)]).expect(0, &[]);
}
