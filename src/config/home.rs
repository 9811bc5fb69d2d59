//! The directory that holds one node's parameters, key, logs and state. Reads and writes files in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::atomic_write::write_atomically;
use super::effective::Config;
use super::file::ConfigFile;
use super::key::SetKey;
use super::random::random;

pub const DEFAULT_HOME: &str = "/opt/ibm/nzpts";
/// A parameter that is not set has IBM's default, and those suit no long link.
const FIRST_CONFIG: &str = "\
# Parameters of ptsd, one KEY=VALUE a line. `ptsconfigure -list` shows them all.
COMPRESSION_LEVEL=AUTO
SENDER_THREADS=AUTO
";

/// Where the key of a home came from, after [`Home::init`].
pub enum KeyOutcome {
    Kept,
    Given,
    Generated,
}

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path).with_context(|| format!("{path:?} cannot be a home"))?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn config_path(&self) -> PathBuf {
        self.0.join("pts.conf")
    }

    pub fn key_path(&self) -> PathBuf {
        self.0.join("set.key")
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.0.join("logs").join(name)
    }

    pub fn run_dir(&self) -> PathBuf {
        self.0.join("run")
    }

    pub fn state(&self, name: &str) -> PathBuf {
        self.0.join("state").join(name)
    }

    pub fn data_dir(&self, config: &Config) -> PathBuf {
        self.0.join(&config.data_dir)
    }

    pub fn pool_dir(&self, config: &Config) -> PathBuf {
        self.0.join(&config.pool.dir)
    }

    pub fn check_pool_dir(&self, config: &Config) -> Result<()> {
        let pool_dir = self.pool_dir(config);
        if let Some(existing) = pool_dir.ancestors().find_map(|level| level.canonicalize().ok())
            && let Ok(data_dir) = self.data_dir(config).canonicalize()
            && existing.starts_with(data_dir)
        {
            bail!(
                "POOL_DIR {} lies in DATA_DIR, where it would be replicated; choose a directory beside it",
                pool_dir.display()
            );
        }
        Ok(())
    }

    /// Creates whatever is missing of the home.
    pub fn init(&self, given: Option<Vec<SetKey>>) -> Result<KeyOutcome> {
        let has_key = self.key_path().exists();
        if has_key
            && let Some(given) = &given
            && SetKey::load(&self.key_path())? != *given
        {
            bail!(
                "{} holds a different key, which is never replaced; to change it, copy the other over it and run `ptsconfigure -reload`",
                self.key_path().display()
            );
        }
        self.make_dirs()?;
        if !self.config_path().exists() {
            write_atomically(&self.config_path(), FIRST_CONFIG.as_bytes(), 0o644)?;
        }
        self.make_dir(Config::default().data_dir, 0o755)?;
        if has_key {
            Ok(KeyOutcome::Kept)
        } else if let Some(given) = given {
            self.save_keys(&given)?;
            Ok(KeyOutcome::Given)
        } else {
            self.save_keys(&[SetKey::generate()?])?;
            Ok(KeyOutcome::Generated)
        }
    }

    fn save_keys(&self, keys: &[SetKey]) -> Result<()> {
        let text: String = keys.iter().map(SetKey::to_line).collect();
        write_atomically(&self.key_path(), text.as_bytes(), 0o600)
    }

    pub fn make_dirs(&self) -> Result<()> {
        self.make_dir("", 0o755)?;
        self.make_dir("logs", 0o755)?;
        self.make_dir("run", 0o755)?;
        self.make_dir("state", 0o700)
    }

    /// What root makes in a home goes to the home's owner, who may be the service's user.
    fn make_dir(&self, name: impl AsRef<Path>, mode: u32) -> Result<()> {
        let path = self.0.join(name);
        if path.is_dir() {
            return Ok(());
        }
        let make = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(mode).create(&path)?;
            if rustix::process::geteuid().is_root() && path != self.0 {
                let owner = fs::metadata(path.join(".."))?;
                std::os::unix::fs::lchown(&path, Some(owner.uid()), Some(owner.gid()))?;
            }
            Ok(())
        };
        let cure = "use --home or PTS_HOME to name a directory that you may write";
        make().map_err(|error| anyhow!("cannot create {}: {error}; {cure}", path.display()))
    }

    pub fn config_file(&self) -> Result<ConfigFile> {
        if matches!(self.key_path().try_exists(), Ok(false)) {
            bail!(
                "{} is not a pts home: it has no set.key; name yours with PTS_HOME or --home, or make one with `ptsconfigure -init`",
                self.0.display()
            );
        }
        ConfigFile::load(&self.config_path())
    }

    /// Reads the parameters from `pts.conf`.
    pub fn config(&self) -> Result<Config> {
        Ok(self.config_file()?.config()?)
    }

    /// Changes `pts.conf`, one editor at a time. Nothing is saved unless the result is valid.
    pub fn edit_config(&self, edit: impl FnOnce(&mut ConfigFile) -> Result<()>) -> Result<()> {
        // The lock comes before the read, but its error comes after, because a missing home has a clearer one.
        let lock = File::open(&self.0).and_then(|dir| dir.lock().map(|()| dir));
        let mut file = self.config_file()?;
        let _lock = lock.with_context(|| format!("cannot lock {}", self.0.display()))?;
        edit(&mut file)?;
        file.config()?;
        file.save()
    }

    pub fn keys(&self) -> Result<Vec<SetKey>> {
        let path = self.key_path();
        if fs::metadata(&path).is_ok_and(|found| found.mode() & 0o007 != 0) {
            bail!("{0} is open to every user; run `chmod 600 {0}`", path.display());
        }
        SetKey::load(&path)
    }

    /// Returns this node's identity, and makes one on first use.
    pub fn node_id(&self) -> Result<String> {
        let path = self.state("node.id");
        match fs::read_to_string(&path) {
            Ok(id) if !id.trim().is_empty() => Ok(id.trim().into()),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot read {}", path.display()))
            }
            _ => {
                let id = hex::encode(random::<16>()?);
                write_atomically(&path, format!("{id}\n").as_bytes(), 0o644)?;
                Ok(id)
            }
        }
    }
}
