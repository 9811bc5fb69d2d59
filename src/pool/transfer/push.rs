//! A put's session with one worker.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;

use super::messages::{IntakeService, StoreSegments};
use super::stall::TRANSFER_SILENCE_LIMIT;
use crate::engine::blocks::{Feed, MOST_OUTSTANDING_BLOCKS};
use crate::engine::source::{AskError, Ended, Source};
use crate::engine::{End, Pipeline, StreamPlan, hold_streams};
use crate::pool::catalogue::Lease;
use crate::pool::net::{DIAL_PATIENCE, Net};
use crate::pool::requests::Contact;
use crate::wire::request::Request;

/// Dropping this ends the session.
pub struct HolderSession {
    pub worker: Contact,
    pub feed: Rc<Feed>,
    pub has_earlier_frames: bool,
    ended: Rc<SetOnce<Ended>>,
    _running: JoinSet<()>,
}

impl HolderSession {
    pub async fn open(net: &Net, worker: &Contact, pipeline: &Pipeline, resume_key: u64, lease: Lease) -> Result<Self> {
        let dialer = net.dialer(&worker.address)?;
        let session = crate::config::random()?;
        let (source, driver) = Source::with_pipeline(pipeline.clone(), Arc::default());
        let end = Rc::new(SetOnce::new_with(Some(End::Source(source.clone()))));
        let plan = StreamPlan::on_one_port(pipeline.streams.count);
        let mut streams = Box::pin(hold_streams(dialer.clone(), session, plan, end));
        let hello = StoreSegments { worker: worker.id, session, resume_key, lease };
        let (control, ready) = tokio::select! {
            biased;
            called = dialer.call(dialer.address.port, &hello, DIAL_PATIENCE) => called?,
            never = &mut streams => match never {},
        };

        let feed = Rc::new(Feed::new(source, MOST_OUTSTANDING_BLOCKS));
        let ended = Rc::new(SetOnce::new());
        let mut running = JoinSet::new();
        // The worker will be a witness of the commit.
        running.spawn_local(net.clone().dial_ahead(worker.clone()));
        running.spawn_local({
            let feed = feed.clone();
            let ended = ended.clone();
            async move {
                let control = control.with_patience(TRANSFER_SILENCE_LIMIT);
                let log = Arc::default();
                let _ = ended.set(tokio::select! {
                    biased;
                    ended = driver.run(control, "", &log, |_, finished| feed.note_finished(finished)) => ended,
                    never = streams => match never {},
                });
                feed.close();
            }
        });
        Ok(Self {
            worker: worker.clone(),
            feed,
            has_earlier_frames: ready.has_earlier_frames,
            ended,
            _running: running,
        })
    }

    pub async fn ask<R: Request<Service = IntakeService>>(&self, request: &R) -> Result<R::Reply> {
        match self.feed.source.ask(request).reply().await {
            Ok(reply) => Ok(reply),
            Err(error) => Err(self.explain(error).await),
        }
    }

    /// Replaces word of a lost connection with why the session ended.
    pub async fn explain(&self, error: AskError) -> anyhow::Error {
        match error {
            AskError::Failed(cause) => anyhow!(cause),
            AskError::Disconnected => anyhow!(self.ended.wait().await.cause.clone()),
        }
    }

    /// Whether the worker ended the session for a fault of its own, such as a full disk.
    pub fn has_halted(&self) -> bool {
        self.ended.get().is_some_and(|ended| ended.halt.is_some())
    }
}
