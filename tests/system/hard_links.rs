//! Tests that the names of one file stay one file, in a copy and in replication.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::Value;

use crate::copy_flags::output;
use crate::rig::{MIB, Node, Pair, data};

#[track_caller]
fn assert_linked(node: &Node, names: &[&str]) {
    let found: Vec<_> = names.iter().map(|name| fs::metadata(node.path(name)).unwrap().ino()).collect();
    assert!(found.iter().all(|inode| *inode == found[0]), "{names:?} are {found:?}");
}

fn link(node: &Node, name: &str, further: &str) {
    fs::hard_link(node.path(name), node.path(further)).unwrap();
}

/// A file that the master finds open for writing is not linked.
fn append(node: &Node, name: &str) {
    node.frozen(|| drop(output(node, &format!("echo more >>$D/{name}"))));
}

#[test]
fn a_copy_sends_a_linked_file_once() {
    let node = Node::serving("auto");
    fs::write(node.scratch().join("a"), data::noise(1, MIB)).unwrap();
    output(&node, "mkdir -p src/dir; mv a src/dir; ln src/dir/a src/b; ln src/b src/c");
    for (places, top) in [("src/ $W/push", "push"), ("$W/push/ $D/pull", "pull")] {
        for bytes in [MIB, 0] {
            let report: Value = serde_json::from_str(&output(&node, &format!("pts copy --json {places}"))).unwrap();
            assert_eq!(report["raw_bytes"], bytes);
            assert_linked(&node, &[&format!("{top}/dir/a"), &format!("{top}/b"), &format!("{top}/c")]);
        }
    }
}

#[test]
fn a_replica_keeps_names_linked_through_changes() {
    let mut pair = Pair::new("auto", "PROPAGATE_DELETES=on");
    fs::create_dir_all(&pair.master.data).unwrap();
    pair.master.write_by_child("a", data::noise(1, MIB));
    link(&pair.master, "a", "b");
    pair.start();
    let settle = |pair: &Pair, names: &[&str]| {
        pair.converge_by_waiting();
        assert_linked(&pair.replica, names);
        assert_eq!(pair.replica.kept().len(), 0);
    };
    settle(&pair, &["a", "b"]);
    assert_eq!(pair.master.sent(), MIB);
    assert_eq!(pair.cost_of(|| link(&pair.master, "a", "c")), 0);
    settle(&pair, &["a", "b", "c"]);
    append(&pair.master, "b");
    settle(&pair, &["a", "b", "c"]);
    append(&pair.master, "a");
    settle(&pair, &["a", "b", "c"]);
    fs::set_permissions(pair.master.path("c"), fs::Permissions::from_mode(0o600)).unwrap();
    settle(&pair, &["a", "b", "c"]);
    pair.master.remove("a");
    settle(&pair, &["b", "c"]);
    append(&pair.master, "c");
    settle(&pair, &["b", "c"]);

    pair.master.stop();
    pair.replica.crash();
    output(&pair.master, "echo more >>$D/b; ln $D/c $D/d");
    pair.master.start();
    settle(&pair, &["b", "c", "d"]);
    pair.master.put("b", "a file of its own");
    settle(&pair, &["c", "d"]);

    let mut late = Node::new("north", "auto", Some(&pair.master));
    late.start();
    pair.master.set(&format!("SUBORDINATES={}", late.address()));
    pair.replica = late;
    settle(&pair, &["c", "d"]);
}
