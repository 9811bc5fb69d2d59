//! The cores this process may use, and pinning to them.

use std::sync::LazyLock;

use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_setaffinity};

static ALLOWED: LazyLock<Vec<usize>> =
    LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect());

/// Read once, before any thread is pinned: a new thread inherits its parent's pin.
pub fn allowed() -> &'static [usize] {
    &ALLOWED
}

pub(super) fn pin(core: usize) -> bool {
    core_affinity::set_for_current(CoreId { id: core })
}

pub(super) fn unpin() {
    let mut cores = CpuSet::new();
    allowed().iter().for_each(|&core| cores.set(core));
    let _ = sched_setaffinity(None, &cores);
}
