//! A `ptsd` as a worker of a pool.

mod answers;
mod disk;
mod drops;
mod examine;
mod keeper;
mod membership;
mod serve;
mod shelf;
mod spool;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::watch;

use disk::Disk;
pub use keeper::Worker;
pub use membership::{Membership, Presence};
pub use shelf::{Memo, Shelf};

use super::catalogue::Embedded;
use super::records::{Id, Member, Service};
use super::requests::Inventory;
use super::view::Overview;
use super::world::RENEW_EVERY;
use super::{Access, planner, recover};
use crate::config::{CatalogueChoice, Config, Home};
use crate::engine::Receivers;
use crate::io::{Backend, IoThread, blocking, cores};
use crate::link::{Keys, Link};
use crate::wire::printable;

const CATALOGUE: &str = "catalogue.redb";
/// How long the daemon's start waits for the pool to list it, and its stop for the pool to know.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_RECEIVERS: usize = 16;

/// It lives on the daemon's thread, and has two of its own.
pub struct Role {
    access: Access,
    keeper: Arc<Worker<Disk>>,
    presence: watch::Receiver<Presence>,
    /// Each task holds a receiver until it has ended.
    stop: watch::Sender<bool>,
    calls: Cell<usize>,
    _threads: [IoThread; 2],
}

fn check_last_worker(id: Id, pool: &str, inventory: &Inventory) -> Result<()> {
    let members = &inventory.roster.members;
    ensure!(
        !members.get(&id).is_some_and(Member::is_removed),
        "it was removed from the pool {pool}; empty it to start anew"
    );
    let others: Vec<_> = members
        .iter()
        .filter(|(other, member)| **other != id && !member.is_removed())
        .map(|(_, member)| printable(&member.name))
        .collect();
    ensure!(
        others.is_empty(),
        "only a pool's last worker can go back to POOL=embedded; set POOL to etcd again, and first run `pts pool remove {}`",
        others.join(" ")
    );
    Ok(())
}

/// Also returns whether it comes from an embedded pool, and has yet to bring its tables into etcd.
fn open(home: &Home, config: &Config) -> Result<(Worker<Disk>, bool)> {
    let pool = Some(&*config.pool.name).filter(|_| config.pool.catalogue != Some(CatalogueChoice::Embedded));
    let (disk, id, identity, inventory) = Disk::open(&home.pool_dir(config), pool)?;
    let (before, is_unused) = (identity.pool.as_deref(), inventory.epoch == 0);
    match (before, pool) {
        _ if before == pool => return Ok((Worker::new(id, disk, inventory), false)),
        _ if is_unused => {}
        (Some(before), Some(_)) => {
            bail!("it belongs to the pool {0}; set POOL_NAME={0}, or use another POOL_DIR", printable(before))
        }
        (Some(before), None) => check_last_worker(id, &printable(before), &inventory)?,
        (None, _) => {}
    }
    // In either direction the catalogue is rebuilt from this disk.
    std::fs::remove_file(home.state(CATALOGUE))
        .or_else(|error| if error.kind() == std::io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    let is_newcomer = pool.is_some() && !is_unused;
    if !is_newcomer {
        disk.move_to(id, pool)?;
    }
    Ok((Worker::new(id, disk, inventory), is_newcomer))
}

async fn stopped(stop: &mut watch::Receiver<bool>) {
    let _ = stop.wait_for(|stop| *stop).await;
}

/// Recovers unasked where all that the old catalogue knew is on this one disk: in an embedded pool, and once on `entering` etcd's.
async fn rebuild_alone(
    access: Access,
    keeper: Arc<Worker<Disk>>,
    mut presence: watch::Receiver<Presence>,
    mut entering: Option<String>,
) {
    while (entering.is_some() || access.is_embedded())
        && presence
            .wait_for(|now| now.state != "joining" && (entering.is_some() || now.problem.is_some()))
            .await
            .is_ok()
    {
        let net = access.net();
        let rebuilding = async {
            if entering.is_some() || Overview::read(&net).await?.freeze.is_some_and(|freeze| freeze.by == keeper.id) {
                recover(&net, entering.is_some()).await?.iter().for_each(|line| tracing::info!("pool: {line}"));
            }
            entering.as_deref().map_or(Ok(()), |pool| keeper.shelf.move_to(keeper.id, Some(pool)))
        };
        match rebuilding.await {
            Ok(()) => entering = None,
            Err(error) => tracing::warn!("pool: cannot rebuild the catalogue yet: {error:#}"),
        }
        tokio::time::sleep(RENEW_EVERY).await;
    }
}

impl Role {
    /// `None` without `POOL`, and for a node that is only a client.
    pub async fn start(home: &Home, config: &Config, keys: watch::Receiver<Arc<Keys>>) -> Result<Option<Self>> {
        let dir = home.pool_dir(config);
        if config.pool.catalogue.is_none() || (config.pool.weight == 0.0 && !Disk::is_claimed(&dir)) {
            return Ok(None);
        }
        let access = Access::new(home, config, keys, Some(Embedded::new(home.state(CATALOGUE)).into()))?;
        let opening = (home.clone(), config.clone());
        let (keeper, is_newcomer) = blocking(move || open(&opening.0, &opening.1))
            .await
            .with_context(|| format!("cannot use POOL_DIR {}", dir.display()))?;
        let (keeper, stop, pool) = (Arc::new(keeper), watch::Sender::new(false), config.pool.name.clone());
        let profile = Member {
            name: config.node_name.clone(),
            address: config.advertised().to_string(),
            zone: Some(config.pool.zone_or_host()),
            weight: config.pool.weight,
            scrub_every: config.scrub_every,
            service: Service::New,
        };
        let (report, presence) = watch::channel(Presence { state: "joining".into(), ..Presence::default() });
        let threads = [
            IoThread::start("pts-member".into(), None, Backend::Epoll)?,
            IoThread::start("pts-plan".into(), None, Backend::Epoll)?,
        ];

        let (reach, own, mut stopping) = (access.clone(), keeper.clone(), stop.subscribe());
        threads[0].spawn(async move || {
            Membership { keeper: &own, world: &reach.net(), profile: &profile, presence: &report }
                .attend(stopped(&mut stopping))
                .await;
        });
        let (reach, own, mut stopping) = (access.clone(), keeper.clone(), stop.subscribe());
        threads[1].spawn(async move || planner::campaign(reach.net(), own.id, &own.news, stopped(&mut stopping)).await);
        let (reach, own, watched) = (access.clone(), keeper.clone(), presence.clone());
        threads[1].spawn(move || rebuild_alone(reach, own, watched, is_newcomer.then_some(pool)));
        // Workers that share a host, one for each disk, should not all begin on the same core.
        let calls = Cell::new(config.port.into());
        Ok(Some(Self { access, keeper, presence, stop, calls, _threads: threads }))
    }

    /// Returns once the pool lists this worker and has its tables, or that is taking long.
    pub async fn joined(&self) {
        let is_settled = async {
            let (net, mut presence) = (self.access.net(), self.presence.clone());
            let _ = presence.wait_for(|now| now.state != "joining" || now.problem.is_some()).await;
            while presence.borrow().state != "joining" && self.keeper.tidy(&net).await.is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, is_settled).await;
    }

    pub fn presence(&self) -> Presence {
        self.presence.borrow().clone()
    }

    /// False if the role must be stopped and started again.
    pub fn is_healthy(&self) -> bool {
        self.keeper.shelf.is_in_place()
    }

    /// Serves a caller until it hangs up or the role stops.
    pub fn serve(&self, link: Link, receivers: &Receivers) -> impl Future<Output = ()> + use<> {
        let turn =
            self.calls.replace(self.calls.get().wrapping_add(1)) % cores::allowed().len().clamp(1, MOST_RECEIVERS);
        let (thread, link) = (receivers.serving(1 + turn as u8), link.park());
        let (access, keeper, mut stop) = (self.access.clone(), self.keeper.clone(), self.stop.subscribe());
        async move {
            let Ok(thread) = thread else { return };
            tokio::select! {
             _ = thread.run(move || serve::serve(link, access, keeper)) => {}
             () = stopped(&mut stop) => {}
            }
        }
    }

    pub async fn stop(&self) {
        self.stop.send_replace(true);
        let _ = tokio::time::timeout(PATIENCE, self.stop.closed()).await;
    }
}
