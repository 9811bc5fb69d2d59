//! Turns a node of the index into the operation that sends it, from the file as it is now.
//! This module touches only the view and the port that it is given.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::ops::Range;

use anyhow::Result;

use super::port::{DueOperation, FeederPort, IndexView, Portion, UnsentFile};
use super::siblings::Siblings;
use crate::replication::master::decisions::Opened;
use crate::replication::master::decisions::index::{IndexNode, IndexRun, JournalEntry};
use crate::store::Error;
use crate::store::attributes::has_default_acl;
use crate::wire::control::{Action, Arrival, Lane, Op, Sibling};
use crate::wire::{Attributes, Kind, RelPath, Stat, fingerprint};

/// Which bytes of a file the journal asks for.
pub enum DueBytes {
    /// The file from its start, up to this size.
    UpTo(u64),
    Tail(Range<u64>),
}

/// A change to one node that is due to be sent.
pub struct DueChange<'a> {
    pub node: &'a IndexNode,
    /// Where the subordinate is to put the node, which may be behind a rename.
    pub path: &'a RelPath,
    /// The position that asks for the change.
    pub since: u64,
    /// The position whose state of the file is due. `None` for a repair, which sends the latest.
    pub position: Option<u64>,
    pub bytes: DueBytes,
}

impl DueChange<'_> {
    fn op(&self, action: Action) -> Op {
        let as_of = self.node.touched[Lane::Ordered].max(self.node.touched[Lane::Urgent]);
        Op { as_of, ..Op::new(self.path.clone(), self.node.id, action) }
    }

    /// The node's arrival, unless this change comes before it.
    pub fn arrival(&self) -> Option<Arrival> {
        let is_reached = self.position.is_none_or(|position| position >= self.node.arrived);
        self.node.arrival.filter(|_| is_reached && *self.path == self.node.path)
    }

    fn missed<B>(&self, fault: Option<String>) -> Described<B> {
        Described::Ready(DueOperation { fault, ..DueOperation::plain(self.op(Action::Missed)) })
    }

    fn unreadable<B>(&self, error: Error) -> Described<B> {
        if error.may_pass() { Described::Unavailable(error) } else { self.missed(Some(error.to_string())) }
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
pub enum Described<B> {
    Ready(DueOperation<B>),
    /// The file cannot be read, for a reason that may pass.
    Unavailable(Error),
}

/// What a file's offer needs to know from the index.
#[derive(Clone, Copy)]
struct Circumstances {
    run: IndexRun,
    is_cold: bool,
    under_default_acl: bool,
}

/// A file whose latest entry asks for all of it.
pub struct UpcomingFile {
    pub position: u64,
    pub entry: JournalEntry,
    pub node: IndexNode,
}

impl UpcomingFile {
    fn due(&self) -> Option<DueChange<'_>> {
        let Self { position, entry, node } = self;
        let bytes = DueBytes::UpTo(entry.change.size()?);
        Some(DueChange { node, path: &entry.path, since: entry.since, position: Some(*position), bytes })
    }
}

/// Describes the nodes of one batch.
pub struct Describer<'a, P: FeederPort> {
    pub view: IndexView<'a>,
    pub port: &'a mut P,
    siblings: &'a mut Siblings,
    /// The directory that was last asked about, because a batch's files mostly share one.
    latest_dir: RelPath,
    latest_dir_has_default_acl: bool,
    /// What `describe_ahead` found, by node.
    ahead: HashMap<u64, (UpcomingFile, Described<P::Bytes>)>,
}

impl<'a, P: FeederPort> Describer<'a, P> {
    pub fn new(view: IndexView<'a>, port: &'a mut P, siblings: &'a mut Siblings) -> Self {
        Self {
            view,
            port,
            siblings,
            latest_dir: RelPath::ROOT,
            latest_dir_has_default_acl: false,
            ahead: HashMap::new(),
        }
    }

    fn is_under_default_acl(&mut self, node: &IndexNode) -> Result<bool> {
        let dir = node.path.parent();
        if dir != self.latest_dir {
            let above = self.view.index.node_at(&dir)?;
            self.latest_dir_has_default_acl = above.is_some_and(|above| has_default_acl(&above.xattrs));
            self.latest_dir = dir;
        }
        Ok(self.latest_dir_has_default_acl)
    }

    fn circumstances_of(&mut self, node: &IndexNode) -> Result<Circumstances> {
        let under_default_acl = self.is_under_default_acl(node)?;
        Ok(Circumstances { run: self.view.run, is_cold: self.view.is_cold, under_default_acl })
    }

    /// Describes files side by side, for `take_described`. One that is not in its place is left to its turn.
    pub fn describe_ahead(&mut self, files: Vec<UpcomingFile>) -> Result<()> {
        let with_circumstances = |file: UpcomingFile| Ok((self.circumstances_of(&file.node)?, file));
        let files = files.into_iter().map(with_circumstances).collect::<Result<Vec<_>>>()?;
        let described = self.port.side_by_side(&files, |port, (circumstances, upcoming)| {
            let due = upcoming.due()?;
            let (file, stat) = port.open_in_place(due.node)?;
            Some(describe_open_file(port, *circumstances, &due, file, stat, None))
        });
        let found = files.into_iter().zip(described);
        self.ahead.extend(found.filter_map(|((_, file), described)| Some((file.node.id, (file, described?)))));
        Ok(())
    }

    pub fn take_described(&mut self, node: u64) -> Result<Option<Described<P::Bytes>>> {
        let Some((upcoming, described)) = self.ahead.remove(&node) else { return Ok(None) };
        match (self.siblings.find(self.view.index, &upcoming.node, upcoming.position)?, upcoming.due()) {
            (Some(sibling), Some(due)) => self.describe_file(&due, Some(sibling)).map(Some),
            _ => Ok(Some(described)),
        }
    }

    pub fn describe(&mut self, due: &DueChange<'_>) -> Result<Described<P::Bytes>> {
        let node = due.node;
        let meta = node.stat.meta;
        let action = match node.stat.kind {
            Kind::Dir => {
                let under_default_acl = self.is_under_default_acl(node)?;
                Action::Dir(Attributes { meta, xattrs: node.xattrs.clone(), under_default_acl })
            }
            Kind::Symlink => Action::Symlink { meta, target: node.link_target.clone() },
            Kind::File | Kind::Special => {
                // A repair takes nothing on trust, so it never links.
                let sibling = due.position.map(|position| self.siblings.find(self.view.index, node, position));
                return self.describe_file(due, sibling.transpose()?.flatten());
            }
        };
        Ok(Described::Ready(DueOperation::plain(due.op(action))))
    }

    fn open(&mut self, node: &IndexNode) -> Result<Opened<P::File>> {
        if let Some((file, stat)) = self.port.open_in_place(node) {
            return Ok(Opened::File(file, stat));
        }
        match self.port.open_through_watcher(node.id)? {
            Opened::Lost { look_at } => {
                self.port.scan(look_at)?;
                self.port.open_through_watcher(node.id)
            }
            opened => Ok(opened),
        }
    }

    fn describe_file(&mut self, due: &DueChange<'_>, sibling: Option<Sibling>) -> Result<Described<P::Bytes>> {
        match self.open(due.node)? {
            Opened::File(file, stat) => {
                let circumstances = self.circumstances_of(due.node)?;
                Ok(describe_open_file(self.port, circumstances, due, file, stat, sibling))
            }
            Opened::Unreadable(error) => Ok(due.unreadable(error)),
            Opened::Lost { .. } => Ok(due.missed(Some(format!("{} keeps being replaced", due.path)))),
            Opened::Ended => Ok(due.missed(None)),
            Opened::Vanished => {
                let is_only_attributes = matches!(&due.bytes, DueBytes::Tail(tail) if tail.is_empty());
                if !is_only_attributes {
                    let delete_position = self.port.end_position(due.node.id)?;
                    self.note_vanished(due.node, due.path, due.since, delete_position);
                }
                Ok(due.missed(None))
            }
        }
    }

    pub fn note_vanished(&mut self, node: &IndexNode, path: &RelPath, change_position: u64, delete_position: u64) {
        self.port.note_vanished(UnsentFile {
            node: node.id,
            path: path.clone(),
            last_path: node.path.clone(),
            change_position,
            delete_position,
        });
    }
}

fn describe_open_file<P: FeederPort>(
    port: &P,
    Circumstances { run, is_cold, under_default_acl }: Circumstances,
    due: &DueChange<'_>,
    file: P::File,
    stat: Stat,
    sibling: Option<Sibling>,
) -> Described<P::Bytes> {
    let node = due.node;
    let is_same_file = stat.inode == node.stat.inode;
    let at_rest = stat == node.stat;
    let is_whole = port.is_whole_file(due.path);
    let portion = match &due.bytes {
        // A writer has the file again. Its close has a later place in the order, but a repair cannot wait for that.
        _ if is_whole && !stat.has_contents_of(&node.stat) => {
            return due.missed(due.position.is_none().then(|| format!("{} is being written again", due.path)));
        }
        DueBytes::Tail(tail) if is_whole && !tail.is_empty() => Portion::Finished,
        DueBytes::UpTo(_) if is_whole => Portion::Finished,
        DueBytes::Tail(tail) if stat.size < tail.end || !is_same_file => return due.missed(None),
        DueBytes::Tail(tail) => {
            Portion::Tail { range: tail.clone(), sharing: fingerprint(&(run.id, node.id, node.rewritten)) }
        }
        DueBytes::UpTo(size) if is_same_file => Portion::Start { most_bytes: *size, at_rest },
        // Another file was renamed over the node's, and the old size says nothing about it.
        DueBytes::UpTo(_) => Portion::Start { most_bytes: u64::MAX, at_rest },
    };
    // A link gives all of the file as it is now, so it suits only the file's latest entry.
    let (due_bytes, has_grown) = match &due.bytes {
        DueBytes::UpTo(size) => (*size, false),
        DueBytes::Tail(tail) => (tail.end, true),
    };
    let is_latest = due_bytes >= stat.size && stat.has_contents_of(&node.stat);
    let sibling = sibling.filter(|_| is_latest && port.is_worth_linking(&file, &stat, has_grown));
    let portion = sibling.map_or(portion, Portion::Link);
    let arrival = due.arrival().filter(|arrival| is_whole || !arrival.is_presumed || !port.is_being_written(&file));
    let absent_companions = port.absent_journals(&node.path, &file, &stat);
    let (bytes, action) = match port.prepare(node, file, stat, portion, under_default_acl) {
        Ok(prepared) => prepared,
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            return due.missed(Some(format!("{} shrank while it was being read", due.path)));
        }
        Err(error) => return due.unreadable(Error::new("read", due.path, error)),
    };
    let is_later =
        matches!(&action, Action::File(offer) if offer.attributes.meta != stat.meta || offer.size_now != stat.size);
    let mut op = Op { absent_companions, arrival, ..due.op(action) };
    if !at_rest || is_later {
        // The journal does not know these bytes yet, nor, before the first scan, when they came.
        op.as_of = u64::MAX;
        op.may_replace = !is_cold || run.has_seen(node);
    }
    Described::Ready(DueOperation { bytes: Some(bytes), ..DueOperation::plain(op) })
}
