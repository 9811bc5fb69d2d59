//! Latency histograms, rates and the transfer logs.

mod bottleneck;
pub mod latency;
mod rate;
mod transfer_log;

pub use bottleneck::Bottleneck;
pub use rate::Rate;
pub use transfer_log::{Moved, TransferLog};

/// A size for people, in decimal units.
pub fn human_bytes(bytes: u64) -> String {
    let unit =
        [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")].into_iter().find(|(scale, _)| bytes as f64 >= *scale);
    match unit {
        Some((scale, name)) => format!("{:.1} {name}", bytes as f64 / scale),
        None => format!("{bytes} B"),
    }
}
