//! `pts table`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};

use super::pool::{check_embedded, connect};
use super::{Interruption, block_on, columns, say, warn};
use crate::config::{CodecChoice, Config, Home, Invalid, Level, parse_assignments};
use crate::engine::one_shot_config;
use crate::pool::admin::{await_turn, check_key};
use crate::pool::catalogue::{Lease, OutOfSpace};
use crate::pool::settings::{Scope, Setting, TableName};
use crate::pool::status::{Table, status};
use crate::pool::table::{self, Put, TableClient, edits};
use crate::pool::{Net, leased};
use crate::telemetry::human_bytes;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Store a file or a directory. It becomes visible at once, when every copy is durable. The same command resumes one that was interrupted
    Put {
        /// LIBRARY.NAME
        table: String,
        path: PathBuf,
        /// COPIES, TABLE_REDIST_UP_POLICY, or any that an append takes
        #[arg(long, value_name = "KEY=VALUE,...")]
        param: Vec<String>,
        /// Replace the table if it exists
        #[arg(long)]
        replace: bool,
    },
    /// Add bytes to the end of a table that is a file, or files to one that is a directory
    Append {
        table: String,
        path: PathBuf,
        /// COMPRESSION_CODEC, COMPRESSION_LEVEL, COMPRESSION_THREADS, SENDER_THREADS or BANDWIDTH_LIMIT
        #[arg(long, value_name = "KEY=VALUE,...")]
        param: Vec<String>,
    },
    /// Make DEST what was stored. The same command resumes one that was interrupted
    Get {
        table: String,
        dest: PathBuf,
        /// SENDER_THREADS or BANDWIDTH_LIMIT
        #[arg(long, value_name = "KEY=VALUE,...")]
        param: Vec<String>,
    },
    /// List the tables
    List {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Change a table's settings
    Alter {
        table: String,
        /// COPIES or TABLE_REDIST_UP_POLICY
        #[arg(long, value_name = "KEY=VALUE,...", required = true)]
        param: Vec<String>,
    },
    /// Delete a table
    Drop { table: String },
}

pub(super) fn render(tables: &[Table]) -> String {
    let row = |table: &Table| {
        [
            format!("{}{}", table.name, if table.is_directory { "/" } else { "" }),
            human_bytes(table.bytes),
            human_bytes(table.stored_bytes),
            table.copies.to_string(),
            if table.failures_survivable < 0 {
                "UNREADABLE".into()
            } else if table.zone_failures_survivable < table.failures_survivable {
                format!("{} failure(s), {} zone(s)", table.failures_survivable, table.zone_failures_survivable)
            } else {
                format!("{} failure(s)", table.failures_survivable)
            },
            format!("{:?}", table.redist_up_policy).to_uppercase(),
        ]
    };
    columns(["TABLE", "SIZE", "STORED", "COPIES", "SURVIVES", "POLICY"], tables.iter().map(row))
}

/// The parameters that shape a transfer, as opposed to a table's settings.
const SENDING_PARAMS: [&str; 5] =
    ["COMPRESSION_CODEC", "COMPRESSION_LEVEL", "COMPRESSION_THREADS", "SENDER_THREADS", "BANDWIDTH_LIMIT"];
const READING_PARAMS: [&str; 2] = ["SENDER_THREADS", "BANDWIDTH_LIMIT"];

/// What `--param` says.
struct TableParams {
    settings: Vec<Setting>,
    /// The names of the transfer's parameters that were given.
    transfer_names: Vec<&'static str>,
    transfer: Config,
}

fn parse(params: &[String], node: &Config) -> Result<TableParams, Invalid> {
    let is_for_transfer =
        |piece: &&str| SENDING_PARAMS.iter().any(|name| piece.trim().to_ascii_uppercase().starts_with(name));
    let (for_transfer, for_table): (Vec<_>, Vec<_>) =
        params.iter().flat_map(|text| text.split(',')).partition(is_for_transfer);
    let mut transfer = Config {
        compression_codec: CodecChoice::Columnar,
        io_backend: node.io_backend,
        cpu_affinity: node.cpu_affinity.clone(),
        ..one_shot_config()
    };
    let assignments = if for_transfer.is_empty() { Vec::new() } else { parse_assignments(&for_transfer.join(","))? };
    let transfer_names: Vec<_> = assignments.iter().map(|(param, _)| param.name).collect();
    // `AUTO` picks its own codec, so naming one means level 1 unless a level is given too.
    if transfer_names.contains(&"COMPRESSION_CODEC") {
        transfer.compression_level = Level::Fixed(1);
    }
    for (param, value) in &assignments {
        param.apply(&mut transfer, value)?;
    }
    Ok(TableParams { settings: Setting::parse_all(for_table.into_iter())?, transfer_names, transfer })
}

fn check_params(command: &Command, params: &TableParams) -> Result<(), Invalid> {
    let has_settings = !params.settings.is_empty();
    let complaint = match command {
        Command::Append { .. } if has_settings => {
            "an append keeps the table's settings; change them with `pts table alter`"
        }
        Command::Alter { .. } if !has_settings || !params.transfer_names.is_empty() => {
            "give COPIES or TABLE_REDIST_UP_POLICY; stored data is not compressed again"
        }
        Command::Get { .. }
            if has_settings || params.transfer_names.iter().any(|name| !READING_PARAMS.contains(name)) =>
        {
            "a get takes only SENDER_THREADS and BANDWIDTH_LIMIT"
        }
        _ => return Ok(()),
    };
    Err(Invalid(complaint.into()))
}

async fn list(net: &Net, as_json: bool) -> Result<()> {
    let status = status(net).await?;
    if let Some(why) = &status.frozen {
        warn("pts", format_args!("this list may be incomplete: {why}"));
    }
    if status.workers.is_empty() {
        warn("pts", "no worker has joined this pool; check POOL and POOL_NAME");
    }
    say(if as_json { serde_json::to_string_pretty(&status.tables)? } else { render(&status.tables) })
}

/// A command on one table, checked and ready to run.
struct TableRun<'a> {
    net: &'a Net,
    client: TableClient<'a>,
    command: &'a Command,
    name: TableName,
    settings: Vec<Setting>,
    scope: Scope,
    began: Instant,
}

impl TableRun<'_> {
    fn report(&self, verb: &str, bytes: u64, stored_bytes: Option<u64>) -> Result<()> {
        let stored = stored_bytes.map(|stored| format!(" ({} for each copy)", human_bytes(stored))).unwrap_or_default();
        say(format_args!(
            "{verb} {}: {}{stored} in {:.2} s",
            self.name,
            human_bytes(bytes),
            self.began.elapsed().as_secs_f64()
        ))
    }

    async fn under_lease(&self, lease: Lease) -> Result<()> {
        let Self { net, client, name, .. } = self;
        match self.command {
            Command::Put { path, replace, .. } => {
                let size = table::put(&Put { client, lease, name, path }, self.scope, *replace).await?;
                self.report("stored", size.data_bytes, Some(size.stored_bytes))
            }
            Command::Append { path, .. } => {
                let size = table::append(&Put { client, lease, name, path }).await?;
                self.report("appended to", size.data_bytes, Some(size.stored_bytes))
            }
            Command::Get { dest, .. } => self.report("read", table::get(client, Some(lease), name, dest).await?, None),
            Command::Alter { .. } => edits::alter(*net, lease, name, &self.settings).await,
            Command::Drop { .. } => edits::drop(*net, lease, name).await,
            Command::List { .. } => Ok(()),
        }
    }

    /// An etcd that is out of space grants no lease, and only a get and a drop can do without one.
    async fn carry_out(&self, interruption: &Interruption) -> Result<()> {
        let outcome = leased(self.net, async |lease| interruption.or(self.under_lease(lease)).await).await;
        let is_out_of_space = outcome.as_ref().is_err_and(|error| error.is::<OutOfSpace>());
        match self.command {
            Command::Get { dest, .. } if is_out_of_space => {
                warn("pts", OutOfSpace);
                self.report("read", interruption.or(table::get(&self.client, None, &self.name, dest)).await?, None)
            }
            Command::Drop { .. } if is_out_of_space => {
                warn("pts", format_args!("{OutOfSpace}; a table's copies are unlinked once it has room"));
                interruption.or(edits::drop_through_workers(self.net, &self.name)).await.map(drop)
            }
            _ => outcome,
        }
    }
}

async fn carry_out(net: &Net, node: &Config, command: &Command) -> Result<()> {
    let (table, param) = match command {
        Command::List { json } => return list(net, *json).await,
        Command::Put { table, param, .. }
        | Command::Append { table, param, .. }
        | Command::Get { table, param, .. }
        | Command::Alter { table, param } => (table, &param[..]),
        Command::Drop { table } => (table, &[][..]),
    };
    let name = table.parse()?;
    let params = parse(param, node)?;
    check_params(command, &params)?;
    let mut settings = params.settings;
    let mut scope = Scope::default().with(&settings)?;
    if !matches!(command, Command::Drop { .. }) {
        check_embedded(net, scope.copies)?;
        await_turn(net, &|why| warn("pts", why)).await?;
    }
    // The other commands call a worker anyway, and so find out if their key is wrong.
    if matches!(command, Command::Alter { .. } | Command::Drop { .. }) {
        check_key(net).await?;
    }
    if net.access.is_embedded() {
        scope.copies = Some(0);
        settings.push(Setting::Copies(Some(0)));
    }
    let client = TableClient::new(net, params.transfer)?;
    let interruption = Interruption::watch()?;
    match (TableRun { net, client, command, name, settings, scope, began: Instant::now() })
        .carry_out(&interruption)
        .await
    {
        Err(_) if interruption.has_come() && !matches!(command, Command::Get { .. }) => {
            bail!("interrupted; it has happened wholly or not at all, and `pts table list` shows the table's size")
        }
        outcome => outcome,
    }
}

pub(super) fn run(home: &Home, command: Command) -> Result<()> {
    block_on(async {
        let (net, config) = connect(home)?;
        carry_out(&net, &config, &command).await
    })
}
