//! Reads a past file's bytes from the history and from the live file. Reads the disk.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rangemap::{RangeMap, RangeSet};

use super::chain::{Held, Store, overlap, shifted};
use super::past::{Past, PastBytes, PastEntry};
use super::step::hash;
use crate::store::{Tree, content, stat_of};
use crate::wire::RelPath;

const GIVEN_UP: &str = "the history has given it up meanwhile";

/// [`PastBytes`], with both maps by the offsets of the past file.
struct Layout {
    held: RangeMap<u64, Held>,
    live_shifts: RangeMap<u64, i64>,
    live: Option<File>,
    patch_count: u64,
}

impl From<PastBytes> for Layout {
    fn from(PastBytes { whereabouts, live, patch_count }: PastBytes) -> Self {
        let live_shifts =
            whereabouts.later.into_iter().map(|(later, shift)| (shifted(&later, -shift), shift)).collect();
        Self { held: whereabouts.held, live_shifts, live, patch_count }
    }
}

impl Store {
    /// Opens the file, and checks what can be checked without reading it.
    fn open(&self, tree: &Tree) -> Result<File> {
        match *self {
            Self::Saved { period, .. } => File::open(period.steps_path(tree)).context(GIVEN_UP),
            Self::Linked { period, name, size, mtime } => {
                let file = File::open(period.link_path(tree, name)).context(GIVEN_UP)?;
                let found = stat_of(&file)?;
                ensure!(found.size == size && found.meta.mtime == mtime, "its kept version was changed");
                Ok(file)
            }
        }
    }

    /// `offset` is in the version that was kept.
    fn read(&self, tree: &Tree, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let file = self.open(tree)?;
        let Self::Saved { offset: saved_at, piece, .. } = *self else {
            return Ok(content::read_into(&file, offset, bytes)?);
        };
        let mut whole = vec![0; (piece.end - piece.start) as usize];
        file.read_exact_at(&mut whole, saved_at)?;
        ensure!(hash(&whole) == piece.hash, "its kept bytes are damaged");
        bytes.copy_from_slice(&whole[(offset - piece.start) as usize..][..bytes.len()]);
        Ok(())
    }
}

impl Layout {
    fn read(&self, tree: &Tree, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let wanted = offset..offset + bytes.len() as u64;
        if wanted.is_empty() {
            return Ok(());
        }
        let place = |range: &Range<u64>| (range.start - offset) as usize..(range.end - offset) as usize;
        self.live_shifts.gaps(&wanted).for_each(|gap| bytes[place(&gap)].fill(0));
        for (range, Held { store, shift }) in self.held.overlapping(&wanted) {
            let range = overlap(range, &wanted);
            store.read(tree, shifted(&range, *shift).start, &mut bytes[place(&range)])?;
        }
        for (range, shift) in self.live_shifts.overlapping(&wanted) {
            let range = overlap(range, &wanted);
            let live = self.live.as_ref().context("its live file is gone")?;
            content::read_into(live, shifted(&range, *shift).start, &mut bytes[place(&range)])?;
        }
        Ok(())
    }

    /// The ranges that are no holes.
    fn data(&self, tree: &Tree) -> Result<RangeSet<u64>> {
        let mut data = RangeSet::new();
        let mut add = |file: &File, range: &Range<u64>, shift: i64| {
            content::data_ranges(file, shifted(range, shift))
                .try_for_each(|found| found.map(|found| data.insert(shifted(&found, -shift))))
        };
        for (range, shift) in self.live_shifts.iter() {
            add(self.live.as_ref().context("its live file is gone")?, range, *shift)?;
        }
        let mut saved = Vec::new();
        for (range, Held { store, shift }) in self.held.iter() {
            match store {
                Store::Linked { .. } => add(&store.open(tree)?, range, *shift)?,
                Store::Saved { .. } => saved.push(range.clone()),
            }
        }
        data.extend(saved);
        Ok(data)
    }
}

pub struct PastFile {
    past: Arc<Past>,
    path: RelPath,
    layout: Mutex<Arc<Layout>>,
    /// The ranges that are no holes.
    pub data: RangeSet<u64>,
}

impl PastFile {
    pub fn open(past: Arc<Past>, path: RelPath, entry: PastEntry) -> Result<Self> {
        let layout = Layout::from(entry.bytes);
        let mut file = Self { data: layout.data(&past.tree)?, layout: Arc::new(layout).into(), past, path };
        if !file.is_current(&file.layout.lock())? {
            file.data = file.with_fresh_layout(|layout| layout.data(&file.past.tree))?;
        }
        Ok(file)
    }

    /// A patch has its step written first. So what was read is sound if no such step has come since the layout was made.
    fn is_current(&self, layout: &Layout) -> Result<bool> {
        Ok(self.past.patch_count(&self.path)? == layout.patch_count)
    }

    fn with_fresh_layout<T>(&self, work: impl FnOnce(&Layout) -> Result<T>) -> Result<T> {
        self.past.at_rest(|| {
            let layout = Arc::new(Layout::from(self.past.entry_now(&self.path)?.context(GIVEN_UP)?.bytes));
            *self.layout.lock() = layout.clone();
            work(&layout)
        })
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let layout = self.layout.lock().clone();
        let outcome = layout.read(&self.past.tree, offset, bytes);
        if self.is_current(&layout)? {
            return outcome;
        }
        self.with_fresh_layout(|layout| layout.read(&self.past.tree, offset, bytes))
    }
}
