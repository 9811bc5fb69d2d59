//! The targets for the columnar codec.

use std::cell::RefCell;

use crate::codec::{ChosenColumns, Codec, Decoder, Encoder, Method};

macro_rules! samples {
    ($($name:literal),*) => {[$([
        include_bytes!(concat!("../../tests/formats/columnar/", $name, ".txt")),
        include_bytes!(concat!("../../tests/formats/columnar/", $name, ".payload")),
    ]),*]};
}

/// Chunks, and their payloads in format 2.
const SAMPLES: [[&[u8]; 2]; 4] = samples!("server-log", "json-lines", "insert-lists", "wal");
const SHORT_CHUNK_BYTES: usize = 20_000;

thread_local! {
    /// As in the engine, one decoder takes all payloads, whatever the last one has left in it.
    static DECODER: RefCell<Decoder> = RefCell::default();
}

fn decoded(payload: &[u8], raw_bytes: usize) -> Option<Vec<u8>> {
    // The delimiter is whichever byte the payload has, so the two commonest are tried.
    for delimiter in *b",|" {
        let chosen = ChosenColumns { delimiter, indices: vec![2, 0] };
        DECODER
            .with_borrow_mut(|decoder| decoder.decode_chosen(payload, raw_bytes, &chosen, raw_bytes.is_multiple_of(2)));
    }
    let mut raw = vec![0; raw_bytes];
    DECODER.with_borrow_mut(|decoder| decoder.decode(Codec::Columnar, payload, &mut raw)).ok().map(|()| raw)
}

/// A payload whose shared stream, which holds every count and recipe, is not compressed.
fn with_shared_stream(front: &[u8], shared: &[u8]) -> Vec<u8> {
    let length = (shared.len() as u32).to_le_bytes();
    [front, &length, &length, shared].concat()
}

fn round_trip(encoder: &mut Encoder, raw: &[u8]) {
    let mut payload = vec![0; raw.len()];
    if let Some(length) = encoder.encode(Method { codec: Codec::Columnar, level: 1 }, raw, &mut payload) {
        assert!(decoded(&payload[..length], raw.len()).is_some_and(|back| back == raw));
    }
}

/// Each three bytes of `edits` are an offset, and the byte to put there.
fn edit(bytes: &mut [u8], edits: &[u8]) {
    for &[low, high, byte] in edits.as_chunks().0 {
        bytes[usize::from(u16::from_le_bytes([low, high])) % bytes.len()] = byte;
    }
}

/// Any bytes as a payload, and as the shared stream of each format.
pub fn decode(bytes: &[u8]) {
    let [table, templates] = [1, 2].map(|format| with_shared_stream(&[format, 5, 0, 0, 0], bytes));
    for (payload, raw_bytes) in [(bytes, 6000), (&table, 100), (&table, 6000), (&templates, 100)] {
        decoded(payload, raw_bytes);
    }
}

/// A sound payload of format 2, with edits to its shared stream.
pub fn decode_edited_sample(bytes: &[u8]) {
    let Some((&choice, edits)) = bytes.split_first() else { return };
    let [raw, payload] = SAMPLES[usize::from(choice) % SAMPLES.len()];
    let (front, rest) = payload.split_at(u32::from_le_bytes(*payload[1..].first_chunk().unwrap()) as usize);
    let mut shared = zstd::decode_all(&rest[8..]).unwrap();
    edit(&mut shared, edits);
    let back = decoded(&with_shared_stream(front, &shared), raw.len());
    assert!(back.is_some_and(|back| back == raw) || edits.len() >= 3);
}

/// Repeats `rows` to a size that the codec takes, with other digits each time.
fn grow(rows: &[u8]) -> Vec<u8> {
    let mut state = 1u32;
    let vary = |&byte: &u8| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        if (b'3'..=b'9').contains(&byte) { b'0' + ((state >> 24) % 10) as u8 } else { byte }
    };
    rows.iter().cycle().take(6000).map(vary).collect()
}

/// Any bytes, repeated with changing digits until they are a table or a log, must come back exactly.
pub fn encode(bytes: &[u8]) {
    let mut encoder = Encoder::default();
    // The second chunk meets recipes that were made for the first.
    for rows in [&bytes[..bytes.len() / 2], bytes] {
        round_trip(&mut encoder, &grow(rows));
    }
}

/// A log, a dump or WAL with any edits must come back exactly.
pub fn encode_edited_sample(bytes: &[u8]) {
    let Some((&choice, edits)) = bytes.split_first() else { return };
    let mut raw = SAMPLES[usize::from(choice) % SAMPLES.len()][0][..SHORT_CHUNK_BYTES].to_vec();
    edit(&mut raw, edits);
    round_trip(&mut Encoder::default(), &raw);
}
