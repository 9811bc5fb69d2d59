//! `run/ptsd.sock`, over which the commands ask the daemon of their home. A connection carries one request.
//! `run/archive.sock` serves only `pts archive`, and so may be open to more users.
//!
//! To add a request, declare it in `requests.rs` and give it an arm in `answers.rs`. A command then calls [`ask`].

mod answers;
mod client;
pub mod requests;
mod server;
mod socket;

pub use client::{STATUS_PATIENCE, TimedOut, archive, ask, ask_with_updates, fetch_latencies, fetch_status, reload};
pub(super) use server::ControlSocket;
