//! One frame on its way to a stream: read, hashed and compressed, unless another session has done that.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::encode::{MethodChoice, encode_for_the_wire, encode_to_keep};
use super::events::FrameClaim;
use super::read::{RawPieces, read};
use crate::codec::Codec;
use crate::engine::origin::{FrameCell, OriginPiece, Packed, Payload, Permission, Sharing, Spoil};
use crate::io::{Buffer, Queue, blocking};
use crate::session::Treatment;
use crate::telemetry::latency::{Stage, record};
use crate::wire::frame::Content;
use crate::wire::hash;

pub(super) struct FrameJob {
    pub claim: FrameClaim,
    pub pieces: Vec<OriginPiece>,
    pub choice: MethodChoice,
    /// The sink could not decode this frame, so it goes uncompressed and unshared.
    pub is_plain: bool,
    /// Where other sessions find this frame, or have left it.
    pub shared: Option<Arc<FrameCell>>,
    /// A sender that finds this empty does the work itself.
    pub packed: Option<Arc<Packed>>,
    /// The session's ring to its senders.
    pub onward: Weak<Queue<FrameJob>>,
    pub queued_at: Instant,
}

/// Pieces that were read and hashed. The bytes to send lie together at the start of the buffer.
struct HashedPieces {
    buffer: Buffer,
    length: usize,
    contents: Vec<Result<Content, Spoil>>,
}

async fn read_and_hash(pieces: &[OriginPiece]) -> HashedPieces {
    let started = Instant::now();
    let RawPieces { mut buffer, places } = read(pieces).await;
    record(Stage::Read, started.elapsed());
    let mut length = 0;
    let mut examine = |piece: &OriginPiece, place: Range<usize>| {
        let hash = hash(&buffer[place.clone()]);
        match piece.treatment {
            Treatment::Hole => Content::Hole,
            Treatment::Compare(theirs) if theirs == hash => Content::Same,
            Treatment::Compare(_) | Treatment::Send => {
                if place.start != length {
                    buffer.copy_within(place.clone(), length);
                }
                length += place.len();
                Content::Data(hash)
            }
        }
    };
    let contents = pieces.iter().zip(places).map(|(piece, place)| Ok(examine(piece, place?))).collect();
    HashedPieces { buffer, length, contents }
}

impl HashedPieces {
    async fn for_the_wire(self, choice: &MethodChoice) -> Arc<Packed> {
        let payload = encode_for_the_wire(self.buffer, self.length, choice).await;
        Arc::new(Packed { payload, contents: self.contents })
    }

    async fn for_keeping(self, choice: &MethodChoice) -> Arc<Packed> {
        let payload = encode_to_keep(self.buffer, self.length, choice).await;
        Arc::new(Packed { payload, contents: self.contents })
    }
}

impl FrameJob {
    pub async fn pack(&self) -> Arc<Packed> {
        let mut packed = match self.kept_cell() {
            Some(cell) => self.pack_to_keep(cell).await,
            None => self.pack_or_share().await,
        };
        // The payload holds pieces that were refused after they were read. Their reads now fail at once.
        while !self.is_cleared(&packed).await {
            packed = self.pack_alone().await;
        }
        packed
    }

    async fn pack_alone(&self) -> Arc<Packed> {
        read_and_hash(&self.pieces).await.for_the_wire(&self.choice).await
    }

    async fn pack_or_share(&self) -> Arc<Packed> {
        let Some(cell) = &self.shared else { return self.pack_alone().await };
        let packed = cell.packed.get_or_init(|| self.pack_alone()).await.clone();
        // A failure is not shared, because the next attempt may succeed.
        if packed.contents.iter().all(Result::is_ok) { packed } else { self.pack_alone().await }
    }

    fn kept_cell(&self) -> Option<&FrameCell> {
        match (&self.pieces[..], self.is_plain) {
            ([piece], false) => {
                if let Sharing::Kept(cell) = piece.origin.sharing() {
                    Some(cell)
                } else {
                    None
                }
            }
            _ => None,
        }
    }

    async fn pack_to_keep(&self, cell: &FrameCell) -> Arc<Packed> {
        let Treatment::Compare(theirs) = self.pieces[0].treatment else {
            let packing = async || read_and_hash(&self.pieces).await.for_keeping(&self.choice).await;
            return cell.packed.get_or_init(packing).await.clone();
        };
        let packed = match cell.packed.get() {
            Some(packed) => packed,
            None => {
                let hashed = read_and_hash(&self.pieces).await;
                // Other sinks may still need the bytes, so the cell stays empty.
                if matches!(hashed.contents[..], [Ok(Content::Same)]) {
                    return hashed.for_keeping(&self.choice).await;
                }
                cell.packed.get_or_init(|| hashed.for_keeping(&self.choice)).await
            }
        };
        match packed.contents[..] {
            [Ok(Content::Data(ours))] if ours == theirs => {
                let payload = Payload::new(Codec::Stored, Buffer::take(), 0);
                Arc::new(Packed { payload, contents: vec![Ok(Content::Same)] })
            }
            _ => packed.clone(),
        }
    }

    /// Asks each piece's origin whether the piece may go.
    async fn is_cleared(&self, packed: &Packed) -> bool {
        let mut are_all_cleared = true;
        for (piece, content) in self.pieces.iter().zip(&packed.contents) {
            let hash = match (content, piece.treatment) {
                (Err(_), _) => continue,
                (Ok(Content::Data(hash)), _) => Some(*hash),
                (Ok(Content::Same), Treatment::Compare(hash)) => Some(hash),
                (Ok(_), _) => None,
            };
            are_all_cleared &= match piece.origin.note_packed(piece, hash) {
                Permission::Granted => true,
                Permission::Refused => false,
                Permission::NeedsConfirmation => {
                    let piece = piece.clone();
                    blocking(move || piece.origin.confirm(&piece)).await
                }
            };
        }
        are_all_cleared
    }

    async fn pack_and_pass_on(mut self) {
        if let Some(onward) = self.onward.upgrade() {
            self.packed = Some(self.pack().await);
            self.queued_at = Instant::now();
            // A job that does not fit is dropped, which has its frame planned again.
            let _ = onward.push(self);
        }
    }
}

/// One task of a compressor thread.
pub(super) async fn compress(jobs: Arc<Queue<FrameJob>>) {
    loop {
        let job = jobs.pop().await;
        record(Stage::ReadQueue, job.queued_at.elapsed());
        if job.kept_cell().or(job.shared.as_deref()).is_some_and(|cell| cell.is_claimed.swap(true, Relaxed)) {
            // Waiting here for another thread's work would leave this core idle.
            tokio::task::spawn_local(job.pack_and_pass_on());
        } else {
            job.pack_and_pass_on().await;
        }
    }
}
