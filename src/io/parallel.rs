//! Spreads work that blocks over the cores, and gives its results in order. Touches the scheduler.
//!
//! The threads last for one call, which has at most one for each core. A call that finds the process's threads taken does
//! its work itself. With a queue in front of a fixed pool, one session's stalled disk would hold up every other session.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam::channel::bounded;
use parking_lot::Mutex;

use super::cores;

/// How far each thread may work ahead of the result that is awaited.
const ITEMS_AHEAD_PER_THREAD: usize = 4;

/// So many system calls are worth waking a thread for.
const LEAST_RUN_ITEMS: usize = 16;

/// Neighbouring stages, such as a watcher and its feeder, call at the same time. Neither may be left with one thread.
const CALLS_AT_ONCE: usize = 2;

static THREADS_TAKEN: AtomicUsize = AtomicUsize::new(0);

/// The right to start so many threads.
struct ThreadAllowance(usize);

impl ThreadAllowance {
    /// One thread is never taken, because the caller would only wait for it.
    fn take(wanted: usize) -> Option<Self> {
        let granted = |taken: usize| wanted.min(CALLS_AT_ONCE * cores::usable() - taken);
        let update = |taken| (granted(taken) > 1).then(|| taken + granted(taken));
        THREADS_TAKEN.try_update(Relaxed, Relaxed, update).ok().map(|taken| Self(granted(taken)))
    }
}

impl Drop for ThreadAllowance {
    fn drop(&mut self) {
        THREADS_TAKEN.fetch_sub(self.0, Relaxed);
    }
}

/// Runs `work` on each item, and hands `consume` the results in the items' order.
///
/// Once `consume` returns, the remaining items are left alone. A few of them may have been worked on by then.
pub fn map<T: Send, R: Send, U>(
    mut items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> R + Sync,
    consume: impl FnOnce(&mut dyn Iterator<Item = R>) -> U,
) -> U {
    let first: Vec<_> = items.by_ref().take(cores::usable()).collect();
    let allowance = ThreadAllowance::take(first.len());
    let items = first.into_iter().chain(items).fuse();
    let Some(allowance) = allowance else { return consume(&mut items.map(work)) };

    let items = Mutex::new(items);
    let (promise, promised) = bounded(allowance.0 * ITEMS_AHEAD_PER_THREAD);
    // A result's place in the queue is taken under the same lock as its item, which keeps the order.
    let take_item = |promise: &crossbeam::channel::Sender<_>| {
        let mut items = items.lock();
        let item = items.next()?;
        let (deliver, delivered) = bounded(1);
        promise.send(delivered).ok().map(|()| (item, deliver))
    };
    std::thread::scope(|scope| {
        for _ in 0..allowance.0 {
            let promise = promise.clone();
            let _ = std::thread::Builder::new().name("pts-parallel".into()).spawn_scoped(scope, || {
                let promise = promise;
                cores::unpin();
                while let Some((item, deliver)) = take_item(&promise) {
                    let _ = deliver.send(work(item));
                }
            });
        }
        drop(promise);
        let results = promised.into_iter().map(|delivered| delivered.recv().expect("the work does not panic"));
        // Items are left over only if the kernel refused every thread.
        let left_over = std::iter::from_fn(|| items.lock().next()).map(&work);
        consume(&mut results.chain(left_over))
    })
}

/// Works like `map`, for items that each take only a few system calls. `work` gets a run of neighbours, and
/// gives a result for each.
pub fn map_runs<T: Sync, R: Send>(items: &[T], work: impl Fn(&[T]) -> Vec<R> + Sync) -> Vec<R> {
    if items.len() < 4 * LEAST_RUN_ITEMS {
        return work(items);
    }
    let run_items = items.len().div_ceil(2 * cores::usable()).max(LEAST_RUN_ITEMS);
    map(items.chunks(run_items), work, |runs| runs.flatten().collect())
}

/// Whether `test` holds for every item. The first failure or error in the items' order ends the work.
pub fn all<T: Send, E: Send>(
    items: impl Iterator<Item = T> + Send,
    test: impl Fn(T) -> Result<bool, E> + Sync,
) -> Result<bool, E> {
    map(items, test, |mut results| (&mut results).find(|result| !matches!(result, Ok(true))).unwrap_or(Ok(true)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn results_keep_their_order_when_later_items_finish_first() {
        let work = |number: u64| {
            std::thread::sleep(Duration::from_micros(if number.is_multiple_of(7) { 500 } else { 0 }));
            map(0..3, |part| number + part, |parts| parts.sum::<u64>())
        };
        let results: Vec<_> = map(0..200, work, |results| results.collect());
        assert_eq!(results, (0..200).map(|number| 3 * number + 3).collect::<Vec<_>>());
    }

    #[test]
    fn runs_cover_each_item_once_and_in_order() {
        for count in [0, 1, 63, 64, 1001] {
            let items: Vec<_> = (0..count).collect();
            assert_eq!(map_runs(&items, <[u32]>::to_vec), items);
        }
    }

    #[test]
    fn the_first_failure_ends_endless_work() {
        assert_eq!(all(0.., |number| if number < 50 { Ok(true) } else { Err(number) }), Err(50));
        assert_eq!(all(0.., |number| Ok::<_, ()>(number != 50)), Ok(false));
        assert_eq!(all(0..50, |number| Ok::<_, ()>(number != 50)), Ok(true));
    }
}
