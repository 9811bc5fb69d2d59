//! A mover is a task that takes batches off the queue and carries them out, one at a time.
//!
//! This file uses the clock, and reaches the catalogue and the workers through `batch`.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::batch::MoveBatch;
use super::queue::MoveQueue;
use crate::pool::world::World;

/// Runs until the queue has no batch that may start.
pub async fn run_mover(world: impl World, queue: Rc<RefCell<MoveQueue>>) {
    let commit_lock = queue.borrow().commit_lock.clone();
    loop {
        let Some(taken) = queue.borrow_mut().take_batch() else { return };
        let intent = world.fresh_id();
        let began = Instant::now();
        queue.borrow_mut().start(intent, taken.clone());

        let overview = queue.borrow().overview.clone();
        let bytes_per_second = queue.borrow().bytes_per_second;
        let batch = MoveBatch {
            world: &world,
            moves: &taken.moves,
            target: taken.target,
            bytes_per_second,
            on_progress: &|bytes| queue.borrow_mut().note_fetched(intent, taken.target, bytes),
            commit_lock: &commit_lock,
        };
        let outcome = batch.carry_out(overview, intent).await;
        let fetched_bytes = queue.borrow_mut().finish(intent, taken, outcome, began.elapsed());

        // Each segment's pacing starts with a little credit, which would add up over many small segments.
        if let Some(limit) = bytes_per_second {
            sleep_until(began + Duration::from_secs_f64(fetched_bytes as f64 / limit.max(1) as f64)).await;
        }
    }
}
