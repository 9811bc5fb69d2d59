//! A catalogue, workers and disks in memory, on a network that delays, loses and cuts off. Each
//! transaction and each unlink is checked against the deletion invariant as it happens.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{Instant, sleep};

use super::story;
use crate::pool::catalogue::{
    Found, Memory, OutOfSpace, Txn, TxnReply, keys,
    requests::{Compact, GrantLease},
};
use crate::pool::format::decode;
use crate::pool::planner::campaign;
use crate::pool::records::{Contents, CopyName, Head, Id, Member, Retirement, Segment, Service};
use crate::pool::requests::{Condition, Contact, Inventory, Wanted, WorkerService};
use crate::pool::worker::{Membership, Memo, Shelf, Worker};
use crate::pool::world::World;
use crate::wire::request::{Answer, Call, Request};
use crate::wire::{encode, hash};

/// A segment's data is the numbers of the writes that made it.
pub type Data = Vec<u64>;

pub fn contents(data: &Data) -> Contents {
    Contents { raw_bytes: data.len() as u64, stored_bytes: 1000 * data.len() as u64, hash: hash(&encode(data)) }
}

#[derive(Default)]
pub struct Platter {
    pub id: Id,
    pub memory: Inventory,
    pub copies: BTreeMap<CopyName, Data>,
}

#[derive(Default)]
pub struct Host {
    pub platter: Rc<RefCell<Platter>>,
    pub running: Option<(Rc<Worker<Disk>>, JoinSet<()>)>,
    pub is_cut_off: bool,
    pub is_full: bool,
}

#[derive(Default)]
pub struct Sim {
    pub random: RefCell<fastrand::Rng>,
    pub catalogue: RefCell<Memory>,
    pub hosts: RefCell<Vec<Host>>,
    /// How many in a thousand messages are lost.
    pub loss: Cell<u32>,
    pub is_catalogue_down: Cell<bool>,
    pub is_catalogue_full: Cell<bool>,
    pub refuses_compaction: Cell<bool>,
    /// How often the catalogue was restored. Once it was, its word proves nothing.
    pub restores: Cell<u32>,
    /// Copies that were synced and not unlinked, whatever a fault did to them since.
    synced: RefCell<BTreeSet<(Id, CopyName)>>,
    retired: RefCell<Vec<(Id, Retirement)>>,
    pub dropped_tables: RefCell<BTreeSet<Id>>,
    pub unlinks: Cell<usize>,
    pub violations: RefCell<Vec<String>>,
    /// When the schedule began, if its story is wanted.
    pub told_since: Option<Instant>,
}

impl Sim {
    pub fn below(&self, bound: usize) -> usize {
        self.random.borrow_mut().usize(..bound)
    }

    pub fn tell(&self, event: impl FnOnce() -> String) {
        if let Some(began) = self.told_since {
            println!("{:7.3} {}", began.elapsed().as_secs_f64(), event());
        }
    }

    pub async fn delay(&self) {
        let longest = if self.below(50) == 0 && self.loss.get() > 0 { 1500 } else { 12 };
        sleep(Duration::from_millis(self.below(longest) as u64)).await;
    }

    fn loses(&self) -> bool {
        self.below(1000) < self.loss.get() as usize
    }

    fn demand(&self, holds: bool, what: impl FnOnce() -> String) {
        self.violations.borrow_mut().extend((!holds).then(what));
    }

    fn peek(&self, txn: Txn) -> TxnReply {
        let mut catalogue = self.catalogue.borrow_mut();
        catalogue.expire_leases(Instant::now());
        catalogue.transact(txn, |_| Ok(())).unwrap()
    }

    pub fn heads(&self) -> Vec<Head> {
        self.peek(Txn::default().read_under(keys::HEADS, 99))
            .entries
            .iter()
            .flat_map(|entry| entry.decode().unwrap())
            .collect()
    }

    /// The copy's table and its segment, if the table is there.
    fn live(&self, copy: &CopyName) -> Option<(Head, Segment)> {
        let head = self.heads().into_iter().find(|head| head.parts.iter().any(|part| part.id == copy.segment.part))?;
        let key = keys::segment(copy.segment);
        Some((head, Found::from(self.peek(Txn::default().read(&key))).get(&key).unwrap()?))
    }

    fn check_retirement(&self, worker: Id, retirement: &Retirement) {
        for (copy, (head, segment)) in retirement.copies.iter().filter_map(|copy| Some((copy, self.live(copy)?))) {
            let sound = segment.holders.iter().filter(|holder| {
                !holder.is_damaged
                    && self.synced.borrow().contains(&(holder.worker, segment.copy(copy.segment, holder)))
            });
            let left = sound.map(|holder| holder.worker).collect::<BTreeSet<_>>().len();
            self.demand(left >= head.holders_wanted(), || {
                format!("{copy} of {} was retired on {worker}, leaving {left}", head.name)
            });
        }
    }

    fn apply(&self, request: Call) -> Result<Answer> {
        let txn = request.open::<Txn>()?.map(|(txn, _)| txn);
        let writes = if let Some(txn) = &txn { txn.writes.clone() } else { Vec::new() };
        let takes_space = request.is::<GrantLease>() || writes.iter().any(|write| write.value.is_some());
        ensure!(!(takes_space && self.is_catalogue_full.get()), OutOfSpace);
        ensure!(!(request.is::<Compact>() && self.refuses_compaction.get()), "permission denied");
        let is_commit = matches!(&txn, Some(txn) if txn.guards.contains(&(keys::freeze().0, None)));
        let before =
            if writes.iter().any(|write| write.key.starts_with(keys::HEADS)) { self.heads() } else { Vec::new() };
        let held_before: Vec<_> = writes
            .iter()
            .filter_map(|write| keys::segment_id(&write.key))
            .flat_map(|id| {
                let segment =
                    Found::from(self.peek(Txn::default().read(&keys::segment(id)))).get(&keys::segment(id)).unwrap();
                segment.into_iter().flat_map(move |segment| {
                    segment.holders.clone().into_iter().map(move |holder| (holder.worker, segment.copy(id, &holder)))
                })
            })
            .collect();
        let mut succeeded = false;
        let response = self.catalogue.borrow_mut().serve(&request, Instant::now(), |_| {
            succeeded = true;
            Ok(())
        })?;
        if self.told_since.is_some() && succeeded {
            writes.iter().filter_map(story::change).for_each(|change| self.tell(|| change));
        }
        let tombstones =
            before.iter().map(|head| head.table).filter(|table| self.heads().iter().all(|head| head.table != *table));
        // A recovery that drops a table has to answer for it.
        self.dropped_tables.borrow_mut().extend(tombstones.filter(|_| is_commit));
        for write in writes.iter().filter(|write| succeeded && write.key.starts_with(keys::RETIRED)) {
            let Some(value) = &write.value else { continue };
            let (worker, retirement): (Id, Retirement) =
                (write.key[keys::RETIRED.len()..][..32].parse()?, decode(value)?);
            let holders = Retirement {
                copies: retirement
                    .copies
                    .iter()
                    .copied()
                    .filter(|copy| held_before.contains(&(worker, *copy)))
                    .collect(),
                ..Retirement::default()
            };
            if self.restores.get() == 0 {
                self.check_retirement(worker, &holders);
            }
            self.retired.borrow_mut().push((worker, retirement));
        }
        Ok(response)
    }

    pub fn start(self: &Rc<Self>, number: usize) {
        let (world, platter) =
            (Wire { sim: self.clone(), host: Some(number) }, self.hosts.borrow()[number].platter.clone());
        if platter.borrow().id == Id::default() {
            platter.borrow_mut().id = world.fresh_id();
        }
        let (id, mut tasks) = (platter.borrow().id, JoinSet::new());
        let inventory =
            Inventory { copies: platter.borrow().copies.keys().copied().collect(), ..platter.borrow().memory.clone() };
        let keeper = Rc::new(Worker::new(id, Disk { sim: self.clone(), host: number, platter }, inventory));
        let profile = Member {
            name: format!("w{number}"),
            address: number.to_string(),
            zone: None,
            weight: 1.0,
            scrub_every: None,

            service: Service::New,
        };
        let (reach, own) = (world.clone(), keeper.clone());
        tasks.spawn_local(async move { campaign(reach, id, &own.news, std::future::pending()).await });
        let own = keeper.clone();
        tasks.spawn_local(async move {
            Membership { keeper: &own, world: &world, profile: &profile, presence: &watch::Sender::default() }
                .attend(std::future::pending())
                .await;
        });
        self.hosts.borrow_mut()[number].running = Some((keeper, tasks));
    }
}

/// One process's way to the others.
#[derive(Clone)]
pub struct Wire {
    pub sim: Rc<Sim>,
    pub host: Option<usize>,
}

impl Wire {
    fn is_cut_off(&self, other: Option<usize>) -> bool {
        self.host.into_iter().chain(other).any(|host| self.sim.hosts.borrow()[host].is_cut_off)
    }

    /// The work goes on without its caller, and dies with its worker.
    pub async fn call<T: 'static>(
        &self,
        worker: &Contact,
        work: impl AsyncFnOnce(&Worker<Disk>, &Self) -> Result<T> + 'static,
    ) -> Result<T> {
        let (number, (answer, answered)) = (worker.address.parse::<usize>()?, oneshot::channel());
        self.sim.delay().await;
        ensure!(!self.is_cut_off(Some(number)) && !self.sim.loses(), "no answer");
        let (far, sim) = (Self { sim: self.sim.clone(), host: Some(number) }, &self.sim);
        sim.hosts.borrow_mut()[number]
            .running
            .as_mut()
            .filter(|(keeper, _)| keeper.id == worker.id)
            .context("connection refused")
            .map(|(keeper, tasks)| {
                let keeper = keeper.clone();
                tasks.spawn_local(async move {
                    far.sim.delay().await;
                    drop(answer.send(work(&keeper, &far).await));
                });
            })?;
        ensure!(!sim.loses(), "the connection broke");
        answered.await.context("the connection broke")?
    }
}

impl World for Wire {
    async fn call_catalogue(&self, request: Call) -> Result<Answer> {
        let sim = self.sim.clone();
        sim.delay().await;
        ensure!(!self.is_cut_off(None) && !sim.is_catalogue_down.get(), "etcd is out of reach");
        if sim.loses() {
            // It may arrive long after its sender has given up.
            let (lateness, restores) = (Duration::from_millis(sim.below(3000) as u64), sim.restores.get());
            spawn_local(async move {
                sleep(lateness).await;
                (sim.restores.get() == restores && sim.below(2) == 0).then(|| sim.apply(request))
            });
            anyhow::bail!("etcd timed out");
        }
        let response = sim.apply(request);
        sim.delay().await;
        ensure!(!sim.loses(), "etcd timed out");
        response
    }

    async fn ask_with_updates<R: Request<Service = WorkerService>>(
        &self,
        worker: &Contact,
        request: &R,
        _: &dyn Fn(R::Update),
    ) -> Result<R::Reply> {
        let call = Call::new(request);
        Ok(self.call(worker, async move |keeper, wire| keeper.answer(wire, &call, &drop).await).await?.open::<R>()?)
    }

    fn fresh_id(&self) -> Id {
        Id(self.sim.random.borrow_mut().u128(1..).to_le_bytes())
    }
}

pub struct Disk {
    sim: Rc<Sim>,
    host: usize,
    platter: Rc<RefCell<Platter>>,
}

impl Disk {
    async fn write(&self) -> Result<()> {
        self.sim.delay().await;
        ensure!(self.free_bytes() > 0, "the disk is full");
        Ok(())
    }

    async fn fetch(wire: &Wire, sources: &[(Contact, CopyName)]) -> Result<Data> {
        for &(ref source, copy) in sources {
            let read = wire.call(source, async move |keeper, wire| {
                let data = keeper
                    .shelf
                    .platter
                    .borrow()
                    .copies
                    .get(&copy)
                    .cloned()
                    .filter(|data| contents(data) == copy.contents);
                if data.is_none() {
                    keeper.testify(wire, &[(copy, Condition::Damaged)]).await?;
                }
                data.context("its copy is damaged")
            });
            if let Ok(data) = read.await {
                return Ok(data);
            }
        }
        anyhow::bail!("no source answers")
    }
}

impl Shelf for Disk {
    type World = Wire;
    type Staged = Data;

    async fn gather(
        &self,
        wire: &Wire,
        wanted: &[Wanted],
        _: Option<u64>,
        _: &dyn Fn(u64),
    ) -> Vec<Result<(Data, Contents)>> {
        let assemble = async |wanted: &Wanted| {
            let data =
                futures_util::future::try_join_all(wanted.inputs.iter().map(|sources| Self::fetch(wire, sources)))
                    .await?
                    .concat();
            self.write().await.map(|()| (data.clone(), contents(&data)))
        };
        futures_util::future::join_all(wanted.iter().map(assemble)).await
    }

    async fn shelve(&self, staged: Vec<(Data, CopyName)>) -> Result<()> {
        for (data, copy) in staged {
            self.write().await?;
            self.sim.synced.borrow_mut().insert((self.platter.borrow().id, copy));
            self.sim.tell(|| format!("{:.4} shelves {}: {data:?}", self.platter.borrow().id, story::copies([&copy])));
            self.platter.borrow_mut().copies.insert(copy, data);
        }
        Ok(())
    }

    async fn examine(&self, copy: CopyName, reread: bool, _: &dyn Fn(u64)) -> Result<Condition> {
        let is_sound =
            self.platter.borrow().copies.get(&copy).is_some_and(|data| !reread || contents(data) == copy.contents);
        Ok(if is_sound { Condition::Sound } else { Condition::Damaged })
    }

    async fn unlink(&self, copies: Vec<CopyName>) -> Result<()> {
        let (sim, id) = (&self.sim, self.platter.borrow().id);
        for copy in copies {
            sim.delay().await;
            let is_retired = sim.retired.borrow().iter().any(|(worker, retirement)| {
                *worker == id && (retirement.copies.contains(&copy) || retirement.aborted == Some(copy.intent))
            });
            let is_counted = sim.live(&copy).is_some_and(|(_, segment)| {
                segment.holders.iter().any(|holder| (holder.worker, segment.copy(copy.segment, holder)) == (id, copy))
            });
            sim.demand(is_retired && (!is_counted || sim.restores.get() > 0), || {
                format!("{copy} was unlinked on {id}: retired {is_retired}, counted {is_counted}")
            });
            sim.tell(|| format!("{id:.4} unlinks {}", story::copies([&copy])));
            sim.synced.borrow_mut().remove(&(id, copy));
            sim.unlinks.update(|count| count + usize::from(self.platter.borrow_mut().copies.remove(&copy).is_some()));
        }
        Ok(())
    }

    async fn save_epoch(&self, epoch: u64) -> Result<()> {
        self.sim.delay().await;
        self.platter.borrow_mut().memory.epoch = epoch;
        Ok(())
    }

    async fn save(&self, memo: &Memo) -> Result<()> {
        let Memo {
            heads,
            forget,
            tombstones,
            description,
            begun,
            settled,
            merge,
            forgotten_merges,
            begun_drop,
            ended_drop,
        } = memo;
        self.sim.delay().await;
        if !heads.is_empty() || [forget, tombstones, begun, settled].iter().any(|ids| !ids.is_empty()) {
            self.sim.tell(|| {
                let [forget, tombstones, begun, settled] = [forget, tombstones, begun, settled].map(story::ids);
                format!(
                    "{:.4} notes {} forget={forget} gone={tombstones} begun={begun} settled={settled}",
                    self.platter.borrow().id,
                    story::heads(heads)
                )
            });
        }
        let memory = &mut self.platter.borrow_mut().memory;
        memory.heads.retain(|old| heads.iter().all(|new| new.table != old.table));
        memory.heads.extend_from_slice(heads);
        memory.heads.retain(|head| !forget.contains(&head.table));
        memory.tombstones.extend(tombstones);
        memory.merges.extend(merge.clone());
        memory.merges.retain(|merge| !forgotten_merges.contains(&merge.part));
        memory.drops.extend(begun_drop.clone());
        memory.drops.retain(|head| Some(head.table) != *ended_drop);
        memory.unconfirmed.extend(begun);
        memory.unconfirmed.retain(|part| !settled.contains(part));
        if let Some(description) = description {
            memory.roster = description.roster.clone();
            memory.settings = description.settings.clone();
        }
        Ok(())
    }

    fn free_bytes(&self) -> u64 {
        if self.sim.hosts.borrow()[self.host].is_full { 0 } else { 1 << 40 }
    }
}
