//! A directory tree that is never left, and never entered through a symlink.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;

use super::entered::Originals;
use super::error::if_present;
use super::volume::{FileSystem, Mount};
use super::{Doing, Error, Result, stored};
use crate::io::sys;
use crate::wire::{Kind, Meta, RelPath, Stat, Timestamp};

pub(super) fn kind_of(file_type: FileType) -> Kind {
    match file_type {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Dir,
        FileType::Symlink => Kind::Symlink,
        _ => Kind::Special,
    }
}

fn convert(raw: fs::Stat) -> Stat {
    let mtime = Timestamp { seconds: raw.st_mtime, nanos: raw.st_mtime_nsec as u32 };
    Stat {
        kind: kind_of(FileType::from_raw_mode(raw.st_mode)),
        inode: raw.st_ino,
        size: raw.st_size as u64,
        meta: Meta { mode: raw.st_mode & 0o7777, uid: raw.st_uid, gid: raw.st_gid, mtime },
        ctime: Timestamp { seconds: raw.st_ctime, nanos: raw.st_ctime_nsec as u32 },
    }
}

/// Asks the server of a network file system, whose cached answer may be a minute old.
fn stat_at(dir: impl AsFd, name: &[u8]) -> rustix::io::Result<Stat> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    let raw = match fs::statx(&dir, name, flags | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS) {
        // Some containers deny the call.
        Err(Errno::NOSYS) => return fs::statat(dir, name, flags).map(convert),
        other => other?,
    };
    let time = |time: fs::StatxTimestamp| Timestamp { seconds: time.tv_sec, nanos: time.tv_nsec };
    let mode = u32::from(raw.stx_mode);
    Ok(Stat {
        kind: kind_of(FileType::from_raw_mode(mode)),
        inode: raw.stx_ino,
        size: raw.stx_size,
        meta: Meta { mode: mode & 0o7777, uid: raw.stx_uid, gid: raw.stx_gid, mtime: time(raw.stx_mtime) },
        ctime: time(raw.stx_ctime),
    })
}

pub fn stat_of(fd: impl AsFd) -> io::Result<Stat> {
    Ok(stat_at(fd, b"")?)
}

/// The directory that holds a path's last name, and that name.
pub fn parent_and_name(path: &Path) -> io::Result<(&Path, RelPath)> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok((parent, RelPath::new(path.file_name().unwrap_or_default().as_encoded_bytes())?))
}

/// Makes the missing directories of a path, durably.
pub fn make_dirs(path: &Path) -> io::Result<()> {
    let missing: Vec<_> =
        path.ancestors().take_while(|level| !level.as_os_str().is_empty() && !level.exists()).collect();
    std::fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|level| sys::sync_dir(Tree::open_for_writing(&level.join(".."))?.root()))
}

/// Tries `open` until whoever holds a lease on the file gives it up, or the kernel takes it away.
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

/// An open directory. Its methods take whole paths, for their errors, and act on the last name.
#[derive(Clone)]
pub struct Dir(Arc<OwnedFd>);

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Dir {
    pub(super) fn enter(&self, name: &[u8], access: OFlags) -> rustix::io::Result<Self> {
        let flags = access | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(self, name, flags, Mode::empty()).map(|fd| Self(Arc::new(fd)))
    }

    pub fn stat(&self, path: &RelPath) -> Result<Option<Stat>> {
        if_present(self.stat_name(path.name()).doing("look at", path))
    }

    pub fn stat_name(&self, name: &[u8]) -> rustix::io::Result<Stat> {
        stat_at(self, name)
    }

    /// The directory `path` in this one, good for looking up names in it.
    pub fn child(&self, path: &RelPath) -> Result<Self> {
        self.enter(if path.is_root() { b"." } else { path.name() }, OFlags::PATH).doing("enter", path)
    }

    /// Whether `path` in this directory is a volume's `lost+found`, with nothing in it for us.
    pub fn is_lost_and_found(&self, path: &RelPath) -> bool {
        if path.name() != b"lost+found" {
            return false;
        }
        let is_beyond_us = match self.enter(path.name(), OFlags::RDONLY).and_then(fs::Dir::read_from) {
            Ok(entries) => entries.take(3).count() <= 2,
            Err(error) => error == Errno::ACCESS,
        };
        let above = self.enter(b"..", OFlags::PATH).ok().and_then(|above| Mount::of(above).ok());
        is_beyond_us && above != Mount::of(self).ok()
    }

    /// Names the file for its whole life, whatever it is called. `None` where the file system
    /// offers no handles.
    pub fn identity(&self, path: &RelPath) -> Option<u64> {
        sys::file_handle(self.as_fd(), path.name()).ok().map(|handle| stored::token(&handle))
    }

    /// Names the file system mounted on the directory `path`, if one is.
    pub fn mounted_at(&self, path: &RelPath) -> Option<u64> {
        let inner = self.enter(path.name(), OFlags::PATH).ok()?;
        let crosses = fs::fstat(&inner).ok()?.st_dev != fs::fstat(self).ok()?.st_dev;
        crosses.then(|| fs::fstatvfs(&inner).ok().map(|found| stored::token(&found.f_fsid)))?
    }

    pub fn read_link(&self, path: &RelPath) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self, path.name(), Vec::new()).doing("read the link", path)?.into_bytes())
    }

    /// Opens a regular file, and does not hang if a FIFO has taken its place.
    pub fn open(&self, path: &RelPath, access: OFlags) -> Result<(File, Stat)> {
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let fd = fs::openat(self, path.name(), flags, Mode::empty()).map_err(|error| {
            let doing = if error == Errno::AGAIN { "break another program's lease on" } else { "open" };
            Error::new(doing, path, error)
        })?;
        let stat = stat_of(&fd).doing("look at", path)?;
        if stat.kind != Kind::File {
            return Err(Error::new("open", path, io::Error::other("it is not a regular file")));
        }
        fs::fcntl_setfl(&fd, OFlags::empty()).doing("open", path)?;
        Ok((fd.into(), stat))
    }

    /// A short path to this very directory, for calls that take no descriptor.
    pub fn proc_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

#[derive(Clone)]
pub struct Tree {
    location: PathBuf,
    root: Dir,
    pub(super) originals: Originals,
}

impl Tree {
    /// `location` itself may be a symlink: the operator chose it.
    pub fn open(location: &Path) -> io::Result<Self> {
        Self::open_with(location, OFlags::RDONLY)
    }

    /// Also opens a directory that may be written in but not listed.
    pub fn open_for_writing(location: &Path) -> io::Result<Self> {
        match Self::open(location) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Self::open_for_lookups(location),
            opened => opened,
        }
    }

    /// Needs no permission to list it.
    pub fn open_for_lookups(location: &Path) -> io::Result<Self> {
        Self::open_with(location, OFlags::PATH)
    }

    fn open_with(location: &Path, access: OFlags) -> io::Result<Self> {
        let fd = fs::open(location, access | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { location: location.into(), root: Dir(Arc::new(fd)), originals: Originals::default() })
    }

    pub fn location(&self) -> &Path {
        &self.location
    }

    pub fn root(&self) -> &Dir {
        &self.root
    }

    /// False once the directory was removed, swapped or mounted over.
    pub fn is_in_place(&self) -> bool {
        match (fs::stat(&self.location), fs::fstat(&self.root)) {
            (Ok(now), Ok(ours)) => (now.st_dev, now.st_ino) == (ours.st_dev, ours.st_ino),
            _ => false,
        }
    }

    /// A directory, good for looking up names in it.
    pub fn dir(&self, path: &RelPath) -> Result<Dir> {
        if path.is_root() {
            return Ok(self.root.clone());
        }
        let (flags, confined) =
            (OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        match fs::openat2(&self.root, path.as_bytes(), flags, Mode::empty(), confined) {
            Ok(fd) => Ok(Dir(Arc::new(fd))),
            Err(Errno::NOENT) => Err(Errno::NOENT),
            // Kernels before 5.6 lack the call, and this way gives the plainer errors.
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
        if_present(self.dir(&path.parent()))?.map_or(Ok(None), |dir| dir.stat(path))
    }

    pub fn open_file(&self, path: &RelPath) -> Result<(File, Stat)> {
        self.dir(&path.parent())?.open(path, OFlags::RDONLY)
    }

    /// Syncs the directory that holds `path`.
    pub fn sync_name(&self, path: &RelPath) -> Result<()> {
        let dir = self.dir(&path.parent())?.enter(b".", OFlags::RDONLY).doing("enter", path)?;
        sys::sync_dir(dir).doing("sync the name of", path)
    }

    /// The bytes that an ordinary user may still write, and the size of the file system.
    pub fn space(&self) -> io::Result<(u64, u64)> {
        let found = fs::fstatvfs(&self.root)?;
        Ok((found.f_bavail.saturating_mul(found.f_frsize), found.f_blocks.saturating_mul(found.f_frsize)))
    }

    /// Whether other hosts may change it without this kernel's knowledge.
    pub fn is_remote(&self) -> bool {
        FileSystem::of(&self.root) == FileSystem::Remote
    }

    pub fn read_link(&self, path: &RelPath) -> Result<Vec<u8>> {
        self.dir(&path.parent())?.read_link(path)
    }
}
