//! The catalogue in etcd, through the gRPC API of etcd 3.4 and later. Owns the thread on which all of its traffic runs.
//!
//! A request passes down through `keyspace` (what to ask etcd), `cluster` (which member, and as whom), `member` (which
//! connection), `grpc` and `socket`.

mod cluster;
mod credentials;
mod fault;
mod grpc;
mod keyspace;
mod member;
mod messages;
mod socket;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use crate::config::{Home, PoolConfig};
use crate::io::{Backend, IoThread};
use crate::wire::request::{Answer, Call};
use cluster::EtcdCluster;
use keyspace::Keyspace;

/// Any thread may use this client.
pub struct Etcd {
    keyspace: Arc<Keyspace>,
    /// A connection lives only as long as the runtime that opened it, and callers' threads come and go.
    thread: IoThread,
}

impl Etcd {
    /// Reads the files that the `ETCD_*` parameters name. No member is dialled before the first request.
    pub fn new(home: &Home, config: &PoolConfig, urls: &[String]) -> Result<Self> {
        let keyspace = Keyspace::new(EtcdCluster::new(home, config, urls)?, &config.name);
        let thread = IoThread::start("pts-etcd".into(), None, Backend::Epoll)?;
        Ok(Self { keyspace: keyspace.into(), thread })
    }

    /// The request runs to its end even if this future is dropped. A caller that gives up early would otherwise
    /// keep the client from ever learning that a member hangs.
    pub async fn serve(&self, call: &Call) -> Result<Answer> {
        let keyspace = self.keyspace.clone();
        let call = call.clone();
        let (done, answer) = oneshot::channel();
        self.thread.spawn(async move || {
            let _ = done.send(keyspace.serve(&call).await);
        });
        answer.await.context("the thread that talks to etcd has stopped")?
    }
}
