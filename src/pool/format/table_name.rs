//! A table's name, which is checked both when it is typed and when it is read back. This file touches nothing outside.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::config::Invalid;

/// The limit for a library's name, and for a table's name within its library.
pub const MOST_NAME_BYTES: usize = 128;
const SET_ASIDE_INFIX: &str = "_recovered_";
/// A name that is set aside keeps so many bytes after its library, which leaves room for the infix and an id.
const SET_ASIDE_STEM_BYTES: usize = 100;

/// `LIBRARY.NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TableName(String);

/// Returns whether the text can be either half of a table's name.
pub fn is_valid_name(text: &str) -> bool {
    (1..=MOST_NAME_BYTES).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter))
}

impl TryFrom<String> for TableName {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        match text.split_once('.') {
            Some((library, name)) if is_valid_name(library) && is_valid_name(name) => Ok(Self(text)),
            _ => Err(Invalid(format!(
                "{:?} is not a table name; write LIBRARY.NAME, each of up to {MOST_NAME_BYTES} letters, digits, _ and -",
                format!("{text:.300}")
            ))),
        }
    }
}

impl FromStr for TableName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

impl TableName {
    pub fn library(&self) -> &str {
        self.0.split('.').next().unwrap_or_default()
    }

    /// Returns another name in the same library, for what a recovery finds in conflict with this table.
    pub fn set_aside(&self, id: impl fmt::Display) -> Self {
        let stem_end = self.0.floor_char_boundary(self.library().len() + SET_ASIDE_STEM_BYTES);
        Self(format!("{}{SET_ASIDE_INFIX}{id:.8}", &self.0[..stem_end]))
    }

    pub fn is_set_aside(&self) -> bool {
        self.0.contains(SET_ASIDE_INFIX)
    }
}
