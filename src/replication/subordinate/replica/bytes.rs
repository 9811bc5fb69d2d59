//! Publishes a replica's operations that carry bytes: whole files and appends.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use super::ledger_batch::{ExtendedFile, LedgerBatch, reading, record_for};
use super::steps::{all_of, grown};
use crate::files::target::{Applied, Assembly, FileAttempt, InPlacePatch, Obstacle, Tail};
use crate::history::Successor;
use crate::store::redo::{self, InPlace};
use crate::store::{Doing, Error, IntentRecord, PRESUMED_VERSION, Record, Result, Trust, content, stat_of};
use crate::wire::control::{FileOffer, Offer, Op};
use crate::wire::{Attributes, Hash, Kind, Stat};

fn has_other_names(file: &File) -> bool {
    file.metadata().is_ok_and(|found| found.nlink() > 1)
}

impl LedgerBatch<'_, '_> {
    pub fn file(&mut self, incoming: &FileAttempt, offer: &FileOffer, assembly: Assembly) -> Result<Applied> {
        let op = &incoming.offer.op;
        let Some(basis) = incoming.basis() else { return Ok(Applied::Redo) };
        if matches!(assembly, Assembly::Declined) {
            return self.decline(op);
        }
        if self.ledger.is_lent(&op.path)
            && let Some(arrival) = op.arrival
            && reading(&op.path, self.ledger.last_known(&op.path))?.is_none_or(|known| known.arrival != arrival.token)
        {
            self.pass_over_if_lent(&op.path)?;
        }
        if let Assembly::Replace(replacement) = &assembly
            && basis.old.is_none()
            && self.decline_if_only_touched(incoming, &replacement.stat)?
        {
            return Ok(Applied::Declined);
        }
        self.publisher.check_spelling_above(&op.path)?;
        let found = if basis.old.is_some() { self.look_at(&op.path)? } else { None };
        if basis.is_outdated_by(found) {
            return Ok(Applied::Redo);
        }
        let obstacle = self.obstacle_for(op, found)?;
        if offer.is_torn() {
            self.announce_torn(&incoming.offer)?;
        }
        let is_presumed = matches!(assembly, Assembly::Adopt(_))
            && found.is_some_and(|found| found.meta.mtime == offer.attributes.meta.mtime)
            && self.record(&op.path)?.is_some_and(|record| record.is_inherited());
        let is_old_news = op.arrival.is_some_and(|arrival| arrival.is_presumed)
            && matches!(assembly, Assembly::Adopt(_) | Assembly::Extend)
            && reading(&op.path, self.ledger.last_known(&op.path))?.is_some_and(|record| record.trust.is_current());
        let is_linked = matches!(&assembly, Assembly::Adopt(file) if has_other_names(file))
            && self.record(&op.path)?.is_some_and(|record| record.is_linked);
        let stat = match (assembly, found) {
            (Assembly::Patch(patch), Some(found)) => self.patch(incoming, offer, &found, patch)?,
            (Assembly::Adopt(file), Some(found)) => {
                incoming.discard();
                // The file's name may be no more durable than its bytes.
                self.publisher.editor.parent(&op.path)?;
                self.adopt(&incoming.offer, file, &found, &offer.attributes)?
            }
            (Assembly::Extend, Some(found)) => {
                self.publisher.editor.parent(&op.path)?;
                let stat = self.extend(incoming, &found, basis.size, &offer.attributes)?;
                incoming.discard();
                stat
            }
            (Assembly::Replace(replacement), _) => {
                let loses_nothing = replacement.old_is_prefix
                    && found == basis.old
                    && found.is_some_and(|found| found.kind == Kind::File);
                let obstacle = if loses_nothing { Obstacle::Overwrite } else { obstacle };
                if let Some(found) = found.filter(|found| found.kind != Kind::Dir && obstacle == Obstacle::Overwrite) {
                    let shared = if loses_nothing { all_of(found.size) } else { incoming.shared_with_old() };
                    let Stat { inode, size, meta, .. } = replacement.stat;
                    let successor = Successor { inode, size, mtime: meta.mtime, shared, keeps_xattrs: false };
                    self.save(&op.path, &found, Some(successor).filter(|_| found.kind == Kind::File))?;
                }
                let carried = self.publisher.replace(incoming, offer, replacement, found, obstacle)?;
                let Some(stat) = self.publisher.stat_replaced(incoming, carried)? else {
                    return Ok(Applied::Redo);
                };
                stat
            }
            _ => return Ok(Applied::Redo),
        };
        let trust = match offer.version {
            _ if offer.is_torn() => Trust::Torn,
            _ if is_presumed => Trust::Unchecked,
            0 => Trust::Unchecked,
            _ => Trust::Sound,
        };
        let version = if is_presumed { PRESUMED_VERSION } else { offer.label() };
        let record = Record { is_linked, ..record_for(op, Some(stat), version, trust) };
        if is_old_news {
            self.set(&op.path, Some(record));
        } else {
            self.set_with_arrival(op, record);
        }
        self.drop_stale_journals(op).map(|()| Applied::Done)
    }

    /// Takes the offer of a file that the hook has consumed for done.
    fn decline(&mut self, op: &Op) -> Result<Applied> {
        // The hook may have failed meanwhile.
        let Some(record) = reading(&op.path, self.ledger.consumed(&op.path))? else { return Ok(Applied::Redo) };
        // While the hook runs, its record must stay as it is.
        if record.trust == Trust::Consumed || self.record_of(&op.path, op.lineage)?.is_none() {
            let arrival = op.arrival.map_or(record.arrival, |arrival| arrival.token);
            self.set(&op.path, Some(Record { lineage: op.lineage, as_of: op.as_of, arrival, ..record }));
        }
        Ok(Applied::Declined)
    }

    /// Drops a staged file that nobody was heard to write, and whose bytes the hook has consumed. Returns whether it did.
    fn decline_if_only_touched(&mut self, incoming: &FileAttempt, staged: &Stat) -> Result<bool> {
        let op = &incoming.offer.op;
        let Some(arrival) = op.arrival.filter(|arrival| arrival.is_presumed) else { return Ok(false) };
        let consumed = reading(&op.path, self.ledger.consumed(&op.path))?;
        let Some(record @ Record { trust: Trust::Consumed, stat: Some(old), .. }) = consumed else { return Ok(false) };
        let file = &incoming.stage(self.publisher.destination)?.file;
        if old.size != staged.size || content::fingerprint_of(file, old.size).doing("read", &op.path)? != record.version
        {
            return Ok(false);
        }
        incoming.discard();
        let stat = Some(Stat { meta: staged.meta, ..old });
        self.set(
            &op.path,
            Some(Record { lineage: op.lineage, as_of: op.as_of, arrival: arrival.token, stat, ..record }),
        );
        Ok(true)
    }

    /// Lists a file as torn before any reader can see it so, and before a power cut could leave it so.
    fn announce_torn(&mut self, Offer { op, .. }: &Offer) -> Result<()> {
        let earlier = self.record(&op.path)?.unwrap_or(Record::missing(op.lineage));
        if earlier.trust != Trust::Torn {
            self.ledger.set_pending(&op.path, Some(Record { trust: Trust::Torn, ..earlier }));
            self.intend(IntentRecord::tear(&op.path))?;
            self.ledger.sync_intents().doing("write the ledger for", &op.path).map_err(Error::generalised)?;
        }
        Ok(())
    }

    /// Writes the changed ranges over the file's own.
    fn patch(
        &mut self,
        incoming: &FileAttempt,
        offer: &FileOffer,
        found: &Stat,
        InPlacePatch { file, ranges }: InPlacePatch,
    ) -> Result<Stat> {
        let Offer { op, .. } = &incoming.offer;
        let destination = self.publisher.destination;
        let size = incoming.basis().map_or(offer.size, |basis| basis.size);
        let mut shared = all_of(found.size.min(size));
        ranges.iter().for_each(|range| shared.remove(range.clone()));
        let mtime = offer.attributes.meta.mtime;
        self.save(&op.path, found, Some(Successor { inode: found.inode, size, mtime, shared, keeps_xattrs: false }))?;
        // Nothing else will have the old bytes, even after a power cut.
        destination.history.sync(&destination.tree);
        let patch = InPlace {
            path: &op.path,
            file: &file,
            staged: &incoming.stage(destination)?.file,
            ranges: &ranges,
            size,
            lineage: op.lineage,
            as_of: op.as_of,
            is_torn: offer.is_torn(),
        };
        // Any fault ends the session, and the next one finishes the patch before it does anything else.
        let halting = |error: Error| {
            if error.may_pass() {
                error
            } else {
                Error::new("patch", &op.path, io::Error::new(io::ErrorKind::ResourceBusy, error))
            }
        };
        let patched = redo::patch_in_place(&destination.tree, destination.staging.top()?, &patch, || {
            let now = stat_of(&file).doing("look at", &op.path)?;
            self.intend(IntentRecord::change(&op.path, op.lineage, op.as_of, &now, size))
        });
        patched.map_err(halting)?;
        incoming.discard();
        self.publisher.finish_in_place(&op.path, file, &offer.attributes)
    }

    /// Takes a file that has the right bytes already.
    fn adopt(
        &mut self,
        Offer { op, .. }: &Offer,
        file: Arc<File>,
        found: &Stat,
        attributes: &Attributes,
    ) -> Result<Stat> {
        self.save(&op.path, found, Some(grown(found, found.size, attributes)))?;
        self.intend(IntentRecord::change(&op.path, op.lineage, op.as_of, found, found.size))?;
        self.publisher.finish_in_place(&op.path, file, attributes)
    }

    /// Adds the staged bytes past the file's end, front to back, so that a reader sees a true prefix.
    fn extend(&mut self, incoming: &FileAttempt, found: &Stat, size: u64, attributes: &Attributes) -> Result<Stat> {
        let Offer { op, .. } = &incoming.offer;
        let tail = Tail::of(incoming, self.publisher.destination, size)?;
        self.intend(IntentRecord::change(&op.path, op.lineage, op.as_of, found, size))?;
        let file = Arc::new(self.publisher.editor.open_for_append(&op.path, found)?);
        let now = stat_of(&file).doing("look at", &op.path)?;
        if now.inode != found.inode || now.size != found.size {
            let cause = io::Error::new(io::ErrorKind::ResourceBusy, "something else is writing it");
            return Err(Error::new("append to", &op.path, cause));
        }
        self.save(&op.path, found, Some(grown(found, size, attributes)))?;
        self.notes.extended.push(ExtendedFile { file: file.clone(), old_size: found.size });
        let copied = tail.copy_to(&file, found.size..size);
        // The copy leaves out a hole at the end.
        let grown = copied.and_then(|()| if stat_of(&file)?.size < size { file.set_len(size) } else { Ok(()) });
        if grown.is_err() {
            // Equalizing would take this node's own time for a later change on the master.
            let _ = file.set_modified(UNIX_EPOCH + Duration::from_micros(found.meta.mtime.micros()));
            // What did get written is still the master's, to add to or to delete.
            let trust = self.record(&op.path)?.map_or(Trust::Stale, |record| record.doubted().trust);
            self.vouch(op, stat_of(&file).ok(), 0, trust);
        }
        grown.doing("append to", &op.path)?;
        self.publisher.finish_in_place(&op.path, file, attributes)
    }

    pub fn append(
        &mut self,
        incoming: &FileAttempt,
        attributes: &Attributes,
        range: Range<u64>,
        guard: Hash,
    ) -> Result<Applied> {
        let op = &incoming.offer.op;
        let (file, found) = match self.tree().open_file(&op.path) {
            Err(error) if error.may_pass() => return Err(error),
            Err(_) => return Ok(Applied::Redo),
            Ok(opened) => opened,
        };
        let Some(record) = self.untouched_record(&op.path, op.lineage, &found)? else { return Ok(Applied::Redo) };
        if !(record.trust.is_current() || record.trust == Trust::Torn)
            || (record.is_linked && has_other_names(&file))
            || found.size < range.start
            || content::guard(&file, range.start).ok() != Some(guard)
        {
            return Ok(Applied::Redo);
        }
        let overlap = range.start..range.end.min(found.size);
        if !overlap.is_empty() {
            let tail = Tail::of(incoming, self.publisher.destination, range.end)?;
            if !tail.is_in(&file, overlap, range.end).doing("compare", &op.path)? {
                return Ok(Applied::Redo);
            }
        }
        let stat = if found.size < range.end {
            self.extend(incoming, &found, range.end, attributes)?
        } else {
            self.adopt(&incoming.offer, Arc::new(file), &found, attributes)?
        };
        // The label still names the bytes that the master remembers, and no offer of this size has it as a version.
        self.vouch(
            op,
            Some(stat),
            record.version,
            if record.trust == Trust::Torn { Trust::Torn } else { Trust::Unchecked },
        );
        self.drop_stale_journals(op).map(|()| Applied::Done)
    }
}
