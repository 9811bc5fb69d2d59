//! Tests what pts does for a long link: its defaults, its congestion control, what it reports of the path, and the
//! work that subordinates share. Runs real daemons. Rates are left to `bench/wan`.

use std::fs;

use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::rig::host::{Network, sh, with_calls_failing};
use crate::rig::{MIB, Node, Pair, data, eventually, trees};

fn listed_value(node: &Node, name: &str) -> String {
    let listed = node.run("ptsconfigure", &["-list"]).expect(0, &[]).stdout;
    listed.lines().find(|line| line.starts_with(name)).unwrap().split_whitespace().nth(1).unwrap().into()
}

#[test]
fn a_new_home_has_auto_and_a_parameter_that_is_not_set_has_ibms_default() {
    let node = Node::new("east", "auto", None);
    let values = || ["COMPRESSION_LEVEL", "SENDER_THREADS"].map(|name| listed_value(&node, name));
    assert_eq!(values(), ["AUTO", "AUTO"]);
    fs::write(node.home.join("pts.conf"), "").unwrap();
    node.run("ptsconfigure", &["-init"]).expect(0, &[]);
    assert_eq!(values(), ["0", "1"]);
    node.run("ptsconfigure", &["-param", "SENDER_THREADS=many"]).expect_one_line(2, &["1 to 64", "AUTO"]);
}

/// A master and its subordinate on two hosts whose TCP is reno unless a socket asks for another.
fn pair_on_reno(network: &Network, params: &str) -> Pair {
    let mut pair = Pair::new("auto", params);
    pair.master.launcher = network.launcher(0);
    pair.replica.launcher = network.launcher(1);
    pair.master.set(&format!("SUBORDINATES={}:{}", Network::ADDRESSES[1], pair.replica.port));
    for node in [&pair.master, &pair.replica] {
        let inside = node.launcher.join(" ");
        sh(&format!("{inside} sysctl -qw net.ipv4.tcp_congestion_control=reno"));
        node.shell(&format!("{inside} ptsconfigure -param LISTEN=")).expect(0, &[]);
    }
    pair
}

#[test]
#[ignore = "needs root"]
fn auto_streams_need_only_one_port_and_ask_for_bbr_and_report_their_loss() {
    let network = Network::new();
    let mut pair = pair_on_reno(&network, "COMPRESSION_LEVEL=0");
    let port = pair.replica.port;
    network.drop_packets(&format!("tcp dport != {port}"));
    pair.start();
    eventually("the streams are open", || pair.master.peer("streams").as_u64() >= Some(2));
    assert!(!pair.master.stderr().contains("instead of"));

    network.heal();
    network.drop_packets(&format!("tcp dport {port} meta length > 1000 numgen inc mod 20 0"));
    pair.cost_of(|| pair.master.put("large", data::noise(1, 20 * MIB)));
    eventually("status shows the loss", || pair.master.peer("path")["loss"].as_f64() > Some(0.005));
    // Root may load the module, so only a kernel without it stays with reno.
    let has_bbr = fs::read_to_string("/proc/sys/net/ipv4/tcp_available_congestion_control").unwrap().contains("bbr");
    let expected = if has_bbr { "bbr" } else { "reno" };
    assert_eq!(pair.master.peer("path")["congestion_control"], expected);
    pair.master.pts(&["status"]).expect(0, &["round trip", "loss", expected]);
}

#[test]
#[ignore = "needs root"]
fn a_kernel_that_refuses_bbr_stops_nothing() {
    let network = Network::new();
    let mut pair = pair_on_reno(&network, "");
    let is =
        |argument, value| SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value).unwrap();
    let choice = SeccompRule::new(vec![is(1, libc::IPPROTO_TCP as u64), is(2, libc::TCP_CONGESTION as u64)]).unwrap();
    with_calls_failing([(libc::SYS_setsockopt, vec![choice])].into(), libc::EPERM, || {
        pair.start();
        pair.cost_of(|| pair.master.put("large", data::noise(1, 5 * MIB)));
        eventually("status shows it", || pair.master.peer("path")["congestion_control"] == "reno");
    });
}

#[test]
fn a_subordinate_that_falls_behind_for_a_moment_still_shares_every_read() {
    let pair = Pair::running("auto", "COMPRESSION_LEVEL=1");
    let mut others = ["north", "south"].map(|name| Node::new(name, "auto", Some(&pair.master)));
    others.iter_mut().for_each(Node::start);
    let addresses = [&pair.replica, &others[0], &others[1]].map(Node::address);
    pair.master.set(&format!("SUBORDINATES={}", addresses.join(",")));
    eventually("all have streams", || {
        let status = pair.master.status();
        status["subordinates"].as_array().unwrap().iter().filter(|peer| peer["streams"].as_u64() > Some(0)).count() == 3
    });
    let staged = pair.master.scratch().join("staged");
    fs::create_dir(&staged).unwrap();
    fs::write(staged.join("large"), data::noise(1, 60 * MIB)).unwrap();
    for number in 0..1000 {
        fs::write(staged.join(format!("small-{number}")), data::noise(number, 8 << 10)).unwrap();
    }
    let total_bytes = 60 * MIB + 1000 * (8 << 10);
    // A file is shared only once its times can vouch for it.
    std::thread::sleep(std::time::Duration::from_millis(50));

    others[1].signal(rustix::process::Signal::STOP);
    fs::rename(&staged, pair.master.data.join("loads")).unwrap();
    eventually("the first is well ahead", || pair.master.peer("raw_bytes").as_u64() >= Some(50 * MIB as u64));
    others[1].signal(rustix::process::Signal::CONT);
    pair.converge();
    trees::assert_same(&pair.master.data, &others[1].data);
    let paths = &pair.master.status()["zero_copy"];
    let read_bytes = ["cached_read_bytes", "direct_read_bytes"].map(|path| paths[path].as_u64().unwrap());
    assert_eq!(read_bytes.iter().sum::<u64>(), total_bytes as u64);
}
