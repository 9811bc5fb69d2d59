//! The first words on a connection, spoken inside TLS.

use serde::{Deserialize, Serialize};

use super::control::StreamId;
use super::copy::{Landing, Request};

/// The one protocol version that this release speaks.
pub const PROTOCOL: u32 = 2;
/// The largest message before a session has begun, but for a hello, which may list many paths.
pub const MAX_GREETING_BYTES: usize = 16 << 10;
/// Data streams are numbered from 1 to this. Stream 0 carries the urgent lane.
pub const MAX_STREAMS: u8 = 64;

/// Each end sends this first. Its layout is the same in every release.
#[derive(Debug, Serialize, Deserialize)]
pub struct Versions {
    pub oldest: u32,
    pub newest: u32,
    pub release: String,
}

impl Versions {
    pub fn ours() -> Self {
        Self { oldest: PROTOCOL, newest: PROTOCOL, release: env!("CARGO_PKG_VERSION").into() }
    }

    /// Refuses a peer that speaks another version.
    pub fn check(&self, theirs: &Self) -> Result<(), String> {
        let older = match theirs.newest.cmp(&self.newest) {
            std::cmp::Ordering::Equal => return Ok(()),
            std::cmp::Ordering::Less => "the peer",
            std::cmp::Ordering::Greater => "this node",
        };
        Err(format!(
            "no common protocol: this node {self}, the peer {theirs}; install the newer release on {older} and \
             restart any ptsd there, and transfers carry on where they stopped"
        ))
    }
}

impl std::fmt::Display for Versions {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "runs pts {} (protocol {})", super::printable(&self.release), self.newest)
    }
}

pub type Token = [u8; 16];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: String,
    pub name: String,
    /// For a master: one more than the term of the master that it took over from.
    pub term: u64,
}

/// What the dialling end wants.
#[derive(Debug, Serialize, Deserialize)]
pub enum Hello {
    /// A master opens its control connection. [`Resume`] follows the welcome. `via` is the address
    /// that it dialled, so that one subordinate listed under two addresses is noticed.
    Replicate {
        master: Node,
        via: String,
        /// The master's latest runs, newest first, by which a clone of it is noticed.
        runs: Vec<u64>,
    },
    /// Listen on `PORT`+1 to `PORT`+`count` for this session's streams.
    Ports {
        session: Token,
        count: u8,
    },
    Stream(StreamHello),
    /// The caller chooses the token, so that it can dial its streams at the same time.
    Copy {
        session: Token,
        request: Request,
    },
    /// A check of the link. The peer opens so many sender ports while it lasts, and answers each
    /// empty message with its time.
    Probe {
        caller: Node,
        ports: u8,
    },
    /// Calls to a worker of a pool follow.
    Pool,
}

/// Makes the connection a data stream. It drops TLS if both ends ask for `clear`.
#[derive(Debug, Serialize, Deserialize)]
pub struct StreamHello {
    pub session: Token,
    pub number: u8,
    /// Higher than that of any earlier stream of the session.
    pub id: StreamId,
    pub clear: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Refused(String),
    Welcome(Welcome),
    /// The stream numbers whose own ports are open.
    Ports(Vec<u8>),
    Stream {
        clear: bool,
    },
    Landing(Landing),
    Sources {
        single_file: bool,
    },
    Probe(Probe),
    Pool,
}

/// What a node tells `pts doctor` about itself.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Probe {
    pub name: String,
    /// Names the running daemon, so that one which is listed under two addresses is noticed.
    pub process: Token,
    /// Why it would not take the caller's replication.
    pub objection: Option<String>,
    pub open_ports: Vec<u8>,
    pub free_bytes: u64,
    pub receive_buffer_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub node: Node,
    pub session: Token,
    /// How many operations a lane may have outstanding.
    pub window: u32,
    /// The run of the master that the replica last heard from, and how far it got in each lane.
    pub run: u64,
    pub marks: [u64; 2],
}

/// Tells the replica how much of what it heard the master still knows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resume {
    pub run: u64,
    pub valid_through: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_protocol_is_refused_with_both_versions_and_the_cure() {
        let speaking = |version, release: &str| Versions { oldest: version, newest: version, release: release.into() };
        assert_eq!(speaking(2, "a").check(&speaking(2, "b")), Ok(()));
        let refusal = speaking(2, "0.2.0").check(&speaking(1, "0.1.0")).unwrap_err();
        for words in ["0.1.0 (protocol 1)", "0.2.0 (protocol 2)", "install the newer release on the peer"] {
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
