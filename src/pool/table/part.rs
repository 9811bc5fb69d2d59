//! `pts table get` for part of a table, or into a pipe, and the list of a table's files.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::build::Build;
use super::client::TableClient;
use super::listing::{Body, ListedEntry, Listing};
use super::output::Output;
use super::pieces::TableReader;
use super::row_get::{Choice, RowWriter, write_rows};
use super::snapshot::TableSnapshot;
use crate::config::wildcards::{Filter, FilterRule};
use crate::io::blocking;
use crate::pool::catalogue::Lease;
use crate::pool::rows::RowScanner;
use crate::pool::settings::TableName;
use crate::pool::view::TableOpening;
use crate::store::pipes::{Flow, names_a_pipe};
use crate::wire::{CHUNK_BYTES, RelPath, Timestamp};

/// One line of `pts table list TABLE`.
#[derive(serde::Serialize)]
pub struct ListedFile {
    pub path: String,
    pub kind: &'static str,
    pub bytes: u64,
    pub mtime: String,
}

async fn vouched_snapshot(
    client: &TableClient<'_>,
    lease: Option<Lease>,
    name: &TableName,
    opening: TableOpening,
) -> Result<TableSnapshot> {
    let snapshot = TableSnapshot::take(client.net, lease, name, opening).await?;
    snapshot.vouch(client.net).await.map(|()| snapshot)
}

/// The entries that match, with all in them and the directories above them, and where their bytes are in the table.
fn choose_entries(listing: Listing, patterns: &[Vec<u8>]) -> Result<(Listing, Vec<Range<u64>>)> {
    let rule = |pattern: &Vec<u8>| FilterRule { includes: true, pattern: pattern.clone() };
    let filter = Filter::new(&patterns.iter().map(rule).collect::<Vec<_>>())?;
    let matches = |entry: &ListedEntry| {
        let mut levels = entry.path.ancestry().enumerate();
        patterns.is_empty()
            || levels.any(|(height, level)| filter.verdict(&level, height > 0 || entry.body == Body::Dir).is_some())
    };
    let needed: HashSet<RelPath> =
        listing.entries.iter().filter(|entry| matches(entry)).flat_map(|entry| entry.path.ancestry()).collect();
    ensure!(
        patterns.is_empty() || !needed.is_empty(),
        "no file of the table matches --path; `pts table list TABLE` shows them"
    );
    let mut chosen = Listing::default();
    chosen.top = listing.top;
    let mut ranges = Vec::<Range<u64>>::new();
    let mut end = 0;
    for entry in listing.entries {
        let start = end;
        end += if let Body::File(size) = entry.body { size } else { 0 };
        if needed.contains(&entry.path) {
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
            chosen.push(entry)?;
        }
    }
    ranges.retain(|range| !range.is_empty());
    Ok((chosen, ranges))
}

pub async fn list_files(
    client: &TableClient<'_>,
    lease: Option<Lease>,
    name: &TableName,
    opening: TableOpening,
    patterns: &[Vec<u8>],
) -> Result<Vec<ListedFile>> {
    let snapshot = vouched_snapshot(client, lease, name, opening).await?;
    let head = &snapshot.head;
    if !head.is_dir {
        let mtime = crate::wire::Meta::from(head.meta).mtime.to_string();
        return Ok(vec![ListedFile { path: name.to_string(), kind: "file", bytes: head.data_bytes(), mtime }]);
    }
    let (listing, _) = choose_entries(snapshot.listing(client, &BTreeSet::new()).await?, patterns)?;
    // An append may list a directory again, and its last mention counts.
    let entries: std::collections::BTreeMap<_, _> = listing.entries.iter().map(|entry| (&entry.path, entry)).collect();
    let describe = |entry: &ListedEntry| {
        let (kind, bytes) = match entry.body {
            Body::File(size) => ("file", size),
            Body::Dir => ("directory", 0),
            Body::Symlink(_) => ("link", 0),
        };
        ListedFile { path: entry.path.to_string(), kind, bytes, mtime: Timestamp::to_string(&entry.meta.mtime) }
    };
    Ok(entries.into_values().map(describe).collect())
}

/// Writes some of a directory's files into a directory.
async fn get_files(reader: &TableReader<'_>, build: Arc<Build>, ranges: Vec<Range<u64>>) -> Result<u64> {
    let pieces = ranges.into_iter().flat_map(|range| reader.pieces_of(range));
    let (build, bytes) = reader
        .read(pieces, (build, 0), |(build, offset), piece| {
            // A file is laid out as one hole, which zeros need not fill.
            for chunk in piece.chunks(CHUNK_BYTES as usize) {
                if !crate::store::content::is_zero(chunk) {
                    build.write(*offset, chunk)?;
                }
                *offset += chunk.len() as u64;
            }
            build.give_up();
            Ok(())
        })
        .await?;
    blocking(move || build.finish()).await.map(|()| bytes)
}

/// Returns how many bytes were written.
pub async fn get_part(
    client: &TableClient<'_>,
    lease: Option<Lease>,
    name: &TableName,
    opening: TableOpening,
    choice: &Choice,
    destination: &Path,
) -> Result<u64> {
    let snapshot = vouched_snapshot(client, lease, name, opening).await?;
    let reader = TableReader::new(client, &snapshot)?;
    let head = snapshot.head.clone();
    let place = destination.to_owned();
    let cannot_write = || super::get::cannot_write(destination);
    let mut mode = head.meta.mode;
    let mut range = 0..head.data_bytes();
    ensure!(head.is_dir || choice.paths.is_empty(), "{name} is one file, so --path has nothing to choose from");
    if head.is_dir {
        let (listing, ranges) = choose_entries(snapshot.listing(client, &BTreeSet::new()).await?, &choice.paths)?;
        if !choice.is_within_a_file() && !names_a_pipe(destination, Flow::Out) {
            let build =
                blocking(move || Build::begin_for_some(&place, &head, listing)).await.with_context(cannot_write)?;
            let open = super::get::OpenBuild(Arc::new(build));
            return get_files(&reader, open.0.clone(), ranges).await;
        }
        let files: Vec<_> = listing.entries.iter().filter(|entry| matches!(entry.body, Body::File(_))).collect();
        let [file] = files[..] else {
            bail!("{} files of {name} are chosen, and this takes one; choose it with --path", files.len())
        };
        // The file was open only to those whom every directory above it let in.
        let is_open = |mode: u32| mode & 0o011 == 0o011;
        let is_reachable =
            is_open(mode) && listing.entries.iter().all(|entry| entry.body != Body::Dir || is_open(entry.meta.mode));
        mode = if is_reachable && file.xattrs.is_empty() { file.meta.mode } else { 0o600 };
        range = ranges.into_iter().next().unwrap_or_default();
    }
    let output = blocking(move || Output::open(&place, mode)).await.with_context(cannot_write)?;
    let writer = if choice.rows.is_some() || !choice.columns.is_empty() {
        write_rows(&reader, range, choice, output).await?
    } else {
        let within = |offset: u64| range.start.saturating_add(offset).min(range.end);
        let wanted = choice.bytes.as_ref().map_or(range.clone(), |bytes| within(bytes.start)..within(bytes.end));
        let writer = RowWriter::new(output, RowScanner::default(), 0..u64::MAX);
        reader.read(reader.pieces_of(wanted), writer, |writer, piece| writer.write(&piece)).await?
    };
    blocking(move || writer.output.finish().map(|()| writer.written_bytes)).await.with_context(cannot_write)
}
