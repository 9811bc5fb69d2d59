//! Follows one file's bytes from a past moment through its later versions. Touches nothing.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use super::period::Period;
use super::step::{SavedPiece, Version};
use crate::wire::{Kind, Stat, Timestamp};

/// A file system that rounds times rounds them to whole multiples of this, and by at most so many seconds.
const COARSE_NANOS: u32 = 10_000_000;
const MOST_ROUNDING_SECONDS: u64 = 2;

#[derive(Clone, PartialEq, Eq)]
pub enum Store {
    /// The piece lies at this offset of the period's steps.
    Saved {
        period: Period,
        offset: u64,
        piece: SavedPiece,
    },
    Linked {
        period: Period,
        name: u64,
        size: u64,
        mtime: Timestamp,
    },
}

/// Where bytes of the past file are kept. They lay `shift` further on in the version that was kept.
#[derive(Clone, PartialEq, Eq)]
pub struct Held {
    pub store: Store,
    pub shift: i64,
}

/// Where the bytes of the past file are. What neither map has is a hole.
#[derive(Clone, Default)]
pub struct Whereabouts {
    /// By their offsets in the past file.
    pub held: RangeMap<u64, Held>,
    /// By their offsets in a later version, each with how much further on that is than in the past file.
    pub later: RangeMap<u64, i64>,
}

/// A version with the place of its saved bytes.
#[derive(Clone)]
pub struct PlacedVersion {
    pub version: Version,
    pub period: Period,
    pub saved_at: u64,
}

/// A version on which the past file rests is lost, or was changed by something other than the replica.
#[derive(Debug, thiserror::Error)]
#[error("a version on which it rests could not be kept, or was changed or removed on that node")]
pub struct Broken;

pub fn shifted(range: &Range<u64>, shift: i64) -> Range<u64> {
    range.start.wrapping_add_signed(shift)..range.end.wrapping_add_signed(shift)
}

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

fn is_same_time(found: Timestamp, set: Timestamp) -> bool {
    found == set
        || (found.nanos.is_multiple_of(COARSE_NANOS) && found.seconds.abs_diff(set.seconds) <= MOST_ROUNDING_SECONDS)
}

impl Whereabouts {
    pub fn all_later(size: u64) -> Self {
        Self { held: RangeMap::new(), later: (size > 0).then_some((0..size, 0)).into_iter().collect() }
    }

    fn hold(&mut self, range: &Range<u64>, store: &Store) {
        for (later, &shift) in self.later.overlapping(range) {
            self.held.insert(shifted(&overlap(later, range), -shift), Held { store: store.clone(), shift });
        }
    }

    /// Goes from `placed`, which `later` refers to, on to the version after it.
    fn pass(&mut self, PlacedVersion { version, period, saved_at }: &PlacedVersion) {
        let Stat { size, meta, .. } = version.stat();
        if let Some(name) = version.linked.filter(|_| size > 0) {
            self.hold(&(0..size), &Store::Linked { period: *period, name, size, mtime: meta.mtime });
        }
        let mut offset = *saved_at;
        for &piece in &version.saved {
            self.hold(&(piece.start..piece.end), &Store::Saved { period: *period, offset, piece });
            offset = offset.saturating_add(piece.end - piece.start);
        }
        // A change in place costs only its own ranges, however scattered the file has become.
        if version.shared.iter().all(|piece| piece.shift == 0) {
            let shared: RangeSet<_> = version.shared.iter().map(|piece| piece.start..piece.end).collect();
            return shared.gaps(&(0..u64::MAX)).for_each(|gap| self.later.remove(gap));
        }
        let earlier = std::mem::take(&mut self.later);
        for piece in &version.shared {
            let range = piece.start..piece.end;
            for (later, shift) in earlier.overlapping(&range) {
                self.later.insert(shifted(&overlap(later, &range), piece.shift), shift + piece.shift);
            }
        }
    }

    /// Passes `last` if its change was made, which shows in how the file looks `now`.
    fn catch_up(&mut self, last: &PlacedVersion, now: &Stat, is_vouched: bool) -> Result<(), Broken> {
        let version = &last.version;
        let before = version.stat();
        let is_as_before = now.inode == before.inode && now.size == before.size && now.meta.mtime == before.meta.mtime;
        // A step is written ahead of its change, which a crash or a fault may then have kept from being made.
        if is_as_before && !version.is_changed_in_place() {
            return Ok(());
        }
        let is_next = version.next.is_some_and(|next| {
            (now.size == next.size && is_same_time(now.meta.mtime, next.mtime.into()))
                || (is_vouched && now.inode == next.inode)
        });
        self.pass(last);
        if is_as_before || is_next || self.later.is_empty() { Ok(()) } else { Err(Broken) }
    }
}

/// An entry that has changed since the moment.
pub struct Chain {
    /// The entry as it was. Its extended attributes are those of the first version that states any.
    pub first: Version,
    whereabouts: Whereabouts,
    /// The latest step, until it is known whether its change was made. `whereabouts.later` refers to its version.
    last: Option<PlacedVersion>,
    is_broken: bool,
    /// How often bytes of the live file have been overwritten.
    pub patch_count: u64,
}

impl Chain {
    pub fn starting_with(first: &Version) -> Self {
        Self {
            first: Version { saved: Vec::new(), shared: Vec::new(), ..first.clone() },
            whereabouts: Whereabouts::all_later(first.stat().size),
            last: None,
            is_broken: false,
            patch_count: 0,
        }
    }

    pub fn add(&mut self, placed: PlacedVersion) {
        let version = &placed.version;
        if self.first.xattrs.is_none() {
            self.first.xattrs.clone_from(&version.xattrs);
        }
        self.patch_count += u64::from(version.is_changed_in_place() && !version.is_prefix_of_next());
        if let Some(last) = self.last.take() {
            self.is_broken |= self.whereabouts.catch_up(&last, &version.stat(), version.is_vouched).is_err();
        }
        self.is_broken |=
            version.is_lost && (!self.whereabouts.later.is_empty() || self.first.stat().kind == Kind::Symlink);
        if version.shared.is_empty() {
            self.whereabouts.pass(&placed);
        } else if !self.whereabouts.later.is_empty() {
            self.last = Some(placed);
        }
    }

    /// Where the bytes are, given how the live file looks, and whether that is as the replica wrote it.
    pub fn whereabouts(&self, live: Option<(&Stat, bool)>) -> Result<Whereabouts, Broken> {
        let mut whereabouts = self.whereabouts.clone();
        match (&self.last, live) {
            (Some(last), Some((now, is_vouched))) => whereabouts.catch_up(last, now, is_vouched)?,
            (Some(last), None) => whereabouts.pass(last),
            (None, _) => {}
        }
        let lacks_live_file = live.is_none() && !whereabouts.later.is_empty();
        if self.is_broken || lacks_live_file { Err(Broken) } else { Ok(whereabouts) }
    }
}
