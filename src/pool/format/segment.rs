//! A segment's file, as plain data: frames, one after another. A frame has no offset, so it means the same anywhere.
//!
//! ```text
//! u32 length of the sealed header, little-endian | the sealed header | the payload
//! ```

use serde::{Deserialize, Serialize};

use super::{Checksum, Stored};

/// No frame holds more data than this. A hole may be longer.
pub const MOST_FRAME_BYTES: u64 = 1 << 20;
/// The limit leaves room for later formats, so that such a header is reported as newer and not taken for damage.
pub const MOST_HEADER_BYTES: usize = 4096;
/// Format 1 has fields for a frame's number and for several extents, which a segment has no use for.
const ONE_EXTENT_FROM_ZERO: [u8; 3] = [1, 0, 0];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Compression {
    None,
    Deflate,
    Zstd,
    Lz4,
    Columnar,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StoredContent {
    /// The frame has a payload, whose decoded bytes have this checksum.
    Data(Checksum),
    /// No frame has this variant, which is here only to keep the number of the next one.
    Unused,
    Hole,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FrameHeader {
    /// The number is always 0.
    number: u8,
    pub compression: Compression,
    pub payload_bytes: u32,
    /// The extents are always [`ONE_EXTENT_FROM_ZERO`].
    extents: [u8; 3],
    pub raw_bytes: u64,
    pub content: StoredContent,
}

impl FrameHeader {
    pub fn new(content: StoredContent, raw_bytes: u64, compression: Compression, payload_bytes: u32) -> Self {
        Self { number: 0, compression, payload_bytes, extents: ONE_EXTENT_FROM_ZERO, raw_bytes, content }
    }
}

impl Stored for FrameHeader {
    const FORMAT: u8 = 1;
    type Previous = Self;

    fn is_possible(&self) -> bool {
        let payload_bytes = u64::from(self.payload_bytes);
        let sizes_fit = match (self.content, self.compression) {
            (StoredContent::Data(_), _) if self.raw_bytes > MOST_FRAME_BYTES => false,
            (StoredContent::Data(_), Compression::None) => payload_bytes == self.raw_bytes,
            (StoredContent::Data(_), _) => payload_bytes <= self.raw_bytes,
            (StoredContent::Hole, Compression::None) => payload_bytes == 0,
            (StoredContent::Hole | StoredContent::Unused, _) => false,
        };
        sizes_fit && self.raw_bytes > 0 && self.number == 0 && self.extents == ONE_EXTENT_FROM_ZERO
    }
}
