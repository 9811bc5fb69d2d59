//! Any bytes as a payload, and as the uncompressed pool of one, where every count and recipe is.
#![no_main]
#![allow(dead_code)]

#[path = "../../src/codec/columnar/mod.rs"]
mod columnar;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let length = (bytes.len() as u32).to_le_bytes();
    let around_pool = [&[1, 5, 0, 0, 0], &length[..], &length, bytes].concat();
    let mut decoder = columnar::Decoder::default();
    for (payload, raw_bytes) in [(bytes, 6000), (&around_pool, 100), (&around_pool, 6000)] {
        assert!(decoder.decode(payload, &mut vec![0; raw_bytes]).is_none_or(|filled| filled <= raw_bytes));
    }
});
