//! `--backup-dir`: keeps each file that a copy replaces or deletes, under its own path. Touches the disk.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::places::SidePlace;
use crate::store::attributes::{Inheritance, read_dir_xattrs};
use crate::store::carry::Place;
use crate::store::{Doing, Editor, Result, Tree, Unsynced};
use crate::wire::{Attributes, RelPath};

const MOST_UNSYNCED_DIRS: usize = 64;

pub(super) struct Backups {
    place: SidePlace,
    /// Where the top of the copy lands.
    top: RelPath,
    /// The directories of the backup that are known to exist.
    made_dirs: Mutex<HashSet<RelPath>>,
    unsynced: Mutex<Unsynced>,
}

impl Backups {
    pub fn new(place: SidePlace, top: RelPath) -> Self {
        Self { place, top, made_dirs: Mutex::default(), unsynced: Mutex::default() }
    }

    /// Makes the backup's counterpart of a directory, which is open to nobody whom that directory keeps out.
    fn mirror_dir(&self, editor: &mut Editor<'_>, tree: &Tree, dir: &RelPath, copy: &RelPath) -> Result<()> {
        if self.made_dirs.lock().contains(copy) {
            return Ok(());
        }
        if self.place.tree.stat(copy)?.is_none() {
            if *copy != self.place.top {
                self.mirror_dir(editor, tree, &dir.parent(), &copy.parent())?;
            }
            let meta = tree.stat(dir)?.ok_or(rustix::io::Errno::NOENT).doing("look at", dir)?.meta;
            let xattrs = read_dir_xattrs(&tree.dir(dir)?).doing("read the attributes of", dir)?;
            editor.set_dir(copy, &Attributes { xattrs, ..meta.into() }, &Inheritance::default())?;
        }
        self.made_dirs.lock().insert(copy.clone());
        Ok(())
    }

    /// Keeps the file or link at `path`, which the user knows as `shown`. Returns whether it is still there.
    ///
    /// A hard link leaves it there, so that a reader never finds the name missing. Between file systems it is moved.
    pub fn save(&self, editor: &mut Editor<'_>, tree: &Tree, path: &RelPath, shown: &RelPath) -> Result<bool> {
        let copy =
            shown.rebased(&self.top, &self.place.top).ok_or(rustix::io::Errno::NAMETOOLONG).doing("back up", shown)?;
        let from = Place { dir: &editor.parent(path)?, name: path.name() };
        let mut own = Editor::new(&self.place.tree, 0o700);
        self.mirror_dir(&mut own, tree, &path.parent(), &copy.parent())?;
        let is_linked = own.link(from, &copy, true).is_ok();
        if !is_linked {
            own.take_in(from, &copy)?;
        }
        let mut unsynced = self.unsynced.lock();
        unsynced.merge(own.finish());
        // Each directory is held open until then.
        if unsynced.len() > MOST_UNSYNCED_DIRS {
            std::mem::take(&mut *unsynced).sync()?;
        }
        Ok(is_linked)
    }

    pub fn sync(&self) -> Result<()> {
        std::mem::take(&mut *self.unsynced.lock()).sync()
    }
}
