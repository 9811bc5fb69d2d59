//! The compressor stage: read a frame's pieces, hash them and compress them together.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{SourceFile, Ticket};
use crate::codec::{Codec, Encoder, Method};
use crate::io::file::{Segment, read_at};
use crate::io::{Buffer, Queue, submit_queued};
use crate::session::{Piece, Treatment};
use crate::telemetry::latency::{Stage, record};
use crate::wire::frame::Content;
use crate::wire::hash;

/// How far apart, in frames, two subordinates may be and still share the work.
const SHARED_FRAMES: usize = 32;

thread_local! {
    static ENCODER: RefCell<Encoder> = RefCell::default();
}

/// Why a piece could not be sent.
#[derive(Clone, Debug)]
pub enum Spoil {
    Changed,
    Unreadable(String),
}

impl From<std::io::Error> for Spoil {
    fn from(error: std::io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Changed } else { Self::Unreadable(error.to_string()) }
    }
}

/// A frame's payload, and what became of each of its pieces.
pub struct Packed {
    pub codec: Codec,
    pub payload: Arc<Buffer>,
    pub payload_bytes: usize,
    pub contents: Vec<Result<Content, Spoil>>,
}

/// A frame on its way through the rings.
pub struct Job {
    pub ticket: Ticket,
    pub pieces: Vec<Piece<Arc<SourceFile>>>,
    pub method: Method,
    pub shared: Option<Arc<SharedFrames>>,
    /// A sender that finds this empty does the work itself.
    pub packed: Option<Arc<Packed>>,
    /// Its session's ring to the senders.
    pub onward: Weak<Queue<Job>>,
    pub queued_at: Instant,
}

type FrameKey = (Method, Vec<(u64, Range<u64>, Treatment)>);
type FrameCell = Arc<OnceCell<Arc<Packed>>>;

/// The latest frames, so that subordinates in step cost one read and one compression.
#[derive(Default)]
pub struct SharedFrames(Mutex<VecDeque<(FrameKey, FrameCell)>>);

impl SharedFrames {
    fn cell(&self, key: FrameKey) -> FrameCell {
        let mut recent = self.0.lock();
        if let Some((_, cell)) = recent.iter().find(|(other, _)| *other == key) {
            return cell.clone();
        }
        recent.truncate(SHARED_FRAMES - 1);
        let cell = FrameCell::default();
        recent.push_front((key, cell.clone()));
        cell
    }
}

impl Job {
    pub async fn pack(&self) -> Arc<Packed> {
        let work = async || Arc::new(pack(&self.pieces, self.method).await);
        match &self.shared {
            Some(shared) if self.pieces.iter().all(|piece| piece.file.sharing != 0) => {
                let pieces = self.pieces.iter().map(|piece| (piece.file.sharing, piece.range.clone(), piece.treatment));
                let packed = shared.cell((self.method, pieces.collect())).get_or_init(work).await.clone();
                // A failure is not shared: the next attempt may succeed.
                if packed.contents.iter().all(Result::is_ok) { packed } else { work().await }
            }
            _ => work().await,
        }
    }
}

/// One task of a compressor thread.
pub async fn compress(jobs: Arc<Queue<Job>>) {
    loop {
        let mut job = jobs.pop().await;
        record(Stage::ReadQueue, job.queued_at.elapsed());
        if let Some(onward) = job.onward.upgrade() {
            job.packed = Some(job.pack().await);
            job.queued_at = Instant::now();
            let _ = onward.push(job);
        }
    }
}

async fn pack(pieces: &[Piece<Arc<SourceFile>>], method: Method) -> Packed {
    let started = Instant::now();
    let mut filled = 0;
    let mut place = |piece: &Piece<Arc<SourceFile>>| {
        let range = filled..filled + piece.read_bytes() as usize;
        filled = range.end;
        Segment { file: piece.file.file.clone(), offset: piece.range.start, range }
    };
    let segments: Vec<_> = pieces.iter().map(&mut place).collect();
    let ranges: Vec<_> = segments.iter().map(|segment| segment.range.clone()).collect();
    let (mut raw, reads) = read_at(Buffer::take(), segments).await;
    record(Stage::Read, started.elapsed());

    let mut raw_bytes = 0;
    let mut examine = |piece: &Piece<Arc<SourceFile>>, range: Range<usize>| {
        if !piece.file.is_unspoiled()? {
            return Err(Spoil::Changed);
        }
        let hash = hash(&raw[range.clone()]);
        match piece.treatment {
            Treatment::Hole => Ok(Content::Hole),
            Treatment::Compare(theirs) if theirs == hash => Ok(Content::Same),
            Treatment::Compare(_) | Treatment::Send => {
                if range.start != raw_bytes {
                    raw.copy_within(range.clone(), raw_bytes);
                }
                raw_bytes += range.len();
                Ok(Content::Data(hash))
            }
        }
    };
    let outcomes = pieces.iter().zip(ranges).zip(reads);
    let contents =
        outcomes.map(|((piece, range), read)| read.map_err(Spoil::from).and_then(|()| examine(piece, range))).collect();

    if method.codec != Codec::Stored && raw_bytes > 0 {
        submit_queued().await;
        let (started, mut compressed) = (Instant::now(), Buffer::take());
        let length = ENCODER.with_borrow_mut(|encoder| encoder.encode(method, &raw[..raw_bytes], &mut compressed));
        record(Stage::Compress, started.elapsed());
        if let Some(payload_bytes) = length {
            return Packed { codec: method.codec, payload: Arc::new(compressed), payload_bytes, contents };
        }
    }
    Packed { codec: Codec::Stored, payload: Arc::new(raw), payload_bytes: raw_bytes, contents }
}
