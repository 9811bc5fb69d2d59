//! Turns the patches in a frame into the bytes that they stand for. Reads the bases.

use std::cell::RefCell;
use std::ops::Range;

use rangemap::RangeSet;

use super::state::{FileAttempt, FileState};
use crate::codec::Decoder;
use crate::delta;
use crate::engine::target::{Delivery, ReceivedFrame};
use crate::io::Buffer;
use crate::store::{cache, content};
use crate::wire::frame::{Content, Extent};
use crate::wire::{Hash, hash};

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// Returns the ranges that came from the base. `None` if the result is not what the source read.
fn rebuild(incoming: &FileAttempt, patch: &[u8], offset: u64, out: &mut [u8], stated: Hash) -> Option<delta::Found> {
    let base = incoming.state.base.get()?;
    let read_base = |from, bytes: &mut [u8]| content::read_into(&base.file, from, bytes);
    let found = DECODER.with_borrow_mut(|decoder| delta::apply(patch, offset, out, read_base, decoder)).ok()?;
    (hash(out) == stated).then_some(found)
}

/// Leaves the whole pages among `unmoved` to the base, and returns what remains of `range` to be written.
fn leave_to_base(incoming: &FileAttempt, range: &Range<u64>, unmoved: Vec<Range<u64>>) -> Vec<Range<u64>> {
    let pages: RangeSet<_> = unmoved.iter().map(cache::inner_pages).filter(|pages| !pages.is_empty()).collect();
    incoming.state.progress.lock().reused.extend(pages.iter().cloned());
    pages.gaps(range).collect()
}

/// The frame's header has made sure that the result fits one buffer.
pub(super) fn expand(frame: ReceivedFrame<FileState>) -> ReceivedFrame<FileState> {
    let mut buffer = Buffer::take();
    let mut deliveries = Vec::with_capacity(frame.deliveries.len());
    let mut filled = 0;
    for Delivery { incoming, extent, place } in frame.deliveries {
        let start = filled;
        filled += extent.expanded_bytes() as usize;
        let out = &mut buffer[start..filled];
        let Content::Patch { hash, .. } = extent.content else {
            out.copy_from_slice(&frame.buffer[place]);
            deliveries.push(Delivery { incoming, extent, place: start..filled });
            continue;
        };
        let Some(found) = rebuild(&incoming, &frame.buffer[place], extent.range.start, out, hash) else {
            incoming.state.progress.lock().has_misfit = true;
            continue;
        };
        let unmoved = found.iter().filter(|(_, shift)| **shift == 0).map(|(range, _)| range.clone()).collect();
        incoming.state.progress.lock().taken_from_base.extend(found);
        let spares_pages = incoming.state.progress.lock().spares_pages;
        for range in leave_to_base(&incoming, &extent.range, if spares_pages { unmoved } else { Vec::new() }) {
            let place_of = |offset: u64| start + (offset - extent.range.start) as usize;
            let place = place_of(range.start)..place_of(range.end);
            deliveries.push(Delivery { incoming: incoming.clone(), extent: Extent { range, ..extent }, place });
        }
    }
    ReceivedFrame { buffer, deliveries, ..frame }
}
