//! The stage that holds a transfer back. Touches nothing.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    Read,
    Compress,
    Send,
    Limit,
    Network,
    Receive,
    Write,
    Prepare,
    Sync,
}

impl Bottleneck {
    /// Names the bottleneck of a master's session, and says what would help.
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Read => "reading from this host's disk",
            Self::Compress => "compression on this host's CPU; if COMPRESSION_LEVEL is not AUTO, try that",
            Self::Send => "sending on this host's CPU; raise SENDER_THREADS if cores are free",
            Self::Limit => "BANDWIDTH_LIMIT; raise it, or compress more",
            Self::Network => "the network; if COMPRESSION_LEVEL is not AUTO, try that",
            Self::Receive => "the subordinate's CPU, receiving and decompressing; raise SENDER_THREADS",
            Self::Write => "writing to the subordinate's disk",
            Self::Prepare => "the subordinate creating files, or comparing those that it has",
            Self::Sync => "the subordinate syncing to disk, and the round trip to it",
        }
    }

    /// Names the bottleneck of a worker's session. A worker sends frames as they are stored, so no codec would help.
    pub fn in_words_for_worker(self) -> &'static str {
        match self {
            Self::Read | Self::Compress => "reading from this host's disk",
            Self::Send => "sending on this host's CPU",
            Self::Limit => "BANDWIDTH_LIMIT, or for a move the pool's REBALANCE_LIMIT",
            Self::Network => "the network",
            Self::Receive => "the receiving host's CPU",
            Self::Write | Self::Prepare | Self::Sync => "the receiving host's disk",
        }
    }
}
