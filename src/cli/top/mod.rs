//! `pts top`: asks the daemon once a second, and redraws.

mod screen;

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use super::calls::{STATUS_PATIENCE, fetch_latencies, fetch_status};
use super::{Interruption, block_on};
use crate::config::{Home, Invalid};
use crate::daemon::Status;
use crate::io::blocking;
use crate::telemetry::Rate;
use crate::telemetry::latency::Latencies;

const REFRESH: Duration = Duration::from_secs(1);
const LATENCY_SECONDS: usize = 10;
const CHART_SECONDS: usize = 400;

/// The latest status, and what only a series of them shows.
struct History {
    status: Status,
    /// Why the status is stale.
    trouble: Option<String>,
    latencies: VecDeque<Latencies>,
    received: [Rate; 2],
    /// File bytes a second, and wire bytes.
    receiving: [u64; 2],
    /// File bytes a second, in and out, newest first.
    rates: VecDeque<u64>,
}

impl History {
    fn new(status: Status) -> Self {
        Self {
            status,
            trouble: None,
            latencies: VecDeque::new(),
            received: Default::default(),
            receiving: [0; 2],
            rates: VecDeque::new(),
        }
    }

    fn add(&mut self, sample: Result<(Status, Latencies)>) {
        let Ok((status, latencies)) = sample.map_err(|error| self.trouble = Some(format!("{error:#}"))) else { return };
        if self.trouble.take().is_some() || status.uptime_seconds < self.status.uptime_seconds {
            self.latencies.clear();
        }
        let now = Instant::now();
        for (index, total) in [status.received_raw_bytes, status.received_wire_bytes].into_iter().enumerate() {
            self.receiving[index] = self.received[index].per_second(now, total);
            self.received[index].sample(now, total);
        }
        self.rates.push_front(
            self.receiving[0] + status.subordinates.iter().map(|peer| peer.raw_bytes_per_second).sum::<u64>(),
        );
        self.rates.truncate(CHART_SECONDS);
        self.latencies.push_front(latencies);
        self.latencies.truncate(LATENCY_SECONDS + 1);
        self.status = status;
    }
}

fn wants_to_quit(event: &Event) -> bool {
    event.as_key_press_event().is_some_and(|key| {
        matches!(key.code, KeyCode::Char('q' | 'Q') | KeyCode::Esc)
            || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL)
    })
}

async fn watch(home: &Home, mut history: History, terminal: &mut ratatui::DefaultTerminal) -> Result<()> {
    let interruption = Interruption::watch()?;
    let (sender, mut events) = tokio::sync::mpsc::channel(16);
    std::thread::spawn(move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {});
    let sample = |pause: Duration| {
        let home = home.clone();
        blocking(move || {
            std::thread::sleep(pause);
            Ok((fetch_status(&home, 3 * REFRESH)?, fetch_latencies(&home)?))
        })
    };
    let mut next = Box::pin(sample(Duration::ZERO));
    loop {
        terminal.draw(|frame| screen::draw(frame, &history))?;
        tokio::select! {
         () = interruption.wait() => return Ok(()),
         event = events.recv() => if event.as_ref().is_none_or(wants_to_quit) { return Ok(()) },
         taken = &mut next => {
          history.add(taken);
          next.set(sample(REFRESH));
         }
        }
    }
}

pub(super) fn run(home: &Home) -> Result<()> {
    let history = History::new(fetch_status(home, STATUS_PATIENCE)?);
    if !std::io::stdout().is_terminal() {
        bail!(Invalid("top needs a terminal; `pts status` prints the same figures once".into()));
    }
    block_on(async {
        let ended = watch(home, history, &mut ratatui::try_init()?).await;
        ratatui::restore();
        ended
    })
}
