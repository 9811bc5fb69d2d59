//! Tells from a few numbers whether two files begin much alike, so that a sink can pick a twin without reading it all.

use super::marks::roll;
use crate::wire::delta::Sketch;

/// A smaller file is sent sooner than a twin is found.
pub const LEAST_TWIN_BYTES: u64 = 128 << 10;
/// How much of a file's start is sketched.
pub const SKETCHED_BYTES: usize = 16 << 10;
const LEAST_SHARED_VALUES: usize = 3;

/// The least few values that a rolling hash takes over `start`. Bytes that two files share give the same values,
/// wherever they lie.
pub fn sketch(start: &[u8]) -> Sketch {
    let mut least = [u32::MAX; 8];
    let mut state = 0;
    for &byte in start {
        state = roll(state, byte);
        let value = (state >> 32) as u32;
        if let [.., greatest] = least
            && value < greatest
            && !least.contains(&value)
        {
            least.rotate_right(1);
            least[0] = value;
            least.sort_unstable();
        }
    }
    Sketch(least)
}

pub fn resemble(one: &Sketch, other: &Sketch) -> bool {
    one.0.iter().filter(|value| other.0.contains(value)).count() >= LEAST_SHARED_VALUES
}
