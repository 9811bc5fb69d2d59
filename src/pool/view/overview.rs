//! The part of the catalogue that does not grow with the data: workers, settings and leases.
//!
//! This file reads the catalogue, and calls one worker to test the key.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Error, Result, ensure};

use crate::pool::catalogue::{Entry, Found, Txn, keys};
use crate::pool::plan::Standing;
use crate::pool::records::{
    Alive, CATALOGUE_FORMAT, Downtime, Freeze, Holder, Id, Member, Progress, Reader, Roster, Segment, SegmentId,
    Service,
};
use crate::pool::requests::{Sources, Vouch};
use crate::pool::settings::{Mode, Settings};
use crate::pool::world::{RENEW_EVERY, World};
use crate::wire::printable;

pub const NO_WORKER: &str = "the pool has no worker that is up; start a ptsd with the same POOL and POOL_NAME";
/// A read needs a limit, and this one is far above what any pool has.
const MOST_STATE_ENTRIES: usize = 1 << 20;

/// Everything under [`keys::STATE`], as it was at one moment.
#[derive(Clone, Default)]
pub struct Overview {
    pub roster: Roster,
    pub settings: Settings,
    pub freeze: Option<Freeze>,
    /// The workers that are up.
    pub alive: BTreeMap<Id, Alive>,
    pub downtimes: BTreeMap<Id, Downtime>,
    pub planner: Option<Id>,
    pub progress: Option<Progress>,
    pub bytes_moved: u64,
    /// The intents whose commands are still running.
    pub owned_intents: BTreeSet<Id>,
    pub readers: Vec<Reader>,
    /// The workers that are down, and at whose address another shelf now answers.
    pub superseded: BTreeSet<Id>,
    /// The latest of etcd's revisions among the keys that were read.
    pub revision: i64,
    pub compaction_refusal: Option<String>,
    /// A read cannot tell that etcd is out of space, so a command that has found it so sets this flag itself.
    pub is_out_of_space: bool,
    pub(super) clock: Option<Entry>,
}

fn superseded_workers(roster: &Roster, alive: &BTreeMap<Id, Alive>) -> BTreeSet<Id> {
    let answering: BTreeSet<_> = alive.values().map(|alive| &alive.address).collect();
    let down = roster.members.iter().filter(|(id, _)| !alive.contains_key(id));
    down.filter(|(_, member)| answering.contains(&member.address)).map(|(id, _)| *id).collect()
}

fn is_permission_denied(error: &Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

impl Overview {
    pub async fn read(world: &impl World) -> Result<Self> {
        Self::from_found(&world.transact(Self::reads()).await?)
    }

    /// The transaction that [`Self::from_found`] needs the result of. A caller may add reads of its own.
    pub fn reads() -> Txn {
        Txn::default().read_under(keys::STATE, MOST_STATE_ENTRIES).read(&keys::clock())
    }

    pub fn from_found(found: &Found) -> Result<Self> {
        let format = found.get(&keys::format())?.unwrap_or(CATALOGUE_FORMAT);
        ensure!(
            format == CATALOGUE_FORMAT,
            "the catalogue has format {format} and this release reads format {CATALOGUE_FORMAT}; run the release that wrote it"
        );
        let roster = found.get(&keys::roster())?.unwrap_or_default();
        let alive = found.by_id(keys::ALIVE)?;
        Ok(Self {
            superseded: superseded_workers(&roster, &alive),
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
        match &self.freeze {
            Some(freeze) => Err(freeze.clone().into()),
            None => Ok(()),
        }
    }

    /// Fails if a worker refuses this node's key. With a wrong key a node could still change the catalogue, but never
    /// the workers to match.
    pub async fn check_key(&self, world: &impl World, own_address: Option<&str>) -> Result<()> {
        let mut contacts = self.alive.keys().filter_map(|id| self.roster.contact(*id));
        let Some(other) = contacts.find(|contact| Some(&*contact.address) != own_address) else { return Ok(()) };
        match tokio::time::timeout(2 * RENEW_EVERY, world.ask(&other, &Vouch)).await {
            Ok(Err(error)) if is_permission_denied(&error) => Err(error),
            _ => Ok(()),
        }
    }

    pub fn is_up(&self, worker: Id) -> bool {
        self.alive.contains_key(&worker)
    }

    pub fn standing(&self, worker: Id) -> Standing {
        let Some(member) = self.roster.members.get(&worker) else { return Standing::Lost };
        let downtime = self.downtimes.get(&worker).copied().unwrap_or_default();
        let may_keep_copies = member.is_serving() && !downtime.is_flapping;
        if self.is_up(worker) {
            if may_keep_copies && member.weight > 0.0 { Standing::Active } else { Standing::Leaving }
        } else {
            let is_expected_back = downtime.total < self.settings.repair_after && !self.superseded.contains(&worker);
            if may_keep_copies && is_expected_back { Standing::Away } else { Standing::Lost }
        }
    }

    /// Returns the workers that take new copies.
    pub fn active(&self) -> impl Iterator<Item = (Id, &Member)> {
        let members = self.roster.members.iter().map(|(id, member)| (*id, member));
        members.filter(|(id, _)| self.standing(*id) == Standing::Active)
    }

    /// Fails unless enough workers are active for a table with this value of `COPIES`.
    pub fn check_room_for(&self, copies: u8) -> Result<()> {
        let active = self.active().count();
        let wanted = usize::from(copies) + 1;
        ensure!(active > 0, NO_WORKER);
        ensure!(
            active >= wanted,
            "COPIES={copies} needs {wanted} workers, and the pool has {active} up; add workers, or lower COPIES"
        );
        Ok(())
    }

    /// Returns a worker's name. A superseded worker gets its id appended, because its successor has the same name.
    pub fn name_of(&self, worker: Id) -> String {
        let name = self.roster.members.get(&worker).map(|member| printable(&member.name));
        match name {
            Some(name) if !self.superseded.contains(&worker) => name,
            _ => format!("{}~{worker:.8}", name.unwrap_or_default()),
        }
    }

    /// Lists where a segment can be read, with sound copies on workers that are up first.
    ///
    /// Callers that pass different values of `rotation` spread their load over those copies.
    pub fn sources(&self, id: SegmentId, segment: &Segment, rotation: usize) -> Sources {
        let mut holders = segment.holders.clone();
        holders.rotate_left(rotation % segment.holders.len().max(1));
        holders.sort_by_key(|holder| (!self.is_up(holder.worker), holder.is_damaged));
        holders
            .iter()
            .filter_map(|holder| Some((self.roster.contact(holder.worker)?, segment.copy(id, holder))))
            .collect()
    }

    /// Returns whether the holder's copy is sound and its worker is up.
    pub fn is_reachable(&self, holder: &Holder) -> bool {
        !holder.is_damaged && self.is_up(holder.worker)
    }

    /// Counts the workers on which a sound copy is within reach. Two copies on one worker count once.
    pub fn reachable_copies(&self, holders: &[Holder]) -> usize {
        let mut count = 0;
        for (index, holder) in holders.iter().enumerate() {
            let is_same_worker = |earlier: &Holder| earlier.worker == holder.worker && !earlier.is_damaged;
            if self.is_reachable(holder) && !holders[..index].iter().any(is_same_worker) {
                count += 1;
            }
        }
        count
    }

    /// Describes the move for which table commands should wait, unless it is paused or has stalled.
    pub fn suspending_move(&self) -> Option<String> {
        for (id, member) in self.roster.members.iter().filter(|(id, _)| self.is_up(**id)) {
            match member.service {
                Service::Draining(_) if self.settings.scale_down == Mode::Suspend => {
                    return Some(format!("{} is drained (SCALEDOWNMODE=SUSPEND)", self.name_of(*id)));
                }
                Service::New if self.settings.scale_up == Mode::Suspend => {
                    return Some(format!("data moves to {} (GLOBAL_TABLE_AUTO_BALANCE=true)", self.name_of(*id)));
                }
                _ => {}
            }
        }
        None
    }

    /// Returns the planner's account of why moves have stalled, if they have.
    pub fn stall(&self) -> Option<&str> {
        self.progress.as_ref()?.stall.as_deref()
    }
}
