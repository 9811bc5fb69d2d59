//! The sending end of a copy: offers each file of the walk, and keeps the account for the user.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam::channel::{Receiver, Sender, bounded};
use tokio::sync::Notify;

use super::listing::{Listed, entries, list};
use super::messages::{Failure, Landing, Note, Tally};
use super::places::{Selection, SourceItem};
use crate::config::{Config, Patterns};
use crate::engine::source::{Source, SourceDriver, Totals};
use crate::engine::{Pipeline, Placement, window_for};
use crate::io::blocking;
use crate::link::Link;
use crate::session::Finished;
use crate::wire::Kind;
use crate::wire::control::{Action, Lane};

const OFFERS_AT_ONCE: usize = 256;
const PROGRESS_EVERY: Duration = Duration::from_millis(200);

/// One place in the sink's window. An operation with large attributes takes several.
#[derive(PartialEq)]
enum WindowPlace {
    Last,
    Extra,
}

/// Offers everything, as fast as the window has room. Returns how many operations that was.
fn feed(
    items: &[SourceItem],
    exclude: &Patterns,
    landing: &Landing,
    source: &Source,
    window: &Sender<WindowPlace>,
) -> u64 {
    let capacity = window.capacity().unwrap_or(1);
    let mut batch = Vec::new();
    let mut count = 0;
    list(items, exclude, landing, |listed| {
        let submission = match listed {
            Listed::Op(submission) => *submission,
            Listed::Top(note) => {
                source.tell(&note);
                return true;
            }
        };
        let weight = submission.op.weight().min(capacity);
        // The window can only open if what fills it has been submitted.
        if batch.len() == OFFERS_AT_ONCE || window.len() + weight > capacity {
            source.submit(Lane::Ordered, std::mem::take(&mut batch));
        }
        batch.push(submission);
        count += 1;
        (1..weight).all(|_| window.send(WindowPlace::Extra).is_ok()) && window.send(WindowPlace::Last).is_ok()
    });
    source.submit(Lane::Ordered, batch);
    count
}

/// Adds up the sizes beside the transfer, for the progress bar alone. Dropping the result stops the count.
fn start_counting(items: Vec<SourceItem>, exclude: Patterns) -> Arc<AtomicU64> {
    let total_bytes = Arc::<AtomicU64>::default();
    let sum = Arc::downgrade(&total_bytes);
    drop(blocking(move || {
        for item in &items {
            for found in entries(item, &exclude).flatten().filter(|found| found.kind == Kind::File) {
                let Some(sum) = sum.upgrade() else { return };
                if let Ok(Some(stat)) = item.tree.stat(&found.path) {
                    sum.fetch_add(stat.size, Relaxed);
                }
            }
        }
    }));
    total_bytes
}

/// How far the copy has come.
struct Account<'a> {
    source: &'a Source,
    /// `None` if the user is at the sink's end.
    user: Option<&'a dyn Fn(Note)>,
    totals: &'a Totals,
    total_bytes: Arc<AtomicU64>,
    window: Receiver<WindowPlace>,
    finished_count: Cell<u64>,
    finished_bytes: Cell<u64>,
    files_sent: Cell<u64>,
    files_unchanged: Cell<u64>,
    progressed: Notify,
}

impl Account<'_> {
    fn tell(&self, note: Note) {
        match self.user {
            Some(user) => user(note),
            None => self.source.tell(&note),
        }
    }

    fn note_finished(&self, batch: Vec<Finished>) {
        for Finished { op, fault, unchanged, .. } in batch {
            while self.window.try_recv() == Ok(WindowPlace::Extra) {}
            self.finished_count.update(|count| count + 1);
            if let Some(cause) = fault {
                self.tell(Note::Failure(Failure { path: op.path.to_string(), cause }));
            } else if let Action::File(file) = op.action {
                self.finished_bytes.update(|bytes| bytes.saturating_add(file.size));
                let files = if unchanged { &self.files_unchanged } else { &self.files_sent };
                files.update(|count| count + 1);
            }
        }
        self.progressed.notify_one();
    }

    fn tally(&self) -> Tally {
        Tally {
            files_sent: self.files_sent.get(),
            files_unchanged: self.files_unchanged.get(),
            raw_bytes: self.totals.raw_bytes.load(Relaxed),
            wire_bytes: self.totals.wire.bytes(),
        }
    }

    fn tell_progress(&self) {
        let done = self.finished_bytes.get().saturating_add(self.totals.settled_bytes.load(Relaxed));
        self.tell(Note::Progress { done, total: self.total_bytes.load(Relaxed), tally: self.tally() });
    }

    async fn keep_telling_progress(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(PROGRESS_EVERY).await;
            self.tell_progress();
        }
    }

    /// Waits until so many operations have finished, and tells both ends that the copy is done.
    async fn conclude(&self, count: u64) {
        while self.finished_count.get() < count {
            self.progressed.notified().await;
        }
        let done = Note::Done(self.tally());
        self.source.tell(&done);
        if let Some(user) = self.user {
            user(done);
        }
    }
}

/// When the sending end of a finished copy returns.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parting {
    AtOnce,
    /// The sink needs the last notes, so it is left to hang up.
    AfterTheSink,
}

pub(super) struct Sending {
    pub source: Source,
    driver: SourceDriver,
    totals: Arc<Totals>,
    selection: Selection,
    exclude: Patterns,
    shows_progress: bool,
}

impl Sending {
    pub fn new(config: &Config, selection: Selection, shows_progress: bool) -> Result<Self> {
        let pipeline = Pipeline::new(config, &Placement::new(config)?, None)?;
        let totals = Arc::<Totals>::default();
        let (source, driver) = Source::with_pipeline(pipeline, totals.clone());
        Ok(Self { source, driver, totals, selection, exclude: config.exclude.clone(), shows_progress })
    }

    /// Runs the copy to its end. Notes go to `user` if the user is at this end, and to the sink if not.
    pub async fn run(
        self,
        control: Link,
        landing: Landing,
        user: Option<&dyn Fn(Note)>,
        parting: Parting,
    ) -> Result<()> {
        let Self { source, driver, totals, selection: Selection { items, failures }, exclude, shows_progress } = self;
        let (window, taken_places) = bounded(window_for(2).min(landing.window.max(1) as usize));
        let account = Account {
            source: &source,
            user,
            totals: &totals,
            total_bytes: if shows_progress { start_counting(items.clone(), exclude.clone()) } else { Arc::default() },
            window: taken_places,
            finished_count: Cell::new(0),
            finished_bytes: Cell::new(0),
            files_sent: Cell::new(0),
            files_unchanged: Cell::new(0),
            progressed: Notify::new(),
        };
        for failure in failures {
            account.tell(Note::Failure(failure));
        }
        let feeding = source.clone();
        let is_done = Cell::new(false);
        let work = async {
            account.conclude(blocking(move || feed(&items, &exclude, &landing, &feeding, &window)).await).await;
            is_done.set(true);
            if parting == Parting::AfterTheSink {
                std::future::pending().await
            }
        };
        let log = Arc::default();
        let ended = tokio::select! {
            ended = driver.run(control, "", &log, |_, batch| account.note_finished(batch)) => ended,
            () = work => return Ok(()),
            never = account.keep_telling_progress() => match never {},
        };
        if is_done.get() {
            return Ok(());
        }
        account.tell_progress();
        Err(anyhow!(ended.cause))
    }
}
