//! The directories of `.nzptshistory`. Each is a *period*: the steps from the time in its name until the next period's.
//! Reads the disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use super::step::{HEADER_BYTES, Header, Step};
use crate::store::Tree;
use crate::wire::Timestamp;

pub const HISTORY_DIR: &str = ".nzptshistory";
/// The 1 is the format version.
const STEPS_FILE: &str = "steps1";
/// Marks a period in which the node was a master, and so wrote no steps.
const MASTER_SUFFIX: &str = "-master";
const READ_AHEAD_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period {
    pub start: Timestamp,
    pub is_masters: bool,
}

pub fn history_dir(tree: &Tree) -> PathBuf {
    tree.root().proc_path().join(HISTORY_DIR)
}

impl Period {
    /// Oldest first.
    pub fn list(tree: &Tree) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(history_dir(tree)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut periods = Vec::new();
        for entry in entries {
            periods.extend(entry?.file_name().to_str().and_then(Self::named));
        }
        periods.sort();
        Ok(periods)
    }

    fn named(name: &str) -> Option<Self> {
        let time = name.trim_end_matches(MASTER_SUFFIX);
        let (seconds, nanos) = time.split_once('.')?;
        let start = Timestamp { seconds: seconds.parse().ok()?, nanos: nanos.parse().ok()? };
        Some(Self { start, is_masters: time != name }).filter(|period| period.name() == name)
    }

    fn name(self) -> String {
        let suffix = if self.is_masters { MASTER_SUFFIX } else { "" };
        format!("{}.{:09}{suffix}", self.start.seconds, self.start.nanos)
    }

    pub fn dir(self, tree: &Tree) -> PathBuf {
        history_dir(tree).join(self.name())
    }

    pub fn steps_path(self, tree: &Tree) -> PathBuf {
        self.dir(tree).join(STEPS_FILE)
    }

    pub fn link_path(self, tree: &Tree, name: u64) -> PathBuf {
        self.dir(tree).join(name.to_string())
    }

    /// What the period takes on the disk.
    pub fn disk_bytes(self, tree: &Tree) -> u64 {
        let entries = fs::read_dir(self.dir(tree)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.metadata().ok()).map(|found| found.blocks() * 512).sum()
    }
}

/// A step, and where its saved bytes begin.
pub struct PlacedStep {
    pub step: Step,
    pub period: Period,
    pub saved_at: u64,
}

/// Reads one period's steps in order. It can go on once more have been written.
pub struct StepReader {
    pub period: Period,
    /// `None` if the period has no steps.
    file: Option<Arc<File>>,
    offset: u64,
    /// Bytes of the file from `buffer_start` on.
    buffer: Vec<u8>,
    buffer_start: u64,
}

impl StepReader {
    pub fn open(tree: &Tree, period: Period) -> io::Result<Self> {
        let file = match File::open(period.steps_path(tree)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && period.dir(tree).exists() => None,
            opened => Some(Arc::new(opened?)),
        };
        Ok(Self { period, file, offset: 0, buffer: Vec::new(), buffer_start: 0 })
    }

    /// `None` if the file ends before the range does.
    fn bytes_at(&mut self, start: u64, length: u64) -> io::Result<Option<&[u8]>> {
        let (Some(file), Some(end)) = (&self.file, start.checked_add(length)) else { return Ok(None) };
        if start < self.buffer_start || end > self.buffer_start + self.buffer.len() as u64 {
            let size = file.metadata()?.len();
            if end > size {
                return Ok(None);
            }
            self.buffer.resize(length.max(READ_AHEAD_BYTES).min(size - start) as usize, 0);
            self.buffer_start = start;
            file.read_exact_at(&mut self.buffer, start)?;
        }
        Ok(Some(&self.buffer[(start - self.buffer_start) as usize..][..length as usize]))
    }

    fn read_step(&mut self) -> io::Result<Option<PlacedStep>> {
        let header = self.bytes_at(self.offset, HEADER_BYTES as u64)?.and_then(<[u8]>::first_chunk).map(Header::parse);
        let Some(header) = header else { return Ok(None) };
        let saved_at = self.offset + HEADER_BYTES as u64;
        let encoding_at = saved_at.saturating_add(header.saved_bytes);
        let encoding = self.bytes_at(encoding_at, header.encoding_bytes)?;
        let Some(step) = encoding.and_then(|encoding| header.open(encoding)) else { return Ok(None) };
        self.offset = encoding_at + header.encoding_bytes;
        Ok(Some(PlacedStep { step, period: self.period, saved_at }))
    }

    /// `None` at the end, which may be a step that is still being written, or that a crash cut short.
    pub fn next_step(&mut self) -> io::Result<Option<PlacedStep>> {
        if let Some(step) = self.read_step()? {
            return Ok(Some(step));
        }
        // The buffer may be older than the step.
        self.buffer.clear();
        self.read_step()
    }

    /// Whether the reader has stopped at a step that others follow. A crash cuts short only the last.
    pub fn has_met_damage(&mut self) -> io::Result<bool> {
        let header = self.bytes_at(self.offset, HEADER_BYTES as u64)?.and_then(<[u8]>::first_chunk).map(Header::parse);
        let Some(header) = header.filter(|header| header.encoding_bytes > 0) else { return Ok(false) };
        let length = header.saved_bytes.saturating_add(header.encoding_bytes).saturating_add(HEADER_BYTES as u64);
        Ok(self.bytes_at(self.offset.saturating_add(length), 1)?.is_some())
    }
}
