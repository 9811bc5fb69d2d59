//! The `--home` option that all the programs take. Reads the working directory.

use std::path::PathBuf;

use anyhow::Result;

use crate::config::{DEFAULT_HOME, Home};

#[derive(clap::Args)]
pub struct HomeOption {
    /// The directory with pts.conf, the key, the logs and the state
    #[arg(long, global = true, value_name = "DIR", env = "PTS_HOME", default_value = DEFAULT_HOME)]
    home: PathBuf,
}

impl HomeOption {
    pub fn open(&self) -> Result<Home> {
        Home::new(&self.home)
    }
}
