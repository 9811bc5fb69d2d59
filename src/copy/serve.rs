//! The answering end of a copy.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::places::Space;
use super::receive::Receiving;
use super::send::Sending;
use crate::config::Config;
use crate::engine::sink::Policy;
use crate::engine::{End, Receivers, Switchboard};
use crate::io::blocking;
use crate::link::{GREETING_PATIENCE, Link};
use crate::store::Ledger;
use crate::telemetry::TransferLog;
use crate::wire::copy::Request;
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
    match request {
        Request::Push { destination, single_file, trust_mtime } => {
            let receiving =
                Receiving::open(space, destination, single_file, Policy::Copy { protected, trust_mtime }, log, peer)
                    .await?;
            let _listed = switchboard.list(session, End::Sink(receiving.sink.clone(), receivers));
            let link = link.take().context("the connection is gone")?;
            link.send_message(&Reply::Landing(receiving.landing.clone())).await?;
            receiving.run(link, &drop, std::future::pending()).await
        }
        Request::Pull { sources, params, shows_progress } => {
            let mut config = super::config(&params)?;
            if let Some(own) = own {
                (config.io_backend, config.cpu_affinity) = (own.io_backend, own.cpu_affinity);
            }
            let items = blocking(move || space.select(&sources)).await?;
            let single_file = items.is_single_file();
            let sending = Sending::new(&config, items, shows_progress)?;
            let _listed = switchboard.list(session, End::Source(sending.source.clone()));
            let link = link.take().context("the connection is gone")?;
            link.send_message(&Reply::Sources { single_file }).await?;
            let landing = tokio::time::timeout(GREETING_PATIENCE, link.recv_message(MAX_GREETING_BYTES)).await??;
            sending.run(link, landing, None, true).await
        }
    }
}
