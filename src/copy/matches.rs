//! Remembers which files a copy has found or made equal to their sources, so that the next one need not read them.
//! Owns one file in a cache directory for each destination.
//!
//! A *match* is a hash of a path and of both files' inode, size, mode, owner, mtime and ctime. Any change to either
//! file moves its ctime, and the match then fits nothing. So a lost or damaged cache costs a comparison and no more.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;

use super::alteration::Alterer;
use crate::engine::LEAST_WINDOW;
use crate::store::{FileSystem, Tree, stored, writers};
use crate::wire::{CHUNK_BYTES, RelPath, Stat, Timestamp, encode, hash};

/// The 1 is the format version: matches of eight bytes each, in ascending order.
const PREFIX: &str = "matches1-";
/// A destination that no copy has gone to for this long is forgotten.
const LIFE: Duration = Duration::from_secs(90 * 24 * 3600);
/// Matches that a copy did not use may be another source's. They go once they are this many times those that it did.
const MOST_UNUSED_FACTOR: usize = 4;
const LEAST_DROPPED_MATCHES: usize = 100_000;
/// Reading this much again would take longer than waiting for the clock to tick.
const WORTH_A_TICK_BYTES: u64 = 16 << 20;

type Match = [u8; 8];

/// Where the user's own copies keep their matches. `None` if that is not the user's, as under sudo.
pub fn users_cache() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let nearest = cache.ancestors().take(2).find_map(|level| level.metadata().ok())?;
    (nearest.uid() == rustix::process::geteuid().as_raw()).then(|| cache.join("pts"))
}

/// A file that is equal to its source.
pub(super) struct Matched {
    value: Match,
    ctime: Timestamp,
    size: u64,
}

fn match_of(path: &RelPath, source_version: u64, found: &Stat) -> Match {
    stored::token(&(path.as_bytes(), source_version, stored::version_of(found))).to_le_bytes()
}

impl Matched {
    pub fn new(path: &RelPath, source_version: u64, found: &Stat) -> Self {
        Self { value: match_of(path, source_version, found), ctime: found.ctime, size: found.size }
    }

    /// A second change in the same tick of the file system's clock would leave the ctime as it is.
    fn racy_for(&self) -> Duration {
        writers::tick_of(self.ctime).saturating_sub(self.ctime.age())
    }
}

pub(super) struct Matches {
    file: PathBuf,
    earlier: OnceLock<Vec<Match>>,
    used: Mutex<Vec<Match>>,
    new: Mutex<Vec<Matched>>,
}

impl Matches {
    /// `dir` is where in `tree` the files land. Copies that alter attributes differently share no matches.
    pub fn open(cache: Option<&Path>, tree: &Tree, dir: &RelPath, alterer: &Alterer) -> Option<Self> {
        let (_, nearest) = tree.nearest_dir_above(&dir.join(b"file").ok()?).ok()?;
        let cache = cache.filter(|_| FileSystem::of(nearest).has_faithful_ctime())?;
        let mut destination = tree.location().canonicalize().ok()?;
        destination.extend(dir.as_path());
        let name = hex::encode(hash(&encode(&(destination.as_os_str().as_encoded_bytes(), alterer))));
        let file = cache.join(format!("{PREFIX}{name}"));
        Some(Self { file, earlier: OnceLock::new(), used: Mutex::default(), new: Mutex::default() })
    }

    pub fn has_any(&self) -> bool {
        self.file.exists()
    }

    fn earlier(&self) -> &[Match] {
        self.earlier.get_or_init(|| fs::read(&self.file).unwrap_or_default().as_chunks().0.to_vec())
    }

    /// `path` starts in the directory where the files land.
    pub fn contains(&self, path: &RelPath, source_version: u64, found: &Stat) -> bool {
        let value = match_of(path, source_version, found);
        self.earlier().binary_search(&value).inspect(|_| self.used.lock().push(value)).is_ok()
    }

    /// Call once the files are durable.
    pub fn add(&self, matched: Vec<Matched>) {
        self.new.lock().extend(matched);
    }

    /// Call at the end of the copy.
    pub fn save(&self) -> io::Result<()> {
        let mut new = std::mem::take(&mut *self.new.lock());
        let used = std::mem::take(&mut *self.used.lock());
        if new.len() <= LEAST_WINDOW && new.iter().map(|matched| matched.size).sum::<u64>() <= CHUNK_BYTES {
            // So little is compared sooner than the cache is written.
            return if used.is_empty() {
                Ok(())
            } else {
                fs::File::open(&self.file)?.set_modified(std::time::SystemTime::now())
            };
        }
        let large = new.iter().filter(|matched| matched.size >= WORTH_A_TICK_BYTES);
        std::thread::sleep(large.map(Matched::racy_for).max().unwrap_or_default().min(writers::CLOCK_TICK));
        new.retain(|matched| matched.racy_for().is_zero());
        let most_earlier = LEAST_DROPPED_MATCHES + MOST_UNUSED_FACTOR * (used.len() + new.len());
        let mut values = if self.earlier().len() > most_earlier { used } else { self.earlier().to_vec() };
        values.extend(new.iter().map(|matched| matched.value));
        values.sort();
        values.dedup();
        self.write(&values)
    }

    fn write(&self, values: &[Match]) -> io::Result<()> {
        let cache = self.file.parent().ok_or(io::ErrorKind::NotFound)?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(cache)?;
        let mut unfinished = tempfile::Builder::new().prefix(PREFIX).tempfile_in(cache)?;
        unfinished.write_all(values.as_flattened())?;
        unfinished.persist(&self.file)?;
        for entry in fs::read_dir(cache)?.flatten() {
            let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) && age.is_some_and(|age| age > LIFE)
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}
