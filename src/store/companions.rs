//! Recognises companion files: those that change how a database beside them is read. Reads the disk and the clock.
//!
//! A journal that outlives its transaction undoes it for whoever opens the database next. So a
//! companion must leave the destination when it leaves the source.

use std::fs::File;
use std::time::Duration;

use super::content;
use super::tree::Tree;
use crate::wire::control::AbsentCompanion;
use crate::wire::{RelPath, Stat};

/// Bytes by which a kind of file is recognised.
struct Signature {
    offset: usize,
    bytes: &'static [u8],
}

/// A database whose companions are named after it.
struct DatabaseFormat {
    signature: Signature,
    suffixes: &'static [&'static str],
    /// An encrypted database has no signature, but its journals do.
    companion_signatures: &'static [Signature],
}

/// SQLite rebuilds its shared memory, so that file holds no data and any reader makes its own.
const SHARED_MEMORY: &str = "-shm";

const FORMATS: [DatabaseFormat; 2] = [
    DatabaseFormat {
        signature: Signature { offset: 0, bytes: b"SQLite format 3\0" },
        suffixes: &["-journal", "-wal", SHARED_MEMORY],
        companion_signatures: &[
            Signature { offset: 0, bytes: b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7" },
            Signature { offset: 0, bytes: b"\x37\x7f\x06\x82" },
            Signature { offset: 0, bytes: b"\x37\x7f\x06\x83" },
        ],
    },
    DatabaseFormat {
        signature: Signature { offset: 8, bytes: b"DUCK" },
        suffixes: &[".wal"],
        companion_signatures: &[],
    },
];
/// Both formats are made of whole pages of at least this size.
const SMALLEST_PAGE_BYTES: u64 = 512;

/// A file that decides how PostgreSQL starts, if it lies beside a certain other.
struct PostgresCompanion {
    name: &'static str,
    beside: &'static str,
}

/// A label is part of a backup for good, unless its directory is a running server's.
const POSTGRES_COMPANIONS: [PostgresCompanion; 5] = [
    PostgresCompanion { name: "postmaster.pid", beside: "PG_VERSION" },
    PostgresCompanion { name: "recovery.signal", beside: "PG_VERSION" },
    PostgresCompanion { name: "standby.signal", beside: "PG_VERSION" },
    PostgresCompanion { name: "backup_label", beside: "postmaster.pid" },
    PostgresCompanion { name: "tablespace_map", beside: "postmaster.pid" },
];
/// A database removes its journal right after its last write to the file.
const MOST_TIME_AFTER_WRITE: Duration = Duration::from_secs(10);

/// The bytes that a signature can lie in, or zeros if the file has too few.
fn first_bytes_of(file: &File) -> [u8; 16] {
    let mut first_bytes = [0; 16];
    content::read_into(file, 0, &mut first_bytes).map_or([0; 16], |()| first_bytes)
}

impl Signature {
    fn is_in(&self, first_bytes: &[u8]) -> bool {
        first_bytes[self.offset..].starts_with(self.bytes)
    }
}

impl DatabaseFormat {
    fn database_of(&self, path: &RelPath) -> Option<RelPath> {
        let name = self.suffixes.iter().find_map(|suffix| path.name().strip_suffix(suffix.as_bytes()))?;
        if name.is_empty() {
            return None;
        }
        path.parent().join(name).ok()
    }
}

/// If `path` is named like one of PostgreSQL's companions, the name of the file that makes it one.
fn postgres_neighbour_of(path: &RelPath) -> Option<&'static str> {
    let companion = POSTGRES_COMPANIONS.iter().find(|companion| companion.name.as_bytes() == path.name())?;
    Some(companion.beside)
}

/// The file that `path` would accompany, going by its name alone.
pub fn database_of(path: &RelPath) -> Option<RelPath> {
    match postgres_neighbour_of(path) {
        Some(neighbour) => path.parent().join(neighbour.as_bytes()).ok(),
        None => FORMATS.iter().find_map(|format| format.database_of(path)),
    }
}

/// Whether `path` is, or would be, a companion, going by the contents too.
pub fn is_companion(tree: &Tree, path: &RelPath) -> bool {
    let Some((database, _)) = database_of(path).and_then(|database| tree.open_file(&database).ok()) else {
        return false;
    };
    // PostgreSQL's companions have no format, and go by their names alone.
    let Some(format) = FORMATS.iter().find(|format| format.database_of(path).is_some()) else { return true };
    let is_journal =
        |file: &File| format.companion_signatures.iter().any(|signature| signature.is_in(&first_bytes_of(file)));
    format.signature.is_in(&first_bytes_of(&database)) || tree.open_file(path).is_ok_and(|(file, _)| is_journal(&file))
}

/// Works like [`is_companion`], but a database that is still empty counts: its first transaction has a journal too.
pub fn may_be_journal(tree: &Tree, path: &RelPath) -> bool {
    let is_empty = |database| tree.stat(&database).is_ok_and(|found| found.is_some_and(|found| found.size == 0));
    is_companion(tree, path) || database_of(path).is_some_and(is_empty)
}

pub fn is_database(file: &File, stat: &Stat) -> bool {
    stat.size.is_multiple_of(SMALLEST_PAGE_BYTES)
        && FORMATS.iter().any(|format| format.signature.is_in(&first_bytes_of(file)))
}

/// The journals that will not arrive beside `file`, if that is a database at `path`.
/// `is_sent` is asked about each one that exists.
pub fn absent_journals(
    tree: &Tree,
    path: &RelPath,
    file: &File,
    stat: &Stat,
    is_sent: impl Fn(&RelPath) -> bool,
) -> Vec<AbsentCompanion> {
    if stat.size == 0 || !stat.size.is_multiple_of(SMALLEST_PAGE_BYTES) {
        return Vec::new();
    }
    let absent = |suffix: &&str| {
        let companion = with_suffix(path, suffix)?;
        let found = tree.stat(&companion).ok()?;
        let unsent = found.map(|found| (found.size, found.meta.mtime));
        (found.is_none() || !is_sent(&companion)).then(|| AbsentCompanion { suffix: suffix.to_string(), unsent })
    };
    let first_bytes = first_bytes_of(file);
    let suffixes =
        FORMATS.iter().filter(|format| format.signature.is_in(&first_bytes)).flat_map(|format| format.suffixes);
    suffixes.filter(|suffix| **suffix != SHARED_MEMORY).filter_map(absent).collect()
}

/// The companion of the database at `path` that has this suffix. `None` if no format has such a one.
pub fn with_suffix(path: &RelPath, suffix: &str) -> Option<RelPath> {
    let is_known = FORMATS.iter().any(|format| format.suffixes.contains(&suffix));
    if !is_known {
        return None;
    }
    RelPath::new([path.as_bytes(), suffix.as_bytes()].concat()).ok()
}

/// Whether `path` is named like SQLite's shared memory.
pub fn is_shared_memory(path: &RelPath) -> bool {
    path.name().ends_with(SHARED_MEMORY.as_bytes())
}

/// Whether `path` is a journal that would change what a reader sees of the database beside it.
pub fn is_journal(tree: &Tree, path: &RelPath) -> bool {
    postgres_neighbour_of(path).is_none() && !is_shared_memory(path) && is_companion(tree, path)
}

/// The files that make sense only together with the one at `path`: a database's journals, or a journal's database.
pub fn partners(tree: &Tree, path: &RelPath) -> Vec<RelPath> {
    if is_journal(tree, path) {
        return database_of(path).into_iter().collect();
    }
    let has_bytes = |journal: &RelPath| tree.stat(journal).is_ok_and(|found| found.is_some_and(|found| found.size > 0));
    let named = FORMATS.iter().flat_map(|format| format.suffixes).filter_map(|suffix| with_suffix(path, suffix));
    named.filter(|journal| has_bytes(journal) && is_journal(tree, journal)).collect()
}

/// Whether a companion that was just deleted had done its job. Otherwise a person may be deleting it
/// together with its database, whose replica stays and may still need it.
pub fn was_spent(path: &RelPath, companion: &Stat, database: &Stat) -> bool {
    if postgres_neighbour_of(path).is_some() {
        return path.name() == b"postmaster.pid";
    }
    let holds_nothing = companion.size == 0 || path.name().ends_with(b"-shm");
    holds_nothing || (database.meta.mtime >= companion.meta.mtime && database.ctime.age() < MOST_TIME_AFTER_WRITE)
}
