//! `sender.log` and `receiver.log`: ratio and rate for each file, in bounded space.
//! Appends to those files, and reads the clock.

use std::fmt::{self, Display};
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

/// At this size the log becomes `NAME.1`, replacing the one before.
const ROTATE_BYTES: u64 = 8 << 20;

/// The figures of a log line.
#[derive(Clone, Copy, Debug, Default)]
pub struct TransferFigures {
    pub raw_bytes: u64,
    pub wire_bytes: u64,
    pub took: Duration,
}

impl Display for TransferFigures {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { raw_bytes, wire_bytes, took } = *self;
        let ratio = if wire_bytes == 0 { 1.0 } else { raw_bytes as f64 / wire_bytes as f64 };
        let seconds = took.as_secs_f64();
        let rate = raw_bytes as f64 / 1e6 / seconds.max(1e-6);
        write!(
            out,
            "raw_bytes={raw_bytes} wire_bytes={wire_bytes} ratio={ratio:.2} seconds={seconds:.3} rate={rate:.2}MB/s"
        )
    }
}

/// A log of transfers. The default log has no file, and writes nothing.
#[derive(Default)]
pub struct TransferLog {
    path: Option<PathBuf>,
    /// Whether the last write failed, so that a full disk is reported once.
    is_failing: Mutex<bool>,
}

impl TransferLog {
    pub fn new(path: PathBuf) -> Self {
        Self { path: Some(path), is_failing: Mutex::new(false) }
    }

    /// Appends the lines in one write, each behind the time.
    pub fn write(&self, lines: impl IntoIterator<Item = impl Display>) {
        let Some(path) = &self.path else { return };
        let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let text: String = lines.into_iter().map(|line| format!("{now} {line}\n")).collect();
        if text.is_empty() {
            return;
        }
        let mut is_failing = self.is_failing.lock();
        let result = append(path, &text);
        if !*is_failing && let Err(error) = &result {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
        *is_failing = result.is_err();
    }
}

/// The file is opened each time, so that an outside logrotate needs no signal.
fn append(path: &Path, text: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().create(true).append(true).mode(0o640).open(path)?;
    file.write_all(text.as_bytes())?;
    if file.metadata()?.len() >= ROTATE_BYTES {
        fs::rename(path, path.with_added_extension("1"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_stays_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let log = TransferLog::new(dir.path().join("receiver.log"));
        let line = "x".repeat(1 << 20);
        for _ in 0..31 {
            log.write([&line]);
        }
        let sizes: Vec<u64> =
            fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).collect();
        assert_eq!(sizes.len(), 2);
        assert!(sizes.iter().all(|&size| size < ROTATE_BYTES + (2 << 20)));
    }
}
