//! Fences each node in `AWAITED` as soon as it answers, and moves it to `SUBORDINATES`. Talks on the network, and edits `pts.conf`.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;

use super::candidate::ask;
use super::member::set_addresses;
use crate::config::{Address, Config};
use crate::daemon::state::Daemon;
use crate::switchover::requests::Promise;

const SUMMON_EVERY: Duration = Duration::from_secs(1);

async fn summon(daemon: &Daemon, address: &Address) -> Result<()> {
    let candidate = daemon.node.borrow().clone();
    ask(daemon, address, &Promise { candidate, is_for_master: false }).await?;
    let _alone = daemon.changing_role.lock().await;
    tracing::info!("{address} has answered, and follows this master");
    let address = address.clone();
    let enlisting = daemon.reconfigure(move |file| {
        let Config { mut subordinates, mut awaited, .. } = file.config()?;
        // This node may have stepped down meanwhile, and then awaits nobody.
        let was_awaited = awaited.extract_if(.., |other| *other == address).count() > 0;
        let enlisted = address.into();
        if was_awaited && !subordinates.contains(&enlisted) {
            subordinates.push(enlisted);
        }
        set_addresses(file, "SUBORDINATES", &subordinates)?;
        set_addresses(file, "AWAITED", &awaited)
    });
    enlisting.await
}

pub async fn keep_summoning(daemon: Rc<Daemon>) {
    loop {
        let awaited = daemon.config().awaited.clone();
        let outcomes = join_all(awaited.iter().map(|address| summon(&daemon, address))).await;
        let problems = awaited
            .into_iter()
            .zip(outcomes)
            .filter_map(|(address, outcome)| Some((address, format!("{:#}", outcome.err()?))));
        daemon.summons_problems.replace(problems.collect());
        tokio::time::sleep(SUMMON_EVERY).await;
    }
}
