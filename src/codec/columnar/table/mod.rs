//! Format 1: delimited text, in which all regular rows have the same columns.

mod decode;
mod encode;
mod salvage;
mod split;
mod standard;

pub use decode::{ChosenColumns, ChosenPiece, TableDecoder};
pub use encode::TableEncoder;
pub use split::RowShape;
pub use standard::standard_rows_have_returns;
