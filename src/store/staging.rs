//! `.nzptstmp`, where files are put together before anyone can see them.
//!
//! A partial file is named after its destination and outlives the process, so that a transfer can
//! resume. Its lock says that a transfer is using it. Everything else here is temporary.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::carry::Place;
use super::{Dir, Doing, Error, Result, Tree, Walk, stat_of, stored};
use crate::io::{PAGE_BYTES, sys};
use crate::wire::{self, Hash, Kind, OWN_NAME_PREFIX, RelPath, Timestamp};

pub const STAGING_DIR: &str = ".nzptstmp";

const TEMPORARY: &str = "temporary-";
/// The 1 is the format version of what such a directory holds.
const PARTIAL_DIR: &str = "table1-";
/// A command that was just killed may not have let go of its partial directory yet.
const DIR_LOCK_PATIENCE: Duration = Duration::from_secs(2);
const PRIVATE_MODE: u32 = 0o600;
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
    /// Where the staging directory is, if it is in `host`.
    fn dir_in(self, host: &RelPath) -> Result<RelPath> {
        let mut name = if host.is_root() { STAGING_DIR.into() } else { format!("{OWN_NAME_PREFIX}tmp") };
        if self == Self::Guest {
            name += &format!("-{}", rustix::process::geteuid().as_raw());
        }
        host.join(name.as_bytes()).doing("stage in", host)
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
    path: RelPath,
    owner: Owner,
}

/// Runs `change` in the directory that holds `path`, and leaves that directory's mode and mtime as they were.
fn in_parent<T>(tree: &Tree, path: &RelPath, change: impl FnOnce(&Dir) -> T) -> Result<T> {
    let parent = path.parent();
    let entered = tree.originals.enter(&tree.dir(&parent)?, true).doing("enter", &parent)?;
    Ok(change(&entered.dir))
}

/// The owner that the file system gives to what we make in `dir`. exFAT and NFS may choose another than us.
fn owner_of_new_entries(dir: &Dir) -> Option<u32> {
    stat_of(tempfile::tempfile_in(dir.proc_path()).ok()?).ok().map(|stat| stat.meta.uid)
}

impl Staging {
    pub fn open(tree: &Tree, owner: Owner) -> Result<Self> {
        Self::open_in(tree, &RelPath::ROOT, owner)
    }

    pub(super) fn exists_in(tree: &Tree, host: &RelPath, owner: Owner) -> bool {
        owner.dir_in(host).is_ok_and(|path| tree.dir(&path).is_ok())
    }

    /// The staging directory in `host`, which is made if it is missing.
    pub(super) fn open_in(tree: &Tree, host: &RelPath, owner: Owner) -> Result<Self> {
        let path = owner.dir_in(host)?;
        let parent = tree.dir(host)?;
        if parent.stat(&path)?.is_none() {
            match in_parent(tree, &path, |parent| fs::mkdirat(parent, path.name(), Mode::RWXU))? {
                Err(Errno::EXIST) => {}
                made => made.doing("create", &path)?,
            }
        }
        let dir = parent.enter(path.name(), OFlags::RDONLY).doing("enter", &path)?;
        // In a directory such as /tmp, anyone could have made it first.
        let is_shared = stat_of(&parent).doing("look at", host)?.meta.mode & 0o002 != 0;
        let uid = stat_of(&dir).doing("look at", &path)?.meta.uid;
        let is_ours = || uid == rustix::process::geteuid().as_raw() || Some(uid) == owner_of_new_entries(&parent);
        if is_shared && owner == Owner::Guest && !is_ours() {
            return Err(Error::new("use", &path, io::Error::other("it belongs to another user; have it removed")));
        }
        let staging = Self { dir, path, owner };
        if staging.take_alone() {
            staging.remove_all_named(TEMPORARY);
        }
        staging.share();
        // The directory's last user may have removed it while we were coming in.
        if staging.is_in_place() { Ok(staging) } else { Self::open_in(tree, host, owner) }
    }

    fn share(&self) {
        let _ = fs::flock(&self.dir, FlockOperation::LockShared);
    }

    fn take_alone(&self) -> bool {
        fs::flock(&self.dir, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = String> + use<> {
        fs::Dir::read_from(&self.dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into())
    }

    /// For the end of a copy into a directory that is not a `DATA_DIR`.
    pub fn remove_if_empty(&self, tree: &Tree) {
        if self.take_alone() {
            self.remove_all_named(TEMPORARY);
        }
        self.try_remove(tree);
    }

    /// Removes the directory if it is empty and no other process uses it. Returns whether it is gone.
    pub(super) fn try_remove(&self, tree: &Tree) -> bool {
        let is_in_use = fs::flock(&self.dir, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK);
        if !is_in_use && self.names().all(|name| name == "." || name == "..") {
            let remove = |parent: &Dir| fs::unlinkat(parent, self.path.name(), AtFlags::REMOVEDIR).is_ok();
            if in_parent(tree, &self.path, remove).unwrap_or(false) {
                return true;
            }
        }
        self.share();
        !self.is_in_place()
    }

    /// Whether the directory has an empty file of this name.
    pub fn has_flag(&self, name: &str) -> bool {
        self.dir.stat_name(name.as_bytes()).is_ok()
    }

    pub fn set_flag(&self, name: &str) -> Result<()> {
        self.open_entry(name, OFlags::WRONLY | OFlags::CREATE).map(drop).doing("write in", &self.path)
    }

    /// Whether the staging directory at the top of a `DATA_DIR` has such a name.
    pub(super) fn has_named(tree: &Tree, prefix: &str) -> bool {
        let entries = std::fs::read_dir(tree.root().proc_path().join(STAGING_DIR)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name()).any(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    }

    /// Gives a temporary file a name that survives a power cut.
    pub(super) fn name_durably(&self, entry: &StagedEntry, name: &str) -> io::Result<()> {
        fs::renameat(&entry.staging.dir, &entry.name, &self.dir, name)?;
        entry.published();
        sys::sync_dir(&self.dir)
    }

    pub(super) fn rename_durably(&self, from: &str, to: &str) -> io::Result<()> {
        fs::renameat(&self.dir, from, &self.dir, to)?;
        sys::sync_dir(&self.dir)
    }

    pub(super) fn remove_durably(&self, name: &str) -> io::Result<()> {
        fs::unlinkat(&self.dir, name, AtFlags::empty())?;
        sys::sync_dir(&self.dir)
    }

    pub fn remove_all_named(&self, prefix: &str) {
        self.names().filter(|name| name.starts_with(prefix)).for_each(|name| self.remove(&name));
    }

    pub fn is_in_place(&self) -> bool {
        fs::fstat(&self.dir).is_ok_and(|stat| stat.st_nlink > 0)
    }

    pub(super) fn open_entry(&self, name: &str, flags: OFlags) -> io::Result<File> {
        self.open_with_mode(name, flags, PRIVATE_MODE)
    }

    fn open_with_mode(&self, name: &str, flags: OFlags, mode: u32) -> io::Result<File> {
        Ok(fs::openat(&self.dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::from_raw_mode(mode))?.into())
    }

    fn remove(&self, name: &str) {
        if fs::unlinkat(&self.dir, name, AtFlags::empty()) == Err(Errno::ISDIR)
            && fs::unlinkat(&self.dir, name, AtFlags::REMOVEDIR).is_err()
        {
            let _ = remove_tree(&self.dir.proc_path().join(name));
        }
    }

    fn entry(&self, name: String, resumable: bool) -> StagedEntry {
        StagedEntry { staging: self.clone(), name, resumable, is_removed: AtomicBool::new(false), _tray: None }
    }

    fn temporary_name() -> String {
        format!("{TEMPORARY}{:x}-{}", *PROCESS, NEXT_TEMPORARY.fetch_add(1, Relaxed))
    }

    /// An empty file that is removed unless it is published.
    pub fn temporary(&self, destination: &RelPath) -> Result<Staged> {
        self.temporary_with_mode(destination, PRIVATE_MODE)
    }

    /// Starting with the final mode saves a call for each small file.
    pub fn temporary_with_mode(&self, destination: &RelPath, mode: u32) -> Result<Staged> {
        self.create_temporary(Self::temporary_name(), destination, mode)
    }

    /// Works like `temporary_with_mode`, in a directory that is a tray. The file's entry keeps `loan` alive.
    pub(super) fn temporary_in_tray(
        &self,
        destination: &RelPath,
        mode: u32,
        loan: Arc<dyn Send + Sync>,
    ) -> Result<Staged> {
        // The tray's own name marks all in it as temporary, and short names are quicker to search.
        let name = format!("{:x}", NEXT_TEMPORARY.fetch_add(1, Relaxed));
        let mut staged = self.create_temporary(name, destination, mode)?;
        staged.entry._tray = Some(loan);
        Ok(staged)
    }

    fn create_temporary(&self, name: String, destination: &RelPath, mode: u32) -> Result<Staged> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let file = self.open_with_mode(&name, flags, mode).doing("stage", destination)?;
        Ok(Staged { entry: self.entry(name, false), file: Arc::new(file), direct: None, resumed: false })
    }

    /// Another name for an open file. The name is removed unless it is published.
    pub fn temporary_link(&self, file: &File, destination: &RelPath) -> Result<StagedEntry> {
        let name = Self::temporary_name();
        let open = format!("/proc/self/fd/{}", file.as_raw_fd());
        fs::linkat(fs::CWD, open, &self.dir, &name, AtFlags::SYMLINK_FOLLOW).doing("link", destination)?;
        Ok(self.entry(name, false))
    }

    /// An empty directory that is removed, with all in it, unless it is published.
    pub fn temporary_dir(&self, destination: &RelPath) -> Result<(StagedEntry, Tree)> {
        let name = Self::temporary_name();
        fs::mkdirat(&self.dir, &name, Mode::RWXU).doing("stage", destination)?;
        let tree = Tree::open(&self.dir.proc_path().join(&name)).doing("stage", destination)?;
        Ok((self.entry(name, false), tree))
    }

    /// The partial file for `destination`, with whatever an earlier transfer left in it.
    pub fn partial(&self, destination: &RelPath, size: u64) -> Result<Staged> {
        let name = format!("{}{}", self.owner.partial_prefix(), hex::encode(wire::hash(destination.as_bytes())));
        let deadline = Instant::now() + LOCK_PATIENCE;
        let file = loop {
            match self.lock(&name, OFlags::CREATE) {
                Ok(Some(file)) => break file,
                // The file was given a read-only mode just before a crash.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && Instant::now() < deadline => {
                    fs::chmodat(&self.dir, &name, Mode::RUSR | Mode::WUSR, AtFlags::empty())
                        .map_err(|_| Error::new("stage", destination, error))?;
                }
                Err(error) => return Err(Error::new("stage", destination, error)),
                Ok(None) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
                Ok(None) => {
                    let cause = io::Error::new(io::ErrorKind::ResourceBusy, "another transfer is writing it");
                    return Err(Error::new("stage", destination, cause));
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

    /// The directory for `key`, with whatever an earlier run left in it. If another run is using that
    /// directory, the result is a temporary one.
    pub fn partial_dir(&self, key: &[u8]) -> io::Result<PartialDir> {
        let name = format!("{PARTIAL_DIR}{}", hex::encode(wire::hash(key)));
        let deadline = Instant::now() + DIR_LOCK_PATIENCE;
        while Instant::now() < deadline {
            let is_resumed = match fs::mkdirat(&self.dir, &name, Mode::RWXU) {
                Err(Errno::EXIST) => true,
                made => made.map(|()| false)?,
            };
            if let Some(inside) = self.lock_dir(&name)? {
                // The directory's ctime says how long it has been idle.
                let now = fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
                let _ = fs::futimens(&inside.dir, &fs::Timestamps { last_access: now, last_modification: now });
                return Ok(PartialDir { entry: self.entry(name, true), inside, is_resumed });
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let (entry, inside) = self.temporary_staging()?;
        Ok(PartialDir { entry, inside, is_resumed: false })
    }

    /// An empty directory to stage in, which is removed with the entry.
    pub(super) fn temporary_staging(&self) -> io::Result<(StagedEntry, Self)> {
        let name = Self::temporary_name();
        fs::mkdirat(&self.dir, &name, Mode::RWXU)?;
        let entry = self.entry(name, false);
        let inside = self.lock_dir(&entry.name)?.ok_or(Errno::BUSY)?;
        Ok((entry, inside))
    }

    /// `None` if the directory is in use, or was removed while we reached for it.
    fn lock_dir(&self, name: &str) -> io::Result<Option<Self>> {
        let dir = match self.dir.enter(name.as_bytes(), OFlags::RDONLY).map_err(io::Error::from) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            dir => dir?,
        };
        let is_in_use = fs::flock(&dir, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK);
        let inside = Self { dir, path: self.path.join(name.as_bytes())?, owner: self.owner };
        Ok((!is_in_use && inside.is_in_place()).then_some(inside))
    }

    /// Removes partial directories that nobody has used for `idle`.
    pub fn reclaim_dirs(&self, idle: Duration) {
        for name in self.names().filter(|name| name.starts_with(PARTIAL_DIR)) {
            if let Ok(Some(inside)) = self.lock_dir(&name)
                && stat_of(&inside.dir).is_ok_and(|stat| stat.ctime.age() >= idle)
            {
                self.remove(&name);
            }
        }
    }

    /// `None` if the file is in use, or was published while we reached for it.
    fn lock(&self, name: &str, create: OFlags) -> io::Result<Option<File>> {
        let file = self.open_entry(name, OFlags::RDWR | create)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            // NFS without its lock daemon, and some FUSE file systems, have no locks.
            Err(TryLockError::Error(error)) if error.raw_os_error() == Some(libc::ENOLCK) => {}
            Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => {}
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

/// A directory that outlives the process, so that a table's put or get can resume. It is locked while this exists.
pub struct PartialDir {
    entry: StagedEntry,
    /// The directory itself, as a place to stage in.
    pub inside: Staging,
    /// Whether an earlier run made it.
    pub is_resumed: bool,
}

impl PartialDir {
    pub fn tree(&self) -> io::Result<Tree> {
        Tree::open(&self.inside.dir.proc_path())
    }

    /// Opens a file that an earlier run left, and takes its name away.
    pub fn take_file(&self, name: &str) -> Option<File> {
        let file = self.inside.open_entry(name, OFlags::RDONLY).ok();
        self.inside.remove(name);
        file
    }

    /// An empty file that stays for another run unless it is published.
    pub fn create_file(&self, name: &str) -> io::Result<Staged> {
        let file = self.inside.open_entry(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        Ok(Staged { entry: self.inside.entry(name.into(), true), file: Arc::new(file), direct: None, resumed: false })
    }

    /// Removes the directory with all that is in it.
    pub fn discard(&self) {
        self.entry.discard();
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
pub struct StagedEntry {
    staging: Staging,
    name: String,
    resumable: bool,
    /// The name was published or removed, and may be somebody else's by now.
    is_removed: AtomicBool,
    /// Keeps the directory in being, if it is a tray.
    _tray: Option<Arc<dyn Send + Sync>>,
}

impl StagedEntry {
    pub(super) fn place(&self) -> Place<'_> {
        Place { dir: &self.staging.dir, name: self.name.as_bytes() }
    }

    /// Call once the name has been renamed away.
    pub(super) fn published(&self) {
        self.is_removed.store(true, Relaxed);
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
        if !self.is_removed.swap(true, Relaxed) {
            self.drop_checkpoint();
            self.staging.remove(&self.name);
        }
    }
}

impl Drop for StagedEntry {
    fn drop(&mut self) {
        if !self.resumable {
            self.discard();
        }
    }
}

/// A file being put together. Its bytes lie at their final offsets.
pub struct Staged {
    pub entry: StagedEntry,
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
        // A page shared with a buffered write could later be written back over this one's bytes.
        let covers_whole_pages = (offset | range.len() as u64).is_multiple_of(super::cache::page_bytes());
        let aligned = covers_whole_pages && range.start.is_multiple_of(PAGE_BYTES);
        self.direct.as_ref().filter(|_| aligned)
    }

    /// Claims disk space now, so that files later in the order cannot take it.
    pub fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        // On tmpfs a claim costs as much as writing the pages, so it is made only when space is short.
        let space = fs::fstatfs(&self.file)?;
        if space.f_type as u64 == libc::TMPFS_MAGIC as u64 && space.f_bavail * space.f_bsize as u64 / 4 > range.end {
            return Ok(());
        }
        match fs::fallocate(&self.file, FallocateFlags::empty(), range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Makes a range read as zeros.
    pub fn clear(&self, range: Range<u64>) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match fs::fallocate(&self.file, punch, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => super::content::write_zeros(&self.file, range),
            punched => Ok(punched?),
        }
    }

    /// Syncs the file. With a version, records that the first `length` bytes are those of `version`, so that neither end has to
    /// read them again after a break.
    pub fn checkpoint(&self, version: Option<u64>, length: u64) -> io::Result<()> {
        // A write error is reported once to each open file, and the sync before publication must see it.
        self.entry.staging.open_entry(&self.entry.name, OFlags::RDONLY)?.sync_data()?;
        let Some(version) = version.filter(|_| !self.entry.is_removed.load(Relaxed)) else { return Ok(()) };
        let mut bytes = stored::encode(&(version.to_le_bytes(), length.to_le_bytes()));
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
            .and_then(|(body, _)| stored::decode(body).ok())
            .map(|(version, length)| (u64::from_le_bytes(version), u64::from_le_bytes(length)))
        {
            Some((stated, length)) if stated == version => Ok(length),
            _ => file.set_len(0).and_then(|()| file.sync_all()).map(|()| 0),
        }
    }
}
