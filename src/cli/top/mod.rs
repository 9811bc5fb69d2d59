//! `pts top`: asks the daemon once a second, and redraws. Takes over the terminal.

mod history;
mod screen;
mod words;

use std::io::IsTerminal;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::sync::mpsc;

use history::StatusHistory;

use super::foreground::Interruption;
use crate::config::{Home, Invalid};
use crate::daemon::DaemonStatus;
use crate::daemon::control::{STATUS_PATIENCE, fetch_latencies, fetch_status};
use crate::telemetry::latency::Latencies;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// A daemon that takes longer is shown as not answering.
const REFRESH_PATIENCE: Duration = Duration::from_secs(3);
const MOST_QUEUED_EVENTS: usize = 16;

pub(super) async fn run(home: &Home) -> Result<()> {
    let history = StatusHistory::new(fetch_status(home, STATUS_PATIENCE).await?);
    if !std::io::stdout().is_terminal() {
        bail!(Invalid("top needs a terminal; `pts status` prints the same figures once".into()));
    }
    let outcome = watch(home, history, &mut ratatui::try_init()?).await;
    ratatui::restore();
    outcome
}

async fn watch(home: &Home, mut history: StatusHistory, terminal: &mut ratatui::DefaultTerminal) -> Result<()> {
    let interruption = Interruption::watch()?;
    let mut events = terminal_events();
    let mut fetching = pin!(fetch_after(home, Duration::ZERO));
    loop {
        terminal.draw(|frame| screen::draw(frame, &history))?;
        tokio::select! {
            () = interruption.wait() => return Ok(()),
            event = events.recv() => {
                if event.as_ref().is_none_or(is_quit_key) {
                    return Ok(());
                }
            }
            fetched = &mut fetching => {
                match fetched {
                    Ok((status, latencies)) => history.add(Instant::now(), status, latencies),
                    Err(error) => history.trouble = Some(format!("{error:#}")),
                }
                fetching.set(fetch_after(home, REFRESH_INTERVAL));
            }
        }
    }
}

async fn fetch_after(home: &Home, pause: Duration) -> Result<(DaemonStatus, Latencies)> {
    tokio::time::sleep(pause).await;
    let status = fetch_status(home, REFRESH_PATIENCE).await?;
    let latencies = fetch_latencies(home).await?;
    Ok((status, latencies))
}

/// Reading the terminal blocks, so a thread does it.
fn terminal_events() -> mpsc::Receiver<Event> {
    let (sender, events) = mpsc::channel(MOST_QUEUED_EVENTS);
    std::thread::spawn(move || {
        while let Ok(event) = event::read() {
            if sender.blocking_send(event).is_err() {
                break;
            }
        }
    });
    events
}

fn is_quit_key(event: &Event) -> bool {
    let Some(key) = event.as_key_press_event() else { return false };
    match key.code {
        KeyCode::Char('q' | 'Q') | KeyCode::Esc => true,
        KeyCode::Char('c') => key.modifiers == KeyModifiers::CONTROL,
        _ => false,
    }
}
