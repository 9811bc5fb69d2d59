//! A file as the engine's origin: what was promised about it, and whether that still holds.
//!
//! This module only reads the file. Every piece is checked against the offer, so two versions never mix.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::pages::{PageTable, page_hash};
use super::readings::Readings;
use super::target::sketch_of;
use crate::delta::LEAST_TWIN_BYTES;
use crate::engine::origin::{Origin, OriginPiece, Permission, ReadableFile, Renewal, Sharing, Spoil};
use crate::io::{Buffer, PAGE_BYTES};
use crate::store::attributes::read_xattrs;
use crate::store::{FileSystem, cache, content, stat_of, stored, writers};
use crate::wire::control::{Action, FileOffer};
use crate::wire::{Attributes, CHUNK_BYTES, Hash, Stat};

/// Past this many stretches of data, the smallest holes are read as zeros.
const MOST_DATA_RANGES: usize = 1 << 16;

/// How much of a file an offer is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// All of one version, because nothing will send later changes.
    Everything,
    /// At most this many bytes. What is added later has its own place in an order.
    FirstBytes(u64),
}

/// What earlier attempts at [`Coverage::Everything`] saw the file do.
enum EarlierAttempts {
    Nothing,
    /// The file grew after these pieces were read. If they are still there when it has grown again, it is a
    /// log, and a prefix is the best that can be had.
    Grew(Readings),
    Rewritten,
}

/// Whether an attempt goes on when the file is written meanwhile.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Retry {
    Strict,
    /// Earlier attempts met writes to a small part of the file, and the follower will mend what this one misses.
    Tolerant,
}

/// Sends a file's later changes.
pub(super) trait Follower: Send + Sync {
    /// Hears of each attempt at the whole file, and completes its offer. Returns a table for the pages that are read.
    fn follow(&self, stat: &Stat, offer: &mut FileOffer, retry: Retry) -> Option<Arc<Mutex<PageTable>>>;
}

/// The hashes of a few places in a file.
struct Sample(Vec<u64>);

impl Sample {
    const PLACES: u64 = 32;

    fn of(file: &File, size: u64) -> io::Result<Self> {
        let mut bytes = vec![0; (size / Self::PLACES).min(512) as usize];
        let hash_place =
            |place| content::read_into(file, place * (size / Self::PLACES), &mut bytes).map(|()| page_hash(&bytes));
        (0..Self::PLACES).map(hash_place).collect::<io::Result<_>>().map(Self)
    }

    fn is_mostly_like(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).filter(|(ours, theirs)| ours == theirs).count() * 4 >= self.0.len() * 3
    }
}

pub struct FileOrigin {
    file: ReadableFile,
    stat: Stat,
    /// `None` for appended bytes.
    scope: Option<Coverage>,
    /// `None` if there are no holes.
    data: Option<Vec<Range<u64>>>,
    /// The guard of the file's first so many bytes.
    guard: Option<(u64, Hash)>,
    /// An unchanged stat proves unchanged bytes.
    trusts_stat: bool,
    history: EarlierAttempts,
    readings: Mutex<Readings>,
    is_confirmed: AtomicBool,
    /// Once set, no piece of this attempt is sent.
    spoiled: OnceLock<Spoil>,
    /// Files with the same non-zero value may share frames.
    sharing: u64,
    follower: Option<Arc<dyn Follower>>,
    table: Option<Arc<Mutex<PageTable>>>,
    retry: Retry,
    /// Taken when the last attempt was spoiled, over a file of this size.
    sample: Option<(u64, Sample)>,
}

fn map_data(file: &File, range: Range<u64>) -> io::Result<Option<Vec<Range<u64>>>> {
    if range.end - range.start < PAGE_BYTES as u64 {
        return Ok(None);
    }
    let mut ranges: Vec<Range<u64>> = Vec::new();
    let mut smallest_hole = PAGE_BYTES as u64;
    for data in content::data_ranges(file, range.clone()) {
        ranges.push(data?);
        while ranges.len() > MOST_DATA_RANGES {
            smallest_hole *= 2;
            ranges.dedup_by(|next, kept| {
                let joined = next.start - kept.end < smallest_hole;
                if joined {
                    kept.end = next.end;
                }
                joined
            });
        }
    }
    let has_holes = smallest_hole > PAGE_BYTES as u64 || ranges != [range];
    Ok(has_holes.then_some(ranges))
}

/// A piece that is all of its file has no others to agree with.
fn is_lone(piece: &OriginPiece) -> bool {
    piece.range == piece.wanted && piece.range.start == 0
}

impl FileOrigin {
    fn new(file: Arc<File>, stat: Stat, scope: Option<Coverage>, data: Option<Vec<Range<u64>>>) -> Self {
        Self {
            file: ReadableFile::new(file),
            stat,
            scope,
            data,
            guard: None,
            trusts_stat: false,
            history: EarlierAttempts::Nothing,
            readings: Mutex::default(),
            is_confirmed: AtomicBool::new(false),
            spoiled: OnceLock::new(),
            sharing: 0,
            follower: None,
            table: None,
            retry: Retry::Strict,
            sample: None,
        }
    }

    pub(super) fn followed_by(self, follower: Arc<dyn Follower>, table: Option<Arc<Mutex<PageTable>>>) -> Self {
        Self { follower: Some(follower), table, ..self }
    }

    fn attributes(&self, under_default_acl: bool) -> io::Result<Attributes> {
        Ok(Attributes { meta: self.stat.meta, xattrs: read_xattrs(&self.file.cached)?, under_default_acl })
    }

    /// Offers a file from its start. One that is not `at_rest` has just changed, and may well grow.
    pub fn whole(
        file: Arc<File>,
        stat: Stat,
        scope: Coverage,
        at_rest: bool,
        under_default_acl: bool,
    ) -> io::Result<(Self, FileOffer)> {
        if stat.size == 0 && file.read_at(&mut [0], 0)? > 0 && stat_of(&file)?.size == 0 {
            return Err(io::Error::other("it has contents but no size, as in /proc; copy it to a file first"));
        }
        let is_large = stat.size > CHUNK_BYTES;
        if is_large {
            cache::stop_readahead(&file);
            // Cheaper than reading it all a second time.
            std::thread::sleep(writers::CLOCK_TICK.saturating_sub(stat.ctime.age()));
        }
        let file_system = FileSystem::of(&file);
        // A copy has no use for a small file's version unless it can remember it, and the proof may cost a sync.
        let needs_version = is_large || scope != Coverage::Everything || file_system == FileSystem::Disk;
        let is_quiet = at_rest && needs_version && writers::is_quiet(&file, &stat);
        let version = if is_quiet { stored::version_of(&stat) } else { 0 };
        let data = map_data(&file, 0..stat.size)?;
        let mut source = Self::new(file, stat, Some(scope), data);
        source.sharing = version;
        source.trusts_stat = is_quiet && writers::times_show_every_mapping(file_system);
        if is_large || !at_rest {
            source.guard = Some((stat.size, content::guard(&source.file.cached, stat.size)?));
        }
        let offer = FileOffer {
            attributes: source.attributes(under_default_acl)?,
            size: if let Coverage::FirstBytes(most) = scope { stat.size.min(most) } else { stat.size },
            size_now: stat.size,
            sparse: source.data.is_some(),
            version,
            is_eager: false,
            sketch: (stat.size >= LEAST_TWIN_BYTES).then(|| sketch_of(&source.file.cached)).transpose()?.map(Box::new),
            is_memorable: is_quiet && scope == Coverage::Everything && file_system.has_faithful_ctime(),
            tracked: None,
            is_whole: false,
            is_linked: false,
            link: None,
        };
        Ok((source, offer))
    }

    /// Offers bytes that were appended. `sharing` names the file between two rewrites.
    pub fn tail(
        file: Arc<File>,
        stat: Stat,
        range: Range<u64>,
        sharing: u64,
        under_default_acl: bool,
    ) -> io::Result<(Self, Action)> {
        let guard = content::guard(&file, range.start)?;
        let data = map_data(&file, range.clone())?;
        let source = Self { guard: Some((range.start, guard)), sharing, ..Self::new(file, stat, None, data) };
        let action = Action::Append {
            attributes: source.attributes(under_default_acl)?,
            from: range.start,
            size: range.end,
            sparse: source.data.is_some(),
            guard,
        };
        Ok((source, action))
    }

    /// Reads and checks appended bytes ahead of their turn.
    pub(super) fn read_now(&self, range: Range<u64>) -> Result<Vec<u8>, Spoil> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        content::read_into(&self.file.cached, range.start, &mut bytes)?;
        self.look_for_changes(true).map(|()| bytes)
    }

    fn offer_again(&self, failed: &Action) -> io::Result<Renewal> {
        let stat = stat_of(&self.file.cached)?;
        let has_grown = stat.size > self.stat.size;
        let is_whole = matches!(failed, Action::File(offer) if offer.is_whole);
        let (scope, attributes) = match failed {
            // A writer has the file again, and its close will have a place of its own in the order.
            _ if is_whole && !stat.has_contents_of(&self.stat) => {
                return Ok(Renewal { action: Action::Missed, origin: None });
            }
            // The file was cut short, which has its own place in the order, perhaps after a copy was made.
            Action::Append { size, .. } if stat.size < *size => {
                return Ok(Renewal { action: Action::Missed, origin: None });
            }
            Action::Append { size, attributes, .. } => (Coverage::FirstBytes(*size), attributes),
            Action::File(offer) if self.scope == Some(Coverage::Everything) => {
                (Coverage::Everything, &offer.attributes)
            }
            // What was appended meanwhile has its own place too.
            Action::File(offer) => {
                (Coverage::FirstBytes(if has_grown { offer.size } else { u64::MAX }), &offer.attributes)
            }
            _ => return Ok(Renewal { action: Action::Missed, origin: None }),
        };
        let history = match (&self.history, self.spoiled.get()) {
            (EarlierAttempts::Rewritten, _) => EarlierAttempts::Rewritten,
            (_, Some(Spoil::Grew)) if has_grown => EarlierAttempts::Grew(self.readings.lock().clone()),
            _ if stat == self.stat => EarlierAttempts::Nothing,
            _ => EarlierAttempts::Rewritten,
        };
        let follower = self.follower.clone();
        let is_overwritten = follower.is_some() && self.is_spoiled() && stat.size >= self.stat.size;
        let sample = match &self.sample {
            _ if !is_overwritten => None,
            Some((size, _)) => Some((*size, Sample::of(&self.file.cached, *size)?)),
            None => Some((stat.size, Sample::of(&self.file.cached, stat.size)?)),
        };
        let is_patched =
            sample.as_ref().zip(self.sample.as_ref()).is_some_and(|(now, then)| now.1.is_mostly_like(&then.1));
        let retry = if is_patched { Retry::Tolerant } else { Retry::Strict };
        let (fresh, mut offer) =
            Self::whole(self.file.cached.clone(), stat, scope, false, attributes.under_default_acl)?;
        // A twin that keeps changing would spoil every attempt.
        offer.sketch = None;
        offer.is_whole = is_whole;
        offer.is_linked = matches!(failed, Action::File(offer) if offer.is_linked);
        let table = follower.as_ref().and_then(|follower| follower.follow(&stat, &mut offer, retry));
        let origin = Self { history, follower, table, retry, sample, ..fresh };
        Ok(Renewal { action: Action::File(offer), origin: Some(Arc::new(origin)) })
    }

    fn spoil(&self, why: Spoil) {
        let _ = self.spoiled.set(why);
    }

    fn is_spoiled(&self) -> bool {
        self.spoiled.get().is_some()
    }

    /// Reads a file that is a single piece a second time, while it is still cached. A write through a
    /// mapping can tear one read and leave no other trace.
    fn compare_with_second_read(&self, piece: &OriginPiece, first: &[u8]) -> Result<(), Spoil> {
        if self.scope.is_none() || self.trusts_stat || !is_lone(piece) || first.is_empty() {
            return Ok(());
        }
        let second = &mut Buffer::take()[..first.len()];
        self.file.read(piece.range.start, second)?;
        if second != first {
            self.spoil(Spoil::Changed);
        }
        Ok(())
    }

    /// Whether the bytes on offer may be sent although the file has more by now.
    fn may_be_a_prefix(&self) -> bool {
        self.scope != Some(Coverage::Everything) || matches!(self.history, EarlierAttempts::Grew(_))
    }

    fn look_for_changes(&self, is_last_look: bool) -> Result<(), Spoil> {
        let mut now = stat_of(&self.file.cached)?;
        if now == self.stat {
            return Ok(());
        }
        if now.size == self.stat.size && self.scope.is_some() {
            now = writers::stat_after_write(&self.file.cached)?;
        }
        // A chmod or a chown explains a new ctime. Otherwise it may be a write whose mtime was put back.
        let only_attributes = now.meta != self.stat.meta && now.meta.mtime == self.stat.meta.mtime;
        let has_grown = now.size > self.stat.size;
        if now.size < self.stat.size || !(has_grown || only_attributes || self.scope.is_none()) {
            return Err(Spoil::Changed);
        }
        match self.guard {
            Some((size, guard)) if content::guard(&self.file.cached, size)? != guard => Err(Spoil::Changed),
            None if has_grown => Err(Spoil::Grew),
            _ if has_grown && is_last_look && !self.may_be_a_prefix() => Err(Spoil::Grew),
            _ => Ok(()),
        }
    }

    fn check_readings(&self, wanted: &Range<u64>) -> Result<(), Spoil> {
        let now = stat_of(&self.file.cached)?;
        if now == self.stat && self.trusts_stat {
            return Ok(());
        }
        let has_grown = now.size > self.stat.size;
        // The sink had the bytes before `wanted` from an earlier transfer, and only the stat vouched for them.
        if (has_grown && !self.may_be_a_prefix()) || (now != self.stat && wanted.start > 0) {
            return Err(if has_grown { Spoil::Grew } else { Spoil::Changed });
        }
        let earlier = match &self.history {
            EarlierAttempts::Grew(earlier) if has_grown && self.scope == Some(Coverage::Everything) => Some(earlier),
            _ => None,
        };
        let readings = self.readings.lock().clone();
        if readings.is_still_in(&self.file.cached, earlier)? { Ok(()) } else { Err(Spoil::Changed) }
    }
}

impl Origin for FileOrigin {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        self.file.read(offset, bytes)
    }

    fn file(&self) -> Option<(&ReadableFile, u64)> {
        Some((&self.file, 0))
    }

    fn data_after(&self, offset: u64) -> Option<Range<u64>> {
        match &self.data {
            None => Some(0..u64::MAX),
            Some(ranges) => ranges.get(ranges.partition_point(|range| range.end <= offset)).cloned(),
        }
    }

    fn sharing(&self) -> Sharing<'_> {
        if self.sharing == 0 { Sharing::Never } else { Sharing::Recent(self.sharing) }
    }

    /// Fails as soon as a look shows that the piece cannot belong with the others of this attempt.
    fn check_read(&self, piece: &OriginPiece, cached: Option<&[u8]>) -> Result<(), Spoil> {
        if self.retry == Retry::Tolerant {
            return Ok(());
        }
        if let Some(first) = cached {
            self.compare_with_second_read(piece, first)?;
        }
        if !self.is_spoiled()
            && let Err(why) = self.look_for_changes(is_lone(piece))
        {
            self.spoil(why);
        }
        self.spoiled.get().cloned().map_or(Ok(()), Err)
    }

    fn note_read(&self, piece: &OriginPiece, bytes: &[u8]) {
        if let Some(table) = &self.table {
            PageTable::record(table, piece.range.clone(), bytes);
        }
    }

    /// Holds the file's last piece back until all of them are known to be of one version.
    fn note_packed(&self, piece: &OriginPiece, hash: Option<Hash>) -> Permission {
        let mut is_last = false;
        if self.scope.is_some() && self.retry == Retry::Strict && !is_lone(piece) {
            let mut readings = self.readings.lock();
            if !readings.add(&piece.range, hash) {
                self.spoil(Spoil::Changed);
            }
            is_last = readings.covers(&piece.wanted);
        }
        if self.is_spoiled() {
            Permission::Refused
        } else if is_last && !self.is_confirmed.load(Relaxed) {
            Permission::NeedsConfirmation
        } else {
            Permission::Granted
        }
    }

    /// May read the whole file.
    fn confirm(&self, piece: &OriginPiece) -> bool {
        match self.check_readings(&piece.wanted) {
            Ok(()) => self.is_confirmed.store(true, Relaxed),
            Err(why) => self.spoil(why),
        }
        !self.is_spoiled()
    }

    fn renew(&self, failed: &Action) -> Result<Renewal, Spoil> {
        Ok(self.offer_again(failed)?)
    }
}
