//! Keeping replicas of a live tree: what to send and when, and what a replica may give up.

pub mod master;
pub mod pauses;
pub mod report;
pub mod requests;
pub mod set;
pub mod subordinate;
pub mod unlink;
