//! `.nzptstmp`, where files are put together before anyone can see them.
//!
//! A partial file is named after its destination and outlives the process, so that a transfer can
//! resume. Its lock says that a transfer is using it. Everything else here is temporary.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::{Dir, Doing, Error, Result, Tree, Walk, stat_of};
use crate::io::PAGE_BYTES;
use crate::wire::{self, Hash, Kind, RelPath, Timestamp};

const STAGING_DIR: &str = ".nzptstmp";

const TEMPORARY: &str = "temporary-";
/// Most files will have this mode, and the directory keeps them private meanwhile.
const USUAL_MODE: Mode = Mode::from_raw_mode(0o644);
const CHECKPOINT: &str = ".checkpoint";
/// The writes of a transfer that just ended may still be in flight.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

static PROCESS: LazyLock<u64> = LazyLock::new(|| wire::fingerprint(&(std::process::id(), Timestamp::now())));
static NEXT_TEMPORARY: AtomicU64 = AtomicU64::new(0);

/// Each reclaims only its own partial files.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Replication,
    Copy,
    /// A copy into a directory that is no `DATA_DIR`, and that other users may share.
    Guest,
}

impl Owner {
    fn dir_name(self) -> String {
        match self {
            Self::Guest => format!("{STAGING_DIR}-{}", rustix::process::geteuid().as_raw()),
            _ => STAGING_DIR.into(),
        }
    }

    /// The 1 is the format version of a partial file and its checkpoint.
    fn partial_prefix(self) -> &'static str {
        if self == Self::Replication { "partial1-" } else { "copy1-" }
    }
}

/// Every user of the directory holds a shared lock on it.
#[derive(Clone)]
pub struct Staging {
    dir: Dir,
    owner: Owner,
}

impl Staging {
    pub fn open(tree: &Tree, owner: Owner) -> Result<Self> {
        let path = RelPath::new(owner.dir_name()).doing("name", &RelPath::ROOT)?;
        match fs::mkdirat(tree.root(), path.name(), Mode::RWXU) {
            Err(Errno::EXIST) => {}
            made => made.doing("create", &path)?,
        }
        let staging = Self { dir: tree.root().enter(path.name(), OFlags::RDONLY).doing("enter", &path)?, owner };
        // In a directory such as /tmp, anyone could have made it first.
        let is_shared = stat_of(tree.root()).doing("look at", &RelPath::ROOT)?.meta.mode & 0o002 != 0;
        if is_shared
            && stat_of(&staging.dir).doing("look at", &path)?.meta.uid != rustix::process::geteuid().as_raw()
            && owner == Owner::Guest
        {
            return Err(Error::new("use", &path, io::Error::other("it belongs to another user; have it removed")));
        }
        if staging.take_alone() {
            staging.names().filter(|name| name.starts_with(TEMPORARY)).for_each(|name| staging.remove(&name));
        }
        let _ = fs::flock(&staging.dir, FlockOperation::LockShared);
        // Its last user may have removed it while we were coming in.
        if staging.is_in_place() { Ok(staging) } else { Self::open(tree, owner) }
    }

    fn take_alone(&self) -> bool {
        fs::flock(&self.dir, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    fn names(&self) -> impl Iterator<Item = String> + use<> {
        fs::Dir::read_from(&self.dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into())
    }

    /// For the end of a copy into a directory that is not a `DATA_DIR`.
    pub fn remove_if_empty(&self, tree: &Tree) {
        if self.take_alone() {
            self.names().filter(|name| name.starts_with(TEMPORARY)).for_each(|name| self.remove(&name));
            let _ = fs::unlinkat(tree.root(), self.owner.dir_name(), AtFlags::REMOVEDIR);
        }
    }

    pub fn is_in_place(&self) -> bool {
        fs::fstat(&self.dir).is_ok_and(|stat| stat.st_nlink > 0)
    }

    fn open_entry(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(fs::openat(&self.dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, USUAL_MODE)?.into())
    }

    fn remove(&self, name: &str) {
        if fs::unlinkat(&self.dir, name, AtFlags::empty()) == Err(Errno::ISDIR) {
            let _ = remove_tree(&self.dir.proc_path().join(name));
        }
    }

    fn entry(&self, name: String, resumable: bool) -> Entry {
        Entry { staging: self.clone(), name, resumable, gone: AtomicBool::new(false) }
    }

    fn temporary_name() -> String {
        format!("{TEMPORARY}{:x}-{}", *PROCESS, NEXT_TEMPORARY.fetch_add(1, Relaxed))
    }

    /// An empty file that is removed unless it is published.
    pub fn temporary(&self, destination: &RelPath) -> Result<Staged> {
        let name = Self::temporary_name();
        let file = self.open_entry(&name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL).doing("stage", destination)?;
        Ok(Staged { entry: self.entry(name, false), file: Arc::new(file), direct: None, resumed: false })
    }

    /// An empty directory that is removed, with all in it, unless it is published.
    pub fn temporary_dir(&self, destination: &RelPath) -> Result<(Entry, Tree)> {
        let name = Self::temporary_name();
        fs::mkdirat(&self.dir, &name, Mode::RWXU).doing("stage", destination)?;
        let tree = Tree::open(&self.dir.proc_path().join(&name)).doing("stage", destination)?;
        Ok((self.entry(name, false), tree))
    }

    pub fn symlink(&self, destination: &RelPath, target: &[u8]) -> Result<Entry> {
        let name = Self::temporary_name();
        fs::symlinkat(target, &self.dir, &name).doing("stage the link", destination)?;
        Ok(self.entry(name, false))
    }

    /// The partial file for `destination`, with whatever an earlier transfer left in it.
    pub fn partial(&self, destination: &RelPath, size: u64) -> Result<Staged> {
        let name = format!("{}{}", self.owner.partial_prefix(), hex::encode(wire::hash(destination.as_bytes())));
        let deadline = Instant::now() + LOCK_PATIENCE;
        let file = loop {
            match self.lock(&name, OFlags::CREATE) {
                Ok(Some(file)) => break file,
                // It was given a read-only mode just before a crash.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && Instant::now() < deadline => {
                    fs::chmodat(&self.dir, &name, Mode::RUSR | Mode::WUSR, AtFlags::empty())
                        .map_err(|_| Error::new("stage", destination, error))?;
                }
                Err(error) => return Err(Error::new("stage", destination, error)),
                Ok(None) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
                Ok(None) => {
                    return Err(Error::new("stage", destination, io::Error::other("another transfer is writing it")));
                }
            }
        };
        let earlier_size = stat_of(&file).doing("stage", destination)?.size;
        let resumed = earlier_size > 0;
        let direct = self.open_entry(&name, OFlags::WRONLY | OFlags::DIRECT).ok().map(Arc::new);
        let staged = Staged { entry: self.entry(name, true), file: Arc::new(file), direct, resumed };
        if resumed {
            // Pages read ahead over reserved space would make it look like data.
            super::cache::stop_readahead(&staged.file);
        } else {
            staged.entry.drop_checkpoint();
        }
        if size < earlier_size {
            staged.resume_point(0).doing("stage", destination)?;
        }
        staged.file.set_len(size).doing("stage", destination)?;
        Ok(staged)
    }

    /// `None` if the file is in use, or was published while we reached for it.
    fn lock(&self, name: &str, create: OFlags) -> io::Result<Option<File>> {
        let file = self.open_entry(name, OFlags::RDWR | create)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let inode = stat_of(&file)?.inode;
        Ok(fs::statat(&self.dir, name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|named| named.st_ino == inode)
            .then_some(file))
    }

    /// Removes partial files that nobody has touched for `idle`.
    pub fn reclaim(&self, idle: Duration) {
        for name in self.names().filter(|name| name.starts_with(self.owner.partial_prefix())) {
            if let Some(partial) = name.strip_suffix(CHECKPOINT) {
                if fs::statat(&self.dir, partial, AtFlags::SYMLINK_NOFOLLOW).is_err() {
                    self.remove(&name);
                }
                continue;
            }
            match self.lock(&name, OFlags::empty()) {
                Ok(Some(file)) if stat_of(&file).is_ok_and(|stat| stat.ctime.age() >= idle) => {
                    self.entry(name, true).discard()
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.remove(&name),
                _ => {}
            }
        }
    }
}

/// Also removes directories whose mode forbids it.
fn remove_tree(top: &std::path::Path) -> io::Result<()> {
    fs::chmod(top, Mode::RWXU)?;
    let tree = Tree::open(top)?;
    for found in Walk::everything(&tree, RelPath::ROOT).flatten().filter(|found| found.kind == Kind::Dir) {
        let _ = tree.dir(&found.path).map(|dir| fs::chmod(dir.proc_path(), Mode::RWXU));
    }
    std::fs::remove_dir_all(top)
}

/// A name in the staging directory.
pub struct Entry {
    staging: Staging,
    name: String,
    resumable: bool,
    /// The name was published or removed, and may be somebody else's by now.
    gone: AtomicBool,
}

impl Entry {
    pub(super) fn location(&self) -> (&Dir, &[u8]) {
        (&self.staging.dir, self.name.as_bytes())
    }

    /// Call once the name has been renamed away.
    pub(super) fn published(&self) {
        self.gone.store(true, Relaxed);
        self.drop_checkpoint();
    }

    fn checkpoint_name(&self) -> String {
        format!("{}{CHECKPOINT}", self.name)
    }

    fn drop_checkpoint(&self) {
        if self.resumable {
            self.staging.remove(&self.checkpoint_name());
        }
    }

    /// Removes the name, unless it was published. Call it only while holding the file's lock.
    pub fn discard(&self) {
        if !self.gone.swap(true, Relaxed) {
            self.drop_checkpoint();
            self.staging.remove(&self.name);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.resumable {
            self.discard();
        }
    }
}

/// A file being put together. Its bytes lie at their final offsets.
pub struct Staged {
    pub entry: Entry,
    pub file: Arc<File>,
    direct: Option<Arc<File>>,
    /// Whether it may hold bytes from an earlier transfer.
    pub resumed: bool,
}

impl Staged {
    pub fn is_resumable(&self) -> bool {
        self.entry.resumable
    }

    /// The same file opened with `O_DIRECT`, if this write is aligned for it.
    pub fn direct_for(&self, offset: u64, range: &Range<usize>) -> Option<&Arc<File>> {
        let aligned = (offset as usize | range.start | range.end).is_multiple_of(PAGE_BYTES);
        self.direct.as_ref().filter(|_| aligned)
    }

    /// Claims disk space now, so that files later in the order cannot take it.
    pub fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        // On tmpfs a claim costs as much as writing the pages, so it is made only when space is short.
        let space = fs::fstatfs(&self.file)?;
        if space.f_type as u64 == libc::TMPFS_MAGIC as u64 && space.f_bavail * PAGE_BYTES as u64 / 4 > range.end {
            return Ok(());
        }
        match fs::fallocate(&self.file, FallocateFlags::empty(), range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Makes a range read as zeros.
    pub fn clear(&self, range: Range<u64>) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fs::fallocate(&self.file, punch, range.start, range.end - range.start)?)
    }

    /// Syncs the file. With a version, records that the first `length` bytes are those of `version`, so that neither end has to
    /// read them again after a break.
    pub fn checkpoint(&self, version: Option<u64>, length: u64) -> io::Result<()> {
        // A write error is reported once to each open file, and the sync before publication must see it.
        self.entry.staging.open_entry(&self.entry.name, OFlags::RDONLY)?.sync_data()?;
        let Some(version) = version.filter(|_| !self.entry.gone.load(Relaxed)) else { return Ok(()) };
        let mut bytes = wire::encode(&(version.to_le_bytes(), length.to_le_bytes()));
        bytes.extend(wire::hash(&bytes));
        let flags = OFlags::WRONLY | OFlags::CREATE;
        self.entry.staging.open_entry(&self.entry.checkpoint_name(), flags)?.write_all_at(&bytes, 0)
    }

    /// How many leading bytes are known to be those of `version`. Any other version's checkpoint
    /// is destroyed for good, because the bytes under it are about to change.
    pub fn resume_point(&self, version: u64) -> io::Result<u64> {
        let Ok(file) = self.entry.staging.open_entry(&self.entry.checkpoint_name(), OFlags::RDWR) else { return Ok(0) };
        let mut bytes = [0; 64];
        let length = file.read_at(&mut bytes, 0)?;
        let intact =
            bytes[..length].split_last_chunk::<{ size_of::<Hash>() }>().filter(|(body, sum)| wire::hash(body) == **sum);
        match intact
            .and_then(|(body, _)| wire::decode(body).ok())
            .map(|(version, length)| (u64::from_le_bytes(version), u64::from_le_bytes(length)))
        {
            Some((stated, length)) if stated == version => Ok(length),
            _ => file.set_len(0).and_then(|()| file.sync_all()).map(|()| 0),
        }
    }
}
