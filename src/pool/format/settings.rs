//! The pool's settings, as plain data in the form that the catalogue and each worker keep.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::first_format;

first_format!(Settings);

/// The value of `TABLE_REDIST_UP_POLICY`: whether a table's existing data spreads to other workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Policy {
    #[default]
    Defer,
    NoRedist,
    Rebalance,
}

/// Whether data moves when workers join or leave, and whether table commands wait meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    Off,
    Suspend,
    Background,
}

/// What can be set for a table, for a library and for the pool alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub copies: Option<u8>,
    pub policy: Policy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub version: u64,
    pub pool: Scope,
    pub libraries: BTreeMap<String, Scope>,
    /// The value of `GLOBAL_TABLE_AUTO_BALANCE`.
    pub scale_up: Mode,
    /// The value of `SCALEDOWNMODE`.
    pub scale_down: Mode,
    pub repair_after: Duration,
    /// The limit for all background moves together, in bytes per second.
    pub rebalance_limit: Option<u64>,
    pub is_paused: bool,
}
