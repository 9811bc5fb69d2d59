//! Opens a versioned redb file: migrates an older one, refuses a newer one, and sets a damaged one aside. Touches the
//! disk, and reads the clock to name what it sets aside.

use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use redb::{Database, DatabaseError, ReadableTable, StorageError, TableDefinition, WriteTransaction};

use crate::wire::RelPath;

/// Single numbers by name, among them the format version.
pub const NUMBERS: TableDefinition<'_, &str, u64> = TableDefinition::new("numbers");
const FORMAT: &str = "format";
/// redb's default cache of 1 GiB is too much to take from the host.
const CACHE_BYTES: usize = 32 << 20;

/// Reads one of the [`NUMBERS`]. A number that was never written is 0.
pub fn number(table: &impl ReadableTable<&'static str, u64>, name: &str) -> Result<u64> {
    Ok(table.get(name)?.map_or(0, |value| value.value()))
}

/// In a table keyed by path, the next rows whose key is `top` or lies under it. `read` takes each one's value.
pub fn page<V: redb::Value + 'static, T>(
    table: &impl ReadableTable<&'static [u8], V>,
    top: &RelPath,
    after: Option<&RelPath>,
    most: usize,
    read: impl Fn(V::SelfType<'_>) -> Result<T>,
) -> Result<Vec<(RelPath, T)>> {
    let mut rows = Vec::new();
    if after.is_none()
        && let Some(value) = table.get(top.as_bytes())?
    {
        rows.push((top.clone(), read(value.value())?));
    }
    let keys = top.descendant_keys();
    let after = after.map(RelPath::as_bytes).filter(|after| *after >= &keys.start[..] && *after < &keys.end[..]);
    let start = after.map_or(Bound::Included(&keys.start[..]), Bound::Excluded);
    for entry in table.range((start, Bound::Excluded(&keys.end[..])))?.take(most - rows.len()) {
        let (key, value) = entry?;
        rows.push((RelPath::new(key.value())?, read(value.value())?));
    }
    Ok(rows)
}

thread_local! {
    static OPENING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether a panic on this thread is redb meeting a damaged file, which `open` recovers from.
pub fn is_opening() -> bool {
    OPENING.get()
}

/// The version of redb's own file format, if that is why it cannot be opened.
fn foreign_version(error: &DatabaseError) -> Option<u8> {
    match error {
        DatabaseError::UpgradeRequired(version) => Some(*version),
        // redb reports a version from its future as corruption, and only the words tell them apart.
        DatabaseError::Storage(StorageError::Corrupted(message)) => {
            message.strip_prefix("Expected file format version")?.rsplit(' ').next()?.parse().ok()
        }
        _ => None,
    }
}

fn is_damage(error: &DatabaseError) -> bool {
    match error {
        DatabaseError::Storage(StorageError::Io(error)) => error.raw_os_error().is_none(),
        DatabaseError::Storage(StorageError::Corrupted(_)) => true,
        _ => false,
    }
}

/// Gives a damaged file a name that nothing else has.
fn set_aside(path: &Path) -> std::io::Result<PathBuf> {
    let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string().replace(['-', ':'], "");
    let place = path.with_added_extension(format!("damaged-{time}"));
    std::fs::rename(path, &place)?;
    Ok(place)
}

/// Opens a file that has had only this one format.
pub fn open(path: &Path, format: u64) -> Result<Database> {
    open_migrating(path, format, |found, _| bail!("no release wrote format {found}"))
}

/// Opens a file that may be older. `migrate` is given the older format, and brings the contents up to `format` in the
/// same transaction.
pub fn open_migrating(
    path: &Path,
    format: u64,
    migrate: impl FnOnce(u64, &WriteTransaction) -> Result<()>,
) -> Result<Database> {
    let database = open_undamaged(path)?;
    update_format(&database, format, migrate).with_context(|| format!("cannot use {}", path.display()))?;
    Ok(database)
}

fn open_undamaged(path: &Path) -> Result<Database> {
    let shown = path.display();
    let create = || Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).create(path);
    // Every page is checked on the way in, so that damage cannot surface later.
    OPENING.set(true);
    let opened = std::panic::catch_unwind(create);
    OPENING.set(false);
    let damage = match opened {
        Ok(Ok(database)) => return Ok(database),
        Ok(Err(error)) => match foreign_version(&error) {
            Some(version) => bail!(
                "cannot use {shown}: it is in redb's file format {version}, which this release does not read; \
                 run the release that wrote it"
            ),
            None if is_damage(&error) => error.to_string(),
            None => return Err(error).with_context(|| format!("cannot open {shown}")),
        },
        Err(_) => "it cannot be parsed".into(),
    };
    let place = set_aside(path).with_context(|| format!("{shown} is damaged ({damage}), and cannot be moved aside"))?;
    tracing::warn!(
        "{shown} is damaged ({damage}), and is now {}; the contents of a new one are worked out from the files",
        place.display()
    );
    create().with_context(|| format!("cannot create {shown}"))
}

fn update_format(
    database: &Database,
    format: u64,
    migrate: impl FnOnce(u64, &WriteTransaction) -> Result<()>,
) -> Result<()> {
    let transaction = database.begin_write()?;
    let found = number(&transaction.open_table(NUMBERS)?, FORMAT)?;
    if found > format {
        bail!("it has format {found} and this release reads format {format}; run the release that wrote it");
    }
    if found != 0 && found < format {
        migrate(found, &transaction).with_context(|| format!("cannot bring it from format {found} to {format}"))?;
    }
    transaction.open_table(NUMBERS)?.insert(FORMAT, format)?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("index");
        open(&path, 2).unwrap();
        assert!(format!("{:#}", open(&path, 1).unwrap_err()).contains("format 2 and this release reads format 1"));
        assert!(open(&path, 1).is_err() && open(&path, 2).is_ok());
    }

    #[test]
    fn another_format_of_redb_is_refused_and_left_alone() {
        // The first byte of each of the header's two commit slots.
        const VERSION_OFFSETS: [usize; 2] = [64, 192];
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("index");
        open(&path, 1).unwrap();
        for version in [2, 9] {
            let mut bytes = std::fs::read(&path).unwrap();
            for offset in VERSION_OFFSETS {
                bytes[offset] = version;
            }
            std::fs::write(&path, &bytes).unwrap();
            assert!(open(&path, 1).unwrap_err().to_string().contains(&format!("file format {version},")));
            assert!(std::fs::read(&path).unwrap() == bytes);
        }
    }

    #[test]
    fn a_damaged_file_is_moved_aside() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("index");
        std::fs::write(&path, [7; 9000]).unwrap();
        open(&path, 1).unwrap();
        let aside = std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path()).find(|other| *other != path);
        assert_eq!(std::fs::read(aside.unwrap()).unwrap(), [7; 9000]);
    }
}
