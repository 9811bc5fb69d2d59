//! Sequences of bytes that are no files, such as segments and pipes, sent as blocks.
//!
//! A block is one operation of at most one frame, and the operation's path names its sequence. Frames may
//! arrive in any order, but operations are published in theirs. So [`Blocks`] only has to hold each block
//! in memory until it is published, and the window bounds that memory. [`Feed`] is the sending half.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::origin::{Origin, Spoil};
use super::source::{AskError, Source, Submission};
use super::target::{Attempt, Incoming, Published, ReceivedFrame, Stop, Target, Wants};
use crate::codec::Codec;
use crate::io::Buffer;
use crate::session::Finished;
use crate::wire::control::{Action, Block, Halt, Lane, Op, Span, Want};
use crate::wire::frame::Content;
use crate::wire::{CHUNK_BYTES, Hash, RelPath, Violation};

/// How many blocks a session may have outstanding. 1 Gbit/s over 250 ms needs about 100.
pub const MOST_OUTSTANDING_BLOCKS: usize = 256;
/// A feed uses this part of its window until the link proves to need more, because blocks hold memory.
const LEAST_PART_OF_WINDOW: usize = 4;
/// Blocks are acknowledged in order, so they wait for the slowest stream. They need this many times the frames' window.
const IN_ORDER_FACTOR: u64 = 4;
const WRITERS_AT_ONCE: usize = 4;

/// What a block turned out to hold.
pub enum BlockData<'a> {
    /// `codec` is `Stored` unless the writer keeps frames. `hash` is that of the decoded bytes.
    Bytes {
        codec: Codec,
        bytes: &'a [u8],
        hash: Hash,
    },
    /// The bytes whose hash [`BlockWriter::held_hash`] gave.
    Held,
    Hole,
}

/// A target that takes each sequence's blocks in order, one at a time. Its methods may block, and may run for
/// several sequences at once.
pub trait BlockWriter: Send + Sync + 'static {
    /// See [`Target::KEEPS_FRAMES`].
    const KEEPS_FRAMES: bool = false;

    /// The hash of what an earlier transfer left in the block's place.
    fn held_hash(&self, _sequence: &RelPath, _block: &Block) -> Option<Hash> {
        None
    }

    /// An error ends the session with a [`Halt`]. Written blocks are acknowledged as they are, so
    /// whoever needs them durable syncs them when the sequence is complete.
    fn write(&self, sequence: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()>;
}

/// A block between its arrival and its turn.
pub struct WaitingBlock {
    content: Content,
    codec: Codec,
    buffer: Arc<Buffer>,
    place: Range<usize>,
}

#[derive(Clone, Copy)]
enum NextOffset {
    At(u64),
    /// The source missed one of the sequence's blocks, so the rest are dropped.
    Spoiled,
}

/// Makes a [`Target`] of a [`BlockWriter`].
pub struct Blocks<W> {
    writer: Arc<W>,
    /// Where each sequence's next block starts. A sequence that is absent has not begun.
    next_offsets: Mutex<HashMap<RelPath, NextOffset>>,
}

impl<W: BlockWriter> Blocks<W> {
    pub fn new(writer: Arc<W>) -> Self {
        Self { writer, next_offsets: Mutex::default() }
    }

    /// How much of a sequence was written. `None` if part of it was missed.
    pub fn written_bytes(&self, sequence: &RelPath) -> Option<u64> {
        match self.next_offsets.lock().get(sequence) {
            None => Some(0),
            Some(NextOffset::At(offset)) => Some(*offset),
            Some(NextOffset::Spoiled) => None,
        }
    }

    fn publish_one(&self, incoming: &Attempt<Self>) -> Result<()> {
        let op = &incoming.offer.op;
        let sequence = &op.path;
        let Action::Block(block) = &op.action else {
            self.next_offsets.lock().insert(sequence.clone(), NextOffset::Spoiled);
            return Ok(());
        };
        let Some(offset) = self.written_bytes(sequence) else { return Ok(()) };
        ensure!(offset == block.offset, Violation("a block is out of sequence"));
        let waiting = incoming.state.get().ok_or(Violation("a block did not come in one piece"))?;
        let data = match waiting.content {
            Content::Data(hash) => {
                BlockData::Bytes { codec: waiting.codec, bytes: &waiting.buffer[waiting.place.clone()], hash }
            }
            Content::Same => BlockData::Held,
            Content::Hole => BlockData::Hole,
            Content::Patch { .. } => bail!(Violation("a block came as a patch")),
        };
        self.writer.write(sequence, block, data)?;
        self.next_offsets.lock().insert(sequence.clone(), NextOffset::At(block.range().end));
        Ok(())
    }
}

impl<W: BlockWriter> Target for Blocks<W> {
    type State = OnceLock<WaitingBlock>;
    type Unsynced = ();

    const KEEPS_FRAMES: bool = W::KEEPS_FRAMES;

    fn check(&self, op: &Op) -> Result<(), Violation> {
        match op.action {
            Action::Block(_) | Action::Missed => Ok(()),
            _ => Err(Violation("only blocks can be sent here")),
        }
    }

    fn prepare(&self, batch: &[Attempt<Self>], wants: &mut dyn Wants<Self::State>) {
        for incoming in batch {
            let op = &incoming.offer.op;
            let Action::Block(block) = &op.action else { continue };
            let hash = if block.bytes <= CHUNK_BYTES { self.writer.held_hash(&op.path, block) } else { None };
            let spans = vec![Span { length: block.bytes, hash }];
            wants.push(
                incoming,
                Want { transfer: incoming.offer.transfer, size: block.bytes, spans, last: true, ..Want::default() },
            );
            wants.flush();
        }
    }

    async fn write(self: &Arc<Self>, frame: ReceivedFrame<Self::State>) {
        let buffer = Arc::new(frame.buffer);
        for delivery in frame.deliveries {
            if delivery.incoming.bounds() == Some(delivery.extent.range) {
                let content = delivery.extent.content;
                let waiting =
                    WaitingBlock { content, codec: frame.codec, buffer: buffer.clone(), place: delivery.place };
                delivery.incoming.state.get_or_init(|| waiting);
            }
        }
    }

    fn publish(&self, lane: Lane, batch: &[Attempt<Self>]) -> Published<()> {
        let shares = share_out(batch);
        let publish_share = |share: &Vec<usize>| {
            let fault_at = |&index: &usize| Some((index, self.publish_one(&batch[index]).err()?));
            share.iter().find_map(fault_at)
        };
        let first_fault = std::thread::scope(|scope| {
            let others: Vec<_> = shares.iter().skip(1).map(|share| scope.spawn(|| publish_share(share))).collect();
            let own_fault = shares.first().and_then(publish_share);
            let faults = others.into_iter().filter_map(|other| other.join().expect("a panic aborts"));
            faults.chain(own_fault).min_by_key(|(index, _)| *index)
        });
        let Some((count, error)) = first_fault else { return Published { count: batch.len(), ..Published::default() } };
        let halt = Halt::new(lane, &batch[count].offer.op.path, format_args!("{error:#}"));
        Published { count, stop: Some(Stop::Halt { halt, lacks_space: false }), ..Published::default() }
    }
}

/// Divides a batch's indices among a few writers, so that a disk has several writes to work on.
/// Each sequence goes to one writer, in its order.
fn share_out<S>(batch: &[Arc<Incoming<S>>]) -> Vec<Vec<usize>> {
    let mut writers = HashMap::new();
    let mut shares = vec![Vec::new(); WRITERS_AT_ONCE];
    for (index, incoming) in batch.iter().enumerate() {
        let next_writer = writers.len() % WRITERS_AT_ONCE;
        shares[*writers.entry(&incoming.offer.op.path).or_insert(next_writer)].push(index);
    }
    shares.truncate(writers.len());
    shares
}

/// The origin of a block that is a hole.
pub struct Hole;

impl Origin for Hole {
    fn read(&self, _offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        bytes.fill(0);
        Ok(())
    }

    fn data_after(&self, _offset: u64) -> Option<Range<u64>> {
        None
    }
}

/// Offers blocks to a session as fast as its window allows. It lives on the session's thread.
pub struct Feed {
    pub source: Source,
    places: Semaphore,
    /// The sink's window, and how much of it is in use.
    window: usize,
    open_places: Cell<usize>,
    /// One for each outstanding block, oldest first.
    tickets: RefCell<VecDeque<oneshot::Sender<Option<String>>>>,
}

/// Word that a block was written, once it is.
pub struct BlockTicket(oneshot::Receiver<Option<String>>);

impl BlockTicket {
    /// `Failed` means that the block's origin could not be read.
    pub async fn written(self) -> Result<(), AskError> {
        match self.0.await {
            Ok(None) => Ok(()),
            Ok(Some(fault)) => Err(AskError::Failed(fault)),
            Err(_) => Err(AskError::Disconnected),
        }
    }
}

impl Feed {
    /// `window` is the sink's.
    pub fn new(source: Source, window: usize) -> Self {
        let window = window.clamp(1, MOST_OUTSTANDING_BLOCKS);
        let open_places = window.div_ceil(LEAST_PART_OF_WINDOW);
        Self {
            source,
            places: Semaphore::new(open_places),
            window,
            open_places: open_places.into(),
            tickets: RefCell::default(),
        }
    }

    /// Waits for a place in the window. The origin's offsets count from the block's first byte.
    pub async fn offer(&self, sequence: &RelPath, block: Block, origin: Arc<dyn Origin>) -> BlockTicket {
        let (written, ticket) = oneshot::channel();
        if let Ok(place) = self.places.acquire().await {
            place.forget();
            self.tickets.borrow_mut().push_back(written);
            let op = Op::new(sequence.clone(), 0, Action::Block(block));
            self.source
                .submit(Lane::Ordered, vec![Submission { op, origin: Some(origin), fault: None, holds_lane: false }]);
        }
        BlockTicket(ticket)
    }

    /// Pass on what the session's driver says has finished.
    pub fn note_finished(&self, finished: Vec<Finished>) {
        let needed_bytes = IN_ORDER_FACTOR * self.source.needed_window_bytes();
        let needed_places = ((needed_bytes / CHUNK_BYTES) as usize).min(self.window);
        let new_places = needed_places.saturating_sub(self.open_places.get());
        self.open_places.update(|places| places + new_places);
        self.places.add_permits(finished.len() + new_places);
        for operation in finished {
            if let Some(ticket) = self.tickets.borrow_mut().pop_front() {
                let _ = ticket.send(operation.fault);
            }
        }
    }

    /// Call when the session has ended. Every ticket, now and later, then says so.
    pub fn close(&self) {
        self.places.close();
        self.tickets.borrow_mut().clear();
    }
}
