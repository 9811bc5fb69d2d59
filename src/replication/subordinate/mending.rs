//! Lets another subordinate change the replica, by the rules that hold for a master.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use tokio::sync::{MutexGuard, watch};

use super::replica::Replica;
use super::{Subordinate, open_volumes};
use crate::engine::sink::{Sink, SinkDriver};
use crate::engine::{Receivers, window_for};
use crate::files::target::TreeTarget;
use crate::io::blocking;
use crate::link::Link;
use crate::store::{Ledger, Tree};
use crate::wire::Standing;
use crate::wire::request::Call;

/// A session with another subordinate that has not begun yet. A master that calls ends it.
pub struct Mending<'a> {
    _turn: MutexGuard<'a, ()>,
    dismissed: watch::Receiver<()>,
    driver: SinkDriver<TreeTarget<Replica>>,
    pub sink: Sink,
    pub window: usize,
}

impl Subordinate {
    /// The replica, and a ledger that knows what the last session wrote, even if that ended in a crash.
    pub async fn recovered(&self, data_dir: &Path) -> Result<(Tree, Arc<Ledger>)> {
        if let Ok(_turn) = self.turn.try_lock() {
            let (destination, replica) = self.open_destination(data_dir, String::new(), None).await?;
            return Ok((destination.tree.clone(), replica.ledger.clone()));
        }
        let home = self.home.clone();
        let data_dir = data_dir.to_owned();
        let tree = blocking(move || open_volumes(&home, &data_dir).and_then(|_| Ok(Tree::open(&data_dir)?))).await?;
        Ok((tree, self.ledger().await?))
    }

    /// Fails if a master has moved the replica on since it stood at `seen`.
    pub async fn mend(
        &self,
        seen: Standing,
        data_dir: &Path,
        receivers: Arc<Receivers>,
        peer: String,
    ) -> Result<Mending<'_>> {
        let _door = self.door.lock().await;
        let (_turn, dismissed) = self.take_turn().await;
        let (destination, replica) = self.open_destination(data_dir, peer, None).await?;
        let now = replica.ledger.standing()?;
        ensure!((now.era, now.positions) == (seen.era, seen.positions), "a master has changed this node meanwhile");
        let window = window_for(2);
        let (sink, driver) = Sink::new(Arc::new(TreeTarget::new(destination, replica)), window, receivers);
        Ok(Mending { _turn, dismissed, driver, sink, window })
    }
}

impl Mending<'_> {
    /// Runs the session, and returns why it ended. What was published is durable by then.
    pub async fn run<N: DeserializeOwned>(mut self, link: Link, stop: impl Future, on_note: impl Fn(N)) -> String {
        let stop = async {
            tokio::select! {
                _ = self.dismissed.changed() => {}
                _ = stop => {}
            }
        };
        self.driver.run(link, stop, async |call: Call| Err(call.unknown().into()), on_note).await.cause
    }
}
