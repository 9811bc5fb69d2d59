//! What `pts top` shows.

use std::time::Duration;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, RenderDirection, Row, Sparkline, Table, Wrap};

use super::History;
use crate::cli::status::{describe_pool, micros};
use crate::daemon::Status;
use crate::replication::master::SubordinateStatus;
use crate::telemetry::human_bytes;
use crate::telemetry::latency::{Stage, Summary};
use crate::wire::one_line;

const MOST_ERRORS_SHOWN: usize = 3;

fn rate(bytes: u64) -> String {
    format!("{}/s", human_bytes(bytes))
}

fn ratio(raw: u64, wire: u64) -> String {
    if raw == 0 || wire == 0 { "-".into() } else { format!("{:.2}", raw as f64 / wire as f64) }
}

/// All but the first column are set to the right. A figure that is cut short would be a wrong one, so
/// the columns that do not fit are left out.
fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>, room: usize) -> Table<'static> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(header[column].len(), usize::max);
    let mut used = 0;
    let widths: Vec<_> = (0..N)
        .map(|column| if column == 0 { width(0).min(room * 9 / 20) } else { width(column) })
        .take_while(|width| {
            used += width + 2;
            used <= room + 2
        })
        .collect();
    let row = |cells: [String; N]| {
        Row::new(
            cells
                .into_iter()
                .enumerate()
                .map(|(column, cell)| if column == 0 { Line::from(cell) } else { Line::from(cell).right_aligned() }),
        )
    };
    Table::new(rows.into_iter().map(row), widths.into_iter().map(|width| Constraint::Length(width as u16)))
        .header(row(header.map(String::from)).bold())
        .column_spacing(2)
}

fn subordinates(status: &Status, room: usize) -> Table<'static> {
    let row = |peer: &SubordinateStatus| {
        [
            peer.address.clone(),
            rate(peer.raw_bytes_per_second),
            format!("{:.1} s", peer.seconds_behind),
            if peer.raw_bytes_per_second > 0 {
                ratio(peer.raw_bytes_per_second, peer.wire_bytes_per_second)
            } else {
                ratio(peer.raw_bytes, peer.wire_bytes)
            },
            peer.compression.clone().unwrap_or("-".into()),
            human_bytes(peer.bytes_behind),
            rate(peer.wire_bytes_per_second),
        ]
    };
    table(
        ["subordinate", "rate", "lag", "ratio", "level", "behind", "on the wire"],
        status.subordinates.iter().map(row).collect(),
        room,
    )
}

fn in_words(History { status, receiving: [raw, wire], .. }: &History) -> Vec<Line<'static>> {
    let mut lines: Vec<Line<'_>> = Vec::new();
    for peer in &status.subordinates {
        let name = &peer.address;
        lines.push(match (&peer.problem, peer.bottleneck) {
            (Some(problem), _) if peer.connected => format!("{name} is halted: {problem}").red().into(),
            (Some(problem), _) => format!("{name} is down: {problem}").red().into(),
            (None, Some(bottleneck)) => format!("Bottleneck to {name}: {}", bottleneck.in_words()).yellow().into(),
            (None, None) => format!(
                "Bottleneck to {name}: none, it is {}",
                if peer.connected { "keeping up" } else { "connecting" }
            )
            .green()
            .into(),
        });
        lines.extend(peer.waiting_on.iter().map(|path| format!("  waiting on {path}").into()));
    }
    match &status.master {
        Some(master) if master.connected => lines
            .push(format!("Master {} is connected, and its own top names the bottleneck", master.name).green().into()),
        Some(master) => lines.push(format!("Master {} is not connected", master.name).red().into()),
        None => {}
    }
    lines.extend(
        status
            .pool
            .iter()
            .flat_map(describe_pool)
            .map(|(line, is_bad)| if is_bad { line.red().into() } else { line.into() }),
    );
    if (status.subordinates.is_empty() && status.pool.is_none()) || *raw > 0 {
        lines.push(
            format!("Receiving {}, {} on the wire, ratio {}", rate(*raw), rate(*wire), ratio(*raw, *wire)).into(),
        );
    }
    lines.extend(
        status.errors.iter().take(MOST_ERRORS_SHOWN).map(|error| format!("Failing: {}", error.cause).red().into()),
    );
    if status.errors.len() > MOST_ERRORS_SHOWN {
        lines.push(format!("{} files are failing; `pts status` lists them", status.errors.len()).red().into());
    }
    if status.kept_bytes > 0 {
        lines.push(format!("{} is kept in .nzptskept", human_bytes(status.kept_bytes)).yellow().into());
    }
    lines
}

fn latency_rows(History { status, latencies, .. }: &History) -> Vec<[String; 5]> {
    let row = |stage: Stage, place: &str, of: &Summary| {
        [
            format!("{}{place}", stage.name()),
            of.count.to_string(),
            micros(of.p50_us),
            micros(of.p99_us),
            micros(of.max_us),
        ]
    };
    let recent =
        latencies.front().zip(latencies.back()).map(|(now, then)| now.since(then).summaries()).unwrap_or_default();
    let mut rows: Vec<_> =
        recent.iter().filter(|(_, of)| of.count > 0).map(|(stage, of)| row(*stage, "", of)).collect();
    for peer in status.subordinates.iter().filter(|peer| peer.raw_bytes_per_second > 0) {
        rows.extend(peer.latency.iter().map(|(stage, of)| row(*stage, &format!(" on {}", peer.address), of)));
    }
    rows
}

pub(super) fn draw(frame: &mut Frame<'_>, history: &History) {
    if let Some(trouble) = &history.trouble {
        return frame.render_widget(
            Paragraph::new(format!("{} (q quits)", one_line(trouble))).red().wrap(Wrap { trim: false }),
            frame.area(),
        );
    }
    let Status { node_name, role, io_backend, subordinates: peers, uptime_seconds, .. } = &history.status;
    let (words, rows, width) = (in_words(history), latency_rows(history), usize::from(frame.area().width.max(1)));
    // Wrapping at words leaves some of each line empty.
    let wrapped: usize =
        words.iter().map(|line| if line.width() <= width { 1 } else { (line.width() * 8 / 7).div_ceil(width) }).sum();
    let heights = [2, if peers.is_empty() { 0 } else { peers.len() + 2 }, wrapped + 1, rows.len().max(1) + 2];
    let mut rest = frame.area();
    let [title, peers_area, words_area, latency_area] = heights.map(|height| {
        let area;
        [area, rest] = Layout::vertical([Constraint::Length(height as u16), Constraint::Fill(1)]).areas(rest);
        area
    });
    let uptime = humantime::format_duration(Duration::from_secs(*uptime_seconds));
    frame.render_widget(
        Line::from(vec![
            node_name.clone().bold(),
            format!("  {role}, {io_backend}, up {uptime}").into(),
            "  (q quits)".dim(),
        ]),
        title,
    );
    frame.render_widget(subordinates(&history.status, width), peers_area);
    frame.render_widget(Paragraph::new(words).wrap(Wrap { trim: false }), words_area);
    let section = |title: String| Block::new().borders(Borders::TOP).title(title);
    frame.render_widget(
        table(["stage", "count", "p50", "p99", "max"], rows, width)
            .block(section("Latency in the last 10 s, or a subordinate's last second ".into())),
        latency_area,
    );
    let rates: Vec<_> = history.rates.iter().copied().take(width).collect();
    let chart = section(format!(
        "Rate in the last {} s, at most {} ",
        rates.len(),
        rate(rates.iter().copied().max().unwrap_or(0))
    ));
    rest.height = if rest.height < 3 { 0 } else { rest.height.min(9) };
    frame.render_widget(Sparkline::default().data(&rates).direction(RenderDirection::RightToLeft).block(chart), rest);
}
