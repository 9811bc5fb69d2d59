//! Tests a master, a relay and a node behind the relay, as real daemons.

use crate::rig::proxy::Proxy;
use crate::rig::{MIB, Node, data, eventually, on_both_backends, trees};

on_both_backends!(a_relay_passes_on_every_kind_of_change, kills_and_cuts_along_a_chain_lose_nothing);

struct Chain {
    master: Node,
    relay: Node,
    leaf: Node,
    to_relay: Proxy,
    to_leaf: Proxy,
}

impl Chain {
    fn running(backend: &str, params: &str) -> Self {
        let mut master = Node::new("east", backend, None);
        let mut relay = Node::new("hub", backend, Some(&master));
        let mut leaf = Node::new("west", backend, Some(&master));
        let to_relay = Proxy::plain(&relay);
        let to_leaf = Proxy::plain(&leaf);
        master.set(&format!("SUBORDINATES={},{params}", to_relay.address()));
        relay.set(&format!("RELAY_TO={}", to_leaf.address()));
        [&mut leaf, &mut relay, &mut master].into_iter().for_each(Node::start);
        master.wait();
        Self { master, relay, leaf, to_relay, to_leaf }
    }

    #[track_caller]
    fn converge(&self) {
        self.master.wait();
        for node in [&self.relay, &self.leaf] {
            trees::assert_same_files(&self.master.data, &node.data);
            assert_eq!(node.kept().len(), 0);
        }
    }

    fn leaf_status(&self) -> serde_json::Value {
        self.master.status()["subordinates"][1].clone()
    }
}

fn a_relay_passes_on_every_kind_of_change(backend: &str) {
    let chain = Chain::running(backend, "PROPAGATE_DELETES=on");
    let Chain { master, leaf, .. } = &chain;
    master.write("loads/large", data::noise(1, 5 * MIB));
    master.write("loads/small", "small");
    master.append("log", "first\n");
    std::os::unix::fs::symlink("log", master.path("latest")).unwrap();
    chain.converge();

    let before = leaf.received();
    master.rename("loads", "loaded");
    master.rename("log", "log.1");
    master.append("log", "second\n");
    master.remove("loaded/small");
    leaf.await_file("log", "second\n");
    chain.converge();
    assert!(leaf.received() - before < 100, "a rename sent data");
}

#[test]
fn a_commit_never_overtakes_its_load_behind_a_relay() {
    let Chain { master, leaf, .. } = &Chain::running("auto", "");
    let size_of = |round: usize| if round.is_multiple_of(4) { 3 * MIB } else { 5000 };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..40 {
                master.put(&format!("load{round}"), data::noise(round as u64, size_of(round)));
                master.put(&format!("commit{round}"), "");
            }
        });
        for round in 0..40 {
            eventually("the commit arrived", || leaf.path(format!("commit{round}")).exists());
            assert_eq!(leaf.read(&format!("load{round}")).map(|load| load.len()), Some(size_of(round)));
        }
    });
    assert_eq!(leaf.events().len(), 80);
    assert_eq!(leaf.events()[..3], ["load0", "commit0", "load1"]);
}

#[test]
fn a_large_file_goes_on_before_the_relay_has_all_of_it() {
    let chain = Chain::running("auto", "BANDWIDTH_LIMIT=4MB/s");
    let Chain { master, relay, leaf, .. } = &chain;
    master.put("large", data::noise(1, 64 * MIB));
    eventually("the leaf has some of it", || leaf.received() >= 4 * MIB);
    assert!(!relay.path("large").exists() && !leaf.path("large").exists());
    master.set("BANDWIDTH_LIMIT=");
    chain.converge();
    assert!(leaf.received() < 67 * MIB, "what went ahead was sent again");
}

fn kills_and_cuts_along_a_chain_lose_nothing(backend: &str) {
    let mut chain = Chain::running(backend, "PROPAGATE_DELETES=on");
    let mut random = fastrand::Rng::with_seed(5);
    let mut loads = Vec::new();
    for round in 0..10 {
        loads.push(format!("load{round}"));
        chain.master.put(&loads[round], data::noise(round as u64, random.usize(1..6 * MIB)));
        chain.master.append("log", data::noise(round as u64, 30_000));
        match round % 5 {
            0 => chain.relay.crash(),
            1 => chain.leaf.crash(),
            2 => chain.to_leaf.set_cut(true),
            3 => chain.to_relay.set_cut(true),
            _ => [&chain.to_relay, &chain.to_leaf].iter().for_each(|link| link.set_cut(false)),
        }
        let log = chain.master.read("log").unwrap();
        assert!(log.starts_with(&chain.leaf.read("log").unwrap_or_default()));
    }
    chain.converge();
    let mut arrived = chain.leaf.events();
    arrived.sort();
    assert_eq!(arrived, loads);
}

#[test]
fn what_a_person_does_on_a_relay_goes_no_further() {
    let chain = Chain::running("auto", "PROPAGATE_DELETES=on");
    let Chain { master, relay, leaf, .. } = &chain;
    master.put("edited", "the master's");
    master.put("removed", "the master's");
    master.put("renamed", "the master's");
    chain.converge();
    relay.write("edited", "a person's");
    relay.write("local", "a person's");
    relay.remove("removed");
    relay.rename("renamed", "elsewhere");
    master.put("marker", "");
    leaf.await_file("marker", "");
    master.wait();
    trees::assert_same_files(&master.data, &leaf.data);
    assert_eq!(relay.kept(), [b"a person's"]);
    assert_eq!(leaf.kept().len(), 0);
    assert_eq!(leaf.events(), ["edited", "removed", "renamed", "marker"]);
}

#[test]
fn waits_quorums_and_prunes_count_the_node_behind_a_relay() {
    let mut chain = Chain::running("auto", "");
    let leaf = chain.leaf_status();
    assert_eq!((&leaf["name"], &leaf["connected"]), (&"west".into(), &true.into()));
    assert_eq!(leaf["via"][0], chain.to_relay.address());
    chain.master.pts(&["status", "--check"]).expect(0, &["OK"]);

    chain.leaf.kill();
    let Chain { master, relay, .. } = &chain;
    master.put("load", "rows");
    data::set_mtime(&master.path("load"), data::days_ago(9));
    master.pts(&["wait", "--quorum", "1", "--timeout", "90"]).expect(0, &[]);
    master.pts(&["wait", "--on", "hub", "--timeout", "90"]).expect(0, &[]);
    for more in [&[][..], &["--quorum", "2"], &["--on", "west"]] {
        master.pts(&[&["wait", "--timeout", "1"], more].concat()).expect(4, &[&chain.to_leaf.address()]);
    }
    eventually("the master sees the lag", || chain.leaf_status()["bytes_behind"] == 4);
    master.pts(&["status", "--check"]).expect(1, &[&chain.to_leaf.address()]);
    master.pts(&["prune", "--older-than", "7d"]).expect(1, &[]);
    assert!(master.path("load").exists() && relay.path("load").exists());

    chain.leaf.start();
    chain.converge();
    let Chain { master, relay, leaf, .. } = &chain;
    data::flip_quietly(&leaf.path("load"), 1);
    master.pts(&["verify"]).expect(3, &["load"]);
    master.pts(&["verify", "--repair"]).expect(0, &[]);
    assert_eq!(leaf.read("load").unwrap(), b"rows");
    for node in [master, relay, leaf] {
        eventually("the file is pruned", || {
            node.pts(&["prune", "--older-than", "7d"]).expect(0, &[]);
            !node.path("load").exists()
        });
        assert!(std::ptr::eq(node, leaf) || leaf.path("load").exists(), "a prune was passed on");
    }
}

#[test]
fn a_loop_of_relays_is_refused() {
    let chain = Chain::running("auto", "");
    for above in [&chain.relay, &chain.master] {
        chain.leaf.set(&format!("RELAY_TO={}", above.address()));
        chain.leaf.await_problem("loop");
    }
    chain.leaf.set("RELAY_TO=");
    chain.master.put("load", "rows");
    chain.converge();
}

#[test]
fn the_master_pauses_a_node_behind_a_relay() {
    let chain = Chain::running("auto", "");
    let Chain { master, relay, leaf, .. } = &chain;
    master.pts(&["pause", "west"]).expect(0, &["paused"]);
    master.put("load", "rows");
    relay.await_file("load", "rows");
    assert_eq!(chain.leaf_status()["paused"], true);
    master.pts(&["wait", "--timeout", "1"]).expect(4, &["paused"]);
    assert!(!leaf.path("load").exists());
    master.pts(&["resume", "west"]).expect(0, &[]);
    chain.converge();
}

#[test]
fn a_relays_hook_takes_a_file_only_once_it_is_passed_on() {
    let chain = Chain::running("auto", "");
    let Chain { master, relay, leaf, to_leaf, .. } = &chain;
    relay.set("ON_ARRIVAL=rm");
    to_leaf.set_cut(true);
    master.put("load", "rows");
    eventually("the hook waits", || relay.status()["hook"]["problem"].is_string());
    assert!(relay.path("load").exists());
    to_leaf.set_cut(false);
    eventually("the hook has run", || !relay.path("load").exists());
    master.wait();
    assert_eq!(leaf.read("load").unwrap(), b"rows");
    leaf.remove("load");
    master.try_wait().expect(3, &["load", "consumed"]);
}

#[test]
fn making_a_subordinate_a_master_by_mistake_gets_a_warning() {
    let Chain { leaf, .. } = &Chain::running("auto", "");
    leaf.run("ptsconfigure", &["-param", "SUBORDINATES=127.0.0.1:9"])
        .expect(0, &["take nothing more from hub", "RELAY_TO"]);
}
