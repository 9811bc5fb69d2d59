//! Tests links that break, go dark or corrupt data, and several subordinates at once. Runs real daemons behind
//! proxies and in network namespaces.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::process::Signal;

use crate::rig::host::Network;
use crate::rig::proxy::Proxy;
use crate::rig::{MIB, Node, Pair, data, eventually, on_both_backends, trees};

on_both_backends!(
    flipped_bits_in_clear_streams_are_caught,
    connections_cut_at_random_cost_little,
    a_frozen_subordinate_holds_back_no_other
);
on_both_backends!(needs root: a_dark_stream_and_then_a_dark_link_are_survived);

fn flipped_bits_in_clear_streams_are_caught(backend: &str) {
    let mut pair = Pair::new(backend, "ENCRYPTION=off,SENDER_THREADS=2");
    pair.replica.set("ENCRYPTION=off");
    let flips_left = Arc::new(AtomicUsize::new(0));
    let left = flips_left.clone();
    let proxy = Proxy::new(
        &pair.replica,
        2,
        Arc::new(move |port, before, block| {
            if port > 0 && before > MIB && left.fetch_update(Relaxed, Relaxed, |flips| flips.checked_sub(1)).is_ok() {
                block[block.len() / 2] ^= 4;
            }
            true
        }),
    );
    pair.master.set(&format!("SUBORDINATES={}", proxy.address()));
    pair.start();
    for level in [0, 1] {
        pair.master.set(&format!("COMPRESSION_LEVEL={level}"));
        flips_left.store(1, Relaxed);
        pair.cost_of(|| pair.master.put(&level.to_string(), data::lineitem(24 * MIB)));
        assert_eq!(flips_left.load(Relaxed), 0);
    }
    assert!(pair.replica.stderr().contains("does not match its hash"));
}

#[test]
fn data_travels_in_clear_only_if_both_ends_say_so() {
    let mut pair = Pair::new("auto", "");
    let exposed = Arc::new(AtomicBool::new(false));
    let seen = exposed.clone();
    let proxy = Proxy::new(
        &pair.replica,
        0,
        Arc::new(move |_, _, block| {
            seen.fetch_or(block.windows(6).any(|word| word == b"secret"), Relaxed);
            true
        }),
    );
    pair.master.set(&format!("SUBORDINATES={}", proxy.address()));
    pair.start();
    for (ours, theirs) in [("on", "on"), ("off", "on"), ("on", "off"), ("off", "off")] {
        pair.master.set(&format!("ENCRYPTION={ours}"));
        pair.replica.set(&format!("ENCRYPTION={theirs}"));
        pair.cost_of(|| pair.master.put(&format!("secret-{ours}-{theirs}"), "secret".repeat(9000)));
        assert_eq!(exposed.load(Relaxed), (ours, theirs) == ("off", "off"));
    }
}

fn connections_cut_at_random_cost_little(backend: &str) {
    let mut pair = Pair::new(backend, "SENDER_THREADS=4");
    let blocks = AtomicUsize::new(0);
    let cuts = Arc::new(AtomicUsize::new(0));
    let count = cuts.clone();
    let proxy = Proxy::new(
        &pair.replica,
        4,
        Arc::new(move |port, before, _| {
            let odds = if port == 0 { 12 } else { 150 };
            let cut = before > 3000 && fastrand::Rng::with_seed(blocks.fetch_add(1, Relaxed) as u64).usize(..odds) == 0;
            !(cut && count.fetch_add(1, Relaxed) < 12)
        }),
    );
    pair.master.set(&format!("SUBORDINATES={}", proxy.address()));
    for number in 0..200 {
        pair.master.write(number.to_string(), data::noise(number, if number % 50 == 0 { 20 * MIB } else { 5000 }))
    }
    pair.start();
    pair.cost_of(|| ());
    assert!(cuts.load(Relaxed) > 0 && pair.master.sent() < 81 * MIB + cuts.load(Relaxed).min(12) * 32 * MIB);
}

fn a_dark_stream_and_then_a_dark_link_are_survived(backend: &str) {
    let network = Network::new();
    let mut pair = Pair::new(backend, "SENDER_THREADS=4");
    pair.master.launcher = network.launcher(0);
    pair.replica.launcher = network.launcher(1);
    pair.master.set(&format!("SUBORDINATES={}:{},BANDWIDTH_LIMIT=30MB/s", Network::ADDRESSES[1], pair.replica.port));
    for node in [&pair.master, &pair.replica] {
        node.shell(&format!("{} ptsconfigure -param LISTEN=", node.launcher.join(" "))).expect(0, &[]);
    }
    pair.start();
    eventually("all streams are open", || pair.master.peer("streams") == 4);
    network.drop_packets(&format!("tcp dport {}", pair.replica.port + 3));
    pair.cost_of(|| pair.master.put("first", data::noise(1, 30 * MIB)));
    assert!(pair.master.stderr().contains("stream 3 to"));
    eventually("it has moved to the main port", || pair.master.peer("streams") == 4);

    pair.master.put("second", data::noise(2, 30 * MIB));
    network.drop_packets("ip protocol tcp");
    eventually("both ends notice", || {
        pair.master.peer("connected") == false && pair.replica.status()["master"]["connected"] == false
    });
    assert!(pair.master.stderr().contains("silent for 10 s"));
    network.heal();
    pair.cost_of(|| ());
}

fn with_second_subordinate(pair: &Pair, backend: &str) -> Node {
    let mut second = Node::new("north", backend, Some(&pair.master));
    second.start();
    pair.master.set(&format!("SUBORDINATES={},{}", pair.replica.address(), second.address()));
    second
}

fn a_frozen_subordinate_holds_back_no_other(backend: &str) {
    let pair = Pair::running(backend, "COMPRESSION_LEVEL=1,SENDER_THREADS=2");
    pair.cost_of(|| pair.master.write("before/the-second", "x"));
    let second = with_second_subordinate(&pair, backend);
    pair.master.wait();
    pair.replica.signal(Signal::STOP);
    pair.master.put("large", data::noise(1, 150 * MIB));
    pair.master.rename("before", "after");
    eventually("the other has it all", || second.read("after/the-second").is_some());
    pair.master.pts(&["wait", "--timeout", "0.2"]).expect(4, &[]);
    eventually("status shows it", || pair.master.peer("connected") == false);
    pair.replica.signal(Signal::CONT);
    pair.converge();
    trees::assert_same(&pair.master.data, &second.data);

    pair.master.set(&format!("SUBORDINATES={}", pair.replica.address()));
    pair.cost_of(|| pair.master.write("later", "x"));
    assert!(second.read("later").is_none());
}

#[test]
fn subordinates_in_step_share_one_compression() {
    let pair = Pair::running("auto", "COMPRESSION_LEVEL=9,SENDER_THREADS=1");
    let _second = with_second_subordinate(&pair, "auto");
    eventually("both have a stream", || {
        pair.master.status()["subordinates"].as_array().unwrap().iter().all(|peer| peer["streams"] == 1)
    });
    pair.cost_of(|| pair.master.put("lineitem", data::lineitem(24 * MIB)));
    let stages = &pair.master.status()["latency"];
    assert_eq!(["read", "compress", "send"].map(|stage| stages[stage]["count"].as_u64().unwrap()), [24, 24, 48]);
}

#[test]
fn one_node_under_two_addresses_is_refused_once() {
    let pair = Pair::running("auto", "");
    let alias = Proxy::new(&pair.replica, 0, Arc::new(|_, _, _| true));
    pair.master.set(&format!("SUBORDINATES={},{}", alias.address(), pair.replica.address()));
    pair.master.await_problem("list it only once");
}
