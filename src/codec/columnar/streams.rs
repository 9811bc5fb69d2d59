//! The byte streams of a payload. A long one is compressed alone, with statistics of its own; short
//! ones and all descriptions share one pool.

use serde::{Serialize, de::DeserializeOwned};
use zstd::zstd_safe::{CCtx, DCtx};

use super::format::{Layout, Scale};

const SHORTEST_ALONE_BYTES: usize = 256;

fn gcd(mut one: u64, mut other: u64) -> u64 {
    while other != 0 {
        (one, other) = (other, one % other);
    }
    one
}

impl Scale {
    pub fn of(numbers: &[i64]) -> Self {
        let first = numbers.first().copied().unwrap_or(0);
        let (least, most) =
            numbers.iter().fold((first, first), |(least, most), &number| (least.min(number), most.max(number)));
        let mut step = most.abs_diff(least);
        for number in numbers {
            if step <= 1 {
                break;
            }
            step = gcd(step, number.abs_diff(least) % step);
        }
        Self { least, step: step.max(1), largest: most.abs_diff(least) / step.max(1) }
    }

    /// The shift of each plane, and how many different bytes it can have.
    pub fn planes(&self) -> impl Iterator<Item = (u32, usize)> + use<> {
        let largest = self.largest;
        (0..64)
            .step_by(8)
            .take_while(move |&shift| largest >> shift != 0)
            .map(move |shift| (shift, (largest >> shift).min(255) as usize + 1))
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

#[derive(Default)]
pub struct Writer {
    pub zstd: CCtx<'static>,
    level: u8,
    pool: Vec<u8>,
    payload: Vec<u8>,
    failed: bool,
    reduced: Vec<u64>,
    plane: Vec<u8>,
    packed: Vec<u8>,
    compressed: Vec<u8>,
}

impl Writer {
    pub fn begin(&mut self, level: u8) {
        self.pool.clear();
        self.payload.clear();
        // The format, and then where the pool starts.
        self.payload.extend([Layout::Columns as u8, 0, 0, 0, 0]);
        (self.level, self.failed) = (level, false);
    }

    /// About how many bytes `write` would add.
    pub fn cost_of(&mut self, write: impl FnOnce(&mut Self)) -> usize {
        self.begin(self.level);
        write(self);
        self.finish().map_or(usize::MAX, <[u8]>::len)
    }

    pub fn value(&mut self, value: &impl Serialize) {
        self.failed |= postcard::to_io(value, &mut self.pool).is_err();
    }

    /// Appends the length of the result, and the result. It is the bytes themselves unless shorter.
    fn compress(&mut self, bytes: &[u8], level: u8) {
        self.compressed.clear();
        self.compressed.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        self.failed |= self.zstd.compress(&mut self.compressed, bytes, level.into()).is_err();
        let shorter = if self.compressed.len() < bytes.len() { &self.compressed } else { bytes };
        self.payload.extend((shorter.len() as u32).to_le_bytes());
        self.payload.extend_from_slice(shorter);
    }

    fn bytes(&mut self, bytes: &[u8], level: u8) {
        if bytes.len() < SHORTEST_ALONE_BYTES {
            self.pool.extend_from_slice(bytes)
        } else {
            self.compress(bytes, level)
        }
    }

    pub fn text(&mut self, text: &[u8]) {
        self.value(&text.len());
        // Text is what is left once the numbers are out, and where effort pays most.
        self.bytes(text, self.level + 2);
    }

    /// Digits below `radix`, whose number the reader knows.
    pub fn digits(&mut self, digits: &[u8], radix: usize) {
        let per_byte = digits_per_byte(radix);
        if per_byte == 1 {
            return self.bytes(digits, self.level);
        }
        let mut packed = std::mem::take(&mut self.packed);
        packed.clear();
        packed.extend(
            digits.chunks(per_byte).map(|group| group.iter().rev().fold(0, |byte, digit| byte * radix as u8 + digit)),
        );
        self.bytes(&packed, self.level);
        self.packed = packed;
    }

    /// Numbers whose count the reader knows.
    pub fn numbers(&mut self, numbers: &[i64]) {
        let (scale, mut plane) = (Scale::of(numbers), std::mem::take(&mut self.plane));
        self.value(&scale);
        scale.reduce(numbers, &mut self.reduced);
        for (shift, radix) in scale.planes() {
            plane.clear();
            plane.extend(self.reduced.iter().map(|number| (number >> shift) as u8));
            self.digits(&plane, radix);
        }
        self.plane = plane;
    }

    pub fn finish(&mut self) -> Option<&[u8]> {
        let (pool, start) = (std::mem::take(&mut self.pool), self.payload.len() as u32);
        self.payload[1..5].copy_from_slice(&start.to_le_bytes());
        self.payload.extend((pool.len() as u32).to_le_bytes());
        self.compress(&pool, self.level);
        self.pool = pool;
        (!self.failed).then_some(&self.payload)
    }

    pub fn finished(&self) -> &[u8] {
        &self.payload
    }
}

/// Buffers that a [`Reader`] borrows, so that they last from chunk to chunk.
#[derive(Default)]
pub struct Scratch {
    pub zstd: DCtx<'static>,
    pool: Vec<u8>,
    packed: Vec<u8>,
    plane: Vec<u8>,
}

/// Every method returns `None` for input that no writer made.
pub struct Reader<'a> {
    scratch: &'a mut Scratch,
    streams: &'a [u8],
    pool_used: usize,
    /// What all texts together may still take.
    text_budget: usize,
}

fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?) as usize)
}

fn decompress(zstd: &mut DCtx<'_>, from: &mut &[u8], length: usize, into: &mut Vec<u8>) -> Option<()> {
    let stored_length = take_length(from)?;
    let stored = from.split_off(..stored_length)?;
    into.resize(length, 0);
    if stored.len() == length {
        into.copy_from_slice(stored);
        return Some(());
    }
    (zstd.decompress(&mut into[..], stored).ok()? == length).then_some(())
}

impl<'a> Reader<'a> {
    pub fn new(scratch: &'a mut Scratch, payload: &'a [u8], raw_bytes: usize) -> Option<Self> {
        let (streams, mut rest) = payload.split_at_checked(take_length(&mut payload.get(1..)?)?)?;
        // Eight planes for a one-byte cell, and a long recipe for each column, are the worst there is.
        let pool_bytes =
            take_length(&mut rest).filter(|&length| length <= 12 * raw_bytes + 256 * super::split::MOST_COLUMNS)?;
        decompress(&mut scratch.zstd, &mut rest, pool_bytes, &mut scratch.pool)?;
        Some(Self { scratch, streams: streams.get(5..)?, pool_used: 0, text_budget: raw_bytes })
    }

    pub fn value<T: DeserializeOwned>(&mut self) -> Option<T> {
        // No description is longer, so none can make a large list.
        const LONGEST_BYTES: usize = 512;
        let unread = self.scratch.pool.get(self.pool_used..)?;
        let unread = &unread[..unread.len().min(LONGEST_BYTES)];
        let (value, rest) = postcard::take_from_bytes(unread).ok()?;
        self.pool_used += unread.len() - rest.len();
        Some(value)
    }

    fn bytes(&mut self, length: usize, into: &mut Vec<u8>) -> Option<()> {
        if length >= SHORTEST_ALONE_BYTES {
            return decompress(&mut self.scratch.zstd, &mut self.streams, length, into);
        }
        into.clear();
        into.extend_from_slice(self.scratch.pool.get(self.pool_used..self.pool_used + length)?);
        self.pool_used += length;
        Some(())
    }

    pub fn text(&mut self, into: &mut Vec<u8>) -> Option<()> {
        let length = self.value()?;
        self.text_budget = self.text_budget.checked_sub(length)?;
        self.bytes(length, into)
    }

    pub fn digits(&mut self, count: usize, radix: usize, into: &mut Vec<u8>) -> Option<()> {
        let per_byte = digits_per_byte(radix);
        if per_byte == 1 {
            return self.bytes(count, into);
        }
        let mut packed = std::mem::take(&mut self.scratch.packed);
        self.bytes(count.div_ceil(per_byte), &mut packed)?;
        // The digits of a byte are its last one, and then those of a smaller byte.
        let mut spread = [0u64; 256];
        for byte in 1..256 {
            spread[byte] = (byte % radix) as u64 | spread[byte / radix] << 8;
        }
        into.resize(count + 2 * size_of::<u64>(), 0);
        for (index, &byte) in packed.iter().enumerate() {
            into[index * per_byte..][..8].copy_from_slice(&spread[usize::from(byte)].to_le_bytes());
        }
        into.truncate(count);
        self.scratch.packed = packed;
        Some(())
    }

    pub fn numbers(&mut self, count: usize, into: &mut Vec<i64>) -> Option<()> {
        let (scale, mut plane) = (self.value::<Scale>()?, std::mem::take(&mut self.scratch.plane));
        into.clear();
        into.resize(count, if scale.step == 1 { scale.least } else { 0 });
        for (shift, radix) in scale.planes() {
            self.digits(count, radix, &mut plane)?;
            into.iter_mut()
                .zip(&plane)
                .for_each(|(number, &byte)| *number = number.wrapping_add(i64::from(byte) << shift));
        }
        if scale.step != 1 {
            into.iter_mut()
                .for_each(|number| *number = number.wrapping_mul(scale.step as i64).wrapping_add(scale.least));
        }
        self.scratch.plane = plane;
        Some(())
    }
}
