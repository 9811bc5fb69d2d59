//! `pts doctor`: checks this host and its links, and changes nothing. This file decides which checks run.

mod daemon;
mod home;
mod kernel;
mod links;
mod pool;
mod result;
mod space;

use std::sync::Arc;

pub use links::{name_at, names_of_subordinates};
pub use result::{CheckResult, Grade};

use crate::config::{Config, Home};
use crate::daemon::running_pid;
use crate::link::Keys;

pub async fn examine(home: &Home, link_bytes_per_second: Option<u64>) -> Vec<CheckResult> {
    let daemon_pid = running_pid(home);
    let daemon_pid = daemon_pid.as_deref();
    let config = match home.config() {
        Ok(config) => config,
        Err(error) => {
            let mut results = kernel::check(&Config::default(), daemon_pid);
            results.push(CheckResult::failure("home", error));
            return results;
        }
    };
    let mut results = kernel::check(&config, daemon_pid);
    results.extend(home::check(home, &config, daemon_pid));
    // A fault of the key has been reported with the home.
    if let Ok(keys) = Keys::of_home(home) {
        results.extend(links::check(home, &config, &Arc::new(keys), link_bytes_per_second).await);
        if config.pool.catalogue.is_some() {
            results.extend(pool::check(home, &config).await);
        }
    }
    if daemon_pid.is_some() {
        results.extend(daemon::check(home).await);
    }
    results
}
