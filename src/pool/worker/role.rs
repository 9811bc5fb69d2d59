//! Starts and stops a daemon's part in a pool: opens its shelf, and runs its membership and its planner.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::watch;

use super::disk::{Disk, OpenedDisk};
use super::membership::{Membership, Presence};
use super::serve::{PoolServer, Reception};
use super::state::Worker;
use super::traffic::TransferStatus;
use crate::config::{CatalogueChoice, Config, Home};
use crate::engine::{Placement, Receivers};
use crate::io::{Backend, IoThread, blocking};
use crate::link::{Caller, Keys};
use crate::pool::catalogue::Embedded;
use crate::pool::net::Access;
use crate::pool::records::{Id, Member, Service};
use crate::pool::requests::Inventory;
use crate::pool::view::Overview;
use crate::pool::world::RENEW_EVERY;
use crate::pool::{RecoveryCause, planner, recover};
use crate::wire::printable;
use crate::wire::request::Call;

const CATALOGUE: &str = "catalogue.redb";
/// How long the daemon's start waits for the pool to list it, and its stop for the pool to know.
const PATIENCE: Duration = Duration::from_secs(3);
const RECLAIM_EVERY: Duration = Duration::from_secs(60);

/// The role lives on the daemon's main thread, and has two threads of its own.
pub struct WorkerRole {
    server: PoolServer,
    presence: watch::Receiver<Presence>,
    /// Each task holds a receiver until it has ended.
    stop: watch::Sender<bool>,
    membership_thread: IoThread,
    planner_thread: IoThread,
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

struct OpenedWorker {
    worker: Worker<Disk>,
    /// The etcd pool into which the worker has yet to bring the tables of its embedded one.
    entering: Option<String>,
}

fn open_worker(home: &Home, config: &Config, receivers: Receivers) -> Result<OpenedWorker> {
    let is_embedded = config.pool.catalogue == Some(CatalogueChoice::Embedded);
    let pool = (!is_embedded).then_some(&*config.pool.name);
    let OpenedDisk { disk, id, pool: before, inventory } =
        Disk::open(&home.pool_dir(config), pool, config.node_name.clone(), receivers)?;
    if before.as_deref() == pool {
        return Ok(OpenedWorker { worker: Worker::new(id, disk, inventory), entering: None });
    }
    let is_unused = inventory.epoch == 0;
    match before {
        Some(before) if !is_unused && is_embedded => check_last_worker(id, &printable(before), &inventory)?,
        Some(before) if !is_unused => {
            bail!("it belongs to the pool {0}; set POOL_NAME={0}, or use another POOL_DIR", printable(before))
        }
        _ => {}
    }
    // In either direction the catalogue is rebuilt from this shelf.
    match std::fs::remove_file(home.state(CATALOGUE)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        removed => removed?,
    }
    let entering = if is_unused { None } else { pool.map(String::from) };
    if entering.is_none() {
        disk.move_to(id, pool)?;
    }
    Ok(OpenedWorker { worker: Worker::new(id, disk, inventory), entering })
}

async fn stopped(stop: &mut watch::Receiver<bool>) {
    let _ = stop.wait_for(|stop| *stop).await;
}

/// Recovers unasked where all that the old catalogue knew is on this one disk: in an embedded pool, and once on `entering` etcd's.
async fn rebuild_alone(
    access: Access,
    worker: Arc<Worker<Disk>>,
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
            if entering.is_some() || Overview::read(&net).await?.freeze.is_some_and(|freeze| freeze.by == worker.id) {
                let cause = if entering.is_some() { RecoveryCause::Newcomer } else { RecoveryCause::Loss };
                for line in recover(&net, cause).await? {
                    tracing::info!("pool: {line}");
                }
            }
            entering.as_deref().map_or(Ok(()), |pool| worker.shelf.move_to(worker.id, Some(pool)))
        };
        match rebuilding.await {
            Ok(()) => entering = None,
            Err(error) => tracing::warn!("pool: cannot rebuild the catalogue yet: {error:#}"),
        }
        tokio::time::sleep(RENEW_EVERY).await;
    }
}

fn profile_of(config: &Config) -> Member {
    Member {
        name: config.node_name.clone(),
        address: config.advertised().to_string(),
        zone: Some(config.pool.zone_or_host()),
        weight: config.pool.weight,
        scrub_every: config.scrub_every,
        service: Service::New,
    }
}

impl WorkerRole {
    /// `None` without `POOL`, and for a node that is only a client.
    pub async fn start(
        home: &Home,
        config: &Config,
        placement: Placement,
        keys: watch::Receiver<Arc<Keys>>,
    ) -> Result<Option<Self>> {
        let dir = home.pool_dir(config);
        if config.pool.catalogue.is_none() || (config.pool.weight == 0.0 && !Disk::is_claimed(&dir)) {
            return Ok(None);
        }
        let access = Access::new(home, config, keys, Some(Embedded::new(home.state(CATALOGUE)).into()))?;
        let opening = {
            let home = home.clone();
            let config = config.clone();
            let receivers = Receivers::new(&placement);
            blocking(move || open_worker(&home, &config, receivers))
        };
        let OpenedWorker { worker, entering } =
            opening.await.with_context(|| format!("cannot use POOL_DIR {}", dir.display()))?;
        let (report, presence) = watch::channel(Presence { state: "joining".into(), ..Presence::default() });
        let role = Self {
            server: PoolServer {
                net: access.net(),
                worker: worker.into(),
                placement,
                pipeline: Default::default(),
                traffic: Default::default(),
            },
            presence,
            stop: watch::Sender::new(false),
            membership_thread: IoThread::start("pts-member".into(), None, Backend::Epoll)?,
            planner_thread: IoThread::start("pts-plan".into(), None, Backend::Epoll)?,
        };
        role.start_membership(profile_of(config), report);
        role.start_planner();
        role.start_upkeep(entering);
        Ok(Some(role))
    }

    fn start_membership(&self, profile: Member, report: watch::Sender<Presence>) {
        let access = self.server.net.access.clone();
        let worker = self.server.worker.clone();
        let mut stop = self.stop.subscribe();
        self.membership_thread.spawn(async move || {
            Membership { worker: &worker, world: &access.net(), profile: &profile, presence: &report }
                .attend(stopped(&mut stop))
                .await;
        });
    }

    fn start_planner(&self) {
        let access = self.server.net.access.clone();
        let worker = self.server.worker.clone();
        let mut stop = self.stop.subscribe();
        self.planner_thread.spawn(async move || {
            planner::campaign(access.net(), worker.id, &worker.wake_planner, &worker.table_desk, stopped(&mut stop))
                .await
        });
    }

    fn start_upkeep(&self, entering: Option<String>) {
        let access = self.server.net.access.clone();
        let worker = self.server.worker.clone();
        let presence = self.presence.clone();
        let disk = worker.shelf.clone();
        self.planner_thread.spawn(move || rebuild_alone(access, worker, presence, entering));
        self.membership_thread.spawn(async move || {
            loop {
                disk.reclaim_partial_puts().await;
                tokio::time::sleep(RECLAIM_EVERY).await;
            }
        });
    }

    /// Returns once the pool lists this worker and has its tables, or that is taking long.
    pub async fn joined(&self) {
        let is_settled = async {
            let mut presence = self.presence.clone();
            let _ = presence.wait_for(|now| now.state != "joining" || now.problem.is_some()).await;
            while presence.borrow().state != "joining" && self.server.worker.tidy(&self.server.net).await.is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, is_settled).await;
    }

    pub fn presence(&self) -> Presence {
        self.presence.borrow().clone()
    }

    pub fn transfers(&self) -> Vec<TransferStatus> {
        self.server.traffic.status()
    }

    /// Call once a second.
    pub fn sample_rates(&self) {
        self.server.traffic.sample_rates();
    }

    /// False if the role must be stopped and started again.
    pub fn is_healthy(&self) -> bool {
        self.server.worker.shelf.is_in_place()
    }

    /// Serves a connection until the caller hangs up or the role stops.
    pub async fn serve(&self, caller: &mut Caller, hello: &Call, reception: Reception<'_>) -> Result<()> {
        let mut stop = self.stop.subscribe();
        tokio::select! {
            served = self.server.serve(caller, hello, reception) => served,
            () = stopped(&mut stop) => bail!("it is stopping"),
        }
    }

    pub async fn stop(&self) {
        self.stop.send_replace(true);
        let _ = tokio::time::timeout(PATIENCE, self.stop.closed()).await;
    }
}
