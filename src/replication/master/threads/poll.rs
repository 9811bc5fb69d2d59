//! A `pts-poll` thread, which rereads the files that have a writer. The kernel does not report writes through a mapping.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::replication::master::compare::Pace;
use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::replication::master::doubts::{OldBytes, Settler, repair};
use crate::replication::master::files::MasterFiles;
use crate::store::companions;
use crate::wire::RelPath;

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// However many files there are, the thread rests for this many times as long as it read.
const REST_MULTIPLE: u32 = 4;
/// A database and its journal agree once both have been left alone for this long.
const SETTLED_AFTER: Duration = Duration::from_millis(200);

/// Runs beside a session, and ends with it.
pub fn run(settler: Settler<'_>) {
    let has_ended = || settler.session.source.has_ended();
    let mut rest = LOOK_EVERY;
    while Pace::full_speed(&has_ended).sleep(rest).is_ok() {
        let started = Instant::now();
        let due = settler.peer.pages.due_for_poll(started);
        let changed: Vec<_> = due.into_iter().filter_map(|lineage| poll(settler, lineage).ok()?).collect();
        rest = LOOK_EVERY.max(started.elapsed() * REST_MULTIPLE);
        // The feeders note each failure for `pts status`.
        let _ = repair(settler.session, &changed, OldBytes::MayBeReplaced);
    }
}

/// Returns the node if it should be offered again.
fn poll(settler: Settler<'_>, lineage: u64) -> Result<Option<IndexNode>> {
    let Settler { master, peer, .. } = settler;
    let positions = peer.positions();
    let Some(node) = master.index.read()?.live_node(lineage)? else {
        peer.pages.forget(lineage);
        return Ok(None);
    };
    if !node.is_delivered(positions) {
        return Ok(None);
    }
    let is_settled = |path: &RelPath| {
        let known = master.index.read().and_then(|index| index.node_at(path));
        match (known, master.tree.stat(path)) {
            (Ok(Some(known)), Ok(Some(now))) => {
                known.stat == now && known.is_delivered(positions) && now.ctime.age() >= SETTLED_AFTER
            }
            // An excluded journal is not waited for.
            _ => master.rules().exclude.matches(path.as_path(), false),
        }
    };
    let (file, stat) = master.tree.open_file(&node.path)?;
    let has_partner_settled = || companions::partners(&master.tree, &node.path).iter().all(is_settled);
    Ok(MasterFiles { master, peer, rules: master.rules() }
        .tracker(&node, file, &stat, false)
        .poll(has_partner_settled)?
        .then_some(node))
}
