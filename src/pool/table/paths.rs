//! Refuses the paths that are neither a file, a directory nor a usable pipe.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, bail};
use rustix::fs::{PROC_SUPER_MAGIC, statfs};

use crate::store::pipes::names_a_descriptor;

/// A path that does not exist passes.
pub fn refuse_streams(path: &Path) -> Result<()> {
    const CURE: &str = "name a regular file, a directory or a pipe";
    let kind = match path.metadata().map(|found| found.file_type()) {
        Ok(kind) if kind.is_socket() => "a socket",
        Ok(kind) if kind.is_char_device() || kind.is_block_device() => "a device",
        // The file behind it has an offset, and may be open for appending.
        _ if names_a_descriptor(path) => "an open descriptor",
        // Files in /proc have contents but no size.
        _ if statfs(path).is_ok_and(|found| found.f_type == PROC_SUPER_MAGIC) => "an entry of /proc",
        _ => return Ok(()),
    };
    bail!("it is {kind}; {CURE}")
}
