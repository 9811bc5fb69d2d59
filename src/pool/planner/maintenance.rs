//! Starts the planner's cleanups, merges and scrubs when they are due. This file uses the clock and starts tasks.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::task::{AbortHandle, JoinSet};

use super::cleanup::Cleanup;
use super::merge::Merge;
use super::scrub::{self, ScrubWindow};
use crate::pool::records::{CopyName, Id};
use crate::pool::view::View;
use crate::pool::world::{RENEW_EVERY, World};

const MOST_CLEANUPS: usize = 16;
/// A worker's scrub period is cut into so many windows, each within the bounds below.
const SCRUB_WINDOWS: u32 = 100;
const SHORTEST_SCRUB_WINDOW: Duration = Duration::from_secs(1);
const LONGEST_SCRUB_WINDOW: Duration = Duration::from_secs(30);

pub struct Maintenance<W> {
    world: W,
    tasks: JoinSet<()>,
    /// Cleanups and merges by their intent, and scrubs by their worker.
    running: BTreeMap<Id, AbortHandle>,
    last_merge: Option<Id>,
    /// The end of each worker's latest scrub window.
    scrubbed_until: BTreeMap<Id, SystemTime>,
}

impl<W: World + Clone + 'static> Maintenance<W> {
    pub fn new(world: W) -> Self {
        Self {
            world,
            tasks: JoinSet::new(),
            running: BTreeMap::new(),
            last_merge: None,
            scrubbed_until: BTreeMap::new(),
        }
    }

    fn start(&mut self, id: Id, work: impl AsyncFnOnce(&W) -> Result<()> + 'static) {
        let world = self.world.clone();
        let handle = self.tasks.spawn_local(async move {
            // A failed task keeps its place for a while, so that what keeps failing is not tried in a tight loop.
            if work(&world).await.is_err() {
                tokio::time::sleep(RENEW_EVERY).await;
            }
        });
        self.running.insert(id, handle);
    }

    fn forget_finished_tasks(&mut self) {
        while self.tasks.try_join_next().is_some() {}
        self.running.retain(|_, handle| !handle.is_finished());
    }

    /// `is_moving` tells the intents of running moves, which have no lease to show that they are in use.
    pub fn start_cleanups(&mut self, view: &View, is_moving: impl Fn(Id) -> bool) {
        self.forget_finished_tasks();
        let mut busy_intents = self.running.keys().filter(|id| view.intents.contains_key(id)).count();
        // The search starts at a random intent, so that those which keep failing block no other.
        let first = self.world.fresh_id();
        for (&id, intent) in view.intents.range(first..).chain(view.intents.range(..first)) {
            if busy_intents >= MOST_CLEANUPS {
                break;
            }
            if self.running.contains_key(&id) || is_moving(id) {
                continue;
            }
            if let Some(cleanup) = Cleanup::due(view, id, intent) {
                self.start(id, async |world| cleanup.run(world).await);
                busy_intents += 1;
            }
        }
    }

    /// Starts a merge if one is due and none is running.
    pub fn start_merge(&mut self, view: &View) {
        if self.last_merge.is_some_and(|last| self.running.contains_key(&last)) {
            return;
        }
        let intent = self.world.fresh_id();
        // The search starts at a random table, so that one whose merge keeps failing blocks no other.
        let first = u128::from_le_bytes(intent.0) as usize % view.heads.len().max(1);
        let mut heads = view.heads.values().skip(first).chain(view.heads.values().take(first));
        if let Some(merge) = heads.find_map(|head| Merge::due(view, head)) {
            self.last_merge = Some(intent);
            self.start(intent, async move |world| merge.run(world, intent).await);
        }
    }

    pub fn start_scrubs(&mut self, view: &View) {
        let windows = self.take_scrub_windows(view);
        if windows.is_empty() {
            return;
        }
        let is_due = |worker, copy: &CopyName| windows.get(&worker).is_some_and(|window| window.includes(copy));
        for (worker, copies) in scrub::copies_by_worker(view, is_due) {
            let Some(contact) = view.overview.roster.contact(worker) else { continue };
            self.start(worker, async move |world| {
                // The worker itself tells the catalogue of any damage.
                scrub::reread(world, &contact, &copies).await?;
                Ok(())
            });
        }
    }

    /// Closes the window of each worker that has finished its last scrub, and has waited long enough since.
    fn take_scrub_windows(&mut self, view: &View) -> BTreeMap<Id, ScrubWindow> {
        let now = SystemTime::now();
        let mut windows = BTreeMap::new();
        for (worker, member) in view.overview.active().filter(|(worker, _)| !self.running.contains_key(worker)) {
            let scrubbed_until = self.scrubbed_until.entry(worker).or_insert(now);
            let Some(period) = member.scrub_every else { continue };
            let window_length = (period / SCRUB_WINDOWS).clamp(SHORTEST_SCRUB_WINDOW, LONGEST_SCRUB_WINDOW);
            if now.duration_since(*scrubbed_until).is_ok_and(|waited| waited >= window_length) {
                windows.insert(worker, ScrubWindow { period, from: *scrubbed_until, to: now });
                *scrubbed_until = now;
            }
        }
        windows
    }
}
