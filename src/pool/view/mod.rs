//! Copies of the catalogue in memory, and what follows from them about workers and tables.
//!
//! An [`Overview`] has the small part, which every command reads. A [`View`] adds the records that grow with the data,
//! and keeps them current by replaying the catalogue's changes. This file reads the catalogue, and never writes it.

mod opening;
mod overview;
mod roster;
mod tables;

use std::collections::BTreeMap;

use anyhow::Result;

pub use opening::TableOpening;
pub use overview::{NO_WORKER, Overview};

use super::catalogue::{Entry, keys, requests::ListChanges};
use super::records::{Head, Holder, Id, Intent, Retirement, Segment, SegmentId};
use super::settings::TableName;
use super::world::World;

/// A view with fewer records is read again instead of replayed, because etcd takes up to 100 ms to start a watch in
/// the past.
const FEWEST_REPLAYED_RECORDS: usize = 200;

/// The whole catalogue, as it was at one moment.
#[derive(Default)]
pub struct View {
    pub overview: Overview,
    pub heads: BTreeMap<TableName, Head>,
    pub segments: BTreeMap<SegmentId, Segment>,
    pub intents: BTreeMap<Id, Intent>,
    pub retirements: BTreeMap<RetirementKey, Retirement>,
    /// The catalogue's clock as of these records. Every change to a record sets the clock to a new random value.
    clock: Option<Entry>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RetirementKey {
    /// The worker that is to unlink the copies.
    pub worker: Id,
    pub id: Id,
}

impl RetirementKey {
    fn parse(key: &str) -> Option<Self> {
        let (worker, id) = key.strip_prefix(keys::RETIRED)?.split_once('/')?;
        Some(Self { worker: worker.parse().ok()?, id: id.parse().ok()? })
    }
}

/// A segment that some table lists.
#[derive(Clone, Copy)]
pub struct LiveSegment<'a> {
    pub head: &'a Head,
    pub id: SegmentId,
    pub segment: &'a Segment,
}

/// Mirrors a put or a delete. A key that did not parse is ignored.
fn put_or_remove<K: Ord, V>(map: &mut BTreeMap<K, V>, key: Option<K>, value: Option<V>) {
    let Some(key) = key else { return };
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

fn clock_value(clock: Option<&Entry>) -> Option<Vec<u8>> {
    clock?.value.clone()
}

impl View {
    pub async fn read(world: &impl World) -> Result<Self> {
        let mut view = Self::default();
        view.refresh(world).await?;
        Ok(view)
    }

    /// Brings the view up to the present, and returns whether any record changed.
    ///
    /// After an error the view must not be used until a refresh has succeeded.
    pub async fn refresh(&mut self, world: &impl World) -> Result<bool> {
        let clock_before = clock_value(self.clock.as_ref());
        let mut has_scanned = false;
        loop {
            let overview = Overview::read(world).await?;
            let has_changed = clock_value(overview.clock.as_ref()) != clock_before;
            let is_small = self.segments.len() + self.heads.len() < FEWEST_REPLAYED_RECORDS;
            // A scan is preferred only once, or steady changes could keep the refresh from ever ending.
            let prefers_scan = has_changed && is_small && !has_scanned;
            if !prefers_scan && self.replay_up_to(world, overview.clock.as_ref()).await? {
                self.overview = overview;
                return Ok(has_changed);
            }
            // A scan's pages are of different moments. The next round replays what happened meanwhile,
            // to make them one.
            self.scan(world, overview.clock).await?;
            has_scanned = true;
        }
    }

    /// Reads every record anew. `clock` is the catalogue's clock from before the scan.
    async fn scan(&mut self, world: &impl World, clock: Option<Entry>) -> Result<()> {
        *self = Self::default();
        world.scan_records(|entry| self.apply(entry)).await?;
        match clock {
            Some(clock) => self.clock = Some(clock),
            // A catalogue without a clock has no records, so those that were read are from a later moment.
            None => *self = Self::default(),
        }
        Ok(())
    }

    /// Applies the changes between this view's clock and `present`.
    ///
    /// Returns false if the catalogue has forgotten those changes, or has another history than the view followed.
    async fn replay_up_to(&mut self, world: &impl World, present: Option<&Entry>) -> Result<bool> {
        // The view has no clock meanwhile, so that the next refresh scans if this one fails half way.
        let Some(ours) = self.clock.take() else { return Ok(present.is_none() && self.has_no_records()) };
        let Some(present) = present else { return Ok(false) };
        if ours.revision > present.revision {
            return Ok(false);
        }
        if ours.value != present.value {
            let request = ListChanges { from: ours.revision, through: present.revision };
            let Some(changes) = world.catalogue(&request).await? else { return Ok(false) };
            // A restored etcd gives the same revisions out again, so only the clock's values identify the history.
            let is_in_history =
                |clock: &Entry| changes.iter().any(|entry| entry.key == clock.key && entry.value == clock.value);
            if !is_in_history(&ours) || !is_in_history(present) {
                return Ok(false);
            }
            for entry in &changes {
                self.apply(entry)?;
            }
        }
        self.clock = Some(present.clone());
        Ok(true)
    }

    fn has_no_records(&self) -> bool {
        self.heads.is_empty() && self.segments.is_empty() && self.intents.is_empty() && self.retirements.is_empty()
    }

    fn apply(&mut self, entry: &Entry) -> Result<()> {
        if let Some(id) = keys::segment_id(&entry.key) {
            put_or_remove(&mut self.segments, Some(id), entry.decode()?);
        } else if let Some(name) = entry.key.strip_prefix(keys::HEADS) {
            put_or_remove(&mut self.heads, name.parse().ok(), entry.decode()?);
        } else if let Some(id) = entry.key.strip_prefix(keys::INTENTS) {
            put_or_remove(&mut self.intents, id.parse().ok(), entry.decode()?);
        } else if entry.key.strip_prefix(keys::RETIRED).is_some_and(|ids| ids.contains('/')) {
            put_or_remove(&mut self.retirements, RetirementKey::parse(&entry.key), entry.decode()?);
        }
        Ok(())
    }

    pub fn segments_of(&self, part: Id) -> impl Iterator<Item = (&SegmentId, &Segment)> + Clone {
        self.segments.range(SegmentId { part, index: 0 }..=SegmentId { part, index: u32::MAX })
    }

    /// Returns every segment of every table.
    pub fn live_segments(&self) -> impl Iterator<Item = LiveSegment<'_>> {
        self.heads.values().flat_map(move |head| {
            let segments = head.part_ids().flat_map(move |part| self.segments_of(part));
            segments.map(move |(&id, segment)| LiveSegment { head, id, segment })
        })
    }

    /// A segment that has no record has no holders.
    pub fn holders_of(&self, segment: SegmentId) -> &[Holder] {
        self.segments.get(&segment).map_or(&[], |segment| &segment.holders)
    }

    /// Returns how many more workers can fail with the table still readable, or -1 if it is not readable now.
    pub fn failures_survivable(&self, head: &Head) -> i64 {
        let reachable_copies = head.segment_ids().map(|id| self.overview.reachable_copies(self.holders_of(id)));
        reachable_copies.min().unwrap_or(0) as i64 - 1
    }

    pub fn is_short_of_copies(&self, head: &Head) -> bool {
        self.failures_survivable(head) < head.copies.into()
    }
}
