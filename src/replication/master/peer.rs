//! One subordinate as the master's threads share it: its state, and its session while it has one.
//! This module touches locks and channels, and asks the subordinate to protect its `DATA_DIR`.

use std::sync::Arc;

use anyhow::Result;
use crossbeam::channel::Sender;
use parking_lot::{Condvar, Mutex};

use super::decisions::delivery::{DeliveryState, DeliveryWarning, FileFailure};
use super::decisions::feeder::Errand;
use crate::config::Address;
use crate::engine::source::{Source, Totals};
use crate::files::live::PageMemory;
use crate::replication::requests::Restrict;
use crate::session::Finished;
use crate::store::{Tree, attributes, stat_of};
use crate::telemetry::Rate;
use crate::wire::Attributes;
use crate::wire::control::{Halt, Lane};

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
    feeders: [FeederHandle; 2],
    /// What the subordinate last heard.
    told_access: Mutex<Option<TopAccess>>,
}

impl PeerSession {
    pub fn new(source: Source, feeders: [FeederHandle; 2]) -> Self {
        Self { source, feeders, told_access: Mutex::default() }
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
    pub address: Address,
    pub totals: Arc<Totals>,
    pub state: Mutex<PeerState>,
    pub pages: Arc<PageMemory>,
    /// Signalled when a session opens or closes, a position advances or a lane is held.
    pub changed: Condvar,
}

impl PeerHandle {
    pub fn new(address: Address, totals: Arc<Totals>) -> Self {
        Self { address, totals, state: Mutex::default(), pages: Arc::default(), changed: Condvar::new() }
    }

    pub fn positions(&self) -> [u64; 2] {
        self.state.lock().delivery.positions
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
