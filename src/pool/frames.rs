//! Turns stretches of a stream into a segment's frames, and frames back into stretches.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;

use twox_hash::XxHash3_128;

use super::format::segment::{Compression, Content, FrameHeader, MOST_FRAME_BYTES, MOST_HEADER_BYTES};
use super::format::{Stored, Unreadable, checksum, seal, unseal};
use super::records::Contents;
use crate::codec::{Codec, Decoder, Encoder, Method, looks_like_noise};
use crate::io::{BUFFER_BYTES, Buffer, submit_queued};
use crate::link::Link;

const _: () = assert!(MOST_FRAME_BYTES == BUFFER_BYTES as u64, "a buffer and a frame hold the same");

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

    fn of_data(raw: Buffer, length: usize, method: Method) -> Self {
        let content = Content::Data(checksum(&raw[..length]));
        let header = |codec, payload_bytes| {
            FrameHeader::new(content, length as u64, compression_of(codec), payload_bytes as u32)
        };
        let method = if looks_like_noise(&raw[..length]) { Method::STORED } else { method };
        let mut packed = Buffer::take();
        match ENCODER.with_borrow_mut(|encoder| encoder.encode(method, &raw[..length], &mut packed)) {
            Some(packed_bytes) => Self::new(header(method.codec, packed_bytes), packed),
            None => Self::new(header(Codec::Stored, length), raw),
        }
    }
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
                Frame::new(FrameHeader::new(Content::Hole, length, Compression::None, 0), Buffer::take())
            }
            Stretch::Data(raw, length) => {
                submit_queued().await;
                Frame::of_data(raw, length, method)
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
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("its copy is damaged")]
    Damaged,
    #[error("its copy cannot be read: {0}")]
    Newer(Unreadable),
}

/// Takes one segment's frames apart. It never gives more than the segment should hold.
pub struct Unpacker {
    sum: XxHash3_128,
    left: Contents,
}

impl Unpacker {
    pub fn new(contents: Contents) -> Self {
        Self { sum: XxHash3_128::new(), left: contents }
    }

    /// The next `length` stored bytes, which fit a buffer.
    async fn take(&mut self, link: &Link, length: usize) -> Result<Buffer, Fault> {
        self.left.stored_bytes = self.left.stored_bytes.checked_sub(length as u64).ok_or(Fault::Damaged)?;
        let bytes = link.recv_payload(length).await?;
        self.sum.write(&bytes[..length]);
        Ok(bytes)
    }

    async fn header(&mut self, link: &Link) -> Result<FrameHeader, Fault> {
        let prefix = self.take(link, size_of::<u32>()).await?;
        let length = u32::from_le_bytes([prefix[0], prefix[1], prefix[2], prefix[3]]) as usize;
        drop(prefix);
        if length > MOST_HEADER_BYTES {
            return Err(Fault::Damaged);
        }
        unseal(&self.take(link, length).await?[..length]).map_err(|fault| match fault {
            Unreadable::Damaged => Fault::Damaged,
            Unreadable::Newer { .. } => Fault::Newer(fault),
        })
    }

    /// `None` at the end, once the whole has matched its hash.
    pub async fn next(&mut self, link: &Link) -> Result<Option<Stretch>, Fault> {
        if self.left.stored_bytes == 0 {
            let is_whole = self.left.raw_bytes == 0 && self.sum.finish_128().to_le_bytes() == self.left.hash;
            return if is_whole { Ok(None) } else { Err(Fault::Damaged) };
        }
        let header = self.header(link).await?;
        self.left.raw_bytes = self.left.raw_bytes.checked_sub(header.raw_bytes).ok_or(Fault::Damaged)?;
        let Content::Data(stated) = header.content else { return Ok(Some(Stretch::Hole(header.raw_bytes))) };
        let payload_bytes = header.payload_bytes as usize;
        let raw_bytes = header.raw_bytes as usize;
        let mut raw = self.take(link, payload_bytes).await?;
        if header.compression != Compression::None {
            submit_queued().await;
            let packed = std::mem::replace(&mut raw, Buffer::take());
            let codec = codec_of(header.compression);
            DECODER
                .with_borrow_mut(|decoder| decoder.decode(codec, &packed[..payload_bytes], &mut raw[..raw_bytes]))
                .map_err(|_| Fault::Damaged)?;
        }
        if checksum(&raw[..raw_bytes]) == stated {
            Ok(Some(Stretch::Data(raw, raw_bytes)))
        } else {
            Err(Fault::Damaged)
        }
    }
}
