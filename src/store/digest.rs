//! A hash of whatever is at a path, for comparing two trees.

use std::ops::Range;

use super::{Doing, Result, Tree, content};
use crate::wire::query::Digest;
use crate::wire::{Kind, RelPath};

/// Reads one range of a file, or a link's target. `None` if nothing is there.
pub fn digest(tree: &Tree, path: &RelPath, range: Range<u64>, sync: bool) -> Result<Option<Digest>> {
    let Some(stat) = tree.stat(path)? else { return Ok(None) };
    Ok(Some(match stat.kind {
        Kind::File => {
            let (file, stat) = tree.open_file(path)?;
            if sync {
                file.sync_all().doing("sync", path)?;
                tree.sync_name(path)?;
            }
            Digest {
                stat,
                hash: (range.end <= stat.size)
                    .then(|| content::digest(&file, range))
                    .transpose()
                    .doing("read", path)?,
            }
        }
        Kind::Symlink => Digest { stat, hash: Some(crate::wire::hash(&tree.read_link(path)?)) },
        Kind::Dir | Kind::Special => Digest { stat, hash: Some(Default::default()) },
    }))
}
