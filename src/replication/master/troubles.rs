//! What the master could not scan, had to skip, or lost before sending.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Instant;

use super::Master;
use super::index::Node;
use crate::store::{self, companions};
use crate::wire::{RelPath, fingerprint};

const MOST_REMEMBERED: usize = 10_000;

struct Vanished {
    path: RelPath,
    last_path: RelPath,
    /// The position of the entry that could not be sent, and of the delete.
    unsent: u64,
    deleted: u64,
}

#[derive(Default)]
pub(super) struct Troubles {
    faults: BTreeMap<RelPath, (store::Error, Instant)>,
    /// The path behind which the watcher waits.
    held_at: Option<RelPath>,
    logged_specials: HashSet<u64>,
    vanished: VecDeque<Vanished>,
    vanished_nodes: HashSet<u64>,
    vanished_count: u64,
}

impl Master {
    pub(super) fn note_fault(&self, error: &store::Error) {
        let faults = &mut self.troubles.lock().faults;
        let has_room = faults.len() < MOST_REMEMBERED || faults.contains_key(&error.path);
        if has_room && faults.insert(error.path.clone(), (error.clone(), Instant::now())).is_none() {
            tracing::warn!("{error}; it will be tried again");
        }
    }

    pub(super) fn has_fault(&self, path: &RelPath) -> bool {
        self.troubles.lock().faults.contains_key(path)
    }

    /// Whether a fault that may pass was met at or under `top`.
    pub(super) fn has_passing_fault(&self, top: &RelPath) -> bool {
        let faults = &self.troubles.lock().faults;
        let mut from_top =
            faults.range(top.clone()..).take_while(|(path, _)| path.as_bytes().starts_with(top.as_bytes()));
        from_top.any(|(path, (error, _))| path.is_within(top) && error.may_pass())
    }

    pub(super) fn note_held_at(&self, path: Option<&RelPath>) {
        self.troubles.lock().held_at = path.cloned();
    }

    /// The fault behind which the watcher waits, if it does.
    pub(super) fn holding_fault(&self) -> Option<store::Error> {
        let troubles = self.troubles.lock();
        let top = troubles.held_at.as_ref()?;
        troubles.faults.values().map(|(error, _)| error).find(|error| error.path.is_within(top)).cloned()
    }

    /// Forgets the faults under `top` that a scan begun at `since` did not meet again.
    pub(super) fn clear_faults(&self, top: &RelPath, since: Instant) {
        self.troubles.lock().faults.retain(|path, (_, met)| *met >= since || !path.is_within(top));
    }

    pub fn faults(&self) -> Vec<(RelPath, String)> {
        self.troubles.lock().faults.iter().map(|(path, (error, _))| (path.clone(), error.to_string())).collect()
    }

    pub(super) fn note_special(&self, path: &RelPath) {
        let logged = &mut self.troubles.lock().logged_specials;
        if logged.len() < MOST_REMEMBERED && logged.insert(fingerprint(path)) {
            tracing::info!("skipping {path}: FIFOs, sockets and devices are not replicated");
            self.log.write([format!("skipped kind=special path={path}")]);
        }
    }

    /// `entry` is the node, the position that went unsent and that of the delete. It is `None` for
    /// a file that was gone before the master could look at it.
    pub(super) fn note_vanished(&self, path: &RelPath, entry: Option<(&Node, u64, u64)>) {
        // A database's journal is meant to come and go.
        if companions::is_companion(&self.tree, path) {
            return;
        }
        let mut troubles = self.troubles.lock();
        if let Some((node, unsent, deleted)) = entry {
            if troubles.vanished_nodes.len() == MOST_REMEMBERED {
                troubles.vanished_nodes.clear();
            }
            if !troubles.vanished_nodes.insert(node.id) {
                return;
            }
            troubles.vanished.truncate(MOST_REMEMBERED - 1);
            troubles.vanished.push_front(Vanished {
                path: path.clone(),
                last_path: node.path.clone(),
                unsent,
                deleted,
            });
        }
        troubles.vanished_count += 1;
        tracing::warn!("{path} vanished before it could be sent");
        self.log.write([format!("vanished path={path}")]);
    }

    pub fn vanished_count(&self) -> u64 {
        self.troubles.lock().vanished_count
    }

    /// Files under `tops` that were there after position `start`, were due by `end`, and never went.
    pub(super) fn vanished_between(&self, start: u64, end: u64, tops: &[RelPath]) -> Vec<RelPath> {
        let covered = |file: &&Vanished| {
            file.deleted > start
                && file.unsent <= end
                && tops.iter().any(|top| file.path.is_within(top) || file.last_path.is_within(top))
        };
        self.troubles.lock().vanished.iter().filter(covered).map(|file| file.last_path.clone()).collect()
    }
}
