//! The answering end of a copy.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::directory::Directory;
use super::dry_run::{self, Judge};
use super::messages::{Landing, Pull, PullPipe, Pulled, Purpose, Push, PushPipe};
use super::options::Options;
use super::originals::Originals;
use super::pipe::{self, PipeSink, Spooled};
use super::places::Space;
use super::receive::{Receiving, open_destination};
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
    /// Set if the caller is in this process.
    pub originals: Option<Arc<Originals>>,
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
        let Push { session, destination, single_file, options, purpose } = push;
        let Self { mut space, mut protected, mut log, mut cache, originals, .. } = self;
        if purpose == Purpose::DryRun {
            let opening = move || {
                let spot = space.land(&destination, single_file, false)?;
                let judge = Judge::new(&space, &spot, Directory { options, protected, ..Directory::default() })?;
                anyhow::Ok((judge, spot.landing(0)))
            };
            let (judge, landing) = blocking(opening).await?;
            return dry_run::judge(caller.accept(responder, &landing).await?, judge, &drop).await;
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
        let directory = Directory { options, protected, cache, originals, ..Directory::default() };
        let receiving =
            Receiving::open(space, destination, single_file, directory, log, Some(peer), self.receivers).await?;
        let _listed = self.switchboard.list(session, End::Sink(receiving.sink.clone()));
        let link = caller.accept(responder, &receiving.landing).await?;
        let ended = receiving.run(link, &drop, std::future::pending()).await;
        blocking(move || drop(scratch)).await;
        ended
    }

    /// Receives a pipe.
    pub async fn serve_push_pipe(
        self,
        caller: &mut Caller,
        push: PushPipe,
        responder: Responder<PushPipe>,
    ) -> Result<()> {
        let PushPipe { session, destination, mode, options } = push;
        let Self { space, protected, log, .. } = self;
        let is_guest = matches!(space, Space::Anywhere);
        let opening = move || {
            let is_dir = space.land(&destination, true, false)?.is_dir;
            ensure!(!is_dir, "a pipe has no name, and the destination is a directory; name the file to write");
            let directory = Directory { options, protected, ..Directory::default() };
            let (destination, directory, spot) = open_destination(&space, &destination, true, directory, log, None)?;
            Spooled::new(destination, directory, spot.path, mode)
        };
        let receiving = PipeSink::new(blocking(opening).await?, self.receivers);
        let _listed = self.switchboard.list(session, End::Sink(receiving.sink.clone()));
        receiving.run(caller.accept(responder, &()).await?, is_guest).await;
        Ok(())
    }

    /// Sends a file to a pipe.
    pub async fn serve_pull_pipe(
        self,
        caller: &mut Caller,
        pull: PullPipe,
        responder: Responder<PullPipe>,
    ) -> Result<()> {
        let PullPipe { session, source, options } = pull;
        let sending = self.sending(&options, false)?;
        let _listed = self.switchboard.list(session, End::Source(sending.source.clone()));
        let space = self.space;
        let opening = move || {
            // A pipe cannot take a link, so it gets what the link leads to.
            let options = Options { follows_links: matches!(space, Space::Anywhere), ..options };
            let selection = space.select(&[source], &[], &options, !options.is_local)?;
            ensure!(selection.is_single_file(), "only one file can go to a pipe, and that is a directory or several");
            pipe::open_for_pipe(&selection.items[0])
        };
        let (size, read) = caller.keep_waiting(blocking(opening)).await??;
        pipe::supply(sending, caller.accept(responder, &size).await?, read).await
    }

    /// A source with a copy's defaults and these options.
    pub fn sending(&self, options: &Options, shows_progress: bool) -> Result<Sending> {
        let mut config = options.config()?;
        if let Some(own) = &self.own {
            config.io_backend = own.io_backend;
            config.cpu_affinity = own.cpu_affinity.clone();
        }
        Sending::new(&config, options, shows_progress, None)
    }

    /// Sends a copy.
    pub async fn serve_pull(self, caller: &mut Caller, pull: Pull, responder: Responder<Pull>) -> Result<()> {
        let Pull { session, sources, list_pages, options, shows_progress, dry_run, file_landing, restore } = pull;
        let landing_for = |single_file| {
            let Landing { window, has_matches, .. } = file_landing;
            if single_file { file_landing } else { Landing { has_matches, ..Landing::within(RelPath::ROOT, window) } }
        };
        let sending = (!dry_run).then(|| self.sending(&options, shows_progress)).transpose()?;
        let _listed =
            sending.as_ref().map(|sending| self.switchboard.list(session, End::Source(sending.source.clone())));
        let mut list = Vec::new();
        for _ in 0..list_pages {
            list.extend(caller.hear::<Vec<Vec<u8>>>().await?);
        }
        let Self { space, records, .. } = self;
        let asked = options.clone();
        let selecting = blocking(move || match (restore, space, &sources[..]) {
            (None, space, _) => Ok(Some(Sources::Walk(space.select(&sources, &list, &asked, true)?))),
            (Some(moment), Space::Confined(tree), [typed]) => restore::select(tree, records, typed, moment),
            _ => bail!("only a daemon restores, and one path at a time"),
        });
        let Some(sources) = caller.keep_waiting(selecting).await?? else {
            return Ok(caller.accept(responder, &None).await.map(drop)?);
        };
        let single_file = sources.is_single_file();
        let link = caller.accept(responder, &Some(Pulled { single_file })).await?;
        match (sending, sources) {
            (Some(sending), sources) => sending.run_for_puller(link, sources, landing_for(single_file)).await,
            (None, Sources::Walk(items)) => {
                dry_run::propose(link, items, &options, landing_for(single_file), None).await
            }
            (None, Sources::List { .. }) => bail!("a restore has no dry run"),
        }
    }
}
