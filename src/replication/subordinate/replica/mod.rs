//! A replica as the engine's target. It overwrites only what its ledger says is the master's, and keeps anything else.
//!
//! This folder touches the replica's tree and its ledger.

mod bytes;
mod ledger_batch;
mod links;
mod names;
mod rules;
mod steps;

pub use rules::Replica;
