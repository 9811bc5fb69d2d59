//! Turns typed paths into what to send and where it lands, by rsync's rules: `dir` is copied as a
//! directory, and `dir/` means what is in it.

use std::ffi::OsStr;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::store::Tree;
use crate::wire::copy::Failure;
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
pub(super) struct Item {
    pub tree: Tree,
    pub top: RelPath,
    pub kind: Kind,
    /// Only what is in it is meant.
    pub contents: bool,
    pub in_data_dir: bool,
}

/// The sources that exist, and why the others cannot be copied.
pub(super) struct Selection {
    pub items: Vec<Item>,
    pub failures: Vec<Failure>,
}

impl Selection {
    pub fn is_single_file(&self) -> bool {
        self.failures.is_empty() && matches!(&self.items[..], [only] if only.kind != Kind::Dir)
    }
}

/// Whether the last thing typed is not a name.
fn means_contents(typed: &[u8]) -> bool {
    matches!(typed.rsplit(|&byte| byte == b'/').next(), Some(b"" | b"." | b".."))
}

fn confined(typed: &[u8]) -> Result<RelPath> {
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

/// The directory that holds the last name, and that name.
fn split(path: &Path) -> std::io::Result<(Tree, RelPath)> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok((Tree::open(parent)?, RelPath::new(path.file_name().unwrap_or_default().as_bytes())?))
}

/// Makes the missing directories of a path, durably.
fn make_dirs(path: &Path) -> std::io::Result<()> {
    let missing: Vec<_> =
        path.ancestors().take_while(|level| !level.as_os_str().is_empty() && !level.exists()).collect();
    std::fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|level| std::fs::File::open(level.join(".."))?.sync_all())
}

impl Space {
    pub(super) fn select(&self, sources: &[Vec<u8>]) -> Result<Selection> {
        let mut failures = Vec::new();
        let mut items: Vec<Item> = Vec::with_capacity(sources.len());
        let mut names = std::collections::HashSet::new();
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

    fn select_one(&self, typed: &[u8], previous: Option<&Item>) -> Result<Item> {
        let contents = means_contents(typed);
        let (tree, top) = match self {
            Self::Confined(tree) => (tree.clone(), confined(typed)?),
            Self::Anywhere if contents => (Tree::open(as_path(typed))?, RelPath::ROOT),
            Self::Anywhere => split(as_path(typed))?,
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
            Some(Kind::Symlink) if contents => bail!("it is a link, and links under DATA_DIR are not followed"),
            Some(kind) if contents && kind != Kind::Dir => bail!("it is not a directory"),
            Some(kind) => Ok(Item { tree, top, kind, contents, in_data_dir: matches!(self, Self::Confined(_)) }),
        }
    }

    /// Returns the tree to write in, the path in it, and whether that is a directory.
    pub(super) fn land(&self, typed: &[u8], single_file: bool) -> Result<(Tree, RelPath, bool)> {
        let wants_dir = !single_file || means_contents(typed);
        let found = || -> Result<_> {
            match self {
                Self::Confined(tree) => {
                    let path = confined(typed)?;
                    let kind = tree.stat(&path)?.map(|stat| stat.kind);
                    if wants_dir && kind.is_some_and(|kind| kind != Kind::Dir) {
                        bail!("it is not a directory");
                    }
                    Ok((tree.clone(), path, wants_dir || kind == Some(Kind::Dir)))
                }
                Self::Anywhere if wants_dir || as_path(typed).is_dir() => {
                    make_dirs(as_path(typed))?;
                    Ok((Tree::open(as_path(typed))?, RelPath::ROOT, true))
                }
                Self::Anywhere => {
                    as_path(typed).parent().map_or(Ok(()), make_dirs)?;
                    Ok(split(as_path(typed)).map(|(tree, name)| (tree, name, false))?)
                }
            }
        };
        found().with_context(|| format!("cannot copy to {}", printable(typed)))
    }
}
