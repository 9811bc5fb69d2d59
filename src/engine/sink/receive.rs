//! The receiver stage: decompress each frame, check it, and write it where it is staged.

use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::{Event, Incoming, Shared};
use crate::codec::{Codec, Decoder};
use crate::io::file::{FileSlice, write_at};
use crate::io::{Buffer, IoThread, PAGE_BYTES, PATHS, blocking, submit_queued, sys};
use crate::link::Link;
use crate::store::{Doing, content};
use crate::telemetry::latency::{Stage, record};
use crate::wire::Violation;
use crate::wire::control::StreamId;
use crate::wire::frame::{Content, Extent, Header, MAX_HEADER_BYTES};

/// An honest source numbers its frames in a row and has a bounded number in flight.
const MOST_CLAIM_GAPS: usize = 1 << 14;

/// What this process has received: file bytes, and what they took on the wire.
pub static RECEIVED_BYTES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Signs of life from one stream, which the heartbeat reports.
#[derive(Default)]
pub(super) struct Activity {
    pub received: Arc<AtomicU64>,
    /// Frames that have arrived and wait for the disk, which is no fault of the link.
    pub busy: AtomicU64,
}

struct Listed(Arc<Shared>, StreamId);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.streams.lock().remove(&self.1);
    }
}

pub(super) async fn receive_frames(
    mut link: Link,
    stream: StreamId,
    shared: Arc<Shared>,
    worker: Arc<IoThread>,
) -> io::Result<Infallible> {
    let activity = Arc::<Activity>::default();
    link.count_received_in(activity.received.clone());
    shared.streams.lock().insert(stream, activity.clone());
    let _listed = Listed(shared.clone(), stream);
    let (mut decoder, mut offered) = (Decoder::default(), shared.offered.subscribe());
    loop {
        let header = Header::parse(&link.recv_delimited(MAX_HEADER_BYTES).await?)?;
        let payload = link.recv_payload(header.payload_bytes as usize).await?;
        activity.busy.fetch_add(1, Relaxed);
        let raw = match unpack(&mut decoder, &header, payload).await {
            // The fault may be the codec's, and would then come back with every try.
            Err(violation) if header.codec != Codec::Stored => {
                tracing::warn!("asking for a frame again, without the {:?} codec: {violation}", header.codec);
                let _ = shared.events.send(Event::Undecodable(header.id));
                activity.busy.fetch_sub(1, Relaxed);
                continue;
            }
            raw => raw?,
        };
        RECEIVED_BYTES[0].fetch_add(header.raw_bytes() as u64, Relaxed);
        RECEIVED_BYTES[1].fetch_add(header.payload_bytes.into(), Relaxed);
        let waiting_since = Instant::now();
        let latest = header.extents.iter().map(|extent| extent.transfer).max().unwrap_or(0);
        offered.wait_for(|&offered| offered >= latest).await.map_err(io::Error::other)?;
        let turn = shared.writes.clone().acquire_owned().await.map_err(io::Error::other)?;
        record(Stage::WriteQueue, waiting_since.elapsed());
        if let Some(targets) = claim(&shared, &header)? {
            // A claimed frame is never sent again, so its write must outlive the stream.
            let (shared, worker, activity) = (shared.clone(), worker.clone(), activity.clone());
            tokio::task::spawn_local(async move {
                write(&shared, &header, targets, raw).await;
                activity.busy.fetch_sub(1, Relaxed);
                drop((turn, worker));
            });
        } else {
            activity.busy.fetch_sub(1, Relaxed);
        }
    }
}

async fn unpack(decoder: &mut Decoder, header: &Header, payload: Buffer) -> Result<Buffer, Violation> {
    let raw = if header.codec == Codec::Stored {
        payload
    } else {
        submit_queued().await;
        let (started, mut raw) = (Instant::now(), Buffer::take());
        let decoded =
            decoder.decode(header.codec, &payload[..header.payload_bytes as usize], &mut raw[..header.raw_bytes()]);
        decoded.map_err(|_| Violation("a chunk does not decompress to its stated size"))?;
        record(Stage::Decompress, started.elapsed());
        raw
    };
    header.verify(&raw).map(|()| raw)
}

/// Finds the operation of each extent, if it is still wanted. `None` for a second copy of a frame.
fn claim(shared: &Shared, header: &Header) -> Result<Option<Vec<Option<Arc<Incoming>>>>, Violation> {
    let transfers = shared.transfers.lock();
    let find = |extent: &Extent| match transfers.get(&extent.transfer) {
        None => Ok(None),
        Some(incoming) => match incoming.bounds() {
            Some((bounds, _)) if bounds.start <= extent.range.start && extent.range.end <= bounds.end => {
                Ok(Some(incoming.clone()))
            }
            _ => Err(Violation("a frame carries bytes outside its file")),
        },
    };
    let targets = header.extents.iter().map(find).collect::<Result<_, _>>()?;
    let mut claimed = shared.claimed.lock();
    if claimed.contains(&header.id) {
        return Ok(None);
    }
    if claimed.len() >= MOST_CLAIM_GAPS {
        return Err(Violation("frames are out of sequence"));
    }
    claimed.insert(header.id..header.id + 1);
    Ok(Some(targets))
}

/// The runs of pages in `range` that are not all zeros, when its first byte belongs at `offset`.
fn without_zero_pages(raw: &[u8], range: Range<usize>, offset: u64) -> Vec<Range<usize>> {
    let (mut runs, mut start) = (Vec::<Range<usize>>::new(), range.start);
    while start < range.end {
        let into_page = (offset as usize + (start - range.start)) % PAGE_BYTES;
        let page = start..(start + PAGE_BYTES - into_page).min(range.end);
        start = page.end;
        match runs.last_mut() {
            _ if content::is_zero(&raw[page.clone()]) => {}
            Some(run) if run.end == page.start => run.end = page.end,
            _ => runs.push(page),
        }
    }
    runs
}

/// Creates missing staged files, and clears old bytes from where a hole may have to be.
async fn make_ready(shared: &Shared, extents: impl Iterator<Item = (&Extent, &Arc<Incoming>)>) {
    let needs_work = |(extent, incoming): &(&Extent, &Arc<Incoming>)| {
        let has_holes = extent.content == Content::Hole || incoming.bounds().is_some_and(|(_, sparse)| sparse);
        extent.content != Content::Same && incoming.staged().is_none_or(|staged| staged.resumed && has_holes)
    };
    let work: Vec<_> =
        extents.filter(needs_work).map(|(extent, incoming)| (extent.range.clone(), incoming.clone())).collect();
    if work.is_empty() {
        return;
    }
    let destination = shared.destination.clone();
    blocking(move || {
        for (range, incoming) in work {
            let ready = incoming.stage(&destination).and_then(|staged| {
                let cleared = if staged.resumed { staged.clear(range) } else { Ok(()) };
                cleared.inspect_err(|_| incoming.discard()).doing("make a hole in", &incoming.offer.op.path)
            });
            ready.unwrap_or_else(|error| incoming.fail(error));
        }
    })
    .await;
}

async fn write(shared: &Shared, header: &Header, targets: Vec<Option<Arc<Incoming>>>, raw: Buffer) {
    let started = Instant::now();
    make_ready(
        shared,
        header.extents.iter().zip(&targets).filter_map(|(extent, target)| Some((extent, target.as_ref()?))),
    )
    .await;
    let (mut writes, mut written, mut position) = (Vec::new(), Vec::new(), 0);
    for ((extent, wire_bytes), target) in header.shares().zip(&targets) {
        let range = position..position + extent.data_bytes() as usize;
        position = range.end;
        let Some(incoming) = target else { continue };
        note(incoming, extent, wire_bytes, started);
        written.push((incoming.clone(), extent.range.clone()));
        if let Some(staged) = incoming.staged().filter(|_| !range.is_empty() && incoming.fault.get().is_none()) {
            let sparse = incoming.bounds().is_some_and(|(_, sparse)| sparse);
            let runs =
                if sparse { without_zero_pages(&raw, range.clone(), extent.range.start) } else { vec![range.clone()] };
            for run in runs {
                let offset = extent.range.start + (run.start - range.start) as u64;
                writes.push((incoming, staged, FileSlice { file: staged.file.clone(), offset, range: run }));
            }
        }
    }

    // Whole pages of a large file bypass the page cache, and so need no write-back.
    let direct = writes.iter().map(|(_, staged, segment)| match staged.direct_for(segment.offset, &segment.range) {
        Some(file) => FileSlice { file: file.clone(), ..segment.clone() },
        None => segment.clone(),
    });
    let (mut raw, results) = write_at(raw, direct.collect()).await;
    for ((incoming, staged, segment), mut result) in writes.into_iter().zip(results) {
        let mut buffered = staged.direct_for(segment.offset, &segment.range).is_none();
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
            let mut again;
            (raw, again) = write_at(raw, vec![segment.clone()]).await;
            (result, buffered) = (again.pop().unwrap_or(result), true);
        }
        if !buffered {
            PATHS.direct_write_bytes.fetch_add(segment.range.len() as u64, Relaxed);
        } else if staged.is_resumable() {
            blocking(move || sys::start_write_back(&segment.file, segment.offset, segment.range.len() as u64)).await;
        }
        result.doing("write", &incoming.offer.op.path).unwrap_or_else(|error| incoming.fail(error));
    }
    record(Stage::Write, started.elapsed());
    let _ = shared.events.send(Event::Written(header.id, written));
}

fn note(incoming: &Incoming, extent: &Extent, wire_bytes: u64, now: Instant) {
    let mut progress = incoming.progress.lock();
    progress.started.get_or_insert(now);
    progress.moved.raw_bytes += extent.data_bytes();
    progress.moved.wire_bytes += wire_bytes;
    if extent.content == Content::Same && progress.hashed_in_old.contains(&extent.range.start) {
        progress.reused.insert(extent.range.clone());
    }
}
