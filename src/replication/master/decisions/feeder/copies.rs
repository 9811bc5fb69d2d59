//! Recognises a file that is being filled from a copy of what the subordinate has, so that it is sent whole.
//!
//! Sent as it grows, such a file would be a row of appends, which are never compared with anything.
//! This module touches only the [`Describer`] that it is given.

use anyhow::Result;

use super::describe::Describer;
use super::port::FeederPort;
use crate::delta::LEAST_TWIN_BYTES;
use crate::replication::master::decisions::index::{Change, IndexNode, JournalEntry};
use crate::wire::{Kind, RelPath};

/// The lane waits for one copy for at most so many looks, which is two seconds.
pub const MOST_LOOKS: u32 = 100;

/// A file whose bytes the subordinate probably has.
pub struct SuspectedCopy {
    pub node: IndexNode,
    /// The node that has those bytes: the log that was rotated, or the file itself before it was cut.
    pub original: u64,
}

/// `app.log`, for `app.log.1` and `app.log-2027-01-02`.
fn unrotated(path: &RelPath) -> Option<RelPath> {
    let name = path.name();
    let stem_bytes = name.iter().rposition(|byte| !b"0123456789.-_".contains(byte))? + 1;
    let is_rotated = stem_bytes + 1 < name.len() && !name[stem_bytes].is_ascii_digit();
    is_rotated.then(|| path.parent().join(&name[..stem_bytes]).ok())?
}

pub fn suspect<P: FeederPort>(describer: &Describer<'_, P>, entry: &JournalEntry) -> Result<Option<SuspectedCopy>> {
    let index = describer.view.index;
    let Change::Whole { size } = entry.change else { return Ok(None) };
    let original = if entry.since == entry.node {
        let log = unrotated(&entry.path).map(|path| index.node_at(&path)).transpose()?.flatten();
        log.filter(|log| log.stat.kind == Kind::File && log.id < entry.node).map(|log| log.id)
    } else {
        describer.port.was_cut(entry.node, size).then_some(entry.node)
    };
    let Some(original) = original else { return Ok(None) };
    let node = index.live_node(entry.node)?.filter(|node| node.stat.kind == Kind::File && node.path == entry.path);
    Ok(node.map(|node| SuspectedCopy { node, original }))
}

impl SuspectedCopy {
    /// Whether a comparison could save anything.
    pub fn is_large(&self) -> bool {
        self.node.stat.size >= LEAST_TWIN_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotated_name_is_another_with_a_number_or_a_date() {
        let original = |name: &str| unrotated(&RelPath::new(name).unwrap()).map(|path| path.to_string());
        for name in ["dir/app.log.1", "dir/app.log-20270102", "dir/app.log_2027-01-02.10"] {
            assert_eq!(original(name).as_deref(), Some("dir/app.log"));
        }
        for name in ["app.log", "app2", "app.", "16384.1", "a.db-journal"] {
            assert_eq!(original(name), None);
        }
    }
}
