//! All that travels with a file or a directory besides its bytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Hash, Meta, Stat};

/// Extended attributes by name. ACLs are among them, in the kernel's encoding.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub meta: Meta,
    pub xattrs: Xattrs,
    /// The directory above has a default ACL, which travels too. That ACL is not the destination's
    /// own, so inheriting it would grant access that the source does not.
    pub under_default_acl: bool,
}

impl From<Meta> for Attributes {
    fn from(meta: Meta) -> Self {
        Self { meta, ..Self::default() }
    }
}

/// [`Attributes`] in a fixed size, with a fingerprint for each kind of extended attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outline {
    pub meta: Meta,
    pub under_default_acl: bool,
    pub access_acl: u64,
    pub default_acl: u64,
    pub user_xattrs: u64,
}

/// All that two nodes compare of one path.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub stat: Stat,
    pub outline: Outline,
    /// The hash of a range, or of a link's target. `None` if the file ends before the range does.
    pub hash: Option<Hash>,
}
