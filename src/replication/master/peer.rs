//! One subordinate as its master sees it, and the loop that keeps a session with it open.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam::channel::{Sender, bounded, unbounded};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::feeder::{Feeder, Input};
use super::hold::Hold;
use super::{Master, doubts};
use crate::config::Address;
use crate::engine::source::{AskError, Ended, Source, Totals};
use crate::engine::{End, Pipeline, keep_streams, window_for};
use crate::io::blocking;
use crate::link::{Dialer, GREETING_PATIENCE, Keys};
use crate::replication::requests::Restrict;
use crate::replication::requests::{Replicate, Resume};
use crate::session::Finished;
use crate::store::{attributes, stat_of};
use crate::telemetry::Rate;
use crate::wire::control::{Action, Halt, Lane};
use crate::wire::hello::Node;
use crate::wire::{Attributes, Meta, RelPath, Timestamp, printable};

const FIRST_REDIAL: Duration = Duration::from_millis(100);
const SLOWEST_REDIAL: Duration = Duration::from_secs(2);
/// More files may be failing than are listed. All are retried.
const MOST_LISTED_FAILURES: usize = 1000;

pub struct Session {
    pub source: Source,
    pub feeders: [Sender<Input>; 2],
    wakes: [Sender<()>; 2],
    /// The mode and the group of `DATA_DIR` as the subordinate last heard them.
    told_top: Mutex<Option<(u32, u32)>>,
}

impl Session {
    /// Has the replica's `DATA_DIR` keep out all whom the master's does. Call it before sending anything.
    pub fn protect_top(&self, master: &Master) -> Result<()> {
        let meta @ Meta { mode, gid, .. } = stat_of(master.tree.root())?.meta;
        let mut told = self.told_top.lock();
        if *told != Some((mode, gid)) {
            let top = Attributes { xattrs: attributes::read_dir_xattrs(master.tree.root())?, ..meta.into() };
            if attributes::is_private(&top) {
                self.source.ask(&Restrict(top)).wait()?;
            }
            *told = Some((mode, gid));
        }
        Ok(())
    }
}

/// A file that the journal has moved past, and that the subordinate still lacks.
pub struct Lack {
    /// When the oldest change that it lacks was seen.
    pub since: Timestamp,
    pub bytes: u64,
    pub noted: Instant,
}

#[derive(Default)]
pub struct State {
    pub session: Option<Arc<Session>>,
    pub name: Option<String>,
    /// Why there is no session.
    pub problem: Option<String>,
    /// What each lane waits behind.
    pub holds: [Option<Hold>; 2],
    /// By node.
    pub lacks: HashMap<u64, Lack>,
    /// How far each lane is durable.
    pub positions: [u64; 2],
    /// What the journal's byte counter would read if nothing were owed.
    pub paid_bytes: u64,
    pub failing: BTreeMap<u64, (RelPath, String)>,
    /// Counts finished operations, so that others can tell whether anything happened.
    pub activity: u64,
    pub raw_rate: Rate,
    pub wire_rate: Rate,
}

impl State {
    /// Why the subordinate is not receiving everything.
    pub fn trouble(&self) -> Option<&String> {
        self.problem.as_ref().or(self.holds.iter().flatten().map(|hold| &hold.halt.cause).next())
    }

    pub fn note_lack(&mut self, node: u64, since: Timestamp, bytes: u64) {
        if self.lacks.len() < MOST_LISTED_FAILURES || self.lacks.contains_key(&node) {
            let lack = self.lacks.entry(node).or_insert(Lack { since, bytes, noted: Instant::now() });
            lack.bytes = lack.bytes.max(bytes);
            lack.noted = Instant::now();
        }
    }
}

/// What an operation stood for in the journal.
#[derive(Clone, Copy, Default)]
pub struct Debt {
    pub bytes: u64,
    pub seen_at: Option<Timestamp>,
}

pub struct Peer {
    pub address: Address,
    pub totals: Arc<Totals>,
    pub state: Mutex<State>,
    pub changed: Condvar,
}

/// What a session needs from the daemon.
#[derive(Clone)]
pub struct Dialling {
    pub node: watch::Receiver<Node>,
    pub keys: watch::Receiver<Arc<Keys>>,
    pub pipelines: watch::Receiver<Arc<Pipeline>>,
}

/// Withdraws the session even if its task is cancelled.
struct Open(Arc<Peer>);

impl Drop for Open {
    fn drop(&mut self) {
        if let Some(session) = self.0.state.lock().session.take() {
            session.feeders.iter().for_each(|feeder| drop(feeder.send(Input::Stop)));
        }
        self.0.changed.notify_all();
    }
}

impl Peer {
    pub fn new(address: Address, totals: Arc<Totals>) -> Self {
        Self { address, totals, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn wake(&self) {
        if let Some(session) = &self.state.lock().session {
            for wake in &session.wakes {
                let _ = wake.try_send(());
            }
        }
    }

    pub fn note_finished(&self, lane: Lane, finished: &[Finished], debts: &[Debt]) {
        let mut state = self.state.lock();
        for (Finished { op, fault, .. }, debt) in finished.iter().zip(debts) {
            state.paid_bytes = state.paid_bytes.wrapping_add(debt.bytes);
            if fault.is_some() || op.action == Action::Missed {
                state.note_lack(op.lineage, debt.seen_at.unwrap_or_else(Timestamp::now), debt.bytes);
            }
            state.positions[lane] = state.positions[lane].max(op.position);
            match fault {
                Some(cause)
                    if state.failing.len() < MOST_LISTED_FAILURES || state.failing.contains_key(&op.lineage) =>
                {
                    let earlier = state.failing.insert(op.lineage, (op.path.clone(), cause.clone()));
                    if earlier.is_none() {
                        tracing::warn!("passing over a file for {}, and will try again: {cause}", self.address);
                    }
                }
                None if !matches!(
                    op.action,
                    Action::Nothing | Action::Expect | Action::Missed | Action::Rename { .. }
                ) =>
                {
                    state.failing.remove(&op.lineage);
                    state.lacks.remove(&op.lineage);
                }
                _ => {}
            }
        }
        state.activity += 1;
        self.changed.notify_all();
    }

    /// Has a lane wait behind a fault. `hold` is given the hold that was on it before.
    pub fn hold(&self, halt: Halt, hold: impl FnOnce(Halt, Option<&Hold>) -> Hold) {
        let mut state = self.state.lock();
        let held = &mut state.holds[halt.lane];
        if held.as_ref().is_none_or(|earlier| earlier.halt.cause != halt.cause) {
            tracing::warn!("subordinate {} waits behind {}: {}", self.address, halt.path, halt.cause);
        }
        *held = Some(hold(halt, held.as_ref()));
        self.changed.notify_all();
    }

    async fn start_from(self: &Arc<Self>, master: &Arc<Master>, positions: [u64; 2]) -> Result<()> {
        // Set first, so that the journal is not trimmed past them from now on.
        self.state.lock().positions = positions;
        let master = master.clone();
        let paid = blocking(move || {
            master.index.read().and_then(|now| Ok(now.counters.bytes.wrapping_sub(now.bytes_after(positions)?)))
        });
        let paid_bytes = paid.await?;
        self.state.lock().paid_bytes = paid_bytes;
        Ok(())
    }

    pub async fn keep_connected(self: Arc<Self>, master: Arc<Master>, dialling: Dialling) {
        if let Ok(positions) = master.index.saved_positions(&self.address.to_string()) {
            let _ = self.start_from(&master, positions).await;
        }
        let mut pause = FIRST_REDIAL;
        loop {
            let began = Instant::now();
            let ended = self.run_session(&master, dialling.clone()).await;
            pause = if began.elapsed() > SLOWEST_REDIAL { FIRST_REDIAL } else { (pause * 3 / 2).min(SLOWEST_REDIAL) };
            match ended.unwrap_or_else(|error| Ended { cause: format!("{error:#}"), halt: None }) {
                Ended { halt: Some(halt), .. } => {
                    self.hold(halt, |halt, earlier| Hold::after_session(halt, earlier, Instant::now()))
                }
                Ended { cause, .. } => {
                    if self.state.lock().problem.replace(cause.clone()).as_ref() != Some(&cause) {
                        tracing::warn!("subordinate {}: {cause}", self.address);
                    }
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn run_session(
        self: &Arc<Self>,
        master: &Arc<Master>,
        Dialling { node, mut keys, pipelines }: Dialling,
    ) -> Result<Ended> {
        let dialer = Dialer { address: self.address.clone(), keys: keys.clone(), tunnel: None };
        let hello = Replicate {
            master: node.borrow().clone(),
            via: self.address.to_string(),
            runs: master.index.history.clone(),
        };
        let (link, welcome) = dialer.call(self.address.port, &hello, GREETING_PATIENCE).await?;
        let valid_through = master.index.valid_through(welcome.run)?;
        link.send_message(&Resume { run: master.index.run, valid_through }).await?;
        let positions = welcome.positions.map(|position| position.min(valid_through));
        if self.state.lock().positions != positions {
            self.start_from(master, positions).await?;
        }

        let (source, driver) = Source::new(pipelines.clone(), self.totals.clone());
        let window = window_for(master.peers().len()).min(welcome.window.max(1) as usize);
        let (failed, mut failure) = tokio::sync::mpsc::unbounded_channel();
        let (inputs, wakes) = (Lane::ALL.map(|_| unbounded()), Lane::ALL.map(|_| bounded(1)));
        let session = Arc::new(Session {
            source: source.clone(),
            feeders: inputs.clone().map(|pair| pair.0),
            wakes: wakes.clone().map(|pair| pair.0),
            told_top: Mutex::default(),
        });
        let _open = self.open(session.clone(), &welcome.node.name);
        for ((lane, (_, inputs)), (_, wakes)) in Lane::ALL.into_iter().zip(inputs).zip(wakes) {
            let window = if lane == Lane::Urgent { window.div_ceil(4) } else { window };
            let (feeder, failed) = (
                Feeder::new(master.clone(), self.clone(), session.clone(), lane, window, positions[lane]),
                failed.clone(),
            );
            std::thread::Builder::new().name("pts-feed".into()).spawn(move || match feeder.run(&inputs, &wakes) {
                // The session is ending for a reason of its own.
                Err(error) if matches!(error.downcast_ref(), Some(AskError::Disconnected)) => {}
                ended => drop(ended.map_err(|error| failed.send(error))),
            })?;
        }
        let checked = (master.clone(), self.clone(), session.clone());
        std::thread::Builder::new()
            .name("pts-check".into())
            .spawn(move || doubts::keep_resolving(&checked.0, &checked.1, &checked.2))?;

        let peer_key = link.peer_key();
        let address = self.address.to_string();
        tokio::select! {
            ended = driver.run(link, &address, &master.log, |lane, finished| drop(session.feeders[lane].send(Input::Finished(finished)))) => Ok(ended),
            never = keep_streams(dialer, welcome.session, pipelines, End::Source(source)) => match never {},
            Some(error) = failure.recv() => Err(error),
            Ok(_) = keys.wait_for(|keys| peer_key.as_ref().is_none_or(|key| !keys.accepts(key))) => Err(anyhow!("its key was withdrawn")),
        }
    }

    fn open(self: &Arc<Self>, session: Arc<Session>, name: &str) -> Open {
        let mut state = self.state.lock();
        if state.holds.iter().all(Option::is_none) {
            tracing::info!("connected to subordinate {} at {}", printable(name), self.address);
        }
        state.session = Some(session);
        state.name = Some(printable(name));
        state.problem = None;
        state.failing.clear();
        self.changed.notify_all();
        Open(self.clone())
    }
}
