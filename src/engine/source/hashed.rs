//! Reads and hashes a frame's pieces, and leaves out those that the sink has.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::encode::{MethodChoice, encode_for_the_wire, encode_to_keep};
use super::read::{RawPieces, read};
use crate::engine::origin::{OriginPiece, Packed, Spoil};
use crate::io::Buffer;
use crate::session::Treatment;
use crate::telemetry::latency::{Stage, record};
use crate::wire::frame::Content;
use crate::wire::hash;

/// Pieces that were read and hashed. The bytes to send lie together at the start of the buffer.
pub(super) struct HashedPieces {
    pub buffer: Buffer,
    pub length: usize,
    pub contents: Vec<Result<Content, Spoil>>,
}

pub(super) async fn read_and_hash(pieces: &[OriginPiece]) -> HashedPieces {
    let started = Instant::now();
    let RawPieces { mut buffer, places } = read(pieces).await;
    record(Stage::Read, started.elapsed());
    let mut length = 0;
    let mut examine = |piece: &OriginPiece, place: Range<usize>| {
        piece.origin.note_read(piece, &buffer[place.clone()]);
        let hash = hash(&buffer[place.clone()]);
        match piece.treatment {
            Treatment::Hole => Content::Hole,
            Treatment::Keep => Content::Same,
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
    /// Each piece with the bytes that it has to send, which may be none.
    pub fn bytes_of<'a>(&'a self, pieces: &'a [OriginPiece]) -> impl Iterator<Item = (&'a OriginPiece, &'a [u8])> {
        let mut rest = &self.buffer[..self.length];
        pieces.iter().zip(&self.contents).map(move |(piece, content)| {
            let bytes;
            (bytes, rest) =
                rest.split_at(if let Ok(Content::Data(_)) = content { piece.read_bytes() as usize } else { 0 });
            (piece, bytes)
        })
    }

    pub async fn for_the_wire(self, choice: &MethodChoice) -> Arc<Packed> {
        let payload = encode_for_the_wire(self.buffer, self.length, choice).await;
        Arc::new(Packed { payload, contents: self.contents })
    }

    pub async fn for_keeping(self, choice: &MethodChoice) -> Arc<Packed> {
        let payload = encode_to_keep(self.buffer, self.length, choice).await;
        Arc::new(Packed { payload, contents: self.contents })
    }
}
