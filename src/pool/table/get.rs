//! `pts table get`: reads all of a table's segments at once into a [`Build`].

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::build::Build;
use super::in_parallel;
use super::snapshot::{Placed, Snapshot};
use crate::engine::Placement;
use crate::io::blocking;
use crate::pool::Net;
use crate::pool::catalogue::Lease;
use crate::pool::settings::TableName;
use crate::wire::printable;

/// Waits for cancelled tasks to let go, so that the scratch directory is gone before the process is.
struct LastOwner(Arc<Build>);

impl Drop for LastOwner {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(5);
        while Arc::strong_count(&self.0) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Returns the table's size. Without a lease, nothing keeps the table from being dropped meanwhile.
pub async fn get(
    net: &Net,
    lease: Option<Lease>,
    placement: &Placement,
    name: &TableName,
    destination: &Path,
) -> Result<u64> {
    let snapshot = Snapshot::take(net, lease, name).await?;
    let segments = snapshot.data_segments()?;
    let files = snapshot.listing(net, placement, &Default::default()).await?;
    let cannot_write = || format!("cannot write {}", printable(destination.as_os_str().as_encoded_bytes()));
    let place = destination.to_owned();
    let head = snapshot.head.clone();
    let build =
        LastOwner(Arc::new(blocking(move || Build::begin(&place, &head, files)).await.with_context(cannot_write)?));
    let fetch =
        async |net: &Net, (snapshot, build, segments): &(Arc<Snapshot>, Arc<Build>, Vec<Placed>), index: usize| {
            let Placed { id, start, skipped_bytes } = segments[index];
            let mut reached = 0;
            snapshot
                .read(net, id, async |offset, stretch| {
                    let Some(offset) = offset.checked_sub(skipped_bytes) else {
                        ensure!(offset + stretch.bytes() <= skipped_bytes, "a part begins in the middle of a frame");
                        return Ok(());
                    };
                    let is_retry = offset < reached;
                    reached = reached.max(offset + stretch.bytes());
                    let build = build.clone();
                    blocking(move || build.write(start + offset, &stretch, is_retry)).await
                })
                .await
        };
    in_parallel(&net.access, placement, segments.len(), Arc::new((snapshot.clone(), build.0.clone(), segments)), fetch)
        .await?;
    let finishing = build.0.clone();
    blocking(move || finishing.finish()).await.with_context(cannot_write).map(|()| snapshot.head.data_bytes())
}
