//! The source's half of `--delete`: tells the sink which paths exist, and which directories look wrongly empty.
//! Reads the sources and `/etc/fstab`.

use std::path::{Path, PathBuf};

use super::messages::{MirrorNote, Note};
use super::places::from_root;
use super::walk::Reached;
use crate::store::{Mount, Tree, Walk};
use crate::wire::{Kind, RelPath, fingerprint, printable};

const HASHES_PER_NOTE: usize = 4096;

/// Stands for a path that the source has. Two paths with one hash only make a file stay that should go.
pub(super) fn path_hash(path: &RelPath, is_entered: bool) -> [u8; 8] {
    fingerprint(&(path.as_bytes(), is_entered)).to_le_bytes()
}

/// The directories on which `/etc/fstab` has a file system that is not mounted.
fn bare_mount_points() -> Vec<PathBuf> {
    let table = std::fs::read_to_string("/etc/fstab").unwrap_or_default();
    let points = table.lines().filter(|line| !line.trim_start().starts_with('#'));
    let points = points.filter_map(|line| line.split_whitespace().nth(1).filter(|point| point.starts_with('/')));
    let mount = |dir: &Path| Mount::of(Tree::open_for_lookups(dir).ok()?.root()).ok();
    let is_bare = |point: &PathBuf| point.parent().is_some_and(|parent| mount(parent) == mount(point));
    points.filter_map(|point| Path::new(&point.replace(r"\040", " ")).canonicalize().ok()).filter(is_bare).collect()
}

pub(super) struct Mirror {
    bare_mount_points: Vec<PathBuf>,
    path_hashes: Vec<[u8; 8]>,
}

impl Mirror {
    pub fn new() -> Self {
        Self { bare_mount_points: bare_mount_points(), path_hashes: Vec::new() }
    }

    fn describe_top(&self, top: &Reached<'_>, to: &RelPath, notes: &mut Vec<MirrorNote>) {
        notes.push(MirrorNote::Top(to.clone()));
        let real = top.item.real_path().unwrap_or_default();
        let shown = |path: &Path| printable(path.components().as_path().as_os_str().as_encoded_bytes());
        for point in &self.bare_mount_points {
            let below =
                point.strip_prefix(&real).ok().and_then(|below| to.join(from_root(below).ok()?.as_bytes()).ok());
            if let Some(dir) = below.or_else(|| real.starts_with(point).then(|| to.clone())) {
                let why = format!("/etc/fstab has a file system at {} that is not mounted", shown(point));
                notes.push(MirrorNote::Suspect { dir, why });
            }
        }
        if Walk::everything(top.tree, top.path.clone()).all(|found| found.is_ok_and(|found| found.kind == Kind::Dir)) {
            notes.push(MirrorNote::Suspect {
                dir: to.clone(),
                why: format!("the source {} holds no file", shown(&real)),
            });
        }
    }

    /// What the sink is to hear of these entries, each with where it lands.
    pub fn notes_for<'a>(
        &mut self,
        entries: impl Iterator<Item = (&'a Reached<'a>, &'a RelPath)>,
        is_last: bool,
    ) -> Vec<Note> {
        let mut notes = Vec::new();
        for (found, to) in entries {
            self.path_hashes.push(path_hash(to, found.is_entered));
            if found.is_entered && found.name == found.item.name {
                self.describe_top(found, to, &mut notes);
            }
        }
        if is_last || self.path_hashes.len() >= HASHES_PER_NOTE {
            notes.push(MirrorNote::PathHashes(std::mem::take(&mut self.path_hashes)));
        }
        notes.into_iter().map(Note::Mirror).collect()
    }
}
