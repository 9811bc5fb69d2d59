//! Starts the planner's work other than moves: cleanups, merges and scrubs.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::Result;
use tokio::task::{AbortHandle, JoinSet};

use super::cleanup::Cleanup;
use super::merge::Merge;
use super::{STALLED_AFTER, scrub};
use crate::pool::records::Id;
use crate::pool::view::View;
use crate::pool::world::{RENEW_EVERY, World};

const MOST_CLEANUPS: usize = 16;

pub struct Chores<W> {
    world: W,
    tasks: JoinSet<()>,
    /// Cleanups and merges by their intent, and scrubs by their worker.
    running: BTreeMap<Id, AbortHandle>,
    last_merge: Option<Id>,
    /// The time up to which each worker's scrub has been ordered.
    scrubbed: BTreeMap<Id, SystemTime>,
}

impl<W: World + Clone + 'static> Chores<W> {
    pub fn new(world: W) -> Self {
        Self { world, tasks: JoinSet::new(), running: BTreeMap::new(), last_merge: None, scrubbed: BTreeMap::new() }
    }

    fn start(&mut self, id: Id, chore: impl AsyncFnOnce(&W) -> Result<()> + 'static) {
        let world = self.world.clone();
        let handle = self.tasks.spawn_local(async move {
            // Its place stays taken for a while, so that what keeps failing is not tried in a tight loop.
            if chore(&world).await.is_err() {
                tokio::time::sleep(RENEW_EVERY).await;
            }
        });
        self.running.insert(id, handle);
    }

    pub fn start_cleanups(&mut self, view: &View, is_moving: impl Fn(&Id) -> bool) {
        while self.tasks.try_join_next().is_some() {}
        self.running.retain(|_, handle| !handle.is_finished());
        let room = MOST_CLEANUPS.saturating_sub(self.running.keys().filter(|id| view.intents.contains_key(id)).count());
        // From a random one on, so that those which keep failing block no other.
        let first = self.world.fresh_id();
        let idle = view
            .intents
            .range(first..)
            .chain(view.intents.range(..first))
            .filter(|(id, _)| !self.running.contains_key(id) && !is_moving(id));
        let due: Vec<_> =
            idle.filter_map(|(id, intent)| Some((*id, Cleanup::due(view, *id, intent)?))).take(room).collect();
        due.into_iter().for_each(|(id, cleanup)| self.start(id, async |world| cleanup.run(world).await));
    }

    /// One at a time, and starting from a random table, so that one which fails blocks no other.
    pub fn start_merge(&mut self, view: &View) {
        if self.last_merge.is_some_and(|last| self.running.contains_key(&last)) {
            return;
        }
        let (id, heads) = (self.world.fresh_id(), view.heads.values());
        let first = u128::from_le_bytes(id.0) as usize % heads.len().max(1);
        if let Some(merge) = heads.clone().skip(first).chain(heads.take(first)).find_map(|head| Merge::due(view, head))
        {
            self.last_merge = Some(id);
            self.start(id, async move |world| merge.run(world, id).await);
        }
    }

    pub fn start_scrubs(&mut self, view: &View) {
        let (now, mut windows) = (SystemTime::now(), BTreeMap::new());
        for (id, member) in view.overview.active().filter(|(id, _)| !self.running.contains_key(id)) {
            let (since, Some(period)) = (self.scrubbed.entry(id).or_insert(now), member.scrub_every) else { continue };
            if now.duration_since(*since).is_ok_and(|gap| gap >= (period / 100).clamp(RENEW_EVERY, STALLED_AFTER)) {
                windows.insert(id, (period, std::mem::replace(since, now)));
            }
        }
        if windows.is_empty() {
            return;
        }
        let is_due = |worker, copy: &_| {
            windows.get(&worker).is_some_and(|(period, since)| scrub::has_its_moment(copy, *period, *since, now))
        };
        for (worker, copies) in scrub::copies(view, is_due) {
            if let Some(contact) = view.overview.roster.contact(worker) {
                self.start(worker, async move |world| scrub::reread(world, &contact, &copies).await.map(drop));
            }
        }
    }
}
