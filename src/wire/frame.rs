//! Data frames: a header that lists extents, then their bytes, compressed together.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::control::{FrameId, TransferId};
use super::{CHUNK_BYTES, Hash, MAX_FILE_BYTES, Violation, decode, delimit, encode, hash};
use crate::codec::{Codec, MOST_BYTES_IN_CONTEXT, MOST_GROWTH_IN_CONTEXT_BYTES};

pub const MAX_EXTENTS: usize = 256;
/// An extent takes at most 52 bytes.
pub const MAX_HEADER_BYTES: usize = 64 * MAX_EXTENTS;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// The bytes are in the payload, after those of earlier extents.
    Data(Hash),
    /// The bytes match the hash that the sink offered, or are the same as under the label that the offer names.
    Same,
    Hole,
    /// So many bytes of the payload are a patch. Applied to the base, it gives bytes with this hash.
    Patch {
        hash: Hash,
        bytes: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub transfer: TransferId,
    pub range: Range<u64>,
    pub content: Content,
}

impl Extent {
    /// The extent's share of the decompressed payload.
    pub fn data_bytes(&self) -> u64 {
        match self.content {
            Content::Data(_) => self.range.end - self.range.start,
            Content::Patch { bytes, .. } => bytes.into(),
            Content::Same | Content::Hole => 0,
        }
    }

    /// How many bytes the extent stands for, unless it is a hole or the sink has them.
    pub fn expanded_bytes(&self) -> u64 {
        if matches!(self.content, Content::Same | Content::Hole) { 0 } else { self.range.end - self.range.start }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// A frame that is sent again keeps its id, and the sink takes whichever copy comes first.
    pub id: FrameId,
    pub codec: Codec,
    /// The payload continues the zstd stream of this connection's earlier such frames.
    pub is_in_context: bool,
    pub payload_bytes: u32,
    /// The hash of a compressed payload that the source has decoded again, for a target that stores it as it is.
    pub proof: Option<Hash>,
    pub extents: Vec<Extent>,
}

impl Header {
    pub fn raw_bytes(&self) -> usize {
        self.extents.iter().map(Extent::data_bytes).sum::<u64>() as usize
    }

    /// Each extent with its share of the payload as it travelled.
    pub fn shares(&self) -> impl Iterator<Item = (&Extent, u64)> {
        let raw = self.raw_bytes().max(1) as u64;
        let payload = u64::from(self.payload_bytes);
        self.extents.iter().map(move |extent| (extent, (extent.data_bytes() * payload).div_ceil(raw)))
    }

    /// The header behind its length, and with a hash of its own, because a clear stream has no other protection.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut body = encode(self);
        body.extend(hash(&body));
        let mut bytes = Vec::with_capacity(body.len() + 4);
        delimit(&body, &mut bytes);
        bytes
    }

    /// Reads a header without its length prefix. All sizes in the result fit a chunk buffer.
    pub fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        let body = match bytes.split_last_chunk() {
            Some((body, stated)) if hash(body) == *stated => body,
            _ => return Err(Violation("a frame header does not match its hash")),
        };
        let header: Self = decode(body)?;
        let sound = |extent: &Extent| {
            extent.range.start < extent.range.end
                && extent.range.end <= MAX_FILE_BYTES
                && extent.expanded_bytes() <= CHUNK_BYTES
                && extent.data_bytes() <= extent.expanded_bytes()
        };
        if header.id == FrameId::MAX || header.extents.len() > MAX_EXTENTS || !header.extents.iter().all(sound) {
            return Err(Violation("a frame lists too many extents, or an impossible one"));
        }
        let raw = header.raw_bytes();
        let payload = header.payload_bytes as usize;
        let expanded_bytes: u64 = header.extents.iter().map(Extent::expanded_bytes).sum();
        if header.is_in_context
            && (header.codec != Codec::Zstd || raw > MOST_BYTES_IN_CONTEXT || header.proof.is_some())
        {
            return Err(Violation("that frame cannot be in its stream's context"));
        }
        let most_payload = if header.is_in_context { raw + MOST_GROWTH_IN_CONTEXT_BYTES } else { raw };
        if expanded_bytes > CHUNK_BYTES || payload > most_payload || (header.codec == Codec::Stored && payload != raw) {
            return Err(Violation("a frame's sizes are too large or disagree"));
        }
        Ok(header)
    }

    /// Checks a compressed payload that is not going to be decoded.
    pub fn verify_proof(&self, payload: &[u8]) -> Result<(), Violation> {
        match self.extents[..] {
            [Extent { content: Content::Data(_), .. }] if self.proof == Some(hash(payload)) => Ok(()),
            _ => Err(Violation("a frame that is to be stored does not match its proof")),
        }
    }

    /// Checks the decompressed payload against the hash of each extent of data. A patch is checked once it is applied.
    pub fn verify(&self, mut raw: &[u8]) -> Result<(), Violation> {
        const MISMATCH: Violation = Violation("a chunk does not match its hash");
        for extent in &self.extents {
            match (raw.split_at_checked(extent.data_bytes() as usize), extent.content) {
                (Some((data, _)), Content::Data(stated)) if hash(data) != stated => return Err(MISMATCH),
                (Some((_, rest)), _) => raw = rest,
                (None, _) => return Err(MISMATCH),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(range: Range<u64>, payload_bytes: u32) -> Header {
        let extent = Extent { transfer: 1, range, content: Content::Data(hash(b"abc")) };
        Header { id: 7, codec: Codec::Stored, is_in_context: false, payload_bytes, proof: None, extents: vec![extent] }
    }

    #[test]
    fn every_flipped_bit_is_caught() {
        let header = header(10..13, 3);
        let bytes = header.to_bytes().split_off(4);
        assert_eq!(Header::parse(&bytes).unwrap(), header);
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Header::parse(&damaged).is_err());
        }
        assert!(header.verify(b"abc").is_ok());
        assert!(header.verify(b"abd").is_err() && header.verify(b"ab").is_err());
    }

    #[test]
    fn a_frame_is_stored_undecoded_only_with_a_matching_proof() {
        let proven = Header { proof: Some(hash(b"zip")), ..header(0..9, 3) };
        assert!(proven.verify_proof(b"zip").is_ok());
        assert!(proven.verify_proof(b"zap").is_err());
        assert!(header(0..9, 3).verify_proof(b"zip").is_err());
    }

    #[test]
    fn impossible_sizes_are_refused() {
        let backwards = Range { start: 5, end: 2 };
        for (range, payload) in
            [(backwards, 3), (0..3, 4), (0..3, 2), (0..CHUNK_BYTES + 1, 9), (u64::MAX - 3..u64::MAX, 3)]
        {
            assert!(Header::parse(&header(range, payload).to_bytes()[4..]).is_err());
        }
    }
}
