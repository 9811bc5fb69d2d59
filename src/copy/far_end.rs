//! The process that ssh starts for a copy. It hears a one-time key on its input, names a port on
//! its output, and then serves whoever shows that key: on the port, or through those two pipes.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{RwLock, Semaphore};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::places::Space;
use super::serve::Host;
use crate::config::{Config, SetKey};
use crate::engine::{Placement, Receivers, Switchboard};
use crate::link::{self, Caller, GREETING_PATIENCE, Keys, Tunnel};
use crate::wire::hello::{Probe, ProbeReport};
use crate::wire::request::Call;

/// What comes before the [`FarEndPort`] on its line. A login script may print anything earlier.
pub(super) const MARKER: &str = "pts-far-end ";
pub(super) const MOST_LINE_BYTES: u64 = 1 << 20;
const MOST_HANDSHAKES: usize = 256;
/// How long the copy has to tidy up once ssh is gone.
pub(super) const FAREWELL: Duration = Duration::from_secs(10);

/// One line of JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    pub key: [u8; 32],
    pub params: String,
    /// 0 for any.
    pub port: u16,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FarEndPort {
    /// The address at which ssh arrived.
    pub address: Option<IpAddr>,
    pub port: Result<u16, String>,
}

struct FarEnd {
    config: Config,
    keys: Keys,
    switchboard: Switchboard,
    receivers: Arc<Receivers>,
    handshakes: Semaphore,
    /// Shared by each running copy.
    at_work: RwLock<()>,
}

impl FarEnd {
    async fn answer(self: Rc<Self>, socket: OwnedFd) -> Result<()> {
        let turn = self.handshakes.try_acquire()?;
        let (mut caller, hello) = timeout(GREETING_PATIENCE, link::answer(socket, &self.keys)).await??;
        drop(turn);
        if let Some((stream, responder)) = hello.open()? {
            return Ok(self.switchboard.connect(caller, stream, responder, !self.config.encryption).await?);
        }
        if let Err(error) = self.serve(&mut caller, &hello).await {
            caller.refuse(error).await;
        }
        Ok(())
    }

    async fn serve(&self, caller: &mut Caller, hello: &Call) -> Result<()> {
        if let Some((Probe { .. }, responder)) = hello.open()? {
            caller.accept(responder, &ProbeReport::default()).await?;
            return Ok(());
        }
        let _at_work = self.at_work.read().await;
        let host = Host {
            space: Space::Anywhere,
            switchboard: &self.switchboard,
            receivers: self.receivers.clone(),
            protected: None,
            log: Arc::default(),
            own: None,
        };
        if let Some((push, responder)) = hello.open()? {
            host.serve_push(caller, push, responder, String::new()).await
        } else if let Some((pull, responder)) = hello.open()? {
            host.serve_pull(caller, pull, responder).await
        } else {
            Err(hello.unknown().into())
        }
    }
}

/// Runs until its input ends.
pub async fn run() -> Result<()> {
    let mut input = BufReader::with_capacity(1 << 18, tokio::io::stdin());
    let mut output = tokio::io::stdout();
    let mut line = String::new();
    (&mut input).take(MOST_LINE_BYTES).read_line(&mut line).await?;
    let Invitation { key, params, port } =
        serde_json::from_str(&line).ok().context("this command is for `pts copy` to start through ssh")?;
    let config = super::params::config(&params)?;
    let far_end = Rc::new(FarEnd {
        receivers: Arc::new(Receivers::new(&Placement::new(&config)?)),
        config,
        keys: Keys::new(&[SetKey(key)])?,
        switchboard: Switchboard::default(),
        handshakes: Semaphore::new(MOST_HANDSHAKES),
        at_work: RwLock::default(),
    });

    // Only where sshd was reached, so that the port is no more exposed than it is.
    let address = std::env::var("SSH_CONNECTION").ok().and_then(|ends| ends.split(' ').nth(2)?.parse().ok());
    let listener = link::listen(address, port);
    let port = listener.as_ref().map_err(|error| format!("it cannot listen on port {port}: {error}"));
    let port =
        port.and_then(|listener| listener.local_addr().map(|bound| bound.port()).map_err(|error| error.to_string()));
    output
        .write_all(format!("\n{MARKER}{}\n", serde_json::to_string(&FarEndPort { address, port })?).as_bytes())
        .await?;
    output.flush().await?;

    let answer = |socket| drop(spawn_local(far_end.clone().answer(socket)));
    let accepting = async {
        while let Ok(listener) = &listener {
            match listener.accept().await.and_then(|(stream, _)| link::tuned(stream)) {
                Ok(socket) => answer(socket),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
        std::future::pending().await
    };
    tokio::select! {
     _ = link::carry(input, output, Tunnel::new().1, answer) => {}
     () = accepting => {}
    }
    drop(timeout(FAREWELL, far_end.at_work.write()).await);
    Ok(())
}
