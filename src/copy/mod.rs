//! `pts copy`: one session of the engine, in either direction, with no home and no index.

mod client;
mod dry_run;
mod endpoint;
pub mod far_end;
mod listing;
mod places;
mod receive;
mod send;
mod serve;
mod ssh;
mod top;

pub use client::{Job, Peer, run};
pub use endpoint::{Endpoint, Remote};
pub use places::Space;
pub use serve::Host;
pub use ssh::Ssh;

use crate::config::{Config, Invalid, Level, parse_assignments};
use crate::io::cores;

/// The parameters that mean something to a copy.
const PARAMS: [&str; 9] = [
    "COMPRESSION_LEVEL",
    "COMPRESSION_CODEC",
    "COMPRESSION_THREADS",
    "SENDER_THREADS",
    "ENCRYPTION",
    "BANDWIDTH_LIMIT",
    "EXCLUDE",
    "IO_BACKEND",
    "CPU_AFFINITY",
];
/// More streams than this gain nothing below 100 Gbit/s.
const MOST_DEFAULT_SENDERS: usize = 16;

/// `AUTO` and threads that fit this machine, unless `params` says otherwise.
pub fn config(params: &str) -> Result<Config, Invalid> {
    let cores = std::thread::available_parallelism().map_or(cores::allowed().len(), Into::into).clamp(1, 64);
    let mut config = Config {
        compression_level: Level::Auto,
        compression_threads: cores as u8,
        sender_threads: cores.div_ceil(2).clamp(2, MOST_DEFAULT_SENDERS) as u8,
        ..Config::default()
    };
    for (param, value) in if params.is_empty() { Vec::new() } else { parse_assignments(params)? } {
        if !PARAMS.contains(&param.name) {
            return Err(Invalid(format!("{} does not apply to a copy; these do: {}", param.name, PARAMS.join(", "))));
        }
        param.apply(&mut config, &value)?;
    }
    Ok(config)
}
