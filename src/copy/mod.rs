//! `pts copy`: one session of the engine, in either direction, with no home and no index.
//!
//! The origin is a walk of the sources (`listing`, `send`). The target is a plain directory (`directory`, `receive`).

mod client;
mod directory;
mod dry_run;
mod endpoint;
pub mod far_end;
mod listing;
pub mod messages;
mod params;
mod places;
mod receive;
mod send;
mod serve;
mod ssh;
mod top;

pub use client::{Job, Peer, run};
pub use endpoint::{Endpoint, Remote};
pub use params::config;
pub use places::Space;
pub use serve::Host;
pub use ssh::Ssh;
