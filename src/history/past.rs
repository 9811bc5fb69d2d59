//! A tree as it stood at a past moment, while replication goes on changing it. Reads the history and the replica.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{AtFlags, StatxFlags, statx};

use super::chain::{Chain, PlacedVersion, Whereabouts};
use super::keeper::History;
use super::names::Names;
use super::period::{Period, PlacedStep, StepReader};
use super::step::{Change, Version};
use crate::store::attributes::{read_dir_xattrs, read_xattrs};
use crate::store::{Ledger, Tree, Trust, Walk};
use crate::wire::{Attributes, Kind, RelPath, Stat, Timestamp, Xattrs};

/// A rename follows its step within this time.
const MOST_RENAME_SECONDS: i64 = 2;

/// What was at a path.
pub struct PastEntry {
    pub kind: Kind,
    pub size: u64,
    pub attributes: Attributes,
    pub link_target: Vec<u8>,
    /// The file was not known to be consistent.
    pub is_torn: bool,
    pub(super) bytes: PastBytes,
}

/// Where a past file's bytes were when it was looked at.
#[derive(Default)]
pub(super) struct PastBytes {
    pub whereabouts: Whereabouts,
    pub live: Option<File>,
    pub patch_count: u64,
}

/// The steps since the moment, as far as they have been read.
struct Replay {
    moment: Timestamp,
    reader: StepReader,
    /// The history's revision when the reader last got to the end.
    revision: Option<u64>,
    names: Names,
    /// By old path.
    chains: HashMap<RelPath, Chain>,
    /// By old path, the latest ctime that a rename explains.
    renamed_until: HashMap<RelPath, Timestamp>,
    /// The old paths whose entries had changed without a step when their first step came, each with its inode then.
    tainted: HashMap<RelPath, u64>,
    /// The latest step, if it is a rename that is not known to have been made.
    unsure_move: Option<PlacedStep>,
}

pub struct Past {
    pub(super) tree: Tree,
    pub top: RelPath,
    history: Arc<History>,
    ledger: Arc<Ledger>,
    replay: Mutex<Replay>,
}

fn is_same_move(one: &PlacedStep, other: &PlacedStep) -> bool {
    match (&one.step.change, &other.step.change) {
        (Change::Moved { to, mover, .. }, Change::Moved { to: other_to, mover: other_mover, .. }) => {
            one.step.path == other.step.path && to == other_to && mover.stat().inode == other_mover.stat().inode
        }
        _ => false,
    }
}

impl Replay {
    /// Whether an entry that no step has displaced yet has changed since the moment all the same.
    fn has_changed_unnoted(&self, old: &RelPath, stat: &Stat, is_vouched: bool) -> bool {
        let explained = self.renamed_until.get(old).unwrap_or(&self.moment);
        stat.kind != Kind::Dir && !is_vouched && stat.ctime > *explained && !self.chains.contains_key(old)
    }

    fn check_unchanged(&mut self, old: &RelPath, stat: &Stat, is_vouched: bool) {
        if self.has_changed_unnoted(old, stat, is_vouched) {
            self.tainted.insert(old.clone(), stat.inode);
        }
    }

    fn displace(&mut self, path: &RelPath, placed: PlacedVersion) {
        let old = self.names.origin_of(path);
        if placed.version.next.is_none() {
            self.names.note_unrelated(path);
        }
        if let Some(old) = old {
            self.check_unchanged(&old, &placed.version.stat(), placed.version.is_vouched);
            self.chains.entry(old).or_insert_with(|| Chain::starting_with(&placed.version)).add(placed);
        }
    }

    fn apply(&mut self, PlacedStep { step, period, saved_at }: PlacedStep) -> Result<()> {
        let time = step.time();
        let path = RelPath::new(step.path)?;
        let placed = |version| PlacedVersion { version, period, saved_at };
        match step.change {
            Change::Created => self.names.note_unrelated(&path),
            Change::Displaced(version) => self.displace(&path, placed(version)),
            Change::Moved { to, mover, victim } => {
                if let Some(old) = self.names.origin_of(&path) {
                    self.check_unchanged(&old, &mover.stat(), mover.is_vouched);
                    self.renamed_until
                        .insert(old, Timestamp { seconds: time.seconds.saturating_add(MOST_RENAME_SECONDS), ..time });
                }
                let to = RelPath::new(to)?;
                victim.into_iter().for_each(|victim| self.displace(&to, placed(victim)));
                self.names.note_move(&path, &to);
            }
            Change::NotMoved => {}
        }
        Ok(())
    }

    fn take(&mut self, next: PlacedStep) -> Result<()> {
        if let Some(earlier) = self.unsure_move.take() {
            // A rename that a crash kept from being made is noted again when it is replayed.
            if !matches!(next.step.change, Change::NotMoved) && !is_same_move(&earlier, &next) {
                self.apply(earlier)?;
            }
        }
        if matches!(next.step.change, Change::Moved { .. }) {
            self.unsure_move = Some(next);
            return Ok(());
        }
        self.apply(next)
    }

    fn read_on(&mut self, tree: &Tree) -> Result<()> {
        // A period is complete once a later one exists, so the list comes first.
        let mut later = Period::list(tree)?;
        ensure!(later.contains(&self.reader.period), "the history has given up that moment meanwhile");
        later.retain(|period| *period > self.reader.period);
        let mut later = later.into_iter();
        loop {
            while let Some(next) = self.reader.next_step()? {
                if next.step.time() >= self.moment {
                    self.take(next)?;
                }
            }
            let Some(period) = later.next() else { break };
            if self.reader.has_met_damage()? {
                bail!("the history is damaged before {}; only later moments can be restored", period.start);
            }
            self.reader = StepReader::open(tree, period)?;
        }
        let is_made = |PlacedStep { step, .. }: &mut PlacedStep| {
            let found = RelPath::new(&step.path).ok().and_then(|from| tree.stat(&from).ok()?);
            !matches!(step.change, Change::Moved { mover, .. } if found.is_some_and(|found| found.inode == mover.stat().inode))
        };
        self.unsure_move.take_if(is_made).map_or(Ok(()), |made| self.apply(made))
    }
}

/// The live entry that an old one has become.
struct LiveEntry {
    path: RelPath,
    stat: Stat,
    file: Option<File>,
    is_vouched: bool,
    is_torn: bool,
}

impl Past {
    /// Fails if the history does not cover `moment`.
    pub fn open(
        tree: Tree,
        history: Arc<History>,
        ledger: Arc<Ledger>,
        top: RelPath,
        moment: Timestamp,
    ) -> Result<Self> {
        let periods = Period::list(&tree)?;
        let Some(first) = periods.first() else {
            bail!("it has no history; only a subordinate keeps one, unless its KEEP_VERSIONS is none");
        };
        let period = periods.iter().rfind(|period| period.start <= moment);
        let period = *period.with_context(|| format!("its history reaches back only to {}", first.start))?;
        ensure!(!period.is_masters, "it was the master at that time, and a master keeps no history; ask a subordinate");
        let replay = Replay {
            moment,
            reader: StepReader::open(&tree, period)?,
            revision: None,
            names: Names::new(top.clone()),
            chains: HashMap::new(),
            renamed_until: HashMap::new(),
            tainted: HashMap::new(),
            unsure_move: None,
        };
        let past = Self { tree, top, history, ledger, replay: replay.into() };
        drop(past.replay()?);
        let is_damaged = past.at_rest(|| Ok(past.replay()?.reader.has_met_damage()?))?;
        ensure!(!is_damaged, "the history is damaged; only later moments than now can be restored");
        Ok(past)
    }

    /// Reads the steps that were written since the last call.
    fn replay(&self) -> Result<MutexGuard<'_, Replay>> {
        let mut replay = self.replay.lock();
        let revision = Some(self.history.revision());
        if replay.revision != revision {
            replay.read_on(&self.tree)?;
            replay.revision = revision;
        }
        Ok(replay)
    }

    /// Runs `work` while nothing is being published.
    pub(super) fn at_rest<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _at_rest = self.ledger.publishing.write();
        work()
    }

    /// `None` if something was renamed during the walk.
    fn try_listing(&self) -> Result<Option<BTreeSet<RelPath>>> {
        let (tops, move_count) = self.replay().map(|replay| (replay.names.present_tops(), replay.names.move_count))?;
        let mut present = Vec::new();
        for top in tops {
            // The ledger knows of files that the disk has lost.
            self.ledger.each_record(&top, |path, _| {
                present.push(path);
                true
            })?;
            let Some(found) = self.tree.stat(&top)? else { continue };
            if found.kind == Kind::Dir {
                for entry in Walk::everything(&self.tree, top.clone()) {
                    present.push(entry?.path);
                }
            }
            present.push(top);
        }
        let replay = self.replay()?;
        let live = present.iter().filter_map(|path| replay.names.origin_of(path));
        Ok((replay.names.move_count == move_count).then(|| live.chain(replay.chains.keys().cloned()).collect()))
    }

    /// The old paths at and under the top, each directory before its entries. [`Self::entry`] may rule some out.
    pub fn paths(&self) -> Result<BTreeSet<RelPath>> {
        match self.try_listing()? {
            Some(paths) => Ok(paths),
            None => self.at_rest(|| self.try_listing())?.context("the tree keeps changing"),
        }
    }

    fn look_at(&self, path: RelPath) -> Result<Option<LiveEntry>> {
        let Some(mut stat) = self.tree.stat(&path)? else { return Ok(None) };
        let mut file = None;
        if stat.kind == Kind::File {
            (file, stat) = self.tree.open_file(&path).map(|(file, stat)| (Some(file), stat))?;
        }
        let record = self.ledger.get(&path)?.filter(|record| record.describes(&stat));
        let is_torn = record.is_some_and(|record| record.trust == Trust::Torn);
        Ok(Some(LiveEntry { path, stat, file, is_vouched: record.is_some(), is_torn }))
    }

    fn was_born_after(&self, path: &RelPath, moment: Timestamp) -> bool {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        let found =
            self.tree.dir(&path.parent()).ok().and_then(|dir| statx(dir, path.name(), flags, StatxFlags::BTIME).ok());
        found.is_some_and(|found| {
            let born = Timestamp { seconds: found.stx_btime.tv_sec, nanos: found.stx_btime.tv_nsec };
            found.stx_mask & StatxFlags::BTIME.bits() != 0 && born > moment
        })
    }

    fn xattrs_of(&self, live: &LiveEntry) -> Result<Xattrs> {
        Ok(match (&live.file, live.stat.kind) {
            (Some(file), _) => read_xattrs(file)?,
            (None, Kind::Dir) => read_dir_xattrs(&self.tree.dir(&live.path)?)?,
            (None, _) => Xattrs::new(),
        })
    }

    /// An entry that no step has displaced.
    fn unchanged_entry(&self, old: &RelPath, live: LiveEntry, moment: Timestamp) -> Result<Option<PastEntry>> {
        let Stat { kind, size, meta, ctime, .. } = live.stat;
        // A directory that is made on the way to a file gets no step.
        let is_later_dir =
            kind == Kind::Dir && ctime > moment && !old.is_root() && self.was_born_after(&live.path, moment);
        if kind == Kind::Special || is_later_dir {
            return Ok(None);
        }
        Ok(Some(PastEntry {
            kind,
            size,
            attributes: Attributes { xattrs: self.xattrs_of(&live)?, ..meta.into() },
            link_target: if kind == Kind::Symlink { self.tree.read_link(&live.path)? } else { Vec::new() },
            is_torn: live.is_torn,
            bytes: PastBytes { whereabouts: Whereabouts::all_later(size), live: live.file, patch_count: 0 },
        }))
    }

    fn changed_entry(&self, chain: &Chain, live: Option<LiveEntry>) -> Result<PastEntry> {
        let Version { xattrs, link_target, is_torn, .. } = chain.first.clone();
        let Stat { kind, size, meta, .. } = chain.first.stat();
        let xattrs = match (xattrs, &live) {
            (Some(xattrs), _) => Xattrs::from_iter(xattrs),
            (None, Some(live)) => self.xattrs_of(live)?,
            (None, None) => Xattrs::new(),
        };
        let mut bytes = PastBytes { patch_count: chain.patch_count, ..PastBytes::default() };
        if kind == Kind::File {
            let live = live.filter(|live| live.file.is_some());
            bytes.whereabouts = chain.whereabouts(live.as_ref().map(|live| (&live.stat, live.is_vouched)))?;
            bytes.live = live.and_then(|live| live.file);
        }
        Ok(PastEntry { kind, size, attributes: Attributes { xattrs, ..meta.into() }, link_target, is_torn, bytes })
    }

    /// The result counts only if no step was written meanwhile.
    pub(super) fn entry_now(&self, old: &RelPath) -> Result<Option<PastEntry>> {
        let place = self.replay()?.names.place_of(old);
        let live = place.clone().map(|place| self.look_at(place)).transpose()?.flatten();
        let is_recorded = || -> Result<bool> {
            let record = place.as_ref().map(|place| self.ledger.get(place)).transpose()?.flatten();
            Ok(record.is_some_and(|record| record.trust.is_wanted()))
        };
        let replay = self.replay.lock();
        let moment = replay.moment;
        let unnoted = live.as_ref().filter(|live| replay.has_changed_unnoted(old, &live.stat, live.is_vouched));
        if let Some(inode) = replay.tainted.get(old).copied().or(unnoted.map(|live| live.stat.inode)) {
            let is_later_file =
                live.is_some_and(|live| live.stat.inode == inode && self.was_born_after(&live.path, moment));
            ensure!(is_later_file && !is_recorded()?, "it was changed on that node since then, and not by replication");
            return Ok(None);
        }
        if let Some(chain) = replay.chains.get(old) {
            return self.changed_entry(chain, live).map(Some);
        }
        drop(replay);
        let Some(live) = live else {
            ensure!(!is_recorded()?, "it should be on that node, and is missing");
            return Ok(None);
        };
        self.unchanged_entry(old, live, moment)
    }

    /// What was at an old path. `None` if nothing was.
    pub fn entry(&self, old: &RelPath) -> Result<Option<PastEntry>> {
        let revision = self.history.revision();
        match self.entry_now(old) {
            Ok(Some(entry)) if self.history.revision() == revision => Ok(Some(entry)),
            // A change may have been under way.
            _ => self.at_rest(|| self.entry_now(old)),
        }
    }

    pub(super) fn patch_count(&self, old: &RelPath) -> Result<u64> {
        Ok(self.replay()?.chains.get(old).map_or(0, |chain| chain.patch_count))
    }
}
