//! Tests that files of every name, size and kind arrive as they were. Runs real daemons.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};

use crate::rig::{MIB, Pair, data, eventually, host, on_both_backends};

on_both_backends!(names_sizes_and_attributes_survive, holes_stay_holes, one_bad_file_does_not_hold_up_a_thousand);
on_both_backends!(needs root: owners_survive);

fn names_sizes_and_attributes_survive(backend: &str) {
    let mut pair = Pair::new(backend, "COMPRESSION_LEVEL=1,SENDER_THREADS=3");
    let fill = |pair: &Pair, top: &str| {
        let names: [&[u8]; 8] =
            [b"\xff\xfe", b"new\nline", b"-rf", &[b'x'; 255], b".nzptstmp", b".nzptskept/x", b"\x1b[2J", b"a b/c\\d"];
        let top = pair.master.path(top);
        for name in &names {
            pair.master.write(top.join(OsStr::from_bytes(name)), name);
        }
        for size in [0, 1, MIB - 1, MIB, MIB + 1, 2 * MIB + 4096] {
            pair.master.write(top.join(size.to_string()), data::noise(size as u64, size));
        }
        fs::create_dir_all(top.join("empty/inner")).unwrap();
        for (link, target) in [("outside", "/etc/passwd"), ("dangling", "../nowhere"), ("loop", ".")] {
            symlink(target, top.join(link)).unwrap();
        }
        fs::hard_link(top.join("1"), top.join("twin")).unwrap();
        for (name, mode) in [("0", 0o400), ("1", 0o6751), ("empty", 0o1750)] {
            fs::set_permissions(top.join(name), Permissions::from_mode(mode)).unwrap();
        }
        data::set_mtime(&top.join("0"), std::time::UNIX_EPOCH - std::time::Duration::new(1000, 123_456_789));
    };
    fill(&pair, "at-start");
    pair.master.write(".nzptsother", "ours");
    pair.start();
    fill(&pair, "later");
    pair.converge();
    assert_eq!(fs::metadata(pair.replica.path("later/1")).unwrap().mode() & 0o7777, 0o751);
    assert!(pair.replica.read(".nzptsother").is_none());
    for log in [pair.replica.log("receiver.log"), pair.master.log("sender.log")] {
        assert!(
            log.contains("path=later/new\\nline\n") && log.contains("path=later/\\xff\\xfe\n") && !log.contains('\x1b')
        );
    }
    pair.master.pts(&["verify"]).expect(0, &[]);
}

fn owners_survive(backend: &str) {
    let mut pair = Pair::new(backend, "");
    let fill = |pair: &Pair, top: &str| {
        let top = pair.master.path(top);
        pair.master.write(top.join("file"), "owned");
        fs::create_dir_all(top.join("directory/inner")).unwrap();
        symlink("../nowhere", top.join("link")).unwrap();
        for name in ["file", "directory", "link"] {
            lchown(top.join(name), Some(1234), Some(5678)).unwrap();
        }
    };
    fill(&pair, "at-start");
    pair.start();
    fill(&pair, "later");
    pair.converge();
    assert_eq!(fs::metadata(pair.replica.path("later/file")).unwrap().uid(), 1234);
}

fn holes_stay_holes(backend: &str) {
    let pair = Pair::running(backend, "");
    let size = 1 << 40;
    let offsets = [0, 5_000_000, 1 << 33, (1 << 39) + 123];
    let file = File::create(pair.master.path("sparse")).unwrap();
    let check = || {
        pair.master.wait();
        let copy = File::open(pair.replica.path("sparse")).unwrap();
        let ours = file.metadata().unwrap();
        let theirs = copy.metadata().unwrap();
        assert!(theirs.len() == ours.len() && theirs.blocks() <= ours.blocks() + 64, "{theirs:?}");
        for offset in offsets {
            let mut expected = vec![0; 3 * MIB];
            let mut found = vec![1; 3 * MIB];
            File::open(pair.master.path("sparse")).unwrap().read_exact_at(&mut expected, offset).unwrap();
            copy.read_exact_at(&mut found, offset).unwrap();
            assert!(expected == found, "at {offset}");
        }
    };
    file.set_len(size).unwrap();
    for offset in offsets {
        file.write_all_at(&data::noise(offset, MIB + 77), offset).unwrap();
    }
    check();
    let punch = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(&file, punch, 8192, MIB as u64).unwrap();
    file.write_all_at(b"far beyond", size + 9 * MIB as u64).unwrap();
    check();
    assert!(pair.master.sent() < 32 * MIB);
    pair.master.pts(&["verify"]).expect(0, &[]);
}

fn one_bad_file_does_not_hold_up_a_thousand(backend: &str) {
    let mut pair = Pair::new(backend, "");
    for number in 0..1000 {
        pair.master.write(format!("{}/{number}", number % 7), number.to_string());
    }
    pair.master.write("3/locked", "unreadable");
    pair.master.write("closed/inside", "unlistable");
    host::sh(&format!("cd '{}'; mkfifo 2/fifo; chmod 0 3/locked; chmod 300 closed", pair.master.data.display()));
    pair.master.become_ordinary_user();
    pair.replica.become_ordinary_user();
    pair.master.launcher.drain(..2);
    pair.replica.launcher.drain(..2);
    pair.start();
    pair.master.try_wait().expect(3, &["3/locked", "cannot list closed", "Permission denied"]);
    assert!((0..1000).all(|number| pair.replica.path(format!("{}/{number}", number % 7)).exists()));
    let errors = pair.master.status()["errors"].to_string();
    assert!(errors.contains("\"3/locked\"") && errors.contains("\"closed\""), "{errors}");
    assert!(pair.master.stderr().contains("skipping 2/fifo") && !pair.replica.path("2/fifo").exists());
    pair.master.pts(&["wait", "4"]).expect(0, &[]);

    host::sh(&format!("cd '{}'; chmod 644 3/locked; chmod 755 closed", pair.master.data.display()));
    eventually("both arrive unasked", || {
        pair.replica.read("3/locked").is_some() && pair.replica.read("closed/inside").is_some()
    });
    pair.converge();
    assert_eq!(pair.master.status()["errors"].to_string(), "[]");
}

#[test]
fn read_only_directories_and_files_still_take_changes() {
    let mut pair = Pair::new("auto", "PROPAGATE_DELETES=on");
    pair.master.write("sealed/deep/log", "one");
    pair.master.write("sealed/old", "old");
    pair.master.become_ordinary_user();
    pair.replica.become_ordinary_user();
    let change = |pair: &Pair, script: &str| {
        host::sh(&format!("cd '{}'; chmod -R u+w .; {script}; chmod -R a-w ./*", pair.master.data.display()));
        pair.master.hand_over();
    };
    change(&pair, "true");
    pair.start();
    pair.converge();
    pair.cost_of(|| {
        pair.master.frozen(|| {
            change(&pair, "echo two >> sealed/deep/log; rm sealed/old; echo new > sealed/new; mv sealed/deep moved")
        })
    });
}
