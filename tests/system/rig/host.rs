//! Sets up loop disks, network namespaces, seccomp filters, strace and terminals on the host. Most of them need root.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::process::{Pid, Signal, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use tempfile::TempDir;

use super::eventually;

#[track_caller]
pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Runs `work`, and any process that it starts, with `io_uring_setup` denied.
pub fn without_io_uring(work: impl FnOnce() + Send) {
    with_calls_failing([(libc::SYS_io_uring_setup, vec![])].into(), libc::EPERM, work);
}

/// Runs `work`, and any process that it starts, without the system calls that came after RHEL 8's Linux 4.18.
pub fn with_the_calls_of_linux_4_18(work: impl FnOnce() + Send) {
    // Since then every architecture has numbered new calls alike, from `pidfd_send_signal` on.
    let later_calls = (libc::SYS_pidfd_send_signal..512).map(|call| (call, vec![]));
    with_calls_failing(later_calls.collect(), libc::ENOSYS, work);
}

/// Runs `work`, and any process that it starts, with system calls failing. A call that has rules fails only when one
/// of them matches.
pub fn with_calls_failing(calls: BTreeMap<libc::c_long, Vec<SeccompRule>>, errno: i32, work: impl FnOnce() + Send) {
    let failure = SeccompAction::Errno(errno as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, failure, architecture);
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| seccompiler::apply_filter(&program).map(|()| work()).unwrap());
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

/// A journalled ext4 file system on a loop device.
pub struct Disk {
    dir: TempDir,
}

impl Disk {
    pub fn new(mebibytes: usize) -> Self {
        let disk = Self { dir: tempfile::Builder::new().prefix("pts-disk-").tempdir_in("/var/tmp").unwrap() };
        std::fs::set_permissions(disk.dir.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
        disk.run(&format!("mkdir mount; truncate -s {mebibytes}M image; mkfs.ext4 -q -m 0 -b 4096 image"));
        disk.mount();
        disk.run("rmdir mount/lost+found; sync -f mount");
        disk
    }

    fn run(&self, script: &str) {
        sh(&format!("cd '{}'; {script}", self.dir.path().display()));
    }

    pub fn path(&self) -> PathBuf {
        self.dir.path().join("mount")
    }

    /// The journal is committed only when asked, so that nothing is durable by luck.
    pub fn mount(&self) {
        self.run("mount -o loop,commit=3600,noauto_da_alloc image mount");
    }

    pub fn unmount(&self) {
        // The kernel closes a dead process's rings, and their files, in the background.
        eventually("the disk is free", || Command::new("umount").arg(self.path()).output().unwrap().status.success());
    }

    /// Leaves this many MiB free, and returns the file that takes the rest.
    pub fn fill_but(&self, mebibytes: usize) -> PathBuf {
        let ballast = "mount/.nzpts-ballast";
        self.run(&format!("fallocate -l 1G {ballast} || truncate -s -{mebibytes}M {ballast}; sync -f mount"));
        self.dir.path().join(ballast)
    }

    /// Stops the file system without writing anything more. Then `unmount` and `mount` it.
    pub fn cut_power(&self) {
        self.run("xfs_io -x -c shutdown mount");
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.run("umount -l mount || true");
    }
}

/// Two network namespaces joined by a veth pair.
pub struct Network {
    pub names: [String; 2],
}

impl Network {
    pub const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let network =
            Self { names: [(); 2].map(|()| format!("pts-test-{}-{}", std::process::id(), NEXT.fetch_add(1, Relaxed))) };
        let [near, far] = &network.names;
        sh(&format!(
            "ip netns add {near}; ip netns add {far}; ip -n {near} link add wire type veth peer name wire netns {far}"
        ));
        for (name, address) in network.names.iter().zip(Self::ADDRESSES) {
            sh(&format!(
                "ip -n {name} addr add {address}/24 dev wire; ip -n {name} link set wire up; ip -n {name} link set lo up"
            ));
        }
        network
    }

    pub fn launcher(&self, side: usize) -> Vec<String> {
        vec!["nsenter".into(), format!("--net=/run/netns/{}", self.names[side])]
    }

    /// Silently drops the packets that reach the far side and match.
    pub fn drop_packets(&self, matching: &str) {
        let rules =
            format!("table inet dark {{ chain in {{ type filter hook input priority 0; {matching} drop; }}; }}");
        sh(&format!("ip netns exec {} nft '{rules}'", self.names[1]));
    }

    pub fn heal(&self) {
        sh(&format!("ip netns exec {} nft flush ruleset", self.names[1]));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in &self.names {
            sh(&format!("ip netns delete {name} || true"));
        }
    }
}

/// strace, attached to a running daemon.
pub struct Trace {
    strace: Child,
    output: PathBuf,
}

impl Trace {
    pub fn attach(pid: u32, scratch: &Path, options: &[&str]) -> Self {
        let output = scratch.join("trace");
        let notices = scratch.join("trace-notices");
        let mut command = Command::new("strace");
        command
            .args(["-f", "-y", "-p", &pid.to_string(), "-o"])
            .arg(&output)
            .args(options)
            .stderr(std::fs::File::create(&notices).unwrap());
        let trace = Self { strace: command.spawn().unwrap(), output };
        eventually("strace attached", || std::fs::read_to_string(&notices).unwrap().contains("attached"));
        trace
    }

    /// For a process that is dying. strace may wait for ever if it is asked to detach from one.
    pub fn kill(mut self) {
        let _ = self.strace.kill();
    }

    pub fn finish(self) -> String {
        let output = self.output.clone();
        drop(self);
        String::from_utf8_lossy(&std::fs::read(output).unwrap()).into()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.strace), Signal::INT);
        let _ = self.strace.wait();
    }
}

/// A `pts` command in a terminal of tmux's.
pub struct Terminal {
    tmux: String,
}

impl Terminal {
    pub fn open(node: &super::Node, command: &str) -> Self {
        let terminal = Self { tmux: format!("tmux -f /dev/null -S '{}/tmux'", node.scratch().display()) };
        let line = format!("{} --home {} {command}; echo exit $?; cat", env!("CARGO_BIN_EXE_pts"), node.home.display());
        sh(&format!("SHELL=/bin/sh {} new-session -d -x 100 -y 30 '{line}'", terminal.tmux));
        terminal
    }

    #[track_caller]
    pub fn shows(&self, words: &[&str]) {
        eventually(&format!("the screen shows {words:?}"), || {
            let screen = sh(&format!("sleep 0.1; {} capture-pane -p", self.tmux));
            words.iter().all(|word| screen.contains(word))
        });
    }

    pub fn press(&self, key: &str) {
        sh(&format!("{} send-keys {key}", self.tmux));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        sh(&format!("{} kill-server || true", self.tmux));
    }
}
