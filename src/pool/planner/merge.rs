//! Joins the small parts that appends leave. Frames carry no offsets, so that is a concatenation.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use crate::pool::commit::{Draft, Upload};
use crate::pool::format::worker::{MergeInput, MergeRecord};
use crate::pool::plan::Standing;
use crate::pool::records::{Head, Holder, Id, Part, Segment, SegmentId};
use crate::pool::requests::{Fetch, Sources, Wanted};
use crate::pool::table::segment_bytes;
use crate::pool::view::{Overview, View};
use crate::pool::world::World;

const FEWEST_PARTS: usize = 8;
const MOST_PARTS: usize = 64;

/// The first run of parts worth joining. `None` stands for a part that has several segments of one stream.
fn run_to_merge(sizes: &[Option<u64>], limit: u64) -> Option<Range<usize>> {
    (0..sizes.len()).find_map(|start| {
        let mut total = 0u64;
        let fitting = sizes[start..]
            .iter()
            .take(MOST_PARTS)
            .map_while(|size| total.checked_add((*size)?).filter(|sum| *sum <= limit).inspect(|sum| total = *sum));
        let run = start..start + fitting.count();
        // A part that is larger than all the rest is not worth writing again yet.
        let is_even = sizes[start].is_some_and(|first| first <= total / 2);
        // The latest parts wait for more. Earlier ones will get no more neighbours.
        (is_even && run.len() >= if run.end == sizes.len() { FEWEST_PARTS } else { 2 }).then_some(run)
    })
}

pub struct Merge {
    head: Head,
    parts: Vec<Part>,
    /// For the listing, if there is one, and for the data.
    inputs: Vec<Vec<Sources>>,
    /// The holders of the first part's data, so that a table which stays put does.
    targets: Vec<Id>,
    overview: Overview,
}

impl Merge {
    pub fn due(view: &View, head: &Head) -> Option<Self> {
        if head.parts.len() < FEWEST_PARTS {
            return None;
        }
        let size = |part: &Part| {
            let raw = view.segments_of(part.id).map(|(_, segment)| segment.contents.raw_bytes);
            // A part that skips its beginning would have it again once merged.
            let is_whole = raw.clone().last() == Some(part.data_bytes);
            (is_whole && part.segments == part.listing_segments + 1 && part.listing_segments == u32::from(head.is_dir))
                .then(|| raw.fold(0, u64::saturating_add))
        };
        let parts = head.parts
            [run_to_merge(&head.parts.iter().map(size).collect::<Vec<_>>(), segment_bytes(head.data_bytes()))?]
        .to_vec();
        let segment = |part: &Part, index| view.segments.get_key_value(&SegmentId { part: part.id, index });
        let stream = |index| {
            parts
                .iter()
                .map(|part| segment(part, index).map(|(id, segment)| view.overview.sources(*id, segment, 0)))
                .collect()
        };
        let inputs = (0..parts[0].segments).map(stream).collect::<Option<_>>()?;
        let targets: Vec<_> =
            segment(&parts[0], parts[0].listing_segments)?.1.holders.iter().map(|holder| holder.worker).collect();
        let bytes = parts.iter().filter_map(size).sum();
        let is_at_rest = targets.len() == head.holders_wanted()
            && view.failures_survivable(head) >= head.copies.into()
            && targets.iter().all(|target| {
                view.overview.standing(*target) == Standing::Active && view.overview.alive[target].free_bytes > bytes
            });
        is_at_rest.then(|| Self { head: head.clone(), parts, inputs, targets, overview: view.overview.clone() })
    }

    pub async fn run(self, world: &impl World, id: Id) -> Result<()> {
        let Self { head, parts, inputs, targets, overview } = self;
        let draft =
            Draft::open_from(world, overview, id, None, None).await?.context("the pool has changed meanwhile")?;
        let wanted: Vec<_> = (0..)
            .zip(inputs)
            .map(|(index, inputs)| Wanted { segment: SegmentId { part: id, index }, inputs })
            .collect();
        let inputs = parts.iter().map(|part| MergeInput { part: part.id, data_bytes: part.data_bytes }).collect();
        let lineage = MergeRecord { part: id, inputs };
        let assemble = async |target: &Id| {
            let contact = draft.overview.roster.contact(*target).context("a holder has left the pool")?;
            let order = Fetch {
                intent: id,
                wanted: wanted.clone(),
                tables: Vec::new(),
                bytes_per_second: draft.overview.settings.rebalance_limit,
                merge: Some(lineage.clone()),
            };
            let outcomes = world.ask(&contact, &order).await?;
            outcomes.into_iter().collect::<Result<Vec<_>, _>>().map_err(anyhow::Error::msg)
        };
        let made = try_join_all(targets.iter().map(assemble)).await?;
        ensure!(
            made.iter().all(|contents| *contents == made[0] && contents.len() == wanted.len()),
            "the workers made different segments"
        );
        let holders: Vec<_> = targets.iter().map(|target| Holder::new(*target, id)).collect();
        let segments = made[0].iter().map(|&contents| Segment { contents, holders: holders.clone() }).collect();
        let merged = Part { id, data_bytes: parts.iter().map(|part| part.data_bytes).sum(), ..parts[0] };
        // The inputs are retired once this is committed.
        ensure!(
            made[0].last().is_some_and(|data| data.raw_bytes == merged.data_bytes),
            "the merged part has another size than its inputs"
        );
        draft
            .commit(world, &head.name, Upload { segments, strays: Vec::new() }, async |now| {
                let mut now =
                    now.filter(|now| now.copies == head.copies).context("the table has changed meanwhile")?.clone();
                let start = now
                    .parts
                    .windows(parts.len())
                    .position(|run| run == parts)
                    .context("the table has changed meanwhile")?;
                now.parts.splice(start..start + parts.len(), [merged]);
                Ok(Some(now))
            })
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appends_of_any_size_leave_few_parts_and_are_rewritten_few_times() {
        for size in [0, 1, 30, 1000, 9000] {
            let (mut sizes, mut rewritten, limit) = (vec![None], 0, 20_000);
            for _ in 0..2000 {
                sizes.push(Some(size));
                while let Some(run) = run_to_merge(&sizes, limit) {
                    let total = sizes[run.clone()].iter().flatten().sum::<u64>();
                    sizes.splice(run, [Some(total)]);
                    rewritten += total;
                }
            }
            assert!(
                sizes.len() as u64 <= 30 + 3 * 2000 * size / limit && rewritten <= 12 * 2000 * size,
                "{size}: {} {rewritten}",
                sizes.len()
            );
        }
    }
}
