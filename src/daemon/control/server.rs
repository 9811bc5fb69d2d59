//! The daemon's end of the control socket and of the archive socket. Makes and removes their files, and serves their callers.

use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use futures_util::stream::poll_fn;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;

use super::answers::{UpdateSender, answer};
use super::requests::ArchiveFile;
use super::socket::{self, MOST_REQUEST_BYTES};
use crate::config::Home;
use crate::daemon::commands::on_master;
use crate::daemon::listener::ACCEPT_RETRY_PAUSE;
use crate::daemon::state::Daemon;
use crate::io::blocking;
use crate::io::groups::{group_id, groups_of_peer};
use crate::link::{self, GREETING_PATIENCE, Link};
use crate::wire::hello::MAX_GREETING_BYTES;
use crate::wire::request::{Answer, Call, Update, route};

/// Further callers wait their turn.
const MOST_ARCHIVE_CALLERS: usize = 64;
/// With this many updates unsent, a command that is slow to read holds up the work that makes them.
const MOST_QUEUED_UPDATES: usize = 256;

/// Dropping this value removes the socket's file.
pub struct ControlSocket(PathBuf);

impl ControlSocket {
    pub fn serve(daemon: Rc<Daemon>) -> Result<Self> {
        Self::open(&daemon.home.clone(), socket::CONTROL, 0o600, move |stream| {
            _ = spawn_local(serve_command(daemon.clone(), stream))
        })
    }

    pub fn serve_archiving(daemon: Rc<Daemon>) -> Result<Self> {
        let places = Rc::new(Semaphore::new(MOST_ARCHIVE_CALLERS));
        Self::open(&daemon.home.clone(), socket::ARCHIVE, 0o666, move |stream| {
            spawn_local(serve_archiving(daemon.clone(), places.clone(), stream));
        })
    }

    fn open(home: &Home, name: &str, mode: u32, on_caller: impl Fn(UnixStream) + 'static) -> Result<Self> {
        let path = socket::path(home, name);
        // A daemon that was killed has left its socket behind.
        let _ = fs::remove_file(&path);
        let listener = socket::bind(home, name).with_context(|| format!("cannot create {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => on_caller(stream),
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY_PAUSE).await,
                }
            }
        });
        Ok(Self(path))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn is_own_user(stream: &UnixStream) -> Result<bool> {
    Ok([0, rustix::process::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()))
}

async fn serve_command(daemon: Rc<Daemon>, stream: UnixStream) -> Result<()> {
    // The socket's mode keeps other users out too, but only from a moment after the socket was made.
    if !is_own_user(&stream)? {
        return Ok(());
    }
    let link = socket::greet(stream).await?;
    let call = link.recv_message(MOST_REQUEST_BYTES).await?;
    respond(&link, |updates| async move { answer(&daemon, &call, updates).await }).await
}

async fn may_archive(daemon: &Daemon, stream: &UnixStream) -> Result<bool> {
    let Some(group) = daemon.config().archive_group.clone().filter(|_| !is_own_user(stream).unwrap_or(false)) else {
        return is_own_user(stream);
    };
    let mut groups = groups_of_peer(stream.as_fd())?;
    groups.push(stream.peer_cred()?.gid());
    Ok(blocking(move || group_id(&group)).await.is_some_and(|id| groups.contains(&id)))
}

async fn serve_archiving(daemon: Rc<Daemon>, places: Rc<Semaphore>, stream: UnixStream) -> Result<()> {
    // A stranger's file is never taken, because even closing one can be made to hang.
    if !may_archive(&daemon, &stream).await? {
        return Ok(());
    }
    let _place = places.acquire().await?;
    let file = tokio::time::timeout(GREETING_PATIENCE, socket::take_file(&stream)).await??;
    let link = socket::greet(stream).await?;
    let call: Call = link.recv_message(MAX_GREETING_BYTES).await?;
    let work = |updates| async move {
        route!(&call, {
            ArchiveFile { path, quorum }, responder => {
                let client = UpdateSender { responder, updates };
                on_master(&daemon, move |master| master.archive(&file, &path, &quorum, &client)).await?
            },
        })
    };
    respond(&link, work).await
}

/// Runs `work`, and passes its updates and its answer on.
async fn respond<F>(link: &Link, work: impl FnOnce(mpsc::Sender<Update>) -> F) -> Result<()>
where
    F: Future<Output = Result<Answer>> + 'static,
{
    let (updates, mut queued) = mpsc::channel(MOST_QUEUED_UPDATES);
    // The work is a task of its own, so that a command which leaves cannot cut a change off halfway.
    // Long work learns that the command has left when `queued` is dropped.
    let work = spawn_local(work(updates));
    let responding = link::respond(link, async { work.await? }, poll_fn(|context| queued.poll_recv(context)));
    tokio::select! {
        responded = responding => Ok(responded?),
        _ = link.closed() => Ok(()),
    }
}
