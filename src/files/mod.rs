//! Files on a local disk, as the engine's origin and target. Replication and copies both build on these.

pub mod live;
mod origin;
mod pages;
mod readings;
pub mod target;
mod unfinished;

pub use origin::{Coverage, FileOrigin};
pub use unfinished::AheadOrigin;
