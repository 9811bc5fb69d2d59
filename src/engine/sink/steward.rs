//! The say that a sink's owner may have in a session. Touches nothing.

use crate::wire::control::Op;

/// How many of a session's operations have come to each end.
#[derive(Clone, Copy, Default)]
pub struct Outcomes {
    /// In the ordered lane, failed ones included.
    pub durable: u64,
    pub failed: u64,
    pub unchanged: u64,
}

/// Lets a session begin before the source knows the target, and end without a last word from the source.
pub trait Steward {
    /// May change an operation, before the target checks it.
    fn place(&self, op: &mut Op);

    /// Whether the session is over. The source is sent what it is owed first.
    fn is_complete(&self, outcomes: Outcomes) -> bool;
}
