//! Compresses and decompresses one chunk at a time, each independently of the others unless it goes through a
//! stream's `context`. Touches only memory.

mod columnar;
mod context;

pub use columnar::{ChosenColumns, ChosenPiece, is_table, standard_rows_have_returns};
use columnar::{ColumnarDecoder, ColumnarEncoder};
pub use context::{ContextDecoder, ContextEncoder, MOST_BYTES_IN_CONTEXT, MOST_GROWTH_IN_CONTEXT_BYTES};
use libdeflater::CompressionLvl;
use lz4::block::CompressionMode;
use serde::{Deserialize, Serialize};

/// The order of the variants is part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Codec {
    Stored,
    Deflate,
    Zstd,
    Lz4,
    Columnar,
}

/// A codec and a level, from 1 (cheapest) to 9. `AUTO` takes zstd further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Method {
    pub codec: Codec,
    pub level: u8,
}

impl Method {
    pub const STORED: Self = Self { codec: Codec::Stored, level: 0 };
}

impl std::fmt::Display for Method {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.codec {
            Codec::Stored => write!(out, "none"),
            Codec::Deflate => write!(out, "deflate {}", self.level),
            Codec::Zstd => write!(out, "zstd {}", self.level),
            Codec::Lz4 => write!(out, "lz4 {}", self.level),
            Codec::Columnar => write!(out, "columnar {}", self.level),
        }
    }
}

/// Guesses, from a small sample, whether these bytes are too random for any codec to shrink.
pub fn looks_like_noise(raw: &[u8]) -> bool {
    const WINDOWS: usize = 32;
    const WINDOW_BYTES: usize = 128;
    if raw.len() < WINDOWS * WINDOW_BYTES {
        return false;
    }
    let mut counts = [0u32; 256];
    for stretch in raw.chunks_exact(raw.len() / WINDOWS).take(WINDOWS) {
        for &byte in &stretch[..WINDOW_BYTES] {
            counts[usize::from(byte)] += 1;
        }
    }
    // The squares of an even spread sum to 256 × (16² + 16), give or take 360.
    counts.iter().map(|count| count * count).sum::<u32>() < 72_000
}

/// libdeflate fixes the level when a compressor is made.
struct DeflateContext {
    level: u8,
    compressor: libdeflater::Compressor,
}

/// One thread's compression contexts, made when first needed.
#[derive(Default)]
pub struct Encoder {
    deflate: Option<DeflateContext>,
    zstd: Option<zstd::zstd_safe::CCtx<'static>>,
    columnar: Option<ColumnarEncoder>,
}

impl Encoder {
    /// Returns the compressed length, or `None` if the data should go as it is.
    pub fn encode(&mut self, method: Method, raw: &[u8], out: &mut [u8]) -> Option<usize> {
        // A saving under 1/64 is not worth the receiver's time.
        let out = out.get_mut(..(raw.len() - raw.len() / 64).checked_sub(1)?)?;
        let level = i32::from(method.level);
        match method.codec {
            Codec::Stored => None,
            Codec::Deflate => {
                if self.deflate.as_ref().is_none_or(|context| context.level != method.level) {
                    let compressor = libdeflater::Compressor::new(CompressionLvl::new(level).ok()?);
                    self.deflate = Some(DeflateContext { level: method.level, compressor });
                }
                self.deflate.as_mut()?.compressor.deflate_compress(raw, out).ok()
            }
            Codec::Zstd => self.zstd.get_or_insert_default().compress(out, raw, level).ok(),
            Codec::Columnar => self.columnar.get_or_insert_default().encode(raw, method.level, out),
            Codec::Lz4 => {
                let mode = if level == 1 { CompressionMode::DEFAULT } else { CompressionMode::HIGHCOMPRESSION(level) };
                lz4::block::compress_to_buffer(raw, Some(mode), false, out).ok()
            }
        }
    }

    /// Compresses a few bytes for a decoder that has `context` too. `None` if they do not shrink.
    pub fn encode_after(&mut self, context: &[u8], raw: &[u8]) -> Option<Vec<u8>> {
        const LEVEL: i32 = 3;
        let mut packed = vec![0; raw.len().checked_sub(1)?];
        let length =
            self.zstd.get_or_insert_default().compress_using_dict(&mut packed[..], raw, context, LEVEL).ok()?;
        packed.truncate(length);
        Some(packed)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a chunk does not decompress to its stated size")]
pub struct Undecodable;

/// One thread's decompression contexts, made when first needed.
#[derive(Default)]
pub struct Decoder {
    deflate: Option<libdeflater::Decompressor>,
    zstd: Option<zstd::zstd_safe::DCtx<'static>>,
    columnar: Option<ColumnarDecoder>,
}

impl Decoder {
    /// Fills `raw` exactly. Input that would give more or less is an error.
    pub fn decode(&mut self, codec: Codec, packed: &[u8], raw: &mut [u8]) -> Result<(), Undecodable> {
        let length = match codec {
            Codec::Stored => {
                raw.get_mut(..packed.len()).ok_or(Undecodable)?.copy_from_slice(packed);
                Some(packed.len())
            }
            Codec::Deflate => self.deflate.get_or_insert_default().deflate_decompress(packed, raw).ok(),
            Codec::Zstd => self.zstd.get_or_insert_default().decompress(raw, packed).ok(),
            Codec::Columnar => self.columnar.get_or_insert_default().decode(packed, raw),
            Codec::Lz4 => lz4::block::decompress_to_buffer(packed, i32::try_from(raw.len()).ok(), raw).ok(),
        };
        if length == Some(raw.len()) { Ok(()) } else { Err(Undecodable) }
    }

    /// Decodes only some columns of a columnar chunk. `None` unless it is a table that has them.
    pub fn decode_chosen(
        &mut self,
        packed: &[u8],
        raw_bytes: usize,
        chosen: &ChosenColumns,
        has_returns: bool,
    ) -> Option<Vec<ChosenPiece>> {
        self.columnar.get_or_insert_default().decode_chosen(packed, raw_bytes, chosen, has_returns)
    }

    /// Undoes [`Encoder::encode_after`], and fills `raw` exactly.
    pub fn decode_after(&mut self, context: &[u8], packed: &[u8], raw: &mut [u8]) -> Result<(), Undecodable> {
        let length = self.zstd.get_or_insert_default().decompress_using_dict(raw, packed, context);
        if length == Ok(raw.len()) { Ok(()) } else { Err(Undecodable) }
    }

    /// Tries to recover a stored chunk that does not decode to its checksum, in case pts 0.1.0 encoded it wrongly.
    /// Returns whether `raw` now holds a reading that `is_right` accepts.
    pub fn salvage(&mut self, codec: Codec, packed: &[u8], raw: &mut [u8], is_right: &dyn Fn(&[u8]) -> bool) -> bool {
        codec == Codec::Columnar && self.columnar.get_or_insert_default().salvage(packed, raw, is_right)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CODECS: [Codec; 4] = [Codec::Deflate, Codec::Zstd, Codec::Lz4, Codec::Columnar];

    #[test]
    fn every_level_round_trips_and_only_to_the_stated_size() {
        let raw: Vec<u8> = (0..5000).flat_map(|row| format!("{row}|SHIP|{}\n", row % 7).into_bytes()).collect();
        let mut encoder = Encoder::default();
        let mut decoder = Decoder::default();
        for codec in CODECS {
            for level in 1..=9 {
                let mut packed = vec![0; raw.len()];
                let length = encoder.encode(Method { codec, level }, &raw, &mut packed).unwrap();
                let mut back = vec![0; raw.len() + 1];
                assert!(decoder.decode(codec, &packed[..length], &mut back).is_err());
                assert!(decoder.decode(codec, &packed[..length], &mut back[..raw.len() - 1]).is_err());
                decoder.decode(codec, &packed[..length], &mut back[..raw.len()]).unwrap();
                assert_eq!(back[..raw.len()], raw);
            }
        }
    }

    #[test]
    fn data_that_does_not_shrink_is_left_alone() {
        let mut noise = vec![0; 70_000];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        assert!(looks_like_noise(&noise) && !looks_like_noise(hex::encode(&noise).as_bytes()));
        for codec in CODECS {
            for length in [0, 1, 100, noise.len()] {
                let packed =
                    Encoder::default().encode(Method { codec, level: 1 }, &noise[..length], &mut vec![0; 1 << 20]);
                assert_eq!(packed, None);
            }
        }
    }
}
