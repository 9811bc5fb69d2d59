//! The parameters that make a node a part of a pool, and their parsers. Reads the kernel's boot id.

use std::net::IpAddr;
use std::path::PathBuf;

use super::values::{Address, host_name, list};

const ETCD_CLIENT_PORT: u16 = 2379;

#[derive(Clone, Debug, PartialEq)]
pub enum CatalogueChoice {
    Embedded,
    /// etcd's client URLs, each with its scheme and port.
    Etcd(Vec<String>),
}

/// The pool's part of `Config`. A path is relative to the home, unless it is absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolConfig {
    pub catalogue: Option<CatalogueChoice>,
    pub name: String,
    pub etcd_ca: Option<PathBuf>,
    pub etcd_cert: Option<PathBuf>,
    pub etcd_key: Option<PathBuf>,
    pub etcd_auth_file: Option<PathBuf>,
    pub advertise: Option<PartialAddress>,
    pub dir: PathBuf,
    pub zone: Option<String>,
    pub weight: f64,
}

impl PoolConfig {
    /// Without `ZONE`, the workers under one running kernel are a zone. Host names and machine ids would not do:
    /// containers on one host differ in them, and cloned machines share them.
    pub fn zone_or_host(&self) -> String {
        if let Some(zone) = &self.zone {
            return zone.clone();
        }
        match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
            Ok(boot_id) => format!("host:{boot_id:.8}"),
            Err(_) => format!("host:{}", host_name()),
        }
    }
}

/// An address that others can dial, whose port may have been left out.
#[derive(Clone, Debug, PartialEq)]
pub struct PartialAddress {
    host: String,
    port: Option<u16>,
}

impl PartialAddress {
    fn parse(text: &str) -> Result<Self, String> {
        let Address { host, port } = text.parse()?;
        if host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified()) {
            return Err("use an address at which other hosts can reach this one".into());
        }
        let has_port = !text.trim_matches(['[', ']']).eq_ignore_ascii_case(&host);
        Ok(Self { host, port: has_port.then_some(port) })
    }

    pub fn or_port(&self, default_port: u16) -> Address {
        Address { host: self.host.clone(), port: self.port.unwrap_or(default_port) }
    }
}

pub(super) fn catalogue(text: &str) -> Result<CatalogueChoice, String> {
    if text.eq_ignore_ascii_case("embedded") {
        return Ok(CatalogueChoice::Embedded);
    }
    match list(text).map(etcd_url).collect::<Option<Vec<_>>>() {
        Some(urls) if !urls.is_empty() => Ok(CatalogueChoice::Etcd(urls)),
        _ => Err("use embedded, or etcd's client URLs such as https://etcd1:2379,https://etcd2:2379".into()),
    }
}

fn etcd_url(text: &str) -> Option<String> {
    let (scheme, rest) = text.split_once("://")?;
    let scheme = scheme.to_ascii_lowercase();
    if scheme != "http" && scheme != "https" {
        return None;
    }
    let address = PartialAddress::parse(rest.trim_end_matches('/')).ok()?;
    Some(format!("{scheme}://{}", address.or_port(ETCD_CLIENT_PORT)))
}

pub(super) fn advertise(text: &str) -> Result<Option<PartialAddress>, String> {
    PartialAddress::parse(text).map(Some)
}

pub(super) fn weight(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(weight) if weight == 0.0 || (0.001..=1e6).contains(&weight) => Ok(weight),
        _ => Err("use 0, or a number from 0.001 to 1000000".into()),
    }
}
