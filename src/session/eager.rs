//! Decides which small files follow their offers unasked. Touches nothing.
//!
//! Asking costs a round trip, and saves the bytes of a file that the sink has. So on a long link a file is sent unasked
//! where the sink is known to have nothing, and where a few small files are all that there is to send.

use std::collections::VecDeque;

use crate::delta::LEAST_TWIN_BYTES;
use crate::wire::control::{Action, Op};
use crate::wire::{CHUNK_BYTES, RelPath};

/// A guess is made only for this few operations and bytes. In a longer run, the round trips of the questions overlap.
const MOST_GUESSED_OPERATIONS: usize = 16;
const MOST_GUESSED_BYTES: u64 = 64 << 10;
/// A walk has soon left all but the latest directories behind.
const MOST_FRESH_DIRS: usize = 16;

pub struct Eagerness {
    /// On a short link a question costs next to nothing, and lets the sink create the file ahead of its bytes.
    is_link_long: bool,
    /// Directories that hold only what this session has sent. None lies in an earlier one.
    fresh_dirs: VecDeque<RelPath>,
}

impl Eagerness {
    pub fn new(is_link_long: bool) -> Self {
        Self { is_link_long, fresh_dirs: VecDeque::new() }
    }

    fn is_fresh(&self, path: &RelPath) -> bool {
        self.fresh_dirs.iter().any(|dir| path.is_within(dir))
    }

    pub fn note_fresh(&mut self, dir: RelPath) {
        if !self.is_fresh(&dir) {
            self.fresh_dirs.drain(..self.fresh_dirs.len() / MOST_FRESH_DIRS);
            self.fresh_dirs.push_back(dir);
        }
    }

    /// Call when all is sent. Later operations are likely to be about files that the sink has by now.
    pub fn forget_fresh(&mut self) {
        self.fresh_dirs.clear();
    }

    /// Marks the files among `ops`, which are about to join `unfinished_count` operations in their lane.
    pub fn choose<'a>(&self, unfinished_count: usize, ops: impl ExactSizeIterator<Item = &'a mut Op>) {
        if !self.is_link_long {
            return;
        }
        let guesses = unfinished_count + ops.len() <= MOST_GUESSED_OPERATIONS;
        let mut room = guesses.then_some(MOST_GUESSED_BYTES);
        for op in ops {
            let Action::File(file) = &mut op.action else { continue };
            if file.link.is_some() || file.size != file.size_now || file.size > CHUNK_BYTES {
                continue;
            }
            // A larger file may have a twin elsewhere, unless the whole target is fresh.
            if self.is_fresh(&op.path) && (file.size < LEAST_TWIN_BYTES || self.is_fresh(&RelPath::ROOT)) {
                file.is_eager = true;
            } else if let Some(left) = room.and_then(|room| room.checked_sub(file.size)) {
                room = Some(left);
                file.is_eager = true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::control::FileOffer;

    fn chosen(eagerness: &Eagerness, unfinished_count: usize, files: &[(&str, u64)]) -> Vec<bool> {
        let op = |&(path, size): &(&str, u64)| {
            let offer = FileOffer { size, size_now: size, ..FileOffer::default() };
            Op::new(RelPath::new(path).unwrap(), 0, Action::File(offer))
        };
        let mut ops: Vec<_> = files.iter().map(op).collect();
        eagerness.choose(unfinished_count, ops.iter_mut());
        ops.iter().map(|op| op.action.unasked_range().is_some()).collect()
    }

    #[test]
    fn only_a_little_is_sent_on_a_guess_and_only_on_a_long_link() {
        let files = [("a", 40_000), ("b", 40_000), ("c", 10)];
        assert_eq!(chosen(&Eagerness::new(true), 0, &files), [true, false, true]);
        assert_eq!(chosen(&Eagerness::new(true), 14, &files), [false; 3]);
        assert_eq!(chosen(&Eagerness::new(false), 0, &files), [false; 3]);
    }

    #[test]
    fn files_too_small_for_a_twin_go_unasked_into_a_fresh_directory_until_a_pause() {
        let files = [("new/deep/a", LEAST_TWIN_BYTES - 1), ("new/b", LEAST_TWIN_BYTES), ("newer", 10)];
        let mut eagerness = Eagerness::new(true);
        eagerness.note_fresh(RelPath::new("new").unwrap());
        for number in 0..100 {
            eagerness.note_fresh(RelPath::new(format!("new/{number}")).unwrap());
        }
        assert_eq!(chosen(&eagerness, 5000, &files), [true, false, false]);
        eagerness.forget_fresh();
        assert_eq!(chosen(&eagerness, 5000, &files), [false; 3]);
    }
}
