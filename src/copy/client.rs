//! The dialling end of a copy, where the user is.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use tokio::sync::SetOnce;

use super::directory::Directory;
use super::dry_run;
use super::messages::{Note, Pull, Pulled, Purpose, Push};
use super::places::Space;
use super::receive::Receiving;
use super::send::{Parting, Sending};
use crate::config::{Config, Senders};
use crate::engine::{End, Placement, Receivers, StreamPlan, hold_streams};
use crate::link::{Dialer, GREETING_PATIENCE, Link};
use crate::wire::hello::{Greeter, Token};
use crate::wire::request::Request;

pub struct Job {
    pub sources: Vec<Vec<u8>>,
    pub destination: Vec<u8>,
    /// Whether the sources are on this host.
    pub push: bool,
    pub params: String,
    pub trust_mtime: bool,
    pub shows_progress: bool,
    pub purpose: Purpose,
}

/// The other end of a copy.
pub struct Peer {
    pub dialer: Dialer,
    /// How messages name the peer.
    pub name: String,
    /// The peer was started for this copy, and tidies up only when told that the copy is over.
    pub is_guest: bool,
}

struct CopyClient<'a> {
    job: &'a Job,
    config: Config,
    peer: &'a Peer,
    session: Token,
    end: Rc<SetOnce<End>>,
    user: &'a dyn Fn(Note),
}

/// Runs the copy, telling `user` how it goes. `stop` ends it early and tidily.
pub async fn run(job: &Job, peer: &Peer, user: &dyn Fn(Note), stop: impl Future<Output = ()>) -> Result<()> {
    let config = super::params::config(&job.params)?;
    let session = crate::config::random()?;
    let count = match (job.purpose, &peer.dialer.tunnel) {
        (Purpose::DryRun, _) => Senders::Fixed(0),
        (_, Some(_)) => Senders::Fixed(1),
        (_, None) => config.sender_threads,
    };
    let plan = StreamPlan { clear: !config.encryption, ..StreamPlan::on_one_port(count) };
    let client = CopyClient { job, config, peer, session, end: Rc::default(), user };
    let copying = async {
        if job.push {
            tokio::select! {
             done = client.push() => done,
             () = stop => bail!("interrupted"),
            }
        } else {
            client.pull(stop).await
        }
    };
    // The streams are dialled at the same time as the control connection, which saves three round trips.
    tokio::select! {
     biased;
     done = copying => done,
     never = hold_streams(peer.dialer.clone(), session, plan, client.end.clone()) => match never {},
    }
}

impl CopyClient<'_> {
    async fn call<R: Request<Service = Greeter>>(&self, hello: R) -> Result<(Link, R::Reply)> {
        let Peer { dialer, name, .. } = self.peer;
        dialer.call(dialer.address.port, &hello, GREETING_PATIENCE).await.map_err(|error| match error.kind() {
            std::io::ErrorKind::PermissionDenied => {
                anyhow!("{name} and this copy have different set keys; pass that daemon's set.key with --key")
            }
            _ => anyhow!("{name}: {error}"),
        })
    }

    fn broke_off(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("the copy with {} broke off: {error:#}; the same command resumes it", self.peer.name)
    }

    async fn push(&self) -> Result<()> {
        let Job { sources, destination, trust_mtime, purpose, shows_progress, .. } = self.job;
        let items = Space::Anywhere.select(sources)?;
        let request = Push {
            session: self.session,
            destination: destination.clone(),
            single_file: items.is_single_file(),
            trust_mtime: *trust_mtime,
            purpose: *purpose,
        };
        if *purpose == Purpose::DryRun {
            let (link, landing) = self.call(request).await?;
            return dry_run::propose(link, items, self.config.exclude.clone(), landing, Some(self.user)).await;
        }
        let sending = Sending::new(&self.config, items, *shows_progress)?;
        let _ = self.end.set(End::Source(sending.source.clone()));
        let (link, landing) = self.call(request).await?;
        let parting = if self.peer.is_guest { Parting::AfterTheSink } else { Parting::AtOnce };
        sending.run(link, landing, Some(self.user), parting).await.map_err(|error| self.broke_off(&error))
    }

    async fn pull(&self, stop: impl Future<Output = ()>) -> Result<()> {
        let Job { sources, destination, params, trust_mtime, shows_progress, purpose, .. } = self.job;
        let receivers = Arc::new(Receivers::new(&Placement::new(&self.config)?));
        let mut stop = std::pin::pin!(stop);
        let dry_run = *purpose == Purpose::DryRun;
        let request = Pull {
            session: self.session,
            sources: sources.clone(),
            params: params.clone(),
            shows_progress: *shows_progress,
            dry_run,
        };
        let called = tokio::select! {
         called = self.call(request) => called?,
         () = &mut stop => bail!("interrupted"),
        };
        let (link, Pulled { single_file }) = called;
        let spot = Space::Anywhere.land(destination, single_file, false)?;
        let directory = Directory {
            has_the_user: true,
            protected: None,
            trust_mtime: *trust_mtime,
            asked_for: spot.asked_for(sources),
        };
        if dry_run {
            link.send_message(&spot.landing(0)).await?;
            return tokio::select! {
             done = dry_run::judge(link, spot, directory, self.user) => done,
             () = stop => bail!("interrupted"),
            };
        }
        let receiving = Receiving::open(
            Space::Anywhere,
            destination.clone(),
            single_file,
            directory,
            Arc::default(),
            None,
            receivers,
        )
        .await?;
        let _ = self.end.set(End::Sink(receiving.sink.clone()));
        link.send_message(&receiving.landing).await?;
        receiving.run(link, self.user, stop).await.map_err(|error| self.broke_off(&error))
    }
}
