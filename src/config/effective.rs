//! [`Config`]: the typed value of every parameter, and what follows from several of them together.
//! Reads only the host's name.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::bandwidth::BandwidthLimit;
use super::pool::{CatalogueChoice, PoolConfig};
use super::recipient::Recipient;
use super::values::{Address, ListenAddress, Patterns, host_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Fixed(u8),
    Auto,
}

impl fmt::Display for Level {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(level) => level.fmt(out),
            Self::Auto => out.write_str("AUTO"),
        }
    }
}

/// `SENDER_THREADS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Senders {
    /// So many threads, each with one stream to each peer.
    Fixed(u8),
    /// Threads that fit the machine, and streams that fit the link.
    Auto,
}

impl fmt::Display for Senders {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(count) => count.fmt(out),
            Self::Auto => out.write_str("AUTO"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodecChoice {
    Deflate,
    Zstd,
    Lz4,
    Columnar,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendChoice {
    Auto,
    IoUring,
    Epoll,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Affinity {
    Auto,
    Off,
    Cores(Vec<usize>),
}

/// One field for each parameter. The defaults are in `params.rs`.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub compression_level: Level,
    pub compression_threads: u8,
    pub sender_threads: Senders,
    pub compression_codec: CodecChoice,
    /// The path is relative to the home, unless it is absolute.
    pub data_dir: PathBuf,
    pub subordinates: Vec<Recipient>,
    pub relay_to: Vec<Recipient>,
    /// Nodes that a promotion could not reach. Each becomes a subordinate when it answers.
    pub awaited: Vec<Address>,
    pub node_name: String,
    pub port: u16,
    /// `None` means every address.
    pub listen: Option<IpAddr>,
    pub encryption: bool,
    pub bandwidth_limit: BandwidthLimit,
    pub priority: Patterns,
    pub exclude: Patterns,
    pub append_only: Patterns,
    pub whole_files: Patterns,
    /// A program and its first arguments.
    pub on_arrival: Option<Vec<String>>,
    pub propagate_deletes: bool,
    pub scrub_every: Option<Duration>,
    pub keep_versions: Option<Duration>,
    /// A name or a number.
    pub archive_group: Option<String>,
    pub io_backend: BackendChoice,
    pub cpu_affinity: Affinity,
    pub metrics_listen: Option<ListenAddress>,
    pub pool: PoolConfig,
}

impl Config {
    pub fn is_master(&self) -> bool {
        !(self.subordinates.is_empty() && self.awaited.is_empty())
    }

    pub fn is_relay(&self) -> bool {
        !self.is_master() && !self.relay_to.is_empty()
    }

    /// Whether this node replicates to others, as a master or as a relay.
    pub fn sends(&self) -> bool {
        self.is_master() || self.is_relay()
    }

    /// A relay that has been promoted goes on serving the nodes behind it.
    pub fn recipients(&self) -> impl Iterator<Item = &Recipient> {
        self.subordinates.iter().chain(self.relay_to.iter().filter(|behind| !self.subordinates.contains(behind)))
    }

    pub fn listen_address(&self) -> ListenAddress {
        ListenAddress { ip: self.listen, port: self.port }
    }

    /// Whether this is IBM's single-threaded mode, in which one thread reads and sends, on `PORT` alone.
    pub fn is_single_threaded(&self) -> bool {
        self.compression_level == Level::Fixed(0) && self.sender_threads == Senders::Fixed(1)
    }

    /// The address at which the pool's other nodes, and this home's own commands, dial this node.
    pub fn advertised(&self) -> Address {
        let is_embedded = self.pool.catalogue == Some(CatalogueChoice::Embedded);
        if !is_embedded && let Some(given) = &self.pool.advertise {
            return given.or_port(self.port);
        }
        let host = match self.listen {
            Some(address) if !address.is_unspecified() => address.to_string(),
            _ if is_embedded => "127.0.0.1".into(),
            _ => host_name().to_ascii_lowercase(),
        };
        Address { host, port: self.port }
    }
}
