//! A command's end of the control socket.
//! Talks on the socket, reads the clock and the pid file, and signals the daemon.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::requests::{ArchiveFile, AwaitReload, DaemonService, ReadLatencies, ReadStatus, ReadyForSignal};
use super::socket::{self, MOST_REQUEST_BYTES};
use crate::config::Home;
use crate::daemon::lock::running_pid;
use crate::daemon::status::DaemonStatus;
use crate::link::{self, CallError, Link};
use crate::telemetry::latency::Latencies;
use crate::wire::request::{AsJson, Call, Request};

pub const STATUS_PATIENCE: Duration = Duration::from_secs(10);
/// After `ptsd &`, the daemon has this long to take its lock before it counts as not running.
const LAUNCH_PATIENCE: Duration = Duration::from_millis(500);
/// A daemon that holds its lock has this long to open the socket.
const START_PATIENCE: Duration = Duration::from_secs(60);
const CONNECT_INTERVAL: Duration = Duration::from_millis(10);

/// A command's deadline has passed. A program that ends with this error exits with code 4.
#[derive(Debug, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

/// Asks the daemon of `home`, and waits for the reply until `deadline`, if there is one.
pub async fn ask<R>(home: &Home, request: &R, deadline: Option<Instant>) -> Result<R::Reply>
where
    R: Request<Service = DaemonService, Update = ()>,
{
    ask_with_updates(home, request, deadline, Ok).await
}

/// Like [`ask`], for a request that has updates. An error from `on_update` abandons the request.
pub async fn ask_with_updates<R: Request<Service = DaemonService>>(
    home: &Home,
    request: &R,
    deadline: Option<Instant>,
    on_update: impl FnMut(R::Update) -> Result<()>,
) -> Result<R::Reply> {
    let stream = connect(home, socket::CONTROL, deadline).await?;
    until(deadline, async { exchange(&socket::greet(stream).await.map_err(explain)?, request, on_update).await }).await
}

/// Hands the daemon `file`, and then works like [`ask_with_updates`].
pub async fn archive(
    home: &Home,
    file: &File,
    request: &ArchiveFile,
    deadline: Option<Instant>,
    on_update: impl FnMut(<ArchiveFile as Request>::Update) -> Result<()>,
) -> Result<String> {
    let stream = connect(home, socket::ARCHIVE, deadline).await?;
    let opening = async { socket::pass_file(&stream, file).await.map(|()| socket::greet(stream))?.await };
    let turned_away = |error: io::Error| match error.kind() {
        ErrorKind::InvalidData => explain(error),
        _ => anyhow!(
            "ptsd did not take the file; add this user to the group in ARCHIVE_GROUP, and restart the caller so that it has that group"
        ),
    };
    until(deadline, async { exchange(&opening.await.map_err(turned_away)?, request, on_update).await }).await
}

async fn until<T>(deadline: Option<Instant>, asking: impl Future<Output = Result<T>>) -> Result<T> {
    match deadline {
        None => asking.await,
        Some(deadline) => {
            let left = deadline.saturating_duration_since(Instant::now());
            tokio::time::timeout(left, asking).await.map_err(|_| TimedOut)?
        }
    }
}

pub async fn fetch_status(home: &Home, patience: Duration) -> Result<DaemonStatus> {
    match ask(home, &ReadStatus, Some(Instant::now() + patience)).await {
        Ok(AsJson(status)) => Ok(status),
        Err(error) if error.is::<TimedOut>() => Err(error.context("ptsd is running but does not answer")),
        Err(error) => Err(error),
    }
}

pub async fn fetch_latencies(home: &Home) -> Result<Latencies> {
    ask(home, &ReadLatencies, Some(Instant::now() + STATUS_PATIENCE)).await
}

/// Sends the daemon SIGHUP, and returns what the daemon then runs as.
pub async fn reload(home: &Home) -> Result<String> {
    let stream = connect(home, socket::CONTROL, None).await?;
    let pid = stream.peer_cred()?.pid().and_then(Pid::from_raw);
    let link = socket::greet(stream).await.map_err(explain)?;
    let signal = |ReadyForSignal| {
        let pid = pid.context("its process cannot be seen from this pid namespace")?;
        Ok(kill_process(pid, Signal::HUP)?)
    };
    exchange(&link, &AwaitReload, signal).await.context("ptsd did not reload")
}

/// Waits for a daemon that is starting, or is about to.
async fn connect(home: &Home, name: &str, deadline: Option<Instant>) -> Result<UnixStream> {
    let started = Instant::now();
    let shown = home.path().display();
    loop {
        let error = match socket::connect(home, name).await {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        if error.kind() == ErrorKind::PermissionDenied {
            bail!("cannot reach the ptsd of {shown}: {error}; run this as the same user, or as root");
        }
        if started.elapsed() >= LAUNCH_PATIENCE {
            check_running(home)?;
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                bail!(TimedOut);
            }
            if started.elapsed() > START_PATIENCE {
                bail!("the ptsd of {shown} does not answer: {error}; restart it");
            }
        }
        tokio::time::sleep(CONNECT_INTERVAL).await;
    }
}

fn check_running(home: &Home) -> Result<()> {
    let shown = home.path().display();
    ensure!(
        home.path().exists(),
        "ptsd is not running on {shown}, which does not exist; name your home with PTS_HOME or --home"
    );
    ensure!(
        running_pid(home).is_some(),
        "ptsd is not running on {shown}; start it (`ptsd &`, or `service ptsd start`), or name another home with PTS_HOME or --home"
    );
    Ok(())
}

async fn exchange<R: Request>(
    link: &Link,
    request: &R,
    mut on_update: impl FnMut(R::Update) -> Result<()>,
) -> Result<R::Reply> {
    // The daemon would hang up on a longer request, which would look as if it had stopped.
    let request_bytes = crate::wire::encode(&Call::new(request)).len();
    ensure!(request_bytes <= MOST_REQUEST_BYTES, "the request is too long; name fewer paths, or their directories");
    let (failed, mut failure) = mpsc::channel(1);
    let asking = link::ask(link, request, |update| {
        if let Err(error) = on_update(update) {
            // Only the first error is kept.
            let _ = failed.try_send(error);
        }
    });
    let outcome = tokio::select! {
        outcome = asking => outcome,
        Some(error) = failure.recv() => return Err(error),
    };
    // The reply may have come in the same read as the update that failed.
    if let Ok(error) = failure.try_recv() {
        return Err(error);
    }
    outcome.map_err(|error| match error {
        CallError::Broken(error) => explain(error),
        CallError::Failed(cause) => anyhow!(cause),
    })
}

/// Says what a broken connection means to the user.
fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::InvalidData => anyhow!("ptsd is of another release; restart it"),
        _ => anyhow!("ptsd stopped before it had finished"),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    use super::*;
    use crate::daemon::control::requests::{ReadDataDir, VerifyPaths};
    use crate::replication::master::Finding;
    use crate::wire::RelPath;

    /// Runs a command against a stand-in for the daemon, which is given the command's connection.
    async fn against<T>(daemon: impl AsyncFnOnce(UnixStream), command: impl AsyncFnOnce(&Home) -> T) -> T {
        let dir = tempfile::tempdir().unwrap();
        let home = Home::new(&dir.path().join("long".repeat(40))).unwrap();
        home.make_dirs().unwrap();
        let listener = socket::bind(&home, socket::CONTROL).unwrap();
        let serving = async { daemon(listener.accept().await.unwrap().0).await };
        let ((), outcome) = tokio::join!(serving, command(&home));
        outcome
    }

    #[tokio::test]
    async fn a_daemon_that_speaks_in_lines_is_of_another_release() {
        let daemon = async |mut stream: UnixStream| {
            BufReader::new(&mut stream).read_line(&mut String::new()).await.unwrap();
            stream.write_all(b"{\"Failed\":\"the request is too long\"}\n").await.unwrap();
        };
        let outcome = against(daemon, async |home| ask(home, &ReadDataDir, None).await).await;
        assert_eq!(outcome.unwrap_err().to_string(), "ptsd is of another release; restart it");
    }

    #[tokio::test]
    async fn a_daemon_that_names_another_release_is_asked_nothing() {
        let daemon = async |stream: UnixStream| {
            let link = Link::local(stream.into_std().unwrap().into()).unwrap();
            link.send_message(&"pts 99.0.0\n").await.unwrap();
            link.recv_message::<String>(100).await.unwrap();
            assert_eq!(link.closed().await.kind(), ErrorKind::UnexpectedEof);
        };
        let outcome = against(daemon, async |home| ask(home, &ReadDataDir, None).await).await;
        assert_eq!(outcome.unwrap_err().to_string(), "ptsd is of another release; restart it");
    }

    #[tokio::test]
    async fn a_request_over_the_limit_is_not_sent() {
        let daemon = async |stream| {
            let link = socket::greet(stream).await.unwrap();
            assert_eq!(link.closed().await.kind(), ErrorKind::UnexpectedEof);
        };
        let path = RelPath::new("n".repeat(255)).unwrap();
        let request =
            VerifyPaths { paths: vec![path; MOST_REQUEST_BYTES / 255], repair: false, quorum: Default::default() };
        let outcome = against(daemon, async |home| ask_with_updates(home, &request, None, |_| Ok(())).await).await;
        assert!(outcome.unwrap_err().to_string().starts_with("the request is too long"));
    }

    #[tokio::test]
    async fn an_update_that_cannot_be_shown_abandons_the_request() {
        let daemon = async |stream| {
            let link = socket::greet(stream).await.unwrap();
            let call = link::next_call(&link).await.unwrap();
            let (_, responder) = call.open::<VerifyPaths>().unwrap().unwrap();
            let finding = Finding { path: "a".into(), subordinate: None, text: "differs".into(), is_failure: true };
            let updates = stream::iter([responder.update(&finding)]);
            link::respond(&link, std::future::pending(), updates).await.unwrap_err();
        };
        let request = VerifyPaths { paths: Vec::new(), repair: false, quorum: Default::default() };
        let command = async |home: &Home| ask_with_updates(home, &request, None, |_| bail!("stdout is full")).await;
        assert_eq!(against(daemon, command).await.unwrap_err().to_string(), "stdout is full");
    }
}
