//! The arguments of `pts copy`: a path here, or one on another host.

use std::ffi::OsStr;

use crate::config::{Address, Invalid};
use crate::wire::printable;

#[derive(Clone, Debug, PartialEq)]
pub enum Remote {
    Daemon(Address),
}

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub remote: Option<Remote>,
    /// As typed. Nothing in it is expanded or unescaped.
    pub path: Vec<u8>,
}

impl Endpoint {
    pub fn parse(argument: &OsStr) -> Result<Self, Invalid> {
        let bytes = argument.as_encoded_bytes();
        let Some(rest) = bytes.strip_prefix(b"pts://") else { return Ok(Self { remote: None, path: bytes.into() }) };
        let (host, path) = rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()));
        let address =
            String::from_utf8_lossy(host).parse().map_err(|cure| Invalid(format!("{}: {cure}", printable(bytes))))?;
        Ok(Self { remote: Some(Remote::Daemon(address)), path: path.into() })
    }
}
