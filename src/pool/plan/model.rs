//! What a plan takes and gives. Workers, zones and segments are numbers here. This file touches nothing outside.

/// What a worker can be counted on for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The worker is up, and takes new copies.
    Active,
    /// The worker is up, but is to be emptied.
    Leaving,
    /// The worker is down and expected back, so its copies still count.
    Away,
    /// The worker is down and not expected back, so its copies are replaced.
    Lost,
}

impl Standing {
    pub fn keeps_copies(self) -> bool {
        matches!(self, Self::Active | Self::Away)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkerLoad {
    pub zone: usize,
    pub weight: f64,
    pub standing: Standing,
    pub free_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct SegmentLoad {
    pub bytes: u64,
    pub holders_wanted: usize,
    /// The workers that have a sound copy, each once.
    pub holders: Vec<usize>,
    /// Whether the segment also has copies that are damaged, or second copies on one worker.
    pub has_useless_copies: bool,
    /// Whether copies may move only to even out the workers or the zones.
    pub may_balance: bool,
}

/// Why a move is made. Reasons sort by urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MoveReason {
    /// The segment has too few copies.
    Repair,
    /// The segment will have too few copies once the leaving workers have left.
    Drain,
    /// The segment has copies to spare. Nothing is copied.
    Trim,
    /// The copy evens out the workers or the zones.
    Balance,
}

/// Whoever carries out a move also retires the segment's useless copies, and those on lost or leaving workers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub reason: MoveReason,
    pub segment: usize,
    /// The worker that gets a copy, or `None` for a trim.
    pub to: Option<usize>,
    /// An active worker that gives up its copy.
    pub from: Option<usize>,
}
