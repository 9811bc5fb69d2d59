//! Turns the paths that people type into paths under `DATA_DIR`. Reads links on the disk.

use std::path::{Component, Path, PathBuf};

use crate::config::Invalid;
use crate::wire::RelPath;

/// A relative path is taken from the working directory if that leads into `DATA_DIR`, and from
/// `DATA_DIR` otherwise.
pub fn under_data_dir(data_dir: &Path, typed: &[PathBuf]) -> Result<Vec<RelPath>, Invalid> {
    let data_dir = data_dir.canonicalize().unwrap_or_else(|_| data_dir.into());
    typed.iter().map(|path| resolve(&data_dir, path)).collect()
}

fn resolve(data_dir: &Path, typed: &Path) -> Result<RelPath, Invalid> {
    if let Ok(from_working_dir) = std::path::absolute(typed)
        && let Some(path) = relative_to(data_dir, &from_working_dir)
    {
        return Ok(path);
    }
    relative_to(data_dir, &data_dir.join(typed))
        .ok_or_else(|| Invalid(format!("{typed:?} is not under DATA_DIR {data_dir:?}")))
}

fn relative_to(data_dir: &Path, path: &Path) -> Option<RelPath> {
    let real = with_real_parent(path);
    let Ok(inside) = real.strip_prefix(data_dir) else {
        // A link from outside to DATA_DIR itself stands for all of DATA_DIR.
        let is_link_to_data_dir = path.canonicalize().is_ok_and(|target| target == data_dir);
        return is_link_to_data_dir.then_some(RelPath::ROOT);
    };
    let inside: PathBuf = inside.components().filter(|part| *part != Component::CurDir).collect();
    RelPath::new(inside.as_os_str().as_encoded_bytes()).ok()
}

/// Resolves those directories of a path that exist, and leaves its last name alone: a link is meant as a link.
fn with_real_parent(path: &Path) -> PathBuf {
    if let Some(parent) = path.parent()
        && let Some(name) = path.file_name()
    {
        return parent.canonicalize().unwrap_or_else(|_| with_real_parent(parent)).join(name);
    }
    path.canonicalize().unwrap_or_else(|_| path.into())
}
