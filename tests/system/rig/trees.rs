//! Reads two trees from disk and compares them, without any of the code under test.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::PATIENCE;

/// Leaves out a replica's history.
fn entries_under(top: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(top).into_iter().flatten().flatten().filter(|entry| entry.file_name() != ".nzptshistory")
    {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.extend(entries_under(&entry.path()));
        }
        found.push(entry.path());
    }
    found
}

pub fn files_under(top: &Path) -> Vec<PathBuf> {
    entries_under(top).into_iter().filter(|path| path.symlink_metadata().is_ok_and(|found| found.is_file())).collect()
}

fn try_hash(path: &Path) -> io::Result<u64> {
    let mut file = File::open(path)?;
    let mut hasher = twox_hash::XxHash3_64::new();
    let mut buffer = vec![0; 1 << 18];
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.write(&buffer[..length]);
    }
    Ok(hasher.finish())
}

pub fn hash_of(path: &Path) -> u64 {
    try_hash(path).unwrap()
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Metadata,
    Bytes,
    /// Like `Bytes`, without the mtimes of directories.
    Files,
}

/// `None` for an entry that is not replicated.
fn describe_entry(path: &Path, depth: Depth) -> io::Result<Option<String>> {
    let found = path.symlink_metadata()?;
    let content = match found.file_type() {
        kind if kind.is_file() => {
            format!("{} bytes {:x}", found.len(), if depth != Depth::Metadata { try_hash(path)? } else { 0 })
        }
        kind if kind.is_symlink() => format!("link to {:?}", fs::read_link(path)?),
        kind if kind.is_dir() => "directory".into(),
        _ => return Ok(None),
    };
    let mode = found.mode() & 0o1777;
    let (seconds, nanos) =
        if found.is_dir() && depth == Depth::Files { (0, 0) } else { (found.mtime(), found.mtime_nsec()) };
    Ok(Some(format!("{content} {mode:o} {}:{} {seconds}.{nanos:09}", found.uid(), found.gid())))
}

fn describe(top: &Path, depth: Depth) -> io::Result<BTreeMap<PathBuf, String>> {
    let mut described = BTreeMap::new();
    for path in entries_under(top) {
        let name = path.strip_prefix(top).unwrap();
        if !name.as_os_str().as_encoded_bytes().starts_with(b".nzpts") {
            described.extend(describe_entry(&path, depth)?.map(|text| (name.to_owned(), text)));
        }
    }
    Ok(described)
}

/// Names, bytes, link targets, permissions, owners and mtimes.
#[track_caller]
pub fn assert_same(one: &Path, other: &Path) {
    assert_same_at(one, other, Depth::Bytes);
}

/// Like `assert_same`, without the mtimes of directories.
#[track_caller]
pub fn assert_same_files(one: &Path, other: &Path) {
    assert_same_at(one, other, Depth::Files);
}

#[track_caller]
fn assert_same_at(one: &Path, other: &Path, depth: Depth) {
    let [one, other] = [one, other].map(|top| describe(top, depth).unwrap());
    let differs = |name: &&PathBuf| one.get(*name) != other.get(*name);
    let differences: Vec<_> = one
        .keys()
        .chain(other.keys())
        .filter(differs)
        .take(10)
        .map(|name| (name, one.get(name), other.get(name)))
        .collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

/// Like `assert_same`, for trees that are still changing.
#[track_caller]
pub fn await_same(one: &Path, other: &Path) {
    let are_same = |depth| describe(one, depth).is_ok_and(|one| describe(other, depth).is_ok_and(|other| one == other));
    let deadline = Instant::now() + PATIENCE;
    while !(are_same(Depth::Metadata) && are_same(Depth::Bytes)) {
        if Instant::now() > deadline {
            assert_same(one, other);
        }
        std::thread::sleep(Duration::from_millis(30));
    }
}
