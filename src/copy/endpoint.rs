//! The arguments of `pts copy`: a path here, or one on another host.

use std::ffi::OsStr;

use crate::config::{Address, Invalid};
use crate::wire::printable;

/// Other programs' URLs. Any other word before `://` is a host, as in `"$host:/$absolute_path"`.
const SCHEMES: [&str; 13] =
    ["file", "ftp", "ftps", "gs", "http", "https", "nfs", "rsync", "s3", "scp", "sftp", "smb", "ssh"];
const REMOTE_FORMS: &str = "write [USER@]HOST:PATH for ssh, or pts://HOST/PATH for a ptsd";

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

/// For a path that begins with `~`: the same path, seen from the home directory.
pub(super) fn below_home(typed: &[u8]) -> Result<Option<Vec<u8>>, Invalid> {
    match typed {
        [b'~', rest @ ..] if matches!(rest, [] | [b'/', ..]) => Ok(Some([b".", rest].concat())),
        [b'~', ..] => {
            Err(Invalid("~USER is not expanded; give the whole path, or ./ before a name that starts with ~".into()))
        }
        _ => Ok(None),
    }
}

impl Endpoint {
    pub fn parse(argument: &OsStr) -> Result<Self, Invalid> {
        let bytes = argument.as_encoded_bytes();
        let invalid = |cure: &str| Invalid(format!("{}: {cure}", printable(bytes)));
        if let Some((scheme, rest)) = bytes.split_at_checked("pts://".len())
            && scheme.eq_ignore_ascii_case(b"pts://")
        {
            let (host, path) = rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()));
            let address = String::from_utf8_lossy(host).parse().map_err(|cure: String| invalid(&cure))?;
            return Ok(Self { remote: Some(Remote::Daemon(address)), path: path.into() });
        }
        let Some((host, path)) = host_end(bytes).map(|end| (&bytes[..end], &bytes[end + 1..])) else {
            return Ok(Self { remote: None, path: bytes.into() });
        };
        let is_url =
            path.starts_with(b"//") && SCHEMES.iter().any(|scheme| host.eq_ignore_ascii_case(scheme.as_bytes()));
        if is_url {
            return Err(invalid(&format!("pts does not take this kind of URL; {REMOTE_FORMS}")));
        }
        if path.starts_with(b":") {
            return Err(invalid(&format!(
                "HOST::MODULE names an rsync daemon, which pts cannot talk to; {REMOTE_FORMS}. An IPv6 address goes in \
                 brackets, and ./ before a name that starts with a colon"
            )));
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
        let path = if path.is_empty() { b"~" } else { path };
        let path = below_home(path).map_err(|Invalid(cause)| invalid(&cause))?.unwrap_or_else(|| path.into());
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

    #[test]
    fn other_programs_addresses_are_not_taken_for_paths() {
        let parse = |text: &str| Endpoint::parse(text.as_ref());
        for text in ["h::module", "u@h::module/x", "h::", "[::1]::module", "fe80::1:x"] {
            assert!(parse(text).unwrap_err().0.contains("rsync daemon"), "{text}");
        }
        for text in ["rsync://h/module", "RSYNC://u@h:873/module", "s3://bucket/x", "file:///x"] {
            assert!(parse(text).unwrap_err().0.contains("URL"), "{text}");
        }
        assert_eq!(parse("PTS://h/x").unwrap(), parse("pts://h/x").unwrap());
        for (text, path) in [("h:./:x", "./:x"), ("h://srv/x", "//srv/x"), ("s3:x", "x")] {
            assert_eq!(parse(text).unwrap().path, path.as_bytes());
        }
    }
}
