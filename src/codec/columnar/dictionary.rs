//! Numbers a column's distinct values in the order in which they first appear.

use std::ops::Range;

/// After this many collisions a value counts as new, which costs bytes but bounds the time.
const MOST_PROBES: usize = 16;
const HEAD_BYTES: usize = super::split::SLACK_BYTES;
/// Ones and then zeros. A window on it keeps as many bytes as it has ones.
const MASKS: [[u8; HEAD_BYTES]; 2] = [[0xff; HEAD_BYTES], [0; HEAD_BYTES]];
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

struct Entry {
    /// The first bytes, which are all of most values.
    head: [u64; 4],
    start: u32,
    length: u32,
}

#[derive(Default)]
pub struct Dictionary {
    /// An entry's number plus one, or 0.
    slots: Vec<u32>,
    entries: Vec<Entry>,
}

impl Dictionary {
    pub fn reset(&mut self, rows: usize) {
        self.entries.clear();
        self.slots.clear();
        self.slots.resize((2 * rows).next_power_of_two(), 0);
    }

    /// The value's number, and whether it is new.
    #[inline(always)]
    pub fn number(&mut self, raw: &[u8], field: Range<usize>) -> (i64, bool) {
        let (start, length) = (field.start, field.len());
        let (bytes, mask) =
            (&raw[start..][..HEAD_BYTES], &MASKS.as_flattened()[HEAD_BYTES - length.min(HEAD_BYTES)..][..HEAD_BYTES]);
        let word = |bytes: &[u8], index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let kept = |index| word(bytes, index) & word(mask, index);
        let head = [kept(0), kept(1), kept(2), kept(3)];
        let hash = if length > HEAD_BYTES {
            twox_hash::XxHash3_64::oneshot(&raw[field.clone()])
        } else {
            let fold = |one: u64, other: u64| (one.wrapping_mul(MIXER).rotate_left(29) ^ other).wrapping_mul(MIXER);
            fold(fold(head[0], head[1]).rotate_left(29), fold(head[2], head[3]).rotate_left(17))
        };
        let (mask, fresh) = (self.slots.len() - 1, self.entries.len());
        for probe in 0..MOST_PROBES {
            let slot = &mut self.slots[((hash >> 40) as usize + probe) & mask];
            let Some(number) = slot.checked_sub(1) else {
                *slot = fresh as u32 + 1;
                break;
            };
            let entry = &self.entries[number as usize];
            if (0..4).fold(u64::from(entry.length ^ length as u32), |difference, word| {
                difference | (entry.head[word] ^ head[word])
            }) == 0
                && (length <= HEAD_BYTES || raw[entry.start as usize..][..length] == raw[field.clone()])
            {
                return (number.into(), false);
            }
        }
        self.entries.push(Entry { head, start: start as u32, length: length as u32 });
        (fresh as i64, true)
    }
}
