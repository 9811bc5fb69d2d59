//! `pts table`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};

use super::pool::{check_embedded, connect};
use super::{Interruption, block_on, columns, say, warn};
use crate::codec::{Codec, Method};
use crate::config::{CodecChoice, Config, Home, Invalid, Level, parse_assignments};
use crate::engine::{Placement, fixed_method};
use crate::pool::admin::{await_turn, check_key};
use crate::pool::catalogue::OutOfSpace;
use crate::pool::settings::{Scope, Setting, TableName};
use crate::pool::status::{Table, status};
use crate::pool::table::{self, Put, edits};
use crate::pool::{Net, leased};
use crate::telemetry::human_bytes;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Store a file or a directory. It becomes visible at once, when every copy is durable
    Put {
        /// LIBRARY.NAME
        table: String,
        path: PathBuf,
        /// COPIES, TABLE_REDIST_UP_POLICY, COMPRESSION_CODEC or COMPRESSION_LEVEL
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
        /// COMPRESSION_CODEC or COMPRESSION_LEVEL
        #[arg(long, value_name = "KEY=VALUE,...")]
        param: Vec<String>,
    },
    /// Make DEST what was stored
    Get { table: String, dest: PathBuf },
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

/// The pool's settings, and how to compress.
fn parse(params: &[String]) -> Result<(Vec<Setting>, Option<Method>), Invalid> {
    let pieces = params.iter().flat_map(|text| text.split(','));
    let (compression, settings): (Vec<_>, Vec<_>) = pieces.partition(|piece| {
        ["COMPRESSION_C", "COMPRESSION_L"].iter().any(|start| piece.trim().to_ascii_uppercase().starts_with(start))
    });
    let mut config =
        Config { compression_level: Level::Fixed(1), compression_codec: CodecChoice::Columnar, ..Config::default() };
    if !compression.is_empty() {
        parse_assignments(&compression.join(","))?
            .iter()
            .try_for_each(|(param, value)| param.apply(&mut config, value))?;
    }
    Ok((Setting::parse_all(settings.into_iter())?, fixed_method(&config).filter(|_| !compression.is_empty())))
}

fn report(verb: &str, name: &TableName, bytes: u64, stored: Option<u64>, began: Instant) -> Result<()> {
    let stored = stored.map(|stored| format!(" ({} for each copy)", human_bytes(stored))).unwrap_or_default();
    say(format_args!("{verb} {name}: {}{stored} in {:.2} s", human_bytes(bytes), began.elapsed().as_secs_f64()))
}

async fn carry_out(net: &Net, config: &Config, command: Command) -> Result<()> {
    let (table, param) = match &command {
        Command::List { json } => {
            let status = status(net).await?;
            status.frozen.iter().for_each(|why| warn("pts", format_args!("this list may be incomplete: {why}")));
            if status.workers.is_empty() {
                warn("pts", "no worker has joined this pool; check POOL and POOL_NAME");
            }
            return say(if *json { serde_json::to_string_pretty(&status.tables)? } else { render(&status.tables) });
        }
        Command::Put { table, param, .. } | Command::Append { table, param, .. } | Command::Alter { table, param } => {
            (table, &param[..])
        }
        Command::Get { table, .. } | Command::Drop { table } => (table, &[][..]),
    };
    let (name, (mut settings, method)) = (&table.parse()?, parse(param)?);
    let mut scope = Scope::default().with(&settings)?;
    match command {
        Command::Append { .. } if !settings.is_empty() => {
            bail!(Invalid("an append keeps the table's settings; change them with `pts table alter`".into()))
        }
        Command::Alter { .. } if method.is_some() || settings.is_empty() => {
            bail!(Invalid("give COPIES or TABLE_REDIST_UP_POLICY; stored data is not compressed again".into()))
        }
        Command::Drop { .. } => check_key(net).await?,
        _ => {
            check_embedded(net, scope.copies)?;
            await_turn(net, &|why| warn("pts", why)).await?;
        }
    }
    if let Command::Alter { .. } = command {
        check_key(net).await?;
    }
    if net.access.is_embedded() {
        scope.copies = Some(0);
        settings.push(Setting::Copies(Some(0)));
    }
    let (placement, interruption, began) = (&Placement::new(config)?, Interruption::watch()?, Instant::now());
    // A table is compressed once and kept, so the choice does not depend on the link.
    let method = method.unwrap_or(Method { codec: Codec::Columnar, level: 1 });
    let outcome = leased(net, async |lease| {
        interruption
            .or(async {
                match &command {
                    Command::Put { path, replace, .. } => {
                        let (bytes, stored) =
                            table::put(&Put { net, lease, placement, name, path, method }, scope, *replace).await?;
                        report("stored", name, bytes, Some(stored), began)
                    }
                    Command::Append { path, .. } => {
                        let (bytes, stored) = table::append(&Put { net, lease, placement, name, path, method }).await?;
                        report("appended to", name, bytes, Some(stored), began)
                    }
                    Command::Get { dest, .. } => {
                        report("read", name, table::get(net, Some(lease), placement, name, dest).await?, None, began)
                    }
                    Command::Alter { .. } => edits::alter(net, lease, name, &settings).await,
                    Command::Drop { .. } => edits::drop(net, lease, name).await,
                    Command::List { .. } => Ok(()),
                }
            })
            .await
    })
    .await;
    let is_out_of_space = outcome.as_ref().is_err_and(|error| error.is::<OutOfSpace>());
    let outcome = match &command {
        Command::Get { dest, .. } if is_out_of_space => {
            warn("pts", OutOfSpace);
            report("read", name, interruption.or(table::get(net, None, placement, name, dest)).await?, None, began)
        }
        Command::Drop { .. } if is_out_of_space => {
            warn("pts", format_args!("{OutOfSpace}; a table's copies are unlinked once it has room"));
            interruption.or(edits::drop_through_workers(net, name)).await.map(drop)
        }
        _ => outcome,
    };
    match outcome {
        Err(_) if interruption.has_come() && !matches!(command, Command::Get { .. }) => {
            bail!("interrupted; it has happened wholly or not at all, and `pts table list` shows the table's size")
        }
        outcome => outcome,
    }
}

pub(super) fn run(home: &Home, command: Command) -> Result<()> {
    block_on(async {
        let (net, config) = connect(home)?;
        carry_out(&net, &config, command).await
    })
}
