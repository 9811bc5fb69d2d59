//! Finds a *twin* for an offered file: another file at the destination that has most of its bytes. Reads the disk.
//!
//! The candidates are the file's neighbours by name, and a file of its size and mtime anywhere. The sketches decide.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::time::Instant;

use parking_lot::Mutex;

use crate::delta::{SKETCHED_BYTES, resemble, sketch};
use crate::store::{Mount, Tree, Walk, WalkEntry, content};
use crate::wire::control::FileOffer;
use crate::wire::delta::Sketch;
use crate::wire::{Kind, RelPath, Timestamp};

/// How many names on each side of a file's own are tried.
const NEIGHBOURS: usize = 2;
/// A search may look at this many entries, and one more for so many offered bytes. So it costs far less than sending.
const FREE_ENTRIES: u64 = 1000;
const BYTES_PER_ENTRY: u64 = 64 << 10;
/// Listing a name costs this much less than looking at its file.
const NAMES_PER_ENTRY: u64 = 8;
/// A listing is used for this many times as long as it took to make.
const LISTING_LIFE_MULTIPLE: u32 = 20;

pub fn sketch_of(file: &File) -> io::Result<Sketch> {
    let mut start = vec![0; SKETCHED_BYTES];
    content::read_into(file, 0, &mut start)?;
    Ok(sketch(&start))
}

pub(super) fn begins_like(file: &File, offered: &Sketch) -> bool {
    sketch_of(file).is_ok_and(|ours| resemble(&ours, offered))
}

/// The files of one directory, in the order of their names.
struct Listing {
    dir: RelPath,
    files: Vec<RelPath>,
    outdated_at: Instant,
}

/// A walk over the whole destination, which goes on only as far as the offers pay for.
struct Census {
    walk: Walk,
    entries_left: u64,
    by_size_and_mtime: HashMap<(u64, Timestamp), RelPath>,
}

impl Census {
    fn new(tree: &Tree) -> Self {
        let mut walk = Walk::new(tree);
        walk.descend(RelPath::ROOT);
        Self { walk, entries_left: FREE_ENTRIES, by_size_and_mtime: HashMap::new() }
    }

    fn find(&mut self, tree: &Tree, offer: &FileOffer) -> Option<RelPath> {
        let wanted = (offer.size, offer.attributes.meta.mtime);
        self.entries_left += offer.size / BYTES_PER_ENTRY;
        let mut lookups = tree.lookups();
        let mount = |path: &RelPath| Mount::of(tree.dir(path).ok()?).ok();
        while !self.by_size_and_mtime.contains_key(&wanted) {
            self.entries_left = self.entries_left.checked_sub(1)?;
            let Ok(WalkEntry { path, kind }) = self.walk.next()? else { continue };
            if kind == Kind::Dir && mount(&path) == mount(&RelPath::ROOT) {
                self.walk.descend(path);
            } else if let (Kind::File, Ok(Some(stat))) = (kind, lookups.stat(&path))
                && stat.size >= crate::delta::LEAST_TWIN_BYTES
            {
                self.by_size_and_mtime.insert((stat.size, stat.meta.mtime), path);
            }
        }
        self.by_size_and_mtime.get(&wanted).cloned()
    }
}

/// What one session has seen of the destination.
#[derive(Default)]
pub struct Twins {
    listing: Mutex<Option<Listing>>,
    census: Mutex<Option<Census>>,
}

impl Twins {
    /// A file that looks as if it had only been moved.
    pub(super) fn moved(&self, tree: &Tree, offer: &FileOffer) -> Option<RelPath> {
        self.census.lock().get_or_insert_with(|| Census::new(tree)).find(tree, offer)
    }

    /// The files beside `path` whose names are closest, closest first.
    pub(super) fn neighbours(&self, tree: &Tree, path: &RelPath, offer: &FileOffer) -> Vec<RelPath> {
        let dir = path.parent();
        let mut listing = self.listing.lock();
        listing.take_if(|listing| listing.dir != dir || listing.outdated_at < Instant::now());
        let Listing { files, .. } = listing.get_or_insert_with(|| {
            let started = Instant::now();
            let mut walk = Walk::new(tree);
            walk.descend(dir.clone());
            let entries = walk.take((NAMES_PER_ENTRY * (FREE_ENTRIES + offer.size / BYTES_PER_ENTRY)) as usize);
            let mut files: Vec<_> =
                entries.flatten().filter(|entry| entry.kind == Kind::File).map(|entry| entry.path).collect();
            files.sort_unstable();
            Listing { dir, files, outdated_at: Instant::now() + started.elapsed() * LISTING_LIFE_MULTIPLE }
        });
        let (before, after) = files.split_at(files.partition_point(|other| other < path));
        let after = after.strip_prefix(std::slice::from_ref(path)).unwrap_or(after);
        let mut near: Vec<_> =
            before.iter().rev().take(NEIGHBOURS).chain(after.iter().take(NEIGHBOURS)).cloned().collect();
        let shared_start = |other: &RelPath| other.name().iter().zip(path.name()).take_while(|(a, b)| a == b).count();
        near.sort_by_key(|other| std::cmp::Reverse(shared_start(other)));
        near
    }
}
