//! Why this subordinate is not receiving, for its own status.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::wire::RelPath;
use crate::wire::control::{Halt, Lane};

/// A master that is refused calls again every two seconds, so an older refusal is over.
const REFUSAL_LASTS: Duration = Duration::from_secs(15);

#[derive(Default)]
struct TroubleState {
    halts: [Option<Halt>; 2],
    /// The run of the master that was told of those halts.
    run: u64,
    refusal: Option<(String, Instant)>,
}

#[derive(Default)]
pub struct ReplicaTroubles(Mutex<TroubleState>);

impl ReplicaTroubles {
    pub(super) fn clear(&self) {
        *self.0.lock() = TroubleState::default();
    }

    /// Call when a caller that may be the master is turned away.
    pub fn note_refusal(&self, cause: String) {
        self.0.lock().refusal = Some((cause, Instant::now()));
    }

    pub(super) fn note_admitted(&self, run: u64) {
        let mut state = self.0.lock();
        state.refusal = None;
        // A new run knows of no halt, and will never ask whether it is over.
        if std::mem::replace(&mut state.run, run) != run {
            state.halts = Default::default();
        }
    }

    pub(super) fn note_halt(&self, halt: Halt) {
        let lane = halt.lane;
        self.0.lock().halts[lane] = Some(halt);
    }

    pub(super) fn note_ready(&self, lane: Lane) {
        self.0.lock().halts[lane] = None;
    }

    /// Refusals count only while no master is connected: strangers call too.
    pub fn list(&self, is_connected: bool) -> Vec<(RelPath, String)> {
        let state = self.0.lock();
        let halts = state.halts.iter().flatten().map(|halt| (halt.path.clone(), halt.cause.clone()));
        let refusal = state.refusal.iter().filter(|(_, at)| !is_connected && at.elapsed() < REFUSAL_LASTS);
        halts.chain(refusal.map(|(cause, _)| (RelPath::ROOT, cause.clone()))).collect()
    }
}
