//! The way from other threads to the watcher's. This module owns a channel and the eventfd that wakes the watcher.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use rustix::event::{EventfdFlags, eventfd};

use super::decisions::Opened;
use super::decisions::index::IndexNode;
use super::decisions::watcher::Scanned;
use crate::replication::unlink::PruneTerms;
use crate::store::aside::Spared;
use crate::wire::RelPath;

/// How often the caller of a scan is asked whether it still wants the answer.
const SCAN_PATIENCE: Duration = Duration::from_secs(1);

pub enum WatcherCommand {
    Scan { tops: Vec<RelPath>, reply: Sender<Scanned> },
    Open { node: u64, reply: Sender<Opened<File>> },
    Prune { nodes: Vec<IndexNode>, terms: PruneTerms, reply: Sender<Vec<Result<(), Spared>>> },
    PruneDirs { dirs: Vec<RelPath>, reply: Sender<()> },
    Stop,
}

/// The callers' end. Calls block until the watcher has answered.
#[derive(Clone)]
pub struct WatcherHandle {
    commands: Sender<WatcherCommand>,
    doorbell: Arc<OwnedFd>,
    /// Why the watcher ended, once it has.
    end_cause: Arc<OnceLock<String>>,
}

/// The watcher's end.
pub struct Mailbox {
    commands: Receiver<WatcherCommand>,
    doorbell: Arc<OwnedFd>,
}

impl Mailbox {
    /// Readable when there may be commands.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    pub fn take_commands(&self) -> Vec<WatcherCommand> {
        let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        self.commands.try_iter().collect()
    }
}

impl WatcherHandle {
    pub fn new() -> Result<(Self, Mailbox)> {
        let doorbell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, receiver) = unbounded();
        let handle = Self { commands: sender, doorbell: doorbell.clone(), end_cause: Arc::default() };
        Ok((handle, Mailbox { commands: receiver, doorbell }))
    }

    /// Has the watcher take a turn, in which it reads the rules again.
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    fn send(&self, command: WatcherCommand) {
        let _ = self.commands.send(command);
        self.wake();
    }

    fn call<T>(&self, command: impl FnOnce(Sender<T>) -> WatcherCommand) -> Result<T> {
        let (reply, answer) = bounded(1);
        self.send(command(reply));
        answer.recv().map_err(|_| self.why_stopped())
    }

    pub fn note_end(&self, cause: String) {
        let _ = self.end_cause.set(cause);
    }

    pub fn end_cause(&self) -> Option<&String> {
        self.end_cause.get()
    }

    /// Blocks until the watcher has ended, so call it only once the watcher is ending.
    pub fn why_stopped(&self) -> anyhow::Error {
        anyhow!(self.end_cause.wait().clone())
    }

    /// Returns once the journal has every change made under these paths before the call.
    /// A fault can hold that up, so `may_go_on` is asked from time to time.
    pub fn scan(&self, tops: &[RelPath], may_go_on: &dyn Fn() -> Result<()>) -> Result<Scanned> {
        let (reply, answer) = bounded(1);
        self.send(WatcherCommand::Scan { tops: tops.to_vec(), reply });
        loop {
            match answer.recv_timeout(SCAN_PATIENCE) {
                Ok(scanned) => return Ok(scanned),
                Err(RecvTimeoutError::Timeout) => may_go_on()?,
                Err(RecvTimeoutError::Disconnected) => return Err(self.why_stopped()),
            }
        }
    }

    /// Opens a node's file wherever it is by now.
    pub fn open(&self, node: u64) -> Result<Opened<File>> {
        self.call(|reply| WatcherCommand::Open { node, reply })
    }

    /// Deletes the nodes' files, and returns an outcome for each.
    pub fn prune(&self, nodes: Vec<IndexNode>, terms: PruneTerms) -> Result<Vec<Result<(), Spared>>> {
        self.call(|reply| WatcherCommand::Prune { nodes, terms, reply })
    }

    /// Removes those of the directories that are empty, in their order.
    pub fn prune_dirs(&self, dirs: Vec<RelPath>) -> Result<()> {
        self.call(|reply| WatcherCommand::PruneDirs { dirs, reply })
    }

    pub fn stop(&self) {
        self.send(WatcherCommand::Stop);
    }
}
