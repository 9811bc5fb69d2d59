//! One frame on its way to a stream: read, hashed and compressed, unless another session has done that.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::encode::MethodChoice;
use super::events::FrameClaim;
use super::hashed::read_and_hash;
use super::narrow::NarrowingFrame;
use crate::codec::{Codec, Method};
use crate::engine::origin::{FrameCell, OriginPiece, Packed, Payload, Permission, Sharing};
use crate::io::{Buffer, Queue, blocking};
use crate::session::Treatment;
use crate::telemetry::latency::{Stage, record};
use crate::wire::frame::Content;

pub(super) struct FrameJob {
    pub claim: FrameClaim,
    pub pieces: Vec<OriginPiece>,
    pub choice: MethodChoice,
    /// The sink could not decode this frame, so it goes uncompressed and unshared.
    pub is_plain: bool,
    /// Sending is about as quick as searching for changes.
    pub is_link_fast: bool,
    /// Where other sessions find this frame, or have left it.
    pub shared: Option<Arc<FrameCell>>,
    /// A sender that finds this empty does the work itself.
    pub packed: Option<Arc<Packed>>,
    /// The session's ring to its senders.
    pub onward: Weak<Queue<FrameJob>>,
    pub queued_at: Instant,
}

impl FrameJob {
    /// `None` if the frame has to wait for the sink. It then joins the senders' ring when it is ready.
    pub async fn pack(self) -> Option<(Self, Arc<Packed>)> {
        let packed = if let Some(cell) = self.kept_cell() {
            self.pack_to_keep(cell).await
        } else if self.pieces.iter().any(|piece| piece.base.is_some()) {
            match NarrowingFrame::begin(read_and_hash(&self.pieces).await, &self.pieces, self.is_link_fast) {
                Ok(frame) => {
                    tokio::task::spawn_local(self.narrow(frame));
                    return None;
                }
                Err(hashed) => hashed.for_the_wire(&self.choice).await,
            }
        } else {
            self.pack_or_share().await
        };
        let packed = self.cleared(packed).await;
        Some((self, packed))
    }

    async fn narrow(self, frame: NarrowingFrame) {
        self.claim.note_narrowing(frame.kept_bytes());
        let may_compress = !matches!(self.choice, MethodChoice::Fixed(Method::STORED));
        let hashed = frame.finish(self.claim.events(), may_compress).await;
        let packed = self.cleared(hashed.for_the_wire(&self.choice).await).await;
        self.pass_on(packed);
    }

    async fn cleared(&self, mut packed: Arc<Packed>) -> Arc<Packed> {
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
                (Ok(Content::Data(hash) | Content::Patch { hash, .. }), _) => Some(*hash),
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

    fn pass_on(mut self, packed: Arc<Packed>) {
        if let Some(onward) = self.onward.upgrade() {
            self.packed = Some(packed);
            self.queued_at = Instant::now();
            // A job that does not fit is dropped, which has its frame planned again.
            let _ = onward.push(self);
        }
    }

    async fn pack_and_pass_on(self) {
        if self.onward.strong_count() > 0
            && let Some((job, packed)) = self.pack().await
        {
            job.pass_on(packed);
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
