//! Answers other nodes on `PORT` and the sender ports, and hands each connection to what its hello asks for.
//! Talks on the network, and opens `DATA_DIR`.
//!
//! To serve a new kind of connection, give its hello an arm in [`PeerServer::serve`].

mod admission;
mod copies;
mod replication;
mod sender_ports;
mod strangers;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use admission::{check_scope, free_bytes_for, scope_of};
use sender_ports::{HeldPorts, SenderPorts};
use strangers::Strangers;

use super::listener::OnConnection;
use super::state::Daemon;
use super::switchover;
use crate::config::{CollectedDir, random};
use crate::copy::messages::{Pull, Push};
use crate::engine::Switchboard;
use crate::link::{self, Caller, GREETING_PATIENCE, PublicKey};
use crate::pool::worker::Reception;
use crate::replication::requests::{Replicate, StillPaused};
use crate::switchover::requests::{Confer, Equalize, Promise, Supply};
use crate::wire::Timestamp;
use crate::wire::hello::{AttachStream, OpenPorts, Probe, ProbeReport, ReadClock, Token};
use crate::wire::request::{Call, Responder, route};

const MOST_COPIES: usize = 64;

pub struct PeerServer {
    daemon: Rc<Daemon>,
    strangers: Strangers,
    switchboard: Switchboard,
    sender_ports: SenderPorts,
    /// The masters' sessions, and the sender ports that stay open for each.
    replication: RefCell<HashMap<Token, HeldPorts>>,
    copy_permits: Semaphore,
    /// Tells this process from any other, so that a doctor notices one node under two addresses.
    process: Token,
}

impl PeerServer {
    pub fn new(daemon: Rc<Daemon>) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            daemon,
            strangers: Strangers::default(),
            switchboard: Switchboard::default(),
            sender_ports: SenderPorts::default(),
            replication: RefCell::default(),
            copy_permits: Semaphore::new(MOST_COPIES),
            process: random()?,
        }))
    }

    pub fn on_connection(self: &Rc<Self>) -> OnConnection {
        let server = self.clone();
        Rc::new(move |stream, address| {
            spawn_local(server.clone().answer(stream, address.ip().to_canonical()));
        })
    }

    async fn answer(self: Rc<Self>, stream: TcpStream, ip: IpAddr) {
        let keys = self.daemon.keys.borrow().clone();
        let (mut caller, hello) = match self.strangers.authenticate(stream, &keys).await {
            Ok(greeted) => greeted,
            Err(error) => return self.note_failed_handshake(ip, &error),
        };
        // A data stream takes its connection along to another thread, so it cannot be refused like the others.
        if let Ok(Some((request, responder))) = hello.open() {
            return self.attach_stream(caller, request, responder).await;
        }
        if let Err(error) = self.serve(&mut caller, &hello, ip).await
            && !caller.is_accepted()
        {
            self.strangers.complain(ip, format_args!("{error:#}"));
            caller.refuse(error).await;
        }
    }

    fn note_failed_handshake(&self, ip: IpAddr, error: &anyhow::Error) {
        // Only another pts has a wrong key or another protocol. A port scan does not belong in the status.
        let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        // Nor does a revoked master that goes on calling a collector.
        if matches!(kind, Some(ErrorKind::PermissionDenied | ErrorKind::Unsupported))
            && self.daemon.collector.count() == 0
        {
            self.daemon.subordinate.troubles.note_refusal(format!("a call from {ip} was refused: {error}"));
        }
        self.strangers.complain(ip, error);
    }

    /// Hands the connection to whatever its hello is for. The pool's worker knows its own hellos, so it comes last.
    async fn serve(self: &Rc<Self>, caller: &mut Caller, hello: &Call, ip: IpAddr) -> Result<()> {
        let key = caller.key.clone();
        let scope = scope_of(&self.daemon, caller)?;
        if let Some((request, responder)) = hello.open::<Replicate>()? {
            check_scope(scope.as_ref(), request.dir.as_ref())?;
            self.serve_replication(caller, request, responder, ip).await
        } else if let Some((request, responder)) = hello.open::<StillPaused>()? {
            check_scope(scope.as_ref(), request.dir.as_ref())?;
            self.note_paused(caller, request, responder).await
        } else if let Some((request, responder)) = hello.open::<OpenPorts>()? {
            self.open_ports(caller, request, responder).await
        } else if let Some((request, responder)) = hello.open::<Probe>()? {
            let dir = request.dir.as_deref().map(str::parse).transpose().map_err(anyhow::Error::msg)?;
            check_scope(scope.as_ref(), dir.as_ref())?;
            self.while_key_holds(key, self.serve_probe(caller, request, dir, responder)).await
        } else if let Some(dir) = scope {
            bail!("that key is only for replicating into the directory {dir}")
        } else if let Some((request, responder)) = hello.open::<Push>()? {
            self.while_key_holds(key, self.serve_push(caller, request, responder, ip)).await
        } else if let Some((request, responder)) = hello.open::<Pull>()? {
            self.while_key_holds(key, self.serve_pull(caller, request, responder)).await
        } else if let Some((request, responder)) = hello.open()? {
            self.while_key_holds(key, self.serve_push_pipe(caller, request, responder)).await
        } else if let Some((request, responder)) = hello.open()? {
            self.while_key_holds(key, self.serve_pull_pipe(caller, request, responder)).await
        } else if let Some((Confer, responder)) = hello.open()? {
            self.serve_member(caller, responder).await
        } else if let Some((request, responder)) = hello.open::<Supply>()? {
            self.while_key_holds(key, self.serve_supply(caller, request, responder)).await
        } else {
            self.while_key_holds(key, self.serve_pool(caller, hello, ip)).await
        }
    }

    /// Returns when a reload has taken this key out of `set.key`.
    async fn key_withdrawn(&self, key: Option<PublicKey>) {
        let mut keys = self.daemon.keys.subscribe();
        // The wait fails only if the sender is dropped, and `self` keeps the sender alive.
        let _ = keys.wait_for(|keys| key.as_ref().is_none_or(|key| !keys.takes_calls_with(key))).await;
    }

    async fn while_key_holds(&self, key: Option<PublicKey>, serving: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            served = serving => served,
            () = self.key_withdrawn(key) => bail!("its key was withdrawn"),
        }
    }

    async fn attach_stream(&self, caller: Caller, request: AttachStream, responder: Responder<AttachStream>) {
        let number = request.name.number;
        let may_be_clear = !self.daemon.config().encryption;
        if let Err(error) = self.switchboard.connect(caller, request, responder, may_be_clear).await
            && error.kind() == ErrorKind::InvalidData
        {
            tracing::warn!("dropped stream {number}, whose frames will be sent again: {error}");
        }
    }

    fn hold_ports(self: &Rc<Self>, count: u8) -> HeldPorts {
        self.sender_ports.open(self.daemon.config().listen_address(), count, &self.on_connection())
    }

    /// Answers `pts doctor`. The sender ports stay open until the doctor hangs up, so that it can try them.
    async fn serve_probe(
        self: &Rc<Self>,
        caller: &mut Caller,
        probe: Probe,
        dir: Option<CollectedDir>,
        responder: Responder<Probe>,
    ) -> Result<()> {
        let ports = self.hold_ports(probe.ports);
        let free_bytes = free_bytes_for(&self.daemon, &probe.caller, dir.as_ref());
        let report = ProbeReport {
            name: self.daemon.node.borrow().name.clone(),
            objection: free_bytes.as_ref().err().map(|error| format!("{error:#}")),
            process: self.process,
            open_ports: ports.stream_numbers(),
            free_bytes: free_bytes.unwrap_or(0),
            receive_buffer_bytes: crate::io::sys::sysctl("net/ipv4/tcp_rmem", 2).unwrap_or(0),
        };
        let link = caller.accept(responder, &report).await?;
        loop {
            let call = tokio::time::timeout(GREETING_PATIENCE, link::next_call(&link)).await??;
            link::send_outcome(&link, route!(&call, { ReadClock => Timestamp::now() })).await?;
        }
    }

    async fn serve_member(&self, caller: &mut Caller, responder: Responder<Confer>) -> Result<()> {
        let link = caller.accept(responder, &()).await?;
        let call = tokio::time::timeout(GREETING_PATIENCE, link::next_call(&link)).await??;
        // A change of role must not be cut off halfway when the caller leaves. Other work may be.
        let daemon = self.daemon.clone();
        let is_change = call.is::<Promise>() || call.is::<Equalize>();
        let answering = async move { switchover::answer(&daemon, &call).await };
        let work = async { if is_change { spawn_local(answering).await? } else { answering.await } };
        Ok(link::respond(&link, work, futures_util::stream::empty()).await?)
    }

    async fn serve_pool(&self, caller: &mut Caller, hello: &Call, ip: IpAddr) -> Result<()> {
        let worker = self.daemon.worker.borrow().clone();
        let worker = worker.context("it is no worker of a pool; set its POOL and WEIGHT, and restart it")?;
        let reception = Reception {
            switchboard: &self.switchboard,
            peer: ip.to_string(),
            bandwidth_limit: self.daemon.config().bandwidth_limit.now(),
        };
        worker.serve(caller, hello, reception).await
    }
}
