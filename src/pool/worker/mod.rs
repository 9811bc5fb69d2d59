//! A `ptsd` as a worker of a pool: its decisions, its shelf, and its ends of the pool's transfers.

mod answers;
mod disk;
mod drops;
mod gather;
mod intake;
mod keeper;
mod membership;
mod role;
mod serve;
mod shelf;
mod spool;
mod supply;
mod traffic;

pub use keeper::Worker;
pub use membership::{Membership, Presence};
pub use role::WorkerRole;
pub use serve::Reception;
pub use shelf::{Memo, Shelf};
pub use traffic::{TransferKind, TransferStatus};
