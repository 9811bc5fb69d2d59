//! Changes the names in a tree, so that its directories keep their own mode and mtime. Touches the disk, and reads
//! the clock to name what it keeps.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::attributes::{self, Inheritance, Shortfalls};
use super::carry::{Carried, Place, move_entry, passing_name, rename_over};
use super::dir::Dir;
use super::entered::Entered;
use super::error::{Doing, Error, Result};
use super::staging::StagedEntry;
use super::tree::Tree;
use super::unsynced::Unsynced;
use super::walk::Walk;
use crate::wire::{Attributes, Kind, Meta, RelPath, Stat};

/// Where files go that pts must move out of the way and may not destroy.
pub const KEPT_DIR: &str = ".nzptskept";
const MOST_OPEN_DIRS: usize = 64;
/// After this many folders in which a path was blocked by a file, `keep` reports the error.
const MOST_BLOCKED_FOLDERS: u32 = 1000;

/// Makes one batch of changes. None is durable until the result of `finish` has been synced.
pub struct Editor<'a> {
    tree: &'a Tree,
    /// The mode of directories that are made on the way to a path.
    implied_mode: Mode,
    entered: HashMap<RelPath, Entered>,
    unsynced: Unsynced,
    /// The directories that were made. One that lies in the one before it is left out.
    pub made_dirs: Vec<RelPath>,
}

impl<'a> Editor<'a> {
    pub fn new(tree: &'a Tree, implied_mode: u32) -> Self {
        Self {
            tree,
            implied_mode: Mode::from_raw_mode(implied_mode),
            entered: HashMap::new(),
            unsynced: Unsynced::default(),
            made_dirs: Vec::new(),
        }
    }

    /// The directory that holds `path`, made if missing, and writable for now.
    pub fn parent(&mut self, path: &RelPath) -> Result<Dir> {
        self.enter(&path.parent())
    }

    fn enter(&mut self, path: &RelPath) -> Result<Dir> {
        if let Some(entered) = self.entered.get(path) {
            return Ok(entered.dir.clone());
        }
        let dir = match self.tree.dir(path) {
            Err(error) if error.is_absence() => self.make_dirs(path)?,
            other => other?,
        };
        let keeps_mtime = !path.is_root();
        let entered = self.tree.originals.enter(&dir, keeps_mtime).doing("enter", path)?;
        let dir = entered.dir.clone();
        if self.entered.len() == MOST_OPEN_DIRS {
            self.leave_all();
        }
        self.entered.insert(path.clone(), entered);
        Ok(dir)
    }

    fn make_dirs(&mut self, path: &RelPath) -> Result<Dir> {
        let missing: Vec<_> = path.ancestry().take_while(|level| self.tree.dir(level).is_err()).collect();
        for level in missing.iter().rev() {
            // What is kept has lost the directories that protected it.
            let mode = if level.is_reserved() { Mode::RWXU } else { self.implied_mode };
            self.create_dir(level, mode)?;
        }
        self.tree.dir(path)
    }

    fn create_dir(&mut self, path: &RelPath, mode: Mode) -> Result<()> {
        match fs::mkdirat(self.parent(path)?, path.name(), mode) {
            Err(Errno::EXIST) => return Ok(()),
            made => made.doing("create", path)?,
        }
        if self.made_dirs.last().is_none_or(|earlier| !path.is_within(earlier)) {
            self.made_dirs.push(path.clone());
        }
        Ok(())
    }

    fn leave_all(&mut self) {
        for (path, entered) in self.entered.drain() {
            self.unsynced.add_dir(&path, entered.dir.clone());
        }
    }

    pub fn finish(mut self) -> Unsynced {
        self.leave_all();
        self.unsynced
    }

    pub fn will_sync(&mut self, path: &RelPath, file: Arc<File>) {
        self.unsynced.add_file(path, file);
    }

    /// Opens one of our files for writing, even if its mode forbids that.
    pub fn open_for_append(&mut self, path: &RelPath, found: &Stat) -> Result<File> {
        let dir = self.tree.dir(&path.parent())?;
        match dir.open(path, OFlags::RDWR) {
            Err(error) if error.is_denial() && found.meta.mode & 0o200 == 0 => {}
            opened => return opened.map(|(file, _)| file),
        }
        let (file, _) = dir.open(path, OFlags::RDONLY)?;
        fs::fchmod(&file, Mode::from_raw_mode(found.meta.mode | 0o200)).doing("write", path)?;
        let opened = dir.open(path, OFlags::RDWR);
        if opened.is_err() {
            let _ = fs::fchmod(&file, Mode::from_raw_mode(found.meta.mode));
        }
        opened.map(|(writable, _)| writable)
    }

    /// Makes the directory, private for now, if it is missing.
    pub fn make_dir(&mut self, path: &RelPath) -> Result<Dir> {
        self.create_dir(path, Mode::RWXU)?;
        self.enter(path)
    }

    /// Makes the directory if it is missing, and gives it these attributes. Also returns its new stat.
    pub fn set_dir(
        &mut self,
        path: &RelPath,
        attributes: &Attributes,
        inherited: &Inheritance,
    ) -> Result<(Shortfalls, Stat)> {
        self.make_dir(path)?;
        let apply = |dir: &Dir| attributes::apply(dir, attributes, inherited);
        self.entered[path].change_attributes(apply).doing("set the attributes of", path)
    }

    pub fn set_link_meta(&mut self, path: &RelPath, meta: &Meta) -> Result<()> {
        let dir = self.parent(path)?;
        let now = dir.stat_name(path.name()).doing("look at", path)?;
        attributes::apply_to_link(&dir, path.name(), &now.meta, meta).doing("set the attributes of", path)
    }

    /// Makes a link. Returns false if something is there and `replace` is off.
    pub fn symlink(&mut self, path: &RelPath, target: &[u8], replace: bool) -> Result<bool> {
        let dir = self.parent(path)?;
        let name = if replace { passing_name(Place { dir: &dir, name: path.name() }) } else { path.name().into() };
        match fs::symlinkat(target, &dir, &name[..]) {
            Err(Errno::EXIST) => return Ok(false),
            made => made.doing("create the link", path)?,
        }
        if replace && let Err(error) = fs::renameat(&dir, &name[..], &dir, path.name()) {
            let _ = fs::unlinkat(&dir, &name[..], AtFlags::empty());
            return Err(Error::new("rename into place", path, error));
        }
        Ok(true)
    }

    /// Gives the file or link at `from` the name `path` too. Returns false if something is there and `replace` is off.
    pub fn link(&mut self, from: Place<'_>, path: &RelPath, replace: bool) -> Result<bool> {
        let dir = self.parent(path)?;
        let name = if replace { passing_name(Place { dir: &dir, name: path.name() }) } else { path.name().into() };
        match fs::linkat(from.dir, from.name, &dir, &name[..], AtFlags::empty()) {
            Err(Errno::EXIST) => return Ok(false),
            made => made.doing("link", path)?,
        }
        if replace {
            let renamed = fs::renameat(&dir, &name[..], &dir, path.name());
            // A rename between two names of one file leaves both.
            let _ = fs::unlinkat(&dir, &name[..], AtFlags::empty());
            renamed.doing("rename into place", path)?;
        }
        Ok(true)
    }

    /// Moves a file or a link from another tree to `path`, over whatever file is there.
    pub fn take_in(&mut self, from: Place<'_>, path: &RelPath) -> Result<()> {
        let to = Place { dir: &self.parent(path)?, name: path.name() };
        move_entry(from, to, true).map(drop).doing("move a file to", path)
    }

    /// Moves a staged entry into place. Returns false if something is there and `replace` is off.
    pub fn publish(&mut self, entry: &StagedEntry, path: &RelPath, replace: bool) -> Result<bool> {
        self.publish_as(entry, path, replace).map(|moved| moved != Carried::Blocked)
    }

    /// Works like `publish`, and says whether the entry was renamed or copied.
    pub fn publish_as(&mut self, entry: &StagedEntry, path: &RelPath, replace: bool) -> Result<Carried> {
        let to = Place { dir: &self.parent(path)?, name: path.name() };
        let moved = move_entry(entry.place(), to, replace).doing("rename into place", path)?;
        if moved != Carried::Blocked {
            entry.published();
        }
        Ok(moved)
    }

    /// Works like `publish`, for an entry that is already in the tree.
    pub fn rename(&mut self, from: &RelPath, to: &RelPath, kind: Kind, replace: bool) -> Result<bool> {
        if kind == Kind::Dir {
            // Moving a directory rewrites its `..`, which takes write permission.
            self.enter(from)?;
        }
        let old = Place { dir: &self.parent(from)?, name: from.name() };
        let new = Place { dir: &self.parent(to)?, name: to.name() };
        let moved = move_entry(old, new, replace).doing("rename into place", to);
        if kind == Kind::Dir {
            self.leave_all();
        }
        Ok(moved? != Carried::Blocked)
    }

    /// Renames between two spellings that the file system takes for one name.
    pub fn respell(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        let dir = &self.parent(from)?;
        let between = Place { dir, name: &passing_name(Place { dir, name: to.name() }) };
        rename_over(Place { dir, name: from.name() }, between).doing("rename", from)?;
        let renamed = rename_over(between, Place { dir, name: to.name() }).doing("rename into place", to);
        self.leave_all();
        renamed
    }

    /// Removes a file, a link or an empty directory. Returns false for a directory that is not
    /// empty, or is a mount point.
    pub fn remove(&mut self, path: &RelPath, kind: Kind) -> Result<bool> {
        let flags = if kind == Kind::Dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match fs::unlinkat(self.parent(path)?, path.name(), flags) {
            Err(Errno::NOTEMPTY | Errno::EXIST) => return Ok(false),
            Err(Errno::BUSY) if kind == Kind::Dir => return Ok(false),
            removed => removed.doing("remove", path)?,
        }
        self.entered.remove(path);
        Ok(true)
    }

    /// Moves what is at `path` to `.nzptskept/TIME/path`, and returns that place.
    pub fn keep(&mut self, path: &RelPath, kind: Kind) -> Result<RelPath> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        // The kept files' directory is closed to others, even if it was made with a wider mode.
        if let Ok(kept) = self.tree.root().enter(KEPT_DIR.as_bytes(), OFlags::RDONLY) {
            let _ = fs::fchmod(kept, Mode::RWXU);
        }
        for attempt in 0..u32::MAX {
            let suffix = if attempt == 0 { String::new() } else { format!(".{attempt}") };
            let folder = RelPath::new(format!("{KEPT_DIR}/{time}{suffix}")).doing("keep", path)?;
            let place = folder.join(path.as_bytes()).or_else(|_| folder.join(path.name())).doing("keep", path)?;
            let replace = false;
            match self.rename(path, &place, kind, replace) {
                Ok(true) => return Ok(place),
                // A file kept in the same second has the name of a directory on this path.
                Err(error)
                    if error.is_absence()
                        && error.path.is_reserved()
                        && self.tree.stat(path)?.is_some()
                        && attempt < MOST_BLOCKED_FOLDERS => {}
                Err(error) => return Err(error),
                Ok(false) => {}
            }
        }
        Err(Error::new("keep", path, Errno::EXIST))
    }
}

/// The size of everything in `.nzptskept`.
pub fn kept_bytes(tree: &Tree) -> u64 {
    let Ok(top) = RelPath::new(KEPT_DIR) else { return 0 };
    let mut bytes = 0;
    for found in Walk::everything(tree, top).flatten() {
        if found.kind != Kind::Dir
            && let Ok(Some(stat)) = tree.stat(&found.path)
        {
            bytes += stat.size;
        }
    }
    bytes
}
