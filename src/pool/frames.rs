//! Reads and writes the frames of a stored segment. This module touches only the reader that it is given.

use std::cell::RefCell;
use std::io::Read;

use twox_hash::XxHash3_128;

use super::format::segment::{
    Compression, FrameHeader, IndexEntry, Lead, MOST_FRAME_BYTES, MOST_HEADER_BYTES, StoredContent,
};
use super::format::{Checksum, Stored, Unreadable, checksum, seal, unseal};
use super::records::Contents;
use crate::codec::{ChosenColumns, ChosenPiece, Codec, Decoder};
use crate::io::{BUFFER_BYTES, Buffer};

const _: () = assert!(MOST_FRAME_BYTES == BUFFER_BYTES as u64, "a buffer and a frame hold the same");

thread_local! {
    static DECODER: RefCell<Decoder> = RefCell::default();
}

pub fn compression_of(codec: Codec) -> Compression {
    match codec {
        Codec::Stored => Compression::None,
        Codec::Deflate => Compression::Deflate,
        Codec::Zstd => Compression::Zstd,
        Codec::Lz4 => Compression::Lz4,
        Codec::Columnar => Compression::Columnar,
    }
}

pub fn codec_of(compression: Compression) -> Codec {
    match compression {
        Compression::None => Codec::Stored,
        Compression::Deflate => Codec::Deflate,
        Compression::Zstd => Codec::Zstd,
        Compression::Lz4 => Codec::Lz4,
        Compression::Columnar => Codec::Columnar,
    }
}

/// Why a copy of a segment does not give its data.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CopyFault {
    #[error("its copy is damaged")]
    Damaged,
    /// The copy is as it was written, so every other has the same fault.
    #[error(
        "pts 0.1.0's columnar codec stored some of it wrongly, and the checksum cannot tell what was meant; \
         put it again from its source, with --replace"
    )]
    Miscoded,
    #[error("its copy cannot be read: {0}")]
    Newer(Unreadable),
}

/// The bytes that go before a frame's payload. `None` for a header that no reader would take.
pub fn header_bytes(header: &FrameHeader) -> Option<Vec<u8>> {
    let sealed = seal(header);
    header.is_possible().then(|| [&(sealed.len() as u32).to_le_bytes(), &sealed[..]].concat())
}

/// The bytes that end a segment with these frames.
pub fn index_bytes(entries: &Vec<IndexEntry>) -> Vec<u8> {
    let index = seal(entries);
    let lead = seal(&Lead::Index(index.len() as u32 + 4));
    [&(lead.len() as u32).to_le_bytes(), &lead[..], &index, &(index.len() as u32).to_le_bytes()].concat()
}

pub fn payload_sum(payload: &[u8]) -> [u8; 8] {
    twox_hash::XxHash3_64::oneshot(payload).to_le_bytes()
}

/// Reads what comes before a payload or an index.
pub fn read_lead(input: &mut impl Read) -> Result<Lead, CopyFault> {
    let mut length = [0; 4];
    input.read_exact(&mut length).map_err(|_| CopyFault::Damaged)?;
    let mut room = [0; MOST_HEADER_BYTES];
    let sealed = room.get_mut(..u32::from_le_bytes(length) as usize).ok_or(CopyFault::Damaged)?;
    input.read_exact(sealed).map_err(|_| CopyFault::Damaged)?;
    unseal(sealed).map_err(|fault| match fault {
        Unreadable::Damaged => CopyFault::Damaged,
        Unreadable::Newer { .. } => CopyFault::Newer(fault),
    })
}

/// Reads one frame, with its payload into the start of `payload`. `None` if an index came instead.
pub fn read_frame(input: &mut impl Read, payload: &mut Buffer) -> Result<Option<FrameHeader>, CopyFault> {
    let (header, length) = match read_lead(input)? {
        Lead::Frame(header) => (Some(header), header.payload_bytes),
        Lead::Index(length) => (None, length),
    };
    input.read_exact(&mut payload[..length as usize]).map_err(|_| CopyFault::Damaged)?;
    Ok(header)
}

/// Decodes only some columns of a frame, which no checksum can confirm. `None` unless it is a table that has them.
pub fn decode_chosen(
    header: &FrameHeader,
    payload: &[u8],
    chosen: &ChosenColumns,
    has_returns: bool,
) -> Option<Vec<ChosenPiece>> {
    let decode = |decoder: &mut Decoder| decoder.decode_chosen(payload, header.raw_bytes as usize, chosen, has_returns);
    (header.compression == Compression::Columnar).then(|| DECODER.with_borrow_mut(decode))?
}

/// Decodes a frame that is no hole into `raw`, and returns whether that gave what its header promises.
pub fn decode_frame(header: &FrameHeader, payload: &[u8], raw: &mut [u8]) -> bool {
    let payload = &payload[..header.payload_bytes as usize];
    let Some(raw) = raw.get_mut(..header.raw_bytes as usize) else { return false };
    let is_right = |raw: &[u8]| header.content == StoredContent::Data(checksum(raw));
    let codec = codec_of(header.compression);
    if codec == Codec::Stored {
        raw.copy_from_slice(payload);
        return is_right(raw);
    }
    DECODER.with_borrow_mut(|decoder| {
        (decoder.decode(codec, payload, raw).is_ok() && is_right(raw))
            || decoder.salvage(codec, payload, raw, &is_right)
    })
}

/// Hashes all that is read through it.
struct HashingReader<R> {
    input: R,
    sum: XxHash3_128,
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        let length = self.input.read(bytes)?;
        self.sum.write(&bytes[..length]);
        Ok(length)
    }
}

/// Reads the frames of one copy. It never gives more than the segment should hold.
pub struct SegmentReader<R> {
    input: std::io::Take<HashingReader<R>>,
    raw_bytes_left: u64,
    hash: Checksum,
}

impl<R: Read> SegmentReader<R> {
    pub fn new(input: R, contents: Contents) -> Self {
        let input = HashingReader { input, sum: XxHash3_128::new() }.take(contents.stored_bytes);
        Self { input, raw_bytes_left: contents.raw_bytes, hash: contents.hash }
    }

    /// Reads the next frame's payload into `payload`. `None` at the end, once the whole copy has matched its hash.
    pub fn next_frame(&mut self, payload: &mut Buffer) -> Result<Option<FrameHeader>, CopyFault> {
        while self.input.limit() > 0 {
            if let Some(header) = read_frame(&mut self.input, payload)? {
                self.raw_bytes_left = self.raw_bytes_left.checked_sub(header.raw_bytes).ok_or(CopyFault::Damaged)?;
                return Ok(Some(header));
            }
        }
        let is_whole = self.raw_bytes_left == 0 && self.input.get_ref().sum.finish_128().to_le_bytes() == self.hash;
        if is_whole { Ok(None) } else { Err(CopyFault::Damaged) }
    }

    /// Decodes every frame, as a `get` would. `on_progress` hears of each payload's size.
    pub fn examine(mut self, on_progress: impl Fn(u64)) -> Result<(), CopyFault> {
        let mut payload = Buffer::take();
        let mut raw = Buffer::take();
        let mut all_decode = true;
        // The rest is read even after a frame fails, because only the whole hash tells whether the copy is to blame.
        while let Some(header) = self.next_frame(&mut payload)? {
            all_decode =
                all_decode && (header.content == StoredContent::Hole || decode_frame(&header, &payload, &mut raw));
            on_progress(header.payload_bytes.into());
        }
        if all_decode { Ok(()) } else { Err(CopyFault::Miscoded) }
    }
}

/// A hash of a segment's data that does not depend on how its frames are compressed.
#[derive(Default)]
pub struct DataHash(XxHash3_128);

impl DataHash {
    /// `checksum` is `None` for a hole.
    pub fn add_frame(&mut self, raw_bytes: u64, checksum: Option<Checksum>) {
        self.0.write(&raw_bytes.to_le_bytes());
        self.0.write(&checksum.unwrap_or_default());
    }

    pub fn finish(&self) -> Checksum {
        self.0.finish_128().to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &[u8] = include_bytes!("../../tests/formats/columnar/miscoded-beyond-repair.txt");
    const MISCODED: &[u8] = include_bytes!("../../tests/formats/columnar/miscoded-beyond-repair.payload");

    fn frame(compression: Compression, data: &[u8], payload: &[u8]) -> Vec<u8> {
        let header =
            FrameHeader::new(StoredContent::Data(checksum(data)), data.len() as u64, compression, payload.len() as u32);
        [&header_bytes(&header).unwrap(), payload].concat()
    }

    /// Examines `copy` as a copy of the segment `written`, which holds as many bytes as [`TEXT`].
    fn examine(written: &[u8], copy: &[u8]) -> Result<(), CopyFault> {
        let contents =
            Contents { raw_bytes: TEXT.len() as u64, stored_bytes: copy.len() as u64, hash: checksum(written) };
        SegmentReader::new(copy, contents).examine(drop)
    }

    #[test]
    fn rot_anywhere_is_damage_and_only_an_intact_copy_is_called_miscoded() {
        let segment = frame(Compression::Lz4, TEXT, MISCODED);
        assert_eq!(examine(&segment, &segment), Err(CopyFault::Miscoded));
        for offset in 0..segment.len() {
            let mut rotten = segment.clone();
            rotten[offset] ^= 0x10;
            assert_eq!(examine(&segment, &rotten), Err(CopyFault::Damaged));
            assert_eq!(examine(&segment, &segment[..offset]), Err(CopyFault::Damaged));
        }
    }

    #[test]
    fn sound_frames_in_the_wrong_order_are_damage() {
        let [first, second] = [&TEXT[..100], &TEXT[100..]].map(|data| frame(Compression::None, data, data));
        let written = [&first[..], &second].concat();
        assert_eq!(examine(&written, &written), Ok(()));
        assert_eq!(examine(&written, &[second, first].concat()), Err(CopyFault::Damaged));
    }
}
