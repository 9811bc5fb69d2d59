//! The answering end of a copy.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::dry_run;
use super::places::Space;
use super::receive::Receiving;
use super::send::Sending;
use crate::config::Config;
use crate::engine::sink::Policy;
use crate::engine::{End, Receivers, Switchboard};
use crate::io::blocking;
use crate::link::{GREETING_PATIENCE, Link};
use crate::store::{Ledger, Owner, Staging};
use crate::telemetry::TransferLog;
use crate::wire::RelPath;
use crate::wire::copy::{Purpose, Request};
use crate::wire::hello::{MAX_GREETING_BYTES, Reply, Token};

/// What the answering process lends a copy.
pub struct Host<'a> {
    pub space: Space,
    pub switchboard: &'a Switchboard,
    pub receivers: Rc<Receivers>,
    /// Lists the files that a master owns here.
    pub protected: Option<Arc<Ledger>>,
    pub log: Arc<TransferLog>,
    /// Its own back end and cores stand, whatever the caller asks for.
    pub own: Option<Config>,
}

/// `link` is left in place if the copy is refused, so that the caller can be told why.
pub async fn serve(
    host: Host<'_>,
    link: &mut Option<Link>,
    session: Token,
    request: Request,
    peer: String,
) -> Result<()> {
    let Host { space, switchboard, receivers, protected, log, own } = host;
    let mut accept = async |reply: Reply| {
        let link = link.take().context("the connection is gone")?;
        link.send_message(&reply).await?;
        anyhow::Ok(link)
    };
    match request {
        Request::Push { destination, single_file, trust_mtime, purpose: Purpose::DryRun } => {
            let spot = blocking(move || space.land(&destination, single_file, false)).await?;
            let link = accept(Reply::Landing(spot.landing(0))).await?;
            dry_run::judge(link, spot, Policy::Copy { protected, trust_mtime, asked_for: None }, &drop).await
        }
        Request::Push { destination, single_file, trust_mtime, purpose } => {
            let (scratch, space, protected, log) = match (purpose, space) {
                (Purpose::Discard, Space::Confined(tree)) => {
                    let (entry, tree) =
                        blocking(move || Staging::open(&tree, Owner::Copy)?.temporary_dir(&RelPath::ROOT)).await?;
                    (Some(entry), Space::Confined(tree), None, Arc::default())
                }
                (Purpose::Discard, Space::Anywhere) => bail!("only a daemon can discard a copy"),
                (_, space) => (None, space, protected, log),
            };
            let receiving = Receiving::open(
                space,
                destination,
                single_file,
                Policy::Copy { protected, trust_mtime, asked_for: None },
                log,
                Some(peer),
            )
            .await?;
            let _listed = switchboard.list(session, End::Sink(receiving.sink.clone(), receivers));
            let link = accept(Reply::Landing(receiving.landing.clone())).await?;
            let ended = receiving.run(link, &drop, std::future::pending()).await;
            blocking(move || drop(scratch)).await;
            ended
        }
        Request::Pull { sources, params, shows_progress, dry_run } => {
            let mut config = super::config(&params)?;
            if let Some(own) = own {
                (config.io_backend, config.cpu_affinity) = (own.io_backend, own.cpu_affinity);
            }
            let items = blocking(move || space.select(&sources)).await?;
            let single_file = items.is_single_file();
            let mut begin = async || {
                let link = accept(Reply::Sources { single_file }).await?;
                let landing = tokio::time::timeout(GREETING_PATIENCE, link.recv_message(MAX_GREETING_BYTES)).await??;
                anyhow::Ok((link, landing))
            };
            if dry_run {
                let (link, landing) = begin().await?;
                return dry_run::propose(link, items, config.exclude, landing, None).await;
            }
            let sending = Sending::new(&config, items, shows_progress)?;
            let _listed = switchboard.list(session, End::Source(sending.source.clone()));
            let (link, landing) = begin().await?;
            sending.run(link, landing, None, true).await
        }
    }
}
