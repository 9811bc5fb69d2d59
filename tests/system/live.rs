//! Tests files that change while real daemons replicate them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use crate::rig::{EDIT_BYTES, MIB, Pair, data, eventually, host, on_both_backends, trees};

on_both_backends!(
    a_growing_file_shows_only_true_prefixes,
    only_changed_blocks_travel,
    rotations_are_replayed,
    changes_become_visible_in_order
);

fn a_growing_file_shows_only_true_prefixes(backend: &str) {
    let pair = Pair::running(backend, "COMPRESSION_LEVEL=1,SENDER_THREADS=4");
    let log = data::lineitem(24 * MIB);
    let mut random = fastrand::Rng::with_seed(7);
    let mut inodes = std::collections::BTreeSet::new();
    let cost = pair.cost_of(|| {
        let mut written = 0;
        while written < log.len() {
            let most = if random.u8(..20) == 0 { 3 * MIB } else { 9000 };
            let end = log.len().min(written + random.usize(1..most));
            pair.master.append("log", &log[written..end]);
            written = end;
            if random.u8(..30) == 0 {
                eventually("the tail arrives unasked", || {
                    fs::metadata(pair.replica.path("log")).is_ok_and(|found| found.len() == written as u64)
                });
                inodes.insert(fs::metadata(pair.replica.path("log")).unwrap().ino());
            }
            assert!(log.starts_with(&pair.replica.read("log").unwrap_or_default()));
        }
    });
    assert!(cost < log.len() + log.len() / 4, "{cost}");
    assert_eq!(inodes.len(), 1);
}

fn only_changed_blocks_travel(backend: &str) {
    let pair = Pair::running(backend, "");
    let master = &pair.master;
    let mut table = data::noise(1, 20 * MIB + 5);
    pair.cost_of(|| master.put("table", &table));

    assert!(pair.cost_of(|| master.frozen(|| data::flip_quietly(&master.path("table"), 7 * MIB + 9))) <= EDIT_BYTES);
    let cost = pair.cost_of(|| {
        master.frozen(|| {
            data::flip_quietly(&master.path("table"), 11 * MIB);
            master.append("table", "tail");
        });
    });
    assert!(cost <= EDIT_BYTES);
    table = master.read("table").unwrap();
    let mut reader = File::open(pair.replica.path("table")).unwrap();
    table[3 * MIB] ^= 1;
    assert!(pair.cost_of(|| master.put("table", &table)) <= EDIT_BYTES);
    let mut seen = Vec::new();
    std::io::Read::read_to_end(&mut reader, &mut seen).unwrap();
    assert!(seen[3 * MIB] != table[3 * MIB], "a file that was replaced was patched under a reader");
    assert_eq!(
        pair.cost_of(|| File::options()
            .write(true)
            .open(master.path("table"))
            .unwrap()
            .set_len(5 * MIB as u64 + 3)
            .unwrap()),
        0
    );
    assert_eq!(
        pair.cost_of(|| {
            host::sh(&format!("chmod 600 '{0}'; touch '{0}'", master.path("table").display()));
        }),
        0
    );
}

#[test]
fn a_changed_middle_under_a_tail_is_found_without_being_asked() {
    let pair = Pair::running("auto", "APPEND_ONLY=*.log");
    pair.cost_of(|| pair.master.put("a.log", data::noise(1, 3 * MIB)));
    pair.master.frozen(|| {
        data::flip_quietly(&pair.master.path("a.log"), MIB);
        pair.master.append("a.log", "tail");
    });
    eventually("it is mended", || pair.replica.read("a.log") == pair.master.read("a.log"));
}

#[test]
fn a_changed_head_is_never_shown_under_a_new_tail() {
    let pair = Pair::running("auto", "");
    let old = data::noise(1, 3 * MIB);
    pair.cost_of(|| pair.master.put("log", &old));
    pair.master.frozen(|| {
        data::flip_quietly(&pair.master.path("log"), 10);
        pair.master.append("log", "tail");
    });
    eventually("it changes", || pair.replica.read("log").unwrap() != old);
    assert!(pair.replica.read("log") == pair.master.read("log"));
}

fn rotations_are_replayed(backend: &str) {
    let pair = Pair::running(backend, "");
    let master = &pair.master;
    let size = 2 * MIB;
    let rotate = |seed| {
        for (from, to) in [("logs/log.1", "logs/log.2"), ("logs/log", "logs/log.1")] {
            let _ = fs::rename(master.path(from), master.path(to));
        }
        master.write("logs/log", data::noise(seed, size));
    };
    assert_eq!(pair.cost_of(|| master.frozen(|| rotate(1))), size);
    let inode = fs::metadata(pair.replica.path("logs/log")).unwrap().ino();
    let cost = pair.cost_of(|| {
        master.frozen(|| {
            master.append("logs/log", "last words");
            rotate(2);
            rotate(3);
        });
    });
    assert_eq!(cost, 2 * size + 10);
    assert_eq!(fs::metadata(pair.replica.path("logs/log.2")).unwrap().ino(), inode);
    assert_eq!(pair.cost_of(|| master.frozen(|| rotate(4))), size);

    let swap = [("logs/log", "spare"), ("logs/log.1", "logs/log"), ("spare", "logs/log.1"), ("logs", "archive")];
    assert_eq!(
        pair.cost_of(|| master.frozen(|| {
            for (from, to) in &swap {
                master.rename(from, to);
            }
        })),
        0
    );
    assert_eq!(pair.cost_of(|| master.append("archive/log", "more")), 4);
    pair.cost_of(|| {
        fs::copy(master.path("archive/log"), master.path("archive/copy")).unwrap();
        master.write("archive/log", "truncated");
    });
}

/// The names in the order in which a node published them.
fn arrivals(pair: &Pair) -> Vec<String> {
    let log = pair.replica.log("receiver.log");
    let mut names: Vec<_> = log
        .lines()
        .filter(|line| !line.contains(" receiving "))
        .map(|line| {
            let (_, path) = line.split_once("path=").unwrap();
            path.to_owned()
        })
        .collect();
    names.dedup();
    names
}

fn changes_become_visible_in_order(backend: &str) {
    let mut pair = Pair::new(backend, "SENDER_THREADS=4,BANDWIDTH_LIMIT=60MB/s");
    let found = [("z/oldest", 30, 9 * MIB), ("a", 20, 10), ("m/same-age", 20, 10), ("b/newest", 10, 10)];
    let now = std::time::SystemTime::now();
    for (name, age, size) in found {
        pair.master.write(name, data::noise(age, size));
        data::set_mtime(&pair.master.path(name), now - std::time::Duration::from_secs(age));
    }
    pair.start();
    pair.converge();
    assert_eq!(arrivals(&pair), found.map(|(name, ..)| name));

    pair.master.put("load", data::noise(1, 30 * MIB));
    pair.master.append("a", "commit");
    pair.master.write("marker", "");
    eventually("the marker is there", || {
        // Read in reverse, so that each look can only have seen more than the one before.
        let seen = [
            pair.replica.path("marker").exists(),
            pair.replica.read("a").unwrap().len() > 10,
            pair.replica.path("load").exists(),
        ];
        assert!(seen.is_sorted(), "{seen:?}");
        seen[0]
    });
}

#[test]
fn a_commit_record_never_overtakes_the_file_that_it_names() {
    let pair = Pair::running("auto", "SENDER_THREADS=2");
    pair.master.frozen(|| {
        for number in 0..300 {
            pair.master.write(format!("load-{number}"), data::noise(number, 50_000));
            pair.master.append("journal", "x");
        }
    });
    eventually("all are committed", || {
        let committed = pair.replica.read("journal").unwrap_or_default().len();
        assert!(
            (0..committed)
                .all(|number| pair.replica.read(&format!("load-{number}")).is_some_and(|bytes| bytes.len() == 50_000))
        );
        committed == 300
    });
}

#[test]
fn a_close_or_a_chmod_after_the_commit_does_not_put_a_file_behind_it() {
    let pair = Pair::running("auto", "");
    pair.master.frozen(|| {
        let line = "exec 3>load; echo rows >&3; echo done >commit; chmod 640 load; exec 3>&-";
        pair.master.shell(&format!("cd home/data; {line}")).expect(0, &[]);
    });
    pair.converge();
    let log = pair.master.log("sender.log");
    assert!(log.find("path=load").unwrap() < log.find("path=commit").unwrap(), "{log}");
}

#[test]
fn priority_files_overtake_and_excluded_ones_stay() {
    let pair = Pair::running("auto", "PRIORITY=heartbeat,EXCLUDE=*.tmp,scratch/,BANDWIDTH_LIMIT=200kB/s");
    pair.master.put("bulk", data::noise(1, 40 * MIB));
    pair.master.write("behind", "x");
    pair.master.write("scratch/file", "x");
    for (beat, temporary) in [("one", "beat.tmp"), ("two", "beat.tmp"), ("three", "beat.new")] {
        pair.master.write(temporary, beat);
        pair.master.rename(temporary, "heartbeat");
        pair.master.pts(&["wait", "heartbeat", "--timeout", "60"]).expect(0, &[]);
        assert_eq!(pair.replica.read("heartbeat").unwrap(), beat.as_bytes());
    }
    assert!(pair.replica.read("behind").is_none());
    assert_eq!(pair.master.peer("waiting_on"), "bulk");
    assert!(
        pair.master.peer("bytes_behind").as_u64() > Some(MIB as u64)
            && pair.master.peer("seconds_behind").as_f64() > Some(0.0)
    );
    pair.master.pts(&["wait", "--timeout", "0.3"]).expect_one_line(4, &["waiting on bulk"]);
    pair.master.set("BANDWIDTH_LIMIT=");
    pair.master.wait();
    assert_eq!(pair.master.peer("bytes_behind"), 0);
    assert!(!pair.replica.path("scratch").exists());
    pair.master.pts(&["wait", "scratch/file"]).expect(3, &["excluded"]);
    pair.master.set("EXCLUDE=");
    pair.cost_of(|| ());
}

#[test]
fn deletes_are_replayed_only_when_asked() {
    let pair = Pair::running("auto", "");
    for name in ["stays", "dir/goes", "dir/deep/goes"] {
        pair.master.write(name, name);
    }
    pair.converge();
    pair.master.remove("stays");
    pair.master.wait();
    pair.master.set("PROPAGATE_DELETES=on");
    fs::remove_dir_all(pair.master.path("dir")).unwrap();
    pair.master.wait();
    assert_eq!(trees::files_under(&pair.replica.data), [pair.replica.path("stays")]);
    assert!(!pair.replica.path("dir").exists());
}

#[test]
fn a_file_that_vanishes_unsent_fails_the_wait_that_covered_it() {
    let pair = Pair::running("auto", "");
    let mut pair = pair;
    pair.replica.stop();
    pair.master.write("brief", "x");
    // Its scan is over once it reports the path that is not there.
    let mut wait =
        pair.master.command("pts", &["wait", "brief", "absent"]).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(wait.stderr.take().unwrap()));
    assert!(lines.next().unwrap().unwrap().contains("absent: there is no such file"));
    pair.master.remove("brief");
    pair.replica.start();
    assert!(lines.next().unwrap().unwrap().contains("brief: it vanished"));
    assert_eq!(wait.wait().unwrap().code(), Some(3));
    assert_eq!(pair.master.status()["vanished_files"], 1);
    pair.master.wait();
}

#[test]
fn changes_are_found_after_the_kernel_drops_events() {
    let pair = Pair::running("auto", "PROPAGATE_DELETES=on");
    for name in ["log", "doomed", "rewritten"] {
        pair.master.write(name, data::noise(name.len() as u64, MIB));
    }
    pair.converge();
    let limit: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    let before = pair.master.sent();
    pair.master.frozen(|| {
        for turn in 0..=limit {
            pair.master.append(["a", "b"][turn % 2], "x");
        }
        pair.master.rename("log", "log.1");
        pair.master.write("log", "new");
        pair.master.remove("doomed");
        pair.master.write("rewritten", "short");
        pair.master.write("new/dir/file", "unseen");
    });
    eventually("they arrive unasked", || {
        pair.replica.read("new/dir/file").is_some() && pair.replica.read("doomed").is_none()
    });
    assert!(pair.master.stderr().contains("dropped events"));
    pair.cost_of(|| ());
    assert!(pair.master.sent() - before < MIB);
}

#[test]
#[ignore = "needs root"]
fn scans_stand_in_for_watches_that_the_kernel_refuses() {
    let mut pair = Pair::new("auto", "");
    // The limit is that of a user namespace of the daemon's own.
    let script = "echo 2 > /proc/sys/user/max_inotify_watches && exec \"$0\"";
    pair.master.launcher = ["unshare", "--map-root-user", "sh", "-c", script].map(String::from).into();
    for dir in 0..9 {
        pair.master.write(format!("{dir}/log"), "one");
    }
    pair.start();
    pair.converge();
    assert!(pair.master.stderr().contains("max_user_watches"));
    for dir in 0..9 {
        pair.master.append(&format!("{dir}/log"), "two");
    }
    eventually("they arrive unasked", || {
        (0..9).all(|dir| pair.replica.read(&format!("{dir}/log")).unwrap() == b"onetwo")
    });
}

#[test]
fn a_file_rewritten_in_flight_is_never_published_mixed() {
    let pair = Pair::running("auto", "BANDWIDTH_LIMIT=5MB/s");
    let old = data::noise(1, 24 * MIB);
    let new = data::noise(2, 24 * MIB);
    pair.master.put("table", &old);
    eventually("it is on its way", || pair.master.sent() > MIB);
    pair.master.frozen(|| {
        std::os::unix::fs::FileExt::write_all_at(
            &File::options().write(true).open(pair.master.path("table")).unwrap(),
            &new,
            0,
        )
        .unwrap()
    });
    pair.master.set("BANDWIDTH_LIMIT=");
    eventually("it arrives", || {
        let Some(seen) = pair.replica.read("table") else { return false };
        assert!(seen == new);
        true
    });
}

#[test]
fn a_redo_leaves_the_rest_of_its_batch_intact() {
    let pair = Pair::running("auto", "BANDWIDTH_LIMIT=3MB/s");
    pair.cost_of(|| pair.master.write("log", "one"));
    let table = data::noise(1, 2 * MIB);
    pair.replica.write("already-there", &table);
    pair.replica.remove("log");
    // The slow file holds the other two back, so that all three are published together.
    pair.cost_of(|| {
        pair.master.frozen(|| {
            pair.master.write("slow", data::noise(2, 3 * MIB));
            pair.master.append("log", "two");
            pair.master.write("already-there", &table);
        });
    });
}

#[test]
fn a_wait_for_a_version_that_was_replaced_waits_for_its_successor() {
    let changes: [&dyn Fn(&crate::rig::Node); 2] =
        [&|master| master.rename("other", "file"), &|master| master.write("file", master.read("other").unwrap())];
    for replace in changes {
        let mut pair = Pair::running("auto", "BANDWIDTH_LIMIT=10MB/s");
        pair.replica.stop();
        pair.master.write("file", data::noise(1, 7 * MIB));
        let mut wait = pair
            .master
            .command("pts", &["wait", "file", "absent"])
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        std::io::Read::read_exact(wait.stderr.as_mut().unwrap(), &mut [0]).unwrap();
        pair.master.write("other", data::noise(2, 6 * MIB));
        pair.master.pts(&["wait", "other", "--timeout", "0.2"]).expect(4, &[]);
        pair.master.frozen(|| replace(&pair.master));
        pair.replica.start();
        wait.wait().unwrap();
        assert!(pair.replica.read("file") == pair.master.read("file"));
    }
}

#[test]
fn a_rewrite_keeps_its_place_behind_a_backlog() {
    let mut pair = Pair::running("auto", "BANDWIDTH_LIMIT=10MB/s");
    pair.replica.stop();
    for (name, bytes) in [("manifest", b"1".into()), ("load", data::noise(1, 8 * MIB)), ("manifest", b"2".into())] {
        pair.master.put(name, bytes);
        pair.master.pts(&["wait", "--timeout", "0.2"]).expect(4, &[]);
    }
    pair.replica.start();
    eventually("the manifest arrives", || pair.replica.read("manifest").is_some_and(|bytes| bytes == b"2"));
    assert!(pair.replica.path("load").exists());
}
