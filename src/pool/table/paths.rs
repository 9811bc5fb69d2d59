//! Refuses the paths that name a stream, where a table needs a file or a directory.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustix::fs::{PROC_SUPER_MAGIC, statfs};

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// Whether its last name, or that of a link on the way, lies in /proc. `/dev/stdout` and `/dev/fd/3` lead there,
/// and then on to the file that the shell opened, which has an offset and may be open for appending.
fn leads_into_proc(path: &Path) -> bool {
    let dir_of = |path: &Path| Path::new(".").join(path.parent().unwrap_or(path));
    // Without a last slash or `.`, which would have the kernel follow the link.
    let follow = |link: &std::path::PathBuf| Some(dir_of(link).join(link.components().as_path().read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow)
        .take(MOST_LINKS)
        .any(|step| statfs(dir_of(&step)).is_ok_and(|found| found.f_type == PROC_SUPER_MAGIC))
}

/// A path that does not exist passes.
pub fn refuse_streams(path: &Path) -> Result<()> {
    const CURE: &str = "name a regular file or a directory";
    ensure!(path != Path::new("-"), "a table cannot be piped; {CURE}, or write ./- for a file of that name");
    let kind = match path.metadata().map(|found| found.file_type()) {
        Ok(kind) if kind.is_fifo() => "a pipe or a FIFO",
        Ok(kind) if kind.is_socket() => "a socket",
        Ok(kind) if kind.is_char_device() || kind.is_block_device() => "a device",
        _ if leads_into_proc(path) => "an open descriptor or another entry of /proc",
        _ => return Ok(()),
    };
    bail!("it is {kind}; {CURE}")
}
