//! Hosts that run the real worker and planner, with shelves in memory, on a network that delays, loses and cuts off.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinSet, LocalSet, spawn_local};
use tokio::time::sleep;

use super::catalogue::CheckedCatalogue;
use super::story::{self, Story};
use crate::pool::planner::campaign;
use crate::pool::records::{Contents, CopyName, Id, Member, Service, WorkerCopy};
use crate::pool::requests::{CheckDepth, Condition, Contact, Inventory, Wanted, WorkerService};
use crate::pool::worker::{Membership, Memo, Shelf, Worker};
use crate::pool::world::World;
use crate::wire::request::{Answer, Call, Request};
use crate::wire::{encode, hash};

/// A segment's data. Each row is a number that only one write has used, and counts as one raw byte.
pub type Rows = Vec<u64>;

pub fn contents(rows: &Rows) -> Contents {
    Contents { raw_bytes: rows.len() as u64, stored_bytes: 1000 * rows.len() as u64, hash: hash(&encode(rows)) }
}

pub fn run_on_paused_clock<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, work)
}

/// What survives a restart of a host.
#[derive(Default)]
pub struct SimDisk {
    pub id: Id,
    /// All that the worker remembers, apart from its copies.
    pub inventory: Inventory,
    pub copies: BTreeMap<CopyName, Rows>,
}

/// A running worker. Dropping it kills all its tasks.
pub struct SimProcess {
    worker: Rc<Worker<SimShelf>>,
    tasks: JoinSet<()>,
}

#[derive(Default)]
pub struct SimHost {
    pub disk: Rc<RefCell<SimDisk>>,
    pub process: Option<SimProcess>,
    pub is_cut_off: bool,
    pub is_full: bool,
}

impl SimHost {
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn clear_faults(&mut self) {
        self.is_cut_off = false;
        self.is_full = false;
    }
}

#[derive(Default)]
pub struct Cluster {
    random: RefCell<fastrand::Rng>,
    pub catalogue: CheckedCatalogue,
    /// A host's address is its place in this list.
    pub hosts: RefCell<Vec<SimHost>>,
    pub losses_per_thousand: Cell<usize>,
    pub unlinked_copies: Cell<u64>,
    pub story: Story,
}

impl Cluster {
    /// Makes a cluster whose hosts have yet to be started.
    pub fn new(seed: u64, host_count: usize, story: Story) -> Rc<Self> {
        let cluster = Self { random: fastrand::Rng::with_seed(seed).into(), story, ..Self::default() };
        cluster.hosts.borrow_mut().resize_with(host_count, SimHost::default);
        Rc::new(cluster)
    }

    /// The hosts and the cluster own each other, so neither would be freed otherwise.
    pub fn shut_down(&self) {
        self.hosts.take();
    }

    pub fn random_below(&self, bound: usize) -> usize {
        self.random.borrow_mut().usize(..bound)
    }

    pub fn one_in(&self, chances: usize) -> bool {
        self.random_below(chances) == 0
    }

    pub fn random_time(&self, longest_ms: usize) -> Duration {
        Duration::from_millis(self.random_below(longest_ms) as u64)
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.random_below(choices.len())]
    }

    pub fn has_faults(&self) -> bool {
        self.losses_per_thousand.get() > 0
    }

    async fn delay(&self) {
        let longest_ms = if self.one_in(50) && self.has_faults() { 1500 } else { 12 };
        sleep(self.random_time(longest_ms)).await;
    }

    fn loses_message(&self) -> bool {
        self.random_below(1000) < self.losses_per_thousand.get()
    }

    /// Starts the host's worker, or starts it again. An empty disk becomes a new worker.
    pub fn start(self: &Rc<Self>, host: usize) {
        let world = SimWorld { cluster: self.clone(), host: Some(host) };
        let disk = self.hosts.borrow()[host].disk.clone();
        if disk.borrow().id == Id::default() {
            disk.borrow_mut().id = world.fresh_id();
        }
        let id = disk.borrow().id;
        let mut inventory = disk.borrow().inventory.clone();
        inventory.copies = disk.borrow().copies.keys().copied().collect();
        let worker = Rc::new(Worker::new(id, SimShelf { cluster: self.clone(), host, disk }, inventory));

        let mut tasks = JoinSet::new();
        tasks.spawn_local(run_planner(worker.clone(), world.clone()));
        tasks.spawn_local(run_membership(worker.clone(), world, host));
        self.hosts.borrow_mut()[host].process = Some(SimProcess { worker, tasks });
    }
}

async fn run_planner(worker: Rc<Worker<SimShelf>>, world: SimWorld) {
    campaign(world, worker.id, &worker.wake_planner, &worker.table_desk, pending()).await;
}

async fn run_membership(worker: Rc<Worker<SimShelf>>, world: SimWorld, host: usize) {
    let profile = Member {
        name: format!("w{host}"),
        address: host.to_string(),
        zone: None,
        weight: 1.0,
        scrub_every: None,
        service: Service::New,
    };
    let presence = watch::Sender::default();
    Membership { worker: &worker, world: &world, profile: &profile, presence: &presence }.attend(pending()).await;
}

/// One process's way to the others.
#[derive(Clone)]
pub struct SimWorld {
    pub cluster: Rc<Cluster>,
    /// A command runs on no host, and so is never cut off.
    host: Option<usize>,
}

impl SimWorld {
    pub fn of_client(cluster: &Rc<Cluster>) -> Self {
        Self { cluster: cluster.clone(), host: None }
    }

    fn is_cut_off(&self) -> bool {
        self.host.is_some_and(|host| self.cluster.hosts.borrow()[host].is_cut_off)
    }

    /// Runs `work` in the worker's process, so that the work goes on without its caller, and dies with its worker.
    pub async fn call<T: 'static>(
        &self,
        contact: &Contact,
        work: impl AsyncFnOnce(&Worker<SimShelf>, &Self) -> Result<T> + 'static,
    ) -> Result<T> {
        let cluster = &self.cluster;
        let host = contact.address.parse()?;
        let far_world = Self { cluster: cluster.clone(), host: Some(host) };
        cluster.delay().await;
        ensure!(!self.is_cut_off() && !far_world.is_cut_off() && !cluster.loses_message(), "no answer");

        let (reply_sender, reply) = oneshot::channel();
        match &mut cluster.hosts.borrow_mut()[host].process {
            Some(process) if process.worker.id == contact.id => {
                let worker = process.worker.clone();
                process.tasks.spawn_local(async move {
                    far_world.cluster.delay().await;
                    // The caller may have given up.
                    let _ = reply_sender.send(work(&worker, &far_world).await);
                });
            }
            _ => bail!("connection refused"),
        }
        ensure!(!cluster.loses_message(), "the connection broke");
        reply.await.context("the connection broke")?
    }

    /// A request that timed out may arrive long after its sender has given up, although not at a restored catalogue.
    fn maybe_deliver_late(&self, call: Call) {
        let cluster = self.cluster.clone();
        let lateness = cluster.random_time(3000);
        let restores = cluster.catalogue.restores.get();
        spawn_local(async move {
            sleep(lateness).await;
            if cluster.catalogue.restores.get() == restores && cluster.one_in(2) {
                let _ = cluster.catalogue.serve(&call, cluster.story);
            }
        });
    }
}

impl World for SimWorld {
    async fn call_catalogue(&self, call: Call) -> Result<Answer> {
        let cluster = &self.cluster;
        cluster.delay().await;
        ensure!(!self.is_cut_off() && !cluster.catalogue.is_down.get(), "etcd is out of reach");
        if cluster.loses_message() {
            self.maybe_deliver_late(call);
            bail!("etcd timed out");
        }
        let answer = cluster.catalogue.serve(&call, cluster.story);
        cluster.delay().await;
        ensure!(!cluster.loses_message(), "etcd timed out");
        answer
    }

    async fn ask_with_updates<R: Request<Service = WorkerService>>(
        &self,
        worker: &Contact,
        request: &R,
        _on_update: &dyn Fn(R::Update),
    ) -> Result<R::Reply> {
        let call = Call::new(request);
        let answer = self.call(worker, async move |worker, world| worker.answer(world, &call, &|_| {}).await).await?;
        Ok(answer.open::<R>()?)
    }

    fn fresh_id(&self) -> Id {
        Id(self.cluster.random.borrow_mut().u128(1..).to_le_bytes())
    }
}

pub struct SimShelf {
    cluster: Rc<Cluster>,
    host: usize,
    disk: Rc<RefCell<SimDisk>>,
}

impl SimShelf {
    fn worker_id(&self) -> Id {
        self.disk.borrow().id
    }

    async fn simulate_write(&self) -> Result<()> {
        self.cluster.delay().await;
        ensure!(self.free_bytes() > 0, "the disk is full");
        Ok(())
    }

    /// Returns the copy's rows, unless it is missing or rotten.
    fn read(&self, copy: CopyName) -> Option<Rows> {
        self.disk.borrow().copies.get(&copy).filter(|rows| contents(rows) == copy.contents).cloned()
    }
}

/// Reads from the first source that has a sound copy. A source whose copy is damaged tells the catalogue.
async fn fetch(world: &SimWorld, sources: &[(Contact, CopyName)]) -> Result<Rows> {
    for &(ref source, copy) in sources {
        let reading = world.call(source, async move |worker, world| {
            if let Some(rows) = worker.shelf.read(copy) {
                return Ok(rows);
            }
            worker.report_conditions(world, &[(copy, Condition::Damaged)]).await?;
            bail!("its copy is damaged")
        });
        if let Ok(rows) = reading.await {
            return Ok(rows);
        }
    }
    bail!("no source answers")
}

impl Shelf for SimShelf {
    type World = SimWorld;
    type Staged = Rows;

    async fn gather(
        &self,
        world: &SimWorld,
        wanted: &[Wanted],
        _bytes_per_second: Option<u64>,
        _on_progress: &dyn Fn(u64),
    ) -> Vec<Result<(Rows, Contents)>> {
        let assemble = async |wanted: &Wanted| {
            let rows = try_join_all(wanted.inputs.iter().map(|sources| fetch(world, sources))).await?.concat();
            self.simulate_write().await?;
            let contents = contents(&rows);
            Ok((rows, contents))
        };
        join_all(wanted.iter().map(assemble)).await
    }

    async fn shelve(&self, staged: Vec<(Rows, CopyName)>) -> Result<()> {
        let worker = self.worker_id();
        for (rows, name) in staged {
            self.simulate_write().await?;
            self.cluster.catalogue.note_shelved(WorkerCopy { worker, name });
            self.cluster.story.tell(|| format!("{worker:.4} shelves {}: {rows:?}", story::copies([&name])));
            self.disk.borrow_mut().copies.insert(name, rows);
        }
        Ok(())
    }

    async fn examine(&self, copy: CopyName, depth: CheckDepth, _on_progress: &dyn Fn(u64)) -> Result<Condition> {
        let is_sound = if depth == CheckDepth::Reread {
            self.read(copy).is_some()
        } else {
            self.disk.borrow().copies.contains_key(&copy)
        };
        Ok(if is_sound { Condition::Sound } else { Condition::Damaged })
    }

    async fn unlink(&self, copies: Vec<CopyName>) -> Result<()> {
        let worker = self.worker_id();
        for name in copies {
            self.cluster.delay().await;
            self.cluster.catalogue.note_unlinked(WorkerCopy { worker, name });
            self.cluster.story.tell(|| format!("{worker:.4} unlinks {}", story::copies([&name])));
            if self.disk.borrow_mut().copies.remove(&name).is_some() {
                self.cluster.unlinked_copies.update(|count| count + 1);
            }
        }
        Ok(())
    }

    async fn save_epoch(&self, epoch: u64) -> Result<()> {
        self.cluster.delay().await;
        self.disk.borrow_mut().inventory.epoch = epoch;
        Ok(())
    }

    async fn save(&self, memo: &Memo) -> Result<()> {
        self.cluster.delay().await;
        self.cluster.story.tell_all(|| story::memo(self.worker_id(), memo));
        let inventory = &mut self.disk.borrow_mut().inventory;
        inventory.heads.retain(|old| memo.heads.iter().all(|new| new.table != old.table));
        inventory.heads.extend_from_slice(&memo.heads);
        inventory.heads.retain(|head| !memo.forgotten_tables.contains(&head.table));
        inventory.tombstones.extend(&memo.tombstones);
        inventory.merges.extend(memo.merge.clone());
        inventory.merges.retain(|merge| !memo.forgotten_merges.contains(&merge.part));
        inventory.drops.extend(memo.begun_drop.clone());
        inventory.drops.retain(|head| Some(head.table) != memo.ended_drop);
        inventory.unconfirmed.extend(&memo.unconfirmed_parts);
        inventory.unconfirmed.retain(|part| !memo.settled_parts.contains(part));
        if let Some(description) = &memo.description {
            inventory.roster = description.roster.clone();
            inventory.settings = description.settings.clone();
        }
        Ok(())
    }

    fn free_bytes(&self) -> u64 {
        if self.cluster.hosts.borrow()[self.host].is_full { 0 } else { 1 << 40 }
    }
}
