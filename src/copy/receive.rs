//! The receiving end of a copy.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::SetOnce;

use super::directory::Directory;
use super::messages::{Landing, Note};
use super::places::Space;
use super::top::Top;
use crate::engine::sink::{Sink, SinkDriver};
use crate::engine::{Receivers, window_for};
use crate::files::target::{Destination, TreeTarget};
use crate::io::blocking;
use crate::link::Link;
use crate::store::{Owner, Spelling, StagingAreas, Walk};
use crate::telemetry::TransferLog;
use crate::wire::{Kind, RelPath};

/// A copy that nobody has resumed for this long is abandoned.
const PARTIAL_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Receiving {
    pub sink: Sink,
    pub landing: Landing,
    driver: SinkDriver<TreeTarget<Directory>>,
    destination: Arc<Destination>,
    top: Top,
}

impl Receiving {
    /// `peer` names the caller for the log. It is `None` if the command was given on this host.
    pub async fn open(
        space: Space,
        typed: Vec<u8>,
        single_file: bool,
        directory: Directory,
        log: Arc<TransferLog>,
        peer: Option<String>,
        receivers: Arc<Receivers>,
    ) -> Result<Self> {
        let is_guest = matches!(space, Space::Anywhere);
        let window = window_for(if is_guest { 1 } else { 2 });
        let directory = Arc::new(directory);
        let guard = directory.clone();
        let (destination, landing) = blocking(move || {
            let spot = space.land(&typed, single_file, true)?;
            let landing = spot.landing(window);
            let tree = spot.tree.context("the destination is gone")?;
            let staging = StagingAreas::open(&tree, if is_guest { Owner::Guest } else { Owner::Copy });
            if let Err(error) = staging.top() {
                // A directory further down may still be open to us.
                let mut entries = Walk::everything(&tree, RelPath::ROOT).flatten();
                if single_file || !entries.any(|found| found.kind == Kind::Dir) {
                    return Err(error).with_context(|| format!("cannot write in {}", tree.location().display()));
                }
            }
            staging.reclaim(PARTIAL_LIFE);
            let peer = peer.unwrap_or_default();
            let destination = Destination { tree, staging, spelling: Spelling::default(), guard, log, peer };
            anyhow::Ok((Arc::new(destination), landing))
        })
        .await?;
        let (sink, driver) = Sink::new(TreeTarget::new(destination.clone(), directory).into(), window, receivers);
        let top = Top::new(is_guest, landing.takes_attributes && landing.path.is_root());
        Ok(Self { sink, landing, driver, destination, top })
    }

    /// Runs until the source says that it is done, or `stop` resolves.
    pub async fn run(self, control: Link, user: &dyn Fn(Note), stop: impl Future<Output = ()>) -> Result<()> {
        let Self { driver, destination, top, .. } = self;
        let done = SetOnce::new();
        let on_note = |note| match note {
            Note::Top { attributes, source } => top.begin(&destination, attributes, source),
            Note::Done(_) => {
                let _ = done.set(());
                user(note);
            }
            _ => user(note),
        };
        let stop = async {
            tokio::select! {
                _ = done.wait() => {}
                () = stop => {}
            }
        };
        let ended = driver.run(control, stop, async |call| Err(call.unknown().into()), on_note).await;
        let is_complete = done.initialized();
        blocking(move || top.finish(&destination, is_complete)).await;
        if is_complete { Ok(()) } else { Err(anyhow::anyhow!(ended.cause)) }
    }
}
