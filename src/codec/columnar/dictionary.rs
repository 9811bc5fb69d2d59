//! Numbers a column's distinct values in the order in which they first appear. Touches only memory.

use std::ops::Range;

use super::scan::SLACK_BYTES;

/// After this many collisions a value counts as new, which costs bytes but bounds the time.
const MOST_PROBES: usize = 16;
/// So much of a value is kept in its entry, and compared in whole words. Most values are no longer.
const INLINE_BYTES: usize = SLACK_BYTES;
const INLINE_WORDS: usize = INLINE_BYTES / 8;
/// Ones and then zeros. A window on these bytes is a mask that keeps as many bytes as the window has ones.
const MASKS: [[u8; INLINE_BYTES]; 2] = [[0xff; INLINE_BYTES], [0; INLINE_BYTES]];
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The first appearance of a value in the chunk.
struct DistinctValue {
    inline: [u64; INLINE_WORDS],
    start: u32,
    length: u32,
}

/// A hash table with open addressing.
#[derive(Default)]
pub struct Dictionary {
    /// Each slot holds a value's number plus one, or 0 if it is free.
    slots: Vec<u32>,
    values: Vec<DistinctValue>,
}

/// The first bytes of a field, padded with zeros.
#[inline(always)]
fn inline_words(raw: &[u8], start: usize, length: usize) -> [u64; INLINE_WORDS] {
    let bytes = &raw[start..][..INLINE_BYTES];
    let mask = &MASKS.as_flattened()[INLINE_BYTES - length.min(INLINE_BYTES)..][..INLINE_BYTES];
    let word = |bytes: &[u8], index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
    let masked = |index| word(bytes, index) & word(mask, index);
    [masked(0), masked(1), masked(2), masked(3)]
}

#[inline(always)]
fn hash_words(words: &[u64; INLINE_WORDS]) -> u64 {
    let mix = |one: u64, other: u64| (one.wrapping_mul(MIXER).rotate_left(29) ^ other).wrapping_mul(MIXER);
    mix(mix(words[0], words[1]).rotate_left(29), mix(words[2], words[3]).rotate_left(17))
}

impl Dictionary {
    pub fn reset(&mut self, rows: usize) {
        self.values.clear();
        self.slots.clear();
        self.slots.resize((2 * rows).next_power_of_two(), 0);
    }

    /// Returns the number of the field's value, and whether that value is new.
    #[inline(always)]
    pub fn find_or_add(&mut self, raw: &[u8], field: Range<usize>) -> (i64, bool) {
        let length = field.len();
        let inline = inline_words(raw, field.start, length);
        let hash = if length > INLINE_BYTES {
            twox_hash::XxHash3_64::oneshot(&raw[field.clone()])
        } else {
            hash_words(&inline)
        };
        let slot_mask = self.slots.len() - 1;
        let new_number = self.values.len();
        for probe in 0..MOST_PROBES {
            let slot = &mut self.slots[((hash >> 40) as usize + probe) & slot_mask];
            let Some(number) = slot.checked_sub(1) else {
                *slot = new_number as u32 + 1;
                break;
            };
            let known = &self.values[number as usize];
            // The differences are gathered into one word, so that there is one branch for all of them.
            let length_difference = u64::from(known.length ^ length as u32);
            let difference =
                (0..INLINE_WORDS).fold(length_difference, |bits, word| bits | (known.inline[word] ^ inline[word]));
            if difference == 0
                && (length <= INLINE_BYTES || raw[known.start as usize..][..length] == raw[field.clone()])
            {
                return (number.into(), false);
            }
        }
        self.values.push(DistinctValue { inline, start: field.start as u32, length: length as u32 });
        (new_number as i64, true)
    }
}
