//! A file being sent: what was promised about it, and whether that still holds.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::pack::Spoil;
use super::snapshot::Snapshot;
use crate::io::PAGE_BYTES;
use crate::session::{Layout, Piece};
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
enum History {
    Nothing,
    /// It grew, and this had been read of it. If that still holds when it has grown again, it is a
    /// log, and a prefix is the best that can be had.
    Grew(Snapshot),
    Rewritten,
}

pub struct FileOrigin {
    pub(super) file: Arc<File>,
    direct: OnceLock<Option<Arc<File>>>,
    stat: Stat,
    /// `None` for appended bytes.
    scope: Option<Coverage>,
    /// `None` if there are no holes.
    data: Option<Vec<Range<u64>>>,
    /// The guard of the file's first so many bytes.
    guard: Option<(u64, Hash)>,
    /// An unchanged stat proves unchanged bytes.
    trusts_stat: bool,
    /// Later operations must wait if this file cannot be read for now.
    pub is_in_an_order: bool,
    history: History,
    snapshot: Mutex<Snapshot>,
    is_confirmed: AtomicBool,
    /// Once set, no piece of this attempt is sent.
    spoiled: OnceLock<Spoil>,
    /// Files with the same non-zero value may share frames.
    pub(super) sharing: u64,
}

impl Layout for Arc<FileOrigin> {
    fn data_after(&self, offset: u64) -> Option<Range<u64>> {
        match &self.data {
            None => Some(0..u64::MAX),
            Some(ranges) => ranges.get(ranges.partition_point(|range| range.end <= offset)).cloned(),
        }
    }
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

/// A piece that is all of its file needs no snapshot.
fn is_lone<F>(piece: &Piece<F>) -> bool {
    piece.range == piece.wanted && piece.range.start == 0
}

impl FileOrigin {
    fn new(file: Arc<File>, stat: Stat, scope: Option<Coverage>, data: Option<Vec<Range<u64>>>) -> Self {
        Self {
            file,
            direct: OnceLock::new(),
            stat,
            scope,
            data,
            guard: None,
            trusts_stat: false,
            is_in_an_order: scope != Some(Coverage::Everything),
            history: History::Nothing,
            snapshot: Mutex::default(),
            is_confirmed: AtomicBool::new(false),
            spoiled: OnceLock::new(),
            sharing: 0,
        }
    }

    fn attributes(&self, under_default_acl: bool) -> io::Result<Attributes> {
        Ok(Attributes { meta: self.stat.meta, xattrs: read_xattrs(&self.file)?, under_default_acl })
    }

    /// Offers a file from its start. One that is not `at_rest` has just changed, and may well grow.
    pub fn whole(
        file: Arc<File>,
        stat: Stat,
        scope: Coverage,
        at_rest: bool,
        under_default_acl: bool,
    ) -> io::Result<(Self, Action)> {
        if stat.size == 0 && file.read_at(&mut [0], 0)? > 0 && stat_of(&file)?.size == 0 {
            return Err(io::Error::other("it has contents but no size, as in /proc; copy it to a file first"));
        }
        let is_large = stat.size > CHUNK_BYTES;
        if is_large {
            cache::stop_readahead(&file);
            // Cheaper than reading it all a second time.
            std::thread::sleep(writers::CLOCK_TICK.saturating_sub(stat.ctime.age()));
        }
        // A small file in a copy needs no version, and reading it twice costs less than the proof.
        let is_quiet = at_rest && (is_large || scope != Coverage::Everything) && writers::is_quiet(&file, &stat);
        let version = if is_quiet { stored::version_of(&stat) } else { 0 };
        let data = map_data(&file, 0..stat.size)?;
        let mut source = Self::new(file, stat, Some(scope), data);
        source.sharing = version;
        source.trusts_stat = is_quiet && writers::stamps_every_mapping(FileSystem::of(&source.file));
        if is_large || !at_rest {
            source.guard = Some((stat.size, content::guard(&source.file, stat.size)?));
        }
        let offer = FileOffer {
            attributes: source.attributes(under_default_acl)?,
            size: if let Coverage::FirstBytes(most) = scope { stat.size.min(most) } else { stat.size },
            size_now: stat.size,
            sparse: source.data.is_some(),
            version,
        };
        Ok((source, Action::File(offer)))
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

    /// Offers the file anew after `failed` came to nothing.
    pub(super) fn again(&self, failed: &Action) -> io::Result<(Option<Self>, Action)> {
        let stat = stat_of(&self.file)?;
        let has_grown = stat.size > self.stat.size;
        let (scope, attributes) = match failed {
            // It was cut short. That has its own place in the order, perhaps after a copy was made.
            Action::Append { size, .. } if stat.size < *size => return Ok((None, Action::Missed)),
            Action::Append { size, attributes, .. } => (Coverage::FirstBytes(*size), attributes),
            Action::File(offer) if self.scope == Some(Coverage::Everything) => {
                (Coverage::Everything, &offer.attributes)
            }
            // What was appended meanwhile has its own place too.
            Action::File(offer) => {
                (Coverage::FirstBytes(if has_grown { offer.size } else { u64::MAX }), &offer.attributes)
            }
            _ => return Ok((None, Action::Missed)),
        };
        let history = match (&self.history, self.spoiled.get()) {
            (History::Rewritten, _) => History::Rewritten,
            (_, Some(Spoil::Grew)) if has_grown => History::Grew(self.snapshot.lock().clone()),
            _ if stat == self.stat => History::Nothing,
            _ => History::Rewritten,
        };
        let (fresh, action) = Self::whole(self.file.clone(), stat, scope, false, attributes.under_default_acl)?;
        Ok((Some(Self { history, is_in_an_order: self.is_in_an_order, ..fresh }), action))
    }

    /// A hash of all the bytes that were offered.
    pub fn digest(&self) -> io::Result<Hash> {
        content::digest(&self.file, 0..self.stat.size)
    }

    /// The same file opened with `O_DIRECT`, if the file system allows.
    pub(super) fn direct(&self) -> Option<Arc<File>> {
        self.direct.get_or_init(|| cache::reopen_direct(&self.file).map(Arc::new)).clone()
    }

    pub(super) fn spoil(&self, why: Spoil) {
        let _ = self.spoiled.set(why);
    }

    pub(super) fn is_spoiled(&self) -> bool {
        self.spoiled.get().is_some()
    }

    pub(super) fn needs_second_read<F>(&self, piece: &Piece<F>) -> bool {
        self.scope.is_some() && !self.trusts_stat && is_lone(piece) && piece.read_bytes() > 0
    }

    /// Whether the bytes on offer may be sent although the file has more by now.
    fn may_be_a_prefix(&self) -> bool {
        self.scope != Some(Coverage::Everything) || matches!(self.history, History::Grew(_))
    }

    /// Fails as soon as a look shows that the piece cannot belong with the others of this attempt.
    pub(super) fn check_after_read<F>(&self, piece: &Piece<F>) -> Result<(), Spoil> {
        if !self.is_spoiled() {
            self.look_for_changes(is_lone(piece)).unwrap_or_else(|why| self.spoil(why));
        }
        self.spoiled.get().cloned().map_or(Ok(()), Err)
    }

    fn look_for_changes(&self, is_last_look: bool) -> Result<(), Spoil> {
        let mut now = stat_of(&self.file)?;
        if now == self.stat {
            return Ok(());
        }
        if now.size == self.stat.size && self.scope.is_some() {
            now = writers::stat_after_write(&self.file)?;
        }
        // A chmod or a chown explains a new ctime. Otherwise it may be a write whose mtime was put back.
        let only_attributes = now.meta != self.stat.meta && now.meta.mtime == self.stat.meta.mtime;
        let has_grown = now.size > self.stat.size;
        if now.size < self.stat.size || !(has_grown || only_attributes || self.scope.is_none()) {
            return Err(Spoil::Changed);
        }
        match self.guard {
            Some((size, guard)) if content::guard(&self.file, size)? != guard => Err(Spoil::Changed),
            None if has_grown => Err(Spoil::Grew),
            _ if has_grown && is_last_look && !self.may_be_a_prefix() => Err(Spoil::Grew),
            _ => Ok(()),
        }
    }

    /// Notes the hash of a piece, or none for a hole. Returns whether to call `confirm_reads` now.
    pub(super) fn note_read<F>(&self, piece: &Piece<F>, hash: Option<Hash>) -> bool {
        if self.scope.is_none() || is_lone(piece) {
            return false;
        }
        let mut snapshot = self.snapshot.lock();
        if !snapshot.add(&piece.range, hash) {
            self.spoil(Spoil::Changed);
        }
        snapshot.covers(&piece.wanted) && !self.is_confirmed.load(Relaxed) && !self.is_spoiled()
    }

    /// Spoils the attempt unless its pieces are all of one version. It may read the whole file.
    pub(super) fn confirm_reads(&self, wanted: &Range<u64>) {
        match self.check_snapshot(wanted) {
            Ok(()) => self.is_confirmed.store(true, Relaxed),
            Err(why) => self.spoil(why),
        }
    }

    fn check_snapshot(&self, wanted: &Range<u64>) -> Result<(), Spoil> {
        let now = stat_of(&self.file)?;
        if now == self.stat && self.trusts_stat {
            return Ok(());
        }
        let has_grown = now.size > self.stat.size;
        // The sink had the bytes before `wanted` from an earlier transfer, and only the stat vouched for them.
        if (has_grown && !self.may_be_a_prefix()) || (now != self.stat && wanted.start > 0) {
            return Err(if has_grown { Spoil::Grew } else { Spoil::Changed });
        }
        let earlier = match &self.history {
            History::Grew(earlier) if has_grown && self.scope == Some(Coverage::Everything) => Some(earlier),
            _ => None,
        };
        let snapshot = self.snapshot.lock().clone();
        if snapshot.is_still_in(&self.file, earlier)? { Ok(()) } else { Err(Spoil::Changed) }
    }
}
