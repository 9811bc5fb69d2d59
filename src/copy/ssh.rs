//! Starts the far end of a copy through ssh, and works out how to reach it directly.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::{SetOnce, oneshot};
use tokio::task::{JoinHandle, spawn_local};

use super::client::{DirectRoute, Peer};
use super::far_end::{FAREWELL, FarEndPort, Invitation, MARKER, MOST_LINE_BYTES};
use crate::config::{Address, SetKey};
use crate::link::{self, Dialer, Keys, Route, Tunnel, TunnelCalls};
use crate::wire::hello::Versions;
use crate::wire::printable;

const OTHER_RELEASE: &str = "no common protocol: the other host runs an older pts; install this release there";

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

#[derive(Default)]
pub struct Ssh {
    /// The program and its options.
    pub command: Vec<String>,
    pub remote_pts: String,
    /// Where the far end listens, or 0 for any free port.
    pub direct_port: u16,
}

/// A far end that is running, or that ssh is still logging in to start. Dropping it kills ssh.
pub struct SshFarEnd<'a> {
    pub peer: Peer,
    ssh: &'a Ssh,
    child: Child,
    tunnel: JoinHandle<io::Error>,
    /// Whether the far end's first line has come.
    has_answered: Rc<Cell<bool>>,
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

    /// Starts ssh and does not wait for it, so that the copy's first messages travel with the command.
    pub async fn start(&self, destination: &str, params: &str) -> Result<SshFarEnd<'_>> {
        let remote_command = self.remote_command()?;
        let is_openssh = self.is_openssh().await;
        let key = SetKey::generate()?;
        let invitation = Invitation { key: key.0, params: params.into(), port: self.direct_port };
        let invitation = format!("{}\n", serde_json::to_string(&invitation)?);
        let spawned = self
            .command(is_openssh)
            .args([destination, &remote_command])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut child = spawned
            .map_err(|error| anyhow!("cannot run {}: {error}; install it, or name another with -e", self.program()))?;
        let (output, input) = child.stdin.take().zip(child.stdout.take()).context("ssh has no pipes")?;

        let keys = Arc::new(Keys::new(&[key])?);
        let login = Login {
            destination: destination.into(),
            show_settings: is_openssh.then(|| self.command(is_openssh)),
            keys: keys.clone(),
            has_answered: Rc::default(),
            direct: Rc::default(),
        };
        let (tunnel, calls) = Tunnel::new();
        let address = Address { host: typed_host(destination).into(), port: 22 };
        let dialer = Dialer { route: Route::Tunnel(tunnel), ..Dialer::new(address, keys) };
        Ok(SshFarEnd {
            peer: Peer { dialer, name: destination.into(), direct: Some(login.direct.clone()), originals: None },
            ssh: self,
            child,
            has_answered: login.has_answered.clone(),
            tunnel: spawn_local(login.carry(invitation, input, output, calls)),
        })
    }
}

fn typed_host(destination: &str) -> &str {
    destination.rsplit('@').next().unwrap_or_default()
}

/// Waits for the far end's first line, and works out the direct route from it.
struct Login {
    destination: String,
    /// OpenSSH, which can print what its configuration makes of an alias.
    show_settings: Option<Command>,
    keys: Arc<Keys>,
    has_answered: Rc<Cell<bool>>,
    direct: Rc<SetOnce<DirectRoute>>,
}

impl Login {
    /// Runs the tunnel, and returns why it ended.
    async fn carry(
        self,
        invitation: String,
        input: ChildStdout,
        mut output: ChildStdin,
        calls: TunnelCalls,
    ) -> io::Error {
        if let Err(error) = output.write_all(invitation.as_bytes()).await {
            return error;
        }
        let Self { destination, show_settings, keys, has_answered, direct } = self;
        let began = Instant::now();
        let (tell_welcome, welcome) = oneshot::channel();
        let started_input = async {
            let mut input = BufReader::with_capacity(1 << 18, input);
            let welcome = read_welcome(&mut input).await.ok_or(io::ErrorKind::UnexpectedEof)?;
            has_answered.set(true);
            let theirs = welcome.versions.as_ref().ok_or_else(|| io::Error::other(OTHER_RELEASE))?;
            Versions::ours().check(theirs).map_err(io::Error::other)?;
            let _ = tell_welcome.send(welcome);
            Ok(input)
        };
        // An `ssh -G` that is slow holds up only the direct streams.
        let routing = async {
            let host = real_host(&destination, show_settings).await;
            if let Ok(welcome) = welcome.await {
                let patience = began.elapsed().clamp(LEAST_DIRECT_PATIENCE, MOST_DIRECT_PATIENCE);
                let _ = direct.set(DirectRoute { dialer: direct_dialer(host, welcome, keys), patience });
            }
            std::future::pending().await
        };
        tokio::select! {
            error = link::carry(started_input, output, calls, drop) => error,
            never = routing => never,
        }
    }
}

async fn read_welcome(input: &mut BufReader<ChildStdout>) -> Option<FarEndPort> {
    let mut lines = input.take(MOST_LINE_BYTES).split(b'\n');
    loop {
        if let Some(welcome) = lines.next_segment().await.ok()??.strip_prefix(MARKER.as_bytes()) {
            return serde_json::from_slice(welcome).ok();
        }
    }
}

/// The host that ssh's configuration makes of an alias.
async fn real_host(destination: &str, show_settings: Option<Command>) -> String {
    let typed = typed_host(destination);
    let Some(mut command) = show_settings else { return typed.into() };
    let shown = command.args(["-G", destination]).stdin(Stdio::null()).output().await;
    let settings = String::from_utf8_lossy(shown.as_ref().map_or(&[], |shown| &shown.stdout));
    settings.lines().find_map(|line| line.strip_prefix("hostname ")).unwrap_or(typed).into()
}

/// Tries the host's name and the address that it knows itself by. Behind NAT only one of them works.
fn direct_dialer(host: String, welcome: FarEndPort, keys: Arc<Keys>) -> Result<Dialer, String> {
    let port = welcome.port.map_err(printable)?;
    let own = welcome.address.map(|address| address.to_string()).filter(|own| *own != host);
    let route = own.map_or(Route::Direct, |other_host| Route::Either { other_host, proven_host: Arc::default() });
    Ok(Dialer { route, ..Dialer::new(Address { host, port }, keys) })
}

impl SshFarEnd<'_> {
    /// Ends the far end, and adds to the copy's `outcome` what went wrong with ssh.
    pub async fn close(self, outcome: Result<()>) -> Result<()> {
        let Self { peer, ssh, mut child, tunnel, has_answered } = self;
        tunnel.abort();
        let failure = tunnel.await.ok();
        let Err(error) = outcome else {
            // The far end has tidied up, and exits now that its input is closed. ssh needs a round trip to learn
            // that. It is neither awaited nor killed, because it has yet to restore the flags of our stderr.
            std::mem::forget(child);
            return Ok(());
        };
        if !has_answered.get() {
            return Err(if failure.is_some() { ssh.explain_early_end(child, &peer.name).await } else { error });
        }
        // The far end of a broken copy tidies up before it exits.
        let _ = tokio::time::timeout(FAREWELL, child.wait()).await;
        match failure.filter(|cause| !matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe))
        {
            Some(cause) => Err(error.context(cause)),
            None => Err(error),
        }
    }
}
