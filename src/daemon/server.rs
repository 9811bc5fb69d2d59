//! Answers calls on `PORT` and the sender ports, and hands each to the session that it is for.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_local;

use super::listener::{Listener, Service};
use super::{Daemon, open_data_dir};
use crate::copy::{Host, Space};
use crate::engine::{End, Switchboard};
use crate::link::{self, Caller, GREETING_PATIENCE, PublicKey};
use crate::pool::worker::Reception;
use crate::replication::requests::Replicate;
use crate::replication::subordinate::{Following, open_volumes};
use crate::store::{KnownVolumes, Refilled};
use crate::wire::copy::{Pull, Push};
use crate::wire::hello::{AttachStream, MAX_STREAMS, Node, OpenPorts, Probe, ProbeReport, ReadClock, Token};
use crate::wire::request::{Call, Responder, route};
use crate::wire::{Timestamp, printable};

/// Beyond this many callers who have not yet shown a key, the one who has waited longest is cut
/// off. An honest handshake takes two round trips, so a flood of idle ones cannot keep it out.
const MOST_STRANGERS: usize = 256;
const MOST_COPIES: usize = 64;
/// Strangers must not be able to fill the log.
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);

pub const SERVICE: Service = Service {
    answer: |daemon, stream, caller| drop(spawn_local(answer(daemon, stream, caller))),
    params: ["LISTEN", "PORT"],
};

pub struct Server {
    switchboard: Switchboard,
    copies: Semaphore,
    /// The master's session, and the sender ports that stay open for it.
    replication: RefCell<Option<(Token, Vec<Rc<Listener>>)>>,
    ports: RefCell<HashMap<u16, Weak<Listener>>>,
    /// Dropping a sender cuts that caller off.
    strangers: RefCell<BTreeMap<u64, oneshot::Sender<()>>>,
    calls: Cell<u64>,
    /// Tells this process from any other.
    token: Token,
    last_complaint: Cell<Option<Instant>>,
}

impl Server {
    pub fn new() -> Result<Self> {
        Ok(Self {
            switchboard: Switchboard::default(),
            copies: Semaphore::new(MOST_COPIES),
            replication: RefCell::default(),
            ports: RefCell::default(),
            strangers: RefCell::default(),
            calls: Cell::default(),
            token: crate::config::random()?,
            last_complaint: Cell::default(),
        })
    }

    fn complain(&self, caller: SocketAddr, why: impl std::fmt::Display) {
        if self.last_complaint.get().is_none_or(|last| last.elapsed() >= COMPLAIN_EVERY) {
            self.last_complaint.set(Some(Instant::now()));
            tracing::warn!("refused a call from {}: {why}", caller.ip().to_canonical());
        }
    }
}

async fn authenticate(daemon: &Daemon, stream: TcpStream) -> Result<(Caller, Call)> {
    let (server, keys) = (&daemon.server, daemon.keys.borrow().clone());
    let (call, (stay, cut_off)) = (server.calls.replace(server.calls.get() + 1), oneshot::channel());
    server.strangers.borrow_mut().insert(call, stay);
    if server.strangers.borrow().len() > MOST_STRANGERS {
        server.strangers.borrow_mut().pop_first();
    }
    let socket = link::tuned(stream);
    let greeted = tokio::select! {
        greeted = async { link::answer(socket?, &keys).await } => greeted.map_err(Into::into),
        () = tokio::time::sleep(GREETING_PATIENCE) => Err(anyhow!("its handshake did not end")),
        _ = cut_off => Err(anyhow!("too many handshakes are unfinished")),
    };
    server.strangers.borrow_mut().remove(&call);
    greeted
}

async fn answer(daemon: Rc<Daemon>, stream: TcpStream, address: SocketAddr) {
    let (mut caller, hello) = match authenticate(&daemon, stream).await {
        Ok(greeted) => greeted,
        Err(error) => {
            // Only another pts has a wrong key or another protocol. A port scan is no trouble of ours.
            let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
            if matches!(kind, Some(ErrorKind::PermissionDenied | ErrorKind::Unsupported)) {
                let cause = format!("a call from {} was refused: {error}", address.ip().to_canonical());
                daemon.subordinate.troubles.note_refusal(cause);
            }
            return daemon.server.complain(address, error);
        }
    };
    if let Ok(Some((stream, responder))) = hello.open() {
        return attach(&daemon, caller, stream, responder).await;
    }
    if let Err(error) = serve(&daemon, &mut caller, &hello, address).await
        && !caller.is_accepted()
    {
        daemon.server.complain(address, format_args!("{error:#}"));
        caller.refuse(error).await;
    }
}

/// Hands the connection to whatever its hello is for.
async fn serve(daemon: &Rc<Daemon>, caller: &mut Caller, hello: &Call, address: SocketAddr) -> Result<()> {
    if let Some((request, responder)) = hello.open()? {
        replicate(daemon, caller, request, responder).await
    } else if let Some((OpenPorts { session, count }, responder)) = hello.open()? {
        caller.accept(responder, &open_ports(daemon, &session, count)?).await?;
        Ok(())
    } else if let Some((request, responder)) = hello.open()? {
        probe(daemon, caller, request, responder).await
    } else if hello.is::<Push>() || hello.is::<Pull>() {
        serve_copy(daemon, caller, hello, address).await
    } else {
        serve_pool(daemon, caller, hello, address).await
    }
}

fn refuse_if_master(daemon: &Daemon, caller: &Node) -> Result<()> {
    if daemon.is_master() {
        let own = daemon.node.borrow();
        let advice = Following::load(&daemon.home).unwrap_or_default().advice_between_masters(&own, caller);
        bail!("{} is a master itself and takes no replication; {advice}", own.name);
    }
    Ok(())
}

async fn replicate(
    daemon: &Rc<Daemon>,
    caller: &mut Caller,
    Replicate { master, via, runs }: Replicate,
    responder: Responder<Replicate>,
) -> Result<()> {
    let node = daemon.node.borrow().clone();
    let name = printable(&master.name);
    refuse_if_master(daemon, &master)?;
    let (token, data_dir) = (crate::config::random()?, daemon.home.data_dir(&daemon.config.borrow()));
    let note_refusal =
        |error: &_| daemon.subordinate.troubles.note_refusal(format!("the master {name} was refused: {error:#}"));
    let receivers = daemon.receivers.borrow().clone();
    let admitted =
        daemon.subordinate.admit(&master, via, &runs, &data_dir, receivers).await.inspect_err(note_refusal)?;
    let key_withdrawn = key_withdrawn(daemon, caller.key.clone());
    let _listed = daemon.server.switchboard.list(token, End::Sink(admitted.sink.clone()));
    daemon.server.replication.replace(Some((token, Vec::new())));
    tracing::info!("master {name} connected");
    let ended = admitted.serve(caller, responder, node, token, key_withdrawn).await;
    tracing::info!("the session with master {name} ended: {ended:#}");
    daemon.server.replication.borrow_mut().take_if(|(session, _)| *session == token);
    Ok(())
}

/// Those of the first `count` that can be opened. They stay open while anyone holds them.
fn sender_ports(daemon: &Rc<Daemon>, count: u8) -> (Vec<u8>, Vec<Rc<Listener>>) {
    let (address, base) = (daemon.config.borrow().listen, daemon.config.borrow().port);
    let open = |number: u8| {
        let port = base.checked_add(number.into())?;
        let known = daemon.server.ports.borrow().get(&port).and_then(Weak::upgrade);
        let complain =
            |error: &_| tracing::warn!("stream {number} will use port {base}: cannot listen on {port}: {error}");
        let listener =
            known.or_else(|| SERVICE.open(daemon, (address, port)).inspect_err(complain).ok().map(Rc::new))?;
        daemon.server.ports.borrow_mut().insert(port, Rc::downgrade(&listener));
        Some((number, listener))
    };
    (1..=count.min(MAX_STREAMS)).filter_map(open).unzip()
}

/// The free bytes for this master's files, or why it would be refused.
fn room_for(daemon: &Daemon, caller: &Node) -> Result<u64> {
    refuse_if_master(daemon, caller)?;
    Following::load(&daemon.home)?.admit(caller)?;
    let tree = open_data_dir(&daemon.home, &daemon.home.data_dir(&daemon.config.borrow()))?;
    KnownVolumes::load(&daemon.home, Refilled::DataDir, tree.location())?.check()?;
    let cure = "give that to ptsd's user, and under systemd add it to ReadWritePaths";
    rustix::fs::access(tree.location(), rustix::fs::Access::WRITE_OK)
        .map_err(|error| anyhow!("it cannot write in its DATA_DIR: {error}; {cure}"))?;
    Ok(tree.space()?.0)
}

async fn probe(daemon: &Rc<Daemon>, caller: &mut Caller, probe: Probe, responder: Responder<Probe>) -> Result<()> {
    let (open_ports, _listeners) = sender_ports(daemon, probe.ports);
    let free_bytes = room_for(daemon, &probe.caller);
    let report = ProbeReport {
        name: daemon.node.borrow().name.clone(),
        objection: free_bytes.as_ref().err().map(|error| format!("{error:#}")),
        process: daemon.server.token,
        open_ports,
        free_bytes: free_bytes.unwrap_or(0),
        receive_buffer_bytes: crate::io::sys::sysctl("net/ipv4/tcp_rmem", 2).unwrap_or(0),
    };
    let link = caller.accept(responder, &report).await?;
    loop {
        let call = tokio::time::timeout(GREETING_PATIENCE, link::next_call(&link)).await??;
        link::send_outcome(&link, route!(&call, { ReadClock => Timestamp::now() })).await?;
    }
}

fn open_ports(daemon: &Rc<Daemon>, token: &Token, count: u8) -> Result<Vec<u8>> {
    if daemon.server.replication.borrow().as_ref().is_none_or(|(session, _)| session != token) {
        bail!("the session is not known here");
    }
    let (numbers, listeners) = sender_ports(daemon, count);
    daemon.server.replication.replace(Some((*token, listeners)));
    Ok(numbers)
}

async fn serve_copy(daemon: &Daemon, caller: &mut Caller, hello: &Call, address: SocketAddr) -> Result<()> {
    let _turn = daemon
        .server
        .copies
        .try_acquire()
        .map_err(|_| anyhow!("it is serving {MOST_COPIES} copies already; try again later"))?;
    let config = daemon.config.borrow().clone();
    let tree = open_data_dir(&daemon.home, &daemon.home.data_dir(&config))?;
    let is_guarded = hello.is::<Push>() && !daemon.is_master() && daemon.subordinate.has_followed();
    if is_guarded {
        open_volumes(&daemon.home, tree.location())?;
    }
    let protected = if is_guarded { Some(daemon.subordinate.ledger().await?) } else { None };
    let (receivers, log) = (daemon.receivers.borrow().clone(), daemon.subordinate.log.clone());
    let host = Host {
        space: Space::Confined(tree),
        switchboard: &daemon.server.switchboard,
        receivers,
        protected,
        log,
        own: Some(config),
    };
    let key_withdrawn = key_withdrawn(daemon, caller.key.clone());
    let serving = async {
        if let Some((push, responder)) = hello.open()? {
            host.serve_push(caller, push, responder, address.ip().to_canonical().to_string()).await
        } else if let Some((pull, responder)) = hello.open()? {
            host.serve_pull(caller, pull, responder).await
        } else {
            Err(hello.unknown().into())
        }
    };
    tokio::select! {
        served = serving => served,
        () = key_withdrawn => bail!("its key was withdrawn"),
    }
}

async fn serve_pool(daemon: &Daemon, caller: &mut Caller, hello: &Call, address: SocketAddr) -> Result<()> {
    let Some(role) = daemon.pool.borrow().clone() else {
        bail!("it is no worker of a pool; set its POOL and WEIGHT, and restart it")
    };
    let reception = Reception {
        switchboard: &daemon.server.switchboard,
        peer: address.ip().to_canonical().to_string(),
        bandwidth_limit: daemon.config.borrow().bandwidth_limit,
    };
    let key_withdrawn = key_withdrawn(daemon, caller.key.clone());
    tokio::select! {
        served = role.serve(caller, hello, reception) => served,
        () = key_withdrawn => bail!("its key was withdrawn"),
    }
}

async fn key_withdrawn(daemon: &Daemon, key: Option<PublicKey>) {
    let _ = daemon.keys.subscribe().wait_for(|keys| key.as_ref().is_none_or(|key| !keys.accepts(key))).await;
}

async fn attach(daemon: &Daemon, caller: Caller, hello: AttachStream, responder: Responder<AttachStream>) {
    let (number, may_be_clear) = (hello.number, !daemon.config.borrow().encryption);
    let ended = daemon.server.switchboard.connect(caller, hello, responder, may_be_clear).await;
    if let Some(error) = ended.err().filter(|error| error.kind() == ErrorKind::InvalidData) {
        tracing::warn!("dropped stream {number}, whose frames will be sent again: {error}");
    }
}
