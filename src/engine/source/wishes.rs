//! Gathers the wishes of the frames that are being narrowed into a few messages, and hands out the answers.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::delta::outline_bytes;
use crate::wire::control::ToSink;
use crate::wire::delta::{MOST_OUTLINE_BYTES, MOST_WISH_LISTS, MOST_WISHED_BYTES, Wish};

/// Each message costs a packet and a wake-up at both ends, so wishes wait this long for company.
const GATHERING: Duration = Duration::from_millis(4);
const FRAMES_PER_MESSAGE: usize = 32;

/// One frame's wishes in one round.
pub(super) struct FrameWishes {
    pub wishes: Vec<Wish>,
    pub outlines: oneshot::Sender<Vec<Vec<u8>>>,
}

#[derive(Default)]
pub(super) struct WishDesk {
    /// Each with the time at which it came.
    unsent: VecDeque<(Instant, FrameWishes)>,
    unanswered: HashMap<u64, Vec<FrameWishes>>,
    last_id: u64,
}

impl WishDesk {
    pub fn push(&mut self, wishes: FrameWishes, now: Instant) {
        self.unsent.push_back((now, wishes));
    }

    /// When `poll_message` will have something, unless more wishes come first.
    pub fn due_at(&self) -> Option<Instant> {
        let (since, _) = self.unsent.front().filter(|_| self.unanswered.len() < MOST_WISH_LISTS)?;
        Some(if self.unsent.len() >= FRAMES_PER_MESSAGE { *since } else { *since + GATHERING })
    }

    pub fn poll_message(&mut self, now: Instant) -> Option<ToSink> {
        self.due_at().filter(|due| *due <= now)?;
        let mut frames = Vec::new();
        let mut read_bytes = 0;
        let mut answer_bytes = 0;
        // One frame alone is far within both limits.
        while let Some((_, frame)) = self.unsent.pop_front_if(|(_, frame)| {
            read_bytes += frame.wishes.iter().map(Wish::read_bytes).sum::<u64>();
            answer_bytes += frame.wishes.iter().map(outline_bytes).sum::<u64>();
            read_bytes <= MOST_WISHED_BYTES && answer_bytes <= MOST_OUTLINE_BYTES
        }) {
            frames.push(frame);
        }
        self.last_id += 1;
        let wishes = frames.iter().flat_map(|frame| frame.wishes.iter().cloned()).collect();
        self.unanswered.insert(self.last_id, frames);
        Some(ToSink::Wishes { id: self.last_id, wishes })
    }

    pub fn hear(&mut self, id: u64, outlines: Vec<Vec<u8>>) {
        let mut outlines = outlines.into_iter();
        for frame in self.unanswered.remove(&id).unwrap_or_default() {
            let _ = frame.outlines.send(outlines.by_ref().take(frame.wishes.len()).collect());
        }
    }
}
