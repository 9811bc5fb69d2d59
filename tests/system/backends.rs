//! Checks the rig itself: a test that asks for io_uring gets it, or fails. Denies rings with a seccomp filter.

use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::rig::{Node, Pair, host};

/// Lets the tiny ring of the start-up probe through, and refuses those of the I/O threads.
fn without_io_thread_rings(work: impl FnOnce() + Send) {
    let is_large = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Gt, 2).unwrap();
    let rules = vec![SeccompRule::new(vec![is_large]).unwrap()];
    host::with_calls_failing([(libc::SYS_io_uring_setup, rules)].into(), libc::ENOMEM, work);
}

#[test]
#[ignore = "needs io_uring"]
#[should_panic(expected = "a thread fell back to epoll")]
fn a_daemon_that_falls_back_fails_its_test() {
    let mut pair = Pair::new("io_uring", "");
    without_io_thread_rings(|| pair.start());
    pair.master.put("file", "bytes");
    pair.converge();
}

#[test]
#[ignore = "needs io_uring"]
#[should_panic(expected = "a thread fell back to epoll")]
fn a_copy_that_falls_back_fails_its_test() {
    let mut node = Node::new("west", "io_uring", None);
    node.start();
    let source = node.home.join("pts.conf");
    let destination = format!("pts://{}/", node.address());
    without_io_thread_rings(|| {
        node.pts(&["copy", source.to_str().unwrap(), &destination]);
    });
}
