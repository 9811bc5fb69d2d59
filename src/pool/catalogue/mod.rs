//! The pool's records, and the few requests that read and change them. [`Etcd`] answers those over the network, and
//! [`Embedded`] from a file in the daemon's home. [`Memory`] holds the rules of the embedded one, and touches nothing.

mod embedded;
mod entry;
mod etcd;
mod found;
pub mod keys;
mod memory;
pub mod requests;
mod txn;

pub use embedded::Embedded;
pub use entry::Entry;
pub use etcd::Etcd;
pub use found::Found;
pub use memory::Memory;
pub use requests::OutOfSpace;
pub use txn::{Lease, MOST_OPS, MOST_TXN_BYTES, Read, Txn, TxnReply, Write};
