//! What the programs measure about themselves: latency histograms, rates and the transfer logs.

mod bottleneck;
pub mod latency;
mod path;
mod rate;
mod transfer_log;
mod units;

pub use bottleneck::Bottleneck;
pub use path::{BBR_CURE, PathFigures};
pub use rate::Rate;
pub use transfer_log::{TransferFigures, TransferLog};
pub use units::human_bytes;
