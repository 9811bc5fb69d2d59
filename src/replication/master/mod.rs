//! The master: a watcher writes the journal, and for each subordinate two feeders read it.
//!
//! Each row uses only rows below it.
//!
//! | Part | Job |
//! |---|---|
//! | `role` | Starts, reconfigures and stops the rest |
//! | `threads/` | Carry out what the machines decide: the watcher, the dialling, the feeders, the checks, the scrub |
//! | `commands/` | `pts wait`, `archive`, `verify`, `prune` and `status` |
//! | `doubts`, `compare` | Settle doubts, and compare files with their replicas |
//! | `files` | The files that the feeders send, as origins |
//! | `shared`, `peer`, `mailbox`, `unsent` | What the threads share |
//! | `index/`, `disk/`, `clock` | The real index, tree and time |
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
mod peer;
mod role;
mod shared;
mod threads;
mod unsent;

pub use commands::{Client, FileError, Finding, Quorum, SubordinateStatus};
pub use disk::unlink::PruneTerms;
pub use role::MasterRole;
pub use shared::Master;
pub use threads::dial::Dialling;
