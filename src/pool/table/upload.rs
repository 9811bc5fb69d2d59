//! Stores one part: reads each segment once, compresses it once, and sends it to all its holders.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::listing::Local;
use crate::codec::Method;
use crate::io::{BUFFER_BYTES, Buffer, blocking};
use crate::link::Link;
use crate::pool::frames::{Packer, Stretch};
use crate::pool::net::{SEND_PATIENCE, Task, hear};
use crate::pool::plan::Placer;
use crate::pool::records::{Contents, CopyName, Holder, Id, Roster, Segment, SegmentId};
use crate::pool::world::{Contact, Order, Report, Wanted};
use crate::pool::{Net, World};
use crate::store::{Doing, content, stat_of};
use crate::wire::{delimit, encode};

const COPIES_AT_ONCE: usize = 4096;

#[derive(Clone)]
pub enum Span {
    Listing(Range<usize>),
    Data(Range<u64>),
}

pub struct Uploader {
    pub intent: Id,
    pub local: Arc<Local>,
    pub listing: Vec<u8>,
    pub spans: Vec<Span>,
    pub method: Method,
    pub holders_wanted: usize,
    pub roster: Roster,
    pub placer: Mutex<Placer>,
    pub faults: Mutex<Vec<String>>,
    pub strays: Mutex<Vec<(Id, CopyName)>>,
}

/// The first stretch of a range of the data stream: a hole, or data from as many files as fit.
fn read(local: &Local, range: Range<u64>) -> Result<Stretch> {
    let (mut buffer, mut filled) = (Buffer::take(), 0);
    for (index, piece) in local.listing.pieces(range) {
        let path = &local.listing.entries[index].path;
        let (file, stat) = local.tree.open_file(path)?;
        let is_sparse = file.metadata().doing("look at", path)?.blocks().saturating_mul(512) < stat.size;
        let data = if is_sparse {
            content::data_ranges(&file, piece.clone()).next().transpose().doing("read", path)?
        } else {
            Some(piece.clone())
        };
        let data = data.unwrap_or(piece.end..piece.end);
        let length = if data.start > piece.start {
            0
        } else {
            (data.end - data.start).min((BUFFER_BYTES - filled) as u64) as usize
        };
        let read = content::read_into(&file, piece.start, &mut buffer[filled..filled + length]);
        local.check_unchanged(index, &stat_of(&file)?)?;
        read.doing("read", path)?;
        filled += length;
        if filled == 0 {
            return Ok(Stretch::Hole(data.start - piece.start));
        }
        if filled == BUFFER_BYTES || piece.start + (length as u64) < piece.end {
            break;
        }
    }
    Ok(Stretch::Data(buffer, filled))
}

impl Uploader {
    /// Takes the next stretch off `span`.
    async fn next(&self, span: &mut Span) -> Result<Option<Stretch>> {
        Ok(match span {
            Span::Listing(range) if range.start < range.end => {
                let (mut buffer, length) = (Buffer::take(), range.len().min(BUFFER_BYTES));
                buffer[..length].copy_from_slice(&self.listing[range.start..][..length]);
                range.start += length;
                Some(Stretch::Data(buffer, length))
            }
            Span::Data(range) if !range.is_empty() => {
                let (local, rest) = (self.local.clone(), range.clone());
                Some(blocking(move || read(&local, rest)).await?).inspect(|stretch| range.start += stretch.bytes())
            }
            _ => None,
        })
    }

    /// A worker that has failed once gets nothing more of this part.
    fn unless_failed<T>(&self, worker: &Contact, outcome: Result<T>) -> Option<T> {
        outcome
            .map_err(|error| {
                self.placer.lock().rule_out(worker.id);
                let (fault, mut faults) = (format!("{error:#}"), self.faults.lock());
                if !faults.iter().any(|earlier| earlier.starts_with(&worker.to_string())) {
                    faults.push(if fault.starts_with(&worker.to_string()) {
                        fault
                    } else {
                        format!("{worker}: {fault}")
                    });
                }
            })
            .ok()
    }

    fn choose<'a>(&self, segment: SegmentId, holders: impl Iterator<Item = &'a Contact>) -> Result<Contact> {
        let chosen = self.placer.lock().choose(segment, &holders.map(|holder| holder.id).collect::<Vec<_>>());
        chosen.and_then(|id| self.roster.contact(id)).ok_or_else(|| {
            anyhow!(
                "COPIES={} needs {} workers, and too many have failed: {}",
                self.holders_wanted - 1,
                self.holders_wanted,
                self.faults.lock().join("; ")
            )
        })
    }

    /// Returns the workers that have it durably.
    async fn stream(&self, net: &Net, segment: SegmentId, mut span: Span) -> Result<(Contents, Vec<Contact>)> {
        let (mut links, mut packer) = (Vec::<(Contact, Link)>::new(), Packer::default());
        while links.len() < self.holders_wanted {
            let worker = self.choose(segment, links.iter().map(|(worker, _)| worker))?;
            let link =
                self.unless_failed(&worker, net.begin(&worker, Task::Store { intent: self.intent, segment }).await);
            links.extend(link.map(|link| (worker, link)));
        }
        while !links.is_empty()
            && let Some(stretch) = self.next(&mut span).await?
        {
            let (frame, mut lead) = (packer.pack(stretch, self.method).await, Vec::new());
            delimit(&encode(&((frame.header.len() + frame.payload_bytes) as u32)), &mut lead);
            lead.extend(frame.header);
            let send = async |(worker, link): (Contact, Link)| {
                let sent = async {
                    Ok(timeout(SEND_PATIENCE, link.send_frame(&lead, &frame.payload, frame.payload_bytes)).await??)
                };
                self.unless_failed(&worker, sent.await).map(|()| (worker, link))
            };
            links = join_all(links.into_iter().map(send)).await.into_iter().flatten().collect();
        }
        let contents = packer.finish();
        let finish = async |(worker, link): (Contact, Link)| {
            let stored = async {
                timeout(SEND_PATIENCE, async {
                    link.send_message(&0u32).await.and(link.send_message(&contents).await)
                })
                .await??;
                hear::<()>(&link, &drop).await
            };
            if self.unless_failed(&worker, stored.await).is_none() {
                self.strays.lock().push((worker.id, CopyName { segment, intent: self.intent, contents }));
                return None;
            }
            net.keep(&worker.address, link);
            Some(worker)
        };
        Ok((contents, join_all(links.into_iter().map(finish)).await.into_iter().flatten().collect()))
    }

    pub async fn store(&self, net: &Net, index: usize) -> Result<Segment> {
        let segment = SegmentId { part: self.intent, index: index as u32 };
        let (contents, holders) = loop {
            if let (contents, holders) = self.stream(net, segment, self.spans[index].clone()).await?
                && !holders.is_empty()
            {
                break (contents, holders);
            }
        };
        self.fill_up(net, CopyName { segment, intent: self.intent, contents }, holders).await
    }

    /// A worker may have died since it stored an early segment. Others then take its place.
    pub async fn confirm(&self, net: &Net, segments: &mut [Segment]) -> Result<()> {
        let mut held: BTreeMap<Id, Vec<CopyName>> = BTreeMap::new();
        let copy = |index: usize, segment: &Segment| CopyName {
            segment: SegmentId { part: self.intent, index: index as u32 },
            intent: self.intent,
            contents: segment.contents,
        };
        for (index, segment) in segments.iter().enumerate() {
            segment.holders.iter().for_each(|holder| held.entry(holder.worker).or_default().push(copy(index, segment)));
        }
        let ask = async |(id, copies): (Id, Vec<CopyName>)| {
            let worker = self.roster.contact(id)?;
            let checked = async {
                for some in copies.chunks(COPIES_AT_ONCE) {
                    let report = net
                        .order(&worker, Order::Check { copies: some.into(), tables: Vec::new(), reread: false })
                        .await?;
                    ensure!(
                        matches!(report, Report::Checked(verdicts) if !verdicts.contains(&false)),
                        "it has lost a segment"
                    );
                }
                Ok(())
            };
            self.unless_failed(&worker, checked.await).is_none().then_some(id)
        };
        let failed: Vec<_> = join_all(held.into_iter().map(ask)).await.into_iter().flatten().collect();
        for (index, segment) in segments.iter_mut().enumerate() {
            let (lost, left): (Vec<_>, Vec<_>) =
                segment.holders.iter().map(|holder| holder.worker).partition(|worker| failed.contains(worker));
            self.strays.lock().extend(lost.iter().map(|worker| (*worker, copy(index, segment))));
            *segment = match left.into_iter().filter_map(|id| self.roster.contact(id)).collect::<Vec<_>>() {
                holders if holders.is_empty() => self.store(net, index).await?,
                holders => self.fill_up(net, copy(index, segment), holders).await?,
            };
        }
        if failed.is_empty() { Ok(()) } else { Box::pin(self.confirm(net, segments)).await }
    }

    /// Compressing it again might give other bytes, so a stand-in fetches it from the others.
    async fn fill_up(&self, net: &Net, copy: CopyName, mut holders: Vec<Contact>) -> Result<Segment> {
        let CopyName { segment, contents, .. } = copy;
        while holders.len() < self.holders_wanted {
            let (worker, sources) =
                (self.choose(segment, holders.iter())?, holders.iter().map(|holder| (holder.clone(), copy)).collect());
            let order = Order::Fetch {
                intent: self.intent,
                wanted: vec![Wanted { segment, inputs: vec![sources] }],
                tables: Vec::new(),
                bytes_per_second: None,
            };
            let fetched = net.order(&worker, order).await.and_then(|report| match report {
                Report::Fetched(outcomes) if outcomes == [Ok(contents)] => Ok(()),
                Report::Fetched(outcomes) => bail!(outcomes.into_iter().find_map(Result::err).unwrap_or_default()),
                _ => bail!("its answer does not fit"),
            });
            match self.unless_failed(&worker, fetched) {
                Some(()) => holders.push(worker),
                None => self.strays.lock().push((worker.id, copy)),
            }
        }
        Ok(Segment { contents, holders: holders.iter().map(|holder| Holder::new(holder.id, self.intent)).collect() })
    }
}
