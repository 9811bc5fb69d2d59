//! Builds a table's file or directory beside its destination, and renames it there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use super::listing::{Body, ListedEntry, Listing};
use super::paths::refuse_streams;
use crate::io::{Buffer, sys};
use crate::pool::records::Head;
use crate::store::attributes::{self, Inheritance, Shortfalls, has_default_acl};
use crate::store::carry::{self, Place};
use crate::store::{
    self, Doing, Editor, Owner, PartialDir, Staging, Tree, Unsynced, Walk, cache, content, make_dirs, parent_and_name,
    stat_of,
};
use crate::wire::{Attributes, Hash, Kind, Meta, RelPath, fingerprint, hash};

/// The one entry of a table's scratch directory, which becomes the destination.
const TOP: &str = "table";
/// A file of this name in the scratch directory says which names and sizes it is laid out with.
const LAYOUT_FLAG: &str = "layout-";
/// A get that nobody has resumed for this long is abandoned.
const PARTIAL_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long an interrupted get waits for a rename into place that has begun.
const FINISH_PATIENCE: Duration = Duration::from_secs(5);
const MOST_OPEN_FILES: usize = 512;

/// The directory in which the destination is made.
struct Site {
    parent: Tree,
    staging: Staging,
    /// What `parent` hands down to all that is made under it.
    inherited: Inheritance,
    /// For an empty directory that was filled. Only once the staging directory is gone can it be read-only.
    final_attributes: OnceLock<Attributes>,
}

impl Site {
    fn tidy(&self) {
        self.staging.remove_if_empty(&self.parent);
        if let Some(wanted) = self.final_attributes.get() {
            let root = self.parent.root();
            // Each shortfall was told when the same attributes were first set.
            let _ = attributes::apply(root, wanted, &self.inherited).and_then(|_| sys::sync_dir(root));
        }
    }
}

/// Warns of each kind of shortfall once.
#[derive(Default)]
struct Warnings {
    told: Shortfalls,
}

impl Warnings {
    fn tell(&mut self, path: &RelPath, shortfalls: Shortfalls) {
        for shortfall in shortfalls.into_iter().filter(|shortfall| self.told.insert(*shortfall)) {
            tracing::warn!("{path}: {shortfall}; this is not repeated for other files");
        }
    }
}

/// A get's files on their way to the destination. Whoever begins a build must `close` it.
///
/// `close` keeps the scratch directory for a resume if bytes were written and nobody called `give_up`.
pub struct Build {
    /// With paths under [`TOP`], which is the first entry.
    listing: Listing,
    /// The directories of the table that have a default ACL of their own.
    with_default_acl: BTreeSet<RelPath>,
    scratch: Tree,
    partial: PartialDir,
    /// An earlier run left bytes of this table in the scratch directory.
    pub is_resumed: bool,
    /// The scratch directory has bytes that another run could use.
    is_worth_keeping: AtomicBool,
    /// Held while the table is put in place, because the scratch directory must not be removed meanwhile.
    finishing: Mutex<()>,
    site: Site,
    name: RelPath,
}

/// The directory to stage in, and the destination's name there. An empty directory is filled, and has
/// no name: it may be a mount point, a shell's working directory, or all that its user can write in.
fn locate(destination: &Path, is_dir: bool) -> Result<(Tree, RelPath)> {
    refuse_streams(destination)?;
    match destination.metadata() {
        Ok(found) if found.is_dir() && is_dir => {
            let tree = Tree::open(destination)?;
            ensure!(
                Walk::everything(&tree, RelPath::ROOT).next().is_none(),
                "it is a directory that is not empty; name a new one"
            );
            return Ok((tree, RelPath::ROOT));
        }
        Ok(found) if found.is_dir() => bail!("it is a directory, and the table is a file; name the file to write"),
        Ok(_) => ensure!(!is_dir, "it is a file, and the table is a directory; name a new one"),
        Err(_) => ensure!(
            is_dir || !destination.as_os_str().as_encoded_bytes().ends_with(b"/"),
            "it ends in a slash, and the table is a file; name the file to write"
        ),
    }
    let resolved = destination.canonicalize().unwrap_or_else(|_| destination.into());
    let (parent, name) = parent_and_name(&resolved)?;
    ensure!(!name.is_root(), "name a file or a directory to write");
    Ok((make_dirs(parent).and_then(|()| Tree::open(parent))?, name))
}

/// Makes a range read as zeros.
fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match fs::fallocate(file, punch, range.start, range.end - range.start) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => content::write_zeros(file, range),
        punched => Ok(punched?),
    }
}

fn layout_fingerprint(listing: &Listing) -> u64 {
    listing.entries.iter().fold(0, |so_far, entry| fingerprint(&(so_far, &entry.path, &entry.body)))
}

impl Build {
    pub fn begin(destination: &Path, head: &Head, files: Listing) -> Result<Self> {
        ensure!(!head.is_dir || files.data_bytes() == head.data_bytes(), "the table's listing does not match its size");
        Self::begin_with(destination, head, files, true)
    }

    /// For some of a directory's files. Such a build takes up nothing that an earlier one left.
    pub fn begin_for_some(destination: &Path, head: &Head, files: Listing) -> Result<Self> {
        Self::begin_with(destination, head, files, false)
    }

    fn begin_with(destination: &Path, head: &Head, files: Listing, may_resume: bool) -> Result<Self> {
        let (parent, name) = locate(destination, head.is_dir)?;
        let top = RelPath::new(TOP)?;
        let mut listing = Listing::default();
        let mut meta = Meta::from(head.meta);
        meta.mode = files.top.as_ref().map_or(meta.mode, |listed| listed.meta.mode);
        listing.push(ListedEntry {
            path: top.clone(),
            meta,
            xattrs: files.top.map(|listed| listed.xattrs).unwrap_or_default(),
            body: if head.is_dir { Body::Dir } else { Body::File(head.data_bytes()) },
        })?;
        for entry in files.entries {
            listing.push(ListedEntry { path: top.join(entry.path.as_bytes())?, ..entry })?;
        }
        ensure!(
            head.is_dir || listing.data_bytes() == head.data_bytes(),
            "the table's listing does not match its size"
        );
        let with_default_acl = listing.entries.iter().filter(|entry| has_default_acl(&entry.xattrs));
        let with_default_acl = with_default_acl.map(|entry| entry.path.clone()).collect();
        let site = Site {
            inherited: Inheritance::of(parent.root())?,
            staging: Staging::open(&parent, Owner::Guest)?,
            parent,
            final_attributes: OnceLock::new(),
        };
        let partial = site.staging.partial_dir(name.as_bytes()).inspect_err(|_| site.tidy())?;
        site.staging.reclaim_dirs(PARTIAL_LIFE);
        let flag = format!("{LAYOUT_FLAG}{:x}", layout_fingerprint(&listing));
        let is_resumed = may_resume && partial.inside.has_flag(&flag);
        let build = Self {
            listing,
            with_default_acl,
            scratch: partial.tree()?,
            partial,
            is_resumed,
            is_worth_keeping: is_resumed.into(),
            finishing: Mutex::default(),
            site,
            name,
        };
        if let Err(error) = build.check_reserved_names().and_then(|()| build.lay_out(&flag)) {
            build.give_up();
            build.close();
            return Err(error);
        }
        Ok(build)
    }

    /// An empty directory that is filled also holds the staging directory, whose name the table may have too.
    fn check_reserved_names(&self) -> Result<()> {
        if !self.name.is_root() {
            return Ok(());
        }
        for entry in self.listing.entries.iter().filter(|entry| entry.path.name().starts_with(b".nzpts")) {
            let path = self.final_path(&entry.path)?;
            let is_taken = path.parent().is_root() && self.site.parent.stat(&path)?.is_some();
            ensure!(!is_taken, "the table has {path}, which pts needs there; name a directory that does not exist yet");
        }
        Ok(())
    }

    /// Makes every directory, and every file at its size. Links come last of all, so that no path leads through one.
    fn lay_out(&self, flag: &str) -> Result<()> {
        if !self.is_resumed {
            self.partial.inside.remove_all_named(LAYOUT_FLAG);
            self.partial.inside.remove_all_named(TOP);
        }
        // A power cut may have undone some of an earlier run's layout.
        let create = if self.is_resumed { OFlags::CREATE } else { OFlags::CREATE | OFlags::EXCL };
        for ListedEntry { path, body, .. } in &self.listing.entries {
            let dir = self.scratch.dir(&path.parent())?;
            match body {
                // An append may list a directory again.
                Body::Dir if dir.stat(path)?.is_some_and(|found| found.kind == Kind::Dir) => {}
                Body::Dir => fs::mkdirat(&dir, path.name(), Mode::RWXU).doing("create", path)?,
                Body::File(size) => {
                    let flags = create | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    let file = fs::openat(&dir, path.name(), flags, Mode::RUSR | Mode::WUSR);
                    file.and_then(|file| fs::ftruncate(file, *size)).doing("create", path)?;
                }
                Body::Symlink(_) => {}
            }
        }
        Ok(self.partial.inside.set_flag(flag)?)
    }

    fn open(&self, path: &RelPath) -> store::Result<File> {
        Ok(self.scratch.dir(&path.parent())?.open(path, OFlags::RDWR)?.0)
    }

    /// Writes bytes of the table's data into the files that they belong to.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.is_worth_keeping.store(true, Relaxed);
        let mut rest = bytes;
        for (index, piece) in self.listing.pieces(offset..offset + bytes.len() as u64) {
            let path = &self.listing.entries[index].path;
            let (of_this_file, later) = rest.split_at((piece.end - piece.start) as usize);
            let file = self.open(path)?;
            rest = later;
            if cache::write_direct(&file, of_this_file, piece.start) {
                continue;
            }
            file.write_all_at(of_this_file, piece.start).doing("write", path)?;
            if of_this_file.len() == bytes.len() {
                sys::start_write_back(&file, piece.start, bytes.len() as u64);
            }
        }
        Ok(())
    }

    /// Makes a range of the table's data read as zeros.
    pub fn clear(&self, range: Range<u64>) -> Result<()> {
        for (index, piece) in self.listing.pieces(range) {
            let path = &self.listing.entries[index].path;
            punch_hole(&self.open(path)?, piece).doing("write", path)?;
        }
        Ok(())
    }

    /// The hash of at most one frame of the table's data. `None` if some of it was never written.
    pub fn hash_of(&self, offset: u64, length: usize) -> Result<Option<Hash>> {
        let mut buffer = Buffer::take();
        let mut filled = 0;
        for (index, piece) in self.listing.pieces(offset..offset + length as u64) {
            let file = self.open(&self.listing.entries[index].path)?;
            if content::next_data(&file, piece.start)? >= piece.end {
                return Ok(None);
            }
            let bytes = &mut buffer[filled..][..(piece.end - piece.start) as usize];
            content::read_into(&file, piece.start, bytes)?;
            filled += bytes.len();
        }
        Ok(Some(hash(&buffer[..filled])))
    }

    /// Has `close` keep nothing for another run.
    pub fn give_up(&self) {
        self.is_worth_keeping.store(false, Relaxed);
    }

    /// Removes the scratch directory, unless another run could resume from it.
    pub fn close(&self) {
        let Some(_finishing) = self.finishing.try_lock_for(FINISH_PATIENCE) else { return };
        if !self.is_worth_keeping.load(Relaxed) {
            self.partial.discard();
        }
        self.site.tidy();
    }

    fn top(&self) -> &ListedEntry {
        &self.listing.entries[0]
    }

    /// Where an entry will be, from the directory that holds the staging directory.
    fn final_path(&self, path: &RelPath) -> Result<RelPath> {
        path.rebased(&self.top().path, &self.name).context("a path is too long")
    }

    fn attributes_of(&self, entry: &ListedEntry) -> Attributes {
        let under_default_acl = !self.with_default_acl.is_empty()
            && entry.path.parent().ancestry().any(|dir| self.with_default_acl.contains(&dir));
        Attributes { meta: entry.meta, xattrs: entry.xattrs.clone(), under_default_acl }
    }

    /// Gives every entry its attributes, syncs it, and renames the whole into place.
    pub fn finish(&self) -> Result<()> {
        let _finishing = self.finishing.lock();
        // From here on files may be read-only and links exist, so no other run may take them up.
        self.give_up();
        self.partial.inside.remove_all_named(LAYOUT_FLAG);
        let mut warnings = Warnings::default();
        let mut editor = Editor::new(&self.scratch, 0o700);
        let mut unsynced = Unsynced::default();
        for entry @ ListedEntry { path, .. } in &self.listing.entries {
            match &entry.body {
                Body::File(_) => {
                    let file = self.open(path)?;
                    let shortfalls = attributes::apply(&file, &self.attributes_of(entry), &self.site.inherited);
                    warnings.tell(&self.final_path(path)?, shortfalls.doing("set the attributes of", path)?);
                    unsynced.add_file(path, Arc::new(file));
                    if unsynced.len() == MOST_OPEN_FILES {
                        std::mem::take(&mut unsynced).sync()?;
                    }
                }
                Body::Symlink(target) => {
                    fs::symlinkat(&target[..], editor.parent(path)?, path.name()).doing("create", path)?;
                    editor.set_link_meta(path, &entry.meta)?;
                }
                Body::Dir => {}
            }
        }
        unsynced.merge(editor.finish());
        unsynced.sync()?;
        self.publish(&mut warnings)
    }

    /// Readies the empty directory that is filled, so that nothing in it is ever open to more users than it was
    /// at the source. One that was set up for sharing keeps its group, its ACLs and its mode for those.
    fn claim_empty_dir(&self, warnings: &mut Warnings) -> Result<()> {
        let root = self.site.parent.root();
        let wanted = self.attributes_of(self.top());
        if self.site.inherited.is_empty() {
            let mut writable = wanted.clone();
            writable.meta.mode |= 0o700;
            warnings.tell(&self.name, attributes::apply(root, &writable, &self.site.inherited)?);
            self.site.final_attributes.get_or_init(|| wanted);
            return Ok(());
        }
        let mode = stat_of(root)?.meta.mode;
        let keeps_others_out = wanted.meta.mode & 0o005 != 0o005;
        if keeps_others_out && mode & 0o007 != 0 && fs::fchmod(root, Mode::from_raw_mode(mode & !0o007)).is_err() {
            warnings.tell(&self.name, [attributes::Shortfall::Mode].into());
        }
        Ok(())
    }

    fn publish(&self, warnings: &mut Warnings) -> Result<()> {
        let top = &self.top().path;
        let Site { parent, inherited, .. } = &self.site;
        // A directory has the attributes of its last mention.
        let dirs = self.listing.entries.iter().filter(|entry| entry.body == Body::Dir);
        let dirs: BTreeMap<_, _> = dirs.map(|entry| (&entry.path, entry)).collect();
        let moved: BTreeSet<_> = match self.name.is_root() {
            true => self.listing.entries.iter().map(|entry| &entry.path).filter(|path| path.parent() == *top).collect(),
            false => [top].into(),
        };
        // Each comes after those in it. One that is moved must stay writable until then.
        let mut before = Editor::new(&self.scratch, 0o700);
        for (path, entry) in dirs.iter().rev().filter(|(path, _)| !moved.contains(*path) && **path != top) {
            let (shortfalls, _) = before.set_dir(path, &self.attributes_of(entry), inherited)?;
            warnings.tell(&self.final_path(path)?, shortfalls);
        }
        before.finish().sync()?;
        if self.name.is_root() {
            self.claim_empty_dir(warnings)?;
        }
        let mut after = Editor::new(parent, 0o700);
        for from in moved {
            let to = self.final_path(from)?;
            let old_place = Place { dir: &self.scratch.dir(&from.parent())?, name: from.name() };
            let new_place = Place { dir: &after.parent(&to)?, name: to.name() };
            // A directory that was empty may have been given files since.
            let may_replace = !self.name.is_root();
            let is_moved = carry::rename(old_place, new_place, may_replace).doing("rename into place", &to)?;
            ensure!(is_moved, "{to} has appeared in it meanwhile; name a new directory");
            if let Some(entry) = dirs.get(from) {
                let (shortfalls, _) = after.set_dir(&to, &self.attributes_of(entry), inherited)?;
                warnings.tell(&to, shortfalls);
            }
        }
        Ok(after.finish().sync()?)
    }
}
