//! The file or directory that a put or an append reads, and the proof that it did not change meanwhile.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::listing::{Body, Entry, Listing};
use super::paths::refuse_streams;
use crate::io::{BUFFER_BYTES, Buffer};
use crate::pool::frames::Stretch;
use crate::pool::records;
use crate::store::attributes::{creation_mode, read_dir_xattrs, read_xattrs};
use crate::store::{self, Doing, FileSystem, Tree, Walk, content, outlast_lease, parent_and_name, stat_of, writers};
use crate::wire::{Attributes, Hash, Kind, RelPath, Stat, Xattrs, hash};

/// An entry as it was when it was listed.
struct Sighting {
    stat: Stat,
    /// Any change to its bytes would change its stat. A write through a mapping, for one, may not.
    trusts_stat: bool,
}

/// Bytes that were read from a file whose stat proves nothing.
struct Reading {
    entry: usize,
    range: Range<u64>,
    hash: Hash,
}

pub struct Local {
    tree: Tree,
    /// With the empty path.
    pub top: Entry,
    pub listing: Listing,
    /// For each entry.
    sightings: Vec<Sighting>,
    readings: Mutex<Vec<Reading>>,
}

fn open(tree: &Tree, path: &RelPath) -> store::Result<(File, Stat)> {
    outlast_lease(|| tree.open_file(path))
}

/// `None` for what tables do not hold.
fn look_at(tree: &Tree, path: RelPath) -> Result<Option<(Entry, Sighting)>> {
    let stat = tree.stat(&path)?.ok_or(rustix::io::Errno::NOENT).doing("look at", &path)?;
    let mut sighting = Sighting { stat, trusts_stat: true };
    let mut xattrs = Xattrs::new();
    let body = match stat.kind {
        Kind::File => {
            let (file, stat) = open(tree, &path)?;
            let trusts_stat = writers::is_quiet(&file, &stat) && writers::stamps_every_mapping(FileSystem::of(&file));
            sighting = Sighting { stat, trusts_stat };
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
    Ok(Some((Entry { path, meta: sighting.stat.meta, xattrs, body }, sighting)))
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
            top: Entry { path: RelPath::ROOT, ..top.clone() },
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

    fn add(&mut self, entry: Entry, sighting: Sighting) -> Result<()> {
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

    /// The first stretch of a range of the data stream: a hole, or data from as many files as fit.
    pub fn read(&self, range: Range<u64>) -> Result<Stretch> {
        let mut buffer = Buffer::take();
        let mut filled = 0;
        for (entry, piece) in self.listing.pieces(range) {
            let path = &self.listing.entries[entry].path;
            let (file, stat) = open(&self.tree, path)?;
            let is_sparse = file.metadata().doing("look at", path)?.blocks().saturating_mul(512) < stat.size;
            let data = if is_sparse {
                content::data_ranges(&file, piece.clone()).next().transpose().doing("read", path)?
            } else {
                Some(piece.clone())
            };
            let data = data.unwrap_or(piece.end..piece.end);
            let room = (BUFFER_BYTES - filled) as u64;
            let length = if data.start > piece.start { 0 } else { (data.end - data.start).min(room) };
            let bytes = &mut buffer[filled..][..length as usize];
            let read = content::read_into(&file, piece.start, bytes);
            self.ensure_unchanged(entry, stat_of(&file)? == self.sightings[entry].stat)?;
            read.doing("read", path)?;
            if !self.sightings[entry].trusts_stat && length > 0 {
                let reading = Reading { entry, range: piece.start..piece.start + length, hash: hash(bytes) };
                self.readings.lock().push(reading);
            }
            filled += length as usize;
            if filled == 0 {
                return Ok(Stretch::Hole(data.start - piece.start));
            }
            if filled == BUFFER_BYTES || piece.start + length < piece.end {
                break;
            }
        }
        Ok(Stretch::Data(buffer, filled))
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
