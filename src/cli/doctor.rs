//! `pts doctor`.

use anyhow::Result;

use super::{Exit, block_on, say};
use crate::config::{Home, bandwidth};
use crate::doctor::{Finding, Grade, examine};
use crate::wire::one_line;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// What the link can carry, such as 10gbit, for judging the socket buffers [default: BANDWIDTH_LIMIT, or 1gbit]
    #[arg(long, value_name = "RATE", value_parser = bandwidth)]
    link_rate: Option<u64>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(home: &Home, arguments: &Arguments) -> Result<Exit> {
    let findings = block_on(async { Ok(examine(home, arguments.link_rate).await) })?;
    let count = |grade| findings.iter().filter(|finding| finding.grade == grade).count();
    let (failures, warnings) = (count(Grade::Failure), count(Grade::Warning));
    if arguments.json {
        say(serde_json::to_string_pretty(&findings)?)?;
    } else {
        for Finding { grade, check, found, cure } in &findings {
            let grade = match grade {
                Grade::Ok => "ok",
                Grade::Warning => "WARN",
                Grade::Failure => "FAIL",
            };
            say(one_line(&format!("{grade:6}{check}: {found}")))?;
            cure.iter().try_for_each(|cure| say(format_args!("      cure: {}", one_line(cure))))?;
        }
        say(format_args!("\n{failures} failure(s), {warnings} warning(s)"))?;
    }
    Ok(if failures > 0 { Exit::Failed } else { Exit::Done })
}
