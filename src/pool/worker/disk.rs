//! `POOL_DIR`: a worker's identity, its copies, and what it remembers of the catalogue.
//!
//! The names of these files are a stored format, and some are older than the words that the code uses.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::sync::Mutex;

use super::gather::gather;
use super::intake::Intake;
use super::shelf::{Memo, REMEMBERED_DROPS, Shelf};
use super::spool::{CopyReader, free_bytes};
use crate::config::{Senders, random, write_atomically};
use crate::engine::Receivers;
use crate::io::{blocking, sys};
use crate::link::HEARTBEAT;
use crate::pool::format::worker::{Epoch, Identity, PoolDescription};
use crate::pool::format::{Stored, Unreadable, seal, unseal};
use crate::pool::frames::{CopyFault, SegmentReader};
use crate::pool::net::Net;
use crate::pool::records::{Contents, CopyName, Id};
use crate::pool::requests::{CheckDepth, Condition, Inventory, Wanted};
use crate::pool::transfer::Puller;
use crate::store::{self, Editor, Owner, StagedEntry, Staging, Tree, Unsynced};
use crate::wire::RelPath;

const IDENTITY: &str = "worker.json";
const SEGMENTS: &str = "segments";
const TABLES: &str = "tables";
const UNCONFIRMED: &str = "unconfirmed";
const MERGES: &str = "merges";
const DROPS: &str = "drops";
const EPOCH: &str = "mark";
const TOMBSTONES: &str = "gone";
const DESCRIPTION: &str = "charter";
/// What an interrupted put left is kept for so long, unless the disk is nearly full.
const PARTIAL_LIFE: Duration = Duration::from_secs(24 * 3600);
const MOST_HELD_FILES: usize = 256;

struct ShelfFiles {
    tree: Tree,
    staging: Staging,
    epoch: File,
}

/// The real [`Shelf`].
#[derive(Clone)]
pub struct Disk {
    files: Arc<ShelfFiles>,
    /// Held by the blocking thread that changes the shelf, also after its caller has been cancelled.
    changing: Arc<Mutex<()>>,
    receivers: Arc<Receivers>,
    /// The worker's name, which other workers show while they send to it.
    name: String,
}

pub struct OpenedDisk {
    pub disk: Disk,
    pub id: Id,
    /// The pool that the directory belonged to. `None` for an embedded one.
    pub pool: Option<String>,
    pub inventory: Inventory,
}

/// `None` for a file that is missing or rotten. Other workers and the catalogue know the same.
fn read_sealed<T: Stored>(path: &Path) -> Result<Option<T>> {
    match fs::read(path).map(|bytes| unseal(&bytes)) {
        Ok(Ok(value)) => Ok(Some(value)),
        Ok(Err(newer @ Unreadable::Newer { .. })) => Err(newer.into()),
        Ok(Err(Unreadable::Damaged)) | Err(_) => Ok(None),
    }
}

/// `None` if the directory is no worker's yet.
fn read_identity(dir: &Path) -> Result<Option<Identity>> {
    let bytes = match fs::read(dir.join(IDENTITY)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    match Identity::parse(&bytes) {
        Err(Unreadable::Damaged) => {
            bail!("its {IDENTITY} is unreadable; delete that file, start ptsd and run `pts pool recover`")
        }
        identity => Ok(Some(identity?)),
    }
}

/// Reserves space for more tombstones, so that the drop which frees a full disk can be witnessed on it.
fn make_room(tombstones: &File) {
    let end = tombstones.metadata().map_or(0, |found| found.len());
    let _ = rustix::fs::fallocate(tombstones, rustix::fs::FallocateFlags::KEEP_SIZE, end, 16 << 10);
}

fn place(dir: &str, name: impl std::fmt::Display) -> io::Result<RelPath> {
    RelPath::new(format!("{dir}/{name}"))
}

impl ShelfFiles {
    fn path(&self, name: &str) -> PathBuf {
        self.tree.root().proc_path().join(name)
    }

    fn publish(&self, staged: &[(StagedEntry, RelPath)]) -> store::Result<()> {
        let mut editor = Editor::new(&self.tree, 0o700);
        staged.iter().try_for_each(|(staged, path)| editor.publish(staged, path, true).map(drop))?;
        editor.finish().sync()
    }

    fn remove(&self, paths: impl Iterator<Item = io::Result<RelPath>>) -> Result<()> {
        let mut editor = Editor::new(&self.tree, 0o700);
        for path in paths {
            editor
                .remove(&path?, crate::wire::Kind::File)
                .or_else(|error| if error.is_absence() { Ok(true) } else { Err(error) })?;
        }
        Ok(editor.finish().sync()?)
    }

    fn write(&self, files: Vec<(RelPath, Vec<u8>)>) -> Result<()> {
        let mut staged = Vec::new();
        let mut unsynced = Unsynced::default();
        for (path, bytes) in files {
            let file = self.staging.temporary(&path)?;
            file.file.write_all_at(&bytes, 0).with_context(|| format!("cannot write {path}"))?;
            unsynced.add_file(&path, file.file.clone());
            staged.push((file.entry, path));
        }
        unsynced.sync()?;
        Ok(self.publish(&staged)?)
    }

    fn tombstones(&self) -> io::Result<Vec<Id>> {
        Ok(fs::read(self.path(TOMBSTONES))?.as_chunks().0.iter().copied().map(Id).collect())
    }

    fn add_tombstones(&self, ids: &[Id]) -> Result<()> {
        let file = File::options().write(true).open(self.path(TOMBSTONES))?;
        let spell = |ids: &[Id]| ids.iter().flat_map(|id| id.0).collect::<Vec<_>>();
        // An append that was cut short is overwritten.
        let count = file.metadata()?.len() as usize / size_of::<Id>();
        if count > 2 * REMEMBERED_DROPS {
            let all = [&self.tombstones()?[..], ids].concat();
            return self
                .write(vec![(RelPath::new(TOMBSTONES)?, spell(&all[all.len().saturating_sub(REMEMBERED_DROPS)..]))]);
        }
        file.write_all_at(&spell(ids), (count * size_of::<Id>()) as u64)?;
        make_room(&file);
        Ok(file.sync_data()?)
    }

    fn reclaim_partial_puts(&self) {
        let is_nearly_full = self.tree.capacity().is_ok_and(|disk| disk.free_bytes < disk.size_bytes / 10);
        self.staging.reclaim_dirs(if is_nearly_full { Duration::ZERO } else { PARTIAL_LIFE });
    }

    /// The sealed files of a directory, oldest first.
    fn read_all<T: Stored>(&self, dir: &str) -> Result<Vec<T>> {
        let mut files = fs::read_dir(self.path(dir))?.collect::<io::Result<Vec<_>>>()?;
        files.sort_by_cached_key(|file| file.metadata().and_then(|found| found.modified()).ok());
        files.iter().filter_map(|file| read_sealed(&file.path()).transpose()).collect()
    }

    fn inventory(&self) -> Result<Inventory> {
        let names = |dir| {
            fs::read_dir(self.path(dir))?
                .map(|entry| entry.map(|entry| entry.file_name()))
                .collect::<io::Result<Vec<_>>>()
        };
        let PoolDescription { roster, settings } = read_sealed(&self.path(DESCRIPTION))?.unwrap_or_default();
        // An epoch that cannot be read might have been any, so no catalogue is trusted until a recovery.
        let epoch = read_sealed(&self.path(EPOCH))?.map_or(1 << 62, Epoch::count);
        Ok(Inventory {
            epoch,
            roster,
            settings,
            heads: self.read_all(TABLES)?,
            merges: self.read_all(MERGES)?,
            drops: self.read_all(DROPS)?,
            tombstones: self.tombstones()?,
            unconfirmed: names(UNCONFIRMED)?.iter().filter_map(|name| name.to_str()?.parse().ok()).collect(),
            copies: names(SEGMENTS)?.iter().filter_map(|name| CopyName::parse(name.to_str()?)).collect(),
        })
    }
}

impl Disk {
    pub fn is_claimed(dir: &Path) -> bool {
        dir.join(IDENTITY).exists()
    }

    /// A directory without an identity becomes a new worker of `pool`.
    pub fn open(dir: &Path, pool: Option<&str>, name: String, receivers: Receivers) -> Result<OpenedDisk> {
        // A directory of a later release is refused before anything is made in it.
        read_identity(dir)?;
        for name in [SEGMENTS, TABLES, UNCONFIRMED, MERGES, DROPS] {
            DirBuilder::new().recursive(true).mode(0o700).create(dir.join(name))?;
        }
        let tree = Tree::open(dir)?;
        let open = |name| File::options().create(true).truncate(false).write(true).open(dir.join(name));
        let mut epoch = open(EPOCH)?;
        // The tasks of a role that has just stopped may hold it for a moment.
        let is_ours =
            (0..200).any(|_| epoch.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).is_ok());
        ensure!(is_ours, "another ptsd uses it; give each worker its own");
        make_room(&open(TOMBSTONES)?);
        let identity = match read_identity(dir)? {
            Some(identity) => identity,
            None => {
                epoch.write_all(&seal(&Epoch::new(0))).and_then(|()| epoch.sync_all())?;
                let identity = Identity::new(Id(random()?), pool);
                write_atomically(&dir.join(IDENTITY), &serde_json::to_vec(&identity)?, 0o644)?;
                sys::sync_dir(File::open(dir.join(".."))?)?;
                identity
            }
        };
        let files = ShelfFiles { staging: Staging::open(&tree, Owner::Copy)?, tree, epoch };
        let inventory = files.inventory()?;
        let disk = Self { files: files.into(), changing: Arc::default(), receivers: receivers.into(), name };
        Ok(OpenedDisk { disk, id: identity.id.parse()?, pool: identity.pool, inventory })
    }

    pub fn move_to(&self, id: Id, pool: Option<&str>) -> Result<()> {
        let identity = Identity::new(id, pool);
        write_atomically(&self.files.path(IDENTITY), &serde_json::to_vec(&identity)?, 0o644)
    }

    /// False once it was wiped, unmounted or swapped.
    pub fn is_in_place(&self) -> bool {
        self.files.tree.is_in_place() && self.files.staging.is_in_place() && self.files.path(IDENTITY).exists()
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ShelfFiles) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let files = self.files.clone();
        blocking(move || work(&files)).await
    }

    /// Runs `work` after every earlier change. A request whose caller has hung up may have left one running, and
    /// that one must not put an old head over a new one, or name a copy after its retirement.
    async fn change_files(&self, work: impl FnOnce(&ShelfFiles) -> Result<()> + Send + 'static) -> Result<()> {
        let turn = self.changing.clone().lock_owned().await;
        self.with_files(move |files| {
            let _turn = turn;
            work(files)
        })
        .await
    }

    pub(super) fn receivers(&self) -> Arc<Receivers> {
        self.receivers.clone()
    }

    pub(super) async fn open_intake(&self, resume_key: u64) -> Result<Intake> {
        self.with_files(move |files| {
            let dir = files.staging.partial_dir(&resume_key.to_le_bytes()).context("cannot write in POOL_DIR")?;
            files.reclaim_partial_puts();
            Ok(Intake::new(files.tree.clone(), dir))
        })
        .await
    }

    pub(super) async fn reclaim_partial_puts(&self) {
        let files = self.files.clone();
        blocking(move || files.reclaim_partial_puts()).await;
    }

    /// `None` if it is missing, or is not of its size.
    pub(super) async fn open_copy(&self, copy: CopyName) -> Result<Option<File>> {
        self.with_files(move |files| match files.tree.open_file(&place(SEGMENTS, copy)?) {
            Ok((file, stat)) => Ok((stat.size == copy.contents.stored_bytes).then_some(file)),
            Err(error) if error.is_absence() || error.is_io_error() => Ok(None),
            Err(error) => Err(error.into()),
        })
        .await
    }
}

/// Rereads a copy as a `get` would: every frame is decoded and matched against its checksum.
async fn examine(file: File, contents: Contents, on_progress: &dyn Fn(u64)) -> Result<Condition> {
    let read_bytes = Arc::new(AtomicU64::new(0));
    let counter = read_bytes.clone();
    let mut examining = std::pin::pin!(blocking(move || {
        SegmentReader::new(CopyReader::new(file.into()), contents)
            .examine(|bytes| _ = counter.fetch_add(bytes, Relaxed))
    }));
    loop {
        let outcome = tokio::time::timeout(HEARTBEAT, &mut examining).await;
        if let new_bytes @ 1.. = read_bytes.swap(0, Relaxed) {
            on_progress(new_bytes);
        }
        match outcome {
            Ok(Ok(())) => return Ok(Condition::Sound),
            Ok(Err(CopyFault::Damaged)) => return Ok(Condition::Damaged),
            Ok(Err(CopyFault::Miscoded)) => return Ok(Condition::Miscoded),
            Ok(Err(newer @ CopyFault::Newer(_))) => return Err(newer.into()),
            Err(_still_reading) => {}
        }
    }
}

impl Shelf for Disk {
    type World = Net;
    type Staged = StagedEntry;

    async fn gather(
        &self,
        net: &Net,
        wanted: &[Wanted],
        bytes_per_second: Option<u64>,
        on_progress: &dyn Fn(u64),
    ) -> Vec<Result<(StagedEntry, Contents)>> {
        let puller = Puller {
            net,
            receivers: &self.receivers,
            stream_count: Senders::Auto,
            bytes_per_second,
            mover: Some(&self.name),
            on_progress,
        };
        match gather(&puller, self.files.tree.clone(), self.files.staging.clone(), wanted).await {
            Ok(copies) => copies.into_iter().map(|copy| copy.map(|copy| (copy.staged.entry, copy.contents))).collect(),
            Err(error) => wanted.iter().map(|_| Err(anyhow!("{error:#}"))).collect(),
        }
    }

    async fn shelve(&self, staged: Vec<(StagedEntry, CopyName)>) -> Result<()> {
        let placed = staged
            .into_iter()
            .map(|(staged, copy)| Ok((staged, place(SEGMENTS, copy)?)))
            .collect::<Result<Vec<_>>>()?;
        self.change_files(move |files| Ok(files.publish(&placed)?)).await
    }

    async fn examine(&self, copy: CopyName, depth: CheckDepth, on_progress: &dyn Fn(u64)) -> Result<Condition> {
        match self.open_copy(copy).await? {
            None => Ok(Condition::Damaged),
            Some(file) if depth == CheckDepth::Reread => examine(file, copy.contents, on_progress).await,
            Some(_) => Ok(Condition::Sound),
        }
    }

    async fn unlink(&self, copies: Vec<CopyName>) -> Result<()> {
        self.change_files(move |files| {
            // Freeing a file's blocks can be slow, and happens at its last close. The worker need not wait for that.
            let open = |copy: &CopyName| files.tree.open_file(&place(SEGMENTS, copy).ok()?).ok();
            let held: Vec<_> = copies.iter().take(MOST_HELD_FILES).filter_map(open).collect();
            let removed = files.remove(copies.iter().map(|copy| place(SEGMENTS, copy)));
            drop(blocking(move || drop(held)));
            removed
        })
        .await
    }

    async fn save_epoch(&self, epoch: u64) -> Result<()> {
        // The write is in place and within one sector, so it works on a full disk and cannot be torn.
        self.change_files(move |files| {
            Ok(files.epoch.write_all_at(&seal(&Epoch::new(epoch)), 0).and_then(|()| files.epoch.sync_data())?)
        })
        .await
    }

    async fn save(&self, memo: &Memo) -> Result<()> {
        let mut written = Vec::new();
        for head in &memo.heads {
            written.push((place(TABLES, head.table)?, seal(head)));
        }
        for part in &memo.unconfirmed_parts {
            written.push((place(UNCONFIRMED, part)?, Vec::new()));
        }
        if let Some(description) = &memo.description {
            written.push((RelPath::new(DESCRIPTION)?, seal(description)));
        }
        if let Some(merge) = &memo.merge {
            written.push((place(MERGES, merge.part)?, seal(merge)));
        }
        if let Some(head) = &memo.begun_drop {
            written.push((place(DROPS, head.table)?, seal(head)));
        }
        let mut removed = Vec::from_iter(memo.forgotten_tables.iter().map(|table| place(TABLES, table)));
        removed.extend(memo.settled_parts.iter().map(|part| place(UNCONFIRMED, part)));
        removed.extend(memo.forgotten_merges.iter().map(|part| place(MERGES, part)));
        removed.extend(memo.ended_drop.map(|table| place(DROPS, table)));
        let tombstones = memo.tombstones.clone();
        self.change_files(move |files| {
            // The new head comes first, so that a crash never leaves only word of what it replaced.
            files.write(written)?;
            if !tombstones.is_empty() {
                files.add_tombstones(&tombstones)?;
            }
            files.remove(removed.into_iter())
        })
        .await
        .context("cannot write in POOL_DIR")
    }

    fn free_bytes(&self) -> u64 {
        free_bytes(&self.files.tree)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::engine::{Placement, one_shot_config};

    #[tokio::test]
    async fn a_change_waits_for_one_whose_caller_has_gone() {
        let dir = tempfile::tempdir().unwrap();
        let receivers = Receivers::new(&Placement::new(&one_shot_config()).unwrap());
        let disk = Disk::open(dir.path(), None, "worker".into(), receivers).unwrap().disk;
        let (release, released) = std::sync::mpsc::channel();
        let slow_change = disk.change_files(move |files| {
            released.recv()?;
            Ok(files.epoch.write_all_at(&seal(&Epoch::new(1)), 0)?)
        });
        assert!(slow_change.now_or_never().is_none());

        let mut later_change = std::pin::pin!(disk.save_epoch(2));
        assert!(tokio::time::timeout(Duration::from_millis(200), &mut later_change).await.is_err());
        release.send(()).unwrap();
        later_change.await.unwrap();
        assert_eq!(disk.files.inventory().unwrap().epoch, 2);
    }
}
