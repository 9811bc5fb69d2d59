//! The rig that the system tests are built from. It starts processes, and touches scratch directories, mounts and local
//! networks of its own making.

pub mod data;
pub mod etcd;
pub mod host;
pub mod mounts;
mod node;
pub mod pool;
pub mod postgres;
pub mod proxy;
pub mod sshd;
pub mod trees;
mod trio;
pub mod writer;

use std::time::{Duration, Instant};

pub use node::{Node, Outcome, Pair, fresh_address};
pub use trio::Trio;

pub const BACKENDS: [&str; 2] = ["io_uring", "epoll"];
pub const MIB: usize = 1 << 20;
/// The most that one changed byte costs: on a fast link, a block of 64 KiB and its patch.
pub const EDIT_BYTES: usize = (64 << 10) + 100;
/// Only ever reached by a failing test.
pub const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(2);
    while !is_true() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(pause);
        // Many looks start a program, which takes the cores from the other tests.
        pause = (pause * 5 / 4).min(Duration::from_millis(200));
    }
}

/// Makes one test for each back end from a function that takes its name. Begin the list with `needs root:` if they do.
///
/// Plain `cargo test` must pass on any host, so it ignores whatever has a need. `scripts/test` reads the reasons, and
/// runs those that this host can meet.
macro_rules! on_both_backends {
    (needs root: $($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            #[ignore = "needs root and io_uring"]
            fn io_uring() {
                super::$name("io_uring");
            }

            #[test]
            #[ignore = "needs root"]
            fn epoll() {
                super::$name("epoll");
            }
        }
    )*};
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            #[ignore = "needs io_uring"]
            fn io_uring() {
                super::$name("io_uring");
            }

            #[test]
            fn epoll() {
                super::$name("epoll");
            }
        }
    )*};
}
pub(crate) use on_both_backends;
