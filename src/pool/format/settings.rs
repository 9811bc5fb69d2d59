//! Names and settings, as the catalogue and each worker keep them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::first_format;

first_format!(Settings);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TableName(pub(in crate::pool) String);

/// `TABLE_REDIST_UP_POLICY`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Policy {
    #[default]
    Defer,
    NoRedist,
    Rebalance,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    Off,
    Suspend,
    Background,
}

/// What can be set at each of the three levels.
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
    pub scale_up: Mode,
    pub scale_down: Mode,
    pub repair_after: Duration,
    pub rebalance_limit: Option<u64>,
    pub is_paused: bool,
}
