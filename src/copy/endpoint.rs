//! The arguments of `pts copy`: a path here, or one on another host.

use std::ffi::OsStr;

use crate::config::{Address, Invalid};
use crate::wire::printable;

#[derive(Clone, Debug, PartialEq)]
pub enum Remote {
    Daemon(Address),
    /// `[USER@]HOST`, as ssh takes it.
    Ssh(String),
}

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub remote: Option<Remote>,
    /// As typed. Nothing in it is expanded or unescaped.
    pub path: Vec<u8>,
}

/// Where the host ends in `[USER@]HOST:PATH`. As for scp, a slash before it makes the path local.
fn host_end(bytes: &[u8]) -> Option<usize> {
    let first_name = bytes.split(|&byte| byte == b'/').next()?;
    let colon = first_name.iter().position(|&byte| byte == b':').filter(|&at| at > 0)?;
    match memchr::memmem::find(first_name, b"]:") {
        Some(bracket) if first_name[..colon].contains(&b'[') => Some(bracket + 1),
        _ => Some(colon),
    }
}

impl Endpoint {
    pub fn parse(argument: &OsStr) -> Result<Self, Invalid> {
        let bytes = argument.as_encoded_bytes();
        let invalid = |cure: &str| Invalid(format!("{}: {cure}", printable(bytes)));
        if let Some(rest) = bytes.strip_prefix(b"pts://") {
            let (host, path) = rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()));
            let address = String::from_utf8_lossy(host).parse().map_err(|cure: String| invalid(&cure))?;
            return Ok(Self { remote: Some(Remote::Daemon(address)), path: path.into() });
        }
        let Some((host, path)) = host_end(bytes).map(|end| (&bytes[..end], &bytes[end + 1..])) else {
            return Ok(Self { remote: None, path: bytes.into() });
        };
        if [&b"ssh"[..], b"scp", b"sftp", b"rsync"].contains(&host) && path.starts_with(b"//") {
            return Err(invalid("write [USER@]HOST:PATH for ssh, or pts://HOST/PATH for a daemon"));
        }
        // ssh would take a leading dash for an option, and may put these names into a ProxyCommand.
        let host = String::from_utf8_lossy(host).replace(['[', ']'], "");
        let is_plain = |part: &str| {
            !part.is_empty()
                && !part.starts_with('-')
                && part.chars().all(|letter| letter.is_alphanumeric() || "-._:%+".contains(letter))
        };
        if !host.split('@').all(is_plain) {
            return Err(invalid("that is no [USER@]HOST; for a local name with a colon, put ./ before it"));
        }
        // The far end starts in the user's home.
        let path = match path {
            b"" | b"~" => b".".into(),
            [b'~', b'/', rest @ ..] => [b"./", rest].concat(),
            [b'~', ..] => {
                return Err(invalid(
                    "~USER is not expanded; give the whole path, or ./ before a name that starts with ~",
                ));
            }
            _ => path.into(),
        };
        Ok(Self { remote: Some(Remote::Ssh(host)), path })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_and_paths_are_told_apart_as_scp_does() {
        let parse = |text: &str| Endpoint::parse(text.as_ref());
        for (text, host, path) in
            [("a:b:c", "a", "b:c"), ("u@h:", "u@h", "."), ("u@[::1]:~//x", "u@::1", ".//x"), ("h:[x]:y", "h", "[x]:y")]
        {
            assert_eq!(parse(text).unwrap(), Endpoint { remote: Some(Remote::Ssh(host.into())), path: path.into() });
        }
        assert!(["./a:b", "/a:b", ":a", "plain"].iter().all(|text| parse(text).unwrap().remote.is_none()));
        assert!(
            ["-oProxyCommand=x:y", "u@-h:y", "$(x):y", "@h:y", "h:~u/x", "ssh://h/x"]
                .iter()
                .all(|text| parse(text).is_err())
        );
    }
}
