//! Runs the hook's command, so that its success is known even if the daemon dies meanwhile. Starts processes.
//!
//! The daemon starts itself again as a *supervisor*, which waits for the command and notes a success in `state/hook`.
//! The supervisor also holds that file's lock, so the next daemon never runs a second hook beside it.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail};

use crate::config::Home;
use crate::wire::printable;

/// The first argument of a supervisor. It is followed by the command.
pub const SUPERVISE_FLAG: &str = "--supervise-hook";
const POSITION_VARIABLE: &str = "PTS_POSITION";
/// Only the end of a hook's output is logged.
const MOST_OUTPUT_BYTES: u64 = 16 << 10;
const MOST_CAUSE_LETTERS: usize = 300;

/// The supervisor's whole life. Its standard input is `state/hook`.
pub fn supervise(mut command: impl Iterator<Item = OsString>) -> ExitCode {
    let run = || {
        let program = command.next().context("there is no command")?;
        let status = Command::new(&program).args(command).stdin(Stdio::null()).status();
        // The kernel says of a missing interpreter that the program itself is missing.
        let hint = if Path::new(&program).is_file() { " (check its #! line, and that it has no CRLF)" } else { "" };
        let status = status.with_context(|| format!("cannot run {program:?}{hint}"))?;
        if !status.success() {
            bail!("{status}");
        }
        let position: u64 = std::env::var(POSITION_VARIABLE)?.parse()?;
        Ok(File::from(io::stdin().as_fd().try_clone_to_owned()?).write_all_at(&position.to_le_bytes(), 0)?)
    };
    run().map_or_else(
        |error| {
            eprintln!("\n{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// The right to run a replica's hook.
pub struct HookLock(File);

impl HookLock {
    pub fn take(home: &Home) -> Result<Self> {
        let path = home.state("hook");
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("the hook that an earlier ptsd started is still running"),
            locked => locked.map(|()| Self(file)).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// Whether the command has succeeded for the event at this position.
    pub fn has_succeeded(&self, position: u64) -> bool {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, 0).is_ok() && bytes == position.to_le_bytes()
    }

    /// Returns the lines that the command printed, and why it failed if it did. It blocks.
    pub fn run(
        &self,
        home: &Home,
        command: &[String],
        path: &Path,
        position: u64,
    ) -> Result<(Vec<String>, Option<String>)> {
        // A pipe would break when the daemon dies, and a child that stays behind would keep it open.
        let mut output = tempfile::tempfile_in(home.state(""))?;
        let mut supervisor = Command::new("/proc/self/exe");
        supervisor.arg0("ptsd-hook").arg(SUPERVISE_FLAG).args(command).arg(path);
        supervisor.current_dir(home.path()).process_group(0);
        supervisor
            .env("PTS_HOME", home.path())
            .env(POSITION_VARIABLE, position.to_string())
            .env_remove("NOTIFY_SOCKET");
        supervisor.stdin(self.0.try_clone()?).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let status = supervisor.status().context("cannot start the hook")?;

        let mut bytes = Vec::new();
        output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(MOST_OUTPUT_BYTES)))?;
        output.take(MOST_OUTPUT_BYTES).read_to_end(&mut bytes)?;
        let lines: Vec<_> = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(printable).collect();
        let cause = match &lines[..] {
            _ if status.success() => None,
            [.., last_words, cause] if status.code().is_some() => {
                Some(format!("{cause}: {last_words:.MOST_CAUSE_LETTERS$}"))
            }
            [cause] if status.code().is_some() => Some(cause.clone()),
            _ => Some(status.to_string()),
        };
        Ok((lines, cause))
    }
}

impl Drop for HookLock {
    /// Another hook that is just being started has a copy of the descriptor for a moment.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
