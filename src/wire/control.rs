//! The control connection: numbered operations one way, acknowledgements the other.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::delta::{Landmark, Sketch, Wish};
use super::request::{Answer, Call};
use super::{Attributes, Hash, MAX_MESSAGE_BYTES, Meta, RelPath, Timestamp, Violation, decode, encode};
use crate::codec::{Codec, Decoder, Encoder, Method};
use crate::telemetry::latency::Summaries;

/// Operations become visible in order within a lane. Lanes do not wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    Ordered,
    Urgent,
}

impl Lane {
    pub const ALL: [Self; 2] = [Self::Ordered, Self::Urgent];

    pub fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }
}

impl<T> std::ops::Index<Lane> for [T; 2] {
    type Output = T;

    fn index(&self, lane: Lane) -> &T {
        &self[lane as usize]
    }
}

impl<T> std::ops::IndexMut<Lane> for [T; 2] {
    fn index_mut(&mut self, lane: Lane) -> &mut T {
        &mut self[lane as usize]
    }
}

/// One attempt at one operation. Offering the operation again starts a new transfer, so that
/// bytes of two attempts never mix.
pub type TransferId = u64;
pub type FrameId = u64;
pub type StreamId = u64;

/// The most requests of a session that may be unanswered.
pub const MOST_QUESTIONS: usize = 64;

const MOST_BRIEF_BYTES: u64 = 8 << 10;
/// So many brief appends share one place in a replica's window.
pub const BRIEF_PER_PLACE: usize = 16;
/// No lane has more operations outstanding.
pub const MOST_OUTSTANDING: usize = 8192;

/// What should become of one path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Op {
    pub path: RelPath,
    /// Names one file for as long as the master watches it without a break.
    pub lineage: u64,
    /// Whether the sink may overwrite bytes that it holds of this lineage.
    pub may_replace: bool,
    /// The journal position that is durable once this operation is; 0 for none.
    pub position: u64,
    /// The journal position whose loss would leave the master ignorant of these bytes.
    pub as_of: u64,
    pub action: Action,
    /// For a database: the journals that do not come with it.
    pub absent_companions: Vec<AbsentCompanion>,
    /// Set if the file is finished once this operation is done.
    pub arrival: Option<Arrival>,
}

/// A file was renamed into place, or it is one of `WHOLE_FILES` and was closed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    /// Tells this arrival from any other at the path, however often it is sent. Never 0.
    pub token: u64,
    /// The master heard of no write, as in a scan or after `touch`. So it is no news to a replica that has its bytes already.
    pub is_presumed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AbsentCompanion {
    pub suffix: String,
    /// The journal's size and mtime, if the source has it but does not send it. Another copy may have brought it.
    pub unsent: Option<(u64, Timestamp)>,
}

impl Op {
    /// An operation that stands for no position in a journal.
    pub fn new(path: RelPath, lineage: u64, action: Action) -> Self {
        let absent_companions = Vec::new();
        Self { path, lineage, may_replace: true, position: 0, as_of: 0, action, absent_companions, arrival: None }
    }

    /// How many places in a window it takes. Large extended attributes take more, which bounds their memory.
    pub fn weight(&self) -> usize {
        const BYTES_PER_PLACE: usize = 2048;
        let (Action::File(FileOffer { attributes, .. }) | Action::Append { attributes, .. } | Action::Dir(attributes)) =
            &self.action
        else {
            return 1;
        };
        1 + attributes.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() / BYTES_PER_PLACE
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Make the file equal to the source's. The sink answers with [`Want`], unless the offer is eager.
    File(FileOffer),
    /// Add `from..size`, which follows unasked, if the bytes before `from` give this guard.
    Append {
        attributes: Attributes,
        from: u64,
        size: u64,
        sparse: bool,
        guard: Hash,
    },
    Dir(Attributes),
    Symlink {
        meta: Meta,
        target: Vec<u8>,
    },
    /// `replaces` is the lineage that the rename overwrote on the master, or 0.
    Rename {
        from: RelPath,
        is_dir: bool,
        replaces: u64,
    },
    Delete,
    /// The master no longer has this file. The sink leaves it be and stops vouching for it.
    Forget,
    /// The master no longer has this file, whose name is that of a database's journal. If it is one, it
    /// must go: deleted if the master `was_watched` doing so, and otherwise kept. If not, `propagate` decides.
    Withdraw {
        was_watched: bool,
        propagate: bool,
    },
    /// The file was renamed to `by`, and sent under that name in the other lane with that `lineage`.
    /// The old name is deleted if it arrived. If not, the file is moved there or kept.
    Supersede {
        by: RelPath,
        lineage: u64,
        may_move: bool,
    },
    /// This lineage should be here already. If it is not, the sink records a doubt.
    Expect,
    /// The source could not send this change. The sink records a doubt.
    Missed,
    /// Only advances the position.
    Nothing,
    /// The next bytes of the sequence that the path names.
    Block(Block),
    /// Bytes of a file that is not finished. They follow unasked, and wait in its partial file for the `File` offer.
    Ahead(Ahead),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ahead {
    pub range: Range<u64>,
    /// The size that the file will have, or at least the end of `range`.
    pub size: u64,
    /// The version with which the file will be offered. 0 if that is not known.
    pub version: u64,
}

impl Action {
    /// Whether this is an append so short that both ends keep it in memory, and need no open file meanwhile.
    pub fn is_brief(&self) -> bool {
        matches!(*self, Self::Append { from, size, sparse: false, .. } if size.saturating_sub(from) <= MOST_BRIEF_BYTES)
    }

    /// The bytes that follow the offer without waiting for a [`Want`].
    pub fn unasked_range(&self) -> Option<Range<u64>> {
        match *self {
            Self::Append { from, size, .. } => Some(from..size),
            Self::Ahead(ref ahead) => Some(ahead.range.clone()),
            Self::File(FileOffer { link: Some(_), .. }) => Some(0..0),
            Self::File(FileOffer { size, is_eager: true, .. }) => Some(0..size),
            Self::Block(Block { bytes, compare: false, .. }) => Some(0..bytes),
            _ => None,
        }
    }
}

/// At most one frame of data, or a hole of any length. Its extent counts from the block's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Block {
    /// Where the block lies in its sequence.
    pub offset: u64,
    pub bytes: u64,
    /// The sink may have these bytes from an earlier transfer, and answers with a [`Want`].
    pub compare: bool,
}

impl Block {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.bytes)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileOffer {
    pub attributes: Attributes,
    pub size: u64,
    /// The file may have grown past `size`. A sink that already holds more keeps up to this much.
    pub size_now: u64,
    pub sparse: bool,
    /// Equal versions have equal bytes. 0 if the source cannot promise that.
    pub version: u64,
    /// The whole file follows unasked, which saves a round trip. Only a file of one chunk may, or changes.
    pub is_eager: bool,
    /// How the file begins, if it is large enough for a twin to be worth finding.
    pub sketch: Option<Box<Sketch>>,
    /// The source's file system keeps ctime faithfully, so the sink may remember `version` for later copies.
    pub is_memorable: bool,
    /// For a file that a master follows page by page.
    pub tracked: Option<Tracked>,
    /// No reader may see the file on its way to these bytes, so it is never extended in place.
    pub is_whole: bool,
    /// In a copy: the file has several names, so a later offer may link to this one.
    pub is_linked: bool,
    /// No bytes follow. The sink links to this sibling, or asks for a plain offer.
    pub link: Option<Sibling>,
}

/// Another name of an offered file, under which the sink should have it already.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sibling {
    pub path: RelPath,
    pub lineage: u64,
}

impl FileOffer {
    /// The label of the sink's file, if only the changes since then follow.
    pub fn changes_since(&self) -> Option<u64> {
        self.tracked?.changes_since
    }

    pub fn is_torn(&self) -> bool {
        self.tracked.is_some_and(|tracked| tracked.is_torn)
    }

    /// What a replica records of these bytes. A later offer may name it.
    pub fn label(&self) -> u64 {
        self.tracked.map_or(self.version, |tracked| tracked.label)
    }
}

/// What a master says about a file whose pages it remembers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tracked {
    /// Names the offered bytes. It is the version if there is one, and otherwise random.
    pub label: u64,
    /// Only what differs from the bytes with this label follows, unasked.
    pub changes_since: Option<u64>,
    /// The master's file is the one that it last sent, and was written in place.
    pub is_in_place: bool,
    /// The file was being written, so these bytes may never have been in it together, or may not suit its journal.
    pub is_torn: bool,
}

/// A stretch of a file as the sink has it: at most one chunk with its hash, or any length of nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub length: u64,
    pub hash: Option<Hash>,
}

/// The sink needs `from..size`. The spans of successive messages run on from `from`; after the
/// last message, it has nothing of the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Want {
    pub transfer: TransferId,
    pub from: u64,
    pub size: u64,
    pub spans: Vec<Span>,
    pub last: bool,
    /// The size of the file from which patches may take bytes. 0 if there is none.
    pub base_bytes: u64,
    /// The next marks of that file, if it is larger than a chunk.
    pub landmarks: Vec<Landmark>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub lane: Lane,
    /// Counts from 0 in each lane. A number offered again replaces the earlier attempt.
    pub number: u64,
    pub transfer: TransferId,
    pub op: Op,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one")]
pub enum ToSink {
    Offer(Offer),
    Ask {
        id: u64,
        call: Call,
    },
    Heartbeat,
    /// A list of offers of this encoded length, under zstd.
    Offers {
        length: u32,
        packed: Vec<u8>,
    },
    /// Something encoded, for whoever owns the sink.
    Note(Vec<u8>),
    /// A sink that dials streams of `SENDER_THREADS=AUTO` should keep so many open.
    Streams(u8),
    /// The sink answers with `Outlines`.
    Wishes {
        id: u64,
        wishes: Vec<Wish>,
    },
}

impl ToSink {
    /// With small files, offers would be a tenth of what the link carries, and they shrink well.
    pub fn batch(offers: Vec<Offer>) -> Vec<Self> {
        const FEWEST: usize = 8;
        let encoded = encode(&offers);
        let mut packed = vec![0; encoded.len()];
        let worthwhile = offers.len() >= FEWEST && encoded.len() < MAX_MESSAGE_BYTES / 2;
        match worthwhile
            .then(|| Encoder::default().encode(Method { codec: Codec::Zstd, level: 1 }, &encoded, &mut packed))
            .flatten()
        {
            Some(length) => vec![Self::Offers { length: encoded.len() as u32, packed: packed[..length].into() }],
            None => offers.into_iter().map(Self::Offer).collect(),
        }
    }

    pub fn unbatch(length: u32, packed: &[u8]) -> Result<Vec<Offer>, Violation> {
        let mut encoded = vec![0; (length as usize).min(MAX_MESSAGE_BYTES)];
        Decoder::default()
            .decode(Codec::Zstd, packed, &mut encoded)
            .map_err(|_| Violation("a list of offers does not decompress"))?;
        decode(&encoded)
    }
}

/// A fault that may pass, behind which a lane must wait.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halt {
    pub lane: Lane,
    pub path: RelPath,
    pub lineage: u64,
    pub cause: String,
    /// For a full disk, the room without which another try is pointless.
    pub needed_bytes: u64,
}

impl Halt {
    pub fn new(lane: Lane, path: &RelPath, cause: impl std::fmt::Display) -> Self {
        Self { lane, path: path.clone(), lineage: 0, cause: cause.to_string(), needed_bytes: 0 }
    }
}

/// Why an operation had nothing to do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Needless {
    /// The sink has the same bytes.
    Same,
    /// The sink does not want the file.
    Declined,
}

/// Why a session ended.
pub struct Ended {
    pub cause: String,
    pub halt: Option<Halt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToSource {
    Want(Want),
    /// The frame passed its hashes and is written, though not yet synced.
    Received(FrameId),
    /// The frame does not decode to bytes that match its hashes. Send it again, uncompressed.
    Undecodable(FrameId),
    /// The file at the sink is not what the operation assumed. Offer it again, whole.
    Redo {
        lane: Lane,
        number: u64,
    },
    /// The operation failed for a reason of its own, and is passed over.
    Failed {
        lane: Lane,
        number: u64,
        cause: String,
    },
    /// All operations below this number are published and would survive a power cut.
    Durable {
        lane: Lane,
        below: u64,
    },
    Answer {
        id: u64,
        answer: Result<Answer, String>,
    },
    /// The bytes that each stream has delivered so far.
    Heartbeat(Vec<(StreamId, u64)>),
    /// The sink cannot go on. The session ends.
    Halted(Halt),
    /// Something for the source's user to know, such as that owners cannot be set.
    Notice(String),
    /// The operation left the path as it was.
    Unchanged {
        lane: Lane,
        number: u64,
        why: Needless,
    },
    /// This directory has nothing but what the session has put there, so its small files need not ask.
    Fresh(RelPath),
    /// One for each wish. It is empty if the base cannot be read.
    Outlines {
        id: u64,
        outlines: Vec<Vec<u8>>,
    },
    /// How long the sink's stages took since it last said.
    Latency(Summaries),
}
