//! What a master or a relay reports of the nodes that it serves. Touches nothing.

use serde::{Deserialize, Serialize};

use crate::telemetry::latency::Summaries;
use crate::telemetry::{Bottleneck, PathFigures};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileError {
    pub path: String,
    pub cause: String,
    pub subordinate: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubordinateStatus {
    pub address: String,
    /// The relays through which it is reached, nearest first.
    pub via: Vec<String>,
    pub name: Option<String>,
    pub paused: bool,
    /// The limit in force, in bytes a second.
    pub bandwidth_limit: Option<u64>,
    pub connected: bool,
    /// Why the subordinate is not receiving.
    pub problem: Option<String>,
    pub streams: usize,
    pub path: Option<PathFigures>,
    /// The codec and level in use, which `AUTO` keeps changing.
    pub compression: Option<String>,
    /// How far it is durable in the ordered lane.
    pub position: u64,
    pub bytes_behind: u64,
    pub seconds_behind: f64,
    /// The file that the others wait behind.
    pub waiting_on: Option<String>,
    pub raw_bytes: u64,
    pub wire_bytes: u64,
    pub raw_bytes_per_second: u64,
    pub wire_bytes_per_second: u64,
    /// What held the transfer back in the last second, if there was one.
    pub bottleneck: Option<Bottleneck>,
    /// The subordinate's own stages, in its latest second of work.
    pub latency: Summaries,
}

/// Names a node for people. Two relays may each have a node at one address.
pub fn label(address: &str, via: &[String]) -> String {
    via.iter().rev().fold(address.into(), |label, relay| format!("{label} via {relay}"))
}

impl SubordinateStatus {
    pub fn label(&self) -> String {
        label(&self.address, &self.via)
    }
}

/// Each relay is followed by the nodes behind it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TreeStatus {
    pub subordinates: Vec<SubordinateStatus>,
    pub errors: Vec<FileError>,
}
