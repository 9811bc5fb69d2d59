//! A shelf as the target of a put: stores each frame as it travelled, and resumes what an earlier run left.
//!
//! A put's segments wait in a partial directory of the staging area, and get their names only when all are
//! complete. So nothing of an interrupted put is in the catalogue's care, and the next run can use all of it.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::spool::{CopyReader, Spool};
use crate::engine::blocks::{BlockData, BlockWriter};
use crate::io::Buffer;
use crate::pool::format::Checksum;
use crate::pool::format::segment::{Compression, FrameHeader, IndexEntry, MOST_INDEX_ENTRIES, RowTally, StoredContent};
use crate::pool::frames::{DataHash, compression_of, decode_frame, header_bytes, index_bytes, payload_sum, read_frame};
use crate::pool::records::{Contents, CopyName};
use crate::pool::transfer::messages::sequence_number;
use crate::store::{PartialDir, StagedEntry, Tree, content};
use crate::wire::control::Block;
use crate::wire::{Hash, RelPath};

/// More than a put ever has under way. Each holds a file and a chunk buffer.
const MOST_OPEN_SEGMENTS: usize = 256;

struct EarlierFrame {
    header: FrameHeader,
    /// Where the payload lies in the earlier file.
    payload: Range<u64>,
}

/// What an earlier run wrote of a segment. The file has no name any more.
struct EarlierSegment {
    file: Arc<File>,
    /// By their offset in the segment's data.
    frames: HashMap<u64, EarlierFrame>,
}

impl EarlierSegment {
    /// The file may never have been synced, so a frame counts only if it decodes.
    fn survey(file: File) -> Self {
        let file = Arc::new(file);
        let mut reader = CopyReader::new(file.clone());
        let mut payload = Buffer::take();
        let mut raw = Buffer::take();
        let mut frames = HashMap::new();
        let mut offset = 0u64;
        while let Ok(Some(header)) = read_frame(&mut reader, &mut payload) {
            if header.content != StoredContent::Hole && decode_frame(&header, &payload, &mut raw) {
                let end = reader.position();
                frames.insert(offset, EarlierFrame { header, payload: end - u64::from(header.payload_bytes)..end });
            }
            offset = offset.saturating_add(header.raw_bytes);
        }
        Self { file, frames }
    }
}

struct OpenSegment {
    spool: Spool,
    earlier: Option<EarlierSegment>,
    raw_bytes: u64,
    data_hash: DataHash,
    /// The frames so far, up to one more than an index takes. Their tallies come with the seal.
    entries: Vec<IndexEntry>,
}

impl OpenSegment {
    fn earlier_frame(&self, block: &Block) -> Option<(&File, &EarlierFrame)> {
        let earlier = self.earlier.as_ref()?;
        let frame = earlier.frames.get(&block.offset).filter(|frame| frame.header.raw_bytes == block.bytes)?;
        Some((&earlier.file, frame))
    }

    fn append(&mut self, header: &FrameHeader, payload: &[u8]) -> Result<()> {
        let lead = header_bytes(header).context("a frame cannot be stored")?;
        if self.entries.len() <= MOST_INDEX_ENTRIES {
            let stored_bytes = (lead.len() + payload.len()) as u32;
            let tally = RowTally::of(&[]);
            self.entries.push(IndexEntry {
                raw_bytes: header.raw_bytes,
                stored_bytes,
                payload_sum: payload_sum(payload),
                tally,
            });
        }
        self.spool.push(&lead)?;
        self.spool.push(payload)?;
        self.raw_bytes += header.raw_bytes;
        self.data_hash.add_frame(header.raw_bytes, checksum_of(header));
        Ok(())
    }
}

fn checksum_of(header: &FrameHeader) -> Option<Checksum> {
    if let StoredContent::Data(checksum) = header.content { Some(checksum) } else { None }
}

struct SealedSegment {
    entry: StagedEntry,
    contents: Contents,
}

/// `None` once the segment is sealed.
type SharedSegment = Arc<Mutex<Option<OpenSegment>>>;

/// One put's segments on this worker, by index. Its methods block.
pub(super) struct Intake {
    pool_dir: Tree,
    pub dir: PartialDir,
    open: Mutex<HashMap<usize, SharedSegment>>,
    sealed: Mutex<HashMap<usize, SealedSegment>>,
}

impl Intake {
    pub fn new(pool_dir: Tree, dir: PartialDir) -> Self {
        Self { pool_dir, dir, open: Mutex::default(), sealed: Mutex::default() }
    }

    fn begin_segment(&self, index: usize) -> Result<OpenSegment> {
        ensure!(!self.sealed.lock().contains_key(&index), "a segment is sent twice");
        let name = index.to_string();
        let earlier = self.dir.take_file(&name).map(EarlierSegment::survey);
        let spool = Spool::new(self.pool_dir.clone(), self.dir.create_file(&name).context("cannot write in POOL_DIR")?);
        Ok(OpenSegment { spool, earlier, raw_bytes: 0, data_hash: DataHash::default(), entries: Vec::new() })
    }

    /// Runs `work` on a segment, which is begun if this is its first mention.
    fn with_segment<T>(&self, index: usize, work: impl FnOnce(&mut OpenSegment) -> Result<T>) -> Result<T> {
        let shared = {
            let mut open = self.open.lock();
            ensure!(open.len() < MOST_OPEN_SEGMENTS, "too many segments are unfinished");
            open.entry(index).or_default().clone()
        };
        match &mut *shared.lock() {
            Some(segment) => work(segment),
            empty => work(empty.insert(self.begin_segment(index)?)),
        }
    }

    /// Makes a segment durable, if it holds what the caller read.
    pub fn seal(&self, index: usize, data_hash: Checksum, tallies: &[RowTally]) -> Result<Contents> {
        let is_as_sent = self.with_segment(index, |segment| Ok(segment.data_hash.finish() == data_hash))?;
        ensure!(is_as_sent, "the segment did not arrive as it was sent");
        let shared = self.open.lock().remove(&index);
        let mut segment = shared.and_then(|shared| shared.lock().take()).context("a segment is sealed twice")?;
        // One frame is decoded sooner than an index is found.
        if tallies.len() == segment.entries.len() && (2..=MOST_INDEX_ENTRIES).contains(&tallies.len()) {
            segment.entries.iter_mut().zip(tallies).for_each(|(entry, tally)| entry.tally = *tally);
            segment.spool.push(&index_bytes(&segment.entries))?;
        }
        let copy = segment.spool.finish(segment.raw_bytes)?;
        copy.staged.file.sync_all().context("cannot write in POOL_DIR")?;
        self.sealed.lock().insert(index, SealedSegment { entry: copy.staged.entry, contents: copy.contents });
        Ok(copy.contents)
    }

    /// Hands over the file of a sealed segment, to become `copy`. It does not block.
    pub fn take_sealed(&self, copy: &CopyName) -> Result<StagedEntry> {
        let sealed = self.sealed.lock().remove(&(copy.segment.index as usize));
        Ok(sealed.filter(|sealed| sealed.contents == copy.contents).context("it has no such segment")?.entry)
    }
}

impl BlockWriter for Intake {
    const KEEPS_FRAMES: bool = true;

    fn held_hash(&self, sequence: &RelPath, block: &Block) -> Option<Hash> {
        let look_up = |segment: &mut OpenSegment| {
            Ok(segment.earlier_frame(block).and_then(|(_, frame)| checksum_of(&frame.header)))
        };
        // A fault comes up again when the block is written.
        self.with_segment(sequence_number(sequence).ok()?, look_up).ok()?
    }

    fn write(&self, sequence: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()> {
        self.with_segment(sequence_number(sequence)?, |segment| match data {
            BlockData::Bytes { codec, bytes, hash } => {
                let header =
                    FrameHeader::new(StoredContent::Data(hash), block.bytes, compression_of(codec), bytes.len() as u32);
                segment.append(&header, bytes)
            }
            BlockData::Hole => {
                segment.append(&FrameHeader::new(StoredContent::Hole, block.bytes, Compression::None, 0), &[])
            }
            BlockData::Held => {
                let (file, frame) = segment.earlier_frame(block).context("a frame that is not here was left out")?;
                let header = frame.header;
                let mut buffer = Buffer::take();
                let payload =
                    content::read(file, frame.payload.clone(), &mut buffer).context("cannot read in POOL_DIR")?;
                segment.append(&header, payload)
            }
        })
    }
}
