//! Replaces a small file in one step, and reads one back. Touches the disk, and syncs.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};

/// Replaces a file so that a power cut leaves the old or the new one. An existing file keeps
/// its mode and owner, and a link to a file stays a link.
pub fn write_atomically(path: &Path, bytes: &[u8], new_mode: u32) -> Result<()> {
    let real_path = path.canonicalize().unwrap_or_else(|_| path.into());
    replace(&real_path, bytes, new_mode).with_context(|| format!("cannot write {}", path.display()))
}

/// `None` if there is no such file. `cure` ends the message of an error.
pub fn load_json<T: serde::de::DeserializeOwned>(path: &Path, cure: &str) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes
            .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
            .with_context(|| format!("cannot read {}{cure}", path.display())),
    }
}

fn replace(path: &Path, bytes: &[u8], new_mode: u32) -> io::Result<()> {
    let dir = path.parent().unwrap_or(Path::new("."));
    let mut temporary = tempfile::NamedTempFile::new_in(dir)?;
    temporary.write_all(bytes)?;
    let existing = fs::metadata(path).ok();
    let mode = existing.as_ref().map_or(new_mode, MetadataExt::mode);
    temporary.as_file().set_permissions(Permissions::from_mode(mode))?;
    if rustix::process::geteuid().is_root() {
        let owner = match existing {
            Some(existing) => existing,
            None => fs::metadata(dir)?,
        };
        std::os::unix::fs::fchown(&temporary, Some(owner.uid()), Some(owner.gid()))?;
    }
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    crate::io::sys::sync_dir(File::open(dir)?)
}
