//! One subordinate as the master's threads share it: its state, and its session while it has one.
//! This module touches locks and channels, and asks the subordinate to protect its `DATA_DIR`.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use crossbeam::channel::Sender;
use parking_lot::{Condvar, Mutex};

use super::decisions::delivery::{DeliveryState, DeliveryWarning};
use super::decisions::feeder::Errand;
use crate::config::Recipient;
use crate::engine::source::{Source, Totals};
use crate::files::live::PageMemory;
use crate::replication::report::TreeStatus;
use crate::replication::requests::FileFailure;
use crate::replication::requests::Restrict;
use crate::session::Finished;
use crate::store::{Tree, attributes, stat_of};
use crate::telemetry::Rate;
use crate::wire::control::{Halt, Lane};
use crate::wire::{Attributes, one_line};

/// Gets `None` if the errand succeeds.
pub type ErrandReply = Sender<Option<FileFailure>>;

pub enum FeederInput {
    Finished(Vec<Finished>),
    Errand(Errand<ErrandReply>),
    Stop,
}

/// The way to one feeder's thread.
pub struct FeederHandle {
    pub inputs: Sender<FeederInput>,
    /// Holds at most one wake, so that a busy watcher costs a busy feeder nothing.
    pub wakes: Sender<()>,
}

/// Who may enter the master's `DATA_DIR`.
#[derive(Clone, Copy, PartialEq)]
struct TopAccess {
    mode: u32,
    gid: u32,
}

pub struct PeerSession {
    pub source: Source,
    pub is_relay: bool,
    feeders: [FeederHandle; 2],
    /// What the subordinate last heard.
    told_access: Mutex<Option<TopAccess>>,
}

impl PeerSession {
    pub fn new(source: Source, is_relay: bool, feeders: [FeederHandle; 2]) -> Self {
        Self { source, is_relay, feeders, told_access: Mutex::default() }
    }

    /// The input is dropped if the feeder has ended.
    pub fn tell_feeder(&self, lane: Lane, input: FeederInput) {
        let _ = self.feeders[lane].inputs.send(input);
    }

    /// Has the replica's `DATA_DIR` keep out all whom the master's does. Call before sending anything.
    pub fn protect_top(&self, tree: &Tree) -> Result<()> {
        let meta = stat_of(tree.root())?.meta;
        let access = TopAccess { mode: meta.mode, gid: meta.gid };
        let mut told = self.told_access.lock();
        if *told != Some(access) {
            let top = Attributes { xattrs: attributes::read_dir_xattrs(tree.root())?, ..meta.into() };
            if attributes::is_private(&top) {
                self.source.ask(&Restrict(top)).wait()?;
            }
            *told = Some(access);
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct PeerState {
    pub session: Option<Arc<PeerSession>>,
    pub name: Option<String>,
    /// Why there is no session.
    pub problem: Option<String>,
    pub delivery: DeliveryState,
    /// The nodes behind it, as it last said. `None` until it has.
    pub behind: Option<TreeStatus>,
    pub raw_rate: Rate,
    pub wire_rate: Rate,
}

impl PeerState {
    /// Why the subordinate is not receiving everything.
    pub fn trouble(&self) -> Option<&String> {
        self.problem.as_ref().or(self.delivery.halts().map(|halt| &halt.cause).next())
    }
}

pub struct PeerHandle {
    pub address: Recipient,
    pub totals: Arc<Totals>,
    pub state: Mutex<PeerState>,
    pub pages: Arc<PageMemory>,
    /// How many bytes of each unfinished file it has.
    pub ahead_bytes: Mutex<HashMap<u64, u64>>,
    /// Signalled when a session opens or closes, a position advances or a lane is held.
    pub changed: Condvar,
}

impl PeerHandle {
    pub fn new(address: Recipient, totals: Arc<Totals>) -> Self {
        Self {
            address,
            totals,
            state: Mutex::default(),
            pages: Arc::default(),
            ahead_bytes: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn positions(&self) -> [u64; 2] {
        self.state.lock().delivery.positions
    }

    /// Takes a relay's word for the nodes behind it, and makes its text safe to show.
    pub fn note_behind(&self, mut behind: TreeStatus) {
        let clean = |text: &mut String| *text = one_line(text);
        for node in &mut behind.subordinates {
            let optional = [&mut node.name, &mut node.problem, &mut node.compression, &mut node.waiting_on];
            optional.into_iter().flatten().chain(&mut node.via).chain([&mut node.address]).for_each(clean);
            node.path.iter_mut().for_each(|path| clean(&mut path.congestion_control));
        }
        for error in &mut behind.errors {
            [&mut error.path, &mut error.cause].into_iter().chain(&mut error.subordinate).for_each(clean);
        }
        self.state.lock().behind = Some(behind);
    }

    pub fn wake_feeders(&self) {
        if let Some(session) = &self.state.lock().session {
            for feeder in &session.feeders {
                let _ = feeder.wakes.try_send(());
            }
        }
    }

    /// Changes the record of delivery, logs the warnings that this gives, and wakes the commands that wait.
    pub fn update_delivery<T>(&self, update: impl FnOnce(&mut DeliveryState) -> T) -> T {
        let delivery = &mut self.state.lock().delivery;
        let result = update(delivery);
        while let Some(warning) = delivery.poll_warning() {
            match warning {
                DeliveryWarning::Held(Halt { path, cause, .. }) => {
                    tracing::warn!("subordinate {} waits behind {path}: {cause}", self.address);
                }
                DeliveryWarning::PassedOver { cause } => {
                    tracing::warn!("passing over a file for {}, and will try again: {cause}", self.address);
                }
            }
        }
        self.changed.notify_all();
        result
    }
}
