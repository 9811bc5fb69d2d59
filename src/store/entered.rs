//! Lets several threads change the names in a directory, and leaves its mode and mtime as they were. Touches the disk.
//!
//! The threads share one record of the directory's original attributes. Otherwise one would take another's change for
//! the original.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self, Access, Mode, OFlags};
use rustix::io::Errno;

use super::attributes;
use super::dir::{Dir, stat_of};
use super::volume::Mount;
use crate::wire::{Meta, Stat};

struct Original {
    meta: Meta,
    users: usize,
    /// Whether the directory's mode kept even its owner from writing, and is lifted for now.
    is_unlocked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct DirId {
    device: u64,
    inode: u64,
}

/// The directories of one tree that are being changed.
#[derive(Clone, Default)]
pub(super) struct Originals(Arc<Mutex<HashMap<DirId, Original>>>);

/// A directory that we may write in until the value is dropped.
pub(super) struct Entered {
    pub dir: Dir,
    originals: Originals,
    id: DirId,
    keeps_mtime: bool,
}

/// Gives the owner all rights to a directory that is closed to us, and returns whether it did. A refusal is not
/// reported, because the write that follows then fails with a plainer error.
fn unlock(dir: &Dir, mode: u32) -> bool {
    let all = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
    let is_locked = mode & 0o700 != 0o700 && fs::access(dir.proc_path(), all).is_err();
    is_locked && fs::chmod(dir.proc_path(), Mode::from_raw_mode(mode | 0o700)).is_ok()
}

impl Originals {
    /// Makes `dir` writable. With `keeps_mtime`, its mtime is put back afterwards, as its mode always is.
    pub fn enter(&self, dir: &Dir, keeps_mtime: bool) -> io::Result<Entered> {
        let mut originals = self.0.lock();
        let stat = stat_of(dir)?;
        let id = DirId { device: Mount::of(dir)?.device, inode: stat.inode };
        let is_unlocked = unlock(dir, stat.meta.mode);
        let dir = match dir.enter(b".", OFlags::RDONLY) {
            Err(Errno::ACCESS) => dir.clone(),
            Err(error) => {
                if is_unlocked {
                    let _ = fs::chmod(dir.proc_path(), Mode::from_raw_mode(stat.meta.mode));
                }
                return Err(error.into());
            }
            Ok(opened) => opened,
        };
        let original = originals.entry(id).or_insert(Original { meta: stat.meta, users: 0, is_unlocked });
        original.users += 1;
        Ok(Entered { dir, originals: self.clone(), id, keeps_mtime })
    }
}

impl Entered {
    /// Runs `change` on the directory's own attributes, which are the original from then on.
    pub fn change_attributes<T>(&self, change: impl FnOnce(&Dir) -> io::Result<T>) -> io::Result<(T, Stat)> {
        let mut originals = self.originals.0.lock();
        let outcome = change(&self.dir)?;
        let stat = stat_of(&self.dir)?;
        if let Some(original) = originals.get_mut(&self.id) {
            original.meta = stat.meta;
            original.is_unlocked = unlock(&self.dir, stat.meta.mode);
        }
        Ok((outcome, stat))
    }
}

/// A failure to put attributes back is left for the audit to find.
impl Drop for Entered {
    fn drop(&mut self) {
        let mut originals = self.originals.0.lock();
        let Some(original) = originals.get_mut(&self.id) else { return };
        if self.keeps_mtime {
            let _ = attributes::set_mtime(&self.dir, &original.meta);
        }
        original.users -= 1;
        if original.users == 0 {
            if original.is_unlocked {
                let _ = fs::fchmod(&self.dir, Mode::from_raw_mode(original.meta.mode));
            }
            originals.remove(&self.id);
        }
    }
}
