//! The hellos that open the pool's sessions, and what the two ends say besides blocks.

use std::ops::Range;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::codec::ChosenColumns;
use crate::pool::catalogue::Lease;
use crate::pool::format::Checksum;
use crate::pool::records::{Contents, CopyName, Id};
use crate::pool::rows::{RowScanner, RowTally};
use crate::wire::RelPath;
use crate::wire::hello::{Greeter, Token};
use crate::wire::request::request;

/// The most copies that one hello or request names. So many still fit a message.
pub const COPIES_AT_ONCE: usize = 4096;

/// A sequence of blocks is named by a number that the dialling end chooses.
pub fn sequence_name(number: usize) -> RelPath {
    RelPath::new(number.to_string()).expect("digits are a legal name")
}

pub fn sequence_number(name: &RelPath) -> Result<usize> {
    str::from_utf8(name.as_bytes()).ok().and_then(|digits| digits.parse().ok()).context("a sequence has no number")
}

/// Opens a session in which the caller sends new segments, each as the sequence of its index.
#[derive(Serialize, Deserialize)]
pub struct StoreSegments {
    pub worker: Id,
    pub session: Token,
    /// The same for each run of the same command, so that a run finds what an earlier one left.
    pub resume_key: u64,
    /// The worker renews the caller's lease too, because the caller's renewals queue behind its data.
    pub lease: Lease,
}
request!(Greeter: StoreSegments => ReadyToStore);

#[derive(Serialize, Deserialize)]
pub struct ReadyToStore {
    /// An earlier run left frames here, so blocks are worth comparing.
    pub has_earlier_frames: bool,
}

/// The service of a worker in a [`StoreSegments`] session.
pub enum IntakeService {}

/// A segment is complete. Sync it, and say what it holds.
#[derive(Serialize, Deserialize)]
pub struct SealSegment {
    pub index: usize,
    /// The `DataHash` of what the caller read.
    pub data_hash: Checksum,
    /// One for each frame, or none if the segment is to have no index.
    pub tallies: Vec<RowTally>,
}
request!(IntakeService: SealSegment => Contents);

/// Make these copies of sealed segments, if their intent is still open.
#[derive(Serialize, Deserialize)]
pub struct AdmitSegments {
    pub intent: Id,
    pub copies: Vec<CopyName>,
}
request!(IntakeService: AdmitSegments => ());

/// The put has failed for good, so keep nothing for another run.
#[derive(Serialize, Deserialize)]
pub struct DiscardSegments;
request!(IntakeService: DiscardSegments => ());

/// How a copy travels.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CopyForm {
    /// As the segment's data. Stored frames go on the wire as they are, and the sink decodes them.
    Data,
    /// As the bytes of its file, which no codec touches.
    Verbatim,
}

impl CopyForm {
    pub fn sequence_bytes(self, contents: Contents) -> u64 {
        match self {
            Self::Data => contents.raw_bytes,
            Self::Verbatim => contents.stored_bytes,
        }
    }
}

/// Less than all of a segment's data. Ranges count from the segment's start.
#[derive(Clone, Serialize, Deserialize)]
pub enum Extract {
    Range(Range<u64>),
    /// An encoded list with each frame's size and `RowTally`.
    Tallies,
    /// Some columns of a range, as an encoded [`Projected`]. `scanner` is as it is at the range's start.
    Columns {
        range: Range<u64>,
        scanner: RowScanner,
        chosen: ChosenColumns,
    },
}

/// The rows at a range's edges go on in its neighbours, so they come with all their columns.
#[derive(Default, Serialize, Deserialize)]
pub struct Projected {
    /// Up to the first row's end, or all of the range if no row ends in it.
    #[serde(with = "serde_bytes")]
    pub head: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub rows: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub tail: Vec<u8>,
}

/// No extract covers more data, or gives more bytes.
pub const MOST_EXTRACTED_BYTES: u64 = 16 << 20;
pub const MOST_EXTRACT_BYTES: u64 = 256 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct WantedCopy {
    pub sequence: usize,
    pub copy: CopyName,
    /// The caller may have some of its blocks already.
    pub compare: bool,
    pub extract: Option<Extract>,
}

impl WantedCopy {
    /// `None` if only the holder can tell.
    pub fn sequence_bytes(&self, form: CopyForm) -> Option<u64> {
        match &self.extract {
            None => Some(form.sequence_bytes(self.copy.contents)),
            Some(Extract::Range(range)) => Some(range.end - range.start),
            Some(Extract::Tallies | Extract::Columns { .. }) => None,
        }
    }
}

/// Opens a session in which the worker sends copies, and tells a [`CopySent`] for each.
#[derive(Serialize, Deserialize)]
pub struct SendCopies {
    pub worker: Id,
    pub session: Token,
    pub form: CopyForm,
    pub copies: Vec<WantedCopy>,
    /// How many blocks may be outstanding.
    pub window: usize,
    pub bytes_per_second: Option<u64>,
    /// The caller's name, if it is a worker that makes a move.
    pub mover: Option<String>,
}
request!(Greeter: SendCopies => ());

/// Every block of a sequence has been written, or no more will come.
#[derive(Serialize, Deserialize)]
pub struct CopySent {
    pub sequence: usize,
    /// The sequence's size.
    pub outcome: Result<u64, SendFault>,
}

#[derive(Serialize, Deserialize)]
pub enum SendFault {
    /// See `CopyFault::Miscoded`.
    Miscoded,
    Other(String),
}
