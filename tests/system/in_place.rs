//! Tests files that are written in place and never hold still, and the patches that the replica makes in place.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::rig::host::{self, Disk, Trace};
use crate::rig::mounts::Mounted;
use crate::rig::postgres::Postgres;
use crate::rig::writer::Writer;
use crate::rig::{MIB, Node, Pair, data, eventually, trees};

fn open_for_writing(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

fn inode_of(node: &Node, name: &str) -> u64 {
    fs::metadata(node.path(name)).unwrap().ino()
}

fn is_inconsistent(node: &Node, name: &str) -> bool {
    node.status()["inconsistent_files"].as_array().unwrap().iter().any(|path| path == name)
}

/// Calls `step` with rising numbers until `watch` returns.
fn while_writing(mut step: impl FnMut(u64) + Send, watch: impl FnOnce()) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| (1..).take_while(|_| !is_done.load(Relaxed)).for_each(&mut step));
        let _stop = StopOnDrop(&is_done);
        watch();
    });
}

fn pair_with_table() -> Pair {
    let pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.put("table", data::noise(1, 8 * MIB)));
    pair
}

fn change_a_page(pair: &Pair, seed: u64) {
    open_for_writing(&pair.master.path("table")).write_all_at(&data::noise(seed, 8192), 3 * MIB as u64).unwrap();
}

#[test]
fn only_a_file_that_was_written_in_place_is_patched_in_place() {
    let pair = pair_with_table();
    let first = File::open(pair.replica.path("table")).unwrap();
    assert_eq!(pair.cost_of(|| change_a_page(&pair, 2)), 8192);
    assert_eq!(inode_of(&pair.replica, "table"), first.metadata().unwrap().ino());

    let mut replaced = pair.master.read("table").unwrap();
    replaced[MIB] ^= 1;
    pair.cost_of(|| pair.master.put("table", replaced));
    assert_ne!(inode_of(&pair.replica, "table"), first.metadata().unwrap().ino());

    let snapshot = pair.replica.scratch().join("snapshot");
    fs::hard_link(pair.replica.path("table"), &snapshot).unwrap();
    let before = fs::read(&snapshot).unwrap();
    change_a_page(&pair, 3);
    pair.converge();
    assert!(fs::read(&snapshot).unwrap() == before);
}

#[test]
fn a_master_that_has_restarted_still_knows_which_files_are_written_in_place() {
    for is_replaced in [false, true] {
        let mut pair = pair_with_table();
        let first = File::open(pair.replica.path("table")).unwrap();
        pair.master.stop();
        pair.master.start();
        pair.master.wait();
        pair.master.frozen(|| {
            if is_replaced {
                pair.master.put("table", pair.master.read("table").unwrap());
            }
            change_a_page(&pair, 2);
        });
        pair.converge();
        assert_eq!(inode_of(&pair.replica, "table") != first.metadata().unwrap().ino(), is_replaced);
    }
}

#[test]
fn a_replica_that_was_changed_behind_its_master_gets_no_blind_patch() {
    let pair = pair_with_table();
    data::flip_quietly(&pair.replica.path("table"), MIB);
    change_a_page(&pair, 2);
    pair.converge();
    assert_eq!(pair.replica.kept().len(), 1);
}

#[test]
#[ignore = "needs root"]
fn a_file_system_that_can_clone_gets_a_new_file_and_shares_its_blocks() {
    let mut pair = Pair::new("auto", "");
    let image = pair.replica.scratch().join("image").display().to_string();
    host::sh(&format!("truncate -s 320M '{image}'; mkfs.xfs -q -m reflink=1 '{image}'"));
    let _mounted = Mounted::new(&format!("mount -o loop '{image}'"), &pair.replica.data);
    pair.start();
    pair.cost_of(|| pair.master.put("table", data::noise(1, 32 * MIB)));
    let old = File::open(pair.replica.path("table")).unwrap();
    let free_bytes = || pair.replica.status()["free_bytes"].as_u64().unwrap();
    let free_before = free_bytes();
    pair.cost_of(|| change_a_page(&pair, 2));
    assert_ne!(inode_of(&pair.replica, "table"), old.metadata().unwrap().ino());
    assert!(free_before.saturating_sub(free_bytes()) < 4 * MIB as u64);
}

/// Returns with the replica dead and its table half patched, and the master frozen.
fn kill_in_mid_patch(mut pair: Pair) -> Pair {
    let table = pair.replica.path("table").display().to_string();
    let killing = ["-e", "trace=pwrite64", "-P", &table, "-e", "inject=pwrite64:signal=KILL:when=2"];
    let trace = Trace::attach(pair.replica.pid(), pair.replica.scratch(), &killing);
    let old = pair.master.read("table").unwrap();
    pair.master.frozen(|| {
        let file = open_for_writing(&pair.master.path("table"));
        for chunk in 1..4 {
            file.write_all_at(b"changed", chunk * MIB as u64).unwrap();
        }
    });
    eventually("the replica dies", || pair.replica.pts(&["status"]).code != 0);
    trace.kill();
    pair.replica.kill();
    pair.master.freeze();
    let mixed = pair.replica.read("table");
    assert!(mixed != Some(old) && mixed != pair.master.read("table"));
    pair
}

#[test]
#[ignore = "needs root"]
fn an_unfinished_patch_is_not_made_over_later_changes() {
    let mut pair = kill_in_mid_patch(pair_with_table());
    for journal in trees::files_under(&pair.replica.path(".nzptstmp")) {
        data::set_mtime(&journal, data::days_ago(1));
    }
    pair.replica.write("table", "restored");
    pair.replica.start();
    assert_eq!(pair.replica.read("table").unwrap(), b"restored");
    assert!(pair.replica.stderr().contains("the patch is kept"));
}

#[test]
#[ignore = "needs root"]
fn a_patch_that_is_cut_short_is_finished_at_the_next_start() {
    let mut pair = kill_in_mid_patch(pair_with_table());
    pair.replica.start();
    assert!(pair.replica.read("table") == pair.master.read("table"));
    pair.master.thaw();
    pair.cost_of(|| ());
}

#[test]
#[ignore = "needs root"]
fn a_power_cut_in_mid_patch_leaves_the_new_version_once_the_daemon_has_started() {
    let disk = Disk::new(64);
    let mut pair = Pair::new("auto", "");
    pair.replica.move_data_to(&disk.path());
    pair.start();
    pair.cost_of(|| pair.master.put("table", data::noise(1, 8 * MIB)));
    let old = pair.master.read("table");
    let mut pair = kill_in_mid_patch(pair);
    // The kernel may write a page back at any time, so the half that was made is on the disk.
    File::open(pair.replica.path("table")).unwrap().sync_data().unwrap();
    disk.cut_power();
    disk.unmount();
    disk.mount();
    assert!(![old, pair.master.read("table")].contains(&pair.replica.read("table")));
    pair.replica.start();
    assert!(pair.replica.read("table") == pair.master.read("table"));
    pair.master.thaw();
    pair.cost_of(|| ());
}

#[test]
#[ignore = "needs root"]
fn the_journal_is_durable_before_a_patch_and_the_patch_before_the_journal_goes() {
    let pair = pair_with_table();
    let calls = ["-e", "trace=fsync,fdatasync,renameat,renameat2,pwrite64,unlinkat"];
    let trace = Trace::attach(pair.replica.pid(), pair.replica.scratch(), &calls);
    pair.cost_of(|| change_a_page(&pair, 2));
    let trace = trace.finish();
    let mut lines = trace.lines();
    for (call, argument) in [
        ("fdatasync(", ".nzptstmp/temporary"),
        ("renameat", "redo1-"),
        ("fsync(", ".nzptstmp>"),
        ("pwrite64(", "data/table>"),
        ("fdatasync(", "data/table>"),
        ("unlinkat(", "redo1-"),
        ("fsync(", ".nzptstmp>"),
        ("fdatasync(", "ledger.redb"),
    ] {
        assert!(lines.any(|line| line.contains(call) && line.contains(argument)), "no {call}{argument} in {trace}");
    }
}

#[test]
fn a_preallocated_segment_arrives_while_it_is_written_and_costs_its_writes() {
    let pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.put("segment", vec![0; 16 * MIB]));
    let segment = open_for_writing(&pair.master.path("segment"));
    let sent_before = pair.master.sent();
    let mut written = 0;
    let write_record = |number: u64| {
        segment.write_all_at(&data::noise(number, 512), number * 512).unwrap();
        written += 512;
        std::thread::sleep(Duration::from_millis(10));
    };
    while_writing(write_record, || {
        let has_arrived = |replica: Vec<u8>| replica[100 * 512..101 * 512] == data::noise(100, 512);
        eventually("a record arrives", || pair.replica.read("segment").is_some_and(has_arrived));
    });
    trees::await_same(&pair.master.data, &pair.replica.data);
    assert!(pair.master.sent() - sent_before <= 2 * written);
}

#[test]
fn writes_through_a_mapping_arrive_while_it_stays_open() {
    let pair = pair_with_table();
    let mut writer = Writer::mapping(&pair.master.path("table"));
    for offset in [MIB, 5 * MIB, 5 * MIB + 1] {
        writer.flip(offset);
        eventually("the write arrives", || pair.replica.read("table") == pair.master.read("table"));
    }
}

#[test]
fn a_file_that_never_holds_still_is_flagged_until_it_does() {
    let mut pair = Pair::new("auto", "");
    pair.master.write("ring", data::noise(1, 8 * MIB));
    let ring = open_for_writing(&pair.master.path("ring"));
    let stamp = |number: u64| {
        for offset in [100, 7 * MIB as u64 + 100] {
            ring.write_all_at(&number.to_le_bytes(), offset).unwrap();
        }
    };
    while_writing(stamp, || {
        pair.start();
        // A writer that is descheduled lets a consistent version through, so any moment may be the wrong one.
        eventually("a torn version outlasts both daemons", || {
            if !is_inconsistent(&pair.master, "ring") {
                return false;
            }
            pair.master.kill();
            pair.replica.kill();
            pair.replica.start();
            let is_flagged = is_inconsistent(&pair.replica, "ring");
            let arrived = pair.replica.read("ring").unwrap();
            let [first, last] =
                [100, 7 * MIB + 100].map(|at| u64::from_le_bytes(*arrived[at..].first_chunk().unwrap()));
            assert!(is_flagged || first.wrapping_sub(last) <= 1, "{first} and {last} are a silent mix");
            pair.master.start();
            is_flagged
        });
    });
    trees::await_same(&pair.master.data, &pair.replica.data);
    eventually("the flag goes", || !is_inconsistent(&pair.replica, "ring") && !is_inconsistent(&pair.master, "ring"));
}

#[test]
fn a_sqlite_database_with_its_log_is_sound_whenever_it_is_not_flagged() {
    let pair = Pair::running("auto", "");
    let mut writer = Writer::database(&pair.master.path("app.db"));
    let copy = pair.replica.scratch().join("copy");
    let rows_on_the_replica = || {
        let [data, copy] = [&pair.replica.data, &copy].map(|path| path.display());
        let check = "sqlite3 app.db 'pragma integrity_check; select count(*) from item'";
        host::sh(&format!(
            "rm -rf '{copy}'; mkdir '{copy}'; cd '{copy}'; cp '{data}'/app.db '{data}'/app.db-wal .; {check}"
        ))
    };
    for round in 1..=3 {
        writer.commit_rows(1500);
        eventually("the replica is equal and consistent", || {
            ["app.db", "app.db-wal"]
                .iter()
                .all(|name| pair.replica.read(name) == pair.master.read(name) && !is_inconsistent(&pair.replica, name))
        });
        assert_eq!(rows_on_the_replica().trim(), format!("ok\n{}", round * 1500));
    }
}

#[test]
#[ignore = "needs root"]
fn postgresql_recovers_every_commit_before_the_last_wait_from_its_replicated_log() {
    let mut pair = Pair::new("auto", "");
    let primary = Postgres::create();
    primary.query("create table item(id bigserial, filler text)");
    let backup = primary.base_backup();
    pair.master.move_data_to(&primary.data().join("pg_wal"));
    pair.start();

    let load = primary.run_again_and_again("insert into item(filler) values (repeat(md5(random()::text), 40))");
    let count = |server: &Postgres| server.query("select count(*) from item").parse::<u64>().unwrap();
    eventually("rows come", || count(&primary) > 500);
    primary.query("select pg_switch_wal()");
    let switched_at = count(&primary);
    eventually("rows come in the next segment", || count(&primary) > switched_at + 500);
    let ids = primary.query("select count(*), max(id) from item");
    pair.master.wait();
    pair.master.kill();
    drop((primary, load));
    pair.replica.stop();

    let recovered = backup.recover_with(&pair.replica.data);
    let (committed, highest) = ids.split_once('|').unwrap();
    let found = recovered.query(&format!("select count(*) from item where id <= {highest}"));
    assert_eq!(found, committed);
}
