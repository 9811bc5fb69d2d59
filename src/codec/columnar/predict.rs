//! Guesses each number of a column from what came before, so that only the error is stored. Touches only memory.
//!
//! The encoder and the decoder must guess alike, so even the hash and the number of slots are part of the format.

use super::format::Predictor;

const MOST_SLOTS: usize = 1 << 15;
const UNSEEN: i64 = i64::MIN;

impl Predictor {
    /// The earlier column that this predictor reads, if any.
    pub fn reference(self) -> Option<usize> {
        match self {
            Self::Column(index) | Self::Keyed(index) => Some(index.into()),
            Self::Zero | Self::Previous => None,
        }
    }

    /// The same kind of predictor, reading column 0.
    pub fn with_first_column(self) -> Self {
        match self {
            Self::Column(_) => Self::Column(0),
            Self::Keyed(_) => Self::Keyed(0),
            Self::Zero | Self::Previous => self,
        }
    }

    /// Calls `visit` with each row and its guess, and takes the row's true number in return. Returns `None` if the
    /// reference column is not among the `earlier` ones. `last_by_key` is scratch space.
    #[inline(always)]
    pub fn guess_rows(
        self,
        rows: usize,
        first_guess: i64,
        earlier: &[Vec<i64>],
        last_by_key: &mut Vec<i64>,
        mut visit: impl FnMut(usize, i64) -> i64,
    ) -> Option<()> {
        let column = |index: u16| earlier.get(usize::from(index))?.get(..rows);
        match self {
            Self::Zero => {
                for row in 0..rows {
                    visit(row, 0);
                }
            }
            Self::Previous => {
                let mut above = first_guess;
                for row in 0..rows {
                    above = visit(row, above);
                }
            }
            Self::Column(index) => {
                for (row, &beside) in column(index)?.iter().enumerate() {
                    visit(row, beside);
                }
            }
            Self::Keyed(index) => {
                // Keys that collide share a slot, which costs only a wrong guess.
                let slots = (2 * rows).next_power_of_two().min(MOST_SLOTS);
                last_by_key.clear();
                last_by_key.resize(slots, UNSEEN);
                let mut above = first_guess;
                for (row, &key) in column(index)?.iter().enumerate() {
                    let hash = (key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
                    let slot = &mut last_by_key[((hash * slots as u64) >> 32) as usize];
                    above = visit(row, if *slot == UNSEEN { above } else { *slot });
                    *slot = above;
                }
            }
        }
        Some(())
    }
}
