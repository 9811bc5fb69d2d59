//! The file or directory that a put or an append reads, and the proof that it did not change meanwhile.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::listing::{Body, ListedEntry, Listing};
use super::paths::refuse_streams;
use crate::io::Buffer;
use crate::pool::records;
use crate::store::attributes::{creation_mode, read_dir_xattrs, read_xattrs};
use crate::store::{self, Doing, FileSystem, Tree, Walk, content, outlast_lease, parent_and_name, stat_of, writers};
use crate::wire::{Attributes, CHUNK_BYTES, Hash, Kind, RelPath, Stat, Xattrs, hash};

/// An entry as it was when it was listed.
struct Sighting {
    stat: Stat,
    /// Any change to its bytes would change its stat. A write through a mapping, for one, may not.
    trusts_stat: bool,
    may_have_holes: bool,
}

/// Bytes that were read from a file whose stat proves nothing.
struct Reading {
    entry: usize,
    range: Range<u64>,
    hash: Hash,
}

/// A range of the table's data: at most one frame of data, from as many files as fit, or a hole of any length.
pub struct Stretch {
    pub range: Range<u64>,
    pub is_hole: bool,
}

/// Adds the next `length` bytes of the table's data, which start at `start`.
fn add_data(stretches: &mut Vec<Stretch>, start: u64, length: u64) {
    let end = start + length;
    let mut next = start;
    if let Some(last) = stretches.last_mut().filter(|last| !last.is_hole) {
        last.range.end = end.min(last.range.start + CHUNK_BYTES);
        next = last.range.end;
    }
    let frame = |start| Stretch { range: start..end.min(start + CHUNK_BYTES), is_hole: false };
    stretches.extend((next..end).step_by(CHUNK_BYTES as usize).map(frame));
}

pub struct Local {
    tree: Tree,
    /// The file or directory itself, with the empty path.
    pub top: ListedEntry,
    pub listing: Listing,
    /// One for each entry of the listing.
    sightings: Vec<Sighting>,
    readings: Mutex<Vec<Reading>>,
}

fn open(tree: &Tree, path: &RelPath) -> store::Result<(File, Stat)> {
    outlast_lease(|| tree.open_file(path))
}

/// `None` for what tables do not hold.
fn look_at(tree: &Tree, path: RelPath) -> Result<Option<(ListedEntry, Sighting)>> {
    let stat = tree.stat(&path)?.ok_or(rustix::io::Errno::NOENT).doing("look at", &path)?;
    let mut sighting = Sighting { stat, trusts_stat: true, may_have_holes: false };
    let mut xattrs = Xattrs::new();
    let body = match stat.kind {
        Kind::File => {
            let (file, stat) = open(tree, &path)?;
            let trusts_stat =
                writers::is_quiet(&file, &stat) && writers::times_show_every_mapping(FileSystem::of(&file));
            let may_have_holes = file.metadata().doing("look at", &path)?.blocks().saturating_mul(512) < stat.size;
            sighting = Sighting { stat, trusts_stat, may_have_holes };
            xattrs = read_xattrs(&file).doing("read the attributes of", &path)?;
            Body::File(stat.size)
        }
        Kind::Dir => {
            xattrs = read_dir_xattrs(&tree.dir(&path)?).doing("read the attributes of", &path)?;
            Body::Dir
        }
        Kind::Symlink => Body::Symlink(tree.read_link(&path)?),
        Kind::Special => return Ok(None),
    };
    Ok(Some((ListedEntry { path, meta: sighting.stat.meta, xattrs, body }, sighting)))
}

impl Local {
    /// `typed` itself is followed if it is a link.
    pub fn list(typed: &Path) -> Result<Self> {
        refuse_streams(typed)?;
        let path = typed.canonicalize()?;
        let (tree, name) = if path.is_dir() {
            (Tree::open(&path)?, RelPath::ROOT)
        } else {
            parent_and_name(&path).and_then(|(parent, name)| Ok((Tree::open_for_lookups(parent)?, name)))?
        };
        let Some((top, sighting)) = look_at(&tree, name)? else {
            anyhow::bail!("it is neither a file nor a directory")
        };
        let mut local = Self {
            tree: tree.clone(),
            top: ListedEntry { path: RelPath::ROOT, ..top.clone() },
            listing: Listing::default(),
            sightings: Vec::new(),
            readings: Mutex::default(),
        };
        if !local.is_dir() {
            local.add(top, sighting)?;
            return Ok(local);
        }
        let mut walk = Walk::new(&tree);
        walk.shows_reserved = true;
        walk.descend(RelPath::ROOT);
        while let Some(found) = walk.next().transpose()? {
            let Some((entry, sighting)) = look_at(&tree, found.path.clone())? else {
                tracing::warn!("skipping {}: FIFOs, sockets and devices are not stored", found.path);
                continue;
            };
            if entry.body == Body::Dir {
                walk.descend(found.path);
            }
            local.add(entry, sighting)?;
        }
        Ok(local)
    }

    fn add(&mut self, entry: ListedEntry, sighting: Sighting) -> Result<()> {
        self.sightings.push(sighting);
        self.listing.push(entry)
    }

    pub fn is_dir(&self) -> bool {
        self.top.body == Body::Dir
    }

    /// For the head. A table that a recovery sets aside has that, but not the listing with the top's ACL, and
    /// under an ACL the group's bits are only a mask.
    pub fn meta_without_acl(&self) -> records::StoredMeta {
        let mut meta = self.top.meta;
        if !self.top.xattrs.is_empty() {
            meta.mode &= creation_mode(&Attributes { xattrs: self.top.xattrs.clone(), ..meta.into() });
        }
        meta.into()
    }

    fn ensure_unchanged(&self, entry: usize, is_unchanged: bool) -> Result<()> {
        let path = &self.listing.entries[entry].path;
        ensure!(is_unchanged, "{path} changed while it was being read; store it once its writer is done");
        Ok(())
    }

    /// The parts of a piece of a file that are no holes.
    fn data_in(&self, entry: usize, piece: Range<u64>) -> Result<Vec<Range<u64>>> {
        if !self.sightings[entry].may_have_holes {
            return Ok(vec![piece]);
        }
        let path = &self.listing.entries[entry].path;
        let (file, _) = open(&self.tree, path)?;
        let data = content::data_ranges(&file, piece).collect::<Result<_, _>>().doing("read", path)?;
        self.ensure_unchanged(entry, stat_of(&file)? == self.sightings[entry].stat)?;
        Ok(data)
    }

    /// Cuts a range of the table's data into frames and holes.
    pub fn stretches(&self, range: Range<u64>) -> Result<Vec<Stretch>> {
        let mut stretches = Vec::new();
        let mut piece_start = range.start;
        for (entry, piece) in self.listing.pieces(range) {
            let in_table = |offset: u64| piece_start + (offset - piece.start);
            let mut reached = piece.start;
            // The empty range at the end closes a hole that runs to there.
            for data in self.data_in(entry, piece.clone())?.into_iter().chain(std::iter::once(piece.end..piece.end)) {
                if data.start > reached {
                    stretches.push(Stretch { range: in_table(reached)..in_table(data.start), is_hole: true });
                }
                add_data(&mut stretches, in_table(data.start), data.end - data.start);
                reached = data.end;
            }
            piece_start += piece.end - piece.start;
        }
        Ok(stretches)
    }

    /// Fills `bytes` from the table's data, and fails if a file is no longer as it was listed.
    pub fn read(&self, offset: u64, mut bytes: &mut [u8]) -> Result<()> {
        for (entry, piece) in self.listing.pieces(offset..offset + bytes.len() as u64) {
            let path = &self.listing.entries[entry].path;
            let (of_this_file, rest) = bytes.split_at_mut((piece.end - piece.start) as usize);
            let (file, _) = open(&self.tree, path)?;
            let read = content::read_into(&file, piece.start, of_this_file);
            self.ensure_unchanged(entry, stat_of(&file)? == self.sightings[entry].stat)?;
            read.doing("read", path)?;
            if !self.sightings[entry].trusts_stat {
                self.readings.lock().push(Reading { entry, range: piece, hash: hash(of_this_file) });
            }
            bytes = rest;
        }
        Ok(())
    }

    /// Call when all is read. Reads again whatever no stat vouches for, and fails if any of it differs.
    pub fn confirm_readings(&self) -> Result<()> {
        let mut readings = std::mem::take(&mut *self.readings.lock());
        readings.sort_by_key(|reading| (reading.entry, reading.range.start));
        let mut buffer = Buffer::take();
        for of_one_file in readings.chunk_by(|one, other| one.entry == other.entry) {
            let entry = of_one_file[0].entry;
            let path = &self.listing.entries[entry].path;
            let (file, stat) = open(&self.tree, path)?;
            for reading in of_one_file {
                self.ensure_unchanged(entry, stat.size >= reading.range.end)?;
                let bytes = content::read(&file, reading.range.clone(), &mut buffer).doing("read", path)?;
                self.ensure_unchanged(entry, hash(bytes) == reading.hash)?;
            }
        }
        Ok(())
    }
}
