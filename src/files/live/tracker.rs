//! Offers one file to one subordinate in the cheapest way that the memory of it allows. Reads the file.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::memory::{POLL_EVERY, POLL_REST_MULTIPLE, PageMemory, SentFile};
use super::snapshot::{Snapshot, has_changes};
use crate::engine::origin::{Origin, Renewal, Sharing, Spoil};
use crate::files::origin::{Coverage, FileOrigin, Follower, Retry};
use crate::files::pages::PageTable;
use crate::session::Treatment;
use crate::store::attributes::read_xattrs;
use crate::store::{stat_of, stored, writers};
use crate::wire::control::{Action, FileOffer, Tracked};
use crate::wire::{Attributes, CHUNK_BYTES, Stat};

/// What one snapshot may hold, and all of a subordinate's together.
const MOST_CHANGED_BYTES: u64 = 16 << 20;
const MOST_SNAPSHOT_BYTES: u64 = 64 << 20;
/// A file at rest is compared with its replica instead if more has changed than this, and than one part in so many.
/// That costs the subordinate a read, and sends less than whole pages.
const FEW_BYTES: u64 = 256 << 10;
const PARTS: u64 = 1000;
/// A snapshot is followed by a rest as long as itself, up to this.
const LONGEST_REST: Duration = Duration::from_millis(10);
const SUSPECTED_APPENDS: u8 = 16;
/// Shorter appends are a log's, whose pages are not worth hashing.
const LEAST_RECORDED_APPEND_BYTES: u64 = 64 << 10;

pub type Offered = (Arc<dyn Origin>, Action);

/// What only the master knows about a file. Each call may look at the disk.
pub trait Surroundings: Send + Sync {
    /// Whether the file is a database with a journal beside it, or that journal.
    fn has_partner(&self) -> bool;

    /// Opens the file wherever it is by now. `None` if it is gone.
    fn reopen(&self) -> Option<File>;
}

/// A file as one subordinate gets it.
#[derive(Clone)]
pub struct TrackedFile {
    pub memory: Arc<PageMemory>,
    pub lineage: u64,
    pub under_default_acl: bool,
    /// The subordinate has an earlier state of this very inode, even if the memory does not say so.
    pub was_written_in_place: bool,
    /// On a relay, the version that its master gave the file as it is now.
    pub given_version: Option<u64>,
    pub surroundings: Arc<dyn Surroundings>,
}

#[derive(Clone)]
pub struct Tracker {
    pub of: TrackedFile,
    pub file: Arc<File>,
}

fn label_for(version: u64) -> u64 {
    // The keys of a new `RandomState` are random.
    if version == 0 { RandomState::new().hash_one(()).max(1) } else { version }
}

impl Tracker {
    fn last_sent(&self, stat: &Stat) -> Option<SentFile> {
        self.of.memory.get(self.of.lineage).filter(|sent| sent.inode == stat.inode)
    }

    /// Offers a file that was rewritten, up to `most_bytes` unless it is a snapshot.
    pub fn whole(&self, stat: Stat, most_bytes: u64, at_rest: bool) -> io::Result<Offered> {
        if let Some(offered) = self.last_sent(&stat).map(|sent| self.changes(&stat, sent)).transpose()?.flatten() {
            return Ok(offered);
        }
        self.compared(stat, most_bytes, at_rest)
    }

    /// Offers one of `WHOLE_FILES`, which is never followed page by page.
    pub fn finished(&self, stat: Stat) -> io::Result<Offered> {
        self.of.memory.forget(self.of.lineage);
        let scope = Coverage::FirstBytes(stat.size);
        let (origin, offer) = FileOrigin::whole(self.file.clone(), stat, scope, true, self.of.under_default_acl)?;
        let version = self.of.given_version.unwrap_or(offer.version);
        Ok((Arc::new(origin), Action::File(FileOffer { version, is_whole: true, ..offer })))
    }

    /// Offers a file for the subordinate to compare with its own.
    fn compared(&self, stat: Stat, most_bytes: u64, at_rest: bool) -> io::Result<Offered> {
        let scope = Coverage::FirstBytes(most_bytes);
        let (origin, mut offer) =
            FileOrigin::whole(self.file.clone(), stat, scope, at_rest, self.of.under_default_acl)?;
        offer.version = self.of.given_version.unwrap_or(offer.version);
        let table = self.follow(&stat, &mut offer, Retry::Strict);
        Ok((Arc::new(origin.followed_by(Arc::new(self.clone()), table)), Action::File(offer)))
    }

    /// Offers bytes that were appended. A file that is overwritten as well gets a snapshot instead.
    pub fn tail(&self, stat: Stat, range: Range<u64>, sharing: u64) -> io::Result<Offered> {
        let sent = self.last_sent(&stat);
        let suspected = sent.clone().filter(|sent| sent.suspected_appends > 0);
        if let Some(offered) = suspected.map(|sent| self.changes(&stat, sent)).transpose()?.flatten() {
            return Ok(offered);
        }
        let table = sent.and_then(|sent| self.note_append(sent, &range));
        let (origin, action) =
            FileOrigin::tail(self.file.clone(), stat, range.clone(), sharing, self.of.under_default_acl)?;
        if action.is_brief()
            && let Ok(bytes) = origin.read_now(range.clone())
        {
            let brief = BriefAppend { of: self.of.clone(), inode: stat.inode, from: range.start, bytes, sharing };
            return Ok((Arc::new(brief), action));
        }
        Ok((Arc::new(origin.followed_by(Arc::new(self.clone()), table)), action))
    }

    /// Returns the table in which to record the appended pages, if that is worth it.
    fn note_append(&self, sent: SentFile, range: &Range<u64>) -> Option<Arc<Mutex<PageTable>>> {
        let mut table = sent.table.lock();
        let old_bytes = table.memory_bytes();
        if !range.is_empty() {
            table.dispute(range);
        }
        let is_recorded = range.end - range.start >= LEAST_RECORDED_APPEND_BYTES && range.start >= table.size;
        let is_recorded = is_recorded && table.resize(range.end);
        let added_bytes = table.memory_bytes() - old_bytes;
        drop(table);
        // A log is not read again for each line.
        let poll_at = sent.poll_at.filter(|_| sent.is_torn || range.is_empty());
        let table = is_recorded.then(|| sent.table.clone());
        self.of.memory.set(self.of.lineage, SentFile { poll_at, may_overlap: false, ..sent }, added_bytes);
        table
    }

    /// `None` if too much has changed.
    fn changes(&self, stat: &Stat, sent: SentFile) -> io::Result<Option<Offered>> {
        std::thread::sleep(sent.rests_until.saturating_duration_since(Instant::now()));
        let started = Instant::now();
        let room =
            MOST_SNAPSHOT_BYTES.saturating_sub(self.of.memory.snapshot_bytes.load(Relaxed)).min(MOST_CHANGED_BYTES);
        let is_closed = writers::has_writer(&self.file) == Some(false);
        let most_bytes = if is_closed { room.min(FEW_BYTES.max(stat.size / PARTS)) } else { room };
        let had_partner = self.of.surroundings.has_partner();
        let table = sent.table.lock().clone();
        let old_bytes = table.memory_bytes();
        let snapshot = match Snapshot::take(&self.file, table, most_bytes) {
            Ok(Some(snapshot)) => snapshot,
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => return Ok(None),
        };
        let Snapshot { stat, table, changed_pages, changed_bytes, is_quiet, .. } = snapshot;
        let may_outrun_partner = if changed_bytes == 0 { sent.is_torn && !sent.has_settled } else { !is_quiet };
        let is_torn = snapshot.is_torn || (may_outrun_partner && (had_partner || self.of.surroundings.has_partner()));
        let version = if is_quiet && !is_torn { stored::version_of(&stat) } else { 0 };
        let label = label_for(version);
        let offer = FileOffer {
            attributes: Attributes {
                meta: stat.meta,
                xattrs: read_xattrs(&self.file)?,
                under_default_acl: self.of.under_default_acl,
            },
            size: stat.size,
            size_now: stat.size,
            version,
            is_eager: true,
            tracked: Some(Tracked { label, changes_since: Some(sent.label), is_in_place: true, is_torn }),
            ..FileOffer::default()
        };
        let now = Instant::now();
        let added_bytes = table.memory_bytes() - old_bytes;
        let sent = SentFile {
            inode: stat.inode,
            label,
            table: Arc::new(table.into()),
            sent_at: now,
            poll_at: (version == 0).then_some(now + POLL_EVERY),
            rests_until: now + (now - started).min(LONGEST_REST),
            is_torn,
            has_settled: false,
            may_overlap: changed_bytes <= FEW_BYTES,
            suspected_appends: if snapshot.was_overwritten {
                SUSPECTED_APPENDS
            } else {
                sent.suspected_appends.saturating_sub(1)
            },
        };
        self.of.memory.set(self.of.lineage, sent, added_bytes);
        Ok(Some((Arc::new(ChangedPages::new(self.clone(), changed_pages)), Action::File(offer))))
    }

    /// Reads a file that may be written without the kernel's reporting it. Returns whether it should be offered again.
    ///
    /// `has_partner_settled` is asked only about a file that went out torn.
    pub fn poll(&self, has_partner_settled: impl FnOnce() -> bool) -> io::Result<bool> {
        let started = Instant::now();
        let stat = stat_of(&self.file)?;
        let Some(sent) = self.last_sent(&stat) else {
            self.of.memory.forget(self.of.lineage);
            return Ok(false);
        };
        let was_quiet = writers::is_quiet(&self.file, &stat);
        let table = sent.table.lock().clone();
        // The watcher hears of a new size.
        let has_changes = (stat.size == table.size || sent.is_torn) && has_changes(&self.file, &table)?;
        let has_settled = sent.is_torn && !has_changes && has_partner_settled();
        let rest = POLL_EVERY.max(started.elapsed() * POLL_REST_MULTIPLE);
        self.of.memory.update(self.of.lineage, sent.label, |sent| {
            sent.poll_at = (has_changes || sent.is_torn || !was_quiet).then(|| Instant::now() + rest);
            sent.has_settled = has_settled;
        });
        Ok(has_changes || has_settled)
    }
}

impl Follower for Tracker {
    fn follow(&self, stat: &Stat, offer: &mut FileOffer, retry: Retry) -> Option<Arc<Mutex<PageTable>>> {
        let last_sent = self.last_sent(stat);
        let may_be_written = offer.version == 0 && writers::has_writer(&self.file) != Some(false);
        let is_torn =
            retry == Retry::Tolerant || (may_be_written && offer.size > 0 && self.of.surroundings.has_partner());
        let is_worth_it = is_torn || may_be_written || last_sent.is_some() || offer.size > CHUNK_BYTES;
        let label = label_for(offer.version);
        let table = is_worth_it.then(|| PageTable::new(offer.size)).flatten();
        if table.is_some() || is_torn {
            let is_in_place = last_sent.is_some() || self.of.was_written_in_place;
            offer.tracked = Some(Tracked { label, changes_since: None, is_in_place, is_torn });
        }
        let Some(table) = table else {
            self.of.memory.forget(self.of.lineage);
            return None;
        };
        let added_bytes = table.memory_bytes();
        let table = Arc::new(Mutex::new(table));
        let now = Instant::now();
        let sent = SentFile {
            inode: stat.inode,
            label,
            table: table.clone(),
            sent_at: now,
            poll_at: (is_torn || may_be_written).then_some(now + POLL_EVERY),
            rests_until: now,
            is_torn,
            has_settled: false,
            may_overlap: false,
            suspected_appends: if retry == Retry::Tolerant { SUSPECTED_APPENDS } else { 0 },
        };
        self.of.memory.set(self.of.lineage, sent, added_bytes);
        Some(table)
    }
}

/// A few appended bytes, read at once. The file is closed meanwhile, so thousands can be under way.
struct BriefAppend {
    of: TrackedFile,
    inode: u64,
    from: u64,
    bytes: Vec<u8>,
    sharing: u64,
}

impl Origin for BriefAppend {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        self.bytes.read(offset.checked_sub(self.from).ok_or(Spoil::Changed)?, bytes)
    }

    fn sharing(&self) -> Sharing<'_> {
        Sharing::Recent(self.sharing)
    }

    /// The subordinate lacks the bytes before these, so the file is compared up to their end.
    fn renew(&self, _failed: &Action) -> Result<Renewal, Spoil> {
        let end = self.from + self.bytes.len() as u64;
        if let Some(file) = self.of.surroundings.reopen()
            && let stat = stat_of(&file)?
            // A file that was replaced or cut short has its own place in the order.
            && stat.inode == self.inode
            && stat.size >= end
        {
            let (origin, action) = Tracker { of: self.of.clone(), file: Arc::new(file) }.compared(stat, end, false)?;
            return Ok(Renewal { action, origin: Some(origin) });
        }
        Ok(Renewal { action: Action::Missed, origin: None })
    }
}

/// A snapshot's pages as an origin.
struct ChangedPages {
    tracker: Tracker,
    /// Neighbouring pages are joined. Each run has its offset.
    runs: Vec<(u64, Vec<u8>)>,
}

impl ChangedPages {
    fn new(tracker: Tracker, pages: impl IntoIterator<Item = (u64, Vec<u8>)>) -> Self {
        let mut runs = Vec::<(u64, Vec<u8>)>::new();
        for (offset, page) in pages {
            match runs.last_mut().filter(|(start, run)| *start + run.len() as u64 == offset) {
                Some((_, run)) => run.extend(page),
                None => runs.push((offset, page)),
            }
        }
        let pages = Self { tracker, runs };
        pages.tracker.of.memory.snapshot_bytes.fetch_add(pages.held_bytes(), Relaxed);
        pages
    }

    fn held_bytes(&self) -> u64 {
        self.runs.iter().map(|(_, run)| run.len() as u64).sum()
    }

    fn run_ending_after(&self, offset: u64) -> Option<&(u64, Vec<u8>)> {
        self.runs.get(self.runs.partition_point(|(start, run)| start + run.len() as u64 <= offset))
    }
}

impl Drop for ChangedPages {
    fn drop(&mut self) {
        self.tracker.of.memory.snapshot_bytes.fetch_sub(self.held_bytes(), Relaxed);
    }
}

impl Origin for ChangedPages {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        let (start, run) = self.run_ending_after(offset).ok_or(Spoil::Changed)?;
        run.read(offset.checked_sub(*start).ok_or(Spoil::Changed)?, bytes)
    }

    fn data_after(&self, offset: u64) -> Option<Range<u64>> {
        self.run_ending_after(offset).map(|(start, run)| *start..start + run.len() as u64)
    }

    fn gaps(&self) -> Treatment {
        Treatment::Keep
    }

    /// The subordinate does not have the bytes that these changes are to, so the file is compared.
    fn renew(&self, _failed: &Action) -> Result<Renewal, Spoil> {
        let (origin, action) = self.tracker.compared(stat_of(&self.tracker.file)?, u64::MAX, false)?;
        Ok(Renewal { action, origin: Some(origin) })
    }
}
