//! Checks the home, its key, its ports and `DATA_DIR`.
//! Reads the disk and `/proc`, and listens on the ports for a moment.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::Access;

use super::result::CheckResult;
use super::space::check_space;
use crate::config::{Config, Home, ListenAddress};
use crate::daemon::open_data_dir;
use crate::io::sys::sysctl;
use crate::store::{Tree, Walk};
use crate::wire::hello::MAX_STREAMS;
use crate::wire::{Kind, RelPath};

/// The kernel's own default.
const WANTED_QUEUED_EVENTS: u64 = 16_384;

pub(super) fn check(home: &Home, config: &Config, daemon_pid: Option<&str>) -> Vec<CheckResult> {
    let mut results = vec![check_running(home, daemon_pid), check_key(home), check_port_is_reserved(config.port)];
    if daemon_pid.is_none() {
        results.extend(failure_to_listen("PORT", config.listen_address()));
        if let Some(address) = config.metrics_listen {
            results.extend(failure_to_listen("METRICS_LISTEN", address));
        }
    }
    match open_data_dir(home, config) {
        Ok(tree) => results.extend([check_data_dir(home, config, &tree), check_inotify(config, &tree)]),
        Err(error) => results.push(CheckResult::failure("DATA_DIR", error)),
    }
    if let Ok(tree) = Tree::open(&home.state("")).or_else(|_| Tree::open(home.path())) {
        results.push(check_space("home", &tree));
    }
    results
}

fn check_running(home: &Home, daemon_pid: Option<&str>) -> CheckResult {
    if let Some(pid) = daemon_pid {
        return CheckResult::ok("ptsd", format!("running, pid {pid}"));
    }
    // Before the daemon's first start, the doctor is checking a set-up, and no file is expected to arrive.
    let has_replicated = ["index.redb", "ledger.redb"].iter().any(|name| home.state(name).exists());
    let cure = "start it with `ptsd &` or `service ptsd start`";
    CheckResult::ok("ptsd", "not running").warn(cure).fail_if(has_replicated, cure)
}

fn check_key(home: &Home) -> CheckResult {
    let key_count = match home.keys() {
        Ok(keys) => keys.set.len(),
        Err(error) => return CheckResult::failure("key", error),
    };
    let path = home.key_path();
    let file = match fs::metadata(&path) {
        Ok(file) => file,
        Err(error) => return CheckResult::failure("key", error),
    };
    let mode = file.mode() & 0o7777;
    let home_owner = fs::metadata(home.path()).map_or(0, |found| found.uid());
    let is_unreadable = file.uid() != home_owner && home_owner != 0;
    CheckResult::ok("key", format!("set.key has {key_count} key(s), mode {mode:04o}, owner {}", file.uid()))
        .warn_if(mode & 0o077 != 0, format!("its group can get in; chmod 600 {}", path.display()))
        .fail_if(is_unreadable, format!("the home's owner cannot read it; chown {home_owner} {}", path.display()))
}

/// The kernel may give an outgoing connection a port that ptsd is about to need.
fn check_port_is_reserved(port: u16) -> CheckResult {
    if !is_ephemeral(port) || is_reserved(port) {
        return CheckResult::ok("port", format!("{port} is safe from outgoing connections"));
    }
    let last_port = port.saturating_add(MAX_STREAMS.into());
    let cure =
        format!("add {port}-{last_port} to the sysctl net.ipv4.ip_local_reserved_ports, as the script tune-host does");
    CheckResult::ok("port", format!("{port} may be taken by any outgoing connection")).warn(cure)
}

fn is_ephemeral(port: u16) -> bool {
    let bound = |index| sysctl("net/ipv4/ip_local_port_range", index).unwrap_or(0);
    (bound(0)..=bound(1)).contains(&port.into())
}

fn is_reserved(port: u16) -> bool {
    let reserved = fs::read_to_string("/proc/sys/net/ipv4/ip_local_reserved_ports").unwrap_or_default();
    reserved.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().is_ok_and(|first: u16| first <= port) && last.parse().is_ok_and(|last: u16| port <= last)
    })
}

fn failure_to_listen(param: &str, ListenAddress { ip, port }: ListenAddress) -> Option<CheckResult> {
    let error = crate::link::listen(ip, port).err()?;
    let cause = format!("ptsd could not listen on port {port}: {error}; change {param}, or free that port");
    Some(CheckResult::failure(param, cause))
}

fn check_data_dir(home: &Home, config: &Config, tree: &Tree) -> CheckResult {
    let data_dir = home.data_dir(config);
    if !config.is_master()
        && let Err(error) = rustix::fs::access(&data_dir, Access::WRITE_OK)
    {
        let cure = "mount it for writing, and give it to the user that runs ptsd";
        let cause = format!("this user cannot write in {}: {error}; {cure}", data_dir.display());
        return CheckResult::failure("DATA_DIR", cause);
    }
    check_space("DATA_DIR", tree)
}

fn check_inotify(config: &Config, tree: &Tree) -> CheckResult {
    let most_watches = sysctl("fs/inotify/max_user_watches", 0).unwrap_or(0);
    let most_events = sysctl("fs/inotify/max_queued_events", 0).unwrap_or(0);
    let subdirs = Walk::everything(tree, RelPath::ROOT).flatten().filter(|found| found.kind == Kind::Dir);
    let dirs = 1 + subdirs.take(most_watches as usize).count() as u64;
    let found = format!("{dirs} director(ies) to watch, of {most_watches} allowed; a queue of {most_events} events");
    let result = CheckResult::ok("inotify", found);
    if !config.is_master() {
        result
    } else if tree.is_remote() {
        result.warn("DATA_DIR is on a network file system, where other hosts' changes are found only by scans")
    } else if dirs > most_watches / 2 {
        result.warn(format!(
            "what is not watched is found only by scans; sysctl fs.inotify.max_user_watches={}",
            4 * dirs
        ))
    } else if most_events < WANTED_QUEUED_EVENTS {
        result.warn("a burst of changes forces a scan; sysctl fs.inotify.max_queued_events=65536")
    } else {
        result
    }
}
