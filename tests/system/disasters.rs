//! Follows docs/database-logs.md with real PostgreSQL and three nodes, each under a user that is not the database's.

use crate::rig::postgres::{ARCHIVE_GROUP, Postgres};
use crate::rig::{Node, Trio};

const DAEMON_USER: u32 = 64002;

/// The manual's line for a setting, with this node's program and home.
fn documented(setting: &str, node: &Node) -> String {
    let line = include_str!("../../docs/database-logs.md").lines().find(|line| line.starts_with(setting)).unwrap();
    line.replace("'pts ", &format!("'{}/pts --home {} ", node.programs.display(), node.home.display()))
}

fn restore_from(node: &Node, server: &Postgres) -> String {
    let key = server.give(&node.home.join("set.key"));
    let line = documented("restore_command", node).replace("/var/lib/postgresql/set.key", key.to_str().unwrap());
    line.replace("west", &node.address())
}

fn site() -> (Trio, Postgres) {
    let mut trio = Trio::new("PROPAGATE_DELETES=on");
    for node in trio.nodes() {
        node.set(&format!("ARCHIVE_GROUP={ARCHIVE_GROUP}"));
        node.become_user(DAEMON_USER);
    }
    trio.start();
    let primary = Postgres::create_with(&format!("archive_mode = on\n{}", documented("archive_command", &trio.east)));
    primary.query("CREATE TABLE t(x int)");
    (trio, primary)
}

fn commit(server: &Postgres, segments: usize) {
    for _ in 0..segments {
        server.query("INSERT INTO t SELECT generate_series(1, 10000)");
        server.archive_now();
    }
}

#[test]
#[ignore = "needs root"]
fn no_acknowledged_transaction_is_lost_with_the_primary() {
    let (mut trio, primary) = site();
    let mut recovered = primary.base_backup();
    commit(&primary, 1);
    // Each subordinate misses segments that only the other acknowledges.
    trio.north.stop();
    commit(&primary, 2);
    trio.north.start();
    trio.east.wait();
    trio.west.stop();
    commit(&primary, 2);
    drop(primary);
    trio.east.kill();
    trio.west.start();

    trio.west.pts(&["promote"]).expect(0, &[]);
    let settings = format!("{}\n{}", restore_from(&trio.west, &recovered), documented("archive_command", &trio.west));
    recovered.recover(&settings).unwrap();
    assert_eq!(recovered.query("SELECT count(*) FROM t"), "50000");
    commit(&recovered, 1);
    assert!(trio.north.read("wal/00000002.history").is_some());
}

#[test]
#[ignore = "needs root"]
fn a_fetch_that_fails_stops_recovery_instead_of_opening_short() {
    let (trio, primary) = site();
    let mut recovered = primary.base_backup();
    commit(&primary, 4);
    trio.east.wait();
    let last = primary.query("SELECT last_archived_wal FROM pg_stat_archiver");
    drop(primary);
    let settings = restore_from(&trio.west, &recovered);
    trio.west.shell(&format!("chown root home/data/wal/{last}")).expect(0, &[]);
    let log = recovered.recover(&settings).unwrap_err();
    assert!(log.contains(&format!("could not restore file \"{last}\"")), "{log}");
    trio.west.hand_over();
    recovered.recover(&settings).unwrap();
    assert_eq!(recovered.query("SELECT count(*) FROM t"), "40000");
}

#[test]
#[ignore = "needs root"]
fn a_database_is_recovered_to_before_a_mistake_from_an_archive_that_was_deleted() {
    let (trio, primary) = site();
    let mut recovered = primary.base_backup();
    commit(&primary, 2);
    let before_drop = primary.query("SELECT clock_timestamp()");
    primary.query("DROP TABLE t");
    primary.archive_now();
    drop(primary);
    trio.east.wait();
    let before_delete = humantime::format_rfc3339_micros(std::time::SystemTime::now());
    trio.east.shell("rm -rf home/data/wal; pts wait").expect(0, &[]);
    assert!(!trio.west.path("wal").exists());
    let settings = restore_from(&trio.west, &recovered).replace("%p", &format!("%p --at {before_delete}"));
    recovered.recover(&format!("{settings}\nrecovery_target_time = '{before_drop}'\narchive_mode = off")).unwrap();
    assert_eq!(recovered.query("SELECT count(*) FROM t"), "20000");
}
