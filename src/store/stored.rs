//! The encoding and the types that the index and the ledger have in common on disk. Touches nothing.
//!
//! These types are apart from the wire's, which change freely. The order of their fields and
//! variants is a released format: add a new type beside one, and never edit it.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::wire::{Kind, Meta, Stat, Timestamp};

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => bail!("a stored record is malformed"),
    }
}

/// A short hash that is the same in every release, and never 0.
pub fn token(value: &impl Serialize) -> u64 {
    twox_hash::XxHash3_64::oneshot(&encode(value)).max(1)
}

/// Names one state of a file. The ledger and checkpoints store this version token.
pub fn version_of(stat: &Stat) -> u64 {
    token(&StatV1::from(*stat))
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TimeV1 {
    seconds: i64,
    nanos: u32,
}

impl From<Timestamp> for TimeV1 {
    fn from(Timestamp { seconds, nanos }: Timestamp) -> Self {
        Self { seconds, nanos }
    }
}

impl From<TimeV1> for Timestamp {
    fn from(TimeV1 { seconds, nanos }: TimeV1) -> Self {
        Self { seconds, nanos }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum KindV1 {
    File,
    Dir,
    Symlink,
    Special,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StatV1 {
    kind: KindV1,
    inode: u64,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    mtime: TimeV1,
    ctime: TimeV1,
}

impl From<Stat> for StatV1 {
    fn from(Stat { kind, inode, size, meta: Meta { mode, uid, gid, mtime }, ctime }: Stat) -> Self {
        let kind = match kind {
            Kind::File => KindV1::File,
            Kind::Dir => KindV1::Dir,
            Kind::Symlink => KindV1::Symlink,
            Kind::Special => KindV1::Special,
        };
        Self { kind, inode, size, mode, uid, gid, mtime: mtime.into(), ctime: ctime.into() }
    }
}

impl From<StatV1> for Stat {
    fn from(StatV1 { kind, inode, size, mode, uid, gid, mtime, ctime }: StatV1) -> Self {
        let kind = match kind {
            KindV1::File => Kind::File,
            KindV1::Dir => Kind::Dir,
            KindV1::Symlink => Kind::Symlink,
            KindV1::Special => Kind::Special,
        };
        Self { kind, inode, size, meta: Meta { mode, uid, gid, mtime: mtime.into() }, ctime: ctime.into() }
    }
}
