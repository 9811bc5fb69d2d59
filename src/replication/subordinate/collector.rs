//! A collector's directories, each with a master and a state of its own. Makes their folders in `DATA_DIR` and in the home.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::{Subordinate, open_volumes};
use crate::config::{CollectedDir, Home};
use crate::store::{Tree, make_dirs};
use crate::telemetry::TransferLog;

const MOST_DIRS: usize = 1000;
/// In a directory's state: its key was revoked, and no master has come since.
const REVOKED: &str = "revoked";

pub struct Collector {
    home: Home,
    log: Arc<TransferLog>,
    dirs: RefCell<BTreeMap<CollectedDir, Rc<Subordinate>>>,
}

impl Collector {
    pub fn load(home: &Home, log: Arc<TransferLog>) -> Self {
        let collector = Self { home: home.clone(), log, dirs: RefCell::default() };
        for dir in home.collected_dirs() {
            collector.add(dir);
        }
        collector
    }

    fn add(&self, dir: CollectedDir) -> Rc<Subordinate> {
        let subordinate = Rc::new(Subordinate::new(self.home.for_collected(&dir), Some(dir.clone()), self.log.clone()));
        self.dirs.borrow_mut().insert(dir, subordinate.clone());
        subordinate
    }

    pub fn get(&self, dir: &CollectedDir) -> Option<Rc<Subordinate>> {
        self.dirs.borrow().get(dir).cloned()
    }

    pub fn all(&self) -> Vec<Rc<Subordinate>> {
        self.dirs.borrow().values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.dirs.borrow().len()
    }

    /// Fails if a master cannot have this directory. Errors are worded for that master's operator.
    pub fn check(&self, dir: &CollectedDir) -> Result<()> {
        let dirs = self.dirs.borrow();
        if let Some(other) = dirs.keys().find(|other| other.overlaps(dir)) {
            bail!("it collects into {other}, which overlaps {dir}; choose a directory beside that");
        }
        ensure!(dirs.len() < MOST_DIRS || dirs.contains_key(dir), "it has {MOST_DIRS} directories already");
        Ok(())
    }

    /// Begins a directory that passed `check`.
    pub fn create(&self, dir: &CollectedDir) -> Result<Rc<Subordinate>> {
        self.home.for_collected(dir).make_state_dir()?;
        Ok(self.add(dir.clone()))
    }

    /// Makes the directory in `DATA_DIR`, if it is missing. It blocks.
    pub fn prepare(home: &Home, data_dir: &Path, dir: &CollectedDir) -> Result<()> {
        Tree::open(data_dir)
            .with_context(|| format!("its DATA_DIR {} cannot be opened; create or mount it", data_dir.display()))?;
        open_volumes(home, data_dir)?;
        let _ = std::fs::remove_file(home.for_collected(dir).state(REVOKED));
        make_dirs(&data_dir.join(dir.as_str())).with_context(|| format!("it cannot create {dir} in its DATA_DIR"))
    }

    /// No master is expected in a directory whose key is revoked. It need not have had one.
    pub fn note_revoked(home: &Home, dir: &CollectedDir) {
        let _ = crate::config::write_atomically(&home.for_collected(dir).state(REVOKED), b"", 0o644);
    }

    pub fn is_revoked(dirs_home: &Home) -> bool {
        dirs_home.state(REVOKED).exists()
    }
}
