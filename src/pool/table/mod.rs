//! What a user does to one table. These commands touch the user's files, the catalogue and the workers.

mod append;
mod blocks;
mod build;
mod client;
pub mod edits;
mod get;
mod holders;
mod input;
mod listing;
mod local;
mod output;
mod part;
mod paths;
mod pieces;
mod put;
mod row_get;
mod seam;
mod snapshot;
mod upload;

pub use append::{AppendTerms, append};
pub use client::TableClient;
pub use get::get;
pub use part::{ListedFile, get_part, list_files};
pub use put::{Put, put};
pub use row_get::Choice;
pub use seam::Joining;
