//! The catalogue as it was at one moment, and what follows from that about workers and tables.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::catalogue::{Entry, Txn, keys, requests::ListChanges};
use super::plan::Standing;
use super::records::{
    Alive, CATALOGUE_FORMAT, Downtime, Freeze, Head, Holder, Id, Intent, Member, Progress, Reader, Retirement, Roster,
    Segment, SegmentId, Service,
};
use super::requests::{Contact, Sources, Vouch};
use super::settings::{Mode, Settings, TableName};
use super::world::{RENEW_EVERY, World};
use crate::wire::printable;

pub const NO_WORKER: &str = "the pool has no worker that is up; start a ptsd with the same POOL and POOL_NAME";
/// etcd takes up to 100 ms to start a watch in the past. Fewer records than this are read again sooner.
const FEWEST_FOLLOWED_RECORDS: usize = 200;

/// The small part of the catalogue.
#[derive(Clone, Default)]
pub struct Overview {
    pub roster: Roster,
    pub settings: Settings,
    pub freeze: Option<Freeze>,
    pub alive: BTreeMap<Id, Alive>,
    pub downtimes: BTreeMap<Id, Downtime>,
    pub planner: Option<Id>,
    pub progress: Option<Progress>,
    pub bytes_moved: u64,
    pub owned_intents: BTreeSet<Id>,
    pub readers: Vec<Reader>,
    /// Workers that are down, and at whose address another disk now answers.
    pub superseded: BTreeSet<Id>,
    pub revision: i64,
    pub compaction_refusal: Option<String>,
    /// Only a command that has found it so sets this.
    pub is_out_of_space: bool,
    clock: Option<Entry>,
}

impl Roster {
    /// For a guard: the first roster has version 1.
    pub fn stored(&self) -> Option<&Self> {
        Some(self).filter(|roster| roster.version > 0)
    }

    /// Adds to `txn` the change that `edit` makes, if the roster is still this one.
    pub fn change(&self, txn: Txn, edit: impl FnOnce(&mut Self)) -> Txn {
        let mut next = Self { version: self.version.saturating_add(1), members: self.members.clone() };
        edit(&mut next);
        txn.swap(&keys::roster(), self.stored(), Some(&next))
    }

    pub fn contact(&self, id: Id) -> Option<Contact> {
        self.members.get(&id).map(|member| Contact {
            id,
            name: printable(&member.name),
            address: member.address.clone(),
        })
    }
}

impl Overview {
    pub async fn read(world: &impl World) -> Result<Self> {
        let found = world.transact(Txn::default().read_under(keys::STATE, 1 << 20).read(&keys::clock())).await?;
        if let Some(format) = found.get(&keys::format())?.filter(|format| *format != CATALOGUE_FORMAT) {
            bail!(
                "the catalogue has format {format} and this release reads format {CATALOGUE_FORMAT}; run the release that wrote it"
            );
        }
        let (roster, alive): (Roster, _) =
            (found.get(&keys::roster())?.unwrap_or_default(), found.by_id::<Alive>(keys::ALIVE)?);
        let answering: BTreeSet<_> = alive.values().map(|alive| &alive.address).collect();
        let superseded =
            roster.members.iter().filter(|(id, member)| !alive.contains_key(id) && answering.contains(&member.address));
        Ok(Self {
            superseded: superseded.map(|(id, _)| *id).collect(),
            roster,
            alive,
            settings: found.get(&keys::settings())?.unwrap_or_default(),
            freeze: found.get(&keys::freeze())?,
            downtimes: found.get(&keys::downtimes())?.unwrap_or_default(),
            planner: found.get(&keys::planner())?,
            progress: found.get(&keys::progress())?,
            bytes_moved: found.get(&keys::bytes_moved())?.unwrap_or(0),
            owned_intents: found.by_id::<bool>(keys::OWNERS)?.into_keys().collect(),
            readers: found.by_id(keys::READERS)?.into_values().collect(),
            compaction_refusal: found.get(&keys::compaction_refusal())?,
            is_out_of_space: false,
            revision: found.latest_revision(),
            clock: found.entry(&keys::clock()).cloned(),
        })
    }

    pub fn check_unfrozen(&self) -> Result<()> {
        self.freeze.as_ref().map_or(Ok(()), |freeze| Err(freeze.clone().into()))
    }

    /// Whoever has another key could still change the catalogue, but never the workers to match.
    pub async fn check_key(&self, world: &impl World, own_address: Option<&str>) -> Result<()> {
        let mut others = self
            .alive
            .keys()
            .filter_map(|id| self.roster.contact(*id))
            .filter(|other| Some(&*other.address) != own_address);
        let Some(other) = others.next() else { return Ok(()) };
        match tokio::time::timeout(2 * RENEW_EVERY, world.ask(&other, &Vouch)).await {
            Ok(Err(error))
                if error
                    .downcast_ref::<std::io::Error>()
                    .is_some_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    pub fn is_up(&self, worker: Id) -> bool {
        self.alive.contains_key(&worker)
    }

    pub fn standing(&self, worker: Id) -> Standing {
        let downtime = self.downtimes.get(&worker).copied().unwrap_or_default();
        let is_overdue = downtime.sum >= self.settings.repair_after || self.superseded.contains(&worker);
        match (self.roster.members.get(&worker), self.is_up(worker)) {
            (Some(member), true) if member.is_serving() && member.weight > 0.0 && !downtime.is_flapping => {
                Standing::Active
            }
            (Some(_), true) => Standing::Leaving,
            (Some(member), false) if member.is_serving() && !is_overdue && !downtime.is_flapping => Standing::Away,
            _ => Standing::Lost,
        }
    }

    /// The workers that take new copies.
    pub fn active(&self) -> impl Iterator<Item = (Id, &Member)> {
        self.roster
            .members
            .iter()
            .map(|(id, member)| (*id, member))
            .filter(|(id, _)| self.standing(*id) == Standing::Active)
    }

    pub fn check_room_for(&self, copies: u8) -> Result<()> {
        let (active, wanted) = (self.active().count(), usize::from(copies) + 1);
        ensure!(active > 0, NO_WORKER);
        ensure!(
            active >= wanted,
            "COPIES={copies} needs {wanted} workers, and the pool has {active} up; add workers, or lower COPIES"
        );
        Ok(())
    }

    /// A worker's name, made to differ from that of the disk that replaced it.
    pub fn name_of(&self, worker: Id) -> String {
        let name = self.roster.members.get(&worker).map(|member| printable(&member.name));
        match name {
            Some(name) if !self.superseded.contains(&worker) => name,
            _ => format!("{}~{worker:.8}", name.unwrap_or_default()),
        }
    }

    /// Sound copies on workers that are up come first, and `turn` spreads the load among them.
    pub fn sources(&self, id: SegmentId, segment: &Segment, turn: usize) -> Sources {
        let mut holders = segment.holders.clone();
        holders.rotate_left(turn % segment.holders.len().max(1));
        holders.sort_by_key(|holder| (!self.is_up(holder.worker), holder.is_damaged));
        holders
            .iter()
            .filter_map(|holder| Some((self.roster.contact(holder.worker)?, segment.copy(id, holder))))
            .collect()
    }

    /// On how many workers a sound copy is within reach.
    pub fn reachable_copies(&self, holders: &[Holder]) -> usize {
        let counts = |at: usize| !holders[at].is_damaged && self.is_up(holders[at].worker);
        (0..holders.len())
            .filter(|&at| {
                counts(at) && !(0..at).any(|earlier| counts(earlier) && holders[earlier].worker == holders[at].worker)
            })
            .count()
    }

    /// The move for which table commands should wait, unless it is paused or stalled.
    pub fn suspending_move(&self) -> Option<String> {
        let Settings { scale_up, scale_down, .. } = self.settings;
        self.roster.members.iter().filter(|(id, _)| self.is_up(**id)).find_map(|(id, member)| match member.service {
            Service::Draining(_) if scale_down == Mode::Suspend => {
                Some(format!("{} is drained (SCALEDOWNMODE=SUSPEND)", self.name_of(*id)))
            }
            Service::New if scale_up == Mode::Suspend => {
                Some(format!("data moves to {} (GLOBAL_TABLE_AUTO_BALANCE=true)", self.name_of(*id)))
            }
            _ => None,
        })
    }
}

/// The whole catalogue.
#[derive(Default)]
pub struct View {
    pub overview: Overview,
    pub heads: BTreeMap<TableName, Head>,
    pub segments: BTreeMap<SegmentId, Segment>,
    pub intents: BTreeMap<Id, Intent>,
    /// Each with its worker first.
    pub retirements: BTreeMap<(Id, Id), Retirement>,
    /// Once in each refresh, or steady changes could keep it from ever ending.
    may_reread: bool,
    /// The clock as of these records.
    clock: Option<Entry>,
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: Option<K>, value: Option<V>) {
    match (key, value) {
        (Some(key), Some(value)) => drop(map.insert(key, value)),
        (Some(key), None) => drop(map.remove(&key)),
        (None, _) => {}
    }
}

impl View {
    pub async fn read(world: &impl World) -> Result<Self> {
        let mut view = Self::default();
        view.refresh(world).await.map(|_| view)
    }

    fn apply(&mut self, entry: &Entry) -> Result<()> {
        if let Some(id) = keys::segment_id(&entry.key) {
            set(&mut self.segments, Some(id), entry.decode()?);
        } else if let Some(name) = entry.key.strip_prefix(keys::HEADS) {
            set(&mut self.heads, name.parse().ok(), entry.decode()?);
        } else if let Some(id) = entry.key.strip_prefix(keys::INTENTS) {
            set(&mut self.intents, id.parse().ok(), entry.decode()?);
        } else if let Some((worker, id)) = entry.key.strip_prefix(keys::RETIRED).and_then(|ids| ids.split_once('/')) {
            set(&mut self.retirements, worker.parse().ok().zip(id.parse().ok()), entry.decode()?);
        }
        Ok(())
    }

    /// False if the history since our clock is forgotten, or is another than the one that we followed.
    async fn catch_up(&mut self, world: &impl World, to: Option<&Entry>) -> Result<bool> {
        let (ours, theirs) = match (self.clock.take(), to) {
            (None, None) => return Ok(true),
            (Some(ours), Some(theirs)) if ours.revision <= theirs.revision => (ours, theirs),
            _ => return Ok(false),
        };
        if ours.value != theirs.value
            && self.segments.len() + self.heads.len() < FEWEST_FOLLOWED_RECORDS
            && std::mem::take(&mut self.may_reread)
        {
            return Ok(false);
        }
        if ours.value != theirs.value {
            let changes = world.catalogue(&ListChanges { from: ours.revision, through: theirs.revision }).await?;
            let Some(changes) = changes else { return Ok(false) };
            let passes =
                |clock: &Entry| changes.iter().any(|entry| entry.key == clock.key && entry.value == clock.value);
            if !passes(&ours) || !passes(theirs) {
                return Ok(false);
            }
            changes.iter().try_for_each(|entry| self.apply(entry))?;
        }
        self.clock = Some(theirs.clone());
        Ok(true)
    }

    /// Brings it up to the present, and returns whether any record changed. After an error it must
    /// not be used until this has succeeded.
    pub async fn refresh(&mut self, world: &impl World) -> Result<bool> {
        self.may_reread = true;
        let before = self.clock.as_ref().map(|clock| clock.value.clone());
        loop {
            let overview = Overview::read(world).await?;
            let is_empty = self.heads.is_empty()
                && self.segments.is_empty()
                && self.intents.is_empty()
                && self.retirements.is_empty();
            if (self.clock.is_some() || is_empty) && self.catch_up(world, overview.clock.as_ref()).await? {
                self.overview = overview;
                return Ok(before != self.clock.as_ref().map(|clock| clock.value.clone()));
            }
            // The pages are of different moments. Replaying what happened meanwhile makes them one.
            *self = Self::default();
            world.scan_records(|entry| self.apply(entry)).await?;
            self.clock = overview.clock;
            if self.clock.is_none() {
                *self = Self::default();
            }
        }
    }

    pub fn segments_of(&self, part: Id) -> impl Iterator<Item = (&SegmentId, &Segment)> + Clone {
        self.segments.range(SegmentId { part, index: 0 }..=SegmentId { part, index: u32::MAX })
    }

    /// Every segment of every table.
    pub fn live_segments(&self) -> impl Iterator<Item = (&Head, SegmentId, &Segment)> {
        self.heads.values().flat_map(move |head| {
            head.parts
                .iter()
                .flat_map(move |part| self.segments_of(part.id).map(move |(id, segment)| (head, *id, segment)))
        })
    }

    /// Like [`Self::failures_survivable`], for whole zones.
    pub fn zone_failures_survivable(&self, head: &Head) -> i64 {
        let zones = |id| {
            let holders = self.segments.get(&id).into_iter().flat_map(|segment| &segment.holders);
            let reachable = holders.filter(|holder| !holder.is_damaged && self.overview.is_up(holder.worker));
            let zone = |worker: Id| self.overview.roster.members.get(&worker)?.zone.as_ref();
            reachable.map(|holder| zone(holder.worker).ok_or(holder.worker)).collect::<BTreeSet<_>>().len()
        };
        head.segment_ids().map(zones).min().unwrap_or(0) as i64 - 1
    }

    /// How many more workers can fail with the table still readable. -1 if it is not readable now.
    pub fn failures_survivable(&self, head: &Head) -> i64 {
        let reachable =
            |id| self.segments.get(&id).map_or(0, |segment| self.overview.reachable_copies(&segment.holders));
        head.segment_ids().map(reachable).min().unwrap_or(0) as i64 - 1
    }
}
