//! Stores one part: reads each segment once, compresses it once, and sends it to all its holders.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::{join_all, try_join, try_join_all};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::delivery::{Parcel, deliver};
use super::local::Local;
use crate::codec::Method;
use crate::io::{BUFFER_BYTES, Buffer, blocking};
use crate::pool::catalogue::Lease;
use crate::pool::channel::{Channel, is_timeout};
use crate::pool::frames::{Packer, Stretch};
use crate::pool::net::Task;
use crate::pool::plan::Placer;
use crate::pool::records::{Contents, CopyName, Holder, Id, Roster, Segment, SegmentId};
use crate::pool::requests::{Condition, Contact, Fetch, Wanted};

use crate::pool::{Net, World};

const COPIES_AT_ONCE: usize = 4096;

#[derive(Clone)]
pub enum Span {
    Listing(Range<usize>),
    Data(Range<u64>),
}

impl Span {
    fn bytes(&self) -> u64 {
        match self {
            Self::Listing(range) => range.len() as u64,
            Self::Data(range) => range.end - range.start,
        }
    }
}

pub struct Uploader {
    pub intent: Id,
    pub lease: Lease,
    pub local: Arc<Local>,
    pub listing: Vec<u8>,
    pub spans: Vec<Span>,
    pub method: Method,
    pub holders_wanted: usize,
    pub roster: Roster,
    pub placer: Mutex<Placer>,
    pub faults: Mutex<Vec<String>>,
    pub strays: Mutex<Vec<(Id, CopyName)>>,
    /// What all workers together say that they have received.
    pub delivered_bytes: AtomicU64,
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
                Some(blocking(move || local.read(rest)).await?).inspect(|stretch| range.start += stretch.bytes())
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

    /// Finds one more worker that is ready to take the segment, and adds it to `chosen`.
    async fn connect(
        &self,
        net: &Net,
        segment: SegmentId,
        chosen: &RefCell<Vec<Contact>>,
    ) -> Result<(Contact, Channel)> {
        loop {
            let worker = self.choose(segment, chosen.borrow().iter())?;
            chosen.borrow_mut().push(worker.clone());
            let outcome = loop {
                let delivered_before = self.delivered_bytes.load(Relaxed);
                let outcome = net.begin(&worker, Task::Store { intent: self.intent, segment, lease: self.lease }).await;
                // This put's other segments may be what crowds the link.
                let is_crowded = self.delivered_bytes.load(Relaxed) != delivered_before;
                let is_needed = self.placer.lock().usable() <= self.holders_wanted;
                if !(is_crowded && is_needed && outcome.as_ref().is_err_and(is_timeout)) {
                    break outcome;
                }
            };
            match self.unless_failed(&worker, outcome) {
                Some(channel) => return Ok((worker, channel)),
                None => chosen.borrow_mut().retain(|other| other.id != worker.id),
            }
        }
    }

    /// Hands each frame to every queue that is still open. `None` if they all closed before the end.
    async fn pack(&self, mut span: Span, queues: Vec<mpsc::Sender<Parcel>>) -> Result<Option<Contents>> {
        let span_bytes = span.bytes();
        let mut packer = Packer::default();
        loop {
            let places: Vec<_> =
                join_all(queues.iter().map(mpsc::Sender::reserve)).await.into_iter().flatten().collect();
            if places.is_empty() {
                return Ok(None);
            }
            let Some(stretch) = self.next(&mut span).await? else {
                let contents = packer.finish();
                assert_eq!(contents.raw_bytes, span_bytes, "a segment holds all of its span");
                places.into_iter().for_each(|place| place.send(Parcel::End(contents)));
                return Ok(Some(contents));
            };
            let frame = Rc::new(packer.pack(stretch, self.method).await);
            places.into_iter().for_each(|place| place.send(Parcel::Frame(frame.clone())));
        }
    }

    /// Returns the copy and the workers that have it durably, if any has.
    async fn stream(&self, net: &Net, segment: SegmentId, span: Span) -> Result<Option<(CopyName, Vec<Contact>)>> {
        let chosen = RefCell::default();
        let on_progress = |bytes| _ = self.delivered_bytes.fetch_add(bytes, Relaxed);
        let send = async |parcels| {
            let (worker, channel) = self.connect(net, segment, &chosen).await?;
            let delivered = self.unless_failed(&worker, deliver(&channel, parcels, &on_progress).await);
            delivered.inspect(|()| net.keep(&worker.address, channel));
            anyhow::Ok(delivered.map(|()| worker))
        };
        let (queues, receivers): (Vec<_>, Vec<_>) = (0..self.holders_wanted).map(|_| mpsc::channel(1)).unzip();
        let (contents, holders) =
            try_join(self.pack(span, queues), try_join_all(receivers.into_iter().map(send))).await?;
        let Some(contents) = contents else { return Ok(None) };
        let copy = CopyName { segment, intent: self.intent, contents };
        let holders: Vec<_> = holders.into_iter().flatten().collect();
        let failed = chosen.take().into_iter().filter(|worker| holders.iter().all(|holder| holder.id != worker.id));
        self.strays.lock().extend(failed.map(|worker| (worker.id, copy)));
        Ok((!holders.is_empty()).then_some((copy, holders)))
    }

    pub async fn store(&self, net: &Net, index: usize) -> Result<Segment> {
        let segment = SegmentId { part: self.intent, index: index as u32 };
        loop {
            if let Some((copy, holders)) = self.stream(net, segment, self.spans[index].clone()).await? {
                return self.fill_up(net, copy, holders).await;
            }
        }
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
                    let verdicts = net.check(&worker, some, Vec::new(), false).await?;
                    ensure!(verdicts.iter().all(|verdict| *verdict == Condition::Sound), "it has lost a segment");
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
            let order = Fetch {
                intent: self.intent,
                wanted: vec![Wanted { segment, inputs: vec![sources] }],
                tables: Vec::new(),
                bytes_per_second: None,
                merge: None,
            };
            let fetched = net.ask(&worker, &order).await.and_then(|report| match report {
                outcomes if outcomes == [Ok(contents)] => Ok(()),
                outcomes => bail!(outcomes.into_iter().find_map(Result::err).unwrap_or_default()),
            });
            match self.unless_failed(&worker, fetched) {
                Some(()) => holders.push(worker),
                None => self.strays.lock().push((worker.id, copy)),
            }
        }
        Ok(Segment { contents, holders: holders.iter().map(|holder| Holder::new(holder.id, self.intent)).collect() })
    }
}
