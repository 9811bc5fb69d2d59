//! Judges free space, here or on a subordinate. Asks the file system for its size.

use super::result::CheckResult;
use crate::store::{Capacity, Tree};
use crate::telemetry::human_bytes;

pub(super) fn is_short_of_space(free_bytes: u64) -> bool {
    free_bytes < 1_000_000_000
}

pub(super) fn is_full(free_bytes: u64) -> bool {
    free_bytes < 1 << 20
}

pub(super) fn check_space(check: &str, tree: &Tree) -> CheckResult {
    let place = tree.location().display();
    let Capacity { free_bytes, size_bytes } = match tree.capacity() {
        Ok(capacity) => capacity,
        Err(error) => return CheckResult::failure(check, format!("cannot look at {place}: {error}")),
    };
    let is_low = is_short_of_space(free_bytes) || free_bytes < size_bytes / 20;
    CheckResult::ok(check, format!("{} free of {} in {place}", human_bytes(free_bytes), human_bytes(size_bytes)))
        .warn_if(is_low, "free some space; on a master, `pts prune` deletes what is replicated")
        .fail_if(is_full(free_bytes), "free some space; nothing more can be written there")
}
