//! Walks the sources of a copy, and says what should become of each path at the destination.

use std::collections::HashSet;
use std::sync::Arc;

use super::places::Item;
use crate::config::Patterns;
use crate::engine::source::{SourceFile, Submission};
use crate::store::{self, Doing, Found, Walk};
use crate::wire::control::{Action, Op};
use crate::wire::copy::Landing;
use crate::wire::{Kind, Meta, RelPath, hash};

/// The item and all under it that is not excluded, each directory before its entries.
pub(super) fn entries<'a>(item: &'a Item, exclude: &'a Patterns) -> impl Iterator<Item = store::Result<Found>> + 'a {
    let (mut walk, mut top) = (Walk::new(&item.tree), Some(Found { path: item.top.clone(), kind: item.kind }));
    walk.shows_reserved = !item.in_data_dir;
    let base = if item.contents { item.top.clone() } else { item.top.parent() };
    let wanted = move |found: &Found| {
        !found.path.as_bytes().starts_with(b".nzptstmp")
            && found
                .path
                .rebased(&base, &RelPath::ROOT)
                .is_none_or(|path| !exclude.matches(path.as_path(), found.kind == Kind::Dir))
    };
    std::iter::from_fn(move || {
        let found =
            top.take().filter(&wanted).map(Ok).or_else(|| walk.find(|found| found.as_ref().map_or(true, &wanted)))?;
        if let Ok(Found { path, kind: Kind::Dir }) = &found {
            walk.descend(path.clone());
        }
        Some(found)
    })
}

fn describe(item: &Item, Found { path, kind }: &Found) -> store::Result<(Action, Option<SourceFile>)> {
    if *kind == Kind::File {
        let (file, stat) = item.tree.open_file(path)?;
        return SourceFile::whole(Arc::new(file), stat, None, true)
            .map(|(file, action)| (action, Some(file)))
            .doing("read", path);
    }
    let meta = item.tree.stat(path)?.ok_or(rustix::io::Errno::NOENT).doing("look at", path)?.meta;
    Ok((
        if *kind == Kind::Dir {
            Action::Dir { meta }
        } else {
            Action::Symlink { meta, target: item.tree.read_link(path)? }
        },
        None,
    ))
}

/// Hands `take` each operation until it returns false. Returns the attributes for the sink's root.
pub(super) fn list(
    items: &[Item],
    exclude: &Patterns,
    landing: &Landing,
    mut take: impl FnMut(Submission) -> bool,
) -> Option<Meta> {
    let (mut root, mut taken) = (None, HashSet::new());
    for item in items {
        let name = if item.contents || !landing.is_dir { b"" } else { item.top.name() };
        let top = landing.path.join(name);
        for found in entries(item, exclude) {
            if let Ok(Found { path, kind: Kind::Special }) = &found {
                tracing::warn!("skipping {path}: FIFOs, sockets and devices are not copied");
                continue;
            }
            let from = found.as_ref().map_or_else(|error| error.path.clone(), |found| found.path.clone());
            let to = top.as_ref().ok().and_then(|top| from.rebased(&item.top, top));
            let (action, file, fault) = match (&to, found.and_then(|found| describe(item, &found))) {
                (_, Err(error)) => (Action::Nothing, None, Some(error.to_string())),
                (Some(to), Ok((Action::Dir { meta }, _))) if to.is_root() => {
                    root = Some(meta);
                    continue;
                }
                (Some(to), Ok((Action::File(_) | Action::Symlink { .. }, _)))
                    if items.len() > 1 && !taken.insert(hash(to.as_bytes())) =>
                {
                    (
                        Action::Nothing,
                        None,
                        Some(format!("an earlier source has a {to} too, which is the one that is copied")),
                    )
                }
                (Some(to), Ok((action, file))) if !to.is_reserved() => (action, file, None),
                (Some(_), _) => (
                    Action::Nothing,
                    None,
                    Some(format!("{from} cannot land at the top, where names that start with .nzpts are pts's own")),
                ),
                (None, _) => (Action::Nothing, None, Some(format!("{from} would get a path of over 4095 bytes"))),
            };

            let op = Op { path: to.unwrap_or(from), lineage: 0, may_replace: true, mark: 0, as_of: 0, action };
            if !take(Submission { op, file, fault }) {
                return None;
            }
        }
    }
    root
}
