//! A shelf's copies as origins: cuts one copy into blocks, as its file's bytes or as its segment's data.

use std::fs::File;
use std::sync::Arc;

use super::extract::{Extracted, extract};
use super::spool::CopyReader;
use crate::codec::Codec;
use crate::engine::blocks::Hole;
use crate::engine::origin::{FrameCell, Origin, Payload, ReadableFile, Sharing, Spoil};
use crate::io::{BUFFER_BYTES, Buffer};
use crate::pool::format::checksum;
use crate::pool::format::segment::{FrameHeader, StoredContent};
use crate::pool::frames::{CopyFault, SegmentReader, codec_of, decode_frame};
use crate::pool::records::Contents;
use crate::pool::transfer::messages::{CopyForm, Extract};
use crate::wire::CHUNK_BYTES;

/// Small appends leave frames up to this size. They are decoded and joined, or the window would hold little data.
const MOST_SMALL_FRAME_BYTES: u64 = 128 << 10;

/// A chunk of a copy's file.
struct CopyChunk {
    file: Arc<ReadableFile>,
    start: u64,
}

impl Origin for CopyChunk {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        self.file.read(self.start + offset, bytes)
    }

    fn file(&self) -> Option<(&ReadableFile, u64)> {
        Some((&self.file, self.start))
    }
}

/// A frame that goes on the wire as it is stored.
struct StoredFrame {
    header: FrameHeader,
    payload: Payload,
    cell: FrameCell,
}

impl Origin for StoredFrame {
    /// Only for a frame that the sink could not decode. This end may still salvage it.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        let mut raw = Buffer::take();
        if !decode_frame(&self.header, self.payload.bytes(), &mut raw) {
            return Err(Spoil::lasting("a frame does not decode"));
        }
        bytes.copy_from_slice(&raw[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn sharing(&self) -> Sharing<'_> {
        Sharing::Kept(&self.cell)
    }
}

pub(super) struct SuppliedBlock {
    pub bytes: u64,
    pub origin: Arc<dyn Origin>,
}

pub(super) enum Supply {
    Verbatim {
        file: Arc<ReadableFile>,
        rest: std::ops::Range<u64>,
    },
    Data(Box<SegmentReader<CopyReader>>),
    /// `None` once it was made.
    Extract(Option<(File, Contents, Extract)>),
}

impl Supply {
    pub fn new(file: File, contents: Contents, form: CopyForm, extract: Option<Extract>) -> Self {
        if let Some(extract) = extract {
            return Self::Extract(Some((file, contents, extract)));
        }
        match form {
            CopyForm::Verbatim => {
                Self::Verbatim { file: ReadableFile::new(file.into()).into(), rest: 0..contents.stored_bytes }
            }
            CopyForm::Data => Self::Data(SegmentReader::new(CopyReader::new(file.into()), contents).into()),
        }
    }

    /// The next few blocks, and none at the end. It may block.
    pub fn next_blocks(&mut self) -> anyhow::Result<Vec<SuppliedBlock>> {
        match self {
            Self::Verbatim { file, rest } => {
                let end = rest.end;
                let chunk = |start| SuppliedBlock {
                    bytes: CHUNK_BYTES.min(end - start),
                    origin: Arc::new(CopyChunk { file: file.clone(), start }),
                };
                Ok(std::mem::take(rest).step_by(CHUNK_BYTES as usize).map(chunk).collect())
            }
            Self::Data(reader) => Ok(next_frames(reader)?),
            Self::Extract(wanted) => {
                let Some((file, contents, wanted)) = wanted.take() else { return Ok(Vec::new()) };
                let supply = |extracted| match extracted {
                    Extracted::Bytes(bytes) => Ok(SuppliedBlock { bytes: bytes.len() as u64, origin: Arc::new(bytes) }),
                    Extracted::Hole(bytes) => Ok(SuppliedBlock { bytes, origin: Arc::new(Hole) }),
                    Extracted::Frame(header, payload) => {
                        Ok(SuppliedBlock { bytes: header.raw_bytes, origin: as_stored(header, payload)? })
                    }
                };
                extract(&file, contents, wanted)?.into_iter().map(supply).collect()
            }
        }
    }
}

/// A block of small frames, a block of one other frame, or both.
fn next_frames(reader: &mut SegmentReader<CopyReader>) -> Result<Vec<SuppliedBlock>, CopyFault> {
    let mut joined = Vec::new();
    let mut payload = Buffer::take();
    let mut other = None;
    while joined.len() + MOST_SMALL_FRAME_BYTES as usize <= BUFFER_BYTES
        && let Some(header) = reader.next_frame(&mut payload)?
    {
        if header.content == StoredContent::Hole || header.raw_bytes > MOST_SMALL_FRAME_BYTES {
            other = Some(SuppliedBlock { bytes: header.raw_bytes, origin: as_stored(header, payload)? });
            break;
        }
        let start = joined.len();
        joined.resize(start + header.raw_bytes as usize, 0);
        if !decode_frame(&header, &payload, &mut joined[start..]) {
            return Err(CopyFault::Damaged);
        }
    }
    let small = (!joined.is_empty()).then(|| SuppliedBlock { bytes: joined.len() as u64, origin: Arc::new(joined) });
    Ok(small.into_iter().chain(other).collect())
}

fn as_stored(header: FrameHeader, buffer: Buffer) -> Result<Arc<dyn Origin>, CopyFault> {
    let StoredContent::Data(hash) = header.content else { return Ok(Arc::new(Hole)) };
    let payload = Payload::new(codec_of(header.compression), buffer, header.payload_bytes as usize);
    // A sink blames the link for an uncompressed frame that is wrong, and would ask for it for ever.
    if payload.codec == Codec::Stored && checksum(payload.bytes()) != hash {
        return Err(CopyFault::Damaged);
    }
    Ok(Arc::new(StoredFrame { header, cell: FrameCell::holding(payload.clone(), hash), payload }))
}
