//! What is known of a file without reading it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp {
    pub seconds: i64,
    pub nanos: u32,
}

impl Timestamp {
    pub fn now() -> Self {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { seconds: since_epoch.as_secs() as i64, nanos: since_epoch.subsec_nanos() }
    }

    /// Zero for a time in the future.
    pub fn age(self) -> Duration {
        let nanos = |time: Self| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
        Duration::from_nanos((nanos(Self::now()) - nanos(self)).clamp(0, u64::MAX.into()) as u64)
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
    /// Whether nothing that is replicated can have changed between the two looks. A directory's
    /// size and ctime follow its entries, which are tracked on their own.
    pub fn matches(&self, other: &Self) -> bool {
        match self.kind {
            Kind::Dir => (self.kind, self.inode, self.meta) == (other.kind, other.inode, other.meta),
            _ => self == other,
        }
    }
}
