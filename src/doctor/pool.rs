//! Checks the pool that this node belongs to. Reads the catalogue, and asks the workers.

use anyhow::Result;

use super::result::CheckResult;
use crate::config::{Config, Home};
use crate::daemon::pool_access;
use crate::pool::status::status;

pub(super) async fn check(home: &Home, config: &Config) -> Vec<CheckResult> {
    try_check(home, config).await.unwrap_or_else(|error| vec![CheckResult::failure("pool", error)])
}

async fn try_check(home: &Home, config: &Config) -> Result<Vec<CheckResult>> {
    let status = status(&pool_access(home, config)?.net()).await?;
    let up = status.workers.iter().filter(|worker| worker.state == "up").count();
    let down = status.workers.iter().filter(|worker| worker.state == "down").count();
    let short = status.tables.iter().filter(|table| table.failures_survivable < table.copies.into()).count();
    let health = match &status.frozen {
        Some(why) => CheckResult::failure("pool", why),
        None => CheckResult::ok("pool", format!("{up} worker(s) up and {down} down, {short} table(s) short of copies"))
            .warn_if(down + short > 0, "start those that are down, or remove them; `pts pool status` lists them"),
    };
    let mut results = vec![health];
    // A catalogue that is not compacted ends up full, so that is a failure too.
    results.extend(status.catalogue_problems.iter().map(|problem| CheckResult::failure("catalogue", problem)));
    Ok(results)
}
