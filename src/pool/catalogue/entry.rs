//! One key and its value, as a catalogue gives them out. Touches nothing.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::pool::format::{Stored, Unreadable, decode};
use crate::wire::printable;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub key: String,
    /// In a list of changes, a delete has no value.
    #[serde(with = "serde_bytes")]
    pub value: Option<Vec<u8>>,
    /// The revision of the key's latest change.
    pub revision: i64,
}

impl Entry {
    pub fn decode<T: Stored>(&self) -> Result<Option<T>> {
        let Some(bytes) = &self.value else { return Ok(None) };
        match decode(bytes) {
            Ok(record) => Ok(Some(record)),
            Err(Unreadable::Damaged) => bail!(
                "the catalogue's record {} is unreadable; delete it, and run `pts pool recover`",
                printable(&self.key)
            ),
            Err(fault @ Unreadable::Newer { .. }) => {
                bail!("cannot read the catalogue's record {}: {fault}", printable(&self.key))
            }
        }
    }
}
