//! The files of a table, and where each lies in its data stream.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::paths::refuse_streams;
pub use crate::pool::format::listing::Body;
use crate::pool::format::{self, listing as stored};
use crate::store::{Doing, Tree, Walk, parent_and_name};
use crate::wire::{Kind, MAX_FILE_BYTES, Meta, RelPath, Stat, Timestamp};

/// A directory comes before what is in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub path: RelPath,
    pub meta: Meta,
    pub body: Body,
}

impl From<Meta> for format::Meta {
    fn from(meta: Meta) -> Self {
        let mtime = format::Time { seconds: meta.mtime.seconds, nanos: meta.mtime.nanos };
        Self { mode: meta.mode, uid: meta.uid, gid: meta.gid, mtime }
    }
}

impl From<format::Meta> for Meta {
    fn from(meta: format::Meta) -> Self {
        let mtime = Timestamp { seconds: meta.mtime.seconds, nanos: meta.mtime.nanos };
        Self { mode: meta.mode, uid: meta.uid, gid: meta.gid, mtime }
    }
}

impl Entry {
    fn to_stored(&self) -> stored::Entry {
        stored::Entry { path: self.path.as_bytes().into(), meta: self.meta.into(), body: self.body.clone() }
    }

    fn from_stored(entry: stored::Entry) -> Result<Self> {
        Ok(Self { path: RelPath::new(entry.path)?, meta: entry.meta.into(), body: entry.body })
    }
}

#[derive(Default)]
pub struct Listing {
    pub entries: Vec<Entry>,
    /// Where each entry's bytes end in the data stream.
    ends: Vec<u64>,
}

impl Listing {
    pub fn push(&mut self, entry: Entry) -> Result<()> {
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

    pub fn to_bytes(&self) -> Vec<u8> {
        self.entries.iter().flat_map(|entry| format::encode(&entry.to_stored())).collect()
    }

    /// Adds one part's entries, but for the files in the `skipped_bytes` at the start of its data.
    pub fn add_part(&mut self, mut bytes: &[u8], mut skipped_bytes: u64) -> Result<()> {
        while !bytes.is_empty() {
            let entry = format::take(&mut bytes).map_err(Into::into).and_then(Entry::from_stored);
            let entry = entry.context("cannot read the table's listing")?;
            match entry.body {
                Body::File(size) if skipped_bytes > 0 => {
                    skipped_bytes = skipped_bytes.checked_sub(size).context("a part begins in the middle of a file")?;
                }
                Body::Symlink(_) if skipped_bytes > 0 => {}
                _ => self.push(entry)?,
            }
        }
        Ok(())
    }

    /// The entries that a range of the data stream covers, each with that part of its file.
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
        let clashes =
            |entry: &&Entry| ours.get(&entry.path).is_some_and(|body| (*body, &entry.body) != (&Body::Dir, &Body::Dir));
        other.entries.iter().find(clashes).map(|entry| &entry.path)
    }
}

/// A file or a directory on this host, as it was when it was listed.
pub struct Local {
    pub tree: Tree,
    pub top: Stat,
    pub listing: Listing,
    /// For each entry.
    pub stats: Vec<Stat>,
}

impl Local {
    /// `path` itself is followed if it is a link.
    pub fn list(typed: &Path) -> Result<Self> {
        refuse_streams(typed)?;
        let path = typed.canonicalize()?;
        let (tree, top) = if path.is_dir() {
            (Tree::open(&path)?, RelPath::ROOT)
        } else {
            parent_and_name(&path).and_then(|(parent, name)| Ok((Tree::open_for_lookups(parent)?, name)))?
        };
        let stat = |path: &RelPath| tree.stat(path)?.ok_or(rustix::io::Errno::NOENT).doing("look at", path);
        let mut local = Self { tree: tree.clone(), top: stat(&top)?, listing: Listing::default(), stats: Vec::new() };

        let mut walk = Walk::new(&tree);
        walk.shows_reserved = true;
        let mut first = if top.is_root() {
            walk.descend(top);
            None
        } else {
            Some(top)
        };
        while let Some(path) =
            first.take().map(Ok).or_else(|| Some(walk.next()?.map(|found| found.path))).transpose()?
        {
            let found = stat(&path)?;
            let body = match found.kind {
                Kind::File => Body::File(found.size),
                Kind::Symlink => Body::Symlink(tree.read_link(&path)?),
                Kind::Dir => {
                    walk.descend(path.clone());
                    Body::Dir
                }
                Kind::Special => {
                    tracing::warn!("skipping {path}: FIFOs, sockets and devices are not stored");
                    continue;
                }
            };
            local.listing.push(Entry { path, meta: found.meta, body })?;
            local.stats.push(found);
        }
        Ok(local)
    }

    pub fn is_dir(&self) -> bool {
        self.top.kind == Kind::Dir
    }

    pub fn check_unchanged(&self, index: usize, now: &Stat) -> Result<()> {
        if self.stats[index] != *now {
            bail!(
                "{} changed while it was being read; store it once its writer is done",
                self.listing.entries[index].path
            );
        }
        Ok(())
    }
}
