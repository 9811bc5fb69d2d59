//! `run/ptsd.sock`, over which the commands talk to the daemon: one JSON request, then JSON lines.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use super::{Daemon, Status, running_pid};
use crate::config::Home;
use crate::io::blocking;
use crate::replication::master::{Client, Finding, Master, PruneTerms};
use crate::replication::subordinate::Following;
use crate::telemetry::latency::Latencies;
use crate::wire::RelPath;

const NAME: &str = "ptsd.sock";
const MOST_REQUEST_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    Latencies,
    /// The directory that paths are relative to.
    DataDir,
    Wait {
        paths: Vec<RelPath>,
    },
    Verify {
        paths: Vec<RelPath>,
        repair: bool,
    },
    Prune {
        paths: Vec<RelPath>,
        terms: PruneTerms,
    },
    Follow {
        name: String,
    },
    /// Answers `Ready`, then the outcome of the next reload.
    AwaitReload,
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Status(Box<Status>),
    Latencies(Latencies),
    DataDir(std::ffi::OsString),
    Finding(Finding),
    Ready,
    Done(String),
    Failed(String),
}

/// A socket's path may have only 107 bytes, and a home's may be longer.
fn with_short_path<T>(home: &Home, action: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(home.run_dir())?;
    action(format!("/proc/self/fd/{}/{NAME}", dir.as_raw_fd()).into())
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())
}

/// The command's end of one request.
pub struct Call(BufReader<UnixStream>);

#[derive(Debug, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

impl Call {
    /// A daemon that is starting, or about to, gets until `deadline`, or else a moment.
    pub fn new(home: &Home, request: &Request, deadline: Option<Instant>) -> Result<Self> {
        const GRACE: Duration = Duration::from_millis(500);
        let (started, shown) = (Instant::now(), home.path().display());
        let stream = loop {
            match with_short_path(home, UnixStream::connect) {
                Ok(stream) => break stream,
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    bail!("cannot reach the ptsd of {shown}: {error}; run this as the same user, or as root")
                }
                Err(_) if started.elapsed() < GRACE => {}
                Err(_) if !home.path().exists() => bail!(
                    "ptsd is not running on {shown}, which does not exist; name your home with PTS_HOME or --home"
                ),
                Err(_) if running_pid(home).is_none() => {
                    bail!(
                        "ptsd is not running on {shown}; start it (`ptsd &`, or `service ptsd start`), or name another home with PTS_HOME or --home"
                    )
                }
                Err(_) if deadline.is_some_and(|deadline| Instant::now() > deadline) => bail!(TimedOut),
                Err(error) if started.elapsed() > GRACE * 120 => {
                    bail!("the ptsd of {shown} does not answer: {error}; restart it")
                }
                Err(_) => {}
            }
            std::thread::sleep(Duration::from_millis(10));
        };
        send(&stream, request).context("cannot talk to ptsd")?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn daemon_pid(&self) -> Result<rustix::process::Pid> {
        Ok(rustix::net::sockopt::socket_peercred(self.0.get_ref())?.pid)
    }

    /// The next response other than a failure.
    pub fn next(&mut self, deadline: Option<Instant>) -> Result<Response> {
        let left =
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1)));
        self.0.get_ref().set_read_timeout(left)?;
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!(TimedOut),
            Ok(0) | Err(_) => bail!("ptsd stopped before it had finished"),
            Ok(_) => match serde_json::from_str(&line).context("ptsd is of another release; restart it")? {
                Response::Failed(cause) => Err(anyhow!(cause)),
                response => Ok(response),
            },
        }
    }
}

/// The daemon's end. Dropping it removes the socket.
pub(super) struct Socket(PathBuf);

impl Socket {
    pub(super) fn serve(daemon: Rc<Daemon>) -> Result<Self> {
        let path = daemon.home.run_dir().join(NAME);
        let _ = fs::remove_file(&path);
        let listener = with_short_path(&daemon.home, tokio::net::UnixListener::bind)
            .with_context(|| format!("cannot create {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        tokio::task::spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::task::spawn_local(converse(daemon.clone(), stream))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(Self(path))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

struct Connected {
    stream: UnixStream,
    writing: Mutex<()>,
}

impl Client for Connected {
    fn report(&self, finding: Finding) {
        let _turn = self.writing.lock();
        let _ = send(&self.stream, &Response::Finding(finding));
    }

    fn has_left(&self) -> bool {
        poll(&mut [PollFd::new(&self.stream, PollFlags::RDHUP)], Some(&Timespec::default()))
            .is_ok_and(|ready| ready > 0)
    }
}

async fn converse(daemon: Rc<Daemon>, mut stream: tokio::net::UnixStream) -> Result<()> {
    // The socket's mode says the same, but only from a moment after it was made.
    if ![0, rustix::process::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
        return Ok(());
    }
    let mut line = String::new();
    tokio::io::BufReader::new((&mut stream).take(MOST_REQUEST_BYTES)).read_line(&mut line).await?;
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    let client = std::sync::Arc::new(Connected { stream, writing: Mutex::default() });
    let response =
        respond(&daemon, &line, &client).await.unwrap_or_else(|error| Response::Failed(format!("{error:#}")));
    Ok(blocking(move || send(&client.stream, &response)).await?)
}

async fn respond(daemon: &Daemon, line: &str, client: &std::sync::Arc<Connected>) -> Result<Response> {
    match serde_json::from_str(line).context("the request is too long, or from another release of pts")? {
        Request::Status => Ok(Response::Status(daemon.status().await?.into())),
        Request::Latencies => Ok(Response::Latencies(Latencies::now())),
        Request::DataDir => Ok(Response::DataDir(daemon.home.data_dir(&daemon.config.borrow()).into())),
        Request::Wait { paths } => on_master(daemon, client, move |master, client| master.wait(&paths, client)).await,
        Request::Verify { paths, repair } => {
            on_master(daemon, client, move |master, client| master.verify(&paths, repair, client)).await
        }
        Request::Prune { paths, terms } => {
            on_master(daemon, client, move |master, client| master.prune(&paths, terms, client)).await
        }
        Request::Follow { name } => {
            Following::choose(&daemon.home, &name)?;
            daemon.subordinate.dismiss().await;
            Ok(Response::Done(String::new()))
        }
        Request::AwaitReload => {
            let mut reloads = daemon.reloads.subscribe();
            send(&client.stream, &Response::Ready)?;
            reloads.changed().await?;
            Ok(reloads.borrow().clone().map_or_else(Response::Failed, |()| Response::Done(daemon.summary())))
        }
    }
}

/// Runs a long command on a thread of its own, so that any number can wait.
async fn on_master(
    daemon: &Daemon,
    client: &std::sync::Arc<Connected>,
    command: impl FnOnce(&Master, &dyn Client) -> Result<String> + Send + 'static,
) -> Result<Response> {
    let master = loop {
        match (daemon.master.borrow().as_ref().filter(|role| role.is_healthy()), &*daemon.problem.borrow()) {
            _ if !daemon.is_master() => {
                bail!("this node has no subordinates; run this on the master, or set SUBORDINATES and reload")
            }
            (Some(role), _) => break role.master.clone(),
            (None, Some(problem)) => bail!("{problem}"),
            (None, None) => {}
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    let (client, (done, outcome)) = (client.clone(), tokio::sync::oneshot::channel());
    std::thread::Builder::new().name("pts-command".into()).spawn(move || done.send(command(&master, &*client)))?;
    outcome.await?.map(Response::Done)
}
