//! The sending end of a session: reads origins, compresses, and sends frames down the streams.
//!
//! A frame goes `coordinator` → `job` (`read`, `encode`) → `send`, and each step reports back by `events`.

mod coordinator;
mod diagnosis;
mod encode;
mod events;
mod handle;
mod hashed;
mod job;
mod narrow;
mod pipeline;
mod read;
mod retry;
mod send;
mod shared_frames;
mod stream_set;
mod wishes;

pub use coordinator::SourceDriver;
pub use events::Submission;
pub use handle::{AskError, Asked, Source, Totals};
pub use pipeline::{Pipeline, StreamPlan, one_shot_config};

pub use crate::wire::control::Ended;
