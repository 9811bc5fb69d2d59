//! Compresses the small frames of one stream with what came before them. Touches only memory.
//!
//! A line of a log gains nothing alone, and much beside the lines before it. Both ends of a connection see the same
//! frames in the same order, so a context needs no messages of its own. It ends with its connection.

use zstd::stream::raw::{CParameter, DParameter, Decoder, Encoder, InBuffer, Operation, OutBuffer};

use super::Undecodable;

/// A larger frame has enough context of its own.
pub const MOST_BYTES_IN_CONTEXT: usize = 32 << 10;
/// Bytes that do not shrink may grow by this much, because the context has taken them in by then.
pub const MOST_GROWTH_IN_CONTEXT_BYTES: usize = 32;
/// A context reaches 64 KiB back. With its tables and buffers it takes under 1 MiB.
const WINDOW_BITS: u32 = 16;
const TABLE_BITS: u32 = 14;
const LEVEL: i32 = 3;

/// The sending end. After an error it is of no further use.
#[derive(Default)]
pub struct ContextEncoder(Option<Encoder<'static>>);

impl ContextEncoder {
    pub fn encode(&mut self, raw: &[u8]) -> std::io::Result<Vec<u8>> {
        let encoder = match &mut self.0 {
            Some(encoder) => encoder,
            unused => {
                let mut encoder = Encoder::new(LEVEL)?;
                let tables = [CParameter::HashLog(TABLE_BITS), CParameter::ChainLog(TABLE_BITS)];
                tables
                    .into_iter()
                    .chain([CParameter::WindowLog(WINDOW_BITS)])
                    .try_for_each(|limit| encoder.set_parameter(limit))?;
                unused.insert(encoder)
            }
        };
        let mut packed = Vec::with_capacity(raw.len() + MOST_GROWTH_IN_CONTEXT_BYTES);
        let mut input = InBuffer::around(raw);
        let mut output = OutBuffer::around(&mut packed);
        encoder.run(&mut input, &mut output)?;
        if encoder.flush(&mut output)? > 0 || input.pos() < raw.len() {
            return Err(std::io::Error::other("a small frame grew too much in its stream's context"));
        }
        Ok(packed)
    }
}

/// The receiving end. After an error it is of no further use.
#[derive(Default)]
pub struct ContextDecoder(Option<Decoder<'static>>);

impl ContextDecoder {
    /// Fills `raw` exactly.
    pub fn decode(&mut self, packed: &[u8], raw: &mut [u8]) -> Result<(), Undecodable> {
        let decoder = match &mut self.0 {
            Some(decoder) => decoder,
            unused => {
                let mut decoder = Decoder::new().map_err(|_| Undecodable)?;
                decoder.set_parameter(DParameter::WindowLogMax(WINDOW_BITS)).map_err(|_| Undecodable)?;
                unused.insert(decoder)
            }
        };
        let status = decoder.run_on_buffers(packed, raw).map_err(|_| Undecodable)?;
        if (status.bytes_read, status.bytes_written) == (packed.len(), raw.len()) { Ok(()) } else { Err(Undecodable) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_shrink_beside_earlier_ones_and_anything_comes_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut encoder = ContextEncoder::default();
        let mut decoder = ContextDecoder::default();
        for round in 0..3000 {
            let is_line = round % 100 > 1;
            let mut raw = format!(
                "13:47:{} LOG: connection authorized: user=app database=sales port={}\n",
                round / 60,
                random.u16(..)
            )
            .into_bytes();
            if !is_line {
                raw.resize([1, MOST_BYTES_IN_CONTEXT, random.usize(1..MOST_BYTES_IN_CONTEXT)][round % 3], 0);
                random.fill(&mut raw);
            }
            let packed = encoder.encode(&raw).unwrap();
            assert!(
                packed.len() <= if round % 100 > 3 { raw.len() / 2 } else { raw.len() + MOST_GROWTH_IN_CONTEXT_BYTES }
            );
            let mut back = vec![0; raw.len()];
            decoder.decode(&packed, &mut back).unwrap();
            assert_eq!(back, raw);
        }
    }

    #[test]
    fn a_peer_cannot_ask_for_a_larger_window() {
        let mut greedy = zstd::stream::Encoder::new(Vec::new(), 19).unwrap();
        std::io::Write::write_all(&mut greedy, b"line").unwrap();
        std::io::Write::flush(&mut greedy).unwrap();
        assert!(ContextDecoder::default().decode(greedy.get_ref(), &mut [0; 4]).is_err());
    }
}
