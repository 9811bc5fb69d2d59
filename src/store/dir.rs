//! An open directory, and looks at the names in it that never follow a symlink. Reads the disk.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;

use super::error::{Doing, Error, Result, if_present};
use super::stored;
use super::volume::Mount;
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

fn from_plain_stat(raw: fs::Stat) -> Stat {
    let mtime = Timestamp { seconds: raw.st_mtime, nanos: raw.st_mtime_nsec as u32 };
    Stat {
        kind: kind_of(FileType::from_raw_mode(raw.st_mode)),
        inode: raw.st_ino,
        size: raw.st_size as u64,
        meta: Meta { mode: raw.st_mode & 0o7777, uid: raw.st_uid, gid: raw.st_gid, mtime },
        ctime: Timestamp { seconds: raw.st_ctime, nanos: raw.st_ctime_nsec as u32 },
    }
}

/// On a network file system this call asks the server, because a cached answer may be a minute old.
fn stat_at(dir: impl AsFd, name: &[u8]) -> rustix::io::Result<Stat> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    let raw = match fs::statx(&dir, name, flags | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS) {
        // Some containers deny the call.
        Err(Errno::NOSYS) => return fs::statat(dir, name, flags).map(from_plain_stat),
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

/// An open directory. Its methods take whole paths, for their errors, and act on the last name.
#[derive(Clone)]
pub struct Dir(Arc<OwnedFd>);

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Dir {
    pub(super) fn new(fd: OwnedFd) -> Self {
        Self(Arc::new(fd))
    }

    pub(super) fn enter(&self, name: &[u8], access: OFlags) -> rustix::io::Result<Self> {
        let flags = access | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(self, name, flags, Mode::empty()).map(Self::new)
    }

    pub fn stat(&self, path: &RelPath) -> Result<Option<Stat>> {
        if_present(self.stat_name(path.name()).doing("look at", path))
    }

    pub fn stat_name(&self, name: &[u8]) -> rustix::io::Result<Stat> {
        stat_at(self, name)
    }

    /// Opens the directory `path` in this one, only for looking up names in it.
    pub fn child(&self, path: &RelPath) -> Result<Self> {
        self.enter(if path.is_root() { b"." } else { path.name() }, OFlags::PATH).doing("enter", path)
    }

    /// Whether `path` in this directory is a volume's `lost+found`, with nothing in it for us.
    pub fn is_lost_and_found(&self, path: &RelPath) -> bool {
        if path.name() != b"lost+found" {
            return false;
        }
        let is_empty_or_closed = match self.enter(path.name(), OFlags::RDONLY).and_then(fs::Dir::read_from) {
            // Every directory lists `.` and `..`.
            Ok(entries) => entries.take(3).count() <= 2,
            Err(error) => error == Errno::ACCESS,
        };
        let above = self.enter(b"..", OFlags::PATH).ok().and_then(|above| Mount::of(above).ok());
        is_empty_or_closed && above != Mount::of(self).ok()
    }

    /// Names the file for its whole life, whatever it is called. `None` where the file system
    /// offers no handles.
    pub fn identity(&self, path: &RelPath) -> Option<u64> {
        sys::file_handle(self.as_fd(), path.name()).ok().map(|handle| stored::token(&handle))
    }

    /// Names the file system mounted on the directory `path`, if one is.
    pub fn mounted_at(&self, path: &RelPath) -> Option<u64> {
        let inner = self.enter(path.name(), OFlags::PATH).ok()?;
        if fs::fstat(&inner).ok()?.st_dev == fs::fstat(self).ok()?.st_dev {
            return None;
        }
        Some(stored::token(&fs::fstatvfs(&inner).ok()?.f_fsid))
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
