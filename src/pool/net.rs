//! The real [`World`]: etcd or the embedded catalogue, and requests to workers over links that are kept for reuse.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::catalogue::{Embedded, Etcd};
use super::records::Id;
use super::requests::{Contact, Sources, WorkerService};
use super::world::World;
use crate::config::{CatalogueChoice, Config, Home, Invalid};
use crate::io::blocking;
use crate::link::{CallError, Dialer, Keys, Link, forward};
use crate::wire::hello::Greeter;
use crate::wire::request::{Answer, Call, Request, Update, request};

pub(super) const DIAL_PATIENCE: Duration = Duration::from_secs(4);
/// A worker that is at work says so every second.
const SILENCE_LIMIT: Duration = Duration::from_secs(8);
/// How long a worker may be alive and get nowhere.
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(120);
/// A worker that fetches from a stuck holder gives that holder up first, and so gets this much longer.
const FAILOVER_GRACE: Duration = Duration::from_secs(10);
/// A worker closes a connection that has been idle for twice this.
pub(super) const IDLE_LIFE: Duration = Duration::from_secs(30);

/// Opens a connection for requests to the pool.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CallPool {
    /// The id keeps a new shelf at an old address from answering for the old one.
    Worker(Id),
    /// The catalogue of a daemon with `POOL=embedded`.
    Catalogue,
}
request!(Greeter: CallPool => ());

#[derive(Clone)]
enum CatalogueRoute {
    Etcd(Arc<Etcd>),
    /// The catalogue is in this process.
    Embedded(Arc<Embedded>),
    /// The catalogue is in the daemon at this address.
    Daemon(String),
}

/// What any thread needs to make a [`Net`].
#[derive(Clone)]
pub struct Access {
    route: CatalogueRoute,
    keys: watch::Receiver<Arc<Keys>>,
}

impl Access {
    /// The daemon passes its embedded catalogue. A command reaches that catalogue through the daemon.
    pub fn new(
        home: &Home,
        config: &Config,
        keys: watch::Receiver<Arc<Keys>>,
        embedded: Option<Arc<Embedded>>,
    ) -> Result<Self> {
        let route = match (&config.pool.catalogue, embedded) {
            (None, _) => bail!(Invalid(format!(
                "{} belongs to no pool; set POOL=embedded, or POOL to etcd's URLs, with ptsconfigure",
                home.path().display()
            ))),
            (Some(CatalogueChoice::Etcd(urls)), _) => CatalogueRoute::Etcd(Etcd::new(home, &config.pool, urls)?.into()),
            (Some(CatalogueChoice::Embedded), Some(embedded)) => CatalogueRoute::Embedded(embedded),
            (Some(CatalogueChoice::Embedded), None) => CatalogueRoute::Daemon(config.advertised().to_string()),
        };
        Ok(Self { route, keys })
    }

    pub fn is_embedded(&self) -> bool {
        !matches!(self.route, CatalogueRoute::Etcd(_))
    }

    pub fn net(&self) -> Net {
        Net { access: self.clone(), links: Rc::default() }
    }
}

struct IdleLink {
    address: String,
    hello: CallPool,
    since: Instant,
    link: Link,
}

#[derive(Default)]
struct KnownLinks {
    idle: Vec<IdleLink>,
    /// When each address was last out of reach, if it has not answered since.
    failed_at: HashMap<String, Instant>,
}

/// One thread's connections.
#[derive(Clone)]
pub struct Net {
    pub access: Access,
    links: Rc<RefCell<KnownLinks>>,
}

pub(super) fn is_timeout(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
}

pub(super) fn stuck() -> String {
    format!("it has got nowhere for {} s; check its disk", STUCK_AFTER.as_secs())
}

/// Waits for an answer for as long as updates show that the worker is getting somewhere.
async fn exchange(link: &Link, call: &Call, on_update: &dyn Fn(Update)) -> Result<Answer, CallError> {
    let advanced_at = Cell::new(Instant::now());
    let watching = async {
        let patience = STUCK_AFTER + FAILOVER_GRACE;
        while advanced_at.get().elapsed() < patience {
            tokio::time::sleep_until((advanced_at.get() + patience).into()).await;
        }
    };
    let answering = forward(link, call, |update| {
        advanced_at.set(Instant::now());
        on_update(update);
        Ok(())
    });
    tokio::select! {
        answer = answering => answer,
        () = watching => Err(CallError::Failed(stuck())),
    }
}

impl Net {
    pub(super) fn dialer(&self, address: &str) -> io::Result<Dialer> {
        let address = address.parse().map_err(|cure: String| io::Error::other(cure))?;
        Ok(Dialer { address, keys: self.access.keys.clone(), route: Default::default() })
    }

    pub(super) fn note_reached(&self, address: &str) {
        self.links.borrow_mut().failed_at.remove(address);
    }

    pub(super) fn note_out_of_reach(&self, address: &str) {
        self.links.borrow_mut().failed_at.insert(address.into(), Instant::now());
    }

    /// Moves the holders that have lately been out of reach to the end.
    pub(super) fn prefer_reachable(&self, sources: &mut Sources) {
        let failed_at = &self.links.borrow().failed_at;
        sources
            .sort_by_key(|(holder, _)| failed_at.get(&holder.address).is_some_and(|then| then.elapsed() < IDLE_LIFE));
    }

    fn take_idle_link(&self, address: &str, hello: CallPool) -> Option<Link> {
        let idle = &mut self.links.borrow_mut().idle;
        idle.retain(|idle| idle.since.elapsed() < IDLE_LIFE);
        let index = idle.iter().rposition(|idle| idle.address == address && idle.hello == hello)?;
        Some(idle.remove(index).link)
    }

    async fn call_once(
        &self,
        address: &str,
        hello: CallPool,
        call: &Call,
        on_update: &dyn Fn(Update),
    ) -> Result<(Link, Answer), CallError> {
        if let Some(link) = self.take_idle_link(address, hello) {
            match exchange(&link, call, on_update).await {
                // The peer may only have restarted since this link was last used.
                Err(CallError::Broken(error)) if error.kind() != io::ErrorKind::TimedOut => {}
                answer => return Ok((link, answer?)),
            }
        }
        let link = self.dial(address, hello).await?;
        let answer = exchange(&link, call, on_update).await?;
        Ok((link, answer))
    }

    async fn dial(&self, address: &str, hello: CallPool) -> io::Result<Link> {
        let dialer = self.dialer(address)?;
        let (link, ()) = dialer.call(dialer.address.port, &hello, DIAL_PATIENCE).await?;
        Ok(link.with_patience(SILENCE_LIMIT))
    }

    fn keep_idle(&self, address: &str, hello: CallPool, link: Link) {
        self.links.borrow_mut().idle.push(IdleLink { address: address.into(), hello, since: Instant::now(), link });
    }

    /// Opens a link for a request that is to come, which spares that request three round trips.
    pub(super) async fn dial_ahead(self, worker: Contact) {
        let hello = CallPool::Worker(worker.id);
        if let Ok(link) = self.dial(&worker.address, hello).await {
            self.keep_idle(&worker.address, hello, link);
        }
    }

    async fn call(&self, address: &str, hello: CallPool, call: &Call, on_update: &dyn Fn(Update)) -> Result<Answer> {
        match self.call_once(address, hello, call, on_update).await {
            Ok((link, answer)) => {
                self.note_reached(address);
                self.keep_idle(address, hello, link);
                Ok(answer)
            }
            Err(CallError::Failed(cause)) => Err(anyhow!(cause)),
            Err(CallError::Broken(error)) => {
                self.note_out_of_reach(address);
                Err(error.into())
            }
        }
    }
}

impl World for Net {
    async fn call_catalogue(&self, call: Call) -> Result<Answer> {
        match self.access.route.clone() {
            CatalogueRoute::Etcd(etcd) => etcd.serve(&call).await,
            CatalogueRoute::Embedded(embedded) => blocking(move || embedded.serve(&call)).await,
            CatalogueRoute::Daemon(address) => {
                let answer = self.call(&address, CallPool::Catalogue, &call, &drop).await;
                answer.with_context(|| format!("the embedded catalogue of the ptsd at {address}"))
            }
        }
    }

    async fn ask_with_updates<R: Request<Service = WorkerService>>(
        &self,
        worker: &Contact,
        request: &R,
        on_update: &dyn Fn(R::Update),
    ) -> Result<R::Reply> {
        // An update only shows progress, so one that is malformed can be left out.
        let on_update = |update: Update| update.open::<R>().map_or((), on_update);
        let answer = self.call(&worker.address, CallPool::Worker(worker.id), &Call::new(request), &on_update).await;
        answer.and_then(|answer| Ok(answer.open::<R>()?)).with_context(|| worker.to_string())
    }

    fn fresh_id(&self) -> Id {
        Id(crate::config::random().expect("the kernel has random bytes"))
    }
}
