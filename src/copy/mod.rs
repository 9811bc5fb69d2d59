//! `pts copy`: one session of the engine, in either direction, with no home and no index.
//!
//! | File | Its part in a push |
//! |---|---|
//! | `endpoint` | Parses the destination into a `Remote` |
//! | `reach` | Gets a process that will answer: a daemon, a `far_end` that `ssh` starts and that runs a `Guest`, or this one |
//! | `client`, `options`, `send`, `account` | Say `Push` to that process, offer the sources, and tell the user how it goes |
//! | `sources`, `walk`, `listing` | Find the sources, walk them, and describe each entry. The walk is the origin |
//! | `serve` | Answers the `Push` with a `Landing`, for the `Space` that its process may write in |
//! | `places`, `messages` | Presume a `Landing`, so that the walk need not wait for one, and correct it at the sink |
//! | `receive` | Runs the sink. Its target is a `files::target::TreeTarget`, under the rules in `directory`, which `settle` readies |
//! | `mirror`, `purge` | `--delete`, at the source and at the sink |
//! | `alteration`, `backups`, `link_dests`, `removal` | `--chown` and `--chmod`, `--backup-dir`, `--link-dest`, `--remove-source-files` |
//! | `originals` | In a local copy, let the kernel copy or clone files |
//! | `asked`, `dry_run`, `pipe` | None. They guard a pull, answer `-n`, and carry a pipe |
//! | `sieve`, `matches` | Leave out the files that an earlier copy found equal, and that have not changed since |
//! | `restore` | None. It lists the sources of `pts restore`, which is a pull |
//!
//! A new kind of destination, such as object storage, is added in this folder:
//!
//! 1. Implement `engine::target::Target`, with `TreeTarget` as the model. A copy offers files, directories and links,
//!    which a `BlockWriter` does not take. Frames come in any order, so a target that needs order has to spool them.
//! 2. In `serve`, run a sink on that target in place of `receive`'s, and answer or refuse a dry run and a `Pull`.
//! 3. Give it a `Remote` in `endpoint`, and an arm in `reach`. A sink always runs in a pts process. If the destination
//!    has none, that arm runs a `Guest` in the command's own process, as a local copy does.

mod account;
mod alteration;
mod asked;
mod backups;
mod client;
mod directory;
mod dry_run;
mod endpoint;
pub mod far_end;
mod guest;
mod link_dests;
mod listing;
mod matches;
pub mod messages;
mod mirror;
mod options;
mod originals;
mod params;
mod pipe;
mod places;
mod purge;
mod reach;
mod receive;
mod removal;
mod restore;
mod send;
mod serve;
mod settle;
mod sieve;
mod sources;
mod ssh;
mod top;
mod walk;

pub use alteration::{Alteration, ModeChange};
pub use client::{Absent, Direction, Job};
pub use endpoint::{Endpoint, Remote};
pub use options::{Existing, Naming, Options};
pub use params::config;
pub use places::Space;
pub use reach::{Credentials, run};
pub use restore::ReplicaRecords;
pub use send::Sending;
pub use serve::Host;
pub use ssh::Ssh;
