//! The commands that the simulation runs. Writes go through the real commit, with rows in place of a file's bytes.

use std::ops::Range;

use anyhow::{Context, Result};

use super::cluster::{SimWorld, contents};
use crate::pool::catalogue::{Lease, keys};
use crate::pool::commit::{Draft, Upload};
use crate::pool::plan::Placer;
use crate::pool::records::{CopyName, Head, Holder, Id, Part, Segment, SegmentId, StoredMeta};
use crate::pool::recover::{RecoveryCause, recover};
use crate::pool::settings::{Policy, TableName};
use crate::pool::world::World;

#[derive(Clone, Copy)]
pub enum WriteKind {
    /// Makes the table, or replaces it.
    Put {
        copies: u8,
    },
    Append,
}

/// Writes each row as a segment of its own, and returns the table that the rows went to.
pub async fn write_rows(
    world: &SimWorld,
    lease: Lease,
    name: &TableName,
    rows: Range<u64>,
    kind: WriteKind,
) -> Result<Id> {
    let old = world.get(&keys::head(name)).await?;
    let copies = match kind {
        WriteKind::Put { copies } => copies,
        WriteKind::Append => old.as_ref().context("no such table")?.copies,
    };
    let draft = Draft::open(world, lease).await?;
    let upload = store_rows(world, &draft, rows, copies).await?;
    let segments = upload.segments.len() as u32;
    let part = Part { id: draft.id, listing_segments: 0, segments, data_bytes: segments.into() };
    let table = match (kind, old) {
        (WriteKind::Append, Some(old)) => old.table,
        _ => world.fresh_id(),
    };
    let edit = async |present: Option<&Head>| {
        let mut head = match kind {
            WriteKind::Put { .. } => empty_head(name, table, copies),
            WriteKind::Append => present.filter(|present| present.table == table).context("it was replaced")?.clone(),
        };
        head.parts.push(part);
        Ok(Some(head))
    };
    draft.commit(world, name, upload, edit).await?;
    Ok(table)
}

fn empty_head(name: &TableName, table: Id, copies: u8) -> Head {
    Head {
        batches: Vec::new(),
        name: name.clone(),
        table,
        version: 0,
        is_dir: false,
        meta: StoredMeta::default(),
        copies,
        policy: Policy::Defer,
        parts: Vec::new(),
    }
}

async fn store_rows(world: &SimWorld, draft: &Draft, rows: Range<u64>, copies: u8) -> Result<Upload> {
    let intent = draft.id;
    let mut placer = Placer::new(draft.overview.active());
    let mut upload = Upload::default();
    for (index, row) in (0..).zip(rows) {
        let copy = CopyName { segment: SegmentId { part: intent, index }, intent, contents: contents(&vec![row]) };
        let mut holders = Vec::new();
        while holders.len() <= copies.into() {
            let chosen = placer.choose(copy.segment, &holders);
            let contact = chosen.and_then(|id| draft.overview.roster.contact(id)).context("too few workers")?;
            let storing = world.call(&contact, async move |worker, world| {
                worker.admit(world, intent, vec![(vec![row], copy)], &[], None).await
            });
            if storing.await.is_ok() {
                holders.push(contact.id);
            } else {
                placer.rule_out(contact.id);
                upload.abandoned_copies.push(crate::pool::records::WorkerCopy { worker: contact.id, name: copy });
            }
        }
        let holders = holders.into_iter().map(|worker| Holder::new(worker, intent)).collect();
        upload.segments.push(Segment { contents: copy.contents, holders });
    }
    Ok(upload)
}

/// Returns the table that was dropped, or `None` if the commit never got to see it.
pub async fn drop_table(world: &SimWorld, draft: &Draft, name: &TableName) -> Result<Option<Id>> {
    let mut table = None;
    let edit = async |present: Option<&Head>| {
        table = Some(present.context("no such table")?.table);
        Ok(None)
    };
    draft.commit(world, name, Upload::default(), edit).await?;
    Ok(table)
}

/// Recovers as `pts pool recover` does.
pub async fn run_recovery(world: &SimWorld) -> Result<()> {
    recover(world, RecoveryCause::Loss).await?;
    Ok(())
}
