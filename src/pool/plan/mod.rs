//! Where copies should be. Nothing here touches the catalogue, a worker or the clock.
//!
//! [`Placer`] chooses the holders of a new segment. [`plan`] lists the moves that the existing segments need.

mod arrangement;
mod fullness;
mod model;
mod placer;
mod segment_size;
#[cfg(test)]
mod tests;

pub use arrangement::plan;
pub use model::{Move, MoveReason, SegmentLoad, Standing, WorkerLoad};
pub use placer::Placer;
pub use segment_size::segment_bytes;
