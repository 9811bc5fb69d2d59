//! The pool's sessions of the engine. Each segment travels as one sequence of blocks.
//!
//! | Transfer | Origin | Target |
//! |---|---|---|
//! | A put | `table/blocks`: the user's files | `worker/intake`: a shelf, which keeps the frames as they came |
//! | A get | `worker/supply`: a copy's frames, as stored | `table/get`: the user's directory |
//! | A move or a merge | `worker/supply`: a copy's bytes | `worker/gather`: a shelf |
//!
//! This folder has what both ends share, and the dialling end of each kind of session.

mod assigned;
pub mod messages;
mod pull;
mod push;
mod stall;

pub use pull::{Puller, SegmentWriter};
pub use push::HolderSession;
pub use stall::{TRANSFER_SILENCE_LIMIT, until_stuck};
