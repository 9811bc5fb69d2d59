//! Moves an entry by renaming it. Where the kernel cannot, as between two mounts, the entry is copied and then removed.
//! Touches the disk.

use std::fs::File;
use std::io;

use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::attributes::{self, Inheritance};
use super::dir::{Dir, stat_of};
use super::{content, stored};
use crate::io::sys::sync_dir;
use crate::wire::{Attributes, Kind, OWN_NAME_PREFIX};

/// A name in an open directory.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub dir: &'a Dir,
    pub name: &'a [u8],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Carried {
    Renamed,
    /// The entry at the new place is another inode.
    Copied,
    /// Something is at the new place, and was not to be replaced.
    Blocked,
}

/// Makes one rename. Returns false if something is at `to` and `replace` is off.
pub fn rename(from: Place<'_>, to: Place<'_>, replace: bool) -> io::Result<bool> {
    if !replace {
        match fs::renameat_with(from.dir, from.name, to.dir, to.name, RenameFlags::NOREPLACE) {
            Ok(()) => return Ok(true),
            Err(Errno::EXIST) => return Ok(false),
            // NFS and many FUSE file systems lack the flag.
            Err(Errno::INVAL) if to.dir.stat_name(to.name).is_ok() => return Ok(false),
            Err(Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }
    rename_over(from, to)?;
    Ok(true)
}

/// Makes one rename, which replaces whatever is at `to`.
pub(super) fn rename_over(from: Place<'_>, to: Place<'_>) -> io::Result<()> {
    Ok(fs::renameat(from.dir, from.name, to.dir, to.name)?)
}

/// A name that is never replicated, for an entry on its way to `to`. What a crash left there is removed.
pub(super) fn passing_name(to: Place<'_>) -> Vec<u8> {
    let name = format!("{OWN_NAME_PREFIX}move-{:x}", stored::token(&to.name)).into_bytes();
    let _ = fs::unlinkat(to.dir, &name[..], AtFlags::empty());
    name
}

pub(super) fn move_entry(from: Place<'_>, to: Place<'_>, replace: bool) -> io::Result<Carried> {
    match rename(from, to, replace) {
        Ok(true) => return Ok(Carried::Renamed),
        Ok(false) => return Ok(Carried::Blocked),
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        // A directory that is a mount point stays, and its entries can still go.
        Err(error)
            if error.kind() == io::ErrorKind::ResourceBusy && from.dir.stat_name(from.name)?.kind == Kind::Dir => {}
        Err(error) => return Err(error),
    }
    match from.dir.stat_name(from.name)?.kind {
        Kind::Dir => carry_dir(from, to),
        kind => carry_file(from, to, kind, replace),
    }
}

fn copy_file(from: Place<'_>, to: Place<'_>) -> io::Result<()> {
    let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let old = File::from(fs::openat(from.dir, from.name, flags | OFlags::NONBLOCK, Mode::empty())?);
    let stat = stat_of(&old)?;
    let creation = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
    let new = File::from(fs::openat(to.dir, to.name, flags | creation, Mode::RUSR | Mode::WUSR)?);
    content::copy(&old, &new, 0..stat.size)?;
    new.set_len(stat.size)?;
    let original = Attributes { xattrs: attributes::read_xattrs(&old)?, ..stat.meta.into() };
    attributes::apply(&new, &original, &Inheritance::default())?;
    new.sync_all()
}

fn copy_link(from: Place<'_>, to: Place<'_>) -> io::Result<()> {
    fs::symlinkat(fs::readlinkat(from.dir, from.name, Vec::new())?, to.dir, to.name)?;
    let old = from.dir.stat_name(from.name)?;
    attributes::apply_to_link(to.dir, to.name, &to.dir.stat_name(to.name)?.meta, &old.meta)
}

/// Copies a file or a link into place. The old entry goes only once the new one is durable.
fn carry_file(from: Place<'_>, to: Place<'_>, kind: Kind, replace: bool) -> io::Result<Carried> {
    let name = passing_name(to);
    let copy = Place { dir: to.dir, name: &name };
    let copied = match kind {
        Kind::File => copy_file(from, copy),
        Kind::Symlink => copy_link(from, copy),
        Kind::Dir | Kind::Special => Err(Errno::XDEV.into()),
    };
    let placed = copied.and_then(|()| rename(copy, to, replace));
    if !matches!(placed, Ok(true)) {
        let _ = fs::unlinkat(copy.dir, copy.name, AtFlags::empty());
        return placed.map(|_| Carried::Blocked);
    }
    sync_dir(to.dir)?;
    fs::unlinkat(from.dir, from.name, AtFlags::empty())?;
    Ok(Carried::Copied)
}

/// Makes a new directory and moves each entry into it. The old directory stays if it is a mount point or is not empty.
fn carry_dir(from: Place<'_>, to: Place<'_>) -> io::Result<Carried> {
    let old = from.dir.enter(from.name, OFlags::RDONLY)?;
    let original = Attributes { xattrs: attributes::read_xattrs(&old)?, ..stat_of(&old)?.meta.into() };
    match fs::mkdirat(to.dir, to.name, Mode::RWXU) {
        Err(Errno::EXIST) => return Ok(Carried::Blocked),
        made => made?,
    }
    sync_dir(to.dir)?;
    let new = to.dir.enter(to.name, OFlags::RDONLY)?;
    let _ = fs::fchmod(&old, Mode::from_raw_mode(original.meta.mode | 0o700));
    for entry in fs::Dir::read_from(&old)?.collect::<Result<Vec<_>, _>>()? {
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." && !name.starts_with(OWN_NAME_PREFIX.as_bytes()) {
            let replace = false;
            move_entry(Place { dir: &old, name }, Place { dir: &new, name }, replace)?;
        }
    }
    attributes::apply(&new, &original, &Inheritance::default())?;
    sync_dir(&new)?;
    sync_dir(&old)?;
    match fs::unlinkat(from.dir, from.name, AtFlags::REMOVEDIR) {
        Ok(()) => Ok(Carried::Copied),
        // The old directory stays, as a mount point does, so it gets its mode back.
        Err(Errno::BUSY | Errno::NOTEMPTY) => {
            let _ = fs::fchmod(&old, Mode::from_raw_mode(original.meta.mode));
            Ok(Carried::Copied)
        }
        Err(error) => Err(error.into()),
    }
}
