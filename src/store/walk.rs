//! Lists a tree a name at a time, holding one open directory and the paths of those still to do. Reads the disk.

use rustix::fs::{self, FileType, OFlags};

use super::dir::kind_of;
use super::error::{Doing, Result, if_present};
use super::tree::Tree;
use crate::wire::{Kind, RelPath};

pub struct WalkEntry {
    pub path: RelPath,
    pub kind: Kind,
}

struct OpenListing {
    dir: RelPath,
    entries: fs::Dir,
}

/// Yields the entries of the directories that it is told to `descend` into, without reserved
/// names or a volume's `lost+found`.
pub struct Walk {
    tree: Tree,
    /// Whether reserved names are listed too, as suits a tree that is no `DATA_DIR`.
    pub shows_reserved: bool,
    waiting: Vec<RelPath>,
    current: Option<OpenListing>,
}

impl Walk {
    pub fn new(tree: &Tree) -> Self {
        Self { tree: tree.clone(), shows_reserved: false, waiting: Vec::new(), current: None }
    }

    pub fn descend(&mut self, dir: RelPath) {
        self.waiting.push(dir);
    }

    /// Everything under `top`, at any depth.
    pub fn everything(tree: &Tree, top: RelPath) -> impl Iterator<Item = Result<WalkEntry>> + use<> {
        let mut walk = Self::new(tree);
        walk.descend(top);
        std::iter::from_fn(move || {
            let found = walk.next()?;
            if let Ok(WalkEntry { path, kind: Kind::Dir }) = &found {
                walk.descend(path.clone());
            }
            Some(found)
        })
    }

    fn open(&self, path: &RelPath) -> Result<fs::Dir> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::openat(self.tree.dir(path)?, ".", flags, fs::Mode::empty()).and_then(fs::Dir::new).doing("list", path)
    }

    fn advance(&mut self) -> Result<Option<WalkEntry>> {
        loop {
            let Some(OpenListing { dir, entries }) = &mut self.current else {
                let Some(path) = self.waiting.pop() else { return Ok(None) };
                self.current = if_present(self.open(&path))?.map(|entries| OpenListing { dir: path, entries });
                continue;
            };
            // After an error the listing reports its end.
            let Some(entry) = entries.next().transpose().doing("list", dir)? else {
                self.current = None;
                continue;
            };
            let name = entry.file_name().to_bytes();
            if name == b"." || name == b".." {
                continue;
            }
            let path = dir.join(name).doing("name an entry of", dir)?;
            let kind = match entry.file_type() {
                FileType::Unknown => self.tree.stat(&path)?.map(|stat| stat.kind),
                known => Some(kind_of(known)),
            };
            if name == b"lost+found" && self.tree.dir(dir)?.is_lost_and_found(&path) {
                continue;
            }
            // A walk that was sent into a reserved directory lists what is there.
            let is_shown = self.shows_reserved || !path.is_reserved() || dir.is_reserved();
            if is_shown && let Some(kind) = kind {
                return Ok(Some(WalkEntry { path, kind }));
            }
        }
    }
}

impl Iterator for Walk {
    type Item = Result<WalkEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}
