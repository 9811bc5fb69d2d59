//! Serves the connections of masters and relays. Talks on the network.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::PeerServer;
use super::admission::{check_layout, for_dir};
use super::sender_ports::HeldPorts;
use crate::config::{CollectedDir, random};
use crate::daemon::commands::await_relay;
use crate::daemon::replicas;
use crate::engine::{End, window_for};
use crate::io::blocking;
use crate::link::Caller;
use crate::replication::master::Master;
use crate::replication::requests::{Replicate, StillPaused};
use crate::replication::subordinate::{Collector, Subordinate, Terms};
use crate::wire::hello::OpenPorts;
use crate::wire::printable;
use crate::wire::request::Responder;

/// A collector's first masters must leave descriptors for those that come later.
const LEAST_COLLECTOR_SESSIONS: usize = 8;
const RELAY_LOOK_EVERY: Duration = Duration::from_millis(100);

/// Returns when a relay has stopped passing its replica on. Nothing may be published unwatched.
async fn relay_stopped(relay: Option<&Master>) {
    let Some(relay) = relay else { return std::future::pending().await };
    while !relay.has_stopped() {
        tokio::time::sleep(RELAY_LOOK_EVERY).await;
    }
}

impl PeerServer {
    /// The replica that the hello is for. A collector's directory is begun if it is new.
    fn replica_for(&self, Replicate { master, above, dir, .. }: &Replicate) -> Result<Rc<Subordinate>> {
        let daemon = &self.daemon;
        check_layout(daemon, master, above, dir.as_ref())?;
        ensure!(
            !daemon.pauses.is_paused(dir.as_ref().map(CollectedDir::as_str)),
            "it is paused; run `pts resume` on it"
        );
        let Some(dir) = dir else { return Ok(daemon.subordinate.clone()) };
        if let Some(replica) = daemon.collector.get(dir) {
            return Ok(replica);
        }
        let replica = daemon.collector.create(dir)?;
        daemon.configure_replica(&replica);
        replicas::start_tasks(daemon, &replica);
        Ok(replica)
    }

    async fn terms_for(&self, replica: &Subordinate) -> Result<Terms> {
        let daemon = &self.daemon;
        let relay = await_relay(daemon).await?;
        let mut sessions = 1 + usize::from(relay.is_some());
        if let Some(dir) = replica.dir.clone() {
            let home = daemon.home.clone();
            let data_dir = daemon.data_dir();
            blocking(move || Collector::prepare(&home, &data_dir, &dir)).await?;
            sessions = daemon.collector.count().max(LEAST_COLLECTOR_SESSIONS);
        }
        let location = replica.location_in(&daemon.data_dir());
        Ok(Terms { location, receivers: daemon.receivers(), window: window_for(sessions), relay })
    }

    pub(super) async fn serve_replication(
        &self,
        caller: &mut Caller,
        hello: Replicate,
        responder: Responder<Replicate>,
        ip: IpAddr,
    ) -> Result<()> {
        let daemon = &self.daemon;
        let replica = self.replica_for(&hello)?;
        let node = daemon.node.borrow().clone();
        let name = printable(&hello.master.name);
        let session = random()?;
        let admitting = async {
            let terms = caller.keep_waiting(self.terms_for(&replica)).await??;
            // A reload may have come during that wait.
            check_layout(daemon, &hello.master, &hello.above, hello.dir.as_ref())?;
            let relay = terms.relay.clone();
            anyhow::Ok((replica.admit(hello, terms).await?, relay))
        };
        let (admitted, relay) = admitting.await.map_err(|refusal| {
            let refusal = for_dir(refusal, replica.dir.as_ref());
            replica.troubles.note_refusal(format!("the master {name} was refused: {refusal:#}"));
            refusal
        })?;
        let key = caller.key.clone();
        let stop = async {
            tokio::select! {
                () = self.key_withdrawn(key) => {}
                () = daemon.pauses.until(replica.pause_name(), true) => {}
                () = relay_stopped(relay.as_deref()) => {}
            }
        };
        let _listed = self.switchboard.list(session, End::Sink(admitted.sink.clone()));
        self.replication.borrow_mut().insert(session, HeldPorts::default());
        tracing::info!("master {name} connected");
        let ended = admitted.serve(caller, responder, node, session, ip, stop).await;
        tracing::info!("the session with master {name} ended: {ended:#}");
        self.replication.borrow_mut().remove(&session);
        Ok(())
    }

    pub(super) async fn note_paused(
        &self,
        caller: &mut Caller,
        StillPaused { master, dir }: StillPaused,
        responder: Responder<StillPaused>,
    ) -> Result<()> {
        self.daemon.replica_at(dir.as_ref()).inspect(|replica| replica.note_paused_by(&master));
        let node = self.daemon.node.borrow().clone();
        Ok(caller.accept(responder, &node).await.map(drop)?)
    }

    pub(super) async fn open_ports(
        self: &Rc<Self>,
        caller: &mut Caller,
        OpenPorts { session, count }: OpenPorts,
        responder: Responder<OpenPorts>,
    ) -> Result<()> {
        let numbers = match self.replication.borrow_mut().get_mut(&session) {
            Some(held) => {
                *held = self.hold_ports(count);
                held.stream_numbers()
            }
            None => bail!("the session is not known here"),
        };
        caller.accept(responder, &numbers).await?;
        Ok(())
    }
}
