//! A segment is the engine's frames, one after another. Each has one extent that starts at 0, so a
//! frame means the same wherever it lies.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Result, ensure};
use twox_hash::XxHash3_128;

use crate::codec::{Codec, Decoder, Encoder, Method, looks_like_noise};
use crate::io::{Buffer, submit_queued};
use crate::link::Link;
use crate::pool::records::Contents;
use crate::wire::frame::{Content, Extent, Header, MAX_HEADER_BYTES};
use crate::wire::{Violation, hash};

thread_local! {
 static CODECS: RefCell<(Encoder, Decoder)> = RefCell::default();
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
    pub header: Vec<u8>,
    pub payload: Arc<Buffer>,
    pub payload_bytes: usize,
}

/// Makes one segment's frames, and keeps its account.
#[derive(Default)]
pub struct Packer {
    sum: XxHash3_128,
    contents: Contents,
}

impl Packer {
    pub async fn pack(&mut self, stretch: Stretch, method: Method) -> Frame {
        let range = 0..stretch.bytes();
        let (content, codec, payload, payload_bytes) = match stretch {
            Stretch::Hole(_) => (Content::Hole, Codec::Stored, Buffer::take(), 0),
            Stretch::Data(raw, length) => {
                submit_queued().await;
                let (content, mut packed) = (Content::Data(hash(&raw[..length])), Buffer::take());
                let method = if looks_like_noise(&raw[..length]) { Method::STORED } else { method };
                match CODECS.with_borrow_mut(|(encoder, _)| encoder.encode(method, &raw[..length], &mut packed)) {
                    Some(packed_bytes) => (content, method.codec, packed, packed_bytes),
                    None => (content, Codec::Stored, raw, length),
                }
            }
        };
        self.contents.raw_bytes += range.end;
        let header = Header {
            id: 0,
            codec,
            payload_bytes: payload_bytes as u32,
            extents: vec![Extent { transfer: 0, range, content }],
        }
        .to_bytes();
        self.sum.write(&header);
        self.sum.write(&payload[..payload_bytes]);
        self.contents.stored_bytes += (header.len() + payload_bytes) as u64;
        Frame { header, payload: Arc::new(payload), payload_bytes }
    }

    pub fn finish(self) -> Contents {
        Contents { hash: self.sum.finish_128().to_le_bytes(), ..self.contents }
    }
}

/// Takes one segment's frames off a link. It never gives more than the segment should hold.
pub struct Unpacker {
    sum: XxHash3_128,
    left: Contents,
}

impl Unpacker {
    pub fn new(contents: Contents) -> Self {
        Self { sum: XxHash3_128::new(), left: contents }
    }

    /// `None` at the end, once the whole has matched its hash.
    pub async fn next(&mut self, link: &Link) -> Result<Option<Stretch>> {
        let (left, damaged) = (&mut self.left, "its copy is damaged");
        if left.stored_bytes == 0 {
            ensure!(left.raw_bytes == 0 && self.sum.finish_128().to_le_bytes() == left.hash, damaged);
            return Ok(None);
        }
        ensure!(left.stored_bytes > 4, damaged);
        let bytes = link.recv_delimited(MAX_HEADER_BYTES.min(left.stored_bytes as usize - 4)).await?;
        let header = Header::parse(&bytes)?;
        let (stored_bytes, payload_bytes) =
            (4 + bytes.len() as u64 + u64::from(header.payload_bytes), header.payload_bytes as usize);
        let [Extent { range, content, .. }] = &header.extents[..] else { return Err(Violation(damaged).into()) };
        ensure!(
            stored_bytes <= left.stored_bytes
                && range.start == 0
                && range.end <= left.raw_bytes
                && *content != Content::Same,
            damaged
        );
        (left.stored_bytes, left.raw_bytes) = (left.stored_bytes - stored_bytes, left.raw_bytes - range.end);
        let mut payload = link.recv_payload(payload_bytes).await?;
        [&(bytes.len() as u32).to_le_bytes(), &bytes[..], &payload[..payload_bytes]]
            .iter()
            .for_each(|part| self.sum.write(part));
        if header.codec != Codec::Stored {
            submit_queued().await;
            let packed = std::mem::replace(&mut payload, Buffer::take());
            CODECS.with_borrow_mut(|(_, decoder)| {
                decoder.decode(header.codec, &packed[..payload_bytes], &mut payload[..header.raw_bytes()])
            })?;
        }
        header.verify(&payload)?;
        Ok(Some(if *content == Content::Hole {
            Stretch::Hole(range.end)
        } else {
            Stretch::Data(payload, header.raw_bytes())
        }))
    }
}
