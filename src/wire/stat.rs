//! What is known of a file without reading it.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp {
    pub seconds: i64,
    pub nanos: u32,
}

impl Timestamp {
    pub fn now() -> Self {
        Self::ago(Duration::ZERO)
    }

    /// No earlier than 1970.
    pub fn ago(age: Duration) -> Self {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(age);
        Self { seconds: since_epoch.as_secs() as i64, nanos: since_epoch.subsec_nanos() }
    }

    pub fn from_micros(micros: u64) -> Self {
        Self { seconds: (micros / 1_000_000) as i64, nanos: (micros % 1_000_000 * 1000) as u32 }
    }

    /// Since 1970, or 0 for an earlier time.
    pub fn micros(self) -> u64 {
        u64::try_from(self.seconds)
            .map_or(0, |seconds| seconds.saturating_mul(1_000_000).saturating_add((self.nanos / 1000).into()))
    }

    /// Zero for a time in the future.
    pub fn age(self) -> Duration {
        let nanos = |time: Self| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
        Duration::from_nanos((nanos(Self::now()) - nanos(self)).clamp(0, u64::MAX.into()) as u64)
    }
}

/// RFC 3339 in UTC, to the microsecond. A time outside the years 1970 to 9999 is shown as `@SECONDS`.
impl fmt::Display for Timestamp {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const YEAR_10000_SECONDS: u64 = 253_402_300_800;
        match u64::try_from(self.seconds) {
            Ok(seconds @ ..YEAR_10000_SECONDS) => {
                let time = UNIX_EPOCH + Duration::new(seconds, self.nanos.min(999_999_999));
                humantime::format_rfc3339_micros(time).fmt(out)
            }
            _ => write!(out, "@{}", self.seconds),
        }
    }
}

/// The attributes that are replicated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timestamp,
}

impl Meta {
    /// The mode without setuid and setgid, which are never replicated.
    pub fn permissions(&self) -> u32 {
        self.mode & 0o1777
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Dir,
    Symlink,
    /// A FIFO, a socket or a device.
    Special,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub kind: Kind,
    pub inode: u64,
    pub size: u64,
    pub meta: Meta,
    pub ctime: Timestamp,
}

impl Stat {
    /// Whether the two looks are of one file, and show no write between them.
    pub fn has_contents_of(&self, other: &Self) -> bool {
        (self.inode, self.size, self.meta.mtime) == (other.inode, other.size, other.meta.mtime)
    }

    /// Whether nothing that is replicated can have changed between the two looks. A directory's
    /// size and ctime follow its entries, which are tracked on their own.
    pub fn matches(&self, other: &Self) -> bool {
        match self.kind {
            Kind::Dir => (self.kind, self.inode, self.meta) == (other.kind, other.inode, other.meta),
            _ => self == other,
        }
    }
}
