//! `pts doctor`: its arguments and its output. `crate::doctor` does the checks.

use anyhow::Result;

use super::exit::Exit;
use super::output::{say, say_json};
use crate::config::{Home, bandwidth};
use crate::doctor::{CheckResult, Grade, examine};
use crate::wire::one_line;

#[derive(clap::Args)]
pub(super) struct DoctorArguments {
    /// What the link can carry, such as 10gbit, for judging the socket buffers [default: BANDWIDTH_LIMIT, or 1gbit]
    #[arg(long, value_name = "RATE", value_parser = bandwidth)]
    link_rate: Option<u64>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(home: &Home, arguments: &DoctorArguments) -> Result<Exit> {
    let results = examine(home, arguments.link_rate).await;
    let count = |grade| results.iter().filter(|result| result.grade == grade).count();
    let failures = count(Grade::Failure);
    if arguments.json {
        say_json(&results)?;
    } else {
        for result in &results {
            show(result)?;
        }
        say(format_args!("\n{failures} failure(s), {} warning(s)", count(Grade::Warning)))?;
    }
    Ok(if failures > 0 { Exit::Failed } else { Exit::Done })
}

fn show(CheckResult { grade, check, found, cure }: &CheckResult) -> Result<()> {
    let grade = match grade {
        Grade::Ok => "ok",
        Grade::Warning => "WARN",
        Grade::Failure => "FAIL",
    };
    say(one_line(&format!("{grade:6}{check}: {found}")))?;
    if let Some(cure) = cure {
        say(format_args!("      cure: {}", one_line(cure)))?;
    }
    Ok(())
}
