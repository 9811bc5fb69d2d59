//! Rebuilds a chunk of format 2: each typed column is printed into cells, and templates are filled with those.
//! Touches only memory.
//!
//! The input comes from the network. Every count is checked against `TemplateLimits` before anything is allocated for it.

use super::align::Finished;
use crate::codec::columnar::format::{ColumnHeader, Form, Lineup, MOST_COLUMNS, TemplateLimits, TemplatesHeader};
use crate::codec::columnar::front::wal::{RECORD_HEADER_BYTES, Stretch};
use crate::codec::columnar::print::{Cell, CellText, ColumnPrinter, copy_block};
use crate::codec::columnar::restore::ColumnStreams;
use crate::codec::columnar::streams::{PayloadReader, ReaderBuffers};

const BLOCK_BYTES: usize = 32;

/// Fixed bytes of a template, and what follows them.
#[derive(Clone, Copy)]
struct Step {
    start: u32,
    length: u32,
    /// Counted from 1. After a template's last piece it is 0.
    column: u32,
}

/// The templates of a column that was cut.
struct Templates {
    text: Vec<u8>,
    steps: Vec<Step>,
    /// Where each template's steps begin, and then where the last one's end.
    starts: Vec<u32>,
}

impl Templates {
    fn read(reader: &mut PayloadReader<'_>, columns: usize) -> Option<Self> {
        let mut templates = Self { text: Vec::new(), steps: Vec::new(), starts: vec![0] };
        reader.text(&mut templates.text)?;
        let mut rest = &templates.text[..];
        while !rest.is_empty() {
            let (piece, after_piece) = postcard::take_from_bytes::<&[u8]>(rest).ok()?;
            let column: u32;
            (column, rest) =
                postcard::take_from_bytes(after_piece).ok().filter(|(column, _)| *column as usize <= columns)?;
            let start = templates.text.len() - after_piece.len() - piece.len();
            templates.steps.push(Step { start: start as u32, length: piece.len() as u32, column });
            if column == 0 {
                templates.starts.push(templates.steps.len() as u32);
            }
        }
        templates.text.extend([0; BLOCK_BYTES]);
        Some(templates)
    }

    /// The steps of a template that have a column, and its last one.
    #[inline(always)]
    fn steps_of(&self, name: i64) -> Option<(&[Step], &Step)> {
        let &[start, end] = self.starts.get(usize::try_from(name).ok()?..)?.first_chunk()?;
        self.steps[start as usize..end as usize].split_last().map(|(last, others)| (others, last))
    }

    /// The records in which each column has its values. `values_left` is reduced by their count.
    fn records_by_column(&self, parent: &Finished, columns: usize, values_left: &mut usize) -> Option<Vec<Vec<u32>>> {
        let mut uses = vec![0; self.starts.len() - 1];
        for &name in &parent.numbers {
            *uses.get_mut(usize::try_from(name).ok()?)? += 1;
        }
        let mut counts = vec![0; columns];
        for (name, uses) in (0..).zip(uses) {
            for step in self.steps_of(name)?.0 {
                *values_left = values_left.checked_sub(uses)?;
                counts[step.column as usize - 1] += uses;
            }
        }
        let mut records: Vec<_> = counts.into_iter().map(Vec::with_capacity).collect();
        for (&name, &record) in parent.numbers.iter().zip(&parent.records) {
            self.steps_of(name)?.0.iter().for_each(|step| records[step.column as usize - 1].push(record));
        }
        Some(records)
    }
}

/// A column that was cut, with the cells of all its variables.
struct ReadBranch {
    /// Its index among the finished columns.
    index: usize,
    templates: Templates,
    cells: Vec<Vec<Cell>>,
}

impl ReadBranch {
    /// Writes each value into `out`, and returns how much that fills. `after_value` may move the next value's offset.
    #[inline(always)]
    fn fill(
        &self,
        names: &[i64],
        cell_text: &[u8],
        out: &mut [u8],
        mut after_value: impl FnMut(usize) -> usize,
    ) -> Option<usize> {
        let mut columns: Vec<_> = self.cells.iter().map(|cells| cells.iter()).collect();
        let fixed = &self.templates.text[..];
        let mut filled = 0;
        for &name in names {
            let mut copy = |from: &[u8], start: u32, length: u32| {
                copy_block::<BLOCK_BYTES>(from.get(start as usize..)?, out.get_mut(filled..)?, length as usize)
                    .map(|()| filled += length as usize)
            };
            let (steps, last) = self.templates.steps_of(name)?;
            for step in steps {
                let cell = columns[step.column as usize - 1].next()?;
                copy(fixed, step.start, step.length)?;
                // A cell ends with a separator, for which templates have no use.
                copy(cell_text, cell.start, cell.length - 1)?;
            }
            copy(fixed, last.start, last.length)?;
            filled = after_value(filled);
        }
        Some(filled)
    }
}

enum ReadColumn {
    Typed(Vec<Cell>),
    Cut(ReadBranch),
}

#[derive(Default)]
struct Workshop {
    streams: ColumnStreams,
    printer: ColumnPrinter,
    cell_text: CellText,
}

struct TreeReader<'a> {
    workshop: &'a mut Workshop,
    reader: PayloadReader<'a>,
    terminator: u8,
    values_left: usize,
    finished: Vec<Finished>,
}

impl TreeReader<'_> {
    /// `depth` counts the cut columns above this one.
    fn read_column(&mut self, records: Vec<u32>, depth: usize) -> Option<ReadColumn> {
        let Workshop { streams, printer, cell_text } = self.workshop;
        let index = Some(self.finished.len()).filter(|index| *index < MOST_COLUMNS)?;
        let Lineup { reference, first_guess } = self.reader.description()?;
        let header: ColumnHeader<'_> = self.reader.description()?;
        let earlier = match reference {
            Some(reference) => vec![self.finished.get(usize::from(reference))?.aligned_with(&records)],
            None => Vec::new(),
        };
        let mut numbers = vec![0; records.len()];
        streams.first_guess = first_guess;
        streams.read(&mut self.reader, &header, self.terminator, &earlier, &mut numbers)?;
        self.finished.push(Finished { numbers, records });
        let own = &self.finished[index];
        if header.recipe.form != Form::Templates {
            let mut cells = vec![Cell::default(); own.records.len()];
            printer.print(&streams.decoded(&header.recipe.form, 0, &own.numbers), cell_text, &mut cells)?;
            return Some(ReadColumn::Typed(cells));
        }
        let columns = self
            .reader
            .description()
            .filter(|&columns| columns <= MOST_COLUMNS && depth < TemplateLimits::MOST_DEPTH)?;
        let templates = Templates::read(&mut self.reader, columns)?;
        let records = templates.records_by_column(own, columns, &mut self.values_left)?;
        let cells = records.into_iter().map(|records| self.read_cells(records, depth + 1)).collect::<Option<_>>()?;
        Some(ReadColumn::Cut(ReadBranch { index, templates, cells }))
    }

    fn read_cells(&mut self, records: Vec<u32>, depth: usize) -> Option<Vec<Cell>> {
        let branch = match self.read_column(records, depth)? {
            ReadColumn::Typed(cells) => return Some(cells),
            ReadColumn::Cut(branch) => branch,
        };
        let CellText { bytes, used_bytes } = &mut self.workshop.cell_text;
        // The gap lets the last cells be read in whole blocks.
        let base = *used_bytes + BLOCK_BYTES;
        let (printed, free) = bytes.split_at_mut_checked(base)?;
        let names = &self.finished[branch.index].numbers;
        let mut cells = Vec::with_capacity(names.len());
        let mut start = 0;
        let filled = branch.fill(names, printed, free, |end| {
            cells.push(Cell { start: (base + start) as u32, length: (end + 1 - start) as u32 });
            start = end + 1;
            start
        })?;
        *used_bytes = base + filled;
        Some(cells)
    }
}

#[derive(Default)]
pub struct TemplateDecoder {
    buffers: ReaderBuffers,
    workshop: Workshop,
    arranged_wal: Vec<u8>,
}

fn read_stretches(reader: &mut PayloadReader<'_>, raw_bytes: usize) -> Option<impl Iterator<Item = Stretch> + use<>> {
    let count = reader.description().filter(|&count: &usize| count <= raw_bytes / RECORD_HEADER_BYTES)?;
    let [mut gaps, mut records] = [Vec::new(), Vec::new()];
    reader.numbers(count, &mut gaps)?;
    reader.numbers(count, &mut records)?;
    Some(
        gaps.into_iter()
            .zip(records)
            .map(|(gap, records)| Stretch { gap_bytes: gap as usize, records: records as usize }),
    )
}

impl TemplateDecoder {
    /// Returns how much of `raw` was filled, or `None` for input that no encoder made.
    pub fn decode(&mut self, payload: &[u8], raw: &mut [u8]) -> Option<usize> {
        let Self { buffers, workshop, arranged_wal } = self;
        let limits = TemplateLimits::for_chunk(raw.len());
        let mut reader = PayloadReader::new(buffers, payload, raw.len(), limits.text_bytes)?;
        let TemplatesHeader { terminator, records, wal } = reader.description()?;
        let wal = match wal {
            Some(pages) => Some((pages, read_stretches(&mut reader, raw.len())?)),
            None => None,
        };
        let mut tail = Vec::new();
        reader.text(&mut tail)?;

        // Each level of templates prints the chunk's bytes once more.
        let cell_bytes = TemplateLimits::MOST_DEPTH * raw.len() + limits.values + MOST_COLUMNS * BLOCK_BYTES;
        workshop.printer.begin(&mut workshop.cell_text, cell_bytes);
        let values_left = limits.values.checked_sub(records as usize)?;
        let mut tree = TreeReader { workshop, reader, terminator, values_left, finished: Vec::new() };
        let ReadColumn::Cut(root) = tree.read_column((0..records).collect(), 0)? else { return None };

        let fill = |out: &mut [u8]| {
            let filled =
                root.fill(&tree.finished[root.index].numbers, &tree.workshop.cell_text.bytes, out, |end| end)?;
            out.get_mut(filled..filled + tail.len())?.copy_from_slice(&tail);
            Some(filled + tail.len())
        };
        let Some((pages, stretches)) = wal else { return fill(raw) };
        arranged_wal.resize(raw.len(), 0);
        let filled = fill(arranged_wal)?;
        pages.restore(stretches, &mut arranged_wal[..filled], &mut raw[..filled]).map(|()| filled)
    }
}
