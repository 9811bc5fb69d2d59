//! Hands a payload to the decoder of its format. Touches only memory.

use zstd::zstd_safe::DCtx;

use super::format::PayloadKind;
use super::table::{ChosenColumns, ChosenPiece, TableDecoder};
use super::templates::TemplateDecoder;

/// Whether a payload holds rows that all have the same columns.
pub fn is_table(payload: &[u8]) -> bool {
    PayloadKind::of(payload) == Some(PayloadKind::Columns)
}

#[derive(Default)]
pub struct ColumnarDecoder {
    zstd: DCtx<'static>,
    table: TableDecoder,
    templates: TemplateDecoder,
}

impl ColumnarDecoder {
    /// Returns how much of `raw` was filled, or `None` for input that no encoder made.
    pub fn decode(&mut self, payload: &[u8], raw: &mut [u8]) -> Option<usize> {
        match PayloadKind::of(payload)? {
            PayloadKind::PlainZstd => self.zstd.decompress(raw, &payload[1..]).ok(),
            PayloadKind::Columns => self.table.decode(payload, raw),
            PayloadKind::Templates => self.templates.decode(payload, raw),
        }
    }

    /// See [`TableDecoder::decode_chosen`].
    pub fn decode_chosen(
        &mut self,
        payload: &[u8],
        raw_bytes: usize,
        chosen: &ChosenColumns,
        has_returns: bool,
    ) -> Option<Vec<ChosenPiece>> {
        is_table(payload).then(|| self.table.decode_chosen(payload, raw_bytes, chosen, has_returns))?
    }

    /// See [`TableDecoder::salvage`].
    pub fn salvage(&mut self, payload: &[u8], raw: &mut [u8], is_right: &dyn Fn(&[u8]) -> bool) -> bool {
        self.table.salvage(payload, raw, is_right)
    }
}
