//! Knows which cores this process may use, and pins threads to them. Touches only the scheduler's affinity masks.

use std::sync::LazyLock;

use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_setaffinity};

static ALLOWED: LazyLock<Vec<usize>> =
    LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect());

/// The cores that the process was started with. The first call must come before any thread is pinned, because a new
/// thread inherits its parent's pin.
pub fn allowed() -> &'static [usize] {
    &ALLOWED
}

/// Pins the calling thread. Returns false if the kernel refuses.
pub(super) fn pin(core: usize) -> bool {
    core_affinity::set_for_current(CoreId { id: core })
}

pub(super) fn unpin() {
    let mut cores = CpuSet::new();
    for &core in allowed() {
        cores.set(core);
    }
    let _ = sched_setaffinity(None, &cores);
}
