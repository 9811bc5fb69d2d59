//! Turns a copy's `--param` into the engine's settings.

use crate::config::{Config, Invalid, parse_assignments};
use crate::engine::one_shot_config;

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

/// `AUTO` and threads that fit this machine, unless `params` says otherwise.
pub fn config(params: &str) -> Result<Config, Invalid> {
    let mut config = one_shot_config();
    for (param, value) in if params.is_empty() { Vec::new() } else { parse_assignments(params)? } {
        if !PARAMS.contains(&param.name) {
            return Err(Invalid(format!("{} does not apply to a copy; these do: {}", param.name, PARAMS.join(", "))));
        }
        param.apply(&mut config, &value)?;
    }
    if config.bandwidth_limit.nodes().next().is_some() {
        return Err(Invalid("a copy has no subordinates, so its BANDWIDTH_LIMIT can name none".into()));
    }
    Ok(config)
}

/// Between two ends in one process, compression would only cost time, and there is no link to follow.
pub(super) fn for_one_host(mut config: Config) -> Result<Config, Invalid> {
    let streams = config.compression_threads.clamp(2, 8);
    for (param, value) in parse_assignments(&format!("COMPRESSION_LEVEL=0,SENDER_THREADS={streams}"))? {
        param.apply(&mut config, &value)?;
    }
    Ok(config)
}
