//! Lists the versions that a replica has lost, and the files in `.nzptskept`. Reads the disk.

use anyhow::Result;
use serde::Serialize;

use super::period::{Period, StepReader};
use super::step::{Change, Step};
use crate::store::{KEPT_DIR, Tree, Walk};
use crate::wire::{Kind, RelPath, Timestamp};

#[derive(Serialize)]
pub struct ListedVersion {
    pub path: String,
    /// When the version left its path. A restore at this time gives it.
    pub until: String,
    /// `overwritten`, `truncated`, `deleted` or `kept`.
    pub fate: &'static str,
    pub size: u64,
    pub mtime: String,
    /// Where a kept file is, under `DATA_DIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_as: Option<String>,
}

/// The earliest moment that can be restored.
pub fn history_start(tree: &Tree) -> Result<Option<Timestamp>> {
    Ok(Period::list(tree)?.iter().find(|period| !period.is_masters).map(|period| period.start))
}

/// `None` if the step lost no bytes under `top`.
fn listed(step: &Step, top: &RelPath) -> Option<ListedVersion> {
    let version = step.version().filter(|version| !version.is_prefix_of_next())?;
    let stat = version.stat();
    let shared_bytes: u64 = version.shared.iter().map(|piece| piece.end - piece.start).sum();
    let (path, fate) = match (&step.change, version.next) {
        (Change::Moved { to, .. }, _) => (to, "overwritten"),
        (_, None) => (&step.path, "deleted"),
        (_, Some(next)) if next.size == shared_bytes => (&step.path, "truncated"),
        (_, Some(_)) => (&step.path, "overwritten"),
    };
    let path = RelPath::new(path).ok().filter(|path| path.is_within(top) && stat.kind != Kind::Dir)?;
    Some(ListedVersion {
        path: path.to_string(),
        until: step.time().to_string(),
        fate,
        size: stat.size,
        mtime: stat.meta.mtime.to_string(),
        kept_as: None,
    })
}

/// Hands `show` each version at or under `top`, oldest first.
pub fn list_versions(tree: &Tree, top: &RelPath, mut show: impl FnMut(ListedVersion) -> Result<()>) -> Result<()> {
    for period in Period::list(tree)? {
        let mut reader = match StepReader::open(tree, period) {
            // The period has just expired.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        while let Some(next) = reader.next_step()? {
            listed(&next.step, top).map_or(Ok(()), &mut show)?;
        }
    }
    Ok(())
}

/// The files in `.nzptskept` that came from at or under `top`, oldest first.
pub fn kept_files(tree: &Tree, top: &RelPath) -> Result<Vec<ListedVersion>> {
    let mut files = Vec::new();
    for found in Walk::everything(tree, RelPath::new(KEPT_DIR)?) {
        let place = found?.path;
        // The first two names are the directory's and the time's.
        let path = RelPath::new(place.names().skip(2).collect::<Vec<_>>().join(&b'/'))?;
        if let Some(stat) = tree.stat(&place)?.filter(|stat| stat.kind != Kind::Dir && path.is_within(top)) {
            files.push(ListedVersion {
                path: path.to_string(),
                until: stat.ctime.to_string(),
                fate: "kept",
                size: stat.size,
                mtime: stat.meta.mtime.to_string(),
                kept_as: Some(place.to_string()),
            });
        }
    }
    files.sort_by(|one, other| one.until.cmp(&other.until));
    Ok(files)
}
