//! Remembers the volumes that a replica or a worker's copies lie on. Looks at mount points, and writes one file in the
//! home.
//!
//! When a volume is not mounted, its mount point looks like a wiped disk, and refilling that would fill
//! the volume beneath. Another disk at the same mount point is no such case.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::stored;
use crate::config::{Home, write_atomically};
use crate::wire::{RelPath, printable};

/// A directory that is refilled when it is found empty.
#[derive(Clone, Copy)]
pub enum Refilled {
    DataDir,
    PoolDir,
}

impl Refilled {
    fn param(self) -> &'static str {
        match self {
            Self::DataDir => "DATA_DIR",
            Self::PoolDir => "POOL_DIR",
        }
    }

    fn file_in(self, home: &Home) -> PathBuf {
        home.state(match self {
            Self::DataDir => "volumes",
            Self::PoolDir => "pool-volumes",
        })
    }
}

#[derive(Serialize, Deserialize)]
enum VolumesFile {
    V1 { mount_points: Vec<Vec<u8>> },
}

pub struct KnownVolumes {
    refilled: Refilled,
    file: PathBuf,
    /// The refilled directory, without links.
    top: PathBuf,
    /// Absolute paths, each of which lies above `top` or under it.
    mount_points: Mutex<BTreeSet<PathBuf>>,
}

/// Whether `dir` is on another device than its parent. Mounts would mislead, because systemd makes a bind mount of
/// every directory that a service may write.
fn starts_a_volume(dir: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    dir.parent().is_some_and(|parent| device(dir).is_some_and(|own| Some(own) != device(parent)))
}

fn mount_point_of(dir: &Path) -> Option<&Path> {
    dir.ancestors().find(|level| starts_a_volume(level))
}

/// Resolves the links in as much of `dir` as exists. The rest is missing if it lay inside a volume that is not mounted.
fn without_links(dir: &Path) -> Option<PathBuf> {
    dir.ancestors().find_map(|level| Some(level.canonicalize().ok()?.join(dir.strip_prefix(level).ok()?)))
}

impl KnownVolumes {
    pub fn load(home: &Home, refilled: Refilled, dir: &Path) -> anyhow::Result<Self> {
        let file = refilled.file_in(home);
        let top = without_links(dir).with_context(|| format!("cannot open {}", dir.display()))?;
        let VolumesFile::V1 { mount_points } = match std::fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => VolumesFile::V1 { mount_points: Vec::new() },
            bytes => bytes.map_err(Into::into).and_then(|bytes| stored::decode(&bytes)).with_context(|| {
                let param = refilled.param();
                format!("cannot read {}; check that {param} is mounted, and run `pts accept-disk`", file.display())
            })?,
        };
        let mount_points = mount_points.into_iter().map(|bytes| PathBuf::from(OsString::from_vec(bytes)));
        // Mount points that are neither above nor under the directory belong to an earlier setting.
        let mount_points = mount_points.filter(|point| top.starts_with(point) || point.starts_with(&top)).collect();
        Ok(Self { refilled, file, top, mount_points: Mutex::new(mount_points) })
    }

    /// Whether the home has a record. It has none before the first session, or if an older release left it.
    pub fn are_recorded(home: &Home) -> bool {
        Refilled::DataDir.file_in(home).exists()
    }

    /// Forgets every volume, so that `pts accept-disk` takes the directories as they are now.
    pub fn forget_all(home: &Home) -> anyhow::Result<()> {
        let none = stored::encode(&VolumesFile::V1 { mount_points: Vec::new() });
        for refilled in [Refilled::DataDir, Refilled::PoolDir] {
            write_atomically(&refilled.file_in(home), &none, 0o644)?;
        }
        Ok(())
    }

    /// Fails if a volume that held the directory is not mounted.
    pub fn check(&self) -> Result<()> {
        let is_unmounted = |point: &&PathBuf| {
            let deepest = if point.starts_with(&self.top) { point } else { &self.top };
            !deepest.ancestors().take_while(|level| level.starts_with(point)).any(starts_a_volume)
        };
        let Some(point) = self.mount_points.lock().iter().find(is_unmounted).cloned() else { return Ok(()) };
        let param = self.refilled.param();
        let cause = format!(
            "the volume at {} is not mounted, and {param} would fill the one beneath; \
             mount it, or run `pts accept-disk` on that node to refill {param} where it is",
            printable(point.as_os_str().as_encoded_bytes())
        );
        Err(Error::new("write in", &RelPath::ROOT, io::Error::other(cause)).generalised())
    }

    fn change(&self, change: impl FnOnce(&mut BTreeSet<PathBuf>)) -> Result<()> {
        let mut known = self.mount_points.lock();
        let mut changed = known.clone();
        change(&mut changed);
        if changed != *known || !self.file.exists() {
            let mount_points = changed.iter().map(|point| point.as_os_str().as_encoded_bytes().into()).collect();
            write_atomically(&self.file, &stored::encode(&VolumesFile::V1 { mount_points }), 0o644).map_err(
                |error| {
                    Error::new("remember the volume of", &RelPath::ROOT, io::Error::other(format!("{error:#}")))
                        .generalised()
                },
            )?;
            *known = changed;
        }
        Ok(())
    }

    /// Remembers the volume that this directory is on.
    pub fn observe(&self, dir: &RelPath) -> Result<()> {
        let point = mount_point_of(&self.top.join(dir.as_path())).map(Path::to_owned);
        self.change(|known| known.extend(point))
    }

    /// Follows a rename, because mounts move with a directory above them that is renamed.
    pub fn follow_rename(&self, from: &RelPath, to: &RelPath) -> Result<()> {
        let old = self.top.join(from.as_path());
        let new = self.top.join(to.as_path());
        self.change(|known| {
            let moved: Vec<_> = known.extract_if(.., |point| point.starts_with(&old)).collect();
            let places = moved.iter().filter_map(|point| Some(new.join(point.strip_prefix(&old).ok()?)));
            known.extend(places.filter(|place| starts_a_volume(place)));
        })
    }
}
