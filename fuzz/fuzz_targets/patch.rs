//! Any bytes as a patch.
#![no_main]
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../../src/codec/mod.rs"]
mod codec;
#[path = "../../src/delta/mod.rs"]
mod delta;
#[path = "../../src/telemetry"]
mod telemetry {
    pub mod latency;
}
#[path = "../../src/wire/mod.rs"]
mod wire;

const BASE_BYTES: usize = 1000;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[offset, length], patch)) = bytes.split_first_chunk() else { return };
    let base: Vec<_> = (0..BASE_BYTES).map(|index| (index * 7) as u8).collect();
    let read_base = |from: u64, bytes: &mut [u8]| {
        let old = base.get(from as usize..).and_then(|rest| rest.get(..bytes.len()));
        bytes.copy_from_slice(old.ok_or(std::io::ErrorKind::UnexpectedEof)?);
        Ok(())
    };
    let mut piece = vec![0; length.into()];
    let Ok(found) = delta::apply(patch, offset.into(), &mut piece, read_base, &mut codec::Decoder::default()) else {
        return;
    };
    // The sink and its history rely on these ranges being the base's own bytes.
    for (range, shift) in found {
        let length = (range.end - range.start) as usize;
        let in_base = range.start.wrapping_add_signed(shift) as usize;
        assert_eq!(piece[range.start as usize - usize::from(offset)..][..length], base[in_base..][..length]);
    }
});
