//! Turns typed sources into what to walk, by rsync's rules: `dir` is copied as a directory, and `dir/` means what is in it.
//! Reads the disk.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::messages::{Failure, Landing};
use super::options::{Naming, Options};
use super::places::{Space, as_path, confined, from_root, means_contents, root_tree};
use crate::config::wildcards::{Wildcards, has_wildcard};
use crate::engine::LEAST_WINDOW;
use crate::store::pipes::names_a_descriptor;
use crate::store::{Tree, Walk, parent_and_name, real_path};
use crate::wire::{Kind, RelPath, printable};

const NOT_A_FILE: &str = "it is a pipe, a device or the like; a pipe must be the only source, and on this host";

/// How much of a directory is copied.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    /// The directory is only on the way to a source.
    Implied,
    Itself,
    Entries,
    Everything,
}

/// One source.
#[derive(Clone)]
pub(super) struct SourceItem {
    pub tree: Tree,
    pub top: RelPath,
    pub kind: Kind,
    /// The path from the top of the copy. It is empty if only what is in the directory is meant.
    pub name: RelPath,
    pub depth: Depth,
    pub in_data_dir: bool,
    /// The destination of a local copy, if it lies in this source.
    pub avoided: Option<RelPath>,
}

impl SourceItem {
    /// Whether the walk of this source comes to `path` in its tree, unless a filter keeps it away.
    pub fn reaches(&self, path: &RelPath) -> bool {
        match self.depth {
            Depth::Everything => path.is_within(&self.top),
            Depth::Entries => path.parent() == self.top,
            Depth::Implied | Depth::Itself => *path == self.top,
        }
    }

    pub fn real_path(&self) -> std::io::Result<PathBuf> {
        Ok(real_path(self.tree.location())?.join(self.top.as_path()))
    }
}

/// The sources that exist, and why the others cannot be copied.
#[derive(Default)]
pub(super) struct Selection {
    pub items: Vec<SourceItem>,
    pub failures: Vec<Failure>,
    is_relative: bool,
}

impl Selection {
    pub fn is_single_file(&self) -> bool {
        !self.is_relative && self.failures.is_empty() && matches!(&self.items[..], [only] if only.kind != Kind::Dir)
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
        dir.join(file.name.as_bytes()).ok()?;
        let is_free = |name: &[u8]| RelPath::new(name).is_ok_and(|name| !name.is_reserved());
        let typed_name = as_path(typed).file_name().unwrap_or_default();
        (is_free(file.name.as_bytes()) && is_free(typed_name.as_bytes()))
            .then(|| Landing::within(RelPath::ROOT, window))
    }

    /// Keeps a local copy from copying what it writes, and from deleting what it reads.
    pub fn keep_apart_from(&mut self, destination: &[u8], deletes: bool) -> Result<()> {
        let destination = real_path(as_path(destination))?;
        let mut mirrored = HashSet::new();
        let mut sources = Vec::new();
        for item in self.items.iter_mut().filter(|item| deletes || item.kind == Kind::Dir) {
            let source = item.real_path()?;
            let lands = destination.join(item.name.as_path());
            // Only the place of this very source is avoided if the destination is the source itself.
            let written = if destination == source { &lands } else { &destination };
            if let Ok(below) = written.strip_prefix(&source).map(from_root) {
                item.avoided = Some(item.top.join(below?.as_bytes())?).filter(|avoided| *avoided != item.top);
            }
            if item.kind == Kind::Dir && matches!(item.depth, Depth::Entries | Depth::Everything) {
                mirrored.insert(lands);
            }
            sources.push(source);
        }
        let is_mirrored_over = |source: &&PathBuf| source.ancestors().skip(1).any(|above| mirrored.contains(above));
        match sources.iter().find(is_mirrored_over).filter(|_| deletes) {
            Some(source) => bail!(
                "{} lies in the destination, where --delete would remove it; move it out first",
                printable(source.as_os_str().as_bytes())
            ),
            None => Ok(()),
        }
    }
}

fn names_of(typed: &[u8]) -> impl Iterator<Item = &[u8]> {
    typed.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Splits a path of `-R` into the part that is dropped, and the part that it keeps at the destination.
pub(super) fn split_relative(typed: &[u8]) -> Result<(&[u8], RelPath)> {
    let cut = memchr::memmem::find(typed, b"/./").map_or(usize::from(typed.starts_with(b"/")), |at| at + 1);
    let (dropped, kept) = typed.split_at(cut);
    let names: Vec<_> = names_of(kept).collect();
    ensure!(!names.contains(&&b".."[..]), "`..` cannot be part of a path at the destination; put /./ after it");
    Ok((dropped, RelPath::new(names.join(&b'/'))?))
}

/// Selects one source after another.
struct Selector<'a> {
    space: &'a Space,
    options: &'a Options,
    selection: Selection,
    /// The names of the files, or with relative names those of the directories, that are selected.
    names: HashSet<RelPath>,
    /// The latest directory that a relative source was in, as typed and from the root.
    latest_dir: Option<(PathBuf, RelPath)>,
}

impl Selector<'_> {
    /// Sources in one tree hold that open once.
    fn shared_tree(&self, location: &Path, open: impl FnOnce() -> std::io::Result<Tree>) -> std::io::Result<Tree> {
        let previous = self.selection.items.last().map(|item| &item.tree);
        previous.filter(|tree| tree.location().as_os_str() == location.as_os_str()).cloned().map_or_else(open, Ok)
    }

    /// With relative names there may be sources in a million directories, so all are reached from the root.
    fn locate(&mut self, typed: &[u8], follows: bool) -> Result<(Tree, RelPath)> {
        let path = as_path(typed);
        let contents = means_contents(typed);
        let root = |selector: &Self| selector.shared_tree(Path::new("/"), root_tree);
        Ok(match self.space {
            Space::Confined(tree) => (tree.clone(), confined(typed)?),
            Space::Anywhere if contents && !self.selection.is_relative => (Tree::open(path)?, RelPath::ROOT),
            Space::Anywhere if !contents && !self.selection.is_relative && names_a_descriptor(path) => {
                bail!(NOT_A_FILE)
            }
            Space::Anywhere if contents || (follows && path.is_symlink()) => {
                (root(self)?, from_root(&path.canonicalize()?)?)
            }
            Space::Anywhere if self.selection.is_relative => {
                let (parent, name) = parent_and_name(path)?;
                let known = self.latest_dir.take().filter(|(typed, _)| typed == parent);
                let (_, dir) = match known {
                    Some(known) => self.latest_dir.insert(known),
                    None => self.latest_dir.insert((parent.into(), from_root(&parent.canonicalize()?)?)),
                };
                let top = dir.join(name.as_bytes())?;
                (root(self)?, top)
            }
            Space::Anywhere => {
                let (parent, name) = parent_and_name(path)?;
                (self.shared_tree(parent, || Tree::open_for_lookups(parent))?, name)
            }
        })
    }

    fn item(&mut self, typed: &[u8], name: RelPath, depth: Depth) -> Result<SourceItem> {
        let contents = means_contents(typed);
        let (tree, top) = self.locate(typed, self.options.follows_links)?;
        let kind = match tree.stat(&top)?.map(|stat| stat.kind) {
            None => bail!("there is no such file or directory"),
            // A list from `find` may name anything, and the walk then warns of it.
            Some(Kind::Special) if !self.selection.is_relative => bail!(NOT_A_FILE),
            Some(Kind::Symlink) if contents => bail!("it is a link, and links under DATA_DIR are not followed"),
            Some(kind) if contents && kind != Kind::Dir => bail!("it is not a directory"),
            Some(kind) => kind,
        };
        let in_data_dir = matches!(self.space, Space::Confined(_));
        Ok(SourceItem { tree, top, kind, name, depth, in_data_dir, avoided: None })
    }

    /// Selects a source, and with relative names the directories on its way. `base` goes before `typed`.
    fn add(&mut self, base: &[u8], typed: &[u8]) -> Result<()> {
        if !self.selection.is_relative {
            let name = if means_contents(typed) { RelPath::ROOT } else { parent_and_name(as_path(typed))?.1 };
            let item = self.item(typed, name, Depth::Everything)?;
            self.selection.items.push(item);
            return Ok(());
        }
        let (dropped, name) = split_relative(typed)?;
        let depth = match self.options.naming {
            Naming::Listed { recurses: false } if means_contents(typed) => Depth::Entries,
            Naming::Listed { recurses: false } => Depth::Itself,
            _ => Depth::Everything,
        };
        ensure!(
            base.is_empty() || !names_of(dropped).any(|name| name == b".."),
            "a listed path cannot lead out of the source with `..`"
        );
        let item = self.item(&[base, typed].concat(), name, depth)?;
        // As in rsync, the `./` that `find .` prints gives the top its attributes too.
        if typed.starts_with(b"./") && dropped.is_empty() && self.names.insert(RelPath::ROOT) {
            let top = self.item(&[base, b"./"].concat(), RelPath::ROOT, Depth::Implied)?;
            self.selection.items.push(top);
        }
        let above: Vec<_> = item.name.parent().ancestry().take_while(|dir| !self.names.contains(dir)).collect();
        for dir in above.into_iter().rev() {
            let implied = self.item(&[base, dropped, dir.as_bytes(), b"/"].concat(), dir.clone(), Depth::Implied)?;
            self.selection.items.push(implied);
            self.names.insert(dir);
        }
        self.selection.items.push(item);
        Ok(())
    }

    fn add_or_fail(&mut self, base: &[u8], typed: &[u8]) {
        if let Err(error) = self.add(base, typed) {
            self.fail(&[base, typed].concat(), &error);
        }
    }

    fn fail(&mut self, typed: &[u8], error: &anyhow::Error) {
        let path = printable(typed);
        self.selection.failures.push(Failure { cause: format!("cannot copy {path}: {error:#}"), path });
    }
}

impl Space {
    /// `list` is that of `--files-from`.
    pub(super) fn select(
        &self,
        sources: &[Vec<u8>],
        list: &[Vec<u8>],
        options: &Options,
        expands: bool,
    ) -> Result<Selection> {
        ensure!(
            !options.follows_links || matches!(self, Self::Anywhere),
            "a daemon follows no links, because they could lead out of DATA_DIR; copy over ssh for -L"
        );
        let selection = Selection { is_relative: options.naming != Naming::Plain, ..Selection::default() };
        let mut selector = Selector { space: self, options, selection, names: HashSet::new(), latest_dir: None };
        for typed in sources {
            if matches!(options.naming, Naming::Listed { .. }) {
                let base = [typed, &b"/"[..]].concat();
                let found = selector.item(&base, RelPath::ROOT, Depth::Itself);
                found.map_err(|error| error.context(format!("cannot copy from {}", printable(typed))))?;
                list.iter().for_each(|listed| selector.add_or_fail(&base, listed));
            } else if expands && has_wildcard(typed) && !self.has(typed) {
                match self.expand(typed) {
                    Ok(found) => found.iter().for_each(|typed| selector.add_or_fail(b"", typed)),
                    Err(error) => selector.fail(typed, &error),
                }
            } else {
                selector.add_or_fail(b"", typed);
            }
        }
        let Selector { selection, mut names, .. } = selector;
        let mut files = selection.items.iter().filter(|item| item.kind != Kind::Dir && !selection.is_relative);
        if let Some(second) = files.find(|item| !names.insert(item.name.clone())) {
            bail!("two sources are named {}, and one would overwrite the other", second.name);
        }
        match selection.failures.first() {
            Some(first) if selection.items.is_empty() => bail!("{}", first.cause),
            _ => Ok(selection),
        }
    }

    fn has(&self, typed: &[u8]) -> bool {
        match self {
            Self::Confined(tree) => confined(typed).is_ok_and(|path| matches!(tree.stat(&path), Ok(Some(_)))),
            Self::Anywhere => as_path(typed).symlink_metadata().is_ok(),
        }
    }

    /// Nothing if `dir` is no directory. One that cannot be read is an error, so that no file is left out in silence.
    fn names_in(&self, dir: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (tree, top) = match self {
            Self::Confined(tree) => (tree.clone(), confined(dir)?),
            Self::Anywhere if as_path(dir).is_dir() => (Tree::open_for_lookups(as_path(dir))?, RelPath::ROOT),
            Self::Anywhere => return Ok(Vec::new()),
        };
        let mut walk = Walk::new(&tree);
        walk.descend(top);
        let mut names = walk.map(|found| Ok(found?.path.name().to_vec())).collect::<Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    /// The paths that match, in order. As in a shell, only a dot matches the dot that begins a name.
    fn expand(&self, pattern: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut found = vec![Vec::new()];
        for piece in pattern.split_inclusive(|&byte| byte == b'/') {
            let (name, slash) = piece.split_at(piece.len() - usize::from(piece.ends_with(b"/")));
            if !has_wildcard(name) {
                found.iter_mut().for_each(|path| path.extend(piece));
                continue;
            }
            let wildcards = Wildcards::new([name])?;
            let fits =
                |entry: &&Vec<u8>| wildcards.matches(entry) && (name.starts_with(b".") || !entry.starts_with(b"."));
            for dir in std::mem::take(&mut found) {
                found.extend(self.names_in(&dir)?.iter().filter(fits).map(|entry| [&dir, entry, slash].concat()));
            }
        }
        found.retain(|path| self.has(path));
        ensure!(!found.is_empty(), "there is no such file, and none that matches");
        Ok(found)
    }
}
