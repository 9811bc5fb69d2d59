//! The first words on a connection, spoken inside TLS.

use serde::{Deserialize, Serialize};

use super::Timestamp;
use super::control::StreamId;
use super::request::request;

/// The one protocol version that this release speaks.
pub const PROTOCOL: u32 = 4;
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

/// The service of a listening port. A connection's first request, its hello, says what the connection is for.
pub enum Greeter {}

/// Listen on `PORT`+1 to `PORT`+`count` for this session's streams. The reply lists the streams whose ports are open.
#[derive(Serialize, Deserialize)]
pub struct OpenPorts {
    pub session: Token,
    pub count: u8,
}
request!(Greeter: OpenPorts => Vec<u8>);

/// Which of a session's streams a connection is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamName {
    pub number: u8,
    /// Higher than that of any earlier stream of the session.
    pub id: StreamId,
    /// The stream is one of `SENDER_THREADS=AUTO`, so it has no threads of its own and the source may drop it.
    pub is_auto: bool,
}

impl StreamName {
    /// Whether the stream carries the urgent lane.
    pub fn is_express(&self) -> bool {
        self.number == 0
    }
}

/// Makes the connection a data stream. A caller that sends may begin before the reply.
#[derive(Debug, Serialize, Deserialize)]
pub struct AttachStream {
    pub session: Token,
    pub name: StreamName,
    pub clear: bool,
}
request!(Greeter: AttachStream => StreamAttached);

#[derive(Serialize, Deserialize)]
pub struct StreamAttached {
    /// Both ends asked for a clear stream, so TLS ends here.
    pub clear: bool,
}

/// A check of the link. The peer opens so many sender ports while the connection lasts, and answers [`ReadClock`].
#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub caller: Node,
    /// The collector's directory that the caller would replicate into.
    pub dir: Option<String>,
    pub ports: u8,
}
request!(Greeter: Probe => ProbeReport);

/// What a node tells `pts doctor` about itself.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ProbeReport {
    pub name: String,
    /// Names the running daemon, so that one which is listed under two addresses is noticed.
    pub process: Token,
    /// Why the node would not take the caller's replication.
    pub objection: Option<String>,
    pub open_ports: Vec<u8>,
    pub free_bytes: u64,
    pub receive_buffer_bytes: u64,
}

/// The service of a connection that began with a [`Probe`].
pub enum ProbeService {}

#[derive(Serialize, Deserialize)]
pub struct ReadClock;
request!(ProbeService: ReadClock => Timestamp);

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
