//! How a table changes: record the intent, store the segments, swap the head, tell the witnesses.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::catalogue::{Lease, MOST_OPS, Txn, keys};
use super::records::{CopyName, Head, Id, Intent, Phase, Reader, Receipt, Segment, SegmentId};
use super::settings::TableName;
use super::view::Overview;
use super::witness::{vouch, witness};
use super::world::{World, persistently};

/// A head is compared and written in one request of etcd's.
const MOST_PARTS: usize = 10_000;
const MOST_UNKNOWN_OUTCOMES: u32 = 40;

/// An open intent.
pub struct Draft {
    pub id: Id,
    pub intent: Intent,
    /// From when it was opened.
    pub overview: Overview,
}

/// What was stored under a draft.
#[derive(Default)]
pub struct Upload {
    /// The segments of the part that has the draft's id.
    pub segments: Vec<Segment>,
    pub strays: Vec<(Id, CopyName)>,
}

impl Draft {
    /// Without a lease it is the planner's, which knows which of its own are still at work.
    pub async fn open_from(
        world: &impl World,
        overview: Overview,
        id: Id,
        target: Option<Id>,
        lease: Option<Lease>,
    ) -> Result<Option<Self>> {
        let intent = Intent { roster_version: overview.roster.version, target, phase: Phase::Open };
        let mut txn =
            Txn::unless_frozen().expect(&keys::roster(), overview.roster.stored()).put(&keys::intent(id), &intent);
        if let Some(lease) = lease {
            txn = txn.put_leased(&keys::owner(id), &true, lease);
        }
        Ok(world.attempt(txn).await?.then_some(Self { id, intent, overview }))
    }

    pub async fn open(world: &impl World, lease: Lease) -> Result<Self> {
        loop {
            let overview = Overview::read(world).await?;
            overview.check_unfrozen()?;
            // Each attempt has a new id, for a late copy of an earlier one could open it a second time.
            if let Some(draft) = Self::open_from(world, overview, world.fresh_id(), None, Some(lease)).await? {
                return Ok(draft);
            }
        }
    }

    /// A transaction that happens only while the intent is open.
    pub fn txn(&self) -> Txn {
        Txn::unless_frozen().expect(&keys::intent(self.id), Some(&self.intent))
    }

    async fn explain_abort(&self, world: &impl World) -> anyhow::Error {
        match world.get(&keys::freeze()).await {
            Ok(Some(freeze)) => freeze.into(),
            _ => anyhow!(
                "the pool gave this command up, after a silence or a recovery, and nothing was changed; run it again"
            ),
        }
    }

    async fn record(&self, world: &impl World, segments: &[Segment]) -> Result<()> {
        let numbered: Vec<_> =
            (0..).map(|index| keys::segment(SegmentId { part: self.id, index })).zip(segments).collect();
        for some in numbered.chunks(MOST_OPS) {
            let txn = some.iter().fold(self.txn(), |txn, (key, segment)| txn.put(key, segment));
            if !persistently(async || world.attempt(txn.clone()).await).await? {
                bail!(self.explain_abort(world).await);
            }
        }
        Ok(())
    }

    /// Makes the table what `edit` makes of its present head, which may take several tries. Returns
    /// once workers have the change on their disks.
    pub async fn commit(
        &self,
        world: &impl World,
        name: &TableName,
        upload: Upload,
        mut edit: impl AsyncFnMut(Option<&Head>) -> Result<Option<Head>>,
    ) -> Result<()> {
        self.record(world, &upload.segments).await?;
        let (head_key, intent_key, mut unknown_outcomes) = (keys::head(name), keys::intent(self.id), 0);
        let undecided = |cause: anyhow::Error| {
            anyhow!("{name} may or may not have changed, so look at `pts table list` before trying again: {cause:#}")
        };
        let committed = loop {
            let reading = async || {
                Ok((
                    world.transact(Txn::default().read(&head_key).read(&intent_key)).await?,
                    Overview::read(world).await?,
                ))
            };
            let (found, overview) = persistently(reading)
                .await
                .map_err(|error| if unknown_outcomes > 0 { undecided(error) } else { error })?;
            let old = found.get(&head_key)?;
            match found.get(&intent_key)? {
                Some(intent @ Intent { phase: Phase::Committed(_), .. }) => break intent,
                Some(Intent { phase: Phase::Open, .. }) if overview.freeze.is_none() => {}
                // The planner may have finished it for us.
                None if unknown_outcomes > 0 => {
                    bail!(undecided(anyhow!("the catalogue was out of reach for too long")))
                }
                _ => bail!(self.explain_abort(world).await),
            }
            let prepared = self.prepare(world, &overview, name, old.as_ref(), &upload, &mut edit).await;
            let (txn, intent) = match prepared {
                Ok(prepared) => prepared,
                // An earlier try may still arrive, unless the intent is closed first.
                Err(error)
                    if unknown_outcomes == 0
                        || persistently(async || world.attempt(self.abort()).await).await.map_err(undecided)? =>
                {
                    return Err(error);
                }
                Err(_) => continue,
            };
            match world.attempt(txn).await {
                Ok(true) => break intent,
                Ok(false) => {}
                Err(error) if unknown_outcomes == MOST_UNKNOWN_OUTCOMES => bail!(undecided(error)),
                Err(_) => unknown_outcomes += 1,
            }
            tokio::time::sleep(Duration::from_millis((world.fresh_id().0[0] / 8).into()) * (1 + unknown_outcomes))
                .await;
        };
        let hearing = async || {
            let mut overview = Overview::read(world).await?;
            // Only workers that the holders know of can stand in for them.
            overview
                .alive
                .retain(|worker, _| self.overview.roster.members.contains_key(worker) || upload.segments.is_empty());
            witness(world, &overview, self.id, &committed).await
        };
        persistently(hearing).await.map(drop).map_err(|error| {
            anyhow!("{name} has changed in the catalogue, but too few workers have confirmed it: {error:#}")
        })
    }

    pub fn abort(&self) -> Txn {
        self.txn().put(&keys::intent(self.id), &Intent { phase: Phase::Aborted, ..self.intent.clone() })
    }

    async fn prepare(
        &self,
        world: &impl World,
        overview: &Overview,
        name: &TableName,
        old: Option<&Head>,
        upload: &Upload,
        edit: &mut impl AsyncFnMut(Option<&Head>) -> Result<Option<Head>>,
    ) -> Result<(Txn, Intent)> {
        let mut new = edit(old).await?;
        let same_table = old.filter(|old| new.as_ref().is_some_and(|new| new.table == old.table));
        if let Some(new) = &mut new {
            new.version = same_table.map_or(0, |old| old.version).saturating_add(1);
            ensure!(
                new.parts.len() <= MOST_PARTS,
                "{name} has {MOST_PARTS} parts that are too large to merge; get it and put it again with --replace"
            );
        }
        let kept: BTreeSet<_> = new.iter().flat_map(|new| &new.parts).map(|part| part.id).collect();
        // Whatever is not listed is retired, and a part that is listed twice would be read twice.
        ensure!(kept.len() == new.as_ref().map_or(0, |new| new.parts.len()), "{name} lists a part twice");
        let added = new.iter().flat_map(|new| &new.parts).find(|part| part.id == self.id);
        assert_eq!(
            added.map_or(0, |part| part.segments as usize),
            upload.segments.len(),
            "a head lists what was stored"
        );
        assert!(upload.segments.iter().all(|segment| !segment.holders.is_empty()), "every stored segment has a holder");
        let anchors = persistently(async || world.segments(old.map(Head::anchor)).await).await?;
        for anchor in anchors.values() {
            vouch(world, overview, anchor).await?;
        }
        let holders = upload.segments.iter().chain(anchors.values()).flat_map(|segment| &segment.holders);
        let receipt = Receipt {
            name: name.clone(),
            previous: old.map(|old| Reader { table: old.table, version: old.version }),
            witnesses: holders.map(|holder| holder.worker).collect::<BTreeSet<_>>().into_iter().collect(),
            missed: None,
            quorum: upload
                .segments
                .first()
                .map_or(old.map_or(1, Head::holders_wanted), |segment| segment.holders.len()),
            has_new_data: !upload.segments.is_empty(),
            dropped_table: old.filter(|_| same_table.is_none()).map(|old| old.table),
            obsolete_parts: old
                .iter()
                .flat_map(|old| &old.parts)
                .map(|part| part.id)
                .filter(|id| !kept.contains(id))
                .collect(),
            strays: upload.strays.clone(),
        };
        let mut txn = self.txn().swap(&keys::head(name), old, new.as_ref());
        // A removal that began meanwhile did not know that this table needs so many workers.
        if let Some(new) = new.filter(|new| same_table.is_none_or(|old| new.copies > old.copies)) {
            let staying =
                overview.roster.members.values().filter(|member| member.is_serving() && member.weight > 0.0).count();
            ensure!(
                staying >= new.holders_wanted(),
                "COPIES={} needs {} workers, and only {staying} are staying; add workers, or lower COPIES",
                new.copies,
                new.holders_wanted()
            );
            txn = txn.expect(&keys::roster(), overview.roster.stored());
            if new.copies > 0 {
                txn = txn.put(&keys::demand(), &self.id);
            }
        }
        let intent = Intent { phase: Phase::Committed(receipt), ..self.intent.clone() };
        Ok((txn.put(&keys::intent(self.id), &intent), intent))
    }
}
