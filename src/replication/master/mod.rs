//! The master: a watcher writes the journal, and for each subordinate two feeders read it.
//! A relay runs the same over its replica.
//!
//! Each row uses only rows below it.
//!
//! | Part | Job |
//! |---|---|
//! | `role` | Starts, reconfigures and stops the rest |
//! | `threads/` | Carry out what the machines decide: the watcher, the dialling, the feeders, the checks, the scrub |
//! | `commands/` | `pts wait`, `archive`, `verify`, `prune`, `pause` and `status`, and a relay's part in them |
//! | `doubts`, `compare` | Settle doubts, and compare files with their replicas |
//! | `files` | The files that the feeders send, as origins |
//! | `member` | Any node of the tree, and the way to ask it |
//! | `shared`, `peer`, `mailbox`, `unsent`, `unfinished` | What the threads share |
//! | `index/`, `disk/`, `clock` | The real index, tree and time |
//! | `upstream` | What a relay knows from its own master |
//! | `decisions/` | The state machines, without I/O or clocks, and their simulation |

mod clock;
mod commands;
mod compare;
mod decisions;
mod disk;
mod doubts;
mod files;
mod index;
mod mailbox;
mod member;
mod peer;
mod role;
mod shared;
mod threads;
mod unfinished;
mod unsent;
mod upstream;

pub use commands::{Client, FailureCollector, Finding, PruneTally, Quorum};
pub use role::MasterRole;
pub use shared::Master;
pub use threads::dial::Dialling;
