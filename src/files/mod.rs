//! Files on a local disk, as the engine's origin and target.

pub use crate::engine::source::{Coverage, FileOrigin};
