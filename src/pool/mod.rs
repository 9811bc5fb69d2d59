//! The pool: tables as immutable segments, spread over workers. docs/pool.md says what users see,
//! and ARCHITECTURE.md why nothing is lost.
//!
//! Everything that decides is written against [`World`] and [`worker::Shelf`], so that the
//! simulation runs the same code as the daemon.

pub mod admin;
pub mod catalogue;
mod commit;
pub mod format;
mod frames;
mod net;
pub mod plan;
mod planner;
mod projector;
pub mod records;
mod recover;
pub mod requests;
mod rows;
pub mod settings;
#[cfg(test)]
mod simulation;
pub mod status;
pub mod table;
mod table_status;
mod transfer;
mod view;
mod witness;
pub mod worker;
mod world;

pub use net::{Access, Net};
pub use recover::{RecoveryCause, recover};
pub use view::TableOpening;
pub use world::{World, leased};
