//! Describes new bytes in terms of a file that the sink has, which is called the *base*. Touches only memory.
//!
//! 1. The sink surveys its base, and sends a *mark* for each large block.
//! 2. The source looks for those blocks in each piece of the new file, at any offset.
//! 3. For each gap that is left, the source wishes for the marks of smaller blocks. It does so up to three times.
//! 4. The piece travels as a *patch*: what to take from the base, and the bytes that the base lacks.
//!
//! Marks are short, so two different blocks may have the same one. The hash of the whole piece catches that, and the
//! next attempt salts its marks differently.

mod base;
mod marks;
mod narrowing;
mod patch;
mod search;
mod sketch;
#[cfg(test)]
mod tests;

pub use base::Base;
pub use marks::{landmarks, outline, outline_bytes, survey_block_bytes};
pub use narrowing::{Narrowed, Narrowing};
pub use patch::{Misfit, apply};
pub use search::Found;
pub use sketch::{LEAST_TWIN_BYTES, SKETCHED_BYTES, resemble, sketch};
