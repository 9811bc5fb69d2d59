//! `pts table get`: the user's directory as the target of a table's segments.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use futures_util::future::join;

use super::build::Build;
use super::client::TableClient;
use super::snapshot::{PlacedSegment, TableSnapshot, Unreachable};
use crate::engine::blocks::{BlockData, BlockWriter};
use crate::io::blocking;
use crate::pool::catalogue::Lease;
use crate::pool::settings::TableName;
use crate::pool::transfer::SegmentWriter;
use crate::pool::transfer::messages::{CopyForm, sequence_number};
use crate::pool::view::TableOpening;
use crate::wire::control::Block;
use crate::wire::{Hash, RelPath, printable};

struct TableWriter {
    build: Arc<Build>,
    /// One sequence for each.
    segments: Vec<PlacedSegment>,
    /// For each segment: some holder has begun to send it.
    is_begun: Vec<AtomicBool>,
}

impl TableWriter {
    fn segment_of(&self, sequence: usize, block: &Block) -> Result<&PlacedSegment> {
        self.segments
            .get(sequence)
            .filter(|segment| block.range().end <= segment.raw_bytes)
            .context("a worker sends what was not asked for")
    }
}

impl BlockWriter for TableWriter {
    fn held_hash(&self, sequence: &RelPath, block: &Block) -> Option<Hash> {
        let segment = self.segment_of(sequence_number(sequence).ok()?, block).ok()?;
        let offset = block.offset.checked_sub(segment.skipped_bytes)?;
        self.build.hash_of(segment.start + offset, block.bytes as usize).ok()?
    }

    fn write(&self, sequence: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()> {
        let sequence = sequence_number(sequence)?;
        let segment = self.segment_of(sequence, block)?;
        self.is_begun[sequence].store(true, Relaxed);
        let skipped_bytes = segment.skipped_bytes.saturating_sub(block.offset).min(block.bytes);
        let start = segment.start + block.offset.saturating_sub(segment.skipped_bytes);
        match data {
            BlockData::Bytes { bytes, .. } => self.build.write(start, &bytes[skipped_bytes as usize..]),
            // Only a block that is compared can find other bytes in its place.
            BlockData::Hole if block.compare => self.build.clear(start..start + block.bytes - skipped_bytes),
            BlockData::Hole | BlockData::Held => Ok(()),
        }
    }
}

impl SegmentWriter for TableWriter {
    const FORM: CopyForm = CopyForm::Data;

    fn has_earlier_bytes(&self, sequence: usize) -> bool {
        self.build.is_resumed || self.is_begun[sequence].load(Relaxed)
    }
}

/// Closes a build however the get ends, an interruption included.
pub(super) struct OpenBuild(pub Arc<Build>);

impl Drop for OpenBuild {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(super) fn cannot_write(destination: &Path) -> String {
    format!("cannot write {}", printable(destination.as_os_str().as_encoded_bytes()))
}

/// Returns the table's size. Without a lease, nothing keeps the table from being dropped meanwhile.
pub async fn get(
    client: &TableClient<'_>,
    lease: Option<Lease>,
    name: &TableName,
    opening: TableOpening,
    destination: &Path,
) -> Result<u64> {
    let snapshot = TableSnapshot::take(client.net, lease, name, opening).await?;
    let (vouched, filled) = join(snapshot.vouch(client.net), fill(client, &snapshot, destination)).await;
    if let (Err(_), Ok(OpenBuild(build))) = (&vouched, &filled) {
        build.give_up();
    }
    let open = vouched.and(filled)?;
    let build = open.0.clone();
    blocking(move || build.finish()).await.with_context(|| cannot_write(destination))?;
    Ok(snapshot.head.data_bytes())
}

/// Writes all of the table's data, out of sight.
async fn fill(client: &TableClient<'_>, snapshot: &TableSnapshot, destination: &Path) -> Result<OpenBuild> {
    let segments = snapshot.data_segments()?;
    let files = snapshot.listing(client, &BTreeSet::new()).await?;
    let place = destination.to_owned();
    let head = snapshot.head.clone();
    let begun = blocking(move || Build::begin(&place, &head, files)).await;
    let build = Arc::new(begun.with_context(|| cannot_write(destination))?);
    let open = OpenBuild(build.clone());

    let ids: Vec<_> = segments.iter().map(|segment| segment.id).collect();
    let is_begun = ids.iter().map(|_| AtomicBool::new(false)).collect();
    let writer = Arc::new(TableWriter { build: build.clone(), segments, is_begun });
    if let Err(error) = snapshot.read(client, &ids, &writer).await {
        if !error.is::<Unreachable>() {
            build.give_up();
        }
        return Err(error);
    }
    Ok(open)
}
