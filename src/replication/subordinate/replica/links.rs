//! Publishes a file that the replica has under another name already, as a hard link.
//!
//! The ledger and the history know each name on its own. So a linked file is never changed in place: the name that
//! changes gets a file of its own, and its siblings are linked to that when their turn comes.

use super::ledger_batch::{LedgerBatch, reading, record_for};
use crate::files::target::{Applied, Obstacle};
use crate::store::attributes::has_already;
use crate::store::{Doing, IntentRecord, Record, Result, Trust};
use crate::wire::control::{FileOffer, Op, Sibling};
use crate::wire::{Kind, Stat};

impl LedgerBatch<'_, '_> {
    /// The sibling's record and stat, if it is untouched and looks like the offered file.
    fn usable(&self, Sibling { path, lineage }: &Sibling, offer: &FileOffer) -> Result<Option<(Record, Stat)>> {
        let Ok((file, stat)) = self.tree().open_file(path) else { return Ok(None) };
        let Some(record) = self.untouched_record(path, *lineage, &stat)? else { return Ok(None) };
        let inherited = self.publisher.destination.handed_down_to(path)?;
        let is_usable = record.trust.is_current()
            && !self.ledger.is_lent(path)
            && stat.size == offer.size_now
            && has_already(&file, &stat, &offer.attributes, &inherited).doing("look at", path)?;
        Ok(is_usable.then_some((record, stat)))
    }

    pub fn link(&mut self, op: &Op, offer: &FileOffer) -> Result<Applied> {
        let Some(sibling) = offer.link.as_ref().filter(|sibling| sibling.path != op.path) else {
            return Ok(Applied::Redo);
        };
        // A plain offer knows how to meet the hook.
        let concerns_hook =
            self.ledger.is_lent(&op.path) || reading(&op.path, self.ledger.consumed(&op.path))?.is_some();
        let Some((record, stat)) = self.usable(sibling, offer)?.filter(|_| !concerns_hook) else {
            return Ok(Applied::Redo);
        };
        let found = self.look_at(&op.path)?;
        let obstacle = self.obstacle_for(op, found)?;
        let is_there = found.is_some_and(|found| found == stat);
        // A plain offer compares what would otherwise be kept, and tells a mere touch from an arrival.
        let needs_comparing = obstacle != Obstacle::Overwrite || op.arrival.is_some_and(|arrival| arrival.is_presumed);
        if !is_there && found.is_some() && needs_comparing {
            return Ok(Applied::Redo);
        }
        self.intend(IntentRecord::change(&sibling.path, record.lineage, record.as_of, &stat, stat.size))?;
        self.set(&sibling.path, Some(Record { is_linked: true, ..record }));
        if !is_there {
            match found {
                Some(found) => self.save(&op.path, &found, None)?,
                None => self.note_created(&op.path),
            }
            self.intend(IntentRecord::place(&op.path, op.lineage, op.as_of, &stat))?;
            if !self.publisher.link(&sibling.path, &op.path, found, obstacle)? {
                return Ok(Applied::Redo);
            }
        }
        let linked = self.tree().stat(&op.path)?.filter(|now| now.kind == Kind::File && now.has_contents_of(&stat));
        if linked.is_none() {
            return Ok(Applied::Redo);
        }
        // The sibling may be of an earlier version with the same size and mtime, so the file is a doubt until it is hashed.
        self.set_with_arrival(op, Record { is_linked: true, ..record_for(op, linked, 0, Trust::Unchecked) });
        self.drop_stale_journals(op).map(|()| Applied::Done)
    }
}
