//! `pts archive`: stores a file under a name that is free, and waits for a quorum. This module writes in the tree.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::finding::Client;
use super::quorum::Quorum;
use crate::replication::master::shared::Master;
use crate::store::{Editor, Owner, Staged, StagingAreas, Tree, companions, content, stat_of};
use crate::wire::{Kind, RelPath, Stat};

/// `pts prune` may remove a directory just as a file is moved into it.
const MOST_ATTEMPTS: usize = 3;

/// Returns false if another file has taken the path meanwhile.
fn store_new(tree: &Tree, source: &File, stat: &Stat, path: &RelPath) -> Result<bool> {
    let staging = StagingAreas::open(tree, Owner::Copy);
    // The file is private, because whoever its group and its directory kept out must stay out.
    let Staged { entry, file, .. } = staging.stage(path, |area| area.temporary(path))?;
    let fill = || {
        content::copy(source, &file, 0..stat.size).and_then(|()| file.set_len(stat.size)).and_then(|()| file.sync_all())
    };
    fill().with_context(|| format!("cannot store {path}"))?;
    let now = stat_of(source)?;
    ensure!(now.size == stat.size && now.meta.mtime == stat.meta.mtime, "the file changed while it was being stored");
    // A file that has a writer would be sent as one that may still change.
    drop(file);
    let mut attempts = 1;
    loop {
        let mut editor = Editor::new(tree, 0o755);
        match editor.publish(&entry, path, false) {
            Err(error) if error.is_missing() && attempts < MOST_ATTEMPTS => attempts += 1,
            published => {
                editor.finish().sync()?;
                return Ok(published?);
            }
        }
    }
}

/// Fails unless the file at `path` has the same bytes. An earlier attempt may have died before it was durable.
fn confirm_same(tree: &Tree, source: &File, stat: &Stat, path: &RelPath) -> Result<()> {
    let (stored, found) = tree.open_file(path)?;
    if found.size != stat.size || !content::equal(source, &stored, Some(0..stat.size))? {
        bail!("{path} is archived already, with different contents, and stays as it is");
    }
    stored.sync_all()?;
    Ok(path.ancestry().try_for_each(|level| tree.sync_name(&level))?)
}

impl Master {
    pub fn archive(
        self: &Arc<Self>,
        source: &File,
        path: &RelPath,
        quorum: &Quorum,
        client: &dyn Client,
    ) -> Result<String> {
        let tree = &self.tree;
        let stat = stat_of(source)?;
        ensure!(
            !self.is_relay(),
            "this node is a relay, which passes on only its master's files; run this on the master"
        );
        ensure!(stat.kind == Kind::File, "only a regular file can be archived");
        ensure!(!path.is_reserved(), "{path} is one of pts's own names");
        ensure!(!self.rules().excludes(path, Kind::File), "{path} matches EXCLUDE, so no subordinate would get it");
        let database = companions::database_of(path).map(|database| tree.stat(&database)).transpose()?.flatten();
        ensure!(database.is_none(), "{path} is named like a journal, and could change how the file beside it is read");
        let found = tree.stat(path)?;
        ensure!(
            found.is_none_or(|found| found.kind != Kind::Dir),
            "{path} is a directory; add the name that the file is to have"
        );
        let mut witnesses: Vec<_> = self.peers().iter().filter_map(|peer| peer.state.lock().session.clone()).collect();
        if found.is_some() || !store_new(tree, source, &stat, path)? {
            confirm_same(tree, source, &stat, path)?;
            witnesses.clear();
        }
        self.wait_with(std::slice::from_ref(path), quorum, witnesses, client)
    }
}
