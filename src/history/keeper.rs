//! Writes a replica's steps, and removes the periods that are too old or in the way. Touches the disk and the clock.
//!
//! A fault here never holds up replication. A version that cannot be saved is noted as lost. If not even that can be
//! written, the history begins anew.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use super::period::{Period, history_dir};
use super::saving::{Displaced, SavePlace};
use super::step::{Change, HEADER_BYTES, Header, Mover, Step, Version};
use crate::io::sys;
use crate::store::{Mount, Tree, stored};
use crate::wire::{RelPath, Timestamp};

/// A period ends after this share of `KEEP_VERSIONS`, or once it holds this share of the disk.
const PERIODS_PER_KEEP: u32 = 24;
const PERIODS_PER_DISK: u64 = 100;
/// The history leaves a twentieth of the disk and of its inodes free, up to these amounts.
const RESERVE_SHARE: u64 = 20;
const MOST_RESERVE_BYTES: u64 = 10 << 30;
const MOST_RESERVE_INODES: u64 = 100_000;
/// The free space is looked at whenever so much more has been saved.
const LOOK_EVERY_BYTES: u64 = 256 << 10;
const WARN_EVERY: Duration = Duration::from_secs(60);

/// The period that is being written.
struct OpenPeriod {
    period: Period,
    steps: Arc<File>,
    end: u64,
    /// The steps and the linked files.
    held_bytes: u64,
    most_bytes: u64,
    reserve_bytes: u64,
    /// Something was saved that is not durable yet.
    has_unsynced: bool,
    has_unsynced_link: bool,
}

#[derive(Default)]
struct KeeperState {
    /// `None` if nothing is to be kept.
    keep: Option<Duration>,
    open: Option<OpenPeriod>,
    /// No two steps or periods have the same time, even if the clock steps back.
    last_time: Timestamp,
    unlooked_bytes: u64,
    /// The sizes of closed periods, by their starts.
    known_bytes: HashMap<Timestamp, u64>,
    warned_at: Option<Instant>,
}

#[derive(Default)]
pub struct History {
    state: Mutex<KeeperState>,
    /// Rises with every write, so that a reader knows when to look again.
    revision: AtomicU64,
}

fn reserve_of(disk_bytes: u64) -> u64 {
    (disk_bytes / RESERVE_SHARE).min(MOST_RESERVE_BYTES)
}

fn ignore_absence(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl OpenPeriod {
    fn sync(&mut self, tree: &Tree) -> io::Result<()> {
        if std::mem::take(&mut self.has_unsynced_link) {
            sys::sync_dir(File::open(self.period.dir(tree))?)?;
        }
        if std::mem::take(&mut self.has_unsynced) { self.steps.sync_data() } else { Ok(()) }
    }

    fn is_in(&self, tree: &Tree) -> bool {
        let inode = |found: io::Result<fs::Metadata>| found.ok().map(|found| found.ino());
        inode(fs::metadata(self.period.steps_path(tree))) == inode(self.steps.metadata())
    }
}

impl KeeperState {
    /// In whole microseconds, which is how times are shown.
    fn next_time(&mut self) -> Timestamp {
        self.last_time =
            Timestamp::from_micros(Timestamp::now().micros().max(self.last_time.micros().saturating_add(1)));
        self.last_time
    }

    fn make_period(&mut self, tree: &Tree, is_masters: bool) -> io::Result<Period> {
        if let Some(mut open) = self.open.take().filter(|open| open.is_in(tree)) {
            open.has_unsynced = true;
            open.sync(tree)?;
        }
        self.last_time = Period::list(tree)?.last().map_or(self.last_time, |last| last.start.max(self.last_time));
        let period = Period { start: self.next_time(), is_masters };
        DirBuilder::new().recursive(true).mode(0o700).create(period.dir(tree))?;
        sys::sync_dir(File::open(history_dir(tree))?)?;
        Ok(period)
    }

    fn open_period(&mut self, tree: &Tree) -> io::Result<&mut OpenPeriod> {
        let period = self.make_period(tree, false)?;
        let steps = Arc::new(File::create_new(period.steps_path(tree))?);
        let disk_bytes = tree.capacity()?.size_bytes;
        let reserve_bytes = reserve_of(disk_bytes);
        let most_bytes = disk_bytes.div_ceil(PERIODS_PER_DISK).max(LOOK_EVERY_BYTES);
        // The new file's name is no more durable than a link's.
        let has_unsynced_link = true;
        let open = OpenPeriod {
            period,
            steps,
            end: 0,
            held_bytes: 0,
            most_bytes,
            reserve_bytes,
            has_unsynced: false,
            has_unsynced_link,
        };
        Ok(self.open.insert(open))
    }

    fn writable_period(&mut self, tree: &Tree) -> io::Result<&mut OpenPeriod> {
        match self.open.take() {
            Some(open) if open.held_bytes < open.most_bytes => Ok(self.open.insert(open)),
            full => {
                self.open = full;
                self.open_period(tree)
            }
        }
    }

    fn remove(&mut self, tree: &Tree, period: Period) -> io::Result<()> {
        self.open.take_if(|open| open.period == period);
        self.known_bytes.remove(&period.start);
        // The name goes first, so that a period that is half removed is never read.
        let doomed = history_dir(tree).join("removing");
        ignore_absence(fs::remove_dir_all(&doomed))?;
        fs::rename(period.dir(tree), &doomed)?;
        fs::remove_dir_all(doomed)
    }

    fn warn(&mut self, line: std::fmt::Arguments<'_>) {
        if self.warned_at.is_none_or(|then| then.elapsed() >= WARN_EVERY) {
            self.warned_at = Some(Instant::now());
            tracing::warn!("{line}");
        }
    }

    fn bytes_of(&mut self, tree: &Tree, period: Period) -> u64 {
        match &self.open {
            Some(open) if open.period == period => open.held_bytes,
            _ => *self.known_bytes.entry(period.start).or_insert_with(|| period.disk_bytes(tree)),
        }
    }

    /// Removes the oldest periods until the reserve is free, and `needed_bytes` too if the history is what lacks them.
    fn give_way(&mut self, tree: &Tree, mut needed_bytes: u64) -> io::Result<()> {
        self.unlooked_bytes = 0;
        let mut periods = None;
        loop {
            let space = rustix::fs::fstatvfs(tree.root())?;
            let free_bytes = space.f_bavail.saturating_mul(space.f_frsize);
            let reserve_bytes = reserve_of(space.f_blocks.saturating_mul(space.f_frsize));
            let has_inodes = space.f_favail >= (space.f_files / RESERVE_SHARE).min(MOST_RESERVE_INODES);
            let has_room = |needed_bytes: u64| has_inodes && free_bytes >= reserve_bytes.saturating_add(needed_bytes);
            if has_room(needed_bytes) {
                return Ok(());
            }
            if periods.is_none() {
                let all = Period::list(tree)?;
                let held_bytes: u64 = all.iter().map(|period| self.bytes_of(tree, *period)).sum();
                periods = Some(all.into_iter());
                // A file that cannot fit anyway must not cost the history.
                if needed_bytes > free_bytes.saturating_add(held_bytes) {
                    needed_bytes = 0;
                    continue;
                }
            }
            let Some(oldest) = periods.as_mut().and_then(Iterator::next) else { return Ok(()) };
            if self.open.as_ref().is_some_and(|open| open.period == oldest && open.held_bytes == 0) {
                return Ok(());
            }
            self.remove(tree, oldest)?;
            self.warn(format_args!(
                "DATA_DIR is short of space, so the history gives up its oldest versions, from {}, before KEEP_VERSIONS is over",
                oldest.start
            ));
        }
    }

    /// Writes steps that save no bytes.
    fn write_plain(&mut self, tree: &Tree, steps: impl Iterator<Item = (Vec<u8>, Change)>) -> Result<()> {
        self.writable_period(tree)?;
        let mut bytes = Vec::new();
        for (path, change) in steps {
            let encoding = stored::encode(&Step { time: self.next_time().into(), path, change });
            bytes.extend(Header::of(0, &encoding));
            bytes.extend(encoding);
        }
        let open = self.writable_period(tree)?;
        open.steps.write_all_at(&bytes, open.end)?;
        open.end += bytes.len() as u64;
        open.held_bytes += bytes.len() as u64;
        Ok(())
    }

    /// Saves an entry, and writes the step that `change` makes of its version.
    fn write_saving(
        &mut self,
        tree: &Tree,
        path: &RelPath,
        displaced: &Displaced<'_>,
        change: impl FnOnce(Version) -> Change,
    ) -> Result<()> {
        let unshared_bytes = displaced.unshared_bytes();
        self.unlooked_bytes = self.unlooked_bytes.saturating_add(unshared_bytes);
        if self.unlooked_bytes >= LOOK_EVERY_BYTES {
            self.give_way(tree, if displaced.is_best_linked(tree) { 0 } else { unshared_bytes })?;
        }
        let open = self.writable_period(tree)?;
        let offset = open.end + HEADER_BYTES as u64;
        let place = SavePlace {
            tree,
            period: open.period,
            steps: &open.steps,
            offset,
            least_free_bytes: open.reserve_bytes / 2,
        };
        let version = match displaced.save(&place) {
            Ok(version) => version,
            Err(error) => {
                open.steps.set_len(open.end)?;
                self.warn(format_args!("the history cannot keep the old version of {}: {error:#}", displaced.path));
                let lost = Version { is_lost: true, ..displaced.outline() };
                return self.write_plain(tree, std::iter::once((path.as_bytes().into(), change(lost))));
            }
        };
        let saved_bytes: u64 = version.saved.iter().map(|piece| piece.end - piece.start).sum();
        open.held_bytes += saved_bytes + version.linked.map_or(0, |_| displaced.found.size);
        open.has_unsynced |= !version.is_prefix_of_next();
        open.has_unsynced_link |= version.linked.is_some();
        let step = Step { time: self.next_time().into(), path: path.as_bytes().into(), change: change(version) };
        let encoding = stored::encode(&step);
        let header = Header::of(saved_bytes, &encoding);
        let Some(open) = &mut self.open else { return Ok(()) };
        if saved_bytes == 0 {
            open.steps.write_all_at(&[&header[..], &encoding].concat(), open.end)?;
        } else {
            // The header comes last, because it makes the step readable.
            open.steps.write_all_at(&encoding, offset + saved_bytes)?;
            open.steps.write_all_at(&header, open.end)?;
        }
        open.end = offset + saved_bytes + encoding.len() as u64;
        open.held_bytes += (HEADER_BYTES + encoding.len()) as u64;
        Ok(())
    }

    /// A step is missing, so no earlier moment can be restored truly.
    fn begin_anew(&mut self, tree: &Tree, error: &anyhow::Error) {
        self.open = None;
        self.known_bytes.clear();
        let _ = fs::remove_dir_all(history_dir(tree));
        self.warn(format_args!("cannot write the history ({error:#}), so it begins anew"));
    }

    fn expire(&mut self, tree: &Tree, keep: Duration) -> io::Result<()> {
        let is_over = |open: &OpenPeriod| open.end > 0 && open.period.start.age() >= keep / PERIODS_PER_KEEP;
        if self.open.as_ref().is_some_and(|open| is_over(open) && open.is_in(tree)) {
            self.open_period(tree)?;
        }
        for pair in Period::list(tree)?.windows(2).take_while(|pair| pair[1].start.age() >= keep) {
            self.remove(tree, pair[0])?;
        }
        Ok(())
    }
}

impl History {
    pub fn set_keep(&self, keep: Option<Duration>) {
        self.state.lock().keep = keep.filter(|keep| !keep.is_zero());
    }

    pub(super) fn revision(&self) -> u64 {
        self.revision.load(SeqCst)
    }

    fn write(&self, tree: &Tree, state: &mut KeeperState, write: impl Fn(&mut KeeperState) -> Result<()>) {
        if state.keep.is_none() {
            return;
        }
        if let Err(error) = write(state) {
            state.begin_anew(tree, &error);
        }
        self.revision.fetch_add(1, SeqCst);
    }

    /// Call before a session changes the replica.
    pub fn begin(&self, tree: &Tree) {
        self.write(tree, &mut self.state.lock(), |state| {
            state.open.take_if(|open| !open.is_in(tree));
            Ok(state.writable_period(tree).map(drop)?)
        });
    }

    /// Call before these paths, at which nothing is, are made.
    pub fn note_created(&self, tree: &Tree, paths: &[&RelPath]) {
        if !paths.is_empty() {
            let steps = || paths.iter().map(|path| (path.as_bytes().into(), Change::Created));
            self.write(tree, &mut self.state.lock(), |state| state.write_plain(tree, steps()));
        }
    }

    /// Call before the entry is changed, replaced or deleted.
    pub fn note_displaced(&self, tree: &Tree, displaced: &Displaced<'_>) {
        self.write(tree, &mut self.state.lock(), |state| {
            state.write_saving(tree, displaced.path, displaced, Change::Displaced)
        });
    }

    /// Runs `rename`, which moves an entry, perhaps over a `victim`.
    pub fn note_move<E>(
        &self,
        tree: &Tree,
        [from, to]: [&RelPath; 2],
        mover: Mover,
        victim: Option<&Displaced<'_>>,
        rename: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let state = &mut self.state.lock();
        let moved = |victim| Change::Moved { to: to.as_bytes().into(), mover, victim };
        let only = |change| std::iter::once((from.as_bytes().to_vec(), change));
        self.write(tree, state, |state| match victim {
            Some(victim) => state.write_saving(tree, from, victim, |version| moved(Some(version))),
            None => state.write_plain(tree, only(moved(None))),
        });
        let renamed = rename();
        if renamed.is_err() {
            self.write(tree, state, |state| state.write_plain(tree, only(Change::NotMoved)));
        }
        self.revision.fetch_add(1, SeqCst);
        renamed
    }

    /// Makes the saved bytes durable. Steps that save none are left to the kernel.
    pub fn sync(&self, tree: &Tree) {
        let mut state = self.state.lock();
        if let Some(open) = state.open.as_mut().filter(|open| open.has_unsynced)
            && let Err(error) = open.sync(tree)
        {
            state.begin_anew(tree, &error.into());
        }
    }

    /// Call before so many bytes are written at `path`.
    pub fn make_room(&self, tree: &Tree, path: &RelPath, needed_bytes: u64) {
        // Giving way would free nothing on another volume.
        let mount = tree.nearest_dir_above(path).ok().and_then(|(_, dir)| Mount::of(dir).ok());
        if mount != Mount::of(tree.root()).ok() {
            return;
        }
        // Whoever needs the room reports its lack.
        let _ = self.state.lock().give_way(tree, needed_bytes);
    }

    /// Removes what is too old or in the way. Call it about once a second.
    pub fn tidy(&self, tree: &Tree, is_master: bool) -> io::Result<()> {
        let mut state = self.state.lock();
        let Some(keep) = state.keep else {
            state.open = None;
            return ignore_absence(fs::remove_dir_all(history_dir(tree)));
        };
        match Period::list(tree)?[..] {
            [] => return Ok(()),
            [only] if is_master && only.is_masters => return fs::remove_dir_all(history_dir(tree)),
            [.., last] if is_master && !last.is_masters => drop(state.make_period(tree, true)?),
            _ => {}
        }
        state.expire(tree, keep)?;
        state.give_way(tree, 0)
    }
}
