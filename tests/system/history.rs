//! Tests a subordinate's history, `pts history` and `pts restore`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

use serde_json::Value;

use crate::rig::host::{self, Disk};
use crate::rig::mounts::Mounted;
use crate::rig::{MIB, Node, Pair, data, eventually, trees};

/// A moment at which the replica has everything.
fn moment(pair: &Pair) -> String {
    pair.master.wait();
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}

fn history_bytes(node: &Node) -> usize {
    let files = trees::files_under(&node.path(".nzptshistory"));
    files.iter().filter_map(|file| file.metadata().ok()).map(|found| found.blocks() as usize * 512).sum()
}

#[track_caller]
fn restored(node: &Node, path: &str, at: &str) -> Vec<u8> {
    node.shell(&format!("rm -f out; pts restore '{path}' out --at '{at}'")).expect(0, &[]);
    fs::read(node.scratch().join("out")).unwrap()
}

#[test]
fn each_mistake_on_the_master_can_be_undone() {
    let mut pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    let names = ["cut", "overwritten", "renamed-over", "dir/small", "dir/deep/large"];
    let contents = |name: &str| data::noise(name.len() as u64, if name.ends_with("large") { 3 * MIB } else { 5000 });
    names.iter().for_each(|name| pair.master.write(name, contents(name)));
    pair.master.shell("cd home/data; ln -s small dir/link; chmod 750 dir; cp -a . ../../before").expect(0, &[]);
    let before = moment(&pair);
    let mistakes = ": >cut; echo oops >overwritten; echo x >x; pts wait; mv x renamed-over; rm -rf dir";
    pair.master.shell(&format!("cd home/data; {mistakes}")).expect(0, &[]);
    pair.converge();
    // The history is on disk, and no master is needed.
    pair.master.kill();
    pair.replica.kill();
    let listed = pair.replica.pts(&["history", "--json"]).expect(0, &[]).stdout;
    let listed: Value = serde_json::from_str(&listed).unwrap();
    let versions = listed["versions"].as_array().unwrap();
    let first = |name| versions.iter().find(|version| version["path"] == name).unwrap();
    assert_eq!(
        [&first("cut")["fate"], &first("renamed-over")["fate"], &first("dir/small")["fate"]],
        ["truncated", "overwritten", "deleted"]
    );
    assert!(!pair.replica.pts(&["history", "dir"]).expect(0, &["dir/deep/large"]).stdout.contains("cut"));
    pair.replica.start();
    for name in names {
        assert!(restored(&pair.replica, name, first(name)["until"].as_str().unwrap()) == contents(name), "{name}");
    }
    pair.master.shell(&format!("pts restore . back --at {before} --from west")).expect(0, &[]);
    trees::assert_same_files(&pair.master.scratch().join("before"), &pair.master.scratch().join("back"));
    pair.replica.shell(&format!("pts restore x out2 --at {before}")).expect_one_line(1, &["does not exist"]);
}

/// One random change to the master's tree.
fn change(master: &Node, random: &mut fastrand::Rng) {
    let [name, other] = [(); 2].map(|()| format!("{}{}", ["", "d/", "e/"][random.usize(..3)], random.u8(..3)));
    let size = [0, 300, 100_000, 2 * MIB + 5][random.usize(..4)];
    let bytes = data::noise(random.u64(..), size);
    let old = master.read(&name);
    let shell = |line: String| drop(master.shell(&format!("cd home/data; {line}")));
    match (random.u8(..12), old) {
        (0, _) | (_, None) => master.write(&name, bytes),
        (1 | 2, _) => master.append(&name, bytes),
        (3 | 4, Some(old)) => {
            let file = File::options().write(true).open(master.path(&name)).unwrap();
            file.write_all_at(&bytes[..size.min(5000)], random.usize(..=old.len() + 9000) as u64).unwrap();
        }
        (5, Some(mut old)) => {
            let at = random.usize(..=old.len());
            old.splice(at..at, bytes.into_iter().take(777));
            master.put(&name, old);
        }
        (6, Some(old)) => shell(format!("truncate -s {} {name}", random.usize(..=2 * old.len()))),
        (7, _) => shell(format!("mv {name} {other}")),
        (8, _) => master.remove(&name),
        (9, _) => shell(format!("chmod {} {name}", ["600", "644", "755"][random.usize(..3)])),
        (10, _) => shell("mv -T d e || mv -T e d".into()),
        _ => shell(format!("rm -rf d; ln -sfn {name} link")),
    }
}

#[test]
fn any_moment_of_a_random_history_comes_back_exactly() {
    for seed in 0..3 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::running("auto", if seed == 0 { "" } else { "PROPAGATE_DELETES=on" });
        let mut moments = Vec::new();
        for round in 0..25 {
            (0..random.usize(1..5)).for_each(|_| change(&pair.master, &mut random));
            if round % 9 == 8 {
                pair.replica.kill();
                pair.replica.start();
            }
            // A file may vanish before it is sent, which the first wait reports.
            pair.master.try_wait();
            moments.push(moment(&pair));
            pair.replica.shell(&format!("cp -a home/data was-{round}")).expect(0, &[]);
        }
        for (round, moment) in moments.iter().enumerate() {
            // Replication goes on meanwhile.
            change(&pair.master, &mut random);
            pair.replica.shell(&format!("pts restore . back-{round} --at {moment}")).expect(0, &[]);
            let [was, back] = ["was", "back"].map(|name| pair.replica.scratch().join(format!("{name}-{round}")));
            eprintln!("seed {seed}, round {round}");
            trees::assert_same_files(&was, &back);
        }
    }
}

#[test]
fn the_history_costs_what_changed_and_not_the_file() {
    let pair = Pair::running("auto", "");
    let first = data::noise(1, 40 * MIB);
    pair.master.write("table", &first);
    let before = moment(&pair);
    for page in 0..5 {
        data::flip_quietly(&pair.master.path("table"), page * 7 * MIB);
        pair.master.append("table", "more");
        pair.master.wait();
    }
    let mut shifted = pair.master.read("table").unwrap();
    shifted.splice(MIB..MIB, *b"a new row");
    pair.master.put("table", shifted);
    pair.converge();
    assert!(history_bytes(&pair.replica) < 3 * MIB, "{}", history_bytes(&pair.replica));
    assert!(restored(&pair.replica, "table", &before) == first);
}

#[test]
fn only_the_subordinates_own_setting_shortens_the_history() {
    let pair = Pair::running("auto", "KEEP_VERSIONS=none");
    pair.master.write("a", data::noise(1, MIB));
    let before = moment(&pair);
    pair.cost_of(|| pair.master.write("a", "short"));
    assert_eq!(restored(&pair.replica, "a", &before).len(), MIB);
    pair.master.shell(&format!("pts restore a out --at {before}")).expect_one_line(200, &["no history"]);
    pair.replica.set("KEEP_VERSIONS=1s");
    eventually("the version has expired", || history_bytes(&pair.replica) < MIB);
    pair.replica.shell(&format!("pts restore a late --at {before}")).expect_one_line(200, &["reaches back only to"]);
    pair.replica.set("KEEP_VERSIONS=none");
    eventually("the history is gone", || !pair.replica.path(".nzptshistory").exists());
}

#[test]
#[ignore = "needs root"]
fn the_history_gives_way_before_it_fills_the_disk() {
    let disk = Disk::new(96);
    let mut pair = Pair::new("auto", "");
    pair.replica.move_data_to(&disk.path());
    pair.start();
    let mut moments = Vec::new();
    for version in 0..20 {
        pair.master.put("dump", data::noise(version, 8 * MIB));
        moments.push(moment(&pair));
    }
    assert!(
        pair.replica.stderr().contains("gives up its oldest versions")
            && !pair.master.stderr().contains("waits behind")
    );
    assert!(restored(&pair.replica, "dump", &moments[17]) == data::noise(17, 8 * MIB));
    pair.replica.shell(&format!("pts restore dump old --at {}", moments[0])).expect(200, &["reaches back only to"]);
    pair.cost_of(|| pair.master.put("large", data::noise(99, 55 * MIB)));
}

#[test]
fn damage_is_never_restored_in_silence() {
    let pair = Pair::running("auto", "");
    pair.master.write("a", data::noise(1, 20_000));
    pair.master.write("log", "first");
    let before = moment(&pair);
    pair.master.write("a", "short");
    pair.master.append("log", "second");
    pair.master.wait();
    let steps = trees::files_under(&pair.replica.path(".nzptshistory")).remove(0);
    data::flip_quietly(&steps, 10_000);
    pair.replica.shell(&format!("pts restore a out --at {before}")).expect(200, &["damaged"]);
    pair.replica.write("log", "someone else's");
    pair.replica.shell(&format!("pts restore log out --at {before}")).expect(200, &["changed or removed on that node"]);
    assert!(!pair.replica.scratch().join("out").exists());
    pair.replica.shell("pts restore log out").expect(0, &["log was changed on that node"]);
}

#[test]
fn a_file_that_the_node_has_lost_or_altered_is_never_passed_over() {
    let pair = Pair::running("auto", "");
    ["dir/lost", "dir/altered", "dir/repaired", "dir/sound"].iter().for_each(|name| pair.master.write(name, "true"));
    let before = moment(&pair);
    let node = &pair.replica;
    // The kernel's clock for files lags by up to a tick.
    std::thread::sleep(std::time::Duration::from_millis(30));
    node.write("dir/repaired", "fake");
    pair.master.pts(&["verify", "--repair"]).expect(0, &["repaired"]);
    pair.master.freeze();
    node.remove("dir/lost");
    node.write("dir/altered", "fake");
    node.write("dir/later", "a person's");
    node.shell(&format!("pts restore dir/lost out --at {before}")).expect_one_line(200, &["is missing"]);
    node.shell(&format!("pts restore dir/later out --at {before}")).expect_one_line(1, &[]);
    node.shell(&format!("pts restore dir then --at {before}"))
        .expect(200, &["dir/lost", "dir/altered", "dir/repaired"]);
    assert_eq!(fs::read_dir(node.scratch().join("then")).unwrap().count(), 1);
    node.shell("pts restore dir now").expect(200, &["dir/lost should be", "dir/altered was changed"]);
}

#[test]
#[ignore = "needs root"]
fn a_version_that_does_not_fit_costs_no_other() {
    let disk = Disk::new(32);
    let mut pair = Pair::new("auto", "PROPAGATE_DELETES=on");
    pair.replica.move_data_to(&disk.path());
    let _volume = Mounted::tmpfs("size=200m", &pair.replica.path("volume"));
    pair.start();
    pair.master.write("small", "first");
    pair.master.write("volume/first", "x");
    pair.master.wait();
    pair.master.put("volume/large", data::noise(1, 60 * MIB));
    let before = moment(&pair);
    pair.master.write("small", "other");
    // This file would fit on the history's disk only if the history gave way, but it lands on the other.
    let free_bytes = pair.replica.status()["free_bytes"].as_u64().unwrap() as usize;
    pair.master.put("volume/elsewhere", data::noise(2, free_bytes - MIB / 4));
    pair.master.remove("volume/large");
    pair.master.wait();
    assert!(pair.replica.stderr().contains("cannot keep the old version of volume/large"));
    assert_eq!(restored(&pair.replica, "small", &before), b"first");
    pair.replica.shell(&format!("pts restore volume/large large --at {before}")).expect(200, &["could not be kept"]);
    pair.replica.kill();
}

#[test]
fn a_restore_overwrites_only_when_told() {
    let pair = Pair::running("auto", "");
    for name in ["dir/same", "dir/longer", "dir/other", "dir/new"] {
        pair.master.write(name, "restored");
    }
    pair.master.wait();
    let node = &pair.replica;
    node.shell("mkdir out; cd out; printf restored >same; chmod 600 same; printf rest >longer; printf mine >other")
        .expect(0, &[]);
    node.shell("pts restore dir out").expect(200, &["longer", "other", "--overwrite"]);
    node.shell("cd out; echo $(cat longer new other; stat -c%a same)").expect(0, &["restrestoredmine600"]);
    node.shell("pts restore dir/other out").expect(200, &["--overwrite"]);
    node.shell("pts restore $PTS_HOME/data/dir out --overwrite").expect(0, &[]);
    trees::assert_same(&node.path("dir"), &node.scratch().join("out"));
}

#[test]
#[ignore = "needs root"]
fn a_restore_into_the_masters_tree_keeps_owners_and_replicates_no_staging() {
    let mut pair = Pair::new("auto", "");
    pair.replica.become_ordinary_user();
    pair.start();
    let master = &pair.master;
    master.write("logs/equal", "equal");
    master.write("logs/cut", data::noise(1, 3 * MIB));
    master.shell("chown -R 64001:64001 home/data/logs").expect(0, &[]);
    let before = moment(&pair);
    master
        .shell(&format!(
            ": >home/data/logs/cut; pts wait; pts restore logs home/data/logs --at {before} --from west --overwrite"
        ))
        .expect(0, &[]);
    for name in ["logs", "logs/equal", "logs/cut"] {
        let found = master.path(name).metadata().unwrap();
        assert_eq!((found.uid(), found.gid()), (64001, 64001), "{name}");
    }
    master.write("logs/.nzptstmp-0/partial", "x");
    master.wait();
    assert!(pair.replica.read("logs/cut").unwrap() == data::noise(1, 3 * MIB));
    assert_eq!(fs::read_dir(pair.replica.path("logs")).unwrap().count(), 2);
}

#[test]
fn a_restore_exits_1_only_for_a_path_that_does_not_exist() {
    let mut pair = Pair::running("auto", "");
    pair.master.write("wal/01", "1");
    pair.master.write("wal/lost", "2");
    pair.master.wait();
    pair.master.stop();
    pair.replica.remove("wal/lost");
    let from = format!("--from {}", pair.replica.address());
    let restore = |node: &Node, line: &str| node.shell(&format!("pts keygen >other.key; pts restore {line}"));
    restore(&pair.master, &format!("wal/01 out {from}")).expect(0, &[]);
    for absent in ["wal/02", "other/02", "wal/01/below"] {
        restore(&pair.master, &format!("{absent} new {from}")).expect_one_line(1, &["does not exist"]);
    }
    for (line, words) in [
        ("wal/lost new", "is missing"),
        ("wal/01 new --key other.key", "different set keys"),
        ("wal/01 new --key missing.key", "missing.key"),
        ("wal/01 /proc/new", "cannot write in /proc"),
        ("wal/01 new --at 2020-01-01T00:00:00+02:00", "reaches back only to"),
        ("wal/01 new --at 2999-01-01T00:00:00Z", "in the future"),
        ("wal/01 new --at '2020-01-01 00:00:00'", "with its zone"),
        ("../01 new", "not allowed"),
        ("wal/01", "DEST"),
        ("wal/01 new --typo", "--typo"),
    ] {
        restore(&pair.master, &format!("{line} {from}")).expect(200, &[words]);
    }
    pair.master.shell("pts --typo restore a b").expect(200, &[]);
    pair.master.shell("pts --home /missing restore a b").expect(200, &["--from"]);
    pair.replica.stop();
    restore(&pair.master, &format!("wal/02 new {from}")).expect_one_line(200, &["connection refused"]);
}

#[test]
#[ignore = "needs root"]
fn a_disk_that_is_not_mounted_is_not_taken_for_an_empty_archive() {
    let disk = Disk::new(32);
    let mut pair = Pair::new("auto", "");
    pair.replica.move_data_to(&disk.path());
    pair.start();
    pair.cost_of(|| pair.master.write("01", "1"));
    pair.master.stop();
    pair.replica.stop();
    host::sh(&format!("umount '{}'", disk.path().display()));
    pair.replica.start();
    pair.replica.shell("pts restore 01 out").expect_one_line(200, &["not mounted"]);
    disk.mount();
}

#[test]
fn kept_files_are_listed_too() {
    let pair = Pair::running("auto", "");
    pair.replica.write("a\nb", "a person's");
    pair.master.write("a\nb", "the master's");
    pair.master.wait();
    let listed = pair.replica.pts(&["history"]).expect(0, &["kept", ".nzptskept/", "/a\\nb"]);
    assert_eq!(listed.stdout.lines().count(), 3);
}
