//! Any bytes, repeated with changing digits until they are a table, must come back exactly.
#![no_main]
#![allow(dead_code)]

#[path = "../../src/codec/columnar/mod.rs"]
mod columnar;
mod table;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut encoder = columnar::ColumnarEncoder::default();
    let mut decoder = columnar::ColumnarDecoder::default();
    // The second chunk meets recipes that were made for the first.
    for rows in [&bytes[..bytes.len() / 2], bytes] {
        let raw = table::grow(rows);
        let mut payload = vec![0; 2 * raw.len() + 100];
        let mut back = vec![0; raw.len()];
        let length = encoder.encode(&raw, 1, &mut payload).unwrap();
        assert_eq!(decoder.decode(&payload[..length], &mut back), Some(raw.len()));
        assert!(back == raw);
    }
});
