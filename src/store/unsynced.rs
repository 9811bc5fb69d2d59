//! Makes files and directories durable, in the cheapest way that their file system honours. Touches the disk.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{self, OFlags};

use super::dir::Dir;
use super::error::{Doing, Error, Result};
use super::volume::{FileSystem, Mount};
use crate::io::sys;
use crate::wire::RelPath;

/// Beyond this many files and directories, one `syncfs` is cheaper than an `fsync` for each. It
/// also flushes other programs' pages, so small batches avoid it.
const MOST_SINGLE_SYNCS: usize = 24;

/// What is to be synced on one device.
struct DeviceBatch {
    device: u64,
    honours_syncfs: bool,
    files: Vec<(RelPath, Arc<File>)>,
    /// Each directory is held open, so the list stops at one more than would be synced one by one.
    dirs: Vec<(RelPath, Dir)>,
}

/// Files and directories whose changes a power cut could still undo.
#[derive(Default)]
pub struct Unsynced {
    batches: Vec<DeviceBatch>,
    /// The first error met while adding, which `sync` reports.
    failure: Option<Error>,
}

/// Syncs each file or directory once, however often it is listed.
fn sync_each<'a>(
    listed: impl Iterator<Item = (&'a RelPath, BorrowedFd<'a>)>,
    sync: fn(BorrowedFd<'_>) -> io::Result<()>,
) -> Result<()> {
    let mut done = HashSet::new();
    for (path, fd) in listed {
        // The path counts too, because some FUSE file systems give several files one inode number.
        if done.insert((path, fs::fstat(fd).doing("sync", path)?.st_ino)) {
            sync(fd).doing("sync", path)?;
        }
    }
    Ok(())
}

impl DeviceBatch {
    fn add_dir(&mut self, path: RelPath, dir: Dir) -> Result<()> {
        if self.dirs.len() > MOST_SINGLE_SYNCS {
            if self.honours_syncfs {
                // The batch is large enough for a `syncfs`, which covers this directory too.
                return Ok(());
            }
            self.sync_dirs()?;
        }
        self.dirs.push((path, dir));
        Ok(())
    }

    fn sync_dirs(&mut self) -> Result<()> {
        let dirs = std::mem::take(&mut self.dirs);
        sync_each(dirs.iter().map(|(path, dir)| (path, dir.as_fd())), |dir| sys::sync_dir(dir))
    }

    fn file_descriptors(&self) -> impl Iterator<Item = (&RelPath, BorrowedFd<'_>)> {
        self.files.iter().map(|(path, file)| (path, file.as_fd()))
    }

    /// A descriptor that `syncfs` accepts. A directory that may not be listed will not do, being open for lookups only.
    fn descriptor_for_syncfs(&self) -> Option<(&RelPath, BorrowedFd<'_>)> {
        let mut all = self.file_descriptors().chain(self.dirs.iter().map(|(path, dir)| (path, dir.as_fd())));
        all.find(|(_, fd)| fs::fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::PATH)))
    }

    fn sync_file_system(&self, path: &RelPath, fd: BorrowedFd<'_>) -> Result<()> {
        fs::syncfs(fd).doing("sync", path)?;
        // syncfs tells only one of its callers of a failed write, and before Linux 5.8 none.
        for (path, file) in &self.files {
            sys::finish_write_back(file).doing("sync", path)?;
        }
        // Without a journal, ext4's syncfs may leave the last blocks in the drive's cache.
        fs::fsync(fd).doing("sync", path)
    }

    fn sync(mut self) -> Result<()> {
        let is_large = self.files.len() + self.dirs.len() > MOST_SINGLE_SYNCS;
        if is_large
            && self.honours_syncfs
            && let Some((path, fd)) = self.descriptor_for_syncfs()
        {
            return self.sync_file_system(path, fd);
        }
        sync_each(self.file_descriptors(), |file| Ok(fs::fsync(file)?))?;
        self.sync_dirs()
    }
}

impl Unsynced {
    fn batch_for(&mut self, path: &RelPath, fd: BorrowedFd<'_>) -> Result<&mut DeviceBatch> {
        let device = Mount::of(fd).doing("sync", path)?.device;
        if let Some(index) = self.batches.iter().position(|batch| batch.device == device) {
            return Ok(&mut self.batches[index]);
        }
        let honours_syncfs = FileSystem::of(fd).honours_syncfs();
        Ok(self.batches.push_mut(DeviceBatch { device, honours_syncfs, files: Vec::new(), dirs: Vec::new() }))
    }

    fn record_failure(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn add_file(&mut self, path: &RelPath, file: Arc<File>) {
        match self.batch_for(path, file.as_fd()) {
            Ok(batch) => batch.files.push((path.clone(), file)),
            Err(error) => self.record_failure(error),
        }
    }

    pub(super) fn add_dir(&mut self, path: &RelPath, dir: Dir) {
        let added = self.batch_for(path, dir.as_fd()).and_then(|batch| batch.add_dir(path.clone(), dir));
        if let Err(error) = added {
            self.record_failure(error);
        }
    }

    /// Takes over what `other` has to sync, without any I/O.
    pub fn merge(&mut self, other: Self) {
        if let Some(error) = other.failure {
            self.record_failure(error);
        }
        for later in other.batches {
            let Some(batch) = self.batches.iter_mut().find(|batch| batch.device == later.device) else {
                self.batches.push(later);
                continue;
            };
            batch.files.extend(later.files);
            batch.dirs.extend(later.dirs);
            if batch.honours_syncfs {
                batch.dirs.truncate(MOST_SINGLE_SYNCS + 1);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.batches.iter().map(|batch| batch.files.len() + batch.dirs.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0 && self.failure.is_none()
    }

    pub fn sync(self) -> Result<()> {
        if let Some(error) = self.failure {
            return Err(error);
        }
        self.batches.into_iter().try_for_each(DeviceBatch::sync)
    }
}
