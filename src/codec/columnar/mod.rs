//! Compresses delimited text column by column. docs/columnar.md describes the format. Everything here works on
//! memory alone.
//!
//! The codec need not understand a file to return its exact bytes. A row that does not split like the others, or a
//! value that would not print the same again, is stored as text.
//!
//! `encode` takes a chunk through `split`, `plan`, `column` and `streams`, in that order, and `decode` reverses the
//! last two. `decimal`, `pattern` and `dictionary` turn fields into numbers, and `predict` guesses those numbers.

mod column;
mod decimal;
mod decode;
mod dictionary;
mod encode;
mod format;
#[cfg(test)]
mod grammar;
mod pattern;
mod plan;
mod predict;
mod print;
mod salvage;
mod split;
mod streams;
#[cfg(test)]
mod tests;

pub use decode::ColumnarDecoder;
pub use encode::ColumnarEncoder;
