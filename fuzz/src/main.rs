//! All fuzz targets, in one program so that the parsers are built once. `PTS_FUZZ_TARGET` names the one to run.
#![no_main]
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../../src/codec/mod.rs"]
mod codec;
mod columns;
#[path = "../../src/delta/mod.rs"]
mod delta;
mod messages;
#[path = "../../src/telemetry"]
mod telemetry {
    pub mod latency;
}
#[path = "../../src/wire/mod.rs"]
mod wire;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("PTS_FUZZ_TARGET").as_deref() {
    Ok("frame") => messages::frame,
    Ok("patch") => messages::patch,
    Ok("context") => messages::context,
    Ok("columnar_decode") => columns::decode,
    Ok("columnar_encode") => columns::encode,
    Ok("templates_decode") => columns::decode_edited_sample,
    Ok("templates_encode") => columns::encode_edited_sample,
    other => panic!("PTS_FUZZ_TARGET names no target: {other:?}"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
