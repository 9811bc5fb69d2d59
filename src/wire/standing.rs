//! How far a replica has come, in terms that hold between nodes.

use serde::{Deserialize, Serialize};

use super::Timestamp;

/// One master with one index. Positions and lineages compare only within an era, and a later era is further.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Era {
    pub term: u64,
    /// When the index was made, in microseconds on the master's clock.
    pub index_born: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub era: Era,
    /// How far each lane is durable.
    pub positions: [u64; 2],
    /// When a change last became durable, on the replica's clock.
    pub changed_at: Option<Timestamp>,
}
