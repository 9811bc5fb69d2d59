//! What a feeder is given and what it gives back, as a trait and plain values.

use std::io;
use std::ops::Range;

use anyhow::Result;

use crate::replication::master::decisions::Opened;
use crate::replication::master::decisions::index::{EntryKey, IndexNode, IndexRun, ReadIndex};
use crate::wire::control::{AbsentCompanion, Action, Op, Sibling};
use crate::wire::{RelPath, Stat};

/// The index as one batch sees it.
#[derive(Clone, Copy)]
pub struct IndexView<'a> {
    pub index: &'a dyn ReadIndex,
    pub run: IndexRun,
    /// The first scan was still running before `index` was read.
    pub is_cold: bool,
    /// How far each lane is known to be durable.
    pub positions: [u64; 2],
}

/// Which bytes of an open file to send.
pub enum Portion {
    /// The file from its start. A file that is `at_rest` still looks as the index has it.
    Start { most_bytes: u64, at_rest: bool },
    /// All of one of `WHOLE_FILES`.
    Finished,
    /// Nothing, unless the subordinate cannot link to this other name of the file.
    Link(Sibling),
    /// Appended bytes. `sharing` names the file between two rewrites, so that sessions can share frames.
    Tail { range: Range<u64>, sharing: u64 },
}

/// An operation to offer, with `B` as the origin of its bytes.
pub struct DueOperation<B> {
    pub op: Op,
    pub bytes: Option<B>,
    /// Why the operation is `Missed`, if that is an error.
    pub fault: Option<String>,
    /// Later operations must wait if the bytes cannot be read for now.
    pub holds_lane: bool,
}

impl<B> DueOperation<B> {
    pub fn plain(op: Op) -> Self {
        Self { op, bytes: None, fault: None, holds_lane: true }
    }

    /// An operation that only advances the position.
    pub fn nothing(lineage: u64) -> Self {
        Self::plain(Op::new(RelPath::ROOT, lineage, Action::Nothing))
    }
}

/// A file that was deleted before a change to it could be sent.
pub struct UnsentFile {
    pub node: u64,
    /// The file's path at the time of the change.
    pub path: RelPath,
    pub last_path: RelPath,
    pub change_position: u64,
    pub delete_position: u64,
}

/// All that a feeder needs beyond its view of the index: the files, and the watcher.
pub trait FeederPort {
    type File;
    /// What the engine reads an operation's bytes from.
    type Bytes: Send;

    /// Opens the file at the node's path, if [`IndexNode::is_same_file`] says that it is the node's.
    fn open_in_place(&self, node: &IndexNode) -> Option<(Self::File, Stat)>;

    /// Has the watcher open a node's file wherever it is by now.
    fn open_through_watcher(&mut self, node: u64) -> Result<Opened<Self::File>>;

    /// Returns once the journal has every change that was made under `top` before the call.
    fn scan(&mut self, top: RelPath) -> Result<()>;

    /// [`ReadIndex::end_position`] in the index as it is now, which may be ahead of the view.
    fn end_position(&mut self, node: u64) -> Result<u64>;

    /// Calls `Claims::claim_for_sending` on the claims that the watcher shares.
    fn claim_for_sending(&mut self, head: EntryKey) -> bool;

    /// If the file is a database, returns the journals that will not arrive beside it.
    fn absent_journals(&self, path: &RelPath, file: &Self::File, stat: &Stat) -> Vec<AbsentCompanion>;

    /// Reads what the offer of a portion has to say about the file.
    fn prepare(
        &self,
        node: &IndexNode,
        file: Self::File,
        stat: Stat,
        portion: Portion,
        under_default_acl: bool,
    ) -> io::Result<(Self::Bytes, Action)>;

    fn is_whole_file(&self, _path: &RelPath) -> bool {
        false
    }

    /// Whether a file is known to be open for writing.
    fn is_being_written(&self, _file: &Self::File) -> bool {
        false
    }

    /// Whether a file is likely to stay as it is, so that a hard link on the replica would last.
    fn is_worth_linking(&self, _file: &Self::File, _stat: &Stat, _has_grown: bool) -> bool {
        false
    }

    /// Calls `work` for each item, perhaps side by side.
    fn side_by_side<T: Sync, R: Send>(&self, items: &[T], work: fn(&Self, &T) -> R) -> Vec<R> {
        items.iter().map(|item| work(self, item)).collect()
    }

    /// Whether the node's next rewrite will be a few changed pages, which the subordinate need not compare.
    fn may_overlap(&mut self, _node: u64) -> bool {
        false
    }

    /// Whether the subordinate was last sent a much larger state of the node than one of `size`.
    fn was_cut(&self, node: u64, size: u64) -> bool;

    /// Whether the file grows beyond what the index has as fast as a copy does. Finding out takes a moment.
    fn is_being_copied_to(&mut self, node: &IndexNode) -> bool;

    fn note_vanished(&mut self, file: UnsentFile);
}
