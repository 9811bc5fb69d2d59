//! Format 2: a chunk is a column of records, and a column may be *cut* into templates and further columns.
//!
//! `encode` walks that tree. `branch` sorts one cut's variables into columns, `search` chooses how a column is stored,
//! and `align` lines up columns that have values in different records.

mod align;
mod branch;
mod decode;
mod encode;
#[cfg(test)]
mod examples;
mod search;
#[cfg(test)]
mod tests;

pub use decode::TemplateDecoder;
pub use encode::TemplateEncoder;
