//! `pts table`: its arguments and its output. `crate::pool::table` does the work, on local files and in the pool.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};

use super::embedded::check_copies;
use super::render::render_tables;
use super::table_params::{STREAM_PARAMS, TableParams};
use super::table_parts::{AppendArguments, ChoiceArguments, as_patterns};
use crate::cli::foreground::Interruption;
use crate::cli::output::{columns, say, say_json, warn};
use crate::config::{Home, Invalid};
use crate::daemon::pool_access;
use crate::pool::admin::{await_end_of_suspension, check_key};
use crate::pool::catalogue::{Lease, OutOfSpace};
use crate::pool::settings::{Scope, Setting, TableName};
use crate::pool::status::{TableStatus, list_tables};
use crate::pool::table::{self, Put, TableClient, edits};
use crate::pool::{Net, TableOpening, leased};
use crate::store::pipes::{Flow, names_a_pipe};
use crate::telemetry::human_bytes;

#[derive(clap::Subcommand)]
pub enum TableCommand {
    /// Store a file, a directory, or stdin for -. It becomes visible at once, when every copy is durable. The same command resumes one that was interrupted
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
        /// Replace it even if the pipe gives nothing
        #[arg(long, requires = "replace")]
        allow_empty_source: bool,
    },
    /// Add bytes to the end of a table that is a file, or files to one that is a directory
    Append {
        table: String,
        path: PathBuf,
        /// COMPRESSION_CODEC, COMPRESSION_LEVEL, COMPRESSION_THREADS, SENDER_THREADS or BANDWIDTH_LIMIT
        #[arg(long, value_name = "KEY=VALUE,...")]
        param: Vec<String>,
        #[command(flatten)]
        terms: AppendArguments,
    },
    /// Make DEST what was stored, or part of that. - is stdout. The same command resumes a whole get that was interrupted
    Get {
        table: String,
        dest: PathBuf,
        /// SENDER_THREADS or BANDWIDTH_LIMIT
        #[arg(long, value_name = "KEY=VALUE,...")]
        param: Vec<String>,
        #[command(flatten)]
        choice: ChoiceArguments,
    },
    /// List the tables, or the files of one
    List {
        table: Option<String>,
        /// Only the files that match
        #[arg(long, value_name = "PATTERN", requires = "table")]
        path: Vec<OsString>,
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

pub async fn run(home: &Home, command: &TableCommand) -> Result<()> {
    let node = home.config()?;
    let net = &pool_access(home, &node)?.net();
    let (table, param) = match command {
        TableCommand::List { table: None, json: true, .. } => return say_json(&list(net).await?),
        TableCommand::List { table: None, .. } => return say(render_tables(&list(net).await?)),
        TableCommand::Put { table, param, .. }
        | TableCommand::Append { table, param, .. }
        | TableCommand::Get { table, param, .. }
        | TableCommand::Alter { table, param } => (table, &param[..]),
        TableCommand::Drop { table } | TableCommand::List { table: Some(table), .. } => (table, &[][..]),
    };
    let name = table.parse()?;
    let params = TableParams::parse(param, &node)?;
    check_params(command, &params)?;
    let mut settings = params.settings;
    let mut scope = Scope::default().with(&settings)?;
    let opening = if matches!(command, TableCommand::Drop { .. } | TableCommand::List { .. }) {
        TableOpening::read(net, &name).await?
    } else {
        check_copies(net, scope.copies)?;
        await_end_of_suspension(net, &name, &|why| warn("pts", why)).await?
    };
    // The other commands call a worker anyway, and so find out if their key is wrong.
    if matches!(command, TableCommand::Alter { .. } | TableCommand::Drop { .. }) {
        check_key(net).await?;
    }
    if net.access.is_embedded() {
        scope.copies = Some(0);
        settings.push(Setting::Copies(Some(0)));
    }
    let client = TableClient::new(net, params.transfer)?;
    let interruption = Interruption::watch()?;
    let run = TableRun { net, client, command, name, opening, settings, scope, began: Instant::now() };
    match run.carry_out(&interruption).await {
        Err(_)
            if interruption.has_come() && !matches!(command, TableCommand::Get { .. } | TableCommand::List { .. }) =>
        {
            bail!("interrupted; it has happened wholly or not at all, and `pts table list` shows the table's size")
        }
        outcome => outcome,
    }
}

fn check_params(command: &TableCommand, params: &TableParams) -> Result<(), Invalid> {
    let has_settings = !params.settings.is_empty();
    let complaint = match command {
        TableCommand::Append { .. } if has_settings => {
            "an append keeps the table's settings; change them with `pts table alter`"
        }
        TableCommand::Alter { .. } if !has_settings || !params.transfer_names.is_empty() => {
            "give COPIES or TABLE_REDIST_UP_POLICY; stored data is not compressed again"
        }
        TableCommand::Get { .. }
            if has_settings || params.transfer_names.iter().any(|name| !STREAM_PARAMS.contains(name)) =>
        {
            "a get takes only SENDER_THREADS and BANDWIDTH_LIMIT"
        }
        _ => return Ok(()),
    };
    Err(Invalid(complaint.into()))
}

/// Returns the tables, and warns if the list cannot be trusted.
async fn list(net: &Net) -> Result<Vec<TableStatus>> {
    let (tables, overview) = list_tables(net).await?;
    if let Some(why) = &overview.freeze {
        warn("pts", format_args!("this list may be incomplete: {why}"));
    }
    if overview.roster.members.is_empty() {
        warn("pts", "no worker has joined this pool; check POOL and POOL_NAME");
    }
    Ok(tables)
}

/// A command on one table, checked and ready to run.
struct TableRun<'a> {
    net: &'a Net,
    client: TableClient<'a>,
    command: &'a TableCommand,
    name: TableName,
    opening: TableOpening,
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

    async fn get(&self, lease: Option<Lease>, choice: &table::Choice, dest: &Path) -> Result<()> {
        let Self { client, name, .. } = self;
        let is_to_pipe = names_a_pipe(dest, Flow::Out);
        let bytes = if choice.is_all() && !is_to_pipe {
            table::get(client, lease, name, self.opening.clone(), dest).await?
        } else {
            table::get_part(client, lease, name, self.opening.clone(), choice, dest).await?
        };
        if is_to_pipe { Ok(()) } else { self.report("read", bytes, None) }
    }

    /// Runs a command that changes nothing.
    async fn read(&self, lease: Option<Lease>) -> Result<()> {
        match self.command {
            TableCommand::Get { dest, choice, .. } => self.get(lease, &choice.choice(), dest).await,
            TableCommand::List { path, json, .. } => {
                let files =
                    table::list_files(&self.client, lease, &self.name, self.opening.clone(), &as_patterns(path))
                        .await?;
                if *json {
                    return say_json(&files);
                }
                let row = |file: table::ListedFile| [file.kind.into(), file.bytes.to_string(), file.mtime, file.path];
                say(columns(["KIND", "BYTES", "MODIFIED", "PATH"], files.into_iter().map(row)))
            }
            _ => Ok(()),
        }
    }

    async fn under_lease(&self, lease: Lease) -> Result<()> {
        let Self { net, client, name, .. } = self;
        let opening = self.opening.clone();
        match self.command {
            TableCommand::Put { path, replace, allow_empty_source, .. } => {
                let size =
                    table::put(&Put { client, lease, name, path, opening }, self.scope, *replace, *allow_empty_source)
                        .await?;
                self.report("stored", size.data_bytes, Some(size.stored_bytes))
            }
            TableCommand::Append { path, terms, .. } => {
                match table::append(&Put { client, lease, name, path, opening }, terms.terms()).await? {
                    Some(size) => self.report("appended to", size.data_bytes, Some(size.stored_bytes)),
                    None => say(format_args!("{name} has that batch already, so nothing was appended")),
                }
            }
            TableCommand::Get { .. } | TableCommand::List { .. } => self.read(Some(lease)).await,
            TableCommand::Alter { .. } => edits::alter(*net, lease, name, &self.settings).await,
            TableCommand::Drop { .. } => edits::drop(*net, lease, name).await,
        }
    }

    /// An etcd that is out of space grants no lease, and only a read and a drop can do without one.
    async fn carry_out(&self, interruption: &Interruption) -> Result<()> {
        let outcome = leased(self.net, async |lease| interruption.or(self.under_lease(lease)).await).await;
        let is_out_of_space = outcome.as_ref().is_err_and(|error| error.is::<OutOfSpace>());
        match self.command {
            TableCommand::Get { .. } | TableCommand::List { .. } if is_out_of_space => {
                warn("pts", OutOfSpace);
                interruption.or(self.read(None)).await
            }
            TableCommand::Drop { .. } if is_out_of_space => {
                warn("pts", format_args!("{OutOfSpace}; a table's copies are unlinked once it has room"));
                interruption.or(edits::drop_through_workers(self.net, &self.name)).await?;
                Ok(())
            }
            _ => outcome,
        }
    }
}
