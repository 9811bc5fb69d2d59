//! The checks of this host.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::Access;

use super::Finding;
use crate::config::{BackendChoice, Config, Home};
use crate::io::sys::sysctl;
use crate::io::{optional_opcodes, probe_ring};
use crate::store::{Tree, Walk};
use crate::telemetry::human_bytes;
use crate::wire::{Kind, RelPath};

/// Enough to register the whole arena of buffers in one ring.
const WANTED_MEMLOCK_BYTES: u64 = 64 << 20;
/// Enough for a full window of operations.
const WANTED_OPEN_FILES: u64 = 25_000;

fn io_uring(config: &Config) -> Finding {
    match probe_ring().and_then(|()| optional_opcodes()) {
        Ok(opcodes) => {
            let missing: Vec<_> = opcodes.iter().filter(|(_, is_there)| !is_there).map(|(name, _)| *name).collect();
            let found = match &missing[..] {
                [] => "available, with the opcodes READ, WRITE, SEND, RECV, READ_FIXED and SEND_ZC".into(),
                _ => format!("available, but without the opcode {}", missing.join(" or ")),
            };
            Finding::ok("io_uring", found)
                .warn_if(!missing.is_empty() && !config.encryption, "zero-copy sends need Linux 6.2")
        }
        Err(error) => {
            let cure = match sysctl("kernel/io_uring_disabled", 0) {
                Some(1..) => "sysctl kernel.io_uring_disabled=0",
                _ => "use Linux 5.7 or later, and let the container's seccomp profile allow io_uring",
            };
            Finding::ok("io_uring", format!("not available ({error})"))
                .warn_if(
                    config.io_backend == BackendChoice::Auto,
                    format!("none is needed, as epoll takes over; to have it, {cure}"),
                )
                .fail_if(config.io_backend == BackendChoice::IoUring, format!("set IO_BACKEND=auto, or {cure}"))
        }
    }
}

/// The soft and the hard value of a process's limit.
fn limit(process: &str, name: &str) -> Option<(u64, u64)> {
    let limits = fs::read_to_string(format!("/proc/{process}/limits")).ok()?;
    let mut values = limits
        .lines()
        .find_map(|line| line.strip_prefix(name))?
        .split_whitespace()
        .map(|value| value.parse().unwrap_or(u64::MAX));
    values.next().zip(values.next())
}

/// The limits are the daemon's if it runs, and else this shell's.
pub(super) fn kernel(config: &Config, daemon: Option<&str>) -> Vec<Finding> {
    let (process, whose) = daemon.map_or(("self", "this shell"), |pid| (pid, "ptsd"));
    let is_root = fs::metadata(format!("/proc/{process}")).is_ok_and(|found| found.uid() == 0);
    let memlock = limit(process, "Max locked memory").map(|(bytes, _)| {
        match bytes {
  _ if is_root || bytes == u64::MAX => Finding::ok("memlock", format!("no limit for {whose}")),
  _ => Finding::ok("memlock", format!("{} KiB for {whose}", bytes >> 10)).warn_if(
   bytes < WANTED_MEMLOCK_BYTES,
   "pts then registers fewer buffers; set LimitMEMLOCK=256M in the unit, or memlock in /etc/security/limits.conf"),
 }
    });
    let files = limit(process, "Max open files").map(|(_, files)| {
        Finding::ok("open files", format!("up to {files} for {whose}")).warn_if(
            files < WANTED_OPEN_FILES,
            "small files then go slower; set LimitNOFILE=65536 in the unit, or nofile in /etc/security/limits.conf",
        )
    });
    [Some(io_uring(config)), memlock, files].into_iter().flatten().collect()
}

fn key(home: &Home) -> Finding {
    let (path, owner) = (home.key_path(), fs::metadata(home.path()).map_or(0, |found| found.uid()));
    match home.keys().and_then(|keys| Ok((keys.len(), fs::metadata(&path)?))) {
        Err(error) => Finding::failure("key", error),
        Ok((count, found)) => Finding::ok(
            "key",
            format!("set.key has {count} key(s), mode {:04o}, owner {}", found.mode() & 0o7777, found.uid()),
        )
        .warn_if(found.mode() & 0o077 != 0, format!("its group can get in; chmod 600 {}", path.display()))
        .fail_if(
            found.uid() != owner && owner != 0,
            format!("the home's owner cannot read it; chown {owner} {}", path.display()),
        ),
    }
}

pub(super) fn is_short_of_space(free_bytes: u64) -> bool {
    free_bytes < 1_000_000_000
}

pub(super) fn is_full(free_bytes: u64) -> bool {
    free_bytes < 1 << 20
}

fn space(check: &str, tree: &Tree) -> Finding {
    let place = tree.location().display();
    match tree.space() {
        Err(error) => Finding::failure(check, format!("cannot look at {place}: {error}")),
        Ok((free, size)) => {
            Finding::ok(check, format!("{} free of {} in {place}", human_bytes(free), human_bytes(size)))
                .warn_if(
                    is_short_of_space(free) || free < size / 20,
                    "free some space; on a master, `pts prune` deletes what is replicated",
                )
                .fail_if(is_full(free), "free some space; nothing more can be written there")
        }
    }
}

fn inotify(tree: &Tree, is_master: bool) -> Finding {
    let setting = |name: &str| sysctl(&format!("fs/inotify/{name}"), 0).unwrap_or(0);
    let (watches, events) = (setting("max_user_watches"), setting("max_queued_events"));
    let dirs = Walk::everything(tree, RelPath::ROOT).flatten().filter(|found| found.kind == Kind::Dir);
    let dirs = 1 + dirs.take(watches as usize).count() as u64;
    Finding::ok("inotify", format!("{dirs} director(ies) to watch, of {watches} allowed; a queue of {events} events"))
        .warn_if(
            is_master && events < 16_384,
            "a burst of changes forces a scan; sysctl fs.inotify.max_queued_events=65536",
        )
        .warn_if(
            is_master && dirs > watches / 2,
            format!("what is not watched is found only by scans; sysctl fs.inotify.max_user_watches={}", 4 * dirs),
        )
        .warn_if(
            is_master && tree.is_remote(),
            "DATA_DIR is on a network file system, where other hosts' changes are found only by scans",
        )
}

/// The kernel may give an outgoing connection a port that ptsd is about to need.
fn port(config: &Config) -> Finding {
    let range = |index| sysctl("net/ipv4/ip_local_port_range", index).unwrap_or(0);
    let reserved = fs::read_to_string("/proc/sys/net/ipv4/ip_local_reserved_ports").unwrap_or_default();
    let port = u64::from(config.port);
    let covers = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        first.parse().is_ok_and(|first: u64| first <= port) && last.parse().is_ok_and(|last: u64| port <= last)
    };
    let is_exposed = (range(0)..=range(1)).contains(&port) && !reserved.trim().split(',').any(covers);
    let found =
        if is_exposed { "may be taken by any outgoing connection" } else { "is safe from outgoing connections" };
    Finding::ok("port", format!("{port} {found}")).warn_if(
        is_exposed,
        format!(
            "add {port}-{} to the sysctl net.ipv4.ip_local_reserved_ports, as the script tune-host does",
            (port + 64).min(65_535)
        ),
    )
}

pub(super) fn home(home: &Home, config: &Config, daemon: Option<&str>) -> Vec<Finding> {
    let running = daemon.map_or("not running".into(), |pid| format!("running, pid {pid}"));
    let cure = "start it with `ptsd &` or `service ptsd start`";
    // Before its first run, the doctor is checking a set-up, and no file is expected to arrive.
    let has_replicated = ["index.redb", "ledger.redb"].iter().any(|name| home.state(name).exists());
    let mut findings = vec![
        Finding::ok("ptsd", running).warn_if(daemon.is_none(), cure).fail_if(daemon.is_none() && has_replicated, cure),
        key(home),
        port(config),
    ];
    for (param, place) in [("PORT", Some((config.listen, config.port))), ("METRICS_LISTEN", config.metrics_listen)] {
        if daemon.is_none()
            && let Some((address, port)) = place
            && let Err(error) = crate::link::listen(address, port)
        {
            findings.push(Finding::failure(
                param,
                format!("ptsd could not listen on port {port}: {error}; change {param}, or free that port"),
            ));
        }
    }
    let (data_dir, is_master) = (home.data_dir(config), !config.subordinates.is_empty());
    match crate::daemon::open_data_dir(home, &data_dir) {
        Err(error) => findings.push(Finding::failure("DATA_DIR", error)),
        Ok(tree) => {
            findings.push(match rustix::fs::access(&data_dir, Access::WRITE_OK) {
                Err(error) if !is_master => {
                    let cure = "mount it for writing, and give it to the user that runs ptsd";
                    Finding::failure(
                        "DATA_DIR",
                        format!("this user cannot write in {}: {error}; {cure}", data_dir.display()),
                    )
                }
                _ => space("DATA_DIR", &tree),
            });
            findings.push(inotify(&tree, is_master));
        }
    }
    findings
        .extend(Tree::open(&home.state("")).or_else(|_| Tree::open(home.path())).ok().map(|tree| space("home", &tree)));
    findings
}
