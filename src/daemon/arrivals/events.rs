//! `pts events`: the events of all of this node's replicas, in one order. Reads the ledgers.

use anyhow::{Result, ensure};

use crate::daemon::state::Daemon;
use crate::io::blocking;
use crate::store::{ANY_EVENT, ArrivalEvent, present_event_position};

const EVENTS_PER_READ: usize = 256;

/// The next events after `since`, with paths that are relative to `DATA_DIR`.
async fn next_events(daemon: &Daemon, since: u64) -> Result<Vec<ArrivalEvent>> {
    // One ledger may commit an event while another is being read. Only those before this moment are sure to be complete.
    let present = blocking(present_event_position).await;
    let mut ledgers = Vec::new();
    for replica in daemon.replicas() {
        ledgers.extend(replica.existing_ledger().await?.zip(Some(replica.top()?)));
    }
    blocking(move || {
        let mut events = Vec::new();
        for (ledger, top) in ledgers {
            ensure!(
                since == 0 || since >= ledger.trimmed_position()?,
                "some events after position {since} are no longer kept; leave out --since to begin with the oldest"
            );
            for event in
                ledger.events_after(since, EVENTS_PER_READ)?.into_iter().filter(|event| event.position <= present)
            {
                events.push(ArrivalEvent { path: top.join(event.path.as_bytes())?, ..event });
            }
        }
        events.sort_by_key(|event| event.position);
        events.truncate(EVENTS_PER_READ);
        Ok(events)
    })
    .await
}

/// Hands each event to `take`. With `follows` it goes on until `has_left` resolves.
pub async fn list_events(
    daemon: &Daemon,
    since: u64,
    follows: bool,
    take: impl AsyncFn(ArrivalEvent) -> Result<()>,
    has_left: impl Future<Output = ()>,
) -> Result<()> {
    ensure!(
        !daemon.is_master() || daemon.subordinate.has_followed(),
        "this node is a master, and files arrive on subordinates; run this there"
    );
    ensure!(since <= blocking(present_event_position).await, "position {since} has not been given out on this node");
    let mut news = ANY_EVENT.subscribe();
    let mut has_left = std::pin::pin!(has_left);
    let mut position = since;
    loop {
        let events = next_events(daemon, position).await?;
        match events.last() {
            Some(last) => position = last.position,
            None if follows => tokio::select! {
                _ = news.changed() => {}
                () = &mut has_left => return Ok(()),
            },
            None => return Ok(()),
        }
        for event in events {
            take(event).await?;
        }
    }
}
