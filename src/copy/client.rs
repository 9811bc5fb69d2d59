//! The dialling end of a copy, where the user is.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use tokio::sync::SetOnce;

use super::places::Space;
use super::receive::Receiving;
use super::send::Sending;
use crate::config::Config;
use crate::engine::sink::Policy;
use crate::engine::{End, Placement, Receivers, StreamPlan, hold_streams};
use crate::link::{Dialer, GREETING_PATIENCE};
use crate::wire::copy::{Note, Request};
use crate::wire::hello::{Hello, Reply, Token};

pub struct Job {
    pub sources: Vec<Vec<u8>>,
    pub destination: Vec<u8>,
    /// Whether the sources are on this host.
    pub push: bool,
    pub params: String,
    pub trust_mtime: bool,
    pub shows_progress: bool,
}

/// Runs the copy, telling `user` how it goes. `stop` ends it early and tidily.
pub async fn run(job: Job, dialer: Dialer, user: &dyn Fn(Note), stop: impl Future<Output = ()>) -> Result<()> {
    let (config, session) = (super::config(&job.params)?, crate::config::random()?);
    // The streams are dialled at the same time as the control connection, which saves three round trips.
    let end = Rc::new(SetOnce::<End>::new());
    let plan = StreamPlan { count: config.sender_threads, own_ports: false, express: false, clear: !config.encryption };

    let copying = async {
        if job.push {
            tokio::select! {
                done = push(job, &config, &dialer, session, &end, user) => done,
                () = stop => bail!("interrupted"),
            }
        } else {
            pull(job, &config, &dialer, session, &end, user, stop).await
        }
    };
    tokio::select! {
        biased;
        done = copying => done,
        never = hold_streams(dialer.clone(), session, plan, end.clone()) => match never {},
    }
}

async fn call(dialer: &Dialer, session: Token, request: Request) -> Result<(crate::link::Link, Reply)> {
    let hello = Hello::Copy { session, request };
    dialer.call(dialer.address.port, &hello, GREETING_PATIENCE).await.map_err(|error| match error.kind() {
        std::io::ErrorKind::PermissionDenied => {
            anyhow!("{} and this copy have different set keys; pass that daemon's set.key with --key", dialer.address)
        }
        _ => anyhow!("{}: {error}", dialer.address),
    })
}

fn broke_off(dialer: &Dialer, error: &anyhow::Error) -> anyhow::Error {
    anyhow!("the copy with {} broke off: {error:#}; the same command resumes it", dialer.address)
}

async fn push(
    job: Job,
    config: &Config,
    dialer: &Dialer,
    session: Token,
    end: &SetOnce<End>,
    user: &dyn Fn(Note),
) -> Result<()> {
    let items = Space::Anywhere.select(&job.sources)?;
    let request = Request::Push {
        destination: job.destination,
        single_file: items.is_single_file(),
        trust_mtime: job.trust_mtime,
    };
    let sending = Sending::new(config, items, job.shows_progress)?;
    let _ = end.set(End::Source(sending.source.clone()));
    let (link, Reply::Landing(landing)) = call(dialer, session, request).await? else {
        bail!("the reply does not fit a copy")
    };
    sending.run(link, landing, Some(user), false).await.map_err(|error| broke_off(dialer, &error))
}

async fn pull(
    job: Job,
    config: &Config,
    dialer: &Dialer,
    session: Token,
    end: &SetOnce<End>,
    user: &dyn Fn(Note),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let receivers = Rc::new(Receivers::new(&Placement::new(config)?));
    let mut stop = std::pin::pin!(stop);
    let called = tokio::select! {
        called = call(dialer, session, Request::Pull { sources: job.sources, params: job.params, shows_progress: job.shows_progress }) => called?,
        () = &mut stop => bail!("interrupted"),
    };
    let (link, Reply::Sources { single_file }) = called else { bail!("the reply does not fit a copy") };
    let policy = Policy::Copy { protected: None, trust_mtime: job.trust_mtime };
    let receiving =
        Receiving::open(Space::Anywhere, job.destination, single_file, policy, Arc::default(), String::new()).await?;
    let _ = end.set(End::Sink(receiving.sink.clone(), receivers));
    link.send_message(&receiving.landing).await?;
    receiving.run(link, user, stop).await.map_err(|error| broke_off(dialer, &error))
}
