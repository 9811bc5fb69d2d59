//! Pipes, devices and open descriptors are neither stored nor written to.

use std::fs;
use std::process::Command;

use crate::rig::pool::Pool;
use crate::rig::{Outcome, host};

#[test]
fn streams_are_refused_and_nothing_changes() {
    let mut pool = Pool::new(1);
    pool.put("lib.t", b"stored\n".into(), "COPIES=0");
    let dir = pool.file("dir");
    fs::create_dir(&dir).unwrap();
    let setup =
        "echo earlier >acc; mkfifo fifo; mkdir empty; ln -s /dev/stdout out; ln -s /dev/fd/900 closed; ln -s out chain";
    host::sh(&format!("cd '{}'; {setup}", dir.display()));
    let state = || host::sh(&format!("cd '{}'; find . -printf '%p %y %i %s\\n' | sort; cat acc", dir.display()));
    let before = state();
    let bash = |line: &str| -> Outcome {
        let mut command = Command::new("bash");
        command.args(["-c", line]).current_dir(&dir).env("PTS_HOME", &pool.client.home);
        command.env("pts", env!("CARGO_BIN_EXE_pts")).output().unwrap().into()
    };
    let destinations = [
        ("/dev/stdout >>acc", "open descriptor"),
        ("/dev/fd/3 3>>acc", "open descriptor"),
        ("/proc/self/fd/1 >>acc", "open descriptor"),
        ("/dev/stdin <acc", "open descriptor"),
        ("chain >>acc", "open descriptor"),
        ("closed", "open descriptor"),
        ("/dev/fd/3/ 3<empty", "open descriptor"),
        ("/dev/stdout", "a pipe"),
        (">(cat)", "a pipe"),
        ("fifo", "a FIFO"),
        ("/dev/full", "a device"),
        ("-", "cannot be piped"),
    ];
    for (destination, words) in destinations {
        bash(&format!("$pts table get lib.t {destination}")).expect_one_line(1, &[words]);
    }
    let sources = [
        ("/dev/stdin <acc", "open descriptor"),
        ("/dev/fd/3 3<acc", "open descriptor"),
        ("/proc/version", "entry of /proc"),
        ("/dev/stdin < <(echo rows)", "a pipe"),
        ("<(echo rows)", "a pipe"),
        ("fifo", "a FIFO"),
        ("/dev/zero", "a device"),
        ("-", "cannot be piped"),
    ];
    for command in ["put --replace", "append"] {
        for (source, words) in sources {
            bash(&format!("$pts table {command} lib.t {source}")).expect_one_line(1, &[words]);
        }
    }
    assert_eq!(state(), before);
    pool.check_tables();

    // A descriptor may still be the way to a directory.
    bash("$pts table get lib.t /dev/fd/3/file 3<empty").expect(0, &[]);
    assert_eq!(fs::read(dir.join("empty/file")).unwrap(), b"stored\n");
}
