//! Decodes any bytes as a payload, and as a payload's uncompressed shared stream, which holds every count and recipe.
#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../src/codec/columnar/mod.rs"]
mod columnar;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let length = (bytes.len() as u32).to_le_bytes();
    let as_shared_stream = [&[1, 5, 0, 0, 0], &length[..], &length, bytes].concat();
    let mut decoder = columnar::ColumnarDecoder::default();
    for (payload, raw_bytes) in [(bytes, 6000), (&as_shared_stream, 100), (&as_shared_stream, 6000)] {
        assert!(decoder.decode(payload, &mut vec![0; raw_bytes]).is_none_or(|filled| filled <= raw_bytes));
    }
});
