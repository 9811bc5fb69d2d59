//! Lets the sessions of one pipeline share each frame's read and compression. Touches only memory.
//!
//! The first session to plan a frame registers it. The others cut their pieces into the same frames, and take its
//! payload. A frame is let go once every session has taken it. So a session that is at most [`MOST_FRAMES`] behind
//! costs no work, and one that is further behind holds nobody back.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::codec::Method;
use crate::engine::origin::{FrameCell, OriginPiece, Sharing};
use crate::session::Treatment;

/// Each frame holds a chunk buffer.
const MOST_FRAMES: usize = 128;
/// A session that has not come for a frame by then is not keeping pace, or does not need that frame.
/// [`MOST_FRAMES`] take about as long at 50 Mbit/s.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq, Eq, Hash)]
struct PieceKey {
    origin: u64,
    range: Range<u64>,
    treatment: Treatment,
}

impl PieceKey {
    fn of(piece: &OriginPiece) -> Option<Self> {
        let Sharing::Recent(origin) = piece.origin.sharing() else { return None };
        // A patch suits only one sink's base.
        piece.base.is_none().then(|| Self { origin, range: piece.range.clone(), treatment: piece.treatment })
    }
}

struct SharedFrame {
    pieces: Vec<PieceKey>,
    /// `None` for `AUTO`.
    method: Option<Method>,
    cell: Arc<FrameCell>,
    missing_takers: usize,
    planned_at: Instant,
}

#[derive(Default)]
struct FrameTable {
    /// By each frame's first piece.
    frames: HashMap<PieceKey, SharedFrame>,
    /// The same keys, oldest first.
    order: VecDeque<PieceKey>,
    session_count: usize,
}

impl FrameTable {
    fn remove(&mut self, first: &PieceKey) {
        self.frames.remove(first);
        self.order.retain(|other| other != first);
    }
}

#[derive(Default)]
pub(super) struct SharedFrames(Mutex<FrameTable>);

/// One session's share in the frames. The others stop keeping frames for it when this is dropped.
pub(super) struct FrameShare(Arc<SharedFrames>);

impl FrameShare {
    pub fn new(shared: Arc<SharedFrames>) -> Self {
        shared.0.lock().session_count += 1;
        Self(shared)
    }

    /// How many pieces the frame has that another session began with `piece`.
    pub fn frame_length_from(&self, piece: &OriginPiece) -> Option<usize> {
        let first = PieceKey::of(piece)?;
        Some(self.0.0.lock().frames.get(&first)?.pieces.len())
    }

    /// The cell in which a frame of these pieces is packed. `None` if no other session could use it.
    pub fn cell_for(&self, pieces: &[OriginPiece], method: Option<Method>, now: Instant) -> Option<Arc<FrameCell>> {
        let mut table = self.0.0.lock();
        let missing_takers = table.session_count.checked_sub(1).filter(|others| *others > 0)?;
        let pieces: Vec<_> = pieces.iter().map(PieceKey::of).collect::<Option<_>>()?;
        let first = pieces.first()?.clone();
        if let Some(frame) = table.frames.get_mut(&first) {
            if frame.pieces != pieces || frame.method != method {
                return None;
            }
            let cell = frame.cell.clone();
            frame.missing_takers -= 1;
            if frame.missing_takers == 0 {
                table.remove(&first);
            }
            return Some(cell);
        }
        if table.order.len() == MOST_FRAMES
            && let Some(oldest) = table.order.pop_front()
        {
            table.frames.remove(&oldest);
        }
        let cell = Arc::<FrameCell>::default();
        table.order.push_back(first.clone());
        table.frames.insert(first, SharedFrame { pieces, method, cell: cell.clone(), missing_takers, planned_at: now });
        Some(cell)
    }

    /// Call once a second.
    pub fn expire(&self, now: Instant) {
        let FrameTable { frames, order, .. } = &mut *self.0.0.lock();
        frames.retain(|_, frame| now.saturating_duration_since(frame.planned_at) < LONGEST_WAIT);
        order.retain(|first| frames.contains_key(first));
    }
}

impl Drop for FrameShare {
    fn drop(&mut self) {
        let mut table = self.0.0.lock();
        table.session_count -= 1;
        if table.session_count == 0 {
            *table = FrameTable::default();
        }
    }
}
