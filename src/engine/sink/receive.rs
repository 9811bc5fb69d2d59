//! The receiver stage: one task for each stream, which has frames decoded and checked, and hands them to the target.

use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::shared::{SinkEvent, SinkState, StreamActivity};
use crate::codec::{Codec, ContextDecoder, Decoder};
use crate::engine::decoders::{UnpackedFrame, decode_frame, decode_with};
use crate::engine::target::{Delivery, ReceivedFrame, Target};
use crate::io::{Buffer, IoThread, submit_queued};
use crate::link::Link;
use crate::telemetry::latency::{Stage, record};
use crate::wire::Violation;
use crate::wire::control::StreamId;
use crate::wire::frame::{Header, MAX_HEADER_BYTES};

/// An honest source numbers its frames in a row and has a bounded number in flight.
const MOST_CLAIM_GAPS: usize = 1 << 14;
/// A frame with fewer raw bytes is decoded by its receiver, because two changes of thread would add to its latency.
const LEAST_HANDED_OVER_BYTES: usize = 128 << 10;

pub struct ReceivedTotals {
    pub raw_bytes: AtomicU64,
    pub wire_bytes: AtomicU64,
}

/// What all sessions of this process have received.
pub static RECEIVED: ReceivedTotals = ReceivedTotals { raw_bytes: AtomicU64::new(0), wire_bytes: AtomicU64::new(0) };

/// Keeps a stream in its session's list for as long as its task lives.
struct ListedStream<T: Target> {
    state: Arc<SinkState<T>>,
    id: StreamId,
}

impl<T: Target> Drop for ListedStream<T> {
    fn drop(&mut self) {
        let mut streams = self.state.streams.lock();
        if let Some(activity) = streams.remove(&self.id) {
            self.state.closed_stream_bytes.fetch_add(activity.received_bytes.load(Relaxed), Relaxed);
        }
    }
}

pub(super) async fn receive_frames<T: Target>(
    mut link: Link,
    id: StreamId,
    state: Arc<SinkState<T>>,
    thread: Arc<IoThread>,
) -> io::Result<Infallible> {
    let activity = Arc::<StreamActivity>::default();
    link.count_received_in(activity.received_bytes.clone());
    match state.streams.lock().entry(id) {
        Entry::Vacant(place) => place.insert(activity.clone()),
        Entry::Occupied(_) => return Err(Violation("two streams have one id").into()),
    };
    let _listed = ListedStream { state: state.clone(), id };
    let stream = InboundStream { state, thread, activity };
    let (queue, mut decoding) = mpsc::unbounded_channel();
    // Frames that arrived whole are delivered even if the link fails behind them.
    let reading = async { Ok(stream.read_frames(&link, queue).await) };
    let delivering = async {
        while let Some(DecodingFrame { unpacked, busy, _turn }) = decoding.recv().await {
            stream.deliver(unpacked.await.map_err(io::Error::other)?, busy).await?;
        }
        io::Result::Ok(())
    };
    let (ended, ()) = tokio::try_join!(reading, delivering)?;
    ended
}

/// A frame that is with the decoder threads.
struct DecodingFrame {
    unpacked: oneshot::Receiver<UnpackedFrame>,
    busy: BusyFrame,
    _turn: OwnedSemaphorePermit,
}

struct InboundStream<T: Target> {
    state: Arc<SinkState<T>>,
    thread: Arc<IoThread>,
    activity: Arc<StreamActivity>,
}

impl<T: Target> InboundStream<T> {
    /// Hands large compressed frames to the decoder threads and lists them in `queue`. Delivers the others itself.
    async fn read_frames(&self, link: &Link, queue: mpsc::UnboundedSender<DecodingFrame>) -> io::Result<Infallible> {
        let mut decoder = Decoder::default();
        let mut context = ContextDecoder::default();
        loop {
            let header = Header::parse(&link.recv_delimited(MAX_HEADER_BYTES).await?)?;
            let payload = link.recv_payload(header.payload_bytes as usize).await?;
            let busy = BusyFrame::new(&self.activity);
            let is_slow_to_decode = header.codec != Codec::Stored && header.raw_bytes() >= LEAST_HANDED_OVER_BYTES;
            if header.is_in_context && !T::KEEPS_FRAMES {
                let unpacked = decode_with(header, payload, |packed, raw| context.decode(packed, raw));
                let violation = unpacked.bytes.as_ref().err().copied();
                self.deliver(unpacked, busy).await?;
                // Later frames would build on the damage, so the stream and its context begin anew.
                violation.map_or(Ok(()), Err)?;
            } else if is_slow_to_decode && !T::KEEPS_FRAMES {
                let _turn = self.state.decodes.clone().acquire_owned().await.map_err(io::Error::other)?;
                let unpacked = self.state.receivers.decoders().decode(header, payload);
                let _ = queue.send(DecodingFrame { unpacked, busy, _turn });
            } else {
                self.deliver(unpack::<T>(&mut decoder, header, payload).await, busy).await?;
            }
        }
    }

    /// Waits for the frame's offers and for a turn to write, and starts the write.
    async fn deliver(&self, UnpackedFrame { header, bytes }: UnpackedFrame, busy: BusyFrame) -> io::Result<()> {
        let state = self.state.clone();
        let buffer = match bytes {
            // The fault may be the codec's, and would then come back with every try.
            Err(violation) if header.codec != Codec::Stored => {
                // A frame with a proof comes from a disk or goes to one, and whoever stores it reports damage.
                if header.proof.is_none() {
                    tracing::warn!("asking for a frame again, without the {:?} codec: {violation}", header.codec);
                }
                state.report(SinkEvent::Undecodable(header.id));
                return Ok(());
            }
            bytes => bytes?,
        };
        RECEIVED.raw_bytes.fetch_add(header.raw_bytes() as u64, Relaxed);
        RECEIVED.wire_bytes.fetch_add(header.payload_bytes.into(), Relaxed);

        let waiting_since = Instant::now();
        let latest = header.extents.iter().map(|extent| extent.transfer).max().unwrap_or(0);
        state.offered.subscribe().wait_for(|&offered| offered >= latest).await.map_err(io::Error::other)?;
        let turn = state.writes.clone().acquire_owned().await.map_err(io::Error::other)?;
        record(Stage::WriteQueue, waiting_since.elapsed());
        let Some(frame) = claim(&state, &header, buffer)? else { return Ok(()) };

        // A claimed frame is never sent again, so its write must outlive the stream.
        let thread = self.thread.clone();
        tokio::task::spawn_local(async move {
            let started = Instant::now();
            let written =
                frame.deliveries.iter().map(|delivery| (delivery.incoming.clone(), delivery.extent.range.clone()));
            let event = SinkEvent::Written(header.id, written.collect());
            state.target.write(frame).await;
            record(Stage::Write, started.elapsed());
            state.report(event);
            drop((busy, turn, thread));
        });
        Ok(())
    }
}

/// Counts a frame as waiting for the target until this is dropped.
struct BusyFrame(Arc<StreamActivity>);

impl BusyFrame {
    fn new(activity: &Arc<StreamActivity>) -> Self {
        activity.busy_frames.fetch_add(1, Relaxed);
        Self(activity.clone())
    }
}

impl Drop for BusyFrame {
    fn drop(&mut self) {
        self.0.busy_frames.fetch_sub(1, Relaxed);
    }
}

/// Checks a payload, and decodes it unless the target keeps frames.
async fn unpack<T: Target>(decoder: &mut Decoder, header: Header, payload: Buffer) -> UnpackedFrame {
    let bytes = &payload[..header.payload_bytes as usize];
    let checked = if header.codec == Codec::Stored {
        header.verify(bytes)
    } else if T::KEEPS_FRAMES {
        header.verify_proof(bytes)
    } else {
        submit_queued().await;
        return decode_frame(decoder, header, payload);
    };
    UnpackedFrame { header, bytes: checked.map(|()| payload) }
}

/// Finds the attempt of each extent that is still wanted. `None` for a second copy of a frame.
fn claim<T: Target>(
    state: &SinkState<T>,
    header: &Header,
    buffer: Buffer,
) -> Result<Option<ReceivedFrame<T::State>>, Violation> {
    let codec = if T::KEEPS_FRAMES { header.codec } else { Codec::Stored };
    let transfers = state.transfers.lock();
    let mut deliveries = Vec::with_capacity(header.extents.len());
    let mut wire_shares = Vec::with_capacity(header.extents.len());
    let mut filled = 0;
    for (extent, wire_bytes) in header.shares() {
        let length = if codec == Codec::Stored { extent.data_bytes() as usize } else { header.payload_bytes as usize };
        let place = filled..filled + length;
        filled = place.end;
        let Some(incoming) = transfers.get(&extent.transfer) else { continue };
        if !incoming.bounds().is_some_and(|bounds| bounds.start <= extent.range.start && extent.range.end <= bounds.end)
        {
            return Err(Violation("a frame carries bytes outside its file"));
        }
        deliveries.push(Delivery { incoming: incoming.clone(), extent: extent.clone(), place });
        wire_shares.push(wire_bytes);
    }
    drop(transfers);

    let mut claimed = state.claimed.lock();
    if claimed.contains(&header.id) {
        return Ok(None);
    }
    if claimed.len() >= MOST_CLAIM_GAPS {
        return Err(Violation("frames are out of sequence"));
    }
    claimed.insert(header.id..header.id + 1);
    drop(claimed);

    let now = Instant::now();
    for (delivery, wire_bytes) in deliveries.iter().zip(wire_shares) {
        let mut inflow = delivery.incoming.inflow.lock();
        inflow.started.get_or_insert(now);
        inflow.moved.raw_bytes += delivery.extent.data_bytes();
        inflow.moved.wire_bytes += wire_bytes;
    }
    Ok(Some(ReceivedFrame { codec, buffer, deliveries }))
}
