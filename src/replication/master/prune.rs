//! `pts prune`: deletes old files from the master once every subordinate proves that it has them.

use std::fs::File;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{AtFlags, unlinkat};
use serde::{Deserialize, Serialize};

use super::compare::{Pace, Verdict};
use super::index::{Node, Nodes};
use super::recorder::{Farewell, Recorder};
use super::{Client, Finding, Master};
use crate::io::sys::{holds_read_lease, take_read_lease};
use crate::store::carry::{Place, rename};
use crate::store::{FileSystem, Tree, companions, stat_of};
use crate::telemetry::human_bytes;
use crate::wire::{Kind, OWN_NAME_PREFIX, RelPath};

const MOST_NAME_BYTES: usize = 255;

/// What the user asked for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Terms {
    pub older_than: Duration,
    pub dry_run: bool,
    /// Where the kernel cannot tell whether a file is open for writing, its age decides.
    pub trust_age: bool,
}

/// Why a file stays.
pub enum Spared {
    InUse,
    Companion,
    Failed(String),
}

/// A file that is unchanged, and that nobody has open for writing.
struct Unused {
    file: File,
    is_leased: bool,
}

/// Opens the node's file, under a lease if one can be had.
fn check_unused(tree: &Tree, node: &Node, terms: Terms) -> Result<Unused, Spared> {
    let (file, _) = tree.open_file(&node.path).map_err(|error| match error.is_absence() || error.is_leased() {
        true => Spared::InUse,
        false => Spared::Failed(error.to_string()),
    })?;
    let obstacle = match take_read_lease(&file) {
        Ok(()) => None,
        // NFSv4 and SMB give the same answer as for an open file, unless their server has granted a delegation.
        Err(error) if error.kind() == ErrorKind::WouldBlock && FileSystem::of(&file) != FileSystem::Remote => {
            return Err(Spared::InUse);
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Some("run ptsd as its owner or with CAP_LEASE, or")
        }
        Err(_) => Some("its file system does not say, so"),
    };
    if let Some(obstacle) = obstacle.filter(|_| !terms.trust_age) {
        let cause =
            format!("cannot tell whether it is open for writing; {obstacle} add --trust-age if no file this old is");
        return Err(Spared::Failed(cause));
    }
    let is_unchanged = stat_of(&file).is_ok_and(|now| now == node.stat);
    if is_unchanged { Ok(Unused { file, is_leased: obstacle.is_none() }) } else { Err(Spared::InUse) }
}

fn aside_prefix() -> Vec<u8> {
    format!("{OWN_NAME_PREFIX}prune-").into_bytes()
}

/// Puts back a file that a crash left in the middle of being pruned, and returns its path.
pub(super) fn restore_if_set_aside(recorder: &Recorder<'_, '_>, aside: &RelPath) -> Option<RelPath> {
    let start = aside.is_reserved().then(|| aside.name().strip_prefix(&aside_prefix()[..]))??;
    let dir = &recorder.master.tree.dir(&aside.parent()).ok()?;
    // A long name was cut short, and the index has the whole of it.
    let known = dir.identity(aside).and_then(|identity| recorder.index.node_with_identity(identity).ok()?);
    let name = known.as_ref().map(|node| node.path.name()).filter(|name| name.starts_with(start)).unwrap_or(start);
    rename(Place { dir, name: aside.name() }, Place { dir, name }, false)
        .ok()?
        .then(|| aside.parent().join(name).ok())?
}

/// Runs on the watcher's thread, so that the delete is never taken for one to replay.
pub(super) fn delete(recorder: &mut Recorder<'_, '_>, node: &Node, terms: Terms) -> Result<Result<(), Spared>> {
    if recorder.index.node_at(&node.path)?.is_none_or(|now| now.id != node.id || now.touched != node.touched) {
        return Ok(Err(Spared::InUse));
    }
    let mut has_left_its_name = false;
    let outcome = unlink_unused(&recorder.master.tree, node, terms, &mut has_left_its_name);
    if has_left_its_name {
        recorder.remove(&node.path, Farewell::Forgotten)?;
    }
    Ok(outcome)
}

fn unlink_unused(tree: &Tree, node: &Node, terms: Terms, has_left_its_name: &mut bool) -> Result<(), Spared> {
    if companions::is_companion(tree, &node.path) {
        return Err(Spared::Companion);
    }
    let failed = |error: &dyn std::fmt::Display| Spared::Failed(format!("cannot delete it: {error}"));
    let unused = check_unused(tree, node, terms)?;
    let dir = &tree.dir(&node.path.parent()).map_err(|error| failed(&error))?;
    let mut aside_name = [&aside_prefix(), node.path.name()].concat();
    aside_name.truncate(MOST_NAME_BYTES);
    let own = Place { dir, name: node.path.name() };
    let aside = Place { dir, name: &aside_name };
    // Out of reach first. If a writer got in, or a new file took the name, it can still be put back.
    if !rename(own, aside, false).map_err(|error| failed(&error))? {
        return Err(failed(&"an earlier prune of that name is unfinished"));
    }
    *has_left_its_name = true;
    let is_same = dir.stat_name(aside.name).is_ok_and(|moved| {
        moved.inode == node.stat.inode && moved.size == node.stat.size && moved.meta.mtime == node.stat.meta.mtime
    });
    let why = if is_same && (!unused.is_leased || holds_read_lease(&unused.file)) {
        // NFS would keep an open file under a name of its own.
        let _lease = unused.is_leased.then_some(unused.file);
        let Err(error) = unlinkat(dir, aside.name, AtFlags::empty()) else { return Ok(()) };
        failed(&error)
    } else {
        Spared::InUse
    };
    match rename(aside, own, false) {
        Ok(true) => Err(why),
        _ => {
            Err(Spared::Failed(format!("it could not be put back, and is now {}", crate::wire::printable(aside.name))))
        }
    }
}

impl Master {
    pub fn prune(&self, tops: &[RelPath], terms: Terms, client: &dyn Client) -> Result<String> {
        let Terms { older_than, dry_run, .. } = terms;
        let pace = Pace { rest: 0, sync: true, cancelled: &|| client.has_left() };
        let reached = self.deliver(tops, pace.cancelled)?;
        self.report_unscanned(tops, client)?;
        let verb = if dry_run { "would prune" } else { "pruned" };
        let (mut files, mut bytes) = (0, 0);
        let mut prune_page = |mut nodes: Vec<Node>| {
            nodes.retain(|node| node.stat.kind == Kind::File && node.stat.meta.mtime.age() >= older_than);
            // A writer that is there during the comparison could change the file without a trace.
            let is_unused = |node: &Node| {
                check_unused(&self.tree, node, terms)
                    .map_err(|spared| client.report(spared.finding(&node.path)))
                    .is_ok()
            };
            nodes.retain(is_unused);
            let verdicts = self.compare_all(&reached, &nodes, &pace)?;
            let mut confirmed = Vec::new();
            for (node, verdicts) in nodes.into_iter().zip(verdicts) {
                let holds_it = |verdict: &Verdict| matches!(verdict, Verdict::Equal { theirs, .. } if theirs.size == node.stat.size);
                match (verdicts.iter().position(|verdict| !holds_it(verdict)), check_unused(&self.tree, &node, terms)) {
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
                self.watcher.prune(confirmed.clone(), terms)?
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
            Self::Companion => Finding::note(path, None, "left, because the database beside it needs it".into()),
            Self::Failed(cause) => Finding::failed(path, None, cause),
        }
    }
}
