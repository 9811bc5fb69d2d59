//! The `--home` and `--instance` options that all the programs take. Reads the working directory.

use std::path::PathBuf;

use anyhow::Result;

use crate::config::{DEFAULT_HOME, Home};

#[derive(clap::Args)]
pub struct HomeOption {
    /// The directory with pts.conf, the key, the logs and the state
    #[arg(long, global = true, value_name = "DIR", env = "PTS_HOME", default_value = DEFAULT_HOME)]
    home: PathBuf,
    /// Another daemon on this host, whose home is instances/NAME in that directory
    #[arg(long, global = true, value_name = "NAME")]
    instance: Option<String>,
}

impl HomeOption {
    pub fn open(&self) -> Result<Home> {
        let home = Home::new(&self.home)?;
        self.instance.as_ref().map_or(Ok(home.clone()), |name| home.instance(name))
    }
}
