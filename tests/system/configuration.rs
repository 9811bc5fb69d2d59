//! Homes, parameters and keys, and the mistakes that people make with them.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::rig::{Node, Pair, eventually};

#[test]
fn a_bad_parameter_is_named_and_nothing_is_saved() {
    let node = Node::new("east", "auto", None);
    let before = fs::read(node.home.join("pts.conf")).unwrap();
    for (params, words) in [
        ("SENDER_THREADS=2,COMPRESSION_LEVEL=10", ["COMPRESSION_LEVEL", "0 to 9"]),
        ("SENDER_THREADS=0", ["SENDER_THREADS", "1 to 64"]),
        ("COMPRESSION_THREADS=65", ["COMPRESSION_THREADS", "1 to 64"]),
        ("PORT=1,COMPRESION_LEVEL=1", ["COMPRESION_LEVEL", "did you mean COMPRESSION_LEVEL"]),
        ("BANDWIDTH_LIMIT=50", ["BANDWIDTH_LIMIT", "50MB/s"]),
        ("DATA_DIR=a\nb", ["DATA_DIR", "control character"]),
    ] {
        node.run("ptsconfigure", &["-param", params]).expect_one_line(2, &words);
    }
    assert_eq!(fs::read(node.home.join("pts.conf")).unwrap(), before);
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
    assert_eq!(row("SENDER_THREADS"), ["SENDER_THREADS", "4", "1", "1-64"]);
    assert_eq!(row("COMPRESSION_THREADS"), ["COMPRESSION_THREADS", "4", "4", "1-64"]);
    assert_eq!(row("PORT")[1], "52573");
    assert_eq!(
        fs::read_to_string(node.home.join("pts.conf")).unwrap(),
        "# for the WAN\r\nSENDER_THREADS=4 # two a core\r\nSUBORDINATES=a,b\r\n"
    );
}

#[test]
fn init_never_replaces_a_key() {
    let (node, other) = (Node::new("east", "auto", None), Node::new("west", "auto", None));
    let (path, other_path) = (node.home.join("set.key"), other.home.join("set.key"));
    let key = fs::read(&path).unwrap();
    node.run("ptsconfigure", &["-init"]).expect(0, &["keeps the key"]);
    node.run("ptsconfigure", &["-init", "-key", other_path.to_str().unwrap()]).expect_one_line(1, &["never replaced"]);
    assert_eq!(fs::read(&path).unwrap(), key);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn the_daemon_says_why_it_cannot_start() {
    let mut node = Node::new("east", "auto", None);
    let squatter = TcpListener::bind((node.ip, node.port)).unwrap();
    node.run("ptsd", &[]).expect_one_line(1, &["already in use", "PORT="]);
    drop(squatter);
    node.set("DATA_DIR=absent");
    node.run("ptsd", &[]).expect_one_line(1, &["DATA_DIR", "absent", "create or mount"]);
    assert!(!node.home.join("absent").exists());
    node.set("DATA_DIR=.");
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
    let params = format!("SENDER_THREADS=3,PORT={}", 1999 + pair.master.port);
    pair.master
        .run("ptsconfigure", &["-param", &params, "-reload"])
        .expect_one_line(1, &["did not reload", "already in use"]);
    pair.master.write("file", "still going");
    pair.converge();
    assert_eq!(pair.master.threads("pts-send-").len(), 2);
}

#[test]
fn a_wrong_key_is_named_at_both_ends_and_nothing_arrives() {
    let (mut master, mut stranger) = (Node::new("east", "auto", None), Node::new("west", "auto", None));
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
    let (old, new) =
        (fs::read_to_string(pair.master.home.join("set.key")).unwrap(), pair.master.pts(&["keygen"]).stdout);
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
