//! Tests that pts needs no system call that RHEL 8 lacks, by running it under a seccomp filter.

use std::fs;

use crate::copy::sample_tree;
use crate::rig::{MIB, Node, Pair, data, host, trees};

#[test]
fn replication_and_its_commands_work_on_linux_4_18() {
    host::with_the_calls_of_linux_4_18(|| {
        let pair = Pair::running("auto", "COMPRESSION_LEVEL=1,SENDER_THREADS=2,PROPAGATE_DELETES=on");
        assert_eq!(pair.master.status()["io_backend"], "epoll");
        sample_tree(&pair.master.path("tree"));
        pair.converge();
        pair.master.append("tree/lineitem", "a tail");
        pair.master.rename("tree/deep", "moved");
        pair.master.remove("tree/link");
        pair.converge();
        pair.master.pts(&["verify"]).expect(0, &[]);
        data::set_mtime(&pair.master.path("tree/lineitem"), data::days_ago(3));
        pair.converge();
        pair.master.pts(&["prune", "--older-than", "1d"]).expect(0, &[]);
        assert!(pair.master.read("tree/lineitem").is_none());
    });
}

#[test]
fn copies_and_tables_work_on_linux_4_18() {
    host::with_the_calls_of_linux_4_18(|| {
        let mut node = Node::new("west", "auto", None);
        node.set("POOL=embedded");
        node.start();
        let local = |name: &str| format!("{}/{name}", node.scratch().display());
        let remote = format!("pts://{}/tree/", node.address());
        sample_tree(local("source").as_ref());
        node.pts(&["copy", &local("source/"), &remote]).expect(0, &[]);
        node.pts(&["copy", &remote, &local("back")]).expect(0, &[]);
        trees::assert_same(local("source").as_ref(), local("back").as_ref());

        let table = data::lineitem(2 * MIB + 5);
        fs::write(local("table"), &table).unwrap();
        node.pts(&["table", "put", "lib.t", &local("table"), "--param", "COPIES=0"]).expect(0, &[]);
        node.pts(&["table", "get", "lib.t", &local("got")]).expect(0, &[]);
        assert!(fs::read(local("got")).unwrap() == table);
    });
}
