//! The directory that holds one node's parameters, key, logs and state.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::{Config, ConfigFile, SetKey};

pub const DEFAULT_HOME: &str = "/opt/ibm/nzpts";
const FIRST_CONFIG: &str = "# Parameters of ptsd, one KEY=VALUE a line. `ptsconfigure -list` shows them all.\n";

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
        let existing = pool_dir.ancestors().find_map(|level| level.canonicalize().ok());
        let data_dir = self.data_dir(config).canonicalize().ok();
        anyhow::ensure!(
            !existing.zip(data_dir).is_some_and(|(existing, data_dir)| existing.starts_with(data_dir)),
            "POOL_DIR {} lies in DATA_DIR, where it would be replicated; choose a directory beside it",
            pool_dir.display()
        );
        Ok(())
    }

    /// Creates whatever is missing. Returns whether that included the key.
    pub fn init(&self, given: Option<Vec<SetKey>>) -> Result<bool> {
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
        make_dir(&self.0, &Config::default().data_dir, 0o755)?;
        if !has_key {
            let keys = given.map_or_else(|| SetKey::generate().map(|key| vec![key]), Ok)?;
            write_atomically(&self.key_path(), keys.iter().map(SetKey::to_line).collect::<String>().as_bytes(), 0o600)?;
        }
        Ok(!has_key)
    }

    pub fn make_dirs(&self) -> Result<()> {
        [("", 0o755), ("logs", 0o755), ("run", 0o755), ("state", 0o700)]
            .iter()
            .try_for_each(|(name, mode)| make_dir(&self.0, name.as_ref(), *mode))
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

    /// Changes `pts.conf`, one editor at a time. Nothing is saved unless the result is valid.
    pub fn edit_config(&self, edit: impl FnOnce(&mut ConfigFile) -> Result<()>) -> Result<Config> {
        let turn = File::open(&self.0).and_then(|dir| dir.lock().map(|()| dir));
        let mut file = self.config_file()?;
        let _turn = turn.with_context(|| format!("cannot lock {}", self.0.display()))?;
        edit(&mut file)?;
        let config = file.config()?;
        file.save()?;
        Ok(config)
    }

    pub fn keys(&self) -> Result<Vec<SetKey>> {
        let path = self.key_path();
        if fs::metadata(&path).is_ok_and(|found| found.mode() & 0o007 != 0) {
            bail!("{0} is open to every user; run `chmod 600 {0}`", path.display());
        }
        SetKey::load(&path)
    }

    /// This node's identity, made on first use.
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

/// What root makes in a home goes to the home's owner, who may be the service's user.
fn make_dir(home: &Path, name: &Path, mode: u32) -> Result<()> {
    let path = &home.join(name);
    let make = || {
        if path.is_dir() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(mode).create(path)?;
        if rustix::process::geteuid().is_root() && path != home {
            let owner = fs::metadata(path.join(".."))?;
            std::os::unix::fs::lchown(path, Some(owner.uid()), Some(owner.gid()))?;
        }
        std::io::Result::Ok(())
    };
    make().map_err(|error| {
        anyhow!(
            "cannot create {}: {error}; use --home or PTS_HOME to name a directory that you may write",
            path.display()
        )
    })
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| anyhow!("the kernel gave no random bytes"))?;
    Ok(bytes)
}

/// Replaces a small file so that a power cut leaves the old or the new one. An existing file keeps
/// its mode and owner, and a link to one stays a link.
pub fn write_atomically(path: &Path, bytes: &[u8], new_mode: u32) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let dir = path.parent().unwrap_or(Path::new("."));
        let mut temporary = tempfile::NamedTempFile::new_in(dir)?;
        temporary.write_all(bytes)?;
        let existing = fs::metadata(&path).ok();
        temporary
            .as_file()
            .set_permissions(Permissions::from_mode(existing.as_ref().map_or(new_mode, MetadataExt::mode)))?;
        if rustix::process::geteuid().is_root() {
            let owner = existing.map_or_else(|| fs::metadata(dir), Ok)?;
            std::os::unix::fs::fchown(&temporary, Some(owner.uid()), Some(owner.gid()))?;
        }
        temporary.as_file().sync_all()?;
        temporary.persist(&path)?;
        crate::io::sys::sync_dir(File::open(dir)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
