//! Notices when a file system answers to a name with a file that is stored under another. Lists directories.
//!
//! exFAT, SMB and some others ignore case or the form of accents. Two files of the source can then
//! have one name at the destination.

use std::collections::{HashMap, HashSet};
use std::io;

use parking_lot::Mutex;

use super::error::{Error, Result};
use super::tree::Tree;
use super::walk::Walk;
use crate::wire::RelPath;

const MOST_LISTINGS: usize = 64;

/// The file that `path` leads to has another name.
pub struct Clash {
    pub path: RelPath,
    /// The other name, if it differs in case alone.
    pub stored_as: Option<RelPath>,
}

impl From<Clash> for Error {
    fn from(Clash { path, stored_as }: Clash) -> Self {
        let other = stored_as.map_or("another name".into(), |other| other.to_string());
        let cause = format!("the destination's file system cannot tell it from {other}; rename one of the two");
        Self::new("write", &path, io::Error::other(cause))
    }
}

/// Remembers the names in directories where a lookup alone cannot tell.
#[derive(Default)]
pub struct Spelling(Mutex<HashMap<RelPath, HashSet<Vec<u8>>>>);

/// Whether a lookup proves that this name, which exists, is stored as it is written.
fn is_plainly_exact(tree: &Tree, path: &RelPath) -> bool {
    let name = path.name();
    if !name.is_ascii() || name.ends_with(b".") || name.ends_with(b" ") {
        return false;
    }
    let swap_case = |byte: &u8| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { *byte };
    let swapped: Vec<_> = name.iter().map(swap_case).collect();
    let is_absent = |other: RelPath| tree.stat(&other).is_ok_and(|found| found.is_none());
    swapped == name || path.parent().join(&swapped).is_ok_and(is_absent)
}

fn list_names(tree: &Tree, dir: &RelPath) -> Result<HashSet<Vec<u8>>> {
    let mut entries = Walk::new(tree);
    entries.descend(dir.clone());
    entries.map(|found| Ok(found?.path.name().to_vec())).collect()
}

impl Spelling {
    /// Checks the last name of a path that exists.
    pub fn clash_at(&self, tree: &Tree, path: &RelPath) -> Result<Option<Clash>> {
        let dir = path.parent();
        if is_plainly_exact(tree, path) || self.0.lock().get(&dir).is_some_and(|names| names.contains(path.name())) {
            return Ok(None);
        }
        let names = match list_names(tree, &dir) {
            // Only a file system with modes can forbid a listing, and those tell names apart.
            Err(error) if error.is_denial() => return Ok(None),
            names => names?,
        };
        let folded = |name: &[u8]| String::from_utf8_lossy(name).to_lowercase();
        let clash = (!names.contains(path.name())).then(|| {
            let wanted = folded(path.name());
            let stored_as = names.iter().find(|name| folded(name) == wanted).and_then(|name| dir.join(name).ok());
            Clash { path: path.clone(), stored_as }
        });
        let mut listings = self.0.lock();
        if listings.len() == MOST_LISTINGS {
            listings.clear();
        }
        listings.insert(dir, names);
        // A file that has just been removed is in no listing either.
        Ok(if clash.is_some() && tree.stat(path)?.is_some() { clash } else { None })
    }

    /// Checks every name of a path, as far as it exists.
    pub fn check(&self, tree: &Tree, path: &RelPath) -> Result<()> {
        for level in path.ancestry() {
            if tree.stat(&level)?.is_some()
                && let Some(clash) = self.clash_at(tree, &level)?
            {
                return Err(clash.into());
            }
        }
        Ok(())
    }

    /// Forgets the listed names at and under `path`. Call it when `path` is renamed or removed.
    pub fn forget(&self, path: &RelPath) {
        let mut listings = self.0.lock();
        listings.retain(|dir, _| !dir.is_within(path));
        if let Some(names) = listings.get_mut(&path.parent()) {
            names.remove(path.name());
        }
    }
}
