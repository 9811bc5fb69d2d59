//! The index on disk, in redb. What its contents mean is in `decisions/index/`.

mod buffered;
mod database;
mod format;
mod schema;
mod tables;

pub use database::Index;
