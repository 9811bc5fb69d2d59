//! A table's listing, as plain data: entries, one after another. After a merge, one listing may mix several formats.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Stored, StoredMeta, first_format};

first_format!(FirstEntry);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// A file of this size. The file's bytes follow those of the files before it in the table's data.
    File(u64),
    Dir,
    Symlink(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub struct StoredEntry {
    /// Names joined by `/`, from the table's top. The top itself is listed only if it has extended attributes.
    pub path: Vec<u8>,
    pub meta: StoredMeta,
    pub body: Body,
    /// The extended attributes by name. ACLs are among them, in Linux's encoding.
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Stored for StoredEntry {
    const FORMAT: u8 = 2;
    type Previous = FirstEntry;
}

/// Format 1 has no extended attributes.
#[derive(Serialize, Deserialize)]
pub struct FirstEntry {
    path: Vec<u8>,
    meta: StoredMeta,
    body: Body,
}

impl From<FirstEntry> for StoredEntry {
    fn from(FirstEntry { path, meta, body }: FirstEntry) -> Self {
        Self { path, meta, body, xattrs: BTreeMap::new() }
    }
}
