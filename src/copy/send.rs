//! The sending end of a copy: offers each file of the walk.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use crossbeam::channel::{Receiver, unbounded};
use tokio::sync::SetOnce;

use super::account::Account;
use super::listing::{Listed, ListingRules, list};
use super::messages::{Landing, Note, Walked};
use super::options::{Existing, Options};
use super::originals::Originals;
use super::removal::{Removals, remove_all};
use super::sources::{Selection, SourceItem};
use super::walk::WalkRules;
use crate::config::Config;
use crate::engine::source::{Source, SourceDriver, Submission, Totals};
use crate::engine::{LEAST_WINDOW, Pipeline, Placement, window_for};
use crate::io::{blocking, on_own_thread};
use crate::link::Link;
use crate::wire::control::{Action, Lane};
use crate::wire::{Kind, RelPath};

const OFFERS_AT_ONCE: usize = 256;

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
///
/// The sink of a copy that `is_plain` can tell for itself when all is done, and what the user is to hear.
fn feed(list: impl FnOnce(Take<'_>), source: &Source, mut room: Room, count: &OnceLock<Walked>, is_plain: bool) {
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
    if is_plain && !has_faults {
        source.tell(&Note::Walked(walked));
    }
}

/// Adds up the sizes beside the transfer, for the progress bar alone. Dropping the result stops the count.
fn start_counting(items: Vec<SourceItem>, rules: Arc<ListingRules>) -> Arc<AtomicU64> {
    let total_bytes = Arc::<AtomicU64>::default();
    let sum = Arc::downgrade(&total_bytes);
    drop(blocking(move || {
        for item in &items {
            for found in rules.walk.walk(item).filter(|found| matches!(found.kind, Ok(Kind::File))) {
                let Some(sum) = sum.upgrade() else { return };
                if let Ok(Some(stat)) = found.tree.stat(&found.path) {
                    sum.fetch_add(stat.size, Relaxed);
                }
            }
        }
    }));
    total_bytes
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
    options: Options,
    rules: Arc<ListingRules>,
    shows_progress: bool,
}

impl Sending {
    pub(super) fn new(
        config: &Config,
        options: &Options,
        shows_progress: bool,
        originals: Option<Arc<Originals>>,
    ) -> Result<Self> {
        let pipeline = Pipeline::new(config, &Placement::new(config)?, None)?;
        let totals = Arc::<Totals>::default();
        let (source, mut driver) = Source::with_pipeline(pipeline, totals.clone());
        driver.always_asks = options.is_local || !options.link_dests.is_empty();
        let removals = options.removes_sources.then(Removals::default);
        let rules =
            Arc::new(ListingRules { walk: WalkRules::new(options)?, mirrors: options.deletes, removals, originals });
        Ok(Self { source, driver, totals, options: options.clone(), rules, shows_progress })
    }

    /// The session without a walk.
    pub(super) fn into_parts(self) -> (Source, SourceDriver, Arc<Totals>) {
        (self.source, self.driver, self.totals)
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
        let Self { source, driver, totals, options, rules, shows_progress } = self;
        let single_file = sources.is_single_file();
        let mut failures = Vec::new();
        let mut total_bytes = Arc::default();
        if let Sources::Walk(selection) = &mut sources {
            failures = std::mem::take(&mut selection.failures);
            if shows_progress {
                total_bytes = start_counting(selection.items.clone(), rules.clone());
            }
        }
        let (grant, granted) = unbounded();
        let (tell_matches, has_matches) = unbounded();
        let (tell_finished, finished) = unbounded();
        let room = Room { places: None, granted, finished, weights: VecDeque::new(), taken: 0 };
        let (to_remove, removable) = unbounded();
        let account = Account {
            source: &source,
            user,
            totals: &totals,
            total_bytes,
            landing,
            single_file,
            options: &options,
            finished: tell_finished,
            originals: rules.originals.as_deref(),
            removals: rules.removals.as_ref(),
            to_remove: Some(to_remove).into(),
            counts: Default::default(),
        };
        let removing = options.removes_sources.then(|| blocking(move || remove_all(removable.into_iter())));
        let is_plain = options.existing == Existing::IsReplaced
            && !(options.needs_conclusion() || options.removes_sources || options.names_files);
        let listing_rules = rules.clone();
        let feeding = source.clone();
        let operations = Arc::<OnceLock<Walked>>::default();
        let counted = operations.clone();
        let mut work = pin!(async {
            let walk = move || {
                let list_sources = |take: Take<'_>| match sources {
                    Sources::Walk(selection) => {
                        let sieve_with = || (has_matches.recv() == Ok(true)).then_some(&feeding);
                        list(&selection.items, &listing_rules, &presumed, sieve_with, take)
                    }
                    Sources::List { list, .. } => list(&presumed, take),
                };
                feed(list_sources, &feeding, room, &counted, is_plain);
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
            account.await_operations(*walked).await;
            if let Some(removing) = removing {
                removing.await.into_iter().for_each(|failure| account.tell(Note::Failure(failure)));
            }
            account.conclude().await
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
            if operations.get().is_some_and(|walked| walked.operations == account.counts.operations.get()) {
                return work.await;
            }
            account.tell_progress();
        }
        Err(anyhow!(ended.cause))
    }
}
