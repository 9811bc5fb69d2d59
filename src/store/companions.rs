//! Companion files: those that change how a database beside them is read.
//!
//! A journal that outlives its transaction undoes it for whoever opens the database next. So a
//! companion must leave the destination when it leaves the source.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::Tree;
use crate::wire::{RelPath, Stat};

/// Bytes at a fixed offset.
struct Signature(u64, &'static [u8]);

/// A database whose companions are named after it.
struct Format {
    signature: Signature,
    suffixes: &'static [&'static str],
    /// An encrypted database has no signature, but its journals do.
    companion_signatures: &'static [Signature],
}

const FORMATS: [Format; 2] = [
    Format {
        signature: Signature(0, b"SQLite format 3\0"),
        suffixes: &["-journal", "-wal", "-shm"],
        companion_signatures: &[
            Signature(0, b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7"),
            Signature(0, b"\x37\x7f\x06\x82"),
            Signature(0, b"\x37\x7f\x06\x83"),
        ],
    },
    Format { signature: Signature(8, b"DUCK"), suffixes: &[".wal"], companion_signatures: &[] },
];
/// Both formats are made of whole pages of at least this size.
const SMALLEST_PAGE_BYTES: u64 = 512;

/// This marks a PostgreSQL data directory, in which the others decide how the server starts.
const POSTGRES_MARKER: &str = "PG_VERSION";
const POSTGRES_COMPANIONS: [&str; 5] =
    ["backup_label", "tablespace_map", "recovery.signal", "standby.signal", "postmaster.pid"];

impl Signature {
    fn is_in(&self, file: &File) -> bool {
        let mut found = vec![0; self.1.len()];
        file.read_exact_at(&mut found, self.0).is_ok() && found == self.1
    }
}

impl Format {
    fn database_of(&self, path: &RelPath) -> Option<RelPath> {
        let name = self.suffixes.iter().find_map(|suffix| path.name().strip_suffix(suffix.as_bytes()))?;
        path.parent().join(name).ok().filter(|_| !name.is_empty())
    }
}

fn is_named_for_postgres(path: &RelPath) -> bool {
    POSTGRES_COMPANIONS.iter().any(|name| name.as_bytes() == path.name())
}

/// The file that `path` would accompany, going by its name alone.
pub fn database_of(path: &RelPath) -> Option<RelPath> {
    if is_named_for_postgres(path) {
        return path.parent().join(POSTGRES_MARKER.as_bytes()).ok();
    }
    FORMATS.iter().find_map(|format| format.database_of(path))
}

/// Whether `path` is, or would be, a companion, going by the contents too.
pub fn is_companion(tree: &Tree, path: &RelPath) -> bool {
    let Some((database, _)) = database_of(path).and_then(|database| tree.open_file(&database).ok()) else {
        return false;
    };
    let Some(format) = FORMATS.iter().find(|format| format.database_of(path).is_some()) else { return true };
    let is_journal = |file: &File| format.companion_signatures.iter().any(|signature| signature.is_in(file));
    format.signature.is_in(&database) || tree.open_file(path).is_ok_and(|(file, _)| is_journal(&file))
}

/// The suffixes of the companions that this file lacks, if it is a database at `path`.
pub fn absent_suffixes(tree: &Tree, path: &RelPath, file: &File, stat: &Stat) -> Vec<String> {
    if stat.size == 0 || !stat.size.is_multiple_of(SMALLEST_PAGE_BYTES) {
        return Vec::new();
    }
    let is_absent = |suffix: &String| {
        with_suffix(path, suffix).is_some_and(|companion| tree.stat(&companion).is_ok_and(|found| found.is_none()))
    };
    let formats = FORMATS.iter().filter(|format| format.signature.is_in(file));
    // SQLite rebuilds its shared memory, which any reader at the destination makes for itself.
    let suffixes = formats.flat_map(|format| format.suffixes).filter(|suffix| **suffix != "-shm");
    suffixes.map(|suffix| suffix.to_string()).filter(is_absent).collect()
}

/// The companion of the database at `path` that has this suffix. `None` if no format has such a one.
pub fn with_suffix(path: &RelPath, suffix: &str) -> Option<RelPath> {
    let is_known = FORMATS.iter().any(|format| format.suffixes.contains(&suffix));
    RelPath::new([path.as_bytes(), suffix.as_bytes()].concat()).ok().filter(|_| is_known)
}

/// Whether `path` is a journal that would change what a reader sees of the database beside it.
pub fn is_journal(tree: &Tree, path: &RelPath) -> bool {
    !is_named_for_postgres(path) && !path.name().ends_with(b"-shm") && is_companion(tree, path)
}

/// Whether a write-ahead log is newer than its database, and so may have commits that are nowhere else.
pub fn may_hold_commits(path: &RelPath, log: &Stat, database: &Stat) -> bool {
    path.name().ends_with(b"wal") && log.size > 0 && log.meta.mtime > database.meta.mtime
}
