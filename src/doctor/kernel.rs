//! Checks io_uring and the limits of the process. Sets up a ring, and reads `/proc`.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use super::result::CheckResult;
use crate::config::{BackendChoice, Config};
use crate::io::sys::sysctl;
use crate::io::{optional_opcodes, probe_ring};

/// With this much, one ring can register the whole arena of buffers.
const WANTED_MEMLOCK_BYTES: u64 = 64 << 20;
/// With this many, a full window of operations can be open.
const WANTED_OPEN_FILES: u64 = 25_000;

/// The limits that are checked are the daemon's if it runs, and else this shell's.
pub(super) fn check(config: &Config, daemon_pid: Option<&str>) -> Vec<CheckResult> {
    let process = match daemon_pid {
        Some(pid) => LimitedProcess { proc_dir: format!("/proc/{pid}"), name: "ptsd" },
        None => LimitedProcess { proc_dir: "/proc/self".into(), name: "this shell" },
    };
    let mut results = vec![check_io_uring(config)];
    results.extend(process.check_memlock());
    results.extend(process.check_open_files());
    results
}

fn check_io_uring(config: &Config) -> CheckResult {
    let opcodes = match probe_ring().and_then(|()| optional_opcodes()) {
        Ok(opcodes) => opcodes,
        Err(error) => return without_io_uring(config, &error),
    };
    let missing: Vec<_> = opcodes.iter().filter(|(_, is_there)| !is_there).map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return CheckResult::ok(
            "io_uring",
            "available, with the opcodes READ, WRITE, SEND, RECV, READ_FIXED and SEND_ZC",
        );
    }
    CheckResult::ok("io_uring", format!("available, but without the opcode {}", missing.join(" or ")))
        .warn_if(!config.encryption, "zero-copy sends need Linux 6.2")
}

fn without_io_uring(config: &Config, error: &io::Error) -> CheckResult {
    let cure = match sysctl("kernel/io_uring_disabled", 0) {
        Some(1..) => "sysctl kernel.io_uring_disabled=0",
        _ => "use Linux 5.7 or later, and let the container's seccomp profile allow io_uring",
    };
    let backend = config.io_backend;
    CheckResult::ok("io_uring", format!("not available ({error})"))
        .warn_if(backend == BackendChoice::Auto, format!("none is needed, as epoll takes over; to have it, {cure}"))
        .fail_if(backend == BackendChoice::IoUring, format!("set IO_BACKEND=auto, or {cure}"))
}

/// The process whose limits are checked.
struct LimitedProcess {
    proc_dir: String,
    name: &'static str,
}

/// `u64::MAX` stands for no limit.
struct ResourceLimit {
    soft: u64,
    hard: u64,
}

impl LimitedProcess {
    fn limit(&self, name: &str) -> Option<ResourceLimit> {
        let limits = fs::read_to_string(format!("{}/limits", self.proc_dir)).ok()?;
        let row = limits.lines().find_map(|line| line.strip_prefix(name))?;
        let mut values = row.split_whitespace().map(|value| value.parse().unwrap_or(u64::MAX));
        Some(ResourceLimit { soft: values.next()?, hard: values.next()? })
    }

    fn check_memlock(&self) -> Option<CheckResult> {
        let bytes = self.limit("Max locked memory")?.soft;
        let is_root = fs::metadata(&self.proc_dir).is_ok_and(|found| found.uid() == 0);
        if is_root || bytes == u64::MAX {
            return Some(CheckResult::ok("memlock", format!("no limit for {}", self.name)));
        }
        let found = format!("{} KiB for {}", bytes >> 10, self.name);
        let cure = "pts then registers fewer buffers; set LimitMEMLOCK=256M in the unit, or memlock in /etc/security/limits.conf";
        Some(CheckResult::ok("memlock", found).warn_if(bytes < WANTED_MEMLOCK_BYTES, cure))
    }

    /// The hard limit counts, because the daemon raises its soft limit to that.
    fn check_open_files(&self) -> Option<CheckResult> {
        let files = self.limit("Max open files")?.hard;
        let found = format!("up to {files} for {}", self.name);
        let cure =
            "small files then go slower; set LimitNOFILE=65536 in the unit, or nofile in /etc/security/limits.conf";
        Some(CheckResult::ok("open files", found).warn_if(files < WANTED_OPEN_FILES, cure))
    }
}
