//! Rearranges a chunk of PostgreSQL's WAL into whole records, and back. Touches only memory.
//!
//! The pages' headers move to the end, which joins the records that they cut. In each record whose checksum is right,
//! that checksum becomes 0, and so does the pointer to the record before. All other bytes stay as they are, so any
//! chunk comes back exactly. The decoder repeats these steps, so they are part of format 2.

use crate::codec::columnar::format::WalPages;

const PAGE_BYTES: usize = 8192;
pub const PAGE_HEADER_BYTES: usize = 24;
const PAGE_BODY_BYTES: usize = PAGE_BYTES - PAGE_HEADER_BYTES;
/// A page opens with a 16-bit number for its version, whose upper byte is one of these.
const MAGIC_BYTES: [u8; 2] = [0xd0, 0xd1];
const PAGE_ADDRESS: usize = 8;

pub const RECORD_HEADER_BYTES: usize = 24;
pub const PREVIOUS_RECORD: usize = 8;
const PADDING: usize = 18;
const CHECKSUM: usize = 20;
const ALIGNMENT: usize = 8;

/// A stretch of the rearranged chunk.
pub struct Stretch {
    /// Bytes that are no sound record.
    pub gap_bytes: usize,
    /// How many sound records follow those.
    pub records: usize,
}

pub fn number_at<const BYTES: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    let mut word = [0; 8];
    word[..BYTES].copy_from_slice(bytes.get(offset..)?.first_chunk::<BYTES>()?);
    Some(u64::from_le_bytes(word))
}

/// Looks at the chunk's start, and at its middle in case the start is damaged.
pub fn find_pages(raw: &[u8]) -> Option<WalPages> {
    [0, raw.len() / 2 / PAGE_BYTES * PAGE_BYTES].into_iter().find_map(|skipped| {
        let pages = find_first_pages(&raw[skipped..])?;
        Some(WalPages { address: pages.address.wrapping_sub(skipped as u64), ..pages })
    })
}

/// Finds two pages in a row, of which the first begins in the first 8 KiB.
fn find_first_pages(raw: &[u8]) -> Option<WalPages> {
    let [one, other] = MAGIC_BYTES;
    memchr::memchr2_iter(one, other, raw.get(1..=PAGE_BYTES)?).find_map(|first| {
        let address = number_at::<8>(raw, first + PAGE_ADDRESS)?;
        let is_followed = number_at::<2>(raw, first + PAGE_BYTES) == number_at::<2>(raw, first)
            && number_at::<8>(raw, first + PAGE_BYTES + PAGE_ADDRESS)? == address.wrapping_add(PAGE_BYTES as u64);
        (is_followed && address.is_multiple_of(PAGE_BYTES as u64)).then_some(WalPages { first: first as u32, address })
    })
}

/// The length of the record that begins `rest`, if there is room for that.
fn record_length(rest: &[u8]) -> Option<usize> {
    Some(number_at::<4>(rest, 0)? as usize).filter(|length| (RECORD_HEADER_BYTES..=rest.len()).contains(length))
}

fn checksum(record: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(&record[RECORD_HEADER_BYTES..]), &record[..CHECKSUM])
}

fn change_pointer(record: &mut [u8], change: impl Fn(u64) -> u64) {
    if let Some(pointer) = record[PREVIOUS_RECORD..].first_chunk_mut() {
        *pointer = change(u64::from_le_bytes(*pointer)).to_le_bytes();
    }
}

impl WalPages {
    /// The offsets of the pages whose headers lie wholly in the chunk.
    fn starts(self, raw_bytes: usize) -> impl ExactSizeIterator<Item = usize> {
        (self.first as usize..(raw_bytes + 1).saturating_sub(PAGE_HEADER_BYTES)).step_by(PAGE_BYTES)
    }

    fn body_bytes(self, raw_bytes: usize) -> usize {
        raw_bytes - self.starts(raw_bytes).len() * PAGE_HEADER_BYTES
    }

    /// The place in the WAL of an offset in the rearranged chunk.
    fn address_of(self, offset: usize) -> u64 {
        let first = self.first as usize;
        let headers = offset.checked_sub(first).map_or(0, |after| after / PAGE_BODY_BYTES + 1);
        self.address.wrapping_add((offset + headers * PAGE_HEADER_BYTES) as u64).wrapping_sub(first as u64)
    }

    /// Fills `arranged`, which gets the chunk's length. `ends` gets the end of each record, gap and page header in it.
    pub fn rearrange(self, raw: &[u8], arranged: &mut Vec<u8>, ends: &mut Vec<usize>) -> Vec<Stretch> {
        arranged.clear();
        let mut copied = 0;
        for start in self.starts(raw.len()) {
            arranged.extend_from_slice(&raw[copied..start]);
            copied = start + PAGE_HEADER_BYTES;
        }
        arranged.extend_from_slice(&raw[copied..]);
        let stretches = self.blank_records(arranged, ends);
        ends.push(arranged.len());
        for start in self.starts(raw.len()) {
            arranged.extend_from_slice(&raw[start..][..PAGE_HEADER_BYTES]);
            ends.push(arranged.len());
        }
        ends.dedup();
        stretches
    }

    fn blank_records(self, body: &mut [u8], ends: &mut Vec<usize>) -> Vec<Stretch> {
        let mut stretches: Vec<Stretch> = Vec::new();
        // Bytes that only look like long records must not make the search quadratic.
        let mut bytes_to_waste = 4 * body.len();
        let mut previous = self.address;
        let mut covered = 0;
        let mut at = self.first as usize % ALIGNMENT;
        while let Some(rest) = body.get_mut(at..).filter(|_| bytes_to_waste > 0) {
            let length = record_length(rest).filter(|length| {
                length.next_multiple_of(ALIGNMENT) <= rest.len() && number_at::<2>(rest, PADDING) == Some(0)
            });
            let Some(length) =
                length.filter(|&length| number_at::<4>(rest, CHECKSUM) == Some(checksum(&rest[..length]).into()))
            else {
                bytes_to_waste = bytes_to_waste.saturating_sub(length.unwrap_or(0));
                at += ALIGNMENT;
                continue;
            };
            rest[CHECKSUM..RECORD_HEADER_BYTES].fill(0);
            change_pointer(rest, |pointer| pointer.wrapping_sub(previous));
            previous = self.address_of(at);
            match stretches.last_mut() {
                Some(stretch) if at == covered => stretch.records += 1,
                _ => {
                    stretches.push(Stretch { gap_bytes: at - covered, records: 1 });
                    ends.extend((at > 0).then_some(at));
                }
            }
            at += length.next_multiple_of(ALIGNMENT);
            covered = at;
            ends.push(at);
        }
        stretches
    }

    /// Undoes `rearrange`. `arranged` and `raw` have one length. Returns `None` for input that no encoder made.
    pub fn restore(self, stretches: impl Iterator<Item = Stretch>, arranged: &mut [u8], raw: &mut [u8]) -> Option<()> {
        let (body, headers) = arranged.split_at_mut(self.body_bytes(raw.len()));
        let mut previous = self.address;
        let mut at = 0usize;
        for Stretch { gap_bytes, records } in stretches {
            at = at.checked_add(gap_bytes)?;
            for _ in 0..records {
                let rest = body.get_mut(at..)?;
                let length = record_length(rest)?;
                change_pointer(rest, |pointer| pointer.wrapping_add(previous));
                previous = self.address_of(at);
                let checksum = checksum(&rest[..length]);
                rest[CHECKSUM..RECORD_HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
                at += length.next_multiple_of(ALIGNMENT);
            }
        }
        let mut body = &*body;
        let mut filled = 0;
        for (start, header) in self.starts(raw.len()).zip(headers.chunks(PAGE_HEADER_BYTES)) {
            raw[filled..start].copy_from_slice(body.split_off(..start - filled)?);
            filled = start + PAGE_HEADER_BYTES;
            raw[start..filled].copy_from_slice(header);
        }
        raw[filled..].copy_from_slice(body);
        Some(())
    }
}
