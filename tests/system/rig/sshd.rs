//! Runs an sshd of the test's own, with a client configuration that calls it `far`.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::{eventually, host};

pub struct Sshd {
    process: Child,
    log: PathBuf,
    pub client_config: PathBuf,
}

impl Sshd {
    pub fn start(scratch: &Path, address: Ipv4Addr, launcher: &[String]) -> Self {
        let dir = scratch.display();
        host::sh(&format!(
            "cd '{dir}'; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done; mkdir -p /run/sshd || true"
        ));
        // The greeting stands for a login script that prints.
        let server = format!(
            "ListenAddress {address}:22022\nHostKey {dir}/host\nAuthorizedKeysFile {dir}/user.pub\nStrictModes no\nPidFile none\n\
    LogLevel DEBUG1\n\
    SetEnv HOME={dir}\nForceCommand printf 'Welcome!'; cd; echo \"$SSH_ORIGINAL_COMMAND\" >>commands; eval \"$SSH_ORIGINAL_COMMAND\"\n"
        );
        let client = format!(
            "Host far\nHostName {address}\nPort 22022\nIdentityFile {dir}/user\nIdentityAgent none\nUserKnownHostsFile {dir}/known\n\
    StrictHostKeyChecking no\nLogLevel ERROR\nBatchMode yes\nRequestTTY force\n"
        );
        let server_config = scratch.join("sshd_config");
        let client_config = scratch.join("ssh config");
        let log = scratch.join("sshd.log");
        fs::write(&server_config, server).and_then(|()| fs::write(&client_config, client)).unwrap();
        let mut command = Command::new("env");
        command.args(launcher).args(["/usr/sbin/sshd", "-D", "-f"]).arg(server_config).arg("-E").arg(&log);
        let sshd = Self { process: command.spawn().unwrap(), log, client_config };
        eventually("sshd listens", || sshd.log().contains("listening"));
        sshd
    }

    /// The server's log, which names every request that a client has made.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// An ssh-agent that holds no keys.
pub struct Agent {
    process: Child,
}

impl Agent {
    pub fn start(socket: &Path) -> Self {
        let process = Command::new("ssh-agent").arg("-Da").arg(socket).stdout(Stdio::null()).spawn().unwrap();
        let agent = Self { process };
        eventually("ssh-agent listens", || UnixStream::connect(socket).is_ok());
        agent
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
