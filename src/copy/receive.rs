//! The receiving end of a copy.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::SetOnce;

use super::directory::Directory;
use super::matches::Matches;
use super::messages::{AreMatched, Conclude, Landing, Note, Tally, Walked};
use super::places::{Space, Spot};
use super::settle::Conclusion;
use super::sieve;
use super::top::Top;
use crate::engine::sink::{Outcomes, RECEIVED, Sink, SinkDriver, Steward};
use crate::engine::{Receivers, window_for};
use crate::files::target::{Destination, TreeTarget, Twins};
use crate::io::blocking;
use crate::link::Link;
use crate::store::{Owner, Spelling, StagingAreas, Walk};
use crate::telemetry::TransferLog;
use crate::wire::control::{Action, Op};
use crate::wire::request::{Call, route};
use crate::wire::{Kind, RelPath};

/// A copy that nobody has resumed for this long is abandoned.
const PARTIAL_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

/// The window of a sink that has its process to itself.
pub(super) fn sole_window() -> usize {
    window_for(1)
}

/// Places a copy's operations, and sees when the copy is complete.
struct CopySteward {
    directory: Arc<Directory>,
    /// `None` if the source knew the landing from the start.
    landing: Option<Landing>,
    single_file: bool,
    /// A daemon leaves hanging up to its caller. A connection that it closed could lose the last acknowledgement.
    may_hang_up: bool,
    walked: Cell<Option<Walked>>,
    /// The source has given up on a file, and only its own account says why.
    has_missed: Cell<bool>,
    /// Set once the copy is complete, with the counts of files.
    tally: Cell<Option<Tally>>,
}

impl Steward for CopySteward {
    fn place(&self, op: &mut Op) {
        if op.action == Action::Missed {
            self.has_missed.set(true);
        }
        if let Some(landing) = &self.landing {
            landing.place(op, self.single_file);
        }
        self.directory.alterer.alter_op(op);
    }

    fn is_complete(&self, Outcomes { durable, failed, unchanged }: Outcomes) -> bool {
        let is_clean = self.may_hang_up && failed == 0 && !self.has_missed.get();
        let Some(walked) = self.walked.get().filter(|walked| is_clean && walked.operations == durable) else {
            return false;
        };
        let files_sent = walked.files.saturating_sub(unchanged);
        self.tally.set(Some(Tally {
            files_sent,
            files_unchanged: unchanged.saturating_add(walked.matched_files),
            ..Tally::default()
        }));
        true
    }
}

/// Makes the destination's directories, and its staging area. It blocks.
pub(super) fn open_destination(
    space: &Space,
    typed: &[u8],
    single_file: bool,
    mut directory: Directory,
    log: Arc<TransferLog>,
    peer: Option<String>,
) -> Result<(Destination, Arc<Directory>, Spot)> {
    directory.check_options()?;
    let spot = space.land(typed, single_file, true)?;
    directory.settle(space, &spot)?;
    let directory = Arc::new(directory);
    let tree = spot.tree.clone().context("the destination is gone")?;
    let staging = StagingAreas::open(&tree, if matches!(space, Space::Anywhere) { Owner::Guest } else { Owner::Copy });
    if let Err(error) = staging.top() {
        // A directory further down may still be open to us.
        let mut entries = Walk::everything(&tree, RelPath::ROOT).flatten();
        if single_file || !entries.any(|found| found.kind == Kind::Dir) {
            return Err(error).with_context(|| format!("cannot write in {}", tree.location().display()));
        }
    }
    staging.reclaim(PARTIAL_LIFE);
    let destination = Destination {
        tree,
        staging,
        spelling: Spelling::default(),
        twins: Twins::default(),
        ahead: Default::default(),
        guard: directory.clone(),
        history: Arc::default(),
        log,
        peer: peer.unwrap_or_default(),
    };
    Ok((destination, directory, spot))
}

pub(super) struct Receiving {
    pub sink: Sink,
    pub landing: Landing,
    driver: SinkDriver<TreeTarget<Directory>>,
    destination: Arc<Destination>,
    directory: Arc<Directory>,
    top: Top,
    steward: Rc<CopySteward>,
}

impl Receiving {
    /// `peer` names the caller for the log. It is `None` if the command was given on this host.
    pub async fn open(
        space: Space,
        typed: Vec<u8>,
        single_file: bool,
        directory: Directory,
        log: Arc<TransferLog>,
        peer: Option<String>,
        receivers: Arc<Receivers>,
    ) -> Result<Self> {
        let is_guest = matches!(space, Space::Anywhere);
        let window = if is_guest { sole_window() } else { window_for(2) };
        let is_push = peer.is_some();
        let opening = move || {
            let (destination, directory, spot) = open_destination(&space, &typed, single_file, directory, log, peer)?;
            let landing = Landing { has_matches: directory.has_matches(), ..spot.landing(window) };
            anyhow::Ok((Arc::new(destination), directory, landing))
        };
        let (destination, directory, landing) = blocking(opening).await?;
        let (sink, mut driver) =
            Sink::new(TreeTarget::new(destination.clone(), directory.clone()).into(), window, receivers);
        let top = Top::new(is_guest, landing.takes_attributes && landing.path.is_root());
        let steward = Rc::new(CopySteward {
            directory: directory.clone(),
            landing: is_push.then(|| landing.clone()),
            single_file,
            may_hang_up: is_guest,
            walked: Cell::default(),
            has_missed: Cell::default(),
            tally: Cell::default(),
        });
        driver.steward = Some(steward.clone());
        Ok(Self { sink, landing, driver, destination, directory, top, steward })
    }

    /// Runs until the copy is complete, or `stop` resolves.
    pub async fn run(self, mut control: Link, user: &dyn Fn(Note), stop: impl Future<Output = ()>) -> Result<()> {
        let Self { sink, driver, destination, directory, top, steward, .. } = self;
        // The source takes the close of this socket to mean that the destination is tidy.
        let _held_open = control.socket().try_clone()?;
        let control_bytes = Arc::<AtomicU64>::default();
        control.count_received_in(control_bytes.clone());
        let done = SetOnce::new();
        let on_note = |note| match note {
            Note::Top { attributes, source } => top.begin(&destination, &directory.alterer, attributes, source),
            Note::Mirror(note) => directory.purge.iter().for_each(|purge| purge.hear(note.clone())),
            Note::Walked(walked) => steward.walked.set(Some(walked)),
            Note::Done(_) => {
                let _ = done.set(());
                user(note);
            }
            _ => user(note),
        };
        let stop = async {
            tokio::select! {
                _ = done.wait() => {}
                () = stop => {}
            }
        };
        let conclusion = Arc::<Conclusion>::default();
        let answer = async |call: Call| {
            let conclusion = conclusion.clone();
            let destination = destination.clone();
            let directory = directory.clone();
            blocking(move || {
                route!(&call, {
                    AreMatched(dirs) => sieve::answer(&destination.tree, &directory, dirs)?,
                    Conclude { is_clean } => conclusion.answer(&directory, Some(&destination.tree), is_clean, false)?,
                })
            })
            .await
        };
        let ended = driver.run(control, stop, answer, on_note).await;
        if let Some(tally) = steward.tally.get().filter(|_| done.set(()).is_ok()) {
            // A stream's count lacks whatever came together with its greeting.
            let stream_bytes = sink.received_bytes().max(RECEIVED.wire_bytes.load(Relaxed));
            let wire_bytes = stream_bytes + control_bytes.load(Relaxed);
            user(Note::Done(Tally { raw_bytes: RECEIVED.raw_bytes.load(Relaxed), wire_bytes, ..tally }));
        }
        let is_complete = done.initialized();
        blocking(move || {
            top.finish(&destination, is_complete);
            // Without its matches, the next copy only has more to read.
            let _ = directory.matches.as_ref().map(Matches::save);
        })
        .await;
        if is_complete { Ok(()) } else { Err(anyhow::anyhow!(ended.cause)) }
    }
}
