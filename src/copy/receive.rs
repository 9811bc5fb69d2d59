//! The receiving end of a copy.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Notify;

use super::places::Space;
use crate::engine::sink::{Destination, Driver, Policy, Sink};
use crate::engine::window_for;
use crate::io::blocking;
use crate::link::Link;
use crate::store::{Owner, Staging, Walk, apply_meta};
use crate::telemetry::TransferLog;
use crate::wire::RelPath;
use crate::wire::copy::{Landing, Note};

/// A copy that nobody has resumed for this long is abandoned.
const PARTIAL_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Receiving {
    pub sink: Sink,
    pub landing: Landing,
    driver: Driver,
    destination: Arc<Destination>,
    /// The tree is the user's own, and not a `DATA_DIR`.
    is_guest: bool,
    /// A directory that was in use, such as a home, keeps its own attributes.
    takes_attributes: bool,
}

impl Receiving {
    pub async fn open(
        space: Space,
        typed: Vec<u8>,
        single_file: bool,
        policy: Policy,
        log: Arc<TransferLog>,
        peer: String,
    ) -> Result<Self> {
        let is_guest = matches!(space, Space::Anywhere);
        let window = window_for(if is_guest { 1 } else { 2 });
        let (destination, landing, takes_attributes) = blocking(move || {
            let spot = space.land(&typed, single_file, true)?;
            let (landing, tree) = (spot.landing(window), spot.tree.context("the destination is gone")?);
            let takes_attributes = landing.is_dir && Walk::everything(&tree, RelPath::ROOT).next().is_none();
            let staging = Staging::open(&tree, if is_guest { Owner::Guest } else { Owner::Copy })
                .with_context(|| format!("cannot write in {}", tree.location().display()))?;
            staging.reclaim(PARTIAL_LIFE);
            anyhow::Ok((Arc::new(Destination { tree, staging, policy, log, peer }), landing, takes_attributes))
        })
        .await?;
        let (sink, driver) =
            Sink::new(destination.clone(), window, Arc::new(|_| Err("a copy answers no questions".into())));
        Ok(Self { sink, landing, driver, destination, is_guest, takes_attributes })
    }

    /// Runs until the source says that it is done, or `stop` resolves.
    pub async fn run(self, control: Link, user: &dyn Fn(Note), stop: impl Future<Output = ()>) -> Result<()> {
        let Self { driver, destination, is_guest, takes_attributes, .. } = self;
        let (root, done) = (Cell::new(None), Notify::new());
        let on_note = |note| {
            if let Note::Done { root: meta, .. } = note {
                root.set(Some(meta));
                done.notify_one();
            }
            user(note);
        };
        let stop = async {
            tokio::select! {
                () = done.notified() => {}
                () = stop => {}
            }
        };
        let ended = driver.run(control, stop, on_note).await;
        let root = root.get();
        if is_guest {
            blocking(move || {
                destination.staging.remove_if_empty(&destination.tree);
                if takes_attributes
                    && root.flatten().is_some_and(|meta| apply_meta(destination.tree.root(), &meta).is_ok())
                {
                    let _ = rustix::fs::fsync(destination.tree.root());
                }
            })
            .await;
        }
        root.map(drop).ok_or_else(|| ended.into())
    }
}
