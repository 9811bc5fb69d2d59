//! Compares two trees without any of the code under test.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

fn entries_under(top: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(top).into_iter().flatten().flatten() {
        if entry.file_type().unwrap().is_dir() {
            found.extend(entries_under(&entry.path()));
        }
        found.push(entry.path());
    }
    found
}

pub fn files_under(top: &Path) -> Vec<PathBuf> {
    entries_under(top).into_iter().filter(|path| path.symlink_metadata().is_ok_and(|found| found.is_file())).collect()
}

pub fn hash_of(path: &Path) -> u64 {
    let (mut file, mut hasher, mut buffer) = (File::open(path).unwrap(), DefaultHasher::new(), vec![0; 1 << 18]);
    while let length @ 1.. = file.read(&mut buffer).unwrap() {
        hasher.write(&buffer[..length]);
    }
    hasher.finish()
}

fn describe(top: &Path) -> BTreeMap<PathBuf, String> {
    let one = |path: PathBuf| {
        let name = path.strip_prefix(top).unwrap().to_owned();
        if name.as_os_str().as_encoded_bytes().starts_with(b".nzpts") {
            return None;
        }
        let found = path.symlink_metadata().unwrap();
        let content = match found.file_type() {
            kind if kind.is_file() => format!("{} bytes {:x}", found.len(), hash_of(&path)),
            kind if kind.is_symlink() => format!("link to {:?}", fs::read_link(&path).unwrap()),
            kind if kind.is_dir() => "directory".into(),
            _ => return None,
        };
        let (mode, owner) = (found.mode() & 0o1777, (found.uid(), found.gid()));
        Some((name, format!("{content} {mode:o} {owner:?} {}.{:09}", found.mtime(), found.mtime_nsec())))
    };
    entries_under(top).into_iter().filter_map(one).collect()
}

/// Names, bytes, link targets, permissions, owners and mtimes.
#[track_caller]
pub fn assert_same(one: &Path, other: &Path) {
    let (one, other) = (describe(one), describe(other));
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
