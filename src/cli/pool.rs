//! `pts pool`.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::exit::Exit;
use super::foreground::Interruption;
use super::output::{columns, say, warn};
use crate::config::{Config, Home, Invalid, parse_duration};
use crate::link::Keys;
use crate::pool::admin::{self, Removal, WorkerScrub};
use crate::pool::settings::Setting;
use crate::pool::status::{Status, status};
use crate::pool::{Access, Net, recover};
use crate::telemetry::human_bytes;

const REMIND_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
pub(super) enum PoolCommand {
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

pub(super) fn connect(home: &Home) -> Result<(Net, Config)> {
    let (config, keys) = (home.config_file()?.config()?, Arc::new(Keys::new(&home.keys()?)?));
    Ok((Access::new(home, &config, tokio::sync::watch::channel(keys).1, None)?.net(), config))
}

pub(super) fn check_embedded(net: &Net, copies: Option<u8>) -> Result<()> {
    if let Some(copies @ 1..) = copies
        && net.access.is_embedded()
    {
        bail!("COPIES={copies} needs {} workers, and POOL=embedded has one; use COPIES=0, or move to etcd", copies + 1);
    }
    Ok(())
}

/// Says now and then why a command is still waiting.
struct Reminder {
    latest: RefCell<String>,
    said_at: Cell<Instant>,
}

impl Reminder {
    fn tell(&self, why: String) {
        if self.said_at.get().elapsed() >= REMIND_EVERY {
            self.said_at.set(Instant::now());
            warn("pts", &why);
        }
        self.latest.replace(why);
    }
}

fn render(
    Status { workers, tables, bytes_moved, progress, frozen, catalogue_problems, planner, settings }: &Status,
) -> String {
    let worker_rows = workers.iter().map(|worker| {
        [
            worker.name.clone(),
            format!("{}{}", worker.state, if worker.is_flapping { ", flapping" } else { "" }),
            human_bytes(worker.bytes),
            worker.free_bytes.map_or("-".into(), human_bytes),
            worker.weight.to_string(),
            worker.zone.clone().unwrap_or("-".into()),
            worker.address.clone(),
        ]
    });
    let mut lines = vec![
        columns(["WORKER", "STATE", "HOLDS", "FREE", "WEIGHT", "ZONE", "ADDRESS"], worker_rows),
        String::new(),
        super::table::render(tables),
        String::new(),
    ];
    let (left, moved) = (human_bytes(progress.bytes_left), human_bytes(*bytes_moved));
    lines.push(match progress.seconds_left {
        _ if progress.bytes_left == 0 => format!("nothing to move; {moved} moved so far"),
        Some(seconds) => format!(
            "{left} to move at {}/s, about {seconds:.0} s left; {moved} moved so far",
            human_bytes(progress.bytes_per_second)
        ),
        None => format!("{left} to move; {moved} moved so far"),
    });
    lines.extend(progress.paused.then(|| "moves and repairs are paused until `pts pool resume`".into()));
    lines.extend(progress.suspended.iter().map(|why| format!("table commands are suspended while {why}")));
    lines.extend(progress.stalled.iter().map(|why| format!("stalled: {why}")));
    lines.extend(frozen.clone());
    lines.extend_from_slice(catalogue_problems);
    lines.push(format!("planner: {}", planner.as_deref().unwrap_or("none")));
    lines.extend(settings.iter().map(|setting| format!("  {setting}")));
    lines.join("\n")
}

async fn remove(net: &Net, nodes: &[String], dry_run: bool, tell: admin::Tell<'_>) -> Result<()> {
    let removal = loop {
        let removal = Removal::check(net, nodes).await?;
        if dry_run || removal.begin(net).await? {
            break removal;
        }
    };
    removal.preview.iter().try_for_each(say)?;
    if dry_run {
        return Ok(());
    }
    let interruption = Interruption::watch()?;
    match interruption.or(removal.finish(net, tell)).await {
        Err(_) if interruption.has_come() => bail!("interrupted; the drain goes on, and the same command waits for it"),
        outcome => {
            outcome.and_then(|()| say(format_args!("{} can be switched off", crate::wire::printable(nodes.join(", ")))))
        }
    }
}

async fn scrub(net: &Net) -> Result<Exit> {
    let report = admin::scrub(net).await?;
    for WorkerScrub { name, copies, damaged } in &report.workers {
        match damaged {
            Ok(damaged) => say(format_args!("{name}: {copies} copies reread, {damaged} damaged"))?,
            Err(error) => warn("pts", format_args!("{error:#}")),
        }
    }
    report.tables.iter().try_for_each(|(table, fault)| say(format_args!("{table}: {fault}")))?;
    let is_sound = report.workers.iter().all(|worker| matches!(worker.damaged, Ok(0)));
    Ok(if is_sound { Exit::Done } else { Exit::SomeFilesFailed })
}

async fn carry_out(net: &Net, command: PoolCommand) -> Result<Exit> {
    let reminder =
        Reminder { latest: RefCell::new("the catalogue has not answered".into()), said_at: Cell::new(Instant::now()) };
    let tell = |why| reminder.tell(why);
    if !matches!(command, PoolCommand::Status { .. } | PoolCommand::Wait { .. }) {
        admin::check_key(net).await?;
    }
    match command {
        PoolCommand::Status { json: true } => say(serde_json::to_string_pretty(&status(net).await?)?)?,
        PoolCommand::Status { json: false } => say(render(&status(net).await?))?,
        PoolCommand::Set { library, settings } => {
            let changes = Setting::parse_all(settings.iter().map(String::as_str))?;
            if changes.is_empty() {
                bail!(Invalid("no setting given; write KEY=VALUE".into()));
            }
            let copies = changes
                .iter()
                .find_map(|change| if let Setting::Copies(copies) = change { Some(*copies) } else { None });
            check_embedded(net, copies.flatten())?;
            admin::configure(net, |settings| Ok(settings.apply(library.as_deref(), &changes)?)).await?;
            copies.map_or(Ok(()), |_| {
                say("COPIES applies to tables put from now on; `pts table alter` changes one that exists")
            })?;
        }
        PoolCommand::Pause | PoolCommand::Resume => {
            admin::configure(net, |settings| {
                settings.is_paused = matches!(command, PoolCommand::Pause);
                Ok(())
            })
            .await?;
        }
        PoolCommand::Remove { nodes, dry_run } => remove(net, &nodes, dry_run, &tell).await?,
        PoolCommand::Wait { timeout } => {
            match tokio::time::timeout(timeout.unwrap_or(Duration::MAX), admin::wait(net, &tell)).await {
                Ok(outcome) => outcome?,
                Err(_) => {
                    warn("pts", format_args!("timed out; {}", reminder.latest.borrow()));
                    return Ok(Exit::TimedOut);
                }
            }
        }
        PoolCommand::Scrub => return scrub(net).await,
        PoolCommand::Recover => recover(net, false).await?.iter().try_for_each(say)?,
    }
    Ok(Exit::Done)
}

pub(super) async fn run(home: &Home, command: PoolCommand) -> Result<Exit> {
    carry_out(&connect(home)?.0, command).await
}
