//! Decides how a complete file meets what is at its path, and gets it ready for that.

use std::fs::File;

use super::Destination;
use super::incoming::{Basis, Incoming};
use crate::store::{Doing, Result, apply_meta, content};
use crate::wire::Kind;
use crate::wire::control::FileOffer;

/// Up to this size a new tail is copied onto the old file, so that its readers keep following it.
const MOST_COPIED_TAIL_BYTES: u64 = 64 << 20;

pub(super) enum Assembly {
    /// What is at the path changed while the bytes travelled.
    Redo,
    /// The old file has the right bytes already.
    Adopt(File),
    /// The old file is a prefix, and the staged one has the rest.
    Extend,
    /// The staged file is whole. Once synced, it can take the old one's place.
    Replace { old_is_prefix: bool },
}

pub(super) fn assemble(
    destination: &Destination,
    incoming: &Incoming,
    offer: &FileOffer,
    Basis { old, size }: Basis,
) -> Result<Assembly> {
    let path = &incoming.offer.op.path;
    let mut old_is_prefix = false;
    if let Some(old) = old.filter(|old| old.kind == Kind::File) {
        let old_file = match destination.tree.open_file(path) {
            Ok((file, now)) if now == old => file,
            Err(error) if !error.is_absence() => return Err(error),
            _ => return Ok(Assembly::Redo),
        };
        // A batch that stops short is assembled again, so nothing here may be used up.
        let reused = incoming.progress.lock().reused.clone();
        if old.size == size && reused.gaps(&(0..size)).next().is_none() {
            return Ok(Assembly::Adopt(old_file));
        }
        let staged = incoming.stage(&destination.staging)?;
        staged.file.set_len(size).doing("stage", path)?;
        old_is_prefix = old.size <= size;
        for gap in reused.gaps(&(0..old.size)) {
            old_is_prefix = old_is_prefix && content::equal(&old_file, &staged.file, gap).unwrap_or(false);
        }
        if old_is_prefix && old.size == size {
            return Ok(Assembly::Adopt(old_file));
        }
        if old_is_prefix && destination.ledger().is_some() && size - old.size <= old.size.max(MOST_COPIED_TAIL_BYTES) {
            return Ok(Assembly::Extend);
        }
        for range in reused {
            if staged.resumed {
                staged.clear(range.clone()).inspect_err(|_| incoming.discard()).doing("patch", path)?;
            }
            content::copy(&old_file, &staged.file, range).doing("patch", path)?;
        }
    }
    let staged = incoming.stage(&destination.staging)?;
    if offer.sparse {
        staged.file.set_len(size).doing("stage", path)?;
    }
    apply_meta(&staged.file, &offer.meta).doing("set the attributes of", path)?;
    Ok(Assembly::Replace { old_is_prefix })
}
