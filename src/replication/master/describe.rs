//! Turns a node of the index into the operation that sends it, from the file as it is now.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use rustix::fs::OFlags;

use super::Master;
use super::index::{Node, Nodes, Snapshot};
use super::watcher::Opened;
use crate::engine::source::Submission;
use crate::files::{Coverage, FileOrigin};
use crate::store::attributes::has_default_acl;
use crate::store::{self, companions};
use crate::wire::control::{Action, Op};
use crate::wire::{Attributes, Kind, RelPath, fingerprint};

/// Which bytes of a file to send.
pub enum Part {
    /// The file from its start, up to this size.
    FirstBytes(u64),
    Tail(Range<u64>),
}

/// A file that cannot be read for a reason that may pass.
pub struct Unavailable(pub store::Error);

pub type Described = std::result::Result<Submission, Unavailable>;

pub fn plain(path: &RelPath, lineage: u64, action: Action) -> Submission {
    Submission::plain(Op::new(path.clone(), lineage, action))
}

pub struct Describer<'a> {
    pub master: &'a Master,
    pub snapshot: &'a Snapshot,
    /// Whether the first scan was still running before the snapshot was taken.
    pub is_cold: bool,
    /// The latest directory asked about, and whether it has a default ACL.
    pub latest_dir: (RelPath, bool),
}

impl Describer<'_> {
    fn is_under_default_acl(&mut self, node: &Node) -> Result<bool> {
        let dir = node.path.parent();
        if dir != self.latest_dir.0 {
            let has_one = self.snapshot.node_at(&dir)?.is_some_and(|above| has_default_acl(&above.xattrs));
            self.latest_dir = (dir, has_one);
        }
        Ok(self.latest_dir.1)
    }

    fn open(&self, node: &Node) -> Result<Opened> {
        let watcher = &self.master.watcher;
        let in_place = self.master.tree.dir(&node.path.parent()).ok().and_then(|dir| {
            let (file, stat) = dir.open(&node.path, OFlags::RDONLY).ok()?;
            let same = stat == node.stat || (stat.inode, dir.identity(&node.path)) == (node.stat.inode, node.identity);
            same.then_some(Opened::File(file, stat))
        });
        match in_place.map_or_else(|| watcher.open(node.id), Ok)? {
            Opened::Lost { look_at } => watcher.scan(&[look_at], &|| Ok(())).and_then(|_| watcher.open(node.id)),
            opened => Ok(opened),
        }
    }

    fn note_vanished(&self, node: &Node, path: &RelPath, since: u64) -> Result<()> {
        let index = self.master.index.read()?;
        let deleted = index.node(node.id)?.and_then(|now| now.gone).map_or(index.counters.last + 1, |gone| gone.at);
        self.master.note_vanished(path, Some((node, since, deleted)));
        Ok(())
    }

    /// The operation that sends this part of the node to `path`. `since` is the position that asks for it.
    pub fn describe(&mut self, node: &Node, path: &RelPath, since: u64, part: Part) -> Result<Described> {
        let meta = node.stat.meta;
        let under_default_acl = self.is_under_default_acl(node)?;
        let op = |action| Op { as_of: node.touched[0].max(node.touched[1]), ..Op::new(path.clone(), node.id, action) };
        let without_bytes = |action, fault| Ok(Ok(Submission::plain(op(action)).with_fault(fault)));
        let unreadable = |error: store::Error| match error.may_pass() {
            true => Ok(Err(Unavailable(error))),
            false => without_bytes(Action::Missed, Some(error.to_string())),
        };
        let (file, stat) = match node.stat.kind {
            Kind::Dir => {
                return without_bytes(
                    Action::Dir(Attributes { meta, xattrs: node.xattrs.clone(), under_default_acl }),
                    None,
                );
            }
            Kind::Symlink => return without_bytes(Action::Symlink { meta, target: node.link_target.clone() }, None),
            Kind::File | Kind::Special => match self.open(node)? {
                Opened::File(file, stat) => (Arc::new(file), stat),
                Opened::Unreadable(error) => return unreadable(error),
                Opened::Lost { .. } => {
                    return without_bytes(Action::Missed, Some(format!("{path} keeps being replaced")));
                }
                Opened::Gone { vanished } => {
                    if vanished && !matches!(&part, Part::Tail(tail) if tail.is_empty()) {
                        self.note_vanished(node, path, since)?;
                    }
                    return without_bytes(Action::Missed, None);
                }
            },
        };
        let is_sent = |companion: &RelPath| !self.master.rules().exclude.matches(companion.as_path(), false);
        let absent_companions = companions::absent_journals(&self.master.tree, &node.path, &file, &stat, is_sent);
        let is_same_file = stat.inode == node.stat.inode;
        let offered = match part {
            Part::Tail(tail) if stat.size < tail.end || !is_same_file => return without_bytes(Action::Missed, None),
            Part::Tail(tail) => {
                let sharing = fingerprint(&(self.master.index.run, node.id, node.rewritten));
                FileOrigin::tail(file, stat, tail, sharing, under_default_acl)
            }
            Part::FirstBytes(size) => {
                let scope = Coverage::FirstBytes(if is_same_file { size } else { u64::MAX });
                FileOrigin::whole(file, stat, scope, stat == node.stat, under_default_acl)
            }
        };
        let (file, action) = match offered {
            Ok(offered) => offered,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                return without_bytes(Action::Missed, Some(format!("{path} shrank while it was being read")));
            }
            Err(error) => return unreadable(store::Error::new("read", path, error)),
        };
        let mut op = Op { absent_companions, ..op(action) };
        if stat != node.stat {
            // The journal does not know these bytes yet, nor, before the first scan, when they came.
            op.as_of = u64::MAX;
            op.may_replace = !self.is_cold || node.seen > self.master.index.run_start;
        }
        Ok(Ok(Submission::with_bytes(op, file)))
    }
}
