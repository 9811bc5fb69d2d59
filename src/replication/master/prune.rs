//! `pts prune`: deletes old files from the master once every subordinate proves that it has them.

use std::fs::File;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{AtFlags, RenameFlags, renameat_with, unlinkat};

use super::compare::{Pace, Verdict};
use super::index::{Node, Nodes};
use super::recorder::{Farewell, Recorder};
use super::{Client, Finding, Master};
use crate::io::sys::{holds_read_lease, take_read_lease};
use crate::store::{Tree, stat_of};
use crate::telemetry::human_bytes;
use crate::wire::{Kind, RelPath};

/// Why a file stays.
pub enum Spared {
    InUse,
    Failed(String),
}

/// Opens the node's file under a lease, if it is unchanged and nobody has it open for writing.
fn lease(tree: &Tree, node: &Node) -> Result<File, Spared> {
    let (file, _) = tree
        .open_file(&node.path)
        .map_err(|error| if error.is_absence() { Spared::InUse } else { Spared::Failed(error.to_string()) })?;
    take_read_lease(&file).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => Spared::InUse,
        ErrorKind::PermissionDenied => Spared::Failed(
            "cannot tell whether it is open for writing; run ptsd as its owner, or with CAP_LEASE".into(),
        ),
        _ => Spared::Failed(format!("cannot tell whether it is open for writing: {error}")),
    })?;
    if stat_of(&file).is_ok_and(|now| now == node.stat) { Ok(file) } else { Err(Spared::InUse) }
}

/// Runs on the watcher's thread, so that the delete is never taken for one to replay.
pub(super) fn delete(recorder: &mut Recorder<'_, '_>, node: &Node) -> Result<Result<(), Spared>> {
    let (tree, path) = (&recorder.master.tree, &node.path);
    if recorder.index.node_at(path)?.is_none_or(|now| (now.id, now.touched) != (node.id, node.touched)) {
        return Ok(Err(Spared::InUse));
    }
    let failed = |error: &dyn std::fmt::Display| Spared::Failed(format!("cannot delete it: {error}"));
    let (file, dir) = match lease(tree, node)
        .and_then(|file| Ok((file, tree.dir(&path.parent()).map_err(|error| failed(&error))?)))
    {
        Ok(both) => both,
        Err(spared) => return Ok(Err(spared)),
    };
    // Out of reach first. If a writer got in, or a new file took the name, it can still be put back.
    let aside = RelPath::new(format!(".nzptsprune-{:x}-{}", recorder.master.index.run, node.id))?;
    if let Err(error) = renameat_with(&dir, path.name(), tree.root(), aside.name(), RenameFlags::empty()) {
        return Ok(Err(failed(&error)));
    }
    recorder.remove(path, Farewell::Forgotten)?;
    if holds_read_lease(&file) && tree.stat(&aside)?.is_some_and(|moved| moved.inode == node.stat.inode) {
        return Ok(unlinkat(tree.root(), aside.name(), AtFlags::empty()).map_err(|error| failed(&error)));
    }
    Ok(Err(match renameat_with(tree.root(), aside.name(), &dir, path.name(), RenameFlags::NOREPLACE) {
        Ok(()) => Spared::InUse,
        Err(error) => Spared::Failed(format!("a writer opened it, and it is now {aside}: {error}")),
    }))
}

impl Master {
    pub fn prune(&self, tops: &[RelPath], older_than: Duration, dry_run: bool, client: &dyn Client) -> Result<String> {
        let pace = Pace { rest: 0, sync: true, cancelled: &|| client.has_left() };
        let reached = self.deliver(tops, pace.cancelled)?;
        self.report_unscanned(tops, client)?;
        let verb = if dry_run { "would prune" } else { "pruned" };
        let (mut files, mut bytes) = (0, 0);
        let mut prune_page = |mut nodes: Vec<Node>| {
            nodes.retain(|node| node.stat.kind == Kind::File && node.stat.meta.mtime.age() >= older_than);
            let verdicts = self.compare_all(&reached, &nodes, &pace)?;
            let mut confirmed = Vec::new();
            for (node, verdicts) in nodes.into_iter().zip(verdicts) {
                let holds_it = |verdict: &Verdict| matches!(verdict, Verdict::Equal { theirs, .. } if theirs.size == node.stat.size);
                match (verdicts.iter().position(|verdict| !holds_it(verdict)), lease(&self.tree, &node)) {
                    (_, Err(spared)) => client.report(spared.finding(&node.path)),
                    (Some(column), _) => {
                        let cause = "not pruned: the replica does not match it; run `pts verify --repair`";
                        client.report(Finding::failed(&node.path, Some(&reached[column].0), cause.into()));
                    }
                    (None, Ok(_)) => confirmed.push(node),
                }
            }
            if self.peers().len() != reached.len() || reached.iter().any(|(_, session)| session.source.has_ended()) {
                anyhow::bail!("the subordinates changed while files were being compared; run it again");
            }
            let outcomes = if dry_run {
                confirmed.iter().map(|_| Ok(())).collect()
            } else {
                self.watcher.prune(confirmed.clone())?
            };
            for (node, outcome) in confirmed.iter().zip(outcomes) {
                if outcome.is_ok() {
                    (files, bytes) = (files + 1, bytes + node.stat.size);
                }
                client.report(outcome.map_or_else(
                    |spared| spared.finding(&node.path),
                    |()| Finding::note(&node.path, None, verb.into()),
                ));
            }
            Ok(())
        };
        tops.iter().try_for_each(|top| self.each_page(top, &mut prune_page))?;
        Ok(format!("{verb} {files} file(s), {}", human_bytes(bytes)))
    }
}

impl Spared {
    fn finding(self, path: &RelPath) -> Finding {
        match self {
            Self::InUse => Finding::note(path, None, "left, because it is open for writing or has just changed".into()),
            Self::Failed(cause) => Finding::failed(path, None, cause),
        }
    }
}
