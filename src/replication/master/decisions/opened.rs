//! The watcher's answer to a feeder that cannot find a file where the index has it. This module touches nothing.

use crate::store::Error;
use crate::wire::{RelPath, Stat};

pub enum Opened<F> {
    File(F, Stat),
    /// Somebody deleted the file.
    Vanished,
    /// The file was replaced, pruned or excluded.
    Ended,
    /// The file is not where the index has it, and no event says why. A scan of `look_at` will tell.
    Lost {
        look_at: RelPath,
    },
    Unreadable(Error),
}
