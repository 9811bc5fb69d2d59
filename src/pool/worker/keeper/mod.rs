//! A worker's decisions about its own shelf: what to keep, what to remember and what to unlink.
//!
//! These files reach the catalogue only through `World`, and the disk only through `Shelf`.
//!
//! | File | Job |
//! |---|---|
//! | `state` | What the worker remembers, in memory and on its shelf |
//! | `epoch` | Reading the catalogue, and noticing that it has lost something |
//! | `writes` | Taking in copies, and witnessing commits |
//! | `tidy` | Unlinking retired copies |

mod epoch;
mod state;
mod tidy;
mod writes;

pub(super) use epoch::EpochStep;
pub(super) use state::ShelfState;
pub use state::Worker;
