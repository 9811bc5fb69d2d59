//! A hash for each page of one version of a file. Touches only memory.

use std::ops::Range;

use twox_hash::XxHash3_64;

use crate::wire::CHUNK_BYTES;

const LEAST_PAGE_BYTES: u64 = 512;
const MOST_PAGES: u64 = 1 << 21;
/// The page has not been read.
const UNKNOWN: u64 = 0;
/// The page was read twice with different bytes, and the sink may have either.
const DISPUTED: u64 = 1;

/// Pages grow with the root of the size, and so does their number: 512 bytes at 16 MiB, and 16 KiB at 16 GiB.
fn page_bytes_for(size: u64) -> u64 {
    (size.isqrt() / 8).max(size / MOST_PAGES).next_power_of_two().clamp(LEAST_PAGE_BYTES, CHUNK_BYTES)
}

pub fn page_hash(page: &[u8]) -> u64 {
    XxHash3_64::oneshot(page).max(DISPUTED + 1)
}

#[derive(Clone)]
pub(super) struct PageTable {
    pub page_bytes: u64,
    pub size: u64,
    hashes: Vec<u64>,
}

impl PageTable {
    /// `None` if the file is too large to be followed.
    pub fn new(size: u64) -> Option<Self> {
        let mut table = Self { page_bytes: page_bytes_for(size), size: 0, hashes: Vec::new() };
        table.resize(size).then_some(table)
    }

    /// Returns false, and changes nothing, if the pages are too small for that size.
    pub fn resize(&mut self, size: u64) -> bool {
        let count = size.div_ceil(self.page_bytes);
        if count > MOST_PAGES || page_bytes_for(size) > 4 * self.page_bytes {
            return false;
        }
        if size != self.size {
            // The last page is no longer the bytes that were hashed.
            self.hashes.truncate((size.min(self.size) / self.page_bytes) as usize);
            self.hashes.resize(count as usize, UNKNOWN);
            self.size = size;
        }
        true
    }

    pub fn memory_bytes(&self) -> usize {
        size_of_val(&self.hashes[..])
    }

    pub fn get(&self, offset: u64) -> Option<u64> {
        self.hashes.get((offset / self.page_bytes) as usize).copied().filter(|hash| *hash > DISPUTED)
    }

    pub fn set(&mut self, offset: u64, hash: u64) {
        if let Some(known) = self.hashes.get_mut((offset / self.page_bytes) as usize) {
            *known = hash;
        }
    }

    /// Call when a range is sent again without being recorded.
    pub fn dispute(&mut self, range: &Range<u64>) {
        let pages = (range.start / self.page_bytes) as usize..range.end.div_ceil(self.page_bytes) as usize;
        self.hashes.iter_mut().take(pages.end).skip(pages.start).for_each(|hash| *hash = DISPUTED);
    }

    /// The pages that lie wholly in `range`.
    pub fn pages_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let Self { page_bytes, size, .. } = *self;
        let starts = (range.start.next_multiple_of(page_bytes)..size).step_by(page_bytes as usize);
        starts.map(move |start| start..size.min(start + page_bytes)).take_while(move |page| page.end <= range.end)
    }

    /// Hashes the pages of a piece that is being sent. `bytes` is empty for a hole.
    pub fn record(table: &parking_lot::Mutex<Self>, range: Range<u64>, bytes: &[u8]) {
        let pages = table.lock().pages_in(range.clone());
        let mut zeros = (0, UNKNOWN);
        let hash = |page: Range<u64>| {
            let length = (page.end - page.start) as usize;
            if !bytes.is_empty() {
                return (page.start, page_hash(&bytes[(page.start - range.start) as usize..][..length]));
            }
            if zeros.0 != length {
                zeros = (length, page_hash(&vec![0; length]));
            }
            (page.start, zeros.1)
        };
        let hashes: Vec<_> = pages.map(hash).collect();
        let Self { page_bytes, hashes: known, .. } = &mut *table.lock();
        for (offset, hash) in hashes {
            if let Some(known) = known.get_mut((offset / *page_bytes) as usize) {
                *known = if *known == UNKNOWN || *known == hash { hash } else { DISPUTED };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    #[test]
    fn a_page_is_known_only_if_it_was_read_whole_and_always_alike() {
        let table = Mutex::new(PageTable::new(2100).unwrap());
        PageTable::record(&table, 100..1536, &[1; 1436]);
        PageTable::record(&table, 1536..2100, &[]);
        for byte in [2, 1] {
            PageTable::record(&table, 1024..1536, &[byte; 512]);
        }
        let mut table = table.into_inner();
        let known = |table: &PageTable| [0, 512, 1024, 1536, 2048].map(|offset| table.get(offset));
        let [ones, zeros, rest] = [&[1; 512][..], &[0; 512], &[0; 52]].map(|page| Some(page_hash(page)));
        assert_eq!(known(&table), [None, ones, None, zeros, rest]);
        assert!(table.resize(2200) && !table.resize(1 << 40));
        assert_eq!(known(&table), [None, ones, None, zeros, None]);
    }
}
