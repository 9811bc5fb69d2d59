//! `--link-dest`: finds a file in earlier copies, and links to it if it is known to be equal. Touches the disk.

use parking_lot::Mutex;

use super::matches::{Matched, Matches};
use super::places::SidePlace;
use crate::files::target::LinkDestFile;
use crate::store::carry::Place;
use crate::store::{Editor, Lookups, Result, Tree, Unsynced};
use crate::wire::control::FileOffer;
use crate::wire::{Kind, RelPath, Stat};

pub(super) struct LinkDest {
    pub place: SidePlace,
    /// What the copy that made the link-dest has left.
    pub matches: Option<Matches>,
}

impl LinkDest {
    fn is_matched(&self, name: &RelPath, version: u64, found: &Stat) -> bool {
        self.matches.as_ref().is_some_and(|matches| matches.contains(name, version, found))
    }
}

/// Their paths are *names*: they start at the top of the copy.
#[derive(Default)]
pub(super) struct LinkDests {
    pub list: Vec<LinkDest>,
    /// The links that no operation has made, and that wait for the end of the copy.
    unsynced: Mutex<(Unsynced, Vec<Matched>)>,
}

impl LinkDests {
    pub fn has_matches(&self) -> bool {
        self.list.iter().any(|link_dest| link_dest.matches.as_ref().is_some_and(Matches::has_any))
    }

    /// The first file of this name that looks like the offered one, or else the first of this name.
    pub fn find(&self, name: &RelPath, offer: &FileOffer, trust_mtime: bool) -> Option<LinkDestFile> {
        let looks_alike = |stat: &Stat| stat.size == offer.size && stat.meta.mtime == offer.attributes.meta.mtime;
        let open = |link_dest: &LinkDest| {
            let (file, stat) = link_dest.place.tree.open_file(&link_dest.place.top.join(name.as_bytes()).ok()?).ok()?;
            let is_matched = || offer.is_memorable && link_dest.is_matched(name, offer.version, &stat);
            Some(LinkDestFile { file, stat, is_current: looks_alike(&stat) && (trust_mtime || is_matched()) })
        };
        let rank =
            |found: &LinkDestFile| (!looks_alike(&found.stat), found.stat.meta.mode != offer.attributes.meta.mode);
        self.list.iter().filter_map(open).min_by_key(rank)
    }

    pub fn linker<'a>(&'a self, tree: &'a Tree) -> Linker<'a> {
        // A directory is private until its own attributes arrive.
        let editor = Editor::new(tree, 0o700);
        let lookups = self.list.iter().map(|link_dest| link_dest.place.tree.lookups()).collect();
        Linker { link_dests: self, editor, lookups, matched: Vec::new() }
    }

    /// Makes the links durable, and returns their matches.
    pub fn sync(&self) -> Result<Vec<Matched>> {
        let (unsynced, matched) = std::mem::take(&mut *self.unsynced.lock());
        unsynced.sync().map(|()| matched)
    }
}

/// Links a run of files without opening any.
pub(super) struct Linker<'a> {
    link_dests: &'a LinkDests,
    editor: Editor<'a>,
    /// One for each link-dest.
    lookups: Vec<Lookups<'a>>,
    matched: Vec<Matched>,
}

impl Linker<'_> {
    /// Returns whether a link-dest had this version of the source, and now shares it with `path`.
    pub fn link(&mut self, name: &RelPath, path: &RelPath, version: u64) -> bool {
        let mut try_one = |(link_dest, lookups): (&LinkDest, &mut Lookups<'_>)| {
            let earlier = link_dest.place.top.join(name.as_bytes()).ok()?;
            let dir = lookups.dir_of(&earlier).ok()??;
            let found = dir.stat(&earlier).ok()??;
            let is_equal = found.kind == Kind::File && link_dest.is_matched(name, version, &found);
            let from = Place { dir, name: earlier.name() };
            (is_equal && self.editor.link(from, path, false).ok()?).then_some(())?;
            // If another file took the name in between, the offer that follows puts that right.
            let linked = self.editor.parent(path).ok()?.stat(path).ok()??;
            (linked == Stat { ctime: linked.ctime, ..found })
                .then(|| self.matched.push(Matched::new(name, version, &linked)))
        };
        self.link_dests.list.iter().zip(&mut self.lookups).any(|each| try_one(each).is_some())
    }

    pub fn finish(self) {
        let files = self.editor.finish();
        let mut unsynced = self.link_dests.unsynced.lock();
        unsynced.0.merge(files);
        unsynced.1.extend(self.matched);
    }
}
