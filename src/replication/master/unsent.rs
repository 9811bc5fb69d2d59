//! Logs and counts the files that the master skipped, or lost before it could send them.
//! This module writes the logs, and reads the tree to recognise a database's journal.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use super::decisions::feeder::UnsentFile;
use crate::store::{Tree, companions};
use crate::telemetry::TransferLog;
use crate::wire::{RelPath, fingerprint};

const MOST_REMEMBERED: usize = 10_000;

#[derive(Default)]
struct VanishedFiles {
    /// The newest is first.
    latest: VecDeque<UnsentFile>,
    /// Each subordinate's feeder reports a node, and it counts once.
    nodes: HashSet<u64>,
    count: u64,
}

pub struct Unsent {
    tree: Tree,
    log: Arc<TransferLog>,
    vanished: Mutex<VanishedFiles>,
    /// Fingerprints of paths.
    logged_specials: Mutex<HashSet<u64>>,
}

impl Unsent {
    pub fn new(tree: Tree, log: Arc<TransferLog>) -> Self {
        Self { tree, log, vanished: Mutex::default(), logged_specials: Mutex::default() }
    }

    pub fn note_special(&self, path: &RelPath) {
        let mut logged = self.logged_specials.lock();
        if logged.len() < MOST_REMEMBERED && logged.insert(fingerprint(path)) {
            tracing::info!("skipping {path}: FIFOs, sockets and devices are not replicated");
            self.log.write([format!("skipped kind=special path={path}")]);
        }
    }

    /// A database's journal is meant to come and go, so its loss is not worth a word.
    fn is_transient(&self, path: &RelPath) -> bool {
        companions::is_companion(&self.tree, path)
    }

    /// Notes a file that was deleted before the watcher could look at it.
    pub fn note_vanished_unseen(&self, path: &RelPath) {
        if !self.is_transient(path) {
            self.count_and_log(&mut self.vanished.lock(), path);
        }
    }

    /// Notes a file that was deleted after a change to it was journalled.
    pub fn note_vanished(&self, file: UnsentFile) {
        if self.is_transient(&file.path) {
            return;
        }
        let mut vanished = self.vanished.lock();
        if vanished.nodes.len() == MOST_REMEMBERED {
            vanished.nodes.clear();
        }
        if vanished.nodes.insert(file.node) {
            self.count_and_log(&mut vanished, &file.path);
            vanished.latest.truncate(MOST_REMEMBERED - 1);
            vanished.latest.push_front(file);
        }
    }

    fn count_and_log(&self, vanished: &mut VanishedFiles, path: &RelPath) {
        vanished.count += 1;
        tracing::warn!("{path} vanished before it could be sent");
        self.log.write([format!("vanished path={path}")]);
    }

    pub fn vanished_count(&self) -> u64 {
        self.vanished.lock().count
    }

    /// The files under `tops` that were there after position `start`, were due by `end`, and never went.
    pub fn vanished_between(&self, start: u64, end: u64, tops: &[RelPath]) -> Vec<RelPath> {
        let is_covered = |file: &&UnsentFile| {
            file.delete_position > start
                && file.change_position <= end
                && tops.iter().any(|top| file.path.is_within(top) || file.last_path.is_within(top))
        };
        self.vanished.lock().latest.iter().filter(is_covered).map(|file| file.last_path.clone()).collect()
    }
}
