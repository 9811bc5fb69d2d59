//! Turns the paths that people type into paths under `DATA_DIR`.

use std::path::{Component, Path, PathBuf};

use crate::config::Invalid;
use crate::wire::RelPath;

/// Resolves the directories of a path that exist, and leaves its last name alone: a link is meant
/// as a link.
fn real(path: &Path) -> PathBuf {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => parent.canonicalize().unwrap_or_else(|_| real(parent)).join(name),
        _ => path.canonicalize().unwrap_or_else(|_| path.into()),
    }
}

fn within(data_dir: &Path, path: &Path) -> Option<RelPath> {
    if path.canonicalize().is_ok_and(|whole| whole == data_dir) && !real(path).starts_with(data_dir) {
        return Some(RelPath::ROOT);
    }
    let inside = real(path)
        .strip_prefix(data_dir)
        .ok()?
        .components()
        .filter(|part| *part != Component::CurDir)
        .collect::<PathBuf>();
    RelPath::new(inside.as_os_str().as_encoded_bytes()).ok()
}

/// A relative path is taken from the working directory if that leads into `DATA_DIR`, and from
/// `DATA_DIR` otherwise. No paths mean all of it.
pub fn under_data_dir(data_dir: &Path, typed: &[PathBuf]) -> Result<Vec<RelPath>, Invalid> {
    let data_dir = data_dir.canonicalize().unwrap_or_else(|_| data_dir.into());
    let resolve = |path: &PathBuf| {
        let from_here = std::path::absolute(path).ok().and_then(|path| within(&data_dir, &path));
        let outside = || Invalid(format!("{path:?} is not under DATA_DIR {data_dir:?}"));
        from_here.or_else(|| within(&data_dir, &data_dir.join(path))).ok_or_else(outside)
    };
    if typed.is_empty() { Ok(vec![RelPath::ROOT]) } else { typed.iter().map(resolve).collect() }
}
