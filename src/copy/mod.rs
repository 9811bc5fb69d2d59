//! `pts copy`: one session of the engine, in either direction, with no home and no index.
//!
//! | File | Its part in a push |
//! |---|---|
//! | `endpoint` | Parses the destination into a `Remote` |
//! | `reach` | Gets a process that will answer: a daemon, or a `far_end` that `ssh` starts |
//! | `client`, `send`, `listing` | Say `Push` to that process, and offer a walk of the sources. The walk is the origin |
//! | `serve` | Answers the `Push` with a `Landing`, and picks the target |
//! | `receive`, `directory` | Run a sink whose target is a plain directory |
//!
//! A new kind of destination, such as object storage, is added in this folder:
//!
//! 1. Implement `engine::target::Target`. A copy offers files, directories and links, which a `BlockWriter` does not take.
//! 2. Open a sink on that target in `serve`, as `receive` does for a directory.
//! 3. Give it a `Remote` in `endpoint`, and an arm in `reach`. A sink always runs in a pts process. If the destination
//!    has none, that arm runs `far_end`'s listener in the command's own process, on loopback.

mod client;
mod directory;
mod dry_run;
mod endpoint;
pub mod far_end;
mod listing;
pub mod messages;
mod params;
mod places;
mod reach;
mod receive;
mod send;
mod serve;
mod ssh;
mod top;

pub use client::Job;
pub use endpoint::{Endpoint, Remote};
pub use params::config;
pub use places::Space;
pub use reach::{Credentials, run};
pub use serve::Host;
pub use ssh::Ssh;
