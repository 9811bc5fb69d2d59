//! A segment's file, as plain data: frames, one after another. A frame has no offset, so it means the same anywhere.
//!
//! ```text
//! u32 length of the sealed header, little-endian | the sealed header | the payload
//! ```
//!
//! A put ends a segment of several frames with an *index*, which says where its frames and its rows are. A merge leaves
//! the indexes of its inputs between the frames, where they are passed over.
//!
//! ```text
//! u32 length of the sealed lead | the sealed lead | the sealed index | u32 length of the sealed index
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

/// An index has no more entries, and takes no more bytes. A segment with more frames goes without.
pub const MOST_INDEX_ENTRIES: usize = 4096;
pub const MOST_INDEX_BYTES: u32 = 1 << 20;

/// What a frame's header may give way to.
#[derive(Serialize, Deserialize)]
pub enum Lead {
    Frame(FrameHeader),
    /// So many bytes of an index follow.
    Index(u32),
}

impl From<FrameHeader> for Lead {
    fn from(header: FrameHeader) -> Self {
        Self::Frame(header)
    }
}

impl Stored for Lead {
    const FORMAT: u8 = 2;
    type Previous = FrameHeader;

    fn is_possible(&self) -> bool {
        matches!(self, Self::Index(..=MOST_INDEX_BYTES))
    }
}

/// Where a reader of delimited text is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Quoting {
    /// A quote here would open a field, or stand for itself after a closing one.
    #[default]
    MayOpen,
    InField,
    Quoted,
    /// Part of the way through a byte order mark, at the start of a field.
    InMark,
}

/// For each [`Quoting`] at the start of some bytes: how many rows end in them, and the quoting after them.
pub type RowOutcomes = [(u32, Quoting); 4];

/// The usual delimiters. Where several would do, the first is taken, because a comma is the likeliest to be in a field.
pub const DELIMITERS: [u8; 4] = *b"\t|;,";

/// What some bytes with quotes are, under one delimiter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuotedTally {
    pub outcomes: RowOutcomes,
    /// As in [`RowTally`].
    pub has_returns: Option<bool>,
}

/// What some bytes do to a count of rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowTally {
    pub newlines: u32,
    pub last_byte: u8,
    /// The last bytes may be all or part of a byte order mark, at the start of a field.
    pub may_end_in_mark: bool,
    /// `None` if there is no quote. Otherwise there is a place for each of [`DELIMITERS`], filled if that is a likely one.
    pub with_quotes: Option<[Option<QuotedTally>; 4]>,
    /// Whether the rows end in CRLF. `None` if their columns cannot be decoded alone, or there is a quote.
    pub has_returns: Option<bool>,
}

/// One frame in an index.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexEntry {
    pub raw_bytes: u64,
    /// With the header.
    pub stored_bytes: u32,
    /// The start of the payload's checksum.
    pub payload_sum: [u8; 8],
    pub tally: RowTally,
}

super::first_format!(Vec<IndexEntry>);
