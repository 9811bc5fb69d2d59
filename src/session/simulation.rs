//! Drives both ends' state machines through seeded faults, then heals the world and demands that
//! every operation ends durable, in order, with the bytes of exactly one attempt.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rangemap::RangeSet;

use super::{Flights, Inbox, Layout, Offered, Outbox, Piece, Planned, Proposed};
use crate::wire::control::{Action, FileOffer, FrameId, Lane, Offer, Op, Span, StreamId, ToSource, TransferId, Want};
use crate::wire::{Attributes, CHUNK_BYTES, RelPath};

const WINDOW: usize = 12;
const LANE: Lane = Lane::Ordered;
const OPERATIONS: u64 = 60;

/// A file whose data lies in every other stretch of this length, or everywhere.
#[derive(Clone)]
struct Striped(Option<u64>);

impl Layout for Striped {
    fn data_after(&self, offset: u64) -> Option<Range<u64>> {
        let Some(stripe) = self.0 else { return Some(0..u64::MAX) };
        let start = (offset / stripe).next_multiple_of(2) * stripe;
        Some(start..start + stripe)
    }
}

#[derive(Default)]
struct SimulatedStream {
    frames: VecDeque<(FrameId, Vec<Piece<Striped>>)>,
    delivered: u64,
    dark: bool,
    /// The source has given it up. What it holds may still arrive.
    ended: bool,
}

struct SimulatedAttempt {
    offer: Offer,
    missing: Option<RangeSet<u64>>,
}

struct SimulatedSession {
    random: Rng,
    faulty: bool,
    now: Instant,
    // The source.
    outbox: Outbox<Striped>,
    flights: Flights<Striped>,
    submitted: Vec<Op>,
    finished: u64,
    packing: Vec<Planned<Striped>>,
    reexamining: Vec<(u64, Action)>,
    // The network.
    to_sink: VecDeque<Offer>,
    to_source: VecDeque<ToSource>,
    streams: BTreeMap<StreamId, SimulatedStream>,
    // The sink.
    inbox: Inbox,
    attempts: HashMap<TransferId, SimulatedAttempt>,
    offered: TransferId,
    claimed: HashSet<FrameId>,
    preparing: VecDeque<TransferId>,
    publishing: Vec<TransferId>,
    published: u64,
    syncing: bool,
}

fn whole(size: u64) -> Action {
    Action::File(FileOffer { size, size_now: size, ..FileOffer::default() })
}

/// The last of these unpublished operations is being prepared, so no other may touch its path.
fn assert_may_prepare(unpublished: &[Op]) {
    let (Op { path, .. }, before) = unpublished.split_last().unwrap();
    for earlier in before {
        let conflict = match &earlier.action {
            Action::Rename { from, .. } => path.is_within(from) || path.is_within(&earlier.path),
            Action::Delete => path.is_within(&earlier.path),
            _ => *path == earlier.path,
        };
        assert!(!conflict, "{path} was prepared ahead of {earlier:?}");
    }
}

impl SimulatedSession {
    fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            faulty: true,
            now: Instant::now(),
            outbox: Outbox::default(),
            flights: Flights::default(),
            submitted: Vec::new(),
            finished: 0,
            packing: Vec::new(),
            reexamining: Vec::new(),
            to_sink: VecDeque::new(),
            to_source: VecDeque::new(),
            streams: BTreeMap::new(),
            inbox: Inbox::new(WINDOW),
            attempts: HashMap::new(),
            offered: 0,
            claimed: HashSet::new(),
            preparing: VecDeque::new(),
            publishing: Vec::new(),
            published: 0,
            syncing: false,
        }
    }

    fn fault(&mut self, one_in: u32) -> bool {
        self.faulty && self.random.u32(..one_in) == 0
    }

    fn path(&mut self) -> RelPath {
        RelPath::new(["a", "b", "d", "d/a", "d/b"][self.random.usize(..5)]).unwrap()
    }

    fn submit(&mut self) {
        if self.submitted.len() as u64 == OPERATIONS.min(self.finished + WINDOW as u64) {
            return;
        }
        let most = [1, 5000, 40 * CHUNK_BYTES][self.random.usize(..3)];
        let size = self.random.u64(..most);
        let action = match self.random.u8(..6) {
            0 => Action::Rename { from: self.path(), is_dir: self.random.bool(), replaces: 0 },
            1 => Action::Delete,
            2 | 3 => Action::Append {
                attributes: Attributes::default(),
                from: 77,
                size: 77 + size,
                sparse: false,
                guard: [0; 16],
            },
            _ => whole(size),
        };
        let file = matches!(action, Action::File(_) | Action::Append { .. })
            .then(|| Striped(self.random.bool().then_some(700_000)));
        let mut op = Op { position: self.submitted.len() as u64, ..Op::new(self.path(), 0, action) };
        if self.random.bool() {
            super::Eagerness::new(true).choose(self.outbox.count(LANE), [&mut op].into_iter());
        }
        self.submitted.push(op.clone());
        self.to_sink.extend(self.outbox.push(LANE, Proposed { op, origin: file, fault: None, holds_lane: true }));
    }

    fn suspend(&mut self, suspended: Option<super::Suspended<Striped>>) {
        let size = self.random.u64(..3 * CHUNK_BYTES);
        self.reexamining.extend(suspended.map(|suspended| (suspended.number, whole(size))));
    }

    fn send_frame(&mut self) {
        let open: Vec<_> = self.streams.iter().filter(|(_, stream)| !stream.ended).map(|(&id, _)| id).collect();
        if open.len() < 3 {
            self.streams.insert(self.streams.len() as u64 + 1, SimulatedStream::default());
        }
        let (Some(stream), Some(index)) = (self.random.choice(open), self.random.choice(0..self.packing.len())) else {
            return;
        };
        if self.random.u8(..4) == 0 {
            // The frame waits for outlines, and keeps some of its bytes meanwhile.
            return self.flights.narrowing(self.packing[index].id, self.random.u64(..CHUNK_BYTES));
        }
        let Planned { id, mut pieces, is_plain } = self.packing.swap_remove(index);
        if self.fault(40) {
            return self.flights.dropped(id);
        }
        let read_bytes: u64 = pieces.iter().map(Piece::read_bytes).sum();
        assert!(read_bytes <= CHUNK_BYTES);
        let sent_bytes = self.random.u64(..=read_bytes);
        self.flights.taken(id, stream);
        if self.fault(60)
            && let Some(spoiled) = pieces.pop()
        {
            let suspended = self.outbox.suspend_transfer(spoiled.transfer);
            self.suspend(suspended);
        }
        // The codec fails on these frames every time. Word of that may overtake the sender's own report.
        if id % 7 == 3 && !is_plain {
            if self.random.bool() {
                self.flights.undecodable(id);
            } else {
                self.to_source.push_back(ToSource::Undecodable(id));
            }
            return self.flights.sent(id, stream, sent_bytes);
        }
        self.flights.sent(id, stream, sent_bytes);
        self.streams.get_mut(&stream).unwrap().frames.push_back((id, pieces));
    }

    fn end_stream(&mut self, id: StreamId) {
        self.streams.get_mut(&id).unwrap().ended = true;
        self.flights.stream_ended(id);
    }

    fn receive_frame(&mut self) {
        let busy: Vec<_> = self
            .streams
            .iter()
            .filter(|(_, stream)| !stream.dark && !stream.frames.is_empty())
            .map(|(&id, _)| id)
            .collect();
        let Some(id) = self.random.choice(busy) else { return };
        if self.fault(30) {
            self.streams.get_mut(&id).unwrap().dark = self.random.bool();
            return if self.random.bool() {
                self.end_stream(id)
            };
        }
        let stream = self.streams.get_mut(&id).unwrap();
        let offered = self.offered;
        stream.delivered += 1;
        let Some((frame, pieces)) =
            stream.frames.pop_front_if(|(_, pieces)| pieces.iter().all(|piece| piece.transfer <= offered))
        else {
            return;
        };
        if !self.claimed.insert(frame) {
            return;
        }
        for piece in pieces {
            if let Some(attempt) = self.attempts.get_mut(&piece.transfer) {
                self.inbox.arrived(attempt.offer.number, piece.transfer, piece.range.clone(), self.now).unwrap();
                attempt.missing.as_mut().unwrap().remove(piece.range);
            }
        }
        self.to_source.push_back(ToSource::Received(frame));
    }

    fn sink_hears(&mut self) {
        let Some(offer) = self.to_sink.pop_front() else { return };
        self.offered = offer.transfer;
        if let Offered::Accepted { replaces } = self.inbox.offer(&offer, self.now).unwrap() {
            replaces.map(|earlier| self.attempts.remove(&earlier));
            let missing = match offer.op.action.unasked_range() {
                None if matches!(offer.op.action, Action::File(_)) => None,
                range => Some(range.into_iter().filter(|range| !range.is_empty()).collect()),
            };
            self.attempts.insert(offer.transfer, SimulatedAttempt { offer, missing });
        }
    }

    fn prepare(&mut self) {
        self.preparing.extend(self.inbox.next_to_prepare(3));
        let Some(attempt) = self.preparing.pop_front().and_then(|transfer| self.attempts.get_mut(&transfer)) else {
            return;
        };
        let Offer { number, transfer, op: Op { action: Action::File(FileOffer { size, .. }), .. }, .. } = attempt.offer
        else {
            panic!()
        };
        assert_may_prepare(&self.submitted[self.published as usize..=number as usize]);
        let from = self.random.u64(0..=size) / 2;
        attempt.missing = Some(std::iter::once(from..size).filter(|range| !range.is_empty()).collect());
        self.inbox.prepared(number, transfer, from..size, self.now);
        let spans = vec![Span { length: 1000, hash: Some([1; 16]) }; ((size - from) / 1000).min(3) as usize];
        self.to_source.extend(
            [(spans, false), (vec![], true)]
                .map(|(spans, last)| ToSource::Want(Want { transfer, from, size, spans, last, ..Want::default() })),
        );
    }

    fn publish(&mut self) {
        if self.publishing.is_empty() {
            self.publishing = self.inbox.next_to_publish().into_iter().map(|(transfer, _)| transfer).collect();
            for Offer { number, op, .. } in self.publishing.iter().map(|transfer| &self.attempts[transfer].offer) {
                if matches!(&op.action, Action::File(file) if file.is_eager) {
                    assert_may_prepare(&self.submitted[self.published as usize..=*number as usize]);
                }
            }
            return;
        }
        let mut count = 0;
        let mut redo = false;
        for transfer in std::mem::take(&mut self.publishing) {
            let attempt = self.attempts.remove(&transfer).unwrap();
            assert!(attempt.offer.number == self.published && attempt.missing.unwrap().is_empty());
            redo = matches!(attempt.offer.op.action, Action::File(_) | Action::Append { .. }) && self.fault(8);
            if redo {
                break;
            }
            count += 1;
            self.published += 1;
        }
        self.inbox.published(count);
        if redo {
            self.to_source.extend(self.inbox.await_new_offer().map(|number| ToSource::Redo { lane: LANE, number }));
        }
    }

    fn sync(&mut self) {
        if self.syncing {
            self.to_source.push_back(ToSource::Durable { lane: LANE, below: self.inbox.synced() });
        }
        self.syncing = self.inbox.begin_sync();
    }

    fn source_hears(&mut self) {
        match self.to_source.pop_front() {
            Some(ToSource::Want(want)) => self.outbox.want(want, self.now).unwrap(),
            Some(ToSource::Undecodable(frame)) => self.flights.undecodable(frame),
            Some(ToSource::Received(frame)) => self.flights.received(&mut self.outbox, frame, Duration::ZERO, self.now),
            Some(ToSource::Redo { lane, number }) => {
                let suspended = self.outbox.suspend(lane, number);
                self.suspend(suspended);
            }
            Some(ToSource::Durable { lane, below }) => {
                for done in self.outbox.durable(lane, below, self.now).unwrap() {
                    assert!(done.op.position == self.finished && self.finished < self.published);
                    self.finished += 1;
                }
            }
            Some(ToSource::Heartbeat(report)) => {
                self.flights.dark_streams(&report, self.now).into_iter().for_each(|id| self.end_stream(id))
            }
            _ => {}
        }
    }

    fn step(&mut self) {
        self.now += Duration::from_millis(5);
        match self.random.u8(..15) {
            0 => self.submit(),
            1 | 2 => {
                // Another session has begun a frame of a few pieces with some of the files.
                let shared_length = |piece: &Piece<Striped>| piece.transfer.is_multiple_of(3).then_some(4);
                self.packing.extend(self.flights.next(&mut self.outbox, LANE, 4, &shared_length, self.now));
            }
            3 | 4 => self.send_frame(),
            5 | 6 => self.receive_frame(),
            7 => self.sink_hears(),
            8 => self.prepare(),
            9 => self.publish(),
            10 => self.sync(),
            11 if self.random.u8(..10) == 0 => {
                self.to_source.push_back(ToSource::Heartbeat(
                    self.streams.iter().map(|(&id, stream)| (id, stream.delivered)).collect(),
                ));
            }
            11 => {
                if let Some((number, action)) = self.reexamining.pop() {
                    self.to_sink.extend(self.outbox.offer(LANE, number, action, None, None));
                }
            }
            _ => self.source_hears(),
        }
    }
}

#[test]
fn every_schedule_converges_once_the_faults_stop() {
    for seed in 0..600 {
        let mut world = SimulatedSession::new(seed);
        (0..6000).for_each(|_| world.step());
        world.faulty = false;
        let converged = (0..200_000).any(|_| {
            world.step();
            world.finished == OPERATIONS
        });
        assert!(converged, "seed {seed} is stuck after {} operations", world.finished);
    }
}
