//! The targets for what a peer sends.

use crate::wire::frame::Header;
use crate::{codec, delta, wire};

const BASE_BYTES: usize = 1000;

/// Any bytes as a frame and as each kind of message.
pub fn frame(bytes: &[u8]) {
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
}

/// Any bytes as a patch.
pub fn patch(bytes: &[u8]) {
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
}

/// Any bytes as small frames in one context, and then as the payload that follows those.
pub fn context(bytes: &[u8]) {
    let mut encoder = codec::ContextEncoder::default();
    let mut decoder = codec::ContextDecoder::default();
    for raw in bytes.split_inclusive(|byte| *byte == b'\n') {
        let mut back = vec![0; raw.len()];
        decoder.decode(&encoder.encode(raw).unwrap(), &mut back).unwrap();
        assert_eq!(back, raw);
    }
    let _ = decoder.decode(bytes, &mut [0; 100]);
}
