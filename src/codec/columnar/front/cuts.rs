//! Collects the templates and the variables of a column's values, as a cutter finds them. Touches only memory.

use std::ops::Range;

use crate::codec::columnar::dictionary::Dictionary;
use crate::codec::columnar::print::copy_block;
use crate::codec::columnar::scan::SLACK_BYTES;

/// Further variables of one value stay in its template.
const MOST_SLOTS: usize = 1024;
/// A piece's length and its slot's role.
const SLOT_HEADER_BYTES: usize = 8;

/// Some bytes of a chunk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn new(range: Range<usize>) -> Self {
        Self { start: range.start as u32, end: range.end as u32 }
    }

    pub fn range(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// What a cutter knows of a variable. It decides which variables share a column.
#[derive(Clone, Copy, PartialEq)]
pub struct Role(pub u32);

impl Role {
    /// Known by the word before it.
    pub const WORD: Self = Self(0);
    /// Likewise, and kept apart from words.
    pub const QUOTED: Self = Self(1);
    /// A time of day, which belongs with the times of all other templates.
    pub const TIME: Self = Self(2);
    /// Known by its path in a JSON object.
    pub const MEMBER: Self = Self(3);
    pub const NAMED_BIT: u32 = 1 << 31;

    /// Known by its place in the template. Rows of different tables are kept apart.
    pub fn in_table(table: u16) -> Self {
        Self(4 + u32::from(table))
    }

    /// Known by this name alone.
    pub fn named(name: u64) -> Self {
        Self(name as u32 | Self::NAMED_BIT)
    }
}

/// A variable's place in a template.
pub struct Slot<'a> {
    /// The fixed bytes before it.
    pub piece: &'a [u8],
    pub role: Role,
}

pub struct Template {
    /// In the list of all templates: each slot's header and piece, and then the last piece.
    stored: Range<usize>,
    pub slots: usize,
    /// How many values have this template.
    pub uses: usize,
    /// Where the variables of the first of them begin, in the list of all variables.
    pub first_variable: usize,
}

/// One value while it is cut.
pub struct Value<'a> {
    pub raw: &'a [u8],
    /// The offset after the latest variable, or else of the value.
    pub start: usize,
    pub end: usize,
    template: &'a mut [u8],
    template_bytes: usize,
    variables: &'a mut Vec<Span>,
    slots: usize,
}

impl<'a> Value<'a> {
    pub fn rest(&self) -> &'a [u8] {
        &self.raw[self.start..self.end]
    }

    #[inline(always)]
    fn keep_until(&mut self, offset: usize) {
        let length = offset - self.start;
        copy_block::<SLACK_BYTES>(&self.raw[self.start..], &mut self.template[self.template_bytes..], length)
            .expect("there is room for the value");
        self.template_bytes += length;
    }

    /// Variables must come in order, and lie within the value.
    #[inline(always)]
    pub fn variable(&mut self, range: Range<usize>, role: Role) {
        if self.slots == MOST_SLOTS {
            return;
        }
        let header = (range.start - self.start) as u64 | u64::from(role.0) << 32;
        self.template[self.template_bytes..][..SLOT_HEADER_BYTES].copy_from_slice(&header.to_le_bytes());
        self.template_bytes += SLOT_HEADER_BYTES;
        self.keep_until(range.start);
        self.start = range.end;
        self.slots += 1;
        self.variables.push(Span::new(range));
    }
}

#[derive(Default)]
pub struct Cuts {
    pub templates: Vec<Template>,
    /// The number of each value's template.
    pub names: Vec<i64>,
    /// The variables of each value in turn.
    pub variables: Vec<Span>,
    stored: Vec<u8>,
    dictionary: Dictionary,
}

impl Cuts {
    #[inline(always)]
    pub(super) fn cut_each(&mut self, raw: &[u8], values: &[Span], mut cut: impl FnMut(&mut Value<'_>)) {
        let Self { templates, names, variables, stored, dictionary } = self;
        templates.clear();
        names.clear();
        variables.clear();
        dictionary.reset(values.len());
        let mut stored_bytes = 0;
        for span in values {
            let Range { start, end } = span.range();
            let room = stored_bytes + (end - start) + SLOT_HEADER_BYTES * (MOST_SLOTS + 1) + SLACK_BYTES;
            if stored.len() < room {
                stored.resize(room, 0);
            }
            let first_variable = variables.len();
            let template = &mut stored[stored_bytes..];
            let mut value = Value { raw, start, end, template, template_bytes: 0, variables, slots: 0 };
            cut(&mut value);
            value.keep_until(end);
            // The count of slots tells their headers from fixed bytes that only look like them.
            let Value { slots, template_bytes, .. } = value;
            let own = stored_bytes..stored_bytes + template_bytes;
            stored[own.end..][..2].copy_from_slice(&(slots as u16).to_le_bytes());
            let (name, is_new) = dictionary.find_or_add(stored, own.start..own.end + 2);
            if is_new {
                stored_bytes = own.end + 2;
                templates.push(Template { stored: own, slots, uses: 0, first_variable });
            }
            templates[name as usize].uses += 1;
            names.push(name);
        }
    }

    /// Fills `slots` with a template's, and returns the fixed bytes after the last.
    pub fn read<'a>(&'a self, template: &Template, slots: &mut Vec<Slot<'a>>) -> &'a [u8] {
        let mut rest = &self.stored[template.stored.clone()];
        slots.clear();
        while slots.len() < template.slots
            && let Some((header, after)) = rest.split_first_chunk()
        {
            let header = u64::from_le_bytes(*header);
            let piece;
            (piece, rest) = after.split_at(header as u32 as usize);
            slots.push(Slot { piece, role: Role((header >> 32) as u32) });
        }
        rest
    }
}
