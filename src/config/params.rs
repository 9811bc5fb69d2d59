//! Every parameter: its name, range, default and effect on [`Config`].

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use super::pool::{self, PoolConfig};
use super::values::{self, Address, DEFAULT_PORT, Patterns, choice, number, switch};
use super::{Invalid, intended_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Fixed(u8),
    Auto,
}

impl std::fmt::Display for Level {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Fixed(level) => level.fmt(out),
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

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub compression_level: Level,
    pub compression_threads: u8,
    pub sender_threads: u8,
    pub compression_codec: CodecChoice,
    /// Relative to the home, unless absolute.
    pub data_dir: PathBuf,
    pub subordinates: Vec<Address>,
    pub node_name: String,
    pub port: u16,
    pub listen: Option<IpAddr>,
    pub encryption: bool,
    pub bandwidth_limit: Option<u64>,
    pub priority: Patterns,
    pub exclude: Patterns,
    pub append_only: Patterns,
    pub propagate_deletes: bool,
    pub scrub_every: Option<Duration>,
    pub io_backend: BackendChoice,
    pub cpu_affinity: Affinity,
    pub metrics_listen: Option<(Option<IpAddr>, u16)>,
    pub pool: PoolConfig,
}

const DEFAULT_COMPRESSION_THREADS: u8 = 4;
const MAX_SUBORDINATES: usize = 32;

impl Default for Config {
    fn default() -> Self {
        Self {
            compression_level: Level::Fixed(0),
            compression_threads: DEFAULT_COMPRESSION_THREADS,
            sender_threads: 1,
            compression_codec: CodecChoice::Deflate,
            data_dir: "data".into(),
            subordinates: Vec::new(),
            node_name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            port: DEFAULT_PORT,
            listen: None,
            encryption: true,
            bandwidth_limit: None,
            priority: Patterns::default(),
            exclude: Patterns::default(),
            append_only: Patterns::default(),
            propagate_deletes: false,
            scrub_every: Some(Duration::from_secs(7 * 24 * 3600)),
            io_backend: BackendChoice::Auto,
            cpu_affinity: Affinity::Auto,
            metrics_listen: None,
            pool: PoolConfig::default(),
        }
    }
}

impl Config {
    /// IBM's single-threaded mode: one thread reads and sends, on `PORT` alone.
    pub fn single_threaded(&self) -> bool {
        self.compression_level == Level::Fixed(0) && self.sender_threads == 1
    }
}

#[derive(Debug)]
pub struct Param {
    pub name: &'static str,
    pub default: &'static str,
    pub range: &'static str,
    set: fn(&mut Config, &str) -> Result<(), String>,
}

macro_rules! param {
    ($name:literal, $default:literal, $range:literal, $($field:ident).+, $parse:expr) => {
        Param {
            name: $name,
            default: $default,
            range: $range,
            set: |config, text| {
                let parse: fn(&str) -> Result<_, String> = $parse;
                parse(text).map(|value| config.$($field).+ = value)
            },
        }
    };
}

pub const PARAMS: &[Param] = &[
    param!("COMPRESSION_LEVEL", "0", "0-9, AUTO", compression_level, level),
    param!("COMPRESSION_THREADS", "4", "1-64", compression_threads, compression_threads),
    param!("SENDER_THREADS", "1", "1-64", sender_threads, |text| number(text, 1..=64)),
    param!("COMPRESSION_CODEC", "deflate", "deflate, zstd, lz4, columnar", compression_codec, codec),
    param!("DATA_DIR", "data", "a path, absolute or in the home", data_dir, |text| Ok(text.into())),
    param!("SUBORDINATES", "none", "HOST[:PORT],...", subordinates, subordinates),
    param!("NODE_NAME", "the host name", "a name", node_name, node_name),
    param!("PORT", "52573", "1-65535", port, |text| number(text, 1..=u16::MAX)),
    param!("LISTEN", "all", "all, an IPv4 or IPv6 address", listen, listen),
    param!("ENCRYPTION", "on", "on, off", encryption, switch),
    param!("BANDWIDTH_LIMIT", "none", "such as 50MB/s or 400mbit", bandwidth_limit, |text| unless_none(
        text,
        values::bandwidth
    )),
    param!("PRIORITY", "none", "PATTERN,...", priority, Patterns::parse),
    param!("EXCLUDE", "none", "PATTERN,...", exclude, Patterns::parse),
    param!("APPEND_ONLY", "none", "PATTERN,...", append_only, Patterns::parse),
    param!("PROPAGATE_DELETES", "off", "on, off", propagate_deletes, switch),
    param!("SCRUB_EVERY", "7d", "a time, none", scrub_every, |text| unless_none(text, values::parse_duration)),
    param!("IO_BACKEND", "auto", "auto, io_uring, epoll", io_backend, backend),
    param!("CPU_AFFINITY", "auto", "auto, off, cores such as 0-3,8", cpu_affinity, affinity),
    param!("METRICS_LISTEN", "none", "PORT on 127.0.0.1, ADDRESS:PORT, all:PORT", metrics_listen, |text| unless_none(
        text,
        metrics_listen
    )),
    param!("POOL", "none", "embedded, or etcd's URL,...", pool.catalogue, |text| unless_none(text, pool::catalogue)),
    param!("POOL_NAME", "default", "a name", pool.name, node_name),
    param!("POOL_DIR", "pool", "a path, absolute or in the home", pool.dir, |text| Ok(text.into())),
    param!("ADVERTISE", "LISTEN or the host name", "HOST[:PORT]", pool.advertise, |text| pool::advertise(text)
        .map(Some)),
    param!("ZONE", "none", "a name", pool.zone, |text| unless_none(text, node_name)),
    param!("WEIGHT", "1", "0, or 0.001-1000000", pool.weight, pool::weight),
    param!("ETCD_CA", "none", "a PEM file", pool.etcd_ca, file),
    param!("ETCD_CERT", "none", "a PEM file", pool.etcd_cert, file),
    param!("ETCD_KEY", "none", "a PEM file", pool.etcd_key, file),
    param!("ETCD_AUTH_FILE", "none", "a file with USER:PASSWORD", pool.etcd_auth_file, file),
];

fn unless_none<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    if text.eq_ignore_ascii_case("none") { Ok(None) } else { parse(text).map(Some) }
}

fn file(text: &str) -> Result<Option<PathBuf>, String> {
    unless_none(text, |text| Ok(text.into()))
}

fn level(text: &str) -> Result<Level, String> {
    if text.eq_ignore_ascii_case("auto") {
        Ok(Level::Auto)
    } else {
        number(text, 0..=9).map(Level::Fixed).map_err(|cure| cure + ", or AUTO")
    }
}

fn compression_threads(text: &str) -> Result<u8, String> {
    // IBM's line for turning compression off sets this to 0.
    if text == "0" { Ok(DEFAULT_COMPRESSION_THREADS) } else { number(text, 1..=64) }
}

fn codec(text: &str) -> Result<CodecChoice, String> {
    choice(
        text,
        &[
            ("deflate", CodecChoice::Deflate),
            ("zstd", CodecChoice::Zstd),
            ("lz4", CodecChoice::Lz4),
            ("columnar", CodecChoice::Columnar),
        ],
    )
}

fn backend(text: &str) -> Result<BackendChoice, String> {
    choice(
        text,
        &[("auto", BackendChoice::Auto), ("io_uring", BackendChoice::IoUring), ("epoll", BackendChoice::Epoll)],
    )
}

fn affinity(text: &str) -> Result<Affinity, String> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(Affinity::Auto),
        "off" => Ok(Affinity::Off),
        _ => values::cpu_list(text).map(Affinity::Cores),
    }
}

fn subordinates(text: &str) -> Result<Vec<Address>, String> {
    let addresses: Vec<Address> =
        unless_none(text, |text| values::list(text).map(str::parse).collect())?.unwrap_or_default();
    if addresses.len() > MAX_SUBORDINATES {
        return Err(format!("list at most {MAX_SUBORDINATES} subordinates"));
    }
    match addresses.iter().enumerate().find(|(index, address)| addresses[..*index].contains(address)) {
        Some((_, twice)) => Err(format!("list {twice} only once")),
        None => Ok(addresses),
    }
}

fn node_name(text: &str) -> Result<String, String> {
    let plain = text.len() <= 255 && text.chars().all(|letter| letter.is_alphanumeric() || "-._".contains(letter));
    if plain { Ok(text.into()) } else { Err("use up to 255 letters, digits, dots, dashes and underscores".into()) }
}

fn listen(text: &str) -> Result<Option<IpAddr>, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(None);
    }
    text.trim_matches(['[', ']'])
        .parse()
        .map(Some)
        .map_err(|_| "use all, or an IPv4 or IPv6 address without a port".into())
}

/// Metrics are served to anyone, so other hosts get them only if an address says so.
fn metrics_listen(text: &str) -> Result<(Option<IpAddr>, u16), String> {
    let cure = |_| "use a port for this host alone, ADDRESS:PORT, or all:PORT for every address".to_owned();
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    let address = match host {
        _ if host.is_empty() || host.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
        _ if host.contains(':') && !host.starts_with('[') => return Err("write an IPv6 address like [::1]:9573".into()),
        _ => listen(host).map_err(cure)?,
    };
    Ok((address, number(port, 1..=u16::MAX).map_err(cure)?))
}

impl Param {
    pub fn named(name: &str) -> Result<&'static Self, Invalid> {
        let upper = name.trim().to_ascii_uppercase();
        let wanted = if upper == "COMPRESSOR_THREADS" { "COMPRESSION_THREADS" } else { &upper };
        PARAMS.iter().find(|param| param.name == wanted).ok_or_else(|| {
            let names: Vec<_> = PARAMS.iter().map(|param| param.name).collect();
            let cure = match intended_name(wanted, &names) {
                Some(intended) => format!("did you mean {intended}?"),
                None => "`man ptsconfigure` and `ptsconfigure -list` name them all".into(),
            };
            Invalid(format!("unknown parameter {:?}; {cure}", name.trim()))
        })
    }

    /// An empty value leaves the default.
    pub fn apply(&self, config: &mut Config, value: &str) -> Result<(), Invalid> {
        let result = match value {
            "" => Ok(()),
            _ if value.contains(char::is_control) => Err("remove the control character".into()),
            _ => (self.set)(config, value),
        };
        result.map_err(|cure| Invalid(format!("{} cannot be {value:?}: {cure}", self.name)))
    }
}

/// Reads and checks `K=V,K=V`. A piece without `=` continues the value before it.
pub fn parse_assignments(text: &str) -> Result<Vec<(&'static Param, String)>, Invalid> {
    let mut assignments: Vec<(&'static Param, String)> = Vec::new();
    for piece in text.split(',').filter(|piece| !piece.trim().is_empty()) {
        match (piece.split_once('='), assignments.last_mut()) {
            (Some((name, value)), _) => assignments.push((Param::named(name)?, value.into())),
            (None, Some((_, value))) => value.extend([",", piece]),
            (None, None) => {
                return Err(Invalid(format!("{piece:?} has no value; write KEY=VALUE, or KEY= for the default")));
            }
        }
    }
    for (param, value) in &mut assignments {
        *value = values::unquoted(value.trim()).into();
        param.apply(&mut Config::default(), value)?;
    }
    for (index, (param, value)) in assignments.iter().enumerate() {
        if assignments[..index].iter().any(|(earlier, other)| earlier.name == param.name && other != value) {
            return Err(Invalid(format!("{} is given two different values; keep one", param.name)));
        }
    }
    if assignments.is_empty() {
        return Err(Invalid("no parameter given; write KEY=VALUE".into()));
    }
    Ok(assignments)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_listed_defaults_are_the_real_ones() {
        for param in
            PARAMS.iter().filter(|param| !param.default.ends_with("the host name") && param.range != "PATTERN,...")
        {
            let mut config = Config::default();
            param.apply(&mut config, param.default).unwrap();
            assert_eq!(config, Config::default(), "{}", param.name);
        }
    }

    #[test]
    fn a_piece_without_an_equals_sign_continues_the_value() {
        let parsed = parse_assignments("SUBORDINATES=a,b,compressor_threads=0,PORT=").unwrap();
        let shown: Vec<_> = parsed.iter().map(|(param, value)| (param.name, value.as_str())).collect();
        assert_eq!(shown, [("SUBORDINATES", "a,b"), ("COMPRESSION_THREADS", "0"), ("PORT", "")]);
    }
}
