//! `pts table get`: builds the file or the directory beside its destination, and renames it there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, FallocateFlags, Mode, OFlags};

use super::in_parallel;
use super::listing::{Body, Entry, Listing};
use super::paths::refuse_streams;
use super::snapshot::{Placed, Snapshot};
use crate::engine::Placement;
use crate::io::{blocking, sys};
use crate::pool::Net;
use crate::pool::catalogue::Lease;
use crate::pool::frames::Stretch;
use crate::pool::records::Head;
use crate::pool::settings::TableName;
use crate::store::{self, Doing, Editor, Owner, Staging, Tree, Unsynced, Walk, apply_meta, make_dirs, parent_and_name};
use crate::wire::{Kind, Meta, RelPath, printable};

/// The one entry of a table's scratch directory, which becomes the destination.
const TOP: &str = "table";
const MOST_OPEN_FILES: usize = 512;

/// Removes the staging directory when the last thing in it is gone.
struct Site {
    parent: Tree,
    staging: Staging,
    /// For a directory that was filled.
    meta: OnceLock<Meta>,
}

impl Drop for Site {
    fn drop(&mut self) {
        self.staging.remove_if_empty(&self.parent);
        let _ = self.meta.get().map(|meta| apply_meta(self.parent.root(), meta));
    }
}

struct Build {
    /// With paths under [`TOP`].
    listing: Listing,
    scratch: Tree,
    _entry: store::Entry,
    site: Site,
    name: RelPath,
}

/// Waits for cancelled tasks to let go, so that the scratch directory is gone before the process is.
struct LastOwner(Arc<Build>);

impl Drop for LastOwner {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(5);
        while Arc::strong_count(&self.0) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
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

impl Build {
    /// Makes every directory, and every file at its size. Links come last of all, so that no path leads through one.
    fn begin(destination: &Path, head: &Head, files: Listing) -> Result<Self> {
        let (parent, name) = locate(destination, head.is_dir)?;
        let (top, mut listing) = (RelPath::new(TOP)?, Listing::default());
        listing.push(Entry {
            path: top.clone(),
            meta: head.meta.into(),
            body: if head.is_dir { Body::Dir } else { Body::File(head.data_bytes()) },
        })?;
        for entry in files.entries {
            listing.push(Entry { path: top.join(entry.path.as_bytes())?, ..entry })?;
        }
        ensure!(listing.data_bytes() == head.data_bytes(), "the table's listing does not match its size");
        let site = Site { staging: Staging::open(&parent, Owner::Guest)?, parent, meta: OnceLock::new() };
        let (_entry, scratch) = site.staging.temporary_dir(&name)?;
        for Entry { path, body, .. } in &listing.entries {
            let dir = scratch.dir(&path.parent())?;
            match body {
                // An append may list a directory again.
                Body::Dir if dir.stat(path)?.is_some_and(|found| found.kind == Kind::Dir) => {}
                Body::Dir => fs::mkdirat(&dir, path.name(), Mode::RWXU).doing("create", path)?,
                Body::File(size) => {
                    let file = fs::openat(
                        &dir,
                        path.name(),
                        OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC,
                        Mode::RUSR | Mode::WUSR,
                    );
                    file.and_then(|file| fs::ftruncate(file, *size)).doing("create", path)?;
                }
                Body::Symlink(_) => {}
            }
        }
        Ok(Self { listing, scratch, _entry, site, name })
    }

    fn open(&self, path: &RelPath) -> store::Result<File> {
        Ok(self.scratch.dir(&path.parent())?.open(path, OFlags::WRONLY)?.0)
    }

    /// `is_retry` says that another holder's bytes may be there already.
    fn write(&self, offset: u64, stretch: &Stretch, is_retry: bool) -> Result<()> {
        let mut done = 0;
        for (index, piece) in self.listing.pieces(offset..offset + stretch.bytes()) {
            let (path, length) = (&self.listing.entries[index].path, piece.end - piece.start);
            match stretch {
                Stretch::Data(buffer, _) => {
                    let file = self.open(path)?;
                    file.write_all_at(&buffer[done..][..length as usize], piece.start).doing("write", path)?;
                    done += length as usize;
                    if length == stretch.bytes() {
                        sys::start_write_back(&file, piece.start, length);
                    }
                }
                Stretch::Hole(_) if is_retry => fs::fallocate(
                    self.open(path)?,
                    FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                    piece.start,
                    length,
                )
                .doing("write", path)?,
                Stretch::Hole(_) => {}
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let (mut editor, mut unsynced) = (Editor::new(&self.scratch, 0o700), Unsynced::default());
        for Entry { path, meta, body } in &self.listing.entries {
            match body {
                Body::File(_) => {
                    let file = self.open(path)?;
                    apply_meta(&file, meta).doing("set the attributes of", path)?;
                    unsynced.add_file(path, Arc::new(file));
                    if unsynced.len() == MOST_OPEN_FILES {
                        std::mem::take(&mut unsynced).sync()?;
                    }
                }
                Body::Symlink(target) => {
                    fs::symlinkat(&target[..], editor.parent(path)?, path.name()).doing("create", path)?;
                    editor.set_link_meta(path, meta)?;
                }
                Body::Dir => {}
            }
        }
        unsynced.merge(editor.finish());
        unsynced.sync()?;
        self.publish()
    }

    fn publish(&self) -> Result<()> {
        let (Entry { path: top, meta, .. }, parent) = (&self.listing.entries[0], &self.site.parent);
        let dirs: BTreeMap<_, _> = self
            .listing
            .entries
            .iter()
            .filter(|entry| entry.body == Body::Dir)
            .map(|entry| (&entry.path, &entry.meta))
            .collect();
        let moved: BTreeSet<_> = match self.name.is_root() {
            true => self.listing.entries.iter().map(|entry| &entry.path).filter(|path| path.parent() == *top).collect(),
            false => [top].into(),
        };
        // Each after those in it, and with the attributes of its last mention. One that is moved must stay writable until then.
        let (mut before, mut after) = (Editor::new(&self.scratch, 0o700), Editor::new(parent, 0o700));
        dirs.iter()
            .rev()
            .filter(|(path, _)| !moved.contains(*path) && **path != top)
            .try_for_each(|(path, meta)| before.set_dir(path, &(**meta).into(), &Default::default()).map(drop))?;
        before.finish().sync()?;
        for from in moved {
            let to = from.rebased(top, &self.name).context("a path is too long")?;
            fs::renameat(self.scratch.dir(&from.parent())?, from.name(), parent.root(), to.name())
                .doing("rename into place", &to)?;
            dirs.get(from)
                .map_or(Ok(()), |meta| after.set_dir(&to, &(**meta).into(), &Default::default()).map(drop))?;
        }
        after.finish().sync()?;
        let _ = self.name.is_root().then(|| self.site.meta.set(*meta));
        Ok(fs::fsync(parent.root())?)
    }
}

/// Returns the table's size. Without a lease, nothing keeps the table from being dropped meanwhile.
pub async fn get(
    net: &Net,
    lease: Option<Lease>,
    placement: &Placement,
    name: &TableName,
    destination: &Path,
) -> Result<u64> {
    let snapshot = Snapshot::take(net, lease, name).await?;
    let segments = snapshot.data_segments()?;
    let files = snapshot.listing(net, placement, &Default::default()).await?;
    let cannot_write = || format!("cannot write {}", printable(destination.as_os_str().as_encoded_bytes()));
    let place = destination.to_owned();
    let head = snapshot.head.clone();
    let build =
        LastOwner(Arc::new(blocking(move || Build::begin(&place, &head, files)).await.with_context(cannot_write)?));
    let fetch =
        async |net: &Net, (snapshot, build, segments): &(Arc<Snapshot>, Arc<Build>, Vec<Placed>), index: usize| {
            let Placed { id, start, skipped_bytes } = segments[index];
            let mut reached = 0;
            snapshot
                .read(net, id, async |offset, stretch| {
                    let Some(offset) = offset.checked_sub(skipped_bytes) else {
                        ensure!(offset + stretch.bytes() <= skipped_bytes, "a part begins in the middle of a frame");
                        return Ok(());
                    };
                    let is_retry = offset < reached;
                    reached = reached.max(offset + stretch.bytes());
                    let build = build.clone();
                    blocking(move || build.write(start + offset, &stretch, is_retry)).await
                })
                .await
        };
    in_parallel(&net.access, placement, segments.len(), Arc::new((snapshot.clone(), build.0.clone(), segments)), fetch)
        .await?;
    let finishing = build.0.clone();
    blocking(move || finishing.finish()).await.with_context(cannot_write).map(|()| snapshot.head.data_bytes())
}
