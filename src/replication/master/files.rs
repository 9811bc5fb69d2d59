//! The master's files as its feeders and its polls reach them. Reads the tree, and asks the watcher.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::OFlags;

use super::decisions::feeder::{FeederPort, Portion, UnsentFile};
use super::decisions::index::{EntryKey, IndexNode, ReadIndex};
use super::decisions::{Opened, Rules};
use super::mailbox::WatcherHandle;
use super::peer::PeerHandle;
use super::shared::Master;
use crate::engine::origin::Origin;
use crate::files::live::{Offered, Surroundings, TrackedFile, Tracker};
use crate::io::parallel;
use crate::store::{Record, Tree, Trust, companions, stat_of, writers};
use crate::wire::control::{AbsentCompanion, Action, Tracked};
use crate::wire::{RelPath, Stat};

/// A copy on one host writes at least so many bytes in this time. A program that computes its output seldom does.
const COPY_STEP_BYTES: u64 = 512 << 10;
const COPY_STEP_TIME: Duration = Duration::from_millis(20);
/// An append to a linked file makes the replica copy it. So a larger log is linked only after this rest.
const MOST_RELINKED_LOG_BYTES: u64 = 64 << 20;
const LOG_REST: Duration = Duration::from_secs(10);

struct NodeSurroundings {
    tree: Tree,
    watcher: WatcherHandle,
    node: u64,
    path: RelPath,
}

impl Surroundings for NodeSurroundings {
    fn has_partner(&self) -> bool {
        !companions::partners(&self.tree, &self.path).is_empty()
    }

    fn reopen(&self) -> Option<File> {
        if let Ok(Opened::File(file, _)) = self.watcher.open(self.node) { Some(file) } else { None }
    }
}

/// [`FeederPort`] over the real tree and the watcher's thread.
pub struct MasterFiles<'a> {
    pub master: &'a Master,
    pub peer: &'a PeerHandle,
    pub rules: Arc<Rules>,
}

impl MasterFiles<'_> {
    /// What offers the node's file to this subordinate.
    pub fn tracker(&self, node: &IndexNode, file: File, stat: &Stat, under_default_acl: bool) -> Tracker {
        let Master { tree, watcher, .. } = self.master;
        let surroundings =
            NodeSurroundings { tree: tree.clone(), watcher: watcher.clone(), node: node.id, path: node.path.clone() };
        let of = TrackedFile {
            memory: self.peer.pages.clone(),
            lineage: node.id,
            under_default_acl,
            given_version: None,
            was_written_in_place: stat.inode == node.stat.inode && node.was_written_in_place(self.peer.positions()),
            surroundings: Arc::new(surroundings),
        };
        Tracker { of, file: Arc::new(file) }
    }

    /// On a relay, the record of a file that is about to be sent. Fails if someone else has written to the file.
    fn upstream_record(&self, node: &IndexNode, file: &File, stat: &Stat) -> io::Result<Option<Record>> {
        let Some(upstream) = &self.master.upstream else { return Ok(None) };
        let record = upstream.record_of(&node.path, stat).map_err(io::Error::other)?;
        if record.is_none() && upstream.is_damaged(&node.path, file).map_err(io::Error::other)? {
            return Err(io::Error::other("it was changed on the relay, which has yet to get it again"));
        }
        Ok(record)
    }
}

impl FeederPort for MasterFiles<'_> {
    type File = File;
    type Bytes = Arc<dyn Origin>;

    fn open_in_place(&self, node: &IndexNode) -> Option<(File, Stat)> {
        let dir = self.master.tree.dir(&node.path.parent()).ok()?;
        let (file, stat) = dir.open(&node.path, OFlags::RDONLY).ok()?;
        node.is_same_file(&stat, || dir.identity(&node.path)).then_some((file, stat))
    }

    fn open_through_watcher(&mut self, node: u64) -> Result<Opened<File>> {
        self.master.watcher.open(node)
    }

    fn scan(&mut self, top: RelPath) -> Result<()> {
        self.master.watcher.scan(&[top], &|| Ok(()))?;
        Ok(())
    }

    fn end_position(&mut self, node: u64) -> Result<u64> {
        self.master.index.read()?.end_position(node)
    }

    fn claim_for_sending(&mut self, head: EntryKey) -> bool {
        self.master.index.claim_for_sending(head)
    }

    fn absent_journals(&self, path: &RelPath, file: &File, stat: &Stat) -> Vec<AbsentCompanion> {
        let is_sent = |companion: &RelPath| !self.rules.exclude.matches(companion.as_path(), false);
        companions::absent_journals(&self.master.tree, path, file, stat, is_sent)
    }

    fn prepare(
        &self,
        node: &IndexNode,
        file: File,
        stat: Stat,
        portion: Portion,
        under_default_acl: bool,
    ) -> io::Result<Offered> {
        let record = self.upstream_record(node, &file, &stat)?;
        let mut tracker = self.tracker(node, file, &stat, under_default_acl);
        let sound = record.filter(|record| record.trust == Trust::Sound);
        tracker.of.given_version = sound.map(|record| record.version).filter(|version| (1..u64::MAX).contains(version));
        let (origin, mut action) = match portion {
            Portion::Start { most_bytes, at_rest } => tracker.whole(stat, most_bytes, at_rest),
            Portion::Finished => tracker.finished(stat),
            Portion::Link(sibling) => tracker.finished(stat).map(|(origin, mut action)| {
                if let Action::File(offer) = &mut action {
                    offer.is_whole = self.is_whole_file(&node.path);
                    offer.link = Some(sibling);
                    offer.sketch = None;
                }
                (origin, action)
            }),
            Portion::Tail { range, sharing } => tracker.tail(stat, range, sharing),
        }?;
        if let Action::File(offer) = &mut action
            && record.is_some_and(|record| record.trust == Trust::Torn)
        {
            let untracked = Tracked { label: 0, changes_since: None, is_in_place: false, is_torn: true };
            offer.tracked = Some(Tracked { is_torn: true, ..offer.tracked.unwrap_or(untracked) });
        }
        Ok((origin, action))
    }

    fn is_whole_file(&self, path: &RelPath) -> bool {
        self.rules.is_whole_file(path)
    }

    fn is_being_written(&self, file: &File) -> bool {
        !self.rules.is_relay && writers::has_writer(file) == Some(true)
    }

    fn is_worth_linking(&self, file: &File, stat: &Stat, has_grown: bool) -> bool {
        let is_busy_log = has_grown && stat.size > MOST_RELINKED_LOG_BYTES && stat.meta.mtime.age() < LOG_REST;
        !is_busy_log && !self.is_being_written(file)
    }

    fn side_by_side<T: Sync, R: Send>(&self, items: &[T], work: fn(&Self, &T) -> R) -> Vec<R> {
        parallel::map_runs(items, |run| run.iter().map(|item| work(self, item)).collect())
    }

    fn may_overlap(&mut self, node: u64) -> bool {
        self.peer.pages.may_overlap(node)
    }

    fn was_cut(&self, node: u64, size: u64) -> bool {
        self.peer.pages.was_cut(node, size)
    }

    fn is_being_copied_to(&mut self, node: &IndexNode) -> bool {
        let Some((file, stat)) = self.open_in_place(node) else { return false };
        let is_ahead = |stat: Stat| stat.size >= node.stat.size + COPY_STEP_BYTES;
        if !is_ahead(stat) && writers::has_writer(&file) == Some(false) {
            return false;
        }
        std::thread::sleep(COPY_STEP_TIME);
        stat_of(&file).is_ok_and(is_ahead)
    }

    fn note_vanished(&mut self, file: UnsentFile) {
        self.master.unsent.note_vanished(file);
    }
}
