//! The compressor stage: read a frame's pieces, hash them and compress them together.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{FileOrigin, Ticket};
use crate::codec::{Codec, Encoder, Method, looks_like_noise};
use crate::io::file::{FileSlice, read_at, read_direct};
use crate::io::{Buffer, PAGE_BYTES, PATHS, Queue, blocking, submit_queued};
use crate::session::{Auto, Piece, Treatment};
use crate::store::{Error, cache};
use crate::telemetry::latency::{Stage, record};
use crate::wire::frame::Content;
use crate::wire::{RelPath, hash};

/// How far apart, in frames, two subordinates may be and still share the work.
const SHARED_FRAMES: usize = 32;
/// A smaller read is not worth opening the file a second time.
const SMALLEST_DIRECT_BYTES: u64 = 256 << 10;

thread_local! {
    static ENCODER: RefCell<Encoder> = RefCell::default();
}

/// How many threads are in a codec at this moment.
pub(super) static COMPRESSING: AtomicUsize = AtomicUsize::new(0);

/// Why a piece could not be sent.
#[derive(Clone, Debug)]
pub enum Spoil {
    Changed,
    /// It has more bytes, and may or may not have changed otherwise.
    Grew,
    Unreadable {
        cause: String,
        may_pass: bool,
    },
}

impl From<std::io::Error> for Spoil {
    fn from(error: std::io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof {
            return Self::Changed;
        }
        Self::Unreadable { cause: error.to_string(), may_pass: Error::new("read", &RelPath::ROOT, error).may_pass() }
    }
}

/// A frame's payload, and what became of each of its pieces.
pub struct Packed {
    pub codec: Codec,
    pub payload: Arc<Buffer>,
    pub payload_bytes: usize,
    pub contents: Vec<Result<Content, Spoil>>,
}

/// How a frame is compressed. `AUTO` decides at the last moment, when it knows most.
#[derive(Clone)]
pub enum Choice {
    Fixed(Method),
    Auto(Arc<Mutex<Auto>>),
}

/// A frame on its way through the rings.
pub struct Job {
    pub ticket: Ticket,
    pub pieces: Vec<Piece<Arc<FileOrigin>>>,
    pub choice: Choice,
    pub shared: Option<Arc<SharedFrames>>,
    /// A sender that finds this empty does the work itself.
    pub packed: Option<Arc<Packed>>,
    /// Its session's ring to the senders.
    pub onward: Weak<Queue<Job>>,
    pub queued_at: Instant,
}

type FrameKey = (Option<Method>, Vec<(u64, Range<u64>, Treatment)>);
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
        let mut packed = self.pack_or_share().await;
        // The payload holds the pieces that failed too late. Their files now fail at once.
        while !self.confirm(&packed).await {
            packed = Arc::new(pack(&self.pieces, &self.choice).await);
        }
        packed
    }

    /// Holds a file's last piece back until all of them are known to be of one version.
    async fn confirm(&self, packed: &Packed) -> bool {
        let mut are_all_sound = true;
        for (piece, content) in self.pieces.iter().zip(&packed.contents) {
            let hash = match (content, piece.treatment) {
                (Err(_), _) => continue,
                (Ok(Content::Data(hash)), _) => Some(*hash),
                (Ok(Content::Same), Treatment::Compare(hash)) => Some(hash),
                (Ok(_), _) => None,
            };
            if piece.file.note_read(piece, hash) {
                let file = piece.file.clone();
                let wanted = piece.wanted.clone();
                blocking(move || file.confirm_reads(&wanted)).await;
            }
            are_all_sound &= !piece.file.is_spoiled();
        }
        are_all_sound
    }

    async fn pack_or_share(&self) -> Arc<Packed> {
        let work = async || Arc::new(pack(&self.pieces, &self.choice).await);
        match &self.shared {
            Some(shared) if self.pieces.iter().all(|piece| piece.file.sharing != 0) => {
                let pieces = self.pieces.iter().map(|piece| (piece.file.sharing, piece.range.clone(), piece.treatment));
                let method = if let Choice::Fixed(method) = self.choice { Some(method) } else { None };
                let packed = shared.cell((method, pieces.collect())).get_or_init(work).await.clone();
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

/// Reads the pieces one after another into a buffer, and leaves the page cache as it was.
async fn read(pieces: &[Piece<Arc<FileOrigin>>], ranges: &[Range<usize>]) -> (Buffer, Vec<std::io::Result<()>>) {
    let segment = |file, piece: &Piece<_>, range: &Range<usize>| FileSlice {
        file,
        offset: piece.range.start,
        range: range.clone(),
    };
    let is_cold =
        |piece: &&Piece<Arc<FileOrigin>>| piece.read_bytes() > 0 && cache::is_cold(&piece.file.file, &piece.range);
    let (cold, mut buffer): (Vec<_>, _) = (pieces.iter().filter(is_cold).collect(), Buffer::take());
    let bytes = ranges.last().map_or(0, |last| last.end as u64);
    if let ([piece], [range]) = (&cold[..], ranges)
        && bytes >= SMALLEST_DIRECT_BYTES
        && (piece.range.start | bytes).is_multiple_of(PAGE_BYTES as u64)
        && let Some(direct) = piece.file.direct()
    {
        let outcome;
        (buffer, outcome) = read_direct(buffer, segment(direct, piece, range)).await;
        if outcome.is_ok() {
            PATHS.direct_read_bytes.fetch_add(bytes, Relaxed);
            return (buffer, vec![outcome]);
        }
    }
    let segments = pieces.iter().zip(ranges).map(|(piece, range)| segment(piece.file.file.clone(), piece, range));
    let (buffer, mut outcomes) = read_at(buffer, segments.collect()).await;
    check_lone_pieces(pieces, ranges, &buffer, &mut outcomes);
    cold.iter().for_each(|piece| cache::evict(&piece.file.file, &piece.range));
    PATHS.cached_read_bytes.fetch_add(bytes, Relaxed);
    (buffer, outcomes)
}

/// Reads each file that is a single piece a second time, while it is still cached. A write through a
/// mapping can tear one read and leave no other trace.
fn check_lone_pieces(
    pieces: &[Piece<Arc<FileOrigin>>],
    ranges: &[Range<usize>],
    first: &[u8],
    outcomes: &mut [std::io::Result<()>],
) {
    let mut second = None;
    for ((piece, range), outcome) in pieces.iter().zip(ranges).zip(outcomes) {
        if outcome.is_ok() && piece.file.needs_second_read(piece) {
            let second = &mut second.get_or_insert_with(Buffer::take)[..range.len()];
            *outcome = piece.file.file.read_exact_at(second, piece.range.start);
            if outcome.is_ok() && *second != first[range.clone()] {
                piece.file.spoil(Spoil::Changed);
            }
        }
    }
}

async fn pack(pieces: &[Piece<Arc<FileOrigin>>], choice: &Choice) -> Packed {
    let started = Instant::now();
    let mut filled = 0;
    let place = |piece: &Piece<_>| {
        let start = filled;
        filled += piece.read_bytes() as usize;
        start..filled
    };
    let ranges: Vec<_> = pieces.iter().map(place).collect();
    let (mut raw, reads) = read(pieces, &ranges).await;
    record(Stage::Read, started.elapsed());

    let mut raw_bytes = 0;
    let mut examine = |piece: &Piece<Arc<FileOrigin>>, range: Range<usize>| {
        piece.file.check_after_read(piece)?;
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

    match compress_chunk(&raw[..raw_bytes], choice).await {
        Some((codec, payload, payload_bytes)) => Packed { codec, payload: Arc::new(payload), payload_bytes, contents },
        None => Packed { codec: Codec::Stored, payload: Arc::new(raw), payload_bytes: raw_bytes, contents },
    }
}

/// `None` if the bytes should go as they are.
async fn compress_chunk(raw: &[u8], choice: &Choice) -> Option<(Codec, Buffer, usize)> {
    let method = match choice {
        Choice::Fixed(method) => *method,
        Choice::Auto(auto) => {
            let is_noise = looks_like_noise(raw);
            auto.lock().choose(raw.len(), is_noise)
        }
    };
    if method.codec == Codec::Stored || raw.is_empty() {
        return None;
    }
    submit_queued().await;
    let (started, mut compressed) = (Instant::now(), Buffer::take());
    COMPRESSING.fetch_add(1, Relaxed);
    let encoded = ENCODER.with_borrow_mut(|encoder| encoder.encode(method, raw, &mut compressed));
    COMPRESSING.fetch_sub(1, Relaxed);
    record(Stage::Compress, started.elapsed());
    if let Choice::Auto(auto) = choice {
        auto.lock().learn(encoded.is_some());
    }
    encoded.map(|length| (method.codec, compressed, length))
}
