//! Counts the bytes that took each path through the kernel, for the status. Touches only memory.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// The bytes that took each path, since the process started.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Paths<T> {
    /// The bytes read through the page cache.
    pub cached_read_bytes: T,
    /// The bytes read with `O_DIRECT`.
    pub direct_read_bytes: T,
    /// The share of the direct reads that went into registered buffers.
    pub registered_read_bytes: T,
    /// The bytes sent with `SEND_ZC`.
    pub send_zc_bytes: T,
    /// The share of `send_zc_bytes` that the kernel copied after all.
    pub send_zc_copied_bytes: T,
    /// The bytes written with `O_DIRECT`.
    pub direct_write_bytes: T,
}

pub static PATHS: LazyLock<Paths<AtomicU64>> = LazyLock::new(Paths::default);

impl Paths<AtomicU64> {
    pub fn snapshot(&self) -> Paths<u64> {
        Paths {
            cached_read_bytes: self.cached_read_bytes.load(Relaxed),
            direct_read_bytes: self.direct_read_bytes.load(Relaxed),
            registered_read_bytes: self.registered_read_bytes.load(Relaxed),
            send_zc_bytes: self.send_zc_bytes.load(Relaxed),
            send_zc_copied_bytes: self.send_zc_copied_bytes.load(Relaxed),
            direct_write_bytes: self.direct_write_bytes.load(Relaxed),
        }
    }
}
