//! Seeded histories of a master's files, under lost events, crashes, leases and reconnections.
//!
//! Each round makes changes under one fault, heals it, and then only watches: no command helps the
//! daemons. The model says what the replica may show on the way, and what it must show in the end.
//! `PTS_SEEDS=100..200` tries more. The daemons and disks here are real, so the seeds are few. The simulation in
//! `src/replication/master/decisions/` runs hundreds against the master's decisions alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::rig::writer::Writer;
use crate::rig::{PATIENCE, Pair, data, eventually, trees};

/// The commit file's name sorts last, because a scan orders files of one mtime by name.
const COMMITS: &str = "~commits";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// The master meets all the changes at once.
    Stalled,
    LostEvents,
    Reconnection,
    /// The subordinate dies with files published and not recorded.
    SubordinateCrash,
    MasterCrash,
    /// Someone holds a lease on the replica of a load file.
    Lease,
}

#[derive(Clone, Copy, PartialEq)]
enum Deletes {
    Propagated,
    Ignored,
}

const FAULTS: [Fault; 7] = [
    Fault::None,
    Fault::Stalled,
    Fault::LostEvents,
    Fault::Reconnection,
    Fault::SubordinateCrash,
    Fault::MasterCrash,
    Fault::Lease,
];

/// The size that a load file had before one byte of the commit file was written.
struct Commit {
    load: String,
    size_bytes: u64,
}

struct Model {
    pair: Pair,
    random: fastrand::Rng,
    propagates_deletes: bool,
    last_name: u64,
    /// The files that come and go, as the master has them.
    churn: BTreeMap<String, Vec<u8>>,
    /// One for each byte of the commit file.
    commits: Vec<Commit>,
    /// The first bytes of each file that the master overwrote or had deleted, which may be lost with it.
    given_up: BTreeSet<Vec<u8>>,
    /// What the replica held when the round began.
    held: Vec<Vec<u8>>,
    /// Files that only the replica has, because the master was not there to see them go.
    excused: BTreeSet<PathBuf>,
}

/// Every file starts with its own random bytes, which name it wherever it goes.
fn birthmark(bytes: &[u8]) -> Vec<u8> {
    bytes[..bytes.len().min(16)].into()
}

impl Model {
    fn new(seed: u64, deletes: Deletes) -> Self {
        let propagates_deletes = deletes == Deletes::Propagated;
        let deletes = if propagates_deletes { "on" } else { "off" };
        Self {
            pair: Pair::running("auto", &format!("PROPAGATE_DELETES={deletes},PRIORITY=beat*,EXCLUDE=noise-*")),
            random: fastrand::Rng::with_seed(seed),
            propagates_deletes,
            last_name: 0,
            churn: BTreeMap::new(),
            commits: Vec::new(),
            given_up: BTreeSet::new(),
            held: Vec::new(),
            excused: BTreeSet::new(),
        }
    }

    fn fresh_name(&mut self, prefix: &str) -> String {
        self.last_name += 1;
        format!("{prefix}{}", self.last_name)
    }

    fn fresh_bytes(&mut self) -> Vec<u8> {
        let most = if self.random.u8(..15) == 0 { 1_500_000 } else { 4000 };
        data::noise(self.random.u64(..), self.random.usize(16..most))
    }

    fn commit(&mut self, load: String) {
        let bytes = self.fresh_bytes();
        self.pair.master.append(&load, bytes);
        let size_bytes = fs::metadata(self.pair.master.path(&load)).unwrap().len();
        self.commits.push(Commit { load, size_bytes });
        self.pair.master.append(COMMITS, "c");
    }

    fn create(&mut self) -> String {
        let dir = ["", "a/", "a/b/"][self.random.usize(..3)];
        let name = self.fresh_name(&format!("{dir}file-"));
        let bytes = self.fresh_bytes();
        self.pair.master.write(&name, &bytes);
        self.churn.insert(name.clone(), bytes);
        name
    }

    fn delete(&mut self, name: &str) {
        self.pair.master.remove(name);
        let bytes = self.churn.remove(name).unwrap();
        if self.propagates_deletes {
            self.given_up.insert(birthmark(&bytes));
        }
    }

    fn rename(&mut self, from: &str, to: String) {
        self.pair.master.rename(from, &to);
        let bytes = self.churn.remove(from).unwrap();
        self.given_up.extend(self.churn.insert(to, bytes).map(|overwritten| birthmark(&overwritten)));
    }

    fn change(&mut self) {
        if self.churn.is_empty() {
            self.create();
            return;
        }
        let name = self.random.choice(self.churn.keys()).unwrap().clone();
        let other = self.random.choice(self.churn.keys()).unwrap().clone();
        match self.random.u8(..12) {
            0..=3 => {
                self.create();
            }
            4 => {
                let more = self.fresh_bytes();
                self.pair.master.append(&name, &more);
                self.churn.get_mut(&name).unwrap().extend(more);
            }
            5 => {
                let bytes = self.fresh_bytes();
                self.pair.master.write(&name, &bytes);
                self.given_up.extend(self.churn.insert(name, bytes).map(|old| birthmark(&old)));
            }
            6 => {
                let to = if name != other && self.random.bool() { other } else { self.fresh_name("moved-") };
                self.rename(&name, to);
            }
            7 | 8 => {
                let beat = self.fresh_name("beat-");
                self.rename(&name, beat.clone());
                if self.random.bool() {
                    self.delete(&beat);
                }
            }
            9 => self.delete(&name),
            _ => {
                let load = self.fresh_name("load-");
                self.commit(load);
            }
        }
    }

    fn burst(&mut self) {
        for _ in 0..25 {
            self.change();
            self.check_order();
        }
    }

    /// Runs `work` while the master is frozen.
    fn unseen(&mut self, work: impl FnOnce(&mut Self)) {
        self.pair.master.freeze();
        work(self);
        self.pair.master.thaw();
    }

    fn overflow_events(&self) {
        let limit: usize =
            fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
        // The kernel merges equal neighbouring events, so two files take turns.
        let names = ["noise-1", "noise-2"];
        let files = names.map(|name| fs::File::create(self.pair.master.path(name)).unwrap());
        for turn in 0..=limit {
            files[turn % 2].set_len(0).unwrap();
        }
        for name in names {
            self.pair.master.remove(name);
        }
    }

    fn crash_subordinate_while_files_arrive(&mut self) {
        let mut names = Vec::new();
        self.unseen(|model| names = (0..40).map(|_| model.create()).collect());
        let deadline = Instant::now() + PATIENCE;
        while !self.pair.replica.path(&names[0]).exists() {
            assert!(Instant::now() < deadline, "nothing arrives");
            std::thread::sleep(Duration::from_micros(50));
        }
        self.pair.replica.kill();
        for name in &names {
            self.delete(name);
        }
    }

    fn play(&mut self, fault: Fault) {
        match fault {
            Fault::None => self.burst(),
            Fault::Stalled => self.unseen(Self::burst),
            Fault::LostEvents => self.unseen(|model| {
                model.burst();
                model.overflow_events();
                model.burst();
            }),
            Fault::Reconnection => {
                self.burst();
                self.pair.replica.stop();
                self.burst();
                self.pair.replica.start();
            }
            Fault::SubordinateCrash => {
                self.crash_subordinate_while_files_arrive();
                self.burst();
                self.pair.replica.start();
            }
            Fault::MasterCrash => {
                self.burst();
                self.pair.master.kill();
                self.burst();
                self.pair.master.start();
            }
            Fault::Lease => {
                let load = self.fresh_name("load-");
                self.commit(load.clone());
                self.settle(Fault::None);
                let lease = Writer::read_lease(&self.pair.replica.path(&load));
                self.commit(load);
                self.burst();
                eventually("the fault is met", || self.pair.master.status()["errors"].to_string().contains("load-"));
                self.check_order();
                drop(lease);
            }
        }
    }

    /// No commit is visible before the bytes that it vouches for.
    fn check_order(&self) {
        let committed = fs::metadata(self.pair.replica.path(COMMITS)).map_or(0, |found| found.len() as usize);
        for Commit { load, size_bytes } in &self.commits[..committed] {
            let arrived = fs::metadata(self.pair.replica.path(load)).map_or(0, |found| found.len());
            assert!(arrived >= *size_bytes, "order: a commit arrived when {load} had {arrived} of {size_bytes} bytes");
        }
    }

    /// The files that only the replica has, outside its own directories.
    fn extras(&self) -> BTreeSet<PathBuf> {
        let replica = &self.pair.replica.data;
        let names = trees::files_under(replica).into_iter().map(|path| path.strip_prefix(replica).unwrap().to_owned());
        names
            .filter(|name| !name.to_str().unwrap().starts_with(".nzpts") && !self.pair.master.path(name).exists())
            .collect()
    }

    /// What is still wrong with the replica.
    fn shortcoming(&self, fault: Fault) -> Option<String> {
        let Pair { master, replica } = &self.pair;
        let names = self.churn.keys().chain(self.commits.iter().map(|commit| &commit.load)).map(String::as_str);
        if let Some(name) = names.chain([COMMITS]).find(|name| replica.read(name) != master.read(name)) {
            return Some(format!("convergence: {name} differs"));
        }
        if let Some(waiting_on) = master.peer("waiting_on").as_str() {
            return Some(format!("convergence: the master waits on {waiting_on}"));
        }
        let must_delete = self.propagates_deletes && fault != Fault::MasterCrash;
        if !must_delete {
            return None;
        }
        self.extras().difference(&self.excused).next().map(|name| format!("deletes: {} is still there", name.display()))
    }

    fn settle(&mut self, fault: Fault) {
        let deadline = Instant::now() + PATIENCE;
        while let Some(shortcoming) = self.shortcoming(fault) {
            self.check_order();
            assert!(Instant::now() < deadline, "{shortcoming}");
            std::thread::sleep(Duration::from_millis(5));
        }
        // The last round's faults are over, so one more commit only tells that nothing is still on its way.
        let end = self.fresh_name("load-");
        self.commit(end);
        eventually("the round is over", || self.shortcoming(fault).is_none());

        let files = trees::files_under(&self.pair.replica.data);
        let is_staged = |path: &&PathBuf| path.starts_with(self.pair.replica.path(".nzptstmp"));
        let now_held: Vec<_> =
            files.iter().filter(|path| !is_staged(path)).filter_map(|path| fs::read(path).ok()).collect();
        for bytes in self.held.iter().filter(|bytes| !self.given_up.contains(&birthmark(bytes))) {
            assert!(now_held.iter().any(|now| now.starts_with(bytes)), "destroyed: {} bytes are nowhere", bytes.len());
        }
        self.held = now_held;
        self.excused = self.extras();
    }
}

fn check_histories(deletes: Deletes) {
    let seeds = std::env::var("PTS_SEEDS").unwrap_or("0..3".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        let mut model = Model::new(seed, deletes);
        let mut faults = FAULTS;
        model.random.shuffle(&mut faults);
        for fault in faults {
            eprintln!("seed {seed}: {fault:?}");
            model.play(fault);
            model.settle(fault);
        }
    }
}

#[test]
fn every_history_converges_in_order_and_destroys_nothing() {
    check_histories(Deletes::Ignored);
}

#[test]
fn every_history_converges_in_order_with_its_deletes() {
    check_histories(Deletes::Propagated);
}
