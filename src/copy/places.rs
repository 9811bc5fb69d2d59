//! Turns typed paths into what to send and where it lands, by rsync's rules: `dir` is copied as a
//! directory, and `dir/` means what is in it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::matches::Matches;
use super::messages::{Failure, Landing};
use super::top::is_unused;
use crate::engine::LEAST_WINDOW;
use crate::store::{FileSystem, Tree, make_dirs, names_a_descriptor, parent_and_name};
use crate::wire::{Kind, RelPath, printable};

/// Where typed paths lead.
#[derive(Clone)]
pub enum Space {
    /// Under a daemon's `DATA_DIR`, and never out of it.
    Confined(Tree),
    /// Wherever this user may go.
    Anywhere,
}

/// One source.
#[derive(Clone)]
pub(super) struct SourceItem {
    pub tree: Tree,
    pub top: RelPath,
    pub kind: Kind,
    /// Only what is in the directory is meant.
    pub contents: bool,
    pub in_data_dir: bool,
}

/// The sources that exist, and why the others cannot be copied.
pub(super) struct Selection {
    pub items: Vec<SourceItem>,
    pub failures: Vec<Failure>,
}

impl Selection {
    pub fn is_single_file(&self) -> bool {
        self.failures.is_empty() && matches!(&self.items[..], [only] if only.kind != Kind::Dir)
    }

    /// A landing to list by before the sink has given its own, which [`Landing::place`] can then correct.
    ///
    /// `None` if the real one may be refused for its name. The walk reports that, so it has to know.
    pub fn presumed_landing(&self, typed: &[u8], is_in_data_dir: bool) -> Option<Landing> {
        let dir = if is_in_data_dir { confined(typed).ok()? } else { RelPath::ROOT };
        let window = LEAST_WINDOW as u32;
        let Some(file) = self.items.first().filter(|_| self.is_single_file()) else {
            return Some(Landing::within(dir, window));
        };
        dir.join(file.top.name()).ok()?;
        let is_free = |name: &[u8]| RelPath::new(name).is_ok_and(|name| !name.is_reserved());
        let typed_name = as_path(typed).file_name().unwrap_or_default();
        (is_free(file.top.name()) && is_free(typed_name.as_bytes())).then(|| Landing::within(RelPath::ROOT, window))
    }
}

/// Where the files of a copy go.
pub(super) struct Spot {
    /// `None` in a dry run, if it would have to be made.
    pub tree: Option<Tree>,
    pub path: RelPath,
    pub is_dir: bool,
    takes_attributes: bool,
}

impl Spot {
    /// The paths under which these sources land. `None` if one stands for whatever is in a directory.
    pub fn asked_for(&self, sources: &[Vec<u8>]) -> Option<HashSet<RelPath>> {
        let name = |typed: &Vec<u8>| Some(parent_and_name(as_path(typed)).ok().filter(|_| !means_contents(typed))?.1);
        if self.is_dir { sources.iter().map(name).collect() } else { Some([self.path.clone()].into()) }
    }

    pub fn landing(&self, window: usize) -> Landing {
        Landing {
            path: self.path.clone(),
            is_dir: self.is_dir,
            takes_attributes: self.takes_attributes,
            window: window as u32,
            has_matches: false,
        }
    }

    /// What earlier copies to this place have left in `cache`.
    pub fn matches(&self, cache: Option<&Path>) -> Option<Matches> {
        let tree = self.tree.as_ref().filter(|tree| FileSystem::of(tree.root()).has_faithful_ctime())?;
        Matches::open(cache?, tree.location(), &if self.is_dir { self.path.clone() } else { self.path.parent() })
    }
}

/// Whether the last thing typed is not a name.
fn means_contents(typed: &[u8]) -> bool {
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

fn as_path(typed: &[u8]) -> &Path {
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

const NOT_A_FILE: &str =
    "it is a pipe, a device or the like, and pts copies only files; write its data to a file first";

impl Space {
    pub(super) fn select(&self, sources: &[Vec<u8>]) -> Result<Selection> {
        let mut failures = Vec::new();
        let mut items: Vec<SourceItem> = Vec::with_capacity(sources.len());
        let mut names = HashSet::new();
        for typed in sources {
            let item = match self.select_one(typed, items.last()) {
                Ok(item) => item,
                Err(error) => {
                    failures.push(Failure {
                        path: printable(typed),
                        cause: format!("cannot copy {}: {error:#}", printable(typed)),
                    });
                    continue;
                }
            };
            if !item.contents && item.kind != Kind::Dir && !names.insert(item.top.name().to_vec()) {
                bail!("two sources are named {}, and one would overwrite the other", printable(item.top.name()));
            }
            items.push(item);
        }
        match failures.first() {
            Some(first) if items.is_empty() => bail!("{}", first.cause),
            _ => Ok(Selection { items, failures }),
        }
    }

    fn select_one(&self, typed: &[u8], previous: Option<&SourceItem>) -> Result<SourceItem> {
        let contents = means_contents(typed);
        let (tree, top) = match self {
            Self::Confined(tree) => (tree.clone(), confined(typed)?),
            Self::Anywhere if contents => (Tree::open(as_path(typed))?, RelPath::ROOT),
            Self::Anywhere if names_a_descriptor(as_path(typed)) => bail!(NOT_A_FILE),
            Self::Anywhere => parent_and_name(as_path(typed))
                .and_then(|(parent, name)| Ok((Tree::open_for_lookups(parent)?, name)))?,
        };
        // A glob of many files in one directory holds that open once.
        let tree = previous
            .map(|item| &item.tree)
            .filter(|shared| shared.location() == tree.location())
            .cloned()
            .unwrap_or(tree);
        match tree.stat(&top)?.map(|stat| stat.kind) {
            None if typed.contains(&b'*') => {
                bail!("there is no such file, and wildcards are not expanded on the other host")
            }
            None => bail!("there is no such file or directory"),
            Some(Kind::Special) => bail!(NOT_A_FILE),
            Some(Kind::Symlink) if contents => bail!("it is a link, and links under DATA_DIR are not followed"),
            Some(kind) if contents && kind != Kind::Dir => bail!("it is not a directory"),
            Some(kind) => Ok(SourceItem { tree, top, kind, contents, in_data_dir: matches!(self, Self::Confined(_)) }),
        }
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
                    Ok(Spot { tree: Some(tree.clone()), takes_attributes: is_unused(tree, &path), path, is_dir })
                }
                Self::Anywhere if wants_dir || place.is_dir() => {
                    let is_new = !place.exists();
                    let tree = open(place)?;
                    let takes_attributes = is_new || tree.as_ref().is_some_and(|tree| is_unused(tree, &RelPath::ROOT));
                    Ok(Spot { tree, path: RelPath::ROOT, is_dir: true, takes_attributes })
                }
                Self::Anywhere if is_no_file(place) => {
                    bail!("it is a device, a FIFO or the like, and pts writes only files")
                }
                Self::Anywhere => {
                    let (parent, path) = parent_and_name(place)?;
                    Ok(Spot { tree: open(parent)?, path, is_dir: false, takes_attributes: false })
                }
            }
        };
        found().with_context(|| format!("cannot copy to {}", printable(typed)))
    }
}
