//! The table of parameters: each one's name, default, range and parser. Reads only the host's name.
//!
//! To add a parameter, add a field to [`Config`] or [`PoolConfig`], and a row here.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::str::FromStr;

use super::bandwidth::BandwidthLimit;
use super::effective::{Affinity, BackendChoice, CodecChoice, Config, Level, Senders};
use super::invalid::Invalid;
use super::pool::{self, PoolConfig};
use super::recipient::Recipient;
use super::spelling::intended_name;
use super::values::{self, Address, DEFAULT_PORT, ListenAddress, Patterns, choice, host_name, number, switch};

const DEFAULT_COMPRESSION_THREADS: &str = "4";
const MOST_SUBORDINATES: usize = 32;
const MOST_NAME_BYTES: usize = 255;

#[derive(Debug)]
pub struct Param {
    pub name: &'static str,
    /// The default, as `ptsconfigure -list` shows it.
    pub default: &'static str,
    pub range: &'static str,
    /// Parses a value into its field. An error says what to write instead.
    set: fn(&mut Config, &str) -> Result<(), String>,
}

/// Makes [`PARAMS`] and `Config::default()` from one table, so that a default is written once.
macro_rules! parameters {
    (
        node { $($field:ident: $row:tt,)+ }
        pool { $($pool_field:ident: $pool_row:tt,)+ }
    ) => {
        pub const PARAMS: &[Param] = &[$(param!($field, $row),)+ $(param!(pool.$pool_field, $pool_row),)+];

        impl Default for Config {
            fn default() -> Self {
                Self { $($field: default_value!($row),)+ pool: PoolConfig::default() }
            }
        }

        impl Default for PoolConfig {
            fn default() -> Self {
                Self { $($pool_field: default_value!($pool_row),)+ }
            }
        }
    };
}

macro_rules! param {
    ($($field:ident).+, ($name:literal, $default:expr $(=> $value:expr)?, $range:literal, $parse:expr)) => {
        Param {
            name: $name,
            default: $default,
            range: $range,
            set: |config, text| {
                config.$($field).+ = $parse(text)?;
                Ok(())
            },
        }
    };
}

macro_rules! default_value {
    (($name:literal, $default:expr => $value:expr, $range:literal, $parse:expr)) => {
        $value
    };
    (($name:literal, $default:expr, $range:literal, $parse:expr)) => {
        $parse($default).expect("a default is a valid value")
    };
}

// A row is `field: (NAME, default, range, parser)`. The default is parsed like any other value, unless `=>` gives
// the value that its text describes.
parameters! {
    node {
        compression_level: ("COMPRESSION_LEVEL", "0", "0-9, AUTO", level),
        compression_threads: ("COMPRESSION_THREADS", DEFAULT_COMPRESSION_THREADS, "1-64", compression_threads),
        sender_threads: ("SENDER_THREADS", "1", "1-64, AUTO", senders),
        compression_codec: ("COMPRESSION_CODEC", "deflate", "deflate, zstd, lz4, columnar", codec),
        data_dir: ("DATA_DIR", "data", "a path, absolute or in the home", path),
        subordinates: ("SUBORDINATES", "none", "HOST[:PORT][/DIR],...", nodes::<Recipient>),
        relay_to: ("RELAY_TO", "none", "HOST[:PORT][/DIR],...", nodes::<Recipient>),
        awaited: ("AWAITED", "none", "HOST[:PORT],...", nodes::<Address>),
        node_name: ("NODE_NAME", "the host name" => host_name(), "a name", name),
        port: ("PORT", "52573" => DEFAULT_PORT, "1-65535", values::port),
        listen: ("LISTEN", "all", "all, an IPv4 or IPv6 address", listen),
        encryption: ("ENCRYPTION", "on", "on, off", switch),
        bandwidth_limit: ("BANDWIDTH_LIMIT", "none", "such as 50MB/s, 400mbit or a timetable; NODE=LIMIT", BandwidthLimit::parse),
        priority: ("PRIORITY", "none", "PATTERN,...", Patterns::parse),
        exclude: ("EXCLUDE", "none", "PATTERN,...", Patterns::parse),
        append_only: ("APPEND_ONLY", "none", "PATTERN,...", Patterns::parse),
        whole_files: ("WHOLE_FILES", "none", "PATTERN,...", Patterns::parse_without_bare_spaces),
        on_arrival: ("ON_ARRIVAL", "none", "a program and its arguments", none_or(values::command)),
        propagate_deletes: ("PROPAGATE_DELETES", "off", "on, off", switch),
        scrub_every: ("SCRUB_EVERY", "7d", "a time, none", none_or(values::parse_duration)),
        keep_versions: ("KEEP_VERSIONS", "1d", "a time, none", none_or(values::parse_duration)),
        archive_group: ("ARCHIVE_GROUP", "pts-archive", "a group's name or number, none", none_or(name)),
        io_backend: ("IO_BACKEND", "auto", "auto, io_uring, epoll", backend),
        cpu_affinity: ("CPU_AFFINITY", "auto", "auto, off, cores such as 0-3,8", affinity),
        metrics_listen: ("METRICS_LISTEN", "none", "PORT on 127.0.0.1, ADDRESS:PORT, all:PORT", none_or(metrics_listen)),
    }
    pool {
        catalogue: ("POOL", "none", "embedded, or etcd's URL,...", none_or(pool::catalogue)),
        name: ("POOL_NAME", "default", "a name", name),
        dir: ("POOL_DIR", "pool", "a path, absolute or in the home", path),
        advertise: ("ADVERTISE", "LISTEN or the host name" => None, "HOST[:PORT]", pool::advertise),
        zone: ("ZONE", "none", "a name", none_or(name)),
        weight: ("WEIGHT", "1", "0, or 0.001-1000000", pool::weight),
        etcd_ca: ("ETCD_CA", "none", "a PEM file", none_or(path)),
        etcd_cert: ("ETCD_CERT", "none", "a PEM file", none_or(path)),
        etcd_key: ("ETCD_KEY", "none", "a PEM file", none_or(path)),
        etcd_auth_file: ("ETCD_AUTH_FILE", "none", "a file with USER:PASSWORD", none_or(path)),
    }
}

impl Param {
    pub fn named(name: &str) -> Result<&'static Self, Invalid> {
        let upper = name.trim().to_ascii_uppercase();
        let wanted = if upper == "COMPRESSOR_THREADS" { "COMPRESSION_THREADS" } else { &upper };
        if let Some(param) = PARAMS.iter().find(|param| param.name == wanted) {
            return Ok(param);
        }
        let names: Vec<_> = PARAMS.iter().map(|param| param.name).collect();
        let cure = match intended_name(wanted, &names) {
            Some(intended) => format!("did you mean {intended}?"),
            None => "`man ptsconfigure` and `ptsconfigure -list` name them all".into(),
        };
        Err(Invalid(format!("unknown parameter {:?}; {cure}", name.trim())))
    }

    /// Sets this parameter's field. An empty value leaves the field as it is.
    pub fn apply(&self, config: &mut Config, value: &str) -> Result<(), Invalid> {
        let result = match value {
            "" => Ok(()),
            _ if value.contains(char::is_control) => Err("remove the control character".into()),
            _ => (self.set)(config, value),
        };
        result.map_err(|cure| Invalid(format!("{} cannot be {value:?}: {cure}", self.name)))
    }

    /// Whether the value is a command, in which `=` is ordinary.
    pub(super) fn is_command(&self) -> bool {
        self.name == "ON_ARRIVAL"
    }

    pub fn check(&self, value: &str) -> Result<(), Invalid> {
        self.apply(&mut Config::default(), value)
    }
}

/// Makes a parser that also takes the word `none`.
fn none_or<T>(parse: fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<Option<T>, String> {
    move |text| if text.eq_ignore_ascii_case("none") { Ok(None) } else { parse(text).map(Some) }
}

fn path(text: &str) -> Result<PathBuf, String> {
    Ok(text.into())
}

fn thread_count(text: &str) -> Result<u8, String> {
    number(text, 1..=64)
}

fn senders(text: &str) -> Result<Senders, String> {
    if text.eq_ignore_ascii_case("auto") {
        Ok(Senders::Auto)
    } else {
        thread_count(text).map(Senders::Fixed).map_err(|cure| cure + ", or AUTO")
    }
}

fn level(text: &str) -> Result<Level, String> {
    if text.eq_ignore_ascii_case("auto") {
        Ok(Level::Auto)
    } else {
        number(text, 0..=9).map(Level::Fixed).map_err(|cure| cure + ", or AUTO")
    }
}

fn compression_threads(text: &str) -> Result<u8, String> {
    // IBM's line for turning compression off sets COMPRESSION_THREADS to 0.
    thread_count(if text == "0" { DEFAULT_COMPRESSION_THREADS } else { text })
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

fn nodes<T: FromStr<Err = String> + PartialEq + std::fmt::Display>(text: &str) -> Result<Vec<T>, String> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let addresses = values::list(text).map(str::parse).collect::<Result<Vec<T>, _>>()?;
    if addresses.len() > MOST_SUBORDINATES {
        return Err(format!("list at most {MOST_SUBORDINATES} subordinates"));
    }
    for (index, address) in addresses.iter().enumerate() {
        if addresses[..index].contains(address) {
            return Err(format!("list {address} only once"));
        }
    }
    Ok(addresses)
}

fn name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "-._".contains(letter));
    if !is_plain || text.len() > MOST_NAME_BYTES {
        return Err(format!("use up to {MOST_NAME_BYTES} letters, digits, dots, dashes and underscores"));
    }
    Ok(text.into())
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
fn metrics_listen(text: &str) -> Result<ListenAddress, String> {
    let cure = |_| "use a port for this host alone, ADDRESS:PORT, or all:PORT for every address".to_owned();
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    let ip = match host {
        _ if host.is_empty() || host.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
        _ if host.contains(':') && !host.starts_with('[') => return Err("write an IPv6 address like [::1]:9573".into()),
        _ => listen(host).map_err(cure)?,
    };
    Ok(ListenAddress { ip, port: values::port(port).map_err(cure)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_listed_defaults_are_the_real_ones() {
        for param in PARAMS {
            if param.default.ends_with("the host name") || param.range == "PATTERN,..." {
                continue;
            }
            let mut config = Config::default();
            param.apply(&mut config, param.default).unwrap();
            assert_eq!(config, Config::default(), "{}", param.name);
        }
    }
}
