//! The real [`World`]: etcd or the embedded catalogue, and calls to workers over the engine's links.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::watch;

use super::catalogue::{Embedded, Etcd, Lease};
use super::channel::Channel;
use super::records::{Contents, CopyName, Id, SegmentId};
use super::requests::{Contact, Sources, WorkerService};
use super::world::World;
use crate::config::{Address, CatalogueChoice, Config, Home, Invalid};
use crate::io::blocking;
use crate::link::{Dialer, Keys};
use crate::wire::hello::Greeter;
use crate::wire::request::{Answer, Call, Request, request};
use crate::wire::{CHUNK_BYTES, decode, one_line};

const DIAL_PATIENCE: Duration = Duration::from_secs(4);
/// A worker that is at work says so every second.
const SILENCE_LIMIT: Duration = Duration::from_secs(8);
/// For one that says so, and gets nowhere.
const STUCK_AFTER: Duration = Duration::from_secs(120);
/// A worker closes a connection that has been idle for twice this.
pub(super) const IDLE_LIFE: Duration = Duration::from_secs(30);
/// A segment's bytes crowd the link, where TCP may hold one stream back for a while. And giving up costs all that was sent.
const SILENCE_LIMIT_IN_TRANSFER: Duration = Duration::from_secs(20);
/// The inventory of a worker with ten million copies.
const MOST_ANSWER_BYTES: usize = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(super) enum Envelope {
    /// To a daemon with `POOL=embedded`.
    Catalogue(Call),
    /// The id keeps a new disk at an old address from answering for the old one.
    Worker(Id, Task),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    Order(Call),
    /// After the answer come the copy's bytes.
    Read {
        copy: CopyName,
        bytes_per_second: Option<u64>,
    },
    /// After the answer the caller sends [`Piece`]s. A second answer says that the copy is durable.
    Store {
        intent: Id,
        segment: SegmentId,
        /// The caller's. The worker renews it too, because the caller's renewals queue behind its data.
        lease: Lease,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Piece {
    /// So many bytes of the segment follow.
    Bytes(u32),
    /// The caller is alive, and has nothing to send yet.
    Pause,
    End(Contents),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Utterance {
    /// With the bytes that it has got through since it last said.
    Working(u64),
    /// A piece of the encoded result.
    More(Vec<u8>),
    Last(Vec<u8>),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct CallPool;
request!(Greeter: CallPool => ());

/// Under a limit, a block is at most a second's worth.
pub(super) fn block_bytes(bytes_per_second: Option<u64>) -> u64 {
    bytes_per_second.unwrap_or(u64::MAX).clamp(1, CHUNK_BYTES)
}

#[derive(Clone)]
enum Route {
    Etcd(Arc<Etcd>),
    /// The catalogue is in this process.
    Embedded(Arc<Embedded>),
    Daemon(String),
}

/// What any thread needs to make a [`Net`].
#[derive(Clone)]
pub struct Access {
    route: Route,
    keys: watch::Receiver<Arc<Keys>>,
}

impl Access {
    /// The daemon passes its embedded catalogue. A command reaches that through the daemon.
    pub fn new(
        home: &Home,
        config: &Config,
        keys: watch::Receiver<Arc<Keys>>,
        embedded: Option<Arc<Embedded>>,
    ) -> Result<Self> {
        let route = match &config.pool.catalogue {
            None => bail!(Invalid(format!(
                "{} belongs to no pool; set POOL=embedded, or POOL to etcd's URLs, with ptsconfigure",
                home.path().display()
            ))),
            Some(CatalogueChoice::Etcd(urls)) => Route::Etcd(Etcd::new(home, &config.pool, urls)?.into()),
            Some(CatalogueChoice::Embedded) => {
                embedded.map_or_else(|| Route::Daemon(config.advertised().to_string()), Route::Embedded)
            }
        };
        Ok(Self { route, keys })
    }

    pub fn is_embedded(&self) -> bool {
        !matches!(self.route, Route::Etcd(_))
    }

    pub fn net(&self) -> Net {
        Net { access: self.clone(), peers: Rc::default() }
    }
}

#[derive(Default)]
struct Peer {
    idle: Vec<(Instant, Channel)>,
    failed_at: Option<Instant>,
}

/// One thread's connections.
#[derive(Clone)]
pub struct Net {
    pub access: Access,
    peers: Rc<RefCell<HashMap<String, Peer>>>,
}

/// Waits for a worker's answer. `advanced_at` is when the worker last got anywhere, or had nothing to get on with.
pub(super) async fn hear<T: DeserializeOwned>(
    channel: &Channel,
    advanced_at: &Cell<Instant>,
    on_progress: &dyn Fn(u64),
) -> Result<T> {
    let mut bytes = Vec::new();
    loop {
        match channel.receive().await? {
            Utterance::Working(0) => ensure!(
                advanced_at.get().elapsed() < STUCK_AFTER,
                "it has got nowhere for {} s; check its disk",
                STUCK_AFTER.as_secs()
            ),
            Utterance::Working(done) => {
                advanced_at.set(Instant::now());
                on_progress(done);
            }
            Utterance::More(_) if bytes.len() > MOST_ANSWER_BYTES => bail!("its answer is too long"),
            Utterance::More(more) => bytes.extend(more),
            Utterance::Last(last) => return Ok(decode(&[bytes, last].concat())?),
            Utterance::Failed(cause) => bail!("{}", one_line(&cause)),
        }
    }
}

impl Net {
    fn with_peer<T>(&self, address: &str, work: impl FnOnce(&mut Peer) -> T) -> T {
        work(self.peers.borrow_mut().entry(address.into()).or_default())
    }

    /// For a channel on which the last exchange is complete.
    pub(super) fn keep(&self, address: &str, mut channel: Channel) {
        channel.patience = SILENCE_LIMIT;
        self.peers
            .borrow_mut()
            .values_mut()
            .for_each(|peer| peer.idle.retain(|(since, _)| since.elapsed() < IDLE_LIFE));
        self.with_peer(address, |peer| peer.idle.push((Instant::now(), channel)));
    }

    /// The same sources, with those last that have lately been out of reach.
    pub(super) fn by_promise(&self, sources: &Sources) -> Sources {
        let mut sources = sources.clone();
        sources.sort_by_key(|(contact, _)| {
            self.with_peer(&contact.address, |peer| peer.failed_at.is_some_and(|then| then.elapsed() < IDLE_LIFE))
        });
        sources
    }

    async fn dial(&self, address: &str) -> Result<Channel> {
        let address: Address = address.parse().map_err(|cure: String| anyhow!(cure))?;
        let dialer = Dialer { address, keys: self.access.keys.clone(), tunnel: None };
        let (link, _) = dialer.call(dialer.address.port, &CallPool, DIAL_PATIENCE).await?;
        Ok(Channel::new(link.park(), Arc::default(), SILENCE_LIMIT)?)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        address: &str,
        call: &Envelope,
        on_progress: &dyn Fn(u64),
    ) -> Result<(Channel, T)> {
        let exchange = async |channel: Channel| {
            channel.send(call).await?;
            hear(&channel, &Cell::new(Instant::now()), on_progress).await.map(|answer| (channel, answer))
        };
        let kind = |outcome: &Result<_>| {
            outcome.as_ref().err().and_then(|error| Some(error.downcast_ref::<io::Error>()?.kind()))
        };
        let idle = self.with_peer(address, |peer| peer.idle.pop()).filter(|(since, _)| since.elapsed() < IDLE_LIFE);
        let mut outcome = match idle {
            Some((_, channel)) => Some(exchange(channel).await),
            None => None,
        };
        // It may only have restarted since.
        outcome.take_if(|outcome| kind(outcome).is_some_and(|kind| kind != io::ErrorKind::TimedOut));
        let outcome = match outcome {
            Some(outcome) => outcome,
            None => async { exchange(self.dial(address).await?).await }.await,
        };
        self.with_peer(address, |peer| peer.failed_at = kind(&outcome).map(|_| Instant::now()));
        outcome
    }

    pub(super) async fn begin(&self, worker: &Contact, task: Task) -> Result<Channel> {
        let called = self.call::<()>(&worker.address, &Envelope::Worker(worker.id, task), &drop).await;
        let (mut channel, ()) = called.with_context(|| worker.to_string())?;
        channel.patience = SILENCE_LIMIT_IN_TRANSFER;
        Ok(channel)
    }

    /// The copy's bytes are next on the channel.
    pub(super) async fn read(
        &self,
        worker: &Contact,
        copy: CopyName,
        bytes_per_second: Option<u64>,
    ) -> Result<Channel> {
        self.begin(worker, Task::Read { copy, bytes_per_second }).await
    }
}

impl World for Net {
    async fn call_catalogue(&self, request: Call) -> Result<Answer> {
        match self.access.route.clone() {
            Route::Etcd(etcd) => etcd.serve(&request).await,
            Route::Embedded(embedded) => blocking(move || embedded.serve(&request)).await,
            Route::Daemon(address) => {
                let called = self.call(&address, &Envelope::Catalogue(request), &drop).await;
                let (channel, response) =
                    called.with_context(|| format!("the embedded catalogue of the ptsd at {address}"))?;
                self.keep(&address, channel);
                Ok(response)
            }
        }
    }

    async fn ask_with_updates<R: Request<Service = WorkerService>>(
        &self,
        worker: &Contact,
        request: &R,
        on_update: &dyn Fn(R::Update),
    ) -> Result<R::Reply> {
        let on_progress = &|bytes: u64| decode(&crate::wire::encode(&bytes)).into_iter().for_each(on_update);
        let call = Envelope::Worker(worker.id, Task::Order(Call::new(request)));
        let (channel, report): (_, Answer) =
            self.call(&worker.address, &call, on_progress).await.with_context(|| worker.to_string())?;
        self.keep(&worker.address, channel);
        Ok(report.open::<R>()?)
    }

    fn fresh_id(&self) -> Id {
        Id(crate::config::random().expect("the kernel has random bytes"))
    }
}
