//! The dialling end's job of keeping a session's data streams open.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{SetOnce, watch};
use tokio::task::JoinSet;

use super::source::{Pipeline, StreamPlan};
use super::switchboard::End;
use crate::link::{Dialer, GREETING_PATIENCE, Parked};
use crate::wire::control::StreamId;
use crate::wire::hello::{AttachStream, OpenPorts, Token};

/// A firewall that drops packets gives no other sign than this much silence.
const OWN_PORT_PATIENCE: Duration = Duration::from_secs(3);
const REDIAL_GAP: Duration = Duration::from_millis(500);

struct Redialer {
    dialer: Dialer,
    session: Token,
    last_id: Cell<StreamId>,
    end: Rc<SetOnce<End>>,
}

/// Dials the streams that the pipeline calls for, and dials again when one ends or the pipeline changes.
pub async fn keep_streams(
    dialer: Dialer,
    session: Token,
    mut pipelines: watch::Receiver<Arc<Pipeline>>,
    end: End,
) -> Infallible {
    let redialer =
        Rc::new(Redialer { dialer, session, last_id: Cell::new(0), end: Rc::new(SetOnce::new_with(Some(end))) });
    loop {
        let pipeline = pipelines.borrow_and_update().clone();
        let _streams = redialer.open(pipeline.streams).await;
        let differs = |new: &Arc<Pipeline>| !new.has_streams_of(&pipeline);
        if pipelines.wait_for(differs).await.is_err() {
            return std::future::pending().await;
        }
    }
}

/// Like [`keep_streams`], for one plan and for a session whose end may not exist yet.
pub async fn hold_streams(dialer: Dialer, session: Token, plan: StreamPlan, end: Rc<SetOnce<End>>) -> Infallible {
    let _streams = Rc::new(Redialer { dialer, session, last_id: Cell::new(0), end }).open(plan).await;
    std::future::pending().await
}

impl Redialer {
    /// The streams last as long as the result.
    async fn open(self: &Rc<Self>, plan: StreamPlan) -> JoinSet<()> {
        let mut streams = JoinSet::new();
        let open_ports = if plan.own_ports { self.ask_for_ports(plan.count).await } else { Vec::new() };
        for number in u8::from(!plan.express)..=plan.count {
            let own_port = self.dialer.address.port.checked_add(number.into()).filter(|_| open_ports.contains(&number));
            if plan.own_ports && number > 0 && own_port.is_none() {
                self.log_fallback(number, "the peer cannot listen on its port");
            }
            streams.spawn_local(self.clone().keep(number, own_port, plan.clear));
        }
        streams
    }
    async fn ask_for_ports(&self, count: u8) -> Vec<u8> {
        match self
            .dialer
            .call(self.dialer.address.port, &OpenPorts { session: self.session, count }, GREETING_PATIENCE)
            .await
        {
            Ok((_, numbers)) => numbers,
            _ => Vec::new(),
        }
    }

    fn log_fallback(&self, number: u8, why: impl std::fmt::Display) {
        let address = &self.dialer.address;
        let own = u32::from(address.port) + u32::from(number);
        tracing::warn!("stream {number} to {address} uses port {} instead of {own}: {why}", address.port);
    }

    async fn dial(&self, number: u8, own_port: Option<u16>, clear: bool) -> io::Result<(StreamId, Parked)> {
        let id = self.last_id.get() + 1;
        self.last_id.set(id);
        let port = own_port.unwrap_or(self.dialer.address.port);
        let patience = if own_port.is_some() { OWN_PORT_PATIENCE } else { GREETING_PATIENCE };
        let (mut link, reply) =
            self.dialer.call(port, &AttachStream { session: self.session, number, id, clear }, patience).await?;
        if clear && reply.clear {
            link.go_clear_as_dialler().await?;
        }
        Ok((id, link.park()))
    }

    async fn keep(self: Rc<Self>, number: u8, mut own_port: Option<u16>, clear: bool) {
        let mut last_complaint = String::new();
        loop {
            let began = Instant::now();
            let (error, blocked) = match self.dial(number, own_port, clear).await {
                Ok((id, link)) => {
                    let error = self.end.wait().await.serve_stream(number, id, link).await;
                    let went_dark = error.kind() == io::ErrorKind::TimedOut;
                    (error, went_dark)
                }
                Err(error) => (error, true),
            };
            if blocked && own_port.take().is_some() {
                self.log_fallback(number, error);
                continue;
            }
            tokio::time::sleep_until((began + REDIAL_GAP).max(Instant::now() + REDIAL_GAP / 10).into()).await;
            // By now a session that ended as a whole has cancelled this task and said so itself.
            if error.to_string() != last_complaint {
                last_complaint = error.to_string();
                tracing::warn!("stream {number} to {} broke, and is being dialled again: {error}", self.dialer.address);
            }
        }
    }
}
