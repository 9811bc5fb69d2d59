//! An etcd that is out of space takes only reads and deletes.

use std::fs;

use crate::rig::etcd::{Etcd, Gate};
use crate::rig::pool::Pool;
use crate::rig::{MIB, data, eventually, fresh_address};

fn small_etcd() -> Etcd {
    let mut etcd = Etcd::new();
    etcd.options.push("--quota-backend-bytes=2000000".into());
    etcd.start();
    etcd
}

fn pool_with_tables(etcd: Etcd, url: String) -> Pool {
    let mut pool = Pool::around(etcd, format!("POOL={url}"));
    for _ in 0..3 {
        pool.add("");
    }
    pool.put("lib.kept", data::noise(1, MIB), "COPIES=1");
    pool.put("lib.dropped", data::noise(2, MIB), "COPIES=1");
    pool.wait();
    pool
}

/// Fills etcd with another user's keys, which no compaction frees.
fn fill(etcd: &Etcd) {
    let refusal = (0..).find_map(|number| etcd.put(&format!("/other/{number}"), &[7; 200_000]).err()).unwrap();
    assert!(refusal.contains("space exceeded"), "{refusal}");
}

fn make_room(etcd: &mut Etcd) {
    etcd.kill();
    etcd.options.clear();
    etcd.start();
    etcd.control("alarm disarm");
}

fn read_and_drop(pool: &mut Pool) {
    pool.ok("pool status").expect(0, &["etcd is out of space", "alarm disarm"]);
    pool.client.pts(&["doctor"]).expect(1, &["etcd is out of space"]);
    pool.run("table put lib.new @source").expect_one_line(1, &["out of space"]);
    pool.check_tables();
    pool.ok("table drop lib.dropped").expect(0, &["once it has room"]);
    pool.tables.remove("lib.dropped");
    pool.check_tables();
}

#[test]
fn tables_can_be_read_and_dropped_and_the_drop_is_finished_later() {
    let etcd = small_etcd();
    let url = etcd.url();
    let mut pool = pool_with_tables(etcd, url);
    fill(&pool.etcd);
    read_and_drop(&mut pool);

    // The workers get no lease now, and only their disks know of the drop.
    for worker in &mut pool.workers {
        worker.stop();
        worker.start();
    }
    pool.check_tables();
    make_room(&mut pool.etcd);
    pool.converge();
    assert_eq!(pool.status()["catalogue_problems"], serde_json::json!([]));
}

#[test]
fn tables_can_be_read_and_dropped_in_an_etcd_that_refuses_every_transaction() {
    let etcd = small_etcd();
    let gate = Gate::new(&etcd);
    let mut pool = pool_with_tables(etcd, gate.url());
    fill(&pool.etcd);
    gate.refuse_transactions();
    read_and_drop(&mut pool);
}

#[test]
fn a_snapshot_does_not_undo_a_drop_made_while_etcd_was_full() {
    let etcd = small_etcd();
    let url = etcd.url();
    let mut pool = pool_with_tables(etcd, url);
    fill(&pool.etcd);
    pool.etcd.control("snapshot save before");
    read_and_drop(&mut pool);
    pool.etcd.options.clear();
    pool.etcd.come_back(Some("before"));
    pool.etcd.control("alarm disarm");
    eventually("the pool is frozen", || pool.status()["frozen"].is_string());
    pool.ok("pool recover");
    pool.converge();
}

#[test]
fn a_move_that_cannot_go_on_suspends_no_read() {
    let etcd = small_etcd();
    let url = etcd.url();
    let mut pool = pool_with_tables(etcd, url);
    pool.ok("pool set GLOBAL_TABLE_AUTO_BALANCE=true");
    pool.put("lib.large", data::noise(3, 12 * MIB), "COPIES=1");
    // Nobody reaches the new worker, so the move to it does not end.
    pool.add(&format!("ADVERTISE={}", fresh_address()));
    fill(&pool.etcd);
    pool.ok("table get lib.kept @back").expect(0, &["lifted, because etcd is out of space"]);
    assert!(fs::read(pool.file("back")).unwrap() == pool.tables["lib.kept"]);
}
