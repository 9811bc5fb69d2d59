//! A log of changes to files that the ledger does not show yet. Owns one file, and reads the clock.
//!
//! A file is visible before its record is committed. After a crash between the two it would look
//! like a person's file, which no delete may touch. So each change is noted here first.
//!
//! The log is sent to the disk but not waited for. A note that a power cut loses leaves its file in
//! place, which is the safe side.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::io::sys;
use crate::store::stored::{self, TimeV1};
use crate::wire::control::Lane;
use crate::wire::{Kind, RelPath, Stat, Timestamp};

/// Once the log is this long, the notes that still matter are written again from the start.
const REWIND_BEYOND_BYTES: u64 = 1 << 20;
/// A change in place takes no longer than this time, plus its bytes at the slowest rate.
const CHANGE_SECONDS: i64 = 2;
const SLOWEST_BYTES_PER_SECOND: u64 = 10_000_000;

/// How to recognise the file after the change. Signs are stored, so variants are only ever added.
#[derive(Clone, Serialize, Deserialize)]
enum Sign {
    Placed {
        inode: u64,
        size: u64,
        mtime: TimeV1,
    },
    ChangedInPlace {
        inode: u64,
        old_size: u64,
        new_size: u64,
        began: TimeV1,
    },
    Dir,
    Link {
        target_bytes: u64,
    },
    /// Whatever is at the path may be torn from now on.
    Tear,
}

/// One change that is about to be made.
#[derive(Clone, Serialize, Deserialize)]
pub struct IntentRecord {
    path: Vec<u8>,
    pub(super) lineage: u64,
    pub(super) as_of: u64,
    sign: Sign,
}

impl IntentRecord {
    fn new(path: &RelPath, lineage: u64, as_of: u64, sign: Sign) -> Self {
        Self { path: path.as_bytes().into(), lineage, as_of, sign }
    }

    /// The entry that looks like `stat` is about to get this path.
    pub fn place(path: &RelPath, lineage: u64, as_of: u64, stat: &Stat) -> Self {
        let sign = Sign::Placed { inode: stat.inode, size: stat.size, mtime: stat.meta.mtime.into() };
        Self::new(path, lineage, as_of, sign)
    }

    pub fn tear(path: &RelPath) -> Self {
        Self::new(path, 0, 0, Sign::Tear)
    }

    pub(super) fn is_torn(&self) -> bool {
        matches!(self.sign, Sign::Tear)
    }

    /// The file that looks like `stat` is about to get new attributes, and to grow to `new_size`.
    pub fn change(path: &RelPath, lineage: u64, as_of: u64, stat: &Stat, new_size: u64) -> Self {
        let began = Timestamp::now().into();
        let sign = Sign::ChangedInPlace { inode: stat.inode, old_size: stat.size, new_size, began };
        Self::new(path, lineage, as_of, sign)
    }

    pub fn make_dir(path: &RelPath, lineage: u64, as_of: u64) -> Self {
        Self::new(path, lineage, as_of, Sign::Dir)
    }

    pub fn make_link(path: &RelPath, lineage: u64, as_of: u64, target: &[u8]) -> Self {
        Self::new(path, lineage, as_of, Sign::Link { target_bytes: target.len() as u64 })
    }

    pub(super) fn path(&self) -> io::Result<RelPath> {
        RelPath::new(&self.path)
    }

    /// Whether `found` is the result of this change, and not of something that a person did since.
    pub(super) fn explains(&self, found: &Stat) -> bool {
        match self.sign {
            Sign::Tear => false,
            Sign::Placed { inode, size, mtime } => {
                found.inode == inode && found.size == size && found.meta.mtime == mtime.into()
            }
            Sign::ChangedInPlace { inode, old_size, new_size, began } => {
                let writing_seconds = (new_size.saturating_sub(old_size) / SLOWEST_BYTES_PER_SECOND) as i64;
                let ended_by = Timestamp::from(began).seconds.saturating_add(CHANGE_SECONDS + writing_seconds);
                found.inode == inode && (old_size..=new_size).contains(&found.size) && found.ctime.seconds <= ended_by
            }
            Sign::Dir => found.kind == Kind::Dir,
            Sign::Link { target_bytes } => found.kind == Kind::Symlink && found.size == target_bytes,
        }
    }
}

/// The intents of one write to the log. On disk, a note follows its length and its hash.
#[derive(Serialize, Deserialize)]
enum IntentNote {
    V1 { number: u64, is_urgent: bool, intents: Vec<IntentRecord> },
}

struct UncommittedNote {
    lane: Lane,
    number: u64,
    bytes: Vec<u8>,
}

pub(super) struct IntentLog {
    file: File,
    end: u64,
    last_number: u64,
    uncommitted: VecDeque<UncommittedNote>,
}

/// The note at the start of `bytes`, and the rest. A torn or overwritten one ends the log.
fn split_note(bytes: &[u8]) -> Option<(IntentNote, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    if XxHash3_64::oneshot(body) != u64::from_le_bytes(*sum) {
        return None;
    }
    Some((stored::decode(body).ok()?, rest))
}

impl IntentLog {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        Ok(Self { file, end: 0, last_number: 0, uncommitted: VecDeque::new() })
    }

    /// The intents beyond the last note that each lane has `committed`, oldest first.
    pub fn read(&self, committed: [u64; 2]) -> io::Result<Vec<IntentRecord>> {
        let mut bytes = vec![0; self.file.metadata()?.len() as usize];
        self.file.read_exact_at(&mut bytes, 0)?;
        let mut notes = Vec::new();
        let mut rest = &bytes[..];
        while let Some((IntentNote::V1 { number, is_urgent, intents }, after)) = split_note(rest) {
            let lane = if is_urgent { Lane::Urgent } else { Lane::Ordered };
            if number > committed[lane] {
                notes.push((number, intents));
            }
            rest = after;
        }
        notes.sort_by_key(|(number, _)| *number);
        Ok(notes.into_iter().flat_map(|(_, intents)| intents).collect())
    }

    /// Empties the log. The next note is numbered beyond `last_number`.
    pub fn restart(&mut self, last_number: u64) -> io::Result<()> {
        self.uncommitted.clear();
        self.end = 0;
        self.last_number = last_number;
        if self.file.metadata()?.len() > 0 {
            self.file.set_len(0)?;
            self.file.sync_data()?;
        }
        Ok(())
    }

    /// Writes a note, and returns its number.
    pub fn append(&mut self, lane: Lane, intents: Vec<IntentRecord>) -> io::Result<u64> {
        self.last_number += 1;
        let number = self.last_number;
        let body = stored::encode(&IntentNote::V1 { number, is_urgent: lane == Lane::Urgent, intents });
        let bytes = [&(body.len() as u32).to_le_bytes()[..], &XxHash3_64::oneshot(&body).to_le_bytes(), &body].concat();
        self.file.write_all_at(&bytes, self.end)?;
        self.end += bytes.len() as u64;
        self.uncommitted.push_back(UncommittedNote { lane, number, bytes });
        Ok(number)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn start_write_back(&self) {
        sys::start_write_back(&self.file, 0, 0);
    }

    /// Drops this lane's notes up to `number`, whose changes the ledger now shows.
    pub fn drop_committed(&mut self, lane: Lane, number: u64) -> io::Result<()> {
        self.uncommitted.retain(|note| note.lane != lane || note.number > number);
        // Blocks that are written over need no change to the file's size, so they reach the disk by themselves.
        if self.uncommitted.is_empty() || self.end > REWIND_BEYOND_BYTES {
            let bytes: Vec<u8> = self.uncommitted.iter().flat_map(|note| &note.bytes).copied().collect();
            self.file.write_all_at(&bytes, 0)?;
            self.end = bytes.len() as u64;
        }
        Ok(())
    }
}
