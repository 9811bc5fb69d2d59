//! Decides what to offer next, in one lane of one subordinate's session.
//!
//! `machine` says which entry's turn it is, `translate` what the entry has come to mean since it was
//! journalled, and `describe` which bytes go with it. This folder sees files only through [`FeederPort`].

mod copies;
mod describe;
mod machine;
mod merge;
mod port;
mod siblings;
mod translate;
mod trickle;

pub use machine::{Errand, FeedBatch, Feeder, Repair};
pub use port::{DueOperation, FeederPort, IndexView, Portion, UnsentFile};
pub use trickle::Trickle;
