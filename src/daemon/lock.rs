//! `run/ptsd.pid`, and the lock that allows one daemon to a home. Writes that file, and locks a directory.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::config::{Home, write_atomically};

const LOCK_RETRIES: usize = 19;
const LOCK_RETRY_PAUSE: Duration = Duration::from_millis(10);

fn pid_path(home: &Home) -> PathBuf {
    home.run_dir().join("ptsd.pid")
}

/// The lock is on the `state` directory, which nobody clears away as they might a stale pid file.
fn lock_path(home: &Home) -> PathBuf {
    home.state("")
}

/// The pid of the daemon that holds this home, if one does. The text is empty until that daemon has written its pid.
pub fn running_pid(home: &Home) -> Option<String> {
    let dir = File::open(lock_path(home)).ok()?;
    match dir.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Some(fs::read_to_string(pid_path(home)).unwrap_or_default().trim().into()),
        _ => None,
    }
}

/// Dropping this value removes the pid file and frees the home.
pub struct PidLock {
    pid_path: PathBuf,
    _held: File,
}

impl PidLock {
    pub fn take(home: &Home) -> Result<Self> {
        let held = File::open(lock_path(home))
            .with_context(|| format!("cannot open {}; run ptsd as the owner of its home", lock_path(home).display()))?;
        match lock_patiently(&held) {
            Err(TryLockError::WouldBlock) => bail!(
                "another ptsd (pid {}) is already running on {}; stop it, or use a different --home",
                running_pid(home).unwrap_or_default(),
                home.path().display()
            ),
            locked => locked.with_context(|| format!("cannot lock {}", lock_path(home).display()))?,
        }
        write_atomically(&pid_path(home), format!("{}\n", std::process::id()).as_bytes(), 0o644)?;
        Ok(Self { pid_path: pid_path(home), _held: held })
    }
}

/// Tries several times, because a command that calls [`running_pid`] holds the lock for a moment.
fn lock_patiently(dir: &File) -> Result<(), TryLockError> {
    for _ in 0..LOCK_RETRIES {
        match dir.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_RETRY_PAUSE),
            outcome => return outcome,
        }
    }
    dir.try_lock()
}

impl Drop for PidLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.pid_path);
    }
}
