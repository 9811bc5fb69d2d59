//! Writes and reads the byte streams of a payload. Touches only memory.
//!
//! A long stream is compressed alone, with statistics of its own. Short ones and all descriptions go into one *shared
//! stream*, which ends the payload.

use serde::{Serialize, de::DeserializeOwned};
use zstd::zstd_safe::{CCtx, DCtx};

use super::format::{MOST_COLUMNS, PayloadKind, Reduction};

const SHORTEST_ALONE_BYTES: usize = 256;
/// A payload opens with its kind, and the offset of the shared stream as a `u32`.
const PREAMBLE_BYTES: usize = 5;
/// No real description is longer, so a forged one cannot make the reader allocate a large list.
const LONGEST_DESCRIPTION_BYTES: usize = 512;

/// The zstd level for text, which is where effort pays most.
pub fn text_level(level: u8) -> u8 {
    level + 2
}

fn gcd(mut one: u64, mut other: u64) -> u64 {
    while other != 0 {
        let remainder = one % other;
        one = other;
        other = remainder;
    }
    one
}

/// The same byte of every number in a list.
pub struct Plane {
    pub shift_bits: u32,
    /// How many different values the byte can have.
    radix: usize,
}

impl Reduction {
    pub fn of(numbers: &[i64]) -> Self {
        let mut least = numbers.first().copied().unwrap_or(0);
        let mut most = least;
        for &number in numbers {
            least = least.min(number);
            most = most.max(number);
        }
        let mut step = most.abs_diff(least);
        for number in numbers {
            if step <= 1 {
                break;
            }
            step = gcd(step, number.abs_diff(least) % step);
        }
        let step = step.max(1);
        Self { least, step, largest: most.abs_diff(least) / step }
    }

    /// The planes that the reduced numbers reach, lowest first.
    pub fn planes(&self) -> impl Iterator<Item = Plane> + use<> {
        let largest = self.largest;
        let shifts = (0..64).step_by(8).take_while(move |&shift_bits| largest >> shift_bits != 0);
        shifts.map(move |shift_bits| Plane { shift_bits, radix: (largest >> shift_bits).min(255) as usize + 1 })
    }

    pub fn reduce(&self, numbers: &[i64], reduced: &mut Vec<u64>) {
        reduced.clear();
        let offsets = numbers.iter().map(|number| number.wrapping_sub(self.least) as u64);
        if self.step == 1 { reduced.extend(offsets) } else { reduced.extend(offsets.map(|offset| offset / self.step)) }
    }
}

/// How many digits of this radix fit a byte. Packing them lets zstd's Huffman stage spend less than
/// a bit on each, and keeps it from finding matches that are only chance.
fn digits_per_byte(radix: usize) -> usize {
    256usize.ilog(radix.max(2)) as usize
}

/// With the count known, the compiler packs many bytes at once.
fn pack<const PER_BYTE: usize>(digits: &[u8], radix: u8, packed: &mut Vec<u8>) {
    let pack_one = |group: &[u8]| group.iter().rev().fold(0, |byte, digit| byte * radix + digit);
    let (groups, rest) = digits.as_chunks::<PER_BYTE>();
    packed.extend(groups.iter().map(|group| pack_one(group)));
    packed.extend((!rest.is_empty()).then(|| pack_one(rest)));
}

/// Builds a payload between `begin` and `finish`. A failure on the way is reported by `finish`.
#[derive(Default)]
pub struct PayloadWriter {
    pub zstd: CCtx<'static>,
    level: u8,
    shared: Vec<u8>,
    payload: Vec<u8>,
    has_failed: bool,
    /// The length of all texts so far, before compression.
    pub text_bytes: usize,
    // The other fields are scratch space.
    reduced: Vec<u64>,
    plane_bytes: Vec<u8>,
    packed: Vec<u8>,
    compressed: Vec<u8>,
}

impl PayloadWriter {
    pub fn begin(&mut self, kind: PayloadKind, level: u8) {
        self.shared.clear();
        self.payload.clear();
        self.payload.push(kind as u8);
        self.payload.resize(PREAMBLE_BYTES, 0);
        self.level = level;
        self.has_failed = false;
        self.text_bytes = 0;
    }

    /// Measures about how many bytes `write` would add to a payload. The payload in progress is lost.
    pub fn trial_bytes(&mut self, write: impl FnOnce(&mut Self)) -> usize {
        self.begin(PayloadKind::Columns, self.level);
        write(self);
        self.finish().map_or(usize::MAX, <[u8]>::len)
    }

    /// The size so far, in which the shared stream is not yet compressed.
    pub fn written_bytes(&self) -> usize {
        self.payload.len() + self.shared.len()
    }

    pub fn description(&mut self, value: &impl Serialize) {
        self.has_failed |= postcard::to_io(value, &mut self.shared).is_err();
    }

    /// Appends a length and a stream. The stream is `bytes` as they are, unless zstd shortens them.
    fn append_stream(&mut self, bytes: &[u8], level: u8) {
        self.compressed.clear();
        self.compressed.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        self.has_failed |= self.zstd.compress(&mut self.compressed, bytes, level.into()).is_err();
        let shorter = if self.compressed.len() < bytes.len() { &self.compressed } else { bytes };
        self.payload.extend((shorter.len() as u32).to_le_bytes());
        self.payload.extend_from_slice(shorter);
    }

    fn bytes(&mut self, bytes: &[u8], level: u8) {
        if bytes.len() < SHORTEST_ALONE_BYTES {
            self.shared.extend_from_slice(bytes)
        } else {
            self.append_stream(bytes, level)
        }
    }

    pub fn text(&mut self, text: &[u8]) {
        self.text_at(text, text_level(self.level));
    }

    /// Writes a text in which no word comes twice, so that more effort would find little.
    pub fn vocabulary(&mut self, text: &[u8]) {
        self.text_at(text, self.level);
    }

    fn text_at(&mut self, text: &[u8], level: u8) {
        self.description(&text.len());
        self.text_bytes += text.len();
        self.bytes(text, level);
    }

    /// Writes digits below `radix`. Their count is not stored, so the reader must know it.
    pub fn digits(&mut self, digits: &[u8], radix: usize) {
        let per_byte = digits_per_byte(radix);
        if per_byte == 1 {
            return self.bytes(digits, self.level);
        }
        let mut packed = std::mem::take(&mut self.packed);
        packed.clear();
        match per_byte {
            2 => pack::<2>(digits, radix as u8, &mut packed),
            3 => pack::<3>(digits, radix as u8, &mut packed),
            4 => pack::<4>(digits, radix as u8, &mut packed),
            5 => pack::<5>(digits, radix as u8, &mut packed),
            _ => pack::<8>(digits, radix as u8, &mut packed),
        }
        self.bytes(&packed, self.level);
        self.packed = packed;
    }

    /// Writes numbers. Their count is not stored, so the reader must know it.
    pub fn numbers(&mut self, numbers: &[i64]) {
        let reduction = Reduction::of(numbers);
        self.description(&reduction);
        reduction.reduce(numbers, &mut self.reduced);
        let mut plane_bytes = std::mem::take(&mut self.plane_bytes);
        for Plane { shift_bits, radix } in reduction.planes() {
            plane_bytes.clear();
            plane_bytes.extend(self.reduced.iter().map(|number| (number >> shift_bits) as u8));
            self.digits(&plane_bytes, radix);
        }
        self.plane_bytes = plane_bytes;
    }

    pub fn finish(&mut self) -> Option<&[u8]> {
        let shared_offset = self.payload.len() as u32;
        self.payload[1..PREAMBLE_BYTES].copy_from_slice(&shared_offset.to_le_bytes());
        let shared = std::mem::take(&mut self.shared);
        self.payload.extend((shared.len() as u32).to_le_bytes());
        self.append_stream(&shared, self.level);
        self.shared = shared;
        (!self.has_failed).then_some(&self.payload)
    }

    /// The payload that `finish` last returned.
    pub fn finished(&self) -> &[u8] {
        &self.payload
    }
}

/// Buffers that a [`PayloadReader`] borrows, so that they last from chunk to chunk.
#[derive(Default)]
pub struct ReaderBuffers {
    zstd: DCtx<'static>,
    shared: Vec<u8>,
    packed: Vec<u8>,
    plane_bytes: Vec<u8>,
}

/// Reads items in the order in which a [`PayloadWriter`] wrote them. Every method returns `None` for input that no
/// writer made.
pub struct PayloadReader<'a> {
    buffers: &'a mut ReaderBuffers,
    /// The long streams that are still unread.
    long_streams: &'a [u8],
    shared_offset: usize,
    /// What all texts together may still take.
    text_budget_bytes: usize,
}

fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?) as usize)
}

/// Takes the next stream off `from`, and expands it to exactly `length` bytes.
fn take_stream(zstd: &mut DCtx<'_>, from: &mut &[u8], length: usize, into: &mut Vec<u8>) -> Option<()> {
    let stored_length = take_length(from)?;
    let stored = from.split_off(..stored_length)?;
    into.resize(length, 0);
    if stored.len() == length {
        into.copy_from_slice(stored);
        return Some(());
    }
    (zstd.decompress(&mut into[..], stored).ok()? == length).then_some(())
}

impl<'a> PayloadReader<'a> {
    pub fn new(
        buffers: &'a mut ReaderBuffers,
        payload: &'a [u8],
        raw_bytes: usize,
        text_budget_bytes: usize,
    ) -> Option<Self> {
        let shared_start = take_length(&mut payload.get(1..)?)?;
        let (front, mut rest) = payload.split_at_checked(shared_start)?;
        let shared_bytes = take_length(&mut rest)?;
        // Eight planes for a one-byte cell, and a long recipe for each column, are the worst there is.
        if shared_bytes > 12 * raw_bytes + 256 * MOST_COLUMNS {
            return None;
        }
        take_stream(&mut buffers.zstd, &mut rest, shared_bytes, &mut buffers.shared)?;
        let long_streams = front.get(PREAMBLE_BYTES..)?;
        Some(Self { buffers, long_streams, shared_offset: 0, text_budget_bytes })
    }

    pub fn description<T: DeserializeOwned>(&mut self) -> Option<T> {
        let unread = self.buffers.shared.get(self.shared_offset..)?;
        let unread = &unread[..unread.len().min(LONGEST_DESCRIPTION_BYTES)];
        let (value, rest) = postcard::take_from_bytes(unread).ok()?;
        self.shared_offset += unread.len() - rest.len();
        Some(value)
    }

    fn bytes(&mut self, length: usize, into: &mut Vec<u8>) -> Option<()> {
        if length >= SHORTEST_ALONE_BYTES {
            return take_stream(&mut self.buffers.zstd, &mut self.long_streams, length, into);
        }
        into.clear();
        into.extend_from_slice(self.buffers.shared.get(self.shared_offset..self.shared_offset + length)?);
        self.shared_offset += length;
        Some(())
    }

    fn skip_bytes(&mut self, length: usize) -> Option<()> {
        if length < SHORTEST_ALONE_BYTES {
            self.shared_offset += length;
            return Some(());
        }
        let stored_length = take_length(&mut self.long_streams)?;
        self.long_streams.split_off(..stored_length).map(drop)
    }

    pub fn skip_text(&mut self) -> Option<()> {
        let length = self.description()?;
        self.skip_bytes(length)
    }

    pub fn skip_numbers(&mut self, count: usize) -> Option<()> {
        let reduction: Reduction = self.description()?;
        reduction.planes().try_for_each(|plane| self.skip_bytes(count.div_ceil(digits_per_byte(plane.radix))))
    }

    pub fn spend_text_budget(&mut self, bytes: usize) -> Option<()> {
        self.text_budget_bytes = self.text_budget_bytes.checked_sub(bytes)?;
        Some(())
    }

    pub fn text(&mut self, into: &mut Vec<u8>) -> Option<()> {
        let length = self.description()?;
        self.spend_text_budget(length)?;
        self.bytes(length, into)
    }

    pub fn digits(&mut self, count: usize, radix: usize, into: &mut Vec<u8>) -> Option<()> {
        let per_byte = digits_per_byte(radix);
        if per_byte == 1 {
            return self.bytes(count, into);
        }
        let mut packed = std::mem::take(&mut self.buffers.packed);
        self.bytes(count.div_ceil(per_byte), &mut packed)?;
        // The digits of a byte are its least significant one, and then those of a smaller byte.
        let mut digits_of = [0u64; 256];
        for byte in 1..256 {
            digits_of[byte] = (byte % radix) as u64 | digits_of[byte / radix] << 8;
        }
        // Each byte's digits are written as a whole word, and the next byte's overwrite the excess.
        into.resize(count + 2 * size_of::<u64>(), 0);
        for (index, &byte) in packed.iter().enumerate() {
            into[index * per_byte..][..8].copy_from_slice(&digits_of[usize::from(byte)].to_le_bytes());
        }
        into.truncate(count);
        self.buffers.packed = packed;
        Some(())
    }

    pub fn numbers(&mut self, count: usize, into: &mut Vec<i64>) -> Option<()> {
        let reduction: Reduction = self.description()?;
        let mut plane_bytes = std::mem::take(&mut self.buffers.plane_bytes);
        into.clear();
        // With a step of 1 the planes are added to `least` at once, which saves the last pass.
        into.resize(count, if reduction.step == 1 { reduction.least } else { 0 });
        for Plane { shift_bits, radix } in reduction.planes() {
            self.digits(count, radix, &mut plane_bytes)?;
            for (number, &byte) in into.iter_mut().zip(&plane_bytes) {
                *number = number.wrapping_add(i64::from(byte) << shift_bits);
            }
        }
        if reduction.step != 1 {
            for number in into {
                *number = number.wrapping_mul(reduction.step as i64).wrapping_add(reduction.least);
            }
        }
        self.buffers.plane_bytes = plane_bytes;
        Some(())
    }
}
