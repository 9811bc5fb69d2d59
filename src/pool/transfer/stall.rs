//! When a transfer is given up. No limit is on how long it takes, only on how long no byte moves.

use std::time::Duration;

use tokio::time::Instant;

use crate::engine::sink::Sink;
use crate::pool::net::STUCK_AFTER;

/// Segments crowd the link, where TCP may hold the control connection back for a while.
pub const TRANSFER_SILENCE_LIMIT: Duration = Duration::from_secs(20);
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Returns once nothing has arrived for too long while `is_expecting` held. Heartbeats cannot show that,
/// because they go on while a disk hangs.
///
/// `on_arrival` hears each new number of bytes.
pub async fn until_stuck(sink: &Sink, is_expecting: impl Fn() -> bool, mut on_arrival: impl AsyncFnMut(u64)) {
    let mut seen_bytes = 0;
    let mut advanced_at = Instant::now();
    while advanced_at.elapsed() < STUCK_AFTER {
        tokio::time::sleep(LOOK_EVERY).await;
        let new_bytes = sink.received_bytes() - seen_bytes;
        seen_bytes += new_bytes;
        if new_bytes > 0 {
            on_arrival(new_bytes).await;
        }
        if new_bytes > 0 || !is_expecting() {
            advanced_at = Instant::now();
        }
    }
}
