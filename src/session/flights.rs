//! The source's frames, from being planned until the sink has received them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::outbox::{Outbox, SharedLength};
use super::plan::{Layout, Piece};
use super::window::Window;
use crate::wire::control::{FrameId, Lane, StreamId};

const MOST_UNRECEIVED_FRAMES: usize = 4096;
/// How many frames of a lane may be narrowed at once, and how many of their bytes may be kept meanwhile.
pub const MOST_NARROWING_FRAMES: usize = 1024;
const MOST_NARROWING_BYTES: u64 = 64 << 20;
/// A stream with frames on it that delivers nothing for this long is given up.
const DARK_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum FlightState {
    /// The frame was lost, and is to be read again.
    Requeued,
    Packing,
    /// The frame has given up its buffer, and waits for what the sink has to say about its base.
    Narrowing,
    Sending(StreamId),
    Sent(StreamId),
}

struct Flight<F> {
    lane: Lane,
    pieces: Vec<Piece<F>>,
    /// What the frame counts for in the window: the bytes to read, until it is known that fewer travel.
    bytes: u64,
    state: FlightState,
    /// The sink could not decode the frame, so it goes uncompressed from now on.
    is_plain: bool,
    /// The sink's refusal came before the sender had reported the frame as sent.
    is_refused: bool,
}

#[derive(Default)]
struct Load {
    frames: usize,
    bytes: u64,
    /// Frames that hold, or will soon hold, a buffer.
    unsent: usize,
    narrowing_frames: usize,
    narrowing_bytes: u64,
    requeued: BTreeSet<FrameId>,
}

/// A frame to read, compress and send.
pub struct Planned<F> {
    pub id: FrameId,
    pub pieces: Vec<Piece<F>>,
    pub is_plain: bool,
}

pub struct Flights<F> {
    flights: BTreeMap<FrameId, Flight<F>>,
    loads: [Load; 2],
    next_id: FrameId,
    window: Window,
    /// What each busy stream had delivered when it last made progress, and when that was.
    progress: BTreeMap<StreamId, (Option<u64>, Instant)>,
}

impl<F> Default for Flights<F> {
    fn default() -> Self {
        Self {
            flights: BTreeMap::new(),
            loads: Default::default(),
            next_id: 0,
            window: Window::default(),
            progress: BTreeMap::new(),
        }
    }
}

impl<F: Layout> Flights<F> {
    /// The next frame, if fewer than `most_unsent` are waiting for the wire and the window is open.
    pub fn next(
        &mut self,
        outbox: &mut Outbox<F>,
        lane: Lane,
        most_unsent: usize,
        shared_length: SharedLength<'_, F>,
        now: Instant,
    ) -> Option<Planned<F>> {
        let load = &mut self.loads[lane];
        let is_narrowing_all_it_may =
            load.narrowing_frames >= MOST_NARROWING_FRAMES || load.narrowing_bytes >= MOST_NARROWING_BYTES;
        if load.unsent >= most_unsent || is_narrowing_all_it_may {
            return None;
        }
        let id = match load.requeued.first() {
            Some(&id) => id,
            None if load.bytes >= self.window.bytes() || load.frames >= MOST_UNRECEIVED_FRAMES => return None,
            None => {
                let pieces = Some(outbox.next_pieces(lane, self.window.bytes(), shared_length, now))
                    .filter(|pieces| !pieces.is_empty())?;
                let bytes = pieces.iter().map(Piece::read_bytes).sum();
                load.frames += 1;
                load.bytes += bytes;
                let flight =
                    Flight { lane, pieces, bytes, state: FlightState::Requeued, is_plain: false, is_refused: false };
                self.flights.insert(self.next_id, flight);
                self.next_id += 1;
                self.next_id - 1
            }
        };
        self.set_state(id, FlightState::Packing);
        let flight = self.flights.get_mut(&id)?;
        flight.pieces.retain(|piece| outbox.is_live(piece.transfer));
        Some(Planned { id, pieces: flight.pieces.clone(), is_plain: flight.is_plain })
    }

    /// Whether the ordered lane has frames that the sink has not received.
    pub fn is_busy(&self) -> bool {
        self.loads[Lane::Ordered].frames > 0
    }

    pub fn window(&self) -> &Window {
        &self.window
    }

    /// Whether the ordered lane has to wait for the sink before it plans another frame.
    pub fn is_window_full(&self) -> bool {
        self.loads[Lane::Ordered].bytes >= self.window.bytes()
    }

    /// How many frames have not reached a stream yet.
    pub fn packing_count(&self) -> usize {
        self.flights.values().filter(|flight| flight.state == FlightState::Packing).count()
    }

    /// Whether a frame of the ordered lane waits for the sink to describe its base.
    pub fn is_narrowing(&self) -> bool {
        self.loads[Lane::Ordered].narrowing_frames > 0
    }

    /// How many frames are being packed or sent.
    pub fn unsent_count(&self) -> usize {
        self.loads.iter().map(|load| load.unsent).sum()
    }

    fn set_state(&mut self, id: FrameId, state: FlightState) {
        let Some(flight) = self.flights.get_mut(&id) else { return };
        let load = &mut self.loads[flight.lane];
        let holds_buffer = |state| usize::from(matches!(state, FlightState::Packing | FlightState::Sending(_)));
        load.unsent = load.unsent + holds_buffer(state) - holds_buffer(flight.state);
        if flight.state == FlightState::Narrowing {
            load.narrowing_frames -= 1;
            load.narrowing_bytes -= flight.bytes;
        }
        if state == FlightState::Narrowing {
            load.narrowing_frames += 1;
            load.narrowing_bytes += flight.bytes;
        }
        if state == FlightState::Requeued {
            load.requeued.insert(id)
        } else {
            load.requeued.remove(&id)
        };
        flight.state = state;
    }

    /// Call only while the frame is not `Narrowing`.
    fn set_bytes(&mut self, id: FrameId, bytes: u64) {
        if let Some(flight) = self.flights.get_mut(&id) {
            let load = &mut self.loads[flight.lane];
            load.bytes = load.bytes + bytes - std::mem::replace(&mut flight.bytes, bytes);
        }
    }

    /// The frame waits for the sink, and keeps so many bytes meanwhile.
    pub fn narrowing(&mut self, id: FrameId, kept_bytes: u64) {
        if self.flights.get(&id).is_some_and(|flight| flight.state == FlightState::Packing) {
            self.set_bytes(id, kept_bytes);
            self.set_state(id, FlightState::Narrowing);
        }
    }

    pub fn taken(&mut self, id: FrameId, stream: StreamId) {
        self.set_state(id, FlightState::Sending(stream));
    }

    /// `raw_bytes` is what the frame carried, before compression.
    pub fn sent(&mut self, id: FrameId, stream: StreamId, raw_bytes: u64) {
        let is_refused = self.flights.get_mut(&id).is_some_and(|flight| std::mem::take(&mut flight.is_refused));
        self.set_state(id, if is_refused { FlightState::Requeued } else { FlightState::Sent(stream) });
        self.set_bytes(id, raw_bytes);
    }

    /// The sink could not decode the frame.
    pub fn undecodable(&mut self, id: FrameId) {
        let Some(flight) = self.flights.get_mut(&id) else { return };
        flight.is_plain = true;
        match flight.state {
            FlightState::Sent(_) => self.set_state(id, FlightState::Requeued),
            FlightState::Packing | FlightState::Narrowing | FlightState::Sending(_) => flight.is_refused = true,
            FlightState::Requeued => {}
        }
    }

    /// The frame was thrown away before any stream took it.
    pub fn dropped(&mut self, id: FrameId) {
        self.set_state(id, FlightState::Requeued);
    }

    pub fn received(&mut self, outbox: &mut Outbox<F>, id: FrameId, round_trip: Duration, now: Instant) {
        self.set_state(id, FlightState::Sent(0));
        if let Some(flight) = self.flights.remove(&id) {
            self.loads[flight.lane].frames -= 1;
            self.loads[flight.lane].bytes -= flight.bytes;
            self.window.note_received(flight.bytes, round_trip, now);
            flight.pieces.iter().for_each(|piece| outbox.count_received(piece));
        }
    }

    fn on_streams(&self) -> impl Iterator<Item = (FrameId, StreamId)> {
        self.flights.iter().filter_map(|(&id, flight)| match flight.state {
            FlightState::Sending(stream) | FlightState::Sent(stream) => Some((id, stream)),
            FlightState::Requeued | FlightState::Packing | FlightState::Narrowing => None,
        })
    }

    /// A stream broke or was closed by a reload. Whatever it had not delivered goes again.
    pub fn stream_ended(&mut self, ended: StreamId) {
        let lost: Vec<_> = self.on_streams().filter(|&(_, stream)| stream == ended).collect();
        lost.into_iter().for_each(|(id, _)| self.set_state(id, FlightState::Requeued));
    }

    /// Takes the sink's report of what each stream has delivered, and returns those gone dark.
    pub fn dark_streams(&mut self, report: &[(StreamId, u64)], now: Instant) -> Vec<StreamId> {
        let update = |(_, stream): (FrameId, StreamId)| {
            let delivered = report.iter().find(|(id, _)| *id == stream).map(|(_, bytes)| *bytes);
            let unchanged = self.progress.get(&stream).filter(|(before, _)| *before == delivered);
            (stream, unchanged.copied().unwrap_or((delivered, now)))
        };
        self.progress = self.on_streams().map(update).collect();
        self.progress.iter().filter(|(_, (_, since))| now - *since >= DARK_AFTER).map(|(&stream, _)| stream).collect()
    }
}
