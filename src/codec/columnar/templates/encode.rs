//! Writes a chunk's tree of columns, and remembers how each column was stored. Touches only memory.

use foldhash::HashMap;

use super::align::Finished;
use super::branch::{Branch, Column};
use super::search::{Chunk, ColumnView, Contents, Found, Searcher};
use crate::codec::columnar::column::ColumnEncoder;
use crate::codec::columnar::format::{
    Form, Lineup, MOST_COLUMNS, PayloadKind, Recipe, TemplateLimits, TemplatesHeader,
};
use crate::codec::columnar::front::{Cuts, Cutter, FrontEnd, GLANCE_BYTES, Marks, Span, mix, wal};
use crate::codec::columnar::plan::{Cheapest, sample_of};
use crate::codec::columnar::scan::{SLACK_BYTES, absent_byte, middle};
use crate::codec::columnar::streams::PayloadWriter;

/// A search tries its recipes on this many values.
const SAMPLE_VALUES: usize = 1024;
const LONGER_SAMPLE_VALUES: usize = 6144;
/// A column is cut further only if it has so many values, and takes at least a byte for each.
const FEWEST_CUT_VALUES: usize = 64;
/// A plan serves at least and at most so many chunks.
const SHORTEST_SERVICE_CHUNKS: u32 = 8;
const LONGEST_SERVICE_CHUNKS: u32 = 256;
/// A column that grows by this factor for each value, and by so many bytes in all, has changed. A cut column shows
/// that only in its own columns.
const COST_DRIFT: f32 = 1.4;
const COST_DRIFT_BYTES: f32 = 256.0;
/// So has one in which this much more of the values are literals.
const LITERAL_DRIFT: f32 = 0.2;

const FEWEST_GLANCED_LINES: usize = 8;
const MOST_BYTES_PER_VARIABLE: usize = 100;

#[derive(Clone)]
enum Storage {
    Cut(Cutter),
    Typed {
        recipe: Recipe,
        /// The key of the column that the predictor reads.
        reference: Option<u64>,
        literal_share: f32,
    },
}

/// How the column with some key is stored.
struct Plan {
    storage: Storage,
    searched_values: usize,
    /// From the first chunk that the plan served.
    bytes_per_value: Option<f32>,
    chunks: u32,
}

/// What lasts from chunk to chunk.
#[derive(Default)]
struct Workshop {
    plans: HashMap<u64, Plan>,
    marks: Marks,
    cuts: Cuts,
    column: ColumnEncoder,
    searcher: Searcher,
    trial_writers: Vec<PayloadWriter>,
}

#[derive(Default)]
pub struct TemplateEncoder {
    workshop: Workshop,
    arranged_wal: Vec<u8>,
}

/// The records that end at `ends`, as far as they are followed by `SLACK_BYTES`.
fn records_of(ends: &[usize], chunk_bytes: usize) -> Vec<Span> {
    let mut start = 0;
    ends.iter()
        .take_while(|&end| end + SLACK_BYTES <= chunk_bytes)
        .map(|&end| Span::new(std::mem::replace(&mut start, end)..end))
        .collect()
}

impl TemplateEncoder {
    /// Whether a sample's lines have many variables, or some in very few templates.
    pub fn looks_like_log(&mut self, raw: &[u8]) -> bool {
        let Workshop { marks, cuts, .. } = &mut self.workshop;
        let sample = middle(raw, GLANCE_BYTES);
        if memchr::memchr(0, sample).is_some() {
            return false;
        }
        let lines = records_of(&FrontEnd::Lines.record_ends(sample), sample.len());
        marks.fill(sample);
        Cutter::Words.cut(sample, marks, &lines, cuts);
        lines.len() >= FEWEST_GLANCED_LINES
            && cuts.variables.len() * MOST_BYTES_PER_VARIABLE >= sample.len()
            && (cuts.variables.len() >= 2 * lines.len() || cuts.templates.len() * 8 <= lines.len())
    }

    /// Returns `None` if the format cannot hold this chunk. The caller finishes the payload.
    pub fn write(&mut self, raw: &[u8], front_end: FrontEnd, level: u8, writer: &mut PayloadWriter) -> Option<()> {
        let Self { workshop, arranged_wal } = self;
        let mut ends = Vec::new();
        let wal = if front_end == FrontEnd::Wal { Some(wal::find_pages(raw)?) } else { None };
        let stretches = wal.map(|pages| pages.rearrange(raw, arranged_wal, &mut ends));
        let chunk = if wal.is_some() {
            Chunk { raw: arranged_wal, terminator: None }
        } else {
            ends = front_end.record_ends(raw);
            workshop.marks.fill(raw);
            Chunk { raw, terminator: Some(absent_byte(raw)?) }
        };
        let values = records_of(&ends, raw.len());

        writer.begin(PayloadKind::Templates, level);
        writer.description(&TemplatesHeader {
            terminator: chunk.terminator.unwrap_or(0),
            records: values.len() as u32,
            wal,
        });
        if let Some(stretches) = stretches {
            writer.description(&stretches.len());
            writer.numbers(&stretches.iter().map(|stretch| stretch.gap_bytes as i64).collect::<Vec<_>>());
            writer.numbers(&stretches.iter().map(|stretch| stretch.records as i64).collect::<Vec<_>>());
        }
        writer.text(&chunk.raw[values.last().map_or(0, |last| last.end as usize)..]);

        if workshop.plans.len() > 2 * MOST_COLUMNS {
            workshop.plans.clear();
        }
        workshop.searcher.writer.begin(PayloadKind::Templates, level);
        let mut tree = TreeWriter { workshop, chunk, level, keys: Vec::new(), finished: Vec::new() };
        let root = Column { key: mix(front_end), records: (0..values.len() as u32).collect(), values };
        tree.write_cut(root, front_end.cutter(), 1, writer)?;

        let limits = TemplateLimits::for_chunk(raw.len());
        let values: usize = tree.finished.iter().map(|column| column.records.len()).sum();
        (values <= limits.values && writer.text_bytes <= limits.text_bytes).then_some(())
    }
}

struct TreeWriter<'a> {
    workshop: &'a mut Workshop,
    chunk: Chunk<'a>,
    level: u8,
    /// The keys of the columns so far, and their numbers.
    keys: Vec<u64>,
    finished: Vec<Finished>,
}

impl TreeWriter<'_> {
    /// `depth` counts this column and the cut columns above it.
    fn write_cut(&mut self, column: Column, cutter: Cutter, depth: usize, writer: &mut PayloadWriter) -> Option<()> {
        let Workshop { marks, cuts, .. } = self.workshop;
        cutter.cut(self.chunk.raw, marks, &column.values, cuts);
        let Branch { templates, columns } = Branch::of(self.chunk.raw, cuts, column.key, &column.records)?;
        let names = std::mem::take(&mut cuts.names);
        let key = mix((column.key, "templates"));
        self.write_column(
            key,
            ColumnView { contents: Contents::Templates(&names), records: &column.records },
            depth,
            writer,
        )?;
        self.finish(key, column.records);
        writer.description(&columns.len());
        writer.text(&templates);
        for column in columns {
            let view = ColumnView { contents: Contents::Fields(&column.values), records: &column.records };
            match self.write_column(column.key, view, depth, writer)? {
                Storage::Cut(cutter) => self.write_cut(column, cutter, depth + 1, writer)?,
                Storage::Typed { .. } => self.finish(column.key, column.records),
            }
        }
        Some(())
    }

    fn finish(&mut self, key: u64, records: Vec<u32>) {
        self.keys.push(key);
        self.finished.push(Finished { numbers: std::mem::take(&mut self.workshop.column.numbers), records });
    }

    /// Writes a typed column, and leaves one that is to be cut to the caller. Returns which it was.
    fn write_column(
        &mut self,
        key: u64,
        column: ColumnView<'_>,
        depth: usize,
        writer: &mut PayloadWriter,
    ) -> Option<Storage> {
        if self.finished.len() >= MOST_COLUMNS {
            return None;
        }
        let values = column.records.len();
        let known = self.workshop.plans.remove(&key).filter(|plan| self.try_plan(plan, column, depth));
        let mut plan = match known {
            Some(plan) => plan,
            None => {
                let storage = self.search(key, column, depth)?;
                if let Storage::Typed { recipe, .. } = &storage {
                    column.read(self.chunk, &recipe.form, &mut self.workshop.column);
                }
                Plan { storage, searched_values: values, bytes_per_value: None, chunks: 0 }
            }
        };
        let before = writer.written_bytes();
        if let Storage::Typed { recipe, reference, .. } = &plan.storage {
            let encoder = &mut self.workshop.column;
            let reference = reference.and_then(|key| self.keys.iter().position(|other| *other == key));
            encoder.earlier.extend(reference.map(|index| self.finished[index].aligned_with(column.records)));
            writer.description(&Lineup {
                reference: reference.map(|index| index as u16),
                first_guess: encoder.first_guess,
            });
            encoder.write(recipe, false, writer);
        }
        let bytes = (writer.written_bytes() - before) as f32;
        let usual_bytes = *plan.bytes_per_value.get_or_insert(bytes / values.max(1) as f32) * values as f32;
        let has_drifted = bytes > COST_DRIFT * usual_bytes + COST_DRIFT_BYTES;
        plan.chunks += 1;
        let storage = plan.storage.clone();
        if plan.chunks < if has_drifted { SHORTEST_SERVICE_CHUNKS } else { LONGEST_SERVICE_CHUNKS } {
            self.workshop.plans.insert(key, plan);
        }
        Some(storage)
    }

    /// Whether a plan fits the column. If so, and the column is typed, it has been read.
    fn try_plan(&mut self, plan: &Plan, column: ColumnView<'_>, depth: usize) -> bool {
        let values = column.records.len();
        if values.min(SAMPLE_VALUES) > 3 * plan.searched_values {
            return false;
        }
        let Storage::Typed { recipe, reference, literal_share } = &plan.storage else {
            return matches!(column.contents, Contents::Fields(_)) && depth < TemplateLimits::MOST_DEPTH;
        };
        if !column.admits(&recipe.form) || reference.is_some_and(|key| !self.keys.contains(&key)) {
            return false;
        }
        column.read(self.chunk, &recipe.form, &mut self.workshop.column);
        let literals = self.workshop.column.literal_count();
        recipe.form == Form::Dictionary
            || literals < FEWEST_CUT_VALUES
            || (literals as f32) < (literal_share + LITERAL_DRIFT) * values as f32
    }

    fn search(&mut self, key: u64, column: ColumnView<'_>, depth: usize) -> Option<Storage> {
        let mut sample = column.first(SAMPLE_VALUES);
        let searcher = &mut self.workshop.searcher;
        let mut found = searcher.search(self.chunk, sample, column.likely_forms(self.chunk), &self.finished)?;
        // In a sample most of a dictionary's values are new, so it looks worse than it is.
        if found.dictionary_came_close && column.records.len() > 2 * SAMPLE_VALUES {
            let longer = column.first(LONGER_SAMPLE_VALUES);
            let forms = vec![found.recipe.form.clone(), Form::Dictionary];
            found = searcher.search(self.chunk, longer, forms, &self.finished)?;
            sample = longer;
        }
        let Found { recipe, reference, cost_bytes, literal_share, .. } = found;
        if let Contents::Fields(fields) = sample.contents
            && depth < TemplateLimits::MOST_DEPTH
            && fields.len() >= FEWEST_CUT_VALUES
            && cost_bytes >= fields.len()
        {
            let cutters = match recipe.form {
                Form::Blob => vec![Cutter::VaryingBytes],
                Form::Binary(_) => Vec::new(),
                Form::Decimal(..) | Form::Hex(..) if literal_share < LITERAL_DRIFT => Vec::new(),
                _ => {
                    let some = sample_of(fields.iter().map(Span::range));
                    Cutter::likely_for_text(&some.into_iter().map(|field| &self.chunk.raw[field]).collect::<Vec<_>>())
                }
            };
            for cutter in cutters {
                let trial = Column { key, values: fields.into(), records: sample.records.into() };
                if (Cheapest { recipe: None, cost_bytes }).is_beaten_by(self.trial_bytes(trial, cutter, depth + 1)) {
                    return Some(Storage::Cut(cutter));
                }
            }
        }
        Some(Storage::Typed { recipe, reference: reference.map(|index| self.keys[index]), literal_share })
    }

    fn trial_bytes(&mut self, column: Column, cutter: Cutter, depth: usize) -> usize {
        let mut writer = self.workshop.trial_writers.pop().unwrap_or_default();
        let before = self.finished.len();
        writer.begin(PayloadKind::Templates, self.level);
        let bytes = self
            .write_cut(column, cutter, depth, &mut writer)
            .and_then(|()| writer.finish())
            .map_or(usize::MAX, <[u8]>::len);
        self.keys.truncate(before);
        self.finished.truncate(before);
        self.workshop.trial_writers.push(writer);
        bytes
    }
}
