//! The files of a table, and where each lies in the table's data.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};

pub use crate::pool::format::listing::Body;
use crate::pool::format::{self, listing::StoredEntry};
use crate::wire::{MAX_FILE_BYTES, Meta, RelPath, Timestamp, Xattrs};

/// A directory comes before what is in it.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedEntry {
    pub path: RelPath,
    pub meta: Meta,
    pub xattrs: Xattrs,
    pub body: Body,
}

impl From<Meta> for format::StoredMeta {
    fn from(meta: Meta) -> Self {
        let mtime = format::Time { seconds: meta.mtime.seconds, nanos: meta.mtime.nanos };
        Self { mode: meta.mode, uid: meta.uid, gid: meta.gid, mtime }
    }
}

impl From<format::StoredMeta> for Meta {
    fn from(meta: format::StoredMeta) -> Self {
        let mtime = Timestamp { seconds: meta.mtime.seconds, nanos: meta.mtime.nanos };
        Self { mode: meta.mode, uid: meta.uid, gid: meta.gid, mtime }
    }
}

impl ListedEntry {
    fn to_stored(&self) -> StoredEntry {
        StoredEntry {
            path: self.path.as_bytes().into(),
            meta: self.meta.into(),
            body: self.body.clone(),
            xattrs: self.xattrs.clone(),
        }
    }

    fn from_stored(entry: StoredEntry) -> Result<Self> {
        Ok(Self { path: RelPath::new(entry.path)?, meta: entry.meta.into(), xattrs: entry.xattrs, body: entry.body })
    }
}

pub fn encode<'a>(entries: impl Iterator<Item = &'a ListedEntry>) -> Vec<u8> {
    entries.flat_map(|entry| format::encode(&entry.to_stored())).collect()
}

#[derive(Default)]
pub struct Listing {
    /// The table's own file or directory, if it has extended attributes.
    pub top: Option<ListedEntry>,
    pub entries: Vec<ListedEntry>,
    /// Where each entry's bytes end in the table's data.
    ends: Vec<u64>,
}

impl Listing {
    pub fn push(&mut self, entry: ListedEntry) -> Result<()> {
        let size = if let Body::File(size) = entry.body { size } else { 0 };
        self.ends.push(
            self.data_bytes()
                .checked_add(size)
                .filter(|end| *end <= MAX_FILE_BYTES)
                .context("the table is too large")?,
        );
        self.entries.push(entry);
        Ok(())
    }

    pub fn data_bytes(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Adds one part's entries, but for the files in the `skipped_bytes` at the start of its data.
    pub fn add_part(&mut self, mut bytes: &[u8], mut skipped_bytes: u64) -> Result<()> {
        while !bytes.is_empty() {
            let entry = format::take(&mut bytes).map_err(Into::into).and_then(ListedEntry::from_stored);
            let entry = entry.context("cannot read the table's listing")?;
            match entry.body {
                _ if entry.path.is_root() => self.top = Some(entry),
                Body::File(size) if skipped_bytes > 0 => {
                    skipped_bytes = skipped_bytes.checked_sub(size).context("a part begins in the middle of a file")?;
                }
                Body::Symlink(_) if skipped_bytes > 0 => {}
                _ => self.push(entry)?,
            }
        }
        Ok(())
    }

    /// The entries that a range of the table's data covers, each with that part of its file.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
        let start_of = |index: usize| index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let covered = (self.ends.partition_point(|&end| end <= range.start)..self.ends.len())
            .map(move |index| (index, start_of(index)));
        covered
            .take_while(move |(_, start)| *start < range.end)
            .map(move |(index, start)| {
                (index, range.start.saturating_sub(start)..self.ends[index].min(range.end) - start)
            })
            .filter(|(_, piece)| !piece.is_empty())
    }

    /// A path that both have, unless it is a directory in both.
    pub fn clash<'a>(&self, other: &'a Self) -> Option<&'a RelPath> {
        let ours: HashMap<_, _> = self.entries.iter().map(|entry| (&entry.path, &entry.body)).collect();
        let clashes = |entry: &&ListedEntry| {
            ours.get(&entry.path).is_some_and(|body| (*body, &entry.body) != (&Body::Dir, &Body::Dir))
        };
        other.entries.iter().find(clashes).map(|entry| &entry.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_skips_its_beginning_lists_only_the_later_files() {
        let entry = |path, body| ListedEntry {
            path: RelPath::new(path).unwrap(),
            meta: Meta::default(),
            xattrs: Xattrs::new(),
            body,
        };
        let link = Body::Symlink(b"a".into());
        let entries = [
            entry("dir", Body::Dir),
            entry("link", link),
            entry("dir/a", Body::File(5)),
            entry("dir/b", Body::File(7)),
        ];
        let mut listing = Listing::default();
        listing.add_part(&encode(entries.iter()), 5).unwrap();
        assert_eq!(listing.entries, [entries[0].clone(), entries[3].clone()]);
        assert!(listing.add_part(&encode(entries.iter()), 4).is_err());
    }
}
