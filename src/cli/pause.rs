//! `pts pause` and `pts resume`. Asks the daemon, or writes in the home of one that is not running.

use anyhow::Result;

use super::output::say;
use crate::config::Home;
use crate::daemon::control::ask;
use crate::daemon::control::requests::SetPaused;
use crate::daemon::running_pid;
use crate::replication::pauses::Pauses;

#[derive(clap::Args)]
pub(super) struct PauseArguments {
    /// A subordinate by its NODE_NAME or its address, or a collector's directory [default: all of this node]
    node: Option<String>,
}

pub(super) async fn run(home: &Home, PauseArguments { node }: PauseArguments, is_paused: bool) -> Result<()> {
    if node.is_some() || running_pid(home).is_some() {
        return say(ask(home, &SetPaused { node, is_paused }, None).await?);
    }
    home.config_file()?;
    Pauses::load(home)?.set_all(is_paused)?;
    say(format_args!("ptsd is not running, and will {}be paused when it starts", if is_paused { "" } else { "not " }))
}
