//! The dialling end's job of keeping a session's data streams open.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Crew;
use crate::link::{Dialer, GREETING_PATIENCE, Parked};
use crate::wire::Violation;
use crate::wire::control::StreamId;
use crate::wire::hello::{Hello, Reply, Token};

/// A firewall that drops packets gives no other sign than this much silence.
const OWN_PORT_PATIENCE: Duration = Duration::from_secs(3);
const REDIAL_GAP: Duration = Duration::from_millis(500);

struct Keeper<S> {
    dialer: Dialer,
    session: Token,
    last_id: Cell<StreamId>,
    serve: S,
}

/// Dials the streams that the crew calls for, and dials again when one ends or the crew changes.
/// `serve` runs one stream, and returns why it ended.
pub async fn keep_streams<S>(
    dialer: Dialer,
    session: Token,
    mut crews: watch::Receiver<Arc<Crew>>,
    serve: S,
) -> Infallible
where
    S: AsyncFn(u8, StreamId, Parked) -> io::Error + 'static,
{
    let keeper = Rc::new(Keeper { dialer, session, last_id: Cell::new(0), serve });
    loop {
        let crew = crews.borrow_and_update().clone();
        let plan = crew.streams;
        let mut streams = JoinSet::new();
        let open_ports = if plan.own_ports { keeper.ask_for_ports(plan.count).await } else { Vec::new() };
        for number in u8::from(!plan.express)..=plan.count {
            let own_port =
                keeper.dialer.address.port.checked_add(number.into()).filter(|_| open_ports.contains(&number));
            if plan.own_ports && number > 0 && own_port.is_none() {
                keeper.log_fallback(number, "the peer cannot listen on its port");
            }
            streams.spawn_local(keeper.clone().keep(number, own_port, plan.clear));
        }
        let differs = |new: &Arc<Crew>| new.streams != plan || !Arc::ptr_eq(&new.workers, &crew.workers);
        if crews.wait_for(differs).await.is_err() {
            return std::future::pending().await;
        }
    }
}

impl<S: AsyncFn(u8, StreamId, Parked) -> io::Error> Keeper<S> {
    async fn ask_for_ports(&self, count: u8) -> Vec<u8> {
        match self
            .dialer
            .call(self.dialer.address.port, &Hello::Ports { session: self.session, count }, GREETING_PATIENCE)
            .await
        {
            Ok((_, Reply::Ports(numbers))) => numbers,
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
        let (port, patience) =
            own_port.map_or((self.dialer.address.port, GREETING_PATIENCE), |port| (port, OWN_PORT_PATIENCE));
        let (mut link, reply) =
            self.dialer.call(port, &Hello::Stream { session: self.session, number, id, clear }, patience).await?;
        match reply {
            Reply::Stream { clear: true } if clear => link.go_clear(true).await?,
            Reply::Stream { clear: false } => {}
            _ => return Err(Violation("the reply does not fit a stream").into()),
        }
        Ok((id, link.park()))
    }

    async fn keep(self: Rc<Self>, number: u8, mut own_port: Option<u16>, clear: bool) {
        let mut last_complaint = String::new();
        loop {
            let began = Instant::now();
            let (error, blocked) = match self.dial(number, own_port, clear).await {
                Ok((id, link)) => {
                    let error = (self.serve)(number, id, link).await;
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
