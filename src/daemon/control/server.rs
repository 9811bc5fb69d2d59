//! The daemon's end of the control socket. Makes and removes the socket's file, and serves its connections.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use futures_util::stream::poll_fn;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::answers::answer;
use super::socket::{self, MOST_REQUEST_BYTES};
use crate::daemon::listener::ACCEPT_RETRY_PAUSE;
use crate::daemon::state::Daemon;
use crate::link;

/// With this many updates unsent, a command that is slow to read holds up the work that makes them.
const MOST_QUEUED_UPDATES: usize = 256;

/// Dropping this value removes the socket's file.
pub struct ControlSocket(PathBuf);

impl ControlSocket {
    pub fn serve(daemon: Rc<Daemon>) -> Result<Self> {
        let path = socket::path(&daemon.home);
        // A daemon that was killed has left its socket behind.
        let _ = fs::remove_file(&path);
        let listener = socket::bind(&daemon.home).with_context(|| format!("cannot create {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        spawn_local(accept_commands(daemon, listener));
        Ok(Self(path))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

async fn accept_commands(daemon: Rc<Daemon>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                spawn_local(serve_command(daemon.clone(), stream));
            }
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_PAUSE).await,
        }
    }
}

async fn serve_command(daemon: Rc<Daemon>, stream: UnixStream) -> Result<()> {
    // The socket's mode keeps other users out too, but only from a moment after the socket was made.
    let uid = stream.peer_cred()?.uid();
    if uid != 0 && uid != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let link = socket::greet(stream).await?;
    let call = link.recv_message(MOST_REQUEST_BYTES).await?;
    let (updates, mut queued) = mpsc::channel(MOST_QUEUED_UPDATES);
    // The work is a task of its own, so that a command which leaves cannot cut a change off halfway.
    // Long work learns that the command has left when `queued` is dropped.
    let work = spawn_local(async move { answer(&daemon, &call, updates).await });
    let responding = link::respond(&link, async { work.await? }, poll_fn(|context| queued.poll_recv(context)));
    tokio::select! {
        responded = responding => Ok(responded?),
        _ = link.closed() => Ok(()),
    }
}
