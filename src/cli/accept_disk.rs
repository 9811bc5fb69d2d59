//! `pts accept-disk`. Removes the home's record of the volumes that its directories were on.

use anyhow::Result;

use super::output::say;
use crate::config::Home;
use crate::store::KnownVolumes;

pub(super) fn run(home: &Home) -> Result<()> {
    let config = home.config()?;
    KnownVolumes::forget_all(home)?;
    home.collected_dirs().iter().try_for_each(|dir| KnownVolumes::forget_all(&home.for_collected(dir)))?;
    let mut dirs = vec![home.data_dir(&config)];
    if config.pool.catalogue.is_some() {
        dirs.push(home.pool_dir(&config));
    }
    for dir in dirs {
        say(format_args!("{} may now be filled on the volume that it is on", dir.display()))?;
    }
    Ok(())
}
