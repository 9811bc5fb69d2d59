//! A table's listing: these entries, one after another.

use serde::{Deserialize, Serialize};

use super::{Meta, first_format};

first_format!(Entry);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// With its size. Its bytes follow those of the files before it in the data stream.
    File(u64),
    Dir,
    Symlink(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// Names joined by `/`, from the table's top.
    pub path: Vec<u8>,
    pub meta: Meta,
    pub body: Body,
}
