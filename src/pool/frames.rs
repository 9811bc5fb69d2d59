//! Turns stretches of a stream into a segment's frames, and frames back into stretches.

use std::cell::RefCell;
use std::sync::Arc;

use twox_hash::XxHash3_128;

use super::format::segment::{Compression, FrameHeader, MOST_FRAME_BYTES, MOST_HEADER_BYTES, StoredContent};
use super::format::{Stored, Unreadable, checksum, seal, unseal};
use super::records::Contents;
use crate::codec::{Codec, Decoder, Encoder, Method, looks_like_noise};
use crate::io::{BUFFER_BYTES, Buffer, submit_queued};

const _: () = assert!(MOST_FRAME_BYTES == BUFFER_BYTES as u64, "a buffer and a frame hold the same");

/// For a chunk that its own codec got wrong.
const FALLBACK: Method = Method { codec: Codec::Zstd, level: 1 };

thread_local! {
    static ENCODER: RefCell<Encoder> = RefCell::default();
    static DECODER: RefCell<Decoder> = RefCell::default();
}

fn compression_of(codec: Codec) -> Compression {
    match codec {
        Codec::Stored => Compression::None,
        Codec::Deflate => Compression::Deflate,
        Codec::Zstd => Compression::Zstd,
        Codec::Lz4 => Compression::Lz4,
        Codec::Columnar => Compression::Columnar,
    }
}

fn codec_of(compression: Compression) -> Codec {
    match compression {
        Compression::None => Codec::Stored,
        Compression::Deflate => Codec::Deflate,
        Compression::Zstd => Codec::Zstd,
        Compression::Lz4 => Codec::Lz4,
        Compression::Columnar => Codec::Columnar,
    }
}

/// A stretch of a stream.
pub enum Stretch {
    Data(Buffer, usize),
    Hole(u64),
}

impl Stretch {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Data(_, length) => *length as u64,
            Self::Hole(length) => *length,
        }
    }
}

pub struct Frame {
    /// Sealed, and behind its length.
    pub header: Vec<u8>,
    pub payload: Arc<Buffer>,
    pub payload_bytes: usize,
}

impl Frame {
    fn new(header: FrameHeader, payload: Buffer) -> Self {
        assert!(header.is_possible(), "no reader would take a frame with {header:?}");
        let sealed = seal(&header);
        Self {
            header: [&(sealed.len() as u32).to_le_bytes(), &sealed[..]].concat(),
            payload: Arc::new(payload),
            payload_bytes: header.payload_bytes as usize,
        }
    }

    /// Nothing is stored that has not been decoded again. `encode` is [`Encoder::encode`].
    fn of_data(
        raw: Buffer,
        length: usize,
        method: Method,
        mut encode: impl FnMut(Method, &[u8], &mut [u8]) -> Option<usize>,
    ) -> Self {
        let content = StoredContent::Data(checksum(&raw[..length]));
        let header = |codec, payload_bytes| {
            FrameHeader::new(content, length as u64, compression_of(codec), payload_bytes as u32)
        };
        let mut method = if looks_like_noise(&raw[..length]) { Method::STORED } else { method };
        let mut packed = Buffer::take();
        while let Some(packed_bytes) = encode(method, &raw[..length], &mut packed) {
            let header = header(method.codec, packed_bytes);
            if decodes(&header, &packed, &mut Buffer::take()) {
                return Self::new(header, packed);
            }
            let plainer = if method.codec == Codec::Zstd { Method::STORED } else { FALLBACK };
            tracing::warn!(
                "a chunk that {method} compressed does not decode, so it gets {plainer}; please report this"
            );
            method = plainer;
        }
        Self::new(header(Codec::Stored, length), raw)
    }
}

/// Decodes a payload into `raw`, and returns whether that gave what the header promises.
fn decodes(header: &FrameHeader, payload: &Buffer, raw: &mut Buffer) -> bool {
    let payload = &payload[..header.payload_bytes as usize];
    let raw = &mut raw[..header.raw_bytes as usize];
    DECODER.with_borrow_mut(|decoder| decoder.decode(codec_of(header.compression), payload, raw)).is_ok()
        && header.content == StoredContent::Data(checksum(raw))
}

/// The data of a frame that is no hole, if it matches its checksum.
fn data_of(header: &FrameHeader, payload: Buffer) -> Option<Buffer> {
    let is_right = |raw: &[u8]| header.content == StoredContent::Data(checksum(raw));
    let raw_bytes = header.raw_bytes as usize;
    if header.compression == Compression::None {
        return is_right(&payload[..raw_bytes]).then_some(payload);
    }
    let mut raw = Buffer::take();
    let is_decoded = decodes(header, &payload, &mut raw)
        || DECODER.with_borrow_mut(|decoder| {
            let payload = &payload[..header.payload_bytes as usize];
            decoder.salvage(codec_of(header.compression), payload, &mut raw[..raw_bytes], &is_right)
        });
    is_decoded.then_some(raw)
}

/// Makes one segment's frames, and keeps its account.
#[derive(Default)]
pub struct Packer {
    sum: XxHash3_128,
    contents: Contents,
}

impl Packer {
    pub async fn pack(&mut self, stretch: Stretch, method: Method) -> Frame {
        self.contents.raw_bytes += stretch.bytes();
        let frame = match stretch {
            Stretch::Hole(length) => {
                Frame::new(FrameHeader::new(StoredContent::Hole, length, Compression::None, 0), Buffer::take())
            }
            Stretch::Data(raw, length) => {
                submit_queued().await;
                ENCODER.with_borrow_mut(|encoder| {
                    Frame::of_data(raw, length, method, |method, raw, out| encoder.encode(method, raw, out))
                })
            }
        };
        self.sum.write(&frame.header);
        self.sum.write(&frame.payload[..frame.payload_bytes]);
        self.contents.stored_bytes += (frame.header.len() + frame.payload_bytes) as u64;
        frame
    }

    pub fn finish(self) -> Contents {
        Contents { hash: self.sum.finish_128().to_le_bytes(), ..self.contents }
    }
}

/// Why a copy of a segment does not give its data.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fault {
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

/// What comes next in a segment.
#[derive(Clone, Copy)]
enum Expected {
    HeaderLength,
    Header(usize),
    Payload(FrameHeader),
    /// A frame did not decode. The rest only goes into the hash, which tells whether the copy is to blame.
    Rest,
}

/// Takes one segment's frames apart. It never gives more than the segment should hold.
pub struct Unpacker {
    sum: XxHash3_128,
    left: Contents,
    expected: Expected,
}

impl Unpacker {
    pub fn new(contents: Contents) -> Self {
        Self { sum: XxHash3_128::new(), left: contents, expected: Expected::HeaderLength }
    }

    fn expected_bytes(&self) -> usize {
        match self.expected {
            Expected::HeaderLength => size_of::<u32>(),
            Expected::Header(length) => length,
            Expected::Payload(header) => header.payload_bytes as usize,
            Expected::Rest => self.left.stored_bytes.min(BUFFER_BYTES as u64) as usize,
        }
    }

    /// How much of the copy to `feed` next. `None` at the end, once the whole has matched its hash.
    pub fn wanted_bytes(&self) -> Result<Option<usize>, Fault> {
        if self.left.stored_bytes > 0 {
            let length = self.expected_bytes();
            return if length as u64 <= self.left.stored_bytes { Ok(Some(length)) } else { Err(Fault::Damaged) };
        }
        match self.expected {
            _ if self.sum.finish_128().to_le_bytes() != self.left.hash => Err(Fault::Damaged),
            Expected::HeaderLength if self.left.raw_bytes == 0 => Ok(None),
            Expected::Rest => Err(Fault::Miscoded),
            _ => Err(Fault::Damaged),
        }
    }

    /// Takes the bytes that were wanted, and returns the stretch that they complete, if they do.
    pub fn feed(&mut self, block: Buffer) -> Result<Option<Stretch>, Fault> {
        let bytes = &block[..self.expected_bytes()];
        self.sum.write(bytes);
        self.left.stored_bytes -= bytes.len() as u64;
        match std::mem::replace(&mut self.expected, Expected::HeaderLength) {
            Expected::HeaderLength => match u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as usize {
                length @ ..=MOST_HEADER_BYTES => self.expected = Expected::Header(length),
                _ => return Err(Fault::Damaged),
            },
            Expected::Header(_) => {
                let header: FrameHeader = unseal(bytes).map_err(|fault| match fault {
                    Unreadable::Damaged => Fault::Damaged,
                    Unreadable::Newer { .. } => Fault::Newer(fault),
                })?;
                self.left.raw_bytes = self.left.raw_bytes.checked_sub(header.raw_bytes).ok_or(Fault::Damaged)?;
                if header.content == StoredContent::Hole {
                    return Ok(Some(Stretch::Hole(header.raw_bytes)));
                }
                self.expected = Expected::Payload(header);
            }
            Expected::Payload(header) => match data_of(&header, block) {
                Some(raw) => return Ok(Some(Stretch::Data(raw, header.raw_bytes as usize))),
                None => self.expected = Expected::Rest,
            },
            Expected::Rest => self.expected = Expected::Rest,
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &[u8] = include_bytes!("../../tests/formats/columnar/miscoded-beyond-repair.txt");
    const MISCODED: &[u8] = include_bytes!("../../tests/formats/columnar/miscoded-beyond-repair.payload");
    const COLUMNAR: Method = Method { codec: Codec::Columnar, level: 1 };

    fn buffer(bytes: &[u8]) -> Buffer {
        let mut buffer = Buffer::take();
        buffer[..bytes.len()].copy_from_slice(bytes);
        buffer
    }

    fn stored_bytes(frame: &Frame) -> Vec<u8> {
        [&frame.header[..], &frame.payload[..frame.payload_bytes]].concat()
    }

    /// Reads `copy` as a copy of the segment `written`, which holds [`TEXT`].
    fn unpack(written: &[u8], mut copy: &[u8]) -> Result<Vec<u8>, Fault> {
        let contents =
            Contents { raw_bytes: TEXT.len() as u64, stored_bytes: copy.len() as u64, hash: checksum(written) };
        let mut unpacker = Unpacker::new(contents);
        let mut data = Vec::new();
        while let Some(length) = unpacker.wanted_bytes()? {
            if let Some(Stretch::Data(raw, length)) = unpacker.feed(buffer(copy.split_off(..length).unwrap()))? {
                data.extend(&raw[..length]);
            }
        }
        Ok(data)
    }

    #[test]
    fn a_chunk_that_its_codec_gets_wrong_is_stored_with_a_plainer_one() {
        let cases: [(&[Codec], _); 2] =
            [(&[Codec::Columnar], Compression::Zstd), (&[Codec::Columnar, Codec::Zstd], Compression::None)];
        for (faulty, expected) in cases {
            let frame = Frame::of_data(buffer(TEXT), TEXT.len(), COLUMNAR, |method, raw, out| {
                if !faulty.contains(&method.codec) {
                    return Encoder::default().encode(method, raw, out);
                }
                out[..MISCODED.len()].copy_from_slice(MISCODED);
                Some(MISCODED.len())
            });
            assert_eq!(unseal::<FrameHeader>(&frame.header[4..]).unwrap().compression, expected);
            let segment = stored_bytes(&frame);
            assert!(unpack(&segment, &segment).unwrap() == TEXT);
        }
    }

    #[test]
    fn rot_anywhere_is_damage_and_only_an_intact_copy_is_called_miscoded() {
        let content = StoredContent::Data(checksum(TEXT));
        let header = FrameHeader::new(content, TEXT.len() as u64, Compression::Lz4, MISCODED.len() as u32);
        let segment = stored_bytes(&Frame::new(header, buffer(MISCODED)));
        assert_eq!(unpack(&segment, &segment), Err(Fault::Miscoded));
        for offset in 0..segment.len() {
            let mut rotten = segment.clone();
            rotten[offset] ^= 0x10;
            assert_eq!(unpack(&segment, &rotten), Err(Fault::Damaged));
            assert_eq!(unpack(&segment, &segment[..offset]), Err(Fault::Damaged));
        }
    }
}
