//! One version of a table, kept readable for as long as the reader's lease lasts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail};

use super::edits::existing;
use super::in_parallel;
use super::listing::Listing;
use crate::engine::Placement;
use crate::io::submit_queued;
use crate::pool::catalogue::{Lease, Txn, keys};
use crate::pool::channel::is_timeout;
use crate::pool::frames::{Fault, Stretch, Unpacker};
use crate::pool::records::{CopyName, Head, Id, Part, Reader, Segment, SegmentId};
use crate::pool::requests::Contact;
use crate::pool::settings::TableName;
use crate::pool::view::Overview;
use crate::pool::witness::vouch;
use crate::pool::world::{RENEW_EVERY, persistently};
use crate::pool::{Net, World};

pub struct Snapshot {
    pub head: Head,
    overview: Overview,
    segments: BTreeMap<SegmentId, Segment>,
    /// Of all segments together, with nothing counted twice.
    read_bytes: AtomicU64,
}

/// A segment's place in the table's data.
#[derive(Clone, Copy)]
pub struct Placed {
    pub id: SegmentId,
    pub start: u64,
    /// So much of its beginning is not the table's.
    pub skipped_bytes: u64,
}

impl Snapshot {
    /// There is no lease while etcd is out of space. No part is retired then either.
    pub async fn take(net: &Net, lease: Option<Lease>, name: &TableName) -> Result<Arc<Self>> {
        let key = keys::head(name);
        let reader = keys::reader(net.fresh_id());
        loop {
            let mut overview = Overview::read(net).await?;
            overview.is_out_of_space = lease.is_none();
            overview.check_unfrozen()?;
            let head = existing(name, net.get(&key).await?.as_ref())?.clone();
            for anchor in net.segments([head.anchor()]).await?.values() {
                vouch(net, &overview, anchor).await?;
            }
            // Any version from this one on is then kept, so the one read in the same step is safe.
            let mut pin = Txn::unless_frozen().read(&key);
            if let Some(lease) = lease {
                pin = pin.put_leased(&reader, &Reader { table: head.table, version: head.version }, lease);
            }
            let found = net.transact(pin).await?;
            if let Some(head) =
                found.get(&key)?.filter(|now| found.succeeded && now.table == head.table && now.version >= head.version)
            {
                let segments = net.segments(head.segment_ids()).await?;
                return Ok(Arc::new(Self { head, overview, segments, read_bytes: AtomicU64::new(0) }));
            }
        }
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

    pub fn data_segments(&self) -> Result<Vec<Placed>> {
        let mut placed = Vec::new();
        let mut start = 0u64;
        for part in &self.head.parts {
            let skipped_bytes = self.skipped_bytes(part)?;
            for id in part.data_ids() {
                placed.push(Placed { id, start, skipped_bytes });
                start = start.saturating_add(self.segment(id)?.contents.raw_bytes - skipped_bytes);
            }
        }
        Ok(placed)
    }

    /// Hands `take` each stretch with its offset in the segment. If a holder fails part of the way,
    /// the next one starts again from 0.
    pub async fn read(
        &self,
        net: &Net,
        id: SegmentId,
        mut take: impl AsyncFnMut(u64, Stretch) -> Result<()>,
    ) -> Result<()> {
        let mut sources = self.overview.sources(id, self.segment(id)?, id.index as usize);
        let mut has_waited = false;
        let mut reached = 0;
        let mut take = async |offset: u64, stretch: Stretch| {
            let end = offset + stretch.bytes();
            self.read_bytes.fetch_add(end.saturating_sub(reached), Relaxed);
            reached = reached.max(end);
            take(offset, stretch).await
        };
        loop {
            let read_before = self.read_bytes.load(Relaxed);
            let mut faults = Vec::new();
            for (holder, copy) in net.by_promise(&sources) {
                match read_copy(net, &holder, copy, &mut take).await? {
                    Ok(()) => return Ok(()),
                    Err(fault) if fault.downcast_ref() == Some(&Fault::Miscoded) => {
                        bail!("the table {} cannot be read: {}", self.head.name, Fault::Miscoded)
                    }
                    Err(fault) => faults.push(fault),
                }
            }
            // This command's other segments may be what crowds the link.
            if faults.iter().any(is_timeout) && self.read_bytes.load(Relaxed) != read_before {
                has_waited = false;
            }
            // It may have moved, or its holder may be restarting.
            let (overview, found) =
                persistently(async || Ok((Overview::read(net).await?, net.segments([id]).await?))).await?;
            let now = found.get(&id).map(|segment| overview.sources(id, segment, 0)).unwrap_or_default();
            if now.iter().all(|(holder, copy)| {
                sources.iter().any(|tried| (&tried.0.address, tried.1) == (&holder.address, *copy))
            }) {
                if std::mem::replace(&mut has_waited, true) {
                    bail!(
                        "the table {} cannot be read: no sound copy of one of its segments is within reach ({})",
                        self.head.name,
                        Vec::from_iter(faults.iter().map(|fault| format!("{fault:#}"))).join("; ")
                    );
                }
                tokio::time::sleep(RENEW_EVERY).await;
            } else {
                sources = now;
            }
        }
    }

    pub async fn listing(
        self: &Arc<Self>,
        net: &Net,
        placement: &Placement,
        skipped_parts: &BTreeSet<Id>,
    ) -> Result<Listing> {
        let parts: Vec<_> = self.head.parts.iter().filter(|part| !skipped_parts.contains(&part.id)).collect();
        let ids: Vec<_> = parts.iter().flat_map(|part| part.listing_ids()).collect();
        let read = async |net: &Net, (snapshot, ids): &(Arc<Self>, Vec<SegmentId>), index: usize| {
            let mut bytes = Vec::new();
            snapshot
                .read(net, ids[index], async |offset, stretch| {
                    let Stretch::Data(buffer, length) = stretch else { bail!("the table's listing has a hole") };
                    bytes.truncate(offset as usize);
                    bytes.extend_from_slice(&buffer[..length]);
                    Ok(())
                })
                .await
                .map(|()| bytes)
        };
        let mut segments =
            in_parallel(&net.access, placement, ids.len(), Arc::new((self.clone(), ids)), read).await?.into_iter();
        let mut listing = Listing::default();
        for part in parts {
            let bytes = Vec::from_iter(segments.by_ref().take(part.listing_segments as usize)).concat();
            listing.add_part(&bytes, self.skipped_bytes(part)?)?;
        }
        Ok(listing)
    }
}

/// The outer error ends the command, and the inner one only this holder's turn.
async fn read_copy(
    net: &Net,
    holder: &Contact,
    copy: CopyName,
    take: &mut impl AsyncFnMut(u64, Stretch) -> Result<()>,
) -> Result<Result<()>> {
    let channel = match net.read(holder, copy, None).await {
        Ok(channel) => channel,
        Err(error) => return Ok(Err(error)),
    };
    let mut unpacker = Unpacker::new(copy.contents);
    let mut next_stretch = async || {
        while let Some(length) = unpacker.wanted_bytes()? {
            let block = channel.receive_block(length, &drop).await?;
            submit_queued().await;
            if let Some(stretch) = unpacker.feed(block)? {
                return Ok(Some(stretch));
            }
        }
        anyhow::Ok(None)
    };
    let mut offset = 0;
    loop {
        match next_stretch().await {
            Ok(Some(stretch)) => {
                let length = stretch.bytes();
                take(offset, stretch).await?;
                offset += length;
            }
            Ok(None) => break,
            Err(error) => return Ok(Err(error.context(holder.to_string()))),
        }
    }
    net.keep(&holder.address, channel);
    Ok(Ok(()))
}
