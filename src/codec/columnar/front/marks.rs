//! Classifies all bytes of a chunk at once, with vector instructions, into one bit for each byte. Touches only memory.

use wide::u8x16;

#[derive(Default)]
pub struct Marks {
    /// Digits and quotes.
    stops: Vec<u64>,
    quotes: Vec<u64>,
    /// The bytes that are no part of a word.
    breaks: Vec<u64>,
}

/// The bits of 64 bytes.
#[derive(Clone, Copy, Default)]
struct Classes {
    digits: u64,
    letters_and_digits: u64,
    quotes: u64,
    minuses: u64,
    /// `-`, `.`, `/` and `:`
    joints: u64,
    /// `-` and `.`
    loose_joints: u64,
}

impl Classes {
    #[inline(always)]
    fn of(block: &[u8; 64]) -> Self {
        let mut classes = Self::default();
        for (bytes, shift) in block.as_chunks::<16>().0.iter().zip([0, 16, 32, 48]) {
            let bytes = u8x16::from(*bytes);
            let is = |byte| bytes.simd_eq(u8x16::splat(byte));
            let within = |bytes: u8x16, least: u8, most: u8| {
                let offsets = bytes - u8x16::splat(least);
                offsets.min(u8x16::splat(most - least)).simd_eq(offsets)
            };
            let bits = |found: u8x16| u64::from(found.to_bitmask()) << shift;
            let digits = within(bytes, b'0', b'9');
            let letters = within(bytes | u8x16::splat(0x20), b'a', b'z') | is(b'_');
            classes.digits |= bits(digits);
            classes.letters_and_digits |= bits(digits | letters);
            classes.quotes |= bits(is(b'"') | is(b'\''));
            classes.minuses |= bits(is(b'-'));
            classes.joints |= bits(within(bytes, b'-', b':'));
            classes.loose_joints |= bits(within(bytes, b'-', b'.'));
        }
        classes
    }
}

/// The first set bit from `start` on, or `end` if there is none before that.
#[inline(always)]
fn next_set(bits: &[u64], start: usize, end: usize) -> usize {
    let mut index = start / 64;
    let mut word = bits[index] & u64::MAX << (start % 64);
    while word == 0 && index * 64 + 64 < end {
        index += 1;
        word = bits[index];
    }
    end.min(index * 64 + word.trailing_zeros() as usize)
}

impl Marks {
    /// A word is letters and digits. `-` and `.` join any two of those, `:` and `/` join digits, and `-` may lead a number.
    pub fn fill(&mut self, raw: &[u8]) {
        let (blocks, rest) = raw.as_chunks::<64>();
        let mut last_block = [0; 64];
        last_block[..rest.len()].copy_from_slice(rest);
        for bits in [&mut self.stops, &mut self.quotes, &mut self.breaks] {
            bits.resize(blocks.len() + 1, 0);
        }
        let block = |index: usize| blocks.get(index).unwrap_or(&last_block);
        let mut before = Classes::default();
        let mut own = Classes::of(block(0));
        for (index, ((stops, quotes), breaks)) in
            self.stops.iter_mut().zip(&mut self.quotes).zip(&mut self.breaks).enumerate()
        {
            let after = Classes::of(block(index + 1));
            let precedes = |bits: fn(&Classes) -> u64| bits(&own) >> 1 | bits(&after) << 63;
            let between = |bits: fn(&Classes) -> u64| (bits(&own) << 1 | bits(&before) >> 63) & precedes(bits);
            *stops = own.digits | own.quotes;
            *quotes = own.quotes;
            *breaks = !(own.letters_and_digits
                | own.joints & between(|classes| classes.digits)
                | own.loose_joints & between(|classes| classes.letters_and_digits)
                | own.minuses & precedes(|classes| classes.digits));
            before = own;
            own = after;
        }
    }

    #[inline(always)]
    pub fn next_digit_or_quote(&self, start: usize, end: usize) -> usize {
        next_set(&self.stops, start, end)
    }

    #[inline(always)]
    pub fn next_quote(&self, start: usize, end: usize) -> usize {
        next_set(&self.quotes, start, end)
    }

    #[inline(always)]
    pub fn word_end(&self, inside: usize, end: usize) -> usize {
        next_set(&self.breaks, inside, end)
    }

    #[inline(always)]
    pub fn word_start(&self, inside: usize, start: usize) -> usize {
        let mut index = inside / 64;
        let mut word = self.breaks[index] & !(u64::MAX << (inside % 64));
        while word == 0 && index * 64 > start {
            index -= 1;
            word = self.breaks[index];
        }
        start.max(index * 64 + 64 - word.leading_zeros() as usize)
    }

    /// The quote that closes the one at `opening`. A backslash escapes a quote.
    #[inline(always)]
    pub fn closing_quote(&self, raw: &[u8], opening: usize, end: usize) -> Option<usize> {
        let mut at = opening;
        loop {
            at = self.next_quote(at + 1, end);
            if at == end {
                return None;
            }
            let backslashes = || raw[opening..at].iter().rev().take_while(|byte| **byte == b'\\').count();
            if raw[at] == raw[opening] && (raw[at - 1] != b'\\' || backslashes().is_multiple_of(2)) {
                return Some(at);
            }
        }
    }
}
