//! The dialling end's job of keeping a session's data streams open.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{SetOnce, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::source::{Pipeline, StreamPlan};
use super::switchboard::{End, TUNNEL_STREAM};
use crate::config::Senders;
use crate::io::tcp::TcpState;
use crate::link::{Dialer, GREETING_PATIENCE, Parked};
use crate::session::{FEWEST_STREAMS, first_stream_count};
use crate::wire::control::StreamId;
use crate::wire::hello::{AttachStream, OpenPorts, StreamName, Token};

/// A firewall that drops packets gives no other sign than this much silence.
const OWN_PORT_PATIENCE: Duration = Duration::from_secs(3);
const REDIAL_GAP: Duration = Duration::from_millis(500);
/// How long a tunnel has to deliver its last frames once a direct stream is open, beside one round trip.
const HANDOVER_PATIENCE: Duration = Duration::from_millis(100);

/// The streams of one plan.
struct Redialer {
    dialer: Dialer,
    session: Token,
    plan: StreamPlan,
    last_id: Rc<Cell<StreamId>>,
    end: Rc<SetOnce<End>>,
    /// From the first connection that was made.
    round_trip: SetOnce<Duration>,
    /// `None` unless a tunnel can stand in for these streams.
    trial: Option<Rc<RouteTrial>>,
}

/// Whether direct streams get through to a peer that a tunnel reaches already.
#[derive(Default)]
struct RouteTrial {
    /// The round trip, once a direct stream has shown the key.
    success: SetOnce<Duration>,
    last_failure: Cell<Option<io::ErrorKind>>,
}

/// Dials the streams that the pipeline calls for, and dials again when one ends or the pipeline changes.
pub async fn keep_streams(
    dialer: Dialer,
    session: Token,
    mut pipelines: watch::Receiver<Arc<Pipeline>>,
    end: End,
) -> Infallible {
    let end = Rc::new(SetOnce::new_with(Some(end)));
    let last_id = Rc::<Cell<StreamId>>::default();
    loop {
        let pipeline = pipelines.borrow_and_update().clone();
        let redialer = Redialer::new(dialer.clone(), session, pipeline.streams, last_id.clone(), end.clone());
        tokio::select! {
            never = redialer.run() => match never {},
            Ok(_) = pipelines.wait_for(|new| !new.has_streams_of(&pipeline)) => {}
        }
    }
}

/// Like [`keep_streams`], for one plan and for a session whose end may not exist yet.
pub async fn hold_streams(dialer: Dialer, session: Token, plan: StreamPlan, end: Rc<SetOnce<End>>) -> Infallible {
    Redialer::new(dialer, session, plan, Rc::default(), end).run().await
}

/// Like [`hold_streams`], with one more stream through a tunnel, which works at once. The source uses that one
/// only while it has no other.
///
/// `direct` gives the dialer of the other streams, and how long they may take. `on_blocked` hears if none is open by then.
pub async fn hold_streams_beside_tunnel(
    tunnel: Dialer,
    direct: impl Future<Output = (Dialer, Duration)>,
    session: Token,
    plan: StreamPlan,
    end: Rc<SetOnce<End>>,
    on_blocked: impl FnOnce(&Dialer, io::ErrorKind),
) -> Infallible {
    let last_id = Rc::<Cell<StreamId>>::default();
    let trial = Rc::<RouteTrial>::default();
    let redialer = |dialer, plan| Redialer {
        trial: Some(trial.clone()),
        ..Redialer::new(dialer, session, plan, last_id.clone(), end.clone())
    };
    let tunnelled = async {
        let redialer = Rc::new(redialer(tunnel, StreamPlan::on_one_port(Senders::Auto)));
        let handover = async { tokio::time::sleep(*trial.success.wait().await + HANDOVER_PATIENCE).await };
        // A frame that is stuck in a slow tunnel would hold up the whole file. Closing its stream has it sent again.
        tokio::select! {
            never = redialer.clone().keep(TUNNEL_STREAM, None) => match never {},
            () = handover => redialer.keep(TUNNEL_STREAM, None).await,
        }
    };
    let dialled = async {
        let (dialer, patience) = direct.await;
        let giving_up = async {
            if timeout(patience, trial.success.wait()).await.is_err() {
                on_blocked(&dialer, trial.last_failure.get().unwrap_or(io::ErrorKind::TimedOut));
            }
            if timeout(GREETING_PATIENCE, trial.success.wait()).await.is_ok() {
                std::future::pending().await
            }
        };
        tokio::select! {
            never = redialer(dialer.clone(), plan).run() => never,
            () = giving_up => std::future::pending().await,
        }
    };
    tokio::select! {
        never = tunnelled => never,
        never = dialled => never,
    }
}

impl Redialer {
    fn new(
        dialer: Dialer,
        session: Token,
        plan: StreamPlan,
        last_id: Rc<Cell<StreamId>>,
        end: Rc<SetOnce<End>>,
    ) -> Self {
        Self { dialer, session, plan, last_id, end, round_trip: SetOnce::new(), trial: None }
    }

    /// The streams last as long as the future.
    async fn run(self) -> Infallible {
        let redialer = Rc::new(self);
        let mut streams = JoinSet::new();
        if redialer.plan.express {
            streams.spawn_local(redialer.clone().keep(0, None));
        }
        let Senders::Fixed(count) = redialer.plan.count else { return redialer.follow_count().await };
        let open_ports = if redialer.plan.own_ports { redialer.ask_for_ports(count).await } else { Vec::new() };
        for number in 1..=count {
            let own_port = redialer.dialer.address.port.checked_add(number.into());
            let own_port = own_port.filter(|_| open_ports.contains(&number));
            if redialer.plan.own_ports && own_port.is_none() {
                redialer.log_fallback(number, "the peer cannot listen on its port");
            }
            streams.spawn_local(redialer.clone().keep(number, own_port));
        }
        std::future::pending().await
    }

    /// Keeps as many streams open as the source's controller asks for.
    async fn follow_count(self: &Rc<Self>) -> Infallible {
        let mut streams = Vec::new();
        let mut resize = |count: u8| {
            streams.truncate(count.into());
            for number in streams.len() as u8 + 1..=count {
                let mut stream = JoinSet::new();
                stream.spawn_local(self.clone().keep(number, None));
                streams.push(stream);
            }
        };
        resize(FEWEST_STREAMS);
        // The controller will start from the same count, but word of that takes two more round trips.
        resize(first_stream_count(*self.round_trip.wait().await));
        let mut wanted = self.end.wait().await.wanted_streams();
        loop {
            if let Some(count) = *wanted.borrow_and_update() {
                resize(count);
            }
            if wanted.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    async fn ask_for_ports(&self, count: u8) -> Vec<u8> {
        let hello = OpenPorts { session: self.session, count };
        match self.dialer.call(self.dialer.address.port, &hello, GREETING_PATIENCE).await {
            Ok((_, numbers)) => numbers,
            Err(_) => Vec::new(),
        }
    }

    fn log_fallback(&self, number: u8, why: impl std::fmt::Display) {
        let address = &self.dialer.address;
        let own = u32::from(address.port) + u32::from(number);
        tracing::warn!("stream {number} to {address} uses port {} instead of {own}: {why}", address.port);
    }

    async fn dial(&self, number: u8, own_port: Option<u16>) -> io::Result<(StreamName, Parked)> {
        self.last_id.update(|id| id + 1);
        let name = StreamName { number, id: self.last_id.get(), is_auto: self.plan.count == Senders::Auto };
        let hello = AttachStream { session: self.session, name, clear: self.plan.clear };
        let port = own_port.unwrap_or(self.dialer.address.port);
        let patience = if own_port.is_some() { OWN_PORT_PATIENCE } else { GREETING_PATIENCE };
        let on_connected = |socket: &_| {
            let _ = self.round_trip.set(TcpState::of(socket).map_or(Duration::ZERO, |state| state.least_round_trip));
        };
        let mut link = self.dialer.say_hello(port, &hello, patience, on_connected).await?;
        // A tunnel has no round trip of its own.
        if let Some((trial, round_trip)) = self.trial.as_ref().zip(self.round_trip.get()) {
            let _ = trial.success.set(*round_trip);
        }
        // A source need not wait a round trip for the reply. If that is a refusal, its frames are sent again.
        if !hello.clear && own_port.is_none() && matches!(self.end.get(), Some(End::Source(_))) {
            return Ok((name, link.park().before_reply()));
        }
        if crate::link::hear_reply::<AttachStream>(&link).await?.clear && hello.clear {
            link.go_clear_as_dialler().await?;
        }
        Ok((name, link.park()))
    }

    async fn keep(self: Rc<Self>, number: u8, mut own_port: Option<u16>) -> Infallible {
        let mut last_complaint = String::new();
        loop {
            let began = Instant::now();
            let (error, blocked) = match self.dial(number, own_port).await {
                Ok((name, link)) => {
                    let error = self.end.wait().await.serve_stream(name, link).await;
                    let went_dark = error.kind() == io::ErrorKind::TimedOut;
                    (error, went_dark)
                }
                Err(error) => (error, true),
            };
            if blocked && own_port.take().is_some() {
                self.log_fallback(number, error);
                continue;
            }
            if let Some(trial) = &self.trial {
                trial.last_failure.set(Some(error.kind()));
                // The session's end comes through the tunnel, and may come well after a direct stream's.
                tokio::time::sleep(2 * REDIAL_GAP).await;
                if !trial.success.initialized() {
                    continue;
                }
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
