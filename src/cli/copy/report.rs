//! What `pts copy` shows: a progress bar, each failure, and the result.
//! Writes to stdout and stderr, and reads the clock.

use std::io::Write;
use std::time::Instant;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::cli::exit::Exit;
use crate::cli::output::{say, warn};
use crate::copy::messages::{Failure, Note, Purpose, Tally};
use crate::copy::{Direction, Job};
use crate::telemetry::human_bytes;
use crate::wire::{RelPath, one_line};

/// Further failures are shown as they happen, but are not kept for the JSON.
const MOST_LISTED_FAILURES: usize = 10_000;
const BAR_TEMPLATE: &str = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const PIPE_TEMPLATE: &str = "{decimal_bytes}, {decimal_bytes_per_sec}";

#[derive(Clone, Copy, PartialEq)]
pub enum ReportStyle {
    Lines,
    Stats,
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
    /// Only a dry run has these lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    would_delete: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    would_send: Option<Vec<String>>,
}

pub struct CopyReporter {
    style: ReportStyle,
    purpose: Purpose,
    /// The copied bytes may be going to stdout, so all else goes to stderr.
    writes_to_pipe: bool,
    /// What the kernel copies passes no counter, so no bytes are shown.
    is_local: bool,
    started: Instant,
    bar: ProgressBar,
    report: CopyReport,
}

impl CopyReporter {
    pub fn start(style: ReportStyle, job: &Job) -> Result<Self> {
        let purpose = job.purpose;
        let is_pipe = matches!(job.direction, Direction::PushPipe { .. });
        let would_send = if purpose == Purpose::DryRun { Some(Vec::new()) } else { None };
        Ok(Self {
            style,
            purpose,
            writes_to_pipe: job.direction == Direction::PullPipe,
            is_local: job.options.is_local,
            started: Instant::now(),
            bar: if job.shows_progress { ProgressBar::no_length() } else { ProgressBar::hidden() }
                .with_style(ProgressStyle::with_template(if is_pipe { PIPE_TEMPLATE } else { BAR_TEMPLATE })?),
            report: CopyReport {
                tally: Tally::default(),
                seconds: 0.0,
                errors: Vec::new(),
                would_delete: would_send.clone(),
                would_send,
            },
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
            Note::Top { .. } | Note::Walked(_) | Note::Mirror(_) => {}
            Note::WouldSend { path, is_new } => {
                self.report.would_send.iter_mut().for_each(|paths| paths.push(path.to_string()));
                self.name(if is_new { "new" } else { "changed" }, &path);
            }
            Note::Deleted(path) => {
                self.report.would_delete.iter_mut().for_each(|paths| paths.push(path.to_string()));
                self.name(if self.purpose == Purpose::DryRun { "delete" } else { "deleted" }, &path);
            }
            Note::Sent(path) => self.name("sent", &path),
        }
    }

    fn name(&self, change: &str, path: &RelPath) {
        if matches!(self.style, ReportStyle::Lines | ReportStyle::Stats) {
            // If stdout cannot be written, the closing line fails too, and reports that.
            let _ = self.bar.suspend(|| self.say(format!("{change:8}{path}")));
        }
    }

    fn say(&self, text: String) -> Result<()> {
        if self.writes_to_pipe { Ok(writeln!(std::io::stderr(), "{text}")?) } else { say(text) }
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
            self.say(serde_json::to_string_pretty(&self.report)?)?;
        } else if outcome.is_ok() && self.style == ReportStyle::Lines {
            self.say(self.closing_line())?;
        } else if outcome.is_ok() && self.style == ReportStyle::Stats {
            self.say(self.stats())?;
        }
        outcome?;
        Ok(if self.report.errors.is_empty() { Exit::Done } else { Exit::SomeFilesFailed })
    }

    /// The lines have rsync's labels, for the scripts that look for those.
    fn stats(&self) -> String {
        let Tally { files_sent, files_unchanged, files_deleted, raw_bytes, wire_bytes } = self.report.tally;
        format!(
            "Number of files: {}\nNumber of deleted files: {files_deleted}\nNumber of regular files transferred: {files_sent}\n\
             Literal data: {raw_bytes} bytes\nTotal bytes sent: {wire_bytes}\n{}",
            files_sent.saturating_add(files_unchanged),
            self.closing_line()
        )
    }

    fn closing_line(&self) -> String {
        let Tally { files_sent, files_unchanged, files_deleted, raw_bytes, wire_bytes } = self.report.tally;
        let raw = human_bytes(raw_bytes);
        let deleted = |verb| if files_deleted > 0 { format!(", {files_deleted} {verb}") } else { String::new() };
        if self.purpose == Purpose::DryRun {
            let deleted = deleted("would be deleted");
            return format!(
                "dry run: {files_sent} file(s) of {raw} would be sent, {files_unchanged} unchanged{deleted}"
            );
        }
        let seconds = self.report.seconds;
        let files = format!("{files_sent} file(s) sent, {files_unchanged} unchanged{}", deleted("deleted"));
        if self.is_local {
            return format!("{files} in {seconds:.2} s");
        }
        let wire = human_bytes(wire_bytes);
        let rate = human_bytes((raw_bytes as f64 / seconds) as u64);
        format!("{files}: {raw} ({wire} on the wire) in {seconds:.2} s, {rate}/s")
    }
}
