//! A subordinate in memory, which like the real one overwrites or deletes a file only if its ledger has
//! the operation's lineage for that file, and keeps aside whatever else is in the way.

use std::collections::BTreeMap;

use super::tree::Words;
use crate::replication::requests::Doubt;
use crate::wire::RelPath;
use crate::wire::control::{Action, Op};

#[derive(Clone, Copy)]
struct LedgerRow {
    lineage: u64,
    as_of: u64,
    /// What is at the path was written for this lineage.
    is_own: bool,
    /// The path is missing or has missed a change.
    is_doubted: bool,
}

impl LedgerRow {
    fn missing(lineage: u64) -> Self {
        Self { lineage, as_of: 0, is_own: false, is_doubted: true }
    }
}

#[derive(Clone, PartialEq)]
pub enum ReplicaItem {
    Dir,
    File(Words),
}

#[derive(Default)]
pub struct ModelReplica {
    pub items: BTreeMap<RelPath, ReplicaItem>,
    /// The files that were moved to `.nzptskept`.
    kept: Vec<Words>,
    /// The files that were overwritten or deleted since the last check.
    pub destroyed: Vec<Words>,
    ledger: BTreeMap<RelPath, LedgerRow>,
    pub run: u64,
    pub positions: [u64; 2],
    /// How many words arrived that the replica did not already have at their path.
    pub received_words: usize,
}

impl ModelReplica {
    pub fn file(&self, path: &RelPath) -> Option<&Words> {
        match self.items.get(path)? {
            ReplicaItem::File(words) => Some(words),
            ReplicaItem::Dir => None,
        }
    }

    /// Whether some file, in its place or kept aside, starts with these words.
    pub fn has_anywhere(&self, words: &Words) -> bool {
        self.items.keys().filter_map(|path| self.file(path)).chain(&self.kept).any(|file| file.starts_with(words))
    }

    pub fn doubts(&self) -> Vec<Doubt> {
        let doubted = self.ledger.iter().filter(|(_, row)| row.is_doubted);
        doubted
            .map(|(path, row)| Doubt { path: path.clone(), lineage: row.lineage, unchecked: None, is_doomed: false })
            .collect()
    }

    /// Begins a session. Files from a part of the journal that the master has lost stop being the master's.
    pub fn resume(&mut self, run: u64, valid_through: u64) {
        self.run = run;
        self.positions = self.positions.map(|position| position.min(valid_through));
        if valid_through == 0 {
            self.ledger.clear();
        }
        for row in self.ledger.values_mut().filter(|row| row.as_of.max(row.lineage) > valid_through) {
            *row = LedgerRow::missing(0);
        }
    }

    fn row(&self, path: &RelPath, lineage: u64) -> Option<LedgerRow> {
        self.ledger.get(path).copied().filter(|row| row.lineage == lineage)
    }

    fn owns(&self, path: &RelPath, lineage: u64) -> bool {
        self.row(path, lineage).is_some_and(|row| row.is_own) && self.items.contains_key(path)
    }

    fn is_current(&self, path: &RelPath, lineage: u64) -> bool {
        self.row(path, lineage).is_some_and(|row| !row.is_doubted)
    }

    /// Puts an item in place, and returns the file that was there.
    fn place(&mut self, path: &RelPath, item: ReplicaItem) -> Option<Words> {
        for dir in path.parent().ancestry() {
            self.items.entry(dir).or_insert(ReplicaItem::Dir);
        }
        match self.items.insert(path.clone(), item)? {
            ReplicaItem::File(old) => Some(old),
            ReplicaItem::Dir => None,
        }
    }

    /// Puts a file in place. What was there is destroyed if it is of the `expendable` lineage, and otherwise kept.
    fn place_file(&mut self, path: &RelPath, words: Words, expendable: Option<u64>) {
        let may_destroy = expendable.is_some_and(|lineage| self.owns(path, lineage));
        let old = self.place(path, ReplicaItem::File(words));
        if may_destroy { self.destroyed.extend(old) } else { self.kept.extend(old) }
    }

    fn take_file(&mut self, path: &RelPath) -> Words {
        let Some(ReplicaItem::File(words)) = self.items.remove(path) else { panic!("{path} is no file") };
        words
    }

    fn vouch(&mut self, op: &Op) {
        let row = LedgerRow { lineage: op.lineage, as_of: op.as_of, is_own: true, is_doubted: false };
        self.ledger.insert(op.path.clone(), row);
    }

    /// Writes the first `size` of `words`, or as many more as the replica has already.
    pub fn write_whole(&mut self, op: &Op, words: &[u32], size: usize) {
        let old = self.file(&op.path).cloned().unwrap_or_default();
        let new = &words[..old.len().clamp(size, words.len())];
        self.received_words += new.iter().filter(|word| !old.contains(word)).count();
        if new.starts_with(&old) {
            self.place(&op.path, ReplicaItem::File(new.into()));
        } else {
            self.place_file(&op.path, new.into(), op.may_replace.then_some(op.lineage));
        }
        self.vouch(op);
    }

    /// Extends the file to `words`. Returns false if the file is not what the append assumes.
    pub fn append(&mut self, op: &Op, words: &[u32], from: usize) -> bool {
        let Some(old) = self.file(&op.path) else { return false };
        let fits = old.len() >= from && (words.starts_with(old) || old.starts_with(words));
        if !fits || !self.owns(&op.path, op.lineage) || !self.is_current(&op.path, op.lineage) {
            return false;
        }
        if words.len() > old.len() {
            self.received_words += words.len() - old.len();
            self.place(&op.path, ReplicaItem::File(words.into()));
        }
        self.vouch(op);
        true
    }

    /// Applies an operation that carries no bytes.
    pub fn apply_to_names(&mut self, op: &Op) {
        match &op.action {
            Action::Dir(_) => {
                self.place(&op.path, ReplicaItem::Dir);
                self.vouch(op);
            }
            Action::Rename { from, is_dir, replaces } if self.owns(from, op.lineage) => {
                if *is_dir {
                    self.move_dir(from, &op.path)
                } else {
                    self.move_file(op, from, *replaces)
                }
            }
            Action::Rename { from, replaces, .. } => self.skip_rename(op, from, *replaces),
            Action::Delete => self.delete(op),
            Action::Forget => self.forget(op),
            Action::Supersede { by, lineage, may_move } => self.supersede(op, by, *lineage, *may_move),
            Action::Expect if self.row(&op.path, op.lineage).is_some() => {}
            Action::Expect | Action::Missed => self.doubt(op),
            Action::Nothing => {}
            other => unreachable!("nothing in the model leads to {other:?}"),
        }
    }

    pub fn doubt(&mut self, op: &Op) {
        let row = match self.ledger.get(&op.path) {
            Some(row) if row.lineage == op.lineage => *row,
            Some(later) if op.position != 0 && later.lineage > op.position => return,
            _ => LedgerRow::missing(op.lineage),
        };
        self.ledger.insert(op.path.clone(), LedgerRow { is_doubted: true, ..row });
    }

    fn forget(&mut self, op: &Op) {
        if self.row(&op.path, op.lineage).is_some() {
            self.ledger.remove(&op.path);
        }
    }

    fn delete(&mut self, op: &Op) {
        let has_entries = self.items.keys().any(|path| *path != op.path && path.is_within(&op.path));
        if self.owns(&op.path, op.lineage)
            && !has_entries
            && let Some(ReplicaItem::File(words)) = self.items.remove(&op.path)
        {
            self.destroyed.push(words);
        }
        self.forget(op);
    }

    fn supersede(&mut self, op: &Op, by: &RelPath, lineage: u64, may_move: bool) {
        if !self.owns(&op.path, op.lineage) {
            return self.forget(op);
        }
        let is_prefix = self.file(by).zip(self.file(&op.path)).is_some_and(|(new, old)| new.starts_with(old));
        if is_prefix || self.is_current(by, lineage) {
            return self.delete(op);
        }
        let words = self.take_file(&op.path);
        if may_move && !self.items.contains_key(by) {
            self.place(by, ReplicaItem::File(words));
        } else {
            self.kept.push(words);
        }
        self.forget(op);
    }

    fn move_file(&mut self, op: &Op, from: &RelPath, replaces: u64) {
        let words = self.take_file(from);
        self.place_file(&op.path, words, Some(replaces));
        let row = self.ledger.remove(from).unwrap();
        self.ledger.insert(op.path.clone(), LedgerRow { as_of: row.as_of.max(op.as_of), ..row });
    }

    /// Merges the directory into any that is there already.
    fn move_dir(&mut self, from: &RelPath, to: &RelPath) {
        let items: Vec<_> = self.items.extract_if(.., |path, _| path.is_within(from)).collect();
        for (path, item) in items {
            let place = path.rebased(from, to).unwrap();
            if let Some(row) = self.ledger.get_mut(&place) {
                row.is_own = false;
            }
            let old = self.place(&place, item);
            self.kept.extend(old);
        }
        let rows: Vec<_> = self.ledger.extract_if(.., |path, _| path.is_within(from)).collect();
        self.ledger.extend(rows.into_iter().map(|(path, row)| (path.rebased(from, to).unwrap(), row)));
    }

    /// There is nothing to move, so the file will be sent, over what the rename overwrote.
    fn skip_rename(&mut self, op: &Op, from: &RelPath, replaces: u64) {
        if self.row(from, op.lineage).is_some() {
            self.ledger.remove(from);
        }
        if let Some(overwritten) = self.row(&op.path, replaces) {
            self.ledger.insert(op.path.clone(), LedgerRow { lineage: op.lineage, is_doubted: true, ..overwritten });
        }
    }
}
