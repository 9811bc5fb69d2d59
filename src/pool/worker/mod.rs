//! A `ptsd` as a worker of a pool: its decisions, its shelf, and its ends of the pool's transfers.
//!
//! | Files | Job |
//! |---|---|
//! | `state`, `epoch`, `writes`, `tidy`, `drops`, `answers`, `membership` | The decisions. They reach the outside only through `World` and `Shelf` |
//! | `shelf`, `disk`, `spool` | The trait for a worker's disk, and the real one |
//! | `serve`, `intake`, `supply`, `gather`, `traffic` | Connections, and the origins and targets of transfers |
//! | `role` | Starting and stopping all of that |

mod answers;
mod disk;
mod drops;
mod epoch;
mod extract;
mod gather;
mod intake;
mod membership;
mod role;
mod serve;
mod shelf;
mod spool;
mod state;
mod supply;
mod tidy;
mod traffic;
mod writes;

pub use membership::{Membership, Presence};
pub use role::WorkerRole;
pub use serve::Reception;
pub use shelf::{Memo, Shelf};
pub use state::Worker;
pub use traffic::{TransferKind, TransferStatus};
