//! The *base* of an attempt: the file from which the new one takes the bytes that do not travel. Reads the disk.

use std::fs::File;
use std::sync::Arc;

use super::destination::Destination;
use super::twins::begins_like;
use crate::delta;
use crate::io::Buffer;
use crate::store::{content, stat_of, writers};
use crate::wire::control::FileOffer;
use crate::wire::delta::Wish;
use crate::wire::{CHUNK_BYTES, RelPath, Stat};

#[derive(Clone)]
pub(super) struct BaseFile {
    pub file: Arc<File>,
    /// How the file looked before any of it was hashed.
    pub stat: Stat,
    /// The file is not the one at the offered path.
    pub is_twin: bool,
    /// The twin is in a link-dest, and is linked to if it is equal.
    pub is_link_dest: bool,
    /// Any change since `stat` shows in the file's stat. For the old file, only a memorable offer finds that out.
    pub is_quiet: bool,
}

impl BaseFile {
    /// The old file, unless it begins otherwise than the offered one and a twin does not.
    pub fn choose(destination: &Destination, path: &RelPath, offer: &FileOffer, old: Option<Self>) -> Option<Self> {
        let is_unlike_old =
            |sketch: &&_| old.as_ref().is_none_or(|old| !old.is_link_dest && !begins_like(&old.file, sketch));
        let Some(sketch) = offer.sketch.as_deref().filter(is_unlike_old) else { return old };
        let Destination { tree, twins, guard, .. } = destination;
        let try_twin = |twin: RelPath| {
            let (file, stat) = guard.may_compare(path, &twin).then(|| tree.open_file(&twin).ok())??;
            // Bytes that match are taken over later, with only the stat to show that they are still the same.
            let is_usable = begins_like(&file, sketch) && {
                std::thread::sleep(writers::CLOCK_TICK.saturating_sub(stat.ctime.age()));
                writers::is_quiet(&file, &stat)
            };
            is_usable.then(|| Self { file: Arc::new(file), stat, is_twin: true, is_link_dest: false, is_quiet: true })
        };
        let moved = guard.seeks_moved_files().then(|| twins.moved(tree, offer)).flatten().and_then(try_twin);
        moved.or_else(|| twins.neighbours(tree, path, offer).into_iter().find_map(try_twin)).or(old)
    }

    /// Whether the hashes that were taken of the file still hold.
    pub fn is_unchanged(&self) -> bool {
        stat_of(&self.file).is_ok_and(|now| now == self.stat)
    }

    /// The outline ends early if the file does, or cannot be read.
    pub fn outline(&self, wish: &Wish) -> Vec<u8> {
        let mut marks = Vec::new();
        let mut buffer = Buffer::take();
        for start in wish.range.clone().step_by(CHUNK_BYTES as usize) {
            let range = start..wish.range.end.min(start + CHUNK_BYTES);
            let Ok(bytes) = content::read(&self.file, range, &mut buffer) else { break };
            delta::outline(bytes, wish.block_bytes as usize, wish.transfer, &mut marks);
        }
        marks
    }
}
