//! `pts events`. Asks the daemon, and prints a line for each event as it comes.

use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use serde::Serialize;

use crate::config::Home;
use crate::daemon::control::ask_with_updates;
use crate::daemon::control::requests::ListEvents;
use crate::store::ArrivalEvent;
use crate::wire::Timestamp;

#[derive(clap::Args)]
pub(super) struct EventsArguments {
    /// Go on as files arrive
    #[arg(long)]
    follow: bool,
    /// Only the events after the one at this position [default: all that are kept]
    #[arg(long, value_name = "POSITION")]
    since: Option<u64>,
    /// Print each event as JSON, on a line of its own
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct EventLine {
    position: u64,
    time: String,
    /// Relative to `DATA_DIR`.
    path: String,
    /// The exact bytes of a path that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    path_hex: Option<String>,
    size: u64,
    mtime: String,
}

fn line_for(ArrivalEvent { position, path, size, mtime, .. }: ArrivalEvent, is_json: bool) -> Result<String> {
    let time = Timestamp::from_micros(position).to_string();
    if !is_json {
        return Ok(format!("{position}  {time}  {size:>14}  {path}"));
    }
    let bytes = path.as_bytes();
    let path_hex = str::from_utf8(bytes).is_err().then(|| hex::encode(bytes));
    let path = String::from_utf8_lossy(bytes).into();
    Ok(serde_json::to_string(&EventLine { position, time, path, path_hex, size, mtime: mtime.to_string() })?)
}

pub(super) async fn run(home: &Home, EventsArguments { follow, since, json }: EventsArguments) -> Result<()> {
    let print = |event| Ok(writeln!(io::stdout(), "{}", line_for(event, json)?)?);
    match ask_with_updates(home, &ListEvents { since: since.unwrap_or(0), follows: follow }, None, print).await {
        // The reader has had enough.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {
            Ok(())
        }
        outcome => outcome,
    }
}
