//! Saves what a change is about to displace. Reads the replica, and writes a period's files.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::ensure;
use rangemap::RangeMap;
use rustix::fs::{AtFlags, CWD, linkat};

use super::period::Period;
use super::step::{NextVersion, PIECE_BYTES, SavedPiece, SharedPiece, Version, hash};
use crate::store::attributes::{read_dir_xattrs, read_xattrs};
use crate::store::{Mount, Tree, content};
use crate::wire::{Kind, RelPath, Stat, Timestamp, Xattrs};

/// A smaller file is copied, so that a busy one does not use up the inodes.
pub const LEAST_LINKED_BYTES: u64 = 64 << 10;

const PIECES_PER_LOOK: usize = 4;

/// The ranges of a file that its next version has too, each with how much further on.
pub type SharedRanges = RangeMap<u64, i64>;

/// What is about to take a file's place.
pub struct Successor {
    pub inode: u64,
    pub size: u64,
    pub mtime: Timestamp,
    pub shared: SharedRanges,
    /// Only the bytes and the mtime change.
    pub keeps_xattrs: bool,
}

/// An entry that is about to be changed, replaced or deleted.
pub struct Displaced<'a> {
    pub path: &'a RelPath,
    pub found: Stat,
    /// The entry is as the replica wrote it.
    pub is_vouched: bool,
    pub is_torn: bool,
    pub successor: Option<Successor>,
}

/// Where one step's bytes go.
pub struct SavePlace<'a> {
    pub tree: &'a Tree,
    pub period: Period,
    pub steps: &'a File,
    /// The offset in `steps`, which also names a link.
    pub offset: u64,
    /// A long copy is given up before the disk has less room than this.
    pub least_free_bytes: u64,
}

fn listed(xattrs: Xattrs) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    Some(xattrs.into_iter().collect())
}

impl Displaced<'_> {
    fn unshared(&self) -> Vec<std::ops::Range<u64>> {
        let whole = 0..if self.found.kind == Kind::File { self.found.size } else { 0 };
        let nothing = SharedRanges::new();
        self.successor.as_ref().map_or(&nothing, |next| &next.shared).gaps(&whole).collect()
    }

    /// The bytes that only this version has, holes included.
    pub fn unshared_bytes(&self) -> u64 {
        self.unshared().iter().map(|range| range.end - range.start).sum()
    }

    /// A link copies nothing, but holds the bytes that the next version has too, and cannot leave its mount.
    pub(super) fn is_best_linked(&self, tree: &Tree) -> bool {
        let leaves = self.successor.as_ref().is_none_or(|next| next.inode != self.found.inode);
        let mount = |path: &RelPath| tree.dir(path).ok().and_then(|dir| Mount::of(dir).ok());
        leaves
            && self.unshared_bytes() > LEAST_LINKED_BYTES.max(self.found.size / 2)
            && mount(&self.path.parent()) == mount(&RelPath::ROOT)
    }

    /// The version without its contents.
    pub(super) fn outline(&self) -> Version {
        let next = self.successor.as_ref();
        Version {
            stat: self.found.into(),
            is_vouched: self.is_vouched,
            is_torn: self.is_torn,
            is_lost: false,
            xattrs: None,
            link_target: Vec::new(),
            next: next.map(|next| NextVersion { inode: next.inode, size: next.size, mtime: next.mtime.into() }),
            linked: None,
            saved: Vec::new(),
            shared: Vec::new(),
        }
    }

    pub(super) fn save(&self, place: &SavePlace<'_>) -> anyhow::Result<Version> {
        let Self { path, found, successor: ref next, .. } = *self;
        let mut version = self.outline();
        match found.kind {
            Kind::File => self.save_file(place, &mut version)?,
            Kind::Symlink => version.link_target = place.tree.read_link(path)?,
            // A directory's removal is noted afterwards, because it may turn out not to be empty.
            Kind::Dir if next.is_some() => version.xattrs = listed(read_dir_xattrs(&place.tree.dir(path)?)?),
            Kind::Dir | Kind::Special => {}
        }
        Ok(version)
    }

    fn save_file(&self, place: &SavePlace<'_>, version: &mut Version) -> anyhow::Result<()> {
        let unshared = self.unshared();
        if let Some(next) = &self.successor {
            let share =
                |(range, &shift): (&std::ops::Range<u64>, _)| SharedPiece { start: range.start, end: range.end, shift };
            version.shared = next.shared.iter().map(share).collect();
            if next.keeps_xattrs && unshared.is_empty() {
                return Ok(());
            }
        }
        let opened = place.tree.open_file(self.path);
        if let Ok((file, _)) = &opened {
            version.xattrs = listed(read_xattrs(file)?);
        }
        // A file that we may not read can only be linked. One on another mount can only be copied.
        if (self.is_best_linked(place.tree) || opened.is_err()) && self.link(place).is_ok() {
            version.linked = Some(place.offset);
            version.shared.clear();
            return Ok(());
        }
        let (file, _) = opened?;
        let mut offset = place.offset;
        let mut bytes = Vec::new();
        for data in unshared.into_iter().flat_map(|range| content::data_ranges(&file, range)) {
            let data = data?;
            for start in data.clone().step_by(PIECE_BYTES as usize) {
                let end = data.end.min(start + PIECE_BYTES);
                let is_due_a_look = version.saved.len() % PIECES_PER_LOOK == PIECES_PER_LOOK - 1;
                ensure!(
                    !is_due_a_look || place.tree.capacity()?.free_bytes >= place.least_free_bytes,
                    "the disk is nearly full"
                );
                bytes.resize((end - start) as usize, 0);
                content::read_into(&file, start, &mut bytes)?;
                place.steps.write_all_at(&bytes, offset)?;
                offset += end - start;
                version.saved.push(SavedPiece { start, end, hash: hash(&bytes) });
            }
        }
        Ok(())
    }

    fn link(&self, place: &SavePlace<'_>) -> io::Result<()> {
        let dir = place.tree.dir(&self.path.parent()).map_err(io::Error::other)?;
        Ok(linkat(dir, self.path.name(), CWD, place.period.link_path(place.tree, place.offset), AtFlags::empty())?)
    }
}
