//! A step as it is stored. See [`stored`] for the rule. Touches nothing.
//!
//! On disk a step is a header, the bytes that it saves, and then its encoding.

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::store::stored::{self, StatV1, TimeV1};
use crate::wire::{MAX_FILE_BYTES, RelPath, Stat, Timestamp};

pub const HEADER_BYTES: usize = 24;
/// Saved bytes are hashed in pieces of up to this size.
pub const PIECE_BYTES: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub time: TimeV1,
    pub path: Vec<u8>,
    pub change: Change,
}

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// Nothing was at the path.
    Created,
    /// The entry is about to be changed, replaced or deleted.
    Displaced(Version),
    /// The entry is about to be renamed, perhaps over a `victim`.
    Moved { to: Vec<u8>, mover: Mover, victim: Option<Version> },
    /// The rename of the step before has failed.
    NotMoved,
}

/// An entry as it was just before its rename.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Mover {
    pub stat: StatV1,
    pub is_vouched: bool,
}

impl Mover {
    pub fn stat(&self) -> Stat {
        self.stat.into()
    }
}

/// A state of a file, a link or a directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Version {
    pub stat: StatV1,
    /// The entry was as the replica had written it.
    pub is_vouched: bool,
    pub is_torn: bool,
    /// The displaced bytes could not be saved.
    pub is_lost: bool,
    /// `None` if they are those of the next version.
    pub xattrs: Option<Vec<(Vec<u8>, Vec<u8>)>>,
    pub link_target: Vec<u8>,
    /// `None` if the entry leaves its path.
    pub next: Option<NextVersion>,
    /// The name of a hard link to the whole file, in the period's directory.
    pub linked: Option<u64>,
    /// The step's saved bytes are these pieces, one after another.
    pub saved: Vec<SavedPiece>,
    /// Whatever is neither linked, saved nor shared is a hole.
    pub shared: Vec<SharedPiece>,
}

/// How the file is going to look.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NextVersion {
    pub inode: u64,
    pub size: u64,
    pub mtime: TimeV1,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedPiece {
    pub start: u64,
    pub end: u64,
    pub hash: [u8; 8],
}

/// Bytes that the next version has too, `shift` further on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SharedPiece {
    pub start: u64,
    pub end: u64,
    pub shift: i64,
}

pub fn hash(bytes: &[u8]) -> [u8; 8] {
    XxHash3_64::oneshot(bytes).to_le_bytes()
}

pub struct Header {
    pub saved_bytes: u64,
    pub encoding_bytes: u64,
    hash: [u8; 8],
}

impl Header {
    pub fn of(saved_bytes: u64, encoding: &[u8]) -> [u8; HEADER_BYTES] {
        let mut header = [0; HEADER_BYTES];
        let words = [saved_bytes.to_le_bytes(), (encoding.len() as u64).to_le_bytes(), hash(encoding)];
        header.copy_from_slice(words.as_flattened());
        header
    }

    pub fn parse(header: &[u8; HEADER_BYTES]) -> Self {
        let word = |index: usize| header.as_chunks().0[index];
        Self { saved_bytes: u64::from_le_bytes(word(0)), encoding_bytes: u64::from_le_bytes(word(1)), hash: word(2) }
    }

    /// `None` for a step that is unfinished or damaged.
    pub fn open(&self, encoding: &[u8]) -> Option<Step> {
        let step: Step = (hash(encoding) == self.hash).then(|| stored::decode(encoding).ok())??;
        let is_sound = RelPath::new(&step.path).is_ok() && step.version().is_none_or(Version::is_sound);
        is_sound.then_some(step)
    }
}

impl Step {
    pub fn time(&self) -> Timestamp {
        self.time.into()
    }

    pub fn version(&self) -> Option<&Version> {
        match &self.change {
            Change::Displaced(version) => Some(version),
            Change::Moved { victim, .. } => victim.as_ref(),
            Change::Created | Change::NotMoved => None,
        }
    }
}

impl Version {
    pub fn stat(&self) -> Stat {
        self.stat.into()
    }

    fn is_sound(&self) -> bool {
        let size = self.stat().size;
        let next_size = self.next.map_or(0, |next| next.size);
        let is_inside = |start, end| start < end && end <= size;
        let is_in_next = |piece: &SharedPiece| {
            piece.start.checked_add_signed(piece.shift).is_some()
                && piece.end.checked_add_signed(piece.shift).is_some_and(|end| end <= next_size)
        };
        size.max(next_size) <= MAX_FILE_BYTES
            && self
                .saved
                .iter()
                .all(|piece| is_inside(piece.start, piece.end) && piece.end - piece.start <= PIECE_BYTES)
            && self.shared.iter().all(|piece| is_inside(piece.start, piece.end) && is_in_next(piece))
    }

    pub fn is_changed_in_place(&self) -> bool {
        self.next.is_some_and(|next| next.inode == self.stat().inode)
    }

    /// Whether the next version begins with all of this one's bytes.
    pub fn is_prefix_of_next(&self) -> bool {
        let size = self.stat().size;
        self.next.is_some()
            && (size == 0 || matches!(self.shared[..], [SharedPiece { start: 0, end, shift: 0 }] if end == size))
    }
}
