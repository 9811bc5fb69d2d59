//! A file being sent: what was promised about it, and whether that still holds.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::io::PAGE_BYTES;
use crate::session::Layout;
use crate::store::{cache, content, stat_of};
use crate::wire::control::{Action, FileOffer};
use crate::wire::{CHUNK_BYTES, Hash, Stat, fingerprint};

/// Many kernels stamp files from a clock that moves once a tick, at most 10 ms. A second write in
/// the same tick leaves no trace.
const CLOCK_TICK: Duration = Duration::from_millis(20);
/// The same, on file systems that keep whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);
/// Past this many stretches of data, the smallest holes are read as zeros.
const MOST_DATA_RANGES: usize = 1 << 16;

pub struct SourceFile {
    pub(super) file: Arc<File>,
    direct: OnceLock<Option<Arc<File>>>,
    stat: Stat,
    /// `None` if there are no holes.
    data: Option<Vec<Range<u64>>>,
    /// The guard of the file's first so many bytes.
    guard: Option<(u64, Hash)>,
    is_tail: bool,
    /// Files with the same non-zero value may share frames.
    pub(super) sharing: u64,
}

impl Layout for Arc<SourceFile> {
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

impl SourceFile {
    /// Offers the whole file, or only its first `size` bytes if it has more. A file that is not
    /// `at_rest` may be in the middle of a write, which stamps it only when it starts.
    pub fn whole(file: Arc<File>, stat: Stat, size: Option<u64>, at_rest: bool) -> io::Result<(Self, Action)> {
        let large = stat.size > CHUNK_BYTES;
        if large {
            cache::stop_readahead(&file);
            // Cheaper than reading it all a second time.
            std::thread::sleep(CLOCK_TICK.saturating_sub(stat.ctime.age()));
        }
        let settled = stat.ctime.age() >= if stat.ctime.nanos == 0 { COARSE_TICK } else { CLOCK_TICK };
        let version = if settled && at_rest { fingerprint(&stat) } else { 0 };
        let data = map_data(&file, 0..stat.size)?;
        let guard =
            (large || !at_rest).then(|| content::guard(&file, stat.size)).transpose()?.map(|guard| (stat.size, guard));
        let size = size.unwrap_or(stat.size).min(stat.size);
        let offer = FileOffer { meta: stat.meta, size, size_now: stat.size, sparse: data.is_some(), version };
        Ok((
            Self { file, direct: OnceLock::new(), stat, data, guard, is_tail: false, sharing: version },
            Action::File(offer),
        ))
    }

    /// Offers bytes that were appended. `sharing` names the file between two rewrites.
    pub fn tail(file: Arc<File>, stat: Stat, range: Range<u64>, sharing: u64) -> io::Result<(Self, Action)> {
        let Range { start: from, end: size } = range;
        let (guard, data) = (content::guard(&file, from)?, map_data(&file, range)?);
        let action = Action::Append { meta: stat.meta, from, size, sparse: data.is_some(), guard };
        Ok((
            Self { file, direct: OnceLock::new(), stat, data, guard: Some((from, guard)), is_tail: true, sharing },
            action,
        ))
    }

    /// Offers the file anew after `failed` came to nothing.
    pub(super) fn again(&self, failed: &Action) -> io::Result<(Option<Self>, Action)> {
        let stat = stat_of(&self.file)?;
        let size = match *failed {
            // It was cut short. That has its own place in the order, perhaps after a copy was made.
            Action::Append { size, .. } if stat.size < size => return Ok((None, Action::Missed)),
            Action::Append { size, .. } => Some(size),
            // What was appended meanwhile has its own place too.
            Action::File(offer) if stat.size > self.stat.size => Some(offer.size),
            _ => None,
        };
        Self::whole(self.file.clone(), stat, size, false).map(|(file, action)| (Some(file), action))
    }

    /// A hash of all the bytes that were offered.
    pub fn digest(&self) -> io::Result<Hash> {
        content::digest(&self.file, 0..self.stat.size)
    }

    /// The same file opened with `O_DIRECT`, if the file system allows.
    pub(super) fn direct(&self) -> Option<Arc<File>> {
        self.direct.get_or_init(|| cache::reopen_direct(&self.file).map(Arc::new)).clone()
    }

    /// Call after a read: whether those bytes belong with the others read under this offer.
    pub(super) fn is_unspoiled(&self) -> io::Result<bool> {
        let now = stat_of(&self.file)?;
        if now == self.stat {
            return Ok(true);
        }
        // A chmod or a chown explains a new ctime. Otherwise it may be a write whose mtime was put back.
        let only_attributes = now.meta != self.stat.meta && now.meta.mtime == self.stat.meta.mtime;
        if now.size < self.stat.size || (now.size == self.stat.size && !self.is_tail && !only_attributes) {
            return Ok(false);
        }
        self.guard.map_or(Ok(only_attributes), |(size, guard)| Ok(content::guard(&self.file, size)? == guard))
    }
}
