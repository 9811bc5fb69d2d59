//! The `pts-watch` thread, which runs the [`Watcher`] against the real tree and is the only writer of the index.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam::channel::Sender;
use rustix::event::{PollFd, PollFlags, poll};

use crate::replication::master::clock;
use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::replication::master::decisions::watcher::{Chore, Scanned, Watcher, WatcherPorts};
use crate::replication::master::disk::WatchedTree;
use crate::replication::master::mailbox::{Mailbox, WatcherCommand};
use crate::replication::master::shared::Master;
use crate::replication::unlink::{PruneTerms, remove_if_empty};
use crate::store::aside::{SetAside, Spared};
use crate::wire::RelPath;

/// After this many turns without a pause, writes are left to pile up a little between looks.
const BUSY_TURNS: u32 = 200;
const BUSY_PAUSE: Duration = Duration::from_millis(1);

pub fn run(master: &Master, mailbox: &Mailbox) -> Result<()> {
    let ended = WatchThread::new(master).and_then(|mut thread| thread.work(mailbox));
    let ended = ended.map_err(|error| master.index.explain_failure(&error));
    master.watcher.note_end(match &ended {
        Ok(()) => "this node stopped being the master of that DATA_DIR".into(),
        Err(error) => error.to_string(),
    });
    ended
}

struct WatchThread<'a> {
    master: &'a Master,
    watcher: Watcher,
    disk: WatchedTree,
    /// By the number that the watcher gave the request.
    scan_replies: HashMap<u64, Sender<Scanned>>,
}

impl<'a> WatchThread<'a> {
    fn new(master: &'a Master) -> Result<Self> {
        let watcher = Watcher::new(master.index.run, master.index.read()?.counters(), master.rules(), clock::now());
        Ok(Self {
            master,
            watcher,
            disk: WatchedTree::new(master.tree.clone(), master.upstream.clone()),
            scan_replies: HashMap::new(),
        })
    }

    fn work(&mut self, mailbox: &Mailbox) -> Result<()> {
        let mut busy_turns = 0u32;
        loop {
            let slept = self.sleep(mailbox);
            busy_turns = if slept < BUSY_PAUSE { busy_turns.saturating_add(1) } else { 0 };
            // Commands are taken first, so that the turn reads every event that came before them.
            let commands = mailbox.take_commands();
            let is_stopping = commands.iter().any(|command| matches!(command, WatcherCommand::Stop));
            self.do_jobs()?;
            for command in commands {
                self.obey(command)?;
            }
            if is_stopping {
                self.watcher.handle_stop(&self.disk, &self.master.positions());
                return self.do_chores();
            }
            self.watcher.handle_turn_end(&self.disk, &self.master.positions(), Instant::now());
            self.do_chores()?;
            if busy_turns > BUSY_TURNS && self.watcher.is_idle() {
                std::thread::sleep(BUSY_PAUSE);
            }
        }
    }

    /// Returns how long the thread slept.
    fn sleep(&self, mailbox: &Mailbox) -> Duration {
        let started = Instant::now();
        let sleep = self.watcher.poll_sleep(started);
        let mut waiting = vec![PollFd::from_borrowed_fd(mailbox.doorbell(), PollFlags::IN)];
        if sleep.wakes_on_events
            && let Some(events) = self.disk.event_descriptor()
        {
            waiting.push(PollFd::from_borrowed_fd(events, PollFlags::IN));
        }
        let _ = poll(&mut waiting, sleep.timeout.try_into().ok().as_ref());
        started.elapsed()
    }

    fn do_jobs(&mut self) -> Result<()> {
        self.watcher.handle_rules(self.master.rules());
        self.watcher.handle_wake(&mut self.disk)?;
        while let Some(job) = self.watcher.poll_job(clock::now()) {
            self.watcher.handle_rules(self.master.rules());
            self.master
                .index
                .write(|index| self.watcher.handle_job(job, WatcherPorts { disk: &mut self.disk, index }))?;
            self.do_chores()?;
        }
        Ok(())
    }

    fn obey(&mut self, command: WatcherCommand) -> Result<()> {
        match command {
            WatcherCommand::Scan { tops, reply } => {
                self.scan_replies.insert(self.watcher.handle_scan_request(tops), reply);
            }
            WatcherCommand::Open { node, reply } => {
                let node = self.master.index.read()?.node(node)?;
                let tree = &self.master.tree;
                let opened =
                    self.watcher.handle_open(node, &mut self.disk, |path| WatchedTree::open_for_feeder(tree, path))?;
                let _ = reply.send(opened);
            }
            WatcherCommand::Prune { nodes, terms, reply } => {
                let outcomes = self.prune(&nodes, terms)?;
                self.do_chores()?;
                let _ = reply.send(outcomes);
            }
            WatcherCommand::PruneDirs { dirs, reply } => {
                self.prune_dirs(&dirs)?;
                self.do_chores()?;
                let _ = reply.send(());
            }
            WatcherCommand::Stop => {}
        }
        Ok(())
    }

    fn prune(&mut self, nodes: &[IndexNode], terms: PruneTerms) -> Result<Vec<Result<(), Spared>>> {
        self.watcher.handle_rules(self.master.rules());
        self.master.index.write(|index| {
            let mut outcomes = Vec::new();
            for node in nodes {
                let mut outcome = Err(Spared::InUse);
                self.watcher.handle_prune(node, WatcherPorts { disk: &mut self.disk, index }, || {
                    let aside = SetAside::new(&self.master.tree, &node.path, &node.stat, terms.trust_age);
                    let has_left_its_name = aside.is_ok();
                    outcome = aside.and_then(SetAside::delete_or_restore);
                    has_left_its_name
                })?;
                outcomes.push(outcome);
            }
            Ok(outcomes)
        })
    }

    fn prune_dirs(&mut self, dirs: &[RelPath]) -> Result<()> {
        self.master.index.write(|index| {
            for path in dirs {
                let Some(node) = index.node_at(path)? else { continue };
                let ports = WatcherPorts { disk: &mut self.disk, index };
                self.watcher.handle_prune(&node, ports, || remove_if_empty(&self.master.tree, path))?;
            }
            Ok(())
        })
    }

    fn do_chores(&mut self) -> Result<()> {
        let master = self.master;
        while let Some(chore) = self.watcher.poll_chore() {
            match chore {
                Chore::WakeFeeders => master.wake_feeders(),
                Chore::ShowOpenFile(path, Some(stat)) => {
                    master.unfinished.note_open(path, &stat);
                    master.wake_feeders();
                }
                Chore::ShowOpenFile(path, None) => master.unfinished.forget(&path),
                Chore::Flush(positions) => master.index.flush(&positions)?,
                Chore::Trim => master.index.write(|index| self.watcher.handle_trim(index, &master.positions()))?,
                Chore::AnswerScan { request, scanned } => {
                    let reply = self.scan_replies.remove(&request).expect("the watcher answers each request once");
                    let _ = reply.send(scanned);
                }
                Chore::AnnounceFirstScanApplied => master.note_first_scan_applied(),
                Chore::AnnounceFirstScanSaved => master.note_first_scan_saved(),
                Chore::ShowFaults(faults) => *master.faults.lock() = faults,
                Chore::LogFault(error) => tracing::warn!("{error}; it will be tried again"),
                Chore::LogLostEvents => tracing::info!("the kernel dropped events; scanning for what was missed"),
                Chore::LogSpecial(path) => master.unsent.note_special(&path),
                Chore::LogVanished(path) => master.unsent.note_vanished_unseen(&path),
            }
        }
        Ok(())
    }
}
