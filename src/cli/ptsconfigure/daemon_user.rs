//! Runs work with the rights that the daemon has. Reads `/proc`, runs `id`, and changes the ids of one thread.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::config::Home;
use crate::daemon::running_pid;

/// Root configures a service that runs as someone else, and may do much that the service may not. So for root,
/// `work` runs on a thread with the rights of the running daemon's user, or else of the home's owner.
pub fn as_daemons_user(home: &Home, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let owner = match running_pid(home).map(|pid| fs::metadata(format!("/proc/{pid}"))) {
        Some(Ok(process)) => process,
        _ => fs::metadata(home.path())?,
    };
    if !rustix::process::geteuid().is_root() || owner.uid() == 0 {
        return work();
    }
    let user = Uid::from_raw(owner.uid());
    let group = Gid::from_raw(owner.gid());
    let groups = groups_of(user);
    let as_user = || {
        set_thread_groups(&groups)?;
        set_thread_res_gid(group, group, group)?;
        set_thread_res_uid(user, user, user)?;
        work().with_context(|| format!("as user {}, who runs ptsd", user.as_raw()))
    };
    std::thread::scope(|scope| scope.spawn(as_user).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// A user of whom the system has no record has no groups.
fn groups_of(user: Uid) -> Vec<Gid> {
    let listed = Command::new("id").args(["-G", &user.as_raw().to_string()]).output();
    let numbers = listed.map(|listed| String::from_utf8_lossy(&listed.stdout).into_owned()).unwrap_or_default();
    numbers.split_whitespace().filter_map(|number| number.parse().ok()).map(Gid::from_raw).collect()
}
