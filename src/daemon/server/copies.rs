//! Serves copies, restores and equalizing. Talks on the network, and opens `DATA_DIR`.

use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};

use super::{MOST_COPIES, PeerServer};
use crate::config::Config;
use crate::copy::messages::{Pull, PullPipe, Purpose, Push, PushPipe};
use crate::copy::{Host, Options, ReplicaRecords, Space};
use crate::daemon::preflight::open_data_dir;
use crate::daemon::switchover;
use crate::engine::End;
use crate::link::Caller;
use crate::replication::subordinate::open_volumes;
use crate::store::Tree;
use crate::switchover::requests::Supply;
use crate::switchover::supply;
use crate::wire::request::Responder;

impl PeerServer {
    pub(super) async fn serve_push(
        &self,
        caller: &mut Caller,
        push: Push,
        responder: Responder<Push>,
        ip: IpAddr,
    ) -> Result<()> {
        let _permit = self.copy_permit()?;
        self.receiving_host(push.purpose).await?.serve_push(caller, push, responder, ip.to_string()).await
    }

    pub(super) async fn serve_push_pipe(
        &self,
        caller: &mut Caller,
        push: PushPipe,
        responder: Responder<PushPipe>,
    ) -> Result<()> {
        let _permit = self.copy_permit()?;
        self.receiving_host(Purpose::Copy).await?.serve_push_pipe(caller, push, responder).await
    }

    pub(super) async fn serve_pull_pipe(
        &self,
        caller: &mut Caller,
        pull: PullPipe,
        responder: Responder<PullPipe>,
    ) -> Result<()> {
        let _permit = self.copy_permit()?;
        self.copy_host()?.serve_pull_pipe(caller, pull, responder).await
    }

    async fn receiving_host(&self, purpose: Purpose) -> Result<Host<'_>> {
        let daemon = &self.daemon;
        let mut host = self.copy_host()?;
        ensure!(
            daemon.collector.count() == 0 || purpose == Purpose::Discard,
            "it is a collector, whose directories belong to their masters; copy to one of those instead"
        );
        // A copy must not fill a replica's unmounted disk, nor overwrite the files that its master owns.
        if !daemon.is_master() && daemon.subordinate.has_followed() {
            open_volumes(&daemon.home, &daemon.data_dir())?;
            host.protected = Some(daemon.subordinate.ledger().await?);
        }
        Ok(host)
    }

    pub(super) async fn serve_pull(
        &self,
        caller: &mut Caller,
        mut pull: Pull,
        responder: Responder<Pull>,
    ) -> Result<()> {
        let _permit = self.copy_permit()?;
        let daemon = &self.daemon;
        let mut host = self.copy_host()?;
        let is_replica = daemon.collector.count() > 0 || (!daemon.is_master() && daemon.subordinate.has_followed());
        ensure!(
            !(is_replica && pull.options.removes_sources),
            "its files belong to a master, so it takes no --remove-source-files; use `pts prune` or ON_ARRIVAL there"
        );
        let mut replica = daemon.subordinate.clone();
        if let (Some(_), [source]) = (&pull.restore, &mut pull.sources[..]) {
            // Each of a collector's directories has a history of its own.
            for collected in daemon.collector.all() {
                if let Some(inside) = collected.dir.as_ref().and_then(|dir| dir.strip_from(source)) {
                    *source = if inside.is_empty() { b".".into() } else { inside.into() };
                    host.space = Space::Confined(Tree::open(&collected.location_in(&daemon.data_dir()))?);
                    replica = collected;
                    break;
                }
            }
            ensure!(
                replica.dir.is_some() || daemon.collector.count() == 0,
                "it is a collector; begin the path with one of its directories"
            );
        }
        if pull.restore.is_some() && replica.has_followed() {
            // The files on a disk that is not mounted must not be taken for absent.
            open_volumes(&replica.home, &replica.location_in(&daemon.data_dir()))?;
            let history = replica.history.clone();
            let ledger = replica.ledger().await?;
            host.records = Some(ReplicaRecords { history, ledger, is_master: daemon.is_master() });
        }
        host.serve_pull(caller, pull, responder).await
    }

    pub(super) async fn serve_supply(
        &self,
        caller: &mut Caller,
        request: Supply,
        responder: Responder<Supply>,
    ) -> Result<()> {
        let _permit = self.copy_permit()?;
        let stock = switchover::stock(&self.daemon).await?;
        let sending = self.copy_host()?.sending(&Options::default(), false)?;
        let _listed = self.switchboard.list(request.session, End::Source(sending.source.clone()));
        supply(stock, sending, caller.accept(responder, &()).await?, request.window).await
    }

    fn copy_permit(&self) -> Result<tokio::sync::SemaphorePermit<'_>> {
        self.copy_permits
            .try_acquire()
            .map_err(|_| anyhow!("it is serving {MOST_COPIES} copies already; try again later"))
    }

    fn copy_host(&self) -> Result<Host<'_>> {
        let config = self.daemon.config();
        Ok(Host {
            space: Space::Confined(open_data_dir(&self.daemon.home, &config)?),
            switchboard: &self.switchboard,
            receivers: self.daemon.receivers(),
            protected: None,
            records: None,
            log: self.daemon.subordinate.log.clone(),
            cache: Some(self.daemon.home.state("copies")),
            own: Some(Config::clone(&config)),
            originals: None,
        })
    }
}
