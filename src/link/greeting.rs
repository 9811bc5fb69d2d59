//! Dialling and answering: TCP, TLS, agreement on a version, and the hello.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

use super::calls::{CallError, await_answer, next_call, send_outcome};
use super::tls::PublicKey;
use super::{Keys, Link, Tunnel, dial};
use crate::config::Address;
use crate::wire::MAX_MESSAGE_BYTES;
use crate::wire::hello::{Greeter, MAX_GREETING_BYTES, Versions};
use crate::wire::request::{Call, Request, Responder};

/// How long a peer has for everything up to its hello.
pub const GREETING_PATIENCE: Duration = Duration::from_secs(10);
/// Bytes not yet on the wire that a socket may hold. More would only delay what comes next, and
/// strand more behind a slow stream.
const UNSENT_BYTES: u32 = 1 << 20;

/// Listens on one address, or on all of both families.
pub fn listen(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let open = |address: IpAddr| {
        let address = SocketAddr::new(address, port);
        Socket::new(Domain::for_address(address), Type::STREAM, None).map(|socket| (socket, address))
    };
    let (socket, address) = match address {
        Some(address) => open(address)?,
        None => open(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| open(Ipv4Addr::UNSPECIFIED.into()))?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

/// Readies a connection for a link.
pub fn tuned(stream: TcpStream) -> io::Result<OwnedFd> {
    stream.set_nodelay(true)?;
    // Notices a dead host where no heartbeats are sent.
    let probes = TcpKeepalive::new().with_time(GREETING_PATIENCE).with_interval(GREETING_PATIENCE / 2);
    SockRef::from(&stream).set_tcp_keepalive(&probes)?;
    SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES)?;
    // BBR keeps its rate under loss. The kernel may lack it, or allow it only to root, and status then says so.
    // A route's choice would override one that was made before the connection.
    let _ = SockRef::from(&stream).set_tcp_congestion(b"bbr");
    // A sender port is in the ephemeral range. This lets a listener bind one that we dialled from.
    SockRef::from(&stream).set_reuse_address(true)?;
    Ok(stream.into_std()?.into())
}

async fn check_version(link: &Link) -> io::Result<()> {
    let theirs: Versions = link.recv_message(MAX_GREETING_BYTES).await?;
    Versions::ours().check(&theirs).map_err(|refusal| io::Error::new(io::ErrorKind::Unsupported, refusal))
}

/// An authenticated connection whose hello has yet to be answered.
pub struct Caller {
    /// `None` once the hello was accepted.
    link: Option<Link>,
    pub key: Option<PublicKey>,
}

impl Caller {
    /// Replies to the hello, and hands over the connection.
    pub async fn accept<R: Request>(&mut self, responder: Responder<R>, reply: &R::Reply) -> io::Result<Link> {
        let link = self.link.take().ok_or_else(|| io::Error::other("the hello was answered already"))?;
        send_outcome(&link, Ok(responder.answer(reply))).await?;
        Ok(link)
    }

    pub fn is_accepted(&self) -> bool {
        self.link.is_none()
    }

    /// Tells the caller why its hello is refused, unless it was accepted.
    pub async fn refuse(self, cause: anyhow::Error) {
        if let Some(link) = self.link {
            // A caller that has left needs no reason.
            let _ = send_outcome(&link, Err(cause)).await;
        }
    }
}

/// Authenticates a caller and hears what it wants. Give this [`GREETING_PATIENCE`].
pub async fn answer(socket: OwnedFd, keys: &Keys) -> io::Result<(Caller, Call)> {
    let link = Link::handshake(socket, keys.answering()?).await?;
    link.send_message(&Versions::ours()).await?;
    if let Err(refusal) = check_version(&link).await {
        // Closing with the hello unread would reset the connection, and the caller might not learn our version.
        let _ = link.recv_delimited(MAX_MESSAGE_BYTES).await;
        return Err(refusal);
    }
    let hello = next_call(&link).await?;
    Ok((Caller { key: link.peer_key(), link: Some(link) }, hello))
}

#[derive(Clone)]
pub struct Dialer {
    pub address: Address,
    pub keys: tokio::sync::watch::Receiver<Arc<Keys>>,
    /// With this, the address only names the peer in messages.
    pub tunnel: Option<Tunnel>,
}

impl Dialer {
    /// For keys that never change.
    pub fn new(address: Address, keys: Arc<Keys>) -> Self {
        Self { address, keys: tokio::sync::watch::channel(keys).1, tunnel: None }
    }

    async fn connect(&self, port: u16) -> io::Result<OwnedFd> {
        if let Some(tunnel) = &self.tunnel {
            return tunnel.connect();
        }
        match dial::connect(&self.address.host, port).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Err(io::Error::new(error.kind(), "connection refused; start ptsd there, or check the port"))
            }
            Err(error) => Err(io::Error::new(error.kind(), format!("{error}; check the address and the route to it"))),
            Ok(stream) => tuned(stream),
        }
    }

    /// Connects, says hello and returns the reply. A refusal is an error.
    pub async fn call<R: Request<Service = Greeter>>(
        &self,
        port: u16,
        hello: &R,
        patience: Duration,
    ) -> io::Result<(Link, R::Reply)> {
        let link = self.say_hello(port, hello, patience, |_| {}).await?;
        let reply = hear_reply::<R>(&link).await?;
        Ok((link, reply))
    }

    /// Connects and says hello, which takes two round trips. The first thing to read is then [`hear_reply`].
    pub async fn say_hello(
        &self,
        port: u16,
        hello: &impl Request<Service = Greeter>,
        patience: Duration,
        on_connected: impl FnOnce(&OwnedFd),
    ) -> io::Result<Link> {
        let introduction = async {
            let socket = self.connect(port).await?;
            on_connected(&socket);
            let tls = self.keys.borrow().dialling()?;
            let link = Link::handshake(socket, tls).await?;
            link.send_message(&Versions::ours()).await?;
            link.send_message(&Call::new(hello)).await?;
            Ok(link)
        };
        tokio::time::timeout(patience, introduction).await.map_err(|_| no_answer())?
    }
}

fn no_answer() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "no answer; check the host, the network and any firewall")
}

/// Waits for the reply to a hello. A refusal is an error.
pub async fn hear_reply<R: Request<Service = Greeter>>(link: &Link) -> io::Result<R::Reply> {
    let hearing = async {
        check_version(link).await?;
        match await_answer(link, |_| Ok(())).await {
            Ok(answer) => Ok(answer.open::<R>()?),
            Err(CallError::Broken(error)) => Err(error),
            Err(CallError::Failed(cause)) => Err(io::Error::other(format!("refused: {cause}"))),
        }
    };
    tokio::time::timeout(GREETING_PATIENCE, hearing).await.map_err(|_| no_answer())?
}
