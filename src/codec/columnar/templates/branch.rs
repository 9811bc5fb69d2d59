//! Sorts the variables of one cut into columns, and writes down its templates. Touches only memory.

use foldhash::HashMap;
use serde_bytes::Bytes;

use crate::codec::columnar::front::{Cuts, Span, Template, column_keys, mix};

/// Variables that are too few for a column of their own share one.
const FEWEST_VALUES: usize = 32;
const MOST_BRANCH_COLUMNS: usize = 1000;
/// In a template with so many uses, a variable that never changes becomes fixed.
const FEWEST_USES_TO_FIX: usize = 8;
const FIXED: u32 = u32::MAX;

pub struct Column {
    pub key: u64,
    pub values: Vec<Span>,
    /// The record of each value.
    pub records: Vec<u32>,
}

pub struct Branch {
    /// For each template, its pieces. Each piece is followed by the number of a column, counted from 1, and the last by 0.
    pub templates: Vec<u8>,
    pub columns: Vec<Column>,
}

/// The variables that have one key.
struct Group {
    key: u64,
    values: usize,
    /// The earliest place that it has in any template. Columns in this order can be predicted from the start of their line.
    rank: usize,
}

#[inline(always)]
fn are_equal(raw: &[u8], one: Span, other: Span) -> bool {
    let length = one.range().len();
    // Most variables are short, and a call of `memcmp` would cost more than comparing them.
    let word = |span: Span| raw[span.start as usize..].first_chunk().map_or(0, |bytes| u128::from_le_bytes(*bytes));
    length == other.range().len()
        && match length {
            0 => true,
            1..=16 => (word(one) ^ word(other)) << (128 - 8 * length) == 0,
            _ => raw[one.range()] == raw[other.range()],
        }
}

struct Sorter<'a> {
    raw: &'a [u8],
    cuts: &'a Cuts,
    /// For each template, where its slots begin in `targets`.
    first_slots: Vec<usize>,
    /// For each slot of each template: `FIXED`, or else first its group and then its column.
    targets: Vec<u32>,
}

impl<'a> Sorter<'a> {
    fn new(raw: &'a [u8], cuts: &'a Cuts) -> Self {
        let mut sorter = Self { raw, cuts, first_slots: Vec::new(), targets: Vec::new() };
        for template in &cuts.templates {
            sorter.first_slots.push(sorter.targets.len());
            let target = if template.uses >= FEWEST_USES_TO_FIX { FIXED } else { 0 };
            sorter.targets.extend(std::iter::repeat_n(target, template.slots));
        }
        sorter
    }

    /// Calls `visit` with each value's index, template and variables, and the targets of those.
    #[inline(always)]
    fn each_value(&mut self, mut visit: impl FnMut(usize, &Template, &[Span], &mut [u32])) {
        let mut rest = &self.cuts.variables[..];
        for (index, &name) in self.cuts.names.iter().enumerate() {
            let template = &self.cuts.templates[name as usize];
            let variables;
            (variables, rest) = rest.split_at(template.slots);
            visit(index, template, variables, &mut self.targets[self.first_slots[name as usize]..][..template.slots]);
        }
    }

    fn find_fixed(&mut self) {
        let Self { raw, cuts, .. } = *self;
        self.each_value(|_, template, variables, targets| {
            for ((&variable, &first), target) in
                variables.iter().zip(&cuts.variables[template.first_variable..]).zip(targets)
            {
                if *target == FIXED && !are_equal(raw, variable, first) {
                    *target = 0;
                }
            }
        });
    }

    fn group(&mut self) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        let mut by_key = HashMap::default();
        let mut slots = Vec::new();
        for (template, &first_slot) in self.cuts.templates.iter().zip(&self.first_slots) {
            self.cuts.read(template, &mut slots);
            for (rank, (key, target)) in column_keys(&slots).zip(&mut self.targets[first_slot..]).enumerate() {
                if *target != FIXED {
                    *target = *by_key.entry(key).or_insert_with(|| {
                        groups.push(Group { key, values: 0, rank });
                        groups.len() as u32 - 1
                    });
                    let group = &mut groups[*target as usize];
                    group.values += template.uses;
                    group.rank = group.rank.min(rank);
                }
            }
        }
        groups
    }

    /// Gives each large group a column, and the others one together, which comes last.
    fn make_columns(&mut self, groups: &[Group], parent_key: u64) -> Vec<Column> {
        let column = |key: u64, values| Column {
            key: mix((parent_key, key)),
            values: Vec::with_capacity(values),
            records: Vec::with_capacity(values),
        };
        let mut large: Vec<_> = groups.iter().enumerate().filter(|(_, group)| group.values >= FEWEST_VALUES).collect();
        large.sort_unstable_by_key(|(_, group)| (group.rank, group.key));
        large.truncate(MOST_BRANCH_COLUMNS);
        let mut column_of = vec![large.len() as u32; groups.len()];
        let mut columns = Vec::new();
        for (index, group) in large {
            column_of[index] = columns.len() as u32;
            columns.push(column(group.key, group.values));
        }
        columns.extend((columns.len() < groups.len()).then(|| column(0, 0)));
        for target in self.targets.iter_mut().filter(|target| **target != FIXED) {
            *target = column_of[*target as usize];
        }
        columns
    }

    fn write_templates(&self) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        let mut slots = Vec::new();
        let mut fixed = Vec::new();
        let mut write = |fixed: &mut Vec<u8>, column: u32| {
            postcard::to_io(&(Bytes::new(fixed), column), &mut text).ok().map(|_| fixed.clear())
        };
        for (template, &first_slot) in self.cuts.templates.iter().zip(&self.first_slots) {
            let last_piece = self.cuts.read(template, &mut slots);
            let variables = &self.cuts.variables[template.first_variable..];
            for ((slot, &target), variable) in slots.iter().zip(&self.targets[first_slot..]).zip(variables) {
                fixed.extend_from_slice(slot.piece);
                if target == FIXED {
                    fixed.extend_from_slice(&self.raw[variable.range()])
                } else {
                    write(&mut fixed, target + 1)?
                }
            }
            fixed.extend_from_slice(last_piece);
            write(&mut fixed, 0)?;
        }
        Some(text)
    }
}

impl Branch {
    /// `records` has the record of each value that was cut.
    pub fn of(raw: &[u8], cuts: &Cuts, parent_key: u64, records: &[u32]) -> Option<Self> {
        let mut sorter = Sorter::new(raw, cuts);
        sorter.find_fixed();
        let groups = sorter.group();
        let mut columns = sorter.make_columns(&groups, parent_key);
        sorter.each_value(|index, _, variables, targets| {
            for (&variable, &mut target) in variables.iter().zip(targets) {
                if let Some(column) = columns.get_mut(target as usize) {
                    column.values.push(variable);
                    column.records.push(records[index]);
                }
            }
        });
        Some(Self { templates: sorter.write_templates()?, columns })
    }
}
