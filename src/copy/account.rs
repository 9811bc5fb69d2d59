//! The sending end's account of a copy: what has finished, and what the user hears of it. Reads the clock.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use crossbeam::channel::Sender;
use tokio::sync::{Notify, SetOnce};

use super::messages::{Conclude, Concluded, Failure, Landing, Note, Tally, Walked};
use super::options::Options;
use super::originals::Originals;
use super::removal::{Removal, Removals};
use crate::engine::source::{Source, Totals};
use crate::session::Finished;
use crate::wire::control::{Action, Needless};

pub(super) const PROGRESS_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Counts {
    pub operations: Cell<u64>,
    bytes: Cell<u64>,
    files: Cell<Tally>,
    has_failures: Cell<bool>,
    progressed: Notify,
}

pub(super) struct Account<'a> {
    pub source: &'a Source,
    /// `None` if the user is at the sink's end.
    pub user: Option<&'a dyn Fn(Note)>,
    pub totals: &'a Totals,
    pub total_bytes: Arc<AtomicU64>,
    pub landing: &'a SetOnce<Landing>,
    pub single_file: bool,
    pub options: &'a Options,
    /// Gets a message for each operation that has finished.
    pub finished: Sender<()>,
    pub originals: Option<&'a Originals>,
    pub removals: Option<&'a Removals>,
    /// Gets the sources that are safe at the sink. It is dropped after the last.
    pub to_remove: std::cell::RefCell<Option<Sender<Removal>>>,
    pub counts: Counts,
}

impl Account<'_> {
    pub fn tell(&self, note: Note) {
        if matches!(note, Note::Failure(_)) {
            self.counts.has_failures.set(true);
        }
        match self.user {
            Some(user) => user(note),
            None => self.source.tell(&note),
        }
    }

    fn count(&self, change: impl FnOnce(&mut Tally)) {
        let mut files = self.counts.files.get();
        change(&mut files);
        self.counts.files.set(files);
    }

    pub fn note_finished(&self, batch: Vec<Finished>) {
        for Finished { mut op, fault, needless, .. } in batch {
            let _ = self.finished.send(());
            self.counts.operations.update(|count| count + 1);
            let is_safe = fault.is_none() && needless != Some(Needless::Declined) && op.action != Action::Missed;
            let removal = self.removals.and_then(|removals| removals.take(&op.path, op.lineage)).filter(|_| is_safe);
            if let Some((removal, to_remove)) = removal.zip(self.to_remove.borrow().as_ref()) {
                let _ = to_remove.send(removal);
            }
            if let Some(landing) = self.landing.get().filter(|_| self.single_file) {
                landing.place(&mut op, true);
            }
            if let Some(cause) = fault {
                self.tell(Note::Failure(Failure { path: op.path.to_string(), cause }));
            } else if let Action::File(file) = op.action {
                self.counts.bytes.update(|bytes| bytes.saturating_add(file.size));
                self.count(|files| if needless.is_some() { files.files_unchanged += 1 } else { files.files_sent += 1 });
                if needless.is_none() && self.options.names_files {
                    self.tell(Note::Sent(op.path));
                }
            }
        }
        self.counts.progressed.notify_one();
    }

    fn tally(&self) -> Tally {
        let copied_bytes = self.originals.map_or(0, |originals| originals.copied_bytes.load(Relaxed));
        Tally {
            raw_bytes: self.totals.raw_bytes.load(Relaxed).saturating_add(copied_bytes),
            wire_bytes: self.totals.wire.bytes(),
            ..self.counts.files.get()
        }
    }

    pub fn tell_progress(&self) {
        let done = self.counts.bytes.get().saturating_add(self.totals.settled_bytes.load(Relaxed));
        self.tell(Note::Progress { done, total: self.total_bytes.load(Relaxed), tally: self.tally() });
    }

    pub async fn keep_telling_progress(&self) -> std::convert::Infallible {
        // Until then ssh may be asking for a password on the same terminal.
        self.landing.wait().await;
        loop {
            tokio::time::sleep(PROGRESS_EVERY).await;
            self.tell_progress();
        }
    }

    pub async fn await_operations(&self, walked: Walked) {
        self.count(|files| files.files_unchanged += walked.matched_files);
        while self.counts.operations.get() < walked.operations {
            self.counts.progressed.notified().await;
        }
        self.to_remove.take();
    }

    /// Has the sink do what is left, and tells both ends that the copy is done.
    pub async fn conclude(&self) -> Result<()> {
        let request = Conclude { is_clean: !self.counts.has_failures.get() };
        let mut is_over = !self.options.needs_conclusion();
        while !is_over {
            let Concluded { notes, files_deleted, is_last } = self.source.ask(&request).reply().await?;
            notes.into_iter().for_each(|note| self.tell(note));
            self.count(|files| files.files_deleted = files_deleted);
            is_over = is_last;
        }
        let done = Note::Done(self.tally());
        self.source.tell(&done);
        if let Some(user) = self.user {
            user(done);
        }
        Ok(())
    }
}
