//! Keeps a session with one subordinate open: a task that dials, agrees on a position, and starts the
//! session's threads.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, watch};

use super::feed::{self, FeedThread};
use super::spawn::spawn;
use super::{check, poll};
use crate::engine::source::{AskError, Ended, Source};
use crate::engine::{End, Pipeline, keep_streams, window_for};
use crate::io::blocking;
use crate::link::{Dialer, GREETING_PATIENCE, HEARTBEAT, Keys};
use crate::replication::master::decisions::feeder::Feeder;
use crate::replication::master::decisions::index::ReadIndex;
use crate::replication::master::doubts::Settler;
use crate::replication::master::peer::{FeederInput, PeerHandle, PeerSession};
use crate::replication::master::shared::Master;
use crate::replication::requests::{ListBehind, MasterNote, Replicate, Resume, StillPaused, Welcome};
use crate::replication::set::SetRecord;
use crate::wire::control::Lane;
use crate::wire::hello::Node;
use crate::wire::request::AsJson;
use crate::wire::{Era, printable};

const FIRST_REDIAL: Duration = Duration::from_millis(100);
const SLOWEST_REDIAL: Duration = Duration::from_secs(2);

/// What a session needs from the daemon.
#[derive(Clone)]
pub struct Dialling {
    pub node: watch::Receiver<Node>,
    pub keys: watch::Receiver<Arc<Keys>>,
    pub pipelines: watch::Receiver<Arc<Pipeline>>,
    pub sets: watch::Receiver<SetRecord>,
    /// For a relay, the ids of the nodes above it. Empty until it has had a master.
    pub above: watch::Receiver<Vec<String>>,
}

/// Shows a session to the other threads, and withdraws it when dropped, even if the task is cancelled.
struct OpenSession {
    peer: Arc<PeerHandle>,
    session: Arc<PeerSession>,
}

impl OpenSession {
    fn new(peer: &Arc<PeerHandle>, session: PeerSession, name: &str) -> Self {
        let session = Arc::new(session);
        let mut state = peer.state.lock();
        // A held lane ends a session at each try, and that is logged as the hold.
        if state.delivery.halts().next().is_none() {
            tracing::info!("connected to subordinate {} at {}", printable(name), peer.address);
        }
        state.session = Some(session.clone());
        state.name = Some(printable(name));
        state.problem = None;
        if !session.is_relay {
            state.behind = Some(Default::default());
        }
        state.delivery.handle_session_start();
        peer.changed.notify_all();
        Self { peer: peer.clone(), session }
    }
}

impl Drop for OpenSession {
    fn drop(&mut self) {
        self.peer.state.lock().session = None;
        for lane in Lane::ALL {
            self.session.tell_feeder(lane, FeederInput::Stop);
        }
        self.peer.changed.notify_all();
    }
}

pub async fn keep_connected(master: Arc<Master>, peer: Arc<PeerHandle>, dialling: Dialling) {
    if let Ok(positions) = master.index.saved_positions(&peer.address.to_string()) {
        let _ = start_from(&master, &peer, positions).await;
    }
    let mut pause = FIRST_REDIAL;
    let name = peer.address.to_string();
    loop {
        if master.pauses.is_paused(Some(&name)) {
            note_problem(&peer, "it is paused; `pts resume` goes on".into());
            tokio::select! {
                never = keep_telling_pause(&peer, &dialling) => match never {},
                () = master.pauses.until(Some(&name), false) => peer.state.lock().problem = None,
            }
        }
        let began = Instant::now();
        let ended = tokio::select! {
            ended = run_session(&master, &peer, dialling.clone()) => ended,
            () = master.pauses.until(Some(&name), true) => continue,
        };
        pause = if began.elapsed() > SLOWEST_REDIAL { FIRST_REDIAL } else { (pause * 3 / 2).min(SLOWEST_REDIAL) };
        match ended {
            Ok(Ended { halt: Some(halt), .. }) => {
                peer.update_delivery(|delivery| delivery.handle_session_halt(halt, Instant::now()));
            }
            Ok(Ended { cause, .. }) => note_problem(&peer, cause),
            Err(error) => note_problem(&peer, format!("{error:#}")),
        }
        tokio::time::sleep(pause).await;
    }
}

async fn keep_telling_pause(peer: &PeerHandle, Dialling { node, keys, .. }: &Dialling) -> Infallible {
    loop {
        let hello = StillPaused { master: node.borrow().clone(), dir: peer.address.dir.clone() };
        if let Ok((.., theirs)) = Dialer::call_recipient(&peer.address, keys.clone(), &hello, GREETING_PATIENCE).await {
            peer.state.lock().name = Some(printable(theirs.name));
        }
        tokio::time::sleep(SLOWEST_REDIAL).await;
    }
}

/// A relay calls nobody until it has had a master, so that relays cannot form a loop among themselves.
async fn nodes_above(
    master: &Master,
    peer: &PeerHandle,
    mut above: watch::Receiver<Vec<String>>,
) -> Result<Vec<String>> {
    if !master.is_relay() {
        return Ok(Vec::new());
    }
    if above.borrow().is_empty() {
        note_problem(peer, "this relay waits for a master of its own".into());
        above.wait_for(|above| !above.is_empty()).await?;
        peer.state.lock().problem = None;
    }
    Ok(above.borrow().clone())
}

fn note_problem(peer: &PeerHandle, cause: String) {
    let earlier = peer.state.lock().problem.replace(cause.clone());
    if earlier.as_ref() != Some(&cause) {
        tracing::warn!("subordinate {}: {cause}", peer.address);
    }
}

/// Takes the subordinate to be at `positions`, and works out how many bytes it is owed.
async fn start_from(master: &Arc<Master>, peer: &PeerHandle, positions: [u64; 2]) -> Result<()> {
    // The positions are set first, so that the journal is not trimmed past them from now on.
    peer.state.lock().delivery.positions = positions;
    let master = master.clone();
    let count = move || -> Result<u64> {
        let index = master.index.read()?;
        Ok(index.counters().bytes.wrapping_sub(index.bytes_after(positions)?))
    };
    let paid_bytes = blocking(count).await?;
    peer.state.lock().delivery.paid_bytes = paid_bytes;
    Ok(())
}

async fn run_session(master: &Arc<Master>, peer: &Arc<PeerHandle>, dialling: Dialling) -> Result<Ended> {
    let Dialling { node, mut keys, pipelines, mut sets, above } = dialling;
    let address = peer.address.to_string();
    let above = nodes_above(master, peer, above).await?;
    let runs = master.index.history.clone();
    let hello =
        Replicate { master: node.borrow().clone(), via: address.clone(), runs, dir: peer.address.dir.clone(), above };
    let (dialer, link, welcome) =
        Dialer::call_recipient(&peer.address, keys.clone(), &hello, GREETING_PATIENCE).await?;
    *peer.totals.recipient.lock() = Some((peer.address.clone(), welcome.node.name.clone()));
    let valid_through = master.index.valid_through(welcome.run)?;
    let era = Era { term: hello.master.term, index_born: master.index.born };
    link.send_message(&Resume { run: master.index.run.id, valid_through, era }).await?;
    let positions = welcome.positions.map(|position| position.min(valid_through));
    if peer.positions() != positions {
        start_from(master, peer, positions).await?;
    }

    let (source, driver) = Source::new(pipelines.clone(), peer.totals.clone());
    tell_set(&source, peer, &mut sets);
    let (failed, mut failures) = mpsc::unbounded_channel();
    let open = start_threads(master, peer, source.clone(), &welcome, positions, &failed)?;
    let on_finished = |lane, finished| open.session.tell_feeder(lane, FeederInput::Finished(finished));
    let peer_key = link.peer_key();
    let is_withdrawn = |keys: &Arc<Keys>| peer_key.as_ref().is_none_or(|key| !keys.may_dial(key));
    tokio::select! {
        ended = driver.run(link, &address, &master.log, on_finished) => Ok(ended),
        never = keep_informed(master, peer, &open.session.source, sets) => match never {},
        never = keep_listing_behind(peer, &open.session) => match never {},
        never = keep_streams(dialer, welcome.session, pipelines, End::Source(source)) => match never {},
        Some(error) = failures.recv() => Err(error),
        Ok(_) = keys.wait_for(is_withdrawn) => Err(anyhow!("its key was withdrawn")),
    }
}

fn tell_set(source: &Source, peer: &PeerHandle, sets: &mut watch::Receiver<SetRecord>) {
    source.tell(&MasterNote::Set(sets.borrow_and_update().told_to(&peer.address)));
}

/// Tells the subordinate of each change to the set, and of its lag.
async fn keep_informed(
    master: &Arc<Master>,
    peer: &Arc<PeerHandle>,
    source: &Source,
    mut sets: watch::Receiver<SetRecord>,
) -> Infallible {
    let mut told_lag = Duration::ZERO;
    loop {
        let master = master.clone();
        let lagging = peer.clone();
        if let Ok(lag) = blocking(move || master.lag_of(&lagging)).await
            && std::mem::replace(&mut told_lag, lag) != lag
        {
            source.tell(&MasterNote::Lag(lag));
        }
        tokio::select! {
            Ok(()) = sets.changed() => tell_set(source, peer, &mut sets),
            () = tokio::time::sleep(HEARTBEAT) => {}
        }
    }
}

async fn keep_listing_behind(peer: &PeerHandle, session: &PeerSession) -> Infallible {
    while session.is_relay && !session.source.has_ended() {
        if let Ok(AsJson(behind)) = session.source.ask(&ListBehind).reply().await {
            peer.note_behind(behind);
        }
        tokio::time::sleep(HEARTBEAT).await;
    }
    std::future::pending().await
}

/// Opens the session, with its two feeders and its checks. A feeder that fails sends its error to `failed`.
fn start_threads(
    master: &Arc<Master>,
    peer: &Arc<PeerHandle>,
    source: Source,
    welcome: &Welcome,
    positions: [u64; 2],
    failed: &mpsc::UnboundedSender<anyhow::Error>,
) -> Result<OpenSession> {
    let (ordered, ordered_inbox) = feed::channel();
    let (urgent, urgent_inbox) = feed::channel();
    let open =
        OpenSession::new(peer, PeerSession::new(source, welcome.is_relay, [ordered, urgent]), &welcome.node.name);
    let ordered_window = window_for(master.peers().len()).min(welcome.window.max(1) as usize);
    let windows = [ordered_window, ordered_window.div_ceil(4)];
    for (lane, inbox) in Lane::ALL.into_iter().zip([ordered_inbox, urgent_inbox]) {
        let feeder = Feeder::new(lane, windows[lane], positions[lane]);
        let thread = FeedThread {
            peer: peer.clone(),
            session: open.session.clone(),
            lane,
            feeder,
            inbox,
            ahead: Default::default(),
            trickle: Default::default(),
        };
        let failed = failed.clone();
        spawn("pts-feed", master, move |master| {
            // A session that was lost is ending for a reason of its own.
            if let Err(error) = thread.run(master)
                && !matches!(error.downcast_ref(), Some(AskError::Disconnected))
            {
                let _ = failed.send(error);
            }
        })?;
    }
    for (name, run) in [("pts-check", check::run as fn(Settler<'_>)), ("pts-poll", poll::run)] {
        let peer = peer.clone();
        let session = open.session.clone();
        spawn(name, master, move |master| run(Settler { master, peer: &peer, session: &session }))?;
    }
    Ok(open)
}
