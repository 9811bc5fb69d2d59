//! The answering end of a copy.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::directory::Directory;
use super::dry_run;
use super::messages::{Landing, Pull, Pulled, Purpose, Push};
use super::places::Space;
use super::receive::Receiving;
use super::restore::{self, ReplicaRecords};
use super::send::{Sending, Sources};
use crate::config::Config;
use crate::engine::{End, Receivers, Switchboard};
use crate::io::blocking;
use crate::link::Caller;
use crate::store::{Ledger, Owner, Staging};
use crate::telemetry::TransferLog;
use crate::wire::RelPath;
use crate::wire::request::Responder;

/// What the answering process lends a copy.
pub struct Host<'a> {
    pub space: Space,
    pub switchboard: &'a Switchboard,
    pub receivers: Arc<Receivers>,
    /// Lists the files that a master owns here.
    pub protected: Option<Arc<Ledger>>,
    /// For a restore.
    pub records: Option<ReplicaRecords>,
    pub log: Arc<TransferLog>,
    /// Where copies remember which files are equal.
    pub cache: Option<PathBuf>,
    /// The daemon's parameters. Its back end and cores stand, whatever the caller asks for.
    pub own: Option<Config>,
}

impl Host<'_> {
    /// Receives a copy. `peer` names the caller for the log.
    pub async fn serve_push(
        self,
        caller: &mut Caller,
        push: Push,
        responder: Responder<Push>,
        peer: String,
    ) -> Result<()> {
        let Push { session, destination, single_file, trust_mtime, purpose } = push;
        let Self { mut space, mut protected, mut log, mut cache, .. } = self;
        if purpose == Purpose::DryRun {
            let spot = blocking(move || space.land(&destination, single_file, false)).await?;
            let link = caller.accept(responder, &spot.landing(0)).await?;
            return dry_run::judge(link, spot, Directory { protected, ..Directory::new(trust_mtime, None) }, &drop)
                .await;
        }
        let mut scratch = None;
        if purpose == Purpose::Discard {
            let Space::Confined(tree) = space else { bail!("only a daemon can discard a copy") };
            let (entry, tree) =
                blocking(move || Staging::open(&tree, Owner::Copy)?.temporary_dir(&RelPath::ROOT)).await?;
            scratch = Some(entry);
            space = Space::Confined(tree);
            protected = None;
            cache = None;
            log = Arc::default();
        }
        let directory = Directory { protected, ..Directory::new(trust_mtime, cache) };
        let receiving =
            Receiving::open(space, destination, single_file, directory, log, Some(peer), self.receivers).await?;
        let _listed = self.switchboard.list(session, End::Sink(receiving.sink.clone()));
        let link = caller.accept(responder, &receiving.landing).await?;
        let ended = receiving.run(link, &drop, std::future::pending()).await;
        blocking(move || drop(scratch)).await;
        ended
    }

    /// A source with a copy's defaults and these parameters.
    pub fn sending(&self, params: &str, shows_progress: bool) -> Result<Sending> {
        let mut config = super::params::config(params)?;
        if let Some(own) = &self.own {
            config.io_backend = own.io_backend;
            config.cpu_affinity = own.cpu_affinity.clone();
        }
        Sending::new(&config, shows_progress)
    }

    /// Sends a copy.
    pub async fn serve_pull(self, caller: &mut Caller, pull: Pull, responder: Responder<Pull>) -> Result<()> {
        let Pull { session, sources, params, shows_progress, dry_run, file_landing, restore } = pull;
        let landing_for = |single_file| {
            let Landing { window, has_matches, .. } = file_landing;
            if single_file { file_landing } else { Landing { has_matches, ..Landing::within(RelPath::ROOT, window) } }
        };
        if dry_run {
            let items = blocking(move || self.space.select(&sources)).await?;
            let single_file = items.is_single_file();
            let link = caller.accept(responder, &Some(Pulled { single_file })).await?;
            return dry_run::propose(
                link,
                items,
                super::params::config(&params)?.exclude,
                landing_for(single_file),
                None,
            )
            .await;
        }
        let sending = self.sending(&params, shows_progress)?;
        let _listed = self.switchboard.list(session, End::Source(sending.source.clone()));
        let Self { space, records, .. } = self;
        let selecting = blocking(move || match (restore, space, &sources[..]) {
            (None, space, _) => Ok(Some(Sources::Walk(space.select(&sources)?))),
            (Some(moment), Space::Confined(tree), [typed]) => restore::select(tree, records, typed, moment),
            _ => bail!("only a daemon restores, and one path at a time"),
        });
        let Some(sources) = caller.keep_waiting(selecting).await?? else {
            return Ok(caller.accept(responder, &None).await.map(drop)?);
        };
        let single_file = sources.is_single_file();
        let link = caller.accept(responder, &Some(Pulled { single_file })).await?;
        sending.run_for_puller(link, sources, landing_for(single_file)).await
    }
}
