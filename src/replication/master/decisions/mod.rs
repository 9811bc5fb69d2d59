//! The master's decisions: what an event means, what to journal, and what to offer next.
//!
//! Nothing in this folder touches a disk, a socket, a thread or a clock. The time is handed in as a
//! [`Moment`], and the disk and the index are behind four traits. Each trait has a real implementation
//! in the parent folder and an in-memory twin in `simulation/`, which drives the machines from a seed.
//!
//! | Machine | Decides | Sees the world through |
//! |---|---|---|
//! | [`watcher::Watcher`] | What to journal | [`watcher::WatchedDisk`], [`index::WriteIndex`] |
//! | [`feeder::Feeder`] | What to offer in one lane | [`feeder::FeederPort`], [`index::ReadIndex`] |
//! | [`delivery::DeliveryState`] | What a subordinate has, lacks and waits behind | values |
//! | [`doubts::CheckSchedule`] | Which doubts to settle now | values |

pub mod delivery;
pub mod doubts;
pub mod feeder;
pub mod hold;
pub mod index;
mod moment;
mod opened;
mod rules;
#[cfg(test)]
mod simulation;
pub mod watcher;

pub use moment::Moment;
pub use opened::Opened;
pub use rules::Rules;
