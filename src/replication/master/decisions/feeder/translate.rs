//! Turns a journal entry into an operation, given all that has happened to its node since.
//! This module touches only the [`Describer`] that it is given.

use std::collections::HashMap;

use anyhow::Result;

use super::describe::{Described, Describer, DueBytes, DueChange};
use super::port::{DueOperation, FeederPort};
use crate::replication::master::decisions::index::{Change, EntryKey, Fate, IndexNode, JournalEntry, ReadIndex};
use crate::wire::Kind;
use crate::wire::control::{Action, Op};

/// Which entries to leave out, of a node that was rewritten after the entry being read.
#[derive(Clone, Copy)]
enum Shortcut {
    /// The entries before this rewrite. The rewrite is sent even if there is another by then, so that a file
    /// that is rewritten all the time still gets through.
    Before(u64),
    /// The entries up to here, because the file was sent as it was at this position.
    Through(u64),
    /// The entries before this append, which is sent as the whole file.
    Grown(u64),
}

impl Shortcut {
    fn skips(self, position: u64) -> bool {
        match self {
            Self::Before(end) | Self::Grown(end) => position < end,
            Self::Through(end) => position <= end,
        }
    }
}

#[derive(Default)]
pub struct Translator {
    /// By node.
    shortcuts: HashMap<u64, Shortcut>,
}

fn without_bytes<B>(entry: &JournalEntry, action: Action) -> Described<B> {
    Described::Ready(DueOperation::plain(Op::new(entry.path.clone(), entry.node, action)))
}

impl Translator {
    /// Whether the node's entry at `position` will be left out.
    pub fn skips(&self, node: u64, position: u64) -> bool {
        self.shortcuts.get(&node).is_some_and(|shortcut| shortcut.skips(position))
    }

    /// Whether the node's entries are translated without regard to its earlier ones.
    pub fn is_plain(&self, node: u64) -> bool {
        !self.shortcuts.contains_key(&node)
    }

    /// Has the node sent whole in the place of its entry at `position`, and not before.
    pub fn put_off(&mut self, node: u64, position: u64) {
        self.shortcuts.insert(node, Shortcut::Grown(position));
    }

    /// Translates the entries of a lane, in order. An entry that is `Unavailable` may be given again.
    pub fn translate<P: FeederPort>(
        &mut self,
        describer: &mut Describer<'_, P>,
        key: EntryKey,
        entry: &JournalEntry,
    ) -> Result<Described<P::Bytes>> {
        if let Some(described) = describer.take_described(entry.node)? {
            return Ok(described);
        }
        let index = describer.view.index;
        match &entry.change {
            &Change::Rename { ref from, is_dir, replaces } => {
                let rename =
                    Op::new(entry.path.clone(), entry.node, Action::Rename { from: from.clone(), is_dir, replaces });
                Ok(Described::Ready(DueOperation::plain(Op { as_of: key.position, ..rename })))
            }
            Change::Delete(fate) => {
                self.shortcuts.remove(&entry.node);
                let action = match action_for(fate, index)? {
                    // The file was renamed back, and the replica would take its old copy for the new one.
                    Action::Supersede { by, .. } if by == entry.path => Action::Forget,
                    // The file may have been rewritten while the master was down. Lineage 0 has the replica compare.
                    Action::Supersede { by, may_move, .. } if key.position <= describer.view.run.start => {
                        Action::Supersede { by, lineage: 0, may_move }
                    }
                    action => action,
                };
                Ok(without_bytes(entry, action))
            }
            change => match index.node(entry.node)? {
                None => Ok(Described::Ready(DueOperation::nothing(entry.node))),
                // The index has all of a directory or a link, so these can be sent even after their end.
                Some(node) if node.stat.kind != Kind::File => {
                    describer.describe(&due_change(&node, entry, key.position, DueBytes::UpTo(0)))
                }
                Some(node) if matches!(change, Change::Moved { .. }) => {
                    let arrival = due_change(&node, entry, key.position, DueBytes::UpTo(0)).arrival();
                    let expect = Op::new(entry.path.clone(), entry.node, Action::Expect);
                    Ok(Described::Ready(DueOperation::plain(Op { arrival, ..expect })))
                }
                Some(node) => self.translate_write(describer, key, entry, &node),
            },
        }
    }

    /// Translates an append or a rewrite. A change that cannot be sent is `Missed`, which leaves a doubt,
    /// so that `pts wait` waits for what replaced it.
    fn translate_write<P: FeederPort>(
        &mut self,
        describer: &mut Describer<'_, P>,
        key: EntryKey,
        entry: &JournalEntry,
        node: &IndexNode,
    ) -> Result<Described<P::Bytes>> {
        let shortcut = self.shortcuts.get(&node.id).copied();
        if self.skips(node.id, key.position) {
            if matches!(shortcut, Some(Shortcut::Through(end)) if end == key.position) {
                self.shortcuts.remove(&node.id);
            }
            // The doubt has the file sent even if the session ends before its turn.
            if matches!(shortcut, Some(Shortcut::Grown(_))) && matches!(entry.change, Change::Whole { .. }) {
                return Ok(without_bytes(entry, Action::Missed));
            }
            return Ok(Described::Ready(DueOperation::nothing(node.id)));
        }
        let mut next_shortcut = None;
        let described = if let Some(ending) = node.ending {
            let had_bytes = entry.change.bytes() > 0 || matches!(entry.change, Change::Whole { .. });
            if ending.vanished && had_bytes {
                describer.note_vanished(node, &entry.path, entry.since, ending.position);
            }
            without_bytes(entry, Action::Missed)
        } else if node.rewritten <= key.position {
            let bytes = match entry.change {
                Change::Tail { from, size } if !matches!(shortcut, Some(Shortcut::Grown(_))) => {
                    DueBytes::Tail(from..size)
                }
                _ => DueBytes::UpTo(entry.change.size().unwrap_or(u64::MAX)),
            };
            describer.describe(&due_change(node, entry, key.position, bytes))?
        } else if matches!(shortcut, Some(Shortcut::Before(_))) {
            // The file was put off once already, so it goes as it is now.
            next_shortcut = Some(Shortcut::Through(node.touched[key.lane]));
            describer.describe(&due_change(node, entry, u64::MAX, DueBytes::UpTo(u64::MAX)))?
        } else {
            // The entry's bytes are overwritten, and the rewrite has its own place in the order.
            next_shortcut = Some(Shortcut::Before(node.rewritten));
            without_bytes(entry, Action::Missed)
        };
        if matches!(described, Described::Ready(_)) {
            self.shortcuts.remove(&node.id);
            self.shortcuts.extend(next_shortcut.map(|shortcut| (node.id, shortcut)));
        }
        Ok(described)
    }
}

fn due_change<'a>(node: &'a IndexNode, entry: &'a JournalEntry, position: u64, bytes: DueBytes) -> DueChange<'a> {
    DueChange { node, path: &entry.path, since: entry.since, position: Some(position), bytes }
}

/// What the subordinate is to do with its file of a node that has ended.
fn action_for(fate: &Fate, index: &dyn ReadIndex) -> Result<Action> {
    Ok(match *fate {
        Fate::Stays => Action::Forget,
        Fate::Goes => Action::Delete,
        Fate::Companion { was_watched, propagate } => Action::Withdraw { was_watched, propagate },
        Fate::Superseded { ref to, successor: None, propagate } => {
            Action::Supersede { by: to.clone(), lineage: 0, may_move: !propagate }
        }
        Fate::Superseded { ref to, successor: Some(lineage), propagate } => {
            let successor = index.node(lineage)?;
            if propagate && successor.as_ref().is_none_or(IndexNode::has_vanished) {
                return Ok(Action::Delete);
            }
            Action::Supersede { by: successor.map_or(to.clone(), |node| node.path), lineage, may_move: !propagate }
        }
    })
}
