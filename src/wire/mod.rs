//! What travels between two nodes. docs/protocol.md describes it; the order of fields and variants
//! in this module is the format.

mod attributes;
pub mod control;
pub mod delta;
pub mod frame;
pub mod hello;
mod path;
pub mod request;
mod standing;
mod stat;

use serde::{Serialize, de::DeserializeOwned};

pub use attributes::{Attributes, Digest, Outline, Xattrs};
pub use path::{MOST_NAME_BYTES, OWN_NAME_PREFIX, RelPath, one_line, printable};
pub use standing::{Era, Standing};
pub use stat::{Kind, Meta, Stat, Timestamp};

/// Hashes lie on a grid of this size in each file, and no frame carries more.
pub const CHUNK_BYTES: u64 = 1 << 20;
/// The largest control message or frame header.
pub const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// The largest size or offset, which is also Linux's.
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;

/// XXH3-128. It catches accidents; TLS stops attackers.
pub type Hash = [u8; 16];

pub fn hash(bytes: &[u8]) -> Hash {
    twox_hash::XxHash3_128::oneshot(bytes).to_le_bytes()
}

/// A short hash of any value, never 0.
pub fn fingerprint(value: &impl Serialize) -> u64 {
    twox_hash::XxHash3_64::oneshot(&encode(value)).max(1)
}

/// Something a peer sent that the protocol does not allow.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("protocol violation: {0}")]
pub struct Violation(pub &'static str);

impl From<Violation> for std::io::Error {
    fn from(violation: Violation) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, violation)
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Violation> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(Violation("a message is malformed or names an illegal path")),
    }
}

/// Appends `body` behind its length.
pub fn delimit(body: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(body.len() as u32).to_le_bytes());
    out.extend_from_slice(body);
}
