//! Answers calls on `PORT` and the sender ports, and hands each to the session that it is for.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{JoinHandle, spawn_local};

use super::{Daemon, open_data_dir};
use crate::copy::{self, Host, Space};
use crate::engine::{End, Switchboard};
use crate::link::{self, GREETING_PATIENCE, Link, PublicKey};
use crate::wire::copy::Request;
use crate::wire::hello::{Hello, MAX_STREAMS, Node, Reply, StreamHello, Token};
use crate::wire::printable;

/// Beyond this many callers who have not yet shown a key, the one who has waited longest is cut
/// off. An honest handshake takes two round trips, so a flood of idle ones cannot keep it out.
const MOST_STRANGERS: usize = 256;
const MOST_COPIES: usize = 64;
/// Strangers must not be able to fill the log.
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);

pub struct Listener {
    address: (Option<IpAddr>, u16),
    accepting: JoinHandle<()>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

impl Listener {
    fn open(daemon: &Rc<Daemon>, address: Option<IpAddr>, port: u16) -> std::io::Result<Self> {
        Ok(Self {
            address: (address, port),
            accepting: spawn_local(accept(daemon.clone(), link::listen(address, port)?)),
        })
    }

    /// Moves the main listener. If the new address is refused, it stays where it was.
    pub(super) async fn rebind(
        current: &mut Option<Self>,
        daemon: &Rc<Daemon>,
        address: Option<IpAddr>,
        port: u16,
    ) -> Result<()> {
        let old = current.as_ref().map(|listener| listener.address);
        if old == Some((address, port)) {
            return Ok(());
        }
        // The same port on a wider or narrower address would collide with our own socket.
        if let Some(mut listener) = current.take_if(|listener| listener.address.1 == port) {
            listener.accepting.abort();
            let _ = (&mut listener.accepting).await;
        }
        let error = match Self::open(daemon, address, port) {
            Ok(listener) => {
                *current = Some(listener);
                return Ok(());
            }
            Err(error) => error,
        };
        if let (None, Some((address, port))) = (&current, old) {
            *current = Self::open(daemon, address, port).ok();
        }
        Err(match (error.kind(), address) {
            (ErrorKind::AddrInUse, _) => anyhow!(
                "port {port} is already in use; stop what uses it, or choose another with `ptsconfigure -param PORT=...`"
            ),
            (ErrorKind::AddrNotAvailable, Some(address)) => anyhow!(
                "LISTEN={address} is not an address of this host; correct it, or clear it with `ptsconfigure -param LISTEN=`"
            ),
            _ => anyhow!("cannot listen on port {port}: {error}; choose another with `ptsconfigure -param PORT=...`"),
        })
    }
}

pub struct Server {
    switchboard: Switchboard,
    copies: Semaphore,
    /// The master's session, and the sender ports that stay open for it.
    replication: RefCell<Option<(Token, Vec<Rc<Listener>>)>>,
    ports: RefCell<HashMap<u16, Weak<Listener>>>,
    /// Dropping a sender cuts that caller off.
    strangers: RefCell<BTreeMap<u64, oneshot::Sender<()>>>,
    calls: Cell<u64>,
    last_complaint: Cell<Option<Instant>>,
}

impl Server {
    pub fn new() -> Self {
        let (switchboard, replication, ports, strangers, calls, last_complaint) = Default::default();
        Self { switchboard, copies: Semaphore::new(MOST_COPIES), replication, ports, strangers, calls, last_complaint }
    }
    fn complain(&self, caller: SocketAddr, why: impl std::fmt::Display) {
        if self.last_complaint.get().is_none_or(|last| last.elapsed() >= COMPLAIN_EVERY) {
            self.last_complaint.set(Some(Instant::now()));
            tracing::warn!("refused a call from {}: {why}", caller.ip().to_canonical());
        }
    }
}

async fn accept(daemon: Rc<Daemon>, listener: TcpListener) {
    loop {
        match listener.accept().await {
            Ok((stream, caller)) => drop(spawn_local(answer(daemon.clone(), stream, caller))),
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
        tokio::task::yield_now().await;
    }
}

async fn authenticate(daemon: &Daemon, stream: TcpStream) -> Result<(Link, Hello)> {
    let (server, keys) = (&daemon.server, daemon.keys.borrow().clone());
    let (call, (stay, cut_off)) = (server.calls.replace(server.calls.get() + 1), oneshot::channel());
    server.strangers.borrow_mut().insert(call, stay);
    if server.strangers.borrow().len() > MOST_STRANGERS {
        server.strangers.borrow_mut().pop_first();
    }
    let greeted = tokio::select! {
        greeted = link::answer(stream, &keys) => greeted.map_err(Into::into),
        () = tokio::time::sleep(GREETING_PATIENCE) => Err(anyhow!("its handshake did not end")),
        _ = cut_off => Err(anyhow!("too many handshakes are unfinished")),
    };
    server.strangers.borrow_mut().remove(&call);
    greeted
}

async fn answer(daemon: Rc<Daemon>, stream: TcpStream, caller: SocketAddr) {
    let (link, hello) = match authenticate(&daemon, stream).await {
        Ok(greeted) => greeted,
        Err(error) => return daemon.server.complain(caller, error),
    };
    // The link is still here if the call was refused.
    let mut link = Some(link);
    let served = match hello {
        Hello::Replicate { master, via } => replicate(&daemon, &mut link, master, via).await,
        Hello::Ports { session, count } => open_ports(&daemon, &mut link, &session, count).await,
        Hello::Copy { session, request } => serve_copy(&daemon, &mut link, session, request, caller).await,
        Hello::Stream(hello) => {
            if let Some(link) = link {
                attach(&daemon, link, hello).await;
            }
            return;
        }
    };
    if let (Err(error), Some(link)) = (served, link) {
        daemon.server.complain(caller, format_args!("{error:#}"));
        let _ = link.send_message(&Reply::Refused(format!("{error:#}"))).await;
    }
}

async fn replicate(daemon: &Rc<Daemon>, link: &mut Option<Link>, master: Node, via: String) -> Result<()> {
    let node = daemon.node.borrow().clone();
    let name = printable(&master.name);
    if daemon.is_master() {
        bail!(
            "{} is a master itself and takes no replication; to make it step down, run `pts follow {name}` on it",
            node.name
        );
    }
    let (token, data_dir) = (crate::config::random()?, daemon.home.data_dir(&daemon.config.borrow()));
    let admitted = daemon.subordinate.admit(&master, via, &data_dir).await?;
    let Some(link) = link.take() else { return Ok(()) };
    let key_withdrawn = key_withdrawn(daemon, link.peer_key());
    let _listed =
        daemon.server.switchboard.list(token, End::Sink(admitted.sink.clone(), daemon.receivers.borrow().clone()));
    daemon.server.replication.replace(Some((token, Vec::new())));
    tracing::info!("master {name} connected");
    let ended = admitted.serve(link, node, token, key_withdrawn).await;
    tracing::info!("the session with master {name} ended: {ended:#}");
    daemon.server.replication.borrow_mut().take_if(|(session, _)| *session == token);
    Ok(())
}

async fn open_ports(daemon: &Rc<Daemon>, link: &mut Option<Link>, token: &Token, count: u8) -> Result<()> {
    if daemon.server.replication.borrow().as_ref().is_none_or(|(session, _)| session != token) {
        bail!("the session is not known here");
    }
    let (address, base) = (daemon.config.borrow().listen, daemon.config.borrow().port);
    let open = |number: u8| {
        let port = base.checked_add(number.into())?;
        let known = daemon.server.ports.borrow().get(&port).and_then(Weak::upgrade);
        let complain =
            |error: &_| tracing::warn!("stream {number} will use port {base}: cannot listen on {port}: {error}");
        let listener =
            known.or_else(|| Listener::open(daemon, address, port).inspect_err(complain).ok().map(Rc::new))?;
        daemon.server.ports.borrow_mut().insert(port, Rc::downgrade(&listener));
        Some((number, listener))
    };
    let (numbers, listeners) = (1..=count.min(MAX_STREAMS)).filter_map(open).unzip();
    daemon.server.replication.replace(Some((*token, listeners)));
    if let Some(link) = link.take() {
        link.send_message(&Reply::Ports(numbers)).await?;
    }
    Ok(())
}

async fn serve_copy(
    daemon: &Daemon,
    link: &mut Option<Link>,
    session: Token,
    request: Request,
    caller: SocketAddr,
) -> Result<()> {
    let _turn = daemon
        .server
        .copies
        .try_acquire()
        .map_err(|_| anyhow!("it is serving {MOST_COPIES} copies already; try again later"))?;
    let config = daemon.config.borrow().clone();
    let tree = open_data_dir(&daemon.home, &daemon.home.data_dir(&config))?;
    let is_guarded =
        matches!(request, Request::Push { .. }) && !daemon.is_master() && daemon.subordinate.has_followed();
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
    let key_withdrawn = key_withdrawn(daemon, link.as_ref().and_then(Link::peer_key));
    tokio::select! {
        served = copy::serve(host, link, session, request, caller.ip().to_canonical().to_string()) => served,
        () = key_withdrawn => bail!("its key was withdrawn"),
    }
}

async fn key_withdrawn(daemon: &Daemon, key: Option<PublicKey>) {
    let _ = daemon.keys.subscribe().wait_for(|keys| key.as_ref().is_none_or(|key| !keys.accepts(key))).await;
}

async fn attach(daemon: &Daemon, link: Link, hello: StreamHello) {
    let (number, may_be_clear) = (hello.number, !daemon.config.borrow().encryption);
    let ended = daemon.server.switchboard.connect(link, hello, may_be_clear).await;
    if let Some(error) = ended.err().filter(|error| error.kind() == ErrorKind::InvalidData) {
        tracing::warn!("dropped stream {number}, whose frames will be sent again: {error}");
    }
}
