//! Makes files and directories durable, in the cheapest way that their file system honours.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{self, OFlags};

use super::volume::{FileSystem, Mount};
use super::{Dir, Doing, Error, Result};
use crate::io::sys;
use crate::wire::RelPath;

/// Beyond this many files and directories, one `syncfs` is cheaper than an `fsync` for each. It
/// also flushes other programs' pages, so small batches avoid it.
const MOST_SINGLE_SYNCS: usize = 24;

/// What is to be synced on one device.
struct Batch {
    device: u64,
    honours_syncfs: bool,
    files: Vec<(RelPath, Arc<File>)>,
    /// At most one more than would be synced one by one, because each is held open.
    dirs: Vec<(RelPath, Dir)>,
}

/// Files and directories whose changes a power cut could still undo.
#[derive(Default)]
pub struct Unsynced {
    batches: Vec<Batch>,
    /// The first error met while adding, which `sync` reports.
    failure: Option<Error>,
}

/// Syncs each once, however often it is listed.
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

impl Batch {
    fn add_dir(&mut self, path: RelPath, dir: Dir) -> Result<()> {
        if self.dirs.len() > MOST_SINGLE_SYNCS && self.honours_syncfs {
            return Ok(());
        }
        if self.dirs.len() > MOST_SINGLE_SYNCS {
            self.sync_dirs()?;
        }
        self.dirs.push((path, dir));
        Ok(())
    }

    fn sync_dirs(&mut self) -> Result<()> {
        let dirs = std::mem::take(&mut self.dirs);
        sync_each(dirs.iter().map(|(path, dir)| (path, dir.as_fd())), |dir| sys::sync_dir(dir))
    }

    fn sync(mut self) -> Result<()> {
        let files = self.files.iter().map(|(path, file)| (path, file.as_fd()));
        // A directory that may not be listed is open for lookups only.
        let is_open =
            |(_, fd): &(&RelPath, BorrowedFd<'_>)| fs::fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::PATH));
        let any = files.clone().chain(self.dirs.iter().map(|(path, dir)| (path, dir.as_fd()))).find(is_open);
        let is_large = self.files.len() + self.dirs.len() > MOST_SINGLE_SYNCS;
        if let Some((path, any)) = any.filter(|_| is_large && self.honours_syncfs) {
            fs::syncfs(any).doing("sync", path)?;
            // syncfs tells only one of its callers of a failed write, and before Linux 5.8 none.
            self.files.iter().try_for_each(|(path, file)| sys::finish_write_back(file).doing("sync", path))?;
            // Without a journal, ext4's syncfs may leave the last blocks in the drive's cache.
            return fs::fsync(any).doing("sync", path);
        }
        sync_each(files, |file| Ok(fs::fsync(file)?))?;
        self.sync_dirs()
    }
}

impl Unsynced {
    fn batch_for(&mut self, path: &RelPath, fd: BorrowedFd<'_>) -> Result<&mut Batch> {
        let device = Mount::of(fd).doing("sync", path)?.device;
        let index = self.batches.iter().position(|batch| batch.device == device).unwrap_or_else(|| {
            let honours_syncfs = FileSystem::of(fd).honours_syncfs();
            self.batches.push(Batch { device, honours_syncfs, files: Vec::new(), dirs: Vec::new() });
            self.batches.len() - 1
        });
        Ok(&mut self.batches[index])
    }

    fn note(&mut self, outcome: Result<()>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    pub fn add_file(&mut self, path: &RelPath, file: Arc<File>) {
        let added = self.batch_for(path, file.as_fd()).map(|batch| batch.files.push((path.clone(), file)));
        self.note(added);
    }

    pub(super) fn add_dir(&mut self, path: &RelPath, dir: Dir) {
        let added = self.batch_for(path, dir.as_fd()).and_then(|batch| batch.add_dir(path.clone(), dir));
        self.note(added);
    }

    /// Takes over what `other` has to sync. It does no I/O.
    pub fn merge(&mut self, other: Self) {
        self.failure = self.failure.take().or(other.failure);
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
        self.failure.map_or(Ok(()), Err)?;
        self.batches.into_iter().try_for_each(Batch::sync)
    }
}
