//! Nothing is given up while its bytes keep moving. Each link here is slow for longer than any limit on silence.

use std::fs;

use crate::rig::pool::{Pool, Throttle};
use crate::rig::{MIB, Node, data};

#[test]
fn a_put_a_get_and_a_move_outlast_a_slow_link() {
    let mut pool = Pool::new(1);
    let throttle = pool.throttle();
    pool.put("lib.old", data::noise(1, 4 * MIB), "COPIES=0,TABLE_REDIST_UP_POLICY=NOREDIST");
    pool.add("");
    let new = data::noise(2, 4 * MIB);
    fs::write(pool.file("new"), &new).unwrap();

    throttle.slow_down(25_000, 24);
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(pool.get("lib.old") == pool.tables["lib.old"]));
        scope.spawn(|| assert_eq!(pool.ok("table put lib.new @new --param COPIES=1").stderr, ""));
        pool.ok("table alter lib.old --param COPIES=1");
    });
    pool.wait();
    assert!(pool.workers.iter().all(|worker| !worker.stderr().contains("a move failed")));
    throttle.slow_down(25_000, 0);
    pool.tables.insert("lib.new".into(), new);
    pool.converge();
}

#[test]
fn a_large_answer_of_etcd_outlasts_a_slow_link() {
    let mut pool = Pool::new(1);
    pool.put("lib.t", b"rows".into(), "COPIES=0");
    // Every command reads all that is under this prefix, where a large pool has a large roster.
    pool.etcd.put("/pts/default/state/padding", &[7; 400_000]).unwrap();
    let throttle = Throttle::new(pool.etcd.address());
    throttle.slow_down(50_000, 10);
    let far = Node::new("far", "auto", Some(&pool.client));
    far.set(&format!("POOL=http://{}", throttle.address));
    far.pts(&["table", "list"]).expect(0, &["lib.t"]);
}
