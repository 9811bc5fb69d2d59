//! Runs the pool's real logic through seeded schedules of commands and faults, on a virtual clock.
//! Then it heals everything, and demands that nothing acknowledged is lost and nothing is left over.

mod scenes;
mod story;
mod world;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{sleep, timeout};

use world::{Data, Host, Sim, Wire, contents};

use super::admin::{self, Removal};
use super::catalogue::{MOST_OPS, Memory, Txn, keys};
use super::commit::{Draft, Upload};
use super::plan::Placer;
use super::records::{CopyName, Head, Holder, Id, Part, Segment, SegmentId, StoredMeta};
use super::settings::{Policy, Setting, TableName};
use super::table::edits;
use super::view::{Overview, View};
use super::world::LEASE_LENGTH;
use super::{World, leased, recover};

/// `PTS_SEEDS=FIRST..END` runs others. A single one prints its story.
const SEEDS: std::ops::Range<u64> = 0..2000;
const HOSTS: usize = 5;
const FIRST_WORKERS: usize = 3;
const STEPS: usize = 30;

/// What commands were told had happened.
#[derive(Default)]
struct Promises {
    /// Each write's number, and its table.
    written: BTreeMap<u64, Id>,
    dropped: BTreeSet<Id>,
}

struct Run {
    sim: Rc<Sim>,
    promises: Rc<RefCell<Promises>>,
    commands: JoinSet<()>,
    snapshots: Vec<Memory>,
    writes: u64,
    /// One disk may be wiped or rot, and then every table has a spare copy.
    may_destroy: bool,
    fewest_copies: u8,
    may_restore: bool,
}

/// A put or an append. Returns the table that it went to.
async fn write(
    wire: &Wire,
    lease: i64,
    name: &TableName,
    numbers: std::ops::Range<u64>,
    put_copies: Option<u8>,
) -> Result<Id> {
    let old = wire.get(&keys::head(name)).await?;
    let (copies, draft) =
        (put_copies.or(old.as_ref().map(|old| old.copies)).context("no such table")?, Draft::open(wire, lease).await?);
    let (mut placer, mut upload, intent) = (Placer::new(draft.overview.active()), Upload::default(), draft.id);
    for (index, number) in (0..).zip(numbers) {
        let copy = CopyName { segment: SegmentId { part: intent, index }, intent, contents: contents(&vec![number]) };
        let mut holders = Vec::new();
        while holders.len() <= copies.into() {
            let worker = placer
                .choose(copy.segment, &holders)
                .and_then(|id| draft.overview.roster.contact(id))
                .context("too few workers")?;
            match wire
                .call(&worker, async move |keeper, wire| {
                    keeper.admit(wire, intent, vec![(vec![number], copy)], &[], None).await
                })
                .await
            {
                Ok(()) => holders.push(worker.id),
                Err(_) => {
                    placer.rule_out(worker.id);
                    upload.strays.push((worker.id, copy));
                }
            }
        }
        upload.segments.push(Segment {
            contents: copy.contents,
            holders: holders.into_iter().map(|worker| Holder::new(worker, intent)).collect(),
        });
    }
    let part = Part {
        id: intent,
        listing_segments: 0,
        segments: upload.segments.len() as u32,
        data_bytes: upload.segments.len() as u64,
    };
    let table = old.filter(|_| put_copies.is_none()).map_or_else(|| wire.fresh_id(), |old| old.table);
    let fresh = Head {
        name: name.clone(),
        table,
        version: 0,
        is_dir: false,
        meta: StoredMeta::default(),
        copies,
        policy: Policy::Defer,
        parts: Vec::new(),
    };
    draft
        .commit(wire, name, upload, async |now| {
            let mut head = if put_copies.is_some() {
                &fresh
            } else {
                now.filter(|now| now.table == table).context("it was replaced")?
            }
            .clone();
            head.parts.push(part);
            Ok(Some(head))
        })
        .await
        .map(|()| table)
}

/// A drop does not wait for workers that are down, so with one up, one wipe can undo it.
async fn was_alone(wire: &Wire, before: Overview) -> Result<bool> {
    Ok([before, Overview::read(wire).await?].iter().any(|overview| overview.active().count() < 2))
}

impl Run {
    fn wire(&self) -> Wire {
        Wire { sim: self.sim.clone(), host: None }
    }

    /// While there are faults, one command in five is killed at some moment.
    fn command_life(&self) -> Duration {
        Duration::from_millis(if self.sim.below(5) == 0 && self.sim.loss.get() > 0 {
            self.sim.below(300) as u64
        } else {
            60_000
        })
    }

    fn launch(&mut self, command: impl AsyncFnOnce(&Wire, i64) -> Result<()> + 'static) {
        let wire = self.wire();
        let life = self.command_life();
        self.commands.spawn_local(async move {
            drop(timeout(life, leased(&wire, async |lease| command(&wire, lease).await)).await)
        });
    }

    fn write(&mut self, name: TableName, segments: usize, put_copies: Option<u8>) {
        let (numbers, promises) = (self.writes..self.writes + segments as u64, self.promises.clone());
        self.writes = numbers.end;
        self.launch(async move |wire, lease| {
            let table = write(wire, lease, &name, numbers.clone(), put_copies).await?;
            wire.sim.tell(|| format!("writes {numbers:?} are acknowledged"));
            promises.borrow_mut().written.extend(numbers.map(|number| (number, table)));
            Ok(())
        });
    }

    /// The catalogue gets room again at the next step, which may be in the middle of the drop.
    fn drop_with_catalogue_full(&mut self, name: TableName) {
        self.sim.tell(|| format!("FAULT: the catalogue is full, and {name} is dropped"));
        self.sim.is_catalogue_full.set(true);
        let wire = self.wire();
        let promises = self.promises.clone();
        let may_destroy = self.fewest_copies > 0;
        let dropping = async move {
            let before = Overview::read(&wire).await?;
            let table = edits::drop_through_workers(&wire, &name).await?;
            if !(may_destroy && was_alone(&wire, before).await?) {
                promises.borrow_mut().dropped.insert(table);
            }
            anyhow::Ok(())
        };
        let life = self.command_life();
        self.commands.spawn_local(async move { drop(timeout(life, dropping).await) });
    }

    fn command(&mut self) {
        let (sim, promises) = (self.sim.clone(), self.promises.clone());
        let (name, copies): (TableName, _) =
            (format!("sim.t{}", sim.below(2)).parse().unwrap(), self.fewest_copies + sim.below(2) as u8);
        let may_destroy = self.fewest_copies > 0;
        match sim.below(16) {
            0..2 => self.write(name, 1 + sim.below(4), Some(copies)),
            2..8 => self.write(name, 1, None),
            8..10 => (0..5).for_each(|_| self.write(name.clone(), 1, None)),
            10..12 => self.launch(async move |wire, lease| {
                edits::alter(wire, lease, &name, &[Setting::Copies(Some(copies))]).await
            }),
            12 if sim.below(2) == 0 => self.drop_with_catalogue_full(name),
            12 => self.launch(async move |wire, lease| {
                let (mut table, draft) = (None, Draft::open(wire, lease).await?);
                draft
                    .commit(wire, &name, Upload::default(), async |old| {
                        table = Some(old.context("no such table")?.table);
                        Ok(None)
                    })
                    .await?;
                let is_alone = was_alone(wire, draft.overview).await?;
                promises.borrow_mut().dropped.extend(table.filter(|_| !(may_destroy && is_alone)));
                Ok(())
            }),
            13 => self.launch(async move |wire, _| {
                Removal::check(wire, &[format!("w{}", sim.below(HOSTS))]).await?.begin(wire).await.map(drop)
            }),
            14 => self.launch(async |wire, _| admin::scrub(wire).await.map(drop)),
            _ => self.launch(async |wire, _| recover(wire, false).await.map(drop)),
        }
    }

    fn fault(&mut self) {
        let (sim, number) = (self.sim.clone(), self.sim.below(HOSTS));
        let with_host = |what: &str, change: fn(&mut Host)| {
            sim.tell(|| format!("FAULT: w{number} {what}"));
            change(&mut sim.hosts.borrow_mut()[number]);
        };
        match sim.below(14) {
            0..2 => with_host("is killed", |host| host.running = None),
            2..6 => {
                with_host("restarts", |host| (host.is_cut_off, host.is_full) = (false, false));
                sim.start(number);
            }
            6 => with_host("is cut off", |host| host.is_cut_off = true),
            7 => with_host("is full", |host| host.is_full = true),
            8 => sim.is_catalogue_down.set(true),
            9 if std::mem::take(&mut self.may_destroy) => with_host("is wiped", |host| *host = Host::default()),
            10 if std::mem::take(&mut self.may_destroy) => {
                with_host("rots", |host| host.platter.borrow_mut().copies.values_mut().for_each(|data| data.push(0)))
            }
            11..13 => {
                sim.tell(|| format!("snapshot {}", self.snapshots.len()));
                self.snapshots.push(sim.catalogue.borrow().clone());
            }
            13 if self.may_restore => {
                self.restore(sim.below(self.snapshots.len()));
            }
            _ => {}
        }
    }

    /// Someone runs a recovery soon after.
    fn restore(&mut self, snapshot: usize) {
        self.sim.tell(|| format!("FAULT: the catalogue goes back to snapshot {snapshot}"));
        self.sim.catalogue.replace(self.snapshots[snapshot].clone());
        self.sim.restores.update(|count| count + 1);
        self.may_restore = false;
        let pause = Duration::from_millis(self.sim.below(4000) as u64);
        self.launch(async move |wire, _| {
            sleep(pause).await;
            recover(wire, false).await.map(drop)
        });
    }

    /// Appends until a merge is committed, and then has the catalogue lose it. Chance alone hardly ever does.
    async fn lose_a_merge(&mut self) {
        let sim = self.sim.clone();
        let name: TableName = "sim.t0".parse().unwrap();
        let has_merged =
            || sim.heads().iter().flat_map(|head| &head.parts).any(|part| part.data_bytes > part.segments.into());
        let loss = sim.loss.replace(0);
        sleep(Duration::from_secs(2)).await;
        for number in 0..8 {
            self.write(name.clone(), 1, (number == 0).then_some(1));
            while self.commands.join_next().await.is_some() {}
            self.snapshots.push(sim.catalogue.borrow().clone());
        }
        for _ in (0..600).take_while(|_| !has_merged()) {
            sleep(Duration::from_millis(5)).await;
        }
        sim.loss.set(loss);
        let longest_ms = [1, 30, 300][sim.below(3)];
        sleep(Duration::from_millis(sim.below(longest_ms) as u64)).await;
        // With all who know of the merge down, new workers carry the other history on.
        let diverges = sim.below(4) > 0;
        if diverges {
            sim.tell(|| "FAULT: every worker is killed".into());
            sim.hosts.borrow_mut().iter_mut().for_each(|host| host.running = None);
        }
        self.restore(self.snapshots.len() - 1 - sim.below(self.snapshots.len().min(4)));
        if diverges {
            (FIRST_WORKERS..HOSTS).for_each(|number| sim.start(number));
            sleep(LEASE_LENGTH + Duration::from_secs(2)).await;
            (0..sim.below(8)).for_each(|_| self.write(name.clone(), 1, None));
            sleep(Duration::from_secs(3)).await;
        }
    }

    async fn heal(&mut self) -> Result<View> {
        let (sim, wire) = (self.sim.clone(), self.wire());
        sim.tell(|| "all is healed".into());
        sim.loss.set(0);
        sim.is_catalogue_down.set(false);
        sim.is_catalogue_full.set(false);
        // With spares, so that the removals leave enough.
        sim.hosts.borrow_mut().resize_with(HOSTS + 2, Host::default);
        sim.hosts.borrow_mut().iter_mut().for_each(|host| (host.is_cut_off, host.is_full) = (false, false));
        let stopped: Vec<_> = (0..HOSTS + 2).filter(|&number| sim.hosts.borrow()[number].running.is_none()).collect();
        stopped.into_iter().for_each(|number| sim.start(number));
        while self.commands.join_next().await.is_some() {}
        sleep(Duration::from_secs(4)).await;
        if sim.restores.get() > 0 || Overview::read(&wire).await?.freeze.is_some() {
            recover(&wire, false).await?;
        }
        admin::scrub(&wire).await?;
        let why = RefCell::new(String::new());
        let is_at_rest = |view: &View| view.intents.is_empty() && view.retirements.is_empty();
        let settling = async {
            loop {
                admin::wait(&wire, &|now| drop(why.replace(now))).await?;
                if let view = View::read(&wire).await?
                    && is_at_rest(&view)
                {
                    return Ok(view);
                }
                sleep(Duration::from_millis(300)).await;
            }
        };
        timeout(Duration::from_secs(200), settling)
            .await
            .with_context(|| format!("it never came to rest: {}", why.borrow()))?
    }

    /// Returns how many bytes were moved.
    async fn heal_and_audit(&mut self) -> Result<u64> {
        let view = self.heal().await?;
        self.audit(&view).map(|()| view.overview.bytes_moved)
    }

    fn audit(&self, view: &View) -> Result<()> {
        let (mut disks, mut known, mut found) = (BTreeMap::<_, Data>::new(), BTreeSet::new(), BTreeSet::new());
        for host in self.sim.hosts.borrow().iter() {
            let platter = host.platter.borrow();
            disks.extend(platter.copies.iter().map(|(copy, data)| ((platter.id, *copy), data.clone())));
            known.extend(platter.memory.heads.iter().flat_map(|head| &head.parts).map(|part| (platter.id, part.id)));
        }
        for (head, id, segment) in view.live_segments() {
            let copies: Vec<_> = segment
                .holders
                .iter()
                .filter_map(|holder| disks.remove(&(holder.worker, segment.copy(id, holder))))
                .collect();
            ensure!(
                copies.len() == head.holders_wanted() && copies.iter().all(|data| contents(data) == segment.contents),
                "{} has {copies:?}",
                head.name
            );
            ensure!(
                segment.holders.iter().all(|holder| known.contains(&(holder.worker, id.part))),
                "a holder of {:.4} has no head that lists it",
                id.part
            );
            let part = head.parts.iter().find(|part| part.id == id.part).context("a segment has no part")?;
            let rows = copies[0].iter().rev().take(part.data_bytes as usize);
            ensure!(rows.copied().all(|number| found.insert(number)), "{} repeats a write", head.name);
        }
        disks.retain(|(worker, _), _| !view.overview.roster.members[worker].is_removed());
        ensure!(
            disks.is_empty() && view.live_segments().count() == view.segments.len(),
            "space has leaked: {:?}",
            disks.values()
        );
        let promises = self.promises.borrow();
        for (number, table) in &promises.written {
            ensure!(
                found.contains(number) || self.sim.dropped_tables.borrow().contains(table),
                "write {number} is lost"
            );
        }
        ensure!(view.heads.values().all(|head| !promises.dropped.contains(&head.table)), "a dropped table is back");
        Ok(())
    }
}

/// Returns how many writes were acknowledged, how many copies unlinked, and how many bytes moved.
async fn simulate(seed: u64, is_told: bool) -> Result<[u64; 3]> {
    let mut sim = Sim::default();
    sim.told_since = is_told.then(tokio::time::Instant::now);
    let sim = Rc::new(sim);
    sim.random.borrow_mut().seed(seed);
    sim.hosts.borrow_mut().resize_with(HOSTS, Host::default);
    let may_destroy = sim.below(2) == 0;
    let mut run = Run {
        sim: sim.clone(),
        promises: Rc::default(),
        commands: JoinSet::new(),
        snapshots: vec![Memory::default()],
        writes: 1,
        may_destroy,
        fewest_copies: may_destroy.into(),
        may_restore: sim.below(2) == 0,
    };
    admin::configure(&run.wire(), |settings| {
        settings.repair_after = Duration::from_secs(1);
        Ok(())
    })
    .await?;
    (0..FIRST_WORKERS).for_each(|number| sim.start(number));
    sleep(Duration::from_millis(400)).await;
    ["sim.t0", "sim.t1"].into_iter().for_each(|name| run.write(name.parse().unwrap(), 3, Some(1)));
    sim.loss.set([1, 10, 50][sim.below(3)]);
    if run.may_restore && seed.is_multiple_of(4) {
        run.lose_a_merge().await;
    }
    for _ in 0..STEPS {
        let longest_ms = [30, 300, 2000][sim.below(3)];
        sleep(Duration::from_millis(sim.below(longest_ms) as u64)).await;
        sim.is_catalogue_down.set(false);
        sim.is_catalogue_full.set(false);
        if sim.below(2) == 0 { run.command() } else { run.fault() }
    }
    let mut outcome = run.heal_and_audit().await;
    if outcome.is_ok() && sim.below(4) == 0 {
        // Once at rest, the pool must be as safe as a new one.
        sim.tell(|| "FAULT: the catalogue is emptied, and w0 is wiped if that is allowed".into());
        sim.catalogue.take();
        sim.restores.update(|count| count + 1);
        if may_destroy {
            sim.hosts.borrow_mut()[0] = Host::default();
        }
        outcome = run.heal_and_audit().await.and(outcome);
    }
    // The hosts and the simulation own each other.
    drop(sim.hosts.take());
    ensure!(sim.violations.borrow().is_empty(), "{:?}", sim.violations.borrow());
    Ok([run.promises.borrow().written.len() as u64, sim.unlinks.get() as u64, outcome?])
}

#[test]
fn no_schedule_of_faults_loses_an_acknowledged_write_or_leaks_a_copy() {
    let chosen = std::env::var("PTS_SEEDS")
        .ok()
        .and_then(|text| text.split_once("..").map(|(first, end)| first.parse().unwrap()..end.parse().unwrap()));
    let (seeds, mut totals, mut failures) = (chosen.unwrap_or(SEEDS), [0; 3], Vec::new());
    for seed in seeds.clone() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        match LocalSet::new().block_on(&runtime, simulate(seed, seeds.end - seeds.start == 1)) {
            Ok(counts) => totals = std::array::from_fn(|index| totals[index] + counts[index]),
            Err(error) => failures.push(format!("seed {seed}: {error:#}")),
        }
    }
    assert!(failures.is_empty(), "{} failed: {:#?}", failures.len(), &failures[..failures.len().min(20)]);
    assert!(totals.iter().all(|total| *total >= 3 * (seeds.end - seeds.start)), "too little happened: {totals:?}");
}

#[tokio::test(start_paused = true)]
async fn a_catalogue_of_many_pages_is_read_whole() {
    let wire = Wire { sim: Rc::default(), host: None };
    // Parts of every size, so that pages end both inside a slice and at its edge.
    let parts = [1, 100, 4999, 5000, 5001, 11_000].map(|segments| Part {
        id: wire.fresh_id(),
        listing_segments: 0,
        segments,
        data_bytes: 0,
    });
    let (ids, segment): (BTreeSet<_>, _) = (
        parts.iter().flat_map(Part::segment_ids).collect(),
        Segment { contents: contents(&Vec::new()), holders: Vec::new() },
    );
    for some in Vec::from_iter(&ids).chunks(MOST_OPS) {
        wire.attempt(some.iter().fold(Txn::default(), |txn, id| txn.put(&keys::segment(**id), &segment)))
            .await
            .unwrap();
    }
    let mut seen = Vec::new();
    wire.scan_records(|entry| {
        seen.extend(keys::segment_id(&entry.key));
        Ok(())
    })
    .await
    .unwrap();
    seen.sort_unstable();
    assert!(seen == Vec::from_iter(ids));
}
