//! The directory that holds one node's parameters, key, logs and state. Reads and writes files in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::atomic_write::write_atomically;
use super::effective::Config;
use super::file::ConfigFile;
use super::key::{DirKey, KeyFile, SetKey};
use super::random::random;
use super::recipient::CollectedDir;

pub const DEFAULT_HOME: &str = "/opt/ibm/nzpts";
/// A parameter that is not set has IBM's default, and those suit no long link.
const FIRST_CONFIG: &str = "\
# Parameters of ptsd, one KEY=VALUE a line. `ptsconfigure -list` shows them all.
COMPRESSION_LEVEL=AUTO
SENDER_THREADS=AUTO
";

/// Under `state`, a collector has a folder here for each of its directories.
const COLLECTED: &str = "collected";

/// Where the key of a home came from, after [`Home::init`].
pub enum KeyOutcome {
    Kept,
    Given,
    /// From the first home, by an instance.
    Inherited,
    Generated,
}

#[derive(Clone, Debug)]
pub struct Home {
    path: PathBuf,
    state_dir: PathBuf,
}

impl Home {
    pub fn new(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).with_context(|| format!("{path:?} cannot be a home"))?;
        Ok(Self { state_dir: path.join("state"), path })
    }

    /// The same home, with the state of one of a collector's directories in place of its own.
    pub fn for_collected(&self, dir: &CollectedDir) -> Self {
        Self { path: self.path.clone(), state_dir: self.state(COLLECTED).join(dir.as_str().replace('/', "+")) }
    }

    /// The directories that masters have replicated into.
    pub fn collected_dirs(&self) -> Vec<CollectedDir> {
        let folders = self.state(COLLECTED).read_dir().into_iter().flatten().flatten();
        folders.filter_map(|folder| folder.file_name().to_str()?.replace('+', "/").parse().ok()).collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn config_path(&self) -> PathBuf {
        self.path.join("pts.conf")
    }

    pub fn key_path(&self) -> PathBuf {
        self.path.join("set.key")
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.path.join("logs").join(name)
    }

    pub fn run_dir(&self) -> PathBuf {
        self.path.join("run")
    }

    pub fn state(&self, name: &str) -> PathBuf {
        self.state_dir.join(name)
    }

    pub fn data_dir(&self, config: &Config) -> PathBuf {
        self.path.join(&config.data_dir)
    }

    pub fn pool_dir(&self, config: &Config) -> PathBuf {
        self.path.join(&config.pool.dir)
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

    /// Creates whatever is missing of the home. A new instance gets the first home's set keys, unless some are given.
    pub fn init(&self, given: KeyFile) -> Result<KeyOutcome> {
        let own = self.key_path().exists().then(|| KeyFile::load(&self.key_path())).transpose()?;
        if own.as_ref().is_some_and(|own| !given.set.is_empty() && own.set != given.set) {
            bail!(
                "{} holds a different key, which is never replaced; to change it, copy the other over it and run `ptsconfigure -reload`",
                self.key_path().display()
            );
        }
        let first = self.first_home();
        // Instances are set up one at a time, so that two cannot choose the same port.
        let _lock =
            first.as_ref().map(|first| first.make_dir("instances", 0o755).and_then(|()| first.lock())).transpose()?;
        if let Some(first) = &first {
            first.make_dir(&self.path, 0o755)?;
        }
        self.make_dirs()?;
        let is_new = own.is_none();
        if !self.config_path().exists() {
            write_atomically(&self.config_path(), FIRST_CONFIG.as_bytes(), 0o644)?;
        }
        self.make_dir(Config::default().data_dir, 0o755)?;
        let (mut keys, outcome) = match (own, first.filter(|first| first.key_path().exists())) {
            (Some(own), _) => (own, KeyOutcome::Kept),
            _ if !given.set.is_empty() => (KeyFile { set: given.set, dirs: Vec::new() }, KeyOutcome::Given),
            (None, Some(first)) => (KeyFile { set: first.keys()?.set, dirs: Vec::new() }, KeyOutcome::Inherited),
            (None, None) => (KeyFile { set: vec![SetKey::generate()?], dirs: Vec::new() }, KeyOutcome::Generated),
        };
        let added: Vec<_> = given.dirs.into_iter().filter(|key| !keys.dirs.contains(key)).collect();
        if is_new || !added.is_empty() {
            keys.dirs.splice(..0, added);
            keys.save(&self.key_path())?;
        }
        if let Some(name) = self.instance_name().filter(|_| is_new) {
            self.assign_port(name)?;
        }
        Ok(outcome)
    }

    fn lock(&self) -> Result<File> {
        let lock = File::open(&self.path).and_then(|dir| dir.lock().map(|()| dir));
        lock.with_context(|| format!("cannot lock {}", self.path.display()))
    }

    pub fn make_dirs(&self) -> Result<()> {
        self.make_dir("", 0o755)?;
        self.make_dir("logs", 0o755)?;
        self.make_dir("run", 0o755)?;
        self.make_state_dir()
    }

    /// The directory is durable, because its loss would let any master in.
    pub fn make_state_dir(&self) -> Result<()> {
        let missing: Vec<_> = self.state_dir.ancestors().take_while(|level| !level.exists()).collect();
        for level in missing.into_iter().rev() {
            self.make_dir(level, 0o700)?;
            crate::io::sys::sync_dir(File::open(level.join(".."))?)?;
        }
        Ok(())
    }

    /// What root makes in a home goes to the home's owner, who may be the service's user.
    fn make_dir(&self, name: impl AsRef<Path>, mode: u32) -> Result<()> {
        let path = self.path.join(name);
        if path.is_dir() {
            return Ok(());
        }
        let make = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(mode).create(&path)?;
            if rustix::process::geteuid().is_root() && path != self.path {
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
                self.path.display()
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
        let lock = self.lock();
        let mut file = self.config_file()?;
        let _lock = lock?;
        edit(&mut file)?;
        file.config()?;
        file.save()
    }

    /// The set keys, and the keys that collectors have granted this node.
    pub fn keys(&self) -> Result<KeyFile> {
        KeyFile::load_private(&self.key_path())?.with_set_key(&self.key_path())
    }

    pub fn granted_keys_path(&self) -> PathBuf {
        self.path.join("granted.keys")
    }

    /// The keys that this node, as a collector, has granted.
    pub fn granted_keys(&self) -> Result<Vec<DirKey>> {
        let path = self.granted_keys_path();
        Ok(if path.exists() { KeyFile::load_private(&path)?.dirs } else { Vec::new() })
    }

    /// Changes the granted keys, one editor at a time.
    pub fn edit_granted_keys(&self, edit: impl FnOnce(&mut Vec<DirKey>) -> Result<()>) -> Result<()> {
        self.config_file()?;
        let _lock = self.lock()?;
        let mut dirs = self.granted_keys()?;
        edit(&mut dirs)?;
        KeyFile { set: Vec::new(), dirs }.save(&self.granted_keys_path())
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
