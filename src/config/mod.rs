//! Parameters, the file that holds them, the set key and the layout of a home.

mod file;
mod home;
mod key;
mod params;
mod pool;
mod spelling;
mod values;

pub use file::ConfigFile;
pub use home::{DEFAULT_HOME, Home, random, write_atomically};
pub use key::SetKey;
pub use params::{Affinity, BackendChoice, CodecChoice, Config, Level, PARAMS, Param, parse_assignments};
pub use pool::{CatalogueChoice, PoolConfig};
pub use spelling::intended_name;
pub use values::{Address, DEFAULT_PORT, Patterns, bandwidth, choice, number, parse_duration, unquoted};

/// A parameter or an argument that is wrong. Programs exit with code 2 on it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);
