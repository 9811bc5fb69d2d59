//! Hashes whatever is at a path, for comparing two trees. Reads the disk, and syncs if asked to.

use std::ops::Range;

use super::attributes::{has_default_acl, outline, read_dir_xattrs, read_xattrs};
use super::content;
use super::error::{Doing, Result};
use super::tree::Tree;
use crate::wire::{Attributes, Digest, Kind, RelPath, Xattrs};

/// Hashes one range of a file, or a link's target. Returns `None` if nothing is there, and no hash if the file is too
/// short. With `sync`, a file and its name are first made durable.
pub fn digest(tree: &Tree, path: &RelPath, range: Range<u64>, sync: bool) -> Result<Option<(Digest, Attributes)>> {
    let Some(mut stat) = tree.stat(path)? else { return Ok(None) };
    let mut xattrs = Xattrs::new();
    let mut hash = Some(Default::default());
    match stat.kind {
        Kind::File => {
            let (file, opened_stat) = tree.open_file(path)?;
            stat = opened_stat;
            if sync {
                file.sync_all().doing("sync", path)?;
                tree.sync_name(path)?;
            }
            xattrs = read_xattrs(&file).doing("read the attributes of", path)?;
            hash = if range.end <= stat.size {
                Some(content::hash_range(&file, range).doing("read", path)?)
            } else {
                None
            };
        }
        Kind::Dir => xattrs = read_dir_xattrs(&tree.dir(path)?).doing("read the attributes of", path)?,
        Kind::Symlink => hash = Some(crate::wire::hash(&tree.read_link(path)?)),
        Kind::Special => {}
    }
    let above = read_dir_xattrs(&tree.dir(&path.parent())?).doing("read the attributes above", path)?;
    let attributes = Attributes { meta: stat.meta, xattrs, under_default_acl: has_default_acl(&above) };
    Ok(Some((Digest { stat, outline: outline(&attributes), hash }, attributes)))
}
