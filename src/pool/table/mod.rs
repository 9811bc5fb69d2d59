//! What a user does to one table.

mod build;
mod delivery;
pub mod edits;
mod get;
mod listing;
mod local;
mod paths;
mod put;
mod snapshot;
mod upload;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use futures_util::future::try_join_all;

pub use get::get;
pub use put::{Put, append, put};

use super::{Access, Net};
use crate::engine::Placement;
use crate::io::cores;
use crate::wire::CHUNK_BYTES;

const MOST_THREADS: usize = 16;
/// While one waits for a worker's disk, the others keep the core busy.
const TASKS_PER_THREAD: usize = 3;

/// How much of a table goes into one segment.
pub fn segment_bytes(table_bytes: u64) -> u64 {
    let bytes = table_bytes.div_ceil(128).clamp(4 * CHUNK_BYTES, 256 * CHUNK_BYTES);
    bytes.next_multiple_of(crate::io::PAGE_BYTES as u64)
}

/// Runs `work` for every number below `count`, on pinned threads that each have their own connections.
async fn in_parallel<S, T>(
    access: &Access,
    placement: &Placement,
    count: usize,
    shared: Arc<S>,
    work: impl AsyncFn(&Net, &S, usize) -> Result<T> + Copy + Send + 'static,
) -> Result<Vec<T>>
where
    S: Send + Sync + 'static,
    T: Send + 'static,
{
    let next = Arc::new(AtomicUsize::new(0));
    let on_thread = async |turn: usize| {
        let (thread, access, shared, next) =
            (placement.start(format!("pts-comp-{}", turn + 1), turn)?, access.clone(), shared.clone(), next.clone());
        let tasks = async move || {
            let net = access.net();
            let task = async |_| {
                let mut done = Vec::new();
                while let index = next.fetch_add(1, Relaxed)
                    && index < count
                {
                    done.push((index, work(&net, &shared, index).await?));
                }
                anyhow::Ok(done)
            };
            Ok(try_join_all((0..TASKS_PER_THREAD).map(task)).await)
        };
        thread.run(tasks).await?
    };
    let threads = cores::allowed().len().clamp(1, MOST_THREADS).min(count);
    let mut done: Vec<_> = try_join_all((0..threads).map(on_thread)).await?.into_iter().flatten().flatten().collect();
    done.sort_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
