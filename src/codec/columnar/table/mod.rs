//! Format 1: delimited text, in which all regular rows have the same columns.

mod decode;
mod encode;
mod salvage;
mod split;

pub use decode::{ChosenColumns, ChosenPiece, TableDecoder};
pub use encode::TableEncoder;
pub use split::RowShape;
