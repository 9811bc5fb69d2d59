//! The ring between two stages: bounded, lock-free, with sleeping consumers.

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

    /// Cancel-safe: an item is taken only by the poll that returns it.
    pub async fn pop(&self) -> T {
        loop {
            // Enlist before looking, so that two quick pushes wake two consumers.
            let mut arrival = pin!(self.arrival.notified());
            arrival.as_mut().enable();
            if let Some(item) = self.items.pop() {
                return item;
            }
            arrival.await;
        }
    }
}
