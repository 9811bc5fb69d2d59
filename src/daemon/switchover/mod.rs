//! The daemon's part in a change of master. `crate::switchover` decides, and these files act.
//!
//! `member` answers the other nodes, `candidate` runs this node's own commands, and `summons` brings back awaited nodes.

mod candidate;
mod member;
mod summons;

pub use candidate::{Recovery, equalize_with_survivors, promote};
pub use member::{answer, stock};
pub use summons::keep_summoning;
