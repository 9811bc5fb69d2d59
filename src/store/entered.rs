//! Lets several threads change the names in a directory, and leaves its mode and mtime as they were.
//!
//! They share one note of the original. Otherwise one would take another's change for it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self, Access, Mode, OFlags};
use rustix::io::Errno;

use super::{Dir, Mount, attributes, stat_of};
use crate::wire::{Meta, Stat};

struct Original {
    meta: Meta,
    users: usize,
    /// Its mode kept even its owner from writing, and is lifted for now.
    is_unlocked: bool,
}

/// By device and inode.
type Key = (u64, u64);

/// The directories of one tree that are being changed.
#[derive(Clone, Default)]
pub(super) struct Originals(Arc<Mutex<HashMap<Key, Original>>>);

/// A directory that we may write in until this is dropped.
pub(super) struct Entered {
    pub dir: Dir,
    originals: Originals,
    key: Key,
    keeps_mtime: bool,
}

/// If this is refused, so is the write that follows, with a plainer error.
fn unlock(dir: &Dir, mode: u32) -> bool {
    let all = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
    let is_locked = mode & 0o700 != 0o700 && fs::access(dir.proc_path(), all).is_err();
    is_locked && fs::chmod(dir.proc_path(), Mode::from_raw_mode(mode | 0o700)).is_ok()
}

impl Originals {
    pub fn enter(&self, dir: &Dir, keeps_mtime: bool) -> io::Result<Entered> {
        let mut originals = self.0.lock();
        let stat = stat_of(dir)?;
        let key = (Mount::of(dir)?.device, stat.inode);
        let is_unlocked = unlock(dir, stat.meta.mode);
        let dir = match dir.enter(b".", OFlags::RDONLY) {
            Err(Errno::ACCESS) => dir.clone(),
            opened => opened?,
        };
        originals.entry(key).or_insert(Original { meta: stat.meta, users: 0, is_unlocked }).users += 1;
        Ok(Entered { dir, originals: self.clone(), key, keeps_mtime })
    }
}

impl Entered {
    /// Runs `change` on the directory's own attributes, which are the original from then on.
    pub fn change_attributes<T>(&self, change: impl FnOnce(&Dir) -> io::Result<T>) -> io::Result<(T, Stat)> {
        let mut originals = self.originals.0.lock();
        let outcome = change(&self.dir)?;
        let stat = stat_of(&self.dir)?;
        if let Some(original) = originals.get_mut(&self.key) {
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
        let Some(original) = originals.get_mut(&self.key) else { return };
        if self.keeps_mtime {
            let _ = attributes::set_mtime(&self.dir, &original.meta);
        }
        original.users -= 1;
        if original.users == 0 {
            if original.is_unlocked {
                let _ = fs::fchmod(&self.dir, Mode::from_raw_mode(original.meta.mode));
            }
            originals.remove(&self.key);
        }
    }
}
