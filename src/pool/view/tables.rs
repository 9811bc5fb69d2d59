//! Each table's size and safety, as `pts table list` shows them. Touches nothing.

use std::collections::HashMap;

use super::View;
use crate::pool::records::{Head, Id};
use crate::pool::table_status::TableStatus;

/// A worker without a zone is a zone of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Zone<'a> {
    Named(&'a str),
    Own(Id),
}

impl View {
    fn table_status(&self, head: &Head, zones: &HashMap<Id, Zone<'_>, foldhash::fast::RandomState>) -> TableStatus {
        let mut status = TableStatus {
            name: head.name.to_string(),
            copies: head.copies,
            failures_survivable: i64::MAX,
            zone_failures_survivable: i64::MAX,
            bytes: head.data_bytes(),
            stored_bytes: 0,
            segments: 0,
            is_directory: head.is_dir,
            redist_up_policy: self.overview.settings.policy(&head.name, head.policy),
        };
        let mut reached = Vec::new();
        for (_, segment) in head.part_ids().flat_map(|part| self.segments_of(part)) {
            status.stored_bytes = status.stored_bytes.saturating_add(segment.contents.stored_bytes);
            status.segments += 1;
            reached.clear();
            let reachable = segment.holders.iter().filter(|holder| self.overview.is_reachable(holder));
            reached
                .extend(reachable.map(|holder| zones.get(&holder.worker).copied().unwrap_or(Zone::Own(holder.worker))));
            status.failures_survivable = status.failures_survivable.min(reached.len() as i64 - 1);
            reached.sort_unstable();
            reached.dedup();
            status.zone_failures_survivable = status.zone_failures_survivable.min(reached.len() as i64 - 1);
        }
        // A segment that has no record has no holders.
        if status.segments < head.parts.iter().map(|part| part.segments as usize).sum::<usize>().max(1) {
            status.failures_survivable = -1;
            status.zone_failures_survivable = -1;
        }
        status
    }

    pub fn table_statuses(&self) -> Vec<TableStatus> {
        let members = self.overview.roster.members.iter();
        let zones = members.filter_map(|(id, member)| Some((*id, Zone::Named(member.zone.as_ref()?)))).collect();
        self.heads.values().map(|head| self.table_status(head, &zones)).collect()
    }
}
