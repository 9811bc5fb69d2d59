//! The files in `POOL_DIR` that are not segments or catalogue records, as plain data. All but the identity are sealed.

use serde::{Deserialize, Serialize};

use super::catalogue::{Id, Roster};
use super::settings::Settings;
use super::{Unreadable, first_format};

/// The directory's format decides which files it has, and how they are named.
const DIRECTORY_FORMAT: u32 = 1;

first_format!(PoolDescription, MergeRecord, Epoch);

/// The contents of `worker.json`.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    pub id: String,
    /// The pool's name, or `None` in an embedded pool.
    pub pool: Option<String>,
}

impl Identity {
    pub fn new(id: Id, pool: Option<&str>) -> Self {
        Self { format: DIRECTORY_FORMAT, id: hex::encode(id.0), pool: pool.map(Into::into) }
    }

    pub fn parse(json: &[u8]) -> Result<Self, Unreadable> {
        /// The one field that every format has.
        #[derive(Deserialize)]
        struct StatedFormat {
            format: u32,
        }
        match serde_json::from_slice(json) {
            Ok(StatedFormat { format: DIRECTORY_FORMAT }) => {
                serde_json::from_slice(json).map_err(|_| Unreadable::Damaged)
            }
            Ok(StatedFormat { format: found @ 1.. }) => Err(Unreadable::Newer { found, known: DIRECTORY_FORMAT }),
            _ => Err(Unreadable::Damaged),
        }
    }
}

/// The pool's members and settings, as the worker last heard of them.
#[derive(Default, Serialize, Deserialize)]
pub struct PoolDescription {
    pub roster: Roster,
    pub settings: Settings,
}

/// How often the worker has acted on the catalogue's word. The width is fixed, so that the file can be
/// written in place.
#[derive(Serialize, Deserialize)]
pub struct Epoch([u8; 8]);

impl Epoch {
    pub fn new(count: u64) -> Self {
        Self(count.to_le_bytes())
    }

    pub fn count(self) -> u64 {
        u64::from_le_bytes(self.0)
    }
}

/// What a merged part was made of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MergeRecord {
    pub part: Id,
    /// The parts that were joined, in their order.
    pub inputs: Vec<MergeInput>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MergeInput {
    pub part: Id,
    pub data_bytes: u64,
}
