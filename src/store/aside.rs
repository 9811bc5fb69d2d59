//! Deletes a file without losing a write that races with the delete. Takes file leases, renames and unlinks.

use std::fmt::Display;
use std::fs::File;
use std::io::ErrorKind;

use rustix::fs::{AtFlags, unlinkat};

use super::carry::{Place, rename};
use super::{Dir, FileSystem, Tree, companions, stat_of};
use crate::io::sys::{holds_read_lease, take_read_lease};
use crate::wire::{MOST_NAME_BYTES, OWN_NAME_PREFIX, RelPath, Stat, printable};

/// Why a file stays.
pub enum Spared {
    InUse,
    Companion,
    Failed(String),
}

fn cannot_delete(cause: impl Display) -> Spared {
    Spared::Failed(format!("cannot delete it: {cause}"))
}

/// A file that is unchanged, and that nobody has open for writing.
pub struct UnusedFile {
    file: File,
    is_leased: bool,
}

/// Opens a file that should look like `stat`, under a file lease if one can be had.
///
/// With `trust_age`, a file passes although the kernel cannot tell whether it is open for writing.
pub fn check_unused(tree: &Tree, path: &RelPath, stat: &Stat, trust_age: bool) -> Result<UnusedFile, Spared> {
    let file = match tree.open_file(path) {
        Ok((file, _)) => file,
        Err(error) if error.is_absence() || error.is_leased() => return Err(Spared::InUse),
        Err(error) => return Err(Spared::Failed(error.to_string())),
    };
    let obstacle = match take_read_lease(&file) {
        Ok(()) => None,
        // NFSv4 and SMB give the same answer as for an open file, unless their server has granted a delegation.
        Err(error) if error.kind() == ErrorKind::WouldBlock && FileSystem::of(&file) != FileSystem::Remote => {
            return Err(Spared::InUse);
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Some("run ptsd as its owner or with CAP_LEASE, or")
        }
        Err(_) => Some("its file system does not say, so"),
    };
    if let Some(obstacle) = obstacle
        && !trust_age
    {
        let cause =
            format!("cannot tell whether it is open for writing; {obstacle} add --trust-age if no file this old is");
        return Err(Spared::Failed(cause));
    }
    let is_unchanged = stat_of(&file).is_ok_and(|now| now == *stat);
    if is_unchanged { Ok(UnusedFile { file, is_leased: obstacle.is_none() }) } else { Err(Spared::InUse) }
}

fn aside_prefix() -> Vec<u8> {
    format!("{OWN_NAME_PREFIX}prune-").into_bytes()
}

/// A file that was moved to a reserved name, where no new writer finds it, and from where it can be put back.
pub struct SetAside<'a> {
    path: &'a RelPath,
    stat: &'a Stat,
    dir: Dir,
    name: Vec<u8>,
    unused: UnusedFile,
}

impl<'a> SetAside<'a> {
    /// Moves the file aside if it is unused. After an error the file has never left its name.
    pub fn new(tree: &Tree, path: &'a RelPath, stat: &'a Stat, trust_age: bool) -> Result<Self, Spared> {
        if companions::is_companion(tree, path) {
            return Err(Spared::Companion);
        }
        let unused = check_unused(tree, path, stat, trust_age)?;
        let dir = tree.dir(&path.parent()).map_err(cannot_delete)?;
        let mut name = [&aside_prefix(), path.name()].concat();
        name.truncate(MOST_NAME_BYTES);
        let own = Place { dir: &dir, name: path.name() };
        if !rename(own, Place { dir: &dir, name: &name }, false).map_err(cannot_delete)? {
            return Err(cannot_delete("an earlier prune of that name is unfinished"));
        }
        Ok(Self { path, stat, dir, name, unused })
    }

    /// Deletes the file. If a writer got in, or a new file had taken the name, the file is put back instead.
    pub fn delete_or_restore(self) -> Result<(), Spared> {
        let Self { path, stat, dir, name, unused } = self;
        let is_same = dir.stat_name(&name).is_ok_and(|moved| moved.has_contents_of(stat));
        let spared = if is_same && (!unused.is_leased || holds_read_lease(&unused.file)) {
            // A file without a lease is closed here, because NFS would keep an open one under a name of its own.
            let _lease = unused.is_leased.then_some(unused.file);
            match unlinkat(&dir, &name[..], AtFlags::empty()) {
                Ok(()) => return Ok(()),
                Err(error) => cannot_delete(error),
            }
        } else {
            Spared::InUse
        };
        match rename(Place { dir: &dir, name: &name }, Place { dir: &dir, name: path.name() }, false) {
            Ok(true) => Err(spared),
            _ => Err(Spared::Failed(format!("it could not be put back, and is now {}", printable(&name)))),
        }
    }
}

/// Puts back a file that a crash left aside, and returns its path. `path_of` gives the index's path for an identity.
pub fn restore_if_set_aside(tree: &Tree, aside: &RelPath, path_of: &dyn Fn(u64) -> Option<RelPath>) -> Option<RelPath> {
    if !aside.is_reserved() {
        return None;
    }
    let start = aside.name().strip_prefix(&aside_prefix()[..])?;
    let dir = &tree.dir(&aside.parent()).ok()?;
    // A long name was cut short, and the index has the whole of it.
    let known = dir.identity(aside).and_then(path_of);
    let name = known.as_ref().map(RelPath::name).filter(|name| name.starts_with(start)).unwrap_or(start);
    let is_restored = rename(Place { dir, name: aside.name() }, Place { dir, name }, false).ok()?;
    if is_restored { aside.parent().join(name).ok() } else { None }
}
