//! Follows the files that are written in place, such as a database's, so that only their changed pages travel.
//!
//! A master remembers a hash for each page of what it has sent to a subordinate. After a change it takes a
//! *snapshot*: it reads the file, and keeps the pages that differ. Those travel unasked, and the subordinate reads nothing.

mod memory;
mod snapshot;
mod tracker;

pub use memory::PageMemory;
pub use tracker::{Offered, Surroundings, TrackedFile, Tracker};
