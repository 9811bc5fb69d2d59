//! `run/ptsd.pid`, and the lock that allows one daemon to a home.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::config::{Home, write_atomically};

fn pid_path(home: &Home) -> PathBuf {
    home.run_dir().join("ptsd.pid")
}

/// The lock is on the `state` directory, which nobody clears away as they might a stale pid file.
fn lock_path(home: &Home) -> PathBuf {
    home.state("")
}

/// The daemon that holds this home, if one does.
pub fn running_pid(home: &Home) -> Option<String> {
    let is_held = matches!(File::open(lock_path(home)).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
    is_held.then(|| fs::read_to_string(pid_path(home)).unwrap_or_default().trim().into())
}

pub struct PidLock {
    pid_path: PathBuf,
    _held: File,
}

impl PidLock {
    pub fn take(home: &Home) -> Result<Self> {
        let held = File::open(lock_path(home))
            .with_context(|| format!("cannot open {}; run ptsd as the owner of its home", lock_path(home).display()))?;
        // A command that is asking whether we run holds the lock for a moment.
        for tries_left in (0..20).rev() {
            match held.try_lock() {
                Err(TryLockError::WouldBlock) if tries_left > 0 => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::WouldBlock) => {
                    let pid = running_pid(home).unwrap_or_default();
                    bail!(
                        "another ptsd (pid {pid}) is already running on {}; stop it, or use a different --home",
                        home.path().display()
                    );
                }
                locked => {
                    locked.with_context(|| format!("cannot lock {}", lock_path(home).display()))?;
                    break;
                }
            }
        }
        write_atomically(&pid_path(home), format!("{}\n", std::process::id()).as_bytes(), 0o644)?;
        Ok(Self { pid_path: pid_path(home), _held: held })
    }
}

impl Drop for PidLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.pid_path);
    }
}
