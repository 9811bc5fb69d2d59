//! One version of a table, kept readable for as long as the reader's lease lasts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use super::client::TableClient;
use super::edits::existing;
use super::listing::Listing;
use crate::engine::blocks::{BlockData, BlockWriter};
use crate::pool::catalogue::{Lease, MOST_OPS, Txn, keys};
use crate::pool::frames::CopyFault;
use crate::pool::net::{Net, is_timeout};
use crate::pool::records::{Head, Id, Part, Reader, Segment, SegmentId};
use crate::pool::requests::Sources;
use crate::pool::settings::TableName;
use crate::pool::transfer::SegmentWriter;
use crate::pool::transfer::messages::{CopyForm, sequence_number};
use crate::pool::view::{Overview, TableOpening};
use crate::pool::witness::vouch;
use crate::pool::world::{RENEW_EVERY, World, persistently};
use crate::wire::control::Block;
use crate::wire::{RelPath, Violation};

pub struct TableSnapshot {
    pub head: Head,
    overview: Overview,
    segments: BTreeMap<SegmentId, Segment>,
}

/// A segment's place in the table's data.
#[derive(Clone, Copy)]
pub struct PlacedSegment {
    pub id: SegmentId,
    pub start: u64,
    pub raw_bytes: u64,
    /// So much of the segment's beginning is not the table's.
    pub skipped_bytes: u64,
}

/// A read failed for want of a worker or of the catalogue, so a later run may succeed.
#[derive(Debug, thiserror::Error)]
#[error("the table {0} cannot be read")]
pub struct Unreachable(TableName);

/// Collects a table's listing in memory, with one sequence for each of its segments.
struct ListingWriter(Vec<Mutex<Vec<u8>>>);

impl BlockWriter for ListingWriter {
    fn write(&self, sequence: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()> {
        let BlockData::Bytes { bytes, .. } = data else { bail!(Violation("a listing has a hole")) };
        let mut segment =
            self.0.get(sequence_number(sequence)?).context("a worker sends what was not asked for")?.lock();
        segment.truncate(block.offset as usize);
        segment.extend_from_slice(bytes);
        Ok(())
    }
}

impl SegmentWriter for ListingWriter {
    const FORM: CopyForm = CopyForm::Data;
}

fn has_new_source(now: &Sources, tried: &Sources) -> bool {
    now.iter().any(|(holder, copy)| {
        !tried.iter().any(|(old_holder, old_copy)| old_holder.address == holder.address && old_copy == copy)
    })
}

impl TableSnapshot {
    /// There is no lease while etcd is out of space. No part is retired then either.
    ///
    /// Nothing that is read from the snapshot may be relied on before [`Self::vouch`] has succeeded.
    pub async fn take(net: &Net, lease: Option<Lease>, name: &TableName, mut opening: TableOpening) -> Result<Self> {
        let key = keys::head(name);
        let reader = keys::reader(net.fresh_id());
        loop {
            let TableOpening { mut overview, head } = opening;
            overview.is_out_of_space = lease.is_none();
            overview.check_unfrozen()?;
            let head = existing(name, head.as_ref())?;
            // Any version from this one on is then kept, so the one read in the same step is safe.
            let mut pin = Txn::unless_frozen().read(&key);
            if let Some(lease) = lease {
                pin = pin.put_leased(&reader, &Reader { table: head.table, version: head.version }, lease);
            }
            // A small table's records come with the pin.
            pin = head.segment_ids().take(MOST_OPS - 2).fold(pin, |pin, id| pin.read(&keys::segment(id)));
            let found = net.transact(pin).await?;
            if let Some(head) =
                found.get(&key)?.filter(|now| found.succeeded && now.table == head.table && now.version >= head.version)
            {
                let mut segments = found.segments()?;
                let unread: Vec<_> = head.segment_ids().filter(|id| !segments.contains_key(id)).collect();
                segments.extend(net.segments(unread).await?);
                return Ok(Self { head, overview, segments });
            }
            opening = TableOpening::read(net, name).await?;
        }
    }

    /// Fails if the table's holders know of a later version than the catalogue does.
    pub async fn vouch(&self, net: &Net) -> Result<()> {
        let Some(witness_segment) = self.segments.get(&self.head.witness_segment()) else { return Ok(()) };
        vouch(net, &self.overview, witness_segment).await
    }

    fn segment(&self, id: SegmentId) -> Result<&Segment> {
        self.segments.get(&id).with_context(|| {
            format!("the table {} cannot be read: no worker is known to hold one of its segments", self.head.name)
        })
    }

    /// How much of the beginning of a part's data is not the table's. Only a part with one data segment skips any.
    fn skipped_bytes(&self, part: &Part) -> Result<u64> {
        let mut raw_bytes = 0u64;
        for id in part.data_ids() {
            raw_bytes = raw_bytes.saturating_add(self.segment(id)?.contents.raw_bytes);
        }
        let skipped_bytes = raw_bytes.checked_sub(part.data_bytes);
        skipped_bytes.filter(|skipped| *skipped == 0 || part.data_ids().count() == 1).with_context(|| {
            format!("the segments of {} do not add up to its size; run `pts pool recover`", self.head.name)
        })
    }

    pub fn data_segments(&self) -> Result<Vec<PlacedSegment>> {
        let mut placed = Vec::new();
        let mut start = 0u64;
        for part in &self.head.parts {
            let skipped_bytes = self.skipped_bytes(part)?;
            for id in part.data_ids() {
                let raw_bytes = self.segment(id)?.contents.raw_bytes;
                placed.push(PlacedSegment { id, start, raw_bytes, skipped_bytes });
                start = start.saturating_add(raw_bytes - skipped_bytes);
            }
        }
        Ok(placed)
    }

    /// Writes the segment `ids[n]` as sequence n, from all holders at once.
    pub async fn read<W: SegmentWriter>(
        &self,
        client: &TableClient<'_>,
        ids: &[SegmentId],
        writer: &Arc<W>,
    ) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (sequence, &id) in ids.iter().enumerate() {
            let segment = self.segment(id)?;
            if segment.contents.raw_bytes > 0 {
                wanted.insert(sequence, self.overview.sources(id, segment, id.index as usize));
            }
        }
        let mut has_waited = false;
        loop {
            let faults = client.puller().pull(writer, wanted.clone()).await?;
            let Some(first_faults) = faults.values().next() else { return Ok(()) };
            if faults.values().flatten().any(|fault| fault.downcast_ref() == Some(&CopyFault::Miscoded)) {
                bail!("the table {} cannot be read: {}", self.head.name, CopyFault::Miscoded);
            }
            // This command's other segments may be what crowded the link.
            if faults.len() < wanted.len() && faults.values().flatten().any(is_timeout) {
                has_waited = false;
            }
            // A segment may have moved, or its holder may be restarting.
            let located = persistently(async || locate(client.net, ids, faults.keys().copied()).await).await;
            let now = located.context(Unreachable(self.head.name.clone()))?;
            if !now.iter().any(|(sequence, sources)| has_new_source(sources, &wanted[sequence])) {
                if has_waited {
                    let causes: Vec<_> = first_faults.iter().map(|fault| format!("{fault:#}")).collect();
                    let error =
                        anyhow::anyhow!("no sound copy of one of its segments is within reach ({})", causes.join("; "));
                    return Err(error.context(Unreachable(self.head.name.clone())));
                }
                has_waited = true;
                tokio::time::sleep(RENEW_EVERY).await;
            }
            wanted = now;
        }
    }

    pub async fn listing(&self, client: &TableClient<'_>, skipped_parts: &BTreeSet<Id>) -> Result<Listing> {
        let parts: Vec<_> = self.head.parts.iter().filter(|part| !skipped_parts.contains(&part.id)).collect();
        let ids: Vec<_> = parts.iter().flat_map(|part| part.listing_ids()).collect();
        let writer = Arc::new(ListingWriter(ids.iter().map(|_| Mutex::default()).collect()));
        self.read(client, &ids, &writer).await?;
        let mut segments = writer.0.iter().map(|segment| std::mem::take(&mut *segment.lock()));
        let mut listing = Listing::default();
        for part in parts {
            let bytes = Vec::from_iter(segments.by_ref().take(part.listing_segments as usize)).concat();
            listing.add_part(&bytes, self.skipped_bytes(part)?)?;
        }
        Ok(listing)
    }
}

/// Where the catalogue says that the segments of these sequences are now.
async fn locate(
    net: &Net,
    ids: &[SegmentId],
    sequences: impl Iterator<Item = usize> + Clone,
) -> Result<BTreeMap<usize, Sources>> {
    let overview = Overview::read(net).await?;
    let found = net.segments(sequences.clone().map(|sequence| ids[sequence])).await?;
    let sources = |id: SegmentId| {
        found.get(&id).map(|segment| overview.sources(id, segment, id.index as usize)).unwrap_or_default()
    };
    Ok(sequences.map(|sequence| (sequence, sources(ids[sequence]))).collect())
}
