//! Gives the top of a copy's destination the attributes of the directory whose contents it gets.
//!
//! A directory that was in use, such as a home, or was set up for sharing, keeps its own.

use std::cell::{Cell, RefCell};

use super::alteration::Alterer;
use crate::files::target::Destination;
use crate::store::attributes::{self, Inheritance};
use crate::store::{Tree, Walk};
use crate::wire::{Attributes, Kind, RelPath};

/// A file of this name in the staging directory says that an unfinished copy began in an unused directory.
const FLAG: &str = "top-from-";

/// Whether a directory that exists is still free to take attributes.
pub(super) fn is_unused(tree: &Tree, path: &RelPath) -> bool {
    let Ok(dir) = tree.dir(path) else { return true };
    Walk::everything(tree, path.clone()).next().is_none() && Inheritance::of(&dir).is_ok_and(|setup| setup.is_empty())
}

pub(super) struct Top {
    /// The tree is the user's own, and not a `DATA_DIR`.
    is_guest: bool,
    is_free: Cell<bool>,
    /// What it is to have when the copy is over.
    taken: RefCell<Option<(Attributes, Inheritance)>>,
}

impl Top {
    pub fn new(is_guest: bool, is_free: bool) -> Self {
        Self { is_guest, is_free: is_free.into(), taken: RefCell::default() }
    }

    /// Call before any file is published, so that none is ever open to more users than at the source.
    pub fn begin(&self, destination: &Destination, alterer: &Alterer, mut attributes: Attributes, source: u64) {
        alterer.alter(&mut attributes.meta, Kind::Dir);
        let root = destination.tree.root();
        let flag = format!("{FLAG}{source:x}");
        let Ok(staging) = destination.staging.top() else { return };
        if !self.is_free.take() && !staging.has_flag(&flag) {
            return;
        }
        if !self.is_guest {
            // `DATA_DIR` must stay the daemon's own.
            let _ = attributes::restrict(root, &attributes);
            return;
        }
        let _ = staging.set_flag(&flag);
        let inherited = Inheritance::of(root).unwrap_or_default();
        if alterer.asks_for_setgid(&attributes.meta) {
            let _ = attributes::make_setgid(root);
        }
        let mut writable = attributes.clone();
        writable.meta.mode |= 0o700;
        let _ = attributes::apply(root, &writable, &inherited);
        self.taken.replace(Some((attributes, inherited)));
    }

    /// Tidies up after a copy into a directory of the user's own. It blocks.
    pub fn finish(self, destination: &Destination, is_complete: bool) {
        if !self.is_guest {
            return;
        }
        if is_complete {
            destination.staging.top().iter().for_each(|staging| staging.remove_all_named(FLAG));
        }
        destination.staging.remove_if_empty();
        let root = destination.tree.root();
        if let Some((attributes, inherited)) = self.taken.into_inner().filter(|_| is_complete) {
            let _ = attributes::apply(root, &attributes, &inherited).and_then(|_| crate::io::sys::sync_dir(root));
        }
    }
}
