//! A worker's decisions about its own disk: what to keep, what to remember and what to unlink.
//!
//! Before it acts on the catalogue's word, a worker adds one to its mark there and on its disk. A
//! catalogue with a lower mark has therefore lost something that this worker knows.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::{Mutex, Notify};

use super::shelf::{Memo, REMEMBERED_DROPS, REMEMBERED_MERGES, Shelf};
use crate::pool::catalogue::{Found, Txn, keys};
use crate::pool::format::worker::{MergeRecord, PoolDescription};
use crate::pool::records::{CopyName, Freeze, Head, Id, Intent, Member, Phase, Retirement, Roster, SegmentId};
use crate::pool::requests::Inventory;
use crate::pool::settings::{Settings, TableName};
use crate::pool::world::{World, persistently};

const RETIREMENTS_AT_ONCE: usize = 64;
const MOST_INTENTS: usize = 5000;

pub(super) struct State {
    epoch: u64,
    pub roster: Roster,
    settings: Settings,
    /// The catalogue's, when those two were read.
    generation: Option<Id>,
    heads: BTreeMap<Id, Head>,
    pub tombstones: Vec<Id>,
    unconfirmed: BTreeSet<Id>,
    copies: BTreeSet<CopyName>,
    merges: Vec<MergeRecord>,
    /// By table.
    pub drops: BTreeMap<Id, Head>,
}

impl State {
    fn holds(&self, part: Id) -> bool {
        let first = CopyName { segment: SegmentId { part, index: 0 }, ..CopyName::default() };
        self.copies.range(first..).next().is_some_and(|copy| copy.segment.part == part)
    }
}

fn lists(heads: &[Head], part: Id) -> bool {
    heads.iter().flat_map(|head| &head.parts).any(|listed| listed.id == part)
}

fn read_heads(txn: Txn, tables: &[TableName]) -> Txn {
    tables.iter().fold(txn, |txn, name| txn.read(&keys::head(name)))
}

fn heads_in(found: &Found, tables: &[TableName]) -> Result<Vec<Head>> {
    tables.iter().filter_map(|name| found.get(&keys::head(name)).transpose()).collect()
}

pub struct Worker<S> {
    pub id: Id,
    pub shelf: S,
    /// Notified when the roster or the settings turn out to have changed.
    pub news: Notify,
    /// Held from asking the catalogue until the disk is changed accordingly.
    pub(super) state: Mutex<State>,
}

impl<S: Shelf> Worker<S> {
    pub fn new(
        id: Id,
        shelf: S,
        Inventory { epoch, roster, settings, heads, tombstones, unconfirmed, copies, merges, drops }: Inventory,
    ) -> Self {
        let heads = heads.into_iter().map(|head| (head.table, head)).collect();
        Self {
            id,
            shelf,
            news: Notify::new(),
            state: State {
                epoch,
                roster,
                settings,
                generation: None,
                heads,
                tombstones,
                unconfirmed,
                copies: copies.into_iter().collect(),
                merges,
                drops: drops.into_iter().map(|head| (head.table, head)).collect(),
            }
            .into(),
        }
    }

    pub async fn remembered_roster(&self) -> Roster {
        self.state.lock().await.roster.clone()
    }

    /// Reads from a catalogue that is not frozen and has lost nothing. With `acts`, the mark moves on.
    pub(super) async fn consult(&self, world: &S::World, state: &mut State, reads: Txn, acts: bool) -> Result<Found> {
        let (key, freeze) = (keys::epoch(self.id), keys::freeze());
        loop {
            let mut txn = reads
                .clone()
                .read(&key)
                .read(&freeze)
                .expect(&freeze, None)
                .expect(&key, Some(&state.epoch).filter(|epoch| **epoch > 0));
            let next_mark = state.epoch.checked_add(1).context("this worker's mark in the catalogue is impossible")?;
            if acts {
                txn = txn.put(&key, &next_mark);
            }
            let found = world.transact(txn).await?;
            if found.succeeded {
                if acts {
                    state.epoch = next_mark;
                    self.shelf.save_epoch(state.epoch).await?;
                }
                return Ok(found);
            }
            match (found.get(&freeze)?, found.get(&key)?) {
                (Some(freeze), _) => bail!(freeze),
                // An earlier step went through, although its answer was lost.
                (None, Some(theirs)) if theirs > state.epoch => state.epoch = theirs,
                // It was emptied before it was removed, so it has nothing to add.
                (None, _) if state.roster.members.get(&self.id).is_some_and(Member::is_removed) => {
                    bail!("this worker was removed")
                }
                (None, theirs) => {
                    let name = state.roster.members.get(&self.id).map_or("a worker", |member| &member.name);
                    let cause = format!("the catalogue lacks changes that {name} knows of");
                    let ours = Freeze { cause, by: self.id };
                    let freezing = Txn::unless_frozen().expect(&key, theirs.as_ref()).put(&freeze, &ours);
                    // A reader must learn of the loss even if the catalogue has no room to record it.
                    world.attempt(freezing).await.context(ours)?;
                }
            }
        }
    }

    pub(super) async fn remember(&self, state: &mut State, mut memo: Memo) -> Result<()> {
        memo.settled.extend(memo.heads.iter().flat_map(|head| &head.parts).map(|part| part.id));
        memo.settled.retain(|part| state.unconfirmed.contains(part));
        memo.heads.retain(|head| state.heads.get(&head.table) != Some(head));
        memo.forget.extend(memo.tombstones.iter().filter(|id| state.heads.contains_key(id)));
        // A copy that no head here accounts for any longer needs another reason on record.
        let old =
            memo.heads.iter().map(|head| &head.table).chain(&memo.forget).filter_map(|table| state.heads.get(table));
        let listed: BTreeSet<_> = memo.heads.iter().flat_map(|head| &head.parts).map(|part| part.id).collect();
        let unlisted = old
            .flat_map(|head| &head.parts)
            .map(|part| part.id)
            .filter(|part| !listed.contains(part) && state.holds(*part));
        memo.tombstones.extend(unlisted.filter(|part| !memo.tombstones.contains(part)).collect::<BTreeSet<_>>());
        let surplus_merges = state.merges.len().saturating_sub(REMEMBERED_MERGES);
        memo.forgotten_merges = state.merges[..surplus_merges].iter().map(|merge| merge.part).collect();
        self.shelf.save(&memo).await?;
        state.merges.drain(..surplus_merges);
        state.merges.extend(memo.merge);
        state.drops.extend(memo.begun_drop.map(|head| (head.table, head)));
        state.drops.retain(|table, _| Some(*table) != memo.ended_drop);
        state.heads.extend(memo.heads.into_iter().map(|head| (head.table, head)));
        memo.forget.iter().for_each(|table| drop(state.heads.remove(table)));
        state.unconfirmed.retain(|part| !memo.settled.contains(part));
        state.unconfirmed.extend(memo.begun);
        state.tombstones.extend(memo.tombstones);
        if state.tombstones.len() > 2 * REMEMBERED_DROPS {
            state.tombstones.drain(..state.tombstones.len() - REMEMBERED_DROPS);
        }
        if let Some(description) = memo.description {
            state.roster = description.roster;
            state.settings = description.settings;
        }
        Ok(())
    }

    /// Unlinks what is retired, and keeps up with the roster and the settings.
    pub async fn tidy(&self, world: &S::World) -> Result<()> {
        self.finish_drops(world).await?;
        let retired = keys::retirements_of(self.id);
        loop {
            let state = &mut *self.state.lock().await;
            let found = self
                .consult(world, state, Txn::default().read(&keys::generation()).read_under(&retired, 1), false)
                .await?;
            if !found.by_id::<Retirement>(&retired)?.is_empty() {
                self.collect(world, state).await?;
            } else if found.get(&keys::generation())? != state.generation {
                self.learn_charter(world, state).await?;
            } else {
                return Ok(());
            }
        }
    }

    async fn learn_charter(&self, world: &S::World, state: &mut State) -> Result<()> {
        self.news.notify_one();
        let reads = Txn::default().read(&keys::generation()).read(&keys::roster()).read(&keys::settings());
        let found = self.consult(world, state, reads, true).await?;
        let description = PoolDescription {
            roster: found.get(&keys::roster())?.unwrap_or_default(),
            settings: found.get(&keys::settings())?.unwrap_or_default(),
        };
        self.remember(state, Memo { description: Some(description), ..Memo::default() }).await?;
        state.generation = found.get(&keys::generation())?;
        Ok(())
    }

    /// The only place where a copy is unlinked.
    async fn collect(&self, world: &S::World, state: &mut State) -> Result<()> {
        let retired = keys::retirements_of(self.id);
        let found = self.consult(world, state, Txn::default().read_under(&retired, RETIREMENTS_AT_ONCE), true).await?;
        let (mut doomed, mut tombstones, mut aborted, mut done) = (Vec::new(), Vec::new(), Vec::new(), Txn::default());
        for (id, retirement) in found.by_id::<Retirement>(&retired)? {
            doomed.extend(retirement.copies);
            doomed.extend(
                retirement
                    .aborted
                    .iter()
                    .flat_map(|aborted| state.copies.iter().filter(move |copy| copy.intent == *aborted)),
            );
            tombstones.extend(retirement.tombstones);
            aborted.extend(retirement.aborted);
            done = done.write(&keys::retirement(self.id, id), None);
        }
        // On a full disk this can be noted only once there is room.
        let noted = self.remember(state, Memo { tombstones: tombstones.clone(), ..Memo::default() }).await;
        self.shelf.unlink(doomed.clone()).await?;
        for copy in &doomed {
            state.copies.remove(copy);
        }
        let parts: BTreeSet<_> = doomed.iter().map(|copy| copy.segment.part).collect();
        let is_over = |head: &&Head| {
            head.parts.iter().any(|part| parts.contains(&part.id))
                && !head.parts.iter().any(|part| state.holds(part.id))
        };
        let mut over: Vec<_> =
            state.heads.values().filter(is_over).map(|head| (head.table, head.name.clone())).collect();
        if !over.is_empty() {
            // This worker may be standing in for a holder that has not heard of that head.
            let found =
                self.consult(world, state, Txn::default().read_under(keys::INTENTS, MOST_INTENTS), false).await?;
            let intents = found.by_id::<Intent>(keys::INTENTS)?;
            let unheard: BTreeSet<_> =
                intents.values().filter_map(Intent::unheard).map(|receipt| &receipt.name).collect();
            over.retain(|(_, name)| intents.len() < MOST_INTENTS && !unheard.contains(name));
        }
        let forget = over.into_iter().map(|(table, _)| table).collect();
        let settled = parts.into_iter().chain(aborted).filter(|part| !state.holds(*part)).collect();
        self.remember(
            state,
            Memo {
                forget,
                settled,
                tombstones: if noted.is_ok() { Vec::new() } else { tombstones },
                ..Memo::default()
            },
        )
        .await?;
        world.attempt(done).await.map(drop)
    }

    /// Gives staged bytes their names, if the intent is still open. An abort that comes later is
    /// collected after this, so nothing is left behind.
    pub async fn admit(
        &self,
        world: &S::World,
        intent: Id,
        staged: Vec<(S::Staged, CopyName)>,
        tables: &[TableName],
        merge: Option<MergeRecord>,
    ) -> Result<()> {
        assert!(staged.iter().all(|(_, copy)| copy.intent == intent), "an abort would not find these copies");
        let state = &mut *self.state.lock().await;
        let reads = read_heads(Txn::default().read(&keys::intent(intent)).read(&keys::generation()), tables);
        let is_new_part =
            staged.iter().any(|(_, copy)| copy.segment.part == intent) && !state.unconfirmed.contains(&intent);
        // A long put should outlast a restart of etcd.
        let found = persistently(async || {
            match self.consult(world, state, reads.clone(), is_new_part || !tables.is_empty()).await {
                Err(error) if !error.is::<Freeze>() => Err(error),
                outcome => Ok(outcome),
            }
        })
        .await??;
        ensure!(
            found.get(&keys::intent(intent))?.is_some_and(|intent| intent.phase == Phase::Open),
            "the pool has given this write up"
        );
        // A recovery must know of every worker that may have witnessed this write's commit.
        if found.get(&keys::generation())? != state.generation {
            self.learn_charter(world, state).await?;
        }
        let heads = heads_in(&found, tables)?;
        let tombstones = staged
            .iter()
            .map(|(_, copy)| copy.segment.part)
            .filter(|part| *part != intent && !lists(&heads, *part))
            .collect();
        self.remember(
            state,
            Memo { heads, tombstones, merge, begun: Vec::from_iter(is_new_part.then_some(intent)), ..Memo::default() },
        )
        .await?;
        // Listed first, so that an abort finds them even if only some of the renames succeed.
        state.copies.extend(staged.iter().map(|(_, copy)| *copy));
        self.shelf.shelve(staged).await
    }

    pub(super) async fn witness(&self, world: &S::World, intent: Id, table: &TableName) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let found = self
            .consult(world, state, Txn::default().read(&keys::intent(intent)).read(&keys::head(table)), true)
            .await?;
        let Some(Intent { phase: Phase::Committed(receipt), .. }) = found.get(&keys::intent(intent))? else {
            bail!("the catalogue does not know of that commit");
        };
        let heads = Vec::from_iter(found.get(&keys::head(table))?);
        let overtaken = Some(intent).filter(|part| state.holds(*part) && !lists(&heads, *part));
        let tombstones = receipt.obsolete_parts.into_iter().chain(receipt.dropped_table).chain(overtaken).collect();
        self.remember(state, Memo { heads, tombstones, settled: vec![intent], ..Memo::default() }).await
    }

    /// Vouches, and makes sure that it has the heads that list these copies.
    pub(super) async fn account_for(&self, world: &S::World, copies: &[CopyName], tables: &[TableName]) -> Result<()> {
        let state = &mut *self.state.lock().await;
        if tables.is_empty() || !copies.iter().any(|copy| state.unconfirmed.contains(&copy.segment.part)) {
            return self.consult(world, state, Txn::default(), false).await.map(drop);
        }
        let found = self.consult(world, state, read_heads(Txn::default(), tables), true).await?;
        self.remember(state, Memo { heads: heads_in(&found, tables)?, ..Memo::default() }).await
    }

    pub(super) async fn inventory(&self) -> Inventory {
        let State { epoch, roster, settings, heads, tombstones, unconfirmed, copies, merges, drops, .. } =
            &*self.state.lock().await;
        Inventory {
            epoch: *epoch,
            roster: roster.clone(),
            settings: settings.clone(),
            heads: heads.values().cloned().collect(),
            tombstones: tombstones.clone(),
            unconfirmed: unconfirmed.clone(),
            copies: copies.iter().copied().collect(),
            merges: merges.clone(),
            drops: drops.values().cloned().collect(),
        }
    }
}
