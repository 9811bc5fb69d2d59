//! Knows which cores this process may use, and pins threads to them. Touches only the scheduler's affinity masks.

use std::sync::LazyLock;

use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_setaffinity};

static ALLOWED: LazyLock<Vec<usize>> =
    LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect());

static USABLE: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(ALLOWED.len(), Into::into).clamp(1, 64));

/// The cores that the process was started with. The first call must come before any thread is pinned, because a new
/// thread inherits its parent's pin.
pub fn allowed() -> &'static [usize] {
    LazyLock::force(&USABLE);
    &ALLOWED
}

/// How many cores the process can keep busy, given the affinity and any quota that it was started with.
pub fn usable() -> usize {
    *USABLE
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
