//! Answers copies outside a daemon, in a process that lives for one command. Touches the network and the disk.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::{RwLock, Semaphore};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::originals::Originals;
use super::places::Space;
use super::serve::Host;
use crate::config::{Config, SetKey};
use crate::engine::{Placement, Receivers, Switchboard};
use crate::link::{self, Caller, GREETING_PATIENCE, Keys};
use crate::wire::request::Call;

const MOST_HANDSHAKES: usize = 256;
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Guest {
    config: Config,
    keys: Keys,
    switchboard: Switchboard,
    receivers: Arc<Receivers>,
    handshakes: Semaphore,
    /// Shared by each running copy.
    at_work: RwLock<()>,
    originals: Option<Arc<Originals>>,
}

impl Guest {
    /// Serves whoever shows `key`.
    pub fn new(config: Config, key: SetKey, originals: Option<Arc<Originals>>) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            receivers: Arc::new(Receivers::new(&Placement::new(&config)?)),
            config,
            keys: Keys::new(&[key])?,
            switchboard: Switchboard::default(),
            handshakes: Semaphore::new(MOST_HANDSHAKES),
            at_work: RwLock::default(),
            originals,
        }))
    }

    /// Serves a connection that came through ssh or from this process, in a task of its own.
    pub fn welcome_tunnelled(self: &Rc<Self>, socket: OwnedFd) {
        let guest = self.clone();
        spawn_local(async move {
            let (caller, hello) = link::answer_tunnelled(socket).await?;
            guest.answer(caller, hello).await
        });
    }

    pub async fn accept_from(self: &Rc<Self>, listener: &TcpListener) -> Infallible {
        loop {
            match listener.accept().await.and_then(|(stream, _)| link::tuned(stream)) {
                Ok(socket) => drop(spawn_local(self.clone().authenticate(socket))),
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_PAUSE).await,
            }
        }
    }

    /// Returns when no copy is running.
    pub async fn until_idle(&self) {
        drop(self.at_work.write().await);
    }

    async fn authenticate(self: Rc<Self>, socket: OwnedFd) -> Result<()> {
        let turn = self.handshakes.try_acquire()?;
        let (caller, hello) = timeout(GREETING_PATIENCE, link::answer(socket, &self.keys)).await??;
        drop(turn);
        self.answer(caller, hello).await
    }

    async fn answer(&self, mut caller: Caller, hello: Call) -> Result<()> {
        if let Some((stream, responder)) = hello.open()? {
            return Ok(self.switchboard.connect(caller, stream, responder, !self.config.encryption).await?);
        }
        if let Err(error) = self.serve(&mut caller, &hello).await {
            caller.refuse(error).await;
        }
        Ok(())
    }

    async fn serve(&self, caller: &mut Caller, hello: &Call) -> Result<()> {
        let _at_work = self.at_work.read().await;
        let host = Host {
            space: Space::Anywhere,
            switchboard: &self.switchboard,
            receivers: self.receivers.clone(),
            protected: None,
            records: None,
            log: Arc::default(),
            cache: super::matches::users_cache(),
            own: None,
            originals: self.originals.clone(),
        };
        if let Some((push, responder)) = hello.open()? {
            host.serve_push(caller, push, responder, String::new()).await
        } else if let Some((pull, responder)) = hello.open()? {
            host.serve_pull(caller, pull, responder).await
        } else if let Some((push, responder)) = hello.open()? {
            host.serve_push_pipe(caller, push, responder).await
        } else if let Some((pull, responder)) = hello.open()? {
            host.serve_pull_pipe(caller, pull, responder).await
        } else {
            Err(hello.unknown().into())
        }
    }
}
