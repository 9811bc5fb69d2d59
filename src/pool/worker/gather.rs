//! A shelf as the target of a move or a merge: takes copies from other workers byte for byte. No codec runs.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use twox_hash::XxHash3_128;

use super::spool::{CopyReader, Spool, SpooledCopy};
use crate::engine::blocks::{BlockData, BlockWriter};
use crate::io::blocking;
use crate::pool::records::Contents;
use crate::pool::requests::Wanted;
use crate::pool::transfer::messages::{CopyForm, sequence_number};
use crate::pool::transfer::{Puller, SegmentWriter};
use crate::store::{Staging, Tree, Unsynced};
use crate::wire::control::Block;
use crate::wire::{RelPath, Violation};

enum InputState {
    Awaited,
    Arriving(Box<Spool>),
    Complete(SpooledCopy),
}

struct GatheredInput {
    /// `None` if no worker has a copy.
    expected: Option<Contents>,
    state: Mutex<InputState>,
}

/// The inputs of all wanted segments, in order. Each is one sequence, and gets a file of its own.
struct Gathering {
    pool_dir: Tree,
    staging: Staging,
    inputs: Vec<GatheredInput>,
}

impl Gathering {
    fn new_spool(&self) -> Result<Spool> {
        Ok(Spool::new(self.pool_dir.clone(), self.staging.temporary(&RelPath::new("a copy")?)?))
    }

    /// The segment that these inputs make. Frames carry no offsets, so that is their concatenation.
    fn join(&self, inputs: &[GatheredInput]) -> Result<SpooledCopy> {
        let take = |input: &GatheredInput| match std::mem::replace(&mut *input.state.lock(), InputState::Awaited) {
            InputState::Complete(copy) => Some(copy),
            // An empty copy has no blocks.
            InputState::Awaited | InputState::Arriving(_) => None,
        };
        let mut copies: Vec<_> = inputs.iter().filter_map(take).collect();
        let expected_bytes = inputs.iter().flat_map(|input| input.expected).map(|contents| contents.stored_bytes);
        let found_bytes = copies.iter().map(|copy| copy.contents.stored_bytes);
        ensure!(expected_bytes.filter(|bytes| *bytes > 0).eq(found_bytes), "an input is incomplete");
        if copies.len() == 1 {
            return Ok(copies.remove(0));
        }
        let mut spool = self.new_spool()?;
        for copy in &copies {
            append(&mut spool, copy)?;
        }
        spool.finish(copies.iter().map(|copy| copy.contents.raw_bytes).fold(0, u64::saturating_add))
    }

    /// Joins and syncs each wanted segment whose inputs are all here.
    fn finish(
        &self,
        input_counts: &[usize],
        mut faults: BTreeMap<usize, Vec<anyhow::Error>>,
    ) -> Result<Vec<Result<SpooledCopy>>> {
        let mut segments = Vec::new();
        let mut unsynced = Unsynced::default();
        let mut first = 0;
        for count in input_counts {
            let sequences = first..first + count;
            first = sequences.end;
            let segment = match sequences.clone().find_map(|sequence| faults.remove(&sequence)) {
                Some(mut faults) => Err(faults.pop().unwrap_or_else(|| anyhow!("no worker has a copy"))),
                None => self.join(&self.inputs[sequences]),
            };
            if let Ok(segment) = &segment {
                unsynced.add_file(&RelPath::new("a copy")?, segment.staged.file.clone());
            }
            segments.push(segment);
        }
        unsynced.sync()?;
        Ok(segments)
    }
}

fn append(spool: &mut Spool, copy: &SpooledCopy) -> Result<()> {
    let mut reader = CopyReader::new(copy.staged.file.clone());
    let mut sum = XxHash3_128::new();
    while let chunk = reader.fill_buf()?
        && !chunk.is_empty()
    {
        sum.write(chunk);
        spool.push(chunk)?;
        let length = chunk.len();
        reader.consume(length);
    }
    ensure!(sum.finish_128().to_le_bytes() == copy.contents.hash, "its disk did not give back what was written");
    Ok(())
}

impl BlockWriter for Gathering {
    fn write(&self, sequence: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()> {
        let input = self.inputs.get(sequence_number(sequence)?).context("a copy was not asked for")?;
        let expected = input
            .expected
            .filter(|expected| block.range().end <= expected.stored_bytes)
            .context("a copy is too long")?;
        let BlockData::Bytes { bytes, .. } = data else { bail!(Violation("a copy has a gap")) };
        let mut state = input.state.lock();
        let mut spool = match std::mem::replace(&mut *state, InputState::Awaited) {
            _ if block.offset == 0 => Box::new(self.new_spool()?),
            InputState::Arriving(spool) => spool,
            InputState::Awaited | InputState::Complete(_) => bail!(Violation("a copy has a gap")),
        };
        spool.push(bytes)?;
        let is_last = block.range().end == expected.stored_bytes;
        *state =
            if is_last { InputState::Complete(spool.finish(expected.raw_bytes)?) } else { InputState::Arriving(spool) };
        Ok(())
    }
}

impl SegmentWriter for Gathering {
    const FORM: CopyForm = CopyForm::Verbatim;

    fn is_intact(&self, sequence: usize) -> bool {
        let input = &self.inputs[sequence];
        matches!(&*input.state.lock(), InputState::Complete(copy) if Some(copy.contents) == input.expected)
    }
}

/// Returns, for each wanted segment, its verified and synced file in `staging`.
pub(super) async fn gather(
    puller: &Puller<'_>,
    pool_dir: Tree,
    staging: Staging,
    wanted: &[Wanted],
) -> Result<Vec<Result<SpooledCopy>>> {
    let mut inputs = Vec::new();
    let mut sequences = BTreeMap::new();
    for sources in wanted.iter().flat_map(|wanted| &wanted.inputs) {
        let expected = sources.first().map(|(_, copy)| copy.contents);
        if expected.is_none_or(|contents| contents.stored_bytes > 0) {
            sequences.insert(inputs.len(), sources.clone());
        }
        inputs.push(GatheredInput { expected, state: Mutex::new(InputState::Awaited) });
    }
    let gathering = Arc::new(Gathering { pool_dir, staging, inputs });
    let faults = puller.pull(&gathering, sequences).await?;
    let input_counts: Vec<_> = wanted.iter().map(|wanted| wanted.inputs.len()).collect();
    blocking(move || gathering.finish(&input_counts, faults)).await
}
