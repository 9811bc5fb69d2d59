//! Parameters, the file that holds them, the set key and the layout of a home.
//!
//! A parameter is a line of `pts.conf` (`file`) or a piece of `--param` (`assignments`). Its row in `params` parses
//! the text into a field of [`Config`] (`effective`), and the layers above read only that field.

mod assignments;
mod atomic_write;
mod bandwidth;
mod effective;
mod file;
mod home;
mod instances;
mod invalid;
mod key;
mod params;
mod pool;
mod random;
mod recipient;
mod spelling;
mod values;
pub mod wildcards;

pub use assignments::parse_assignments;
pub use atomic_write::{load_json, write_atomically};
pub use bandwidth::{BandwidthLimit, bandwidth};
pub use effective::{Affinity, BackendChoice, CodecChoice, Config, Level, Senders};
pub use file::ConfigFile;
pub use home::{DEFAULT_HOME, Home, KeyOutcome};
pub use invalid::Invalid;
pub use key::{DirKey, KeyFile, SetKey};
pub use params::{PARAMS, Param};
pub use pool::{CatalogueChoice, PoolConfig};
pub use random::random;
pub use recipient::{CollectedDir, Recipient};
pub use spelling::intended_name;
pub use values::{Address, DEFAULT_PORT, ListenAddress, Patterns, choice, number, parse_duration, unquoted};
