//! A directory tree that is never left, and never entered through a symlink. Touches the disk, and the clock while it
//! waits for a file lease.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::dir::Dir;
use super::entered::Originals;
use super::error::{Doing, Result, if_present};
use super::volume::FileSystem;
use crate::io::sys;
use crate::wire::{RelPath, Stat};

/// The directory that holds a path's last name, and that name.
pub fn parent_and_name(path: &Path) -> io::Result<(&Path, RelPath)> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok((parent, RelPath::new(path.file_name().unwrap_or_default().as_encoded_bytes())?))
}

/// The absolute path without links, even if its last names do not exist yet.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            let mut real = real_path(parent)?;
            match path.file_name() {
                Some(name) => real.push(name),
                None => _ = real.pop(),
            }
            Ok(real)
        }
        (real, _) => real,
    }
}

/// Makes the missing directories of a path, durably.
pub fn make_dirs(path: &Path) -> io::Result<()> {
    let missing: Vec<_> =
        path.ancestors().take_while(|level| !level.as_os_str().is_empty() && !level.exists()).collect();
    std::fs::create_dir_all(path)?;
    for level in missing {
        let parent = Tree::open_for_writing(&level.join(".."))?;
        sys::sync_dir(parent.root())?;
    }
    Ok(())
}

/// Tries `open` until whoever holds a file lease gives it up, or the kernel takes it away.
pub fn outlast_lease<T>(open: impl Fn() -> Result<T>) -> Result<T> {
    let mut deadline = None;
    loop {
        match open() {
            Err(error) if error.is_leased() => {
                let break_time = || Duration::from_secs(sys::sysctl("fs/lease-break-time", 0).unwrap_or(45) + 5);
                if Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + break_time()) {
                    return Err(error);
                }
                std::thread::sleep(Duration::from_millis(20));
            }
            opened => return opened,
        }
    }
}

#[derive(Clone)]
pub struct Tree {
    location: PathBuf,
    root: Dir,
    pub(super) originals: Originals,
}

impl Tree {
    /// Opens the tree. `location` itself may be a symlink, because the operator chose it.
    pub fn open(location: &Path) -> io::Result<Self> {
        Self::open_with(location, OFlags::RDONLY)
    }

    /// Works like `open`, and also opens a directory that may be written in but not listed.
    pub fn open_for_writing(location: &Path) -> io::Result<Self> {
        match Self::open(location) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Self::open_for_lookups(location),
            opened => opened,
        }
    }

    /// Opens a tree without needing permission to list its root.
    pub fn open_for_lookups(location: &Path) -> io::Result<Self> {
        Self::open_with(location, OFlags::PATH)
    }

    fn open_with(location: &Path, access: OFlags) -> io::Result<Self> {
        let fd = fs::open(location, access | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { location: location.into(), root: Dir::new(fd), originals: Originals::default() })
    }

    pub fn location(&self) -> &Path {
        &self.location
    }

    pub fn root(&self) -> &Dir {
        &self.root
    }

    /// Whether the root is still at its location, and has not been removed, swapped or mounted over.
    pub fn is_in_place(&self) -> bool {
        match (fs::stat(&self.location), fs::fstat(&self.root)) {
            (Ok(now), Ok(ours)) => now.st_dev == ours.st_dev && now.st_ino == ours.st_ino,
            _ => false,
        }
    }

    /// Opens a directory, only for looking up names in it.
    pub fn dir(&self, path: &RelPath) -> Result<Dir> {
        if path.is_root() {
            return Ok(self.root.clone());
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        match fs::openat2(&self.root, path.as_bytes(), flags, Mode::empty(), confined) {
            Ok(fd) => Ok(Dir::new(fd)),
            Err(Errno::NOENT) => Err(Errno::NOENT),
            // Kernels before 5.6 lack the call, and going name by name also gives the plainer errors.
            Err(_) => path.names().try_fold(self.root.clone(), |dir, name| dir.enter(name, OFlags::PATH)),
        }
        .doing("enter", path)
    }

    /// The deepest directory above `path` that exists.
    pub fn nearest_dir_above(&self, path: &RelPath) -> Result<(RelPath, Dir)> {
        for above in path.parent().ancestry() {
            if let Some(dir) = if_present(self.dir(&above))? {
                return Ok((above, dir));
            }
        }
        Ok((RelPath::ROOT, self.root.clone()))
    }

    pub fn stat(&self, path: &RelPath) -> Result<Option<Stat>> {
        self.lookups().stat(path)
    }

    pub fn lookups(&self) -> Lookups<'_> {
        Lookups { tree: self, parent: None, dir: None }
    }

    pub fn open_file(&self, path: &RelPath) -> Result<(File, Stat)> {
        self.dir(&path.parent())?.open(path, OFlags::RDONLY)
    }

    /// Syncs the directory that holds `path`.
    pub fn sync_name(&self, path: &RelPath) -> Result<()> {
        let dir = self.dir(&path.parent())?.enter(b".", OFlags::RDONLY).doing("enter", path)?;
        sys::sync_dir(dir).doing("sync the name of", path)
    }

    pub fn capacity(&self) -> io::Result<Capacity> {
        let found = fs::fstatvfs(&self.root)?;
        Ok(Capacity {
            free_bytes: found.f_bavail.saturating_mul(found.f_frsize),
            size_bytes: found.f_blocks.saturating_mul(found.f_frsize),
        })
    }

    /// Whether other hosts may change the tree without this kernel's knowledge.
    pub fn is_remote(&self) -> bool {
        FileSystem::of(&self.root) == FileSystem::Remote
    }

    pub fn read_link(&self, path: &RelPath) -> Result<Vec<u8>> {
        self.dir(&path.parent())?.read_link(path)
    }
}

/// Looks at a run of paths, and opens their directory only when it changes. It misses a directory that is made or
/// moved meanwhile, so keep it only for a moment.
pub struct Lookups<'a> {
    tree: &'a Tree,
    parent: Option<RelPath>,
    /// `None` if `parent` is absent.
    dir: Option<Dir>,
}

impl Lookups<'_> {
    pub fn is_in(&self, tree: &Tree) -> bool {
        self.tree.location.as_os_str() == tree.location.as_os_str()
    }

    /// The directory that holds `path`. `None` if it is absent.
    pub fn dir_of(&mut self, path: &RelPath) -> Result<Option<&Dir>> {
        let parent = path.parent();
        if self.parent.as_ref() != Some(&parent) {
            self.dir = if_present(self.tree.dir(&parent))?;
            self.parent = Some(parent);
        }
        Ok(self.dir.as_ref())
    }

    pub fn stat(&mut self, path: &RelPath) -> Result<Option<Stat>> {
        self.dir_of(path)?.map_or(Ok(None), |dir| dir.stat(path))
    }
}

/// The room on a tree's file system.
pub struct Capacity {
    /// What an ordinary user may still write.
    pub free_bytes: u64,
    pub size_bytes: u64,
}
