//! The sending end of a copy: offers each file, and keeps the account.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam::channel::{Sender, bounded};
use tokio::sync::Notify;

use super::listing::{Listed, entries, list};
use super::places::{Item, Selection};
use crate::config::{Config, Patterns};
use crate::engine::source::{Source, SourceDriver, Totals};
use crate::engine::{Pipeline, Placement, window_for};
use crate::io::blocking;
use crate::link::Link;
use crate::session::Finished;
use crate::wire::Kind;
use crate::wire::control::{Action, Lane};
use crate::wire::copy::{Failure, Landing, Note, Tally};

const OFFERS_AT_ONCE: usize = 256;
const PROGRESS_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Sending {
    pub source: Source,
    driver: SourceDriver,
    totals: Arc<Totals>,
    items: Vec<Item>,
    failures: Vec<Failure>,
    exclude: Patterns,
    shows_progress: bool,
}

/// Offers everything, as fast as `places` has room. Each operation's last place holds `true`.
/// Returns how many operations that was.
fn feed(items: &[Item], exclude: &Patterns, landing: &Landing, source: &Source, places: &Sender<bool>) -> u64 {
    let (mut batch, mut count) = (Vec::new(), 0);
    list(items, exclude, landing, |listed| {
        let submission = match listed {
            Listed::Op(submission) => *submission,
            Listed::Top(note) => {
                source.tell(&note);
                return true;
            }
        };
        let weight = submission.op.weight().min(places.capacity().unwrap_or(1));
        if batch.len() == OFFERS_AT_ONCE || places.len() + weight > places.capacity().unwrap_or(1) {
            source.submit(Lane::Ordered, std::mem::take(&mut batch));
        }
        batch.push(submission);
        count += 1;
        (1..=weight).all(|place| places.send(place == weight).is_ok())
    });
    source.submit(Lane::Ordered, batch);
    count
}

/// Adds up the sizes beside the transfer, for the progress bar alone.
fn start_counting(items: Vec<Item>, exclude: Patterns) -> Arc<AtomicU64> {
    let total = Arc::<AtomicU64>::default();
    let sum = Arc::downgrade(&total);
    drop(blocking(move || {
        let files = items.iter().flat_map(|item| {
            entries(item, &exclude)
                .flatten()
                .filter(|found| found.kind == Kind::File)
                .map(move |found| item.tree.stat(&found.path))
        });
        files.flatten().flatten().map_while(|stat| sum.upgrade().map(|sum| sum.fetch_add(stat.size, Relaxed))).count()
    }));
    total
}

impl Sending {
    pub fn new(config: &Config, Selection { items, failures }: Selection, shows_progress: bool) -> Result<Self> {
        let pipeline = Pipeline::new(config, &Placement::new(config)?, None)?;
        let totals = Arc::<Totals>::default();
        let (source, driver) = Source::with_pipeline(pipeline, totals.clone());
        Ok(Self { source, driver, totals, items, failures, exclude: config.exclude.clone(), shows_progress })
    }

    /// Runs the copy to its end. Notes go to `user` if the user is at this end, and to the sink if not.
    /// With `linger` it returns only when the sink has heard the last of them and hung up.
    pub async fn run(self, control: Link, landing: Landing, user: Option<&dyn Fn(Note)>, linger: bool) -> Result<()> {
        let total =
            if self.shows_progress { start_counting(self.items.clone(), self.exclude.clone()) } else { Arc::default() };
        let Self { source, driver, totals, items, failures, exclude, .. } = self;
        let tell = |note| match user {
            Some(user) => user(note),
            None => source.tell(&note),
        };
        failures.into_iter().for_each(|failure| tell(Note::Failure(failure)));
        let (places, taken) = bounded(window_for(2).min(landing.window.max(1) as usize));
        let (tally, finished, done_bytes, progressed) =
            (RefCell::new(Tally::default()), Cell::new(0), Cell::new(0u64), Notify::new());
        let on_finished = |_, batch: Vec<Finished>| {
            for Finished { op, fault, unchanged, .. } in batch {
                while taken.try_recv() == Ok(false) {}
                finished.update(|count| count + 1);
                match (fault, op.action) {
                    (Some(cause), _) => tell(Note::Failure(Failure { path: op.path.to_string(), cause })),
                    (None, Action::File(file)) => {
                        done_bytes.update(|bytes| bytes.saturating_add(file.size));
                        let Tally { files_sent, files_unchanged, .. } = &mut *tally.borrow_mut();
                        *if unchanged { files_unchanged } else { files_sent } += 1;
                    }
                    _ => {}
                }
            }
            progressed.notify_one();
        };
        let so_far =
            || Tally { raw_bytes: totals.raw_bytes.load(Relaxed), wire_bytes: totals.wire.bytes(), ..*tally.borrow() };
        let tell_progress = || {
            let done = done_bytes.get().saturating_add(totals.settled_bytes.load(Relaxed));
            tell(Note::Progress { done, total: total.load(Relaxed), tally: so_far() });
        };
        let feeding = source.clone();
        let all_acknowledged = Cell::new(false);
        let work = async {
            let count = blocking(move || feed(&items, &exclude, &landing, &feeding, &places)).await;
            while finished.get() < count {
                progressed.notified().await;
            }
            let tally = so_far();
            user.inspect(|user| user(Note::Done(tally)));
            source.tell(&Note::Done(tally));
            all_acknowledged.set(true);
            if linger {
                std::future::pending().await
            }
        };
        let progress = async {
            loop {
                tokio::time::sleep(PROGRESS_EVERY).await;

                tell_progress();
            }
        };
        let log = Arc::default();
        let ended = tokio::select! {
            ended = driver.run(control, "", &log, on_finished) => ended,
            () = work => return Ok(()),
            never = progress => never,
        };
        if all_acknowledged.get() {
            return Ok(());
        }
        tell_progress();
        Err(anyhow!(ended.cause))
    }
}
