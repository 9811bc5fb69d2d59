//! Lines up an earlier column with a later one, so that one can be predicted from the other. Touches only memory.
//!
//! The encoder and the decoder must line up alike, so this is part of the format.

/// The numbers of a column that has been written or read.
#[derive(Default)]
pub struct Finished {
    pub numbers: Vec<i64>,
    /// The record of each number, in order.
    pub records: Vec<u32>,
}

impl Finished {
    /// For each of `records`, this column's last number in or before that record, or else its first.
    pub fn aligned_with(&self, records: &[u32]) -> Vec<i64> {
        let Some(&first) = self.numbers.first() else { return vec![0; records.len()] };
        if self.records == records {
            return self.numbers.clone();
        }
        let mut passed = 0;
        let number_at = |&record: &u32| {
            // Steps that double keep a short column from walking through all of a long one.
            let mut step = 1;
            while self.records.get(passed + step - 1).is_some_and(|&own| own <= record) {
                passed += step;
                step *= 2;
            }
            let doubtful = &self.records[passed..self.records.len().min(passed + step - 1)];
            passed += doubtful.partition_point(|&own| own <= record);
            passed.checked_sub(1).map_or(first, |last| self.numbers[last])
        };
        records.iter().map(number_at).collect()
    }
}
