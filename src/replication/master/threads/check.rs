//! A `pts-check` thread, which audits one replica and settles its doubts at the pace that a [`CheckSchedule`] sets.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::replication::master::clock;
use crate::replication::master::compare::Pace;
use crate::replication::master::decisions::Moment;
use crate::replication::master::decisions::doubts::{CheckSchedule, ROUND_EVERY, Remedy};
use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::replication::master::doubts::Settler;
use crate::replication::requests::{Audit, ListDoubts, Reclaim};
use crate::wire::RelPath;

/// A check rests for this many times as long as it worked.
const REST_MULTIPLE: u32 = 4;
/// A file that keeps failing touches its partial file at each attempt, and attempts are far less than this apart.
const PARTIAL_FILE_PATIENCE: Duration = Duration::from_secs(3600);

/// Runs beside a session, and ends with it.
pub fn run(settler: Settler<'_>) {
    let has_ended = || settler.session.source.has_ended();
    let pace = Pace { rest_multiple: REST_MULTIPLE, ..Pace::full_speed(&has_ended) };
    let mut schedule = CheckSchedule::new(Instant::now());
    loop {
        if let Err(error) = run_round(settler, &mut schedule, &pace)
            && !has_ended()
        {
            tracing::warn!("cannot check the replica on {}: {error:#}", settler.peer.address);
        }
        if pace.sleep(ROUND_EVERY).is_err() {
            return;
        }
    }
}

fn run_round(settler: Settler<'_>, schedule: &mut CheckSchedule, pace: &Pace<'_>) -> Result<()> {
    let Settler { master, peer, session } = settler;
    let started_at = Instant::now();
    session.protect_top(&master.tree)?;
    if schedule.is_audit_due(started_at) {
        session.source.ask(&Audit(RelPath::ROOT)).wait()?;
        schedule.handle_audit(started_at, Instant::now());
    }
    let activity = peer.state.lock().delivery.activity;
    if !schedule.poll_round(activity, started_at) {
        return Ok(());
    }
    let mut broken = HashSet::new();
    let is_due = |node: &IndexNode, remedy| {
        let now = clock::now();
        if remedy == Remedy::Resend {
            broken.insert(node.id);
            peer.state.lock().delivery.note_lack(node.id, now.wall, node.data_bytes(), now.instant);
        }
        if remedy == Remedy::Compare && peer.pages.is_polled(node.id) {
            return false;
        }
        let is_append_only = master.rules().append_only.matches(node.path.as_path(), false);
        // Every rest counts from the start of the round.
        schedule.poll_remedy(node, remedy, is_append_only, Moment { instant: started_at, ..now })
    };
    // The feeders note each failure for `pts status`.
    let doubts = settler.session.source.ask(&ListDoubts { top: RelPath::ROOT, after: None }).wait()?;
    let doubt_count = settler.settle(&RelPath::ROOT, doubts, pace, is_due, |_failure| {})?;
    peer.state.lock().delivery.forget_lacks_except(&broken, started_at);
    // Bytes that went ahead wait in partial files. Their file is unfinished until the journal has it.
    let needs_partials = !broken.is_empty() || !master.unfinished.is_empty();
    let is_caught_up = !master.is_cold() && master.index.read()?.counters().is_delivered(peer.positions());
    if is_caught_up {
        let idle = if needs_partials { PARTIAL_FILE_PATIENCE } else { Duration::ZERO };
        session.source.ask(&Reclaim { idle }).wait()?;
    }
    schedule.handle_round_end((is_caught_up && doubt_count == 0).then_some(activity));
    Ok(())
}
