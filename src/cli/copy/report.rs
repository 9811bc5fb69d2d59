//! What `pts copy` shows: a progress bar, each failure, and the result.
//! Writes to stdout and stderr, and reads the clock.

use std::time::Instant;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::cli::exit::Exit;
use crate::cli::output::{say, say_json, warn};
use crate::copy::messages::{Failure, Note, Purpose, Tally};
use crate::telemetry::human_bytes;
use crate::wire::one_line;

/// Further failures are shown as they happen, but are not kept for the JSON.
const MOST_LISTED_FAILURES: usize = 10_000;
const BAR_TEMPLATE: &str = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";

#[derive(Clone, Copy, PartialEq)]
pub enum ReportStyle {
    Lines,
    OnlyTroubles,
    Json,
}

/// What `--json` prints.
#[derive(Serialize)]
struct CopyReport {
    #[serde(flatten)]
    tally: Tally,
    seconds: f64,
    errors: Vec<Failure>,
    /// Only a dry run has this list.
    #[serde(skip_serializing_if = "Option::is_none")]
    would_send: Option<Vec<String>>,
}

pub struct CopyReporter {
    style: ReportStyle,
    purpose: Purpose,
    started: Instant,
    bar: ProgressBar,
    report: CopyReport,
}

impl CopyReporter {
    pub fn start(style: ReportStyle, purpose: Purpose) -> Result<Self> {
        let would_send = if purpose == Purpose::DryRun { Some(Vec::new()) } else { None };
        Ok(Self {
            style,
            purpose,
            started: Instant::now(),
            bar: ProgressBar::no_length().with_style(ProgressStyle::with_template(BAR_TEMPLATE)?),
            report: CopyReport { tally: Tally::default(), seconds: 0.0, errors: Vec::new(), would_send },
        })
    }

    pub fn show(&mut self, note: Note) {
        match note {
            Note::Progress { done, total, tally } => {
                self.report.tally = tally;
                self.bar.set_length(total.max(done));
                self.bar.set_position(done);
            }
            Note::Failure(failure) => self.show_failure(&failure),
            Note::Warning(text) => self.bar.suspend(|| warn("pts", text)),
            Note::Done(tally) => self.report.tally = tally,
            Note::Top { .. } | Note::Walked(_) => {}
            Note::WouldSend { path, .. } if self.style == ReportStyle::Json => {
                if let Some(paths) = &mut self.report.would_send {
                    paths.push(path.to_string());
                }
            }
            Note::WouldSend { path, is_new } => {
                let change = if is_new { "new" } else { "changed" };
                // If stdout cannot be written, the closing line fails too, and reports that.
                let _ = say(format_args!("{change:8}{path}"));
            }
        }
    }

    fn show_failure(&mut self, Failure { path, cause }: &Failure) {
        let line = if cause.contains(path) { cause.clone() } else { format!("{path}: {cause}") };
        self.bar.suspend(|| warn("pts", line));
        if self.report.errors.len() < MOST_LISTED_FAILURES {
            self.report.errors.push(Failure { path: one_line(path), cause: one_line(cause) });
        }
    }

    /// Prints the result, and passes on the error that ended the copy, if one did.
    pub fn finish(mut self, outcome: Result<()>) -> Result<Exit> {
        self.bar.finish_and_clear();
        self.report.seconds = self.started.elapsed().as_secs_f64();
        if self.style == ReportStyle::Json {
            if let Err(error) = &outcome {
                self.report.errors.push(Failure { path: ".".into(), cause: one_line(&format!("{error:#}")) });
            }
            say_json(&self.report)?;
        } else if outcome.is_ok() && self.style == ReportStyle::Lines {
            say(self.closing_line())?;
        }
        outcome?;
        Ok(if self.report.errors.is_empty() { Exit::Done } else { Exit::SomeFilesFailed })
    }

    fn closing_line(&self) -> String {
        let Tally { files_sent, files_unchanged, raw_bytes, wire_bytes } = self.report.tally;
        let raw = human_bytes(raw_bytes);
        if self.purpose == Purpose::DryRun {
            return format!("dry run: {files_sent} file(s) of {raw} would be sent, {files_unchanged} unchanged");
        }
        let seconds = self.report.seconds;
        let wire = human_bytes(wire_bytes);
        let rate = human_bytes((raw_bytes as f64 / seconds) as u64);
        format!(
            "{files_sent} file(s) sent, {files_unchanged} unchanged: {raw} ({wire} on the wire) in {seconds:.2} s, {rate}/s"
        )
    }
}
