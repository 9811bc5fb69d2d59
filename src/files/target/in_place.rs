//! Decides whether a file is patched in place, and where. Looks at the disk, and changes nothing.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rangemap::RangeSet;
use rustix::fs::OFlags;

use super::destination::Destination;
use super::state::FileAttempt;
use crate::io::sys;
use crate::store::{Doing, Result, content};
use crate::wire::control::Action;
use crate::wire::{CHUNK_BYTES, Stat};

/// The file, open for writing, and the ranges of the staged one that it gets.
pub struct InPlacePatch {
    pub file: Arc<File>,
    pub ranges: Vec<Range<u64>>,
}

fn data_in(file: &File, ranges: &RangeSet<u64>) -> io::Result<RangeSet<u64>> {
    ranges.iter().flat_map(|range| content::data_ranges(file, range.clone())).collect()
}

/// `None` if the file is to be replaced by a rename, which is the rule.
pub(super) fn plan_in_place(
    destination: &Destination,
    incoming: &FileAttempt,
    staged: &File,
    old: &Stat,
    reused: &RangeSet<u64>,
    size: u64,
) -> Result<Option<InPlacePatch>> {
    let op = &incoming.offer.op;
    let Action::File(offer) = &op.action else { return Ok(None) };
    if !offer.tracked.is_some_and(|tracked| tracked.is_in_place)
        || old.size.min(size) <= CHUNK_BYTES
        || sys::can_clone(staged)
        || !destination.guard.may_change(op, old, None)?
    {
        return Ok(None);
    }
    // A program that is running, or a file with a lease, cannot be opened so.
    let opened = destination.tree.dir(&op.path.parent()).and_then(|dir| dir.open(&op.path, OFlags::RDWR));
    let Some((file, _)) = opened.ok().filter(|(_, now)| now == old) else { return Ok(None) };
    // Another name may be somebody's backup.
    if file.metadata().doing("look at", &op.path)?.nlink() != 1 {
        return Ok(None);
    }
    let mut changed: RangeSet<_> = reused.gaps(&(0..size)).collect();
    if offer.sparse {
        let new_data = data_in(staged, &changed).doing("look at", &op.path)?;
        let old_data = data_in(&file, &changed).doing("look at", &op.path)?;
        if old_data.iter().any(|range| new_data.gaps(range).next().is_some()) {
            // Only a new file can have holes where the old one has data.
            return Ok(None);
        }
        changed = new_data;
    }
    // Each byte is written three times, and in a new file once.
    let is_cheaper = changed.iter().map(|range| range.end - range.start).sum::<u64>() <= size / 3;
    Ok(is_cheaper.then(|| InPlacePatch { file: Arc::new(file), ranges: changed.into_iter().collect() }))
}
