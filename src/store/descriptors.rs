//! Recognises paths such as `/dev/stdin`, which stand for an open descriptor and not for a file.

use std::path::Path;

/// Linux follows no more links than this in one path.
const MOST_LINKS: usize = 40;

/// Whether the path, or a link that it leads through, is an entry of `/proc/PID/fd`.
pub fn names_a_descriptor(path: &Path) -> bool {
    let follow = |link: &std::path::PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let is_entry = |step: std::path::PathBuf| {
        let dir = step.parent().and_then(|dir| dir.canonicalize().ok());
        dir.is_some_and(|dir| dir.starts_with("/proc") && dir.ends_with("fd"))
    };
    std::iter::successors(std::path::absolute(path).ok(), follow).take(MOST_LINKS).any(is_entry)
}
