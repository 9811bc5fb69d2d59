//! One member of etcd, and the idle connections to it. Touches the network and the clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::ClientConfig;

use super::fault::MemberFault;
use super::grpc::{AuthToken, GrpcConnection, IsLast};
use super::messages::Rpc;

const MOST_IDLE_CONNECTIONS: usize = 8;
/// A firewall may forget an idle connection and tell nobody. A write sent on it would have an unknown outcome.
const IDLE_LIFE: Duration = Duration::from_secs(15);

struct IdleConnection {
    connection: GrpcConnection,
    since: Instant,
}

pub struct EtcdMember {
    pub url: String,
    tls: Arc<ClientConfig>,
    /// The connection that was used last is at the end.
    idle: Mutex<Vec<IdleConnection>>,
}

impl EtcdMember {
    pub fn new(url: String, tls: Arc<ClientConfig>) -> Self {
        Self { url, tls, idle: Mutex::default() }
    }

    fn take_idle(&self) -> Option<GrpcConnection> {
        let mut idle = self.idle.lock();
        idle.retain(|idle| idle.since.elapsed() < IDLE_LIFE);
        Some(idle.pop()?.connection)
    }

    fn keep_idle(&self, connection: GrpcConnection) {
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE_CONNECTIONS {
            idle.push(IdleConnection { connection, since: Instant::now() });
        }
    }

    async fn connection(&self) -> Result<GrpcConnection, MemberFault> {
        while let Some(mut connection) = self.take_idle() {
            if connection.is_open().await {
                return Ok(connection);
            }
        }
        let opened = GrpcConnection::open(&self.url, &self.tls).await;
        opened.map_err(|error| MemberFault::Unsent(error.root_cause().to_string()))
    }

    pub async fn exchange<R: Rpc>(
        &self,
        request: &R,
        token: Option<&AuthToken>,
        is_last: IsLast<'_, R>,
    ) -> Result<Vec<R::Response>, MemberFault> {
        let exchange = async {
            let mut connection = self.connection().await?;
            let outcome = connection.exchange(request, token, is_last).await;
            if matches!(outcome, Ok(_) | Err(MemberFault::Refused(_))) {
                self.keep_idle(connection);
            }
            outcome
        };
        let Some(limit) = R::TIME_LIMIT else { return exchange.await };
        match tokio::time::timeout(limit, exchange).await {
            Ok(outcome) => outcome,
            Err(_) => Err(MemberFault::OutcomeUnknown(format!("it has not answered in {} s", limit.as_secs()))),
        }
    }
}
