//! The `--param` option of `pts table`, which mixes a table's settings with its transfer's parameters.
//! Reads only the number of cores.

use crate::config::{CodecChoice, Config, Invalid, Level, parse_assignments};
use crate::engine::one_shot_config;
use crate::pool::settings::Setting;

/// A get takes these parameters. A put or an append takes those of compression too.
pub const STREAM_PARAMS: [&str; 2] = ["SENDER_THREADS", "BANDWIDTH_LIMIT"];

pub struct TableParams {
    pub settings: Vec<Setting>,
    /// The names of the transfer's parameters that were given.
    pub transfer_names: Vec<&'static str>,
    pub transfer: Config,
}

impl TableParams {
    /// Of the home's own parameters, only the back end and the cores apply to a transfer.
    pub fn parse(params: &[String], node: &Config) -> Result<Self, Invalid> {
        let pieces = params.iter().flat_map(|text| text.split(','));
        let (for_transfer, for_table): (Vec<_>, Vec<_>) = pieces.partition(|piece| is_for_transfer(piece));
        let assignments =
            if for_transfer.is_empty() { Vec::new() } else { parse_assignments(&for_transfer.join(","))? };
        let transfer_names: Vec<_> = assignments.iter().map(|(param, _)| param.name).collect();
        let mut transfer = Config {
            compression_codec: CodecChoice::Columnar,
            io_backend: node.io_backend,
            cpu_affinity: node.cpu_affinity.clone(),
            ..one_shot_config()
        };
        // `AUTO` picks its own codec, so naming one means level 1 unless a level is given too.
        if transfer_names.contains(&"COMPRESSION_CODEC") {
            transfer.compression_level = Level::Fixed(1);
        }
        for (param, value) in &assignments {
            param.apply(&mut transfer, value)?;
        }
        Ok(Self { settings: Setting::parse_all(for_table.into_iter())?, transfer_names, transfer })
    }
}

/// Only the start of a name is looked at, so that a misspelt or older name still reaches the parser that knows it.
fn is_for_transfer(piece: &str) -> bool {
    let piece = piece.trim().to_ascii_uppercase();
    piece.starts_with("COMPRESS") || STREAM_PARAMS.iter().any(|name| piece.starts_with(name))
}
