//! The redo journal, behind which a file is patched in place. Touches the disk.
//!
//! The new bytes are first synced to a file in the staging directory. So after a power cut the patch can be made again,
//! and the file is the old version or the new one. The journal is gone for good before anything else changes the file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::dir::stat_of;
use super::error::{Doing, Result, if_present};
use super::staging::Staging;
use super::tree::Tree;
use super::{content, stored};
use crate::io::Buffer;
use crate::wire::{RelPath, Stat};

/// The 1 is the format version.
const PREFIX: &str = "redo1-";
/// A patch writes for no longer than this time, plus its bytes at the slowest rate.
const PATCH_SECONDS: u64 = 10;
const SLOWEST_BYTES_PER_SECOND: u64 = 1_000_000;

/// A journal is this header's length, the header, and the bytes of its ranges. The header is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Redo {
    path: Vec<u8>,
    inode: u64,
    /// The file's handle, because an inode's number is used again.
    identity: Option<u64>,
    size: u64,
    ranges: Vec<(u64, u64)>,
    /// What the ledger needs to take the file back.
    pub lineage: u64,
    pub as_of: u64,
    pub is_torn: bool,
}

/// One patch.
pub struct InPlace<'a> {
    pub path: &'a RelPath,
    /// The file at that path, open for writing.
    pub file: &'a File,
    /// Has the new bytes at their final offsets.
    pub staged: &'a File,
    pub ranges: &'a [Range<u64>],
    pub size: u64,
    pub lineage: u64,
    pub as_of: u64,
    pub is_torn: bool,
}

impl Redo {
    fn pieces(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges.iter().flat_map(|&(start, end)| content::on_chunk_grid(start..end))
    }

    fn write(&self, staged: &File, journal: &File) -> io::Result<()> {
        let header = stored::encode(self);
        let mut out = BufWriter::with_capacity(64 << 10, journal);
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        let mut buffer = Buffer::take();
        for piece in self.pieces() {
            out.write_all(content::read(staged, piece, &mut buffer)?)?;
        }
        out.flush()?;
        journal.sync_data()
    }

    /// Also returns where the bytes begin. `None` if the file is no whole journal.
    fn read(journal: &File) -> io::Result<Option<(Self, u64)>> {
        let journal_bytes = journal.metadata()?.len();
        let mut length = [0; 8];
        if journal_bytes < length.len() as u64 {
            return Ok(None);
        }
        journal.read_exact_at(&mut length, 0)?;
        let start = u64::from_le_bytes(length).saturating_add(length.len() as u64);
        if start > journal_bytes {
            return Ok(None);
        }
        let mut header = vec![0; start as usize - length.len()];
        journal.read_exact_at(&mut header, length.len() as u64)?;
        let is_whole = |redo: &Self| {
            let add =
                |sum: u64, &(from, to): &(u64, u64)| sum.checked_add(to.checked_sub(from).filter(|_| to <= redo.size)?);
            redo.size <= crate::wire::MAX_FILE_BYTES && redo.ranges.iter().try_fold(start, add) == Some(journal_bytes)
        };
        Ok(stored::decode(&header).ok().filter(is_whole).map(|redo| (redo, start)))
    }

    fn replay(&self, journal: &File, mut offset: u64, file: &File) -> io::Result<()> {
        let mut buffer = Buffer::take();
        for piece in self.pieces() {
            let end = offset + (piece.end - piece.start);
            file.write_all_at(content::read(journal, offset..end, &mut buffer)?, piece.start)?;
            offset = end;
        }
        if stat_of(file)?.size != self.size {
            file.set_len(self.size)?;
        }
        file.sync_data()
    }
}

/// Claims the space by which the file grows, so that a full disk stops a patch before it begins.
fn reserve(file: &File, ranges: &[Range<u64>]) -> io::Result<()> {
    let old_size = stat_of(file)?.size;
    for range in ranges.iter().filter(|range| range.end > old_size) {
        match fallocate(file, FallocateFlags::KEEP_SIZE, range.start, range.end - range.start) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => break,
            reserved => reserved?,
        }
    }
    Ok(())
}

/// Whether the file has changed since the latest try at the patch, which the journal's mtime dates.
fn was_changed_since(file: &Stat, journal: &Stat) -> bool {
    let seconds = PATCH_SECONDS + journal.size / SLOWEST_BYTES_PER_SECOND;
    file.ctime.seconds > journal.meta.mtime.seconds.saturating_add_unsigned(seconds)
}

/// Calls `hand_over` between the patch and the journal's end, for whatever vouches for the file from then on.
///
/// After an error, nothing else may change the file until [`recover`] has run.
pub fn patch_in_place(
    tree: &Tree,
    staging: &Staging,
    patch: &InPlace<'_>,
    hand_over: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let InPlace { path, file, size, lineage, as_of, is_torn, .. } = *patch;
    let redo = Redo {
        path: path.as_bytes().into(),
        inode: stat_of(file).doing("look at", path)?.inode,
        identity: tree.dir(&path.parent())?.identity(path),
        size,
        ranges: patch.ranges.iter().map(|range| (range.start, range.end)).collect(),
        lineage,
        as_of,
        is_torn,
    };
    reserve(file, patch.ranges).doing("reserve space for", path)?;
    // The patch may rest on an append that is not durable yet.
    file.sync_data().doing("sync", path)?;
    let journal = staging.temporary(path)?;
    redo.write(patch.staged, &journal.file).doing("write the redo journal of", path)?;
    let name = format!("{PREFIX}{}", hex::encode(crate::wire::hash(path.as_bytes())));
    staging.name_durably(&journal.entry, &name).doing("write the redo journal of", path)?;
    let start = stat_of(&journal.file).doing("look at", path)?.size
        - redo.pieces().map(|piece| piece.end - piece.start).sum::<u64>();
    redo.replay(&journal.file, start, file).doing("patch", path)?;
    hand_over()?;
    staging.remove_durably(&name).doing("remove the redo journal of", path)
}

/// Whether a patch was cut short. It changes nothing, and so may be asked of any tree.
pub fn is_unfinished(tree: &Tree) -> bool {
    Staging::has_named(tree, PREFIX)
}

/// Finishes the patches that were cut short, and has `claim` record each file before its journal goes.
pub fn recover(
    tree: &Tree,
    staging: &Staging,
    mut claim: impl FnMut(&RelPath, &Redo) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    for name in staging.names().filter(|name| name.starts_with(PREFIX)) {
        let journal = staging.open_entry(&name, OFlags::RDONLY)?;
        if let Some((redo, start)) = Redo::read(&journal)?
            && let Ok(path) = RelPath::new(&redo.path)
            && let Some(dir) = if_present(tree.dir(&path.parent()))?
            && dir.stat(&path)?.is_some_and(|found| found.inode == redo.inode)
            && dir.identity(&path) == redo.identity
        {
            let (file, stat) = dir.open(&path, OFlags::RDWR)?;
            if was_changed_since(&stat, &stat_of(&journal)?) {
                let aside = format!("unapplied-{name}");
                tracing::warn!("{path} was changed after a patch of it was cut short; the patch is kept as {aside}");
                staging.rename_durably(&name, &aside)?;
                continue;
            }
            journal.set_modified(SystemTime::now())?;
            journal.sync_all()?;
            redo.replay(&journal, start, &file).doing("finish patching", &path)?;
            tracing::info!("finished a patch of {path} that was cut short");
            claim(&path, &redo)?;
        }
        staging.remove_durably(&name)?;
    }
    Ok(())
}
