//! Gets a copy its other end, for each kind of [`Remote`], and runs the copy. Reads a key file, or starts ssh.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;

use super::client::{self, Job, Peer};
use super::endpoint::Remote;
use super::far_end::FAREWELL;
use super::guest::Guest;
use super::messages::Note;
use super::originals::Originals;
use super::ssh::Ssh;
use crate::config::{Address, Home, SetKey};
use crate::link::{Dialer, Keys, Route, Tunnel};

/// What the user gave for reaching other hosts.
pub struct Credentials<'a> {
    pub home: &'a Home,
    /// A daemon's set key, if it is not the home's.
    pub key_file: Option<&'a Path>,
    pub ssh: Ssh,
}

/// Runs a copy with `remote`, or within this host. `user` hears how it goes, and `stop` ends it early and tidily.
pub async fn run(
    job: &Job,
    remote: Option<Remote>,
    credentials: &Credentials<'_>,
    user: &dyn Fn(Note),
    warn: &dyn Fn(&str),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let stop = stop.shared();
    match remote {
        None => {
            let originals = Arc::<Originals>::default();
            let key = SetKey::generate()?;
            let guest = Guest::new(job.options.config()?, key.clone(), Some(originals.clone()))?;
            let (tunnel, mut calls) = Tunnel::new();
            let dialer = Dialer::new(Address { host: "localhost".into(), port: 0 }, Arc::new(Keys::new(&[key])?));
            let dialer = Dialer { route: Route::Tunnel(tunnel), ..dialer };
            let peer = Peer { dialer, name: "this host".into(), direct: None, originals: Some(originals) };
            let answering = async {
                while let Ok(socket) = calls.answer_here().await {
                    guest.welcome_tunnelled(socket);
                }
                std::future::pending().await
            };
            let outcome = tokio::select! {
                outcome = client::run(job, &peer, user, warn, stop) => outcome,
                never = answering => never,
            };
            // A copy that takes longer to tidy up is resumed by the next one.
            let _ = tokio::time::timeout(FAREWELL, guest.until_idle()).await;
            outcome
        }
        Some(Remote::Daemon(address)) => client::run(job, &daemon_peer(credentials, address)?, user, warn, stop).await,
        Some(Remote::Ssh(host)) => {
            let far_end = tokio::select! {
                biased;
                () = stop.clone() => bail!("interrupted"),
                started = credentials.ssh.start(&host, &job.options.params) => started?,
            };
            let outcome = client::run(job, &far_end.peer, user, warn, stop).await;
            far_end.close(outcome).await
        }
    }
}

impl Credentials<'_> {
    /// For a daemon.
    pub fn keys(&self) -> Result<Arc<Keys>> {
        let keys = match self.key_file {
            Some(path) => SetKey::load(path)?,
            None => self.home.keys().context("the daemon's key is needed; name its file with --key")?.set,
        };
        Ok(Arc::new(Keys::new(&keys)?))
    }
}

fn daemon_peer(credentials: &Credentials<'_>, address: Address) -> Result<Peer> {
    Ok(Peer {
        name: address.to_string(),
        dialer: Dialer::new(address, credentials.keys()?),
        direct: None,
        originals: None,
    })
}
