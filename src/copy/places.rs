//! Turns a typed destination into where files land. Reads the disk, and may make the destination's directories.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::endpoint::below_home;
use super::messages::Landing;
use super::top::is_unused;
use crate::store::pipes::names_a_descriptor;
use crate::store::{Tree, make_dirs, parent_and_name, real_path};
use crate::wire::{Kind, RelPath, printable};

/// Where typed paths lead.
#[derive(Clone)]
pub enum Space {
    /// Under a daemon's `DATA_DIR`, and never out of it.
    Confined(Tree),
    /// Wherever this user may go.
    Anywhere,
}

/// Where the files of a copy go.
pub(super) struct Spot {
    /// `None` in a dry run, if it would have to be made.
    pub tree: Option<Tree>,
    /// Where that tree is, or would be.
    location: PathBuf,
    pub path: RelPath,
    pub is_dir: bool,
    takes_attributes: bool,
}

impl Spot {
    pub fn landing(&self, window: usize) -> Landing {
        Landing {
            path: self.path.clone(),
            is_dir: self.is_dir,
            takes_attributes: self.takes_attributes,
            window: window as u32,
            has_matches: false,
        }
    }

    /// The directory that the files go into.
    pub fn dir(&self) -> RelPath {
        if self.is_dir { self.path.clone() } else { self.path.parent() }
    }
}

/// Whether the last thing typed is not a name.
pub(super) fn means_contents(typed: &[u8]) -> bool {
    matches!(typed.rsplit(|&byte| byte == b'/').next(), Some(b"" | b"." | b".."))
}

pub(super) fn confined(typed: &[u8]) -> Result<RelPath> {
    let names: Vec<_> = typed.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")).collect();
    if names.contains(&&b".."[..]) {
        bail!("`..` is not allowed in a path under DATA_DIR");
    }
    let path = RelPath::new(names.join(&b'/'))
        .with_context(|| format!("{} is not a path under DATA_DIR", printable(typed)))?;
    if path.is_reserved() {
        bail!("{path} is one of pts's own names");
    }
    Ok(path)
}

pub(super) fn as_path(typed: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(if typed.is_empty() { b"." } else { typed }))
}

/// Whether `place` is something such as `/dev/null` or `/dev/stdout`, which a rename would replace.
fn is_no_file(place: &Path) -> bool {
    place.metadata().is_ok_and(|found| !found.is_file()) || names_a_descriptor(place)
}

/// Whether a copy into `dir` can work even if its mode forbids writing: we own it, or a directory in it may be open.
fn may_hold_open_dirs(dir: &Path) -> bool {
    let is_ours = dir.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw());
    is_ours || dir.read_dir().into_iter().flatten().flatten().any(|entry| entry.path().is_dir())
}

/// A directory that the user names beside the destination. It need not exist.
pub(super) struct SidePlace {
    pub tree: Tree,
    pub top: RelPath,
    /// Its path in the destination's tree, if it lies there.
    pub inside: Option<RelPath>,
}

/// A path as it is called in a tree whose root is `/`.
pub(super) fn from_root(absolute: &Path) -> std::io::Result<RelPath> {
    RelPath::new(absolute.strip_prefix("/").unwrap_or(absolute).as_os_str().as_bytes())
}

pub(super) fn root_tree() -> std::io::Result<Tree> {
    Tree::open_for_lookups(Path::new("/"))
}

impl Space {
    /// A relative path starts in the destination's directory, as rsync has it.
    pub(super) fn beside(&self, spot: &Spot, typed: &[u8]) -> Result<SidePlace> {
        let in_home = below_home(typed)?;
        let Self::Confined(tree) = self else {
            let real = real_path(&match in_home {
                Some(below) => std::env::home_dir().context("this user has no home directory")?.join(as_path(&below)),
                None => spot.location.join(as_path(typed)),
            })?;
            let inside = real.strip_prefix(real_path(&spot.location)?).ok().map(from_root).transpose()?;
            return Ok(SidePlace { tree: root_tree()?, top: from_root(&real)?, inside });
        };
        ensure!(in_home.is_none(), "a daemon has no ~; begin with / for its DATA_DIR");
        let mut top = if typed.starts_with(b"/") { RelPath::ROOT } else { spot.dir() };
        for name in typed.split(|&byte| byte == b'/') {
            top = match name {
                b"." => top,
                b".." if top.is_root() => bail!("{} is not under DATA_DIR", printable(typed)),
                b".." => top.parent(),
                _ => top.join(name)?,
            };
        }
        let top = confined(top.as_bytes())?;
        Ok(SidePlace { tree: tree.clone(), inside: Some(top.clone()), top })
    }

    /// Finds where the files go. Missing directories are made only with `create`.
    pub(super) fn land(&self, typed: &[u8], single_file: bool, create: bool) -> Result<Spot> {
        let wants_dir = !single_file || means_contents(typed);
        let place = as_path(typed);
        let open = |dir: &Path| {
            if create {
                make_dirs(dir)?;
            } else if !may_hold_open_dirs(dir) {
                let nearest = dir.ancestors().find(|level| level.exists()).unwrap_or(Path::new("."));
                rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK)?;
            }
            match Tree::open_for_writing(dir) {
                Err(error) if !create && error.kind() == std::io::ErrorKind::NotFound => Ok(None),
                opened => opened.map(Some),
            }
        };
        let found = || -> Result<_> {
            match self {
                Self::Confined(tree) => {
                    let path = confined(typed)?;
                    let kind = tree.stat(&path)?.map(|stat| stat.kind);
                    if wants_dir && kind.is_some_and(|kind| kind != Kind::Dir) {
                        bail!("it is not a directory");
                    }
                    if kind == Some(Kind::Special) {
                        bail!("it is a device, a FIFO or the like, and pts writes only files");
                    }
                    let is_dir = wants_dir || kind == Some(Kind::Dir);
                    let takes_attributes = is_unused(tree, &path);
                    Ok(Spot {
                        tree: Some(tree.clone()),
                        location: tree.location().into(),
                        path,
                        is_dir,
                        takes_attributes,
                    })
                }
                Self::Anywhere if wants_dir || place.is_dir() => {
                    let is_new = !place.exists();
                    let tree = open(place)?;
                    let takes_attributes = is_new || tree.as_ref().is_some_and(|tree| is_unused(tree, &RelPath::ROOT));
                    Ok(Spot { tree, location: place.into(), path: RelPath::ROOT, is_dir: true, takes_attributes })
                }
                Self::Anywhere if is_no_file(place) => {
                    bail!("it is a device, a FIFO or the like, and pts writes only files")
                }
                Self::Anywhere => {
                    let (parent, path) = parent_and_name(place)?;
                    Ok(Spot {
                        tree: open(parent)?,
                        location: parent.into(),
                        path,
                        is_dir: false,
                        takes_attributes: false,
                    })
                }
            }
        };
        found().with_context(|| format!("cannot copy to {}", printable(typed)))
    }
}
