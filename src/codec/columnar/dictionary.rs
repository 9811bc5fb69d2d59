//! Numbers a column's distinct values in the order in which they first appear. Touches only memory.

use std::ops::Range;

/// After this many collisions a value counts as new, which costs bytes but bounds the time.
const MOST_PROBES: usize = 16;
const KEY_BYTES: usize = size_of::<u128>();
/// For each length of a short value, the bits of a key that hold it.
const MASKS: [u128; KEY_BYTES] = {
    let mut masks = [0; KEY_BYTES];
    let mut length = 1;
    while length < KEY_BYTES {
        masks[length] = masks[length - 1] << 8 | 0xff;
        length += 1;
    }
    masks
};
/// The top byte of a short value's key is its length. A long value's key has this there.
const LONG: u128 = 0xff << 120;

/// A hash table with open addressing.
#[derive(Default)]
pub struct Dictionary {
    /// Each slot holds a value's number, or `FREE`.
    slots: Vec<u32>,
    /// A short value itself, or a long one's hash and length.
    keys: Vec<u128>,
    /// Where each value first appears.
    starts: Vec<u32>,
}

const FREE: u32 = u32::MAX;

#[inline(always)]
fn hash_key(key: u128) -> u64 {
    let product =
        u128::from(key as u64 ^ 0x9e37_79b9_7f4a_7c15) * u128::from((key >> 64) as u64 ^ 0xc2b2_ae3d_27d4_eb4f);
    (product as u64 ^ (product >> 64) as u64) >> 24
}

/// The first and the last bytes of a long value. They are all of it if it is no longer than two keys.
#[inline(always)]
fn ends_of(value: &[u8]) -> [u128; 2] {
    [value.first_chunk(), value.last_chunk()].map(|end| end.map_or(0, |end| u128::from_le_bytes(*end)))
}

impl Dictionary {
    pub fn reset(&mut self, rows: usize) {
        self.keys.clear();
        self.starts.clear();
        self.slots.clear();
        self.slots.resize((2 * rows).next_power_of_two(), FREE);
    }

    /// Returns the number of the field's value, and whether that value is new.
    #[inline(always)]
    pub fn find_or_add(&mut self, raw: &[u8], field: Range<usize>) -> (i64, bool) {
        let length = field.end.wrapping_sub(field.start);
        let Some(mask) = MASKS.get(length) else { return self.find_or_add_long(raw, field) };
        let bytes = raw[field.start..].first_chunk().expect("a field is followed by slack");
        self.look_up(u128::from_le_bytes(*bytes) & mask | (length as u128) << 120, field.start, |_| true)
    }

    #[inline(never)]
    fn find_or_add_long(&mut self, raw: &[u8], field: Range<usize>) -> (i64, bool) {
        let value = &raw[field.clone()];
        let key_of = |hash: u64| LONG | (value.len() as u128) << 64 | u128::from(hash);
        let earlier = |start: usize| &raw[start..start + value.len()];
        if value.len() > 2 * KEY_BYTES {
            let key = key_of(twox_hash::XxHash3_64::oneshot(value));
            return self.look_up(key, field.start, |start| earlier(start) == value);
        }
        let ends @ [first, last] = ends_of(value);
        self.look_up(key_of(hash_key(first) ^ hash_key(last) << 20), field.start, |start| {
            ends_of(earlier(start)) == ends
        })
    }

    /// `is_at` says whether the value is the one that begins at an earlier place, and has the same key.
    #[inline(always)]
    fn look_up(&mut self, key: u128, start: usize, is_at: impl Fn(usize) -> bool) -> (i64, bool) {
        let hash = hash_key(key) as usize;
        let slot_mask = self.slots.len().wrapping_sub(1);
        let new_number = self.keys.len();
        for probe in 0..MOST_PROBES {
            let slot = &mut self.slots[(hash + probe) & slot_mask];
            let Some(known) = self.keys.get(*slot as usize) else {
                *slot = new_number as u32;
                break;
            };
            if *known == key && is_at(self.starts.get(*slot as usize).map_or(0, |start| *start as usize)) {
                return ((*slot).into(), false);
            }
        }
        self.keys.push(key);
        self.starts.push(start as u32);
        (new_number as i64, true)
    }
}
