//! Chooses the workers for a put's segments, keeps one session with each, and remembers which have failed.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::sync::OnceCell;

use crate::engine::Pipeline;
use crate::pool::catalogue::Lease;
use crate::pool::net::{DIAL_PATIENCE, Net, is_timeout};
use crate::pool::plan::Placer;
use crate::pool::records::{Id, Roster, SegmentId};
use crate::pool::requests::Contact;
use crate::pool::transfer::HolderSession;
use crate::pool::transfer::messages::DiscardSegments;

/// `None` if the worker could not be reached.
type SessionCell = OnceCell<Option<Rc<HolderSession>>>;

pub struct Holders<'a> {
    pub net: &'a Net,
    pub pipeline: &'a Pipeline,
    pub lease: Lease,
    pub resume_key: u64,
    /// Stands in for the part's id, which is new in each run, so that a second run picks the same workers.
    pub placement_seed: Id,
    pub wanted_count: usize,
    pub roster: &'a Roster,
    pub placer: RefCell<Placer>,
    pub sessions: RefCell<HashMap<Id, Rc<SessionCell>>>,
    /// The first fault of each worker that has failed.
    pub faults: RefCell<Vec<(Id, String)>>,
    /// How many blocks all their holders have written.
    pub written_blocks: Cell<u64>,
}

impl Holders<'_> {
    /// Gives the worker nothing more of this put.
    pub fn note_failure(&self, worker: &Contact, error: &anyhow::Error) {
        self.placer.borrow_mut().rule_out(worker.id);
        if !self.has_failed(worker.id) {
            let name = worker.to_string();
            let cause = format!("{error:#}");
            self.faults
                .borrow_mut()
                .push((worker.id, if cause.starts_with(&name) { cause } else { format!("{name}: {cause}") }));
        }
    }

    pub fn has_failed(&self, worker: Id) -> bool {
        self.faults.borrow().iter().any(|(failed, _)| *failed == worker)
    }

    pub fn fault_messages(&self) -> Vec<String> {
        self.faults.borrow().iter().map(|(_, message)| message.clone()).collect()
    }

    /// One more worker for a segment, besides `chosen`.
    pub fn choose(&self, index: usize, chosen: &[Id]) -> Result<Contact> {
        let segment = SegmentId { part: self.placement_seed, index: index as u32 };
        let worker = self.placer.borrow_mut().choose(segment, chosen);
        worker.and_then(|id| self.roster.contact(id)).ok_or_else(|| {
            let faults = self.fault_messages().join("; ");
            anyhow!(
                "COPIES={} needs {} workers, and too many have failed: {faults}",
                self.wanted_count - 1,
                self.wanted_count
            )
        })
    }

    async fn dial(&self, worker: &Contact) -> Option<Rc<HolderSession>> {
        loop {
            let written_before = self.written_blocks.get();
            let error = match HolderSession::open(self.net, worker, self.pipeline, self.resume_key, self.lease).await {
                Ok(session) => return Some(Rc::new(session)),
                Err(error) => error,
            };
            // This put's other sessions may be what crowds the link.
            let is_crowded = self.written_blocks.get() != written_before;
            let is_needed = self.placer.borrow().usable_workers() <= self.wanted_count;
            if !(is_timeout(&error) && is_crowded && is_needed) {
                self.note_failure(worker, &error);
                return None;
            }
        }
    }

    async fn session_with(&self, worker: &Contact) -> Option<Rc<HolderSession>> {
        let cell = self.sessions.borrow_mut().entry(worker.id).or_default().clone();
        cell.get_or_init(|| self.dial(worker)).await.clone()
    }

    /// Sessions with as many workers as should hold the segment, in the order of their ids.
    pub async fn connect(&self, index: usize) -> Result<Vec<Rc<HolderSession>>> {
        let mut sessions = Vec::<Rc<HolderSession>>::new();
        while sessions.len() < self.wanted_count {
            let mut chosen: Vec<_> = sessions.iter().map(|session| session.worker.id).collect();
            let mut newcomers = Vec::new();
            while chosen.len() < self.wanted_count {
                let worker = self.choose(index, &chosen)?;
                chosen.push(worker.id);
                newcomers.push(worker);
            }
            sessions
                .extend(join_all(newcomers.iter().map(|worker| self.session_with(worker))).await.into_iter().flatten());
            sessions.retain(|session| !self.has_failed(session.worker.id));
        }
        sessions.sort_by_key(|session| session.worker.id);
        Ok(sessions)
    }

    fn opened_sessions(&self) -> Vec<Rc<HolderSession>> {
        self.sessions.borrow().values().filter_map(|cell| cell.get()?.clone()).collect()
    }

    /// Whether a worker has failed for a reason that another run would meet again, such as a full disk.
    pub fn has_any_halted(&self) -> bool {
        self.opened_sessions().iter().any(|session| session.has_halted())
    }

    /// Tells the workers that no other run will want what they have. One that does not hear frees it later.
    pub async fn discard_segments(&self) {
        let sessions = self.opened_sessions();
        let _ =
            tokio::time::timeout(DIAL_PATIENCE, join_all(sessions.iter().map(|session| session.ask(&DiscardSegments))))
                .await;
    }
}
