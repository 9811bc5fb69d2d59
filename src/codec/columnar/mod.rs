//! Compresses tables, logs, SQL dumps and PostgreSQL's WAL column by column. docs/columnar.md describes the formats.
//! Everything here works on memory alone.
//!
//! The codec need not understand a file to return its exact bytes. A line that does not split like the others, or a
//! value that would not print the same again, is stored as text.
//!
//! | Layer | Job |
//! |---|---|
//! | `encode`, `decode` | Choose a format for each chunk, and tell the formats apart |
//! | `table` | Format 1: rows that all have the same columns |
//! | `templates` | Format 2: records, each a template with variables in columns |
//! | `front` | Format 2's front ends, which recognise a chunk and say where its records and variables are |
//! | `plan`, `column`, `restore`, `print` | One typed column: choosing its recipe, writing it, reading it, and printing it |
//! | `decimal`, `pattern`, `hex`, `quick`, `dictionary`, `phrases`, `predict` | Turn fields into numbers, and guess those numbers |
//! | `streams`, `format`, `scan` | A payload's bytes, its descriptions, and searches with vector instructions |

mod column;
mod decimal;
mod decode;
mod dictionary;
mod encode;
mod format;
mod front;
#[cfg(test)]
mod grammar;
mod hex;
mod pattern;
mod phrases;
mod plan;
mod predict;
mod print;
mod quick;
mod restore;
mod scan;
mod streams;
mod table;
mod templates;
#[cfg(test)]
mod tests;

pub use decode::{ColumnarDecoder, is_table};
pub use encode::ColumnarEncoder;
pub use table::{ChosenColumns, ChosenPiece, standard_rows_have_returns};
