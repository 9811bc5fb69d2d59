//! Finds the pages of a file that differ from a table, and keeps them in memory. Reads the file on all cores.
//!
//! The file is read until two passes in a row agree. Its pages were then in it together, between those passes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::files::pages::{PageTable, page_hash};
use crate::io::{Buffer, PAGE_BYTES, parallel};
use crate::store::{FileSystem, content, stat_of, writers};
use crate::wire::Stat;

/// A file of up to this size is read often enough to stay in the page cache, and may get a third pass.
const SMALL_BYTES: u64 = 64 << 20;

pub(super) struct Snapshot {
    /// As it was before the last pass.
    pub stat: Stat,
    pub table: PageTable,
    /// By offset.
    pub changed_pages: BTreeMap<u64, Vec<u8>>,
    pub changed_bytes: u64,
    /// Some page that the table knew has changed.
    pub was_overwritten: bool,
    pub is_quiet: bool,
    /// No two passes agreed. The pages still have every write that ended before the last pass began.
    pub is_torn: bool,
}

struct ChangedPage {
    offset: u64,
    hash: u64,
    bytes: Vec<u8>,
}

/// Whether a page of the file has a hole, which a snapshot cannot send.
fn has_hole(file: &File, page: &ChangedPage) -> io::Result<bool> {
    for (offset, bytes) in (page.offset..).step_by(PAGE_BYTES).zip(page.bytes.chunks(PAGE_BYTES)) {
        if content::is_zero(bytes) && content::next_data(file, offset)? > offset {
            return Ok(true);
        }
    }
    Ok(false)
}

fn changes_in(file: &File, table: &PageTable, chunk: Range<u64>) -> io::Result<Vec<ChangedPage>> {
    let mut buffer = Buffer::take();
    let bytes = &mut buffer[..(chunk.end - chunk.start) as usize];
    if table.size <= SMALL_BYTES {
        file.read_exact_at(bytes, chunk.start)?;
    } else {
        content::read_into(file, chunk.start, bytes)?;
    }
    let changed = |page: Range<u64>| {
        let bytes = &bytes[(page.start - chunk.start) as usize..(page.end - chunk.start) as usize];
        let hash = page_hash(bytes);
        (table.get(page.start) != Some(hash)).then(|| ChangedPage { offset: page.start, hash, bytes: bytes.into() })
    };
    Ok(table.pages_in(chunk.clone()).filter_map(changed).collect())
}

/// The chunks that have to be read: all but the holes that the table knows as zeros.
fn chunks_to_read(file: &File, table: &PageTable) -> impl Iterator<Item = Range<u64>> {
    let zeros = Some(page_hash(&vec![0; table.page_bytes as usize]));
    let mut next_data = 0;
    content::on_chunk_grid(0..table.size).filter(move |chunk| {
        if next_data <= chunk.start {
            next_data = content::next_data(file, chunk.start).unwrap_or(chunk.start);
        }
        next_data < chunk.end || table.pages_in(chunk.clone()).any(|page| table.get(page.start) != zeros)
    })
}

/// One pass. `None` as soon as more than `most_bytes` have changed, or there is a new hole.
fn find_changes(file: &File, table: &PageTable, most_bytes: u64) -> io::Result<Option<Vec<ChangedPage>>> {
    parallel::map(
        chunks_to_read(file, table),
        |chunk| changes_in(file, table, chunk),
        |chunks| {
            let mut changes = Vec::new();
            for chunk in chunks {
                for page in chunk? {
                    if (changes.len() as u64 + 1) * table.page_bytes > most_bytes || has_hole(file, &page)? {
                        return Ok(None);
                    }
                    changes.push(page);
                }
            }
            Ok(Some(changes))
        },
    )
}

pub(super) fn has_changes(file: &File, table: &PageTable) -> io::Result<bool> {
    Ok(stat_of(file)?.size != table.size || find_changes(file, table, 0)?.is_none())
}

impl Snapshot {
    /// `None` if the file has shrunk, or more than `most_bytes` have changed.
    pub fn take(file: &File, table: PageTable, most_bytes: u64) -> io::Result<Option<Self>> {
        let stat = stat_of(file)?;
        if stat.size > SMALL_BYTES {
            // Once the clock has ticked, the stat may spare a second pass.
            std::thread::sleep(writers::CLOCK_TICK.saturating_sub(stat.ctime.age()));
        }
        let is_quiet = writers::is_quiet(file, &stat);
        let most_passes = if stat.size <= SMALL_BYTES { 3 } else { 2 };
        let mut snapshot = Self {
            stat,
            table,
            changed_pages: BTreeMap::new(),
            changed_bytes: 0,
            was_overwritten: false,
            is_quiet,
            is_torn: true,
        };
        let mut now = stat;
        for pass in 1..=most_passes {
            snapshot.stat = now;
            let Some(change_count) = snapshot.read_once_more(file, most_bytes)? else { return Ok(None) };
            now = stat_of(file)?;
            snapshot.is_quiet &= now == stat;
            let trusts_stat = snapshot.is_quiet && writers::times_show_every_mapping(FileSystem::of(file));
            if trusts_stat || (pass > 1 && change_count == 0 && now.size == snapshot.stat.size) {
                snapshot.is_torn = false;
                break;
            }
        }
        snapshot.is_quiet &= !snapshot.is_torn;
        Ok(Some(snapshot))
    }

    /// Returns how many pages differed.
    fn read_once_more(&mut self, file: &File, most_bytes: u64) -> io::Result<Option<usize>> {
        if self.stat.size < self.table.size || !self.table.resize(self.stat.size) {
            return Ok(None);
        }
        let Some(changes) = find_changes(file, &self.table, most_bytes.saturating_sub(self.changed_bytes))? else {
            return Ok(None);
        };
        let count = changes.len();
        for ChangedPage { offset, hash, bytes } in changes {
            self.was_overwritten |= self.table.get(offset).is_some();
            self.table.set(offset, hash);
            self.changed_bytes += bytes.len() as u64;
            self.changed_bytes -= self.changed_pages.insert(offset, bytes).map_or(0, |earlier| earlier.len() as u64);
        }
        Ok(Some(count))
    }
}
