//! Opens the replica for a session, and cleans up after the last one. Touches the disk.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};

use super::replica::Replica;
use crate::config::Home;
use crate::history::History;
use crate::store::{KnownVolumes, Ledger, Owner, Refilled, StagingAreas, Tree};
use crate::wire::RelPath;

pub(super) struct OpenReplica {
    pub tree: Tree,
    pub staging: StagingAreas,
    pub replica: Replica,
}

/// Fails if a volume that held the replica is not mounted, and remembers the one that it is on.
pub fn open_volumes(home: &Home, data_dir: &Path) -> Result<KnownVolumes> {
    let volumes = KnownVolumes::load(home, Refilled::DataDir, data_dir)?;
    volumes.check()?;
    volumes.observe(&RelPath::ROOT)?;
    Ok(volumes)
}

pub(super) fn open_replica(
    home: &Home,
    data_dir: &Path,
    ledger: Arc<Ledger>,
    history: Arc<History>,
) -> Result<OpenReplica> {
    let shown = data_dir.display();
    let tree = Tree::open(data_dir)
        .map_err(|error| anyhow!("its DATA_DIR {shown} cannot be opened: {error}; create or mount it"))?;
    let is_empty = || data_dir.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if !KnownVolumes::are_recorded(home) && is_empty() && !ledger.records(&RelPath::ROOT, None)?.is_empty() {
        bail!(
            "its DATA_DIR {shown} is empty, and may not be mounted; mount it, or run `pts accept-disk` on that node to refill it where it is"
        );
    }
    let volumes = open_volumes(home, data_dir)?;
    let staging = StagingAreas::open(&tree, Owner::Replication);
    if let Err(error) = staging.top() {
        bail!(
            "{error}; ptsd there must be able to write in {shown}: check its owner, its space, and ReadWritePaths under systemd"
        );
    }
    ledger.recover(&tree).context("cannot write its ledger")?;
    ledger.finish_patches(&tree, staging.top()?)?;
    history.begin(&tree);
    Ok(OpenReplica { replica: Replica::new(ledger, volumes, history, tree.clone()), tree, staging })
}
