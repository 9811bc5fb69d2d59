//! Gets a copy its other end, for each kind of [`Remote`], and runs the copy. Reads a key file, or starts ssh.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;

use super::client::{self, Job, Peer};
use super::endpoint::Remote;
use super::messages::Note;
use super::ssh::Ssh;
use crate::config::{Address, Home, SetKey};
use crate::link::{Dialer, Keys};

/// What the user gave for reaching other hosts.
pub struct Credentials<'a> {
    pub home: &'a Home,
    /// A daemon's set key, if it is not the home's.
    pub key_file: Option<&'a Path>,
    pub ssh: Ssh,
}

/// Runs a copy with `remote`. `user` hears how it goes, and `stop` ends it early and tidily.
pub async fn run(
    job: &Job,
    remote: Remote,
    credentials: &Credentials<'_>,
    user: &dyn Fn(Note),
    warn: &dyn Fn(&str),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let stop = stop.shared();
    match remote {
        Remote::Daemon(address) => client::run(job, &daemon_peer(credentials, address)?, user, warn, stop).await,
        Remote::Ssh(host) => {
            let far_end = tokio::select! {
                biased;
                () = stop.clone() => bail!("interrupted"),
                started = credentials.ssh.start(&host, &job.params) => started?,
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
    Ok(Peer { name: address.to_string(), dialer: Dialer::new(address, credentials.keys()?), direct: None })
}
