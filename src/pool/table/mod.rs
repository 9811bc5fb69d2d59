//! What a user does to one table. These commands touch the user's files, the catalogue and the workers.

mod blocks;
mod build;
mod client;
pub mod edits;
mod get;
mod holders;
mod listing;
mod local;
mod paths;
mod put;
mod snapshot;
mod upload;

pub use client::TableClient;
pub use get::get;
pub use put::{Put, append, put};
