//! Settles the race for a lane's last entry, between a feeder that would send it and the watcher that
//! would merge it into the next. If both won, its bytes would go twice. This module touches nothing.

/// The claims on one lane. The watcher and all feeders share one value.
#[derive(Clone, Copy, Default)]
pub struct Claims {
    /// Entries up to here may have been sent.
    read_up_to: u64,
    /// The entry that the latest merge made.
    merged_into: u64,
}

impl Claims {
    /// For a new run, in which any entry up to `head` may have been sent by an earlier one.
    pub fn starting_at(head: u64) -> Self {
        Self { read_up_to: head, merged_into: 0 }
    }

    /// Call before sending the entry at `head`, the last of its lane in some snapshot. Returns false if
    /// the entry may have been merged since, in which case the watcher is about to wake the feeders.
    pub fn claim_for_sending(&mut self, head: u64) -> bool {
        self.read_up_to = self.read_up_to.max(head).max(self.merged_into);
        head >= self.merged_into
    }

    /// Call before merging the entry at `head` into a new one at `position`. Returns false if it may have been sent.
    pub fn claim_for_merging(&mut self, head: u64, position: u64) -> bool {
        let is_unread = head > self.read_up_to;
        if is_unread {
            self.merged_into = position;
        }
        is_unread
    }
}
