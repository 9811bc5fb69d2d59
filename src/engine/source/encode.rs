//! Compresses a frame's bytes on the calling thread.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use crate::codec::{Codec, Decoder, Encoder, MOST_BYTES_IN_CONTEXT, Method, looks_like_noise};
use crate::engine::origin::Payload;
use crate::io::{Buffer, submit_queued};
use crate::session::Auto;
use crate::telemetry::latency::{Stage, record};
use crate::wire::hash;

/// For a frame that its own codec got wrong.
const FALLBACK: Method = Method { codec: Codec::Zstd, level: 1 };

thread_local! {
    static ENCODER: RefCell<Encoder> = RefCell::default();
    static DECODER: RefCell<Decoder> = RefCell::default();
}

/// How many threads are in a codec at this moment.
pub(super) static COMPRESSING: AtomicUsize = AtomicUsize::new(0);

/// How a frame is compressed. `AUTO` decides at the last moment, when it knows most.
#[derive(Clone)]
pub(super) enum MethodChoice {
    Fixed(Method),
    Auto(Arc<Mutex<Auto>>),
}

pub(super) fn with_encoder<T>(work: impl FnOnce(&mut Encoder) -> T) -> T {
    ENCODER.with_borrow_mut(work)
}

/// Runs a codec, once the thread's pending I/O is on its way.
async fn timed<T>(work: impl FnOnce(&mut Encoder) -> T) -> T {
    submit_queued().await;
    let started = Instant::now();
    COMPRESSING.fetch_add(1, Relaxed);
    let outcome = with_encoder(work);
    COMPRESSING.fetch_sub(1, Relaxed);
    record(Stage::Compress, started.elapsed());
    outcome
}

/// Encodes the first `length` bytes of `raw` for a sink that decodes them on arrival.
pub(super) async fn encode_for_the_wire(raw: Buffer, length: usize, choice: &MethodChoice) -> Payload {
    let (method, suits_context) = match choice {
        MethodChoice::Fixed(method) => (*method, method.codec == Codec::Columnar),
        MethodChoice::Auto(auto) => {
            let is_noise = looks_like_noise(&raw[..length]);
            (auto.lock().choose(length, is_noise), !is_noise)
        }
    };
    if method.codec == Codec::Stored || length == 0 {
        return Payload::new(Codec::Stored, raw, length);
    }
    if suits_context && length <= MOST_BYTES_IN_CONTEXT {
        return Payload { awaits_context: true, ..Payload::new(Codec::Stored, raw, length) };
    }
    let mut compressed = Buffer::take();
    let encoded = timed(|encoder| encoder.encode(method, &raw[..length], &mut compressed)).await;
    if let MethodChoice::Auto(auto) = choice {
        let mut auto = auto.lock();
        auto.learn(encoded.is_some());
        if method.codec == Codec::Columnar {
            auto.learn_shape(encoded.is_some() && crate::codec::is_table(&compressed));
        }
    }
    match encoded {
        Some(compressed_bytes) => Payload::new(method.codec, compressed, compressed_bytes),
        None => Payload::new(Codec::Stored, raw, length),
    }
}

/// Encodes the first `length` bytes of `raw` for a target that stores the result.
pub(super) async fn encode_to_keep(raw: Buffer, length: usize, choice: &MethodChoice) -> Payload {
    let method = match choice {
        _ if length == 0 || looks_like_noise(&raw[..length]) => Method::STORED,
        MethodChoice::Fixed(method) => *method,
        MethodChoice::Auto(auto) => auto.lock().choose_to_keep(length),
    };
    if method.codec == Codec::Stored {
        return Payload::new(Codec::Stored, raw, length);
    }
    timed(|encoder| prove(raw, length, method, |method, raw, out| encoder.encode(method, raw, out))).await
}

/// Returns a payload that was decoded again, because a codec's fault would be in every stored copy.
///
/// `encode` is [`Encoder::encode`].
fn prove(
    raw: Buffer,
    length: usize,
    mut method: Method,
    mut encode: impl FnMut(Method, &[u8], &mut [u8]) -> Option<usize>,
) -> Payload {
    let mut compressed = Buffer::take();
    let mut decoded = Buffer::take();
    while let Some(compressed_bytes) = encode(method, &raw[..length], &mut compressed) {
        let bytes = &compressed[..compressed_bytes];
        let outcome = DECODER.with_borrow_mut(|decoder| decoder.decode(method.codec, bytes, &mut decoded[..length]));
        if outcome.is_ok() && decoded[..length] == raw[..length] {
            return Payload { proof: Some(hash(bytes)), ..Payload::new(method.codec, compressed, compressed_bytes) };
        }
        let plainer = if method.codec == Codec::Zstd { Method::STORED } else { FALLBACK };
        tracing::warn!("a chunk that {method} compressed does not decode, so it gets {plainer}; please report this");
        method = plainer;
    }
    Payload::new(Codec::Stored, raw, length)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &[u8] = include_bytes!("../../../tests/formats/columnar/miscoded-beyond-repair.txt");
    const MISCODED: &[u8] = include_bytes!("../../../tests/formats/columnar/miscoded-beyond-repair.payload");

    #[test]
    fn a_chunk_that_its_codec_gets_wrong_is_stored_with_a_plainer_one() {
        let cases: [(&[Codec], _); 2] =
            [(&[Codec::Columnar], Codec::Zstd), (&[Codec::Columnar, Codec::Zstd], Codec::Stored)];
        for (faulty, expected) in cases {
            let mut raw = Buffer::take();
            raw[..TEXT.len()].copy_from_slice(TEXT);
            let payload = prove(raw, TEXT.len(), Method { codec: Codec::Columnar, level: 1 }, |method, raw, out| {
                if !faulty.contains(&method.codec) {
                    return Encoder::default().encode(method, raw, out);
                }
                out[..MISCODED.len()].copy_from_slice(MISCODED);
                Some(MISCODED.len())
            });
            assert_eq!(payload.codec, expected);
            let mut decoded = payload.bytes().to_vec();
            if payload.codec != Codec::Stored {
                decoded.resize(TEXT.len(), 0);
                Decoder::default().decode(payload.codec, payload.bytes(), &mut decoded).unwrap();
            }
            assert!(decoded == TEXT);
        }
    }
}
