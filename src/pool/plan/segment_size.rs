//! How large a table's segments are.

use crate::io::PAGE_BYTES;
use crate::wire::CHUNK_BYTES;

/// How much of a table goes into one segment.
pub fn segment_bytes(table_bytes: u64) -> u64 {
    table_bytes.div_ceil(128).clamp(4 * CHUNK_BYTES, 256 * CHUNK_BYTES).next_multiple_of(PAGE_BYTES as u64)
}
