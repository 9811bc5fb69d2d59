//! Turns the pieces of a frame that have a base into patches, asking the sink as often as that pays.

use std::time::Duration;

use tokio::sync::oneshot;

use super::encode::with_encoder;
use super::events::{EventSender, SourceEvent};
use super::hashed::HashedPieces;
use super::wishes::FrameWishes;
use crate::delta::{Narrowed, Narrowing};
use crate::engine::origin::{OriginPiece, Spoil};
use crate::io::Buffer;
use crate::wire::frame::Content;

/// Fewer bytes are sent sooner than a first round is answered. After one round, the next has company on its way.
const LEAST_FIRST_DOUBT_BYTES: u64 = 8 << 10;
const LEAST_LATER_DOUBT_BYTES: u64 = 1 << 10;
/// For how long after a survey began the link may idle, because bytes may have moved from further on in the base.
const SURVEY_PATIENCE: Duration = Duration::from_millis(250);
const SURVEY_LOOK_EVERY: Duration = Duration::from_millis(5);

enum Part {
    /// What the piece puts into the payload, which may be nothing.
    Settled(Vec<u8>),
    Open(Box<Narrowing>),
}

/// A frame that has given up its buffer, and keeps only the bytes that may have to travel.
pub(super) struct NarrowingFrame {
    parts: Vec<Part>,
    contents: Vec<Result<Content, Spoil>>,
}

impl NarrowingFrame {
    /// Gives the pieces back if none of them can become a patch.
    pub fn begin(hashed: HashedPieces, pieces: &[OriginPiece], is_link_fast: bool) -> Result<Self, HashedPieces> {
        let begin = |(piece, bytes): (&OriginPiece, &[u8])| {
            let base = piece.base.as_ref().filter(|_| !bytes.is_empty())?;
            Narrowing::begin(base, piece.range.start, bytes, is_link_fast)
        };
        let narrowings: Vec<_> = hashed.bytes_of(pieces).map(begin).collect();
        if narrowings.iter().all(Option::is_none) {
            return Err(hashed);
        }
        let part = |(narrowing, (_, bytes)): (Option<_>, (_, &[u8]))| {
            narrowing.map_or_else(|| Part::Settled(bytes.into()), |narrowing| Part::Open(Box::new(narrowing)))
        };
        let parts = narrowings.into_iter().zip(hashed.bytes_of(pieces)).map(part).collect();
        Ok(Self { parts, contents: hashed.contents })
    }

    pub fn kept_bytes(&self) -> u64 {
        let kept_bytes = |part: &Part| match part {
            Part::Settled(bytes) => bytes.len() as u64,
            Part::Open(narrowing) => narrowing.kept_bytes(),
        };
        self.parts.iter().map(kept_bytes).sum()
    }

    fn open_parts(&mut self) -> impl Iterator<Item = &mut Narrowing> {
        self.parts
            .iter_mut()
            .filter_map(|part| if let Part::Open(narrowing) = part { Some(&mut **narrowing) } else { None })
    }

    async fn await_surveys(&mut self) {
        for narrowing in self.open_parts() {
            let may_wait = |narrowing: &Narrowing| {
                narrowing.awaits_survey() && narrowing.base().heard_at.elapsed() < SURVEY_PATIENCE
            };
            if may_wait(narrowing) {
                while may_wait(narrowing) {
                    tokio::time::sleep(SURVEY_LOOK_EVERY).await;
                }
                narrowing.search_again();
            }
        }
    }

    async fn ask_in_rounds(&mut self, events: &EventSender) {
        let mut least_bytes = LEAST_FIRST_DOUBT_BYTES;
        while self.open_parts().map(|narrowing| narrowing.doubted_bytes()).sum::<u64>() >= least_bytes {
            let wishes = self.open_parts().flat_map(|narrowing| narrowing.wishes().cloned()).collect();
            let (outlines, answered) = oneshot::channel();
            events.send(SourceEvent::Wish(FrameWishes { wishes, outlines }));
            let Ok(outlines) = answered.await else { return };
            let mut outlines = outlines.into_iter();
            self.open_parts().for_each(|narrowing| narrowing.hear(&mut outlines));
            least_bytes = LEAST_LATER_DOUBT_BYTES;
        }
    }

    pub async fn finish(mut self, events: &EventSender, may_compress: bool) -> HashedPieces {
        self.await_surveys().await;
        self.ask_in_rounds(events).await;
        let mut hashed = HashedPieces { buffer: Buffer::take(), length: 0, contents: self.contents };
        for (part, content) in self.parts.into_iter().zip(&mut hashed.contents) {
            let narrowed = match part {
                Part::Settled(bytes) => Narrowed::Whole(bytes),
                Part::Open(narrowing) => with_encoder(|encoder| narrowing.finish(may_compress.then_some(encoder))),
            };
            if let (Narrowed::Patch(patch), &mut Ok(Content::Data(hash))) = (&narrowed, &mut *content) {
                *content = Ok(Content::Patch { hash, bytes: patch.len() as u32 });
            }
            let (Narrowed::Patch(bytes) | Narrowed::Whole(bytes)) = narrowed;
            hashed.buffer[hashed.length..][..bytes.len()].copy_from_slice(&bytes);
            hashed.length += bytes.len();
        }
        hashed
    }
}
