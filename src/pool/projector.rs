//! Keeps some columns of delimited text. Touches only memory.

use anyhow::{Result, ensure};

use super::rows::{BYTE_ORDER_MARK, Quoting, RowScanner, fields_of, split_ending};
use crate::codec::{ChosenColumns, ChosenPiece};

pub const MOST_CHOSEN_COLUMNS: usize = 4096;
const MOST_ROW_BYTES: usize = 64 << 20;
const MOST_PROJECTED_BYTES: usize = 128 << 20;
/// Room for so many fields spares most rows a second allocation.
const USUAL_FIELDS: usize = 64;

/// Fails for a choice that could make the output far larger than the input.
pub fn check_chosen(ChosenColumns { indices, .. }: &ChosenColumns) -> Result<()> {
    ensure!((1..=MOST_CHOSEN_COLUMNS).contains(&indices.len()), "from 1 to 4096 columns can be chosen");
    ensure!(indices.iter().all(|index| *index < MOST_ROW_BYTES), "no row has so many columns");
    ensure!(std::collections::BTreeSet::from_iter(indices).len() == indices.len(), "a column is chosen twice");
    Ok(())
}

/// Keeps some columns of text that comes a piece at a time. A row that lacks one gets an empty field.
pub struct Projector {
    pub chosen: ChosenColumns,
    pub scanner: RowScanner,
    /// The beginning of a row whose end has not come.
    pub unfinished: Vec<u8>,
}

impl Projector {
    pub fn new(chosen: ChosenColumns, scanner: RowScanner) -> Self {
        Self { chosen, scanner, unfinished: Vec::new() }
    }

    fn project_row(&self, row: &[u8], out: &mut Vec<u8>) {
        let (body, ending) = split_ending(row);
        let needed = self.chosen.indices.iter().max().map_or(0, |last| last + 1);
        let mut fields = Vec::with_capacity(needed.min(USUAL_FIELDS));
        fields.extend(fields_of(body, self.chosen.delimiter).take(needed));
        for (place, &index) in self.chosen.indices.iter().enumerate().filter(|_| !body.is_empty()) {
            out.extend((place > 0).then_some(self.chosen.delimiter));
            let field = fields.get(index).copied().unwrap_or_default();
            out.extend_from_slice(field.strip_prefix(BYTE_ORDER_MARK).filter(|_| place > 0).unwrap_or(field));
        }
        out.extend_from_slice(ending);
    }

    /// Whether each run of the codec's regular rows begins where a row does, if these pieces come next.
    pub fn is_in_step_with(&self, pieces: &[ChosenPiece]) -> bool {
        let mut scanner = self.scanner;
        let mut is_at_row_start = false;
        pieces.iter().all(|ChosenPiece { rows, odd }| {
            let is_in_step = rows.is_empty() || is_at_row_start;
            scanner.pass(odd, u64::MAX);
            is_at_row_start = odd.ends_with(b"\n") && scanner.quoting != Quoting::Quoted;
            is_in_step
        })
    }

    pub fn push(&mut self, mut bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
        while let Some(row) = self.scanner.next_end(bytes).and_then(|length| bytes.split_off(..length)) {
            if self.unfinished.is_empty() {
                self.project_row(row, out);
            } else {
                self.unfinished.extend_from_slice(row);
                self.finish(out);
            }
            ensure!(out.len() <= MOST_PROJECTED_BYTES, "most rows lack those columns");
        }
        self.unfinished.extend_from_slice(bytes);
        ensure!(self.unfinished.len() <= MOST_ROW_BYTES, "a row is over 64 MiB long; a quote may lack its closing one");
        Ok(())
    }

    /// Takes what is unfinished for a whole row.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        let row = std::mem::take(&mut self.unfinished);
        self.project_row(&row, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{Codec, Decoder, Encoder, Method};
    use crate::pool::rows::RowTally;

    const TIDY: [&str; 8] =
        ["", "7", "\\N", "5\" x", "\"\"", "\"a,b\"", "\"a\"\",\"\"b\"", "\"1,2,3\n4,5,6\n7,8,9\r\n\""];
    const UNTIDY: [&str; 8] = ["\"", "\"a\"b,c\"", "a\\,b", "\"a\\\",b\"", "\r", "\n", "\u{feff}\"a,b\"", "\"\"\""];

    fn table(random: &mut fastrand::Rng) -> Vec<u8> {
        let ending = if random.bool() { "\r\n" } else { "\n" };
        let tidy = &TIDY[..random.usize(1..=TIDY.len())];
        let untidy_rows = random.usize(..3) * random.usize(..2);
        let mut row = |number| {
            let mut field = || *random.choice(tidy).unwrap();
            [format!("{number},"), format!("{},", field()), field().into(), ending.into()]
        };
        let mut rows: Vec<_> = (1000..1800).map(&mut row).collect();
        for _ in 0..untidy_rows {
            let place = &mut rows[random.usize(..800)][random.usize(..4)];
            place.insert_str(0, random.choice(UNTIDY).unwrap());
        }
        rows.concat().concat().into_bytes()
    }

    #[test]
    fn columns_that_are_decoded_alone_are_those_of_the_text() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut encoder = Encoder::default();
        let mut decoder = Decoder::default();
        let mut quoted_count = 0;
        for _ in 0..600 {
            let text = table(&mut random);
            let raw = &text[random.usize(..60)..];
            let chosen = ChosenColumns { delimiter: b',', indices: vec![random.usize(1..3), 0] };
            let quoting = random.choice([Quoting::MayOpen, Quoting::InField, Quoting::Quoted]).unwrap();
            let new = || Projector::new(chosen.clone(), RowScanner { delimiter: Some(b','), quoting });
            let [mut slow, mut quick] = [new(), new()];
            let Some(has_returns) = RowTally::of(raw).has_returns_under(b',') else { continue };
            let mut payload = vec![0; raw.len()];
            let length = encoder.encode(Method { codec: Codec::Columnar, level: 1 }, raw, &mut payload).unwrap();
            let pieces = decoder.decode_chosen(&payload[..length], raw.len(), &chosen, has_returns);
            let Some(pieces) = pieces.filter(|pieces| quick.is_in_step_with(pieces)) else { continue };
            let [mut expected, mut got] = [Vec::new(), Vec::new()];
            slow.push(raw, &mut expected).unwrap();
            for ChosenPiece { rows, odd } in pieces {
                got.extend(rows);
                quick.push(&odd, &mut got).unwrap();
            }
            assert!((got, quick.unfinished) == (expected, slow.unfinished), "{}", raw.escape_ascii());
            quoted_count += usize::from(raw.windows(2).any(|pair| pair == b",\""));
        }
        assert!(quoted_count > 50, "only {quoted_count} tables with quotes were decoded by column");
    }
}
