//! How a worker answers each request of `pool/requests.rs`. This file touches the catalogue and the shelf.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::shelf::Shelf;
use super::state::Worker;
use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::{Contents, CopyName, Freeze, Segment};
use crate::pool::requests::{
    Check, CheckDepth, Condition, DropTable, Fetch, ListTables, TakeInventory, Tidy, Vouch, Witness,
};
use crate::pool::world::World;
use crate::wire::request::{Answer, Call, Update, route};

/// A worker that is not the planner never lists the tables.
const LISTING_PATIENCE: Duration = Duration::from_secs(30);

fn warn_of_damage(copy: CopyName, condition: Condition) {
    match condition {
        Condition::Sound => {}
        Condition::Damaged => tracing::warn!("the segment {copy} is damaged or missing, and will be replaced"),
        Condition::Miscoded => tracing::warn!("the segment {copy} does not decode; `pts pool scrub` names its table"),
    }
}

impl<S: Shelf> Worker<S> {
    pub async fn answer(&self, world: &S::World, call: &Call, on_update: &dyn Fn(Update)) -> Result<Answer> {
        route!(call, {
            Vouch => match self.check_catalogue(world).await {
                Ok(()) => None,
                Err(error) => Some(error.downcast::<Freeze>()?),
            },
            DropTable(head) => self.begin_drop(world, head).await?,
            Tidy => self.tidy(world).await?,
            Witness { intent, table } => self.witness(world, intent, &table).await?,
            check @ Check { .. }, responder => {
                self.check(world, check, &|bytes| on_update(responder.update(&bytes))).await?
            },
            ListTables => {
                let tables = self.table_desk.ask();
                self.wake_planner.notify_one();
                tokio::time::timeout(LISTING_PATIENCE, tables).await??
            },
            TakeInventory => self.inventory().await,
            fetch @ Fetch { .. }, responder => {
                self.fetch(world, fetch, &|bytes| on_update(responder.update(&bytes))).await?
            },
        })
    }

    async fn fetch(
        &self,
        world: &S::World,
        request: Fetch,
        on_progress: &dyn Fn(u64),
    ) -> Result<Vec<Result<Contents, String>>> {
        let Fetch { intent, wanted, tables, bytes_per_second, merge } = request;
        ensure!(wanted.len().max(tables.len()) <= MOST_OPS, "too much is wanted at once");
        let gathered = self.shelf.gather(world, &wanted, bytes_per_second, on_progress).await;
        let mut staged = Vec::new();
        let mut outcomes = Vec::new();
        for (wanted, gathered) in wanted.iter().zip(gathered) {
            match gathered {
                Ok((bytes, contents)) => {
                    staged.push((bytes, CopyName { segment: wanted.segment, intent, contents }));
                    outcomes.push(Ok(contents));
                }
                Err(error) => outcomes.push(Err(format!("{error:#}"))),
            }
        }
        if !staged.is_empty() {
            self.admit(world, intent, staged, &tables, merge).await?;
        }
        Ok(outcomes)
    }

    async fn check(&self, world: &S::World, request: Check, on_progress: &dyn Fn(u64)) -> Result<Vec<Condition>> {
        let Check { copies, tables, depth } = request;
        let mut conditions = Vec::new();
        let mut findings = Vec::new();
        for &copy in &copies {
            let condition = self.shelf.examine(copy, depth, on_progress).await?;
            conditions.push(condition);
            // Only a reread can clear a copy that the catalogue lists as damaged.
            if depth == CheckDepth::Reread || condition != Condition::Sound {
                findings.push((copy, condition));
            }
            // Finding a copy is progress too, although no byte of it is read.
            on_progress(1);
        }
        // The catalogue is checked afterwards, because one that is behind may list a copy that is about to be unlinked.
        self.account_for(world, &copies, &tables).await?;
        self.report_conditions(world, &findings).await?;
        Ok(conditions)
    }

    /// Corrects the catalogue wherever it is wrong about whether one of these copies is damaged.
    pub async fn report_conditions(&self, world: &S::World, findings: &[(CopyName, Condition)]) -> Result<()> {
        let ids: BTreeSet<_> = findings.iter().map(|(copy, _)| copy.segment).collect();
        let segments = world.segments(ids).await?;
        for &(copy, condition) in findings {
            if let Some(segment) = segments.get(&copy.segment) {
                self.record_condition(world, segment.clone(), copy, condition).await?;
            }
        }
        Ok(())
    }

    async fn record_condition(
        &self,
        world: &S::World,
        mut listed: Segment,
        copy: CopyName,
        condition: Condition,
    ) -> Result<()> {
        let key = keys::segment(copy.segment);
        loop {
            let mut corrected = listed.clone();
            for holder in &mut corrected.holders {
                if holder.worker == self.id && holder.intent == copy.intent {
                    holder.is_damaged = condition != Condition::Sound;
                }
            }
            if corrected == listed {
                return Ok(());
            }
            let txn = Txn::unless_frozen().read(&key).swap(&key, Some(&listed), Some(&corrected));
            let found = world.transact(txn).await?;
            if found.succeeded {
                warn_of_damage(copy, condition);
            }
            match found.get(&key)? {
                // The record had changed, perhaps because another holder is reporting on the same segment.
                Some(changed) if changed != listed => listed = changed,
                _ => return Ok(()),
            }
        }
    }
}
