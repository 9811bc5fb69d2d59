//! `pts history`. Reads the history in `DATA_DIR` itself, so it needs no daemon.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output::say;
use super::paths::under_data_dir;
use crate::config::Home;
use crate::daemon::open_data_dir;
use crate::history::{ListedVersion, history_start, kept_files, list_versions};
use crate::store::Tree;
use crate::wire::RelPath;

#[derive(clap::Args)]
pub(super) struct HistoryArguments {
    /// A file or a directory under DATA_DIR [default: all of it]
    path: Option<PathBuf>,
    /// Print it as JSON
    #[arg(long)]
    json: bool,
}

/// A day may have millions of versions, so each is printed as it is read.
fn each_version(tree: &Tree, top: &RelPath, mut show: impl FnMut(ListedVersion) -> Result<()>) -> Result<()> {
    list_versions(tree, top, &mut show)?;
    kept_files(tree, top)?.into_iter().try_for_each(show)
}

/// Each of a collector's directories has a history of its own. Returns the tree that has `path`, and the path in it.
fn replica_with(home: &Home, data_dir: Tree, path: RelPath) -> Result<(Tree, RelPath)> {
    let dirs = home.collected_dirs();
    if dirs.is_empty() {
        return Ok((data_dir, path));
    }
    let found = dirs.iter().find_map(|dir| Some((dir, dir.strip_from(path.as_bytes())?)));
    let (dir, inside) = found.context("this node is a collector; name one of its directories, or a path in one")?;
    Ok((Tree::open(&data_dir.location().join(dir.as_str()))?, RelPath::new(inside)?))
}

pub(super) fn run(home: &Home, HistoryArguments { path, json }: HistoryArguments) -> Result<()> {
    let config = home.config()?;
    let tree = open_data_dir(home, &config)?;
    let top = under_data_dir(tree.location(), path.as_slice())?.pop().unwrap_or_default();
    let (tree, top) = replica_with(home, tree, top)?;
    let since = history_start(&tree).context("cannot read the history; run this as ptsd's user, or as root")?;
    let since = since.map(|start| start.to_string());
    if json {
        say(format_args!(r#"{{"since": {}, "versions": ["#, serde_json::to_string(&since)?))?;
        let mut separator = ' ';
        each_version(&tree, &top, |version| {
            say(format_args!("{}{}", std::mem::replace(&mut separator, ','), serde_json::to_string(&version)?))
        })?;
        return say("]}");
    }
    match since {
        _ if config.is_master() => {
            say("this node is the master, and keeps no history of its own changes; ask a subordinate")?
        }
        Some(since) => say(format_args!("any moment since {since} can be restored"))?,
        None => say("this node has no history; only a subordinate keeps one, unless its KEEP_VERSIONS is none")?,
    }
    let row =
        |until: &str, fate: &str, size: &str, path: &str| say(format_args!("{until:<29}{fate:<13}{size:>14}  {path}"));
    let mut is_first = true;
    each_version(&tree, &top, |ListedVersion { path, until, fate, size, kept_as, .. }| {
        if std::mem::take(&mut is_first) {
            row("UNTIL", "THEN", "BYTES", "PATH")?;
        }
        row(&until, fate, &size.to_string(), &kept_as.unwrap_or(path))
    })
}
