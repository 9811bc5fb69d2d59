//! The transfer engine behind `ptsd`, `pts`, `ptsconfigure` and `ptsrecover`. ARCHITECTURE.md is the map.
//!
//! The modules are public for the programs and the tests. They are not a stable interface.

pub mod cli;
pub mod codec;
pub mod config;
pub mod copy;
pub mod daemon;
pub mod delta;
pub mod doctor;
pub mod engine;
pub mod files;
pub mod history;
pub mod io;
pub mod link;
pub mod pool;
pub mod replication;
pub mod session;
pub mod store;
pub mod switchover;
pub mod telemetry;
pub mod wire;
