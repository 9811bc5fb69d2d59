//! Guesses each number of a column from what came before, so that only the error is stored.

use super::format::Predictor;

const MOST_KEYS: usize = 1 << 15;
const UNSEEN: i64 = i64::MIN;

impl Predictor {
    pub fn source(self) -> Option<usize> {
        match self {
            Self::Column(index) | Self::Keyed(index) => Some(index.into()),
            Self::Zero | Self::Previous => None,
        }
    }
    /// Calls `visit` with each row's guess, and takes the true number from it. `None` if its
    /// source is not among the `earlier` columns.
    #[inline(always)]
    pub fn run(
        self,
        rows: usize,
        earlier: &[Vec<i64>],
        memory: &mut Vec<i64>,
        mut visit: impl FnMut(usize, i64) -> i64,
    ) -> Option<()> {
        let column = |index: u16| earlier.get(usize::from(index))?.get(..rows);
        match self {
            Self::Zero => (0..rows).for_each(|row| _ = visit(row, 0)),
            Self::Previous => _ = (0..rows).fold(0, |above, row| visit(row, above)),
            Self::Column(index) => column(index)?.iter().enumerate().for_each(|(row, &beside)| _ = visit(row, beside)),
            Self::Keyed(index) => {
                let (slots, mut above) = ((2 * rows).next_power_of_two().min(MOST_KEYS), 0);
                memory.clear();
                memory.resize(slots, UNSEEN);
                for (row, &key) in column(index)?.iter().enumerate() {
                    let hash = (key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
                    let slot = &mut memory[((hash * slots as u64) >> 32) as usize];
                    above = visit(row, if *slot == UNSEEN { above } else { *slot });
                    *slot = above;
                }
            }
        }
        Some(())
    }
}
