//! The port through which bytes enter the engine.
//!
//! Whoever has something to send submits operations to a `Source`. Each operation that carries bytes
//! comes with an [`Origin`]. The engine cuts it into pieces and reads them in any order, on any thread.
//! A piece whose frame is lost is read again, so an origin keeps its bytes until its operation has finished.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use tokio::sync::OnceCell;

use crate::codec::Codec;
use crate::io::Buffer;
use crate::session::{Layout, Piece, Treatment};
use crate::store::{self, cache};
use crate::wire::control::Action;
use crate::wire::frame::Content;
use crate::wire::{Hash, RelPath};

pub type OriginPiece = Piece<Arc<dyn Origin>>;

/// Where one operation's bytes come from. Only `read` is required.
pub trait Origin: Send + Sync {
    /// Fills `bytes` from `offset` on. It may block.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil>;

    /// The file that holds the bytes, and the offset of the first one. The engine then reads the file
    /// itself, through io_uring and past the page cache.
    fn file(&self) -> Option<(&ReadableFile, u64)> {
        None
    }

    /// The first stretch that is no hole and ends after `offset`.
    fn data_after(&self, _offset: u64) -> Option<Range<u64>> {
        Some(0..u64::MAX)
    }

    /// What lies between those stretches: holes, or bytes that the sink has.
    fn gaps(&self) -> Treatment {
        Treatment::Hole
    }

    fn sharing(&self) -> Sharing<'_> {
        Sharing::Never
    }

    /// Fails if a piece that was just read cannot be trusted. `cached` has its bytes if they came through the page cache.
    fn check_read(&self, _piece: &OriginPiece, _cached: Option<&[u8]>) -> Result<(), Spoil> {
        Ok(())
    }

    /// Sees each piece as it was read. A hole has no bytes.
    fn note_read(&self, _piece: &OriginPiece, _bytes: &[u8]) {}

    /// Hears the hash of a piece that is about to be sent, or `None` for a hole.
    fn note_packed(&self, _piece: &OriginPiece, _hash: Option<Hash>) -> Permission {
        Permission::Granted
    }

    /// Returns whether a piece that needed confirmation may be sent. It may block for long.
    fn confirm(&self, _piece: &OriginPiece) -> bool {
        true
    }

    /// Describes the operation anew after an attempt was spoiled, or the sink asked for another. It may block.
    fn renew(&self, _failed: &Action) -> Result<Renewal, Spoil> {
        Err(Spoil::lasting("it changed while it was being sent"))
    }
}

impl Origin for Vec<u8> {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        bytes.copy_from_slice(self.get(offset as usize..offset as usize + bytes.len()).ok_or(Spoil::Changed)?);
        Ok(())
    }
}

impl Layout for Arc<dyn Origin> {
    fn data_after(&self, offset: u64) -> Option<Range<u64>> {
        Origin::data_after(&**self, offset)
    }

    fn gaps(&self) -> Treatment {
        Origin::gaps(&**self)
    }

    fn travels_alone(&self) -> bool {
        matches!(self.sharing(), Sharing::Kept(_))
    }
}

/// Whether several sessions can use one compressed frame.
pub enum Sharing<'a> {
    Never,
    /// Origins with equal keys have equal bytes. Sessions that are in step share their frames.
    Recent(u64),
    /// The operation is one frame, which a target stores or has stored. The frame is packed once, proven
    /// by decoding, and kept in this cell, so that every session sends the same bytes.
    Kept(&'a FrameCell),
}

/// Whether a packed piece may be sent.
pub enum Permission {
    Granted,
    /// [`Origin::confirm`] decides.
    NeedsConfirmation,
    /// The piece is read again, and [`Origin::check_read`] must then fail.
    Refused,
}

/// The next attempt at an operation.
pub struct Renewal {
    pub action: Action,
    pub origin: Option<Arc<dyn Origin>>,
}

/// Why a piece could not be sent.
#[derive(Clone, Debug)]
pub enum Spoil {
    Changed,
    /// The origin has more bytes, and may or may not have changed otherwise.
    Grew,
    Unreadable {
        cause: String,
        may_pass: bool,
    },
}

impl Spoil {
    /// A fault that another try would not cure.
    pub fn lasting(cause: impl ToString) -> Self {
        Self::Unreadable { cause: cause.to_string(), may_pass: false }
    }
}

impl From<io::Error> for Spoil {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            return Self::Changed;
        }
        let cause = error.to_string();
        Self::Unreadable { cause, may_pass: store::Error::new("read", &RelPath::ROOT, error).may_pass() }
    }
}

/// An open file that the engine may read past the page cache.
pub struct ReadableFile {
    pub cached: Arc<File>,
    direct: OnceLock<Option<Arc<File>>>,
}

impl ReadableFile {
    pub fn new(file: Arc<File>) -> Self {
        Self { cached: file, direct: OnceLock::new() }
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        Ok(self.cached.read_exact_at(bytes, offset)?)
    }

    /// The same file opened with `O_DIRECT`, if the file system allows.
    pub fn direct(&self) -> Option<Arc<File>> {
        self.direct.get_or_init(|| cache::reopen_direct(&self.cached).map(Arc::new)).clone()
    }
}

/// The bytes of one frame, as they travel.
#[derive(Clone)]
pub struct Payload {
    pub codec: Codec,
    pub buffer: Arc<Buffer>,
    pub length: usize,
    /// The hash of the compressed bytes, if the source has proven that they decode.
    pub proof: Option<Hash>,
    /// The bytes are not compressed yet. Their stream's sender does that, in its context.
    pub awaits_context: bool,
}

impl Payload {
    pub fn new(codec: Codec, buffer: Buffer, length: usize) -> Self {
        Self { codec, buffer: Arc::new(buffer), length, proof: None, awaits_context: false }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }
}

/// A frame's payload, and what became of each of its pieces.
pub(super) struct Packed {
    pub payload: Payload,
    pub contents: Vec<Result<Content, Spoil>>,
}

/// A frame that the first session to need it packs for the others.
#[derive(Default)]
pub struct FrameCell {
    pub(super) packed: OnceCell<Arc<Packed>>,
    /// Some task has begun to pack the frame.
    pub(super) is_claimed: AtomicBool,
}

impl FrameCell {
    /// A frame that was proven when it was stored. `hash` is that of its decoded bytes.
    pub fn holding(mut payload: Payload, hash: Hash) -> Self {
        payload.proof = (payload.codec != Codec::Stored).then(|| crate::wire::hash(payload.bytes()));
        let packed = Packed { payload, contents: vec![Ok(Content::Data(hash))] };
        Self { packed: Arc::new(packed).into(), is_claimed: false.into() }
    }
}
