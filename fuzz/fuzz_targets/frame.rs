//! Any bytes as a frame and as each kind of message.
#![no_main]
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../../src/codec/mod.rs"]
mod codec;
#[path = "../../src/telemetry"]
mod telemetry {
    pub mod latency;
}
#[path = "../../src/wire/mod.rs"]
mod wire;

use wire::frame::Header;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = wire::decode::<wire::control::ToSink>(bytes);
    let _ = wire::decode::<wire::control::ToSource>(bytes);
    let _ = wire::decode::<wire::request::Call>(bytes).map(|call| call.open::<wire::hello::AttachStream>());
    let Some((body, payload)) = bytes.split_first().and_then(|(&length, rest)| rest.split_at_checked(length.into()))
    else {
        return;
    };
    // The fuzzer cannot guess a hash, so the header is given its right one.
    let Ok(header) = Header::parse(&[body, &wire::hash(body)].concat()) else { return };
    assert!(header.shares().all(|(extent, _)| extent.data_bytes() <= wire::CHUNK_BYTES));
    let mut raw = vec![0; header.raw_bytes()];
    if codec::Decoder::default().decode(header.codec, payload, &mut raw).is_ok() {
        let _ = header.verify(&raw);
    }
});
