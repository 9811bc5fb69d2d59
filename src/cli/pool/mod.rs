//! The commands that talk to a pool: `pts pool` in `admin`, and `pts table` in `table`.

pub mod admin;
mod embedded;
mod render;
pub mod table;
mod table_params;
mod table_parts;
