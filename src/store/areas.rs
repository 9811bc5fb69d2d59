//! Finds the staging directory for each file, so that publishing it is one rename. Makes and removes those directories
//! on disk.
//!
//! The staging directory at the top serves the top's own mount. Each mount further down gets a nested one, which is
//! there only while it holds something, because it lies among the user's files. A *host* is the directory that a
//! staging directory is in.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::error::{Doing, Result};
use super::staging::{Owner, Staged, Staging};
use super::trays::{TrayLoan, Trays};
use super::tree::Tree;
use super::volume::Mount;
use crate::wire::RelPath;

/// For fewer files, making and removing a tray costs more than it saves.
const LEAST_FILES_FOR_TRAY: usize = 16;

/// The answer to the latest question, because files tend to arrive directory by directory.
struct LatestHost {
    dir: RelPath,
    host: RelPath,
}

pub struct StagingAreas {
    tree: Tree,
    owner: Owner,
    /// The top's staging directory, or an error if the top is closed to us. Directories further down may still be open.
    top: Result<Staging>,
    /// The nested staging directories, by host. The lock is held shared while an entry is made in one.
    nested: RwLock<HashMap<RelPath, Staging>>,
    latest: Mutex<Option<LatestHost>>,
    /// Only the top's staging directory has trays, because a nested one must be empty as soon as its files are published.
    trays: Trays,
}

impl StagingAreas {
    pub fn open(tree: &Tree, owner: Owner) -> Self {
        Self {
            tree: tree.clone(),
            owner,
            top: Staging::open(tree, owner),
            nested: RwLock::default(),
            latest: Mutex::default(),
            trays: Trays::default(),
        }
    }

    /// For one thread that is about to stage up to `count` temporary files.
    pub fn stager(&self, count: usize) -> Stager<'_> {
        Stager { areas: self, wants_tray: count >= LEAST_FILES_FOR_TRAY, tray: None, served_dir: None }
    }

    pub fn top(&self) -> Result<&Staging> {
        self.top.as_ref().map_err(Clone::clone)
    }

    /// The directories on the way to `path` that are on the mount where it lands, highest first.
    fn hosts_for(&self, path: &RelPath) -> Result<Vec<RelPath>> {
        let (nearest, dir) = self.tree.nearest_dir_above(path)?;
        let mount = Mount::of(dir).doing("look at", &nearest)?;
        if self.top.is_ok() && mount == Mount::of(self.tree.root()).doing("look at", &RelPath::ROOT)? {
            return Ok(vec![RelPath::ROOT]);
        }
        let is_on_it = |level: &RelPath| self.tree.dir(level).is_ok_and(|dir| Mount::of(dir).ok() == Some(mount));
        let mut hosts: Vec<_> = nearest.ancestry().take_while(is_on_it).collect();
        hosts.reverse();
        Ok(hosts)
    }

    fn open_nested(&self, host: &RelPath) -> Result<()> {
        if !self.nested.read().contains_key(host) {
            let mut nested = self.nested.write();
            if !nested.contains_key(host) {
                nested.insert(host.clone(), Staging::open_in(&self.tree, host, self.owner)?);
            }
        }
        Ok(())
    }

    /// The first of the hosts that takes a staging directory. Failing that, a file is staged at the top and copied.
    fn host_for(&self, path: &RelPath) -> Result<RelPath> {
        let parent = path.parent();
        if let Some(latest) = &*self.latest.lock()
            && latest.dir == parent
        {
            return Ok(latest.host.clone());
        }
        let hosts = self.hosts_for(path)?;
        let host = hosts.into_iter().find(|host| host.is_root() || self.open_nested(host).is_ok()).unwrap_or_default();
        *self.latest.lock() = Some(LatestHost { dir: parent, host: host.clone() });
        Ok(host)
    }

    /// Runs `make` on the staging directory for the file at `path`.
    pub fn stage<T>(&self, path: &RelPath, make: impl FnOnce(&Staging) -> Result<T>) -> Result<T> {
        let host = self.host_for(path)?;
        if host.is_root() {
            return make(self.top()?);
        }
        loop {
            if let Some(staging) = self.nested.read().get(&host) {
                return make(staging);
            }
            self.open_nested(&host)?;
        }
    }

    /// Takes charge of what an earlier session left in `dir`, so that it can be reclaimed.
    pub fn adopt_leftovers_in(&self, dir: &RelPath) {
        if Staging::exists_in(&self.tree, dir, self.owner) {
            let _ = self.open_nested(dir);
        }
    }

    /// The directories that hold a nested staging directory now.
    pub fn hosts(&self) -> Vec<RelPath> {
        self.nested.read().keys().cloned().collect()
    }

    /// Removes the nested staging directories that are empty.
    pub fn tidy(&self) {
        *self.latest.lock() = None;
        if let Some(mut nested) = self.nested.try_write().filter(|nested| !nested.is_empty()) {
            nested.retain(|_, staging| !staging.try_remove(&self.tree));
        }
    }

    /// Removes partial files that nobody has touched for `idle`.
    pub fn reclaim(&self, idle: Duration) {
        for staging in self.top.iter().chain(self.nested.read().values()) {
            staging.reclaim(idle);
        }
        self.tidy();
    }

    /// Removes every empty staging directory, at the end of a copy into a directory that is not a `DATA_DIR`.
    pub fn remove_if_empty(&self) {
        for staging in self.top.iter().chain(self.nested.read().values()) {
            staging.remove_if_empty(&self.tree);
        }
    }

    pub fn is_in_place(&self) -> bool {
        self.top.iter().all(Staging::is_in_place)
    }
}

/// Stages one thread's run of temporary files, in a tray if they are many.
pub struct Stager<'a> {
    areas: &'a StagingAreas,
    wants_tray: bool,
    tray: Option<Arc<TrayLoan>>,
    /// The latest directory that was found to be served by the top's staging directory.
    served_dir: Option<RelPath>,
}

impl Stager<'_> {
    /// An empty file that is removed unless it is published.
    pub fn temporary(&mut self, path: &RelPath, mode: u32) -> Result<Staged> {
        // A tray only saves time, so after any fault the staging directory itself is tried.
        match self.tray_for(path).and_then(|tray| tray.temporary(path, mode).ok()) {
            Some(staged) => Ok(staged),
            None => self.areas.stage(path, |area| area.temporary_with_mode(path, mode)),
        }
    }

    fn tray_for(&mut self, path: &RelPath) -> Option<&Arc<TrayLoan>> {
        if !self.wants_tray {
            return None;
        }
        let dir = Some(path.parent());
        if self.served_dir != dir {
            self.areas.host_for(path).ok().filter(RelPath::is_root)?;
            self.served_dir = dir;
        }
        if self.tray.is_none() {
            self.tray = self.areas.trays.lend(self.areas.top().ok()?).ok();
            self.wants_tray = self.tray.is_some();
        }
        self.tray.as_ref()
    }
}
