//! Joins the small parts that appends leave. This file calls the catalogue and the workers.
//!
//! Frames carry no offsets, so a worker makes the merged part by concatenating its inputs. The merge is then committed
//! like any other change to a table.

use std::ops::Range;

use anyhow::{Context, Error, Result, ensure};
use futures_util::future::try_join_all;

use crate::pool::commit::{Draft, Upload};
use crate::pool::format::worker::{MergeInput, MergeRecord};
use crate::pool::plan::Standing;
use crate::pool::plan::segment_bytes;
use crate::pool::records::{Contents, Head, Holder, Id, Part, Segment, SegmentId};
use crate::pool::requests::{Fetch, Sources, Wanted};
use crate::pool::view::{Overview, View};
use crate::pool::world::World;

/// A table is left alone until it has so many parts, and so are its latest parts.
const FEWEST_PARTS: usize = 8;
const MOST_PARTS: usize = 64;

/// Returns the first range of parts that is worth joining. A size of `None` stands for a part that cannot be merged.
fn range_to_merge(sizes: &[Option<u64>], most_bytes: u64) -> Option<Range<usize>> {
    for (start, first_bytes) in sizes.iter().enumerate() {
        let Some(first_bytes) = *first_bytes else { continue };
        let mut end = start;
        let mut total_bytes = 0u64;
        for size in sizes[start..].iter().take(MOST_PARTS) {
            match size.and_then(|bytes| total_bytes.checked_add(bytes)) {
                Some(sum) if sum <= most_bytes => total_bytes = sum,
                _ => break,
            }
            end += 1;
        }
        // The latest parts wait for more. Earlier ones will get no more neighbours.
        let fewest_parts = if end == sizes.len() { FEWEST_PARTS } else { 2 };
        // A part that is larger than all the rest together is not worth writing again yet.
        if end - start >= fewest_parts && first_bytes <= total_bytes / 2 {
            return Some(start..end);
        }
    }
    None
}

/// Returns the raw bytes of a part that can be merged, which is one with a single segment for each section of its table.
fn mergeable_bytes(view: &View, head: &Head, part: &Part) -> Option<u64> {
    if part.listing_segments != u32::from(head.is_dir) || part.segments != part.listing_segments + 1 {
        return None;
    }
    let raw_bytes = view.segments_of(part.id).map(|(_, segment)| segment.contents.raw_bytes);
    // A part that skips its beginning would have that beginning again once merged.
    if raw_bytes.clone().last() != Some(part.data_bytes) {
        return None;
    }
    Some(raw_bytes.fold(0, u64::saturating_add))
}

/// Returns where each part's segment of this index can be read, or `None` if one has no record.
fn sources_at_index(view: &View, parts: &[Part], index: u32) -> Option<Vec<Sources>> {
    let sources_of = |part: &Part| {
        let id = SegmentId { part: part.id, index };
        Some(view.overview.sources(id, view.segments.get(&id)?, 0))
    };
    parts.iter().map(sources_of).collect()
}

pub struct Merge {
    head: Head,
    /// The adjacent parts to be joined.
    parts: Vec<Part>,
    /// The inputs of each new segment: the listing's, if the table has one, and then the data's.
    inputs: Vec<Vec<Sources>>,
    /// The holders of the first part's data get the merged part, so that a table which is meant to stay put does.
    targets: Vec<Id>,
    overview: Overview,
}

impl Merge {
    /// Returns a merge if the table has parts worth joining, has all its copies, and its targets are fit to take more.
    pub fn due(view: &View, head: &Head) -> Option<Self> {
        if head.parts.len() < FEWEST_PARTS {
            return None;
        }
        let sizes: Vec<_> = head.parts.iter().map(|part| mergeable_bytes(view, head, part)).collect();
        let range = range_to_merge(&sizes, segment_bytes(head.data_bytes()))?;
        let merged_bytes: u64 = sizes[range.clone()].iter().flatten().sum();
        let parts = head.parts[range].to_vec();
        let inputs =
            (0..parts[0].segments).map(|index| sources_at_index(view, &parts, index)).collect::<Option<_>>()?;

        let overview = &view.overview;
        let first_data = parts[0].data_ids().next()?;
        let targets: Vec<_> = view.holders_of(first_data).iter().map(|holder| holder.worker).collect();
        let is_fit = |target: &Id| {
            overview.standing(*target) == Standing::Active && overview.alive[target].free_bytes > merged_bytes
        };
        if targets.len() != head.holders_wanted() || view.is_short_of_copies(head) || !targets.iter().all(is_fit) {
            return None;
        }
        Some(Self { head: head.clone(), parts, inputs, targets, overview: overview.clone() })
    }

    /// The merged part gets the id of `intent`.
    pub async fn run(self, world: &impl World, intent: Id) -> Result<()> {
        let draft = Draft::open_for_planner(world, self.overview.clone(), intent, None).await?;
        let draft = draft.context("the pool has changed meanwhile")?;
        let contents = self.assemble_on_targets(world, intent).await?;

        let data_bytes = self.parts.iter().map(|part| part.data_bytes).sum();
        // A wrong result must be caught here, because the inputs are retired once the merge is committed.
        ensure!(
            contents.last().is_some_and(|data| data.raw_bytes == data_bytes),
            "the merged part has another size than its inputs"
        );
        let merged = Part { id: intent, data_bytes, ..self.parts[0] };
        let holders: Vec<_> = self.targets.iter().map(|target| Holder::new(*target, intent)).collect();
        let segments = contents.into_iter().map(|contents| Segment { contents, holders: holders.clone() }).collect();
        let upload = Upload { segments, ..Upload::default() };
        let edit = async |present: Option<&Head>| {
            let head = present.and_then(|present| self.replace_inputs(present, merged));
            Ok(Some(head.context("the table has changed meanwhile")?))
        };
        draft.commit(world, &self.head.name, upload, edit).await
    }

    /// Has every target make the merged segments, and returns their contents if all the targets agree.
    async fn assemble_on_targets(&self, world: &impl World, intent: Id) -> Result<Vec<Contents>> {
        let request = self.fetch_request(intent);
        let assemble = async |target: &Id| {
            let contact = self.overview.roster.contact(*target).context("a holder has left the pool")?;
            let replies = world.ask(&contact, &request).await?;
            replies.into_iter().collect::<Result<Vec<_>, _>>().map_err(Error::msg)
        };
        let mut made = try_join_all(self.targets.iter().map(assemble)).await?;
        ensure!(
            made.iter().all(|contents| *contents == made[0] && contents.len() == request.wanted.len()),
            "the workers made different segments"
        );
        Ok(made.swap_remove(0))
    }

    /// The request carries the merge's record, by which a recovery can tell that the result repeats the inputs.
    fn fetch_request(&self, intent: Id) -> Fetch {
        let mut wanted = Vec::new();
        for (index, inputs) in (0..).zip(&self.inputs) {
            wanted.push(Wanted { segment: SegmentId { part: intent, index }, inputs: inputs.clone() });
        }
        let inputs = self.parts.iter().map(|part| MergeInput { part: part.id, data_bytes: part.data_bytes }).collect();
        Fetch {
            intent,
            wanted,
            tables: Vec::new(),
            bytes_per_second: self.overview.settings.rebalance_limit,
            merge: Some(MergeRecord { part: intent, inputs }),
        }
    }

    /// Returns the head with `merged` in place of the inputs, or `None` if it lacks them or has another `COPIES` now.
    fn replace_inputs(&self, present: &Head, merged: Part) -> Option<Head> {
        if present.copies != self.head.copies {
            return None;
        }
        let start = present.parts.windows(self.parts.len()).position(|window| window == self.parts)?;
        let mut head = present.clone();
        head.parts.splice(start..start + self.parts.len(), [merged]);
        Some(head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appends_of_any_size_leave_few_parts_and_are_rewritten_few_times() {
        let limit = 20_000;
        for size in [0, 1, 30, 1000, 9000] {
            let mut sizes = vec![None];
            let mut rewritten = 0;
            for _ in 0..2000 {
                sizes.push(Some(size));
                while let Some(range) = range_to_merge(&sizes, limit) {
                    let total = sizes[range.clone()].iter().flatten().sum::<u64>();
                    sizes.splice(range, [Some(total)]);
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
