//! The ledger's records as they are stored. See [`stored`](crate::store::stored) for the rule. Touches nothing.
//!
//! Format 2 differs from format 1 in having four more kinds of trust, and in what may follow a record: an
//! arrival's token, and after that a byte 1 for a hard link.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::record::{Record, Trust};
use crate::store::stored::{self, StatV1};

pub const FORMAT: u64 = 2;

/// Format 1's records are read as they are.
pub fn migrate(from_format: u64, _: &redb::WriteTransaction) -> Result<()> {
    anyhow::ensure!(from_format == 1, "no release wrote that format");
    Ok(())
}

/// Format 1 had the variants up to `Stale`.
#[derive(Serialize, Deserialize)]
enum TrustV2 {
    Sound,
    Unchecked,
    Stale,
    Doomed,
    Spent,
    Torn,
    Consumed,
}

#[derive(Serialize, Deserialize)]
struct RecordV2 {
    lineage: u64,
    as_of: u64,
    version: u64,
    stat: Option<StatV1>,
    trust: TrustV2,
}

pub fn encode(&Record { lineage, as_of, version, stat, trust, arrival, is_linked }: &Record) -> Vec<u8> {
    let trust = match trust {
        Trust::Sound => TrustV2::Sound,
        Trust::Unchecked => TrustV2::Unchecked,
        Trust::Stale => TrustV2::Stale,
        Trust::Doomed => TrustV2::Doomed,
        Trust::Spent => TrustV2::Spent,
        Trust::Torn => TrustV2::Torn,
        Trust::Consumed => TrustV2::Consumed,
    };
    let record = RecordV2 { lineage, as_of, version, stat: stat.map(Into::into), trust };
    match arrival {
        _ if is_linked => stored::encode(&(record, arrival, true)),
        0 => stored::encode(&record),
        _ => stored::encode(&(record, arrival)),
    }
}

pub fn decode(bytes: &[u8]) -> Result<Record> {
    let (RecordV2 { lineage, as_of, version, stat, trust }, rest) = postcard::take_from_bytes(bytes)?;
    let (arrival, rest) = if rest.is_empty() { (0, rest) } else { postcard::take_from_bytes(rest)? };
    let is_linked = !rest.is_empty() && stored::decode(rest)?;
    let trust = match trust {
        TrustV2::Sound => Trust::Sound,
        TrustV2::Unchecked => Trust::Unchecked,
        TrustV2::Stale => Trust::Stale,
        TrustV2::Doomed => Trust::Doomed,
        TrustV2::Spent => Trust::Spent,
        TrustV2::Torn => Trust::Torn,
        TrustV2::Consumed => Trust::Consumed,
    };
    Ok(Record { lineage, as_of, version, stat: stat.map(Into::into), trust, arrival, is_linked })
}
