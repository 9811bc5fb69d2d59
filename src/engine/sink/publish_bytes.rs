//! Publishes the operations that carry bytes: whole files and appends.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Incoming;
use super::assemble::{Assembly, Replacement};
use super::publisher::Publisher;
use crate::store::carry::Carried;
use crate::store::{Doing, Error, IntentRecord, Result, Trust, attributes, content, stat_of};
use crate::wire::control::{FileOffer, Op};
use crate::wire::{Attributes, Hash, Kind, Stat};

/// False asks for the operation to be offered again.
pub(super) type Applied = Result<bool>;

impl Publisher<'_> {
    pub fn file(&mut self, incoming: &Incoming, offer: &FileOffer, assembly: Assembly) -> Applied {
        let op = &incoming.offer.op;
        let Some(basis) = incoming.basis.get() else { return Ok(false) };
        self.check_spelling_above(&op.path)?;
        let found = if basis.old.is_some() { self.look_at(&op.path)? } else { None };
        if found.is_some_and(|found| found.kind == Kind::File) && found != basis.old {
            return Ok(false);
        }
        let is_unchanged = matches!(assembly, Assembly::Adopt(_));
        let stat = match (assembly, found) {
            (Assembly::Adopt(file), Some(found)) => {
                self.out.adopted.push(incoming.offer.number);
                incoming.discard();
                // Its name may be no more durable than its bytes.
                self.editor.parent(&op.path)?;
                self.intend(|| vec![IntentRecord::change(&op.path, op.lineage, op.as_of, &found, found.size)])?;
                self.finish_in_place(op, Arc::new(file), &offer.attributes)?
            }
            (Assembly::Extend, Some(found)) => {
                self.editor.parent(&op.path)?;
                let stat = self.extend(incoming, &found, basis.size, &offer.attributes)?;
                incoming.discard();
                stat
            }
            (Assembly::Replace(replacement), _) => {
                let is_expendable = (replacement.old_is_prefix && found == basis.old)
                    || (op.may_replace && self.may_overwrite(&op.path, op.lineage, found)?);
                let overwrite = self.make_way(&op.path, found, is_expendable)?;
                let Some(stat) = self.replace(incoming, offer, replacement, overwrite)? else { return Ok(false) };
                stat
            }
            _ => return Ok(false),
        };
        self.vouch(op, Some(stat), offer.version, if offer.version == 0 { Trust::Unchecked } else { Trust::Sound });
        self.drop_stale_companions(op, is_unchanged).map(|()| true)
    }

    /// Moves the staged file to its path. `None` if something has taken that meanwhile.
    fn replace(
        &mut self,
        incoming: &Incoming,
        offer: &FileOffer,
        Replacement { inherited, mut shortfalls, .. }: Replacement,
        overwrite: bool,
    ) -> Result<Option<Stat>> {
        let path = &incoming.offer.op.path;
        let staged = incoming.stage(self.destination)?;
        self.editor.parent(path)?;
        // The file's directory may have been made, or changed, earlier in this batch.
        let inherited_now = self.heritage.of(path)?;
        if *inherited_now != inherited {
            shortfalls = attributes::apply(&staged.file, &offer.attributes, inherited_now)
                .doing("set the attributes of", path)?;
            self.editor.will_sync(path, staged.file.clone());
        }
        self.note_shortfalls(path, shortfalls);
        match self.editor.publish_as(&staged.entry, path, overwrite)? {
            Carried::Renamed => stat_of(&staged.file).map(Some).doing("look at", path),
            Carried::Copied => self.destination.tree.stat(path),
            Carried::Blocked => Ok(None),
        }
    }

    fn finish_in_place(&mut self, op: &Op, file: Arc<File>, attributes: &Attributes) -> Result<Stat> {
        let inherited = self.heritage.of(&op.path)?;
        let shortfalls = attributes::apply(&file, attributes, inherited).doing("set the attributes of", &op.path)?;
        self.note_shortfalls(&op.path, shortfalls);
        self.editor.will_sync(&op.path, file.clone());
        stat_of(&file).doing("look at", &op.path)
    }

    /// Adds the staged bytes past the file's end, front to back, so a reader sees a true prefix.
    fn extend(&mut self, incoming: &Incoming, found: &Stat, size: u64, attributes: &Attributes) -> Result<Stat> {
        let op = &incoming.offer.op;
        let staged = incoming.stage(self.destination)?;
        self.intend(|| vec![IntentRecord::change(&op.path, op.lineage, op.as_of, found, size)])?;
        let file = Arc::new(self.editor.open_for_append(&op.path, found)?);
        let now = stat_of(&file).doing("look at", &op.path)?;
        if now.inode != found.inode || now.size != found.size {
            let cause = io::Error::new(io::ErrorKind::ResourceBusy, "something else is writing it");
            return Err(Error::new("append to", &op.path, cause));
        }
        self.out.extended.push((file.clone(), found.size));
        let copied = content::copy(&staged.file, &file, found.size..size);
        // The copy leaves out a hole at the end.
        let grown = copied.and_then(|()| if stat_of(&file)?.size < size { file.set_len(size) } else { Ok(()) });
        if grown.is_err() {
            // What did get written is still the master's, to add to or to delete.
            self.vouch(op, stat_of(&file).ok(), 0, Trust::Stale);
        }
        grown.doing("append to", &op.path)?;
        self.finish_in_place(op, file, attributes)
    }

    pub fn append(&mut self, incoming: &Incoming, attributes: &Attributes, range: Range<u64>, guard: Hash) -> Applied {
        let op = &incoming.offer.op;
        let (file, found) = match self.destination.tree.open_file(&op.path) {
            Err(error) if error.may_pass() => return Err(error),
            Err(_) => return Ok(false),
            Ok(opened) => opened,
        };
        let is_current =
            self.destination.owned(&op.path, op.lineage, &found)?.is_some_and(|record| record.trust.is_current());
        if !is_current || found.size < range.start || content::guard(&file, range.start).ok() != Some(guard) {
            return Ok(false);
        }
        let overlap = range.start..range.end.min(found.size);
        if !overlap.is_empty() {
            let staged = &incoming.stage(self.destination)?.file;
            let is_equal = staged.set_len(range.end).and_then(|()| content::equal(&file, staged, overlap));
            if !is_equal.doing("compare", &op.path)? {
                return Ok(false);
            }
        }
        let stat = if found.size < range.end {
            self.extend(incoming, &found, range.end, attributes)?
        } else {
            self.intend(|| vec![IntentRecord::change(&op.path, op.lineage, op.as_of, &found, found.size)])?;
            self.finish_in_place(op, Arc::new(file), attributes)?
        };
        self.vouch(op, Some(stat), 0, Trust::Unchecked);
        self.drop_stale_companions(op, false).map(|()| true)
    }
}
