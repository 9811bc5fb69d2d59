//! Tests the documented ways of shipping databases, with real databases and real daemons.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::rig::{Node, Pair, data, eventually, host};

const ADD_ROWS: &str = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
    INSERT INTO t SELECT hex(randomblob(40)) FROM n;";

fn sql(database: &Path, statements: &str) -> String {
    host::sh(&format!("sqlite3 '{}' '{statements}'", database.display())).trim().into()
}

/// Starts a transaction that has outgrown the cache, so that its journal is in use.
fn begin(database: &Path, journal_mode: &str) -> Child {
    sql(database, &format!("PRAGMA journal_mode={journal_mode}; CREATE TABLE t(x); INSERT INTO t VALUES (1);"));
    let mut sqlite =
        Command::new("sqlite3").arg(database).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    writeln!(sqlite.stdin.as_ref().unwrap(), "PRAGMA cache_size=10; BEGIN; {ADD_ROWS} SELECT 1;").unwrap();
    BufReader::new(sqlite.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    sqlite
}

fn commit_and_close(mut sqlite: Child) {
    writeln!(sqlite.stdin.take().unwrap(), "COMMIT;").unwrap();
    assert!(sqlite.wait().unwrap().success());
}

#[track_caller]
fn assert_committed(database: &Path) {
    for suffix in ["journal", "wal"] {
        assert!(!database.with_extension(format!("db-{suffix}")).exists(), "the {suffix} is still there");
    }
    assert_eq!(sql(database, "SELECT count(*) FROM t"), "20001");
}

#[test]
fn a_journal_does_not_outlive_its_transaction() {
    for (journal_mode, is_master_running) in [("DELETE", true), ("WAL", true), ("DELETE", false)] {
        let mut pair = Pair::running("auto", "");
        let sqlite = begin(&pair.master.path("a.db"), journal_mode);
        pair.converge_by_waiting();
        if is_master_running {
            commit_and_close(sqlite);
        } else {
            pair.master.stop();
            commit_and_close(sqlite);
            pair.master.start();
        }
        pair.converge();
        assert_committed(&pair.replica.path("a.db"));
        assert!(!is_master_running || pair.replica.kept().is_empty());
    }
}

#[test]
fn many_short_transactions_leave_no_journals_to_keep() {
    let pair = Pair::running("auto", "");
    let inserts = "INSERT INTO t VALUES (1);".repeat(1000);
    pair.cost_of(|| {
        sql(&pair.master.path("a.db"), &format!("CREATE TABLE t(x); {inserts}"));
    });
    assert_eq!(sql(&pair.replica.path("a.db"), "SELECT count(*) FROM t"), "1000");
}

#[test]
fn files_that_only_have_a_journals_name_stay() {
    let pair = Pair::running("auto", "");
    let names = ["sales", "sales-journal", "lone-wal"];
    for name in &names {
        pair.master.write(name, name);
    }
    pair.converge();
    for name in &names[1..] {
        pair.master.remove(name);
    }
    pair.master.wait();
    assert!(names.iter().all(|name| pair.replica.read(name).is_some()));
}

#[test]
fn postgres_signals_go_with_their_originals() {
    let pair = Pair::running("auto", "");
    let names = ["pg/backup_label", "pg/standby.signal", "pg/postmaster.pid"];
    for name in ["pg/PG_VERSION"].iter().chain(&names) {
        pair.master.write(name, "15");
    }
    pair.converge();
    for name in names {
        pair.master.remove(name);
        pair.converge();
    }
}

#[test]
fn deleting_a_backup_file_by_file_takes_nothing_from_its_replica() {
    let pair = Pair::running("auto", "");
    for name in ["backup/backup_label", "backup/PG_VERSION"] {
        pair.master.write(name, "15");
    }
    let mut sqlite = begin(&pair.master.path("backup/a.db"), "WAL");
    sqlite.kill().unwrap();
    sqlite.wait().unwrap();
    pair.converge();
    let log = pair.master.read("backup/a.db-wal").unwrap();
    for name in ["backup_label", "a.db-wal", "a.db", "PG_VERSION"] {
        pair.master.remove(&format!("backup/{name}"));
        pair.master.wait();
    }
    assert!(pair.replica.read("backup/backup_label").is_some());
    assert!(pair.replica.kept() == [log]);
}

#[test]
#[ignore = "needs root"]
fn a_copy_takes_away_a_journal_only_with_its_database() {
    let node = Node::serving("auto");
    sql(&node.scratch().join("a.db"), "CREATE TABLE t(x)");
    node.shell("echo not sent >a.db-wal").expect(0, &[]);
    for name in ["a.db", "a.db-wal"] {
        node.write(name, "the destination's");
    }
    let copy = format!("pts copy a.db {}", node.url(""));
    node.shell(&format!("chattr +i home/data/a.db; {copy}; code=$?; chattr -i home/data/a.db; exit $code"))
        .expect(3, &[]);
    assert!(node.read("a.db-wal").is_some());
    node.shell(&copy).expect(0, &[]);
    assert!(node.read("a.db-wal").is_none());
    node.shell(&format!("pts copy a.db-wal {}; {copy}", node.url(""))).expect(0, &[]);
    assert!(node.read("a.db-wal").is_some());
}

#[test]
fn verify_finds_and_mends_a_journal_that_was_left_behind() {
    let pair = Pair::running("auto", "");
    let sqlite = begin(&pair.master.path("a.db"), "DELETE");
    let journal = pair.master.read("a.db-journal").unwrap();
    commit_and_close(sqlite);
    pair.converge();
    pair.replica.write("a.db-journal", &journal);
    pair.master.pts(&["verify"]).expect(3, &["a.db-journal: only on the replica, where it changes"]);
    pair.master.pts(&["verify", "--repair"]).expect(0, &["a.db-journal: repaired"]);
    assert_committed(&pair.replica.path("a.db"));
    assert!(pair.replica.kept() == [journal]);
}

#[test]
fn a_second_copy_takes_away_the_journal_of_the_first() {
    let node = Node::serving("auto");
    let source = node.scratch().join("source");
    std::fs::create_dir(&source).unwrap();
    let copy = || node.pts(&["copy", source.to_str().unwrap(), &node.url("")]).expect(0, &[]);
    let sqlite = begin(&source.join("a.db"), "DELETE");
    copy();
    commit_and_close(sqlite);
    copy();
    assert_committed(&node.path("source/a.db"));
}

#[test]
fn prune_leaves_a_journal_to_its_database() {
    let pair = Pair::running("auto", "");
    let mut sqlite = begin(&pair.master.path("a.db"), "DELETE");
    sqlite.kill().unwrap();
    sqlite.wait().unwrap();
    data::set_mtime(&pair.master.path("a.db-journal"), data::days_ago(9));
    pair.master.pts(&["prune", "--older-than", "7d"]).expect(0, &["a.db-journal: left", "pruned 0"]);
}

#[test]
fn a_journal_stays_with_a_database_whose_last_change_never_arrived() {
    for (journal_mode, later_work) in [("DELETE", ""), ("WAL", ""), ("DELETE", "INSERT INTO t VALUES (2)")] {
        let mut pair = Pair::running("auto", "");
        let database = pair.master.path("a.db");
        let sqlite = begin(&database, journal_mode);
        pair.converge_by_waiting();
        pair.replica.stop();
        // The master hears at once of the commit, of the journal's delete, and of the close or write after that.
        pair.master.frozen(|| {
            commit_and_close(sqlite);
            sql(&database, later_work);
        });
        pair.master.write("last", vec![0; 8 << 20]);
        eventually("all of that is journalled", || pair.master.peer("bytes_behind").as_u64() >= Some(8 << 20));
        pair.master.remove("a.db");
        pair.replica.start();
        pair.master.wait();
        assert!(pair.replica.read("a.db-shm").is_none(), "the shared memory is still there");
        assert_eq!(sql(&pair.replica.path("a.db"), "PRAGMA integrity_check; SELECT count(*) FROM t"), "ok\n1");
        assert!(journal_mode == "WAL" || pair.replica.read("a.db").unwrap().len() == 8192, "it was not rolled back");
    }
}

#[test]
fn a_copy_that_changes_nothing_leaves_the_destinations_own_commits() {
    let node = Node::serving("auto");
    sql(&node.scratch().join("a.db"), "PRAGMA journal_mode=WAL; CREATE TABLE t(x)");
    let copy = format!("pts copy a.db {}", node.url(""));
    let insert = "sqlite3 home/data/a.db '.dbconfig no_ckpt_on_close on' 'INSERT INTO t VALUES (1)'";
    node.shell(&format!("{copy} && {insert} && {copy}")).expect(0, &["1 unchanged"]);
    assert_eq!(sql(&node.path("a.db"), "SELECT count(*) FROM t"), "1");
}
