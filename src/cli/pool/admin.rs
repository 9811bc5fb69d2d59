//! `pts pool`: its arguments and its output. `crate::pool` does the work, on the catalogue and the workers.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::embedded::check_copies;
use super::render::render_pool;
use crate::cli::exit::Exit;
use crate::cli::foreground::Interruption;
use crate::cli::output::{say, say_json, warn};
use crate::config::{Home, Invalid, parse_duration};
use crate::daemon::pool_access;
use crate::pool::admin::{self, Removal, WorkerScrub};
use crate::pool::settings::Setting;
use crate::pool::status::status;
use crate::pool::{Net, RecoveryCause, recover};
use crate::wire::printable;

const REMINDER_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
pub enum PoolCommand {
    /// Show the workers, the tables and what is left to move
    Status {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Change settings of the pool or of a library
    Set {
        /// Set COPIES or TABLE_REDIST_UP_POLICY for this library alone
        #[arg(long, value_name = "LIBRARY")]
        library: Option<String>,
        /// COPIES, TABLE_REDIST_UP_POLICY, GLOBAL_TABLE_AUTO_BALANCE, SCALEDOWNMODE, REPAIR_AFTER or REBALANCE_LIMIT
        #[arg(value_name = "KEY=VALUE,...", required = true)]
        settings: Vec<String>,
    },
    /// Drain workers, and return when they can be switched off
    Remove {
        /// Each worker's NODE_NAME, address or id
        #[arg(value_name = "NODE", required = true)]
        nodes: Vec<String>,
        /// Only show what would move, and for how long
        #[arg(long)]
        dry_run: bool,
    },
    /// Return once every table has its copies and nothing is left to move
    Wait {
        /// Give up after this long, such as 30s or 10m
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// Stop all moves, repairs included
    Pause,
    /// Let moves go on
    Resume,
    /// Have every copy reread and decoded now, and those that are damaged replaced
    Scrub,
    /// Rebuild or reconcile the catalogue from the workers, and unfreeze the pool
    Recover,
}

pub async fn run(home: &Home, command: PoolCommand) -> Result<Exit> {
    let net = &pool_access(home, &home.config()?)?.net();
    let only_reads = matches!(command, PoolCommand::Status { .. } | PoolCommand::Wait { .. });
    if !only_reads {
        admin::check_key(net).await?;
    }
    match command {
        PoolCommand::Wait { timeout } => return wait(net, timeout).await,
        PoolCommand::Scrub => return scrub(net).await,
        PoolCommand::Status { json: true } => say_json(&status(net).await?)?,
        PoolCommand::Status { json: false } => say(render_pool(&status(net).await?))?,
        PoolCommand::Set { library, settings } => set(net, library.as_deref(), &settings).await?,
        PoolCommand::Pause | PoolCommand::Resume => {
            admin::configure(net, |settings| {
                settings.is_paused = matches!(command, PoolCommand::Pause);
                Ok(())
            })
            .await?;
        }
        PoolCommand::Remove { nodes, dry_run: true } => say_each(&Removal::check(net, &nodes).await?.preview)?,
        PoolCommand::Remove { nodes, dry_run: false } => remove(net, &nodes).await?,
        PoolCommand::Recover => say_each(&recover(net, RecoveryCause::Loss).await?)?,
    }
    Ok(Exit::Done)
}

fn say_each(lines: &[String]) -> Result<()> {
    for line in lines {
        say(line)?;
    }
    Ok(())
}

async fn set(net: &Net, library: Option<&str>, assignments: &[String]) -> Result<()> {
    let changes = Setting::parse_all(assignments.iter().map(String::as_str))?;
    if changes.is_empty() {
        bail!(Invalid("no setting given; write KEY=VALUE".into()));
    }
    let copies_change = changes.iter().find(|change| matches!(change, Setting::Copies(_)));
    if let Some(Setting::Copies(copies)) = copies_change {
        check_copies(net, *copies)?;
    }
    admin::configure(net, |settings| Ok(settings.apply(library, &changes)?)).await?;
    if copies_change.is_some() {
        say("COPIES applies to tables put from now on; `pts table alter` changes one that exists")?;
    }
    Ok(())
}

async fn remove(net: &Net, nodes: &[String]) -> Result<()> {
    let reminder = WaitReminder::new();
    // `begin` declines if the workers or the tables' needs have changed since the check, which is then made again.
    let removal = loop {
        let removal = Removal::check(net, nodes).await?;
        if removal.begin(net).await? {
            break removal;
        }
    };
    say_each(&removal.preview)?;
    let interruption = Interruption::watch()?;
    match interruption.or(removal.finish(net, &|why| reminder.tell(why))).await {
        Ok(()) => say(format_args!("{} can be switched off", printable(nodes.join(", ")))),
        Err(_) if interruption.has_come() => bail!("interrupted; the drain goes on, and the same command waits for it"),
        Err(error) => Err(error),
    }
}

async fn wait(net: &Net, timeout: Option<Duration>) -> Result<Exit> {
    let reminder = WaitReminder::new();
    let tell = |why| reminder.tell(why);
    let Ok(outcome) = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), admin::wait(net, &tell)).await else {
        warn("pts", format_args!("timed out; {}", reminder.latest_reason.borrow()));
        return Ok(Exit::TimedOut);
    };
    outcome?;
    Ok(Exit::Done)
}

async fn scrub(net: &Net) -> Result<Exit> {
    let report = admin::scrub(net).await?;
    for WorkerScrub { name, copies, damaged } in &report.workers {
        match damaged {
            Ok(damaged) => say(format_args!("{name}: {copies} copies reread, {damaged} damaged"))?,
            Err(error) => warn("pts", format_args!("{error:#}")),
        }
    }
    for (table, fault) in &report.tables {
        say(format_args!("{table}: {fault}"))?;
    }
    let is_sound = report.workers.iter().all(|worker| matches!(worker.damaged, Ok(0)));
    Ok(if is_sound { Exit::Done } else { Exit::SomeFilesFailed })
}

/// Says now and then why a command is still waiting.
struct WaitReminder {
    latest_reason: RefCell<String>,
    said_at: Cell<Instant>,
}

impl WaitReminder {
    fn new() -> Self {
        Self {
            latest_reason: RefCell::new("the catalogue has not answered".into()),
            said_at: Cell::new(Instant::now()),
        }
    }

    fn tell(&self, why: String) {
        if self.said_at.get().elapsed() >= REMINDER_INTERVAL {
            self.said_at.set(Instant::now());
            warn("pts", &why);
        }
        self.latest_reason.replace(why);
    }
}
