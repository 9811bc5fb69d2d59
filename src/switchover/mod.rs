//! Changing the master: `ptsrecover -equalize` and `pts promote`.
//!
//! | File | Job |
//! |---|---|
//! | `requests` | What the nodes of a set ask each other |
//! | `survey`, `promotion` | Find the others, and take over from the master. No I/O, and simulated in `simulation` |
//! | `inventory` | Lists a replica's files, in buckets with a sum for each |
//! | `plan` | Decides which node has the furthest version of each path. No I/O |
//! | `equalize`, `supply` | Fetch those versions, and send them |

mod equalize;
mod inventory;
mod plan;
mod promotion;
pub mod requests;
#[cfg(test)]
mod simulation;
mod supply;
mod survey;

pub use equalize::{Equalized, Equalizer};
pub use inventory::Stock;
pub use promotion::{Candidate, promote};
pub use supply::supply;
pub use survey::{Members, Survey, survey};
