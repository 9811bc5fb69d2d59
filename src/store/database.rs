//! Opens a versioned redb file whose contents can be worked out again if it is damaged.

use std::ops::Bound;
use std::path::Path;

use anyhow::{Context, Result, bail};
use redb::{Database, DatabaseError, ReadableTable, StorageError, TableDefinition};

use crate::wire::RelPath;

/// Single numbers by name, among them the format version.
pub const NUMBERS: TableDefinition<'_, &str, u64> = TableDefinition::new("numbers");
const FORMAT: &str = "format";
/// redb's default is 1 GiB.
const CACHE_BYTES: usize = 32 << 20;

pub fn number(table: &impl ReadableTable<&'static str, u64>, name: &str) -> Result<u64> {
    Ok(table.get(name)?.map_or(0, |value| value.value()))
}

/// In a table keyed by path, the next keys that are `top` or lie under it.
pub fn page<V: redb::Value + 'static>(
    table: &impl ReadableTable<&'static [u8], V>,
    top: &RelPath,
    after: Option<&RelPath>,
    most: usize,
) -> Result<Vec<RelPath>> {
    let mut paths = Vec::new();
    if after.is_none() && table.get(top.as_bytes())?.is_some() {
        paths.push(top.clone());
    }
    let keys = top.descendant_keys();
    let after = after.map(RelPath::as_bytes).filter(|after| *after >= &keys.start[..] && *after < &keys.end[..]);
    let start = after.map_or(Bound::Included(&keys.start[..]), Bound::Excluded);
    for entry in table.range((start, Bound::Excluded(&keys.end[..])))?.take(most - paths.len()) {
        paths.push(RelPath::new(entry?.0.value())?);
    }
    Ok(paths)
}

thread_local! {
    static OPENING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether a panic on this thread is redb meeting a damaged file, which `open` recovers from.
pub fn is_opening() -> bool {
    OPENING.get()
}

fn is_damage(error: &DatabaseError) -> bool {
    match error {
        DatabaseError::DatabaseAlreadyOpen => false,
        DatabaseError::Storage(StorageError::Io(error)) => error.raw_os_error().is_none(),
        _ => true,
    }
}

pub fn open(path: &Path, format: u64) -> Result<Database> {
    let shown = path.display();
    let create = || Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).create(path);
    // Every page is checked on the way in, so that damage cannot surface later.
    OPENING.set(true);
    let opened = std::panic::catch_unwind(create);
    OPENING.set(false);
    let damage = match opened {
        Ok(Ok(database)) => return check_format(database, format).with_context(|| format!("cannot use {shown}")),
        Ok(Err(error)) if !is_damage(&error) => return Err(error).with_context(|| format!("cannot open {shown}")),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it cannot be parsed".into(),
    };
    tracing::warn!(
        "{shown} is damaged ({damage}); starting a new one, whose contents are worked out again from the files"
    );
    std::fs::remove_file(path).with_context(|| format!("cannot remove {shown}"))?;
    check_format(create().with_context(|| format!("cannot create {shown}"))?, format)
}

fn check_format(database: Database, format: u64) -> Result<Database> {
    let transaction = database.begin_write()?;
    let mut numbers = transaction.open_table(NUMBERS)?;
    match number(&numbers, FORMAT)? {
        0 => drop(numbers.insert(FORMAT, format)?),
        found if found == format => {}
        found => bail!("it has format {found} and this release reads format {format}; run the release that wrote it"),
    }
    drop(numbers);
    transaction.commit()?;
    Ok(database)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("index");
        drop(open(&path, 2).unwrap());
        assert!(format!("{:#}", open(&path, 1).unwrap_err()).contains("format 2 and this release reads format 1"));
        assert!(open(&path, 1).is_err() && open(&path, 2).is_ok());
    }
}
