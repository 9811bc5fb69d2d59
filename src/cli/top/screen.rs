//! Lays out the screen of `pts top`, from the top down. Draws into a frame in memory.

use std::time::Duration;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, RenderDirection, Row, Sparkline, Table, Wrap};

use super::history::StatusHistory;
use super::words::{rate, ratio, sentences};
use crate::cli::status::human_time;
use crate::daemon::DaemonStatus;
use crate::replication::report::SubordinateStatus;
use crate::telemetry::human_bytes;
use crate::telemetry::latency::Summary;
use crate::wire::one_line;

const COLUMN_GAP: usize = 2;
const FEWEST_CHART_LINES: u16 = 3;
const MOST_CHART_LINES: u16 = 9;

pub(super) fn draw(frame: &mut Frame<'_>, history: &StatusHistory) {
    let mut rest = frame.area();
    if let Some(trouble) = &history.trouble {
        let text = Paragraph::new(format!("{} (q quits)", one_line(trouble))).red().wrap(Wrap { trim: false });
        frame.render_widget(text, rest);
        return;
    }
    let status = &history.status;
    let width = usize::from(rest.width.max(1));
    frame.render_widget(title(status), take_lines(&mut rest, 2));

    if !status.subordinates.is_empty() {
        let area = take_lines(&mut rest, status.subordinates.len() + 2);
        let header = ["subordinate", "rate", "lag", "ratio", "level", "behind", "on the wire"];
        frame.render_widget(table(header, status.subordinates.iter().map(subordinate_row).collect(), width), area);
    }

    let sentences = sentences(history);
    let wrapped_lines: usize = sentences.iter().map(|line| wrapped_height(line, width)).sum();
    frame.render_widget(Paragraph::new(sentences).wrap(Wrap { trim: false }), take_lines(&mut rest, wrapped_lines + 1));

    let rows = latency_rows(history);
    let area = take_lines(&mut rest, rows.len().max(1) + 2);
    let heading = section("Latency in the last 10 s, or a subordinate's last second ".into());
    frame.render_widget(table(["stage", "count", "p50", "p99", "max"], rows, width).block(heading), area);

    if rest.height >= FEWEST_CHART_LINES {
        frame.render_widget(chart(history, width), take_lines(&mut rest, MOST_CHART_LINES.into()));
    }
}

/// Cuts up to `count` lines off the top of `rest`.
fn take_lines(rest: &mut Rect, count: usize) -> Rect {
    let [taken, below] = Layout::vertical([Constraint::Length(count as u16), Constraint::Fill(1)]).areas(*rest);
    *rest = below;
    taken
}

fn wrapped_height(line: &Line<'_>, width: usize) -> usize {
    // Wrapping at words leaves about an eighth of each line empty.
    if line.width() <= width { 1 } else { (line.width() * 8 / 7).div_ceil(width) }
}

fn section(heading: String) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(heading)
}

fn title(status: &DaemonStatus) -> Line<'static> {
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_seconds));
    Line::from(vec![
        status.node_name.clone().bold(),
        format!("  {}, {}, up {uptime}", status.role, status.io_backend).into(),
        "  (q quits)".dim(),
    ])
}

fn subordinate_row(peer: &SubordinateStatus) -> [String; 7] {
    let ratio = if peer.raw_bytes_per_second > 0 {
        ratio(peer.raw_bytes_per_second, peer.wire_bytes_per_second)
    } else {
        ratio(peer.raw_bytes, peer.wire_bytes)
    };
    [
        peer.label(),
        rate(peer.raw_bytes_per_second),
        format!("{:.1} s", peer.seconds_behind),
        ratio,
        peer.compression.clone().unwrap_or("-".into()),
        human_bytes(peer.bytes_behind),
        rate(peer.wire_bytes_per_second),
    ]
}

fn latency_rows(history: &StatusHistory) -> Vec<[String; 5]> {
    let mut rows = Vec::new();
    for (stage, summary) in &history.recent_latencies() {
        if summary.count > 0 {
            rows.push(latency_row(stage.name().into(), summary));
        }
    }
    for peer in history.status.subordinates.iter().filter(|peer| peer.raw_bytes_per_second > 0) {
        for (stage, summary) in &peer.latency {
            rows.push(latency_row(format!("{} on {}", stage.name(), peer.address), summary));
        }
    }
    rows
}

fn latency_row(name: String, summary: &Summary) -> [String; 5] {
    [
        name,
        summary.count.to_string(),
        human_time(summary.p50_us),
        human_time(summary.p99_us),
        human_time(summary.max_us),
    ]
}

fn chart(history: &StatusHistory, width: usize) -> Sparkline<'static> {
    let rates: Vec<_> = history.chart_bytes_per_second.iter().copied().take(width).collect();
    let highest = rate(rates.iter().copied().max().unwrap_or(0));
    let heading = section(format!("Rate in the last {} s, at most {highest} ", rates.len()));
    Sparkline::default().data(rates).direction(RenderDirection::RightToLeft).block(heading)
}

fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>, screen_width: usize) -> Table<'static> {
    let widths = column_widths(header, &rows, screen_width);
    Table::new(rows.into_iter().map(aligned_row), widths)
        .header(aligned_row(header.map(String::from)).bold())
        .column_spacing(COLUMN_GAP as u16)
}

/// A figure that is cut short would be a wrong one, so the columns that do not fit are left out.
fn column_widths<const N: usize>(header: [&str; N], rows: &[[String; N]], screen_width: usize) -> Vec<Constraint> {
    let most_name_width = screen_width * 9 / 20;
    let mut widths = Vec::new();
    let mut used_width = 0;
    for column in 0..N {
        let needed = rows.iter().map(|row| row[column].chars().count()).fold(header[column].len(), usize::max);
        let width = if column == 0 { needed.min(most_name_width) } else { needed };
        if used_width + width > screen_width {
            break;
        }
        widths.push(Constraint::Length(width as u16));
        used_width += width + COLUMN_GAP;
    }
    widths
}

/// The first cell is a name, and the figures after it are set to the right.
fn aligned_row<const N: usize>(cells: [String; N]) -> Row<'static> {
    let align = |(column, cell)| if column == 0 { Line::from(cell) } else { Line::from(cell).right_aligned() };
    Row::new(cells.into_iter().enumerate().map(align))
}
