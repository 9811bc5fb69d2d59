//! Runs the parts of the model in a random order, and checks the promises.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;

use super::application::{Application, BUSY_LOADS, COMMITS, CommitRecord, EXCLUDE, PRIORITY, Vigilance, path};
use super::disk::ModelDisk;
use super::master::{ModelMaster, SavedIndex};
use super::order::{LONG_BACKLOG, OrderPromise};
use super::replica::{ModelReplica, ReplicaItem};
use super::session::ModelSession;
use super::tree::Words;
use crate::config::{Config, Param};
use crate::replication::master::decisions::index::ReadIndex;
use crate::replication::master::decisions::{Moment, Rules};
use crate::wire::RelPath;
use crate::wire::control::Lane;

/// Less than the pause between routine scans, so that those seldom make up for a fault of the events' handling.
const SETTLING_PATIENCE: Duration = Duration::from_secs(30);

pub struct ModelWorld {
    disk: ModelDisk,
    rules: Arc<Rules>,
    pub random: Rng,
    pub master: ModelMaster,
    pub replica: ModelReplica,
    /// A session is opened whenever there is none, unless the link is cut.
    pub session: Option<ModelSession>,
    pub is_link_cut: bool,
    /// A file on the replica that cannot be written for now.
    pub leased: Option<RelPath>,
    pub order_promise: OrderPromise,
    /// The files that only the replica had after the last round.
    extras: BTreeSet<Words>,
    pub published_operations: u64,
}

impl ModelWorld {
    pub fn new(application: Application, seed: u64) -> Self {
        let mut config = Config { propagate_deletes: application.propagates_deletes, ..Config::default() };
        for (name, value) in [("PRIORITY", PRIORITY), ("EXCLUDE", EXCLUDE)] {
            Param::named(name).unwrap().apply(&mut config, value).unwrap();
        }
        let rules = Arc::new(Rules::from(&config));
        let disk = ModelDisk { application: Rc::new(RefCell::new(application)) };
        Self {
            master: ModelMaster::start(disk.clone(), SavedIndex::default(), rules.clone()),
            disk,
            rules,
            random: Rng::with_seed(!seed),
            replica: ModelReplica::default(),
            session: None,
            is_link_cut: false,
            leased: None,
            order_promise: OrderPromise::AllLoads,
            extras: BTreeSet::new(),
            published_operations: 0,
        }
    }

    pub fn application(&self) -> RefMut<'_, Application> {
        self.disk.application.borrow_mut()
    }

    fn now(&self) -> Moment {
        self.application().tree.now()
    }

    pub fn after(&self, time: Duration) -> Instant {
        self.now().instant + time
    }

    /// Kills the master, which loses all that it had not flushed. `meanwhile` runs before it starts again.
    pub fn crash_master(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        self.session = None;
        self.order_promise = OrderPromise::LoadsWrittenOnce;
        self.application().tell(format_args!("the master dies"));
        self.application().tree.drop_watches();
        self.application().vigilance = Vigilance::Down;
        meanwhile(self);
        self.application().tell(format_args!("the master starts"));
        let longest_backlog = self.master.longest_backlog;
        self.master = ModelMaster::start(self.disk.clone(), self.master.saved.clone(), self.rules.clone());
        self.master.longest_backlog = longest_backlog;
    }

    /// Makes changes while nothing else runs.
    pub fn change_unseen(&mut self, changes: u32) {
        let mut application = self.application();
        application.changes_left = changes;
        while application.changes_left > 0 {
            application.change();
        }
    }

    /// Makes changes while everything runs, each part at a speed of its own.
    pub fn change_live(&mut self, changes: u32) -> Result<()> {
        self.application().changes_left = changes;
        let steps_per_change = self.random.usize(1..12);
        let most_micros = if self.random.bool() { 100 } else { 20_000 };
        while self.application().changes_left > 0 {
            self.application().change();
            for _ in 0..self.random.usize(..=steps_per_change) {
                let time = Duration::from_micros(self.random.u64(..most_micros));
                self.application().tree.pass_time(time);
                self.step()?;
            }
        }
        Ok(())
    }

    /// Lets one part of the system do one thing.
    fn step(&mut self) -> Result<()> {
        let now = self.now();
        let choice = self.random.u8(..10);
        if choice < 2 {
            return self.master.run_watcher();
        }
        let Some(session) = &mut self.session else { return self.connect() };
        let lane = if self.random.u8(..3) == 0 { Lane::Urgent } else { Lane::Ordered };
        match choice {
            2 | 3 => {
                let is_overtaken = self.random.u8(..4) == 0;
                let meanwhile = |master: &mut ModelMaster| if is_overtaken { master.run_watcher() } else { Ok(()) };
                session.run_feeder(lane, &mut self.master, self.leased.as_ref(), now.instant, meanwhile)?;
            }
            4 => session.settle_doubts(&mut self.master, &self.replica, now)?,
            5 | 6 => session.acknowledge(lane, &mut self.master, now),
            _ => self.publish(lane)?,
        }
        Ok(())
    }

    fn connect(&mut self) -> Result<()> {
        if !self.is_link_cut {
            self.application().tell(format_args!("a session opens"));
            let window = [1, 3, 64][self.random.usize(..3)];
            let now = self.now().instant;
            self.session = Some(ModelSession::open(&mut self.master, &mut self.replica, window, now)?);
        }
        Ok(())
    }

    fn publish(&mut self, lane: Lane) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        if !session.has_offer(lane) {
            return Ok(());
        }
        let halt = session.publish(lane, &mut self.replica, &self.disk.application.borrow(), self.leased.as_ref());
        if let Some(halt) = halt {
            self.session = None;
            let now = self.now().instant;
            self.master.delivery.handle_session_halt(halt, now);
        }
        self.published_operations += 1;
        self.check_order()
    }

    fn is_order_promised(&self, load: &RelPath, commits: &[CommitRecord]) -> bool {
        let is_busy = BUSY_LOADS.iter().any(|busy| busy.as_bytes() == load.as_bytes());
        match self.order_promise {
            OrderPromise::LoadsWrittenOnce => {
                !is_busy && commits.iter().filter(|commit| commit.load == *load).count() == 1
            }
            OrderPromise::AllLoads => !is_busy || self.master.longest_backlog < LONG_BACKLOG,
        }
    }

    /// No commit is visible before the words that it vouches for.
    fn check_order(&self) -> Result<()> {
        let committed = self.replica.file(&path(COMMITS)).map_or(0, Vec::len);
        let commits = &self.application().commits;
        for CommitRecord { load, size } in &commits[..committed] {
            let arrived = self.replica.file(load).map_or(0, Vec::len);
            if arrived < *size && self.is_order_promised(load, commits) {
                bail!("order: a commit arrived when {load} had {arrived} of {size} words");
            }
        }
        Ok(())
    }

    /// The replica gives up words only if the master, while running, could see them given up.
    fn check_nothing_destroyed(&mut self) -> Result<()> {
        let application = self.disk.application.borrow();
        for words in std::mem::take(&mut self.replica.destroyed) {
            let is_given_up = words.first().is_none_or(|first| application.given_up.contains(first));
            ensure!(is_given_up || self.replica.has_anywhere(&words), "destroyed: {words:?} are nowhere");
        }
        Ok(())
    }

    /// Runs everything, with no changes and no commands, until `shortcoming` finds nothing.
    pub fn run_until(&mut self, shortcoming: impl Fn(&Self) -> Option<String>) -> Result<()> {
        let deadline = self.after(SETTLING_PATIENCE);
        while let Some(shortcoming) = shortcoming(self) {
            if self.now().instant > deadline {
                bail!(shortcoming);
            }
            let published = self.published_operations;
            for _ in 0..40 {
                self.step()?;
            }
            let is_waiting = self.published_operations == published;
            self.application().tree.pass_time(Duration::from_millis(if is_waiting { 200 } else { 1 }));
        }
        Ok(())
    }

    /// What keeps the replica from being a finished copy of the master's tree.
    fn shortcoming(&self) -> Option<String> {
        let is_session_idle = self.session.as_ref().is_some_and(ModelSession::is_idle);
        if !is_session_idle || !self.master.is_idle() || !self.master.has_delivered_all() {
            return Some("convergence: the master never finishes".into());
        }
        let tree = &self.application().tree;
        for path in tree.names.keys().filter(|path| !path.is_root()) {
            let item =
                if tree.is_dir(path) { ReplicaItem::Dir } else { ReplicaItem::File(tree.words_at(path).clone()) };
            if self.replica.items.get(path) != Some(&item) {
                return Some(format!("convergence: {path} differs"));
            }
        }
        self.replica.doubts().first().map(|doubt| format!("convergence: {} stays in doubt", doubt.path))
    }

    /// Runs until the replica equals the master's tree, and checks what must hold by then.
    pub fn settle(&mut self) -> Result<()> {
        self.run_until(Self::shortcoming)?;
        self.check_nothing_destroyed()?;
        self.order_promise = OrderPromise::AllLoads;
        self.master.longest_backlog = Duration::ZERO;
        let owed_bytes = self.master.index.counters().bytes.wrapping_sub(self.master.delivery.paid_bytes);
        ensure!(owed_bytes == 0, "lag: {} bytes are owed when all is delivered", owed_bytes.cast_signed());
        Ok(())
    }

    /// Returns a file that only the replica has, and that was no such file at the last call.
    pub fn take_new_extra(&mut self) -> Option<RelPath> {
        let earlier = std::mem::take(&mut self.extras);
        let mut new = None;
        for (path, item) in &self.replica.items {
            // A file is known by its words, because it moves with its directory.
            if let ReplicaItem::File(words) = item
                && !self.disk.application.borrow().tree.names.contains_key(path)
            {
                self.extras.insert(words.clone());
                if !earlier.contains(words) {
                    new = Some(path.clone());
                }
            }
        }
        new
    }
}
