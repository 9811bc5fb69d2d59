//! The secrets that nodes share: a set's key, and the key to one directory of a collector. Reads and writes key files.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::atomic_write::write_atomically;
use super::random::random;
use super::recipient::CollectedDir;
use super::values::lines;

const SET_PREFIX: &str = "pts-key-1:";
const DIR_PREFIX: &str = "pts-dir-key-1:";
const CURE: &str = "copy set.key from another node, or make one with `pts keygen`";

#[derive(Clone, PartialEq, Eq)]
pub struct SetKey(pub [u8; 32]);

impl SetKey {
    pub fn generate() -> Result<Self> {
        Ok(Self(random()?))
    }

    pub fn to_line(&self) -> String {
        format!("{SET_PREFIX}{}\n", hex::encode(self.0))
    }

    /// The set keys of a key file, which must have one.
    pub fn load(path: &Path) -> Result<Vec<Self>> {
        Ok(KeyFile::load(path)?.with_set_key(path)?.set)
    }
}

/// Lets a master replicate into one directory of a collector, and do nothing else there.
#[derive(Clone, PartialEq, Eq)]
pub struct DirKey {
    pub dir: CollectedDir,
    pub secret: [u8; 32],
}

impl DirKey {
    pub fn generate(dir: CollectedDir) -> Result<Self> {
        Ok(Self { dir, secret: random()? })
    }

    pub fn to_line(&self) -> String {
        format!("{DIR_PREFIX}{}:{}\n", self.dir, hex::encode(self.secret))
    }
}

/// The keys of one file, which has one on each line.
#[derive(Default)]
pub struct KeyFile {
    pub set: Vec<SetKey>,
    pub dirs: Vec<DirKey>,
}

impl KeyFile {
    fn add_line(&mut self, line: &str) -> Option<()> {
        let secret = |digits| hex::FromHex::from_hex(digits).ok();
        if let Some(rest) = line.strip_prefix(DIR_PREFIX) {
            let (dir, digits) = rest.split_once(':')?;
            self.dirs.push(DirKey { dir: dir.parse().ok()?, secret: secret(digits)? });
        } else {
            self.set.push(SetKey(secret(line.strip_prefix(SET_PREFIX)?)?));
        }
        Some(())
    }

    /// An error never quotes the file.
    pub fn load(path: &Path) -> Result<Self> {
        let shown = path.display();
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read the key file {shown}"))?;
        let mut keys = Self::default();
        for (number, line) in (1..).zip(lines(&text)) {
            let line = line.split('#').next().unwrap_or_default().trim();
            let line = line.trim_matches(['"', '\'']);
            ensure!(line.is_empty() || keys.add_line(line).is_some(), "{shown} line {number} is not a key; {CURE}");
        }
        Ok(keys)
    }

    /// Like `load`, for a file of a home.
    pub(super) fn load_private(path: &Path) -> Result<Self> {
        if path.metadata().is_ok_and(|found| found.mode() & 0o007 != 0) {
            bail!("{0} is open to every user; run `chmod 600 {0}`", path.display());
        }
        Self::load(path)
    }

    /// Fails unless the file, which is at `path`, has a set key.
    pub fn with_set_key(self, path: &Path) -> Result<Self> {
        let kind = if self.dirs.is_empty() { "key" } else { "set key" };
        ensure!(!self.set.is_empty(), "{} holds no {kind}; {CURE}", path.display());
        Ok(self)
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let text: String = self.set.iter().map(SetKey::to_line).chain(self.dirs.iter().map(DirKey::to_line)).collect();
        write_atomically(path, text.as_bytes(), 0o600)
    }
}
