//! One seed's schedule: random commands and faults, then healing, and then an audit.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::audit::{Promises, audit};
use super::cluster::{Cluster, SimHost, SimWorld};
use super::commands::{WriteKind, drop_table, run_recovery, write_rows};
use super::story::Story;
use crate::pool::admin::{self, Removal};
use crate::pool::catalogue::{Lease, Memory};
use crate::pool::commit::Draft;
use crate::pool::settings::{Setting, Settings, TableName};
use crate::pool::table::edits;
use crate::pool::view::{Overview, View};
use crate::pool::world::{LEASE_LENGTH, leased};

const HOSTS: usize = 5;
const FIRST_WORKERS: usize = 3;
/// Healing adds so many hosts, so that the removals leave enough workers.
const SPARE_HOSTS: usize = 2;
const STEPS: usize = 30;

/// How much happened, to show that the schedules test something.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScheduleTotals {
    pub acknowledged_rows: u64,
    pub unlinked_copies: u64,
    pub moved_bytes: u64,
}

impl ScheduleTotals {
    pub fn add(&mut self, other: Self) {
        self.acknowledged_rows += other.acknowledged_rows;
        self.unlinked_copies += other.unlinked_copies;
        self.moved_bytes += other.moved_bytes;
    }
}

pub async fn simulate(seed: u64, story: Story) -> Result<ScheduleTotals> {
    let cluster = Cluster::new(seed, HOSTS, story);
    let mut schedule = FaultSchedule::new(&cluster);
    schedule.set_up().await?;
    if schedule.may_restore && seed.is_multiple_of(4) {
        schedule.lose_a_merge().await;
    }
    for _ in 0..STEPS {
        schedule.step().await;
    }
    let mut moved_bytes = schedule.heal_and_audit().await;
    if moved_bytes.is_ok() && cluster.one_in(4) {
        // Once at rest, the pool must be as safe as a new one.
        schedule.empty_the_catalogue();
        moved_bytes = schedule.heal_and_audit().await.and(moved_bytes);
    }
    cluster.shut_down();
    let violations = cluster.catalogue.violations.borrow();
    ensure!(violations.is_empty(), "{violations:?}");
    Ok(ScheduleTotals {
        acknowledged_rows: schedule.promises.borrow().written.len() as u64,
        unlinked_copies: cluster.unlinked_copies.get(),
        moved_bytes: moved_bytes?,
    })
}

struct FaultSchedule {
    cluster: Rc<Cluster>,
    promises: Rc<RefCell<Promises>>,
    commands: JoinSet<()>,
    snapshots: Vec<Memory>,
    next_row: u64,
    /// Whether this schedule allows one disk to be wiped or to rot. Every table then has a spare copy.
    allows_disk_loss: bool,
    has_lost_disk: bool,
    /// Whether the catalogue may still go back, which happens at most once before the first audit.
    may_restore: bool,
}

/// A drop does not wait for workers that are down. So with only one worker up, the loss of one disk can undo it.
async fn had_single_witness(world: &SimWorld, before: &Overview) -> Result<bool> {
    let after = Overview::read(world).await?;
    Ok(before.active().count() < 2 || after.active().count() < 2)
}

fn table_name(number: usize) -> TableName {
    format!("sim.t{number}").parse().unwrap()
}

impl FaultSchedule {
    fn new(cluster: &Rc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            promises: Rc::default(),
            commands: JoinSet::new(),
            snapshots: vec![Memory::default()],
            next_row: 1,
            allows_disk_loss: cluster.one_in(2),
            has_lost_disk: false,
            may_restore: cluster.one_in(2),
        }
    }

    fn world(&self) -> SimWorld {
        SimWorld::of_client(&self.cluster)
    }

    async fn set_up(&mut self) -> Result<()> {
        let repair_soon = |settings: &mut Settings| {
            settings.repair_after = Duration::from_secs(1);
            Ok(())
        };
        admin::configure(&self.world(), repair_soon).await?;
        for host in 0..FIRST_WORKERS {
            self.cluster.start(host);
        }
        sleep(Duration::from_millis(400)).await;
        for table in 0..2 {
            self.launch_write(table_name(table), 3, WriteKind::Put { copies: 1 });
        }
        self.cluster.losses_per_thousand.set(self.cluster.pick(&[1, 10, 50]));
        Ok(())
    }

    async fn step(&mut self) {
        let longest_ms = self.cluster.pick(&[30, 300, 2000]);
        sleep(self.cluster.random_time(longest_ms)).await;
        self.cluster.catalogue.is_down.set(false);
        self.cluster.catalogue.is_full.set(false);
        if self.cluster.one_in(2) { self.launch_random_command() } else { self.inject_random_fault() }
    }

    /// Starts a command that may fail. While there are faults, one command in five is killed at some moment.
    fn launch(&mut self, command: impl AsyncFnOnce(&SimWorld) -> Result<()> + 'static) {
        let world = self.world();
        let is_killed = self.cluster.one_in(5) && self.cluster.has_faults();
        let life = if is_killed { self.cluster.random_time(300) } else { Duration::from_secs(60) };
        self.commands.spawn_local(async move {
            let _ = timeout(life, command(&world)).await;
        });
    }

    fn launch_leased(&mut self, command: impl AsyncFnOnce(&SimWorld, Lease) -> Result<()> + 'static) {
        self.launch(async |world| leased(world, async |lease| command(world, lease).await).await);
    }

    async fn await_commands(&mut self) {
        while self.commands.join_next().await.is_some() {}
    }

    fn launch_random_command(&mut self) {
        let cluster = self.cluster.clone();
        let name = table_name(cluster.random_below(2));
        let copies = u8::from(self.allows_disk_loss) + cluster.random_below(2) as u8;
        match cluster.random_below(16) {
            0..2 => self.launch_write(name, 1 + cluster.random_below(4), WriteKind::Put { copies }),
            2..8 => self.launch_appends(&name, 1),
            8..10 => self.launch_appends(&name, 5),
            10..12 => self.launch_leased(async move |world, lease| {
                edits::alter(world, lease, &name, &[Setting::Copies(Some(copies))]).await
            }),
            12 if cluster.one_in(2) => self.launch_drop_with_catalogue_full(name),
            12 => self.launch_drop(name),
            13 => self.launch_leased(async move |world, _| {
                let leaver = format!("w{}", cluster.random_below(HOSTS));
                Removal::check(world, &[leaver]).await?.begin(world).await?;
                Ok(())
            }),
            14 => self.launch_leased(async |world, _| {
                admin::scrub(world).await?;
                Ok(())
            }),
            _ => self.launch_leased(async |world, _| run_recovery(world).await),
        }
    }

    fn launch_write(&mut self, name: TableName, row_count: usize, kind: WriteKind) {
        let rows = self.next_row..self.next_row + row_count as u64;
        self.next_row = rows.end;
        let promises = self.promises.clone();
        self.launch_leased(async move |world, lease| {
            let table = write_rows(world, lease, &name, rows.clone(), kind).await?;
            world.cluster.story.tell(|| format!("writes {rows:?} are acknowledged"));
            promises.borrow_mut().written.extend(rows.map(|row| (row, table)));
            Ok(())
        });
    }

    fn launch_appends(&mut self, name: &TableName, count: usize) {
        for _ in 0..count {
            self.launch_write(name.clone(), 1, WriteKind::Append);
        }
    }

    fn launch_drop(&mut self, name: TableName) {
        let promises = self.promises.clone();
        let allows_disk_loss = self.allows_disk_loss;
        self.launch_leased(async move |world, lease| {
            let draft = Draft::open(world, lease).await?;
            let table = drop_table(world, &draft, &name).await?;
            let may_be_undone = had_single_witness(world, &draft.overview).await? && allows_disk_loss;
            if !may_be_undone {
                promises.borrow_mut().dropped.extend(table);
            }
            Ok(())
        });
    }

    /// The catalogue gets room again at the next step, which may be in the middle of the drop.
    fn launch_drop_with_catalogue_full(&mut self, name: TableName) {
        self.cluster.story.tell(|| format!("FAULT: the catalogue is full, and {name} is dropped"));
        self.cluster.catalogue.is_full.set(true);
        let promises = self.promises.clone();
        let allows_disk_loss = self.allows_disk_loss;
        self.launch(async move |world| {
            let before = Overview::read(world).await?;
            let table = edits::drop_through_workers(world, &name).await?;
            let may_be_undone = allows_disk_loss && had_single_witness(world, &before).await?;
            if !may_be_undone {
                promises.borrow_mut().dropped.insert(table);
            }
            Ok(())
        });
    }

    fn inject_random_fault(&mut self) {
        let cluster = self.cluster.clone();
        let host = cluster.random_below(HOSTS);
        let strike = |event: &str, change: fn(&mut SimHost)| {
            cluster.story.tell(|| format!("FAULT: w{host} {event}"));
            change(&mut cluster.hosts.borrow_mut()[host]);
        };
        let may_lose_disk = self.allows_disk_loss && !self.has_lost_disk;
        match cluster.random_below(14) {
            0..2 => strike("is killed", SimHost::kill),
            2..6 => {
                strike("restarts", SimHost::clear_faults);
                cluster.start(host);
            }
            6 => strike("is cut off", |host| host.is_cut_off = true),
            7 => strike("is full", |host| host.is_full = true),
            8 => cluster.catalogue.is_down.set(true),
            9 if may_lose_disk => {
                self.has_lost_disk = true;
                strike("is wiped", |host| *host = SimHost::default());
            }
            10 if may_lose_disk => {
                self.has_lost_disk = true;
                strike("rots", |host| {
                    for rows in host.disk.borrow_mut().copies.values_mut() {
                        rows.push(0);
                    }
                });
            }
            11..13 => {
                cluster.story.tell(|| format!("snapshot {}", self.snapshots.len()));
                self.snapshots.push(cluster.catalogue.snapshot());
            }
            13 if self.may_restore => self.restore(cluster.random_below(self.snapshots.len())),
            _ => {}
        }
    }

    /// Takes the catalogue back to a snapshot, and has someone run a recovery soon after.
    fn restore(&mut self, snapshot: usize) {
        self.cluster.story.tell(|| format!("FAULT: the catalogue goes back to snapshot {snapshot}"));
        self.cluster.catalogue.restore(self.snapshots[snapshot].clone());
        self.may_restore = false;
        let pause = self.cluster.random_time(4000);
        self.launch_leased(async move |world, _| {
            sleep(pause).await;
            run_recovery(world).await
        });
    }

    fn empty_the_catalogue(&self) {
        self.cluster.story.tell(|| "FAULT: the catalogue is emptied, and w0 is wiped if that is allowed".into());
        self.cluster.catalogue.restore(Memory::default());
        if self.allows_disk_loss {
            self.cluster.hosts.borrow_mut()[0] = SimHost::default();
        }
    }

    /// Has the catalogue lose a committed merge, which chance alone hardly ever does.
    async fn lose_a_merge(&mut self) {
        let cluster = self.cluster.clone();
        let name = table_name(0);
        self.append_until_merged(&name).await;
        let longest_ms = cluster.pick(&[1, 30, 300]);
        sleep(cluster.random_time(longest_ms)).await;

        // With all who know of the merge down, new workers carry the other history on.
        let diverges = !cluster.one_in(4);
        if diverges {
            cluster.story.tell(|| "FAULT: every worker is killed".into());
            for host in cluster.hosts.borrow_mut().iter_mut() {
                host.kill();
            }
        }
        let snapshots_back = cluster.random_below(self.snapshots.len().min(4));
        self.restore(self.snapshots.len() - 1 - snapshots_back);
        if diverges {
            for host in FIRST_WORKERS..HOSTS {
                cluster.start(host);
            }
            sleep(LEASE_LENGTH + Duration::from_secs(2)).await;
            self.launch_appends(&name, cluster.random_below(8));
            sleep(Duration::from_secs(3)).await;
        }
    }

    /// Writes eight parts on a sound network, with a snapshot after each, and waits up to 3 s for their merge.
    async fn append_until_merged(&mut self, name: &TableName) {
        let losses_per_thousand = self.cluster.losses_per_thousand.replace(0);
        sleep(Duration::from_secs(2)).await;
        for part in 0..8 {
            let kind = if part == 0 { WriteKind::Put { copies: 1 } } else { WriteKind::Append };
            self.launch_write(name.clone(), 1, kind);
            self.await_commands().await;
            self.snapshots.push(self.cluster.catalogue.snapshot());
        }
        for _ in 0..600 {
            // Only a merge makes a segment with several rows.
            let heads = self.cluster.catalogue.heads();
            if heads.iter().flat_map(|head| &head.parts).any(|part| part.data_bytes > part.segments.into()) {
                break;
            }
            sleep(Duration::from_millis(5)).await;
        }
        self.cluster.losses_per_thousand.set(losses_per_thousand);
    }

    /// Returns how many bytes the pool has moved.
    async fn heal_and_audit(&mut self) -> Result<u64> {
        self.clear_faults();
        self.await_commands().await;
        sleep(Duration::from_secs(4)).await;
        let world = self.world();
        if self.cluster.catalogue.restores.get() > 0 || Overview::read(&world).await?.freeze.is_some() {
            run_recovery(&world).await?;
        }
        admin::scrub(&world).await?;
        let view = await_rest(&world).await?;
        audit(&self.cluster, &view, &self.promises.borrow())?;
        Ok(view.overview.bytes_moved)
    }

    /// Ends every fault, and starts each host that is not running.
    fn clear_faults(&self) {
        let cluster = &self.cluster;
        cluster.story.tell(|| "all is healed".into());
        cluster.losses_per_thousand.set(0);
        cluster.catalogue.is_down.set(false);
        cluster.catalogue.is_full.set(false);
        cluster.hosts.borrow_mut().resize_with(HOSTS + SPARE_HOSTS, SimHost::default);
        for host in 0..HOSTS + SPARE_HOSTS {
            cluster.hosts.borrow_mut()[host].clear_faults();
            if cluster.hosts.borrow()[host].process.is_none() {
                cluster.start(host);
            }
        }
    }
}

/// Returns the catalogue once nothing is left to move, and it has no intent and no retirement.
async fn await_rest(world: &SimWorld) -> Result<View> {
    let last_message = RefCell::new(String::new());
    let settling = async {
        loop {
            admin::wait(world, &|message| *last_message.borrow_mut() = message).await?;
            let view = View::read(world).await?;
            if view.intents.is_empty() && view.retirements.is_empty() {
                return Ok(view);
            }
            sleep(Duration::from_millis(300)).await;
        }
    };
    let outcome = timeout(Duration::from_secs(200), settling).await;
    outcome.with_context(|| format!("it never came to rest: {}", last_message.borrow()))?
}
