//! The queue between two stages of the pipeline: bounded and lock-free, with consumers that sleep. Touches only memory.

use std::pin::pin;

use crossbeam::queue::ArrayQueue;
use tokio::sync::Notify;

pub struct Queue<T> {
    items: ArrayQueue<T>,
    arrival: Notify,
}

impl<T> Queue<T> {
    pub fn new(capacity: usize) -> Self {
        Self { items: ArrayQueue::new(capacity), arrival: Notify::new() }
    }

    /// Gives the item back if the queue is full.
    pub fn push(&self, item: T) -> Result<(), T> {
        self.items.push(item)?;
        self.arrival.notify_one();
        Ok(())
    }

    pub fn waiting(&self) -> usize {
        self.items.len()
    }

    pub fn try_pop(&self) -> Option<T> {
        self.items.pop()
    }

    /// Waits for an item. Cancelling the wait loses none, because an item is taken only by the poll that returns it.
    pub async fn pop(&self) -> T {
        loop {
            // The consumer enlists before it looks, so that two quick pushes wake two consumers.
            let mut arrival = pin!(self.arrival.notified());
            arrival.as_mut().enable();
            if let Some(item) = self.items.pop() {
                return item;
            }
            arrival.await;
        }
    }
}
