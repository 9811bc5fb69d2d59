//! The parameters that make a node a part of a pool.

use std::net::IpAddr;
use std::path::PathBuf;

use super::values::list;
use super::{Address, Config};

#[derive(Clone, Debug, PartialEq)]
pub enum CatalogueChoice {
    Embedded,
    Etcd(Vec<String>),
}

/// Its paths are relative to the home, unless absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolConfig {
    pub catalogue: Option<CatalogueChoice>,
    pub name: String,
    pub etcd_ca: Option<PathBuf>,
    pub etcd_cert: Option<PathBuf>,
    pub etcd_key: Option<PathBuf>,
    pub etcd_auth_file: Option<PathBuf>,
    /// A host, and perhaps a port.
    pub advertise: Option<(String, Option<u16>)>,
    pub dir: PathBuf,
    pub zone: Option<String>,
    pub weight: f64,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            catalogue: None,
            name: "default".into(),
            etcd_ca: None,
            etcd_cert: None,
            etcd_key: None,
            etcd_auth_file: None,
            advertise: None,
            dir: "pool".into(),
            zone: None,
            weight: 1.0,
        }
    }
}

impl PoolConfig {
    /// Without `ZONE`, the workers under one running kernel are a zone. Host names and machine ids would not do:
    /// containers on one host differ in them, and cloned machines share them.
    pub fn zone_or_host(&self) -> String {
        self.zone.clone().unwrap_or_else(|| match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
            Ok(boot_id) => format!("host:{boot_id:.8}"),
            Err(_) => format!("host:{}", rustix::system::uname().nodename().to_string_lossy()),
        })
    }
}

impl Config {
    /// Where the pool's other nodes, and this home's own commands, dial this one.
    pub fn advertised(&self) -> Address {
        let (host, port) = match (&self.pool.advertise, self.listen.filter(|address| !address.is_unspecified())) {
            (Some(given), _) if self.pool.catalogue != Some(CatalogueChoice::Embedded) => given.clone(),
            (_, Some(address)) => (address.to_string(), None),
            _ if self.pool.catalogue == Some(CatalogueChoice::Embedded) => ("127.0.0.1".into(), None),
            _ => (rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase(), None),
        };
        Address { host, port: port.unwrap_or(self.port) }
    }
}

pub(super) fn catalogue(text: &str) -> Result<CatalogueChoice, String> {
    const CURE: &str = "use embedded, or etcd's client URLs such as https://etcd1:2379,https://etcd2:2379";
    let url = |item: &str| {
        let (scheme, rest) = item
            .split_once("://")
            .filter(|(scheme, _)| ["http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known)))
            .ok_or(CURE)?;
        let (host, port) = advertise(rest.trim_end_matches('/')).map_err(|_| CURE)?;
        Ok(format!("{}://{}", scheme.to_ascii_lowercase(), Address { host, port: port.unwrap_or(2379) }))
    };
    match list(text).map(url).collect::<Result<Vec<_>, String>>() {
        _ if text.eq_ignore_ascii_case("embedded") => Ok(CatalogueChoice::Embedded),
        Ok(urls) if !urls.is_empty() => Ok(CatalogueChoice::Etcd(urls)),
        _ => Err(CURE.into()),
    }
}

pub(super) fn advertise(text: &str) -> Result<(String, Option<u16>), String> {
    let Address { host, port } = text.parse()?;
    if host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified()) {
        return Err("use an address at which other hosts can reach this one".into());
    }
    let has_port = !text.trim_matches(['[', ']']).eq_ignore_ascii_case(&host);
    Ok((host, has_port.then_some(port)))
}

pub(super) fn weight(text: &str) -> Result<f64, String> {
    let weight = text.parse().ok().filter(|weight| *weight == 0.0 || (0.001..=1e6).contains(weight));
    weight.ok_or_else(|| "use 0, or a number from 0.001 to 1000000".into())
}
