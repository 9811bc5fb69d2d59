//! The ledger's records as they are stored. See [`stored`](crate::store::stored) for the rule.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Record, Trust};
use crate::store::stored::{self, StatV1};

pub const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
enum TrustV1 {
    Sound,
    Unchecked,
    Stale,
}

#[derive(Serialize, Deserialize)]
struct RecordV1 {
    lineage: u64,
    as_of: u64,
    version: u64,
    stat: Option<StatV1>,
    trust: TrustV1,
}

pub fn encode(&Record { lineage, as_of, version, stat, trust }: &Record) -> Vec<u8> {
    let trust = match trust {
        Trust::Sound => TrustV1::Sound,
        Trust::Unchecked => TrustV1::Unchecked,
        Trust::Stale => TrustV1::Stale,
    };
    stored::encode(&RecordV1 { lineage, as_of, version, stat: stat.map(Into::into), trust })
}

pub fn decode(bytes: &[u8]) -> Result<Record> {
    let RecordV1 { lineage, as_of, version, stat, trust } = stored::decode(bytes)?;
    let trust = match trust {
        TrustV1::Sound => Trust::Sound,
        TrustV1::Unchecked => Trust::Unchecked,
        TrustV1::Stale => Trust::Stale,
    };
    Ok(Record { lineage, as_of, version, stat: stat.map(Into::into), trust })
}
