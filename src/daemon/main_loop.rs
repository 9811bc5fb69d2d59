//! The daemon's life from start to stop. Takes the home's lock, handles signals, and tells systemd of each change.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::control::ControlSocket;
use super::lock::PidLock;
use super::preflight::CheckedConfig;
use super::replicas;
use super::state::Daemon;
use super::supervisor::Supervisor;
use super::switchover::keep_summoning;
use crate::config::Home;

const SUPERVISE_INTERVAL: Duration = Duration::from_secs(1);
/// A disk that hangs must not keep the daemon from stopping. Nothing unsynced was acknowledged.
const STOP_PATIENCE: Duration = Duration::from_secs(8);

/// Runs until SIGTERM or SIGINT.
pub fn run(home: &Home) -> Result<()> {
    crate::io::run_main(serve(home))?
}

async fn serve(home: &Home) -> Result<()> {
    // The handlers come before the pid is published, so that an early SIGHUP cannot kill the process.
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // A directory that is no home is refused before anything is made in it.
    home.config_file()?;
    home.make_dirs()?;
    let _lock = PidLock::take(home)?;
    let checked = CheckedConfig::load(home)?;
    let (reload_requests, mut requested_reloads) = mpsc::unbounded_channel();
    let daemon = Rc::new(Daemon::new(home, &checked, reload_requests)?);
    match daemon.subordinate.finish_patches(checked.data_dir.clone()).await.context("cannot finish a patch in DATA_DIR")
    {
        // A subordinate tries again whenever its master calls. A master would send the half-patched file.
        Err(error) if !checked.config.is_master() => tracing::warn!("{error:#}"),
        finished => finished?,
    }
    let mut supervisor = Supervisor::new(&daemon)?;
    supervisor.apply(checked).await?;
    let _archive = ControlSocket::serve_archiving(daemon.clone())?;
    let _control = ControlSocket::serve(daemon.clone())?;
    daemon.replicas().iter().for_each(|replica| replicas::start_tasks(&daemon, replica));
    spawn_local(keep_summoning(daemon.clone()));
    tracing::info!("ptsd {} is running: {}", env!("CARGO_PKG_VERSION"), daemon.summary());
    announce_ready(&daemon);

    let mut masters_params = daemon.subordinate.masters_params.subscribe();
    let mut ticks = tokio::time::interval(SUPERVISE_INTERVAL);
    loop {
        tokio::select! {
            _ = hangup.recv() => reload(&daemon, &mut supervisor).await,
            Some(request) = requested_reloads.recv() => {
                reload(&daemon, &mut supervisor).await;
                let _ = request.send(daemon.reloads.borrow().clone());
            }
            Ok(()) = masters_params.changed() => {
                if let Err(error) = supervisor.master.follow_masters_params().await {
                    tracing::error!("cannot relay by the master's parameters: {error:#}");
                }
            }
            _ = ticks.tick() => supervisor.supervise().await,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    tell_systemd(&[NotifyState::Stopping]);
    tokio::time::timeout(STOP_PATIENCE, supervisor.stop()).await.context("stopped without waiting for the disk")?;
    tracing::info!("stopped");
    Ok(())
}

async fn reload(daemon: &Daemon, supervisor: &mut Supervisor) {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        tell_systemd(&[NotifyState::Reloading, now]);
    }
    let outcome = match CheckedConfig::load(&daemon.home) {
        Ok(checked) => supervisor.apply(checked).await,
        Err(error) => Err(error),
    };
    match &outcome {
        Ok(()) => tracing::info!("reloaded: {}", daemon.summary()),
        Err(error) => tracing::error!("the reload failed: {error:#}"),
    }
    announce_ready(daemon);
    daemon.reloads.send_modify(|latest| *latest = outcome.map_err(|error| format!("{error:#}")));
}

fn announce_ready(daemon: &Daemon) {
    tell_systemd(&[NotifyState::Ready, NotifyState::Status(&daemon.summary())]);
}

/// Does nothing unless systemd started the daemon. Replication does not depend on systemd hearing.
fn tell_systemd(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(states);
}
