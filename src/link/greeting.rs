//! Dialling and answering: TCP, TLS, agreement on a version, and the hello.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::select_ok;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

use super::calls::{CallError, Response, await_answer, next_call, send_outcome, within};
use super::conversation::HEARTBEAT;
use super::tls::PublicKey;
use super::{Keys, Link, Tunnel, dial};
use crate::config::{Address, Recipient};
use crate::wire::MAX_MESSAGE_BYTES;
use crate::wire::hello::{Greeter, MAX_GREETING_BYTES, Versions};
use crate::wire::request::{Call, Request, Responder};

/// How long a peer has for everything up to its hello.
pub const GREETING_PATIENCE: Duration = Duration::from_secs(10);
/// How long a caller has for each message behind its hello.
const SEQUEL_PATIENCE: Duration = Duration::from_secs(60);
/// How long a caller that is turned away has to hear why.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(1);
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

    /// Reads a message that the caller has sent behind its hello.
    pub async fn hear<T: serde::de::DeserializeOwned>(&self) -> io::Result<T> {
        let link = self.link.as_ref().ok_or_else(|| io::Error::other("the hello was answered already"))?;
        within(Some(SEQUEL_PATIENCE), link.recv_message(MAX_MESSAGE_BYTES)).await
    }

    /// Keeps the caller from giving up while `work` finds the reply.
    pub async fn keep_waiting<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match (tokio::time::timeout(HEARTBEAT, &mut work).await, &self.link) {
                (Ok(done), _) => return Ok(done),
                (Err(_), Some(link)) => link.send_message(&Response::Working).await?,
                (Err(_), None) => {}
            }
        }
    }

    pub fn is_accepted(&self) -> bool {
        self.link.is_none()
    }

    /// Tells the caller why its hello is refused, unless it was accepted.
    pub async fn refuse(self, cause: anyhow::Error) {
        if let Some(link) = self.link {
            // A caller that has left needs no reason.
            let _ = send_outcome(&link, Err(cause)).await;
            await_hang_up(&link).await;
        }
    }
}

/// A caller may send more before it hears a refusal. Closing with that unread would reset the connection, and
/// the refusal could be lost.
async fn await_hang_up(link: &Link) {
    let discarding = async { while link.recv_delimited(MAX_MESSAGE_BYTES).await.is_ok() {} };
    let _ = tokio::time::timeout(REFUSAL_PATIENCE, discarding).await;
}

/// Authenticates a caller and hears what it wants. Give this [`GREETING_PATIENCE`].
pub async fn answer(socket: OwnedFd, keys: &Keys) -> io::Result<(Caller, Call)> {
    hear_hello(Link::handshake(socket, keys.answering()?).await?).await
}

/// Like [`answer`], for a caller that came through a tunnel. ssh has authenticated that caller, and encrypts.
pub async fn answer_tunnelled(socket: OwnedFd) -> io::Result<(Caller, Call)> {
    hear_hello(Link::local(socket)?).await
}

async fn hear_hello(link: Link) -> io::Result<(Caller, Call)> {
    link.send_message(&Versions::ours()).await?;
    if let Err(refusal) = check_version(&link).await {
        await_hang_up(&link).await;
        return Err(refusal);
    }
    let hello = next_call(&link).await?;
    Ok((Caller { key: link.peer_key(), link: Some(link) }, hello))
}

/// How a dialer gets to its peer.
#[derive(Clone, Default)]
pub enum Route {
    #[default]
    Direct,
    /// The peer is at the dialer's address or at `other_host`. The first to show the key is used from then on.
    Either { other_host: String, proven_host: Arc<OnceLock<String>> },
    /// The dialer's address only names the peer in messages.
    Tunnel(Tunnel),
}

#[derive(Clone)]
pub struct Dialer {
    pub address: Address,
    pub keys: tokio::sync::watch::Receiver<Arc<Keys>>,
    pub route: Route,
}

impl Dialer {
    /// For keys that never change.
    pub fn new(address: Address, keys: Arc<Keys>) -> Self {
        Self { address, keys: tokio::sync::watch::channel(keys).1, route: Route::Direct }
    }

    async fn connect(&self, port: u16, on_connected: &impl Fn(&OwnedFd)) -> io::Result<Link> {
        let (other_host, proven_host) = match &self.route {
            Route::Direct => return self.connect_to(&self.address.host, port, on_connected).await,
            Route::Tunnel(tunnel) => return Link::local(tunnel.connect()?),
            Route::Either { other_host, proven_host } => (other_host, proven_host),
        };
        let hosts = proven_host.get().map_or_else(|| vec![other_host, &self.address.host], |host| vec![host]);
        let attempt = async |host: &String| {
            let link = self.connect_to(host, port, on_connected).await?;
            proven_host.get_or_init(|| host.clone());
            io::Result::Ok(link)
        };
        Ok(select_ok(hosts.into_iter().map(|host| Box::pin(attempt(host)))).await?.0)
    }

    async fn connect_to(&self, host: &str, port: u16, on_connected: &impl Fn(&OwnedFd)) -> io::Result<Link> {
        let with_cure = |error: io::Error| match error.kind() {
            kind @ io::ErrorKind::ConnectionRefused => {
                io::Error::new(kind, "connection refused; start ptsd there, or check the port")
            }
            kind => io::Error::new(kind, format!("{error}; check the address and the route to it")),
        };
        let socket = tuned(dial::connect(host, port).await.map_err(with_cure)?)?;
        on_connected(&socket);
        let tls = self.keys.borrow().dialling()?;
        Link::handshake(socket, tls).await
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

    /// Like `call`, with whichever of the keys opens the recipient. Also returns a dialer that has that key.
    pub async fn call_recipient<R: Request<Service = Greeter>>(
        Recipient { address, dir }: &Recipient,
        keys: tokio::sync::watch::Receiver<Arc<Keys>>,
        hello: &R,
        patience: Duration,
    ) -> io::Result<(Self, Link, R::Reply)> {
        let held = keys.borrow().held_for(dir.as_ref());
        let other_dir = keys.borrow().some_held_dir().filter(|_| held.is_empty());
        let with_set_key = Self { address: address.clone(), keys, route: Route::Direct };
        for dialer in held.into_iter().map(|keys| Self::new(address.clone(), keys)).chain([with_set_key]) {
            match dialer.call(address.port, hello, patience).await {
                Err(error)
                    if error.kind() == io::ErrorKind::PermissionDenied && (dir.is_some() || other_dir.is_some()) => {}
                outcome => return outcome.map(|(link, reply)| (dialer, link, reply)),
            }
        }
        if let Some(other) = other_dir {
            let cause = format!(
                "it does not take this node's set key, and this node's granted key is for the directory {other}; if it is \
                 that collector, name it as {address}/{other}"
            );
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
        }
        let dir = dir.as_ref().map_or("", |dir| dir.as_str());
        let cause = format!(
            "the collector takes none of this node's keys, or has revoked it; run `pts grant {dir}` there, and give the \
             key to `ptsconfigure -init -key FILE -reload` here"
        );
        Err(io::Error::new(io::ErrorKind::PermissionDenied, cause))
    }

    /// Connects and says hello, which takes two round trips, or none in a tunnel. The first thing to read is then
    /// [`hear_reply`].
    pub async fn say_hello(
        &self,
        port: u16,
        hello: &impl Request<Service = Greeter>,
        patience: Duration,
        on_connected: impl Fn(&OwnedFd),
    ) -> io::Result<Link> {
        let introduction = async {
            let link = self.connect(port, &on_connected).await?;
            link.send_message(&Versions::ours()).await?;
            link.send_message(&Call::new(hello)).await?;
            Ok(link)
        };
        within(Some(patience), introduction).await
    }
}

/// Waits for the reply to a hello. A refusal is an error.
pub async fn hear_reply<R: Request<Service = Greeter>>(link: &Link) -> io::Result<R::Reply> {
    // ssh may still be waiting for the user's password.
    let patience = (!link.is_tunnelled()).then_some(GREETING_PATIENCE);
    within(patience, check_version(link)).await?;
    match await_answer(link, patience, |_| Ok(())).await {
        Ok(answer) => Ok(answer.open::<R>()?),
        Err(CallError::Broken(error)) => Err(error),
        Err(CallError::Failed(cause)) => Err(io::Error::other(format!("refused: {cause}"))),
    }
}

/// Lets a conversation begin before the reply to its hello. `on_reply` is called before any message is heard, and an
/// error from it ends the conversation.
pub fn defer_reply<R: Request<Service = Greeter> + 'static>(
    link: &mut Link,
    on_reply: impl FnOnce(io::Result<R::Reply>) -> io::Result<()> + 'static,
) {
    link.prelude = Some(Box::new(|link| Box::pin(async move { on_reply(hear_reply::<R>(link).await) })));
}
