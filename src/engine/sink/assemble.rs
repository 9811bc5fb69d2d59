//! Decides how a complete file meets what is at its path, and gets it ready for that.

use std::fs::File;
use std::io;

use super::Destination;
use super::destination::Heritage;
use super::incoming::{Basis, Incoming};
use crate::store::attributes::{self, Inheritance, Shortfalls};
use crate::store::{Doing, Error, Result, content, stat_of};
use crate::wire::control::FileOffer;
use crate::wire::{Kind, Stat};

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
    Replace(Replacement),
}

pub(super) struct Replacement {
    pub old_is_prefix: bool,
    /// How the staged file looks with its attributes set, and under what they were set.
    pub stat: Stat,
    pub inherited: Inheritance,
    pub shortfalls: Shortfalls,
}

/// Whether we may change the file itself, and not only replace it.
fn is_ours_to_change(file: &Stat) -> bool {
    let user = rustix::process::geteuid();
    user.is_root() || user.as_raw() == file.meta.uid
}

pub(super) fn assemble(
    destination: &Destination,
    heritage: &mut Heritage<'_>,
    incoming: &Incoming,
    offer: &FileOffer,
    Basis { old, size }: Basis,
) -> Result<Assembly> {
    let path = &incoming.offer.op.path;
    let mut old_is_prefix = false;
    let readable = match old.filter(|old| old.kind == Kind::File).map(|_| destination.open_old(path)) {
        Some(Ok(Some((_, now)))) if Some(now) != old => return Ok(Assembly::Redo),
        Some(Ok(None)) if !incoming.progress.lock().reused.is_empty() => return Ok(Assembly::Redo),
        Some(Err(error)) if error.is_absence() => return Ok(Assembly::Redo),
        opened => opened.transpose()?.flatten(),
    };
    if let Some((old_file, old)) = readable {
        // A batch that stops short is assembled again, so nothing here may be used up.
        let reused = incoming.progress.lock().reused.clone();
        if old.size == size && reused.gaps(&(0..size)).next().is_none() {
            return Ok(Assembly::Adopt(old_file));
        }
        let staged = incoming.stage(destination)?;
        staged.file.set_len(size).doing("stage", path)?;
        old_is_prefix = old.size <= size;
        for gap in reused.gaps(&(0..old.size)) {
            old_is_prefix = old_is_prefix && content::equal(&old_file, &staged.file, gap).unwrap_or(false);
        }
        if old_is_prefix && old.size == size {
            return Ok(Assembly::Adopt(old_file));
        }
        let may_extend = old_is_prefix && destination.ledger().is_some() && is_ours_to_change(&old);
        if may_extend && size - old.size <= old.size.max(MOST_COPIED_TAIL_BYTES) {
            return Ok(Assembly::Extend);
        }
        for range in reused {
            if staged.resumed {
                staged.clear(range.clone()).inspect_err(|_| incoming.discard()).doing("patch", path)?;
            }
            content::copy(&old_file, &staged.file, range).doing("patch", path)?;
        }
    }
    let staged = incoming.stage(destination)?;
    if offer.sparse {
        staged.file.set_len(size).doing("stage", path)?;
    }
    let inherited = heritage.of(path)?.clone();
    let shortfalls =
        attributes::apply(&staged.file, &offer.attributes, &inherited).doing("set the attributes of", path)?;
    let stat = stat_of(&staged.file).doing("look at", path)?;
    if stat.size != size {
        incoming.discard();
        let cause = format!("it was put together with {} bytes instead of {size}", stat.size);
        return Err(Error::new("publish", path, io::Error::other(cause)).generalised());
    }
    Ok(Assembly::Replace(Replacement { old_is_prefix, stat, inherited, shortfalls }))
}
