//! Descriptors and FIFOs are pipes to a table, and devices are not stored.

use std::fs;
use std::process::Command;

use crate::rig::pool::Pool;
use crate::rig::{Outcome, host};

#[test]
fn a_pipe_goes_by_many_names_and_none_is_replaced_by_a_file() {
    let mut pool = Pool::new(1);
    pool.put("lib.t", b"stored\n".into(), "COPIES=0");
    let dir = pool.file("dir");
    fs::create_dir(&dir).unwrap();
    let setup =
        "echo earlier >acc; mkfifo fifo; mkdir empty; ln -s /dev/stdout out; ln -s /dev/fd/900 closed; ln -s out chain";
    host::sh(&format!("cd '{}'; {setup}", dir.display()));
    let bash = |line: &str| -> Outcome {
        let mut command = Command::new("bash");
        command.args(["-c", line]).current_dir(&dir).env("PTS_HOME", &pool.client.home);
        command.env("pts", env!("CARGO_BIN_EXE_pts")).output().unwrap().into()
    };
    let destinations =
        ["/dev/stdout >>acc", "/dev/fd/3 3>>acc", "chain >>acc", "- | cat >>acc", "fifo & cat fifo >>acc; wait $!"];
    for destination in destinations {
        bash(&format!("$pts table get lib.t {destination}")).expect(0, &[]);
    }
    assert_eq!(
        fs::read_to_string(dir.join("acc")).unwrap(),
        "earlier\n".to_owned() + &"stored\n".repeat(destinations.len())
    );
    for (destination, words) in [("closed", "not open"), ("/dev/full", "No space"), ("/dev/stdin <acc", "cannot write")]
    {
        bash(&format!("$pts table get lib.t {destination}")).expect_one_line(1, &[words]);
    }
    for source in ["/dev/stdin < <(echo stored)", "<(echo stored)", "fifo & echo stored >fifo; wait $!"] {
        bash(&format!("$pts table put --replace --param COPIES=0 lib.t {source}")).expect(0, &[]);
    }
    for command in ["put --replace", "append"] {
        for (source, words) in [("/proc/version", "entry of /proc"), ("/dev/zero", "a device")] {
            bash(&format!("$pts table {command} lib.t {source}")).expect_one_line(1, &[words]);
        }
    }
    bash("test -p fifo && test -L chain && test -L closed").expect(0, &[]);
    pool.check_tables();

    // A descriptor may still be the way to a directory.
    bash("$pts table get lib.t /dev/fd/3/file 3<empty").expect(0, &[]);
    assert_eq!(fs::read(dir.join("empty/file")).unwrap(), b"stored\n");
}
