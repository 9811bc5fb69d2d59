//! Recognises paths such as `/dev/stdin`, which stand for an open descriptor and not for a file. Only reads links.

use std::path::Path;

/// Linux follows no more links than this in one path.
const MOST_LINKS: usize = 40;

/// Whether the path, or a link that it leads through, is an entry of `/proc/PID/fd`.
pub fn names_a_descriptor(path: &Path) -> bool {
    let Ok(mut step) = std::path::absolute(path) else { return false };
    for _ in 0..MOST_LINKS {
        let Some(dir) = step.parent() else { return false };
        if dir.canonicalize().is_ok_and(|dir| dir.starts_with("/proc") && dir.ends_with("fd")) {
            return true;
        }
        let Ok(next) = step.read_link() else { return false };
        step = dir.join(next);
    }
    false
}
