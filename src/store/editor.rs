//! Changes to the names in a tree, made so that its directories keep their own mode and mtime.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::staging::Entry;
use super::{Dir, Doing, Error, Result, Tree, Walk, stat_of};
use crate::io::sys;
use crate::wire::{Kind, Meta, RelPath, Stat};

pub const KEPT_DIR: &str = ".nzptskept";
/// Beyond this many files and directories, one `syncfs` is cheaper than an `fsync` for each. It
/// also flushes other programs' pages, so small batches avoid it.
const MOST_SINGLE_SYNCS: usize = 24;
const MOST_OPEN_DIRS: usize = 64;

static IS_ROOT: LazyLock<bool> = LazyLock::new(|| rustix::process::geteuid().is_root());

fn times(meta: &Meta) -> Timestamps {
    let last_modification = Timespec { tv_sec: meta.mtime.seconds, tv_nsec: meta.mtime.nanos.min(999_999_999).into() };
    Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification }
}

fn owner(meta: &Meta) -> (Option<Uid>, Option<Gid>) {
    ((meta.uid != u32::MAX).then(|| Uid::from_raw(meta.uid)), (meta.gid != u32::MAX).then(|| Gid::from_raw(meta.gid)))
}

/// Sets permissions and mtime, and the owner too when running as root.
pub fn apply_meta(fd: impl AsFd, meta: &Meta) -> io::Result<()> {
    let now = stat_of(&fd)?.meta;
    if *IS_ROOT && (now.uid, now.gid) != (meta.uid, meta.gid) {
        let (uid, gid) = owner(meta);
        fs::fchown(&fd, uid, gid)?;
    }
    if now.mode != meta.permissions() {
        fs::fchmod(&fd, Mode::from_raw_mode(meta.permissions()))?;
    }
    Ok(fs::futimens(&fd, &times(meta))?)
}

/// Files and directories whose changes a power cut could still undo.
#[derive(Default)]
pub struct Unsynced {
    files: Vec<(RelPath, Arc<File>)>,
    /// Only as many as would be synced one by one.
    dirs: Vec<(RelPath, Dir)>,
}

impl Unsynced {
    pub fn add_file(&mut self, path: &RelPath, file: Arc<File>) {
        self.files.push((path.clone(), file));
    }

    fn add_dir(&mut self, path: &RelPath, dir: Dir) {
        if self.dirs.len() <= MOST_SINGLE_SYNCS {
            self.dirs.push((path.clone(), dir));
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        other.dirs.into_iter().for_each(|(path, dir)| self.add_dir(&path, dir));
    }

    pub fn len(&self) -> usize {
        self.files.len() + self.dirs.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn sync(self, tree: &Tree) -> Result<()> {
        if self.len() > MOST_SINGLE_SYNCS {
            fs::syncfs(tree.root()).doing("sync", &RelPath::ROOT)?;
            // syncfs tells only one of its callers of a failed write, and before Linux 5.8 none.
            self.files.iter().try_for_each(|(path, file)| sys::finish_write_back(file).doing("sync", path))?;
            // Without a journal, ext4's syncfs may leave the last blocks in the drive's cache.
            return fs::fsync(tree.root()).doing("sync", &RelPath::ROOT);
        }
        let files = self.files.iter().map(|(path, file)| (path, file.as_fd()));
        let mut done = Vec::new();
        for (path, fd) in files.chain(self.dirs.iter().map(|(path, dir)| (path, dir.as_fd()))) {
            let inode = stat_of(fd).doing("sync", path)?.inode;
            if !done.contains(&inode) {
                fs::fsync(fd).doing("sync", path)?;
                done.push(inode);
            }
        }
        Ok(())
    }
}

/// A directory in use, and what to put back when done with it.
struct Entered {
    dir: Dir,
    before: Meta,
}

pub struct Editor<'a> {
    tree: &'a Tree,
    /// The mode of directories that are made on the way to a path.
    implied_mode: Mode,
    entered: HashMap<RelPath, Entered>,
    unsynced: Unsynced,
}

impl<'a> Editor<'a> {
    pub fn new(tree: &'a Tree, implied_mode: u32) -> Self {
        Self {
            tree,
            implied_mode: Mode::from_raw_mode(implied_mode),
            entered: HashMap::new(),
            unsynced: Unsynced::default(),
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
        let before = stat_of(&dir).doing("enter", path)?.meta;
        if !*IS_ROOT && !path.is_root() && before.mode & 0o700 != 0o700 {
            fs::chmod(dir.proc_path(), Mode::from_raw_mode(before.mode | 0o700)).doing("write in", path)?;
        }
        let dir = dir.enter(b".", OFlags::RDONLY).doing("enter", path)?;
        if self.entered.len() == MOST_OPEN_DIRS {
            self.leave_all();
        }
        self.entered.insert(path.clone(), Entered { dir: dir.clone(), before });
        Ok(dir)
    }

    fn make_dirs(&mut self, path: &RelPath) -> Result<Dir> {
        let missing: Vec<_> = path.ancestry().take_while(|level| self.tree.dir(level).is_err()).collect();
        for level in missing.iter().rev() {
            match fs::mkdirat(self.parent(level)?, level.name(), self.implied_mode) {
                Err(Errno::EXIST) => {}
                made => made.doing("create", level)?,
            }
        }
        self.tree.dir(path)
    }

    /// A failure to put attributes back is left for the audit to find.
    fn leave_all(&mut self) {
        for (path, Entered { dir, before }) in self.entered.drain() {
            if !path.is_root() {
                let _ = fs::futimens(&dir, &times(&before));
                if before.mode & 0o700 != 0o700 {
                    let _ = fs::fchmod(&dir, Mode::from_raw_mode(before.mode));
                }
            }
            self.unsynced.add_dir(&path, dir);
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
        if !*IS_ROOT && found.meta.mode & 0o200 == 0 {
            let (file, _) = dir.open(path, OFlags::RDONLY)?;
            fs::fchmod(&file, Mode::from_raw_mode(found.meta.mode | 0o200)).doing("write", path)?;
        }
        Ok(dir.open(path, OFlags::RDWR)?.0)
    }

    /// Makes the directory if it is missing, and gives it these attributes.
    pub fn set_dir(&mut self, path: &RelPath, meta: &Meta) -> Result<Stat> {
        match fs::mkdirat(self.parent(path)?, path.name(), Mode::RWXU) {
            Err(Errno::EXIST) => {}
            made => made.doing("create", path)?,
        }
        let dir = self.enter(path)?;
        self.entered.remove(path);
        apply_meta(&dir, meta).doing("set the attributes of", path)?;
        self.unsynced.add_dir(path, dir.clone());
        stat_of(&dir).doing("look at", path)
    }

    pub fn set_link_meta(&mut self, path: &RelPath, meta: &Meta) -> Result<()> {
        let dir = self.parent(path)?;
        if *IS_ROOT {
            let (uid, gid) = owner(meta);
            fs::chownat(&dir, path.name(), uid, gid, AtFlags::SYMLINK_NOFOLLOW).doing("set the owner of", path)?;
        }
        fs::utimensat(&dir, path.name(), &times(meta), AtFlags::SYMLINK_NOFOLLOW).doing("set the mtime of", path)
    }

    /// Renames a staged entry into place. Returns false if something is there and `replace` is off.
    pub fn publish(&mut self, entry: &Entry, path: &RelPath, replace: bool) -> Result<bool> {
        let (staging, name) = entry.location();
        let done = rename(staging, name, &self.parent(path)?, path, replace)?;
        if done {
            entry.published();
        }
        Ok(done)
    }

    /// Like `publish`, for a name in the tree.
    pub fn rename(&mut self, from: &RelPath, to: &RelPath, kind: Kind, replace: bool) -> Result<bool> {
        if kind == Kind::Dir {
            // Moving a directory rewrites its `..`, which takes write permission.
            self.enter(from)?;
        }
        let done = rename(&self.parent(from)?, from.name(), &self.parent(to)?, to, replace);
        if kind == Kind::Dir {
            self.leave_all();
        }
        done
    }

    /// Removes a file, a link or an empty directory. Returns false for one that is not empty.
    pub fn remove(&mut self, path: &RelPath, kind: Kind) -> Result<bool> {
        let flags = if kind == Kind::Dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match fs::unlinkat(self.parent(path)?, path.name(), flags) {
            Err(Errno::NOTEMPTY | Errno::EXIST) => return Ok(false),
            removed => removed.doing("remove", path)?,
        }
        self.entered.remove(path);
        Ok(true)
    }

    /// Moves what is at `path` to `.nzptskept/TIME/path`, and returns that place.
    pub fn keep(&mut self, path: &RelPath, kind: Kind) -> Result<RelPath> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        for attempt in 0..u32::MAX {
            let suffix = if attempt == 0 { String::new() } else { format!(".{attempt}") };
            let folder = RelPath::new(format!("{KEPT_DIR}/{time}{suffix}")).doing("keep", path)?;
            let place = folder.join(path.as_bytes()).or_else(|_| folder.join(path.name())).doing("keep", path)?;
            match self.rename(path, &place, kind, false) {
                Ok(true) => return Ok(place),
                // A file kept in the same second has the name of a directory on this path.
                Err(error)
                    if error.is_absence()
                        && error.path.is_reserved()
                        && self.tree.stat(path)?.is_some()
                        && attempt < 1000 => {}
                Err(error) => return Err(error),
                Ok(false) => {}
            }
        }
        Err(Error::new("keep", path, Errno::EXIST))
    }
}

fn rename(from_dir: &Dir, from: &[u8], to_dir: &Dir, to: &RelPath, replace: bool) -> Result<bool> {
    if !replace {
        match fs::renameat_with(from_dir, from, to_dir, to.name(), RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => return Ok(false),
            // NFS lacks the flag.
            Err(Errno::INVAL) if to_dir.stat(to)?.is_some() => return Ok(false),
            Err(Errno::INVAL) => {}
            other => return other.map(|()| true).doing("rename into place", to),
        }
    }
    fs::renameat(from_dir, from, to_dir, to.name()).map(|()| true).doing("rename into place", to)
}

/// The size of everything in `.nzptskept`.
pub fn kept_bytes(tree: &Tree) -> u64 {
    let files = RelPath::new(KEPT_DIR).into_iter().flat_map(|top| Walk::everything(tree, top)).flatten();
    files
        .filter(|found| found.kind != Kind::Dir)
        .filter_map(|found| tree.stat(&found.path).ok()?)
        .map(|stat| stat.size)
        .sum()
}
