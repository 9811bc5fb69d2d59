//! Looks through a chunk for certain bytes. Touches only memory.

use wide::u8x16;

/// A field is followed by at least this much of the chunk, so that it can be read in whole words.
pub const SLACK_BYTES: usize = 32;

/// A sample from the middle of a chunk, which a title or a header line does not reach.
pub fn middle(raw: &[u8], bytes: usize) -> &[u8] {
    &raw[raw.len().saturating_sub(bytes) / 2..][..bytes.min(raw.len())]
}

/// Replaces `found` with the offset of every byte that is `one` or `other`, looking at 64 bytes at a time.
pub fn find_either(bytes: &[u8], one: u8, other: u8, found: &mut Vec<u32>) {
    let ones = u8x16::splat(one);
    let others = u8x16::splat(other);
    let (blocks, rest) = bytes.as_chunks::<64>();
    let mut count = 0;
    for (block, start) in blocks.iter().zip((0u32..).step_by(64)) {
        let mut matches = 0;
        for (vector, shift) in block.as_chunks::<16>().0.iter().zip([0, 16, 32, 48]) {
            let vector = u8x16::from(*vector);
            matches |= u64::from((vector.simd_eq(ones) | vector.simd_eq(others)).to_bitmask()) << shift;
        }
        if found.len() < count + 64 {
            found.resize(count + 4096, 0);
        }
        // Offsets are written four at a time, needed or not, so that the loop's end is easier to foresee.
        let (room, _) = found[count..count + 64].as_chunks_mut::<4>();
        let match_count = matches.count_ones() as usize;
        for four in &mut room[..match_count.div_ceil(4)] {
            for offset in four {
                *offset = start + matches.trailing_zeros();
                matches &= matches.wrapping_sub(1);
            }
        }
        count += match_count;
    }
    found.truncate(count);
    for (&byte, offset) in rest.iter().zip((bytes.len() - rest.len()) as u32..) {
        if byte == one || byte == other {
            found.push(offset);
        }
    }
}

/// The lowest byte value that `raw` does not contain.
pub fn absent_byte(raw: &[u8]) -> Option<u8> {
    if memchr::memchr(0, raw).is_none() {
        return Some(0);
    }
    let mut is_present = [false; 256];
    for &byte in raw {
        is_present[usize::from(byte)] = true;
    }
    (0..=u8::MAX).find(|&byte| !is_present[usize::from(byte)])
}
