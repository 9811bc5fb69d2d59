//! Tests `pts copy` from and to pipes.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::copy_flags::{output, run};
use crate::rig::sshd::Sshd;
use crate::rig::{MIB, Node, Outcome, data, eventually, fresh_address, trees};

#[test]
fn a_pipe_goes_there_and_back() {
    let node = Node::serving("auto");
    let sshd = Sshd::start(node.scratch(), fresh_address(), &[]);
    fs::write(node.scratch().join("dump"), data::noise(1, 5 * MIB + 3)).unwrap();
    let ssh = format!("-e \"ssh -F '{}'\" --remote-pts $(type -p pts) far:ssh", sshd.client_config.display());
    for place in ["$W/daemon", "local", &ssh] {
        let lines = format!("cat dump | pts copy -q - {place}; pts copy {place} - | cmp - dump");
        assert_eq!(run(&node, &lines).expect(0, &[]).stdout, "");
    }
    let closed = run(&node, "pts copy $W/daemon - | head -c 1 >/dev/null");
    assert_eq!(closed.stderr, "");
}

#[test]
fn a_pipe_has_many_names() {
    let node = Node::serving("auto");
    let lines = "mkfifo fifo; ln -s /dev/stdin input; echo 0 >all; echo 2 >two
        fetch() { pts copy $W/file ${1-/dev/stdout} >>all; }
        echo 1 | pts copy -q /dev/stdin $W/file; fetch
        pts copy -q /dev/stdin $W/file <two; fetch /dev/fd/1
        echo 3 | pts copy -q input $W/file; fetch -
        pts copy -q <(echo 4) $W/file; fetch
        echo 5 >fifo & pts copy -q fifo $W/file
        cat fifo >>all & pts copy $W/file fifo; wait
        echo $(cat all)";
    assert_eq!(output(&node, lines), "0 1 2 3 4 5");
    run(&node, "true | pts copy - $W/file").expect_one_line(1, &["--allow-empty-source"]);
    run(&node, "echo 6 | pts copy - $W/").expect_one_line(1, &[]);
    run(&node, "echo 6 | pts copy --delete - $W/file").expect_one_line(2, &["does not apply to a pipe"]);
    run(&node, "pts copy $W/absent -").expect_one_line(1, &["no such file"]);
    assert_eq!(node.read("file").unwrap(), b"5\n");
    output(&node, "true | pts copy --allow-empty-source - $W/file; pts copy $W/file - | cmp - /dev/null");
}

#[test]
fn only_a_pipe_that_has_ended_gets_its_name() {
    let node = Node::serving("auto");
    let bytes = data::noise(1, 3 * MIB);
    for is_interrupted in [true, false] {
        let mut copy = node.command("pts", &["copy", "-", &node.url("dump")]);
        let mut copy = copy.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        copy.stdin.as_ref().unwrap().write_all(&bytes).unwrap();
        let is_staged = |file| fs::read(file).is_ok_and(|staged| staged.starts_with(&bytes[..MIB]));
        eventually("some is staged", || trees::files_under(&node.data).into_iter().any(is_staged));
        assert_eq!(node.read("dump"), None);
        if is_interrupted {
            kill_process(Pid::from_child(&copy), Signal::INT).unwrap();
        }
        drop(copy.stdin.take());
        assert_eq!(Outcome::from(copy.wait_with_output().unwrap()).code == 0, !is_interrupted);
        eventually("nothing is staged", || trees::files_under(&node.data).len() == usize::from(!is_interrupted));
    }
    assert!(node.read("dump").unwrap() == bytes);
}

#[test]
fn a_piped_database_is_not_read_with_the_old_ones_journal() {
    let node = Node::serving("auto");
    let lines = "sqlite3 new.db 'create table t(n); insert into t values (2)'
        cp new.db $D/db; echo stale >$D/db-journal
        sqlite3 new.db 'update t set n = 3'; cat new.db | pts copy -q - $W/db
        test ! -e $D/db-journal; sqlite3 $D/db 'select n from t'";
    assert_eq!(output(&node, lines), "3");
}
