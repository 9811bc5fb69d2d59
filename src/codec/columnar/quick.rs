//! Parses the commonest spellings of numbers without a branch on their digits. Touches only memory.
//!
//! A quick parser returns `None` for any field that it is not sure of, and the full parser then decides.
//! So the two need agree only where the quick one gives a number.

use std::ops::Range;

use wide::u8x16;

use super::decimal::{POWERS, ZEROS, join_digits};
use super::format::{Decimal, Pattern};

const WORD_BYTES: usize = 8;

/// Parses an unsigned number of up to one word, whose point is always in the same place.
pub struct ShortDecimal {
    /// What a field's last word is compared with: zeros, and the point in its place.
    blank: u64,
    /// Adding this sets the top bit of a digit above 9, and of anything but the point in its place.
    overflow: u64,
    /// The bytes before the point, which move up to close its gap. 0 if there is no point.
    whole: u64,
    /// By the field's length: its bytes in the word, and the least number that is printed so long.
    masks: [u64; WORD_BYTES + 1],
    least: [u64; WORD_BYTES + 1],
}

impl ShortDecimal {
    pub fn of(decimal: &Decimal) -> Option<Self> {
        let scale = usize::from(decimal.scale);
        let point_bytes = usize::from(scale > 0);
        let shortest = usize::from(decimal.width) + point_bytes + scale;
        if decimal.least_scale != decimal.scale || decimal.width == 0 || shortest > WORD_BYTES {
            return None;
        }
        let point_bit = 8 * (WORD_BYTES - 1 - scale);
        let at_point = |byte: u8| (point_bytes as u64 * u64::from(byte)) << point_bit;
        let least = |length: usize| match length.cmp(&shortest) {
            std::cmp::Ordering::Less => u64::MAX,
            std::cmp::Ordering::Equal => 0,
            std::cmp::Ordering::Greater => POWERS[length - point_bytes - 1],
        };
        Some(Self {
            blank: ZEROS ^ at_point(b'0' ^ decimal.point),
            overflow: 0x7676_7676_7676_7676 + at_point(9),
            whole: at_point(1).saturating_sub(1),
            masks: std::array::from_fn(|length| !u64::MAX.unbounded_shr(8 * length as u32)),
            least: std::array::from_fn(least),
        })
    }

    #[inline(always)]
    pub fn parse(&self, raw: &[u8], field: Range<usize>) -> Option<i64> {
        let length = field.end.wrapping_sub(field.start);
        let word = (u64::from_le_bytes(*raw.get(..field.end)?.last_chunk()?) ^ self.blank) & self.masks.get(length)?;
        let is_digits = (word | word.wrapping_add(self.overflow)) & 0x8080_8080_8080_8080 == 0;
        let value = join_digits(word.wrapping_add((word & self.whole).wrapping_mul(255)));
        (is_digits & (value >= self.least[length])).then_some(value as i64)
    }
}

const BLOCK_BYTES: usize = 16;
const MOST_BLOCKS: usize = 2;

/// What each byte of a block of a field must be.
#[derive(Clone, Copy, Default)]
struct Lanes {
    /// A zero for a digit, and otherwise the separator.
    blank: [u8; BLOCK_BYTES],
    /// How far the byte may be from `blank`: 9 for a digit, 0 for a separator, and any way past the field's end.
    most_digit: [u8; BLOCK_BYTES],
    /// 0x0f where the byte before holds the tens of this one.
    has_tens: [u8; BLOCK_BYTES],
    /// The range of the pair of digits that ends here.
    least: [u8; BLOCK_BYTES],
    most_steps: [u8; BLOCK_BYTES],
}

/// Parses a pattern whose groups all have a fixed width, such as a date, two digits to each lane of a vector.
pub struct FixedPattern {
    bytes: usize,
    blocks: [Lanes; MOST_BLOCKS],
    /// Where each pair of digits ends, and its weight.
    pairs: Vec<(usize, u64)>,
}

impl FixedPattern {
    pub fn of(pattern: &Pattern) -> Option<Self> {
        let anything = Lanes { most_digit: [u8::MAX; _], most_steps: [u8::MAX; _], ..Lanes::default() };
        let mut fixed = Self { bytes: 0, blocks: [anything; _], pairs: Vec::new() };
        for (index, group) in pattern.groups.iter().enumerate() {
            let digits = usize::from(group.most_digits);
            let is_any_number = group.least == 0 && u64::from(group.radix) == POWERS[digits];
            if group.is_trimmed || group.least_digits != group.most_digits || (digits > 2 && !is_any_number) {
                return None;
            }
            if index > 0 {
                fixed.push(pattern.groups[index - 1].separator, 0)?;
            }
            for following in (0..digits).rev() {
                let (lanes, lane) = fixed.push(b'0', 9)?;
                if following.is_multiple_of(2) {
                    lanes.has_tens[lane] = if following + 1 < digits { 0x0f } else { 0 };
                    lanes.least[lane] = group.least as u8;
                    lanes.most_steps[lane] = (group.radix - 1).min(99) as u8;
                    fixed.pairs.push((fixed.bytes - 1, group.weight * POWERS[following]));
                }
            }
        }
        Some(fixed)
    }

    /// Adds a byte to the field, and returns its lane.
    fn push(&mut self, blank: u8, most_digit: u8) -> Option<(&mut Lanes, usize)> {
        let lanes = self.blocks.get_mut(self.bytes / BLOCK_BYTES)?;
        let lane = self.bytes % BLOCK_BYTES;
        lanes.blank[lane] = blank;
        lanes.most_digit[lane] = most_digit;
        self.bytes += 1;
        Some((lanes, lane))
    }

    #[inline(always)]
    pub fn parse(&self, raw: &[u8], field: Range<usize>) -> Option<i64> {
        let window: &[u8; MOST_BLOCKS * BLOCK_BYTES + 1] = raw.get(field.start.checked_sub(1)?..)?.first_chunk()?;
        let mut steps = [[0; BLOCK_BYTES]; MOST_BLOCKS];
        let mut excess = u8x16::splat(0);
        let mut parse_block = |block: usize| {
            let lanes = &self.blocks[block];
            let load = |skip: usize| u8x16::from(window[skip..].as_chunks::<BLOCK_BYTES>().0[block]);
            let ones = load(1) ^ u8x16::from(lanes.blank);
            let tens = load(0) & u8x16::from(lanes.has_tens);
            let twice = tens + tens;
            let fourfold = twice + twice;
            let above_least = ones + twice + fourfold + fourfold - u8x16::from(lanes.least);
            excess |=
                ones.saturating_sub(lanes.most_digit.into()) | above_least.saturating_sub(lanes.most_steps.into());
            steps[block] = above_least.to_array();
        };
        parse_block(0);
        if self.bytes > BLOCK_BYTES {
            parse_block(1);
        }
        let steps = steps.as_flattened();
        let weigh = |&(end, weight): &(usize, u64)| u64::from(steps[end % steps.len()]).wrapping_mul(weight);
        let value = self.pairs.iter().map(weigh).fold(0, u64::wrapping_add);
        let fits = excess.simd_eq(u8x16::splat(0)).to_bitmask() == 0xffff;
        (fits & (field.end.wrapping_sub(field.start) == self.bytes)).then_some(value as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Damages printed values, and returns how many fields the quick parser took. Each must be the full parser's too.
    fn count_agreements(
        random: &mut fastrand::Rng,
        mut print: impl FnMut(&mut fastrand::Rng) -> Vec<u8>,
        quick: impl Fn(&[u8], Range<usize>) -> Option<i64>,
        full: impl Fn(&[u8], Range<usize>) -> Option<i64>,
    ) -> usize {
        let noise = |random: &mut fastrand::Rng| *random.choice(b"0019.,-:/ \xb0\xff").unwrap();
        let agree = |_: &usize| {
            let mut field = print(random);
            let place = random.usize(..field.len());
            match random.u8(..6) {
                0 => field[place] = noise(random),
                1 => field.insert(place, noise(random)),
                2 => _ = field.remove(place),
                _ => {}
            }
            let mut raw: Vec<_> = (0..80).map(|_| noise(random)).collect();
            let range = 10..10 + field.len();
            raw[range.clone()].copy_from_slice(&field);
            let parsed = quick(&raw, range.clone());
            assert!(parsed.is_none() || parsed == full(&raw, range), "{}", field.escape_ascii());
            parsed.is_some()
        };
        (0..3000).filter(agree).count()
    }

    #[test]
    fn a_short_decimal_is_what_the_full_parser_makes_of_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for (width, scale, point) in
            [(1, 0, b'.'), (1, 2, b'.'), (3, 0, b'.'), (2, 3, b','), (8, 0, b'.'), (1, 6, b'.')]
        {
            let decimal = Decimal { width, point, scale, least_scale: scale };
            let quick = ShortDecimal::of(&decimal).unwrap();
            let print = |random: &mut fastrand::Rng| {
                let mut out = [0; _];
                let digits = random.usize(..10);
                let length = decimal.print(random.u64(..POWERS[digits]) as i64, &mut out);
                out[..length].to_vec()
            };
            let full = |raw: &[u8], field| decimal.parse(raw, field);
            assert!(count_agreements(&mut random, print, |raw, field| quick.parse(raw, field), full) > 1000);
        }
    }

    #[test]
    fn a_fixed_pattern_is_what_the_full_parser_makes_of_it() {
        let mut random = fastrand::Rng::with_seed(2);
        for sample in ["1996-03-13", "31.01.2024", "23:59:07", "2024-05-06 17:08:09.123", "25-989-741-2988"] {
            let pattern = Pattern::guess(&[sample.as_bytes()]).unwrap();
            let quick = FixedPattern::of(&pattern).unwrap();
            let print = |random: &mut fastrand::Rng| {
                let mut out = [0; _];
                let length = pattern.print(random.i64(0..), &mut out);
                out[..length].to_vec()
            };
            let full = |raw: &[u8], field| pattern.parse(raw, field);
            assert!(count_agreements(&mut random, print, |raw, field| quick.parse(raw, field), full) > 1000);
        }
    }
}
