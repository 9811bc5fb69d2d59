//! Single schedules that chance seldom finds, on the same simulated workers.

use std::ops::Range;
use std::time::Duration;

use tokio::time::sleep;

use super::cluster::{Cluster, Rows, SimWorld, run_on_paused_clock};
use super::commands::{WriteKind, run_recovery, write_rows};
use super::story::Story;
use crate::pool::admin;
use crate::pool::catalogue::{Memory, Txn, keys};
use crate::pool::records::{Head, Id, Intent, Phase, Receipt};
use crate::pool::settings::{Settings, TableName};
use crate::pool::status::status;
use crate::pool::view::{LiveSegment, View};
use crate::pool::world::{World, leased};

const SETTLING_TIME: Duration = Duration::from_secs(12);

/// Plays a scene on two hosts, of which only w0 is started.
fn play(scene: impl AsyncFnOnce(&SimWorld)) {
    run_on_paused_clock(async {
        let cluster = Cluster::new(1, 2, Story::default());
        cluster.start(0);
        sleep(SETTLING_TIME).await;
        scene(&SimWorld::of_client(&cluster)).await;
        cluster.shut_down();
    });
}

fn name() -> TableName {
    "sim.t".parse().unwrap()
}

/// Row 0 makes the table, and each other row is an append. The pool is paused, so that nothing is merged.
async fn add_rows(world: &SimWorld, rows: Range<u64>) {
    pause(world).await;
    for row in rows {
        let kind = if row == 0 { WriteKind::Put { copies: 0 } } else { WriteKind::Append };
        leased(world, async |lease| write_rows(world, lease, &name(), row..row + 1, kind).await).await.unwrap();
    }
}

async fn configure(world: &SimWorld, edit: fn(&mut Settings)) {
    let infallible_edit = |settings: &mut Settings| {
        edit(settings);
        Ok(())
    };
    admin::configure(world, infallible_edit).await.unwrap();
}

async fn pause(world: &SimWorld) {
    configure(world, |settings| settings.is_paused = true).await;
}

async fn head(world: &SimWorld) -> Head {
    world.get(&keys::head(&name())).await.unwrap().unwrap()
}

async fn merge(world: &SimWorld) {
    configure(world, |settings| settings.is_paused = false).await;
    sleep(5 * SETTLING_TIME).await;
    assert_eq!(head(world).await.parts.len(), 1);
}

/// The rows that a `get` would give. `None` means that there is no such table.
#[derive(Debug, Default, PartialEq)]
struct TableRows {
    kept: Option<Rows>,
    set_aside: Option<Rows>,
}

impl TableRows {
    fn only(rows: Range<u64>) -> Self {
        Self { kept: Some(rows.collect()), set_aside: None }
    }
}

async fn rows(world: &SimWorld) -> TableRows {
    let view = View::read(world).await.unwrap();
    let hosts = world.cluster.hosts.borrow();
    let mut found = TableRows::default();
    for LiveSegment { head, id, segment } in view.live_segments() {
        let holder = segment.holders.first().expect("every segment has a holder");
        let host = hosts.iter().find(|host| host.disk.borrow().id == holder.worker).unwrap();
        let stored = &host.disk.borrow().copies[&segment.copy(id, holder)];
        let part = head.parts.iter().find(|part| part.id == id.part).unwrap();
        let table = if head.name.is_set_aside() { &mut found.set_aside } else { &mut found.kept };
        table.get_or_insert_default().extend(&stored[stored.len() - part.data_bytes as usize..]);
    }
    found
}

/// Writes `rows` to w0, and copies them to the disk of w1, which is left stopped.
///
/// Returns a snapshot of the catalogue that lists w1 as their holder instead of w0.
async fn snapshot_with_a_second_holder(world: &SimWorld, rows: Range<u64>) -> Memory {
    let cluster = &world.cluster;
    add_rows(world, rows).await;
    cluster.start(1);
    sleep(SETTLING_TIME).await;
    cluster.hosts.borrow_mut()[1].kill();
    sleep(SETTLING_TIME).await;
    let mut snapshot = cluster.catalogue.snapshot();
    let view = View::read(world).await.unwrap();

    let hosts = cluster.hosts.borrow();
    let first = hosts[0].disk.borrow();
    let mut second = hosts[1].disk.borrow_mut();
    second.copies = first.copies.clone();
    second.inventory.heads = first.inventory.heads.clone();
    let mut txn = Txn::default();
    for (id, mut segment) in view.segments {
        segment.holders[0].worker = second.id;
        txn = txn.put(&keys::segment(id), &segment);
    }
    snapshot.transact(txn, |_| Ok(())).unwrap();
    snapshot
}

/// What one worker does to the table, unknown to the other.
#[derive(Debug)]
struct Branch {
    appended: Range<u64>,
    is_merged: bool,
}

impl Branch {
    async fn play(&self, world: &SimWorld) {
        add_rows(world, self.appended.clone()).await;
        if self.is_merged {
            merge(world).await;
        }
    }
}

/// Gives the table rows 0 to 3, and then two histories: `first` on w0 alone, and `second` on w1 alone.
///
/// Returns the rows after a recovery, which a second recovery from an empty catalogue must leave as they are.
async fn recover_two_histories(world: &SimWorld, first: &Branch, second: &Branch) -> TableRows {
    let cluster = &world.cluster;
    let snapshot = snapshot_with_a_second_holder(world, 0..4).await;
    first.play(world).await;

    cluster.hosts.borrow_mut()[0].kill();
    cluster.catalogue.restore(snapshot);
    cluster.start(1);
    sleep(SETTLING_TIME).await;
    second.play(world).await;

    pause(world).await;
    cluster.start(0);
    sleep(SETTLING_TIME).await;
    run_recovery(world).await.unwrap();
    sleep(SETTLING_TIME).await;
    let recovered = rows(world).await;

    cluster.catalogue.restore(Memory::default());
    sleep(SETTLING_TIME).await;
    run_recovery(world).await.unwrap();
    assert_eq!(rows(world).await, recovered);
    recovered
}

#[test]
fn a_recovery_keeps_each_row_once_whichever_histories_merged_it() {
    for [is_first_merged, is_second_merged] in [[true, false], [false, true], [true, true]] {
        for [first_appends, second_appends] in [[4, 7], [7, 4]] {
            let first = Branch { appended: 100..100 + first_appends, is_merged: is_first_merged };
            let second = Branch { appended: 200..200 + second_appends, is_merged: is_second_merged };
            let [longer, shorter] = if first_appends > second_appends { [&first, &second] } else { [&second, &first] };
            let expected = TableRows {
                kept: Some((0..4).chain(longer.appended.clone()).collect()),
                set_aside: Some(shorter.appended.clone().collect()),
            };
            play(async |world| {
                assert_eq!(recover_two_histories(world, &first, &second).await, expected, "{first:?} {second:?}");
            });
        }
    }
}

#[test]
fn a_table_whose_parts_a_lost_merge_unlinked_is_read_from_the_merged_part() {
    play(async |world| {
        add_rows(world, 0..8).await;
        let mut unmerged = head(world).await;
        merge(world).await;
        // The head is put back as if the restored table had been altered a few times before the recovery.
        unmerged.version += 5;
        world.attempt(Txn::default().put(&keys::head(&name()), &unmerged)).await.unwrap();
        run_recovery(world).await.unwrap();
        assert_eq!(rows(world).await, TableRows::only(0..8));
    });
}

#[test]
fn no_intent_has_a_part_retired_that_a_table_lists() {
    play(async |world| {
        add_rows(world, 0..2).await;
        let parts = head(world).await.parts;
        let receipt = Receipt {
            name: name(),
            previous: None,
            witnesses: Vec::new(),
            missed: Some(Vec::new()),
            quorum: 1,
            has_new_data: false,
            dropped_table: None,
            obsolete_parts: vec![parts[0].id],
            abandoned_copies: Vec::new(),
        };
        for (id, phase) in [(Id([1; 16]), Phase::Committed(receipt)), (parts[1].id, Phase::Aborted)] {
            let intent = Intent { roster_version: 1, target: None, phase };
            world.attempt(Txn::default().put(&keys::intent(id), &intent)).await.unwrap();
        }
        sleep(SETTLING_TIME).await;
        assert!(View::read(world).await.unwrap().intents.is_empty());
        assert_eq!(rows(world).await, TableRows::only(0..2));
    });
}

#[test]
fn a_refused_compaction_shows_in_the_status_until_one_succeeds() {
    play(async |world| {
        let problems_after_a_busy_time = async || {
            for _ in 0..2 {
                for _ in 0..1100 {
                    world.attempt(Txn::default().put(&keys::demand(), &world.fresh_id())).await.unwrap();
                }
                sleep(Duration::from_secs(130)).await;
            }
            status(world).await.unwrap().catalogue_problems
        };
        world.cluster.catalogue.refuses_compaction.set(true);
        let problems = problems_after_a_busy_time().await;
        assert!(
            matches!(&problems[..], [problem] if problem.contains("cannot be compacted") && problem.contains("denied"))
        );
        world.cluster.catalogue.refuses_compaction.set(false);
        assert_eq!(problems_after_a_busy_time().await, [""; 0]);
    });
}

#[test]
fn counters_at_their_limits_in_the_catalogue_cause_no_panic() {
    play(async |world| {
        add_rows(world, 0..1).await;
        let mut overview = View::read(world).await.unwrap().overview;
        overview.roster.version = u64::MAX;
        overview.settings.version = u64::MAX;
        let head = Head { version: u64::MAX, ..head(world).await };
        let txn = Txn::default().put(&keys::roster(), &overview.roster).put(&keys::head(&name()), &head);
        world.attempt(txn.put(&keys::settings(), &overview.settings)).await.unwrap();
        add_rows(world, 1..2).await;
        let worker = world.cluster.hosts.borrow()[0].disk.borrow().id;
        world.attempt(Txn::default().put(&keys::epoch(worker), &u64::MAX)).await.unwrap();
        sleep(SETTLING_TIME).await;
        let error = admin::scrub(world).await.unwrap().workers.remove(0).damaged.unwrap_err();
        assert!(error.to_string().contains("impossible"), "{error}");
        assert_eq!(rows(world).await, TableRows::only(0..2));
    });
}
