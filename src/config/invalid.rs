//! The error that blames what the user typed. Touches nothing.

/// A parameter or an argument that is wrong. A program that ends with this error exits with code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);
