//! The sending end of a copy: offers each file of the walk, and keeps the account for the user.

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam::channel::{Receiver, Sender, unbounded};
use tokio::sync::{Notify, SetOnce};

use super::listing::{Listed, entries, list};
use super::messages::{Failure, Landing, Note, Tally, Walked};
use super::places::{Selection, SourceItem};
use crate::config::{Config, Patterns};
use crate::engine::source::{Source, SourceDriver, Submission, Totals};
use crate::engine::{LEAST_WINDOW, Pipeline, Placement, window_for};
use crate::io::{blocking, on_own_thread};
use crate::link::Link;
use crate::session::Finished;
use crate::wire::control::{Action, Lane};
use crate::wire::{Kind, RelPath};

const OFFERS_AT_ONCE: usize = 256;
const PROGRESS_EVERY: Duration = Duration::from_millis(200);

/// The walk's view of the sink's window. An operation with large attributes takes several places in it.
struct Room {
    /// `None` until the sink has said.
    places: Option<usize>,
    granted: Receiver<usize>,
    /// One message for each operation that has finished.
    finished: Receiver<()>,
    /// The places of each unfinished operation, and their sum.
    weights: VecDeque<usize>,
    taken: usize,
}

impl Room {
    /// Waits for room for an operation, and calls `submit` before it waits for others. `None` if the copy has ended.
    fn take(&mut self, weight: usize, mut submit: impl FnMut()) -> Option<()> {
        // A long walk submits nothing yet, or its first few files would be taken for a short copy and sent unasked.
        if self.places.is_none() && self.taken + weight > LEAST_WINDOW {
            self.places = Some(self.granted.recv().ok()?);
        }
        while self.taken > 0 && self.taken + weight > self.places.unwrap_or(LEAST_WINDOW) {
            if self.finished.is_empty() {
                submit();
            }
            self.finished.recv().ok()?;
            self.taken -= self.weights.pop_front()?;
        }
        self.weights.push_back(weight);
        self.taken += weight;
        Some(())
    }
}

/// Takes the next thing that there is to send. Returns false to end the list.
pub(super) type Take<'a> = &'a mut dyn FnMut(Listed) -> bool;

/// Hands over all that there is to send. It runs on a thread of its own.
type Lister = Box<dyn FnOnce(&Landing, Take<'_>) + Send>;

/// What a copy sends.
pub(super) enum Sources {
    Walk(Selection),
    List { single_file: bool, list: Lister },
}

impl Sources {
    pub fn is_single_file(&self) -> bool {
        match self {
            Self::Walk(selection) => selection.is_single_file(),
            Self::List { single_file, .. } => *single_file,
        }
    }
}

/// Offers everything, as fast as the window has room. Sets `count` once the list is whole.
fn feed(list: impl FnOnce(Take<'_>), source: &Source, mut room: Room, count: &OnceLock<Walked>) {
    let mut batch = Vec::new();
    let mut walked = Walked::default();
    let mut has_faults = false;
    let mut goes_on = true;
    list(&mut |listed| {
        let submission = match listed {
            Listed::Op(submission) => *submission,
            Listed::Note(note) => {
                source.tell(&note);
                return true;
            }
            Listed::Matched => {
                walked.matched_files += 1;
                return !source.has_ended();
            }
        };
        let is_full = batch.len() == OFFERS_AT_ONCE;
        let mut submit = || source.submit(Lane::Ordered, std::mem::take(&mut batch));
        if is_full {
            submit();
        }
        goes_on = room.take(submission.op.weight(), submit).is_some();
        walked.operations += 1;
        walked.files += u64::from(matches!(submission.op.action, Action::File(_)));
        has_faults |= submission.fault.is_some();
        batch.push(submission);
        goes_on
    });
    if !goes_on || source.has_ended() {
        return;
    }
    count.get_or_init(|| walked);
    source.submit(Lane::Ordered, batch);
    if !has_faults {
        source.tell(&Note::Walked(walked));
    }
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
    landing: &'a SetOnce<Landing>,
    single_file: bool,
    finished: Sender<()>,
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
        for Finished { mut op, fault, unchanged, .. } in batch {
            let _ = self.finished.send(());
            self.finished_count.update(|count| count + 1);
            if let Some(cause) = fault {
                if let Some(landing) = self.landing.get().filter(|_| self.single_file) {
                    landing.place(&mut op, true);
                }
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
        // Until then ssh may be asking for a password on the same terminal.
        self.landing.wait().await;
        loop {
            tokio::time::sleep(PROGRESS_EVERY).await;
            self.tell_progress();
        }
    }

    /// Waits until the walk's operations have finished, and tells both ends that the copy is done.
    async fn conclude(&self, walked: Walked) {
        self.files_unchanged.update(|count| count + walked.matched_files);
        while self.finished_count.get() < walked.operations {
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
    /// The sink may need the last notes, and hangs up when it has tidied up.
    AfterTheSink,
}

pub struct Sending {
    pub source: Source,
    driver: SourceDriver,
    totals: Arc<Totals>,
    exclude: Patterns,
    shows_progress: bool,
}

impl Sending {
    pub(super) fn new(config: &Config, shows_progress: bool) -> Result<Self> {
        let pipeline = Pipeline::new(config, &Placement::new(config)?, None)?;
        let totals = Arc::<Totals>::default();
        let (source, driver) = Source::with_pipeline(pipeline, totals.clone());
        Ok(Self { source, driver, totals, exclude: config.exclude.clone(), shows_progress })
    }

    /// Sends these operations to a sink that hears [`Note`]s, and has this window.
    pub async fn offer_all(
        self,
        control: Link,
        window: u32,
        mut submissions: impl Iterator<Item = Submission> + Send + 'static,
    ) -> Result<()> {
        let list =
            move |_: &Landing, take: Take<'_>| _ = submissions.all(|submission| take(Listed::Op(submission.into())));
        let sources = Sources::List { single_file: false, list: Box::new(list) };
        self.run_for_puller(control, sources, Landing::within(RelPath::ROOT, window)).await
    }

    /// Like `run`, when the user is at the sink's end, and has said where the files land.
    pub(super) async fn run_for_puller(self, control: Link, sources: Sources, landing: Landing) -> Result<()> {
        self.run(control, sources, landing.clone(), &SetOnce::new_with(Some(landing)), None, Parting::AfterTheSink)
            .await
    }

    /// Runs the copy to its end. Notes go to `user` if the user is at this end, and to the sink if not.
    ///
    /// The walk goes by `presumed`, so that it need not wait for the sink's own `landing`.
    pub(super) async fn run(
        self,
        control: Link,
        mut sources: Sources,
        presumed: Landing,
        landing: &SetOnce<Landing>,
        user: Option<&dyn Fn(Note)>,
        parting: Parting,
    ) -> Result<()> {
        let Self { source, driver, totals, exclude, shows_progress } = self;
        let single_file = sources.is_single_file();
        let mut failures = Vec::new();
        let mut total_bytes = Arc::default();
        if let Sources::Walk(selection) = &mut sources {
            failures = std::mem::take(&mut selection.failures);
            if shows_progress {
                total_bytes = start_counting(selection.items.clone(), exclude.clone());
            }
        }
        let (grant, granted) = unbounded();
        let (tell_matches, has_matches) = unbounded();
        let (tell_finished, finished) = unbounded();
        let room = Room { places: None, granted, finished, weights: VecDeque::new(), taken: 0 };
        let account = Account {
            source: &source,
            user,
            totals: &totals,
            total_bytes,
            landing,
            single_file,
            finished: tell_finished,
            finished_count: Cell::new(0),
            finished_bytes: Cell::new(0),
            files_sent: Cell::new(0),
            files_unchanged: Cell::new(0),
            progressed: Notify::new(),
        };
        let feeding = source.clone();
        let operations = Arc::<OnceLock<Walked>>::default();
        let counted = operations.clone();
        let mut work = pin!(async {
            let walk = move || {
                let list_sources = |take: Take<'_>| match sources {
                    Sources::Walk(selection) => {
                        let sieve_with = || (has_matches.recv() == Ok(true)).then_some(&feeding);
                        list(&selection.items, &exclude, &presumed, sieve_with, take)
                    }
                    Sources::List { list, .. } => list(&presumed, take),
                };
                feed(list_sources, &feeding, room, &counted);
            };
            let opening = async {
                let landing = landing.wait().await;
                let _ = grant.send(window_for(2).min(landing.window as usize));
                let _ = tell_matches.send(landing.has_matches);
                failures.into_iter().for_each(|failure| account.tell(Note::Failure(failure)));
            };
            // A user at the sink's end hears the failures before the walk's last note can end the session.
            let ((), walking) = tokio::join!(biased; opening, on_own_thread("pts-walk", walk));
            walking?;
            let Some(walked) = operations.get() else { return std::future::pending().await };
            account.conclude(*walked).await;
            anyhow::Ok(())
        });
        let log = Arc::default();
        let mut session = pin!(driver.run(control, "", &log, |_, batch| account.note_finished(batch)));
        let ended = tokio::select! {
            ended = &mut session => ended,
            worked = &mut work => {
                worked?;
                if parting == Parting::AfterTheSink {
                    session.await;
                }
                return Ok(());
            }
            never = account.keep_telling_progress() => match never {},
        };
        if landing.initialized() {
            // A sink that has everything hangs up by itself, and that may be heard together with its last word.
            if operations.get().is_some_and(|walked| walked.operations == account.finished_count.get()) {
                return work.await;
            }
            account.tell_progress();
        }
        Err(anyhow!(ended.cause))
    }
}
