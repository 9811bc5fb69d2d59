//! The secret that the nodes of one replication set share. Reads key files.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::random::random;
use super::values::lines;

const PREFIX: &str = "pts-key-1:";

#[derive(Clone, PartialEq, Eq)]
pub struct SetKey(pub [u8; 32]);

impl SetKey {
    pub fn generate() -> Result<Self> {
        Ok(Self(random()?))
    }

    pub fn to_line(&self) -> String {
        format!("{PREFIX}{}\n", hex::encode(self.0))
    }

    /// Reads a key file, which has one key on each line and at least one. An error never quotes the file.
    pub fn load(path: &Path) -> Result<Vec<Self>> {
        let shown = path.display();
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read the key file {shown}"))?;
        let mut keys = Vec::new();
        for (number, line) in (1..).zip(lines(&text)) {
            let line = line.split('#').next().unwrap_or_default().trim();
            if line.is_empty() {
                continue;
            }
            match line.strip_prefix(PREFIX).and_then(|digits| hex::FromHex::from_hex(digits).ok()) {
                Some(bytes) => keys.push(Self(bytes)),
                None => bail!(
                    "{shown} line {number} is not a key; copy set.key from another node, or make one with `pts keygen`"
                ),
            }
        }
        if keys.is_empty() {
            bail!("{shown} holds no key; copy set.key from another node, or make one with `pts keygen`");
        }
        Ok(keys)
    }
}
