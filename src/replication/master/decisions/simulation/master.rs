//! One run of a master: the real [`Watcher`], driven as its thread drives it, and the port that the feeders use.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::application::Vigilance;
use super::disk::ModelDisk;
use super::index::ModelIndex;
use super::tree::Words;
use crate::replication::master::decisions::delivery::DeliveryState;
use crate::replication::master::decisions::feeder::{FeederPort, Portion, UnsentFile};
use crate::replication::master::decisions::index::{Claims, EntryKey, IndexNode, IndexRun, ReadIndex, WriteIndex};
use crate::replication::master::decisions::watcher::{Chore, PeerPositions, Scanned, Watcher, WatcherPorts};
use crate::replication::master::decisions::{Moment, Opened, Rules};
use crate::wire::control::{AbsentCompanion, Action, FileOffer};
use crate::wire::{RelPath, Stat};

/// What survives a crash of the master.
#[derive(Clone, Default)]
pub struct SavedIndex {
    index: ModelIndex,
    positions: [u64; 2],
    /// The last position of each earlier run.
    run_ends: BTreeMap<u64, u64>,
}

/// A file as it was when an operation was offered.
pub struct OfferedWords {
    pub inode: usize,
    pub words: Words,
}

pub struct ModelMaster {
    disk: ModelDisk,
    watcher: Watcher,
    /// When the watcher's sleep ends, unless an event ends it sooner.
    wakes_at: Instant,
    wakes_on_events: bool,
    answers: BTreeMap<u64, Scanned>,
    /// Since when every turn has left work for the next.
    busy_since: Option<Instant>,
    pub longest_backlog: Duration,
    pub index: ModelIndex,
    pub saved: SavedIndex,
    pub run: IndexRun,
    pub is_cold: bool,
    pub delivery: DeliveryState,
    /// Which feeders have been woken, and have not run since.
    pub woken_feeders: [bool; 2],
}

impl ModelMaster {
    pub fn start(disk: ModelDisk, mut saved: SavedIndex, rules: Arc<Rules>) -> Self {
        let previous = saved.index.counters();
        let run = IndexRun { id: previous.run + 1, start: previous.last };
        saved.run_ends.insert(previous.run, previous.last);
        saved.index.counters_mut().run = run.id;
        saved.index.found.clear();
        saved.index.claims.replace(previous.heads.map(Claims::starting_at));
        disk.application.borrow_mut().vigilance = Vigilance::Starting;
        let now = disk.application.borrow().tree.now();
        let mut delivery = DeliveryState::default();
        delivery.positions = saved.positions;
        Self {
            disk,
            watcher: Watcher::new(run, saved.index.counters(), rules, now),
            wakes_at: now.instant,
            wakes_on_events: true,
            answers: BTreeMap::new(),
            busy_since: None,
            longest_backlog: Duration::ZERO,
            index: saved.index.clone(),
            saved,
            run,
            is_cold: true,
            delivery,
            woken_feeders: [false; 2],
        }
    }

    fn now(&self) -> Moment {
        self.disk.application.borrow().tree.now()
    }

    pub fn valid_through(&self, run: u64) -> u64 {
        if run == self.run.id { u64::MAX } else { self.saved.run_ends[&run] }
    }

    /// Whether the watcher has nothing left to journal.
    pub fn is_idle(&self) -> bool {
        !self.is_cold && self.watcher.is_idle() && self.disk.application.borrow().tree.events.is_empty()
    }

    pub fn has_delivered_all(&self) -> bool {
        self.index.counters().is_delivered(self.delivery.positions)
    }

    /// Gives the watcher a turn if its sleep is over, so that a wrong timeout shows as a stall.
    pub fn run_watcher(&mut self) -> Result<()> {
        let has_events = !self.disk.application.borrow().tree.events.is_empty();
        if self.now().instant >= self.wakes_at || (has_events && self.wakes_on_events) {
            self.take_turn(|_| ())?;
        }
        Ok(())
    }

    fn take_turn<T>(&mut self, command: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let busy_since = self.busy_since.unwrap_or(self.now().instant);
        self.watcher.handle_wake(&mut self.disk)?;
        while let Some(job) = self.watcher.poll_job(self.now()) {
            self.watcher.handle_job(job, WatcherPorts { disk: &mut self.disk, index: &mut self.index })?;
            if std::mem::take(&mut self.index.must_be_durable) {
                self.saved.index = self.index.clone();
            }
            self.do_chores()?;
        }
        let answer = command(self);
        let now = self.now().instant;
        self.watcher.handle_turn_end(&self.disk, &self.positions(), now);
        self.do_chores()?;
        self.longest_backlog = self.longest_backlog.max(now - busy_since);
        self.busy_since = (!self.watcher.is_idle()).then_some(busy_since);
        let sleep = self.watcher.poll_sleep(now);
        self.wakes_at = now + sleep.timeout;
        self.wakes_on_events = sleep.wakes_on_events;
        Ok(answer)
    }

    fn positions(&self) -> [PeerPositions; 1] {
        [PeerPositions { address: "replica".into(), positions: self.delivery.positions }]
    }

    fn do_chores(&mut self) -> Result<()> {
        while let Some(chore) = self.watcher.poll_chore() {
            match chore {
                Chore::WakeFeeders => self.woken_feeders = [true; 2],
                Chore::Flush(peers) => {
                    self.saved.index = self.index.clone();
                    self.saved.positions = peers[0].positions;
                }
                Chore::Trim => {
                    let positions = self.positions();
                    self.watcher.handle_trim(&mut self.index, &positions)?;
                }
                Chore::AnswerScan { request, scanned } => {
                    let saved_heads = self.saved.index.counters().heads;
                    ensure!(saved_heads == scanned.heads_after, "durability: a scan was answered before a flush");
                    self.answers.insert(request, scanned);
                }
                Chore::AnnounceFirstScanApplied => {
                    self.is_cold = false;
                    self.disk.application.borrow_mut().vigilance = Vigilance::Watching;
                }
                // The other chores only tell people what has happened.
                _ => {}
            }
        }
        Ok(())
    }

    /// Runs the watcher until it has answered a request to scan `top`.
    pub fn scan_and_wait(&mut self, top: RelPath) -> Result<Scanned> {
        let request = self.take_turn(|master| master.watcher.handle_scan_request(vec![top]))?;
        for _ in 0..10_000 {
            if let Some(scanned) = self.answers.remove(&request) {
                return Ok(scanned);
            }
            self.disk.application.borrow_mut().tree.pass_time(Duration::from_millis(1));
            self.run_watcher()?;
        }
        anyhow::bail!("convergence: a scan is never answered")
    }
}

impl FeederPort for ModelMaster {
    type File = usize;
    type Bytes = OfferedWords;

    fn open_in_place(&self, node: &IndexNode) -> Option<(usize, Stat)> {
        let found = self.disk.open(&node.path).ok()?;
        node.is_same_file(&found.stat, || found.identity).then_some((found.file, found.stat))
    }

    fn open_through_watcher(&mut self, node: u64) -> Result<Opened<usize>> {
        let disk = self.disk.clone();
        self.take_turn(|master| {
            master.watcher.handle_open(master.index.node(node)?, &mut master.disk, |path| disk.open(path))
        })?
    }

    fn scan(&mut self, top: RelPath) -> Result<()> {
        self.scan_and_wait(top)?;
        Ok(())
    }

    fn end_position(&mut self, node: u64) -> Result<u64> {
        self.index.end_position(node)
    }

    fn claim_for_sending(&mut self, head: EntryKey) -> bool {
        self.index.claims.borrow_mut()[head.lane].claim_for_sending(head.position)
    }

    fn absent_journals(&self, _: &RelPath, _: &usize, _: &Stat) -> Vec<AbsentCompanion> {
        Vec::new()
    }

    /// The engine checks each read against its offer, so the words are those that the file had when it was opened.
    fn prepare(
        &self,
        _: &IndexNode,
        inode: usize,
        stat: Stat,
        portion: Portion,
        _: bool,
    ) -> io::Result<(OfferedWords, Action)> {
        let attributes = stat.meta.into();
        let action = match portion {
            Portion::Start { most_bytes, .. } => {
                let size = stat.size.min(most_bytes);
                Action::File(FileOffer { attributes, size, size_now: stat.size, ..FileOffer::default() })
            }
            Portion::Finished | Portion::Link(_) => unreachable!("the model has no `WHOLE_FILES` and no hard links"),
            Portion::Tail { range, .. } => Action::Append {
                attributes,
                from: range.start,
                size: range.end,
                sparse: false,
                guard: Default::default(),
            },
        };
        let words = self.disk.application.borrow().tree.words_when(inode, stat.meta.mtime).clone();
        Ok((OfferedWords { inode, words }, action))
    }

    fn was_cut(&self, _: u64, _: u64) -> bool {
        false
    }

    fn is_being_copied_to(&mut self, _: &IndexNode) -> bool {
        false
    }

    fn note_vanished(&mut self, file: UnsentFile) {
        assert!(file.change_position < file.delete_position, "{} vanished before it changed", file.path);
    }
}
