//! Walks a source of a copy, under its filter and its rules for links and mounts. Reads the disk.

use std::io;
use std::path::PathBuf;

use anyhow::Result;

use super::options::{Exclusions, Options};
use super::places::{from_root, root_tree};
use super::sources::{Depth, SourceItem};
use crate::store::{self, Doing, Error, Mount, STAGING_DIR, Tree, Walk, WalkEntry};
use crate::wire::{Kind, OWN_NAME_PREFIX, RelPath};

#[derive(Default)]
pub(super) struct WalkRules {
    pub exclusions: Exclusions,
    /// With `-L`, the tree in which every link's target lies.
    root: Option<Tree>,
    stays_on_file_system: bool,
}

/// An entry of the walk.
pub(super) struct Reached<'a> {
    pub item: &'a SourceItem,
    pub tree: &'a Tree,
    pub path: RelPath,
    /// The path from the top of the copy.
    pub name: RelPath,
    pub kind: store::Result<Kind>,
    /// The entry is a directory whose entries follow.
    pub is_entered: bool,
}

struct EnteredDir<'a> {
    tree: &'a Tree,
    path: RelPath,
    name: RelPath,
    /// The directories that hold the links which were followed on the way here.
    left_dirs: Vec<PathBuf>,
}

/// Gives a source and all under it that is not excluded, each directory before its entries.
pub(super) struct SourceWalk<'a> {
    item: &'a SourceItem,
    rules: &'a WalkRules,
    has_begun: bool,
    waiting: Vec<EnteredDir<'a>>,
    current: Option<(EnteredDir<'a>, Walk)>,
}

impl WalkRules {
    pub fn new(options: &Options) -> Result<Self> {
        let root = options.follows_links.then(root_tree).transpose()?;
        Ok(Self { exclusions: options.exclusions()?, root, stays_on_file_system: options.stays_on_file_system })
    }

    pub fn walk<'a>(&'a self, item: &'a SourceItem) -> SourceWalk<'a> {
        SourceWalk { item, rules: self, has_begun: false, waiting: Vec::new(), current: None }
    }
}

fn is_ours(path: &RelPath, name: &RelPath) -> bool {
    [path, name].iter().any(|path| path.as_bytes().starts_with(STAGING_DIR.as_bytes()))
        || path.name().starts_with(OWN_NAME_PREFIX.as_bytes())
}

/// Makes a link's entry that of its target.
fn follow<'a>(link: &mut Reached<'a>, root: &'a Tree, left_dirs: &mut Vec<PathBuf>) -> io::Result<Kind> {
    let dir = link.tree.location().join(link.path.parent().as_path()).canonicalize()?;
    let target = link.tree.location().join(link.path.as_path()).canonicalize()?;
    left_dirs.push(dir);
    if left_dirs.iter().any(|left| left.starts_with(&target)) {
        return Err(io::Error::other("it leads back to a directory above it"));
    }
    link.tree = root;
    link.path = from_root(&target)?;
    Ok(root.stat(&link.path).map_err(io::Error::other)?.ok_or(io::ErrorKind::NotFound)?.kind)
}

impl<'a> SourceWalk<'a> {
    fn is_on_first_device(&self, dir: &Reached<'_>) -> bool {
        let device = |tree: &Tree, path| Some(Mount::of(tree.dir(path).ok()?).ok()?.device);
        // A directory that cannot be looked at is entered, so that its fault is reported.
        device(dir.tree, &dir.path).is_none_or(|found| Some(found) == device(&self.item.tree, &self.item.top))
    }

    /// `None` if the entry is left out.
    fn admit(&mut self, mut found: Reached<'a>, mut left_dirs: Vec<PathBuf>, may_enter: bool) -> Option<Reached<'a>> {
        let is_avoided = std::ptr::eq(found.tree, &self.item.tree) && self.item.avoided.as_ref() == Some(&found.path);
        if is_avoided || is_ours(&found.path, &found.name) {
            return None;
        }
        if let (Ok(Kind::Symlink), Some(root)) = (&found.kind, &self.rules.root) {
            found.kind = follow(&mut found, root, &mut left_dirs).doing("follow the link", &found.name);
        }
        let is_dir = matches!(found.kind, Ok(Kind::Dir));
        if self.item.depth != Depth::Implied && self.rules.exclusions.contain(&found.name, is_dir) {
            return None;
        }
        found.is_entered = is_dir && may_enter && (!self.rules.stays_on_file_system || self.is_on_first_device(&found));
        if found.is_entered {
            let Reached { tree, path, name, .. } = &found;
            self.waiting.push(EnteredDir { tree, path: path.clone(), name: name.clone(), left_dirs });
        }
        Some(found)
    }
}

impl<'a> Iterator for SourceWalk<'a> {
    type Item = Reached<'a>;

    fn next(&mut self) -> Option<Reached<'a>> {
        let item = self.item;
        let reached = |tree, path, name, kind| Reached { item, tree, path, name, kind, is_entered: false };
        if !std::mem::replace(&mut self.has_begun, true) {
            let top = reached(&item.tree, item.top.clone(), item.name.clone(), Ok(item.kind));
            return self.admit(top, Vec::new(), matches!(item.depth, Depth::Entries | Depth::Everything));
        }
        loop {
            let Some((dir, listing)) = &mut self.current else {
                let dir = self.waiting.pop()?;
                let mut listing = Walk::new(dir.tree);
                listing.shows_reserved = !item.in_data_dir;
                listing.descend(dir.path.clone());
                self.current = Some((dir, listing));
                continue;
            };
            let named = |WalkEntry { path, kind }| {
                Ok::<_, Error>((dir.name.join(path.name()).doing("name", &path)?, path, kind))
            };
            let found = match listing.next().map(|found| found.and_then(named)) {
                Some(Ok((name, path, kind))) => reached(dir.tree, path, name, Ok(kind)),
                Some(Err(error)) => return Some(reached(dir.tree, dir.path.clone(), dir.name.clone(), Err(error))),
                None => {
                    self.current = None;
                    continue;
                }
            };
            let left_dirs = dir.left_dirs.clone();
            if let Some(found) = self.admit(found, left_dirs, item.depth == Depth::Everything) {
                return Some(found);
            }
        }
    }
}
