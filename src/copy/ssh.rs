//! Starts the far end of a copy through ssh, and finds the best way to reach it.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::select_ok;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

use super::client::Peer;
use super::far_end::{FAREWELL, FarEndPort, Invitation, MARKER, MOST_LINE_BYTES};
use crate::config::{Address, SetKey};
use crate::link::{self, Dialer, Keys, Tunnel};
use crate::wire::hello::{Node, Probe};
use crate::wire::printable;

/// A firewall that drops packets gives no other sign than this much silence. A slow login earns more.
const LEAST_DIRECT_PATIENCE: Duration = Duration::from_secs(2);
const MOST_DIRECT_PATIENCE: Duration = Duration::from_secs(5);

/// How long a program has to say whether it is OpenSSH.
const VERSION_PATIENCE: Duration = Duration::from_secs(5);

/// What scp turns off, whatever `~/.ssh/config` says, because those settings are meant for logins.
const OPENSSH_OPTIONS: [&str; 7] = [
    // The other host gets no way back to this one's display, keys or ports.
    "-x",
    "-oForwardAgent=no",
    "-oClearAllForwardings=yes",
    // A later login that shared this connection would find those turned off.
    "-oControlMaster=no",
    // A terminal would echo the key and mangle the data. This is `RequestTTY=no`, and also overrules `-t`.
    "-T",
    // One command would write into the data, and the other would take the far end's place.
    "-oPermitLocalCommand=no",
    "-oRemoteCommand=none",
];

pub struct Ssh {
    /// The program and its options.
    pub command: Vec<String>,
    pub remote_pts: String,
    /// Where the far end listens, or 0 for any free port.
    pub direct_port: u16,
}

/// A running far end. Dropping it kills ssh.
pub struct SshFarEnd {
    pub peer: Peer,
    /// Why the data goes through ssh, if it does.
    pub detour: Option<String>,
    child: Child,
    tunnel: JoinHandle<std::io::Error>,
}

impl Ssh {
    fn program(&self) -> &str {
        self.command.first().map_or("ssh", String::as_str)
    }

    fn as_given(&self) -> Command {
        let mut command = Command::new(self.program());
        command.args(self.command.iter().skip(1)).kill_on_drop(true);
        command
    }

    /// A program of another name may still be OpenSSH, as behind `sshpass` or a script.
    async fn is_openssh(&self) -> bool {
        if Path::new(self.program()).file_name().is_some_and(|name| name == "ssh") {
            return true;
        }
        let asking = self.as_given().arg("-V").stdin(Stdio::null()).output();
        let Ok(Ok(answer)) = tokio::time::timeout(VERSION_PATIENCE, asking).await else { return false };
        String::from_utf8_lossy(&answer.stderr).contains("OpenSSH_")
    }

    fn command(&self, is_openssh: bool) -> Command {
        let mut command = self.as_given();
        if is_openssh {
            command.args(OPENSSH_OPTIONS);
        }
        command
    }

    /// The host that ssh's configuration makes of an alias.
    async fn real_host(&self, destination: &str, is_openssh: bool) -> String {
        let typed = destination.rsplit('@').next().unwrap_or_default();
        if !is_openssh {
            return typed.into();
        }
        let shown = self.command(is_openssh).args(["-G", destination]).stdin(Stdio::null()).output().await;
        let settings = String::from_utf8_lossy(shown.as_ref().map_or(&[], |shown| &shown.stdout));
        settings.lines().find_map(|line| line.strip_prefix("hostname ")).unwrap_or(typed).into()
    }

    async fn explain_early_end(&self, mut child: Child, destination: &str) -> anyhow::Error {
        let Self { remote_pts, .. } = self;
        match tokio::time::timeout(FAREWELL, child.wait()).await.ok().and_then(|status| status.ok()?.code()) {
            Some(126 | 127) => {
                anyhow!("{destination} cannot run {remote_pts}; install pts there, or name it with --remote-pts PATH")
            }
            Some(255) => anyhow!(
                "ssh could not log in to {destination}; make `{} {destination}` work first",
                self.command.join(" ")
            ),
            _ => anyhow!(
                "{remote_pts} on {destination} ended before it answered; see its message above, and check that it is this release of pts"
            ),
        }
    }

    /// The remote shell sees at most one word of the user's, and starts in the home.
    fn remote_command(&self) -> Result<String> {
        Ok(match self.remote_pts.strip_prefix("~/") {
            // Only a login shell has cargo's directory on its PATH.
            _ if self.remote_pts == "pts" => "sh -c 'PATH=$PATH:$HOME/.cargo/bin; exec pts far-end'".into(),
            Some(rest) => format!("{} far-end", shlex::try_quote(&format!("./{rest}"))?),
            None => format!("{} far-end", shlex::try_quote(&self.remote_pts)?),
        })
    }

    pub async fn start(&self, destination: &str, params: &str) -> Result<SshFarEnd> {
        let remote_command = self.remote_command()?;
        let is_openssh = self.is_openssh().await;
        let key = SetKey::generate()?;
        let began = Instant::now();
        let spawned = self
            .command(is_openssh)
            .args([destination, &remote_command])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut child = spawned
            .map_err(|error| anyhow!("cannot run {}: {error}; install it, or name another with -e", self.program()))?;
        let (mut output, input) = child.stdin.take().zip(child.stdout.take()).context("ssh has no pipes")?;
        let mut input = BufReader::with_capacity(1 << 18, input);

        let invitation = Invitation { key: key.0, params: params.into(), port: self.direct_port };
        let greeting = async {
            output.write_all(format!("{}\n", serde_json::to_string(&invitation).ok()?).as_bytes()).await.ok()?;
            let mut lines = (&mut input).take(MOST_LINE_BYTES).split(b'\n');
            loop {
                if let Some(welcome) = lines.next_segment().await.ok()??.strip_prefix(MARKER.as_bytes()) {
                    return serde_json::from_slice::<FarEndPort>(welcome).ok();
                }
            }
        };
        let (Some(welcome), host) = tokio::join!(greeting, self.real_host(destination, is_openssh)) else {
            drop(output);
            bail!(self.explain_early_end(child, destination).await);
        };

        let (tunnel, calls) = Tunnel::new();
        let keys = Arc::new(Keys::new(&[key])?);
        let carrying = tokio::task::spawn_local(link::carry(input, output, calls, drop));
        let patience = began.elapsed().clamp(LEAST_DIRECT_PATIENCE, MOST_DIRECT_PATIENCE);
        let (dialer, detour) = match dial_directly(&host, welcome, &keys, patience).await {
            Ok(dialer) => (dialer, None),
            Err(why) => (Dialer { tunnel: Some(tunnel), ..Dialer::new(Address { host, port: 22 }, keys) }, Some(why)),
        };
        Ok(SshFarEnd {
            peer: Peer { dialer, name: destination.into(), is_guest: true },
            detour,
            child,
            tunnel: carrying,
        })
    }
}

/// Tries the host's name and the address that it knows itself by. Behind NAT only one of them works.
async fn dial_directly(
    host: &str,
    FarEndPort { address, port }: FarEndPort,
    keys: &Arc<Keys>,
    patience: Duration,
) -> Result<Dialer, String> {
    let port = port.map_err(printable)?;
    let own = address.map(|address| address.to_string()).filter(|own| own != host);
    let attempts = own.into_iter().chain([host.into()]).map(|host| {
        let dialer = Dialer::new(Address { host, port }, keys.clone());
        let hello = Probe { caller: Node::default(), ports: 0 };
        Box::pin(async move {
            match dialer.call(port, &hello, patience).await {
                // A far end of another release was reached all the same, and the copy will say so.
                Err(error) if error.kind() != std::io::ErrorKind::Unsupported => Err(error),
                _ => Ok(dialer),
            }
        })
    });
    select_ok(attempts)
        .await
        .map(|(dialer, _)| dialer)
        .map_err(|error| format!("its port {port} cannot be reached ({})", error.kind()))
}

impl SshFarEnd {
    /// Returns once the far end has tidied up and gone, with the cause if the tunnel had failed.
    pub async fn close(mut self) -> Option<std::io::Error> {
        self.tunnel.abort();
        let failure = self.tunnel.await.ok().filter(|error| error.kind() != std::io::ErrorKind::UnexpectedEof);
        let _ = tokio::time::timeout(FAREWELL, self.child.wait()).await;
        failure
    }
}
