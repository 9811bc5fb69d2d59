//! A hash of whatever is at a path, for comparing two trees.

use std::ops::Range;

use super::attributes::{has_default_acl, outline, read_dir_xattrs, read_xattrs};
use super::{Doing, Result, Tree, content};
use crate::wire::Digest;
use crate::wire::{Attributes, Kind, RelPath, Xattrs};

/// Reads one range of a file, or a link's target. `None` if nothing is there.
pub fn digest(tree: &Tree, path: &RelPath, range: Range<u64>, sync: bool) -> Result<Option<(Digest, Attributes)>> {
    let Some(mut stat) = tree.stat(path)? else { return Ok(None) };
    let mut xattrs = Xattrs::new();
    let mut hash = Some(Default::default());
    match stat.kind {
        Kind::File => {
            let file;
            (file, stat) = tree.open_file(path)?;
            if sync {
                file.sync_all().doing("sync", path)?;
                tree.sync_name(path)?;
            }
            xattrs = read_xattrs(&file).doing("read the attributes of", path)?;
            hash = (range.end <= stat.size).then(|| content::digest(&file, range)).transpose().doing("read", path)?;
        }
        Kind::Dir => xattrs = read_dir_xattrs(&tree.dir(path)?).doing("read the attributes of", path)?,
        Kind::Symlink => hash = Some(crate::wire::hash(&tree.read_link(path)?)),
        Kind::Special => {}
    }
    let above = read_dir_xattrs(&tree.dir(&path.parent())?).doing("read the attributes above", path)?;
    let attributes = Attributes { meta: stat.meta, xattrs, under_default_acl: has_default_acl(&above) };
    Ok(Some((Digest { stat, outline: outline(&attributes), hash }, attributes)))
}
