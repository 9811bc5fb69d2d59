//! A patch as bytes: a recipe, and then the new bytes that the recipe calls for.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::search::{Found, Shift};
use crate::codec::{Decoder, Encoder};
use crate::wire::encode as serialise;

/// New bytes are compressed against up to so many old ones before each run of them.
pub(super) const CONTEXT_BYTES: u64 = 4 << 10;
const MOST_CONTEXT_BYTES: u64 = 128 << 10;
/// More new bytes are their own context, and are left to the frame's codec.
const MOST_PACKED_BYTES: usize = 128 << 10;

/// Some new bytes, and then some from the base.
#[derive(Serialize, Deserialize)]
struct Step {
    new_bytes: u32,
    old_bytes: u32,
    /// The difference from the shift of the step before, or from 0.
    shift_change: Shift,
}

/// New bytes fill whatever the steps leave of the piece.
#[derive(Serialize, Deserialize)]
struct Recipe {
    steps: Vec<Step>,
    /// The new bytes are compressed against their context.
    is_packed: bool,
}

/// The old bytes just before each run of new ones.
fn context_ranges(piece: &Range<u64>, found: &Found) -> Vec<Range<u64>> {
    let gaps: Vec<_> = found.gaps(piece).collect();
    let each_bytes = CONTEXT_BYTES.min(MOST_CONTEXT_BYTES / gaps.len().max(1) as u64);
    let earlier_ends = std::iter::once(piece.start).chain(gaps.iter().map(|gap| gap.end));
    gaps.iter().zip(earlier_ends).map(|(gap, end)| gap.start.saturating_sub(each_bytes).max(end)..gap.start).collect()
}

pub(super) fn encode<'a>(
    piece: &Range<u64>,
    found: &Found,
    bytes_at: impl Fn(Range<u64>) -> &'a [u8],
    encoder: Option<&mut Encoder>,
) -> Vec<u8> {
    let mut steps = Vec::new();
    let mut end = piece.start;
    let mut last_shift = 0;
    for (range, &shift) in found.iter() {
        steps.push(Step {
            new_bytes: (range.start - end) as u32,
            old_bytes: (range.end - range.start) as u32,
            shift_change: shift.wrapping_sub(last_shift),
        });
        end = range.end;
        last_shift = shift;
    }
    let new = found.gaps(piece).map(&bytes_at).collect::<Vec<_>>().concat();
    let packed = encoder.filter(|_| new.len() <= MOST_PACKED_BYTES).and_then(|encoder| {
        let context = context_ranges(piece, found).into_iter().map(&bytes_at).collect::<Vec<_>>().concat();
        encoder.encode_after(&context, &new)
    });
    [serialise(&Recipe { steps, is_packed: packed.is_some() }), packed.unwrap_or(new)].concat()
}

/// A patch is malformed, or names bytes that the base lacks.
#[derive(Debug, PartialEq)]
pub struct Misfit;

fn follow(steps: &[Step], piece: &Range<u64>) -> Result<Found, Misfit> {
    let mut found = Found::new();
    let mut end = piece.start;
    let mut shift: Shift = 0;
    for step in steps {
        let start = end + u64::from(step.new_bytes);
        end = start + u64::from(step.old_bytes);
        shift = shift.wrapping_add(step.shift_change);
        if start == end || end > piece.end {
            return Err(Misfit);
        }
        found.insert(start..end, shift);
    }
    Ok(found)
}

/// Rebuilds the piece at `offset` into `piece`. `read_base` fills a slice from an offset of the base.
///
/// Returns the ranges that came from the base, each with how much further on it lies there. The caller checks the result's hash.
pub fn apply(
    patch: &[u8],
    offset: u64,
    piece: &mut [u8],
    mut read_base: impl FnMut(u64, &mut [u8]) -> std::io::Result<()>,
    decoder: &mut Decoder,
) -> Result<Found, Misfit> {
    let (Recipe { steps, is_packed }, mut new) = postcard::take_from_bytes(patch).map_err(|_| Misfit)?;
    let range = offset..offset + piece.len() as u64;
    let place = |range: Range<u64>| (range.start - offset) as usize..(range.end - offset) as usize;
    let found = follow(&steps, &range)?;
    for (old, &shift) in found.iter() {
        let from = old.start.checked_add_signed(shift).filter(|from| i64::try_from(*from).is_ok()).ok_or(Misfit)?;
        read_base(from, &mut piece[place(old.clone())]).map_err(|_| Misfit)?;
    }
    let new_bytes = found.gaps(&range).map(|gap| place(gap).len()).sum();
    let mut unpacked;
    if is_packed {
        let context: Vec<_> = context_ranges(&range, &found).into_iter().map(|old| &piece[place(old)]).collect();
        unpacked = vec![0; new_bytes];
        decoder.decode_after(&context.concat(), new, &mut unpacked).map_err(|_| Misfit)?;
        new = &unpacked;
    }
    if new.len() != new_bytes {
        return Err(Misfit);
    }
    for gap in found.gaps(&range).map(place) {
        let bytes;
        (bytes, new) = new.split_at(gap.len());
        piece[gap].copy_from_slice(bytes);
    }
    Ok(found)
}
