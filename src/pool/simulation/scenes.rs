//! Single schedules that chance seldom finds, on the same simulated workers.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::LocalSet;
use tokio::time::sleep;

use super::world::{Host, Sim, Wire};
use super::write;
use crate::pool::catalogue::{Memory, Txn, keys};
use crate::pool::records::{Head, Id, Intent, Phase, Receipt};
use crate::pool::settings::TableName;
use crate::pool::status::status;
use crate::pool::view::View;
use crate::pool::{World, admin, leased, recover};

const SETTLING_TIME: Duration = Duration::from_secs(12);

fn play(scene: impl AsyncFnOnce(&Wire)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let sim = Rc::new(Sim::default());
        sim.random.borrow_mut().seed(1);
        sim.hosts.borrow_mut().resize_with(2, Host::default);
        sim.start(0);
        sleep(SETTLING_TIME).await;
        scene(&Wire { sim: sim.clone(), host: None }).await;
        // The hosts and the simulation own each other.
        drop(sim.hosts.take());
    });
}

fn name() -> TableName {
    "sim.t".parse().unwrap()
}

/// Row 0 makes the table, and each other row is an append. Nothing is merged meanwhile.
async fn add_rows(wire: &Wire, rows: std::ops::Range<u64>) {
    set_paused(wire, true).await;
    for row in rows {
        leased(wire, async |lease| write(wire, lease, &name(), row..row + 1, (row == 0).then_some(0)).await)
            .await
            .unwrap();
    }
}

async fn set_paused(wire: &Wire, is_paused: bool) {
    let edit = |settings: &mut crate::pool::settings::Settings| {
        settings.is_paused = is_paused;
        Ok(())
    };
    admin::configure(wire, edit).await.unwrap();
}

async fn head(wire: &Wire) -> Head {
    wire.get(&keys::head(&name())).await.unwrap().unwrap()
}

async fn merge(wire: &Wire) {
    set_paused(wire, false).await;
    sleep(5 * SETTLING_TIME).await;
    assert_eq!(head(wire).await.parts.len(), 1);
}

/// Each table's rows, as a `get` would give them. Those of a table that was set aside are under `true`.
async fn rows(wire: &Wire) -> BTreeMap<bool, Vec<u64>> {
    let view = View::read(wire).await.unwrap();
    let mut rows: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (head, id, segment) in view.live_segments() {
        let hosts = wire.sim.hosts.borrow();
        let holder = segment.holders.first().expect("every segment has a holder");
        let host = hosts.iter().find(|host| host.platter.borrow().id == holder.worker).unwrap();
        let data = &host.platter.borrow().copies[&segment.copy(id, holder)];
        let part = head.parts.iter().find(|part| part.id == id.part).unwrap();
        rows.entry(head.name.is_set_aside()).or_default().extend(&data[data.len() - part.data_bytes as usize..]);
    }
    rows
}

/// Has w0 hold `rows`, and w1 a copy of each that the catalogue lists. Returns that catalogue, with w1 stopped.
async fn snapshot_with_a_second_holder(wire: &Wire, rows: std::ops::Range<u64>) -> Memory {
    add_rows(wire, rows).await;
    wire.sim.start(1);
    sleep(SETTLING_TIME).await;
    wire.sim.hosts.borrow_mut()[1].running = None;
    sleep(SETTLING_TIME).await;
    let mut snapshot = wire.sim.catalogue.borrow().clone();
    let view = View::read(wire).await.unwrap();
    let hosts = wire.sim.hosts.borrow();
    let mut second = hosts[1].platter.borrow_mut();
    second.copies = hosts[0].platter.borrow().copies.clone();
    second.memory.heads = hosts[0].platter.borrow().memory.heads.clone();
    let mut txn = Txn::default();
    for (id, mut segment) in view.segments {
        segment.holders[0].worker = second.id;
        txn = txn.put(&keys::segment(id), &segment);
    }
    snapshot.transact(txn, |_| Ok(())).unwrap();
    snapshot
}

/// Rows 0 to 3 are in both histories. w0 alone goes on with rows from 100, and w1 alone with rows from 200.
/// Returns the rows after a recovery, which a second recovery must leave as they are.
async fn two_histories(wire: &Wire, appends: [u64; 2], merges: [bool; 2]) -> BTreeMap<bool, Vec<u64>> {
    let snapshot = snapshot_with_a_second_holder(wire, 0..4).await;
    for host in 0..2 {
        if host == 1 {
            wire.sim.hosts.borrow_mut()[0].running = None;
            wire.sim.catalogue.replace(snapshot.clone());
            wire.sim.restores.set(1);
            wire.sim.start(1);
            sleep(SETTLING_TIME).await;
        }
        let first = 100 * (1 + host as u64);
        add_rows(wire, first..first + appends[host]).await;
        if merges[host] {
            merge(wire).await;
        }
    }
    set_paused(wire, true).await;
    wire.sim.start(0);
    sleep(SETTLING_TIME).await;
    recover(wire, false).await.unwrap();
    sleep(SETTLING_TIME).await;
    let recovered = rows(wire).await;
    wire.sim.catalogue.take();
    sleep(SETTLING_TIME).await;
    recover(wire, false).await.unwrap();
    assert_eq!(rows(wire).await, recovered);
    recovered
}

#[test]
fn a_recovery_keeps_each_row_once_whichever_histories_merged_it() {
    for merges in [[true, false], [false, true], [true, true]] {
        for appends in [[4, 7], [7, 4]] {
            play(async |wire| {
                let own = [Vec::from_iter(100..100 + appends[0]), Vec::from_iter(200..200 + appends[1])];
                let longer = usize::from(appends[1] > appends[0]);
                let expected = [(false, [&[0, 1, 2, 3], &own[longer][..]].concat()), (true, own[1 - longer].clone())];
                assert_eq!(two_histories(wire, appends, merges).await, expected.into(), "{merges:?} {appends:?}");
            });
        }
    }
}

#[test]
fn a_table_whose_parts_a_lost_merge_unlinked_is_read_from_the_merged_part() {
    play(async |wire| {
        add_rows(wire, 0..8).await;
        let mut unmerged = head(wire).await;
        merge(wire).await;
        // As if the restored table had been altered a few times before the recovery.
        unmerged.version += 5;
        wire.attempt(Txn::default().put(&keys::head(&name()), &unmerged)).await.unwrap();
        recover(wire, false).await.unwrap();
        assert_eq!(rows(wire).await, [(false, Vec::from_iter(0..8))].into());
    });
}

#[test]
fn no_intent_has_a_part_retired_that_a_table_lists() {
    play(async |wire| {
        add_rows(wire, 0..2).await;
        let parts = head(wire).await.parts;
        let receipt = Receipt {
            name: name(),
            previous: None,
            witnesses: Vec::new(),
            missed: Some(Vec::new()),
            quorum: 1,
            has_new_data: false,
            dropped_table: None,
            obsolete_parts: vec![parts[0].id],
            strays: Vec::new(),
        };
        for (id, phase) in [(Id([1; 16]), Phase::Committed(receipt)), (parts[1].id, Phase::Aborted)] {
            let intent = Intent { roster_version: 1, target: None, phase };
            wire.attempt(Txn::default().put(&keys::intent(id), &intent)).await.unwrap();
        }
        sleep(SETTLING_TIME).await;
        assert!(View::read(wire).await.unwrap().intents.is_empty());
        assert_eq!(rows(wire).await, [(false, vec![0, 1])].into());
    });
}

#[test]
fn a_refused_compaction_shows_in_the_status_until_one_succeeds() {
    play(async |wire| {
        let problems_after_a_busy_time = async || {
            for _ in 0..2 {
                for _ in 0..1100 {
                    wire.attempt(Txn::default().put(&keys::demand(), &wire.fresh_id())).await.unwrap();
                }
                sleep(Duration::from_secs(130)).await;
            }
            status(wire).await.unwrap().catalogue_problems
        };
        wire.sim.refuses_compaction.set(true);
        let problems = problems_after_a_busy_time().await;
        assert!(
            matches!(&problems[..], [problem] if problem.contains("cannot be compacted") && problem.contains("denied"))
        );
        wire.sim.refuses_compaction.set(false);
        assert_eq!(problems_after_a_busy_time().await, [""; 0]);
    });
}

#[test]
fn counters_at_their_limits_in_the_catalogue_cause_no_panic() {
    play(async |wire| {
        add_rows(wire, 0..1).await;
        let mut view = View::read(wire).await.unwrap();
        view.overview.roster.version = u64::MAX;
        view.overview.settings.version = u64::MAX;
        let head = Head { version: u64::MAX, ..head(wire).await };
        let txn = Txn::default().put(&keys::roster(), &view.overview.roster).put(&keys::head(&name()), &head);
        wire.attempt(txn.put(&keys::settings(), &view.overview.settings)).await.unwrap();
        add_rows(wire, 1..2).await;
        let worker = wire.sim.hosts.borrow()[0].platter.borrow().id;
        wire.attempt(Txn::default().put(&keys::epoch(worker), &u64::MAX)).await.unwrap();
        sleep(SETTLING_TIME).await;
        let error = admin::scrub(wire).await.unwrap().workers.remove(0).damaged.unwrap_err();
        assert!(error.to_string().contains("impossible"), "{error}");
        assert_eq!(rows(wire).await, [(false, vec![0, 1])].into());
    });
}
