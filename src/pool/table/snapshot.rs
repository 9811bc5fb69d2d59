//! One version of a table, kept readable for as long as the reader's lease lasts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::edits::existing;
use super::in_parallel;
use super::listing::Listing;
use crate::engine::Placement;
use crate::pool::catalogue::{Lease, Txn, keys};
use crate::pool::frames::{Stretch, Unpacker};
use crate::pool::records::{CopyName, Head, Id, Reader, Segment, SegmentId};
use crate::pool::settings::TableName;
use crate::pool::view::Overview;
use crate::pool::witness::vouch;
use crate::pool::world::{Contact, RENEW_EVERY, persistently};
use crate::pool::{Net, World};

pub struct Snapshot {
    pub head: Head,
    overview: Overview,
    segments: BTreeMap<SegmentId, Segment>,
}

impl Snapshot {
    pub async fn take(net: &Net, lease: Lease, name: &TableName) -> Result<Arc<Self>> {
        let (key, reader) = (keys::head(name), keys::reader(net.fresh_id()));
        loop {
            let overview = Overview::read(net).await?;
            overview.check_unfrozen()?;
            let head = existing(name, net.get(&key).await?.as_ref())?.clone();
            for anchor in net.segments([head.anchor()]).await?.values() {
                vouch(net, &overview, anchor).await;
            }
            // Any version from this one on is then kept, so the one read in the same step is safe.
            let pin = Txn::unless_frozen().read(&key).put_leased(
                &reader,
                &Reader { table: head.table, version: head.version },
                lease,
            );
            let found = net.transact(pin).await?;
            if let Some(head) =
                found.get(&key)?.filter(|now| found.succeeded && now.table == head.table && now.version >= head.version)
            {
                return Ok(Arc::new(Self { segments: net.segments(head.segment_ids()).await?, head, overview }));
            }
        }
    }

    fn segment(&self, id: SegmentId) -> Result<&Segment> {
        self.segments.get(&id).with_context(|| {
            format!("the table {} cannot be read: no worker is known to hold one of its segments", self.head.name)
        })
    }

    /// The segments of one stream, each with its offset in it.
    pub fn stream(&self, of_listing: bool) -> Result<Vec<(SegmentId, u64)>> {
        let ids = self
            .head
            .parts
            .iter()
            .flat_map(|part| part.segment_ids().filter(move |id| (id.index < part.listing_segments) == of_listing));
        let mut end = 0u64;
        let placed = ids
            .map(|id| {
                let start = end;
                end = end.saturating_add(self.segment(id)?.contents.raw_bytes);
                Ok((id, start))
            })
            .collect::<Result<_>>()?;
        ensure!(
            of_listing || end == self.head.data_bytes(),
            "the segments of {} do not add up to its size; run `pts pool recover`",
            self.head.name
        );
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
        let (mut sources, mut faults) = (self.overview.sources(id, self.segment(id)?, id.index as usize), Vec::new());
        let mut has_waited = false;
        loop {
            faults.clear();
            for (holder, copy) in net.by_promise(&sources) {
                match read_copy(net, &holder, copy, &mut take).await? {
                    Ok(()) => return Ok(()),
                    Err(fault) => faults.push(fault),
                }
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
                        faults.join("; ")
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
        let mut ids = self.stream(true)?;
        ids.retain(|(id, _)| !skipped_parts.contains(&id.part));
        let read = async |net: &Net, (snapshot, ids): &(Arc<Self>, Vec<(SegmentId, u64)>), index: usize| {
            let mut bytes = Vec::new();
            snapshot
                .read(net, ids[index].0, async |offset, stretch| {
                    let Stretch::Data(buffer, length) = stretch else { bail!("the table's listing has a hole") };
                    bytes.truncate(offset as usize);
                    bytes.extend_from_slice(&buffer[..length]);
                    Ok(())
                })
                .await
                .map(|()| bytes)
        };
        Listing::parse(
            &in_parallel(&net.access, placement, ids.len(), Arc::new((self.clone(), ids)), read).await?.concat(),
        )
    }
}

/// The outer error ends the command, and the inner one only this holder's turn.
async fn read_copy(
    net: &Net,
    holder: &Contact,
    copy: CopyName,
    take: &mut impl AsyncFnMut(u64, Stretch) -> Result<()>,
) -> Result<Result<(), String>> {
    let (mut unpacker, mut offset) = (Unpacker::new(copy.contents), 0);
    let link = match net.read(holder, copy, None).await {
        Ok(link) => link,
        Err(error) => return Ok(Err(format!("{error:#}"))),
    };
    loop {
        match unpacker.next(&link).await {
            Ok(Some(stretch)) => {
                let length = stretch.bytes();
                take(offset, stretch).await?;
                offset += length;
            }
            Ok(None) => break,
            Err(fault) => return Ok(Err(format!("{holder}: {fault}"))),
        }
    }
    net.keep(&holder.address, link);
    Ok(Ok(()))
}
